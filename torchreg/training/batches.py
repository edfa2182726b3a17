"""Shuffled mini-batches, each read from the row store in one operation."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from torchreg.data.blocks import Block, is_scipy_sparse
from torchreg.data.rows import Rows
from torchreg.linalg.dispatch import NativeArray, convert_like, get_namespace
from torchreg.objective.objective import Objective
from torchreg.runtime.devices import fits_in_memory, require_memory
from torchreg.runtime.threads import bind_current_stream, prefetch_items
from torchreg.runtime.transfer import copy_to_device
from torchreg.training.config import SGDConfig

MIN_STEPS_PER_EPOCH = 8  # of preconditioned SGD
BATCH_COPIES = 3  # in memory during a step: the rows, their terms, and the previous batch
BATCH_BYTES = {"cpu": 2**24, "cuda": 2**29}  # large, because Lightning's overhead is 0.5 ms per step
RESIDENT_BATCH_FACTOR = 4  # on BATCH_BYTES, for preconditioned SGD on rows that a GPU holds
REFILL_ROWS = {"cpu": 2**16, "cuda": 2**22}  # indices that are filtered at a time, which synchronizes with a GPU


def choose_batch_size(objective: Objective, config: SGDConfig, saved_steps_per_epoch: int | None = None) -> int:
    """Return the rows per step, over all processes. A resumed run keeps `saved_steps_per_epoch`, on any device."""
    rows, terms = objective.rows, objective.terms
    bytes_per_row = rows.store.bytes_per_row
    if terms.dense_term_count > terms.input_count:
        bytes_per_row = max(bytes_per_row, 8 * terms.dense_term_count)
    if config.batch_size is not None:
        batch_size = rows.row_count if config.batch_size == "full" else min(config.batch_size, rows.row_count)
        byte_count = BATCH_COPIES * batch_size * bytes_per_row
        rows.processes.run_with_error_broadcast(
            lambda: require_memory(byte_count, f"A batch of {batch_size:,} rows", "Lower --batch-size.", rows.device)
        )
        return batch_size
    if saved_steps_per_epoch:
        return math.ceil(rows.row_count / saved_steps_per_epoch)
    batch_bytes = BATCH_BYTES[rows.device.type]
    # Below 128 bytes per row, a step's indices, predictions and gradients outweigh the BATCH_COPIES of its rows.
    if rows.is_resident and config.precondition and bytes_per_row >= 128:
        batch_bytes *= RESIDENT_BATCH_FACTOR
    while batch_bytes > BATCH_BYTES["cpu"] and not fits_in_memory(BATCH_COPIES * batch_bytes, rows.device):
        batch_bytes //= 2
    # A step reads every coefficient, so its batch should have more elements than there are coefficients.
    batch_bytes = max(min(rows.processes.all_gather(batch_bytes)), 64 * terms.term_count * objective.target_count)
    step_count = math.ceil(rows.row_count / max(1, batch_bytes // bytes_per_row))
    if config.precondition:  # otherwise gradient noise limits the precision, so use as few batches as possible
        step_count = max(step_count, MIN_STEPS_PER_EPOCH)
    return math.ceil(rows.row_count / step_count)


class ShuffledBatches(IterableDataset):
    """One epoch, shuffled by `seed` and `get_epoch()`. All processes take the same number of steps."""

    def __init__(self, rows: Rows, batch_size: int, seed: int, get_epoch: Callable[[], int]) -> None:
        self._rows = rows
        self._seed = seed
        self._get_epoch = get_epoch
        self._step_count = math.ceil(rows.row_count / batch_size)
        if rows.processes.size > 1:
            batch_size = math.ceil(rows.local_row_count / self._step_count)
        self._batch_size = batch_size  # in this process

    def __len__(self) -> int:
        return self._step_count

    def __iter__(self) -> Iterator[Block]:
        rows = self._rows
        if self._step_count == 1:
            yield rows.get_local_block()
        elif rows.is_on_disk and not rows.is_resident:
            read_block = bind_current_stream(rows.get_block, rows.device)
            yield from prefetch_items(map(read_block, map(np.sort, self._iter_indices())))
        else:
            yield from map(rows.get_block, self._iter_indices())

    def _iter_indices(self) -> Iterator[NativeArray]:
        """Yield each batch's local row indices, from many shuffled runs of adjacent rows, which are faster to read.

        The host orders the runs. The device that holds the rows expands and filters them, with the same result on any.
        """
        rows, size = self._rows, self._batch_size
        run_length = max(1, size // (64 if rows.is_on_disk else 512))
        rng = np.random.default_rng([self._seed, self._get_epoch(), rows.processes.rank])
        run_starts: NativeArray = rng.permutation(math.ceil(len(rows.store) / run_length)) * run_length
        # A sparse matrix selects rows without synchronizing only if their indices are on the host.
        if is_resident := rows.is_resident and not is_scipy_sparse(rows.store.x):
            run_starts = copy_to_device(torch.from_numpy(run_starts), rows.device)
        runs_per_refill = max(size, REFILL_ROWS["cuda" if is_resident else "cpu"]) // run_length
        offsets, pending = convert_like(np.arange(run_length), run_starts), run_starts[:0]
        for _ in range(self._step_count):
            while len(pending) < size and len(run_starts):
                indices = (run_starts[:runs_per_refill, None] + offsets).ravel()
                run_starts = run_starts[runs_per_refill:]
                indices = rows.filter_indices(indices[indices < len(rows.store)])
                pending = get_namespace(indices).concatenate([pending, indices])
            yield pending[:size]
            pending = pending[size:]


class SequentialBatches(IterableDataset):
    """This process's blocks in order, for validation."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __iter__(self) -> Iterator[Block]:
        return self._rows.iter_blocks()


def make_loader(blocks: IterableDataset) -> DataLoader:
    # With a private generator, the DataLoader does not advance the global random state.
    return DataLoader(blocks, batch_size=None, collate_fn=lambda block: block, generator=torch.Generator())
