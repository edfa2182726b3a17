"""The standard errors and intervals of targets with missing cells, which each group of targets has for itself."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from torchreg.errors import InputError
from torchreg.inference.covariance import Covariance
from torchreg.inference.estimates import Estimates
from torchreg.inference.intervals import Intervals, NewRows


class GroupStatistics(NamedTuple):
    """What a fit of one group's targets alone would hold."""

    targets: np.ndarray  # ascending indices
    intervals: Intervals
    estimates: Estimates | None
    unidentified: np.ndarray | None  # as `Terms.unidentified`
    warnings: list[str]
    row_counts: np.ndarray | None = None  # (targets,): replace `estimates.row_count`, if the targets differ in it

    @property
    def covariance(self) -> Covariance | None:
        return self.estimates.covariance if self.estimates else None

    def select_target(self, target: int) -> "GroupStatistics":
        index = int(np.searchsorted(self.targets, target))
        estimates = self.estimates.select_target(index) if self.estimates else None
        if estimates and self.row_counts is not None:
            estimates = replace(estimates, row_count=int(self.row_counts[index]))
        intervals = self.intervals.select_target(index)
        return GroupStatistics(np.array([target]), intervals, estimates, self.unidentified, self.warnings)


@dataclass(frozen=True)
class GroupedIntervals(Intervals):
    """Delegates each target to the last group that contains it. A group without a valid interval gives NaN bounds."""

    groups: list[GroupStatistics] = field(kw_only=True)

    def get_target_statistics(self, target: int) -> GroupStatistics:
        return next(group for group in reversed(self.groups) if target in group.targets).select_target(target)

    def select_target(self, target: int) -> Intervals:
        return self.get_target_statistics(target).intervals

    def validate_request(self, level: float, kind: str) -> None:
        """Raise `InputError` if no group has such an interval."""
        errors = [_find_request_error(group.intervals, level, kind) for group in self.groups]
        if errors[0] and all(errors):
            raise errors[0]

    def uses_calibration(self, kind: str) -> bool:
        return any(group.intervals.uses_calibration(kind) for group in self.groups)

    def compute_offsets(self, covariance: Covariance | None, rows: NewRows, level: float, kind: str) -> np.ndarray:
        offsets = np.empty((2, *rows.point.prediction.shape))
        for group in self.groups:
            if _find_request_error(group.intervals, level, kind):
                offsets[:, group.targets] = np.nan
            else:
                selected = rows.select_targets(group.targets)
                offsets[:, group.targets] = group.intervals.compute_offsets(group.covariance, selected, level, kind)
        return offsets


def _find_request_error(intervals: Intervals, level: float, kind: str) -> InputError | None:
    try:
        intervals.validate_request(level, kind)
    except InputError as error:
        return error
    return None
