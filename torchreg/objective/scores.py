"""Weighted scores that accumulate over batches and processes, and stay accurate for any offset or scale of y."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchreg.objective.losses import Loss

CONSTANT_TARGET_RTOL = 1e-14  # R² is NaN if the variance is below this fraction of the shifted target's mean square


class ScoreSums(NamedTuple):
    """Weighted sums over rows, each of shape (targets,). `y` and `yy` are those of y - shift."""

    weight: Tensor
    y: Tensor
    yy: Tensor
    squared_error: Tensor
    absolute_error: Tensor
    loss: Tensor

    @classmethod
    def from_predictions(cls, prediction: Tensor, y: Tensor, weight: Tensor, shift: Tensor, loss: Loss) -> "ScoreSums":
        """`prediction` and `y` are (targets, rows). `shift` (targets, 1) is near y, and the same for all batches.

        With several targets, a NaN in `y` is a missing cell, which has no weight.
        """
        residual = y - prediction
        shifted = y - shift
        summands = shifted, shifted.square(), residual.square(), residual.abs(), loss.value(y, prediction)
        if len(y) == 1 or (y.is_cpu and not y.sum().isnan()):  # on a GPU, this check would synchronize
            return cls(weight.sum().expand(len(y)), *(summand @ weight for summand in summands))
        is_observed = ~y.isnan()
        return cls(*(torch.where(is_observed, summand, 0) @ weight for summand in (torch.ones_like(y), *summands)))

    def shift_targets(self, change: Tensor) -> "ScoreSums":
        """Return the sums for y + change."""
        return self._replace(y=self.y + self.weight * change, yy=self.yy + change * (2 * self.y + self.weight * change))

    def compute_scores(self) -> dict[str, Tensor]:
        """Return "mse", "r2", "mae" and "loss", each of shape (targets,)."""
        mse = self.squared_error / self.weight
        mean_square = self.yy / self.weight
        variance = mean_square - (self.y / self.weight) ** 2
        r2 = torch.where(variance > CONSTANT_TARGET_RTOL * mean_square, 1 - mse / variance, torch.nan)
        return {"mse": mse, "r2": r2, "mae": self.absolute_error / self.weight, "loss": self.loss / self.weight}
