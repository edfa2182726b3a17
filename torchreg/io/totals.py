"""Detect and drop a row of totals at the end of a text file or worksheet."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from torchreg.io.parsing import units
from torchreg.io.readers.table import Batch, Table

TOTAL_LABEL = re.compile(r"(?i)\b(totals?|totale|totaal|sum|summe|gesamt)\b|合计|合計|итого")
MIN_ROWS = 4  # above an unlabeled total; among fewer, such as 1, 2, 3, a sum matches by chance
MIN_NONZERO_TERMS = 3  # in a sum; a rare indicator often equals the sum of the cells above it
MAX_FOOTER_ROWS = 10  # without numbers, such as a citation, that may follow the total
MAX_TESTED_COLUMNS = 20

type ColumnUnits = Mapping[str, str | None]  # numeric columns, each with its unit or None


def iter_chunks_without_total(
    table: Table,
    columns: Sequence[str],
    parsed_columns: Collection[str],
    column_units: ColumnUnits,
    date_columns: Collection[str],
    detect_by_sum: bool,
) -> Iterator[Iterable[Batch]]:
    """Yield `table.iter_chunks(columns, parsed_columns)` without a final row of totals or the footer below it.

    A label such as "Total" in a numeric or date column identifies that row. With `detect_by_sum`, so do cells that
    equal the sums of the numeric columns. The table's warnings record the dropped row.
    """
    tested_units = dict(list(column_units.items())[-MAX_TESTED_COLUMNS:])

    def find_total_row(batch: Batch) -> int | None:
        row_count = len(batch.origin.row_numbers)
        tested = replace(batch, columns={name: batch.columns[name] for name in tested_units})
        tail = _parse_numbers(_slice_batch(tested, slice(-1 - MAX_FOOTER_ROWS, None)), tested_units)
        last_row = row_count - 1 - int(np.isfinite(tail).any(axis=1)[::-1].argmax())  # the last one with a number
        for row, name in itertools.product(range(last_row, row_count), [*column_units, *date_columns]):
            if _is_total_label(batch.columns[name], row):
                return row
        if not (detect_by_sum and tested_units):
            return None
        is_labeled = any(_is_total_label(cells, last_row) for cells in batch.columns.values())
        body = _slice_batch(tested, slice(last_row + 1))
        return last_row if _is_last_row_sum(body, table, tested_units, is_labeled) else None

    def drop_total(last_chunk: Iterable[Batch]) -> Iterator[Batch]:
        for batch in last_chunk:  # text files and workbooks have one batch in each chunk
            if (row := find_total_row(batch)) is not None:
                row_numbers = batch.origin.row_numbers
                warning = f"Left out row {row_numbers[row]} of {table.label}: it holds the totals of the rows above it."
                if row + 1 < len(row_numbers):
                    warning += " The rows below it are left out too."
                table.warnings = [*table.warnings, warning]
                batch = _slice_batch(batch, slice(row))
            if len(batch.origin.row_numbers):
                yield batch

    # A column that the model does not use may hold the label.
    read_columns = list(dict.fromkeys([*columns, *table.names[:MAX_TESTED_COLUMNS]]))
    chunks = itertools.chain(table.iter_chunks(read_columns, parsed_columns), [None])
    for chunk, next_chunk in itertools.pairwise(chunks):
        assert chunk is not None
        yield drop_total(chunk) if next_chunk is None else chunk


def _slice_batch(batch: Batch, rows: slice) -> Batch:
    columns = {name: cells[rows] for name, cells in batch.columns.items()}
    return replace(batch, columns=columns, origin=batch.origin.slice_rows(rows))


def _is_total_label(cells: pl.Series, row: int) -> bool:
    """Whether `cells[row]` matches `TOTAL_LABEL` and is unique. A repeated one is a name, such as the brand Total."""
    return cells.dtype == pl.String and bool(TOTAL_LABEL.search(cells[row] or "")) and (cells == cells[row]).sum() == 1


def _is_last_row_sum(batch: Batch, table: Table, column_units: ColumnUnits, is_labeled: bool) -> bool:
    """Whether the last row of `batch`, the end of `table`, sums the rows above it. `is_labeled` loosens the test."""
    values = _parse_numbers(batch, column_units)
    last = values[-1]
    is_largest = abs(last) > 1.1 * abs(np.nan_to_num(values[:-1])).max(axis=0, initial=0)  # unlike a sorted column
    if not is_labeled and is_largest.sum() < 2:  # read the file again only for a likely total
        return False
    # The chunks include the last row, so the accumulators start by subtracting it.
    sums = -np.nan_to_num(last)
    term_counts = np.full(len(last), -1)
    row_count = -1
    for chunk in table.iter_chunks(list(column_units), [name for name, unit in column_units.items() if unit is None]):
        for block in (np.nan_to_num(_parse_numbers(chunk_batch, column_units)) for chunk_batch in chunk):
            sums += block.sum(axis=0)
            term_counts += np.count_nonzero(block, axis=0)
            row_count += len(block)
    is_testable = (term_counts >= MIN_NONZERO_TERMS) & (last != 0)
    if is_labeled:  # its cells may be rounded, and some may be means
        return bool((np.isclose(last, sums, rtol=1e-3, atol=0) & is_testable).any())
    match_count = np.count_nonzero(np.isclose(last, sums, rtol=1e-6, atol=0) & is_testable & is_largest)
    return bool(row_count >= MIN_ROWS and match_count >= 2 and 2 * match_count >= np.isfinite(last).sum())


def _parse_numbers(batch: Batch, column_units: ColumnUnits) -> np.ndarray:
    """Return the columns as (rows, columns) float64, with NaN for every cell that is not a finite number."""
    number_format = batch.number_format
    values = np.empty((len(column_units), len(batch.origin.row_numbers)))
    for column, (name, unit) in zip(values, column_units.items(), strict=True):
        if not (cells := batch.columns[name]).dtype.is_numeric():
            text = number_format.mask_missing(cells)
            cells = units.parse_quantities(text, unit, number_format) if unit else number_format.parse_numbers(text)
        column[:] = cells.to_numpy()
    return np.where(np.isfinite(values), values, np.nan).T
