"""Read a DataLoader, Dataset, list or iterator of batches once. Each token of a sequence becomes one row."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import batched, chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from torchreg.data.storage import Spool
from torchreg.errors import InputError
from torchreg.io.half_spool import HalfSpool, create_spool, get_half_dtype
from torchreg.io.readers.matrix import MatrixSource, to_column_array, to_float_array, to_host_array
from torchreg.io.readers.tokens import FIELD_NAMES, BatchFormat
from torchreg.io.row_store_builder import make_row_slices
from torchreg.runtime.torch_state import iterate_in_caller_state

DATASET_BATCH_ROWS = 1024


def is_batch_iterable(data: Any) -> bool:
    """Whether `read_batches` takes `data`. A list must start with arrays, because a list of rows is a table."""
    if not isinstance(data, list | tuple) or not data:
        return isinstance(data, DataLoader | Dataset | Iterator)
    if isinstance(first := data[0], Mapping):
        ranks = [getattr(values, "ndim", 0) for values in first.values()]
        return 0 not in ranks and max(ranks, default=0) > 1
    if isinstance(first, tuple | list):
        return bool(first) and getattr(first[0], "ndim", 0) > 0
    return getattr(first, "ndim", 0) > 1


def read_batches(data: Any, label: str, batch_format: BatchFormat) -> Any:
    """Iterate once and store the rows, so that shuffling cannot move a row between training and validation.

    Returns a MatrixSource or a dictionary of named columns.
    """
    spools: dict[Any, Spool] = {}
    first_shapes = None
    for index, batch in enumerate(_iter_batches(data, batch_format)):
        fields, has_names = _to_fields(batch, batch_format)
        shapes = ", ".join(str(array.shape) for array in fields.values())
        if len(row_counts := {array.shape[:1] for array in fields.values()}) != 1 or () in row_counts:
            raise InputError(f"Batch {index} has the shapes {shapes}. Their first axes must have the same length.")
        rows = batch_format.flatten_tokens(fields)
        has_tokens, fields = rows is not fields, dict(rows)
        if not has_names:
            x = fields.pop("x")
            fields = {name: to_column_array(array, name.replace("y", "target")) for name, array in fields.items()}
            fields["x"] = x.reshape(len(x), math.prod(x.shape[1:]))
        row_shapes = has_tokens, {name: array.shape[1:] for name, array in fields.items()}
        if row_shapes != (first_shapes := first_shapes or row_shapes):
            raise InputError(
                f"Batch {index} has the shapes {shapes}, whose columns differ from those of batch 0. Only the number "
                "of rows may vary, and that of tokens if the targets are (sequences, tokens)."
            )
        if not has_names:
            spools["x"] = _choose_input_spool(spools.get("x"), batch)
        for name, array in fields.items():
            spools.setdefault(name, Spool(np.inf if has_names else None)).append(array)
    if not spools:
        raise InputError(f"{label.capitalize()} yields no batches. Give at least one row, or a new iterator.")
    arrays = {name: spool.finish() for name, spool in spools.items()}
    if has_names:
        return arrays
    source = MatrixSource.from_array(arrays["x"], label, arrays.get("y"), arrays.get("weight"))
    return replace(source, warnings=batch_format.warnings)


def _choose_input_spool(spool: Spool | None, batch: Any) -> Spool:
    """Return `spool`, or a new one for the first `batch`. 16-bit inputs are widened once a batch has another dtype."""
    x = batch["x"] if isinstance(batch, Mapping) else batch[0] if isinstance(batch, tuple | list) else batch
    if not isinstance(spool, HalfSpool) or spool.half_dtype == get_half_dtype(x):
        return spool or create_spool(x, None)
    earlier_inputs, spool = spool.finish(), Spool()
    for rows in make_row_slices(earlier_inputs):
        spool.append(to_float_array(earlier_inputs[rows]))
    return spool


def _iter_batches(data: Any, batch_format: BatchFormat) -> Iterable[Any]:
    """Return the batches of `data`. Items that are single rows, and all samples of a map-style Dataset, are stacked."""
    if isinstance(data, DataLoader) and data.batch_sampler is not None:
        if data.collate_fn is default_collate:
            data = copy.copy(data)
            data.collate_fn = _collate_rows
            data._iterator = None
        return iterate_in_caller_state(data)
    is_map_style = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    items: Iterator[Any]
    if is_map_style:  # a separate generator leaves the global random state unchanged
        items = chain.from_iterable(DataLoader(data, DATASET_BATCH_ROWS, collate_fn=list, generator=torch.Generator()))
    else:
        items = iterate_in_caller_state(data)
    head = list(islice(items, 1))
    items = chain(head, items)
    if head and not _has_row_axis(head[0], data, batch_format):
        rows = (_convert_row(item, copies=not is_map_style) for item in items)  # a generator may reuse its buffers
        return map(_collate_rows, batched(rows, DATASET_BATCH_ROWS))
    return map(_collate_rows, batched(items, 1)) if is_map_style else items  # sequences may differ in length


def _has_row_axis(item: Any, data: Any, batch_format: BatchFormat) -> bool:
    """Whether `item`, the first of `data`, holds several rows. Raise InputError if its shapes do not determine that."""
    fields = _to_fields(_convert_row(item), batch_format)[0]
    shapes = {name: array.shape for name, array in fields.items()}
    if len({shape[:1] for shape in shapes.values()}) != 1 or () in shapes.values():
        return False
    name, shape = max(shapes.items(), key=lambda entry: len(entry[1]))
    if batch_format.widths:
        return len(shape) > 1 and (shape[0] == 1 or math.prod(shape) != batch_format.widths.get(name))
    is_dataset = isinstance(data, Dataset)
    if len(shapes) == 1:
        return len(shape) > 1 and not is_dataset
    may_be_image = len(shape) == 3 and 1 in map(len, batch_format.find_target_shapes(fields).values())
    is_ambiguous = isinstance(data, IterableDataset) if may_be_image else len(shape) == 1 and not is_dataset
    if is_ambiguous and shape[0] > 1:
        raise InputError(
            f"An item with the shapes {', '.join(map(str, shapes.values()))} may be {shape[0]} rows, or one row with "
            f"{shape[0]} targets. Yield inputs of (rows, columns), or batch single rows with a DataLoader."
        )
    return len(shape) > 1 or not is_dataset


def _collate_rows(rows: Iterable[Any]) -> Any:
    """Stack a Dataset's samples into a batch like `default_collate`, but keep each list of numbers as one vector."""
    try:
        return default_collate(list(map(_convert_row, rows)))
    except (RuntimeError, TypeError) as error:
        raise InputError(f"The Dataset's rows cannot be stacked: {error}. Give them all the same shapes.") from None


