"""Split targets with missing cells into groups that have the same rows, so that any code can fit each one alone."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from torchreg.data.blocks import TargetIndex
from torchreg.data.lookup_table import LookupTable
from torchreg.data.rows import Rows
from torchreg.data.split import INDEX_CHUNK_ROWS, Split
from torchreg.data.store import RowStore
from torchreg.linalg.dispatch import NativeArray
from torchreg.objective.missing_targets import fill_missing_targets
from torchreg.objective.moments import Moments, compute_moments
from torchreg.objective.objective import Objective

MAX_MASK_CELLS = 2**26  # rows times targets whose missing mask is in memory at a time
MAX_COPIED_CELLS = 2**24  # rows times targets of a group that is not consecutive, and so is copied
MASK_SLICE_CELLS = 2**21  # target cells read at a time
EXCLUDED_PART = 127  # no `Rows` selects this part
MIN_DOWNDATE_ELEMENTS = 2**18  # rows times terms. Below this, moments from the observed rows cost no more
MAX_DOWNDATE_FRACTION = 0.25  # of the rows
MIN_DOWNDATED_VARIANCE_RATIO = 1e-2  # a downdate that leaves less of a term's variance cancels too many digits


class _StoredSplit(Split):
    """The folds of `base`, or a single part if that is None, with a stored part for each local row."""

    def __init__(self, base: Split | None, row_parts: np.ndarray) -> None:
        self._base = base
        self._row_parts = LookupTable(row_parts)
        self.validation_part = base.validation_part if base else 1

    def get_row_parts(self, store: RowStore, indices: NativeArray) -> NativeArray:
        return self._row_parts.take(indices)

    def list_folds(self) -> list[tuple[list[int], int]]:
        return self._base.list_folds() if self._base else []


@dataclass(frozen=True)
class TargetGroup:
    """Targets that lack the same rows. Methods take rows with all targets, as `iter_target_groups` did."""

    targets: TargetIndex
    missing_masks: dict[int, np.ndarray]  # (local rows,), keyed by the id of a store's targets

    def select_rows(self, rows: Rows, missing: bool = False) -> Rows:
        """Return this group's targets on their observed rows, or on their `missing` ones. There may be none."""
        row_parts = np.zeros(len(rows.store), np.int8)
        for chunk in rows.make_slices(INDEX_CHUNK_ROWS):
            if rows.split:
                row_parts[chunk] = rows.split.get_row_parts(rows.store, np.arange(chunk.start, chunk.stop))
        row_parts[self.missing_masks[id(rows.store.y)] != missing] = EXCLUDED_PART
        part_sizes = np.array(rows.processes.all_gather(np.bincount(row_parts, minlength=EXCLUDED_PART + 1)))
        split = _StoredSplit(rows.split, row_parts)
        return replace(rows.select_targets(self.targets), split=split, part_sizes=part_sizes, device_indices={})

    def select_objective(self, objective: Objective) -> Objective:
        """Return the objective of this group's targets alone, with the terms standardized on their observed rows."""
        return self.select_parts(objective, [objective.moments])[0]

    def select_parts(self, objective: Objective, part_moments: Sequence[Moments]) -> tuple[Objective, list[Moments]]:
        """Like `select_objective`, but also restrict `part_moments`: those of all rows, or of each part."""
        rows, terms = self.select_rows(objective.rows), objective.terms
        parts = [moments.select_targets(self.targets).without_missing() for moments in part_moments]
        is_full, by_part = parts[0].is_full, len(parts) > 1
        if missing_count := objective.rows.row_count - rows.row_count:
            is_light = missing_count <= MAX_DOWNDATE_FRACTION * objective.rows.row_count
            compute = partial(compute_moments, terms=terms, full=is_full, by_part=by_part)
            downdated = None
            if is_light and rows.row_count * terms.term_count >= MIN_DOWNDATE_ELEMENTS:
                missing_rows = fill_missing_targets(self.select_rows(objective.rows, missing=True), parts[0].y_shift)
                downdated = _downdate_moments(parts, compute(missing_rows, shifts_from=parts[0]))
            parts = downdated or compute(rows, shifts_from=parts[0] if is_light else None)
        objective = replace(objective, initial_params=None).select_targets(self.targets)
        return objective.with_rows(rows, Moments.merge(parts)), parts


def iter_target_groups(row_sets: Sequence[Rows], target_mask: np.ndarray | None = None) -> Iterator[TargetGroup]:
    """Yield groups that cover the targets in `target_mask` (default: all), and agree on the rows of all `row_sets`."""
    first = row_sets[0]
    target_count = first.store.target_count
    is_selected = np.ones(target_count, bool) if target_mask is None else target_mask
    rows_by_key = {id(rows.store.y): rows for rows in row_sets}
    batch_size = max(1, MAX_MASK_CELLS // first.total_row_count)
    for offset in range(0, target_count, batch_size):
        batch = slice(offset, offset + batch_size)
        if not is_selected[batch].any():
            continue
        masks = {key: _read_missing_mask(rows.select_targets(batch)) for key, rows in rows_by_key.items()}
        labels: dict[bytes, int] = {}
        patterns = np.hstack([np.packbits(mask[is_selected[batch]], axis=1) for mask in masks.values()])
        local_labels = [labels.setdefault(pattern.tobytes(), len(labels)) for pattern in patterns]
        members = defaultdict(list)
        labels_by_target = zip(*first.processes.all_gather(local_labels), strict=True)
        for index, label in zip(np.flatnonzero(is_selected[batch]).tolist(), labels_by_target, strict=True):
            members[label].append(offset + index)
        for indices in members.values():
            group_masks = {key: mask[indices[0] - offset] for key, mask in masks.items()}
            for targets in _split_indices(indices, max(1, MAX_COPIED_CELLS // first.total_row_count)):
                yield TargetGroup(targets, group_masks)


def _split_indices(indices: list[int], max_count: int) -> Iterator[TargetIndex]:
    """Yield one slice if the ascending `indices` are consecutive, and otherwise arrays of at most `max_count`."""
    if indices[-1] - indices[0] < len(indices):
        yield slice(indices[0], indices[-1] + 1)
    else:
        yield from map(np.array, itertools.batched(indices, max_count))


def _read_missing_mask(rows: Rows) -> np.ndarray:
    """Return (targets, local rows) for all rows of the store, selected or not."""
    store = rows.store
    mask = np.empty((store.target_count, len(store)), bool)
    for chunk in rows.make_slices(max(1, MASK_SLICE_CELLS // store.target_count)):
        mask[:, chunk] = store.read_array(store.y, chunk, rows.device).isnan().numpy(force=True).T
    return mask


def _downdate_moments(parts: list[Moments], removed_parts: list[Moments]) -> list[Moments] | None:
    """Subtract each of `removed_parts` from the part that contains its rows. Returns None if that is inaccurate."""
    results = []
    for part, removed in zip(parts, removed_parts, strict=True):
        if removed.weight > part.weight / 2:
            return None
        result = Moments.merge([part, replace(removed, weight=-removed.weight, log_weight_sum=-removed.log_weight_sum)])
        if (result.arrays.x_variance < MIN_DOWNDATED_VARIANCE_RATIO * part.arrays.x_variance).any():
            return None
        results.append(result)
    return results
