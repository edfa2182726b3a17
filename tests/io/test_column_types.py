"""Type inference for numbers, quantities, durations, booleans and pandas dtypes."""

import numpy as np
import pandas as pd
import pytest
from helpers import HOUSES, fit, get_coefficients, join_notes, to_csv, write_text
from pytest import approx

from torchreg import InputError


def test_fit_matches_manually_encoded_columns():
    days = (HOUSES.sold - pd.Timestamp("1970-01-01")).dt.days
    design = np.c_[
        HOUSES.area, HOUSES.rooms, days, HOUSES.city == "Orléans", HOUSES.city == "Oslo", np.ones(len(HOUSES))
    ]
    assert get_coefficients(fit(HOUSES, "price")) == approx(
        np.linalg.lstsq(design.astype(float), HOUSES.price)[0][:-1], rel=1e-7
    )


@pytest.mark.parametrize("last", ["2.7", "2,7"])
def test_decimal_after_many_integers_is_not_rounded(last):
    result = fit(write_text("x;y\n" + "1;1\n" * 200_000 + f"{last};18\nNA;\n"), "y")
    assert get_coefficients(result) == approx([10])


def test_leading_text_does_not_make_a_numeric_column_categorical():
    frame = pd.DataFrame({"x": ["unknown"] * 1200 + ["1", "2"] * 1000, "y": np.arange(3200)})
    with pytest.raises(InputError, match="row 2, column 'x': 'unknown'"):
        fit(write_text(to_csv(frame)), "y")
    assert list(fit(frame, "y", categorical="x").coefficients) == ["x[2]", "x[unknown]"]


def test_numeric_column_of_mostly_placeholders_is_not_categorical():
    path = write_text(to_csv(HOUSES.assign(area=HOUSES.area.where(HOUSES.index % 10 < 3, "-"))))
    with pytest.raises(InputError, match=r"row 5, column 'area': '-' is not a number.*na_values"):
        fit(path, "price")
    assert fit(path, "price", na_values="-").to_dict()["filled"] == {"area": 140}


def test_ambiguous_numbers_require_the_decimal_option():
    path = write_text("x;y\n1.000;1\n2.000;2\n4.000;4\n")
    with pytest.raises(InputError, match=r"'1\.000'.*with decimal"):
        fit(path, "y")
    assert [get_coefficients(fit(path, "y", decimal=mark))[0] for mark in ".,"] == approx([1, 0.001])


