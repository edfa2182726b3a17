"""Least squares and ridge with large or absorbed categories: a dense solve on the demeaned columns."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from torchreg.linalg.dispatch import to_numpy
from torchreg.linalg.factorization import (
    DEMEANED_SINGULAR_VALUE_ATOL,
    SINGULAR_VALUE_RTOL,
    Factorization,
    decompose_psd,
)
from torchreg.model.params import Coefficients, Params
from torchreg.objective.objective import Objective
from torchreg.solvers.base import PathSolver, SolverResult
from torchreg.solvers.fixed_effects.least_squares import DemeanedLeastSquares
from torchreg.solvers.fixed_effects.level_sums import LevelSums, sum_functions
from torchreg.solvers.fixed_effects.plan import FixedEffectsPlan
from torchreg.solvers.fixed_effects.reduction import (
    FixedEffectsProblem,
    Reduction,
    get_term_scales,
    to_centered_params,
    to_standardized_params,
)
from torchreg.solvers.normal_equations import MAX_ERROR_AMPLIFICATION, LinearFit, add_ridge
from torchreg.solvers.refinement import Whitening, refine_with_whitening

MAX_PATH_ELEMENTS = 2**22  # coefficients of the fits along a path that are scored in one pass
# Bounds on the squared norm of a column's component in the null space.
MIN_REDUNDANT_FRACTION = 1e-10
MIN_EXPLAINED_FRACTION = 1 - 1e-13


class _Fit(NamedTuple):
    """The first three arrays have a column for each column of `reduction`."""

    reduction: Reduction
    coef: np.ndarray  # a row for each target
    basis: np.ndarray  # the rows are orthonormal functions
    null_space: np.ndarray  # the rows are functions that are 0 on every row of the data
    mse: np.ndarray  # (targets,)
    coordinates: np.ndarray  # (targets, functions): the fit in `basis`
    null_fractions: np.ndarray  # (terms,): each term's squared component in the null space, or NaN if it is no column

    def compute_predictions(self) -> Coefficients:
        predictions = self.reduction.back_substitute(self.coef)
        predictions.coef[:, self.null_fractions > MIN_EXPLAINED_FRACTION] = 0
        return predictions


class SchurComplement(PathSolver):
    """If the minimizer is not unique, the demeaned levels take all of the effect that they can explain."""

    grid_size = 33

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        plan = FixedEffectsPlan.from_terms(objective.terms)
        assert plan is not None
        self._plan = plan
        self._unit_ridge = np.square(objective.penalty.penalty_factor * get_term_scales(objective))  # raw, at l2 = 1

    def solve(self) -> SolverResult:
        objective, l2s = self.objective, self.objective.strengths[1]
        predictions = Coefficients(np.empty((len(l2s), objective.terms.term_count)), np.empty(len(l2s)))
        converged = np.empty(len(l2s), bool)
        with self._plan.limit_blas_threads():
            for l2 in np.unique(l2s):
                fit, mask = self._fit_ridge(l2), l2s == l2
                predictions.coef[mask], predictions.intercept[mask] = fit.compute_predictions().take_rows(mask)
                converged[mask] = fit.reduction.converged
            params = to_centered_params(predictions, objective, l2s.max() * self._unit_ridge > 0)
            if l2s.any():
                mse = objective.compute_mean_loss(params, objective.rows)
                return SolverResult(params, mse, converged, fit_least_squares=self.fit_least_squares)
            least_squares_fit = self._describe_fit(fit, predictions)
        return SolverResult(params, fit.mse, converged, least_squares_fit=least_squares_fit)

    def fit_least_squares(self) -> DemeanedLeastSquares:
        """Fit without the penalty, reusing the sums and the demeaning of any earlier solve."""
        fit = self._fit_ridge(0.0)
        return self._describe_fit(fit, fit.compute_predictions())

    def compute_path(self, l1s: np.ndarray, l2s: np.ndarray) -> Iterator[Params]:
        def solve_point(l2: float) -> Params:
            predictions = self._fit_ridge(l2, may_refine=False).compute_predictions()
            return to_centered_params(predictions, self.objective, l2 * self._unit_ridge > 0)

        batch_size = 1 if self.objective.target_count > 1 else self._path_batch_size
        for start in range(0, len(l2s), batch_size):
            yield Params.cat([solve_point(l2) for l2 in l2s[start : start + batch_size]])

    @property
    def _path_batch_size(self) -> int:
        return max(1, MAX_PATH_ELEMENTS // self.objective.terms.term_count)

    @cached_property
    def _problem(self) -> FixedEffectsProblem:
        return FixedEffectsProblem.from_objective(self.objective, self._plan)

    @cached_property
    def _unpenalized_reduction(self) -> Reduction:
        return self._problem.demean()

    def _fit_ridge(self, l2: float, may_refine: bool = True) -> _Fit:
        """Fit all targets with the penalty `l2`. `may_refine` allows a second pass if the solve is inaccurate."""
        terms, sums, ordinary = self.objective.terms, self._problem.sums, self._plan.ordinary_indices
        raw_ridge = l2 * self._unit_ridge
        level_ridge = raw_ridge[self._plan.level_indices]
        reduction = self._problem.demean(level_ridge) if level_ridge.any() else self._unpenalized_reduction
        indices = self._select_columns(raw_ridge)
        squared_norms = sums.products.diagonal()[indices]
        reduction = reduction.select_columns(indices, np.sqrt(squared_norms))
        ridge = torch.from_numpy(np.append(raw_ridge[ordinary], 0)[indices] / squared_norms)

        # Demeaning can leave nothing but rounding error, so rank thresholds are relative to the norms before it.
        equations = reduction.to_equations()
        matrix, scales = add_ridge(equations.xx, ridge)
        decomposition = decompose_psd(matrix, 0, DEMEANED_SINGULAR_VALUE_ATOL**2)
        condition = 1 / decomposition.eigenvalues.numpy().min(initial=np.inf)
        factorization = Factorization(decomposition.inverse_root, decomposition.null_space, condition).rescale(scales)
        coef = factorization.solve(equations.xy)
        fit = LinearFit(coef, equations.y_mean, equations.compute_centered_mse(coef).relu(), factorization)
        is_accurate = (
            factorization.rank == len(indices)
            and condition * 10 ** max(0, terms.degree - 2) < MAX_ERROR_AMPLIFICATION
            and (MAX_ERROR_AMPLIFICATION * fit.mse.numpy() >= sums.yy).all()
        )
        rows = [coef, factorization.inverse_root.T, factorization.null_space.T, coef]
        if may_refine and not is_accurate:
            whitening = Whitening.from_gram(equations.xx, ridge)
            reduction, fit = self._refine_fit(reduction, fit, whitening, level_ridge)
            rows = [fit.coef - coef, fit.factorization.inverse_root.T, fit.factorization.null_space.T, fit.coef]
            rows = list(map(whitening.whiten_coef, rows))

        step, basis, null_space, total_coef = (tensor.numpy() for tensor in rows)
        coordinates = total_coef @ reduction.products[:, : len(indices)] @ basis.T
        null_fractions = np.full(terms.term_count + 1, np.nan)  # the last element is for the constant
        null_fractions[np.append(ordinary, -1)[indices]] = fit.factorization.null_space.square().sum(1).numpy()
        return _Fit(reduction, step, basis, null_space, fit.mse.numpy(), coordinates, null_fractions[:-1])

    def _select_columns(self, raw_ridge: np.ndarray) -> np.ndarray:
        """Return the indices of the problem's columns to fit, omitting those that are redundant by construction.

        `raw_ridge` (terms,) is the L2 penalty on each raw coefficient. An unpenalized demeaned category spans the
        constant, and the constant spans each unpenalized reference level.
        """
        objective = self.objective
        spans_constant = not all(raw_ridge[self._plan.term_slices[key]].any() for key in self._plan.categories)
        mask = get_term_scales(objective) > 0
        if (has_constant := spans_constant or objective.intercept) or not raw_ridge.any():
            references = objective.terms.get_reference_indices(has_constant)
            mask[[index for index in references if not raw_ridge[index]]] = False
        return np.flatnonzero(np.append(mask[self._plan.ordinary_indices], objective.intercept and not spans_constant))

    def _refine_fit(
        self, reduction: Reduction, fit: LinearFit, whitening: Whitening, level_ridge: np.ndarray
    ) -> tuple[Reduction, LinearFit]:
        """Make one pass. Return the reduction of the whitened columns and the residuals of `fit`, and the new fit."""
        columns = reduction.combine_columns(whitening.matrix.numpy().T)
        predictions = reduction.back_substitute(fit.coef.numpy())
        functions = Coefficients(
            *(np.concatenate([left, -right]) for left, right in zip(columns, predictions, strict=True))
        )
        sums = sum_functions(self.objective, list(self._plan.term_slices), functions)
        if level_ridge.any():
            count, effects = len(columns.coef), functions.coef[:, self._plan.level_indices]
            penalized = effects * level_ridge
            sums = LevelSums(
                sums.products + penalized[:count] @ effects.T,
                sums.yy + np.einsum("ij,ij->i", penalized[count:], effects[count:]),
                sums.by_level + penalized.T,
            )
        whitened = Reduction.from_sums(self._plan, reduction.system, functions, sums)
        return whitened, refine_with_whitening(
            fit,
            whitening,
            compute_equations=lambda *_: whitened.to_equations(),
            select_directions=lambda directions: directions.singular_values > SINGULAR_VALUE_RTOL,
        )

    def _describe_fit(self, fit: _Fit, predictions: Coefficients) -> DemeanedLeastSquares:
        """Convert the unpenalized `fit` and its `predictions`, one function per target, to the input of inference."""
        objective, reduction = self.objective, fit.reduction
        has_standard_error = fit.null_fractions <= MIN_REDUNDANT_FRACTION
        if self._plan.categories and not objective.intercept:  # the first category's levels then include the intercept
            has_standard_error[objective.terms.categories[0][1]] = False
        null_space = reduction.combine_columns(fit.null_space)
        if orthogonalization := reduction.system.orthogonalization:
            orthogonalization.validate_resolution()
            effects = orthogonalization.compute_null_space()
            slope_null_space = self._plan.to_functions(effects[effects.any(axis=1)])
            null_space = Coefficients(*map(np.concatenate, zip(null_space, slope_null_space, strict=True)))
        has_constant = objective.intercept or objective.terms.categories
        rebased = objective.terms.rebase_to_references(predictions, objective.intercept)
        return DemeanedLeastSquares(
            params=to_standardized_params(rebased, objective),
            mse=fit.mse,
            rank=reduction.system.rank + len(fit.basis),
            basis=to_standardized_params(reduction.combine_columns(fit.basis), objective),
            coordinates=fit.coordinates,
            constant_coordinates=np.zeros(len(fit.basis)) if has_constant else None,
            null_space=to_standardized_params(null_space, objective),
            standard_error_mask=np.append(objective.intercept and not self._plan.categories, has_standard_error),
            problem=self._problem,
            system=reduction.system,
            demeaned_columns=self._unpenalized_reduction.columns,
            converged=reduction.converged,
            redundant_terms=np.flatnonzero(fit.null_fractions > MIN_REDUNDANT_FRACTION),
            within_mse=self._compute_within_mse(fit) if self._plan.absorbed_keys else None,
        )

    def _compute_within_mse(self, fit: _Fit) -> np.ndarray:
        """Return each target's MSE under the absorbed categories alone."""
        if self._plan.is_all_absorbed:
            return fit.mse + np.square(fit.coordinates).sum(1)
        sums, keys = self._problem.sums, self._plan.absorbed_keys
        by_category = self._plan.split_by_category(to_numpy(sums.by_level[:, len(sums.products) :]))
        target_sums = np.vstack([by_category[key] for key in keys])
        return sums.yy - (self._problem.create_system(keys).solve(target_sums, sums.yy).effects * target_sums).sum(0)
