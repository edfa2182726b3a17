"""The user's options for SGD."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class SGDConfig:
    """The fields are the options of the same names. None selects a default, or for `patience` no early stopping."""

    schedule: str = "auto"
    lr: float | None = None
    batch_size: int | Literal["full"] | None = None
    epochs: int | None = None
    tol: float | None = None
    patience: int | None = None
    precondition: bool = True
    seed: int = 0

    @property
    def is_safeguarded(self) -> bool:
        """Whether to revert epochs that increase J, the objective, and to follow slow epochs by Newton steps."""
        return self.precondition and (self.schedule == "auto" or self.lr is None)
