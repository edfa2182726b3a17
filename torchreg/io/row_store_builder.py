"""Collect encoded batches into a `RowStore`, in memory or in a temporary file, for later passes to index."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from torchreg.config.options import Options
from torchreg.data.blocks import is_scipy_sparse
from torchreg.data.storage import Spool, as_tensor
from torchreg.data.store import RowStore
from torchreg.io.columns import RowOrigin
from torchreg.io.encoded_batch import STORED_FIELDS, to_target_array
from torchreg.io.encoding import BatchStream
from torchreg.io.half_spool import create_spool
from torchreg.io.readers.matrix import to_host_array
from torchreg.io.schema import Schema
from torchreg.runtime.process_group import ProcessGroup
from torchreg.runtime.progress import track_progress

MAX_SLICE_CELLS = 2**22
MIN_UPLOADED_TARGET_CELLS = 2**20

type StoreUploader = Callable[[RowStore], None] | None  # see `wrap_matrix`


class StoredRows(NamedTuple):
    store: RowStore
    total_row_count: int  # of all processes
    label_codes: Any  # (local rows, labels) as in `EncodedBatch.labels`, or None
    dropped_counts: Counter[str]  # of all processes, by reason
    unchecked_origin: RowOrigin | None = None  # set if `store.x` has not been checked for infinite cells
    may_be_incomplete: bool = False  # False proves that no process has a missing input


def wrap_matrix(
    stream: BatchStream, schema: Schema, options: Options, processes: ProcessGroup, upload_store: StoreUploader
) -> StoredRows | None:
    """Store a matrix source without a copy. Return None for a table, or if rows may need dropping or validating.

    Large targets are checked on the GPU if `upload_store` makes them resident there.
    """
    view = stream.matrix_view
    has_transforms = schema.target_expressions or schema.partial_expressions or options.curve == "logarithmic"
    if view is None or has_transforms or schema.missing_policy in ("drop", "error"):
        return None
    if view.labels is not None and processes.size > 1:
        return None
    store = RowStore(view.x, None, view.y, view.weight)
    if upload_store and processes.size == 1 and math.prod(view.y.shape) >= MIN_UPLOADED_TARGET_CELLS:
        upload_store(store)
    y, weight = map(store.get_resident_array, (view.y, view.weight))
    if not _has_usable_targets(y) or not (weight is None or _is_finite_above(weight, 0)):
        return None
    if processes.size > 1:
        start, stop = (len(view) * rank // processes.size for rank in (processes.rank, processes.rank + 1))
        store = replace(store, segment_global_starts=np.array([start]), local_slice=slice(start, stop))
    if is_scipy_sparse(view.x):
        view.find_incomplete_rows(schema, require_positive=False)  # raises for an entry that is not finite
        return StoredRows(store, len(view), view.labels, Counter())
    return StoredRows(store, len(view), view.labels, Counter(), view.origin, may_be_incomplete=True)


def build_row_store(
    stream: BatchStream, schema: Schema, options: Options, processes: ProcessGroup, label_count: int = 0
) -> StoredRows:
    """Validate the batches, and store their usable rows on the host. All processes must call this together."""
    is_in_memory = stream.source is None or stream.source.in_memory
    arrays = _make_empty_arrays(schema, stream.has_weights, label_count)
    spools: dict[str, Spool] = {}
    chunk_sizes: Counter[int] = Counter()
    dropped_counts: Counter[str] = Counter()
    is_incomplete = False

    def spool_batches() -> None:
        nonlocal is_incomplete
        shows_progress = processes.is_rank_zero and not options.quiet and not is_in_memory
        for source_batch in track_progress(stream, "reading", shows_progress):
            processes.check_peers()
            batch = replace(source_batch, x=to_host_array(source_batch.x)).transform_targets(schema)
            batch, batch_dropped_counts = batch.select_usable_rows(schema, options.curve == "logarithmic")
            is_incomplete = is_incomplete or batch.may_have_missing_inputs()
            dropped_counts.update(batch_dropped_counts)
            chunk_sizes[batch.chunk_index] += len(batch)
            for name in STORED_FIELDS:
                if is_scipy_sparse(array := getattr(batch, name)):
                    arrays[name] = array  # a sparse matrix is a single batch
                elif array is not None:
                    spool = create_spool(source_batch.x if name == "x" else None, math.inf if is_in_memory else None)
                    spools.setdefault(name, spool).append(array)

    processes.run_with_error_broadcast(spool_batches)
    arrays |= {name: spool.finish() for name, spool in spools.items()}
    all_sizes = sorted(item for sizes in processes.all_gather(chunk_sizes) for item in sizes.items())
    offsets = np.cumsum([0, *(size for _, size in all_sizes)])
    store = RowStore(arrays["x"], arrays["codes"], arrays["y"], arrays["weight"])
    if processes.size > 1 and chunk_sizes:
        is_local = np.array([chunk_index in chunk_sizes for chunk_index, _ in all_sizes])
        local_offsets = np.cumsum([0, *chunk_sizes.values()])
        store = replace(store, segment_starts=local_offsets[:-1], segment_global_starts=offsets[:-1][is_local])
    all_counts, flags = zip(*processes.all_gather((dropped_counts, is_incomplete)), strict=True)
    return StoredRows(store, int(offsets[-1]), arrays["labels"], sum(all_counts, Counter()), None, any(flags))


def make_row_slices(array: Any) -> list[slice]:
    """Cover the rows of `array` with slices of about `MAX_SLICE_CELLS` cells. An empty array gets one empty slice."""
    step = max(1, MAX_SLICE_CELLS // max(1, math.prod(array.shape[1:])))
    return [slice(start, min(start + step, len(array))) for start in range(0, max(1, len(array)), step)]


def map_rows(array: Any, function: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Apply `function` to chunks of rows. The result spills to disk only if `array` is on disk."""
    spool = Spool(math.inf if isinstance(array, np.ndarray) else None)
    for rows in make_row_slices(array):
        spool.append(function(array[rows]))
    return spool.finish()


