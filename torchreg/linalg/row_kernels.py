"""Kernels on a block of rows that need NumPy to be fast on a CPU."""

import numpy as np
import torch
from torch import Tensor

from torchreg.linalg.dispatch import NativeArray, to_native, to_tensor

TILE_ELEMENTS = 2**18  # 2 MB of float64, which stay in the CPU cache
SIMD_WIDTH = 8  # BLAS is about 10% faster if the column count is a multiple of this


@np.errstate(all="ignore")
def stack_shifted_columns(
    x: Tensor, shift: Tensor, y: Tensor, weight: Tensor | None, dtype: torch.dtype = torch.float64, padded: bool = True
) -> NativeArray:
    """Return sqrt(weight) * [x - shift, 1, y.T]. With `padded`, a large one gets zero columns up to a multiple of 8.

    `x` is (rows, n) of any dtype and `y` is (targets, rows). Elements of `shift` beyond the first n are ignored.
    """
    x = x.view(torch.uint8) if x.dtype == torch.bool else x
    row_count, x_count = x.shape
    used_count = x_count + 1 + y.shape[0]
    column_multiple = SIMD_WIDTH if padded and row_count >= 1024 and x_count > 4 * SIMD_WIDTH else 1
    column_count = used_count + -used_count % column_multiple
    is_column_major = x.stride(0) < x.stride(1)  # keep the input's layout, because a transposing copy is slow
    shape = (column_count, row_count) if is_column_major else (row_count, column_count)
    if shift.is_cpu:  # NumPy reuses the previous block's memory, whereas torch's aligned allocations fault in new pages
        buffer: NativeArray = np.empty(shape, "f8" if dtype == torch.float64 else "f4")
    else:
        buffer = shift.new_empty(shape, dtype=dtype)
    matrix = buffer.T if is_column_major else buffer
    # Callers that request float32 pass medians of the input as `shift`, so the cast is exact.
    torch.sub(x, shift[:x_count].to(dtype if x.dtype == dtype else shift.dtype), out=to_tensor(matrix[:, :x_count]))
    matrix[:, x_count] = 1
    matrix[:, x_count + 1 : used_count] = to_native(y).T
    if column_count > used_count:
        matrix[:, used_count:] = 0
    if weight is not None:
        to_tensor(matrix).mul_(weight.sqrt().to(dtype)[:, None])
    return matrix


def compute_column_medians(matrix: Tensor) -> Tensor:
    """Return each column's lower median, which is one of its values. NaN sorts last."""
    index = (matrix.shape[0] - 1) // 2
    if matrix.is_cpu:
        return torch.from_numpy(np.sort(matrix.numpy(force=True), axis=0)[index].copy())
    return matrix.sort(dim=0).values[index]  # CUDA's `median` raises under `torch.use_deterministic_algorithms`


def supports_tiled_gradient(x: Tensor) -> bool:
    """Whether `compute_tiled_gradient` accepts `x`, and is faster than two separate products."""
    return x.is_cpu and x.is_contiguous() and x.numel() >= TILE_ELEMENTS


def compute_tiled_gradient(x: Tensor, coef: Tensor, y: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return p = x @ coef, e = weight * (p - y) and e @ x, reading `x` (rows, n) from main memory only once."""
    x_array, coef_array, y_array, weight_array = (tensor.numpy(force=True) for tensor in (x, coef, y, weight))
    product = np.empty(len(x))
    errors = np.empty(len(x))
    gradient = np.zeros(len(coef))
    tile_rows = max(16, TILE_ELEMENTS // len(coef))
    with np.errstate(all="ignore"):  # the caller checks that the objective is finite
        for start in range(0, len(x), tile_rows):
            tile = slice(start, start + tile_rows)
            np.dot(x_array[tile], coef_array, out=product[tile])
            np.multiply(product[tile] - y_array[tile], weight_array[tile], out=errors[tile])
            gradient += np.dot(errors[tile], x_array[tile])  # `@` would hold the GIL for so small a result
    return torch.from_numpy(product), torch.from_numpy(errors), torch.from_numpy(gradient)
