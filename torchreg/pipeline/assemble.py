"""Build the `FitResult` from the outputs of the pipeline's steps. It keeps no reference to the rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from torchreg.config.options import Options
from torchreg.data.blocks import Block
from torchreg.data.deferred import DeferredCall, copy_sample
from torchreg.data.rows import Rows
from torchreg.inference.compute import InferenceResult
from torchreg.inference.intervals import Intervals
from torchreg.inference.screening import ScreeningTable
from torchreg.model.imputation import Imputer
from torchreg.model.linear import LinearModel
from torchreg.model.params import Params
from torchreg.model.scaler import Scaler
from torchreg.objective.losses import Huber
from torchreg.objective.objective import Objective
from torchreg.pipeline.solve import make_model_factory
from torchreg.pipeline.stage import Stage
from torchreg.preprocessing.prediction_imputer import make_imputer_factory
from torchreg.results.coefficients import ListedTerms, compute_fitted_coefficients
from torchreg.results.fit_result import FitResult, NamedCoefficients, RowCounts, RowSamples, UnsavedCoefficients
from torchreg.results.predictor import Predictor
from torchreg.runtime.devices import CPU
from torchreg.solvers.extended_precision import compute_coefficient_correction

# Limits on the rows sampled for plots, so that plotting costs the same for any size of data.
MIN_SAMPLE_ROWS = 200
MAX_SAMPLE_ROWS = 2000
MAX_SAMPLE_BYTES = 2**24


def assemble_fit(
    options: Options,
    validated: Stage,
    final: Stage,
    inference: InferenceResult,
    intervals: Intervals,
    *,
    model_device: torch.device,
    is_validation_tuned: bool,
    shared_seconds: float,
    target_row_counts: np.ndarray | None,
    warnings: list[str],
) -> FitResult:
    """The model is `final`'s, on `model_device`. The other keyword arguments are fields of `FitResult`."""
    dataset, statistics, selection, solutions, _ = final
    objective, schema = selection.objective, dataset.schema
    l1, l2 = objective.strengths
    is_penalized = not objective.penalty.is_zero

    # The model is built on first use, which saves about a tenth of a small fit's time.
    create_model, params = make_model_factory(selection, options), solutions.saved_params
    least_squares_fit = solutions.results[solutions.saved_solver].least_squares_fit
    correction = None
    if least_squares_fit and not is_penalized:
        correction = compute_coefficient_correction(objective, least_squares_fit)
    load_samples = create_imputer = None
    if objective.has_rows:
        sample, validation = _copy_sample(statistics.train), statistics.validation
        load_samples = DeferredCall(objective.rows, RowSamples, sample, validation and _copy_sample(validation))
        create_imputer = make_imputer_factory(statistics, objective.terms, sample, least_squares_fit)
    # The model itself imputes only if its data had missing numbers.
    model_imputer = statistics.imputer or (create_imputer if dataset.has_dropped_missing_numbers else None)
    build_model = partial(
        _build_fitted_model, create_model, model_device, params, objective.scaler, model_imputer, correction
    )
    covariance = inference.estimates.covariance if inference.estimates else None
    cluster_names = dataset.cluster_names
    if covariance and covariance.cluster_category is not None:
        cluster_names = [list(schema.levels)[covariance.cluster_category]]
    predictor = Predictor(schema, build_model, intervals, covariance)
    predictor.imputer_source = None if model_imputer else create_imputer

    is_refit = objective is not validated.objective
    saved_solver, metrics = validated.solutions.saved_solver, validated.solutions.metrics
    if is_refit:
        validation_scores = metrics[saved_solver].validation
        refit_metrics = replace(solutions.metrics[solutions.saved_solver], validation=validation_scores)
        saved_solver, metrics = "refit", {**metrics, "refit": refit_metrics}
    unsaved_coefficients = _collect_unsaved_coefficients(validated, saved_solver, options)
    if dataset.train.device != CPU or model_device != CPU:
        unsaved_coefficients.evaluate()  # moving the model also moves the terms that the two stages may share
        predictor.model.to(model_device)

    listed_terms = ListedTerms(objective.terms, schema, options.intercept, is_penalized)
    screening = None
    if inference.screening:
        screening = ScreeningTable(*(column[listed_terms.indices] for column in inference.screening))
    validation_row_count = validated.dataset.validation.row_count if validated.dataset.validation else 0
    return FitResult(
        predictor=predictor,
        listed_terms=listed_terms,
        formula=options.formula,
        row_counts=RowCounts(dataset.train.row_count, validation_row_count, dataset.dropped_row_count),
        target_row_counts=target_row_counts,
        imputed_counts=statistics.imputed_counts,
        loss=options.loss,
        quantile=options.quantile,
        huber_threshold=_get_huber_thresholds(objective),
        l1=l1,
        l2=l2,
        is_penalized=is_penalized,
        is_refit=is_refit,
        is_validation_tuned=is_validation_tuned,
        device=str(dataset.train.device),
        shared_seconds=shared_seconds,
        saved_solver=saved_solver,
        metrics=metrics,
        unsaved_coefficients=unsaved_coefficients,
        estimates=inference.estimates,
        cluster_names=cluster_names,
        screening=screening,
        search=validated.selection.search_result,
        path=validated.selection.coefficient_path,
        warnings=warnings,
        load_samples=load_samples,
    )


