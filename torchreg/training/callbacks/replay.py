"""Preconditioning and variance reduction in the user's Trainer, from a buffer of the batches seen so far."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from torchreg.data.blocks import Block
from torchreg.data.rows import Rows
from torchreg.data.store import RowStore
from torchreg.errors import InputError
from torchreg.objective.losses import SquaredError
from torchreg.objective.moments import compute_moments
from torchreg.objective.objective import Objective
from torchreg.runtime.process_group import ProcessGroup
from torchreg.training.callbacks.convergence import ConvergenceCallback, is_end_of_epoch, is_last_batch
from torchreg.training.config import SGDConfig
from torchreg.training.convergence import ConvergenceMonitor
from torchreg.training.newton_refinement import minimize_objective, refine_support
from torchreg.training.optimizer import ProximalSGD
from torchreg.training.preconditioner import Preconditioner, uses_dense_hessian
from torchreg.training.schedulers import AveragingLR

if TYPE_CHECKING:
    from torchreg.training.lightning_module import RegressionModule

BUFFER_BYTES = 2**28
# Refitting n rows of an unchanged distribution lowers their objective by at most 2 * chi2(terms) * variance / dof,
# with dof = n - terms. A decrease above (DRIFT_FACTOR * terms + DRIFT_MARGIN) * variance / dof is drift.
DRIFT_FACTOR = 3
DRIFT_MARGIN = 30


class ReplayBuffer(Callback):
    """Runs a `ConvergenceCallback` on the model's buffered inputs, so that the DataLoader is never read an extra time.

    The buffer holds the latest epoch. If the rows differ between epochs but their distribution does not, as under
    augmentation, it holds the later half of those epochs. If one epoch overflows it, that epoch's first batches give
    a preconditioner, and a decaying learning rate averages out the gradient noise until the distribution changes.

    It acts only under `ProximalSGD` with `AveragingLR`, and until other code changes the model's parameters.
    If the steps are not `StepState.is_replayable`, the buffered inputs give only a preconditioner.
    """

    def __init__(self, module: "RegressionModule") -> None:
        self._module = module
        self._is_centered = False  # whether this callback has set the model's `mean`
        self._expected_params: Tensor | None = None  # as the optimizer or this callback last set them
        self._is_disabled = False
        self._reset_state()

    def _reset_state(self) -> None:
        self._convergence: ConvergenceCallback | None = None
        self._epochs: list[list[Block]] = []  # the buffered ones
        self._epoch_count = 0  # since the distribution changed
        self._blocks: list[Block] | None = None  # of this epoch. None if it is not being buffered
        self._checksums: Tensor | None = None  # of the previous epoch's rows in all processes, sorted
        self._is_repeating = True  # whether the last epoch had the rows of the one before
        self._capacity = 0  # in batches, so that all processes fill at the same step

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        if not (schedulers and isinstance(schedulers[0], AveragingLR)):
            return
        if isinstance(schedulers[0].optimizer, ProximalSGD):
            self._scheduler, self._optimizer = schedulers[0], schedulers[0].optimizer
            if self._expected_params is None:
                self._optimizer.register_step_post_hook(self._record_params)
            self._detect_external_update(trainer)
            if self._convergence and self._convergence.monitor.objective.penalty is not self._module.penalty:
                self._use_line_search(trainer)  # `l1` or `l2` was assigned
            self._blocks, self._is_replayable = None if self._is_disabled else [], True
            self._epoch_start = self._module.model.params.map(lambda field: field.detach().clone())
            reload_interval = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
            self._is_reloaded = reload_interval > 0 and trainer.current_epoch % reload_interval == 0
            if self._convergence:
                self._convergence.on_train_epoch_start()
            self._record_params()

    def on_before_backward(self, trainer: Trainer, *_: Any) -> None:
        self._detect_external_update(trainer)
        state = self._module.step_state
        if self._blocks is not None and not (state and state.is_replayable and self._is_replayable):
            self._use_line_search(trainer)
        elif self._convergence and self._is_repeating and not self._is_reloaded:
            self._convergence.on_before_backward()

    @torch.no_grad()
    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._detect_external_update(trainer)
        state = self._module.step_state
        if self._blocks is None or not (state and (block := state.block)):
            return
        processes = ProcessGroup(trainer.global_rank, trainer.world_size)
        # Copied, because a DataLoader may reuse its tensors. NumPy has no bfloat16.
        x = torch.as_tensor(block.x)
        block = block._replace(x=x.to(torch.promote_types(x.dtype, torch.float32)))
        self._blocks.append(Block._make(part.clone() if isinstance(part, Tensor) else part for part in block))
        if not self._capacity:
            batch_bytes = 8 * max(1, len(block.y)) * (block.x.shape[1] + block.y.shape[1])
            self._capacity = min(processes.all_gather(max(2, BUFFER_BYTES // batch_bytes)))
        is_epoch_end, is_full = is_end_of_epoch(trainer, batch_idx), len(self._blocks) >= self._capacity
        if not self._is_replayable and (is_epoch_end or is_full):
            self._precondition_line_search(self._blocks, processes)
        elif is_epoch_end:
            self._update_buffer(self._blocks, processes, is_last_batch(trainer, batch_idx)).finish_epoch()
        elif is_full:
            self._release_buffer(self._blocks, processes)
        self._record_params()

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        self._detect_external_update(trainer)
        # Batches after the last `finish_epoch` may come from other data, so their steps are kept.
        if self._convergence and (certificate := self._convergence.monitor.certificate) and not self._blocks:
            self._module.model.set_params(refine_support(self._convergence.monitor, certificate).params)
        if self._is_centered:
            self._set_model_mean(torch.zeros_like(self._module.model.mean))
        self._is_centered = False
        self._reset_state()

    def _record_params(self, *_: Any) -> None:
        self._expected_params = self._module.model.params.flatten().detach().clone()

    def _detect_external_update(self, trainer: Trainer) -> None:
        """Stop buffering if a hook has changed or frozen a parameter, which the solvers would overwrite."""
        if self._expected_params is not None and not self._is_disabled:
            model = self._module.model
            is_trainable = model.weight.requires_grad and (model.bias.requires_grad or not model.intercept)
            is_unchanged = torch.allclose(model.params.flatten(), self._expected_params, 0, 0, equal_nan=True)
            self._is_disabled = not (is_trainable and is_unchanged)
        if self._is_disabled:
            self._use_line_search(trainer)
            self._optimizer.set_preconditioner(None, 1.0)  # a projection does not commute with a preconditioner
            self._blocks = None

    def _use_line_search(self, trainer: Trainer) -> None:
        """Take line-search steps with a decaying rate, because buffered rows cannot reproduce the loss."""
        self._convergence, self._epochs, self._checksums, self._is_replayable = None, [], None, False
        self._module.configure_training(self._module.settings._replace(smoothing=None, batch_weight=None))
        self._optimizer.uses_line_search = True
        factor = 1 / max(1, trainer.current_epoch)
        if self._module.trains_other_parameters and 0 < (step_count := trainer.estimated_stepping_batches) < math.inf:
            factor = max(0.0, 1 - trainer.global_step / step_count)
        self._scheduler.restart(factor, math.inf)

    @torch.no_grad()
    def _precondition_line_search(self, blocks: list[Block], processes: ProcessGroup) -> None:
        """Give the optimizer the least-squares Hessian of `blocks`, and stop buffering for this epoch."""
        blocks = [Block(torch.as_tensor(block.x).nan_to_num(), block.codes, block.y, None) for block in blocks]
        objective = replace(
            _build_objective(self._module, RowStore.from_blocks(blocks), processes), loss=SquaredError()
        )
        params = self._module.model.params
        preconditioner = Preconditioner.from_sample(objective, params, torch.zeros_like(params.intercept), seed=0)
        self._optimizer.set_preconditioner(preconditioner.curvature, 1.0)
        self._reset_state()

    def _update_buffer(self, blocks: list[Block], processes: ProcessGroup, is_complete: bool) -> ConvergenceCallback:
        """Return the callback for the buffered rows after an epoch of `blocks`, which `max_steps` may have cut."""
        local_checksums = torch.cat([_compute_row_checksums(block) for block in blocks]).cpu()
        previous, checksums = self._checksums, torch.cat(processes.all_gather(local_checksums)).sort().values
        self._checksums, self._blocks = checksums, []
        was_static = is_complete and self._is_repeating  # any change of static data replaces it
        if previous is not None:
            is_repeat = torch.equal(checksums, previous) if is_complete else bool(torch.isin(checksums, previous).all())
            self._is_repeating = is_repeat
            if self._convergence and is_repeat and (len(self._epochs) == 1 or not is_complete):
                return self._convergence
        monitor, has_drifted = self._fit_blocks(blocks, processes)
        if has_drifted or was_static or self._is_repeating or not self._convergence:
            self._epochs, self._epoch_count = [blocks], 1
        elif is_complete:
            self._epoch_count += 1
            kept_count = min(self._epoch_count // 2 + 1, self._capacity // len(blocks))
            self._epochs = [*self._epochs, blocks][-kept_count:]
            blocks = [block for epoch in self._epochs for block in epoch]
            monitor, _ = self._fit_blocks(blocks, processes)
        else:  # part of an epoch would count some rows twice
            return self._convergence
        self._convergence = self._adopt_solution(monitor, len(blocks), processes)
        return self._convergence

    def _release_buffer(self, blocks: list[Block], processes: ProcessGroup) -> None:
        """Stop buffering for this epoch. If the distribution is new, restart the average from the fit to `blocks`."""
        monitor, has_drifted = self._fit_blocks(blocks, processes)
        if has_drifted or self._convergence or self._optimizer.uses_line_search:
            self._adopt_solution(monitor, len(blocks), processes).apply_preconditioner(len(blocks))
            if uses_dense_hessian(monitor.objective):
                self._scheduler.restart(self._scheduler.limit, -len(blocks))
        self._reset_state()

    def _fit_blocks(self, blocks: list[Block], processes: ProcessGroup) -> tuple[ConvergenceMonitor, bool]:
        """Minimize the objective of `blocks`. Also return whether they differ from earlier data by more than noise."""
        objective = _build_objective(self._module, RowStore.from_blocks(blocks), processes)
        model = self._module.model
        if model.intercept and not self._is_centered and not model.mean.any():
            # Without `standardize`, a term whose mean far exceeds its spread would make the Hessian singular.
            self._is_centered = True
            self._set_model_mean(objective.moments.compute_scaler(True).mean)
            objective = replace(objective, scaler_override=model.scaler)
        constant, previous_value = objective.fit_null_model(), objective.value_and_grad(self._epoch_start).value
        start = self._epoch_start.where(previous_value < objective.value_and_grad(constant).value, constant)
        monitor = ConvergenceMonitor(objective, start, SGDConfig())
        decrease = previous_value - minimize_objective(monitor).evaluation.value
        # With about as many rows as terms, the residuals do not measure the noise, so use those of the buffered rows.
        variance = _estimate_variance(monitor)
        if variance is None and self._convergence:
            variance = _estimate_variance(self._convergence.monitor)
        if self._is_reloaded or variance is None:
            return monitor, self._is_reloaded
        row_count, term_count = objective.rows.row_count, objective.terms.term_count
        threshold = variance * (DRIFT_FACTOR * term_count + DRIFT_MARGIN) / max(row_count - term_count, row_count / 4)
        return monitor, bool((decrease > threshold).any())

    @torch.no_grad()
    def _set_model_mean(self, mean: Tensor) -> None:
        """Replace the model's `mean`, and shift the intercepts so that predictions and penalties do not change."""
        model = self._module.model
        mean = mean.to(model.mean.dtype)
        shift = (mean.double() - model.mean) / model.scale
        model.bias.add_(model.params.coef @ shift)
        self._epoch_start.intercept.add_(self._epoch_start.coef @ shift[:, None])
        model.mean = mean

    def _adopt_solution(
        self, monitor: ConvergenceMonitor, batch_count: int, processes: ProcessGroup
    ) -> ConvergenceCallback:
        """Give the module `monitor`'s parameters, and the mean weight of its `batch_count` batches."""
        module = self._module
        assert monitor.certificate
        module.model.set_params(monitor.certificate.evaluation.params)
        batch_weight = monitor.objective.moments.weight / batch_count / processes.size
        module.configure_training(module.settings._replace(batch_weight=batch_weight))
        self._optimizer.uses_line_search = False
        return ConvergenceCallback(module, monitor)


