"""Finds the coefficients that the rows do not determine, and makes all solvers choose the same values for them."""

import itertools
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from torchreg.data.sampling import sample_rows
from torchreg.model.links import IDENTITY
from torchreg.model.params import Coefficients, Params
from torchreg.objective.losses import SquaredError
from torchreg.objective.moments import compute_moments
from torchreg.objective.objective import Objective
from torchreg.runtime.devices import fits_in_memory
from torchreg.solvers.base import LeastSquaresFit, SolverResult
from torchreg.solvers.cholesky import CholeskySolver
from torchreg.solvers.fixed_effects.least_squares import DemeanedLeastSquares
from torchreg.solvers.fixed_effects.plan import FixedEffectsPlan
from torchreg.solvers.fixed_effects.reduction import get_term_scales, to_standardized_params
from torchreg.solvers.fixed_effects.schur_complement import SchurComplement

MAX_GRAM_TERMS = 2048  # beyond this, no Gram matrix is computed only to find its null space
EXTRA_SAMPLE_ROW_COUNTS = (1000, 16_000)  # beyond the term count. If a sample has full rank, so have all rows
MIN_NULL_COMPONENT = 1e-5  # a coefficient with a larger component in a unit null vector is unidentified
UNIT_PROBE_COUNT = 8


class Identification:
    """Serves all solvers of one `objective`. An L1 or L2 penalty counts as identifying every coefficient."""

    def __init__(self, objective: Objective, solver_fit: LeastSquaresFit | None = None) -> None:
        self._objective = objective
        self._solver_fit = solver_fit

    def resolve(self, result: SolverResult) -> SolverResult:
        """Set `objective.terms.unidentified`, and return `result` with the equivalent parameters of minimum norm."""
        objective = self._objective
        is_constrained = not objective.penalty.is_zero
        if is_constrained and any(map(np.any, objective.strengths)):
            return result
        self._solver_fit = self._solver_fit or result.least_squares_fit
        mask = self._find_unidentified_under_constraints(result.params) if is_constrained else self.find_unidentified()
        if mask.any() or objective.terms.unidentified is not None:
            objective.terms.unidentified = objective.to_tensor(mask) if mask.any() else None
        if is_constrained:
            return replace(result, params=self._zero_lowest_levels(result.params)) if objective.intercept else result
        if self._fit is None or not len(self._fit.null_space) or type(result.least_squares_fit) is LeastSquaresFit:
            return result  # the closed form has minimum norm already
        params = self._minimize_norm(result.params, self._fit.null_space, mask)
        if isinstance(self._fit, DemeanedLeastSquares):
            params = self._fit.zero_unidentified_slopes(params)
        return replace(result, params=params)

    @cached_property
    def _fit(self) -> LeastSquaresFit | None:
        """A least-squares fit with the terms' null space: a solver's, or a new one unless that would be too large."""
        if self._solver_fit or self._is_wide:
            return self._solver_fit
        objective = self._objective.with_filled_targets().select_targets(slice(0, 1))
        objective = replace(objective, loss=SquaredError(), link=IDENTITY)
        rows, terms = objective.rows, objective.terms
        plan = FixedEffectsPlan.from_terms(terms)
        if plan and all(rows.processes.all_gather(fits_in_memory(plan.estimate_memory_bytes(1)))):
            with plan.limit_blas_threads():
                return SchurComplement(objective).fit_least_squares()
        if objective.moments.is_full:
            return CholeskySolver(objective).fit_least_squares()
        if terms.term_count > MAX_GRAM_TERMS:
            return None
        row_counts = (terms.term_count + count for count in EXTRA_SAMPLE_ROW_COUNTS)
        samples = (sample_rows(rows, count) for count in row_counts if 2 * count < rows.row_count)
        for candidate in itertools.chain(samples, [rows]):
            (moments,) = compute_moments(candidate, terms, full=True, by_part=False)
            fit = CholeskySolver(objective.with_rows(candidate, moments)).fit_least_squares()
            if fit.rank == count_parameters(objective):
                break
        return fit

    @property
    def _is_wide(self) -> bool:
        """Whether the terms outnumber the rows and include no category, so that in general none is identified."""
        objective = self._objective
        return not objective.terms.needs_codes and count_parameters(objective) > objective.rows.row_count

    def find_unidentified(self) -> np.ndarray:
        """Return the mask (1 + terms,) of the raw coefficients, intercept first, relative to the reference levels."""
        objective, fit = self._objective, self._fit
        mask = np.append(False, objective.scaler.scale.numpy(force=True) == np.inf)
        if fit is None:
            return mask | self._is_wide
        if len(fit.null_space):
            mask |= self._find_involved(fit.null_space)
        if isinstance(fit, DemeanedLeastSquares) and not fit.plan.is_all_absorbed:
            mask |= fit.find_confounded_levels()
        mask[1:][objective.terms.absorbed_mask] = False
        return mask

    def _find_unidentified_under_constraints(self, params: Params) -> np.ndarray:
        """Like `find_unidentified`, for the changes to `params` that keep the sign constraints."""
        objective, terms = self._objective, self._objective.terms
        fit = self._fit if terms.term_count - terms.absorbed_mask.sum() <= MAX_GRAM_TERMS else None
        if fit is None or not len(fit.null_space):
            return np.zeros(1 + terms.term_count, bool)
        is_active = objective.penalty.positive_mask & (params.coef == 0).all(0).numpy(force=True)
        for _, levels in terms.categories if objective.intercept else ():
            is_active[levels] = False  # the intercept can offset a shift of all levels
        directions = torch.from_numpy(_span_feasible_directions(fit.null_space.coef.numpy()[:, is_active].T))
        mask = self._find_involved(fit.null_space.map(lambda field: directions @ field))
        for group, levels in terms.categories:  # all levels are reported, relative to the lowest one
            if not group.is_absorbed and mask[1:][levels].any():
                mask[0] = mask[1:][levels] = True
        mask[1:][terms.absorbed_mask] = False
        return mask

    def _find_involved(self, functions: Params) -> np.ndarray:
        """Return the mask (1 + terms,) of the raw coefficients that are not 0 in one of the unit `functions`."""
        # A raw coefficient's unit is its typical size in a function with standard normal standardized coefficients.
        shape = UNIT_PROBE_COUNT, 1 + self._objective.terms.term_count
        probes = torch.from_numpy(np.random.default_rng(0).standard_normal(shape))
        units = self._compute_raw_norms(Params.from_linear(probes[:, 1:], probes[:, :1])) / UNIT_PROBE_COUNT**0.5
        return self._compute_raw_norms(functions) > MIN_NULL_COMPONENT * units

    def _compute_raw_norms(self, functions: Params) -> np.ndarray:
        """Return the norm over `functions` of each raw coefficient: (1 + terms,)."""
        terms = self._objective.terms
        raw = terms.uncenter(self._objective.scaler.unscale_params(functions))
        return np.linalg.norm(terms.rebase_to_references(raw, self._objective.intercept).to_matrix(), axis=0)

    def _zero_lowest_levels(self, params: Params) -> Params:
        """Move each listed category's lowest effect into the intercept, which keeps every sign constraint."""
        coef, scale = params.coef.clone(), self._objective.scaler.scale
        for group, levels in self._objective.terms.categories:
            # The terms are centered, so a shift of all levels changes no prediction.
            if not group.is_absorbed and (scale[levels] < torch.inf).all():
                effects = coef[:, levels] / scale[levels]
                coef[:, levels] = (effects - effects.amin(1, keepdim=True)) * scale[levels]
        return replace(params, coef=coef)

    def _minimize_norm(self, params: Params, null_space: Params, mask: np.ndarray) -> Params:
        """Move `params` along `null_space` to the minimum of the norm that the closed form minimizes.

        With demeaned levels, the norm is that of the other raw coefficients in `mask`, so the levels take all of the
        effect that they can explain.
        """
        objective, terms = self._objective, self._objective.terms
        # A reference level's indicator minus its expression in the other terms is 0 on every row too.
        references = terms.get_reference_indices(objective.intercept)
        indicators = Coefficients(np.zeros((len(references), terms.term_count)), np.zeros(len(references)))
        indicators.coef[np.arange(len(references)), references] = 1
        differences = map(np.subtract, indicators, terms.rebase_to_references(indicators, objective.intercept))
        null_space = Params.cat([null_space, to_standardized_params(Coefficients(*differences), objective)])

        plan = FixedEffectsPlan.from_terms(terms)
        scales = get_term_scales(objective) * objective.coef_units

        def compute_weighted_coef(functions: Params) -> np.ndarray:
            coefficients = objective.scaler.unscale_params(functions)
            if plan is None:
                return coefficients.coef * scales
            return (terms.uncenter(coefficients).coef * scales * mask[1:])[:, plan.ordinary_indices]

        steps = torch.from_numpy(compute_weighted_coef(params) @ np.linalg.pinv(compute_weighted_coef(null_space)))
        coef, intercept = ((steps @ field).to(params.coef.device) for field in (null_space.coef, null_space.intercept))
        return Params(params.coef - coef, params.intercept - intercept, params.link)


