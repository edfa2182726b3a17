"""Run the requested solvers, compare their solutions, and choose the one to save."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from torchreg.config.options import Options
from torchreg.data.rows import Rows
from torchreg.errors import DivergenceError, ResourceLimitError, TrainingError, format_count
from torchreg.model.linear import LinearModel
from torchreg.model.params import Params
from torchreg.objective.moments import Moments
from torchreg.objective.objective import Objective
from torchreg.objective.tolerance import Tolerance
from torchreg.persistence.run_directory import RunDirectory
from torchreg.pipeline.configs import make_sgd_config
from torchreg.preprocessing.first_pass import TrainingStatistics
from torchreg.results.metrics import Scores, SolverMetrics
from torchreg.runtime.global_state import isolate_imports
from torchreg.selection.search import Selection
from torchreg.solvers.base import HeldOutData, Solver, SolverResult
from torchreg.solvers.identification import Identification
from torchreg.solvers.normal_equations import NormalEquations, is_mse_accurate
from torchreg.training.summary import SGDResult

OBJECTIVE_RTOL = 1e-12  # SGD's objective must be lower than the exact solver's by more than this to be saved


@dataclass(frozen=True)
class Solutions:
    """The dictionaries are keyed by "sgd" and "exact", for the solvers that finished."""

    results: dict[str, SolverResult]
    metrics: dict[str, SolverMetrics]
    saved_solver: str
    warnings: list[str]

    @property
    def saved_params(self) -> Params:
        return self.results[self.saved_solver].params


def make_model_factory(selection: Selection, options: Options) -> Callable[[], LinearModel]:
    """Return a picklable function that creates an untrained model with the selected terms and curve."""
    objective, curve = selection.objective, selection.model.curve
    targets = objective.target_count if objective.target_count > 1 else None
    ceiling = options.ceiling if curve == "logistic" else None
    return partial(
        LinearModel, objective.terms, targets=targets, intercept=options.intercept, curve=curve, ceiling=ceiling
    )


def prepare_sgd(
    selection: Selection,
    options: Options,
    validation: Rows | None = None,
    run_directory: RunDirectory | None = None,
    callbacks: Sequence[Any] = (),
    loggers: Sequence[Any] = (),
) -> Callable[[], Solver]:
    """Return a factory for the SGD solver. Importing Lightning and building the model do not count as its run time."""
    with isolate_imports():
        from torchreg.training.sgd_solver import SGDSolver

    objective = selection.objective
    model = make_model_factory(selection, options)().to(objective.rows.device)
    return partial(SGDSolver, objective, model, make_sgd_config(options), validation, run_directory, callbacks, loggers)


def run_solvers(
    objective: Objective,
    statistics: TrainingStatistics,
    options: Options,
    create_sgd: Callable[[], Solver] | None,
    validation_moments: Moments | None = None,
) -> Solutions:
    """Run the solvers that `options.solver` names. If both run, one may fail. `create_sgd` is None without SGD.

    `validation_moments` of a least-squares objective save the pass that scores each solution.
    """
    plan = statistics.plan
    validation = HeldOutData(statistics.validation, validation_moments) if statistics.validation else None
    results: dict[str, SolverResult] = {}
    metrics: dict[str, SolverMetrics] = {}
    warnings = []
    identification = Identification(objective)
    if options.solver != "sgd":
        try:
            if plan.size_error:
                raise plan.size_error
            results["exact"], metrics["exact"] = _run_solver(
                lambda: plan.create_solver(objective), objective, validation, identification
            )
        except ResourceLimitError as error:
            if create_sgd is None:
                raise
            warnings.append(f"{error.reason} Went on with SGD alone.")
    if create_sgd is None:
        return Solutions(results, metrics, "exact", warnings)

    has_exact = "exact" in results
    try:
        results["sgd"], sgd_metrics = _run_solver(create_sgd, objective, validation, identification)
    except (DivergenceError, ResourceLimitError) as error:
        is_caused_by_option = bool(options.lr if isinstance(error, DivergenceError) else options.batch_size)
        if is_caused_by_option or not has_exact:
            raise
        cause = "SGD diverged at the rate that was chosen for it."
        if isinstance(error, ResourceLimitError):
            cause = error.reason
        return Solutions(results, metrics, "exact", [f"{cause} The exact solution is the saved model."])

    saved_solver = "sgd"
    if has_exact:
        tolerance = Tolerance(objective)
        sgd_metrics = _add_true_gap(sgd_metrics, metrics["exact"].objective, results["sgd"].params, tolerance)
        loss_floor = tolerance.compute_loss_floor(results["exact"].params).numpy(force=True)
        threshold = ((1 - OBJECTIVE_RTOL) * metrics["exact"].objective - loss_floor).sum()
        saved_solver = "sgd" if options.patience or sgd_metrics.objective.sum() < threshold else "exact"
    if not sgd_metrics.converged.all():
        warnings.append(_explain_nonconvergence(sgd_metrics, options, saved_solver, has_exact))
    return Solutions(results, {"sgd": sgd_metrics, **metrics}, saved_solver, warnings)


def _run_solver(
    create_solver: Callable[[], Solver],
    objective: Objective,
    validation: HeldOutData | None,
    identification: Identification,
) -> tuple[SolverResult, SolverMetrics]:
    """Time the solver, its construction included, and score its solution."""
    start_time = time.perf_counter()
    result = create_solver().solve()
    seconds = time.perf_counter() - start_time
    result = identification.resolve(result)
    if objective.loss.name == "mse":  # the training scores follow from the loss, with no pass over the rows
        train_scores = _to_mse_scores(result.loss, objective.moments)
    else:
        train_scores = _compute_scores(result.params, objective, objective.rows)
    return result, SolverMetrics(
        objective=result.compute_objective_value(objective),
        converged=result.converged,
        seconds=seconds,
        train=train_scores,
        validation=_compute_validation_scores(result.params, objective, validation) if validation else None,
        gaps={} if isinstance(result, SGDResult) else result.details,
        sgd=result.summary if isinstance(result, SGDResult) else None,
    )


def _compute_validation_scores(params: Params, objective: Objective, validation: HeldOutData) -> Scores:
    """Use `validation.moments` unless they have missing target cells, or the MSE would be lost to cancellation."""
    if validation.moments and not validation.moments.has_missing_targets:
        equations = NormalEquations.from_moments(validation.moments, objective.scaler, has_intercept=True)
        mse = equations.compute_mse(params.coef, params.intercept)
        if is_mse_accurate(mse, params.coef, equations.yy):
            return _to_mse_scores(mse.numpy(force=True), validation.moments)
    return _compute_scores(params, objective, validation.rows)


def _to_mse_scores(mse: np.ndarray, moments: Moments) -> Scores:
    """Add R² to the (targets,) `mse` on the rows of `moments`."""
    variance = moments.compute_observed_target_moments()[1].numpy(force=True)
    return {"mse": mse, "r2": 1 - mse / np.where(variance > 0, variance, np.nan)}


def _compute_scores(params: Params, objective: Objective, rows: Rows) -> Scores:
    all_scores = objective.compute_scores(params, rows)
    scores = {"mse": all_scores["mse"], "r2": all_scores["r2"]}
    if (loss_name := objective.loss.name) != "mse":
        scores["mae"] = all_scores["mae"]
        scores["pinball" if loss_name == "quantile" else loss_name] = all_scores["loss"]
    return scores


def _add_true_gap(metrics: SolverMetrics, optimum: np.ndarray, params: Params, tolerance: Tolerance) -> SolverMetrics:
    """Return SGD's `metrics` at `params` with the relative gap to `optimum`, the exact solver's (targets,) objective.

    A target whose gap exceeds SGD's `tol` has not converged.
    """
    assert metrics.sgd is not None
    value = tolerance.objective.to_tensor(metrics.objective)
    excess = value - tolerance.objective.to_tensor(optimum)
    gaps = tolerance.compute_relative_gap(excess, value, params).numpy(force=True)
    converged = metrics.converged & (gaps <= metrics.sgd.tol * (1 + 1e-3) + OBJECTIVE_RTOL)
    return replace(metrics, converged=converged, gaps={"gap": float(gaps.max())})


def _explain_nonconvergence(metrics: SolverMetrics, options: Options, saved_solver: str, has_exact: bool) -> str:
    """Return a warning. Raise TrainingError if SGD is the only solver and the user did not stop it."""
    assert metrics.sgd is not None
    message = f"SGD did not converge in {format_count(metrics.sgd.epoch_count, 'epoch')}"
    cause = metrics.sgd.stopped_by
    if saved_solver == "exact":
        return f"{message}, and the exact solution is the saved model. --solver sgd would keep SGD's coefficients."
    if cause == "callback":
        return f"{message}: a callback stopped it."
    if cause == "patience" or (cause == "epochs" and options.epochs):
        return f"{message}: --{cause} stopped it."
    if has_exact:
        return f"{message}."
    raise TrainingError(
        f"{message}. Leave --schedule, --lr and --precondition at their defaults, add a penalty, or set a looser "
        "--tol. With --epochs, the coefficients reached are kept."
    )