def _convert_row(row: Any, copies: bool = False) -> Any:
    """Replace each list of numbers with an array, which `default_collate` does not transpose. `copies` the others."""
    if isinstance(row, Mapping):
        return {name: _convert_row(item, copies) for name, item in row.items()}
    if isinstance(row, list) and all(isinstance(item, int | float | np.number) for item in row):
        return np.array(row, np.float64)
    if isinstance(row, tuple | list):
        return tuple(_convert_row(item, copies) for item in row)
    if copies and isinstance(row, torch.Tensor | np.ndarray):
        return row.copy() if isinstance(row, np.ndarray) else row.detach().clone()
    return row


def _to_fields(batch: Any, batch_format: BatchFormat) -> tuple[dict[str, np.ndarray], bool]:
    """Copy the arrays of `batch`, whose buffers a loader may reuse. Also return whether they are named columns."""
    try:
        if not isinstance(batch, Mapping):
            items = batch if isinstance(batch, tuple | list) else [batch]
            batch = dict(zip(FIELD_NAMES[: len(items) or 1], items, strict=True))
        elif batch_format.has_columns or not {"x"} <= batch.keys() <= set(FIELD_NAMES):
            return {name: np.array(to_host_array(batch[name])) for name in batch}, True
        return {name: to_float_array(torch.as_tensor(batch[name]).to_dense()).copy() for name in batch}, False
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            "Batches must be x, (x, y), (x, y, weight) or dictionaries, of arrays of real numbers."
        ) from None
