"""Parquet files, streamed in bounded memory whatever the size of their row groups."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pyarrow.parquet import ParquetFile

from torchreg.config.options import Options
from torchreg.io.columns import HEAD_ROW_COUNT, translate_read_errors
from torchreg.io.readers.arrow import ArrowTable
from torchreg.io.readers.table import RawBatches

BATCH_CELLS = 2**21


class ParquetTable(ArrowTable):
    """A chunk is one or more row groups. `decimal` is the default decimal mark of string columns."""

    def __init__(self, path: Path, options: Options, decimal: str | None) -> None:
        self._path = path
        with translate_read_errors(str(path), "Parquet"), self._open_file() as file:
            self._group_sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            head = next(file.iter_batches(HEAD_ROW_COUNT)) if any(self._group_sizes) else file.read()
            super().__init__(head, file.schema_arrow, str(path), options, decimal)

    def _open_file(self) -> ParquetFile:
        return ParquetFile(self._path, pre_buffer=False, buffer_size=2**16)  # the defaults load an entire row group

    def _iter_raw_chunks(self, columns: list[str], numeric_columns: set[str]) -> Iterator[RawBatches]:
        starts = np.cumsum([0, *self._group_sizes])[:-1]
        batch_size = max(1, BATCH_CELLS // self._count_cells_per_row(columns))
        # Small row groups share a chunk, because each chunk reopens the file.
        for groups in np.split(np.arange(len(starts)), np.flatnonzero(np.diff(starts // batch_size)) + 1):
            if len(groups):
                yield self._read_groups(groups.tolist(), columns, int(starts[groups[0]]) + 1, batch_size)

    def _read_groups(self, groups: list[int], columns: list[str], first_row: int, batch_size: int) -> RawBatches:
        """Yield the row `groups` in batches of `batch_size` rows, numbered from the 1-based `first_row`."""
        with translate_read_errors(self.label, "Parquet"), self._open_file() as file:
            for batch in file.iter_batches(batch_size, groups, [self._stored_names[name] for name in columns]):
                yield from self._convert_batch(batch, columns, first_row)
                first_row += len(batch)
