"""What is measured on a solver's solution: its objective, scores and run time."""

import math
from dataclasses import dataclass, replace

import numpy as np

from torchreg.training.summary import SGDSummary

type Scores = dict[str, np.ndarray]  # "mse" and "r2"; for another loss also "mae", and "pinball" or "huber"


@dataclass(frozen=True)
class SolverMetrics:
    """Arrays have one entry for each target. For the unsaved solver of a loaded run, they hold only the mean."""

    objective: np.ndarray
    converged: np.ndarray
    seconds: float
    train: Scores
    validation: Scores | None
    # The worst target's distance from the optimum: an exact solver's "duality_gap" or "estimated_gap", or SGD's
    # relative "gap" to the exact solution.
    gaps: dict[str, float]
    sgd: SGDSummary | None = None

    def select_target(self, index: int) -> "SolverMetrics":
        target_slice = slice(index, index + 1)
        return replace(
            self,
            objective=self.objective[target_slice],
            converged=self.converged[target_slice],
            train={name: values[target_slice] for name, values in self.train.items()},
            validation=self.validation and {name: values[target_slice] for name, values in self.validation.items()},
        )

    def drop_scores(self) -> "SolverMetrics":
        """A copy with NaN for every value that depends on the parameters."""
        missing = np.full(len(self.objective), np.nan)
        return replace(
            self,
            objective=missing,
            converged=np.zeros_like(self.converged),
            train=dict.fromkeys(self.train, missing),
            validation=self.validation and dict.fromkeys(self.validation, missing),
            gaps=dict.fromkeys(self.gaps, math.nan),
            sgd=None if self.sgd is None else replace(self.sgd, estimated_gap=None),
        )


def average_scores(scores: Scores) -> dict[str, float]:
    """Each score's mean over the targets. NaN, as for the R² of a constant target, is skipped."""
    defined_scores = {name: values[~np.isnan(values)] for name, values in scores.items()}
    return {name: float(values.mean()) if len(values) else math.nan for name, values in defined_scores.items()}
