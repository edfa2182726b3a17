"""Split the stored rows into training folds and validation rows."""

import numpy as np

from torchreg.config.options import Options
from torchreg.data.rows import Rows
from torchreg.data.split import Split
from torchreg.data.timeline import Timeline
from torchreg.errors import InputError, format_count
from torchreg.io.labels import Label
from torchreg.io.row_store_builder import StoredRows, make_row_slices
from torchreg.runtime.devices import CPU, get_data_device
from torchreg.runtime.process_group import ProcessGroup

MAX_FOLDS = 100


def make_rows(stored: StoredRows, options: Options, processes: ProcessGroup) -> Rows:
    shows_progress = processes.is_rank_zero and not options.quiet
    return Rows(stored.store, stored.total_row_count, processes=processes, shows_progress=shows_progress)


def split_rows(
    stored: StoredRows, labels: list[Label], options: Options, processes: ProcessGroup, source_label: str
) -> tuple[Rows, Rows | None]:
    """Return the training rows, and the validation rows or None. No group is split, nor a period if ordered."""
    if stored.total_row_count < 2:
        dropped_count = stored.dropped_counts.total()
        suffix = f" after dropping {dropped_count:,} (see --missing)" if dropped_count else ""
        size = format_count(stored.total_row_count, "row")
        raise InputError(f"{source_label} has {size} of data{suffix}. A fit needs at least 2.")
    level_counts = {label.role: label.level_count for label in labels}
    unit_count = level_counts.get("group", stored.total_row_count)
    if "fold" in level_counts and not 2 <= level_counts["fold"] <= MAX_FOLDS:
        raise InputError(f"--fold-id gives {format_count(level_counts['fold'], 'fold')}. Give 2 to {MAX_FOLDS}.")
    rows = make_rows(stored, options, processes)
    unit_name = "group" if "group" in level_counts else "row"
    validation_fraction = options.validation if isinstance(options.validation, float) else 0.0
    fold_count = level_counts.get("fold", options.folds) if options.has_search else 1
    period_ids = None
    if options.split == "ordered" and (timeline := rows.store.timeline) and (validation_fraction or fold_count > 1):
        period_ids = _find_period_ids(rows, timeline, level_counts.get("group"), source_label)
        unit_name, unit_count = "period", len(np.unique(period_ids))
    split = Split(
        unit_count if period_ids is None else stored.total_row_count,
        validation_fraction=validation_fraction,
        ordered=options.split == "ordered",
        fold_count=fold_count,
        seed=options.seed,
        has_user_folds="fold" in level_counts and options.has_search,
        period_ids=period_ids,
        is_permuted=options.split == "permuted",
    )
    if split.is_trivial:
        return rows, None
    may_use_gpu = options.accelerator != "cpu" and processes.size == 1
    rows = rows.with_split(split, get_data_device(rows.store.get_resident_array(rows.store.x)) if may_use_gpu else CPU)
    train = rows.select_parts(range(split.validation_part))
    validation = rows.select_parts([split.validation_part])
    if train.row_count < 2 or not all(rows.select_parts([part]).row_count for part in train.parts):
        if rows.store.fold is not None:
            raise InputError(
                f"A fold of --fold-id has no training rows in {source_label}. Merge it, or use --validation 0."
            )
        raise InputError(
            f"{source_label} has {format_count(unit_count, unit_name)}, too few to split. "
            f"Use --validation 0{' or fewer --folds' if options.has_search else ''}."
        )
    if unit_name == "group" and options.split == "ordered" and not _is_in_row_order(rows, split):
        raise _make_overlap_error(source_label)
    return train, validation if validation.row_count else None


def can_split(stored: StoredRows, labels: list[Label], options: Options, processes: ProcessGroup) -> bool:
    """Whether `split_rows` succeeds. All processes must call this together."""
    try:
        split_rows(stored, labels, options, processes, "")
    except InputError:
        return False
    return True


def _make_overlap_error(source_label: str) -> InputError:
    return InputError(
        f"--split ordered validates on later rows and --group keeps each group on one side, but in {source_label} "
        "the groups overlap in time, so both cannot hold. For a panel, use --cluster without --group."
    )


def _find_period_ids(rows: Rows, timeline: Timeline, group_count: int | None, source_label: str) -> np.ndarray:
    """Return each period's unit id: the index of its middle row in time order. Periods that a group spans share one.

    The first and the last unit get the extreme ids, so that each side of the split has rows.
    """
    counts = timeline.row_counts
    units = np.arange(len(counts))
    if group_count:
        local_spans = np.tile([[len(counts)], [0]], group_count)
        for row_slice in make_row_slices(timeline.periods):
            groups, periods = rows.store.group[row_slice][:, 0], timeline.periods[row_slice][:, 0]
            np.minimum.at(local_spans[0], groups, periods)
            np.maximum.at(local_spans[1], groups, periods)
        spans = np.array(rows.processes.all_gather(local_spans))
        last_spanned = np.append(units, 0)  # by the first period of a group. The extra entry takes groups without rows.
        np.maximum.at(last_spanned, spans[:, 0].min(axis=0), spans[:, 1].max(axis=0))
        units = np.append(0, np.cumsum(np.maximum.accumulate(last_spanned[:-2]) == units[:-1]))
        counts = np.bincount(units, counts).astype(np.int64)
        if counts.max() > max(rows.total_row_count / 2, timeline.row_counts.max()):
            raise _make_overlap_error(source_label)
    unit_ids = counts.cumsum() - (counts + 1) // 2
    unit_ids[[0, -1]] = 0, rows.total_row_count - 1
    return unit_ids[units]


def _is_in_row_order(rows: Rows, split: Split) -> bool:
    """Whether every row of each part comes after all rows of the preceding parts."""
    store = rows.store
    first_indices = np.full(split.validation_part + 1, rows.total_row_count)
    last_indices = np.full(split.validation_part + 1, -1)
    for row_slice in make_row_slices(store.group):
        local_indices = np.arange(row_slice.start, row_slice.stop)
        global_indices = store.to_global_indices(local_indices)
        parts = split.get_unit_parts(store.get_unit_ids(local_indices))
        if store.fold is not None:  # user folds may be in any order, so only the validation rows must come last
            parts = np.where(parts == split.validation_part, parts, 0)
        np.minimum.at(first_indices, parts, global_indices)
        np.maximum.at(last_indices, parts, global_indices)
    all_first, all_last = zip(*rows.processes.all_gather((first_indices, last_indices)), strict=True)
    return bool((np.maximum.accumulate(np.max(all_last, axis=0))[:-1] < np.min(all_first, axis=0)[1:]).all())
