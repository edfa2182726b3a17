"""Infer the schema of the training data."""

import math
from typing import Any

import numpy as np

from torchreg.config.options import Options
from torchreg.data.blocks import is_scipy_sparse
from torchreg.errors import InputError, format_names
from torchreg.formula.parser import Formula
from torchreg.io.columns import HEAD_ROW_COUNT
from torchreg.io.readers.matrix import MatrixSource
from torchreg.io.readers.sources import Source
from torchreg.io.roles import ColumnRoles
from torchreg.io.schema import Schema


def infer_schema(
    source: Source,
    roles: ColumnRoles,
    options: Options,
    samples: dict[str, Any],
    target: Any,
    target_shape: tuple[int, ...],
) -> tuple[Schema, list[str]]:
    """Return the schema and warnings. Each category's levels stay empty until all rows have been encoded.

    If `roles` has no target column, the targets are named after `target`, the user's array or frame of `target_shape`.
    `infer_column_types` describes `samples`.
    """
    if isinstance(source, MatrixSource):
        schema = Schema(roles.inputs, is_sparse=is_scipy_sparse(source.values))
        warnings = _check_row_counters(source, roles)
    else:
        from torchreg.io.column_types import infer_column_types  # imports polars

        schema, warnings = infer_column_types(source, roles, options, samples)
    schema.na_values = list(options.na_values)
    schema.missing_policy = options.missing
    schema.source_column_count = len(source.names)
    schema.weight_column = roles.weight
    schema.target_columns = roles.targets
    schema.target_names = schema.expand_vectors(roles.targets)
    if not roles.targets:
        schema.target_names, target_warnings = _infer_target_names(target, target_shape, roles)
        warnings += target_warnings
    if roles.formula:
        _add_formula(schema, roles.formula, source.label)
    return schema, warnings


def _check_row_counters(matrix: MatrixSource, roles: ColumnRoles) -> list[str]:
    """Return a warning for each implicit input whose first values count up from 0 or 1."""
    if not (matrix.has_names and len(matrix) > 1 and roles.has_implicit_inputs):
        return []
    head = matrix.values[:HEAD_ROW_COUNT]
    warnings = []
    for index in np.flatnonzero(head[1] == head[0] + 1):
        if matrix.names[index] in roles.inputs:
            warnings += roles.check_row_counter(matrix.names[index], head[:, index])
    return warnings


def _infer_target_names(target: Any, shape: tuple[int, ...], roles: ColumnRoles) -> tuple[list[str], list[str]]:
    """Return the names of a frame or series if they are usable, else y or y0, y1 and so on; and warnings."""
    names = list(getattr(target, "columns", [getattr(target, "name", None)]))
    warnings = []
    if conflicts := [name for name in names if isinstance(name, str) and name in roles.inputs]:
        if conflicts[0] not in roles.explicit_inputs:
            warnings.append(
                f"The target has the name of {format_names(conflicts)}, which is still an input. "
                f"If the target was computed from it, leave it out with --exclude {conflicts[0]!r}."
            )
    elif all(name and isinstance(name, str) for name in names) and len(set(names)) == math.prod(shape[1:]):
        return names, warnings
    return ["y"] if len(shape) == 1 else [f"y{index}" for index in range(shape[1])], warnings


def _add_formula(schema: Schema, formula: Formula, label: str) -> None:
    """Validate the column types against `formula`, and store in `schema` the expressions that encoding evaluates."""
    if schema.is_sparse:
        raise InputError("A formula needs dense data. Drop --formula, or make the data dense.")
    numeric_names = set(schema.numeric_names)
    typed_names = {*schema.input_names, *schema.vector_lengths}
    for name in formula.input_columns:
        if name in formula.explicit_columns and name not in typed_names:
            raise InputError(f"{label}, column {name!r} has no values. Remove it from the formula.")
    computed = [
        factor.expression
        for factor in formula.factors
        if factor.kind in ("poly", "bs") or factor.expression.operation != "column"
    ]
    for node in (node for expression in computed for node in expression.iter_nodes()):
        if node.operation == "column" and node.name not in numeric_names:
            column_type = "a vector" if node.name in schema.vector_lengths else "a category"
            raise InputError(
                f"The formula computes with {node.name!r}, which in {label} is {column_type}. "
                "Use it untransformed, or make it numeric."
            )
    schema.formula = formula.text
    schema.partial_expressions = [expression for expression in computed if expression.has_restricted_domain]
    if any(target.operation != "column" for target in formula.targets):
        if vectors := [name for name in schema.target_columns if name in schema.vector_lengths]:
            raise InputError(f"The formula's left side transforms the vector {vectors[0]!r}. Use it untransformed.")
        schema.target_expressions = formula.targets
        schema.target_names = [target.to_string() for target in formula.targets]
