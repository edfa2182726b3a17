"""The callback that connects the convergence monitor, variance reduction and Newton refinement to the Trainer."""

import math
from typing import TYPE_CHECKING, Any

from lightning import Callback, LightningModule, Trainer

from torchreg.training.convergence import ConvergenceMonitor
from torchreg.training.newton_refinement import refine_slow_targets, take_finishing_steps
from torchreg.training.optimizer import ProximalSGD
from torchreg.training.preconditioner import uses_dense_hessian
from torchreg.training.schedulers import AveragingLR
from torchreg.training.variance_reduction import add_gradient_correction

if TYPE_CHECKING:
    from torchreg.training.lightning_module import RegressionModule

MAX_VALUE_RATIO = 1e30  # the objective over its initial value, at which a run has diverged unless `is_safeguarded`


def is_end_of_epoch(trainer: Trainer, batch_idx: int) -> bool:
    return is_last_batch(trainer, batch_idx) or trainer.global_step == trainer.max_steps


def is_last_batch(trainer: Trainer, batch_idx: int) -> bool:
    return trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches


class ConvergenceCallback(Callback):
    """Evaluates all rows after each epoch, and sets the next one's parameters, smoothing and preconditioner."""

    def __init__(self, module: "RegressionModule", monitor: ConvergenceMonitor) -> None:
        self._module = module
        self.monitor = monitor

    def on_train_epoch_start(self, *_: Any) -> None:
        module, monitor = self._module, self.monitor
        if certificate := monitor.certificate:
            if uses_dense_hessian(monitor.objective) and certificate.evaluation.hessian is None:
                # The uniform sample's Hessian did not converge in one epoch.
                params = certificate.evaluation.params
                certificate = monitor.accept(monitor.evaluate_with_hessian(params, monitor.smoothing))
            certificate = refine_slow_targets(monitor, certificate)
            module.model.set_params(certificate.evaluation.params)
        module.configure_training(module.settings._replace(smoothing=monitor.smoothing))
        if monitor.config.precondition:
            self.apply_preconditioner(int(min(module.trainer.num_training_batches, monitor.objective.rows.row_count)))

    def on_before_backward(self, *_: Any) -> None:
        """Runs before the backward pass, so that DDP averages the correction together with the gradient."""
        if self.monitor.config.precondition and (certificate := self.monitor.certificate):
            add_gradient_correction(self._module, certificate.evaluation)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.monitor.objective.rows.processes.check_peers()
        if is_end_of_epoch(trainer, batch_idx):  # not in `on_train_epoch_end`, which runs after validation
            self.finish_epoch()

    def apply_preconditioner(self, step_count: int) -> None:
        """Pass the curvature to the optimizer, and restart the averaging schedule for `step_count` steps."""
        monitor, trainer = self.monitor, self._module.trainer
        (optimizer,) = trainer.optimizers
        assert isinstance(optimizer, ProximalSGD)
        optimizer.set_preconditioner(monitor.preconditioner.curvature, monitor.progress.step_scale)
        if isinstance(scheduler := trainer.lr_scheduler_configs[0].scheduler, AveragingLR):
            # A low-rank preconditioner leaves ill-conditioned directions, which need a rate that does not decay.
            decays = uses_dense_hessian(monitor.objective) or monitor.certificate is None
            max_rate = monitor.preconditioner.compute_safe_rate(step_count)
            scheduler.restart(max_rate, step_count // 16 if decays else math.inf)

    def finish_epoch(self) -> None:
        """Evaluate the trained parameters on all rows, and give the module the accepted ones and their metrics."""
        module, monitor, config = self._module, self.monitor, self.monitor.config
        evaluation = monitor.evaluate(module.model.params.map(lambda field: field.detach().clone()), monitor.smoothing)
        if config.is_safeguarded:
            evaluation = monitor.revert_if_worse(evaluation)
        else:
            monitor.validate_not_diverged(evaluation.value, MAX_VALUE_RATIO, monitor.start)
        certificate = monitor.accept_epoch(evaluation)
        if config.is_safeguarded and config.schedule == "auto":
            certificate = take_finishing_steps(monitor, certificate)
        monitor.update_stall_count(certificate)
        module.model.set_params(certificate.evaluation.params)
        module.record_epoch_metrics(monitor.compute_metrics(certificate))
