"""Newey and West's (1987) covariance in time order. On sums by period it is Driscoll and Kraay's (1998)."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from torchreg.data.rows import Rows
from torchreg.data.store import FREE_BYTES_PER_INDEX
from torchreg.data.timeline import Timeline
from torchreg.inference.covariance import Covariance
from torchreg.inference.label_sums import LabelReader
from torchreg.inference.sandwich import Sandwich
from torchreg.linalg.dispatch import NativeArray, get_namespace, to_numpy, to_tensor
from torchreg.linalg.group_products import sum_windows
from torchreg.linalg.group_sums import GroupSums, sort_by_group
from torchreg.runtime.devices import fits_in_memory
from torchreg.runtime.transfer import copy_to_device

MAX_SEGMENT_ELEMENTS = 2**21  # of the scores, and of their sums by period, that are held at a time
GPU_SEGMENT_FACTOR = 16  # multiplies that on a GPU that has memory to spare
GPU_SEGMENT_BYTES = 2**32


def estimate_newey_west(classical: Covariance, sandwich: Sandwich, row_count: int, lag_count: int | None) -> Covariance:
    """Return `classical` with Bartlett's kernel over `lag_count` periods, by default Newey and West's (1994) rule.

    Each row is a period if there is no timeline, or if it only confirms the row order.
    """
    rows, timeline = sandwich.objective.rows, sandwich.objective.rows.store.timeline
    if timeline and timeline.is_row_order:
        timeline = None
    period_count = len(timeline.row_counts) if timeline else rows.total_row_count
    has_repeats = period_count < rows.total_row_count
    if lag_count is None:
        lag_count = math.floor(4 * ((period_count if has_repeats else row_count) / 100) ** (2 / 9))

    # The meat is the mean outer product of the score sums over all windows of `window_size` periods.
    window_size = min(lag_count, period_count) + 1
    shape = len(sandwich.fit.mse), len(sandwich.fit.basis)
    workspace_bytes = GPU_SEGMENT_BYTES + FREE_BYTES_PER_INDEX * len(rows.store)
    is_resident = all(rows.processes.all_gather(rows.is_resident and fits_in_memory(workspace_bytes, rows.device)))
    element_count = MAX_SEGMENT_ELEMENTS * (GPU_SEGMENT_FACTOR if is_resident else 1)
    step = max(1, element_count // max(1, math.prod(shape), sandwich.objective.terms.dense_term_count))
    meat, history = sandwich.create_empty_meat(), sandwich.make_zeros(*shape, window_size)
    starts = range(0, period_count + window_size - 1, max(step, window_size))
    get_periods = rows.store.get_periods if timeline else rows.store.to_global_indices
    segments = (
        _sort_segment_rows(rows, get_periods, starts) if is_resident else _find_segment_rows(rows, timeline, starts)
    )
    for start, chunks in zip(starts, segments, strict=True):
        size = min(starts.step, starts.stop - start)
        sums = sandwich.make_zeros(math.prod(shape), size)
        for indices in (chunk[offset : offset + step] for chunk in chunks for offset in range(0, len(chunk), step)):
            scores = sandwich.compute_factors(rows.get_block(indices)).compute_scores().flatten(0, 1)
            codes = copy_to_device(to_tensor(get_periods(indices) - start).long(), scores.device)
            ((first, block_sums),) = GroupSums.from_codes(codes, size, scores).ranges
            sums[:, first : first + block_sums.shape[1]] += block_sums
        rows.processes.all_reduce(to_tensor(sums))
        series = get_namespace(sums).concatenate([history, sums.reshape(*shape, size)], axis=2)
        meat += sandwich.sum_squares(sum_windows(series, window_size))
        history = series[..., -window_size:]
    meat = to_numpy(meat) * (row_count / classical.df / window_size)[:, None, None]
    covariance = replace(classical, meat=meat, lags=(lag_count,) * len(meat))
    if has_repeats:
        return replace(covariance, kind="driscoll-kraay", df=np.minimum(classical.df, period_count - 1))
    return covariance


def _sort_segment_rows(rows: Rows, get_periods: LabelReader, starts: range) -> Iterator[Iterable[NativeArray]]:
    """Return `_find_segment_rows` of resident `rows`, from one sort on their GPU."""
    indices = rows.get_selected_indices()
    order, offsets = sort_by_group(get_periods(indices).long() // starts.step, len(starts))
    return ([chunk] for chunk in indices[order].split(offsets.diff().tolist()))


def _find_segment_rows(rows: Rows, timeline: Timeline | None, starts: range) -> Iterator[Iterable[NativeArray]]:
    """For the segment of periods from each of `starts`, yield bounded chunks of its selected rows' local indices."""

    def find_indices(start: int, row_slice: slice) -> np.ndarray:
        codes = timeline.periods[row_slice][:, 0]  # type: ignore[union-attr]
        return row_slice.start + np.flatnonzero((codes >= start) & (codes < min(start + starts.step, starts.stop)))

    for start in starts:
        if timeline:
            yield map(rows.filter_indices, map(partial(find_indices, start), rows.make_slices(2**22)))
        else:
            global_indices = np.arange(start, min(start + starts.step, starts.stop))
            yield [rows.filter_indices(rows.store.to_local_indices(global_indices))]
