"""What a result computes on first use: calls on the host, and the samples of rows that they read.

A result holds GPU memory only if the inputs were on a GPU, where its model then is too.
"""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from torchreg.data.blocks import Block
from torchreg.data.rows import Rows
from torchreg.data.sampling import sample_rows
from torchreg.data.store import RowStore
from torchreg.runtime.devices import CPU

MAX_GPU_BYTES = 2**30  # of the arguments of all pending calls in the process
_gpu_bytes_by_call: WeakKeyDictionary["DeferredCall", int] = WeakKeyDictionary()
_lock = Lock()  # guards `_gpu_bytes_by_call`


class DeferredCall[T]:
    """`function(*args)`, with the tensors in `args` downloaded once: when it is first called, pickled or copied.

    They are downloaded at once if the inputs of `rows` are on the host, or if they would exceed `MAX_GPU_BYTES`.
    """

    def __init__(self, rows: Rows, function: Callable[..., T], *args: Any) -> None:
        self._function, self._args = function, args
        if _has_gpu_inputs(rows):
            with _lock:
                if (byte_count := _count_gpu_bytes(args)) + sum(_gpu_bytes_by_call.values()) <= MAX_GPU_BYTES:
                    _gpu_bytes_by_call[self] = byte_count
        if rows.device != CPU and not self.is_on_gpu:
            self._download_args()

    @property
    def is_on_gpu(self) -> bool:
        return self in _gpu_bytes_by_call

    def __call__(self) -> T:
        self._download_args()
        return self._function(*self._args)

    def __getstate__(self) -> dict[str, Any]:
        self._download_args()
        return vars(self)

    def _download_args(self) -> None:
        self._args = _download_tensors(self._args)
        with _lock:
            _gpu_bytes_by_call.pop(self, None)


def _has_gpu_inputs(rows: Rows) -> bool:
    """Whether `rows` are read on a GPU, from inputs that the user passed on one."""
    return rows.device != CPU and isinstance(rows.store.x, Tensor) and rows.store.x.is_cuda


def copy_sample(rows: Rows, row_count: int) -> Block:
    """Return `sample_rows` as one block that shares no memory with `rows`. Host inputs are read on the host."""
    if rows.device != CPU and not _has_gpu_inputs(rows) and type(rows.store) is RowStore:  # a subclass computes cells
        rows = replace(rows, device=CPU)
    block = sample_rows(rows, row_count).gather_all_rows()
    is_view = rows.row_count <= row_count  # a view would keep the data alive, and change with it
    try:
        return Block._make(None if array is None else array.to(rows.device, copy=is_view) for array in block)
    except torch.OutOfMemoryError:
        return Block._make(None if array is None else array.to(CPU, copy=True) for array in block)


def _count_gpu_bytes(value: Any) -> int:
    """Count the bytes of the GPU tensors in nested tuples and dataclasses."""
    if isinstance(value, Tensor):
        return value.nbytes * value.is_cuda
    if is_dataclass(value) and not isinstance(value, type):
        value = tuple(getattr(value, field.name) for field in fields(value))
    return sum(map(_count_gpu_bytes, value)) if isinstance(value, tuple) else 0


def _download_tensors(value: Any) -> Any:
    """Move the tensors in nested tuples and dataclasses to the CPU. A module is shared with the model, and stays."""
    if hasattr(value, "to") and not isinstance(value, nn.Module):
        return value.to(CPU)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_download_tensors, value))
    if is_dataclass(value) and not isinstance(value, type):
        items = {field.name: getattr(value, field.name) for field in fields(value)}
        moved = {name: result for name, item in items.items() if (result := _download_tensors(item)) is not item}
        return replace(value, **moved) if moved else value
    return value