def _span_feasible_directions(constraints: np.ndarray) -> np.ndarray:
    """Return orthonormal rows that span the cone of vectors t with `constraints` @ t >= 0."""
    from scipy.linalg import null_space
    from scipy.optimize import linprog

    constraints = constraints[np.linalg.norm(constraints, axis=1) > MIN_NULL_COMPONENT]
    count, dimension = constraints.shape
    # Maximize the sum of the slacks, each at most 1. A slack stays 0 only if its constraint is 0 on the whole cone.
    costs = np.append(np.zeros(dimension), -np.ones(count))
    bounds = [(-1 / MIN_NULL_COMPONENT, 1 / MIN_NULL_COMPONENT)] * dimension + [(0, 1)] * count
    solution = linprog(costs, np.hstack([-constraints, np.eye(count)]), np.zeros(count), bounds=bounds)
    return null_space(constraints[solution.x[dimension:] < 0.5], MIN_NULL_COMPONENT).T


def count_parameters(objective: Objective) -> int:
    """Count the intercept and the terms that are neither constant nor reference levels."""
    is_free = objective.scaler.scale.numpy(force=True) < np.inf
    is_free[objective.terms.get_reference_indices(objective.intercept)] = False
    return int(np.count_nonzero(is_free)) + objective.intercept
