"""SGD as a solver: mini-batch proximal SVRG (Xiao and Zhang 2014), preconditioned from a sample, under Lightning."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from lightning import Callback
from lightning.pytorch.loggers import Logger

from torchreg.config.validation import LOSS_NAMES
from torchreg.data.rows import Rows
from torchreg.model.linear import LinearModel
from torchreg.model.links import IDENTITY
from torchreg.model.params import Params
from torchreg.model.scaler import Scaler
from torchreg.objective.missing_targets import ObservedLoss
from torchreg.objective.objective import Objective
from torchreg.solvers.base import Solver
from torchreg.training.batches import SequentialBatches, ShuffledBatches, choose_batch_size, make_loader
from torchreg.training.callbacks.convergence import ConvergenceCallback
from torchreg.training.callbacks.history import HistoryCallback, RunLogger
from torchreg.training.checkpoint_state import read_history, restore_monitor
from torchreg.training.config import SGDConfig
from torchreg.training.convergence import ConvergenceMonitor
from torchreg.training.lightning_module import RegressionModule
from torchreg.training.module_state import TrainingSettings
from torchreg.training.newton_refinement import refine_support
from torchreg.training.summary import SGDResult, SGDSummary, StopReason, TrainingHistory
from torchreg.training.trainer import ProgressBar, run_trainer

DEFAULT_EPOCHS = 1000
COSINE_EPOCHS = 100
MAX_FINAL_VALUE_RATIO = 100  # the final objective over the initial one, at which a run has diverged


class SGDSolver(Solver):
    """Trains `model`, an untrained `LinearModel` of the objective's terms. Only a refit has `initial_params`."""

    def __init__(
        self,
        objective: Objective,
        model: LinearModel,
        config: SGDConfig,
        validation: Rows | None = None,
        run_logger: RunLogger | None = None,
        callbacks: Sequence[Callback] = (),
        loggers: Sequence[Logger] = (),
    ) -> None:
        super().__init__(objective)
        self._model = model
        self._config = config
        self._validation = validation
        self._run_logger = run_logger
        self._callbacks = callbacks
        self._loggers = loggers
        self._max_epochs = config.epochs or (COSINE_EPOCHS if config.schedule == "cosine" else DEFAULT_EPOCHS)

    def solve(self) -> SGDResult:
        result = self._solve_in_penalty_units()
        return replace(result, params=self.objective.reset_unobserved_terms(result.params))

    def _solve_in_penalty_units(self) -> SGDResult:
        objective = replace(self.objective, rows=self.objective.rows.cache_rows())
        if self._config.precondition or objective.standardize:
            return self._run_training(objective)
        # Train on the unscaled terms, and convert the result to coefficients of the standardized ones.
        mean, scale = self.objective.scaler
        objective = replace(objective, scaler_override=Scaler(0 * mean, torch.where(scale.isinf(), scale, 1.0)))
        result = self._run_training(objective.with_rows(objective.rows, objective.moments))
        raw = result.params
        params = Params(raw.coef * scale.nan_to_num(posinf=0), raw.intercept + raw.coef @ mean[:, None], raw.link)
        return replace(result, params=params)

    def _run_training(self, objective: Objective) -> SGDResult:
        objective = objective.with_observed_loss()
        config, rows = self._config, objective.rows
        start = objective.initial_params or objective.fit_null_model()
        if not config.precondition and objective.link == IDENTITY:
            start = start * 0.0  # unpreconditioned SGD starts at zero
        state = self._run_logger.load_checkpoint(rows.device) if self._run_logger else None
        history = read_history(state) if state else TrainingHistory()
        batch_size = choose_batch_size(objective, config, int(history.epochs[0].get("step", 0)) if state else None)
        batches = ShuffledBatches(rows, batch_size, config.seed, get_epoch=lambda: len(history.epochs))

        monitor = ConvergenceMonitor(objective, start, config)
        module = self._build_module(monitor, len(batches))
        if state:
            restore_monitor(state, monitor)
        recorder = HistoryCallback(module, monitor, history, len(batches), self._max_epochs, self._run_logger, state)
        if not recorder.is_finished:
            callbacks: list[Callback] = [ConvergenceCallback(module, monitor), recorder]
            if rows.shows_progress:
                callbacks.append(ProgressBar(history))
            validation = make_loader(SequentialBatches(self._validation.cache_rows())) if self._validation else None
            loaders = make_loader(batches), validation
            run_trainer(module, loaders, rows, self._max_epochs, [*callbacks, *self._callbacks], self._loggers)
            module.to(rows.device)  # Lightning moves it to the CPU, including the terms that `objective` shares
        return self._build_result(monitor, recorder, batch_size)

    def _build_module(self, monitor: ConvergenceMonitor, step_count: int) -> RegressionModule:
        """Return a module at `monitor.start`, configured for epochs of `step_count` steps."""
        config, objective = self._config, monitor.objective
        model = self._model.set_params(monitor.start)
        model.mean, model.scale = objective.scaler
        schedule = config.schedule
        if schedule == "auto" and not config.precondition:
            schedule = "constant" if step_count == 1 else "inverse-time"
        lr = None if schedule == "line-search" else config.lr or _choose_learning_rate(monitor, step_count)
        module = RegressionModule(model, lr=lr, schedule=schedule, **_get_hyperparameters(objective))
        process_count = objective.rows.processes.size
        batch_weight = None  # unpreconditioned SGD takes each batch's mean
        if config.precondition or process_count > 1:
            batch_weight = objective.moments.weight / step_count / process_count
        logs_metrics = bool(self._callbacks or self._loggers)
        module.configure_training(TrainingSettings(objective.loss, objective.penalty, None, batch_weight, logs_metrics))
        return module

    def _build_result(self, monitor: ConvergenceMonitor, recorder: HistoryCallback, batch_size: int) -> SGDResult:
        """Return the best epoch's parameters under `patience`, and otherwise the last accepted ones."""
        objective, certificate = monitor.objective, monitor.certificate
        history, best = recorder.history, recorder.history.best
        restores_best = best is not None and best.epoch < len(history.epochs)
        if best and restores_best:
            evaluation = objective.value_and_grad(monitor.start.unflatten(best.flat_params))
            converged = best.converged
            gap = history.epochs[best.epoch - 1]["train/gap"]
        elif certificate:
            evaluation = refine_support(monitor, certificate)
            converged = certificate.converged
            gap = monitor.estimate_max_gap(certificate)
        else:  # a callback stopped the first epoch
            evaluation = objective.value_and_grad(self._model.params.map(torch.Tensor.detach))
            converged = torch.zeros_like(evaluation.value, dtype=torch.bool)
            gap = math.inf
        monitor.validate_not_diverged(evaluation.value, MAX_FINAL_VALUE_RATIO, evaluation.params)

        stopped_by: StopReason = "stall" if monitor.has_stalled else "callback"
        if converged.all():
            stopped_by = "tol"
        elif restores_best or recorder.is_patience_exceeded:
            stopped_by = "patience"
        elif len(history.epochs) >= self._max_epochs:
            stopped_by = "epochs"
        tolerance = certificate.tolerance if certificate else monitor.tolerance.compute_tolerance(evaluation)
        summary = SGDSummary(
            epoch_count=len(history.epochs),
            batch_size=batch_size,
            tol=self._config.tol or float((tolerance / evaluation.value).nan_to_num(1, 1).clamp(max=1).max()),
            estimated_gap=gap if math.isfinite(gap) else None,
            stopped_by=stopped_by,
            history=history.epochs,
            rate_steps=history.rate_steps,
            rates=history.rates,
        )
        loss = evaluation.loss.numpy(force=True)
        return SGDResult(evaluation.params, loss, converged.numpy(force=True), summary=summary)


