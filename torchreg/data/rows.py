"""A selection of rows, read as a stream of blocks. Every pass over the data goes through `Rows.reduce`."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import Block, RowIndex, TargetIndex
from torchreg.data.lookup_table import LookupTable
from torchreg.data.reduce import reduce_slices
from torchreg.data.residency import list_nonresident_arrays, upload_if_fits
from torchreg.data.split import INDEX_CHUNK_ROWS, PATTERN_LENGTH, Split
from torchreg.data.storage import DiskArray
from torchreg.data.store import RowStore
from torchreg.linalg.dispatch import NativeArray, to_tensor
from torchreg.runtime.devices import CPU
from torchreg.runtime.process_group import SINGLE_PROCESS, ProcessGroup
from torchreg.runtime.transfer import copy_to_device

BLOCK_BYTES = {"cpu": 2**23, "cuda": 2**28}  # a CPU block fits in cache; a GPU block amortizes kernel launches
CACHE_BYTES = 2**28  # per process: the largest selection that `cache_rows` copies
GPU_INDEX_CHUNK_ROWS = 2**24  # rows whose parts a GPU computes at a time
MAX_GPU_BLOCK_FACTOR = 16  # see `_count_block_bytes`
GPU_BYTES_PER_BLOCK_FACTOR = 2**32


@final
@dataclass(frozen=True)
class Rows:
    """The rows that `split` assigns to one of `parts`, or all rows if `split` is None, in the stores of all processes.

    Slices and indices are local to `store`, and blocks are returned on `device`.
    """

    store: RowStore
    total_row_count: int  # in the stores of all processes, selected or not
    split: Split | None = None
    parts: Sequence[int] = (0,)
    part_sizes: Any = None  # (processes, parts) array of row counts, if there is a split
    device: torch.device = CPU
    processes: ProcessGroup = SINGLE_PROCESS
    shows_progress: bool = False
    bytes_per_row: int = 0  # see `with_block_size_hint`
    result_bytes: int = 0
    # On a GPU: the selected indices by (split, parts), and each row's part by (split, None).
    device_indices: dict[tuple[Split, Sequence[int] | None], Tensor] = field(default_factory=dict)

    @classmethod
    def from_shards(cls, store: RowStore, processes: ProcessGroup, device: torch.device) -> "Rows":
        """Concatenate the `store` of every process in rank order, without moving any rows."""
        row_counts = processes.all_gather(len(store))
        store = replace(store, segment_global_starts=np.array([sum(row_counts[: processes.rank])]))
        return cls(store, sum(row_counts), device=device, processes=processes)

    @property
    def row_count(self) -> int:
        """The number of selected rows in all processes."""
        return self.total_row_count if self.split is None else int(self.part_sizes[:, list(self.parts)].sum())

    @property
    def local_row_count(self) -> int:
        if self.split is None:
            return len(self.store)
        return int(self.part_sizes[self.processes.rank, list(self.parts)].sum())

    @property
    def is_on_disk(self) -> bool:
        return isinstance(self.store.x, DiskArray)

    @property
    def is_resident(self) -> bool:
        """Whether the rows are on a GPU, which selects them by an index tensor without the host."""
        return self.device.type != "cpu" and not list_nonresident_arrays(self.store, self.device)

    def with_split(self, split: Split, device: torch.device = CPU) -> "Rows":
        """Attach `split`, and count the rows of each part: on `device`, if they are many and their indices fit."""
        uses_gpu = device != CPU and len(self.store) > PATTERN_LENGTH and self.store.has_index_memory(device)
        counts = split.count_rows(self.store, replace(self, device=device if uses_gpu else CPU)._iter_index_chunks())
        return replace(self, split=split, part_sizes=np.array(self.processes.all_gather(counts)))

    def select_parts(self, parts: Iterable[int]) -> "Rows":
        """Replace the selection by these part indices of `split`: its folds from 0, then `split.validation_part`."""
        return replace(self, parts=tuple(parts))

    def select_targets(self, targets: TargetIndex) -> "Rows":
        is_all = len(np.arange(self.store.target_count)[targets]) == self.store.target_count
        return self if is_all else replace(self, store=self.store.select_targets(targets))

    def with_block_size_hint(self, bytes_per_row: int = 0, result_bytes: int = 0) -> "Rows":
        """Size blocks for a function allocating `bytes_per_row` and returning `result_bytes`. Keeps larger hints."""
        bytes_per_row = max(bytes_per_row, self.bytes_per_row)
        return replace(self, bytes_per_row=bytes_per_row, result_bytes=max(result_bytes, self.result_bytes))

    def to_device(self, device: torch.device) -> "Rows":
        return replace(self, device=device).make_resident()

    def make_resident(self) -> "Rows":
        """On a GPU, keep the store's arrays there between passes if they fit."""
        if self.device.type != "cpu":
            upload_if_fits(self.store, self.device, BLOCK_BYTES[self.device.type])
        return self

    def copy_rows(self, indices: NativeArray) -> "Rows":
        """Copy the rows at each process's `indices` to a new store in memory, which has no split."""
        indices = self._to_native_indices(indices) if self.is_resident else indices
        copy = Rows.from_shards(RowStore.from_blocks([self.get_block(indices)]), self.processes, self.device)
        return replace(copy, shows_progress=self.shows_progress).make_resident()

    def cache_rows(self) -> "Rows":
        """Copy the selected rows if they fit `CACHE_BYTES`, so that repeated passes do not select them again."""
        if self.split is None or self.row_count * self.store.bytes_per_row > CACHE_BYTES * self.processes.size:
            return self
        return self.copy_rows(self._make_row_selector()(slice(0, len(self.store))))

    def make_indices(self, rows: slice) -> NativeArray:
        """Return the local indices in `rows`, selected or not, as a native array on `device`."""
        if self.device.type == "cpu":
            return np.arange(rows.start, rows.stop)
        return torch.arange(rows.start, rows.stop, device=self.device)

    def filter_indices(self, indices: NativeArray) -> NativeArray:
        """Return those of `indices` whose rows are selected. On a GPU, this synchronizes once."""
        if self.split is None:
            return indices
        return indices[self._is_selected(self.split.get_row_parts(self.store, indices))]

    def get_selected_indices(self) -> NativeArray:
        """Return the ascending local indices of the selected rows, as a native array. A GPU caches them."""
        split, cache = self.split, self.device_indices
        if split is None or self.device.type == "cpu":
            return self.filter_indices(self.make_indices(slice(0, len(self.store))))
        if (split, None) not in cache:
            chunks = self._iter_index_chunks()
            cache[split, None] = torch.cat([split.get_row_parts(self.store, indices) for indices in chunks])
        if (key := (split, tuple(self.parts))) not in cache:
            cache[key] = self._is_selected(cache[split, None]).nonzero()[:, 0]
        return cache[key]

    def make_slices(self, max_row_count: int) -> list[slice]:
        """Cover the store with equal slices. On a CPU: one, or a multiple of four, which balances the cores' load."""
        row_count, multiple = len(self.store), 4 if self.device.type == "cpu" else 1
        count = min(row_count, multiple * math.ceil(row_count / max_row_count / multiple))
        count = 1 if row_count <= max_row_count else count
        return [slice(row_count * index // count, row_count * (index + 1) // count) for index in range(count)]

    def get_block(self, rows: RowIndex | Tensor) -> Block:
        """Read these rows of the store, whether or not they are selected."""
        return self.store.get_block(rows, self.device)

    def get_local_block(self, device: torch.device | None = None) -> Block:
        """Return this process's selected rows as one block."""
        return self.store.get_block(self._make_row_selector()(slice(0, len(self.store))), device or self.device)

    def gather_all_rows(self) -> Block:
        """Return the selected rows of all processes as one block."""
        if self.processes.size == 1:
            return self.get_local_block()
        store = RowStore.from_blocks(self.processes.all_gather(self.get_local_block(CPU)))
        return store.get_block(slice(0, len(store)), self.device)

    def iter_blocks(self) -> Iterator[Block]:
        """Yield this process's selected rows in order, in at least one block, which may be empty."""
        max_row_count = max(1, max(2**24, BLOCK_BYTES[self.device.type]) // self.store.bytes_per_row)
        return map(self.get_block, map(self._make_row_selector(), self.make_slices(max_row_count)))

    def reduce[T](self, function: Callable[[Block], T]) -> T:
        """Sum `function` over the blocks of all processes. Tuples and lists add elementwise, frozensets by union."""
        select_rows = self._make_row_selector()
        return self._run_pass(lambda rows: function(self.get_block(select_rows(rows))))

    def reduce_indexed[T](self, function: Callable[[Block, NativeArray], T]) -> T:
        """Like `reduce`, but `function` also receives the local indices of the block's rows, as a native array."""
        select_rows = self._make_row_selector()

        def process_slice(rows: slice) -> T:
            selection = select_rows(rows)
            return function(self.get_block(selection), self._to_native_indices(selection))

        return self._run_pass(process_slice)

    def reduce_by_part[T](self, function: Callable[[Block], T]) -> list[T]:
        """Like `reduce`, but return one sum for each of `parts`, from a single pass."""
        if (split := self.split) is None or len(self.parts) == 1:
            return [self.reduce(function)]
        if self.is_resident:
            selectors = [self.select_parts([part])._make_row_selector() for part in self.parts]
            return self._run_pass(
                lambda rows: [function(self.get_block(select_rows(rows))) for select_rows in selectors], len(self.parts)
            )

        def process_slice(rows: slice) -> list[T]:
            indices = np.arange(rows.start, rows.stop)
            row_parts = split.get_row_parts(self.store, indices)
            return [function(self.get_block(indices[row_parts == part])) for part in self.parts]

        return self._run_pass(process_slice, len(self.parts))

    def compute_total_weight(self) -> float:
        if self.store.weight is None:
            return float(self.row_count)
        return float(self.reduce(lambda block: block.weight.sum()))  # type: ignore[union-attr]

    @functools.cached_property
    def _part_mask(self) -> LookupTable:
        mask = np.zeros(128, bool)  # parts are int8
        mask[list(self.parts)] = True
        return LookupTable(mask)

    def _is_selected(self, row_parts: NativeArray) -> NativeArray:
        return row_parts == self.parts[0] if len(self.parts) == 1 else self._part_mask.take(row_parts)

    def _iter_index_chunks(self) -> Iterator[NativeArray]:
        chunk_size = INDEX_CHUNK_ROWS if self.device.type == "cpu" else GPU_INDEX_CHUNK_ROWS
        yield from map(self.make_indices, self.make_slices(chunk_size))

    def _to_native_indices(self, indices: NativeArray | slice) -> NativeArray:
        if isinstance(indices, slice):
            return self.make_indices(indices)
        return indices if self.device.type == "cpu" else copy_to_device(to_tensor(indices), self.device)

    def _count_block_bytes(self) -> int:
        """Return `BLOCK_BYTES`, times a factor for resident rows that grows with the GPU's remaining memory.

        It depends on the total memory and not on what is free, because the block size determines the rounding.
        """
        block_bytes = BLOCK_BYTES[self.device.type]
        if not self.is_resident:
            return block_bytes
        spare_bytes = torch.cuda.mem_get_info(self.device)[1] - len(self.store) * self.store.bytes_per_row
        return block_bytes * min(max(1, spare_bytes // GPU_BYTES_PER_BLOCK_FACTOR), MAX_GPU_BLOCK_FACTOR)

    def _run_pass[T](self, function: Callable[[slice], T], result_count: int = 1) -> T:
        """Choose the slice length for a `function` that returns `result_count` results, and run the pass."""
        # Blocks grow with their results, so that adding the results remains a small fraction of the work.
        block_bytes = self._count_block_bytes() * min(result_count, 8)
        block_bytes = max(block_bytes, min(2 * result_count * self.result_bytes, 2**27))
        # Stored rows count at half their size: they are read once, so they need not stay in cache.
        row_count = max(1, block_bytes // max(self.bytes_per_row, self.store.bytes_per_row // 2, 128))
        if self.device.type == "cpu" and self.result_bytes < 2**16 and len(self.store) * result_count > row_count:
            row_count = min(row_count, len(self.store) // 2 + 1)  # so that a pass by parts still uses several cores
        if self.is_resident:  # a slice then stands for its share of the selected rows
            row_count = max(1, row_count * len(self.store) // max(1, self.local_row_count))
        return reduce_slices(self, function, row_count)

    def _make_row_selector(self) -> Callable[[slice], RowIndex | Tensor]:
        """Return a function that maps slices that partition the store to indices that partition the selected rows."""
        if self.split is None:
            return lambda rows: rows
        stored_count = max(1, len(self.store))
        is_cached = (self.split, tuple(self.parts)) in self.device_indices
        if not (self.is_resident and (is_cached or self.store.has_index_memory(self.device))):
            return lambda rows: self.filter_indices(np.arange(rows.start, rows.stop))
        indices = self.get_selected_indices()
        count = len(indices)
        return lambda rows: indices[count * rows.start // stored_count : count * rows.stop // stored_count]
