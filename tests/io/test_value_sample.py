"""Column types follow from a sample of all rows, whatever their order."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from helpers import fit, get_coefficients, join_notes, write_text
from pytest import approx

from torchreg import InputError
from torchreg.config.options import Options
from torchreg.io.column_types import ColumnType, validate_guessed_types
from torchreg.io.readers.sources import open_source
from torchreg.io.readers.text import TextTable
from torchreg.io.roles import assign_roles
from torchreg.io.value_sample import SAMPLE_SIZE, ValueSample
from torchreg.runtime.process_group import SINGLE_PROCESS


def write_runs(cells, values, run_length, name="t.csv", separator=","):
    """Write each cell of the column x, with its value as y, in `run_length` consecutive rows."""
    runs = (f"{cell}{separator}{value}\n" * run_length for cell, value in zip(cells, values, strict=True))
    return write_text(f"x{separator}y\n" + "".join(runs), name)


def test_sample_is_bounded_and_independent_of_order_and_batches():
    cells = pl.Series(np.random.default_rng(0).integers(0, 5000, 20_000)).cast(pl.String)
    expected = ValueSample().add_cells(cells)
    actual = ValueSample()
    for start in range(0, len(cells), 700):
        actual.add_cells(cells.sort().slice(start, 700))
    assert len(actual.values) == SAMPLE_SIZE
    assert actual.values.equals(expected.values)
    assert actual.row_counts.tolist() == [(cells == value).sum() for value in expected.values]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ([f"{n // 60}h {n % 60}m".removeprefix("0h ") for n in range(45, 105, 4)], np.arange(45, 105, 4) * 60),
        ([f"20190304T09{n:02}" for n in range(15)], 17959 + (540 + np.arange(15)) / 1440),
        ([f"20190304T09{n:02}00Z" for n in range(15)], 17959 + (540 + np.arange(15)) / 1440),
        (
            ["900", *(f"{n}K" for n in range(45, 52)), *(f"1.{n}M" for n in range(1, 8))],
            np.r_[0.9, 45:52, 1100:1800:100] * 1e3,
        ),
        (["45K", "1.1M"], np.array([45e3, 1.1e6])),
        ([*map(str, range(6)), *(f"{n} kg" for n in range(6, 15))], np.arange(15)),
    ],
    ids=["durations", "timestamps", "UTC timestamps", "scaled numbers", "two scaled numbers", "late units"],
)
def test_sorted_values_are_numeric(cells, values):
    result = fit(write_runs(cells, values, 200), "y")
    assert result.coefficients == approx({"x": 1}, rel=1e-6)
    assert result.predict({"x": cells[-1:]}) == approx(values[-1:], rel=1e-9)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{day} janv. 2014" for day in range(1, 13)], "holds dates, such as '1 janv. 2014'.*date_format"),
        (["13/01/2020", "14/02/2020", "2020-01-05", "2020-01-06"], "holds dates"),
        ([":"] * 8 + ["1.5", "2.5", "3.5"], "':' is not a number.*na_values"),
        ([":", "-", ".."] * 3 + ["1", "2", "3"], "is not a number.*na_values"),
        (["1"] * 8 + ["a", "b", "c"], "'[ac]' is not a number"),
        ([f"{n} {unit}" for n, unit in enumerate(["kg", "g", "lb", "oz", "t"] * 3)], "is not in g"),
    ],
    ids=["dates", "mixed date formats", "placeholders", "several placeholders", "mostly one number", "many units"],
)
def test_sorted_values_that_do_not_parse_raise_input_error(cells, message):
    for ordered in (cells, cells[::-1]):
        with pytest.raises(InputError, match=message):
            fit(write_runs(ordered, range(len(cells)), 200), "y")


def test_leading_numbers_do_not_make_labels_numeric():
    result = fit(write_runs(["7", "a", "b"], [0, 1, 2], 1100), "y")
    assert result.coefficients == approx({"x[a]": 1, "x[b]": 2})


@pytest.mark.parametrize("separator", [";", "\t"])
def test_late_cell_decides_the_decimal_mark_of_earlier_chunks(small_blocks, separator):
    result = fit(write_runs(["1.234", "2,5"], [2468, 5], 1100, separator=separator), "y")
    assert get_coefficients(result) == approx([2])


def test_processes_agree_on_a_type_that_none_sees_alone():
    options = Options(target="y")
    source = open_source({"x": ["0 kg"], "y": [0]}, options)
    local, remote = (ValueSample(ColumnType("category")) for _ in range(2))
    local.add_cells(pl.Series([f"{n} kg" for n in range(6)] * 2))
    remote.add_cells(pl.Series([f"{n} kg" for n in range(6, 12)] * 2))
    arguments = source, assign_roles(source, options, ()), options, {"x": local}
    validate_guessed_types(*arguments, SINGLE_PROCESS)
    with pytest.raises(InputError, match="the first rows have another type"):
        validate_guessed_types(*arguments, SimpleNamespace(all_gather=lambda sample: [sample, remote]))


def test_repeated_row_numbers_are_left_out_in_any_order():
    rows = [f"{n % 1000},{n % 7},{n % 7}\n" for n in range(2000)]
    for ordered in (rows, sorted(rows)):
        assert fit(write_text(",x,y\n" + "".join(ordered)), "y").coefficients == approx({"x": 1})


@pytest.mark.parametrize("leading_cells", [[""] * 1000, ["2019-12-31"] + ["unknown"] * 999], ids=["missing", "text"])
def test_default_time_column_is_found_after_rows_without_dates(leading_cells):
    cells = leading_cells + [f"2020-01-{1 + n % 28:02}" for n in range(1500)]
    path = write_text("t,x,y\n" + "".join(f"{cell},{n % 7},{n % 5}\n" for n, cell in enumerate(cells)))
    assert "Ordered the rows by 't'" in join_notes(fit(path, "y", features="x", split="ordered"))


def test_file_is_parsed_once_if_its_first_rows_are_typical(monkeypatch):
    calls = []
    parse_chunk = TextTable._parse_chunk
    monkeypatch.setattr(TextTable, "_parse_chunk", lambda *arguments: calls.append(1) or parse_chunk(*arguments))
    rows = (f"{n % 7},{n / 8},store {n % 5},{n % 20} kg,2020-01-{1 + n % 28:02},{n % 11}\n" for n in range(1500))
    fit(write_text("a,b,c,d,e,y\n" + "".join(rows)), "y")
    assert len(calls) == 1
