"""A batch of encoded rows, and the rules for missing, infinite and out-of-domain cells."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from torchreg.data.blocks import is_scipy_sparse
from torchreg.errors import InputError
from torchreg.formula.expression import OPERATIONS, Expression
from torchreg.io.columns import RowOrigin
from torchreg.io.readers.matrix import to_float_array, to_host_array
from torchreg.io.schema import Schema

STORED_FIELDS = ("x", "codes", "y", "weight", "labels")
_INFINITE = "the value is infinite. Correct it, or leave the cell empty."
_NOT_POSITIVE = "the logarithmic curve needs values above 0. Exclude the column, or choose another --curve."
_MISSING = "the cell is missing, and --missing is error. Fill it in, or use --missing fill or drop."


def to_target_array(values: Any) -> np.ndarray:
    """Return one target as float64 (rows,). Several stay (rows, targets), and may stay float32 to save memory."""
    y = to_float_array(values)
    return y if y.ndim == 2 and y.shape[1] > 1 else y.reshape(len(y)).astype(np.float64, copy=False)


@dataclass(frozen=True)
class EncodedBatch:
    origin: RowOrigin
    x: Any  # (rows, numeric inputs): an array, tensor or CSR matrix, NaN where missing
    codes: np.ndarray | None = None  # (rows, categories): level codes, -1 for an unseen level
    y: Any = None  # (rows,), or (rows, targets) for several
    weight: Any = None  # (rows,)
    labels: np.ndarray | None = None  # (rows, labels): group, cluster and fold codes, and times
    missing_code_mask: np.ndarray | None = None  # (rows, categories)
    passthrough: dict[str, Any] = field(default_factory=dict)  # the --keep columns, as polars series
    chunk_index: int = 0  # of the source's chunk that holds these rows, counted over all processes

    def __len__(self) -> int:
        return self.x.shape[0]

    def may_have_missing_inputs(self) -> bool:
        """False proves that no number or category is missing."""
        if self.missing_code_mask is not None and self.missing_code_mask.any():
            return True
        with np.errstate(all="ignore"):
            return not is_scipy_sparse(self.x) and bool(np.isnan(self.x.sum()))

    def find_incomplete_rows(self, schema: Schema, require_positive: bool) -> np.ndarray:
        """Return the mask of rows with a missing numeric input.

        Raises for an infinite input, for a missing one under the policy "error", and if required for one <= 0.
        """
        if is_scipy_sparse(self.x):
            if len(entries := np.flatnonzero(~np.isfinite(self.x.data))):
                row = np.searchsorted(self.x.indptr, entries[0], side="right") - 1
                column = schema.numeric_names[self.x.indices[entries[0]]]
                raise self.origin.make_error(int(row), column, "sparse data must be finite. Correct the value.")
            return np.zeros(len(self), bool)
        if require_positive:
            self._raise_cell_error(self.x <= 0, schema.numeric_names, _NOT_POSITIVE)
        if schema.missing_policy == "error" and self.missing_code_mask is not None:
            self._raise_cell_error(self.missing_code_mask, list(schema.levels), _MISSING)
        with np.errstate(all="ignore"):
            if abs(float(self.x.sum())) < np.inf:  # a finite sum proves that every cell is finite
                return np.zeros(len(self), bool)
        x = to_host_array(self.x)
        self._raise_cell_error(np.isinf(x), schema.numeric_names, _INFINITE)
        is_missing = np.isnan(x)
        if schema.missing_policy == "error":
            self._raise_cell_error(is_missing, schema.numeric_names, _MISSING)
        return is_missing.any(axis=1)

    def transform_targets(self, schema: Schema) -> "EncodedBatch":
        """Replace `y`, the values of `schema.target_columns`, by the formula's left side."""
        if not schema.target_expressions:
            return self
        values = self.y.reshape(len(self.y), len(schema.target_columns))
        evaluator = _ExpressionEvaluator(values, schema.target_columns, self.origin)
        y = torch.stack([evaluator.evaluate(target) for target in schema.target_expressions], dim=1)
        return replace(self, y=y.squeeze(1).numpy())

    def validate_domains(self, schema: Schema, row_mask: np.ndarray | None = None) -> None:
        """Raise for the first row, among those in `row_mask`, that is outside the domain of a formula's factor."""
        if not schema.partial_expressions:
            return
        evaluator = _ExpressionEvaluator(self.x, schema.numeric_names, self.origin, row_mask)
        for expression in schema.partial_expressions:
            evaluator.evaluate(expression, indicator_value=1.0)
            if any(node.operation == "level" for node in expression.iter_nodes()):
                evaluator.evaluate(expression, indicator_value=0.0)

    def select_usable_rows(self, schema: Schema, require_positive: bool) -> tuple["EncodedBatch", Counter[str]]:
        """Validate all cells. Return the rows to train or validate on, and the dropped row counts by reason."""
        is_incomplete = self.find_incomplete_rows(schema, require_positive)
        if self.missing_code_mask is not None and self.missing_code_mask.any():
            is_incomplete |= self.missing_code_mask.any(axis=1)
        self._raise_cell_error(np.isinf(self.y), schema.target_names, _INFINITE)
        # Each of several targets is fitted on the rows that have it, except under the policy "drop".
        combine_targets = np.any if schema.missing_policy == "drop" else np.all
        lacks_target = combine_targets(np.isnan(self.y), axis=tuple(range(1, self.y.ndim)))
        drop_masks = {"without a target": lacks_target}
        if self.weight is not None:
            column = [schema.weight_column or "weight"]
            self._raise_cell_error(np.isinf(self.weight), column, _INFINITE)
            self._raise_cell_error(self.weight < 0, column, "the weight is negative. Use weights of 0 or more.")
            drop_masks["with zero weight"] = self.weight == 0
            lacks_weight = np.isnan(self.weight) & ~lacks_target
            is_incomplete |= lacks_weight
            if schema.missing_policy != "drop":
                self._raise_cell_error(
                    lacks_weight, column, "the weight is missing. Fill it in, or use --missing drop."
                )
        if schema.missing_policy == "drop":
            drop_masks["with missing cells"] = is_incomplete
        is_usable = np.ones(len(self), bool)
        dropped_counts: Counter[str] = Counter()
        for reason, mask in drop_masks.items():
            dropped_counts[reason] = int(np.count_nonzero(mask & is_usable))
            is_usable &= ~mask
        self.validate_domains(schema, is_usable)
        if not dropped_counts.total():
            return self, dropped_counts
        arrays = {name: array[is_usable] for name in STORED_FIELDS if (array := getattr(self, name)) is not None}
        return replace(self, **arrays), dropped_counts

    def _raise_cell_error(self, cell_mask: Any, columns: list[str], problem: str) -> None:
        """Raise for the first true cell of `cell_mask`, which is (rows, len(columns)), or (rows,) for one column."""
        if cell_mask.any():
            row, column_index = divmod(int(np.argmax(to_host_array(cell_mask))), len(columns))
            raise self.origin.make_error(row, columns[column_index], problem)


