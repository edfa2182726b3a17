"""One of the models that a search compares, with the data that scores it."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import NamedTuple

from torchreg.data.rows import Rows
from torchreg.linalg.dispatch import stack_arrays, to_numpy
from torchreg.objective.missing_targets import fill_missing_targets
from torchreg.objective.moments import MomentArrays, Moments
from torchreg.objective.objective import Objective
from torchreg.runtime.devices import CPU

MAX_HOST_SEARCH_TERMS = 512  # up to this size, one target's search is cheaper on the host than its kernel launches


class ModelSpec(NamedTuple):
    curve: str
    degree: int


class Candidate(NamedTuple):
    """One model for a batch of targets."""

    model: ModelSpec
    objective: Objective
    part_moments: list[Moments]  # of each part of the training rows
    validation: Rows | None
    target_names: Sequence[str]

    def select_targets(self, targets: slice) -> "Candidate":
        part_moments = [moments.select_targets(targets) for moments in self.part_moments]
        validation = None if self.validation is None else self.validation.select_targets(targets)
        objective = self.objective.select_targets(targets)
        return Candidate(self.model, objective, part_moments, validation, self.target_names[targets])

    def with_filled_targets(self) -> "Candidate":
        part_moments = [moments.without_missing() for moments in self.part_moments]
        validation = self.validation and fill_missing_targets(self.validation, self.objective.moments.y_shift)
        return self._replace(
            objective=self.objective.with_filled_targets(), part_moments=part_moments, validation=validation
        )

    def download_small_moments(self) -> "Candidate":
        """Move the moments to the host, if they are small and cross-validation needs no pass over the rows."""
        objective, penalty, parts = self.objective, self.objective.penalty, self.part_moments
        is_small = objective.target_count == 1 and objective.terms.term_count <= MAX_HOST_SEARCH_TERMS
        if objective.rows.device == CPU or not (is_small and objective.is_least_squares and objective.moments.is_full):
            return self
        has_regression = any(group.regression.predictors is not None for group, _ in objective.terms.categories)
        is_supported = penalty.is_smooth or penalty.supports_coordinate_descent
        if has_regression or objective.has_missing_targets or not is_supported:
            return self
        names = [field.name for field in fields(MomentArrays) if field.name != "missing_fraction"]
        stacks = [to_numpy(stack_arrays([getattr(part.arrays, name) for part in parts])) for name in names]
        parts = [replace(part, arrays=MomentArrays(*arrays)) for part, *arrays in zip(parts, *stacks, strict=True)]
        objective = replace(objective, moments=Moments.merge(parts), penalty=replace(penalty, device=CPU))
        return self._replace(objective=objective, part_moments=parts)
