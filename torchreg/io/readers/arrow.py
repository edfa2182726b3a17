"""Arrow IPC (Feather) files and streams, and the base class that they share with Parquet."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import polars as pl
import pyarrow

from torchreg.config.options import Options
from torchreg.errors import InputError, format_names
from torchreg.io.columns import HEAD_ROW_COUNT, translate_read_errors
from torchreg.io.readers.arrow_types import convert_arrow_types
from torchreg.io.readers.table import RawBatches, TypedTable, to_columns


class ArrowTable(TypedTable):
    """A file with an Arrow `schema`, whose metadata may record the index and the categories of a pandas frame."""

    def __init__(
        self, head: pyarrow.RecordBatch, schema: pyarrow.Schema, label: str, options: Options, decimal: str | None
    ) -> None:
        unnamed_index = [name for name in head.schema.names if name.startswith("__index_level_")]
        head = convert_arrow_types(head.drop_columns(unnamed_index))
        super().__init__(pl.DataFrame(head), label, options, decimal)
        metadata = schema.pandas_metadata or {"index_columns": [], "columns": []}
        self._is_ordered = {  # for each pandas Categorical, also those that became partition directories
            column["field_name"]: column["metadata"]["ordered"]
            for column in metadata["columns"]
            if column["pandas_type"] == "categorical"
        }
        self.index_columns = [name for name, key in self._stored_names.items() if key in metadata["index_columns"]]
        for name, key in self._stored_names.items():
            if getattr(head.schema.field(key).type, "ordered", False) and len(head):
                self.categories[name] = head.column(key).dictionary.cast("string").to_pylist()

    def add_partition(self, values: Mapping[str, str | None]) -> None:
        """Also restore the Categoricals that are stored without a dictionary: numbers and partition columns."""
        super().add_partition(values)
        keys = {name: self._stored_names.get(name, name) for name in self.names if name not in self.categories}
        restored = {name: self._is_ordered[key] for name, key in keys.items() if key in self._is_ordered}
        self.categories |= dict.fromkeys(restored, ())
        if ordered := [name for name in restored if restored[name] and len(self.head[name])]:
            self.warnings = [
                f"Parquet did not store the order of the levels of {format_names(ordered)}, so they count as sorted. "
                "It keeps the order of text levels outside partition_cols, and Feather keeps any order."
            ]

    def _convert_batch(self, batch: pyarrow.RecordBatch, columns: list[str], first_row: int) -> RawBatches:
        """Return the `columns` of `batch` as one raw batch, whose row numbers start at the 1-based `first_row`."""
        frame = pl.DataFrame(convert_arrow_types(batch.select([self._stored_names[name] for name in columns])))
        return [(to_columns(frame, columns), range(first_row, first_row + len(batch)))]


class IpcTable(ArrowTable):
    """Each record batch is one chunk. `decimal` is the default decimal mark of string columns."""

    def __init__(self, path: Path, options: Options, decimal: str | None) -> None:
        self._path = path
        head = next(self._iter_record_batches(), None)
        if head is None:
            raise InputError(f"{path} has no rows. Give a table with a row for each observation.")
        with translate_read_errors(str(path), "Arrow"):
            super().__init__(head.slice(0, HEAD_ROW_COUNT), head.schema, str(path), options, decimal)

    def _iter_record_batches(self) -> Iterator[pyarrow.RecordBatch]:
        with translate_read_errors(str(self._path), "Arrow"), self._path.open("rb") as file:
            if file.peek(6).startswith(b"ARROW1"):
                reader = _open_ipc_file(file)
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:
                yield from pyarrow.ipc.open_stream(file)

    def _iter_raw_chunks(self, columns: list[str], numeric_columns: set[str]) -> Iterator[RawBatches]:
        first_row = 1
        for batch in self._iter_record_batches():
            yield self._convert_batch(batch, columns, first_row)
            first_row += len(batch)


def _open_ipc_file(file: BinaryIO) -> pyarrow.ipc.RecordBatchFileReader:
    """Work around the TypeError that a `pandas.cut` column raises while pandas' interval type is registered."""
    try:
        return pyarrow.ipc.open_file(file)
    except TypeError:
        import pandas

        interval_type = pyarrow.array(pandas.arrays.IntervalArray.from_breaks([0, 1])).type
        pyarrow.unregister_extension_type(interval_type.extension_name)
        try:
            return pyarrow.ipc.open_file(file)
        finally:
            pyarrow.register_extension_type(interval_type)
