"""Which cells are one level, across containers, in training and in prediction."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import fit, get_coefficients, to_csv, write_text
from pytest import approx

import torchreg
from torchreg import InputError

DAYS = pd.to_datetime(["2020-01-13", "2020-02-03", "2020-03-02"])


def make_frame(levels):
    """Return 12 rows in which y is x plus 10 times the index of the level in column c."""
    indices = np.arange(12) % len(levels)
    x = np.arange(12.0) ** 2
    return pd.DataFrame({"x": x, "c": pd.Series(levels)[indices].array, "firm": "a:b", "y": x + 10 * indices})


def get_levels(result):
    return result._original_fit.schema.levels["c"]


@pytest.mark.parametrize("codes", [["250", "250.0", "V70"], ["250", "250.0", "250.1", "250.10"]])
def test_codes_that_are_equal_as_numbers_stay_distinct(codes):
    frame = make_frame(codes)
    result = fit(write_text(to_csv(frame)), "y", features=["x", "c"], categorical="c")
    assert get_levels(result) == codes
    for data in ("t.csv", frame, frame.to_dict("records")):
        assert result.predict(data) == approx(frame.y, abs=1e-8)


@pytest.mark.parametrize("absorbed", ["c", "firm:c"])
@pytest.mark.parametrize(
    "spellings",
    [
        (["01001", "01003", "56045"], [1001, 1003, 56045]),
        (["0,50", "1,0", "12,25"], np.float32([0.5, 1, 12.25])),
        (["TRUE", "False"], [1, 0]),
        (DAYS.strftime("%d/%m/%Y"), DAYS),
        (DAYS.strftime("%m/%d/%Y"), DAYS.strftime("%d/%m/%Y")),
    ],
    ids=lambda spellings: spellings[0][0],
)
def test_levels_match_in_another_spelling(spellings, absorbed):
    text, frame = map(make_frame, spellings)
    path = write_text(to_csv(text))
    for training, new in ((path, frame), (frame, path)):
        assert fit(training, formula=f"y ~ x | {absorbed}").predict(new) == approx(frame.y, abs=1e-6)


def test_spelling_matters_in_a_column_that_has_two_spellings_of_a_value():
    result = fit(make_frame(["01", "1", "2"]), formula="y ~ x + C(c)")
    assert get_levels(result) == ["01", "1", "2"]
    assert result.predict({"x": [0, 0], "c": ["02", "2"]}) != approx([20, 20])


def test_ambiguous_date_levels_are_read_as_in_training_or_refused():
    row = {"x": [0], "c": ["03/02/2020"], "firm": ["other"]}
    assert fit(make_frame(DAYS.strftime("%d/%m/%Y")), formula="y ~ x | c").predict(row) == approx([10])
    with pytest.raises(InputError, match="day-first or month-first"):
        fit(make_frame(DAYS), formula="y ~ x | c").predict(row)


@pytest.mark.parametrize(
    ("text", "typed", "expected"),
    [
        (["-0.0", "2.0", "10.0"], [0, 2, 10], ["0", "2", "10"]),
        (DAYS.strftime("%d.%m.%Y"), DAYS, list(DAYS.strftime("%Y-%m-%d"))),
    ],
)
def test_files_with_different_spellings_share_levels_and_clusters(text, typed, expected):
    write_text(to_csv(make_frame(text)), "part1.csv")
    write_text(pl.from_pandas(make_frame(typed)).write_csv(), "part2.csv")
    result = fit("part*.csv", formula="y ~ x + C(c)", cluster="c")
    assert get_levels(result) == expected
    assert result.to_dict()["inference"]["clusters"] == {"c": 3}


def test_shown_spelling_does_not_depend_on_the_row_order():
    frame = make_frame(["OSLO", "Oslo", "Bergen"])[["c", "y"]]
    assert get_levels(fit(frame, "y")) == get_levels(fit(frame[::-1], "y")) == ["Bergen", "Oslo"]


@pytest.mark.parametrize("order", [[2.0, 0.5, 1.0], ["2.0", "0.5", "1.0"], [True, False], DAYS[::-1]])
def test_declared_order_applies_to_unified_spellings(order):
    frame = make_frame(pd.Categorical(order, order, ordered=True))
    assert get_coefficients(fit(frame, formula="y ~ x + C(c)")) == approx([1, 10, 20][: len(order)])


def test_new_text_does_not_match_another_spelling_of_a_code():
    result = fit(make_frame(["1", "250", "7.0", "V70"]), formula="y ~ x | c")
    unseen, *actual = result.predict({"x": [0] * 4, "c": ["V99", "250.0", "0250", "250"]})
    assert actual == approx([unseen, unseen, 10])
    assert unseen != approx(10)
    assert result.predict({"x": [0, 0], "c": [250.0, 7.0]}) == approx([10, 20])


@pytest.mark.parametrize("absorbed", ["c", "firm:c"])
def test_durations_are_levels(absorbed):
    frame = make_frame(pd.to_timedelta(["1h", "90min", "2D"]))
    assert fit(frame, formula=f"y ~ x | {absorbed}").predict(frame) == approx(frame.y, abs=1e-6)


def test_processes_name_levels_from_the_whole_column():
    for index, (numbers, codes) in enumerate([(["1.0", "2.0"], ["250.0", "7"]), (["2", "10"], ["250", "V70"])]):
        write_text(to_csv(make_frame(numbers).assign(code=np.repeat(codes, 6))), f"part{index}.csv")
    options = {"formula": "y ~ x + C(c) + C(code)", "cluster": "c", "accelerator": "cpu"}
    actual, expected = (fit("part*.csv", devices=device_count, **options) for device_count in (2, 1))
    assert actual._original_fit.schema.levels == {"c": ["1", "2", "10"], "code": ["250", "250.0", "7", "V70"]}
    assert actual.to_dict()["inference"]["clusters"] == {"c": 3}
    assert actual.coefficients == approx(expected.coefficients, abs=1e-8)


@pytest.mark.parametrize(
    ("cells", "terms", "expected"),
    [
        (["2,5", "10,5", "1,0"], "+ C(c)", ["1,0", "10,5", "2,5"]),
        (["250.0", "250", "V70"], "+ C(c)", ["250", "V70"]),
        (["a", "#REF!"], "+ C(c)", ["#REF!", "a"]),
        (["01", "1.0", "001"], "+ C(c)", ["01", "1", "001"]),
        (["OSLO", "oslo", "Rome"], "+ c", ["OSLO", "Rome"]),
        (["2020-01-13T10:00", "2020-01-13 11:00"], "+ C(c)", ["2020-01-13 11:00", "2020-01-13T10:00"]),
        ([2**60 + 2, 2**60 + 1], "+ C(c)", [str(2**60 + 2), str(2**60 + 1)]),
        (DAYS[0] + pd.to_timedelta(["5h", "0h"]), "| c:g", [rf"2020-01-13 0{hour}\:00\:00.000000:a" for hour in "05"]),
    ],
)
def test_legacy_run_resumes_with_the_level_order_of_release_0_2(cells, terms, expected):
    frame = make_frame(cells).assign(g="a")
    Path("run").mkdir()
    write_text(json.dumps({"formula": f"y ~ x {terms}", "validation": 0, "solver": "exact"}), "run/options.yaml")
    result = torchreg.fit(frame, resume="run", log_dir="logs", report=False)
    assert list(result._original_fit.schema.levels.values()) == [expected]
    assert torchreg.load("run").predict(frame) == approx(result.predict(frame))


@pytest.mark.parametrize(
    ("text", "typed", "expected"),
    [
        (["01001", "56045"], [1001, 7], ["7", "01001", "56045"]),
        (["250.0", "V70"], [250.0, 0.5], ["0.5", "250.0", "V70"]),
        (["01", "001"], [1, 2], ["001", "01", "1", "2"]),
    ],
)
def test_typed_number_takes_its_only_spelling_in_another_file(text, typed, expected):
    make_frame(text).to_parquet("part1.parquet")
    make_frame(typed).to_parquet("part2.parquet")
    assert get_levels(fit("part*.parquet", formula="y ~ x + C(c)")) == expected
