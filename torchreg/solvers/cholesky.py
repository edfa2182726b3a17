"""The closed form: least squares and ridge by a Cholesky factorization of the normal equations."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchreg.linalg.dispatch import NativeArray, convert_like, to_native, to_numpy, to_tensor
from torchreg.linalg.factorization import GRAM_EIGENVALUE_RTOL, PSEUDO_INVERSE_RTOL, factorize_psd
from torchreg.linalg.products import matmul
from torchreg.model.params import Params
from torchreg.solvers.base import HeldOutData, LeastSquaresFit, SolverResult
from torchreg.solvers.normal_equations import (
    MAX_ERROR_AMPLIFICATION,
    LinearFit,
    MomentSolver,
    NormalEquations,
    add_ridge,
    is_mse_accurate,
    make_zeros,
    scatter_columns,
)
from torchreg.solvers.refinement import RowRefiner
from torchreg.solvers.ridge_path import GramRidgePath


def solve_normal_equations(
    equations: NormalEquations, ridge: Tensor | None, rtol: float = GRAM_EIGENVALUE_RTOL
) -> LinearFit:
    """Solve (xx + diag(ridge)) w = xy for each target, without refinement. `ridge` is (terms,), or None."""
    if ridge is not None:
        matrix, scales = add_ridge(equations.xx, ridge)
        factorization = factorize_psd(matrix, rtol).rescale(scales)
    else:
        factorization = factorize_psd(to_tensor(equations.xx), rtol)  # cholesky_ex, or eigh if nearly singular
    coef = factorization.solve(to_tensor(equations.xy))  # torch.cholesky_solve, or the pseudo-inverse
    return LinearFit(coef, to_tensor(equations.y_mean), equations.compute_centered_mse(coef), factorization)


class CholeskySolver(MomentSolver):
    """Least squares and ridge from the full moments. If the minimizer is not unique, returns the minimum-norm one."""

    def solve(self) -> SolverResult:
        l2s = self.objective.penalty.l2
        converged = np.ones(self.objective.target_count, bool)
        if l2s.min() < l2s.max():
            coef = self._ridge_path.compute_coef(l2s)
            return SolverResult(self.to_params(coef), self.compute_mse(coef), converged)
        if l2s[0]:
            params, fit = self._fit_terms(self._varying_terms, l2s[0])
            return SolverResult(params, fit.mse.numpy(force=True), converged)

        term_indices = self._reference_coded_terms
        params, fit = self._fit_terms(term_indices, 0.0)
        least_squares_fit = self._describe_fit(params, fit, term_indices)
        if len(least_squares_fit.null_space) and len(term_indices) < len(self._varying_terms):
            params, fit = self._fit_terms(self._varying_terms, 0.0)  # or the norm would depend on the reference levels
        return SolverResult(params, fit.mse.numpy(force=True), converged, least_squares_fit=least_squares_fit)

    def fit_least_squares(self) -> LeastSquaresFit:
        """Fit without the penalty, with each category's effects relative to its reference level."""
        term_indices = self._reference_coded_terms
        return self._describe_fit(*self._fit_terms(term_indices, 0.0), term_indices)

    def compute_path(self, l1s: np.ndarray, l2s: np.ndarray) -> Iterator[Params]:
        for l2_batch in l2s[:, None] if self.objective.target_count > 1 else [l2s]:
            yield self.to_params(self._ridge_path.compute_coef(l2_batch))

    def compute_path_errors(self, l1s: np.ndarray, l2s: np.ndarray, held_out: HeldOutData) -> Iterator[NativeArray]:
        if held_out.moments is None or self.objective.target_count == 1:
            yield from super().compute_path_errors(l1s, l2s, held_out)
            return
        equations = self.standardize_moments(held_out.moments)
        yield self._ridge_path.compute_errors(l2s, self._ridge_path.project_equations(equations))

    @cached_property
    def _varying_terms(self) -> np.ndarray:
        """The indices of the terms that are not constant."""
        return np.flatnonzero(self.objective.scaler.scale.numpy(force=True) < np.inf)

    @property
    def _reference_coded_terms(self) -> np.ndarray:
        """`_varying_terms` without each category's reference level."""
        references = self.objective.terms.get_reference_indices(self.objective.intercept)
        return np.setdiff1d(self._varying_terms, references) if references else self._varying_terms

    @cached_property
    def _ridge_path(self) -> GramRidgePath:
        penalty_factor = self.objective.penalty.penalty_factor
        return GramRidgePath(self.equations, penalty_factor, self._varying_terms, self.factorization_cache)

    def _fit_terms(self, term_indices: np.ndarray, l2: float) -> tuple[Params, LinearFit]:
        """Minimize the MSE plus the L2 penalty over `term_indices`. The `Params` have zeros for the other terms."""
        objective = self.objective
        equations = self.equations.select_terms(term_indices)
        refiner = RowRefiner(objective, term_indices, l2)
        rtol = GRAM_EIGENVALUE_RTOL if objective.has_rows else PSEUDO_INVERSE_RTOL
        fit = solve_normal_equations(equations, refiner.ridge if l2 else None, rtol)
        is_mixed_precision = objective.moments.is_mixed_precision
        if not objective.has_rows:
            fit = fit._replace(mse=fit.mse.relu())
        elif not (is_mixed_precision or self._is_well_conditioned(fit, term_indices)) and equations.yy.any():
            fit = refiner.refine_with_whitening(fit, to_tensor(equations.xx))
        elif is_mixed_precision or not is_mse_accurate(fit.mse, fit.coef, equations.yy):
            fit = refiner.refine_with_residuals(fit)
        if fit.factorization.rank < len(term_indices):
            fit = _minimize_norm(fit, objective.to_tensor(objective.coef_units[term_indices]))
        return refiner.to_params(fit), fit

    def _is_well_conditioned(self, fit: LinearFit, term_indices: np.ndarray) -> bool:
        """Whether the moments determine the coefficients without a refinement pass."""
        objective, moments = self.objective, self.objective.moments.arrays
        # Converting back to raw powers cancels digits, and so does centering where the shift is far from the mean.
        amplification = fit.factorization.condition * 10 ** max(0, objective.terms.degree - 2)
        if objective.intercept and len(term_indices):
            offset, variance = to_numpy(moments.x_offset), to_numpy(moments.x_variance)
            amplification *= 1 + (offset[term_indices] ** 2 / variance[term_indices]).max()
        return amplification <= MAX_ERROR_AMPLIFICATION

    def _describe_fit(self, params: Params, fit: LinearFit, term_indices: np.ndarray) -> LeastSquaresFit:
        """Convert the unpenalized result of `_fit_terms(term_indices, 0)` to what inference needs."""
        objective, inverse_root = self.objective, to_native(fit.factorization.inverse_root)
        coordinates = to_numpy(matmul(self.equations.select_terms(term_indices).xy, inverse_root))
        basis = self._to_functions(inverse_root, term_indices, appends_constant=objective.intercept)
        if objective.intercept:
            coordinates = np.column_stack([coordinates, fit.intercept.numpy(force=True)])
            constant = np.append(np.zeros(len(basis) - 1), 1.0)
        else:
            term_means = to_native(objective.moments.x_mean / objective.scaler.scale)
            constant = to_numpy(term_means[convert_like(term_indices, term_means)] @ inverse_root)
        return LeastSquaresFit(
            params=params,
            mse=fit.mse.numpy(force=True),
            rank=len(basis),
            basis=basis,
            coordinates=coordinates,
            constant_coordinates=constant if constant @ constant > 1 - 1e-10 else None,
            null_space=self._to_functions(to_numpy(fit.factorization.null_space), term_indices, appends_constant=False),
        )

    def _to_functions(self, columns: NativeArray, term_indices: np.ndarray, appends_constant: bool) -> Params:
        """Return a linear function for each column of coefficients on `term_indices`, then optionally 1."""
        column_count, term_count = columns.shape[1], self.objective.terms.term_count
        coef, intercept = (make_zeros((column_count + appends_constant, size), columns) for size in (term_count, 1))
        coef[:column_count] = scatter_columns(columns.T, term_indices, term_count)
        intercept[column_count:] = 1
        return Params.from_linear(to_tensor(coef), to_tensor(intercept))


def _minimize_norm(fit: LinearFit, units: Tensor) -> LinearFit:
    """Move `fit` along its null space, which becomes orthonormal, to minimize the norm of `units * coef`."""
    null_space = torch.linalg.qr(fit.factorization.null_space).Q
    null_coordinates = (units * fit.coef) @ torch.linalg.pinv(units[:, None] * null_space).T
    factorization = fit.factorization._replace(null_space=null_space)
    return fit._replace(coef=fit.coef - null_coordinates @ null_space.T, factorization=factorization)
