"""Convert a `FitResult` to and from result.json. Every key is spelled out, so that no rename can change the format."""

import json
import math
from typing import Any

import numpy as np

from torchreg.inference.estimates import Estimates, FitStatistics
from torchreg.inference.screening import ScreeningTable
from torchreg.persistence.key_map import JsonObject, make_identity_map, parse_fields, serialize_fields
from torchreg.results.coefficients import FittedCoefficients, ListedTerms
from torchreg.results.fit_result import (
    FitResult,
    InferenceSummary,
    JointTest,
    NamedCoefficients,
    RowCounts,
    TermStatistics,
    UnsavedCoefficients,
    get_common_value,
)
from torchreg.results.metrics import SolverMetrics, average_scores
from torchreg.results.predictor import Predictor
from torchreg.selection.result import CoefficientPath, SearchCurve, SearchResult
from torchreg.training.summary import SGDSummary

# Saved key -> attribute name. Each map serves both saving and loading.
ROW_COUNT_KEYS = make_identity_map("train", "validation", "dropped")
CATEGORY_KEYS = {"levels": "level_count", "reference": "reference_level", "absorbed": "is_absorbed"}
TERM_KEYS = make_identity_map("estimate", "std_error", "t", "p", "lower", "upper", "vif", "df")
FIT_STATISTICS_KEYS = make_identity_map(
    *("rows", "covariance", "clusters", "lags", "df", "f", "f_p", "df_model", "df_residual", "r2", "within_r2"),
    *("adjusted_r2", "residual_std_error", "aic", "bic"),
)
TEST_KEYS = make_identity_map("names", "f", "df", "p", "terms")
SCREENING_KEYS = make_identity_map("lasso_weight", "enters_at", "f", "p", "variance")
SEARCH_KEYS = {"folds": "fold_count", "rule": "rule"}
SEARCH_MODEL_KEYS = make_identity_map("curve", "degree")
SEARCH_GRID_KEYS = make_identity_map("l1", "l2", "error", "std_error")
PATH_KEYS = make_identity_map("penalty", "values", "weights")
SGD_KEYS = {"epochs": "epoch_count"} | make_identity_map("batch_size", "tol", "estimated_gap", "stopped_by")
GAP_KEYS = ("gap", "duality_gap", "estimated_gap")


def format_result_json(record: JsonObject) -> str:
    """Format a `serialize_result` record. With several targets it is not indented, so that arrays stay on one line."""
    return json.dumps(record, indent=None if record["targets"] else 2)


