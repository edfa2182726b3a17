"""The sum of a function's results over blocks, threads and processes. Call it through `Rows.reduce`."""

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchreg.linalg.dispatch import get_namespace, to_tensor
from torchreg.linalg.group_sums import GroupSums
from torchreg.runtime.devices import CPU
from torchreg.runtime.progress import track_progress
from torchreg.runtime.threads import bind_current_stream, map_in_pool, map_in_threads

if TYPE_CHECKING:
    from torchreg.data.rows import Rows

BLOCK_SHRINK_FACTOR = 8  # divides the block size each time a GPU runs out of memory
STREAMING_THREAD_COUNT = 2  # one reads and uploads its block while the GPU works on the other's
FLAT_DTYPES = ("float64", "float32", "int64", "int32")  # those that gloo and NCCL add as NumPy does


def reduce_slices[T](rows: "Rows", function: Callable[[slice], T], max_row_count: int) -> T:
    """Sum `function` over slices of at most `max_row_count` rows that cover the store of every process.

    When GPU memory runs out, the slices shrink. If that is not enough, the store's GPU copies are freed.
    """
    has_failed = False
    while True:
        slices = rows.make_slices(max_row_count)
        try:
            total = _sum_local_slices(rows, function, slices, reads_ahead=not has_failed)
            break
        except torch.OutOfMemoryError:
            if slices[0].stop < BLOCK_SHRINK_FACTOR and not rows.store.device_copies:
                raise
        if has_failed:
            rows.store.device_copies.clear()
        has_failed = True
        max_row_count = max(1, slices[0].stop // BLOCK_SHRINK_FACTOR)
    return total if rows.processes.size == 1 else _sum_across_processes(total, rows)


def _sum_local_slices[T](rows: "Rows", function: Callable[[slice], T], slices: list[slice], reads_ahead: bool) -> T:
    def run_task(task: list[slice]) -> T:
        rows.processes.check_peers()
        return functools.reduce(_add_results, map(function, task))

    if len(slices) == 1:
        return run_task(slices)
    is_cpu = rows.device.type == "cpu"
    gpu_worker_count = STREAMING_THREAD_COUNT if reads_ahead and not rows.is_resident else 1
    worker_count = torch.get_num_threads() if is_cpu else gpu_worker_count
    task_length = min(16, math.ceil(len(slices) / (4 * worker_count)))
    tasks = [slices[start : start + task_length] for start in range(0, len(slices), task_length)]
    if is_cpu:
        results = map_in_threads(run_task, tasks)
    else:
        results = map_in_pool(bind_current_stream(run_task, rows.device), tasks, "read", worker_count, is_serial=False)
    shows_progress = rows.shows_progress and len(tasks) > 20
    return functools.reduce(_add_results, track_progress(results, "pass", shows_progress, len(tasks)))


def _add_results(left: Any, right: Any) -> Any:
    """Add two results of the same structure: sequences elementwise, frozensets by union. None stays None."""
    if isinstance(left, tuple | list):
        return _rebuild_sequence(left, map(_add_results, left, right))
    if isinstance(left, Tensor) and left.is_cpu:  # torch's addition would start threads that compete with the pool
        return torch.as_tensor(left.numpy() + right.numpy())
    if isinstance(left, frozenset):
        return left | right
    return None if left is None else left + right


def _sum_across_processes[T](total: T, rows: "Rows") -> T:
    """Sum the arrays in `total` with one `all_reduce` for each dtype and device type. Other values are pickled."""
    leaves: list[Any] = []
    _map_leaves(leaves.append, total)
    kinds = list(map(_get_array_kind, leaves))
    layout = [(kind, tuple(leaf.shape)) if kind else leaf is None for kind, leaf in zip(kinds, leaves, strict=True)]
    if not rows.processes.all_equal(zlib.crc32(repr(layout).encode())):  # the sum of a process without rows may differ
        return _sum_pickled(total, rows)
    for kind in dict.fromkeys(kinds):
        indices = [index for index, leaf in enumerate(leaves) if kinds[index] == kind and leaf is not None]
        values = [leaves[index] for index in indices]
        sums = _sum_flat(values, rows) if kind else values and _sum_pickled(values, rows)
        for index, leaf in zip(indices, sums, strict=True):
            leaves[index] = leaf
    summed_leaves = iter(leaves)
    return _map_leaves(lambda _: next(summed_leaves), total)


def _get_array_kind(leaf: Any) -> tuple[str, str] | None:
    """Return the dtype and the library or device type, or None if `all_reduce` cannot add `leaf`."""
    if not isinstance(leaf, Tensor | np.ndarray) or str(leaf.dtype).removeprefix("torch.") not in FLAT_DTYPES:
        return None
    return str(leaf.dtype), leaf.device.type if isinstance(leaf, Tensor) else "numpy"


def _sum_flat(arrays: list[Any], rows: "Rows") -> list[Any]:
    """Sum `arrays`, which are of one kind, across processes."""
    flat_arrays = [array.flatten() for array in arrays]
    sums = get_namespace(arrays[0]).concatenate(flat_arrays)
    rows.processes.all_reduce(to_tensor(sums))
    bounds = itertools.pairwise(itertools.accumulate(map(len, flat_arrays), initial=0))
    return [sums[start:stop].reshape(array.shape) for array, (start, stop) in zip(arrays, bounds, strict=True)]


def _sum_pickled(result: Any, rows: "Rows") -> Any:
    def move_leaves(tree: Any, device: torch.device) -> Any:
        return _map_leaves(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, tree)

    return move_leaves(functools.reduce(_add_results, rows.processes.all_gather(move_leaves(result, CPU))), rows.device)


def _map_leaves(function: Callable[[Any], Any], result: Any) -> Any:
    """Apply `function` to each value in nested sequences. That of a `GroupSums` is the array of its totals."""
    if isinstance(result, tuple | list):
        return _rebuild_sequence(result, (_map_leaves(function, item) for item in result))
    if isinstance(result, GroupSums):
        return GroupSums(result.group_count, [(0, function(result.to_native()))])
    return function(result)


def _rebuild_sequence(template: Any, items: Iterable[Any]) -> Any:
    """Collect `items` in the type of `template` if that is a named tuple, and otherwise in a list."""
    return template._make(items) if hasattr(template, "_make") else list(items)
