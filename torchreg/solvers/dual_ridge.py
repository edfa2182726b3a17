"""Least squares and ridge with more terms than rows, in the dual form (Saunders, Gammerman and Vovk 1998)."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchreg.data.rows import Rows
from torchreg.linalg.dispatch import NativeArray, convert_like, to_tensor
from torchreg.linalg.factorization import PSEUDO_INVERSE_RTOL, decompose_psd
from torchreg.linalg.products import matmul
from torchreg.model.design import Design
from torchreg.model.params import Params
from torchreg.objective.datafit import Batch
from torchreg.objective.objective import Objective
from torchreg.solvers.base import HeldOutData, PathSolver, SolverResult
from torchreg.solvers.ridge_path import DirectionProducts, RidgePath

PATH_BATCH_SIZE = 25  # penalties whose coefficients are computed at once


class DualRidgeSolver(PathSolver):
    """One eigendecomposition of the rows' kernel serves every penalty and target. The rows must fit in memory."""

    def solve(self) -> SolverResult:
        objective = self.objective
        params = self._path.compute_params(objective.penalty.l2)
        return SolverResult(params, objective.compute_mean_loss(params, objective.rows), np.ones(len(params), bool))

    def compute_path(self, l1s: np.ndarray, l2s: np.ndarray) -> Iterator[Params]:
        batch_size = PATH_BATCH_SIZE if self.objective.target_count == 1 else 1
        for start in range(0, len(l2s), batch_size):
            yield self._path.compute_params(l2s[start : start + batch_size])

    def compute_path_errors(self, l1s: np.ndarray, l2s: np.ndarray, held_out: HeldOutData) -> Iterator[NativeArray]:
        yield self._path.compute_errors(l2s, self._path.project_rows(held_out.rows))

    @cached_property
    def _path(self) -> "KernelRidgePath":
        return KernelRidgePath(self.objective, self.factorization_cache)


