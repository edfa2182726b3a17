"""A CSR matrix whose products give the same bits on every run: SciPy's on a CPU, and segment sums on a GPU.

Torch's own CSR product calls cuSPARSE with `CUSPARSE_SPMM_CSR_ALG2`, whose results may differ between runs.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchreg.linalg.dispatch import NativeArray, convert_like, to_native, to_numpy, to_tensor
from torchreg.linalg.group_sums import sort_by_group, split_segments, sum_segments
from torchreg.runtime.transfer import copy_to_device

MAX_WORKSPACE_ELEMENTS = 2**25  # of a GPU product's temporary array, unless one column needs more
# A GPU caches a selection of rows that reaches either limit.
MIN_CACHED_ENTRIES = 2**20
MIN_CACHED_FRACTION = 1 / 64


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """On a GPU, `@`, `**`, `[]`, `T`, `size` and `toarray` match SciPy's. The cached `T` doubles the memory."""

    values: Tensor  # (entries,), float64
    column_indices: Tensor  # (entries,), int64
    indptr: NativeArray  # (rows + 1,), int64: row i has the entries indptr[i]:indptr[i + 1]
    shape: tuple[int, int]
    # Each value also references the selection's indices, so that the id in its key is not reused.
    _selections: dict[Any, tuple["SparseMatrix", Any]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_arrays(
        cls, values: NativeArray, column_indices: NativeArray, indptr: np.ndarray, width: int, device: torch.device
    ) -> "SparseMatrix":
        """Copy host arrays to `device`, and only there widen their dtypes."""
        arrays = [copy_to_device(to_tensor(array), device) for array in (values, column_indices, indptr)]
        matrix = cls(arrays[0].double(), arrays[1].long(), to_native(arrays[2].long()), (len(indptr) - 1, width))
        vars(matrix)["_host_indptr"] = indptr
        return matrix

    @property
    def size(self) -> int:
        return len(self.values)

    @property
    def row_indices(self) -> Tensor:
        """The row of each entry, computed on every access."""
        entry_counts = self.indptr[1:] - self.indptr[:-1]
        if self.values.is_cpu:
            return torch.from_numpy(np.arange(self.shape[0]).repeat(entry_counts))
        return torch.repeat_interleave(entry_counts, output_size=self.size)

    @cached_property
    def T(self) -> "SparseMatrix":
        order, indptr = sort_by_group(self.column_indices, self.shape[1])
        return SparseMatrix(self.values[order], self.row_indices[order], indptr, self.shape[::-1])

    def with_values(self, values: Tensor) -> "SparseMatrix":
        return replace(self, values=values)

    def __pow__(self, exponent: int) -> "SparseMatrix":
        return self.with_values(self.values**exponent)

    def to(self, device: torch.device, copy: bool = False) -> "SparseMatrix":
        tensors = self.values, self.column_indices, to_tensor(self.indptr)
        values, column_indices, indptr = (tensor.to(device, copy=copy) for tensor in tensors)
        return SparseMatrix(values, column_indices, to_native(indptr), self.shape)

    def to_scipy(self) -> Any:
        from scipy.sparse import csr_array

        return csr_array((to_numpy(self.values), to_numpy(self.column_indices), self._host_indptr), self.shape)

    def toarray(self) -> Tensor:
        return self.values.new_zeros(self.shape).index_put_((self.row_indices, self.column_indices), self.values)

    def take_rows(self, rows: slice | NativeArray) -> "SparseMatrix":
        """Select rows. A contiguous slice gives views, and indices on a GPU synchronize once, to count the entries.

        A GPU caches large selections, up to `size` entries in total, so that later passes neither synchronize nor
        transpose again. A tensor `rows` is recognized by its memory, and must never be modified.
        """
        key: Any = None
        if isinstance(rows, slice):
            key = rows.indices(self.shape[0])
            if key == (0, self.shape[0], 1):
                return self
        elif isinstance(rows, Tensor):
            key = id(rows if rows._base is None else rows._base), rows.storage_offset(), len(rows), rows.stride()
        if key in self._selections:
            return self._selections[key][0]
        if isinstance(rows, slice):
            matrix = self._slice_rows(*key[:2]) if key[2] == 1 else self._gather_rows(np.arange(*key))
        else:
            matrix = self._gather_rows(rows)
        if key and not self.values.is_cpu and matrix.size > min(MIN_CACHED_ENTRIES, MIN_CACHED_FRACTION * self.size):
            if matrix.size + sum(cached.size for cached, _ in self._selections.values()) > self.size:
                self._selections.clear()
            self._selections[key] = matrix, rows
        return matrix

    __getitem__ = take_rows

    def take_columns(self, columns: Tensor) -> "SparseMatrix":
        """Select columns by ascending index."""
        new_index_by_column = columns.new_full((self.shape[1],), -1)
        new_index_by_column.index_put_((columns,), torch.arange(len(columns), device=columns.device))
        column_indices = new_index_by_column[self.column_indices]
        entries = (column_indices >= 0).nonzero()[:, 0]
        indptr = to_native(torch.searchsorted(entries, to_tensor(self.indptr)))
        return SparseMatrix(self.values[entries], column_indices[entries], indptr, (self.shape[0], len(columns)))

    def multiply(self, dense: Tensor, transpose: bool = False) -> Tensor:
        """Multiply the matrix or its transpose by `dense` (n, k). Differentiable in `dense`."""
        if dense.requires_grad and torch.is_grad_enabled():
            return _Product.apply(dense, self, transpose)
        if dense.is_cpu:
            return torch.from_numpy(self._scipy_operators[transpose] @ dense.numpy(force=True))
        return (self.T if transpose else self) @ dense

    def __matmul__(self, dense: Tensor) -> Tensor:
        """The GPU kernel of `multiply`."""
        chunks = dense.split(max(1, MAX_WORKSPACE_ELEMENTS // max(1, self.size)), dim=1)
        summands = (chunk.double().index_select(0, self.column_indices).mul_(self.values[:, None]) for chunk in chunks)
        products = [sum_segments(chunk, self._stages) for chunk in summands]
        return products[0] if len(products) == 1 else torch.cat(products, dim=1)

    def compute_cross_product(self, other: "SparseMatrix") -> Tensor:
        """Return self' other as a dense tensor."""
        if self.values.is_cpu:
            return torch.from_numpy((self._scipy_operators[True] @ other._scipy_operators[False]).toarray())
        product = self.values.new_zeros((self.shape[1], other.shape[1]))
        step = max(1, MAX_WORKSPACE_ELEMENTS // max(1, other.shape[1]))
        for start in range(0, self.shape[0], step):
            rows = slice(start, start + step)
            product += self.take_rows(rows).T @ other.take_rows(rows).toarray()
        return product

    @cached_property
    def _host_indptr(self) -> np.ndarray:
        return to_numpy(self.indptr)

    @cached_property
    def _scipy_operators(self) -> tuple[Any, Any]:
        """The matrix and its transpose, which share their memory with this one."""
        matrix = self.to_scipy()
        return matrix, matrix.T

    @cached_property
    def _stages(self) -> list[Tensor]:
        return split_segments(self.indptr, self.size)

    def _slice_rows(self, start: int, stop: int) -> "SparseMatrix":
        entries = slice(int(self._host_indptr[start]), int(self._host_indptr[stop]))
        indptr, shape = self.indptr[start : stop + 1] - entries.start, (stop - start, self.shape[1])
        return SparseMatrix(self.values[entries], self.column_indices[entries], indptr, shape)

    def _gather_rows(self, rows: NativeArray) -> "SparseMatrix":
        rows = to_numpy(rows) if self.values.is_cpu else to_native(rows)
        indptr = self.indptr if isinstance(rows, Tensor) else self._host_indptr
        starts = indptr[rows]
        entry_counts = indptr[rows + 1] - starts
        size = int(entry_counts.sum())
        if self.values.is_cpu:
            indptr = np.concatenate([[0], entry_counts.cumsum()])
            entries = torch.from_numpy((starts - indptr[:-1]).repeat(entry_counts) + np.arange(size))
        else:
            if not isinstance(rows, Tensor):
                starts, entry_counts = convert_like(np.stack([starts, entry_counts]), self.values).long()
            indptr = pad(entry_counts.cumsum(0), (1, 0))
            entries = (starts - indptr[:-1]).repeat_interleave(entry_counts, output_size=size)
            entries += torch.arange(size, device=entries.device)
        values, column_indices = self.values.index_select(0, entries), self.column_indices.index_select(0, entries)
        return SparseMatrix(values, column_indices, indptr, (len(rows), self.shape[1]))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, matrix: SparseMatrix, transpose: bool) -> Tensor:
        ctx.matrix, ctx.transpose = matrix, transpose
        return matrix.multiply(dense, transpose)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.matrix.multiply(gradients[0], not ctx.transpose), None, None


@dataclass(frozen=True)
class CoordinateList:
    """Unsorted indices and their values. Adding two lists concatenates them, which needs no synchronization."""

    parts: list[tuple[Tensor, Tensor]]  # indices (entries,) and values (entries, ...)

    def __add__(self, other: "CoordinateList") -> "CoordinateList":
        return CoordinateList(self.parts + other.parts)

    def to(self, device: torch.device) -> "CoordinateList":
        return CoordinateList([(indices.to(device), values.to(device)) for indices, values in self.parts])

    def to_matrix(self, height: int, width: int) -> SparseMatrix:
        """Sum the values that share a flat index, and omit sums of zero."""
        indices, values = map(torch.cat, zip(*self.parts, strict=True))
        indices, order = indices.sort(stable=True)
        indices, counts = indices.unique_consecutive(return_counts=True)
        sums = sum_segments(values[order, None], split_segments(pad(counts.cumsum(0), (1, 0)), len(values)))[:, 0]
        entries = sums.nonzero()[:, 0]
        indices = indices[entries]
        indptr = torch.searchsorted(indices, torch.arange(height + 1, device=indices.device) * width)
        return SparseMatrix(sums[entries], indices % width, to_native(indptr), (height, width))


def to_host(matrix: Any) -> Any:
    """Return a `SparseMatrix` as a SciPy CSR array, and a tensor as a NumPy array. Other values pass unchanged."""
    return matrix.to_scipy() if isinstance(matrix, SparseMatrix) else to_numpy(matrix)
