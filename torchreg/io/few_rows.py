"""The fast path for predicting a few in-memory rows, where building polars series would cost more than the model.

It accepts only cells that need no parsing: numbers, datetimes and exact matches of known levels. For any other cell it
returns None, and `encode` applies the rules for missing markers, text, units and fuzzy levels.
"""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from torchreg.io.columns import IN_MEMORY_LABEL, RowOrigin
from torchreg.io.encoded_batch import EncodedBatch
from torchreg.io.schema import BOOLEAN_LEVELS, MISSING_LEVEL, Schema

MAX_CELL_COUNT = 1000
_EPOCH = datetime(1970, 1, 1)
_DAY = timedelta(days=1)


def encode_few_rows(data: Any, schema: Schema, with_weight: bool) -> EncodedBatch | None:
    """Return the batch that `encode` would, or None if `data` needs `encode`.

    `with_weight` requests the weight column if `data` has one, which only `encode` reads.
    """
    rows = None if schema.vector_lengths or schema.na_values else _to_row_mappings(data)
    if not rows or (with_weight and any(schema.weight_column in row for row in rows)):
        return None
    try:
        x = [[_to_float(row[name], name in schema.date_formats) for name in schema.numeric_names] for row in rows]
        codes = [[lookup[_to_level(row[name])] for name, lookup in schema.level_codes.items()] for row in rows]
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    origin = RowOrigin(IN_MEMORY_LABEL, range(len(rows)))
    return EncodedBatch(origin, np.array(x, np.float64), np.array(codes, np.int32) if schema.levels else None)


def _to_row_mappings(data: Any) -> list[Mapping[str, Any]] | None:
    """Return one mapping for each row, or None unless `data` is a table of at most `MAX_CELL_COUNT` cells."""
    if isinstance(data, list):
        return data if data and isinstance(data[0], Mapping) and len(data) * len(data[0]) <= MAX_CELL_COUNT else None
    if isinstance(data, Mapping):
        columns = list(data.values())
        lengths = {len(cells) if isinstance(cells, list | tuple | np.ndarray) else None for cells in columns}
        if len(lengths) != 1 or None in lengths or len(columns) * len(columns[0]) > MAX_CELL_COUNT:
            return None
        names, rows = list(data), zip(*columns, strict=True)
    elif len(getattr(data, "shape", ())) != 2 or data.shape[0] * data.shape[1] > MAX_CELL_COUNT:
        return None
    elif hasattr(data, "iloc"):
        names, rows = data.columns.tolist(), data.to_numpy(object).tolist()
    else:
        return data.to_dicts() if hasattr(data, "to_dicts") else None
    return [dict(zip(names, row, strict=True)) for row in rows] if len(set(names)) == len(names) else None


def _to_float(cell: Any, is_date: bool) -> float:
    """Return a number, or with `is_date` a datetime as days since 1970-01-01. Raise TypeError for any other `cell`."""
    if is_date:
        if isinstance(cell, datetime):
            return float((cell - _EPOCH) / _DAY)
    elif isinstance(cell, int | float | np.floating | np.integer | np.bool_) and not isinstance(cell, np.timedelta64):
        return float(cell)
    raise TypeError(cell)


def _to_level(cell: Any) -> str:
    """Return the level name of a boolean, string or integer. Raise TypeError for other cells and `MISSING_LEVEL`."""
    if isinstance(cell, bool | np.bool_):
        return BOOLEAN_LEVELS[bool(cell)]
    if not isinstance(cell, str | int | np.int64 | np.int32) or cell == MISSING_LEVEL:
        raise TypeError(cell)
    return str(cell)
