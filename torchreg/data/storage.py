"""Arrays that may be larger than memory: `DiskArray` reads one from a file, and `Spool` builds one from chunks."""

import math
import os
import tempfile
import warnings
from dataclasses import dataclass, replace
from typing import IO, Any, Literal

import numpy as np
import torch

from torchreg.errors import TrainingError

SPOOL_MEMORY = 2**26  # bytes that a spool holds before it spills to disk
MAX_MAPPED_BYTES = 2**25  # of a file that one memory map touches, when a read selects rows or columns
_TORCH_DTYPES = frozenset(map(np.dtype, "?bBhilqefd"))


def as_tensor(array: np.ndarray | torch.Tensor) -> torch.Tensor:
    """Share the memory of `array` if torch supports its dtype and strides. Otherwise copy it to float64."""
    if isinstance(array, torch.Tensor):
        return array
    if array.dtype not in _TORCH_DTYPES or min(array.strides) < 0 or array.strides[0] % array.itemsize:
        array = array.astype(np.float64)
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore"):  # torch warns about read-only arrays, which are never written here
        return torch.from_numpy(array)


@dataclass(frozen=True)
class DiskArray:
    """An array in a file. Each read creates a new memory map, so that pages already read leave resident memory."""

    file: IO[bytes] | str
    dtype: np.dtype
    stored_shape: tuple[int, ...]
    offset: int = 0  # in bytes
    order: Literal["C", "F"] = "C"
    columns: Any = ...  # a NumPy index into the stored columns

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self._map_file()[:0][:, self.columns].shape[1:])

    def __len__(self) -> int:
        return self.stored_shape[0]

    def select_columns(self, columns: Any) -> "DiskArray":
        """Replace the column selection. `columns` indexes the stored columns, not those selected so far."""
        return replace(self, columns=columns)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        """Read a slice of rows, or rows by ascending index."""
        step = max(1, MAX_MAPPED_BYTES // max(1, self.dtype.itemsize * math.prod(self.stored_shape[1:])))
        chunks: list[Any]
        if isinstance(rows, slice) and rows.step not in (None, 1):
            rows = np.arange(*rows.indices(len(self)))
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            if stop - start <= step or self.columns is ...:
                return self._map_file()[rows][:, self.columns]
            chunks = [slice(chunk_start, min(chunk_start + step, stop)) for chunk_start in range(start, stop, step)]
        else:
            chunks = np.split(rows, np.flatnonzero(np.diff(rows // step)) + 1)
        # Reading even one column touches every page of its rows, so map and copy one chunk at a time.
        result = np.empty((stop - start if isinstance(rows, slice) else len(rows), *self.shape[1:]), self.dtype)
        position = 0
        for chunk in chunks:
            values = self._map_file()[chunk][:, self.columns]
            result[position : position + len(values)] = values
            position += len(values)
        return result

    def _map_file(self) -> np.ndarray:
        # Read-only and shared: the operating system rejects a private mapping that is larger than memory.
        return np.asarray(np.memmap(self.file, self.dtype, "r", self.offset, self.stored_shape, self.order))


class Spool:
    """Concatenates chunks of rows in memory, or in a temporary file once they exceed `memory_limit` bytes.

    The file is unlinked, so it disappears after any exit, including SIGKILL. Child processes may inherit it.
    """

    def __init__(self, memory_limit: float | None = None) -> None:
        self._memory_limit = SPOOL_MEMORY if memory_limit is None else memory_limit
        self._chunks: list[np.ndarray] = []
        self._file: IO[bytes] | None = None
        self._dtype: np.dtype = np.dtype(np.float64)
        self._row_count = self._byte_count = 0

    def append(self, chunk: np.ndarray) -> None:
        self._chunks.append(chunk)
        if self._file is None:  # the file's dtype is the common one of the chunks appended before it was opened
            self._dtype = np.result_type(self._dtype, chunk.dtype) if self._row_count else chunk.dtype
        self._row_shape = chunk.shape[1:]
        self._row_count += len(chunk)
        self._byte_count += chunk.nbytes
        if self._byte_count > self._memory_limit:
            self._spill_chunks()
        elif self._memory_limit < math.inf:  # a view of one column would keep its entire base array alive
            self._chunks[-1] = chunk.copy()

    def finish(self) -> np.ndarray | DiskArray:
        if self._file is None:
            return self._chunks[0] if len(self._chunks) == 1 else np.concatenate(self._chunks)
        return DiskArray(self._file, self._dtype, (self._row_count, *self._row_shape))

    def _spill_chunks(self) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="torchreg-")  # noqa: SIM115
                os.set_inheritable(self._file.fileno(), True)
            for chunk in self._chunks:
                self._file.write(np.ascontiguousarray(chunk, self._dtype).data)
            self._file.flush()
        except OSError as error:
            raise TrainingError(
                f"Could not cache the rows in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a directory with 8 bytes free for each cell."
            ) from None
        self._chunks.clear()
