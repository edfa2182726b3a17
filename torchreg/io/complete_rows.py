"""The rule of `--missing auto`, and a copy of the rows that have no missing cell."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchreg.config.options import Options
from torchreg.data.blocks import Block
from torchreg.data.rows import Rows
from torchreg.data.sampling import sample_block
from torchreg.data.storage import DiskArray, Spool
from torchreg.data.store import RowStore
from torchreg.errors import format_names
from torchreg.formula.factors import Factor
from torchreg.formula.parser import Formula
from torchreg.io.columns import RowOrigin
from torchreg.io.encoded_batch import EncodedBatch
from torchreg.io.half_spool import create_spool
from torchreg.io.labels import Label
from torchreg.io.readers.matrix import to_host_array
from torchreg.io.row_store_builder import make_row_slices, remap_codes
from torchreg.io.schema import MISSING_LEVEL, Schema
from torchreg.runtime.devices import fits_in_memory
from torchreg.runtime.process_group import ProcessGroup

BLOCK_BYTES = 2**25
MAX_DROPPED_SAMPLE_ROWS = 500
MIN_ROWS_PER_TERM = 20  # so many complete rows are enough, even if they are not half of all rows


class MissingCounts(NamedTuple):
    """Counts that add up over blocks."""

    by_column: np.ndarray  # cells that make a row incomplete: of each numeric input, then of each category
    target_row_counts: np.ndarray  # (2, targets): the complete rows that have each target, and all rows that have it
    complete_level_counts: list[np.ndarray]  # for each category, the complete rows of each level

    def format_reason(self, schema: Schema, lists_levels: bool) -> str:
        """Return the words that follow "Dropped 5 rows" in a warning."""
        names = zip([*schema.numeric_names, *schema.levels], self.by_column, strict=True)
        columns = format_names(list(dict.fromkeys(name for name, count in names if count)))
        reason = f"with missing cells in {columns}. --missing fill keeps them, but can bias the fit"
        lost_levels = [
            f"{name}[{levels[code]}]"
            for (name, levels), counts in zip(schema.levels.items(), self.complete_level_counts, strict=True)
            for code in np.flatnonzero(counts == 0)
            if levels[code] != MISSING_LEVEL
        ]
        if not (lost_levels and lists_levels):
            return reason
        return f"{reason}. No row is left for {format_names(lost_levels, 5)}, which prediction treats as unseen"


class DroppedSample(NamedTuple):
    """Some rows that --missing auto dropped, the same in every process."""

    x: np.ndarray
    levels: dict[str, list[str | None]]  # each category's level in each row, None where it is missing
    y: np.ndarray
    weight: np.ndarray | None

    def to_batch(self, schema: Schema) -> EncodedBatch:
        """Encode the rows as new data for a model of `schema`."""
        codes = np.empty((len(self.y), len(schema.levels)), np.int32)
        is_missing = np.zeros(codes.shape, bool)
        for index, (name, code_by_level) in enumerate(schema.level_codes.items()):
            codes[:, index] = [code_by_level.get(level or "", -1) for level in self.levels[name]]
            is_missing[:, index] = [level is None for level in self.levels[name]]
        batch = EncodedBatch(RowOrigin("the dropped rows", range(len(self.y))), self.x, None, self.y, self.weight)
        return replace(batch, codes=codes, missing_code_mask=is_missing) if schema.levels else batch


def sample_dropped_rows(rows: Rows, schema: Schema, missing_codes: dict[int, int]) -> DroppedSample:
    """Return up to `MAX_DROPPED_SAMPLE_ROWS` incomplete rows. All processes must call this together."""
    block = sample_block(rows, 10 * MAX_DROPPED_SAMPLE_ROWS)
    indices = np.flatnonzero(_find_missing_cells(block, missing_codes).any(1))
    indices = indices[:: 1 + len(indices) // MAX_DROPPED_SAMPLE_ROWS]
    levels = {}
    for index, (name, names) in enumerate(schema.levels.items()):
        codes = to_host_array(block.codes)[indices, index].tolist()
        levels[name] = [None if code == missing_codes.get(index) else names[code] for code in codes]
    weight = None if block.weight is None else to_host_array(block.weight)[indices]
    return DroppedSample(to_host_array(block.x)[indices], levels, to_host_array(block.y)[indices], weight)


def find_missing_codes(rows: Rows, schema: Schema) -> dict[int, int]:
    """Map the index of each category that is missing in some `rows`, but not in most, to its `MISSING_LEVEL` code."""
    codes = {index: len(names) - 1 for index, names in enumerate(schema.levels.values()) if names[-1] == MISSING_LEVEL}
    if not codes:
        return {}
    counts = rows.reduce(lambda block: _find_missing_levels(block, codes).sum(0))
    return {index: code for index, code in codes.items() if 0 < 2 * counts[index] <= rows.row_count}


def count_missing_cells(rows: Rows, schema: Schema, missing_codes: dict[int, int]) -> MissingCounts:
    """`missing_codes` comes from `find_missing_codes`."""

    def count_block(block: Block) -> MissingCounts:
        is_missing = _find_missing_cells(block, missing_codes)
        is_complete = ~is_missing.any(1)
        columns = () if block.codes is None else to_host_array(block.codes)[is_complete].T
        pairs = zip(columns, schema.levels.values(), strict=True)
        level_counts = [np.bincount(codes, minlength=len(levels)) for codes, levels in pairs]
        has_target = ~np.isnan(to_host_array(block.targets))
        target_row_counts = np.array([has_target[:, is_complete].sum(1), has_target.sum(1)])
        return MissingCounts(is_missing.sum(0), target_row_counts, level_counts)

    return rows.with_block_size_hint(result_bytes=8 * sum(map(len, schema.levels.values()))).reduce(count_block)


def has_enough_rows(complete_row_count: int, row_count: int, term_count: int) -> bool:
    """Whether `--missing auto` uses the complete rows. It never gives up the last residual degree of freedom."""
    if complete_row_count <= term_count + 1 < row_count or complete_row_count < 2:
        return False
    return complete_row_count >= min(row_count / 2, MIN_ROWS_PER_TERM * term_count)


def count_listed_terms(schema: Schema, formula: Formula | None, options: Options) -> int:
    """Count the terms without the intercept, reference levels and absorbed levels. A searched degree counts as 1."""
    contrast_counts = {name: len(levels) - 1 - (levels[-1] == MISSING_LEVEL) for name, levels in schema.levels.items()}
    if formula is None:
        input_count, max_degree = len(schema.numeric_names), 1 if options.degree == "auto" else options.degree
        product_count = math.comb(input_count + max_degree, input_count) - 1
        if options.interaction_only:
            product_count = sum(math.comb(input_count, degree + 1) for degree in range(min(max_degree, input_count)))
        return product_count + sum(contrast_counts.values())

    def count_columns(factor: Factor) -> int:
        name = factor.expression.name if factor.expression.operation == "column" else ""
        if factor.kind in ("poly", "bs"):
            return factor.parameter
        if name in contrast_counts and (factor.kind == "C" or name not in schema.numeric_names):
            return contrast_counts[name]
        return schema.vector_lengths.get(name, 1)

    return sum(math.prod(map(count_columns, term)) for term in formula.terms if term)


def copy_complete_rows(
    rows: Rows, missing_codes: dict[int, int], source: RowStore, filled_targets: Sequence[int] = ()
) -> Rows:
    """Return those of `rows` that are complete, without a split. All processes must call this together.

    Their values come from `source`, which has the rows of `rows.store` in the same order. An incomplete row
    that has one of the `filled_targets` is kept too, with NaN for all other targets.
    """
    store, source = rows.store, source.slice_local_rows()
    is_in_memory = not isinstance(source.x, DiskArray) and fits_in_memory(2 * len(store) * store.bytes_per_row)

    memory_limit = math.inf if is_in_memory else None
    mask_spool, target_spool = Spool(memory_limit), Spool(memory_limit)
    segment_sizes = np.zeros(len(store.segment_starts), np.int64)
    for row_slice in rows.make_slices(max(1, BLOCK_BYTES // store.bytes_per_row)):
        block = store.get_block(row_slice)
        is_complete = ~_find_missing_cells(block, missing_codes).any(1)
        indices = rows.filter_indices(np.arange(row_slice.start, row_slice.stop)) - row_slice.start
        is_selected = np.bincount(indices, minlength=len(is_complete)).astype(bool)
        y = to_host_array(source.y[row_slice])  # in the stored dtype
        if filled_targets:
            y = np.where(is_complete[:, None] | np.isin(np.arange(y.shape[1]), filled_targets), y, np.nan)
        is_selected &= ~np.isnan(y).all(1) if filled_targets else is_complete
        mask_spool.append(is_selected)
        target_spool.append(y[is_selected])
        segments = np.searchsorted(store.segment_starts, np.flatnonzero(is_selected) + row_slice.start, "right") - 1
        segment_sizes += np.bincount(segments, minlength=len(segment_sizes))
    row_mask = mask_spool.finish()

    def copy_array(array: Any) -> Any:
        if array is None:
            return None
        spool = create_spool(array[:0] if array is source.x else None, memory_limit)
        for row_slice in make_row_slices(array):
            spool.append(to_host_array(array[row_slice])[row_mask[row_slice]])
        return spool.finish()

    all_starts, all_sizes = np.hstack(rows.processes.all_gather(np.stack([store.segment_global_starts, segment_sizes])))
    order = all_starts.argsort()
    offsets = np.append(0, all_sizes[order].cumsum())
    copy = replace(
        source,
        **{name: copy_array(getattr(source, name)) for name in ("x", "codes", "weight", "group", "cluster", "fold")},
        y=target_spool.finish(),
        segment_starts=segment_sizes.cumsum() - segment_sizes,
        segment_global_starts=offsets[np.searchsorted(all_starts[order], store.segment_global_starts)],
        device_copies={},
    )
    if timeline := store.timeline:
        periods, counts = _renumber_codes(copy_array(timeline.periods), len(timeline.row_counts), rows.processes)
        undated_count = int(counts[0]) if timeline.undated_count else 0
        timeline = replace(timeline, periods=periods, row_counts=counts[counts > 0], undated_count=undated_count)
        copy = replace(copy, timeline=timeline)
    return Rows(copy, int(offsets[-1]), processes=rows.processes, shows_progress=rows.shows_progress)


def renumber_labels(rows: Rows, labels: list[Label]) -> tuple[Rows, list[Label]]:
    """Remove the groups and folds that have no rows, so that a split gets no empty part."""
    new_labels = []
    for label in labels:
        if label.role in ("group", "fold"):
            codes, counts = _renumber_codes(getattr(rows.store, label.role), label.level_count, rows.processes)
            rows = replace(rows, store=replace(rows.store, **{label.role: codes}))
            label = replace(label, level_count=int(np.count_nonzero(counts)))
        new_labels.append(label)
    return rows, new_labels


def _renumber_codes(codes: Any, level_count: int, processes: ProcessGroup) -> tuple[Any, np.ndarray]:
    """Return `codes` (rows, 1) without gaps, and the row count in all processes of each of the old codes."""
    local_counts = sum(np.bincount(codes[rows][:, 0], minlength=level_count) for rows in make_row_slices(codes))
    counts = np.sum(processes.all_gather(local_counts), axis=0)
    return remap_codes(codes, {0: np.cumsum(counts > 0, dtype=np.int32) - 1}), counts


def _find_missing_cells(block: Block, missing_codes: dict[int, int]) -> np.ndarray:
    """Return the (rows, numeric inputs + categories) mask of the cells that make a row incomplete."""
    assert isinstance(block.x, Tensor)
    is_missing = np.isnan(to_host_array(block.x))
    return is_missing if block.codes is None else np.hstack([is_missing, _find_missing_levels(block, missing_codes)])


def _find_missing_levels(block: Block, missing_codes: dict[int, int]) -> np.ndarray:
    codes = to_host_array(block.codes)
    return codes == np.array([missing_codes.get(index, -2) for index in range(codes.shape[1])])  # no code is -2
