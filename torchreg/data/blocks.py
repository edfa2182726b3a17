"""A block of rows as the model reads it, and row selection from any supported array type."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.data.storage import DiskArray, as_tensor
from torchreg.linalg.sparse_matrix import SparseMatrix
from torchreg.runtime.devices import CPU
from torchreg.runtime.transfer import copy_to_device

type RowIndex = slice | np.ndarray
type TargetIndex = slice | np.ndarray  # an array is ascending, and selecting with it copies the targets


class Block(NamedTuple):
    x: Tensor | SparseMatrix  # (rows, numeric inputs), in the source's dtype, NaN where missing
    codes: Tensor | None  # (rows, categories): level indices, -1 for a level that training did not see
    y: Tensor  # (rows,) or (rows, targets)
    weight: Tensor | None  # (rows,)

    @property
    def targets(self) -> Tensor:
        """`y` with the shape (targets, rows)."""
        return self.y[None] if self.y.ndim == 1 else self.y.T


def is_scipy_sparse(array: Any) -> bool:
    return hasattr(array, "tocsr")


def take_rows(array: Any, rows: RowIndex | Tensor, device: torch.device = CPU) -> Any:
    """Select rows of a tensor, NumPy array, `DiskArray` or CSR matrix, and put them on `device`.

    Returns a tensor, a `SparseMatrix` for sparse input, or None if `array` is None.
    """
    if array is None:
        return None
    if isinstance(array, SparseMatrix):
        selected = array.take_rows(rows)
        return selected if selected.values.device == device else selected.to(device)
    if isinstance(rows, Tensor):
        if isinstance(array, Tensor) and array.device == rows.device:
            return copy_to_device(array.index_select(0, rows), device)
        rows = rows.numpy(force=True)
    if is_scipy_sparse(array):
        return _take_scipy_rows(array, rows, device)
    if isinstance(rows, slice) or isinstance(array, DiskArray):
        return copy_to_device(as_tensor(array[rows]), device)
    array = as_tensor(array)
    indices = copy_to_device(torch.from_numpy(rows), array.device)
    if array.ndim == 2 and array.stride(0) < array.stride(1):  # column-major: read in memory order
        return copy_to_device(array.T.gather(1, indices.expand(array.shape[1], -1)).T, device)
    return copy_to_device(array.index_select(0, indices), device)


def _take_scipy_rows(matrix: Any, rows: RowIndex, device: torch.device) -> SparseMatrix:
    if not isinstance(rows, slice) or rows.step:
        matrix, rows = matrix[rows], slice(None)
    start, stop, _ = rows.indices(matrix.shape[0])
    indptr = matrix.indptr[start : stop + 1]
    entries = slice(indptr[0], indptr[-1])  # slicing the matrix itself would copy them
    values, column_indices = as_tensor(matrix.data[entries]), as_tensor(matrix.indices[entries])
    return SparseMatrix.from_arrays(values, column_indices, indptr - indptr[0], matrix.shape[1], device)
