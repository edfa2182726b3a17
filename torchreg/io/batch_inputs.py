"""Convert batches and (sequences, tokens, width) arrays to rows, and align the arrays that were passed beside them."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, IterableDataset, SequentialSampler

from torchreg.config.options import Options
from torchreg.data.batch_shapes import is_row_aligned
from torchreg.errors import InputError
from torchreg.formula.parser import parse_formula
from torchreg.io.columns import IN_MEMORY_LABEL, VALIDATION_LABEL
from torchreg.io.inputs import Inputs, is_xy_pair
from torchreg.io.readers.array_files import open_npy
from torchreg.io.readers.data_loader import is_batch_iterable, read_batches
from torchreg.io.readers.matrix import to_numeric_array
from torchreg.io.readers.tokens import BatchFormat, expand_to_tokens
from torchreg.runtime.global_state import limit_threads_after_fork

ARRAY_ROLES = ("target", "weight", "group", "fold_id", "time")


def read_batch_inputs(inputs: Inputs, options: Options) -> Inputs:
    """Read the training and validation batches. Call it before any worker starts, so that all get the same rows."""
    validation = inputs.validation
    data, y, weight = (*validation, None)[:3] if is_xy_pair(validation) else (validation, None, None)
    if not (has_batches(inputs.data) or has_batches(data)):
        return inputs
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and (_is_shuffled(inputs.data) or _is_shuffled(data)):
        raise InputError("Under torchrun, each process must read the same rows in order. Use a sequential DataLoader.")
    for role, name in (("target", options.target), ("weight", options.weight)):
        if name and name.lower().endswith(".npy"):
            _validate_sequential(inputs.data, role)

    with limit_threads_after_fork():
        inputs = convert_to_rows(inputs, IN_MEMORY_LABEL, make_batch_format(inputs, options))
        if has_batches(data):
            rows = Inputs(data, y, weight)
            rows = convert_to_rows(rows, VALIDATION_LABEL, make_batch_format(rows, options))
            inputs = replace(inputs, validation=(rows.data, rows.target, rows.weight))
    return inputs


def make_batch_format(inputs: Inputs, options: Options) -> BatchFormat:
    """Describe `inputs.data` or `options.data` for a fit."""
    if inputs.target is not None:
        return BatchFormat(True, (), tuple(getattr(to_numeric_array(inputs.target), "shape", ())))
    if options.target and options.target.lower().endswith(".npy") and Path(options.target).is_file():
        return BatchFormat(True, (), open_npy(Path(options.target)).shape)
    names = [options.target] if options.target else options.targets
    if options.formula and not names and not hasattr(inputs.data, "columns"):  # a frame has no token axis
        names = parse_formula(options.formula).target_columns
    return BatchFormat(options.has_target, names or ["y"])


def has_batches(data: Any) -> bool:
    """Whether `convert_to_rows` changes `data`. A dictionary whose "x" has a third axis is a single batch."""
    x = data["x"] if isinstance(data, dict) and "x" in data else data
    return getattr(x, "ndim", 0) == 3 or is_batch_iterable(data)


def convert_to_rows(inputs: Inputs, label: str, batch_format: BatchFormat) -> Inputs:
    """Return `inputs` with one row for each token or row of `inputs.data`, which `label` names in messages."""
    data = inputs.data
    if not has_batches(data):
        return inputs
    for role in (*ARRAY_ROLES, "cluster"):
        if getattr(inputs, role) is not None:
            _validate_sequential(data, role)
    if getattr(data, "ndim", 0) != 3:
        data = read_batches([data] if isinstance(data, dict) else data, label, batch_format)
        return align_to_tokens(replace(inputs, data=data), batch_format.sequence_lengths)
    shape, lengths = batch_format.target_shape, np.full(*data.shape[:2])
    if shape and not is_row_aligned(shape, data.shape[:2]) and shape[0] != lengths.sum():
        raise InputError(
            f"{label.capitalize()} has the shape {tuple(data.shape)} and the target {shape}. Give targets "
            "of (sequences, tokens) for one row per token, or flatten or pool the inputs to (rows, columns)."
        )
    return align_to_tokens(replace(inputs, data=expand_to_tokens(data, lengths)), lengths)


def align_to_tokens(inputs: Inputs, sequence_lengths: Any) -> Inputs:
    """Give the arrays beside `inputs.data` one value for each token. `sequence_lengths` is empty without tokens."""
    if not len(lengths := np.asarray(sequence_lengths)):
        return inputs
    arrays = {role: expand_to_tokens(getattr(inputs, role), lengths) for role in ARRAY_ROLES}
    if cluster := inputs.cluster:  # `split_inputs` splits a (sequences, tokens) array into its columns
        cluster = [np.stack(cluster, axis=1)] if len(cluster) == lengths[0] > 2 else cluster
        arrays["cluster"] = [expand_to_tokens(dimension, lengths) for dimension in cluster]
    return replace(inputs, sequence_lengths=lengths if lengths.max() > 1 else None, **arrays)


def _validate_sequential(data: Any, role: str) -> None:
    if _is_shuffled(data):
        raise InputError(
            f"The DataLoader's sampler or workers reorder its rows, so they do not pair with the {role} array. "
            f"Use shuffle=False (for an IterableDataset, at most one worker), or put the {role} in the batches."
        )


def _is_shuffled(data: Any) -> bool:
    """Whether `data` is a DataLoader, or an iterator of one, that may yield rows out of its dataset's order."""
    if (sampler := getattr(data, "_index_sampler", None)) is None:
        return False
    attributes = {name.lstrip("_"): value for name, value in vars(data).items()}  # an iterator's are private
    is_iterable = isinstance(attributes["dataset"], IterableDataset)
    if attributes["num_workers"] > 1 and (is_iterable or not attributes.get("in_order", True)):
        return True
    sampler = sampler.sampler if type(sampler) is BatchSampler else sampler
    return not (is_iterable or type(sampler) is SequentialSampler)