def _build_objective(module: "RegressionModule", store: RowStore, processes: ProcessGroup) -> Objective:
    model = module.model
    store = replace(store, x=model.imputer(store.x, store.codes))
    if not all(processes.all_gather(bool(store.x.isfinite().all() and store.y.isfinite().all()))):
        raise InputError("A batch contains a NaN or an infinity. Impute or drop it, or use torchreg.fit, which does.")
    if not all(processes.all_gather(store.weight is None or bool((store.weight >= 0).all()))):
        raise InputError("A batch contains a weight that is negative or NaN. Weights must be 0 or more.")
    rows = Rows.from_shards(store, processes, model.weight.device)
    (moments,) = compute_moments(rows, model.terms, full=False)
    loss, penalty = module.loss, module.penalty
    return Objective(
        rows, model.terms, moments, loss, penalty, model.link, model.intercept, scaler_override=model.scaler
    )


def _estimate_variance(monitor: ConvergenceMonitor) -> Tensor | None:
    """Return the minimum objective times rows / (rows - terms), or None if that factor exceeds 4."""
    assert monitor.certificate
    fraction = 1 - monitor.objective.terms.term_count / monitor.objective.rows.row_count
    return monitor.certificate.evaluation.value / fraction if fraction >= 1 / 4 else None


def _compute_row_checksums(block: Block) -> Tensor:
    """Return an int64 hash of each row's bit patterns, which unlike a float sum is the same in any batch."""
    bits = torch.column_stack([part.double() for part in block if isinstance(part, Tensor)]).view(torch.int64)
    return ((bits ^ (bits >> 32)) * torch.arange(1, 2 * bits.shape[1], 2, device=bits.device)).sum(1)
