"""Find the time label, and move the codes of all labels into the `RowStore`."""

import sys
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from torchreg.config.options import Options
from torchreg.data.timeline import Timeline, find_period_starts
from torchreg.errors import InputError, format_count, format_names
from torchreg.io.columns import resolve_columns
from torchreg.io.inputs import Inputs
from torchreg.io.labels import LABEL_ROLES, Label, to_row_values
from torchreg.io.readers.matrix import MatrixSource, to_host_array
from torchreg.io.readers.sources import Source, open_source
from torchreg.io.row_store_builder import StoredRows, make_row_slices, map_rows, remap_codes
from torchreg.io.schema import Schema
from torchreg.io.splitting import can_split
from torchreg.runtime.process_group import ProcessGroup

MAX_PERIODS = 2**18  # bounds the memory for timestamps. Newey-West's lags count rows, so it keeps every time.
NO_TIME = "none"  # as --time, selects the row order
PERIOD_NAMES = {"year", "quarter", "month", "week", "day", "period"}


def find_time_labels(inputs: Inputs, options: Options, source: Source, schema: Schema) -> tuple[list[Label], list[str]]:
    """Return at most one label, and warnings. It is the user's, a date column, a date index, or a period column."""
    if inputs.time is not None:
        return [_make_array_label(inputs.time, options)], []
    is_ordered = options.split == "ordered"
    if options.time == NO_TIME and NO_TIME not in source.names:
        return [], []
    names = resolve_columns([options.time] if options.time else [], source.names, source.label, source.hint)
    problems: list[str] = []
    labels = [_make_column_label(source, name, schema, options) for name in names]
    uses_time = is_ordered or (options.has_inference and options.covariance != "none")
    if uses_time and not (names or isinstance(source, MatrixSource)):
        from torchreg.io.time_column import find_date_labels  # imports polars

        labels, problems = find_date_labels(source, schema, options)
    if not labels and type(index := getattr(inputs.data, "index", None)).__name__ in ("DatetimeIndex", "PeriodIndex"):
        labels = [_make_array_label(index, options)]
    if not (names or is_ordered) and options.has_inference and options.covariance == "auto" and options.lags is None:
        # The time then only decides where to test for dependence, so a likely one is better than none.
        periods = (name for name in source.names if _is_period_column(source, name, schema))
        labels = labels[:1] or [_make_column_label(source, name, schema, options) for name in islice(periods, 1)]
    if len(labels) == 1:
        return [replace(labels[0], is_default=not names)], []
    warnings = [f"Kept the row order. In {problem}" for problem in problems]
    if labels:
        dates = format_names([label.name for label in labels])
        warnings = [f"Kept the row order, although {dates} hold dates. To order by one, name it with --time."]
    return [], warnings if is_ordered else []


def _make_column_label(source: Source, name: str, schema: Schema, options: Options) -> Label:
    if isinstance(source, MatrixSource):
        return Label("time", name, True, _to_times(source.get_column(name)[:]))
    from torchreg.io.time_column import make_time_label  # imports polars

    return make_time_label(source, name, schema, options)


def _is_period_column(source: Source, name: str, schema: Schema) -> bool:
    """Whether `name` is in `PERIOD_NAMES`, is no target, and has evenly spaced numbers in its first rows."""
    if name.lower() not in PERIOD_NAMES or name in schema.target_columns:
        return False
    if isinstance(source, MatrixSource):
        values = _to_times(source.get_column(name)[:])
    else:
        from torchreg.io.time_column import parse_head_numbers  # imports polars

        values = parse_head_numbers(source, name)
    steps = np.diff(np.sort(values.ravel()))
    return bool(len(steps) and steps[0] > 0 and (steps == steps[0]).all())


