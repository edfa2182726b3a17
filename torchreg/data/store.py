"""The arrays that hold one process's rows, from which blocks are read."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import Block, RowIndex, SparseMatrix, TargetIndex, is_scipy_sparse, take_rows
from torchreg.data.storage import DiskArray
from torchreg.data.timeline import Timeline
from torchreg.linalg.dispatch import NativeArray, convert_like, get_namespace
from torchreg.runtime.devices import CPU, fits_in_memory

FREE_BYTES_PER_INDEX = 64  # a GPU keeps row indices or labels only if it has this much memory free for each row


class DeviceCopy(NamedTuple):
    source: Any  # referenced so that its id is not reused
    rows: Tensor | SparseMatrix  # the local rows of `source`, on the GPU


@dataclass(frozen=True)
class RowStore:
    """This process's rows. `x` to `fold` are None, or arrays with one entry per row that `take_rows` can read.

    A local index counts the rows of this store, and a global index counts the rows of all processes.
    A segment is a range of local rows whose global indices are consecutive.
    """

    x: Any
    codes: Any
    y: Any
    weight: Any
    group: Any = None  # (rows, 1): group ids
    cluster: Any = None  # (rows, 1 or 2): cluster ids
    fold: Any = None  # (rows, 1): fold indices, if the user gave them
    timeline: Timeline | None = None  # if the rows have a time column
    segment_starts: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    segment_global_starts: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    local_slice: slice | None = None  # this process's rows, if `block_arrays` hold the rows of all processes
    device_copies: dict[int, DeviceCopy] = field(default_factory=dict)  # keyed by the id of the source array

    @classmethod
    def from_blocks(cls, blocks: Sequence[Block]) -> "RowStore":
        def concatenate(arrays: Sequence[Any]) -> Any:
            if isinstance(arrays[0], SparseMatrix):
                from scipy.sparse import vstack

                return vstack([matrix.to_scipy() for matrix in arrays], format="csr")
            return arrays[0] if arrays[0] is None or len(arrays) == 1 else torch.cat(list(arrays))

        return cls(*map(concatenate, zip(*blocks, strict=True)))

    def __len__(self) -> int:
        return len(self.y) if self.local_slice is None else self.local_slice.stop - self.local_slice.start

    @property
    def block_arrays(self) -> tuple[Any, Any, Any, Any]:
        return self.x, self.codes, self.y, self.weight

    @cached_property
    def target_count(self) -> int:
        return math.prod(self.y.shape[1:])

    @cached_property
    def bytes_per_row(self) -> int:
        """The mean size of a row in float64. `compute_checksums` depends on it, so it is part of the saved format."""
        input_count = 3 * self.x.nnz // max(1, self.x.shape[0]) if is_scipy_sparse(self.x) else self.x.shape[1]
        return 8 * (input_count + self.target_count + 1 + (0 if self.codes is None else self.codes.shape[1]))

    def get_block(self, rows: RowIndex | Tensor, device: torch.device = CPU) -> Block:
        """Read the rows with these local indices onto `device`, with `y` and `weight` in float64."""
        x, codes, y, weight = (self.read_array(array, rows, device) for array in self.block_arrays)
        return Block(x, codes, y.double(), None if weight is None else weight.double())

    def read_array(self, array: Any, rows: RowIndex | Tensor, device: torch.device) -> Any:
        """`take_rows` for one of `block_arrays`, by local index, from its GPU copy if it has one."""
        if device.type != "cpu" and (copy := self.device_copies.get(id(array))):
            return take_rows(copy.rows, rows, device)
        if self.local_slice is not None:
            offset = self.local_slice.start
            rows = slice(rows.start + offset, rows.stop + offset) if isinstance(rows, slice) else rows + offset
        return take_rows(array, rows, device)

    def has_index_memory(self, device: torch.device) -> bool:
        return fits_in_memory(FREE_BYTES_PER_INDEX * len(self), device)

    def get_resident_array(self, array: Any) -> Any:
        """Return the GPU copy of the local rows of `array`, or `array` if it has none."""
        return copy.rows if (copy := self.device_copies.get(id(array))) else array

    def select_targets(self, targets: TargetIndex) -> "RowStore":
        if isinstance(self.y, DiskArray):
            y = self.y.select_columns(np.arange(self.y.stored_shape[1])[self.y.columns][targets])
        else:
            y = self.y[:, targets]
        is_view = isinstance(targets, slice)  # `device_copies` would keep a copy alive
        if is_view and (copy := self.device_copies.get(id(self.y))) and isinstance(copy.rows, Tensor):
            self.device_copies[id(y)] = DeviceCopy(y, copy.rows[:, targets])
        return replace(self, y=y)

    def slice_local_rows(self) -> "RowStore":
        """Return a store whose arrays hold only this process's rows."""
        if self.local_slice is None:
            return self
        x, codes, y, weight = (None if array is None else array[self.local_slice] for array in self.block_arrays)
        return replace(self, x=x, codes=codes, y=y, weight=weight, local_slice=None)

    def read_labels(self, labels: Any, indices: NativeArray) -> NativeArray:
        """Return the rows of `group`, `cluster`, `fold` or `timeline.periods` at `indices`, on their device.

        The first read on a GPU uploads all of `labels`, if they fit.
        """
        device = indices.device if isinstance(indices, Tensor) else CPU
        if device.type == "cpu":
            return take_rows(labels, indices).numpy()
        if id(labels) not in self.device_copies and self.has_index_memory(device):
            self.device_copies[id(labels)] = DeviceCopy(labels, take_rows(labels, slice(0, len(self)), device))
        return take_rows(self.get_resident_array(labels), indices, device)

    def get_unit_ids(self, indices: NativeArray) -> NativeArray:
        """Return what `Split` assigns parts by: each row's group id, or without groups its global index."""
        if self.group is not None:
            return self.read_labels(self.group, indices)[:, 0]
        return self.to_global_indices(indices)

    def get_periods(self, indices: NativeArray) -> NativeArray:
        """Return each row's rank in time: its period, or without a timeline its global index."""
        if self.timeline is not None:
            return self.read_labels(self.timeline.periods, indices)[:, 0]
        return self.to_global_indices(indices)

    def to_global_indices(self, indices: NativeArray) -> NativeArray:
        if len(self.segment_starts) == 1:
            return indices + int(self.segment_global_starts[0])
        starts = convert_like(self.segment_starts, indices)
        segments = get_namespace(indices).searchsorted(starts, indices, side="right")
        return indices + convert_like(self.segment_global_starts - self.segment_starts, indices)[segments - 1]

    def to_local_indices(self, global_indices: np.ndarray) -> np.ndarray:
        """Convert global indices to local ones, dropping those of other processes' rows."""
        segments = np.searchsorted(self.segment_global_starts, global_indices, side="right") - 1
        indices = global_indices + (self.segment_starts - self.segment_global_starts)[segments]
        return indices[(segments >= 0) & (indices < np.append(self.segment_starts[1:], len(self))[segments])]

    def split_segments(self, max_row_count: int) -> list[slice]:
        """Cover the store with slices of at most `max_row_count` rows, none of which crosses a segment boundary."""
        return [
            slice(start, min(start + max_row_count, segment_stop))
            for segment_start, segment_stop in itertools.pairwise([*self.segment_starts.tolist(), len(self)])
            for start in range(segment_start, segment_stop, max_row_count)
        ]
