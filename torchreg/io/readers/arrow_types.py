"""Convert the Arrow types that polars lacks, and pandas' extension types, to plain Arrow types."""

import json
from typing import Any

import pyarrow


def convert_arrow_types(batch: pyarrow.RecordBatch | pyarrow.Table) -> pyarrow.RecordBatch | pyarrow.Table:
    """Convert decimals to float64, time zones to UTC, periods to dates, intervals to strings and tensors to vectors."""
    for index, field in enumerate(batch.schema):
        extension, metadata = _get_pandas_extension(field)
        if pyarrow.types.is_decimal(field.type):
            column = batch.column(index).cast(pyarrow.float64())
        elif pyarrow.types.is_timestamp(field.type) and field.type.tz:
            column = batch.column(index).cast(pyarrow.timestamp(field.type.unit, "UTC"))
        elif isinstance(field.type, pyarrow.FixedShapeTensorType) and _is_row_major(field.type):
            column = batch.column(index).cast(field.type.storage_type)
        elif extension == "pandas.period":
            column = _to_period_starts(batch.column(index).cast(pyarrow.int64()), metadata["freq"])
        elif extension == "pandas.interval" and pyarrow.types.is_dictionary(field.type):
            column = _format_intervals(batch.column(index), metadata["closed"])
        else:
            continue
        batch = batch.set_column(index, field.name, column)
    return batch


def _get_pandas_extension(field: pyarrow.Field) -> tuple[str, Any]:
    """Return the extension's name and decoded metadata. They are on the type if pandas is loaded, else on the field."""
    metadata = field.metadata or {}
    name = getattr(field.type, "extension_name", None) or metadata.get(b"ARROW:extension:name", b"").decode()
    if not name.startswith("pandas."):
        return name, None
    return name, json.loads(metadata.get(b"ARROW:extension:metadata") or field.type.__arrow_ext_serialize__())


def _is_row_major(tensor_type: pyarrow.FixedShapeTensorType) -> bool:
    return all(axis == index for index, axis in enumerate(tensor_type.permutation or ()))


def _to_period_starts(ordinals: pyarrow.Array, frequency: str) -> pyarrow.Array:
    """Convert the `ordinals` of periods to the timestamps of their starts. pandas 2.1 called the `frequency` Y "A"."""
    import pandas

    periods = pandas.PeriodIndex.from_ordinals(ordinals.fill_null(pandas.NaT.value), freq=frequency.replace("A-", "Y-"))
    return pyarrow.array(periods.to_timestamp())


def _format_intervals(cells: pyarrow.DictionaryArray, closed: str) -> pyarrow.DictionaryArray:
    """Replace each interval by pandas' name for it, such as "(0, 1]" if `closed` is "right"."""
    from pandas import Interval

    names = [str(Interval(**bounds, closed=closed)) for bounds in cells.dictionary.to_pylist()]
    return pyarrow.DictionaryArray.from_arrays(cells.indices, names, ordered=cells.type.ordered)
