"""The coefficient table of a single target. Its estimates and standard errors are always the saved model's."""

import math
from collections.abc import Sequence

import numpy as np

from torchreg.errors import format_count
from torchreg.report.text import (
    SOLVER_LABELS,
    ReportTable,
    format_label,
    format_nonbreaking,
    format_number,
    format_p_value,
    join_names,
    join_sentences,
)
from torchreg.results.comparison import find_differing_terms, has_matching_inference
from torchreg.results.fit_result import FitResult, InferenceSummary, TermStatistics

COVARIANCE_LABELS = {
    "classical": "classical (homoskedastic)",
    "robust": "heteroskedasticity-robust (HC3)",
    "hc1": "heteroskedasticity-robust (HC1)",
    "cluster": "cluster-robust (CR1)",
    "jackknife": "from the cluster jackknife (CR3)",
    "hac": "heteroskedasticity- and autocorrelation-robust (Newey-West)",
    "driscoll-kraay": "robust to cross-sectional and serial correlation (Driscoll-Kraay)",
    "cosine": "heteroskedasticity- and autocorrelation-robust (equal-weighted cosine estimator, adaptive bandwidths)",
}
ALL_TERMS_HINT = "coefficients.csv and result.table() have them all."


def build_coefficient_tables(fit: FitResult, limit: int, with_vif: bool) -> list[ReportTable]:
    """Return the saved model's table, and then any solver differences, with `limit` terms each."""
    estimates = fit.get_estimates(fit.saved_solver)
    terms = select_leading_terms(fit, limit)
    sentences = [_describe_omitted_terms(fit, len(terms)), _describe_references(fit)]
    sentences.append(_describe_zeroed_terms(fit, estimates))
    if fit.listed_terms.has_intercept:
        terms = [fit.listed_terms.row_names[0], *terms]
    header = ["term", "estimate"]
    rows = [[format_label(term), format_number(estimates[term])] for term in terms]
    if (inference := fit.inference) and has_matching_inference(fit):
        with_vif = with_vif and any(0 < row.vif < math.inf for row in inference.terms.values())
        header += ["std error", "t", "p", "95% from", "to", *(["VIF"] if with_vif else [])]
        for term, row in zip(terms, rows, strict=True):
            row += _format_statistics(inference.terms.get(term, TermStatistics(math.nan)), with_vif)
        sentences += [_describe_covariance(fit, inference), _describe_overall_fit(inference), _describe_joint_test(fit)]
    elif inference:
        sentences.append(_describe_unsaved_inference(fit, inference))
    title = f"Coefficients of the {SOLVER_LABELS[fit.saved_solver]} model"
    return [ReportTable(title, header, rows, join_sentences(*sentences)), *_build_solver_tables(fit, limit)]


def describe_inference_fit(fit: FitResult, row_count: int) -> str:
    """Name the fit to `row_count` rows that `fit.inference` describes, where that is not the saved model."""
    rows = format_count(row_count, "complete row" if row_count < fit.row_counts.train else "row")
    return f"the {'unpenalized' if fit.is_penalized else 'exact'} fit to {rows}"


def select_leading_terms(fit: FitResult, limit: int) -> list[str]:
    """Return all terms, or beyond `limit` the largest non-zero estimates (numeric before levels), in model order."""
    names = fit.listed_terms.names
    if len(names) <= limit:
        return names
    index_by_term = {names[index]: index for index in np.flatnonzero(fit.saved_coefficients.coef).tolist()}
    unidentified = set(fit.listed_terms.unidentified_names)
    candidates = [term for term in fit.largest_terms if term in index_by_term and term not in unidentified]
    candidates.sort(key=lambda term: any(f"{category}[" in term for category in fit.categories))
    return sorted(candidates[:limit], key=index_by_term.__getitem__)


def _format_statistics(row: TermStatistics, with_vif: bool) -> list[str]:
    cells = [format_number(row.std_error, 4), format_number(row.t, 3), format_p_value(row.p)]
    cells += [format_number(row.lower, 4), format_number(row.upper, 4)]
    return [*cells, format_number(row.vif, 3)] if with_vif else cells


def _build_solver_tables(fit: FitResult, limit: int) -> list[ReportTable]:
    """Return the table of the terms on which the solvers differ, or no table if they agree."""
    if not (terms := find_differing_terms(fit)):
        return []
    sgd, exact = map(fit.get_estimates, ("sgd", "exact"))
    rows = [[format_label(term), format_number(sgd[term]), format_number(exact[term])] for term in terms[:limit]]
    caption = join_sentences(
        f"The first {limit} of {len(terms):,} that differ." if len(terms) > limit else "",
        "Both fits are from before the refit, so neither is the saved model." if fit.saved_solver == "refit" else "",
    )
    return [ReportTable("Where the solvers differ", ["term", "SGD", "exact"], rows, caption)]


