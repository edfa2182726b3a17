"""The tables that both the terminal summary and the HTML page show: scores, cross-validation and screening."""

import math
from dataclasses import replace

import numpy as np

from torchreg.errors import format_count
from torchreg.inference.screening import ScreeningTable
from torchreg.report.coefficients import build_coefficient_tables
from torchreg.report.targets import build_target_tables
from torchreg.report.text import (
    SOLVER_LABELS,
    ReportTable,
    format_label,
    format_number,
    format_p_value,
    format_r_squared,
    join_sentences,
)
from torchreg.results import comparison
from torchreg.results.fit_result import FitResult
from torchreg.results.metrics import SolverMetrics, average_scores
from torchreg.selection.result import SearchCurve, SearchResult

SCORE_LABELS = {"mse": "MSE", "r2": "R²", "mae": "MAE", "pinball": "pinball loss", "huber": "Huber loss"}
RULE_DESCRIPTIONS = {
    "auto": "the best penalties, in the simplest model whose difference from the best is within one standard error",
    "one-se": "the simplest model within one standard error of the best",
    "min": "the model with the lowest error",
}


def build_fit_tables(fit: FitResult, limit: int, with_vif: bool = False) -> list[ReportTable]:
    """Return the table of scores, then tables of up to `limit` terms or targets."""
    tables = build_target_tables(fit, limit) if fit.is_multi_target else build_coefficient_tables(fit, limit, with_vif)
    return [_build_score_table(fit), *tables]


def build_selection_tables(fit: FitResult, limit: int) -> list[ReportTable]:
    """Return the cross-validation table and the screening table of up to `limit` terms, where `fit` has them."""
    tables = [_build_search_table(fit, fit.search)] if fit.search and fit.search.curves else []
    return [*tables, _build_screening_table(fit, fit.screening, limit)] if fit.screening else tables


def is_selected_curve(curve: SearchCurve, fit: FitResult) -> bool:
    return curve.curve == fit.model.curve and curve.degree == fit.model.terms.degree


def find_selected_penalties(curve: SearchCurve, fit: FitResult) -> tuple[int, int]:
    """Return the indices of the selected l2 and l1 in the grids of `curve`, which also index `curve.error`."""
    return curve.l2.tolist().index(fit.l2[0]), curve.l1.tolist().index(fit.l1[0])


def _build_score_table(fit: FitResult) -> ReportTable:
    header = [""]
    for solver in fit.metrics:
        is_marked = solver == fit.saved_solver and len(fit.metrics) > 1
        header.append(f"{SOLVER_LABELS[solver]} (saved)" if is_marked else SOLVER_LABELS[solver])
    has_refit_column = "refit" in fit.metrics and len(fit.metrics) > 1
    train_count, validation_count, _ = fit.row_counts
    columns = []
    for solver, metrics in fit.metrics.items():
        if not has_refit_column:
            columns.append(_format_metrics(fit, metrics))
        elif solver == "refit":
            columns.append({"train rows": f"{train_count:,}"} | _format_metrics(fit, replace(metrics, validation=None)))
        else:
            columns.append({"train rows": f"{train_count - validation_count:,}"} | _format_metrics(fit, metrics))
    rows = [[name, *(column.get(name, "-") for column in columns)] for name in columns[0]]
    caption = []
    if fit.is_refit and not has_refit_column:
        caption.append("The validation scores are from before the refit.")
    if "sgd" in fit.metrics:
        caption.append(_describe_sgd_gap(fit.metrics["sgd"]))
    if not fit.is_multi_target:
        caption.append(_describe_agreement(fit))
    elif fit.search:
        caption.append(f"Each target's penalty was chosen on {_describe_folds(fit.search)}.")
    if fit.cv_scores:
        scores = average_scores(fit.cv_scores)
        mse, r2 = format_number(scores["mse"]), format_r_squared(scores["r2"])
        caption.append(f"The {'mean ' * fit.is_multi_target}cross-validated MSE is {mse}, and R² {r2}.")
    if fit.shared_seconds is not None:
        steps = "The pass over the rows and the search" if fit.search else "The pass over the rows"
        caption.append(f"{steps} took {fit.shared_seconds:.3f} s before any solver. The device was {fit.device}.")
    return ReportTable("Mean scores" if fit.is_multi_target else "Scores", header, rows, join_sentences(*caption))


