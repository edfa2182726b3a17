"""Recognize inputs of (sequences, tokens, width), and convert them to one row for each token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from torchreg.data.batch_shapes import is_row_aligned
from torchreg.errors import InputError
from torchreg.io.columns import normalize_name
from torchreg.io.readers.matrix import to_host_array

FIELD_NAMES = ("x", "y", "weight")


@dataclass
class BatchFormat:
    """The axes of one source's arrays. The target's shape identifies them in training, and `widths` afterwards."""

    has_columns: bool = False  # whether a dictionary with the keys FIELD_NAMES holds named columns, like any other
    target_names: Sequence[str] = ("y",)
    target_shape: tuple[int, ...] = ()  # of a target array that was passed separately
    widths: Mapping[str, int] = field(default_factory=dict)  # the values in one row of each field, for a fitted model
    sequence_lengths: list[int] = field(default_factory=list)  # extended by `flatten_tokens`
    warnings: list[str] = field(default_factory=list)  # set by `flatten_tokens`

    def flatten_tokens(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `fields` with one row for each token, or `fields` itself if no input has a token axis."""
        if (row_shape := self._find_row_shape(fields)) is None:
            return fields
        lengths = np.full(*row_shape)
        self.sequence_lengths += lengths.tolist()
        return {name: expand_to_tokens(values, lengths) for name, values in fields.items()}

    def find_target_shapes(self, fields: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        names = set(map(normalize_name, self.target_names))
        return {name: tuple(np.shape(fields[name])) for name in fields if normalize_name(str(name)) in names}

    def _find_row_shape(self, fields: Mapping[str, Any]) -> Any:
        """Return (sequences, tokens), or None."""
        shapes = {name: tuple(values.shape) for name, values in fields.items() if getattr(values, "ndim", 0) == 3}
        if self.widths or not shapes:
            return next((shape[:2] for name, shape in shapes.items() if shape[2] == self.widths.get(name)), None)
        targets = self.find_target_shapes(fields)
        pairs = [
            (shape, (shape[0], *target_shape[1:]))  # a separate target array covers all batches
            for name, shape in shapes.items()
            for target_shape in targets.values() or [self.target_shape]
            if name not in targets
        ]
        for shape, target_shape in pairs:
            if is_row_aligned(target_shape, shape[:2]):
                return shape[:2]
        for shape, target_shape in pairs:
            if target_shape[1:] not in ((), (1,)):
                message = f"The inputs have the shape {shape} and the targets {target_shape}"
                advice = "For one row per token, slice both to the same token count"
                if abs(shape[1] - target_shape[1]) == 1:  # as for next-token targets
                    raise InputError(f"{message}. {advice}. For many targets, flatten the inputs to (rows, columns).")
                self.warnings = [f"{message}, so each sequence is one row with {target_shape[1]} targets. {advice}."]
        return None


def expand_to_tokens(values: Any, sequence_lengths: np.ndarray) -> Any:
    """Flatten (sequences, tokens, ...) `values`, or repeat each sequence's value. Return anything else unchanged."""
    if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != len(sequence_lengths):
        return values
    values = values if isinstance(values, Tensor) else np.asarray(values)
    if values.ndim > 1 and (sequence_lengths == values.shape[1]).all():
        return values.reshape(int(sequence_lengths.sum()), *values.shape[2:])
    return np.repeat(to_host_array(values), sequence_lengths, axis=0)