def store_labels(
    stored: StoredRows, labels: list[Label], mappings: list[Any], options: Options, processes: ProcessGroup
) -> tuple[StoredRows, list[str]]:
    """Move `stored.label_codes` to the store's group, cluster, fold and timeline. Also return warnings.

    Its leading columns are the `labels` without codes, whose `mappings` give the codes that all processes share.
    """
    column_order = sorted(labels, key=lambda label: label.codes is not None)
    label_codes, timeline = stored.label_codes, None
    warnings: list[str] = []
    if labels[-1].role == "time":
        column = column_order.index(labels[-1])
        timeline, warnings = _build_timeline(stored, column, labels[-1], options, processes)
        if len(labels) > 1:  # the times made every column float64
            is_code = np.arange(len(labels)) != column
            label_codes = map_rows(label_codes, lambda block: np.where(is_code, block, 0).astype(np.int32))
    mapping_by_column = dict(enumerate(mappings))
    codes = {}
    for role in LABEL_ROLES:
        if columns := [column_order.index(label) for label in labels if label.role == role]:
            codes[role] = remap_codes(label_codes, {column: mapping_by_column.get(column) for column in columns})
    codes.setdefault("cluster", codes.get("group"))
    stored = stored._replace(store=replace(stored.store, timeline=timeline, **codes), label_codes=None)
    if (
        timeline
        and labels[-1].is_default
        and options.split == "ordered"
        and not can_split(stored, labels, options, processes)
    ):
        warning = f"Kept the row order: {timeline.name!r} has too few dates for the split, or its groups overlap."
        return stored._replace(store=replace(stored.store, timeline=None)), [warning]
    return stored, warnings


def _build_timeline(
    stored: StoredRows, column: int, label: Label, options: Options, processes: ProcessGroup
) -> tuple[Timeline | None, list[str]]:
    """Number the times in `column` of `stored.label_codes`. A default time that cannot order the rows gives None."""
    values, store, total_count = stored.label_codes, stored.store, stored.total_row_count
    chunks = (values[rows][:, column] for rows in make_row_slices(values))
    is_newey_west = options.covariance == "hac" or options.lags is not None
    starts = find_period_starts(chunks, sys.maxsize if is_newey_west else MAX_PERIODS, processes)

    def find_periods(block: np.ndarray) -> np.ndarray:
        times = block[:, column : column + 1]
        return np.where(np.isfinite(times), starts.searchsorted(times, "right").clip(1), 0).astype(np.int32)

    periods = map_rows(values, find_periods)
    local_counts = np.zeros(1 + len(starts), np.int64)
    segment_ends = []  # the global start, first period, last period, and whether the periods rise and fall
    for rows in store.split_segments(2**22):
        segment = periods[rows][:, 0]
        np.add.at(local_counts, segment, 1)
        steps = np.diff(segment)
        global_start = store.to_global_indices(np.array([rows.start]))[0]
        segment_ends.append((global_start, segment[0], segment[-1], (steps > 0).any(), (steps < 0).any()))
    counts = sum(processes.all_gather(local_counts), np.zeros(1, np.int64)) if starts.size else np.array([total_count])
    undated_count = int(counts[0])
    if label.is_default and (len(starts) < 2 or 2 * undated_count > total_count):
        return None, []
    if len(starts) < 2:
        raise InputError(f"--time needs at least two different dates or numbers, but {label.name!r} has {len(starts)}.")
    ends = np.array(sorted(end for ends in processes.all_gather(segment_ends) for end in ends))
    steps = ends[1:, 1] - ends[:-1, 2]
    rises, falls = ends[:, 3].any() or (steps > 0).any(), ends[:, 4].any() or (steps < 0).any()
    if not undated_count:
        periods, counts = map_rows(periods, lambda block: block - 1), counts[1:]
    warnings = []
    if falls and label.is_default and options.split == "ordered":
        warnings.append(f"Ordered the rows by {label.name!r}. --time none keeps the row order.")
    if undated_count and (not label.is_default or options.split == "ordered"):
        warnings.append(f"Ordered {format_count(undated_count, 'row')} with no time in {label.name!r} before the rest.")
    return Timeline(label.name, periods, counts, undated_count, label.is_default and not (rises and falls)), warnings


def _make_array_label(argument: Any, options: Options) -> Label:
    values = to_row_values(argument, "time")
    if values.dtype.kind not in "iufbmM":  # text, date objects and ordered categories are parsed as a table's column
        from torchreg.io.time_column import make_time_label  # imports polars

        table: Any = open_source({"time": argument if hasattr(argument, "iloc") else values}, options)
        parse: Any = make_time_label(table, "time", Schema([]), options).parse
        values = np.concatenate([np.empty(0), *map(parse, table.iter_batches(["time"]))])
    return Label("time", str(getattr(argument, "name", None) or "time"), False, _to_times(values))


def _to_times(values: Any) -> np.ndarray:
    values = to_host_array(values)
    return np.where(values != values, np.nan, values.astype(np.float64))