def to_json_value(value: Any) -> Any:
    """A deep copy of `value` in plain Python types, with None for NaN and infinity."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    return list(map(to_json_value, value)) if isinstance(value, list | tuple) else value


def serialize_result(fit: FitResult) -> JsonObject:
    """The contents of result.json, as strict JSON."""
    record = {
        "run": fit.run_directory,
        "target": fit.target_label,
        "formula": fit.formula,
        "intercept": bool(fit.model.intercept),
        "rows": serialize_fields(fit.row_counts, ROW_COUNT_KEYS),
        "filled": fit.imputed_counts,
        "selected": {
            "curve": fit.model.curve,
            "degree": fit.model.terms.degree,
            "l1": get_common_value(fit.l1),
            "l2": get_common_value(fit.l2),
        },
        "loss": {"name": fit.loss, "quantile": fit.quantile, "huber_threshold": get_common_value(fit.huber_threshold)},
        "penalized": fit.is_penalized,
        "categories": {name: serialize_fields(category, CATEGORY_KEYS) for name, category in fit.categories.items()},
        "cluster": fit.cluster_names,
        "validation_is_tuned": fit.is_validation_tuned,
        "refit": fit.is_refit,
        "device": fit.device,
        "shared_seconds": fit.shared_seconds,
        "solutions": {solver: _serialize_solution(fit, solver) for solver in fit.metrics},
        "model": fit.saved_solver,
        "targets": _serialize_targets(fit) if fit.is_multi_target else None,
        "largest_terms": fit.largest_terms,
        "inference": _serialize_inference(fit.inference, fit.cluster_names) if fit.inference else None,
        "test": serialize_fields(fit.joint_test, TEST_KEYS) if fit.joint_test else None,
        "screening": _serialize_screening(fit.screening, fit.listed_terms.names) if fit.screening else None,
        "search": _serialize_search(fit.search) if fit.search else None,
        "path": serialize_fields(fit.path, PATH_KEYS) if fit.path else None,
        "notes": fit.warnings,
    }
    if scores := fit.cv_scores:
        record["cv_scores"] = {name: values if fit.is_multi_target else values[0] for name, values in scores.items()}
    if fit.listed_terms.unidentified_names:
        record["unidentified"] = fit.listed_terms.unidentified_names
    return to_json_value(record)


def parse_result(record: JsonObject, predictor: Predictor, estimates: Estimates | None) -> FitResult:
    """The inverse of `serialize_result`. What the model determines, such as its coefficients, is not read."""
    model, solutions, targets = predictor.model, record["solutions"], record["targets"]
    saved_solution = solutions[record["model"]]
    metrics = {solver: _parse_metrics(solution, solution) for solver, solution in solutions.items()}
    metrics[record["model"]] = _parse_metrics(saved_solution, targets or saved_solution)
    unsaved_solvers = () if targets else solutions.keys() - {record["model"]}
    unsaved_coefficients = {solver: _parse_coefficients(solutions[solver]) for solver in unsaved_solvers}
    huber_threshold = (targets or record["loss"])["huber_threshold"]
    counts = targets and targets.get("rows")
    return FitResult(
        predictor=predictor,
        listed_terms=ListedTerms(model.terms, predictor.schema, model.intercept, record["penalized"]),
        formula=record["formula"],
        row_counts=RowCounts(**parse_fields(record["rows"], ROW_COUNT_KEYS)),
        target_row_counts=np.column_stack([counts["train"], counts["validation"]]) if counts else None,
        imputed_counts=record["filled"],
        loss=record["loss"]["name"],
        quantile=record["loss"]["quantile"],
        huber_threshold=None if huber_threshold is None else _to_array(huber_threshold),
        l1=_to_array((targets or record["selected"])["l1"]),
        l2=_to_array((targets or record["selected"])["l2"]),
        is_penalized=record["penalized"],
        is_refit=record["refit"],
        is_validation_tuned=record["validation_is_tuned"],
        device=record["device"],
        shared_seconds=record["shared_seconds"],
        saved_solver=record["model"],
        metrics=metrics,
        unsaved_coefficients=UnsavedCoefficients(unsaved_coefficients),
        estimates=estimates,
        cluster_names=record["cluster"],
        screening=_parse_screening(record["screening"]) if record["screening"] else None,
        search=_parse_search(record["search"], record.get("cv_scores")) if record["search"] else None,
        path=_parse_path(record["path"]) if record["path"] else None,
        warnings=record["notes"],
        joint_test=_parse_test(record["test"]) if record["test"] else None,
        run_directory=record["run"],
        loaded_inference=_parse_inference(record["inference"]) if record["inference"] else None,
    )


def _serialize_solution(fit: FitResult, solver: str) -> JsonObject:
    """Return the entry of "solutions" for `solver`. With several targets, it has mean scores and no coefficients."""
    solution: JsonObject = {}
    if not fit.is_multi_target:
        names, coefficients = fit.get_coefficients(solver)
        solution["intercept"] = coefficients.intercept
        solution["coefficients"] = dict(zip(names, coefficients.coef.tolist(), strict=True))
        if coefficients.curve_parameters:
            solution["curve"] = coefficients.curve_parameters
        if coefficients.zeroed_terms is not None:
            solution["zeroed_terms"] = coefficients.zeroed_terms
    metrics = fit.metrics[solver]
    solution |= {
        "objective": metrics.objective.mean(),
        "converged": metrics.converged.all(),
        "seconds": metrics.seconds,
        "train": average_scores(metrics.train),
        "validation": average_scores(metrics.validation) if metrics.validation else None,
        **metrics.gaps,
    }
    if sgd := metrics.sgd:
        solution |= serialize_fields(sgd, SGD_KEYS)
        solution |= {"history": sgd.history, "rates": {"step": sgd.rate_steps, "lr": sgd.rates}}
    return solution


def _serialize_targets(fit: FitResult) -> JsonObject:
    metrics, counts = fit.saved_metrics, fit.target_row_counts
    return {
        "name": fit.schema.target_names,
        **({} if counts is None else {"rows": {"train": counts[:, 0], "validation": counts[:, 1]}}),
        "l1": fit.l1,
        "l2": fit.l2,
        "huber_threshold": fit.huber_threshold,
        "objective": metrics.objective,
        "converged": metrics.converged,
        "train": metrics.train,
        "validation": metrics.validation,
    }


def _parse_coefficients(solution: JsonObject) -> NamedCoefficients:
    curve_parameters = {name: np.array(value, float).tolist() for name, value in solution.get("curve", {}).items()}
    coef = _to_array(list(solution["coefficients"].values()))
    intercept = _restore_nan(solution["intercept"])
    values = FittedCoefficients(intercept, coef, curve_parameters, solution.get("zeroed_terms"))
    return NamedCoefficients(list(solution["coefficients"]), values)


def _parse_metrics(solution: JsonObject, scores: JsonObject) -> SolverMetrics:
    """`scores` is the object that holds the objective and scores: `solution` itself, or the record's "targets"."""
    gaps = {key: _restore_nan(solution[key]) for key in GAP_KEYS if key in solution}
    sgd = None
    if "epochs" in solution:
        del gaps["estimated_gap"]
        sgd = SGDSummary(
            **parse_fields(solution, SGD_KEYS),
            history=[{name: _restore_nan(value) for name, value in epoch.items()} for epoch in solution["history"]],
            rate_steps=solution["rates"]["step"],
            rates=list(map(_restore_nan, solution["rates"]["lr"])),
        )
    return SolverMetrics(
        objective=_to_array(scores["objective"]),
        converged=np.array(scores["converged"], ndmin=1),
        seconds=solution["seconds"],
        train=_to_arrays(scores["train"]),
        validation=_to_arrays(scores["validation"]) if scores["validation"] else None,
        gaps=gaps,
        sgd=sgd,
    )


