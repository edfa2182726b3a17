"""The order of the rows in time. A period is a distinct time, or a range of times if there are too many of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchreg.runtime.process_group import ProcessGroup


@dataclass(frozen=True, eq=False)
class Timeline:
    """Rows without a time form period 0, before all others."""

    name: str  # of the time column
    periods: Any  # (local rows, 1) int32: each row's period, numbered in ascending time
    row_counts: np.ndarray  # (periods,): in all processes, each at least 1
    undated_count: int  # rows without a time, in all processes
    is_row_order: bool  # whether no time was named, and the rows are sorted by this one, ascending or descending


def find_period_starts(chunks: Iterable[np.ndarray], max_count: int, processes: ProcessGroup) -> np.ndarray:
    """Return the distinct finite times in the `chunks` of all processes, ascending.

    Beyond `max_count`, those with the smallest hashes remain: a uniform sample that does not depend on the row order.
    """

    def merge_times(parts: list[np.ndarray]) -> np.ndarray:
        times = np.sort(np.concatenate(parts))
        times = times[np.isfinite(times) & np.append(True, times[1:] != times[:-1])] + 0.0  # -0.0 becomes 0.0
        if len(times) <= max_count:
            return times
        hashes = times.view(np.uint64)
        for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
            hashes = (hashes ^ hashes >> 32) * multiplier
        return times[hashes < np.partition(hashes, max_count)[max_count]]

    starts = np.empty(0)
    for chunk in chunks:
        starts = merge_times([starts, chunk])
    return merge_times(processes.all_gather(starts))
