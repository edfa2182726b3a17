"""The callback that logs steps and epochs, saves checkpoints, and stops the run."""

import math
from collections.abc import Sequence
from time import monotonic
from typing import Any, Protocol

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from torchreg.training.callbacks.convergence import is_end_of_epoch
from torchreg.training.checkpoint_state import State, build_state, restore_scheduler
from torchreg.training.convergence import ConvergenceMonitor
from torchreg.training.lightning_module import RegressionModule
from torchreg.training.summary import BestEpoch, Metrics, TrainingHistory

LOGGED_STEPS_PER_EPOCH = 32
LOG_INTERVAL_SECONDS = 1  # after which a step is logged in any case
MAX_RECORDED_RATES = 2000  # for the report


class RunLogger(Protocol):
    """The destination of a run's metrics, checkpoints and standardized `coef` (targets, terms)."""

    def log_metrics(self, metrics: Metrics, step: int) -> None: ...
    def log_coefficients(self, coef: np.ndarray, step: int) -> None: ...
    def save_checkpoint(self, state: State) -> None: ...
    def load_checkpoint(self, device: torch.device) -> State | None: ...


class HistoryCallback(Callback):
    """Appends to `history`. It must follow the `ConvergenceCallback` of `monitor` among the callbacks."""

    def __init__(
        self,
        module: RegressionModule,
        monitor: ConvergenceMonitor,
        history: TrainingHistory,
        steps_per_epoch: int,
        max_epochs: int,
        run_logger: RunLogger | None,
        saved_state: State | None,  # of a resumed run
    ) -> None:
        self.history = history
        self._module = module
        self._monitor = monitor
        self._steps_per_epoch = steps_per_epoch
        self._max_epochs = max_epochs
        self._run_logger = run_logger
        self._saved_state = saved_state
        self._pending_steps: dict[int, tuple[Tensor, Tensor | float]] = {}  # each step's objective and learning rate
        self._last_log_time = monotonic()
        self._epoch_rate = math.nan  # of the epoch's first step
        self._is_epoch_complete = False

    @property
    def is_patience_exceeded(self) -> bool:
        patience, best = self._monitor.config.patience, self.history.best
        return patience is not None and best is not None and len(self.history.epochs) - best.epoch >= patience

    @property
    def is_finished(self) -> bool:
        should_stop = self._monitor.has_converged or self._monitor.has_stalled or self.is_patience_exceeded
        return should_stop or len(self.history.epochs) >= self._max_epochs

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        if self._saved_state:
            restore_scheduler(self._saved_state, trainer.lr_scheduler_configs[0].scheduler)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Values stay on the device for LOG_INTERVAL_SECONDS, so that most steps do not synchronize with it."""
        self._is_epoch_complete = is_end_of_epoch(trainer, batch_idx)
        is_due = monotonic() - self._last_log_time > LOG_INTERVAL_SECONDS
        if is_due or batch_idx % math.ceil(self._steps_per_epoch / LOGGED_STEPS_PER_EPOCH) == 0:
            step = len(self.history.epochs) * self._steps_per_epoch + batch_idx + 1
            self._pending_steps[step] = outputs["loss"], self._module.learning_rate
        if is_due:
            self._flush_steps(trainer)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        self._flush_steps(trainer)
        history, certificate = self.history, self._monitor.certificate
        if not self._is_epoch_complete or certificate is None:
            return  # a callback stopped the epoch early, so its steps are discarded
        epoch = len(history.epochs) + 1
        step = epoch * self._steps_per_epoch
        params = certificate.evaluation.params
        metrics = {name: value for name, value in self._module.latest_metrics.items() if name != "lr"}
        history.epochs.append({"epoch": epoch, "step": step, "lr": self._epoch_rate, **metrics})
        loss = metrics.get("val/loss", math.inf)
        if self._monitor.config.patience and loss < (history.best.loss if history.best else math.inf):
            history.best = BestEpoch(epoch, loss, params.flatten(), certificate.converged)
        if self._run_logger:
            self._run_logger.log_metrics({"epoch": epoch, **metrics}, step)
            self._run_logger.log_coefficients(params.coef.numpy(force=True), step)
            scheduler = trainer.lr_scheduler_configs[0].scheduler
            self._run_logger.save_checkpoint(build_state(self._monitor, history, scheduler))
        trainer.should_stop |= self.is_finished

    def _flush_steps(self, trainer: Trainer) -> None:
        if not self._pending_steps:
            return
        objectives, rates = map(_download_means, zip(*self._pending_steps.values(), strict=True))
        for step, objective, mean_rate in zip(self._pending_steps, objectives, rates, strict=True):
            metrics = {"train/batch_loss": objective / self._monitor.objective.target_count, "lr": mean_rate}
            if (step - 1) % self._steps_per_epoch == 0:
                self._epoch_rate = mean_rate
            if len(self.history.rates) < MAX_RECORDED_RATES:
                self.history.rate_steps.append(step)
                self.history.rates.append(mean_rate)
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step)
            if self._run_logger:
                self._run_logger.log_metrics(metrics, step)
        if monotonic() - self._last_log_time > LOG_INTERVAL_SECONDS:
            for logger in trainer.loggers:
                logger.save()
            self._last_log_time = monotonic()
        self._pending_steps = {}


def _download_means(values: tuple[Any, ...]) -> Sequence[float]:
    """Return the mean of each of `values`, which are all floats or all tensors of one shape."""
    return torch.stack(values).view(len(values), -1).mean(1).tolist() if isinstance(values[0], Tensor) else values
