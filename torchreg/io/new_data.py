"""Open validation or prediction data, match it to a trained schema, and encode it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchreg.config.options import Options
from torchreg.data.blocks import is_scipy_sparse
from torchreg.errors import InputError, format_count, format_names
from torchreg.io.batch_inputs import align_to_tokens, convert_to_rows
from torchreg.io.columns import IN_MEMORY_LABEL, VALIDATION_LABEL, normalize_name, resolve_columns
from torchreg.io.encoding import AuxiliaryArrays, BatchStream, encode
from torchreg.io.few_rows import encode_few_rows
from torchreg.io.inputs import Inputs, is_xy_pair, validate_index_order
from torchreg.io.readers.matrix import MatrixSource, to_column_array
from torchreg.io.readers.sources import Source, open_source, to_table_source
from torchreg.io.readers.tokens import FIELD_NAMES, BatchFormat
from torchreg.io.schema import Schema
from torchreg.runtime.process_group import ProcessGroup


def encode_new_data(
    data: Any,
    schema: Schema,
    options: Options,
    *,
    with_target: bool = False,
    with_weight: bool = False,
    keep: Sequence[str] = (),
) -> BatchStream:
    """Encode every row of `data` for prediction, in order. `keep` names columns to pass through.

    `with_target` reads the targets too, and accepts an (X, y) pair. `with_weight` reads weights if `data` has them.
    """
    data = _wrap_single_row(data, schema)
    if not (with_target or keep or options.na_values) and (batch := encode_few_rows(data, schema, with_weight)):
        return BatchStream(iter([batch]))
    source, schema, auxiliary = _open_new_source(data, schema, options, IN_MEMORY_LABEL, with_target, bool(keep))
    if schema.weight_column is not None and not (with_weight and schema.weight_column in source.names):
        schema = replace(schema, weight_column=None)
    if auxiliary.weight is not None and not with_weight:
        auxiliary = replace(auxiliary, weight=None)
    keep = resolve_columns(keep, source.names, source.label)
    return encode(source, schema, auxiliary, keep=keep, detect_totals_by_sum=bool(schema.target_columns))


def encode_validation_data(data: Any, schema: Schema, options: Options, processes: ProcessGroup) -> BatchStream:
    """Encode this process's rows of `data`, which must have the targets and weights that the training data has."""
    return encode(*_open_new_source(data, schema, options, VALIDATION_LABEL, with_target=True), processes)


def _open_new_source(
    data: Any, schema: Schema, options: Options, label: str, with_target: bool, needs_table: bool = False
) -> tuple[Source, Schema, AuxiliaryArrays]:
    """Return the source, `schema` with the source's time formats and only the columns to read, and the other arrays.

    As in training, weights come from the array in an (X, y, weight) tuple, else the column, else the source's own.
    `label` names in-memory data in messages. `with_target` reads targets too. `needs_table` forces a `TableSource`.
    """
    if schema.na_values:
        options = replace(options, na_values=tuple(dict.fromkeys((*schema.na_values, *options.na_values))))
    y = weight = None
    if with_target and is_xy_pair(data):
        data, y, weight = (*data, None)[:3]
        validate_index_order(data, y, "target")
        validate_index_order(data, weight, "weight")
    has_columns = any(name in schema.input_names or name in schema.vector_lengths for name in FIELD_NAMES)
    batch_format = BatchFormat(has_columns, widths={"x": len(schema.numeric_names), **schema.vector_lengths})
    rows = convert_to_rows(Inputs(data, y, weight), label, batch_format)
    source = open_source(rows.data, options, schema.decimal, label, bool(schema.levels), batch_format)
    rows = align_to_tokens(rows, batch_format.sequence_lengths)  # `open_source` may have found the tokens
    y, weight = rows.target, rows.weight
    if isinstance(source, MatrixSource):
        y = source.targets if y is None else y
        source = _name_matrix_columns(source, schema, has_target_columns=with_target and y is None)
        if weight is None and schema.weight_column not in source.names:
            weight = source.weights
    y = _convert_targets(y, schema, source.label) if with_target else None
    if schema.target_columns and (y is not None or not with_target):
        schema = replace(schema, target_columns=[])
    if weight is not None:
        weight = to_column_array(weight, "weight")
        schema = replace(schema, weight_column=None)
    if isinstance(source, MatrixSource):
        if not (needs_table or schema.levels or schema.date_formats or options.na_values):
            return source, schema, AuxiliaryArrays(y, weight)
        schema = replace(schema, vector_lengths={})  # a matrix has one column for each vector element

    from torchreg.io.column_types import adapt_time_formats  # imports polars
    from torchreg.io.level_names import find_date_columns

    source = to_table_source(source, options)
    schema = replace(schema, date_formats=find_date_columns(schema, source) | schema.date_formats)
    return source, adapt_time_formats(schema, source, options), AuxiliaryArrays(y, weight)


