"""Iterative refinement by passes over the rows, where a solve from the moments alone would lose digits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.linalg import vecdot

from torchreg.linalg.factorization import (
    FLOAT32_SINGULAR_VALUE_RTOL,
    HESSIAN_EIGENVALUE_RTOL,
    SINGULAR_VALUE_RTOL,
    Factorization,
    eigh,
)
from torchreg.linalg.products import matmul
from torchreg.model.design import Design
from torchreg.model.params import Params
from torchreg.model.scaler import Scaler
from torchreg.objective.datafit import Batch
from torchreg.objective.gram import ProductSums, compute_cross_products
from torchreg.objective.moments import Moments
from torchreg.objective.objective import Objective
from torchreg.objective.tolerance import Tolerance
from torchreg.solvers.normal_equations import LinearFit, NormalEquations, add_ridge, scatter_columns

MAX_PASSES = 4
STEP_RTOL = 1e-6  # a step this small relative to the coefficients leaves an error of about its square
MIN_WHITENED_EIGENVALUE = 1e-12
WEAK_SINGULAR_VALUE_RTOL = 1e-11  # singular values between this and SINGULAR_VALUE_RTOL are decided by an F test
WEAK_DIRECTION_P_VALUE = 1e-4  # the significance level of that test


class Whitening(NamedTuple):
    """A change of variables under which xx + diag(ridge) is close to the identity, apart from its null space."""

    matrix: Tensor  # (terms, terms): the whitened terms are terms @ matrix
    coloring: Tensor  # (terms, terms): the inverse of `matrix`, transposed, with its rows divided by `scales`
    scales: Tensor  # (terms,), from `add_ridge`
    ridge: Tensor  # (terms,)

    @classmethod
    def from_gram(cls, xx: Tensor, ridge: Tensor) -> "Whitening":
        """`xx` is the Gram matrix of terms of unit norm, or of their residuals after demeaning."""
        matrix, scales = add_ridge(xx, ridge)
        eigenvalues, eigenvectors = eigh(matrix)
        roots = eigenvalues.maximum(HESSIAN_EIGENVALUE_RTOL * eigenvalues[-1:].clamp(min=1)).sqrt()
        return cls(eigenvectors / roots / scales[:, None], eigenvectors * roots, scales, ridge)

    def whiten_coef(self, coef: Tensor) -> Tensor:
        """Convert rows of coefficients of the terms to coefficients of the whitened terms."""
        return matmul(coef * self.scales, self.coloring)


class SingularDirections(NamedTuple):
    """The singular value decomposition of the terms, with the current fit's coordinates along each direction."""

    singular_values: Tensor  # (terms,), descending
    residual_coordinates: Tensor  # (targets, terms)
    prediction_coordinates: Tensor  # (targets, terms)
    mse: Tensor  # (targets,)


def refine_with_whitening(
    fit: LinearFit,
    whitening: Whitening,
    compute_equations: Callable[[Tensor, LinearFit], NormalEquations],
    select_directions: Callable[[SingularDirections], Tensor],
    estimate_rounding: Callable[[LinearFit], Tensor] | None = None,
) -> LinearFit:
    """Solve for the residuals of `fit` in whitened terms, whose normal equations do not square the condition number.

    This is CholeskyQR2 (Fukaya and others 2014), with eigenvectors in place of Cholesky to allow rank deficiency.

    Args:
        compute_equations: Given `whitening.matrix` and a fit, makes a pass and returns the normal equations of the
            whitened terms, without the ridge, and with the fit's residuals as the targets.
        select_directions: Returns the mask of the singular directions that are not in the null space.
        estimate_rounding: Returns each target's rounding error in the residuals. If given, passes repeat until a
            step is below that error or removes less than half the MSE. Otherwise there is one pass.
    """
    matrix, coloring, scales, ridge = whitening
    for _ in range(MAX_PASSES):
        equations = compute_equations(matrix, fit)
        eigenvalues, eigenvectors = eigh(equations.xx + matmul(matrix.T, ridge[:, None] * matrix))
        roots = eigenvalues.clamp(min=MIN_WHITENED_EIGENVALUE).sqrt()
        # A square root of the whitened matrix, times the inverse of the whitening, is the R of a QR solve.
        left, singular_values, right = torch.linalg.svd(matmul(coloring, eigenvectors * roots).T)
        descent = equations.xy - matmul(ridge * fit.coef, matrix)
        coordinates = matmul(matmul(descent, eigenvectors / roots), left)
        prediction_coordinates = matmul(fit.coef * scales, right.T) * singular_values
        mask = select_directions(SingularDirections(singular_values, coordinates, prediction_coordinates, equations.yy))
        factorization = Factorization(right[mask].T / singular_values[mask], right[~mask].T, 1.0).rescale(scales)

        coordinates = coordinates[:, mask]
        step = matmul(coordinates, factorization.inverse_root.T)
        whitened_step = whitening.whiten_coef(step)
        intercept = fit.intercept + (equations.y_mean - whitened_step @ equations.x_mean)
        fit = LinearFit(fit.coef + step, intercept, equations.compute_centered_mse(whitened_step).relu(), factorization)
        if estimate_rounding is None:
            break
        if (vecdot(coordinates, coordinates) <= torch.maximum(equations.yy / 2, estimate_rounding(fit) ** 2)).all():
            break
    return fit


