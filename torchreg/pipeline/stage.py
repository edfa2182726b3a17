"""`Stage`: the outputs of the steps from reading to solving, for one set of training rows."""

from typing import NamedTuple

from torchreg.inference.interval_fitting import SolvedObjective
from torchreg.io.dataset import Dataset
from torchreg.objective.moments import Moments
from torchreg.objective.objective import Objective
from torchreg.pipeline.solve import Solutions
from torchreg.preprocessing.first_pass import TrainingStatistics
from torchreg.selection.search import Selection


class Stage(NamedTuple):
    """A job has a validated stage and a final one, which is the same object unless the model is refitted.

    The two may differ in their levels, terms and imputer, so parameters apply only to their own stage's `objective`.
    """

    dataset: Dataset
    statistics: TrainingStatistics
    selection: Selection
    solutions: Solutions
    validation_moments: Moments | None = None  # if they were computed for the scores

    @property
    def objective(self) -> Objective:
        return self.selection.objective

    @property
    def solved(self) -> SolvedObjective:
        solutions = self.solutions
        return SolvedObjective(self.objective, self.statistics, solutions.saved_params, solutions.results.get("exact"))