def remap_codes(codes: Any, mappings: Mapping[int, np.ndarray | None]) -> Any:
    """Return, for each (column, mapping), the column `mapping[codes[:, column]]`. A mapping of None is the identity."""

    def remap_block(block: np.ndarray) -> np.ndarray:
        columns = [block[:, i] if mapping is None else mapping.take(block[:, i]) for i, mapping in mappings.items()]
        return np.column_stack(columns)

    return map_rows(codes, remap_block)


def _make_empty_arrays(schema: Schema, has_weights: bool, label_count: int) -> dict[str, Any]:
    """Return each stored field with zero rows, so that a process without rows still has the right shapes."""
    x = np.empty((0, len(schema.numeric_names)))
    if schema.is_sparse:
        from scipy.sparse import csr_array

        x = csr_array(x.shape)
    return {
        "x": x,
        "codes": np.empty((0, len(schema.levels)), np.int32) if schema.levels else None,
        "y": to_target_array(np.empty((0, len(schema.target_names)))),
        "weight": np.empty(0) if has_weights else None,
        "labels": np.empty((0, label_count), np.int32) if label_count else None,
    }


def _has_usable_targets(y: Any) -> bool:
    """Whether no cell of `y` is infinite, and every row has a value of some target."""
    if _is_finite_above(y, -math.inf):
        return True
    blocks = (as_tensor(y[rows]) for rows in make_row_slices(y))
    return len(y.shape) == 2 and not sum(block.isinf().any() | block.isnan().all(1).any() for block in blocks)


def _is_finite_above(values: Any, lower_bound: float) -> bool:
    """Whether every element of the array, tensor or `DiskArray` `values` is finite and exceeds `lower_bound`."""
    is_on_gpu = isinstance(values, torch.Tensor) and values.is_cuda
    for rows in ([slice(None)] if is_on_gpu else make_row_slices(values)) if len(values) else ():
        minimum, maximum = as_tensor(values[rows]).aminmax()
        if not lower_bound < minimum.item() <= maximum.item() < math.inf:
            return False
    return True
