"""R², MSE and MAE as a torchmetrics metric with row weights. R2Score has no weights, and fails on large offsets."""

import torch
from torch import Tensor
from torchmetrics import Metric

from torchreg.objective.losses import Loss
from torchreg.objective.scores import ScoreSums


class RegressionScores(Metric):
    """Computes a dictionary of mse, r2, mae and the mean of `loss`, each of shape (targets,)."""

    full_state_update = True
    sums: Tensor
    shift: Tensor  # the first y, which is subtracted from all others to avoid cancellation

    def __init__(self, loss: Loss, target_count: int) -> None:
        super().__init__()
        self.loss = loss
        self.target_count = target_count
        self.add_state("sums", torch.zeros((len(ScoreSums._fields), target_count), dtype=torch.float64))
        self.add_state("shift", torch.zeros(target_count, dtype=torch.float64))

    def update(self, prediction: Tensor, y: Tensor, weight: Tensor | None = None) -> None:
        """`prediction` and `y` have the shape (rows,) or (rows, targets)."""
        prediction, y = (values.double().reshape(len(y), self.target_count) for values in (prediction, y))
        if len(y):
            first = torch.where(y[0].isnan(), prediction[0], y[0])  # one of several targets may be missing
            self.shift = torch.where(ScoreSums(*self.sums).weight > 0, self.shift, first)
            weight = y.new_ones(len(y)) if weight is None else weight.double().flatten()
            sums = ScoreSums.from_predictions(prediction.T, y.T, weight, self.shift[:, None], self.loss)
            self.sums = self.sums + torch.stack(sums)

    def compute(self) -> dict[str, Tensor]:
        # Each process has a different shift. Convert all sums to that of the process with the largest weight.
        sums = ScoreSums(*self.sums.reshape(-1, len(ScoreSums._fields), self.target_count).unbind(1))
        shifts = self.shift.reshape(-1, self.target_count)
        sums = sums.shift_targets(shifts - shifts[sums.weight[:, 0].argmax()])
        return ScoreSums(*(field.sum(0) for field in sums)).compute_scores()
