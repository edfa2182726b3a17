"""Losses of a target and its prediction. To add one, subclass `Loss` and list it in `LOSSES`.

Methods are elementwise on tensors that broadcast to (fits, rows). Derivatives are with respect to the prediction.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchreg.data.blocks import TargetIndex

TAIL_CURVATURE = 0.1  # the Newton weight just outside the quadratic region, relative to that inside


@dataclass(frozen=True)
class Loss(ABC):
    """Convex in the prediction, and 0 at `perfect_prediction`. A subclass must define `value`, `grad` and `hess`."""

    name: ClassVar[str]
    is_smooth: ClassVar[bool] = True  # False if the loss has a kink, which `smoothed` must remove

    @abstractmethod
    def value(self, y: Tensor, prediction: Tensor) -> Tensor: ...

    @abstractmethod
    def grad(self, y: Tensor, prediction: Tensor) -> Tensor: ...

    @abstractmethod
    def hess(self, y: Tensor, prediction: Tensor) -> Tensor: ...

    def perfect_prediction(self, y: Tensor) -> Tensor:
        """Return `y` on the scale of the predictions, such as log(y) for a loss of log counts."""
        return y

    def compute_newton_weight(self, y: Tensor, prediction: Tensor) -> Tensor:
        """Return the second derivative that a Newton step assumes."""
        return self.hess(y, prediction)

    def smoothed(self, smoothing: Tensor) -> "Loss":
        """Return a smooth loss that converges to this one as `smoothing` (fits, 1) goes to 0."""
        return self

    def compute_smoothing_gap(self, y: Tensor, prediction: Tensor) -> Tensor | None:
        """For a smoothed loss, return each row's term in the original loss's duality gap. Otherwise return None."""
        return None

    def compute_initial_smoothing(self, residual_size: Tensor) -> Tensor:
        """Return the smoothing whose quadratic region covers residuals of magnitude `residual_size`."""
        return torch.zeros_like(residual_size)

    def estimate_best_constant(self, y: Tensor, mean: Tensor) -> Tensor:
        """Return a constant prediction (targets, 1), given a sample `y` of the targets and their overall `mean`."""
        return self.perfect_prediction(mean)

    def select_targets(self, targets: TargetIndex) -> "Loss":
        return self


@dataclass(frozen=True)
class SquaredError(Loss):
    """(y - prediction)^2"""

    name = "mse"

    def value(self, y: Tensor, prediction: Tensor) -> Tensor:
        return (prediction - y).square()

    def grad(self, y: Tensor, prediction: Tensor) -> Tensor:
        return 2 * (prediction - y)

    def hess(self, y: Tensor, prediction: Tensor) -> Tensor:
        return torch.full_like(prediction, 2.0)


@dataclass(frozen=True)
class Smoothed(Loss):
    """The Moreau envelope of a kink: a parabola of curvature 1 / `smoothing`, with tails of slopes `lower` and `upper`.

    It approximates the same function at `target_smoothing`.
    """

    lower: Any  # this field and the next two are floats, or tensors of shape (fits, 1)
    upper: Any
    smoothing: Any
    target_smoothing: float = 0.0
    tail_cutoff: float = math.inf  # the Newton weight is 0 beyond this many half-widths of the quadratic region

    def value(self, y: Tensor, prediction: Tensor) -> Tensor:
        error = prediction - y
        slope = self._compute_slope(error.detach())  # the value is stationary in the slope
        return slope * (error - slope * (self.smoothing / 2))

    def grad(self, y: Tensor, prediction: Tensor) -> Tensor:
        return self._compute_slope(prediction - y)

    def hess(self, y: Tensor, prediction: Tensor) -> Tensor:
        return (self._compute_distance(y, prediction) <= 1).to(prediction.dtype) / self.smoothing

    def compute_newton_weight(self, y: Tensor, prediction: Tensor) -> Tensor:
        """The tails get a weight that decays with the squared distance, which keeps Hessians invertible."""
        distance = self._compute_distance(y, prediction)
        weight = distance.pow(-2).mul_(TAIL_CURVATURE).masked_fill_(distance > self.tail_cutoff, 0)
        return weight.masked_fill_(distance <= 1, 1).div_(self.smoothing)

    def compute_smoothing_gap(self, y: Tensor, prediction: Tensor) -> Tensor:
        """Return each row's duality gap term for `target_smoothing`. It is exactly 0 in the tails, for any residual."""
        slope = self._compute_slope(error := prediction - y)
        target_slope = (error / (self.target_smoothing or 1e-300)).clamp(self.lower, self.upper)
        if not self.target_smoothing:
            return (target_slope - slope) * error
        return (target_slope - slope) * (error - (target_slope + slope) * (self.target_smoothing / 2))

    def _compute_slope(self, error: Tensor) -> Tensor:
        return (error / self.smoothing).clamp(self.lower, self.upper)

    def _compute_distance(self, y: Tensor, prediction: Tensor) -> Tensor:
        """Return the residual's magnitude in units such that the quadratic region ends at 1 on both sides."""
        error = (prediction - y) / self.smoothing
        return torch.maximum(error / self.lower, error / self.upper)


