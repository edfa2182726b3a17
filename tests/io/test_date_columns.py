"""Type inference and encoding of date columns."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import HOUSES, fit, get_coefficients, join_notes, to_csv, write_text
from pytest import approx

import torchreg
from torchreg import InputError


def make_date_frame(cells, timestamps):
    return pd.DataFrame({"when": cells, "y": (timestamps - pd.Timestamp("1970-01-01")).days})


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y%m%dT000000", "%b-%y", "%Y/%m", "%-m/%Y", "%YM%m", "%Y %b", "%d%b%Y", "%a, %d %b %Y", "%Y年%m月%d日"),
        *("%Y%m%d", "%A, %B %-d, %Y", "%a, %d %b %Y 00:00:00 GMT", "%YQ%q", "Q%q %Y"),
    ],
)
def test_dates_are_encoded_as_elapsed_days(date_format):
    timestamps = pd.date_range("2011-01-01", periods=30, freq="QS")
    frame = make_date_frame(
        [timestamp.strftime(date_format.replace("%q", str(timestamp.quarter))) for timestamp in timestamps], timestamps
    )
    result = fit(write_text(to_csv(frame)), "y")
    assert (result.coefficients, result.intercept) == (approx({"when": 1}), approx(0, abs=1e-6))
    assert result.predict(frame[-1:]) == approx(frame.y[-1:])


def test_entire_column_resolves_day_month_order(small_blocks):
    rows = [f"0{1 + i % 9}/02/2024,{1 + i % 9}" for i in range(1500)]
    with pytest.raises(InputError, match=r"day-first or month-first.*date_format"):
        fit(write_text("\n".join(["day,y", *rows])), "y")
    assert get_coefficients(fit("t.csv", "y", date_format="%d/%m/%Y")) == approx([1])
    result = fit(write_text("\n".join(["day,y", *rows, "20/02/2024,20"])), "y")
    assert result.predict(write_text("day\n03/02/2024\n")) == approx([3])


def test_two_digit_years_and_month_formats_are_parsed():
    def write_days(date_format, years):
        timestamps = pd.to_datetime([f"{year}-06-01" for year in years])
        rows = zip(timestamps.strftime(date_format), (timestamps - timestamps[0]).days, strict=True)
        return write_text("when,y\n" + "".join(f"{when},{y}\n" for when, y in rows))

    for date_format in ("%d %b %y", "%Y-%m", "%b %Y", "%m/%Y"):
        assert get_coefficients(fit(write_days(date_format, range(1955, 2030)), "y")) == approx([1])
    assert get_coefficients(fit(write_days("%d %b %y", range(1930, 1990)), "y")) == approx([1])


def test_two_digit_years_beyond_39_are_in_the_past():
    timestamps = pd.to_datetime([f"{year}-03-25" for year in range(1925, 1942)])
    result = fit(make_date_frame(timestamps.strftime("%d/%m/%y"), timestamps), "y")
    assert (get_coefficients(result), result.intercept) == (approx([1]), approx(0, abs=1e-6))


def test_century_start_is_saved_with_the_model():
    timestamps = pd.to_datetime([f"{year}-03-25" for year in range(1925, 1942)])
    frame = make_date_frame(timestamps.strftime("%d/%m/%y"), timestamps)
    fit(frame, "y").save("run", report=False)
    assert torchreg.load("run").predict(frame[:1]) == approx(frame.y[:1])


def test_numeric_dates_are_detected():
    frame = pd.DataFrame({"day": [20191230, 20191231, 20200101, 20200102], "y": [1, 2, 3, 4]})
    for data in (frame, frame.astype(float), pl.from_pandas(frame), write_text(to_csv(frame))):
        result = fit(data, "y")
        assert get_coefficients(result) == approx([1])
        assert "Read 'day' as dates" in join_notes(result)
        assert result.predict({"day": 20200103}) == approx([5])
        assert get_coefficients(fit(data, "y", date_format="%Y%m%d")) == approx([1])
    assert get_coefficients(fit(frame.assign(day=[20191230, 20191231, 20191232, 20191233]), "y")) == approx([1])


def test_eight_digit_ids_stay_numeric():
    ids = 20100101 + np.arange(3000) // 50
    assert get_coefficients(fit({"id": ids, "y": ids - 20100101}, "y")) == approx([1])
    result = fit({"id": ids[:1000], "y": ids[:1000] - 20100101}, "y", date_format="none")
    assert result.predict({"id": 20100199}) == approx([98])


@pytest.mark.parametrize("date_format", ["%d%m%Y", "%y%m%d", "%Y", "%Y.%m", "day %j of %Y"])
def test_explicit_date_format_is_applied(date_format):
    timestamps = pd.date_range("2011-01-01", periods=12, freq="YS")
    result = fit(
        write_text(to_csv(make_date_frame(timestamps.strftime(date_format), timestamps))), "y", date_format=date_format
    )
    assert get_coefficients(result) == approx([1])
    assert result.predict({"when": timestamps[:1].strftime(date_format).tolist()}) == approx([14975])


def test_date_format_does_not_affect_other_numeric_columns():
    frame = pd.DataFrame({"day": [1012020, 2012020, 11012020, 5012020], "code": [1019999, 1, 2, 3], "y": [1, 2, 11, 5]})
    assert fit(frame, "y", date_format="%d%m%Y").coefficients == approx({"day": 1, "code": 0}, abs=1e-9)


@pytest.mark.parametrize("date_format", ["%d-%b", "%b-%d", "%m/%d", "%G-W%V", "%Y-W%W", "%Y-%U", "%Y%m%d%H"])
def test_date_format_may_omit_fields(date_format):
    timestamps = pd.date_range("2000-01-02" if "U" in date_format else "2000-01-03", periods=20, freq="7D")
    result = fit(
        write_text(to_csv(make_date_frame(timestamps.strftime(date_format), timestamps))), "y", date_format=date_format
    )
    assert (get_coefficients(result), result.intercept) == (approx([1]), approx(0, abs=1e-6))


def test_date_format_skips_short_numbers_and_warns_if_unused():
    x = np.array([[191230, 105], [191231, 203], [200101, 1104], [200102, 301]])
    assert get_coefficients(fit(x, np.arange(4) + x[:, 1], date_format="%y%m%d")) == approx([1, 1])
    assert "No column has dates like '%d/%m/%Y'" in join_notes(
        fit(write_text(to_csv()), "price", date_format="%d/%m/%Y")
    )
    assert "first of its month" in join_notes(fit({"when": ["2014/01", "2014/02", "2014/05"], "y": [1, 2, 4]}, "y"))


def test_prediction_accepts_dates_as_elapsed_days():
    result = fit(HOUSES, "price", exclude="city")
    assert result.predict(result.encode(HOUSES)[0].numpy()) == approx(result.predict(HOUSES))