@dataclass(frozen=True)
class RowRefiner:
    """Refines a least-squares or ridge fit of the terms at `term_indices` by passes over the objective's rows."""

    objective: Objective
    term_indices: np.ndarray
    l2: float

    @cached_property
    def ridge(self) -> Tensor:
        """The L2 penalty of each term at `term_indices`."""
        return self.objective.to_tensor(self.l2 * self.objective.penalty.penalty_factor[self.term_indices] ** 2)

    def to_params(self, fit: LinearFit) -> Params:
        return Params.from_linear(self._scatter_terms(fit.coef), fit.intercept[:, None])

    def refine_with_residuals(self, fit: LinearFit) -> LinearFit:
        """Correct a well-conditioned solve and its MSE with float64 residuals, reusing its factor (Wilkinson 1963)."""
        unpenalized_objective, tolerance = self.objective.with_strength(0, 0), Tolerance(self.objective)
        for _ in range(MAX_PASSES):
            evaluation = unpenalized_objective.value_and_grad(self.to_params(fit))
            xr = evaluation.gradient.coef[:, self.term_indices] / -2
            mean_residual = evaluation.gradient.intercept[:, 0] / -2
            descent = xr - self.ridge * fit.coef
            step = fit.factorization.solve(descent)
            mse_decrease = vecdot(step, 2 * xr - descent + self.ridge * step) + mean_residual**2
            mse = (evaluation.mse - mse_decrease).relu()
            fit = fit._replace(coef=fit.coef + step, intercept=fit.intercept + mean_residual, mse=mse)
            # In a nearly perfect fit the decrease is most of the MSE, whose digits then need another pass.
            if not (is_mse_accurate := mse_decrease.abs() <= 1e-3 * evaluation.mse).all():
                is_mse_accurate |= mse_decrease.abs() <= tolerance.estimate_residual_rounding(evaluation.params) ** 2
            if is_mse_accurate.all() and (step.abs() <= STEP_RTOL * fit.coef.norm(dim=1, keepdim=True)).all():
                break
        return fit

    def refine_with_whitening(self, fit: LinearFit, xx: Tensor) -> LinearFit:
        """Correct an ill-conditioned `fit` of the normal equations with the Gram matrix `xx`."""
        tolerance = Tolerance(self.objective)
        return refine_with_whitening(
            fit,
            Whitening.from_gram(xx, self.ridge),
            self._compute_whitened_equations,
            self._select_directions,
            lambda refined: tolerance.estimate_residual_rounding(self.to_params(refined)),
        )

    def _scatter_terms(self, coef: Tensor) -> Tensor:
        return scatter_columns(coef, self.term_indices, self.objective.terms.term_count)

    def _compute_whitened_equations(self, whitening: Tensor, fit: LinearFit) -> NormalEquations:
        objective, scaler = self.objective, self.objective.scaler
        transform = self._scatter_terms(whitening.T).T
        params = self.to_params(fit)
        zeros = whitening.new_zeros(len(whitening))

        def sum_products(batch: Batch) -> ProductSums:
            residual = batch.y - scaler.compute_linear_predictor(batch.design, params)
            whitened_terms = scaler.transform(batch.design) @ transform
            return compute_cross_products(Design(whitened_terms), zeros, residual, batch.weight)

        sums = objective.reduce_batches(sum_products, objective.gram_rows, len(params))
        moments = Moments.from_sums(sums, zeros, torch.zeros_like(fit.intercept))
        return NormalEquations.from_moments(moments, Scaler(zeros, zeros + 1), objective.intercept).to_tensors()

    def _select_directions(self, directions: SingularDirections) -> Tensor:
        """Return the mask of the singular directions that are not redundant.

        A direction below the inputs' precision is usually the rounding of a column that others determine. Raw powers
        have such weak directions too, so they stay if they exceed float64's rounding and explain a target.
        """
        singular_values, residual_coordinates, prediction_coordinates, mse = directions
        largest = singular_values[:1]
        rows = self.objective.rows
        has_rounded_inputs = any(rows.processes.all_gather(str(rows.store.x.dtype).endswith(("float32", "float16"))))
        rtol = FLOAT32_SINGULAR_VALUE_RTOL if has_rounded_inputs else SINGULAR_VALUE_RTOL
        is_strong = singular_values > rtol * largest
        if is_strong.all():
            return is_strong
        is_resolved = singular_values > WEAK_SINGULAR_VALUE_RTOL * largest * (1 + self._compute_max_offset() / 100)
        is_weak = is_resolved & ~is_strong
        is_candidate = is_strong | is_weak
        residual_df = rows.row_count - int(is_candidate.sum()) - 1
        if not is_weak.any() or residual_df < 1:
            return is_strong
        noise = (mse - residual_coordinates[:, is_candidate].square().sum(1)) / residual_df
        min_noise = SINGULAR_VALUE_RTOL**2 * self.objective.moments.yy  # in a perfect fit, rounding passes any test
        explained = (residual_coordinates + prediction_coordinates)[:, is_weak].square().mean(1)
        max_f_statistic = (explained / noise.maximum(min_noise)).max()
        p_value = special.fdtrc(int(is_weak.sum()), residual_df, float(max_f_statistic))
        return is_candidate if p_value < WEAK_DIRECTION_P_VALUE / len(mse) else is_strong

    def _compute_max_offset(self) -> float:
        """Return the largest |mean| / scale of an input, which is the factor by which its rounding error grows."""
        means = self.objective.moments.x_mean
        numeric = self.objective.terms.numeric
        if numeric is not None and numeric.center is not None:
            means = means[: len(numeric.center)] + numeric.center
        return (means.abs() / self.objective.scaler.scale[: len(means)]).numpy(force=True).max(initial=0)