@dataclass(frozen=True)
class Quantile(Loss):
    """The pinball loss: q * r for a positive residual r = y - prediction, and (q - 1) * r for a negative one."""

    quantile: float
    name = "quantile"
    is_smooth = False

    @property
    def slopes(self) -> tuple[float, float]:
        """The derivatives for a prediction below `y` and for one above it."""
        return -self.quantile, 1 - self.quantile

    def value(self, y: Tensor, prediction: Tensor) -> Tensor:
        return self.grad(y, prediction).detach() * (prediction - y)

    def grad(self, y: Tensor, prediction: Tensor) -> Tensor:
        return (prediction - y).sign().clamp(*self.slopes)

    def hess(self, y: Tensor, prediction: Tensor) -> Tensor:
        return torch.zeros_like(prediction)

    def smoothed(self, smoothing: Tensor) -> Loss:
        return Smoothed(*self.slopes, smoothing)

    def compute_initial_smoothing(self, residual_size: Tensor) -> Tensor:
        lower, upper = self.slopes
        return 2 * residual_size / (upper - lower)

    def estimate_best_constant(self, y: Tensor, mean: Tensor) -> Tensor:
        return y.quantile(0.5, dim=1, keepdim=True)  # an extreme quantile of a small sample may be an outlier


@dataclass(frozen=True)
class AbsoluteError(Quantile):
    """|y - prediction|"""

    quantile: float = 0.5
    name = "mae"

    @property
    def slopes(self) -> tuple[float, float]:
        return -1.0, 1.0


@dataclass(frozen=True)
class Huber(Loss):
    """r^2 / 2 for a residual r up to the threshold d, and d * (|r| - d / 2) beyond it."""

    huber_threshold: Any  # a float, or a tensor of shape (targets, 1)
    name = "huber"

    def value(self, y: Tensor, prediction: Tensor) -> Tensor:
        return self._with_smoothing(1.0).value(y, prediction)

    def grad(self, y: Tensor, prediction: Tensor) -> Tensor:
        return self._with_smoothing(1.0).grad(y, prediction)

    def hess(self, y: Tensor, prediction: Tensor) -> Tensor:
        return self._with_smoothing(1.0).hess(y, prediction)

    def smoothed(self, smoothing: Tensor) -> Loss:
        """Widen the quadratic region, because few residuals of a poor fit are within the threshold."""
        return self._with_smoothing(smoothing.clamp(min=1))

    def compute_initial_smoothing(self, residual_size: Tensor) -> Tensor:
        return residual_size / self.huber_threshold

    def estimate_best_constant(self, y: Tensor, mean: Tensor) -> Tensor:
        return AbsoluteError().estimate_best_constant(y, mean)

    def select_targets(self, targets: TargetIndex) -> Loss:
        return Huber(self.huber_threshold[targets]) if isinstance(self.huber_threshold, Tensor) else self

    def _with_smoothing(self, smoothing: Tensor | float) -> Smoothed:
        return Smoothed(-self.huber_threshold, self.huber_threshold, smoothing, target_smoothing=1.0)


LOSSES: dict[str, Any] = {loss.name: loss for loss in (SquaredError, AbsoluteError, Huber, Quantile)}


def create_loss(name: str, **settings: Any) -> Loss:
    """Instantiate `LOSSES[name]`, ignoring the `settings` that are None or are not among its fields."""
    field_names = {field.name for field in fields(LOSSES[name])}
    return LOSSES[name](**{key: value for key, value in settings.items() if key in field_names and value is not None})
