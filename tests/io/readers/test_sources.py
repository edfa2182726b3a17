"""Every format and container gives the same fit and the same predictions."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import HOUSES, fit, get_coefficients, get_saved_solution, make_linear_data, to_csv, write_text
from pyarrow import feather
from pytest import approx
from reader_helpers import HEADER, HOUSES_CSV, LINES, write_file

from torchreg import InputError

SPLIT_ONLY = {"validation": 0.2, "refit": False, "covariance": "none"}  # the coefficients depend on the rows' order


def format_numbers(pattern, translation=None):
    """Return HOUSES with area and price formatted by `pattern`, then mapped by `str.maketrans(*translation)`."""
    table = str.maketrans(*translation) if translation else {}
    return HOUSES.assign(
        **{name: [pattern.format(v).translate(table) for v in HOUSES[name]] for name in ("area", "price")}
    )


def write_directory():
    Path("parts").mkdir()
    write_text("Not a table.", "parts/README.txt")
    HOUSES[:50].to_csv("parts/part-2.csv", index=False)
    HOUSES[50:120].iloc[:, ::-1].rename(columns=str.upper).to_csv("parts/part-10.csv", index=False, sep=";")
    HOUSES[120:].to_parquet("parts/part-11.parquet")
    return "parts"


def write_workbook(name):
    with pd.ExcelWriter(name) as book:
        HOUSES.to_excel(book, index=False, startrow=3, startcol=1)
        book.sheets["Sheet1"].write(0, 0, "House prices")


INPUT_FACTORIES = {
    "clean": lambda: write_text(HOUSES_CSV),
    "semicolons and decimal commas": lambda: write_text(to_csv(sep=";", decimal=",")),
    "quoted decimal commas": lambda: write_text(to_csv(decimal=",")),
    "tabs": lambda: write_text(to_csv(sep="\t"), "t.tsv"),
    "pipes": lambda: write_text(to_csv(sep="|")),
    "runs of whitespace": lambda: write_text(
        "\n".join(f'  {a}   {b}\t"{c}"  {d} {e} ' for a, b, c, d, e in (line.split(",") for line in (HEADER, *LINES)))
    ),
    "all quoted": lambda: write_text(to_csv(quoting=1)),
    "thousands": lambda: write_text(to_csv(format_numbers("{:,.2f}"))),
    "dotted thousands": lambda: write_text(to_csv(format_numbers("{:,.2f}", (",.", ".,")), sep=";")),
    "spaced thousands": lambda: write_text(to_csv(format_numbers("{:,.2f}", (",.", "\u00a0,")), sep=";")),
    "currency": lambda: write_text(to_csv(format_numbers("${:,.2f}"))),
    "bom": lambda: write_text(HOUSES_CSV, encoding="utf-8-sig"),
    "utf-16": lambda: write_text(to_csv(sep="\t", lineterminator="\r\n"), encoding="utf-16"),
    "windows": lambda: write_text(to_csv(lineterminator="\r\n"), encoding="cp1252"),
    "carriage returns": lambda: write_text(to_csv(lineterminator="\r")),
    "padded": lambda: write_text(HOUSES_CSV.replace(",", " , ")),
    "blank rows": lambda: write_text("\n" + HOUSES_CSV.replace("\n", "\n\n", 20).replace("5\n", "5\n,,,,\n") + " \n\n"),
    "trailing columns": lambda: write_text(HOUSES_CSV.replace("\n", ",,\n")),
    "trailing separator below the header": lambda: write_text(HEADER + "\n" + ",\n".join(LINES) + ",\n"),
    "title": lambda: write_text("House prices, 2020 to 2022\nSource: the land registry\n\n" + HOUSES_CSV),
    "padded title": lambda: write_text("House prices,,,,\nYear,2022,,,\n,,,,\n" + HOUSES_CSV),
    "no final line break": lambda: write_text(HOUSES_CSV.rstrip()),
    "row numbers": lambda: write_text(HOUSES.to_csv()),
    "row names from R": lambda: write_text(HOUSES.to_csv(index_label=False)),
    "day first": lambda: write_text(to_csv(date_format="%d/%m/%Y")),
    "month first": lambda: write_text(to_csv(date_format="%m/%d/%y")),
    "named months": lambda: write_text(to_csv(date_format="%d %b %Y")),
    "with times": lambda: write_text(to_csv(date_format="%Y-%m-%dT%H:%M:%SZ")),
    "gzip": lambda: write_file("t.csv.gz", lambda name: Path(name).write_bytes(gzip.compress(HOUSES_CSV.encode()))),
    "parquet": lambda: write_file(
        "t.parquet", lambda name: HOUSES.set_index(HOUSES.index**2).to_parquet(name, row_group_size=30)
    ),
    "arrow": lambda: write_file("t.arrow", HOUSES.to_feather),
    "workbook": lambda: write_file("t.xlsx", write_workbook),
    "directory": write_directory,
    "glob": lambda: write_directory() + "/part-*",
    "polars": lambda: pl.from_pandas(HOUSES),
    "objects": lambda: HOUSES.astype(object),
    "pandas categories": lambda: HOUSES.astype({"city": "category", "rooms": "Int64"}),
}


@pytest.fixture(scope="module")
def houses_fit():
    """Return the result for the in-memory frame, and its predictions."""
    result = fit(HOUSES, "price", **SPLIT_ONLY)
    return result, result.predict(HOUSES)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("variant", INPUT_FACTORIES)
def test_input_variants_give_the_same_fit(variant, is_streamed, houses_fit, request):
    expected, expected_predictions = houses_fit
    if is_streamed:
        request.getfixturevalue("small_blocks")
    data = INPUT_FACTORIES[variant]()
    result = fit(data, "price", **SPLIT_ONLY)
    assert list(result.coefficients) == ["area", "rooms", "sold", "city[Orléans]", "city[Oslo]"]
    assert result.coefficients == approx(expected.coefficients, rel=1e-10)
    assert expected.predict(data) == approx(expected_predictions, rel=1e-12)


def write_partitions(frame, name):
    frame.to_parquet(name, partition_cols=["city"])


WRITERS = {
    **dict.fromkeys(
        ["t.csv", "t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.zip"], lambda frame, name: frame.to_csv(name, index=False)
    ),
    **dict.fromkeys(
        ["t.jsonl", "t.jsonl.gz"],
        lambda frame, name: frame.to_json(name, orient="records", lines=True, date_format="iso"),
    ),
    "t.parquet": pd.DataFrame.to_parquet,
    "partitions": write_partitions,
    "t.feather": lambda frame, name: feather.write_feather(frame, name),
    "t.xlsx": lambda frame, name: frame.to_excel(name, index=False),
}


@pytest.fixture(scope="module")
def incomplete_houses_fit():
    """Return a frame with missing cells, its result, its predictions, and its scores as the validation data."""
    frame = HOUSES.astype({"city": "category"}).assign(garden=HOUSES.index % 3 == 0, kind=["a", "b", None, "b"] * 50)
    frame.loc[::17, "area"], frame.loc[5, "sold"], frame.loc[9, "price"] = np.nan, pd.NaT, np.nan
    frame = frame.set_index(pd.Index(frame.index**2, name="key")).sort_values("city", kind="stable")
    result = fit(frame, "price", validation=0.2)
    scores = get_saved_solution(fit(frame, "price", validation=frame))["validation"]
    return frame, result, result.predict(frame), scores


@pytest.mark.parametrize("name", WRITERS)
def test_formats_give_the_same_fit_with_missing_cells(name, incomplete_houses_fit, small_blocks):
    frame, expected, expected_predictions, expected_scores = incomplete_houses_fit
    WRITERS[name](frame, name)
    assert fit(name, "price", validation=0.2).coefficients == approx(expected.coefficients, rel=1e-9)
    assert expected.predict(name) == approx(expected_predictions, rel=1e-12)
    assert get_saved_solution(fit(frame, "price", validation=name))["validation"] == approx(expected_scores)


@pytest.mark.parametrize(
    ("name", "message"), [("t.arff", "an ARFF file"), ("t.dta", "a Stata file"), ("t.json", "array of JSON rows")]
)
def test_unsupported_format_is_named_in_the_error(name, message):
    with pytest.raises(InputError, match=message):
        fit(write_text("[1, 2]", name), "y")


def test_npy_files_give_the_same_fit_as_arrays(small_blocks):
    x, y = make_linear_data()
    y[7] = np.nan
    np.save("x.npy", np.asfortranarray(x))
    np.save("y.npy", y[:, None])
    np.save("both.npy", np.c_[x[:, :2], y, x[:, 2:]])
    expected = get_coefficients(fit(np.delete(x, 7, 0), np.delete(y, 7), validation=0.2))
    for result in (fit("x.npy", "y.npy", validation=0.2), fit("both.npy", "x2", validation=0.2)):
        assert get_coefficients(result) == approx(expected)
        assert result.predict("x.npy") == approx(x @ expected + result.intercept)


def test_size_limits_raise_input_error(monkeypatch):
    monkeypatch.setattr("torchreg.io.readers.text_stream.MAX_ROW_BYTES", 1000)
    monkeypatch.setattr("torchreg.io.readers.text.CHUNK_BYTES", 500)
    with pytest.raises(InputError, match="a row of more than"):
        fit(write_text("x,y\n" + "1" * 2000), "y")
    monkeypatch.setattr("torchreg.io.categories.MAX_LEVELS", 2)
    with pytest.raises(InputError, match="'city' has more than 2 levels"):
        fit(HOUSES, "price")
    monkeypatch.setattr("torchreg.runtime.devices.get_free_memory", lambda device: 10**9)
    with pytest.raises(InputError, match=r'needs about [\d.]+ GB.*solver="sgd"'):
        fit(*make_linear_data(row_count=6000, column_count=100), degree=2)
