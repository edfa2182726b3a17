"""Separate the arguments of `fit`: names and paths become options, and arrays and frames become `Inputs`."""

import numbers
import os
from dataclasses import dataclass
from typing import Any

from torchreg.config.options import IN_MEMORY_PLACEHOLDER
from torchreg.errors import InputError


@dataclass(frozen=True)
class Inputs:
    """The in-memory arguments of a fit. A field is None if it is absent, or if an option names it instead."""

    data: Any = None
    target: Any = None
    weight: Any = None
    group: Any = None
    cluster: Any = None  # a list of one or two arrays, of which one may be a column name
    fold_id: Any = None
    time: Any = None
    validation: Any = None
    sequence_lengths: Any = None  # (sequences,), if the rows are tokens. The sequences are the default groups

    def to_placeholder_options(self) -> dict[str, Any]:
        """Return a placeholder option for each label array, so that the other options can be validated against it."""
        labels = {"group": self.group, "cluster": self.cluster, "fold_id": self.fold_id, "time": self.time}
        return {key: IN_MEMORY_PLACEHOLDER for key, values in labels.items() if values is not None}


def split_inputs(data: Any, target: Any, keywords: dict[str, Any]) -> tuple[Inputs, dict[str, Any]]:
    """Return the in-memory arguments, and the unparsed values of the options."""
    options = dict(keywords)
    objects: dict[str, Any] = {}
    (options if _is_name(data) else objects)["data"] = data

    if target is not None and options.get("targets"):
        raise InputError("Give either target or targets, not both.")
    if names := _to_column_names(target, data):
        options["targets"] = names
        target = None
    arguments = {role: options.pop(role, None) for role in ("weight", "group", "fold_id", "time")}
    for role, value in {"target": target, **arguments}.items():
        validate_index_order(data, value, role)
        if role != "weight":  # a series of weights that is a column of `data` remains an input
            value = _to_column_name(value, data)
        (options if _is_name(value) else objects)[role] = value

    if (cluster := options.pop("cluster", None)) is not None:
        dimensions = [_to_column_name(dimension, data) for dimension in _split_cluster_dimensions(cluster)]
        for dimension in dimensions:
            validate_index_order(data, dimension, "cluster")
        (options if all(map(_is_name, dimensions)) else objects)["cluster"] = dimensions

    validation = options.get("validation")
    if not (validation is None or _is_name(validation) or isinstance(validation, numbers.Number)):
        objects["validation"] = validation
        options["validation"] = IN_MEMORY_PLACEHOLDER
    return Inputs(**objects), options


def is_xy_pair(data: Any) -> bool:
    """Whether `data` is (X, y) or (X, y, weight). A list may be rows, so it must start with an array or a frame."""
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        return False
    return isinstance(data, tuple) or getattr(data[0], "ndim", 0) > 1


def validate_index_order(data: Any, values: Any, role: str) -> None:
    """Reject pandas `values` whose index is a permutation of `data`'s: pandas aligns by label, NumPy by position."""
    are_indexed = hasattr(data, "iloc") and hasattr(values, "iloc")
    if not are_indexed or len(data) != len(values) or data.index.equals(values.index):
        return
    sample = values.index[:: -1 - len(values) // 100]  # test a sample first: the full sets can cost more than the fit
    if all(label in data.index for label in sample) and set(data.index) == set(values.index):
        raise InputError(
            f"The {role} has the data's index in another order. "
            f"Pass {role}.loc[data.index] to pair rows by label, or {role}.to_numpy() to pair them by position."
        )


def _is_name(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _to_column_name(value: Any, data: Any) -> Any:
    """Replace an integer, or a series that is a column of `data`, by the column's name, so that it is not an input."""
    if _is_column_of(value, data):
        value = value.name
    return f"x{value}" if isinstance(value, numbers.Integral) else value


def _to_column_names(target: Any, data: Any) -> list[str]:
    """Return the names in a list of strings, or of a frame that has only columns of `data`. Otherwise return []."""
    if isinstance(target, list | tuple) and all(isinstance(name, str) for name in target):
        return list(target)
    if hasattr(target, "columns") and all(_is_column_of(target[name], data) for name in target.columns):
        return [name if isinstance(name, str) else f"x{name}" for name in target.columns]
    return []


def _is_column_of(value: Any, data: Any) -> bool:
    """Whether `value` is a series that equals the column of the same name in the frame `data`."""
    name = getattr(value, "name", None)
    if name is None or not hasattr(value, "equals") or name not in getattr(data, "columns", ()):
        return False
    return hasattr(data, "shape") and type(data[name]) is type(value) and data[name].equals(value)


def _split_cluster_dimensions(cluster: Any) -> list[Any]:
    """Return one name or array for each dimension of clustering."""
    if hasattr(cluster, "columns"):
        return [cluster[name] for name in cluster.columns]
    if getattr(cluster, "ndim", 1) == 2:
        return list(cluster.T)
    # A list of more than three scalars holds one label for each row.
    if isinstance(cluster, list | tuple) and (len(cluster) <= 3 or hasattr(cluster[0], "shape")):
        return list(cluster)
    return [cluster]
