"""Sums by group that give the same bits on every run and never synchronize with a GPU.

CUDA's `scatter_add`, `index_add` and weighted `bincount` add atomically, in any order. A GPU therefore sorts the rows
by group and calls `torch.segment_reduce`.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchreg.linalg.dispatch import NativeArray, get_namespace, to_native, to_numpy, to_tensor

MAX_UNCHUNKED_ROWS = 2**12  # up to here, one GPU thread may add all rows
MAX_SIZE_RATIO = 2  # partial sums are merged once they hold this many times the elements of their total


def sum_by_group(values: Tensor, codes: Tensor, group_count: int) -> Tensor:
    """Sum `values` (columns, rows) to (columns, `group_count`) by the int64 `codes` (rows,), which must be in range."""
    if not values.is_cpu:
        order, offsets = sort_by_group(codes, group_count)
        return sum_segments(values.T.index_select(0, order), split_segments(offsets, len(codes))).T
    if len(values) > 1 and values.stride(0) == 1:  # one pass, where torch makes one per column
        from scipy.sparse import csr_array

        indicators = np.ones(len(codes), values.numpy().dtype), codes.numpy(), np.arange(len(codes) + 1)
        return torch.from_numpy(values.numpy() @ csr_array(indicators, (len(codes), group_count)))
    return values.new_zeros((len(values), group_count)).scatter_add_(1, codes.expand(len(values), -1), values)


def sort_by_group(codes: Tensor, group_count: int) -> tuple[NativeArray, NativeArray]:
    """Return the stable order of `codes`, and the (`group_count` + 1,) offsets of the groups in that order."""
    if codes.is_cpu:  # NumPy sorts up to 16 bits by radix
        offsets = np.append(0, np.bincount(codes.numpy(), minlength=group_count).cumsum())
        return codes.numpy().astype(np.min_scalar_type(group_count)).argsort(kind="stable"), offsets
    sorted_codes, order = codes.sort(stable=True)
    return order, torch.searchsorted(sorted_codes, torch.arange(group_count + 1, device=codes.device))


def split_segments(offsets: Tensor, row_count: int) -> list[Tensor]:
    """Return the offsets of each stage of `sum_segments`, for segments whose `offsets` go from 0 to `row_count`.

    CUDA adds each segment and column on one thread. The first stage therefore also splits at each multiple of
    sqrt(`row_count`), which bounds the additions of a thread however few or unequal the segments are.
    """
    if row_count <= MAX_UNCHUNKED_ROWS:
        return [offsets]
    chunk_starts = torch.arange(0, row_count, math.isqrt(row_count), device=offsets.device)
    chunk_offsets = torch.cat([offsets, chunk_starts]).sort().values
    return [chunk_offsets, torch.searchsorted(chunk_offsets, offsets)]


def sum_segments(values: Tensor, stages: list[Tensor]) -> Tensor:
    """Sum `values` (rows, columns) to (segments, columns), with `stages` from `split_segments`."""
    for offsets in stages:
        values = torch.ops.aten.segment_reduce(values, "sum", offsets=offsets, unsafe=True)  # checks would synchronize
    return values


@dataclass(frozen=True)
class GroupSums:
    """Sums by group that accumulate over blocks of rows, on the blocks' device.

    A panel is usually sorted by its largest category, so a CPU stores only the range of groups in each block.
    """

    group_count: int
    ranges: list[tuple[int, NativeArray]]  # the first group of each range, and its (columns, groups in the range) sums

    @classmethod
    def from_codes(cls, codes: Tensor, group_count: int, values: Tensor) -> "GroupSums":
        """Take the arguments of `sum_by_group`."""
        first, last = map(int, codes.aminmax()) if codes.is_cpu and len(codes) else (0, group_count - 1)
        sums = sum_by_group(values, codes - first if first else codes, last + 1 - first)
        return cls(group_count, [(first, to_native(sums))])

    def __add__(self, other: "GroupSums") -> "GroupSums":
        combined = GroupSums(self.group_count, self.ranges + other.ranges)
        if sum(sums.shape[1] for _, sums in combined.ranges) < MAX_SIZE_RATIO * self.group_count:
            return combined
        return GroupSums(self.group_count, [(0, combined.to_native())])

    def to(self, device: torch.device) -> "GroupSums":
        ranges = [(first, to_native(to_tensor(sums).to(device))) for first, sums in self.ranges]
        return GroupSums(self.group_count, ranges)

    def to_native(self) -> NativeArray:
        """Return the totals as a new (columns, groups) array on the blocks' device."""
        template = self.ranges[0][1]
        shape = len(template), self.group_count
        total = np.zeros_like(template, shape=shape) if get_namespace(template) is np else template.new_zeros(shape)
        for first, sums in self.ranges:
            total[:, first : first + sums.shape[1]] += sums
        return total

    def to_array(self) -> np.ndarray:
        """Return the totals on the host."""
        return to_numpy(self.to_native())