def _get_hyperparameters(objective: Objective) -> dict[str, Any]:
    """Return the penalties and loss options that a Lightning checkpoint records, as means over the targets."""
    loss = objective.loss.base if isinstance(objective.loss, ObservedLoss) else objective.loss
    l1, l2 = objective.strengths
    hyperparameters: dict[str, Any] = {"l1": float(l1.mean()), "l2": float(l2.mean())}
    if loss.name in LOSS_NAMES:
        hyperparameters["loss"] = loss.name
    if key := {"quantile": "quantile", "huber": "huber_threshold"}.get(loss.name):
        hyperparameters[key] = float(torch.as_tensor(getattr(loss, key), dtype=torch.float64).mean())
    return hyperparameters


def _choose_learning_rate(monitor: ConvergenceMonitor, step_count: int) -> float:
    """Return the default base rate for epochs of `step_count` steps."""
    safe_rate = monitor.preconditioner.compute_safe_rate(step_count)
    if not monitor.config.precondition:
        return safe_rate / monitor.preconditioner.estimate_max_eigenvalue()
    if monitor.config.schedule == "auto":
        return 1.0  # `AveragingLR` applies the safe rate
    # Without that scheduler's decay, an epoch's rates should sum to a few Newton steps.
    return min(safe_rate, 4 / step_count) * (1 if monitor.objective.is_least_squares else 0.25)
