"""Compare a single target's SGD and exact coefficients, and decide whether the standard errors apply to them."""

import math

from torchreg.results.fit_result import FitResult

AGREEMENT_RTOL = 1e-3  # of the exact coefficient
AGREEMENT_STD_ERRORS = 0.25  # as in SGD's stopping rule
NEGLIGIBLE_EFFECT_RTOL = 1e-6  # of the largest standardized coefficient, so that rounding near 0 is no difference


def has_matching_objective(fit: FitResult) -> bool:
    """Whether `fit.inference` is for the fitted objective, not for the unpenalized one or the complete rows only."""
    return fit.inference is not None and not fit.is_penalized and fit.inference.statistics.rows == fit.row_counts.train


def has_matching_inference(fit: FitResult) -> bool:
    """Whether the standard errors of `fit.inference` belong to the saved model."""
    return has_matching_objective(fit) and (fit.saved_solver != "sgd" or not find_differing_terms(fit))


def has_both_solvers(fit: FitResult) -> bool:
    return "sgd" in fit.metrics and "exact" in fit.metrics


def find_differing_terms(fit: FitResult) -> list[str]:
    """The terms whose SGD and exact coefficients differ by more than all three tolerances above."""
    if not has_both_solvers(fit):
        return []
    sgd, exact = fit.get_estimates("sgd"), fit.get_estimates("exact")
    statistics = fit.inference.terms if fit.inference and has_matching_objective(fit) else {}
    scales = {term: scale for term, scale in fit.largest_terms.items() if 0 < scale < math.inf}
    train_count, validation_count, _ = fit.row_counts
    # The standard errors are those of all rows after a refit, and the solvers are compared on fewer.
    row_ratio = train_count / max(1, train_count - validation_count) if fit.saved_solver == "refit" else 1
    largest_effect = max((abs(exact.get(term, 0)) * scale for term, scale in scales.items()), default=0)

    def compute_tolerance(term: str) -> float:
        tolerance = max(
            AGREEMENT_RTOL * abs(exact[term]), NEGLIGIBLE_EFFECT_RTOL * largest_effect / scales.get(term, 1)
        )
        if term in statistics and not math.isnan(statistics[term].std_error):
            return max(tolerance, AGREEMENT_STD_ERRORS * statistics[term].std_error * math.sqrt(row_ratio))
        return tolerance

    skipped = find_unidentified_terms(fit)
    return [term for term in exact if term not in skipped and abs(sgd[term] - exact[term]) > compute_tolerance(term)]


def find_unidentified_terms(fit: FitResult) -> set[str]:
    """The terms without a standard error, among which two converged solvers may divide an effect differently."""
    if fit.inference is None or fit.is_penalized or not fit.metrics["sgd"].converged.all():
        return set()
    return {term for term, statistics in fit.inference.terms.items() if math.isnan(statistics.std_error)}
