"""Keep a store's arrays on a GPU between passes if they fit. Otherwise each pass streams them from the host."""

import math
from typing import Any

import torch
from torch import Tensor

from torchreg.data.blocks import SparseMatrix, is_scipy_sparse, take_rows
from torchreg.data.store import DeviceCopy, RowStore
from torchreg.runtime.devices import CPU, fits_in_memory
from torchreg.runtime.transfer import upload_rows

SPARSE_ENTRY_BYTES = 48  # a value and an index in the matrix, in its cached selections and in their transposes
WORKSPACE_BLOCK_COUNT = 4  # blocks that must fit on the GPU in addition to the resident arrays


def upload_if_fits(store: RowStore, device: torch.device, block_bytes: int) -> None:
    """Copy the arrays to `store.device_copies`, in their source dtypes, if blocks of `block_bytes` also fit."""
    arrays = list_nonresident_arrays(store, device)
    upload_bytes = sum(_count_local_bytes(store, array) for array in arrays)
    workspace_bytes = WORKSPACE_BLOCK_COUNT * min(len(store) * store.bytes_per_row, block_bytes)
    if upload_bytes and fits_in_memory(upload_bytes + workspace_bytes, device):
        try:
            for array in arrays:
                store.device_copies[id(array)] = DeviceCopy(array, _upload_array(store, array, device))
        except torch.OutOfMemoryError:  # another process allocated the memory after the check
            store.device_copies.clear()


def list_nonresident_arrays(store: RowStore, device: torch.device) -> list[Any]:
    uncopied = (array for array in store.block_arrays if array is not None and id(array) not in store.device_copies)
    return [array for array in uncopied if not (isinstance(array, Tensor) and array.device == device)]


def _count_local_bytes(store: RowStore, array: Any) -> int:
    """Return the GPU memory that this process's rows of `array`, one of `store.block_arrays`, would take."""
    if is_scipy_sparse(array):
        start = store.local_slice.start if store.local_slice else 0
        return SPARSE_ENTRY_BYTES * int(array.indptr[start + len(store)] - array.indptr[start]) + 32 * len(store)
    template = take_rows(array, slice(0, 0))
    return len(store) * math.prod(template.shape[1:]) * template.itemsize


def _upload_array(store: RowStore, array: Any, device: torch.device) -> Tensor | SparseMatrix:
    """Return the local rows of `array` on `device`. A dense copy is row-major, which selecting rows needs."""
    if is_scipy_sparse(array) or (isinstance(array, Tensor) and array.is_cuda):
        return store.read_array(array, slice(0, len(store)), device)
    template = take_rows(array, slice(0, 0))
    copy = torch.empty((len(store), *template.shape[1:]), dtype=template.dtype, device=device)
    upload_rows(lambda rows: store.read_array(array, rows, CPU), copy)
    return copy
