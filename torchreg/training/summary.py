"""The record of an SGD run, as plain data. Importing this module does not import Lightning."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from torchreg.solvers.base import SolverResult

type StopReason = Literal["tol", "patience", "epochs", "stall", "callback"]
type Metrics = dict[str, float]  # by logged name, such as "train/loss"


class BestEpoch(NamedTuple):
    """The epoch with the lowest validation loss."""

    epoch: int  # starts at 1
    loss: float
    flat_params: Tensor  # from `Params.flatten`
    converged: Tensor  # (targets,)


@dataclass
class TrainingHistory:
    """What a run has recorded so far. The fields are as in `SGDSummary`."""

    epochs: list[Metrics] = field(default_factory=list)
    rate_steps: list[int] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    best: BestEpoch | None = None  # tracked only with the option `patience`


@dataclass(frozen=True)
class SGDSummary:
    epoch_count: int
    batch_size: int
    tol: float  # the largest relative gap that counts as converged
    estimated_gap: float | None  # the largest (J - min J) / min J of any target's objective J
    stopped_by: StopReason
    history: list[Metrics]  # for each epoch: "epoch", "step", its first "lr", and the logged metrics
    rate_steps: list[int]  # the steps at which the learning rate was recorded
    rates: list[float]


@dataclass(frozen=True, kw_only=True)
class SGDResult(SolverResult):
    summary: SGDSummary