class _ExpressionEvaluator:
    """Evaluates a formula on `values`, (rows, len(names)). With `row_mask`, only its rows raise domain errors."""

    def __init__(self, values: Any, names: list[str], origin: RowOrigin, row_mask: np.ndarray | None = None) -> None:
        self._values = to_host_array(values)
        self._column_indices = {name: index for index, name in enumerate(names)}
        self._origin = origin
        self._row_mask = row_mask

    def evaluate(self, node: Expression, indicator_value: float = np.nan) -> torch.Tensor:
        """Return the float64 value of `node` in each row. Raise if it is not finite although no operand is missing.

        Every comparison with a level evaluates to `indicator_value`, because the level codes are not final yet.
        """
        if node.operation == "column":
            return torch.from_numpy(np.array(self._values[:, self._column_indices[node.name]], np.float64))
        if not node.operands:
            constant = node.value if node.operation == "number" else indicator_value
            return torch.full((len(self._values),), constant, dtype=torch.float64)
        operands = [self.evaluate(operand, indicator_value) for operand in node.operands]
        result = OPERATIONS[node.operation](*operands)
        if not result.sum().isfinite():
            is_invalid = (~result.isfinite() & ~torch.stack(operands).isnan().any(0)).numpy()
            if self._row_mask is not None:
                is_invalid = is_invalid & self._row_mask
            if is_invalid.any():
                raise self._make_domain_error(node, int(is_invalid.argmax()))
        return result

    def _make_domain_error(self, node: Expression, row: int) -> InputError:
        problem = f"{node.to_string()!r} has no finite value"
        if not (names := [name for name in node.columns if name in self._column_indices]):
            return InputError(f"The formula's {problem}. Change the formula.")
        cells = " and ".join(f"{name!r} is {self._values[row, self._column_indices[name]]:g}" for name in names)
        hint = "Correct the cell, leave it empty, or change the formula."
        return self._origin.make_error(row, names[0], f"{problem} where {cells}. {hint}")
