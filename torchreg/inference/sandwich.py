"""The scores of a least-squares fit, from which each sandwich covariance sums its meat.

A row's score is its weight times its residual times the values of the fit's orthonormal basis functions. In that basis
the bread is the identity, so the covariance of the coordinates is a sum of outer products of scores, or of their sums.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import Block, take_rows
from torchreg.data.rows import Rows
from torchreg.linalg.dispatch import NativeArray, get_namespace, to_native, to_tensor, use_numpy_on_cpu
from torchreg.linalg.factorization import MEAT_EIGENVALUE_RTOL
from torchreg.linalg.products import compute_gram, matmul
from torchreg.model.params import Coefficients, Params
from torchreg.objective.objective import Objective
from torchreg.runtime.transfer import copy_to_device
from torchreg.solvers.base import LeastSquaresFit
from torchreg.solvers.fixed_effects.level_sums import LinearFunctions

UNIT_LEVERAGE_TOLERANCE = 1e-6  # a basis from a float32 Gram matrix is orthonormal to about seven digits


class ScoreFactors(NamedTuple):
    basis: Tensor  # (functions, rows)
    residual: Tensor  # (targets, rows)
    weight: Tensor  # (rows,)

    def compute_scores(self) -> Tensor:
        """Return (targets, functions, rows)."""
        return self.basis * (self.weight * self.residual)[:, None]

    def compute_leverages(self) -> Tensor:
        """Return each row's leverage in `basis`, which omits the demeaned levels."""
        return _sum_column_squares(self.basis).mul_(self.weight)


@use_numpy_on_cpu
def _sum_column_squares(matrix: NativeArray) -> NativeArray:
    if isinstance(matrix, np.ndarray):
        return np.einsum("ij,ij->j", matrix, matrix)
    return torch.linalg.vector_norm(matrix, dim=0).square_()  # reads `matrix` once, and stores no squares


@dataclass(frozen=True)
class Sandwich:
    objective: Objective
    fit: LeastSquaresFit
    is_diagonal: bool = False  # whether `sum_squares` gives only the coefficients' variances, in place of a matrix

    def select_targets(self, targets: slice) -> "Sandwich":
        if len(mse := self.fit.mse[targets]) == len(self.fit.mse):
            return self
        fit = replace(self.fit, params=self.fit.params[targets], mse=mse)
        return replace(self, objective=self.objective.select_targets(targets), fit=fit)

    def select_subspace(self, vectors: np.ndarray) -> "Sandwich":
        """Replace the basis by the functions whose coordinates are the orthonormal columns of `vectors`."""
        basis = self.fit.basis.map(lambda field: copy_to_device(torch.from_numpy(vectors).T, field.device) @ field)
        return replace(self, fit=replace(self.fit, basis=basis))

    @cached_property
    def coefficient_indices(self) -> np.ndarray:
        """The coefficients whose standard errors the basis determines, where 0 is the intercept."""
        mask = self.fit.standard_error_mask
        return np.arange(1 + self.objective.terms.term_count) if mask is None else np.flatnonzero(mask)

    @cached_property
    def coefficient_values(self) -> np.ndarray:
        """(functions, coefficients): the coefficients at `coefficient_indices` of each basis function."""
        basis = self._coefficients.take_rows(slice(len(self.fit.basis)))
        return self.objective.terms.uncenter(basis).to_matrix()[:, self.coefficient_indices]

    @cached_property
    def coefficient_directions(self) -> np.ndarray:
        """`coefficient_values` with columns of norm 1, or 0."""
        norms = np.linalg.norm(self.coefficient_values, axis=0)
        return self.coefficient_values / np.where(norms > 0, norms, 1)

    @property
    def rows(self) -> Rows:
        """The objective's rows, in blocks that are sized for `sum_row_squares`."""
        target_count, function_count = len(self.fit.mse), len(self.fit.basis)
        if self.is_diagonal:
            row_bytes, result_bytes = 32 * (target_count + function_count), 8 * target_count * function_count
        else:
            row_bytes, result_bytes = 24 * target_count * function_count, 8 * target_count * function_count**2
        return self.objective.rows.with_block_size_hint(row_bytes, result_bytes)

    def make_zeros(self, *shape: int) -> NativeArray:
        return to_native(torch.zeros(shape, dtype=torch.float64, device=self.objective.rows.device))

    def create_empty_meat(self) -> NativeArray:
        shape = [len(self.coefficient_indices)] if self.is_diagonal else [len(self.fit.basis)] * 2
        return self.make_zeros(len(self.fit.mse), *shape)

    def sum_squares(self, scores: NativeArray) -> NativeArray:
        """Sum the outer products of `scores` (targets, functions, n) to (targets, functions, functions).

        If `is_diagonal`, return only the quadratic forms in `coefficient_directions`, as (targets, coefficients).
        """
        if len(scores) == 1 and not self.is_diagonal:
            return compute_gram(scores[0].T)[None]
        scores = to_native(to_tensor(scores).contiguous())
        if self.is_diagonal:
            return get_namespace(scores).square(to_native(self.direction_tensor) @ scores).sum(2)
        return scores @ scores.mT

    def sum_row_squares(self, factors: ScoreFactors) -> Tensor:
        """Return `sum_squares` of the rows' scores. May overwrite `factors.basis`."""
        if self.is_diagonal:
            influences = matmul(self.direction_tensor, factors.basis)
            return matmul((factors.weight * factors.residual).square_(), influences.square_().T)
        basis, residual, weight = factors
        if len(residual) == 1:
            return to_tensor(compute_gram(to_native(basis.mul_(weight * residual)).T)[None])
        scores = factors.compute_scores()
        return matmul(scores, scores.mT)

    @cached_property
    def direction_tensor(self) -> Tensor:
        """`coefficient_directions` as (coefficients, functions), on the rows' device."""
        return self.objective.to_tensor(self.coefficient_directions.T)

    @cached_property
    def _coefficients(self) -> Coefficients:
        """The basis, and then each target's prediction."""
        return self.objective.scaler.unscale_params(Params.cat([self.fit.basis, self.fit.params]))

    @cached_property
    def _functions(self) -> LinearFunctions:
        return LinearFunctions.from_coefficients(self._coefficients, self.objective)

    def compute_factors(self, block: Block) -> ScoreFactors:
        batch = self.objective.make_batch(block)
        basis, prediction = self._functions(batch.design).split([len(self.fit.basis), len(self.fit.mse)])
        return ScoreFactors(basis, batch.y - prediction, batch.weight)


def count_labels(rows: Rows, labels: Any) -> list[int]:
    """For each column of `labels`, the store's clusters or groups, return 1 + its largest code in any process."""
    maxima = [take_rows(labels, row_slice).numpy().max(axis=0, initial=0) for row_slice in rows.make_slices(2**20)]
    return (np.max(rows.processes.all_gather(np.max(maxima, axis=0)), axis=0) + 1).tolist()


def is_singular(meat: np.ndarray) -> bool:
    """Whether `meat[0]` is singular. A direction of leverage 1 is the same for all targets, so one test suffices."""
    eigenvalues = np.linalg.eigvalsh(meat[0])
    return len(eigenvalues) > 0 and bool(eigenvalues[0] <= MEAT_EIGENVALUE_RTOL * eigenvalues[-1])
