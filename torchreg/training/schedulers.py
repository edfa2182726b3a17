"""The learning-rate schedulers, and their Lightning configurations.

torch saves a scheduler's attributes by name, so those names are part of the checkpoint format.
"""

import math
from typing import Any

from lightning import Trainer
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

PER_STEP_SCHEDULERS = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
DEFAULT_COSINE_EPOCHS = 1000  # for a Trainer without a limit


class BoldDriver(LRScheduler):
    """Multiplies the rate by 0.5 after an epoch whose loss rose, and by 1.01 after any other."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.factor = 1.0
        self.previous = math.inf  # the previous epoch's loss
        super().__init__(optimizer)

    def update_rate(self, loss: float) -> None:
        """Step the schedule with the epoch's `loss`, which must cover all training rows to be comparable."""
        self.factor *= 1.01 if loss <= self.previous else 0.5
        self.previous = loss
        self.step()

    def get_lr(self) -> list:
        return [self.factor * rate for rate in self.base_lrs]


class AveragingLR(LRScheduler):
    """Factors 1, 1/2, 1/3, ... from each `restart`, and 1 before the first.

    Under an exact preconditioner, the iterate is then the mean of the batches' minimizers.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.limit = 1.0  # the largest factor
        self.decay_start = math.inf
        super().__init__(optimizer)

    def restart(self, max_factor: float, burn_in_steps: float) -> None:
        """Cap the factor at `max_factor`, and start its decay after `burn_in_steps`."""
        self.limit = max_factor
        self.decay_start = self.last_epoch + burn_in_steps
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def get_lr(self) -> list:
        factor = min(self.limit, 1 / max(1, self.last_epoch + 1 - self.decay_start))
        return [rate * factor for rate in self.base_lrs]


def create_scheduler_config(schedule: str, optimizer: Optimizer, trainer: Trainer) -> dict[str, Any]:
    """Return Lightning's configuration for a `--schedule`. A cosine spans `trainer`'s `max_steps` or `max_epochs`."""
    match schedule:
        case "auto":
            return {"scheduler": AveragingLR(optimizer), "interval": "step"}
        case "bold-driver":
            return {"scheduler": BoldDriver(optimizer)}
        case "cosine" if trainer.max_steps > 0 and (step_count := int(trainer.estimated_stepping_batches)):
            return {"scheduler": lr_scheduler.CosineAnnealingLR(optimizer, step_count), "interval": "step"}
        case "cosine":
            epoch_count = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else DEFAULT_COSINE_EPOCHS
            return {"scheduler": lr_scheduler.CosineAnnealingLR(optimizer, epoch_count)}
        case "linear" if 0 < (total_steps := trainer.estimated_stepping_batches) < math.inf:
            scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: max(0.0, 1 - step / total_steps))
            return {"scheduler": scheduler, "interval": "step"}
        case "inverse-time" | "linear":
            return {"scheduler": lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (epoch + 1))}
    return {"scheduler": lr_scheduler.LambdaLR(optimizer, lambda epoch: 1.0)}


def to_scheduler_config(scheduler: LRScheduler | dict[str, Any]) -> dict[str, Any]:
    """Return Lightning's configuration for any torch scheduler. A dictionary is returned unchanged."""
    if isinstance(scheduler, dict):
        return scheduler
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return {"scheduler": scheduler, "monitor": "train/loss"}
    return {"scheduler": scheduler, "interval": "step" if isinstance(scheduler, PER_STEP_SCHEDULERS) else "epoch"}
