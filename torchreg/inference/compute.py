"""The inference step: standard errors, and the lasso's screening table."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from torchreg.errors import format_count
from torchreg.inference.covariance import Covariance, CovarianceConfig, CovarianceUnavailable
from torchreg.inference.default_clusters import find_panel_unit
from torchreg.inference.estimates import Estimates, compute_estimates
from torchreg.inference.screening import ScreeningTable, compute_screening_table
from torchreg.objective.objective import Objective
from torchreg.objective.penalties import NonNegative
from torchreg.preprocessing.first_pass import TrainingStatistics
from torchreg.runtime.devices import fits_in_memory
from torchreg.solvers.base import LeastSquaresFit, SolverResult
from torchreg.solvers.cholesky import CholeskySolver
from torchreg.solvers.fixed_effects.plan import MAX_DENSE_LEVELS, FixedEffectsPlan
from torchreg.solvers.fixed_effects.schur_complement import SchurComplement

MIN_RELIABLE_CLUSTERS = 20
MAX_OPTIONAL_COST = 1e9  # in rows times terms squared


class InferenceResult(NamedTuple):
    estimates: Estimates | None  # of the unpenalized least-squares fit to the complete rows
    screening: ScreeningTable | None
    warnings: list[str]


def compute_inference(
    objective: Objective, statistics: TrainingStatistics, exact: SolverResult | None, config: CovarianceConfig
) -> InferenceResult:
    """`exact` is the exact solver's result, if it ran."""
    estimates = screening = None
    warnings = []
    plan = FixedEffectsPlan.from_terms(objective.terms) if objective.is_least_squares else None
    if exact and _has_least_squares_fit(objective, plan, exact):
        try:
            is_requested, has_screening = _is_requested(objective, plan, config), _supports_screening(objective, plan)
            if is_requested or (has_screening and config.kind != "none"):
                complete, row_count = _select_complete_rows(objective, statistics)
                if has_screening:
                    screening = compute_screening_table(objective, exact.params, complete, row_count)
            if is_requested:
                with plan.limit_blas_threads() if plan else nullcontext():
                    fit = _get_least_squares_fit(complete, plan, exact if complete is objective else None)
                    estimates = compute_estimates(complete, fit, row_count, config)
                if complete is not objective:
                    warnings.append(_format_complete_rows_warning(row_count, not objective.penalty.is_zero))
                warnings += _iter_covariance_warnings(estimates.covariance)
                warnings += _iter_panel_warnings(complete, estimates.covariance, config)
        except CovarianceUnavailable as error:
            warnings.append(f"No standard errors: {error}.")
    return InferenceResult(estimates, screening, warnings)


def computes_estimates(objective: Objective, exact: SolverResult | None, config: CovarianceConfig) -> bool:
    """Whether `compute_inference` tries to compute standard errors."""
    plan = FixedEffectsPlan.from_terms(objective.terms) if objective.is_least_squares else None
    return bool(exact and _has_least_squares_fit(objective, plan, exact) and _is_requested(objective, plan, config))


def _has_least_squares_fit(objective: Objective, plan: FixedEffectsPlan | None, exact: SolverResult) -> bool:
    is_solvable = plan is not None or (objective.is_least_squares and objective.moments.is_full)
    return bool(is_solvable or exact.least_squares_fit) and not isinstance(objective.penalty, NonNegative)


def _supports_screening(objective: Objective, plan: FixedEffectsPlan | None) -> bool:
    """Whether the fit is a single-target lasso on full moments, without so many levels that its path is too slow."""
    penalty = objective.penalty
    is_gram_lasso = bool(penalty.l1.any()) and penalty.supports_coordinate_descent and objective.moments.is_full
    has_many_levels = plan is not None and objective.terms.term_count > MAX_DENSE_LEVELS
    is_single_target = len(objective.rows.store.y.shape) == 1  # a selection among several targets keeps their axis
    return is_gram_lasso and is_single_target and not has_many_levels


def _get_least_squares_fit(
    objective: Objective, plan: FixedEffectsPlan | None, solved: SolverResult | None
) -> LeastSquaresFit:
    """Return the unpenalized fit. `solved` is a result on the same rows, whose work is reused where it applies."""
    if solved and solved.least_squares_fit:
        return solved.least_squares_fit
    if solved and solved.fit_least_squares:
        return solved.fit_least_squares()
    if plan is None:
        return CholeskySolver(objective).fit_least_squares()
    if not all(objective.rows.processes.all_gather(fits_in_memory(plan.estimate_memory_bytes(objective.target_count)))):
        raise CovarianceUnavailable("an unpenalized fit of so many levels and columns would not fit in memory")
    return SchurComplement(objective).fit_least_squares()


def _is_requested(objective: Objective, plan: FixedEffectsPlan | None, config: CovarianceConfig) -> bool:
    """Whether to compute standard errors. Where they are an extra, "auto" computes only cheap ones."""
    if config.kind == "auto" and (config.is_optional or not objective.penalty.is_zero):
        term_count = len(plan.ordinary_indices) if plan else objective.terms.term_count
        return objective.rows.row_count * term_count**2 < MAX_OPTIONAL_COST
    return config.kind != "none"


def _iter_covariance_warnings(covariance: Covariance) -> Iterator[str]:
    if covariance.kind == "cluster" and (min_count := min(covariance.cluster_counts)) < MIN_RELIABLE_CLUSTERS:
        yield (
            f"With only {min_count} clusters, these p-values tend to be too small. The default, --covariance auto, "
            "corrects for that."
        )
    if covariance.is_repaired:
        yield "The two-way formula gave a negative variance, so no variance is below that of either one-way clustering."
    is_untestable = covariance.coefficient_df is not None and np.isnan(covariance.coefficient_df[0]).any()
    if covariance.unit_leverage_projection is not None or (is_untestable and not covariance.has_drift):
        unit = "about one cluster" if covariance.cluster_counts else "a single row"
        yield f"No standard error for any term that rests on {unit}: the residuals do not show its noise."
    if covariance.has_drift:
        yield (
            "No standard error for any term that drifts slowly along with the residuals, like a random walk: any such "
            "trend looks significant. Fit the changes from one period to the next instead."
        )


def _iter_panel_warnings(objective: Objective, covariance: Covariance, config: CovarianceConfig) -> Iterator[str]:
    """Clusters by a listed category would leave its levels without standard errors, so they are only suggested."""
    is_independent = covariance.kind == "robust" and not config.is_ordered and objective.rows.store.timeline is None
    is_checked = config.kind == "auto" and is_independent
    if is_checked and config.schema and (unit := find_panel_unit(objective, config.schema)):
        yield (
            f"The rows look like a panel, but these p-values assume that those of one {unit!r} are independent. "
            "Name that column with --cluster to allow for autocorrelation."
        )


def _format_complete_rows_warning(row_count: int, is_penalized: bool) -> str:
    rows = format_count(row_count, "complete row")
    if is_penalized:
        return f"Standard errors and p-values use only the {rows}."
    return (
        "The table has no standard errors, because filling missing cells invalidates them. "
        f"Tests use only the {rows}, and --missing drop fits those."
    )


def _select_complete_rows(objective: Objective, statistics: TrainingStatistics) -> tuple[Objective, int]:
    """Return the objective without the imputed rows, and its row count. Imputation can cause false significance."""
    if not statistics.is_filled:
        return objective, objective.rows.row_count
    rows = statistics.select_complete_rows()
    if rows.row_count < 3:
        raise CovarianceUnavailable("imputed values would invalidate them, and too few rows are complete")
    return objective.with_rows(rows, statistics.compute_all_moments(rows, objective.terms)), rows.row_count
