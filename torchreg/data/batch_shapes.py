"""The shapes that a batch may have. `row_shape` is that of its inputs without the last axis: each token is a row."""

import math

from torch import Tensor

from torchreg.errors import InputError


def is_row_aligned(shape: tuple[int, ...], row_shape: tuple[int, ...]) -> bool:
    """Whether an array of `shape` has one number, or one nonempty vector, for each row."""
    return row_shape in (shape, shape[:-1]) and 0 not in shape[len(row_shape) :]


def flatten_targets(y: Tensor, row_shape: tuple[int, ...]) -> Tensor:
    """Return `y` as (rows, targets)."""
    if not is_row_aligned(y.shape, row_shape):
        raise InputError(
            f"y has the shape {tuple(y.shape)}. It needs {tuple(row_shape)}, or a further axis for several targets."
        )
    return y.reshape(math.prod(row_shape), math.prod(y.shape[len(row_shape) :]))


def flatten_weights(weight: Tensor, row_shape: tuple[int, ...]) -> Tensor:
    """Return `weight`, which has one number for each row or for each sequence, as (rows,)."""
    if weight.shape in (row_shape, (*row_shape, 1)):
        return weight.flatten()
    if weight.shape in (row_shape[:1], (*row_shape[:1], 1)):
        return weight.reshape(-1, 1).expand(-1, math.prod(row_shape[1:])).flatten()
    raise InputError(
        f"weight has the shape {tuple(weight.shape)}. It needs {tuple(row_shape)}, or one number for each sequence."
    )
