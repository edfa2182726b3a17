"""Labels assign rows to groups, clusters, folds and times. Only a time may also be an implicit input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchreg.config.options import Options
from torchreg.errors import InputError
from torchreg.io.columns import IN_MEMORY_LABEL, RowOrigin, resolve_columns
from torchreg.io.inputs import Inputs
from torchreg.io.readers.matrix import to_host_array
from torchreg.io.readers.sources import Source

LABEL_ROLES = ("group", "cluster", "fold")
RUN_SAMPLE_ROWS = 1024
MIN_RUN_LENGTH = 4  # from this mean length in that sample, only the first value of each run is factorized


@dataclass(eq=False)
class Label:
    role: str  # one of LABEL_ROLES, or "time", whose codes are the float64 times
    name: str
    is_column: bool  # whether `name` is a column of the data; otherwise the label was passed as an array
    codes: np.ndarray | None = None  # (rows,); None for a column that is encoded with the other columns
    level_count: int = 0
    is_default: bool = False  # of a time that the user did not name
    parse: Callable[[Any], np.ndarray] | None = None  # reads the times from a `Batch`, unless they are a numeric input

    def validate_complete(self, is_missing: np.ndarray, origin: RowOrigin) -> None:
        if is_missing.any():
            problem = f"the {self.role} is missing. Fill it in, or remove the row."
            raise origin.make_error(int(is_missing.argmax()), self.name, problem)


def find_labels(inputs: Inputs, options: Options, source: Source) -> list[Label]:
    """Return the labels that the user gave, in the order of `LABEL_ROLES`."""
    clusters = list(inputs.cluster or options.cluster)
    if len(clusters) > 2:
        raise InputError(f"--cluster takes one or two columns, not {len(clusters)}. Remove the others.")
    arguments = [
        ("group", options.group if inputs.group is None else inputs.group),
        *(("cluster", cluster) for cluster in clusters),
        ("fold", options.fold_id if inputs.fold_id is None else inputs.fold_id),
    ]
    labels = []
    if (lengths := inputs.sequence_lengths) is not None and inputs.group is None and options.group is None:
        codes = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        labels.append(Label("group", "sequence", False, codes, len(lengths)))
    for index, (role, argument) in enumerate(arguments):
        if argument is None:
            continue
        if isinstance(argument, str):
            label = Label(role, resolve_columns([argument], source.names, source.label, source.hint)[0], True)
            argument = _get_integer_column(inputs.data, label.name)
        else:
            default_name = f"cluster {index}" if role == "cluster" and len(clusters) == 2 else role
            label = Label(role, str(getattr(argument, "name", None) or default_name), False)
        if argument is not None:
            label.codes, label.level_count = _encode_label(argument, label)
        labels.append(label)
    return labels


def factorize(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct values in order of appearance. Return each one's first index, and each row's int32 code."""
    if (starts := _find_run_starts(values)) is not None:
        first_runs, codes = factorize(values[starts])
        return starts[first_runs], codes.repeat(np.diff(starts, append=len(values)))
    row_count = len(values)
    keys, key_values = _make_keys(values)
    table: np.ndarray = np.full(len(key_values), row_count, np.int32 if row_count < 2**31 else np.int64)
    np.minimum.at(table, keys, np.arange(row_count, dtype=table.dtype))
    is_first = np.zeros(row_count + 1, bool)
    is_first[table] = True
    first_indices = np.flatnonzero(is_first[:row_count])
    table[keys[first_indices]] = np.arange(len(first_indices))
    return first_indices, table.take(keys).astype(np.int32, copy=False)


def factorize_sorted(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values, ascending, and each row's int32 index in them. It is faster than `factorize`."""
    if (starts := _find_run_starts(values)) is not None:
        distinct, codes = factorize_sorted(values[starts])
        return distinct, codes.repeat(np.diff(starts, append=len(values)))
    keys, key_values = _make_keys(values)
    is_present = np.zeros(len(key_values), bool)
    is_present[keys] = True
    codes = keys.astype(np.int32) if is_present.all() else (is_present.cumsum(dtype=np.int32) - 1).take(keys)
    return key_values[is_present], codes


def _find_run_starts(values: np.ndarray) -> np.ndarray | None:
    """Return where each run of equal values starts, or None unless the first runs are long, as in a sorted panel."""
    head = values[: RUN_SAMPLE_ROWS + 1]
    if len(head) <= RUN_SAMPLE_ROWS or np.count_nonzero(head[1:] != head[:-1]) * MIN_RUN_LENGTH > RUN_SAMPLE_ROWS:
        return None
    return np.append(0, np.flatnonzero(values[1:] != values[:-1]) + 1)


def _make_keys(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's index in an ascending superset of `values`, and that superset. A range avoids sorting."""
    if len(values) and values.dtype.kind in "iu":
        minimum = values.min()
        if (key_count := int(values.max()) - int(minimum) + 1) < 4 * len(values) + 2**16:
            keys = np.subtract(values, minimum, dtype=np.intp, casting="unsafe") if minimum else values
            return keys.astype(np.intp, copy=False), np.arange(key_count).astype(values.dtype) + minimum
    distinct, keys = np.unique(values, return_inverse=True)
    return keys, distinct


def _get_integer_column(data: Any, name: str) -> np.ndarray | None:
    """Return the column if `data` is a frame and it holds integers, which can be factorized without polars."""
    if hasattr(data, "shape") and name in getattr(data, "columns", ()):
        column = data[name]
        if str(column.dtype).lower().startswith(("int", "uint")) and (values := np.asarray(column)).dtype.kind in "iu":
            return values
    return None


def to_row_values(argument: Any, role: str) -> np.ndarray:
    """Return the array `argument` as (rows,). `role` names it in the error for any other shape."""
    values = np.asarray(to_host_array(argument))
    if values.shape[1:] not in ((), (1,)) or not values.ndim:
        raise InputError(f"The {role} has the shape {values.shape}. Give a column name or a value for each row.")
    return values.ravel()


def _encode_label(argument: Any, label: Label) -> tuple[np.ndarray, int]:
    """Return the code of each row of the array `argument`, and the number of distinct codes."""
    values = to_row_values(argument, label.role)
    if values.dtype.kind in "OU":
        from torchreg.io.levels import rank_text_labels  # imports polars

        values = rank_text_labels(values)
    label.validate_complete(values != values, RowOrigin(IN_MEMORY_LABEL, range(len(values))))
    levels, codes = factorize_sorted(values) if label.role == "fold" else factorize(values)
    return codes, len(levels)