def _describe_omitted_terms(fit: FitResult, shown_count: int) -> str:
    term_count = len(fit.listed_terms.names)
    if shown_count == term_count:
        return ""
    zero_count = term_count - np.count_nonzero(fit.saved_coefficients.coef)
    zeros = f"; {zero_count:,} others are zero" if zero_count > 1 else ""
    return f"Shown are {shown_count:,} of {term_count:,} terms{zeros}. {ALL_TERMS_HINT}"


def _describe_references(fit: FitResult) -> str:
    """Return a sentence on the categories' reference levels, which a penalized fit lacks, or "" if there are none."""
    references = {name: item.reference_level for name, item in fit.categories.items() if not item.is_absorbed}
    if fit.is_penalized:
        return "Under a penalty, a category on its own has a term for every level." if references else ""
    levels = [format_nonbreaking(f"{name}[{level}]") for name, level in references.items() if level is not None]
    noun = "levels" if len(levels) > 1 else "level"
    return f"Reference {noun}: {join_names(levels, limit=len(levels))}." if levels else ""


def _describe_zeroed_terms(fit: FitResult, estimates: dict[str, float]) -> str:
    """Return a sentence on the terms that the lasso zeroed but that are non-zero in `estimates`, or "".

    The lasso penalizes centered terms, and expanding (x - center)^2 gives a zeroed x a non-zero coefficient.
    """
    terms = [format_nonbreaking(term) for term in fit.saved_coefficients.zeroed_terms or () if estimates.get(term)]
    if not terms:
        return ""
    return f"Multiplying out the centered powers and products gives the coefficient of {join_names(terms, 6)}."


def _describe_unsaved_inference(fit: FitResult, inference: InferenceSummary) -> str:
    """Return the caption of a table without standard errors, because `inference` is that of another fit."""
    other_fit = describe_inference_fit(fit, inference.statistics.rows)
    return join_sentences(
        f'These estimates have no standard errors. In the result, "inference" has those of {other_fit}.',
        _describe_joint_test(fit, " in that fit"),
        _describe_covariance(fit, inference) if fit.joint_test else "",
    )


def _describe_overall_fit(inference: InferenceSummary) -> str:
    statistics = inference.statistics
    overall = []
    if math.isfinite(statistics.f):
        overall.append(
            _format_f_test(statistics.f, statistics.f_df or (statistics.df_model, statistics.df), statistics.f_p)
        )
    overall.append(f"adjusted R² {format_number(statistics.adjusted_r2, 4)}")
    if statistics.within_r2 is not None and math.isfinite(statistics.within_r2):
        overall.append(f"within R² {format_number(statistics.within_r2, 4)}")
    overall.append(f"residual standard error {format_number(statistics.residual_std_error, 4)}")
    overall += [f"AIC {format_number(statistics.aic)}", f"BIC {format_number(statistics.bic)}"]
    return f"Overall: {', '.join(overall)}."


def _describe_covariance(fit: FitResult, inference: InferenceSummary) -> str:
    statistics = inference.statistics
    covariance = COVARIANCE_LABELS[statistics.covariance]
    if statistics.clusters:
        counts = zip(fit.cluster_names, statistics.clusters, strict=False)
        clusters = [f"{format_nonbreaking(name)} ({format_count(count, 'cluster')})" for name, count in counts]
        covariance += f", clustered by {join_names(clusters)}"
    elif statistics.lags is not None:
        covariance += f", with {format_count(statistics.lags, 'lag')}"
    sentences = [f"Standard errors are {covariance}."]
    if (saved := fit.predictor.covariance) and saved.has_reduced_df:
        sentences.append("Tests use each term's effective degrees of freedom.")
    if fit.search:
        sentences.append("They ignore that the model was chosen on the same rows.")
    return " ".join(sentences)


def _describe_joint_test(fit: FitResult, qualifier: str = "") -> str:
    """Return "" unless a test was requested. `qualifier` follows the tested terms."""
    if not (test := fit.joint_test):
        return ""
    terms = join_names(list(map(format_nonbreaking, test.terms)))
    return f"Joint test of {terms}{qualifier}: {_format_f_test(test.f, test.df, test.p)}."


def _format_f_test(f: float, df: Sequence[float], p: float) -> str:
    parts = [f"F({round(df[0], 1):.12g}, {round(df[1], 1):.12g}) = {format_number(f)}", f"(p {format_p_value(p)})"]
    return " ".join(map(format_nonbreaking, parts))
