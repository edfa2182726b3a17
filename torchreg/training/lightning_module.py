"""The LightningModule: the objective of a batch, its optimizer and its metrics."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning import Callback
from torch import Tensor, nn

from torchreg.config.validation import (
    FRACTION,
    LOSS_NAMES,
    NON_NEGATIVE_NUMBER,
    POSITIVE_NUMBER,
    SCHEDULES,
    make_choice_type,
    parse_option,
)
from torchreg.data.blocks import Block
from torchreg.errors import InputError, TrainingError, translate_error_flags
from torchreg.model.linear import LinearModel
from torchreg.objective.datafit import Batch, Datafit
from torchreg.objective.losses import Loss, create_loss
from torchreg.objective.penalties import ElasticNet, Penalty
from torchreg.training.backbone import BackboneModule
from torchreg.training.callbacks.convergence import ConvergenceCallback, is_end_of_epoch
from torchreg.training.callbacks.replay import ReplayBuffer
from torchreg.training.model_config import export_model_config, restore_model
from torchreg.training.module_state import StepState, TrainingSettings
from torchreg.training.optimizer import OrthantProjection, ProximalSGD
from torchreg.training.r2_metric import RegressionScores
from torchreg.training.schedulers import BoldDriver, create_scheduler_config, to_scheduler_config
from torchreg.training.summary import Metrics
from torchreg.training.user_batches import UserBatch, linearize_loss, trace_forward

PLAIN_SGD_RATE = 0.01


def _make_penalty_property(name: str) -> Any:
    """Return the property `l1` or `l2`. An assigned value applies to the following steps and checkpoints."""

    def set_value(module: "RegressionModule", value: float) -> None:
        vars(module)[name] = parse_option(name, NON_NEGATIVE_NUMBER, value)
        if "_settings" in vars(module):
            module.hparams[name] = vars(module)[name]
            module.configure_training(module.settings._replace(penalty=module._create_penalty()))

    return property(lambda module: vars(module)[name], set_value)


class RegressionModule(BackboneModule):
    """Minimizes the mean loss of `forward` + l1 * sum |w| + l2 * sum w^2, where w is `model.weight`.

    A batch is (x, y), (x, y, weight) or a dictionary with those keys. With y of shape (sequences, tokens), each token
    is one row.

    It logs `train/batch_loss` per step, `train/loss` and `lr` per epoch, and the `loss`, `mse`, `mae` and `r2`
    under `val/` and `test/`. With no option set, it preconditions its steps and reduces their variance as `fit` does,
    from the batches that it has seen. It then also logs `train/gap`, the estimated relative distance to the minimum.

    Args:
        model: The `LinearModel` to train. Call its `standardize` first.
        l1: The lasso penalty.
        l2: The ridge penalty.
        backbone: Maps x to the model's inputs. If no parameter of it requires a gradient, it stays in evaluation mode.
            Otherwise, without `optimizer`, Adafactor trains it. Pass it to `load_from_checkpoint` too.
        lr: The model's learning rate. Without it, each rate is computed from the data, times the schedule.
        schedule: "auto", "constant", "inverse-time", "bold-driver", "line-search" or "cosine".
        loss: "mse", "mae", "huber" or "quantile".
        quantile: The quantile that the loss "quantile" fits.
        huber_threshold: The residual at which the loss "huber" turns linear.
        optimizer: Maps the parameters to any torch optimizer, such as `partial(torch.optim.Adam, lr=0.01)`.
        lr_scheduler: Maps that optimizer to any torch scheduler. Without `optimizer`, it schedules `torch.optim.SGD`.
    """

    l1 = _make_penalty_property("l1")
    l2 = _make_penalty_property("l2")

    @translate_error_flags()
    def __init__(
        self,
        model: LinearModel | dict[str, Any],
        l1: float = 0.0,
        l2: float = 0.0,
        *,
        backbone: nn.Module | None = None,
        lr: float | None = None,
        schedule: str = "auto",
        loss: str = "mse",
        quantile: float | None = None,
        huber_threshold: float | None = None,
        optimizer: Callable[[Any], torch.optim.Optimizer] | None = None,
        lr_scheduler: Callable[[torch.optim.Optimizer], Any] | None = None,
    ) -> None:
        super().__init__()
        # `load_from_checkpoint` passes the model's config.
        self.model = restore_model(model) if isinstance(model, dict) else model
        self.backbone = backbone
        self._applies_backbone = backbone is not None or not self._is_overridden("forward")
        self.l1, self.l2 = l1, l2
        self.lr = None if lr is None else parse_option("lr", POSITIVE_NUMBER, lr)
        self.schedule = parse_option("schedule", make_choice_type(*SCHEDULES), schedule)
        loss_options = _parse_loss_options(loss, quantile, huber_threshold)
        if sum(map(bool, (lr, optimizer, schedule == "line-search"))) > 1 or (lr_scheduler and schedule != "auto"):
            raise InputError("lr, schedule, optimizer and lr_scheduler would set the rate twice. Leave one out.")
        self._make_optimizer = optimizer
        self._make_scheduler = lr_scheduler
        options = {"l1": self.l1, "l2": self.l2, "lr": self.lr, "schedule": self.schedule, **loss_options}
        self.save_hyperparameters({"model": export_model_config(self.model), **options}, logger=False)

        self._settings = TrainingSettings(create_loss(loss_options["loss"], **loss_options), self._create_penalty())
        self.latest_metrics: Metrics = {}  # in float64, unlike Lightning's `callback_metrics`
        self._epoch_metrics: Metrics = {}
        self._scores: dict[int, RegressionScores] = {}  # for each validation or test DataLoader
        self._objective_sum: Tensor | float = 0.0  # over this epoch's rows, weighted
        self._epoch_weight: Tensor | float = 0.0
        self._weight_sum: Tensor | float = 0.0  # of the weighted rows, halved after each epoch like `_row_count`
        self._row_count = 0.0
        self._callbacks: list[Callback] = []
        self._projection: OrthantProjection | None = None
        self.step_state: StepState | None = None

    def forward(self, x: Any, codes: Tensor | None = None) -> Tensor:
        """Predict (rows,) or (rows, targets) from `x` (rows, inputs) and level indices `codes` (rows, categories)."""
        return self.model(self._apply_backbone(x), codes)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Return the scalar objective of `batch`, summed over the targets."""
        if self._projection:  # an optimizer may evaluate several points within one step
            self._projection.project_weight()
        model, loss = self.model, self.datafit.loss
        linear_batch = block = compute_slopes = None
        is_linear, is_replayable = True, False
        if isinstance(batch, Block):  # from `fit`, whose `forward` is the model's
            x, codes, y, weight = batch.x, batch.codes, batch.targets, batch.weight
        else:
            batch = UserBatch.from_batch(batch, model)
            prediction, inputs, is_linear = trace_forward(lambda: self(*batch.inputs), model)
            prediction, y, weight = batch.align_rows(prediction, model)
            if inputs:
                x, codes = inputs
                if is_linear and weight is not None:  # padding may be NaN, and 1 is valid for any curve
                    x = x.masked_fill(weight[:, None] == 0, 1)
                is_replayable = is_linear and not x.requires_grad
                targets = (y, weight) if is_replayable else (y.new_zeros(len(x), model.target_count or 1), None)
                block = Block(x.detach(), codes, *targets)
            prediction, y = prediction.T, y.T
        has_own_weights = weight is not None and not self._settings.batch_weight
        weight = y.new_ones(y.shape[1]) if weight is None else weight
        batch_weight = self._settings.batch_weight or self._estimate_batch_weight(weight)
        weight = weight / batch_weight
        if is_linear:  # the same predictions, not rounded to the dtype of x
            linear_batch = Batch(model.build_design(x, codes, regresses_levels=False), y, weight)
            prediction = model.predict(linear_batch.design)
        elif self._uses_proximal_sgd and self.lr is None:
            compute_slopes = linearize_loss(loss, prediction, y, weight, model)
        coef = model.params.coef
        # The L1 term has no gradient here if `ProximalSGD` or `OrthantProjection` applies it.
        is_l1_applied = (self._projection or self._uses_proximal_sgd) and model.weight.is_leaf
        losses = loss.value(y, prediction) @ weight
        objective = losses.sum()
        if not (is_linear and self.penalty.is_zero):  # another `forward` may leave `model.weight` without a gradient
            objective = objective + self.penalty.l2_term(coef).sum()
        if not self.penalty.is_smooth:
            objective = objective + self.penalty.l1_term(coef.detach() if is_l1_applied else coef).sum()
        sums = objective.detach(), losses.detach(), batch_weight, weight
        self.step_state = StepState(*sums, linear_batch, block, is_replayable, compute_slopes, has_own_weights)
        return objective

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if isinstance(batch, Block):
            x, codes, y, weight = batch
            prediction = self.model.predict(self.model.build_design(x, codes)).T
        else:
            batch = UserBatch.from_batch(batch, self.model)
            prediction, y, weight = batch.align_rows(self(*batch.inputs), self.model)
        if dataloader_idx not in self._scores:
            self._scores[dataloader_idx] = RegressionScores(self.loss, prediction.shape[1]).to(self.device)
        self._scores[dataloader_idx].update(prediction, y, weight)

    test_step = validation_step

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self(*UserBatch.from_batch(batch, self.model, needs_targets=False).inputs)

    def configure_optimizers(self) -> Any:
        optimizer: torch.optim.Optimizer
        if self._make_optimizer:
            optimizer = self._make_optimizer(self.parameters())
        elif self._make_scheduler:
            optimizer = torch.optim.SGD(self.parameters(), self.lr or PLAIN_SGD_RATE)
        else:
            optimizer = ProximalSGD(self, self.lr)
        if self._make_scheduler:
            return {"optimizer": optimizer, "lr_scheduler": to_scheduler_config(self._make_scheduler(optimizer))}
        schedule = self.schedule
        uses_replay = self._callbacks and not (self.lr or self._is_customized)
        if schedule == "auto" and not (self._is_run_by_fit or self._make_optimizer or uses_replay):
            schedule = "linear" if self.trains_other_parameters or not self._callbacks else "inverse-time"
        return {"optimizer": optimizer, "lr_scheduler": create_scheduler_config(schedule, optimizer, self.trainer)}

    def configure_callbacks(self) -> list[Callback]:
        self._hide_unused_validation_step()
        if not self._is_run_by_fit:
            self._projection = OrthantProjection(self)
            self._callbacks = [ReplayBuffer(self), self._projection]
        return self._callbacks

    def get_other_parameters(self) -> list[nn.Parameter]:
        """Return the parameters other than the coefficients, intercept and link parameter, such as the backbone's."""
        linear_parameters = {self.model.weight, self.model.bias, self.model.link_params}
        return [parameter for parameter in self.parameters() if parameter not in linear_parameters]

    def configure_training(self, settings: TrainingSettings) -> None:
        """Replace `settings` for the following steps."""
        self._settings = settings

    def record_epoch_metrics(self, metrics: Metrics) -> None:
        """Log `metrics`, from a pass over all rows, for the epoch that is ending, instead of its batches' mean loss."""
        self._epoch_metrics = metrics

    @property
    def trains_other_parameters(self) -> bool:
        return any(parameter.requires_grad for parameter in self.get_other_parameters())

    @property
    def settings(self) -> TrainingSettings:
        return self._settings

    @property
    def loss(self) -> Loss:
        return self._settings.loss

    @property
    def penalty(self) -> Penalty:
        return self._settings.penalty

    @property
    def datafit(self) -> Datafit:
        smoothing = self._settings.smoothing
        loss = self.loss if smoothing is None else self.loss.smoothed(smoothing)
        return Datafit(self.model.scaler, self.model.link, loss)

    @property
    def learning_rate(self) -> Tensor | float:
        """The last step's rate: a scalar, or a tensor with a row for each target."""
        optimizer = self.trainer.optimizers[0]
        return optimizer.last_rate if isinstance(optimizer, ProximalSGD) else optimizer.param_groups[0]["lr"]

    def on_train_start(self) -> None:
        super().on_train_start()
        self._settings = self._settings._replace(penalty=replace(self.penalty, device=self.model.weight.device))
        self._weight_sum = self._row_count = 0.0
        self._reset_epoch_totals()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not self._is_run_by_fit:  # under `fit`, callbacks log the steps and evaluate each epoch
            self._record_step(outputs)
        if is_end_of_epoch(self.trainer, batch_idx):
            self._finish_epoch()

    def on_train_end(self) -> None:
        self._settings = self._settings._replace(smoothing=None, batch_weight=None)
        self.step_state = None

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def teardown(self, stage: str) -> None:
        """Remove this module's callbacks, which Lightning would keep for the next module that the Trainer fits."""
        trainer: Any = self.trainer
        trainer.callbacks = [callback for callback in trainer.callbacks if callback not in self._callbacks]
        self._callbacks, self._projection = [], None

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if not isinstance(scheduler, BoldDriver):  # `_finish_epoch` steps it with the epoch's loss
            super().lr_scheduler_step(scheduler, metric)

    @property
    def _is_run_by_fit(self) -> bool:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return any(isinstance(callback, ConvergenceCallback) for callback in callbacks)

    @property
    def _is_customized(self) -> bool:
        """Whether a subclass or a gradient hook changes the problem, so that `ReplayBuffer` would solve another."""
        has_gradient_hook = any(parameter._backward_hooks for parameter in self.model.parameters())
        return has_gradient_hook or self._is_overridden("training_step") or self._is_overridden("configure_optimizers")

    @property
    def _uses_proximal_sgd(self) -> bool:
        return self._trainer is not None and any(isinstance(item, ProximalSGD) for item in self.trainer.optimizers)

    def _create_penalty(self) -> Penalty:
        penalty = ElasticNet(np.array([self.l1]), np.array([self.l2]), np.ones(self.model.terms.term_count))
        return replace(penalty, device=self.model.weight.device)

    def _estimate_batch_weight(self, weight: Tensor) -> Tensor:
        """Return len(weight) times the running mean row weight. `weight.sum()` would cancel a batch's common weight."""
        self._weight_sum, self._row_count = self._weight_sum + weight.sum().detach(), self._row_count + len(weight)
        return (self._weight_sum * (len(weight) / max(1, self._row_count))).clamp(min=1e-300)

    def _is_overridden(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(RegressionModule, name)

    def _record_step(self, outputs: Any) -> None:
        """Log the step's objective, and add it to the epoch's weighted sum."""
        state = self.step_state  # None if a subclass computes its own objective
        target_count = self.model.target_count or 1
        if outputs and "loss" in outputs:
            objective = outputs["loss"] * (self.trainer.accumulate_grad_batches / target_count)
        else:  # manual optimization, or a skipped batch
            objective = state.objective / target_count if state else 0.0
        if self.trainer.loggers:
            self.log("train/batch_loss", objective, rank_zero_only=True)
        weight = state.batch_weight * state.weight.detach().sum() if state else 1.0
        if state:  # its losses were divided by `batch_weight`, not by `weight`
            self._objective_sum = (
                self._objective_sum + (state.batch_weight - weight) * state.losses.sum() / target_count
            )
        self._objective_sum, self._epoch_weight = self._objective_sum + weight * objective, self._epoch_weight + weight

    def _reset_epoch_totals(self) -> None:
        self._epoch_metrics = {}
        self._objective_sum = self._epoch_weight = 0.0
        self._weight_sum, self._row_count = self._weight_sum / 2, self._row_count / 2

    def _finish_epoch(self) -> None:
        if not (metrics := self._epoch_metrics):
            total, weight = (
                float(self.trainer.strategy.reduce(value)) for value in (self._objective_sum, self._epoch_weight)
            )
            metrics = {"train/loss": total / (weight or 1)}
        self._reset_epoch_totals()
        if not math.isfinite(metrics["train/loss"]):
            raise TrainingError(
                "Training diverged. Lower the learning rate, call model.standardize(x) first, or remove any NaN."
            )
        self._log_metrics({**metrics, "lr": float(torch.as_tensor(self.learning_rate, dtype=torch.float64).mean())})
        if isinstance(scheduler := self.lr_schedulers(), BoldDriver):
            scheduler.update_rate(metrics["train/loss"])

    def _log_metrics(self, metrics: Metrics) -> None:
        """Every process has the same `metrics`. Lightning warns unless it reduces them, which `fit` suppresses."""
        self.latest_metrics |= metrics
        if self._settings.logs_metrics:
            is_local = self._is_run_by_fit  # only its first process has the user's callbacks and loggers
            options: dict[str, Any] = {"sync_dist": not is_local, "rank_zero_only": is_local}
            self.log_dict(metrics, on_step=False, on_epoch=True, batch_size=1, add_dataloader_idx=False, **options)

    def _log_scores(self, stage: str) -> None:
        """Log means over the targets. With several DataLoaders, the names get Lightning's usual suffix."""
        scores_by_loader, self._scores = self._scores, {}
        for index, accumulator in scores_by_loader.items():
            scores = accumulator.compute()
            suffix = f"/dataloader_idx_{index}" if len(scores_by_loader) > 1 else ""
            metrics = {f"{stage}/{name}{suffix}": float(values.nanmean()) for name, values in scores.items()}
            if accumulator.target_count > 1:
                metrics[f"{stage}/r2_std{suffix}"] = float(scores["r2"][scores["r2"].isfinite()].std(correction=0))
            self._log_metrics(metrics)


def _parse_loss_options(loss: str, quantile: float | None, huber_threshold: float | None) -> dict[str, Any]:
    """Return the three validated arguments by name."""
    options = {"loss": parse_option("loss", make_choice_type(*LOSS_NAMES), loss)}
    for key, option_type, value, required_loss in (
        ("quantile", FRACTION, quantile, "quantile"),
        ("huber_threshold", POSITIVE_NUMBER, huber_threshold, "huber"),
    ):
        if (value is None) == (options["loss"] == required_loss):
            raise InputError(f"{key} and loss={required_loss!r} go together. Give both or neither.")
        options[key] = None if value is None else parse_option(key, option_type, value)
    return options