def test_pandas_dtypes_are_encoded():
    frame = pd.DataFrame(
        {
            "code": pd.Categorical(HOUSES.rooms // 3),
            "band": pd.cut(HOUSES.area, [0, 2000, 9000]),
            "month": HOUSES.sold.dt.to_period("M"),
            "rare": pd.arrays.SparseArray(HOUSES.area.where(HOUSES.rooms > 5, 0)),
            "big": HOUSES.area > 3000,
        }
    )
    result = fit(frame, HOUSES.price)
    assert list(result.coefficients) == ["month", "rare", "code[1]", "code[2]", "band[(2000, 9000]]", "big[true]"]
    assert result.predict(frame.astype({"big": float})) == approx(result.predict(frame))
    with pytest.raises(InputError, match="'z' holds complex"):
        fit(frame.assign(z=1j), HOUSES.price)
    frame[["month"]].assign(y=HOUSES.price).to_parquet("t.parquet")
    assert fit("t.parquet", "y").coefficients == approx(fit(frame[["month"]], HOUSES.price).coefficients)


def test_quantities_with_one_unit_are_numeric():
    power = np.arange(40) * 2.5 + 60
    frame = pd.DataFrame({"power": [f"{value:g} bhp" for value in power], "y": 2 * power})
    result = fit(frame, "y")
    assert result.coefficients == approx({"power": 2})
    assert "'power' as numbers in 'bhp'" in join_notes(result)
    assert result.predict({"power": ["74 bhp", "74"]}) == approx([148, 148])
    frame.loc[7, "power"] = "55 kW"
    with pytest.raises(InputError, match="row 7, column 'power': '55 kW' is not in bhp"):
        fit(frame, "y")
    assert list(fit({"drive": ["2WD", "4WD"] * 5, "y": range(10)}, "y").coefficients) == ["drive[4WD]"]


@pytest.mark.parametrize("suffixes", [["K"], ["M"], ["A", "B"], ["", "B"], ["", "M"], ["", "a"], ["", "XL"]])
def test_codes_with_a_letter_suffix_are_levels(suffixes):
    cells = [f"{number}{suffix}" for number in range(1, 13) for suffix in suffixes]
    assert len(fit({"x": cells * 3, "y": range(3 * len(cells))}, "y", validation=0).coefficients) == len(cells) - 1


def test_single_scale_suffix_is_a_unit():
    result = fit({"x": [f"{number}.5M" for number in range(12)], "y": range(12)}, "y")
    assert result.coefficients == approx({"x": 1})


@pytest.mark.parametrize("cell", ["02134", "+14155550123"])
def test_digit_codes_get_a_warning(cell):
    result = fit(write_text(f"x,y\n90210,1\n{cell},2\n10001,4\n"), "y")
    assert f"If cells such as {cell!r} are codes" in join_notes(result)


def test_ambiguous_new_data_takes_the_decimal_mark_of_the_training_data():
    result = fit(write_text("x,z,y\n0.5,1,0.5\n1.5,0,1.5\n2,1,2\n4,0,4\n"), "y")
    assert result.predict(write_text("x;z\n1.234;1\n", "new.csv")) == approx([1.234])


def test_mixed_units_raise_input_error():
    with pytest.raises(InputError, match="'55 kW' is not in bhp"):
        fit({"power": ["74 bhp", "103.5 bhp", "55 kW", "90 bhp"], "y": [1, 2, 3, 4]}, "y")


def test_sorted_quantities_with_plural_units_are_numeric():
    years = np.repeat(np.arange(1, 21), 300)
    frame = pd.DataFrame({"age": [f"{n} year{'s' * (n > 1)}" for n in years.tolist()], "y": 2 * years})
    assert fit(frame, "y").coefficients == approx({"age": 2})


def test_ambiguous_quantity_requires_the_decimal_option():
    frame = pd.DataFrame({"x": ["1,200 km", "900 km", "2,500 km"], "y": [12, 9, 25]})
    for data in (frame, write_text(to_csv(frame))):
        with pytest.raises(InputError, match=r"'1,200 km' depends on.*with decimal"):
            fit(data, "y")
        assert get_coefficients(fit(data, "y", decimal=".")) == approx([0.01])


def test_durations_are_encoded_as_seconds():
    seconds = np.arange(924, 99_000, 997)
    typed = pd.DataFrame({"time": pd.to_timedelta(seconds, "s"), "y": 3.0 * seconds})
    as_text = typed.assign(time=[f"{s // 3600}:{s // 60 % 60:02}:{s % 60:02}" for s in seconds])
    for data in (typed, as_text, write_text(to_csv(typed))):
        result = fit(data, "y")
        assert result.coefficients == approx({"time": 3})
        assert result.predict(typed) == approx(result.predict(as_text))


def test_times_parse_with_or_without_seconds():
    timestamps = pd.date_range("2020-01-01", periods=48, freq="30min")
    for cells in (timestamps.time, timestamps.strftime("%H:%M"), timestamps.strftime("%I:%M %p").str.lower()):
        result = fit(pd.DataFrame({"t": cells, "y": np.arange(48) / 2}), "y")
        assert [result.predict({"t": noon})[0] for noon in ("12:00", "12:00:00")] == approx([12, 12])
    assert fit({"t": ["08:00", "12:00"] * 2, "y": [1, 5] * 2}, "y").predict({"t": "12:00:00"}) == approx([5])


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("{} janv. 2014", "dates.*date_format"),
        ("2014-W{:02}", "dates"),
        ("March {}th", "dates"),
        ("{} Jan", "dates"),
        ("PT{}M", "durations"),
    ],
)
def test_times_in_an_unknown_format_raise_input_error(cell, message):
    frame = pd.DataFrame({"when": [cell.format(day) for day in range(1, 32)] * 4, "y": range(124)})
    with pytest.raises(InputError, match=f"'when' holds {message}"):
        fit(frame, "y")
    assert len(fit(frame, "y", categorical="when").coefficients) == 30


def test_booleans_are_numeric_in_interactions():
    frame = HOUSES[["area", "price"]].assign(big=HOUSES.rooms > 3)
    expected = fit(frame.astype(float), "price", degree=2, interaction_only=True)
    for data in (frame, write_text(to_csv(frame))):
        result = fit(data, "price", degree=2, interaction_only=True)
        assert result.coefficients == approx(expected.coefficients)
        for new in (frame, frame.astype(float), "t.csv" if isinstance(data, str) else frame):
            assert result.predict(new) == approx(expected.predict(frame.astype(float)))


def test_row_counter_column_gets_a_warning():
    frame = HOUSES[["area", "price"]].assign(Id=range(1, 201))
    for data in (frame, write_text(to_csv(frame))):
        assert "'Id' counts the rows" in join_notes(fit(data, "price"))
        assert not join_notes(fit(data, "price", exclude="Id"))
