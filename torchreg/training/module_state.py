"""What a `RegressionModule` shares with its optimizer and callbacks."""

from typing import NamedTuple

from torch import Tensor

from torchreg.data.blocks import Block
from torchreg.objective.datafit import Batch
from torchreg.objective.losses import Loss
from torchreg.objective.penalties import Penalty
from torchreg.training.user_batches import SlopeFunction


class TrainingSettings(NamedTuple):
    """What `fit` and the callbacks may change in a `RegressionModule`. A checkpoint does not hold these."""

    loss: Loss
    penalty: Penalty
    smoothing: Tensor | None = None  # (targets, 1), for a nonsmooth loss
    batch_weight: float | None = None  # an average batch's total row weight. None estimates it from the batches
    logs_metrics: bool = True  # Lightning takes milliseconds to log, so `fit` skips that if nothing reads the metrics


class StepState(NamedTuple):
    """The latest `training_step`, for the optimizer and the callbacks."""

    objective: Tensor
    losses: Tensor  # the loss terms in `objective`: weighted sums over the rows, divided by `batch_weight`
    batch_weight: Tensor | float
    weight: Tensor  # (rows,), divided by `batch_weight`
    batch: Batch | None = None  # if the predictions are the model's unchanged output
    block: Block | None = None  # the model's inputs in a user's batch. Its y is 0 unless `is_replayable`
    is_replayable: bool = False  # whether there is a `batch`, and no gradient flows into its inputs
    compute_slopes: SlopeFunction | None = None  # for a line search without `batch`
    has_own_weights: bool = False  # whether the batch is weighted, and `batch_weight` is an estimate
