"""Factorizations of symmetric positive semidefinite (PSD) matrices, and the thresholds that decide their rank.

Results are on the device of the input. A GPU matrix is factorized on the CPU if it is too small to gain from the GPU,
or too large for the GPU's free memory.
"""

import bisect
import math
import threading
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.linalg.dispatch import NativeArray, convert_like, to_native, to_numpy, to_tensor
from torchreg.runtime.devices import choose_factorization_device
from torchreg.runtime.transfer import copy_to_device

# An *_RTOL is relative to the largest singular value or eigenvalue. Values at or below the threshold count as zero.
SINGULAR_VALUE_RTOL = 5e-8  # for the standardized design matrix
FLOAT32_SINGULAR_VALUE_RTOL = 1e-6  # the same for float32 inputs, whose own rounding reaches about 1e-7
GRAM_EIGENVALUE_RTOL = SINGULAR_VALUE_RTOL**2  # the same threshold, for its Gram matrix
HESSIAN_EIGENVALUE_RTOL = 1e-14  # for a Hessian scaled to a unit diagonal
PSEUDO_INVERSE_RTOL = 1e-13  # for a matrix whose solves are not refined: a kernel, a covariance, an eliminated block
MEAT_EIGENVALUE_RTOL = 1e-12  # for the meat of a sandwich covariance
SCHUR_EIGENVALUE_ATOL = 1e-11  # for a Schur complement of a matrix with a unit diagonal, which may be all rounding
DEMEANED_SINGULAR_VALUE_ATOL = 3e-6  # for demeaned unit columns: smaller values need a second pass to be resolved
MAX_CHOLESKY_CONDITION = 1e10  # above this condition estimate, only eigenvalues can determine the rank

_GPU_LOCK = threading.Lock()  # folds may run on threads, and the memory check covers one matrix at a time


class Eigendecomposition(NamedTuple):
    """An (n, n) PSD matrix as eigenvectors @ diag(eigenvalues) @ eigenvectors.T, without its zero eigenvalues."""

    eigenvalues: NativeArray  # (rank,), ascending
    eigenvectors: NativeArray  # (n, rank)
    null_space: NativeArray  # (n, n - rank), orthonormal

    @property
    def inverse_root(self) -> NativeArray:
        """An (n, rank) matrix R such that R @ R.T is the pseudo-inverse."""
        return self.eigenvectors / self.eigenvalues**0.5


class Factorization(NamedTuple):
    """A factorization of an (n, n) PSD matrix A."""

    inverse_root: Tensor  # (n, rank): R such that R @ R.T is the pseudo-inverse of A
    null_space: Tensor  # (n, n - rank)
    condition: float  # an estimate of the factor by which a solve amplifies rounding errors
    cholesky_factor: Tensor | None = None  # upper triangular U with U.T @ U = A, if A is well conditioned

    @property
    def rank(self) -> int:
        return self.inverse_root.shape[1]

    def solve(self, right_hand_sides: NativeArray) -> Tensor:
        """Solve A x = b for each row b of `right_hand_sides` (k, n), by the pseudo-inverse if A is singular."""
        if self.cholesky_factor is None:
            return (to_tensor(right_hand_sides) @ self.inverse_root) @ self.inverse_root.T
        return torch.cholesky_solve(to_tensor(right_hand_sides.T), self.cholesky_factor, upper=True).T

    def rescale(self, scales: Tensor) -> "Factorization":
        """Return the factorization of diag(scales) @ A @ diag(scales). `condition` is unchanged."""
        column = scales[:, None]
        cholesky_factor = None if self.cholesky_factor is None else self.cholesky_factor * scales
        return Factorization(self.inverse_root / column, self.null_space / column, self.condition, cholesky_factor)


def factorize_psd(matrix: NativeArray, rtol: float = GRAM_EIGENVALUE_RTOL) -> Factorization:
    """Factorize `matrix` by Cholesky if it is well conditioned, and otherwise by `decompose_psd(matrix, rtol)`."""
    matrix = to_tensor(matrix)
    size, device = matrix.shape[0], matrix.device
    if not size:
        return Factorization(matrix, matrix, 0.0)
    operand = copy_to_device(matrix, choose_factorization_device(size, device))
    upper, error_code = torch.linalg.cholesky_ex(operand, upper=True)
    if not error_code:
        identity = torch.from_numpy(np.eye(size)) if upper.is_cpu else torch.eye(size, dtype=upper.dtype, device=device)
        root = torch.linalg.solve_triangular(upper, identity, upper=True)
        # Cholesky often succeeds on a singular matrix, so estimate the condition number from the inverse.
        condition = _compute_max_squared_norm(root) * math.sqrt(_compute_max_squared_norm(operand) * size)
        if condition < MAX_CHOLESKY_CONDITION:
            root = copy_to_device(root, device)
            return Factorization(root, root[:, :0], condition, copy_to_device(upper, device))
    decomposition = decompose_psd(matrix, rtol)
    eigenvalues = decomposition.eigenvalues
    condition = float(eigenvalues[-1] / eigenvalues[0]) if len(eigenvalues) else 0.0
    return Factorization(decomposition.inverse_root, decomposition.null_space, condition)


def decompose_psd(matrix: NativeArray, rtol: float = GRAM_EIGENVALUE_RTOL, atol: float = 0.0) -> Eigendecomposition:
    """Eigendecompose `matrix`, counting eigenvalues up to max(atol, rtol * largest eigenvalue) as zero."""
    eigenvalues, eigenvectors = eigh(matrix)
    values = eigenvalues.tolist()
    nullity = bisect.bisect_right(values, max(atol, rtol * max(values, default=0.0)))
    return Eigendecomposition(eigenvalues[nullity:], eigenvectors[:, nullity:], eigenvectors[:, :nullity])


def eigh(matrix: NativeArray) -> tuple[NativeArray, NativeArray]:
    """Return a symmetric matrix's ascending eigenvalues and its eigenvectors as columns, as tensors if it is one."""
    if isinstance(matrix, Tensor) and matrix.is_cuda:
        with _GPU_LOCK:
            if choose_factorization_device(len(matrix), matrix.device).type != "cpu":
                return torch.linalg.eigh(matrix)
    # NumPy's LAPACK shares its thread pool with `matmul`, which usually runs just before and after.
    eigenvalues, eigenvectors = np.linalg.eigh(to_numpy(matrix))
    return convert_like(eigenvalues, matrix), convert_like(eigenvectors, matrix)


def _compute_max_squared_norm(matrix: Tensor) -> float:
    """Return the largest sum of squares of a row."""
    rows = to_native(matrix)
    return float((np.einsum("ij,ij->i", rows, rows) if matrix.is_cpu else rows.square().sum(1)).max())