def _wrap_single_row(data: Any, schema: Schema) -> Any:
    """Convert `frame.iloc[0]`, or a mapping of single cells, to a list of one mapping. Return other data unchanged."""
    is_series = hasattr(data, "iloc") and data.ndim == 1
    if is_scipy_sparse(data) or not (is_series or isinstance(data, Mapping)):  # a DOK matrix is a mapping too
        return data
    name, *other_names = dict.fromkeys([*schema.category_columns, *schema.collapse_vectors(schema.numeric_names)])
    if is_series:  # for a model with one input, the series may be that column instead of a row
        is_row = other_names or (
            data.index.dtype.kind == "O" and any(normalize_name(str(key)) == normalize_name(name) for key in data.index)
        )
        return [dict(zip(data.index.tolist(), data.tolist(), strict=True))] if is_row else data
    cell = data.get(name, next(iter(data.values()), ()))
    if name in schema.vector_lengths and hasattr(cell, "__iter__"):
        cell = next(iter(cell), ())
    is_scalar = isinstance(cell, str) or not hasattr(cell, "__len__") or getattr(cell, "ndim", 1) == 0
    return [data] if is_scalar else data


def _convert_targets(y: Any, schema: Schema, label: str) -> Any:
    """Return `y` as a validated array, or None if the targets are to be read from `schema.target_columns`."""
    if y is None:
        if not schema.target_columns:
            raise InputError(f"{label} needs targets, as the training data has. In Python, give an (X, y) pair.")
        return None
    y = to_column_array(y, "target")
    expected_count = len(schema.target_columns if schema.target_expressions else schema.target_names)
    if (count := math.prod(y.shape[1:])) != expected_count:
        raise InputError(f"{label} has {format_count(count, 'target')}. Give {expected_count:,}, as in training.")
    return y


def _name_matrix_columns(matrix: MatrixSource, schema: Schema, has_target_columns: bool) -> MatrixSource:
    """Match unnamed columns to the model's inputs in order, or else to all columns of the training data.

    `has_target_columns` is whether the targets are to be read from `matrix` too.
    """
    if matrix.has_names:
        return matrix
    if schema.is_sparse and is_scipy_sparse(matrix.values) and matrix.label not in (IN_MEMORY_LABEL, VALIDATION_LABEL):
        # An svmlight file ends at its last nonzero column, and columns beyond training's have no coefficient.
        values = matrix.values.copy()
        values.resize(len(matrix), schema.source_column_count)
        return MatrixSource.from_array(values, matrix.label, matrix.targets, matrix.weights)
    column_count = len(matrix.names)
    has_other_columns = schema.levels or (has_target_columns and schema.target_columns)
    if column_count == len(schema.numeric_names) and not has_other_columns:
        return replace(matrix, names=schema.numeric_names)
    required_names = {*schema.numeric_names, *schema.category_columns}
    if column_count != schema.source_column_count or not required_names <= set(matrix.names):
        expected = "a table with those names" if schema.levels else "those, in order"
        raise InputError(
            f"{matrix.label} has {column_count} column(s) without names, and the model reads "
            f"{len(schema.input_names)}: {format_names(schema.input_names)}. Give {expected}."
        )
    return matrix
