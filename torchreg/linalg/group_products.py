"""Products, systems and windows over groups of rows, on native arrays. A GPU gives the same bits on every run."""

import numpy as np
import torch
from torch import Tensor

from torchreg.linalg.dispatch import NativeArray, get_namespace, to_tensor
from torchreg.linalg.group_sums import GroupSums, sort_by_group
from torchreg.linalg.products import matmul


def sum_products_by_group(left: Tensor | slice, right: Tensor, codes: Tensor, group_count: int) -> GroupSums:
    """Sum the outer products of the columns of `left` (a, rows) and `right` (b, rows) to (a * b, groups).

    A slice as `left` denotes `right[left]`.
    Each group's rows are padded with zeros to chunks of equal size, so that one batched matrix product sums them all.
    """
    row_count, (order, offsets) = len(codes), sort_by_group(codes, group_count)
    xp, sizes = get_namespace(order), offsets[1:] - offsets[:-1]
    # A GPU takes upper bounds for the counts of groups and chunks. The additional chunks are all padding.
    present_count = int(np.count_nonzero(sizes)) if xp is np else min(group_count, row_count)
    chunk_size = max(1, row_count * 5 // (4 * max(1, present_count)))
    chunk_counts = (sizes + (chunk_size - 1)) // chunk_size
    chunk_stops = chunk_counts.cumsum(0)
    chunks = xp.arange(chunk_stops[-1] if xp is np else row_count // chunk_size + present_count, device=order.device)
    chunk_codes = xp.searchsorted(chunk_stops[:-1], chunks, side="right")
    starts = offsets[chunk_codes] + (chunks - (chunk_stops - chunk_counts)[chunk_codes]) * chunk_size
    sorted_indices = starts[:, None] + xp.arange(chunk_size, device=order.device)
    is_padding = sorted_indices >= offsets[chunk_codes + 1][:, None]
    sources = to_tensor(xp.where(is_padding, row_count, order[sorted_indices.clip(max=row_count - 1)]).ravel())

    def make_chunks(values: Tensor) -> Tensor:
        padded = torch.cat([values.T, values.new_zeros((1, len(values)))]).index_select(0, sources)
        return padded.view(len(chunks), chunk_size, len(values))

    right_chunks = make_chunks(right)
    products = matmul((right_chunks[..., left] if isinstance(left, slice) else make_chunks(left)).mT, right_chunks)
    return GroupSums.from_codes(to_tensor(chunk_codes), group_count, products.flatten(1).T)


def find_repeated_values(values: NativeArray) -> NativeArray:
    """Return the distinct `values` that occur more than once, ascending. This synchronizes with a GPU."""
    values = values.sort().values if isinstance(values, Tensor) else np.sort(values)
    return get_namespace(values).unique(values[1:][values[1:] == values[:-1]])


def solve_systems(matrices: NativeArray, right_sides: NativeArray) -> NativeArray:
    """Solve a batch of systems (batch, n, n) for (batch, n, k)."""
    if isinstance(matrices, Tensor):
        return torch.linalg.solve_ex(matrices, right_sides)[0]
    return np.linalg.solve(matrices, right_sides)


def sum_windows(series: NativeArray, window_size: int) -> NativeArray:
    """Return the sums of `window_size` adjacent elements of the last axis, except for the first window."""
    if isinstance(series, Tensor):  # CUDA's `cumsum` of floats adds in any order
        return series[..., 1:].unfold(-1, window_size, 1).sum(-1)
    totals = series.cumsum(-1)
    return totals[..., window_size:] - totals[..., :-window_size]
