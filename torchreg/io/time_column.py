"""Find and parse a table's time column, whether or not it is an input."""

import re
from functools import partial

import numpy as np
import polars as pl

from torchreg.config.options import Options
from torchreg.errors import InputError
from torchreg.io.column_types import infer_type, is_opaque, record_date_format
from torchreg.io.labels import Label
from torchreg.io.levels import factorize_cells
from torchreg.io.parsing import dates
from torchreg.io.readers.table import Batch, LevelOrder, TableSource
from torchreg.io.schema import Schema
from torchreg.io.value_sample import sample_column

REPEAT_SAMPLE_SIZE = 2**13  # cells that decide whether to parse only the distinct ones
_BIRTH_DATE_NAME = re.compile(r"birth|(?<![a-z])(born|dob|bday)(?![a-z])", re.IGNORECASE)
_MAY_BE_DATE = re.compile(r"(?![-+]?\d*[.,]?\d*(e[-+]?\d+)?$).*\d\d|(19|20)\d{6}(\.0)?$", re.IGNORECASE)


def find_date_labels(source: TableSource, schema: Schema, options: Options) -> tuple[list[Label], list[str]]:
    """Return a time label for each date column, and the errors of unused columns whose dates are ambiguous.

    Birth dates are skipped, because they do not say when a row was observed.
    """
    inferred_categories = () if options.categorical or options.formula else schema.levels.keys() - source.categories
    non_date_names = {*schema.numeric_names, *schema.target_columns, *inferred_categories} - schema.date_formats.keys()
    labels, errors = [], []
    for name in source.names:
        if name in non_date_names or _BIRTH_DATE_NAME.search(name):
            continue
        if name in schema.date_formats:
            labels.append(Label("time", name, True))
        elif _may_hold_dates(source, name, skips_missing=options.split == "ordered"):
            try:
                if (date_schema := _infer_date_schema(source, name, options)).date_formats:
                    labels.append(Label("time", name, True, parse=partial(_parse_times, name, date_schema, ())))
            except InputError as error:
                errors.append(str(error))
    return labels, errors


def make_time_label(source: TableSource, name: str, schema: Schema, options: Options) -> Label:
    """Return the label of the column `name`, which holds dates, numbers or an ordered category."""
    if name in schema.numeric_names:
        return Label("time", name, True)
    if is_opaque(dtype := source.head[name].dtype):
        raise InputError(f"--time names {name!r}, which holds {dtype.base_type()}. Name a column of dates or numbers.")
    parse = partial(_parse_times, name, _infer_date_schema(source, name, options), source.categories.get(name, ()))
    return Label("time", name, True, parse=parse)


def parse_head_numbers(source: TableSource, name: str) -> np.ndarray:
    """Return the first cells of the column `name` as float64, with NaN for a cell that is no number."""
    head = source.head[name]
    return np.empty(0) if is_opaque(head.dtype) else head.cast(pl.String).cast(pl.Float64, strict=False).to_numpy()


def _may_hold_dates(source: TableSource, name: str, skips_missing: bool) -> bool:
    """Test a few cells, which is far cheaper than `infer_type`. Every table must have the column `name`.

    With `skips_missing`, the cells are the first non-missing ones, which costs a pass if the column is empty.
    """
    if any(name not in table.head or is_opaque(table.head[name].dtype) for table in source.tables):
        return False
    cells = source.sample_valid_cells(name) if skips_missing else source.head[name]
    return any(_MAY_BE_DATE.match(str(cell).strip()) for cell in cells[:: 1 + len(cells) // 8].to_list())


def _infer_date_schema(source: TableSource, name: str, options: Options) -> Schema:
    """Return a schema that has the date format of the column `name`, if it holds dates."""
    schema = Schema([])
    if len(cells := source.sample_valid_cells(name)):
        kind, date_format = infer_type(source, name, cells, options)
        if kind != "date" and cells.dtype == pl.String and cells.str.contains(dates.DATE_LIKE_PATTERN).any():
            kind, date_format = infer_type(source, name, sample_column(source, name), options)  # as for an input
        if kind == "date":
            record_date_format(schema, source, name, date_format, options)
    return schema


def _parse_times(name: str, schema: Schema, level_order: LevelOrder, batch: Batch) -> np.ndarray:
    """Return the column `name` as float64 (rows,), with NaN for a cell that is missing or is no time."""
    cells = batch.columns[name]
    if cells.dtype.is_temporal():
        return dates.to_elapsed_days(cells).to_numpy()
    has_repeats = 2 * cells.head(REPEAT_SAMPLE_SIZE).n_unique() < min(len(cells), REPEAT_SAMPLE_SIZE)
    distinct, indices = factorize_cells(cells) if has_repeats else (cells, slice(None))
    text = batch.number_format.mask_missing(dates.to_date_text(distinct))
    if len(level_order):
        times = text.cast(pl.Enum(level_order), strict=False).to_physical()
    elif date_format := schema.date_formats.get(name):
        times = dates.parse_dates(text, date_format, schema.century_starts.get(name, dates.DEFAULT_CENTURY_START))
    else:
        times = batch.number_format.parse_numbers(text)
    return times.cast(pl.Float64).to_numpy()[indices]
