"""Run array arithmetic through NumPy on a CPU, where a torch operation on a small tensor costs several times more.

A native array is a NumPy array on a CPU and a tensor on a GPU. Code that takes one uses only what both share.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchreg.runtime.transfer import copy_to_device

type NativeArray = Any  # np.ndarray | Tensor. A type checker cannot tell that all operands are of the same kind


def to_native(array: NativeArray) -> NativeArray:
    """Return a NumPy view of a CPU tensor. Any other value passes unchanged."""
    return array.numpy(force=True) if isinstance(array, Tensor) and array.is_cpu else array


def to_tensor(array: NativeArray) -> Tensor:
    """Return a tensor view of a NumPy array. Any other value passes unchanged."""
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def to_numpy(array: NativeArray) -> np.ndarray:
    """Return `array` on the host, which copies it only from a GPU."""
    return array.numpy(force=True) if isinstance(array, Tensor) else array


def convert_like(array: np.ndarray, reference: NativeArray) -> NativeArray:
    """Return `array` as a tensor on the device of `reference`, or unchanged if `reference` is a NumPy array."""
    return copy_to_device(torch.from_numpy(array), reference.device) if isinstance(reference, Tensor) else array


def get_namespace(array: NativeArray) -> Any:
    """Return the module `torch` or `numpy`, for functions such as `where`."""
    return torch if isinstance(array, Tensor) else np


def stack_arrays(arrays: Sequence[NativeArray]) -> NativeArray:
    return torch.stack(list(arrays)) if isinstance(arrays[0], Tensor) else np.array(arrays)  # faster than `np.stack`


def add_scaled(total: NativeArray, scale: float, array: NativeArray) -> None:
    """Add `scale * array` to `total` in place, which on a GPU is one kernel and needs no temporary."""
    if isinstance(total, Tensor):
        total.add_(array, alpha=scale)
    else:
        total += scale * array


def subtract_product(total: NativeArray, left: NativeArray, right: NativeArray) -> NativeArray:
    """Subtract `left * right` from `total` in place, and return it. On a GPU, this is one kernel."""
    if isinstance(total, Tensor):
        return total.addcmul_(left, right, value=-1)
    return np.subtract(total, left * right, out=total)


def use_numpy_on_cpu[R](function: Callable[..., R]) -> Callable[..., R]:
    """Decorate a function of native arrays, so that it accepts tensors as positional arguments and returns tensors.

    The result may be an array, a tuple of arrays, or any other value, which passes unchanged. Not differentiable.
    """
    function = np.errstate(all="ignore")(function)  # as in torch

    @wraps(function)
    def call_function(*args: Any) -> Any:
        result: Any = function(*map(to_native, args))
        return tuple(map(to_tensor, result)) if isinstance(result, tuple) else to_tensor(result)

    return call_function
