"""Dense matrix products on the operands' device.

CPU products call NumPy's BLAS, which is faster than torch's on AMD processors and no slower elsewhere. As in
torch, overflow raises no warning: callers check that their results are finite.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchreg.linalg.dispatch import NativeArray

MIN_MATVEC_ELEMENTS = 2**19  # matrix size from which torch's single-threaded matrix-vector product is the bottleneck
MATVEC_SLICE_COUNT = 16  # row slices of a differentiable matrix-vector product, which torch multiplies in parallel
MIN_CPU_FLOAT32_COLUMNS = 400  # see `prefers_float32_gram`
GPU_TILE_ROWS = 4096  # minimum number of rows whose products a GPU accumulates in float32
MIN_GPU_TILE_ROWS = 1024  # of a float64 Gram product that is split into a batch
GPU_RESULT_ELEMENTS = 2**23  # in the results of such a batch: four 128 x 128 tiles for each multiprocessor of an H100


@np.errstate(all="ignore")
def matmul(left: NativeArray, right: NativeArray) -> NativeArray:
    """Return `left @ right` for two tensors or two native arrays. Not differentiable.

    `matmul(a, a.T)` computes only one triangle on a CPU.
    """
    if isinstance(left, Tensor) and left.is_cpu:
        return torch.from_numpy(np.asarray(left.numpy() @ right.numpy()))
    return left @ right


def matvec(matrix: Tensor, vectors: Tensor) -> Tensor:
    """Multiply `matrix` (m, n) by each row of `vectors` (k, n), giving (k, m). Differentiable and traceable."""
    is_eager_cpu = vectors.is_cpu and not torch.compiler.is_compiling()
    if not (is_eager_cpu and len(vectors) == 1 and matrix.numel() >= MIN_MATVEC_ELEMENTS and matrix.is_contiguous()):
        return vectors @ matrix.T
    if not (vectors.requires_grad or matrix.requires_grad or torch.jit.is_tracing()):
        with np.errstate(all="ignore"):
            return torch.from_numpy(np.dot(matrix.numpy(), vectors.numpy()[0]))[None]
    remainder = len(matrix) % MATVEC_SLICE_COUNT
    slices = matrix[remainder:].unflatten(0, (MATVEC_SLICE_COUNT, -1))
    sliced_product = vectors.expand(MATVEC_SLICE_COUNT, 1, -1) @ slices.mT
    return torch.cat([vectors @ matrix[:remainder].T, sliced_product.view(1, -1)], dim=1)


@np.errstate(all="ignore")
def compute_gram(matrix: NativeArray) -> NativeArray:
    """Return `matrix.T @ matrix` as float64, with the products taken in the dtype of the native array `matrix`."""
    if isinstance(matrix, np.ndarray):  # NumPy calls syrk, which does half the arithmetic of torch's gemm
        return (matrix.T @ matrix).astype(np.float64, copy=False)
    if matrix.dtype != torch.float64:
        return _compute_float32_gram_on_gpu(matrix)
    # cuBLAS gives each tile of the result to one multiprocessor, so a tall narrow product leaves most of them idle.
    row_count, column_count = matrix.shape
    tile_count = min(row_count // MIN_GPU_TILE_ROWS, GPU_RESULT_ELEMENTS // max(64, column_count) ** 2)
    if tile_count < 4:
        return matrix.T @ matrix
    remainder = row_count % tile_count
    tiles, rest = matrix[remainder:].unflatten(0, (tile_count, -1)), matrix[:remainder]
    return torch.bmm(tiles.mT, tiles).sum(0).addmm_(rest.T, rest)


def _compute_float32_gram_on_gpu(matrix: Tensor) -> Tensor:
    """Return `matrix.T @ matrix` as float64, with float32 accuracy even if the user has enabled TF32.

    TF32 reads only 10 mantissa bits of each factor. Those bits go into one product and the remaining bits into another
    (Ootomo and Yokota 2022).
    """
    tile_rows = max(GPU_TILE_ROWS, 8 * matrix.shape[1])
    tiles = pad(matrix, (0, 0, 0, -len(matrix) % tile_rows)).unflatten(0, (-1, tile_rows))
    scaled = tiles * (2**13 + 1)  # Veltkamp's split
    high_bits = scaled - (scaled - tiles)
    with torch.autocast(matrix.device.type, enabled=False):
        leading = (high_bits.mT @ high_bits).sum(0, dtype=torch.float64)
        correction = (high_bits.mT @ (tiles - high_bits)).sum(0, dtype=torch.float64)
    return leading + correction + correction.T


def prefers_float32_gram(device: torch.device, column_count: int, exact_diagonal: bool) -> bool:
    """Whether a float32 Gram matrix and a float64 refinement pass are faster than a float64 Gram matrix.

    `exact_diagonal` says that the diagonal is needed in float64 too, which on a CPU cancels the gain.
    """
    if device.type == "cpu":
        return column_count >= MIN_CPU_FLOAT32_COLUMNS and not exact_diagonal
    return has_slow_float64(device)


def has_slow_float64(device: torch.device) -> bool:
    """Whether float64 is at least 32 times slower than float32 on the CUDA `device`.

    That is assumed except for compute capability x.0 up to 10.0, which NVIDIA's data center GPUs have.
    """
    major, minor = torch.cuda.get_device_capability(device)
    return minor > 0 or major > 10