def _serialize_inference(inference: InferenceSummary, cluster_names: list[str]) -> JsonObject:
    statistics = serialize_fields(inference.statistics, FIT_STATISTICS_KEYS)
    statistics["f_df"] = inference.statistics.f_df
    statistics["clusters"] = dict(zip(cluster_names, statistics["clusters"], strict=False))
    return {"terms": {term: serialize_fields(row, TERM_KEYS) for term, row in inference.terms.items()}, **statistics}


def _parse_inference(inference: JsonObject) -> InferenceSummary:
    # Before format 3, all terms had the same degrees of freedom.
    rows = {term: {"df": inference["df"]} | row for term, row in inference["terms"].items()}
    terms = {term: TermStatistics(**parse_fields(row, TERM_KEYS, _restore_nan)) for term, row in rows.items()}
    statistics = FitStatistics(**parse_fields(inference, FIT_STATISTICS_KEYS, _restore_nan))._replace(
        clusters=list(inference["clusters"].values()),
        f_df=inference.get("f_df"),
        lags=inference["lags"],  # in these two, null means "does not apply", not NaN
        within_r2=inference["within_r2"],
    )
    return InferenceSummary(terms, statistics)


def _parse_test(test: JsonObject) -> JointTest:
    return JointTest(**parse_fields(test | {"df": tuple(test["df"])}, TEST_KEYS, _restore_nan))


def _serialize_screening(screening: ScreeningTable, terms: list[str]) -> JsonObject:
    columns = serialize_fields(screening, SCREENING_KEYS)
    return {term: {key: column[index] for key, column in columns.items()} for index, term in enumerate(terms)}


def _parse_screening(screening: JsonObject) -> ScreeningTable:
    columns = {key: [row[key] for row in screening.values()] for key in SCREENING_KEYS}
    return ScreeningTable(**parse_fields(columns, SCREENING_KEYS, _to_array))


def _serialize_search(search: SearchResult) -> JsonObject:
    curves = [serialize_fields(curve, SEARCH_MODEL_KEYS | SEARCH_GRID_KEYS) for curve in search.curves]
    return serialize_fields(search, SEARCH_KEYS) | {"curves": curves}


def _parse_search(search: JsonObject, cv_scores: JsonObject | None) -> SearchResult:
    curves = [
        SearchCurve(**parse_fields(curve, SEARCH_MODEL_KEYS), **parse_fields(curve, SEARCH_GRID_KEYS, _to_array))
        for curve in search["curves"]
    ]
    scores = np.array([_to_array(cv_scores["mse"]), _to_array(cv_scores["r2"])]) if cv_scores else None
    return SearchResult(**parse_fields(search, SEARCH_KEYS), curves=curves, scores=scores)


def _parse_path(path: JsonObject) -> CoefficientPath:
    path = path | {"values": _to_array(path["values"]), "weights": _to_arrays(path["weights"])}
    return CoefficientPath(**parse_fields(path, PATH_KEYS))


def _to_arrays(columns: JsonObject) -> dict[str, np.ndarray]:
    return {name: _to_array(values) for name, values in columns.items()}


def _to_array(values: Any) -> np.ndarray:
    """A float64 array of at least one dimension, with NaN for None."""
    return np.array(values, float, ndmin=1)


def _restore_nan(value: Any) -> Any:
    return math.nan if value is None else value
