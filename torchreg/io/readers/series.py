"""Convert one in-memory column to a polars Series. pyarrow is imported only for the dtypes that need it."""

from collections.abc import Sequence
from datetime import date, time, timedelta
from typing import Any

import numpy as np
import polars as pl
import torch

from torchreg.data.blocks import is_scipy_sparse
from torchreg.errors import InputError
from torchreg.io.readers.matrix import to_float_array, to_host_array

_PRIMITIVE_TYPES = {bool, int, float, str, type(None)}


def to_series(cells: Any, name: str) -> pl.Series:
    """Convert a pandas Series, sequence, array or tensor. Further axes become one vector per row."""
    if isinstance(cells, pl.Series):
        return cells
    if is_scipy_sparse(cells):
        raise InputError(f"Column {name!r} is a sparse matrix. Pass it as the data, and the target separately.")
    try:
        if hasattr(cells, "iloc") and cells.ndim == 1:
            return _convert_pandas_column(cells)
        if isinstance(cells, list | tuple | range):
            return _convert_objects(cells)
        values = np.atleast_1d(to_host_array(cells.to_dense() if isinstance(cells, torch.Tensor) else cells))
        if values.dtype.kind == "O" and values.ndim == 1:
            return _convert_objects(values.tolist())
        values = values.reshape(len(values), -1) if values.ndim > 2 else values
        values = values[:, 0] if values.shape[1:] == (1,) else values
        if values.dtype.kind != "c":
            return pl.Series(to_float_array(values) if values.dtype.kind == "f" else values)
    except (NotImplementedError, TypeError, ValueError):
        pass
    dtype = getattr(cells, "dtype", "mixed types")
    raise InputError(f"Column {name!r} holds {dtype}, which cannot be read. Convert it to numbers or text.")


def _is_vector(cell: object) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def _convert_scalars(cells: Sequence[Any]) -> pl.Series:
    """polars casts all cells to the type of the first, so convert mixed types to Python numbers or strings."""
    cells = [cell.to_timestamp() if hasattr(cell, "to_timestamp") else cell for cell in cells]  # pandas.Period
    types = set(map(type, cells)) - {type(None)}
    if len(types) == 1 and issubclass(types.pop(), np.generic | date | time | timedelta):
        return pl.Series(cells, strict=False)
    cells = [cell.item() if isinstance(cell, torch.Tensor | np.bool_) else cell for cell in cells]
    return pl.Series([cell if type(cell) in _PRIMITIVE_TYPES else str(cell) for cell in cells], strict=False)


def _convert_objects(cells: Sequence[Any]) -> pl.Series:
    """Convert Python objects to a scalar column, or to a list column if the first non-missing cell is a vector."""
    if set(map(type, cells)) <= _PRIMITIVE_TYPES:
        return pl.Series(cells, strict=False)
    cells = [cell if _is_vector(cell) or str(cell) not in ("nan", "<NA>", "NaT") else None for cell in cells]
    if not _is_vector(next((cell for cell in cells if cell is not None), None)):
        return _convert_scalars(cells)
    import pyarrow

    vectors = [None if cell is None else np.ravel(to_host_array(cell)) for cell in cells]
    return pl.Series(pyarrow.array([v if v is None or v.dtype.kind == "U" else to_float_array(v) for v in vectors]))


def _convert_pandas_column(cells: Any) -> pl.Series:
    """`cells` is a pandas Series, or an Index of strings."""
    import pyarrow

    from torchreg.io.readers.arrow_types import convert_arrow_types

    if hasattr(cells, "cat"):
        categories = cells.cat.categories
        codes = pl.Series(cells.array.codes)
        codes = codes.set(codes < 0, None) if (codes < 0).any() else codes
        if categories.dtype.kind in "iu":
            return pl.Series(categories.to_numpy()).gather(codes)
        names = _convert_pandas_column(categories.astype("string"))
        return names.cast(pl.Categorical(pl.Categories.random())).gather(codes)
    if hasattr(cells, "sparse"):
        cells = cells.sparse.to_dense()
    elif cells.dtype.name.startswith("period"):
        cells = cells.dt.to_timestamp()
    if isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "biuf":
        return pl.Series(to_float_array(cells) if cells.dtype.kind == "f" else cells.to_numpy())
    if cells.dtype == object:
        if _is_vector(next(iter(cells.dropna()), None)):
            return _convert_objects(cells.tolist())
        cells = cells.astype("string")  # may mix numbers and text, so its type is inferred as for a text file
    return pl.DataFrame(convert_arrow_types(pyarrow.table({"cells": pyarrow.array(cells)}))).to_series()
