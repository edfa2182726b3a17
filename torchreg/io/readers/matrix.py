"""The source type for purely numeric data, and conversions between array types. Imports no polars."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchreg.data.blocks import is_scipy_sparse
from torchreg.data.storage import DiskArray
from torchreg.errors import InputError
from torchreg.io.columns import IN_MEMORY_LABEL, RowOrigin, make_row_numbers
from torchreg.io.readers.array_files import open_npy

BATCH_CELLS = 2**21


@dataclass(frozen=True)
class MatrixSource:
    values: Any  # (rows, columns): an ndarray, a Tensor, a DiskArray or a SciPy CSR matrix
    names: list[str]
    label: str = IN_MEMORY_LABEL  # names the source in error messages
    has_names: bool = False  # False if `names` are the generated x0, x1, ...
    targets: Any = None  # an array, from formats that store them separately, such as svmlight and (x, y) pairs
    weights: Any = None  # an array of row weights, from the same formats
    warnings: list[str] = field(default_factory=list)
    hint = ""  # appended to the error for an unknown column name

    @classmethod
    def from_array(
        cls, values: Any, label: str = IN_MEMORY_LABEL, targets: Any = None, weights: Any = None
    ) -> "MatrixSource":
        """Generate column names. A 1-D array becomes one column, and a sparse matrix canonical CSR."""
        if is_scipy_sparse(values):
            values = values.tocsr()
            if not values.has_canonical_format:
                values = values.copy()
                values.sum_duplicates()
        elif isinstance(values, DiskArray) and len(values.stored_shape) == 1:
            values = DiskArray(values.file, values.dtype, (len(values), 1), values.offset)
        elif len(values.shape) == 1:
            values = values[:, None]
        if len(values.shape) != 2:
            raise InputError(f"{label} has the shape {tuple(values.shape)}. Give a (rows, columns) array.")
        return cls(values, [f"x{index}" for index in range(values.shape[1])], label, False, targets, weights)

    def __len__(self) -> int:
        return self.values.shape[0]

    @property
    def in_memory(self) -> bool:
        return not isinstance(self.values, DiskArray)

    @property
    def origin(self) -> RowOrigin:
        return RowOrigin(self.label, make_row_numbers(self.label, len(self)))

    def select_columns(self, names: Sequence[str]) -> Any:
        """Return the (rows, len(names)) submatrix, as a view if the columns are adjacent."""
        if names == self.names:
            return self.values
        index_by_name = {name: index for index, name in enumerate(self.names)}
        indices: Any = [index_by_name[name] for name in names]
        if indices and indices == list(range(indices[0], indices[-1] + 1)):
            indices = slice(indices[0], indices[-1] + 1)
        return self.values[:, indices] if self.in_memory else self.values.select_columns(indices)

    def get_column(self, name: str) -> Any:
        """Return one column as a dense (rows,) array."""
        index = self.names.index(name)
        if is_scipy_sparse(self.values):
            return self.values[:, [index]].toarray()[:, 0]
        return self.values[:, index] if self.in_memory else self.values.select_columns(index)

    def get_batch_slices(self) -> list[slice]:
        """Return row slices of about BATCH_CELLS cells each. A sparse matrix is a single batch."""
        step = max(1, len(self) if is_scipy_sparse(self.values) else BATCH_CELLS // max(1, len(self.names)))
        return [slice(start, min(start + step, len(self))) for start in range(0, len(self), step)]


def to_host_array(values: Any) -> Any:
    """Convert a tensor to NumPy, half precision to float32. Return any other type unchanged."""
    if not isinstance(values, torch.Tensor):
        return values
    return (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy(force=True)


def to_float_array(values: Any) -> np.ndarray:
    """Convert floats of up to 32 bits to float32, and every other real dtype to float64."""
    array = np.asarray(to_host_array(values))
    if array.dtype.kind == "c":
        raise InputError("The data holds complex numbers. Give their real and imaginary parts as separate columns.")
    return np.asarray(array, np.float32 if array.dtype.kind == "f" and array.itemsize <= 4 else np.float64)


def to_numeric_array(values: Any) -> Any:
    """Return `values` as an ndarray, a dense tensor or a SciPy CSR matrix, or None unless they are real numbers."""
    if isinstance(values, torch.Tensor):
        values = values.detach()
        if values.is_complex():
            return None
        if values.layout != torch.strided:
            return _convert_sparse_tensor(values)
        return values if values.is_cuda else values.cpu()
    try:
        if isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(np.float64), np.nan)
        array = np.asarray(values)
        if array.dtype.kind in "OUS" or array.dtype.name == "bfloat16":
            array = array.astype(np.float64)
    except (TypeError, ValueError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _convert_sparse_tensor(sparse: torch.Tensor) -> Any:
    """Return a SciPy CSR matrix, or a dense tensor unless `sparse` has exactly two dimensions, both sparse."""
    from scipy.sparse import csr_array

    if sparse.ndim != 2 or sparse.dense_dim():
        return sparse.to_dense()
    coo = sparse.cpu().to_sparse_coo().coalesce()
    return csr_array((to_float_array(coo.values()), tuple(coo.indices().numpy())), tuple(coo.shape))


def to_column_array(values: Any, role: str) -> Any:
    """Convert an array or a .npy path to an ndarray, dense tensor or DiskArray of shape (rows,).

    `role` is "target" or "weight". For "target", (rows, targets) is valid too.
    """
    if isinstance(values, str | Path):
        values = open_npy(Path(values))
    elif not isinstance(values, DiskArray) and (values := to_numeric_array(values)) is None:
        raise InputError(f"The {role} must be a column's name or an array of numbers.")
    if is_scipy_sparse(values):
        values = values.toarray()
    if tuple(values.shape[1:]) == (1,):
        values = values.select_columns(0) if isinstance(values, DiskArray) else values[:, 0]
    shape = tuple(values.shape)
    if len(shape) != 1 and not (role == "target" and len(shape) == 2 and shape[1]):
        alternative = ", or rows by targets" if role == "target" else ""
        raise InputError(f"The {role} has the shape {shape}. Give one number for each row{alternative}.")
    return values
