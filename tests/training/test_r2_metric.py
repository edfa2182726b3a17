import pytest
import torch
from pytest import approx

from torchreg.objective.losses import SquaredError
from torchreg.training.r2_metric import RegressionScores


@pytest.mark.parametrize(
    ("y", "prediction", "r2"),
    [
        (1e6 + torch.arange(4.0), 1e6 + torch.arange(4.0) + 0.5, 0.8),
        (1e-4 * torch.arange(1.0, 5), 1e-4 * torch.arange(4.0, 0, -1), -3),
    ],
)
def test_r2_for_large_offsets_and_small_targets(y, prediction, r2):
    metric = RegressionScores(SquaredError(), target_count=1)
    for row in range(4):
        metric(prediction[row : row + 1], y[row : row + 1])
    assert float(metric.compute()["r2"]) == approx(r2, rel=1e-6)