class KernelRidgePath(RidgePath):
    """coef = Z'(Z Z' + l2 I)^-1 y, after projecting out the base terms: the unpenalized ones and the intercept."""

    def __init__(self, objective: Objective, cache: dict[str, Any]) -> None:
        self._objective = objective
        batch = objective.make_batch(objective.rows.gather_all_rows())
        factor = objective.penalty.penalty_factor
        self._inverse_factor = convert_like(1 / np.where(factor > 0, factor, np.inf), batch.weight)
        self._unpenalized = convert_like(np.flatnonzero(factor == 0), batch.weight)
        self._design = batch.design
        self._sqrt_weight = batch.weight.sqrt()
        self._y_mean = objective.moments.y_mean[:, None] * objective.intercept
        self._base_terms = self._sqrt_weight[:, None] * self._compute_base_terms(batch.design)  # (rows, base terms)
        if len(self._unpenalized):
            self._base_inverse = torch.linalg.pinv(self._base_terms)
        else:  # the intercept alone needs no SVD, which would synchronize a GPU
            self._base_inverse = self._base_terms.T / batch.weight.sum()
        self._scaled_dense = self._scale_dense_terms(batch.design)
        if "kernel" not in cache:
            cache["kernel"] = self._decompose_kernel()
        eigenvalues, self._dual_directions, self._base_decrease = cache["kernel"]
        y = self._sqrt_weight * (batch.y - self._y_mean)
        self._base_coef = matmul(y, self._base_inverse.T)  # the base terms' coefficients at zero steps
        super().__init__(eigenvalues, matmul(y - matmul(self._base_coef, self._base_terms.T), self._dual_directions.T))

    def _decompose_kernel(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the eigenvalues, the directions (directions, rows), and how much each lowers the base coefficients."""
        kernel = self._compute_kernel(self._design, self._scaled_dense).mul_(self._sqrt_weight[:, None])
        projected_kernel = self._project_out_base(self._project_out_base(kernel).T)
        eigenvalues, eigenvectors, _ = decompose_psd(projected_kernel, PSEUDO_INVERSE_RTOL)
        directions = self._project_out_base(eigenvectors.T)
        return eigenvalues, directions, matmul(directions, matmul(self._base_inverse, kernel).T)

    def compute_params(self, l2s: np.ndarray) -> Params:
        """Return the fits for `l2s` as in `compute_steps`."""
        scaler, steps = self._objective.scaler, to_tensor(self.compute_steps(l2s))
        coef = scaler.backward(self._design, (steps @ self._dual_directions).mul_(self._sqrt_weight)).coef
        coef *= self._inverse_factor**2
        base_coef = self._base_coef - steps @ self._base_decrease
        coef[:, self._unpenalized], intercept = base_coef.split([len(self._unpenalized), 1], dim=1)
        if self._design.sparse:  # the kernel does not center sparse terms
            sparse_terms = slice(self._scaled_dense.shape[1], None)
            penalized_means = torch.where(self._inverse_factor > 0, scaler.mean / scaler.scale, 0)
            intercept = intercept + coef[:, sparse_terms] @ penalized_means[sparse_terms, None]
        return Params.from_linear(coef, intercept + self._y_mean)

    def project_rows(self, rows: Rows) -> DirectionProducts:
        """Compute the argument of `compute_errors` from the kernel of held-out `rows`, without any coefficients."""

        def sum_products(batch: Batch) -> tuple[Tensor, ...]:
            base_terms = self._compute_base_terms(batch.design).T
            kernel = self._compute_kernel(batch.design, self._scale_dense_terms(batch.design))
            predictions = matmul(self._dual_directions, kernel.T) - matmul(self._base_decrease, base_terms)
            residuals = batch.y - self._y_mean - matmul(self._base_coef, base_terms)
            weighted = (predictions * batch.weight).T
            xx, xr = matmul(predictions, weighted), matmul(residuals, weighted)
            return xx, xr, residuals.square() @ batch.weight, batch.weight.sum()

        train_count = len(self._sqrt_weight)
        result_bytes = 8 * train_count * (train_count + self._objective.target_count)
        rows = rows.with_block_size_hint(32 * train_count, result_bytes)
        *sums, total_weight = self._objective.reduce_batches(sum_products, rows)
        return DirectionProducts(*(total / total_weight for total in sums))

    def _compute_base_terms(self, design: Design) -> Tensor:
        """Return the standardized unpenalized terms, then a column of ones (or of zeros, without an intercept)."""
        ones = design.dense.new_full((len(design.dense), 1), self._objective.intercept, dtype=torch.float64)
        if not len(self._unpenalized):
            return ones
        mean, scale = (values[self._unpenalized] for values in self._objective.scaler)
        return torch.cat([(design.take_columns(self._unpenalized).to_dense() - mean) / scale, ones], dim=1)

    def _project_out_base(self, vectors: Tensor) -> Tensor:
        """Subtract from each row of `vectors` (k, rows) its projection on the base terms."""
        return vectors - matmul(matmul(vectors, self._base_inverse.T), self._base_terms.T)

    def _scale_dense_terms(self, design: Design) -> Tensor:
        """Return the dense terms, standardized and divided by their penalty factors."""
        dense_count, scaler = design.dense.shape[1], self._objective.scaler
        return (design.dense - scaler.mean[:dense_count]).mul_((self._inverse_factor / scaler.scale)[:dense_count])

    def _compute_kernel(self, design: Design, scaled_dense: Tensor) -> Tensor:
        """Return the inner products (rows of `design`, training rows), times the roots of the training weights."""
        kernel = matmul(scaled_dense, self._scaled_dense.T)
        if design.sparse:
            factors = (self._inverse_factor / self._objective.scaler.scale)[design.dense.shape[1] :]
            sparse = design.concat_sparse_columns()
            scaled = sparse.with_values(sparse.values * factors[sparse.column_indices] ** 2)
            kernel += scaled.T.compute_cross_product(self._design.concat_sparse_columns().T)
        return kernel.mul_(self._sqrt_weight)