def _collect_unsaved_coefficients(validated: Stage, saved_solver: str, options: Options) -> UnsavedCoefficients:
    """Return the coefficients of the solvers other than `saved_solver`, or none if there are several targets."""
    objective, results = validated.objective, validated.solutions.results
    params = {solver: result.params for solver, result in results.items() if solver != saved_solver}
    if not params or objective.target_count > 1:
        return UnsavedCoefficients({})
    create_model = make_model_factory(validated.selection, options)
    listed = ListedTerms(objective.terms, validated.dataset.schema, options.intercept, not objective.penalty.is_zero)
    l1, _ = objective.strengths
    return UnsavedCoefficients(partial(_name_coefficients, create_model, objective.scaler, params, listed, l1))


def _name_coefficients(
    create_model: Callable[[], LinearModel],
    scaler: Scaler,
    params_by_solver: dict[str, Params],
    listed_terms: ListedTerms,
    l1: np.ndarray,
) -> dict[str, NamedCoefficients]:
    model = create_model()
    model.mean, model.scale = scaler
    return {
        solver: NamedCoefficients(listed_terms.names, compute_fitted_coefficients(model, params, listed_terms, l1))
        for solver, params in params_by_solver.items()
    }


def _build_fitted_model(
    create_model: Callable[..., LinearModel],
    device: torch.device,
    params: Params,
    scaler: Scaler,
    imputer: Imputer | Callable[[], Imputer] | None,
    correction: np.ndarray | None,
) -> LinearModel:
    model = create_model(device=device).set_params(params)
    model.mean, model.scale = scaler
    if imputer is not None:
        model.imputer = imputer if isinstance(imputer, Imputer) else imputer()
    if correction is not None:
        model.coefficient_correction = torch.from_numpy(correction)
    return model


def _get_huber_thresholds(objective: Objective) -> np.ndarray | None:
    """Return the (targets,) thresholds, or None unless the loss is Huber's."""
    if not isinstance(objective.loss, Huber):
        return None
    thresholds = torch.as_tensor(objective.loss.huber_threshold, dtype=torch.float64)
    return np.broadcast_to(thresholds.numpy(force=True).ravel(), objective.target_count)


def _copy_sample(rows: Rows) -> Block:
    """Copy a random sample of `rows`, for plots and for the imputer."""
    row_count = max(MIN_SAMPLE_ROWS, min(MAX_SAMPLE_ROWS, MAX_SAMPLE_BYTES // rows.store.bytes_per_row))
    return copy_sample(rows, row_count)