def _format_metrics(fit: FitResult, metrics: SolverMetrics) -> dict[str, str]:
    """Return one solver's column of the score table, by row name."""
    cells = {"objective": format_number(metrics.objective.mean(), 8)}
    for split, scores in (("train", metrics.train), ("validation", metrics.validation)):
        suffix = " (tuned)" if split == "validation" and fit.is_validation_tuned else ""
        for key, value in average_scores(scores or {}).items():
            cells[f"{split} {SCORE_LABELS[key]}{suffix}"] = (format_r_squared if key == "r2" else format_number)(value)
            if key == "mse" and not fit.is_multi_target:
                cells[f"{split} RMSE{suffix}"] = format_number(math.sqrt(max(value, 0)))
    return cells | {"converged": "yes" if metrics.converged.all() else "no", "seconds": f"{metrics.seconds:.3f}"}


def _describe_sgd_gap(metrics: SolverMetrics) -> str:
    assert metrics.sgd is not None
    epochs = format_count(metrics.sgd.epoch_count, "epoch")
    if "gap" in metrics.gaps:
        gap = format_number(metrics.gaps["gap"], 2)
    elif metrics.sgd.estimated_gap is not None and math.isfinite(metrics.sgd.estimated_gap):
        gap = f"an estimated {format_number(metrics.sgd.estimated_gap, 2)}"
    else:
        return f"SGD ran for {epochs}."
    return f"After {epochs}, SGD's relative distance from the optimum is {gap}."


def _describe_agreement(fit: FitResult) -> str:
    """Return "" unless two solvers ran and agree."""
    if not comparison.has_both_solvers(fit) or comparison.find_differing_terms(fit):
        return ""
    alternative = " or a quarter of a standard error" if comparison.has_matching_objective(fit) else ""
    return join_sentences(
        f"The two solvers' coefficients agree, to within {comparison.AGREEMENT_RTOL:.1%}{alternative}.",
        "Terms without a standard error are not compared." if comparison.find_unidentified_terms(fit) else "",
    )


def _describe_folds(search: SearchResult) -> str:
    return f"{search.fold_count} folds" if search.fold_count > 1 else "the validation rows"


def _build_search_table(fit: FitResult, search: SearchResult) -> ReportTable:
    """List the penalties with the lowest error for each curve, and the selected penalties."""
    header = ["curve", "degree", "l1", "l2", f"held-out {fit.loss}", "std error", ""]
    rows = []
    for curve in search.curves:
        errors = np.where(np.isnan(curve.error), np.inf, curve.error)
        marks = {divmod(int(errors.argmin()), len(curve.l1)): ""}
        if is_selected_curve(curve, fit):
            marks[find_selected_penalties(curve, fit)] = "chosen"
        for (i, j), mark in marks.items():
            penalties = format_number(curve.l1[j], 3), format_number(curve.l2[i], 3)
            scores = format_number(curve.error[i, j], 5), format_number(curve.std_error[i, j], 3)
            rows.append([curve.curve, str(curve.degree), *penalties, *scores, mark])
    if fit.formula:  # it has no degree
        header, *rows = ([row[0], *row[2:]] for row in (header, *rows))
    rule = RULE_DESCRIPTIONS["min" if search.rule == "auto" and len(search.curves) == 1 else search.rule]
    return ReportTable("Cross-validation", header, rows, f"Scored on {_describe_folds(search)}. Chosen is {rule}.")


def _build_screening_table(fit: FitResult, screening: ScreeningTable, limit: int) -> ReportTable:
    terms = fit.listed_terms.names
    indices = np.argsort(-np.nan_to_num(screening.enters_at), kind="stable")[:limit]
    is_polynomial = fit.saved_coefficients.zeroed_terms is not None
    # The weight of a centered term can be 0 while its coefficient in the equation is not, which would mislead.
    columns = {} if is_polynomial else {"lasso weight": screening.lasso_weight}
    columns |= {"enters at l1": screening.enters_at, "own F": screening.f, "own p": screening.p}
    columns["variance"] = screening.variance

    def format_cell(column: str, index: int) -> str:
        return format_p_value(screening.p[index]) if column == "own p" else format_number(columns[column][index], 4)

    rows = [[format_label(terms[index]), *(format_cell(column, index) for column in columns)] for index in indices]
    caption = join_sentences(
        f"The first {limit} of {len(terms):,} terms to enter the lasso." if len(terms) > limit else "",
        "Here the terms are made of centered columns." if is_polynomial else "",
    )
    return ReportTable("Which terms to drop", ["term", *columns], rows, caption)
