"""Random tables give the same schema and fit, or the same error, in any row order, chunk size and format."""

import re
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import fit
from pytest import approx

from torchreg import InputError
from torchreg.io.columns import HEAD_ROW_COUNT

ROW_COUNT = HEAD_ROW_COUNT + 200
START = date(2019, 3, 1)

# By kind, the cell for an integer in [0, 40). Sorting by that integer moves the highest ones beyond the first rows.
VALID_KINDS = {
    "number": lambda n: n * 0.37 - 5,
    "late_decimal": lambda n: n + 0.5 * (n == 39),
    "late_number": lambda n: n * 1.5 if n > 35 else None,
    "number_text": lambda n: "N/A" if n < 3 else f"${n * 1000:,}.50",
    "date": lambda n: START + timedelta(3 * n),
    "day_first_date": lambda n: f"{1 + n // 3:02}/{1 + n % 3:02}/2020",
    "compact_timestamp": lambda n: f"{START + timedelta(n):%Y%m%d}T0930",
    "clock": lambda n: f"{n // 7}:{n:02}:30",
    "duration": lambda n: f"{1 + n // 4}h {n}m",
    "amount": lambda n: f"{70 + 3 * n} bhp",
    "boolean": lambda n: n > 36,
    "label": lambda n: ["Oslo", "OSLO", "New York", "Orléans", None][n // 8],
    "few_amounts": lambda n: f"{2 + n // 14} XL",
    "integer_code": lambda n: 5 * (n // 8) if n else None,
    "float_code": lambda n: n // 8 / 2,
    "text_code": lambda n: ["250", "250.0", "008", "8", "V70"][n // 9],
    "date_code": lambda n: START + timedelta(9 * (n // 8)),
    "empty": lambda n: None,
}
INVALID_KINDS = {
    "late_word": lambda n: "twelve" if n == 39 else str(n),
    "placeholder": lambda n: "-" if n < 25 else str(n),
    "mixed_units": lambda n: f"{n + 1} {'lb' if n == 39 else 'kg'}",
    "ambiguous_date": lambda n: f"{1 + n // 4:02}/{1 + n % 4:02}/2020",
    "unknown_date": lambda n: f"{n % 28 + 1} février {2001 + n}",
}
KINDS = VALID_KINDS | INVALID_KINDS
CODE_KINDS = [kind for kind in KINDS if kind.endswith("_code")]  # named in `categorical`
CATEGORY_KINDS = ["boolean", "label", "few_amounts", *CODE_KINDS]


def make_table(kinds, rng):
    """Return the rows sorted so that each column of `kinds` ascends, with an id column and a target."""
    ranks = np.arange(ROW_COUNT) * 40 // ROW_COUNT
    columns = {"id": [f"user-{index:x}x" for index in range(ROW_COUNT)], "x": rng.normal(size=ROW_COUNT).round(6)}
    y = rng.normal(size=ROW_COUNT)
    for kind in kinds:
        numbers = np.where(ranks < 36, rng.integers(0, 36, ROW_COUNT), rng.integers(36, 40, ROW_COUNT))
        numbers = ranks if kind == kinds[0] else numbers
        columns[kind] = pl.Series(list(map(KINDS[kind], numbers.tolist())), strict=False)
        y += numbers / 10
    return pl.DataFrame(columns | {"y": y.round(6)})


def save(frame, name, write, **keywords):
    write(frame, name, **keywords)
    return name


def save_parts(frame, suffix, write):
    Path(suffix).mkdir(exist_ok=True)
    for index, part in enumerate(frame.iter_slices(ROW_COUNT // 3)):
        write(part, f"{suffix}/part{index}.{suffix}")
    return suffix


FORMATS = {
    "csv": lambda frame: save(frame, "t.csv", pl.DataFrame.write_csv),
    "tabs": lambda frame: save(frame, "t.tsv", pl.DataFrame.write_csv, separator="\t", quote_style="always"),
    "semicolons": lambda frame: save(frame, "s.csv", pl.DataFrame.write_csv, separator=";"),
    "pandas_bars": lambda frame: frame.to_pandas().to_csv("p.txt", sep="|", index=False) or "p.txt",
    "json_lines": lambda frame: save(frame, "t.jsonl", pl.DataFrame.write_ndjson),
    "parquet": lambda frame: save(frame, "t.parquet", pl.DataFrame.write_parquet, row_group_size=170),
    "arrow": lambda frame: frame.to_pandas().to_feather("t.arrow", chunksize=170) or "t.arrow",
    "workbook": lambda frame: frame.to_pandas().to_excel("t.xlsx", index=False) or "t.xlsx",
    "csv_files": lambda frame: save_parts(frame, "csv", pl.DataFrame.write_csv),
    "parquet_files": lambda frame: save_parts(frame, "parquet", pl.DataFrame.write_parquet),
    "pandas": pl.DataFrame.to_pandas,
    "polars": lambda frame: frame,
}
ORDERS = {
    "sorted": lambda frame, seed: frame,
    "reversed": lambda frame, seed: frame.reverse(),
    "shuffled": lambda frame, seed: frame.sample(fraction=1, shuffle=True, seed=seed),
}


def compute_outcome(data, kinds, new_rows):
    """Return the schema, and the coefficients and predictions; or the column that the error names, and no numbers."""
    try:
        result = fit(data, "y", categorical=[kind for kind in kinds if kind in CODE_KINDS], l2=0.01)
    except InputError as error:
        return re.findall(r"column '(\w+)'", str(error))[:1] or str(error), []
    schema = result._original_fit.schema
    numbers = [*result.coefficients.values(), *result.predict(new_rows)]
    return (schema.numeric_names, schema.levels, sorted(schema.date_formats)), numbers


def iter_outcomes(kinds, seed, variant_count, monkeypatch):
    """Yield the name and the outcome of a shuffled CSV file, and then of `variant_count` other ways to store it."""
    rng = np.random.default_rng(seed)
    frame = make_table(kinds, rng)
    new_rows = save(frame.gather_every(7), "new.csv", pl.DataFrame.write_csv)
    yield "reference", compute_outcome(FORMATS["csv"](ORDERS["shuffled"](frame, 0)), kinds, new_rows)
    for index in range(variant_count):
        format_name = list(FORMATS)[(seed * variant_count + index) % len(FORMATS)]
        order = list(ORDERS)[0 if index == 0 else rng.integers(len(ORDERS))]
        chunk_bytes = int(rng.choice([2**14, 2**23]))
        for reader in ("text", "json_lines"):
            monkeypatch.setattr(f"torchreg.io.readers.{reader}.CHUNK_BYTES", chunk_bytes)
        monkeypatch.setattr("torchreg.io.readers.parquet.BATCH_CELLS", chunk_bytes // 8)
        data = FORMATS[format_name](ORDERS[order](frame, seed))
        yield f"{format_name}, {order}, chunks of {chunk_bytes} bytes", compute_outcome(data, kinds, new_rows)


@pytest.mark.parametrize("seed", range(6))
def test_valid_table_has_one_schema_and_fit(seed, monkeypatch):
    kinds = list(VALID_KINDS)[seed::6]
    (_, (expected_schema, expected)), *variants = iter_outcomes(kinds, seed, 2, monkeypatch)
    assert expected, expected_schema
    assert list(expected_schema[1]) == [kind for kind in kinds if kind in CATEGORY_KINDS]
    for name, (actual_schema, actual) in variants:
        assert (actual_schema, actual) == (expected_schema, approx(expected, rel=1e-6, abs=1e-9)), name


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(INVALID_KINDS)))
def test_invalid_column_is_always_refused(seed, kind, monkeypatch):
    for name, outcome in iter_outcomes([kind], seed, 2, monkeypatch):
        assert outcome == ([kind], []), name
