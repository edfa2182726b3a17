"""Read the user's data into training and validation rows under one schema."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from torchreg.config.files import is_legacy_run
from torchreg.config.options import Options
from torchreg.data.rows import Rows
from torchreg.errors import InputError, format_count, format_names
from torchreg.formula.parser import Formula
from torchreg.io import complete_rows
from torchreg.io.batch_inputs import align_to_tokens, make_batch_format
from torchreg.io.columns import RowOrigin
from torchreg.io.encoded_batch import EncodedBatch
from torchreg.io.encoding import AuxiliaryArrays, BatchStream, encode
from torchreg.io.inputs import Inputs
from torchreg.io.label_store import find_time_labels, store_labels
from torchreg.io.labels import Label, find_labels
from torchreg.io.new_data import encode_validation_data
from torchreg.io.readers import demo
from torchreg.io.readers.array_files import open_npy
from torchreg.io.readers.matrix import MatrixSource, to_column_array, to_host_array
from torchreg.io.readers.sources import Source, open_source, to_table_source, validate_reader_options
from torchreg.io.readers.tokens import expand_to_tokens
from torchreg.io.roles import ColumnRoles, assign_roles
from torchreg.io.row_store_builder import StoredRows, StoreUploader, build_row_store, make_row_slices, wrap_matrix
from torchreg.io.schema import Schema
from torchreg.io.schema_inference import infer_schema
from torchreg.io.splitting import can_split, make_rows, split_rows
from torchreg.runtime.process_group import ProcessGroup

if TYPE_CHECKING:
    from torchreg.io.levels import TrainingLevels

MAX_DROPPED_SAMPLE_COLUMNS = 256  # predicting the sample fits an imputer, whose cost is cubic in the inputs


@dataclass(frozen=True)
class Dataset:
    schema: Schema
    train: Rows
    validation: Rows | None
    dropped_row_count: int
    warnings: list[str]
    cluster_names: list[str]  # one for each column of `RowStore.cluster`, which defaults to the group
    formula: Formula | None
    unchecked_origin: RowOrigin | None  # set if the stored inputs may contain infinite cells
    has_dropped_missing_numbers: bool = False  # whether --missing auto dropped rows for them
    dropped_sample: complete_rows.DroppedSample | None = None  # for one target and few inputs
    # Set if --missing auto is not applied yet, because arrays are stored without a pass. Call it on finding a NaN.
    # It returns the dataset of the complete rows, on the CPU, or None if the missing cells are to be imputed.
    read_complete_rows: Callable[[], "Dataset | None"] | None = None

    def to_device(self, device: torch.device) -> "Dataset":
        """Return the dataset with its blocks on `device`. The rows stay resident on a GPU if they fit."""
        if device == self.train.device:
            return self
        validation = None if self.validation is None else self.validation.to_device(device)
        return replace(self, train=self.train.to_device(device), validation=validation)

    def validate_finite(self) -> None:
        """Raise `InputError` for the first infinite input. Arrays are stored unchecked, since this costs a pass."""
        x = self.train.store.x
        if (origin := self.unchecked_origin) is not None:
            for rows in make_row_slices(x):
                batch = EncodedBatch(origin.slice_rows(rows), to_host_array(x[rows]))
                batch.find_incomplete_rows(self.schema, require_positive=False)


@dataclass(frozen=True)
class _ParsedData:
    """The stored rows before the split. Level codes are provisional, because only training rows define levels."""

    source_label: str
    schema: Schema
    roles: ColumnRoles
    labels: list[Label]
    stored: StoredRows
    levels: "TrainingLevels | None"  # None for a matrix source
    schema_warnings: list[str]
    reader_warnings: list[str]
    has_dropped_missing_numbers: bool = False
    dropped_sample: complete_rows.DroppedSample | None = None


class DatasetReader:
    """Parses `inputs` once, and splits the stored rows again for each `read`, as --refit needs."""

    def __init__(self, inputs: Inputs, processes: ProcessGroup, upload_store: StoreUploader = None) -> None:
        self._upload_store = upload_store
        self._inputs = inputs
        self._processes = processes
        self._parsed: _ParsedData | None = None
        self._pending_options: Options | None = None  # those of the first `read`, until --missing auto is applied

    def read(self, options: Options) -> Dataset:
        """The first call's `options` decide how columns are read. Later ones may differ in the split and the model."""
        if self._parsed is None:
            self._parsed = _parse_data(self._inputs, options, self._processes, self._upload_store)
            may_fill = options.missing == "auto" and self._parsed.stored.may_be_incomplete
            if may_fill and not all(map(options.is_target_penalized, self._parsed.schema.target_names)):
                self._pending_options = options
            if self._parsed.stored.unchecked_origin is None:
                self._apply_missing_rule()
        dataset = _build_dataset(self._parsed, self._inputs, options, self._processes)
        if self._pending_options is None:
            return dataset
        return replace(dataset, read_complete_rows=partial(self._read_complete_rows, options))

    def _read_complete_rows(self, options: Options) -> Dataset | None:
        return self.read(options) if self._apply_missing_rule() else None

    def _apply_missing_rule(self) -> bool:
        """Apply --missing auto to all rows, once, so that no split affects it. Return whether rows were dropped."""
        assert self._parsed is not None
        options, self._pending_options = self._pending_options, None
        complete = None if options is None else _select_complete_rows(self._parsed, options, self._processes)
        self._parsed = complete or self._parsed
        return complete is not None


def read_dataset(inputs: Inputs, options: Options, processes: ProcessGroup) -> Dataset:
    """Read this process's rows. All processes must call this together."""
    return DatasetReader(inputs, processes).read(options)


def _parse_data(inputs: Inputs, options: Options, processes: ProcessGroup, upload_store: StoreUploader) -> _ParsedData:
    data = options.data if inputs.data is None else inputs.data
    warnings = []
    if data is None:
        data = demo.generate_houses()
        options = options if options.has_target else replace(options, target=demo.TARGET)
        warnings.append(demo.WARNING)
    validate_reader_options([data, options.validation if inputs.validation is None else None], options)
    batch_format = make_batch_format(inputs, options)
    source = open_source(data, options, batch_format=batch_format)
    inputs = align_to_tokens(inputs, batch_format.sequence_lengths)
    warnings += batch_format.warnings
    y, weight, options = _find_target_and_weight_arrays(source, inputs, options)
    if isinstance(source, MatrixSource) and source.weights is not None:
        if weight is None and options.weight is None:
            weight = to_column_array(source.weights, "weight")
        else:
            warnings.append(f"Ignored the weights that {source.label} contains, because --weight replaces them.")

    labels = find_labels(inputs, options, source)
    label_columns = [label.name for label in labels if label.is_column]
    index_columns = [] if isinstance(source, MatrixSource) else source.index_columns
    roles = assign_roles(source, options, [*label_columns, *index_columns])
    if unused := [name for name in index_columns if name not in (*roles.inputs, *roles.targets, *label_columns)]:
        warnings.append(f"Left out {format_names(unused)}: the index that pandas saved. --features can name it.")
    if y is not None and roles.targets:  # as when a config file names the column
        warnings.append(f"Ignored {format_names(roles.targets)}, because the target array replaces it.")
        roles = replace(roles, targets=[])
    if weight is not None and roles.weight is not None:
        warnings.append(f"Ignored {roles.weight!r}, because the weight array replaces it.")
        roles = replace(roles, weight=None)
    if roles.categorical or options.na_values or options.date_format or any(label.codes is None for label in labels):
        source = to_table_source(source, options)

    def encode_rows(samples: dict[str, Any]) -> _ParsedData:
        target_shape = () if y is None else y.shape
        schema, schema_warnings = infer_schema(source, roles, options, samples, inputs.target, target_shape)
        schema.has_legacy_levels = is_legacy_run(options.resume)
        time_labels, time_warnings = find_time_labels(inputs, options, source, schema)
        all_labels = labels + time_labels
        levels = None
        if not isinstance(source, MatrixSource):
            from torchreg.io.column_types import validate_guessed_types  # imports polars
            from torchreg.io.levels import TrainingLevels

            unread_labels = [label for label in all_labels if label.codes is None]
            levels = TrainingLevels(schema, unread_labels, source.categories)
            if processes.size == 1:
                source.disable_frame_batching()
        auxiliary = AuxiliaryArrays(y, weight, [label for label in all_labels if label.codes is not None])
        stream = encode(source, schema, auxiliary, processes, training_levels=levels, samples=samples)
        stored = wrap_matrix(stream, schema, options, processes, upload_store)
        if stored is None:
            stored = build_row_store(stream, schema, options, processes, len(all_labels))
        if not isinstance(source, MatrixSource):
            validate_guessed_types(source, roles, options, samples, processes)
            schema.decimal = source.number_format.decimal
        if all_labels:
            mappings = [] if levels is None else levels.finalize_labels(processes)
            stored, label_warnings = store_labels(stored, all_labels, mappings, options, processes)
            time_warnings += label_warnings
        reader_warnings = _gather_warnings(stream, processes) + time_warnings
        return _ParsedData(
            source.label, schema, roles, all_labels, stored, levels, warnings + schema_warnings, reader_warnings
        )

    if isinstance(source, MatrixSource):
        return encode_rows({})
    with suppress(InputError):  # the second attempt raises it again, unless types from the first rows caused it
        return encode_rows({})
    from torchreg.io.value_sample import sample_text_columns  # imports polars

    return encode_rows(sample_text_columns(source, [*roles.inputs, *roles.targets, roles.weight], options))


def _find_target_and_weight_arrays(source: Source, inputs: Inputs, options: Options) -> tuple[Any, Any, Options]:
    """Return the target and weight arrays, each None if absent or a column, and `options` without their .npy paths."""
    y = inputs.target
    weight = inputs.weight
    if _is_npy_path(options.target, source.names):
        if options.targets:
            raise InputError(f"--targets would be ignored: --target {options.target!r} holds the targets. Drop one.")
        y = _open_row_values(options.target, inputs)
        options = replace(options, target=None)
    if _is_npy_path(options.weight, source.names):
        weight = _open_row_values(options.weight, inputs)
        options = replace(options, weight=None)
    if y is not None and options.has_target and options.formula:
        raise InputError("The formula's left side is the target. Give no other, or start the formula with ~.")
    if isinstance(source, MatrixSource) and source.targets is not None:
        if y is not None or options.has_target:
            raise InputError(f"{source.label} contains its own targets. Give no --target.")
        y = source.targets
    if y is None and not options.has_target:
        columns = format_names(source.names, 30)
        raise InputError(f"Name the column to predict with --target. {source.label} has {columns}.")
    y = None if y is None else to_column_array(y, "target")
    return y, None if weight is None else to_column_array(weight, "weight"), options


def _open_row_values(path: Any, inputs: Inputs) -> Any:
    values = open_npy(Path(path))
    return values if inputs.sequence_lengths is None else expand_to_tokens(values[:], inputs.sequence_lengths)


def _is_npy_path(name: str | None, columns: list[str]) -> bool:
    return name is not None and name.lower().endswith(".npy") and name not in columns


def _select_complete_rows(parsed: _ParsedData, options: Options, processes: ProcessGroup) -> _ParsedData | None:
    """Return `parsed` without its incomplete rows, or None if there are none, or too few other rows.

    Each target gets the decision that it would get alone.
    """
    schema, stored, roles = parsed.schema, parsed.stored, parsed.roles
    rows = make_rows(stored, options, processes)
    if parsed.levels is not None and schema.levels:
        from torchreg.io.categories import finalize_categories  # imports polars

        levels, codes, _ = finalize_categories(rows, parsed.levels, roles)
        schema = replace(schema, levels=levels)
        rows = replace(rows, store=replace(rows.store, codes=codes))
    missing_codes = complete_rows.find_missing_codes(rows, schema)
    counts = complete_rows.count_missing_cells(rows, schema, missing_codes)
    term_count = complete_rows.count_listed_terms(schema, roles.formula, options)
    filled_targets, scarce_names, drops_rows = [], [], False
    for target, (complete_count, row_count) in enumerate(counts.target_row_counts.T.tolist()):
        if complete_count < row_count:
            is_penalized = options.is_target_penalized(name := schema.target_names[target])
            if is_penalized or not complete_rows.has_enough_rows(complete_count, row_count, term_count):
                filled_targets.append(target)
                scarce_names += [] if is_penalized else [name]
            else:
                drops_rows = True
    if not drops_rows:
        return None
    is_sampled = max(len(schema.target_names), len(schema.numeric_names)) <= MAX_DROPPED_SAMPLE_COLUMNS
    dropped_sample = complete_rows.sample_dropped_rows(rows, schema, missing_codes) if is_sampled else None
    rows = complete_rows.copy_complete_rows(rows, missing_codes, stored.store, filled_targets)
    rows, labels = complete_rows.renumber_labels(rows, parsed.labels)
    reason = counts.format_reason(schema, lists_levels=not filled_targets)
    dropped_counts = stored.dropped_counts + Counter({reason: stored.total_row_count - rows.row_count})
    stored = StoredRows(rows.store, rows.row_count, None, dropped_counts)
    warnings = list(parsed.reader_warnings)
    if scarce_names:
        warnings.append(
            f"Too few complete rows have {format_names(scarce_names, 5)}, so only such targets use filled rows."
        )
    if not can_split(stored, labels, options, processes):  # too few rows or groups remain for the folds
        return None
    return replace(
        parsed,
        labels=labels,
        stored=stored,
        reader_warnings=warnings,
        dropped_sample=dropped_sample,
        roles=replace(roles, explicit_inputs={*roles.explicit_inputs, *schema.levels}),  # fewer rows make no id
        has_dropped_missing_numbers=bool(counts.by_column[: len(schema.numeric_names)].any()),
    )


def _build_dataset(parsed: _ParsedData, inputs: Inputs, options: Options, processes: ProcessGroup) -> Dataset:
    schema = parsed.schema
    stored = parsed.stored
    warnings = list(parsed.schema_warnings)
    if parsed.levels is not None and schema.levels:
        from torchreg.io.categories import finalize_categories  # imports polars

        train, _ = split_rows(stored, parsed.labels, options, processes, parsed.source_label)
        levels, codes, category_warnings = finalize_categories(train, parsed.levels, parsed.roles, options.refit)
        schema = replace(schema, levels=levels)
        stored = stored._replace(store=replace(stored.store, codes=codes))
        warnings += category_warnings
    warnings += parsed.reader_warnings
    if not (schema.numeric_names or schema.levels):
        raise InputError(f"{parsed.source_label} has no column left to predict from. {' '.join(warnings)}".strip())

    train, validation = split_rows(stored, parsed.labels, options, processes, parsed.source_label)
    dropped_counts = stored.dropped_counts
    if inputs.validation is not None or isinstance(options.validation, str):
        data = options.validation if inputs.validation is None else inputs.validation
        stream = encode_validation_data(data, schema, options, processes)
        stored_validation = build_row_store(stream, schema, options, processes)
        warnings += _gather_warnings(stream, processes)
        if not stored_validation.total_row_count:
            assert stream.source is not None
            raise InputError(f"{stream.source.label} has no rows to validate on. Add rows, or use --validation 0.")
        validation = make_rows(stored_validation, options, processes)
        dropped_counts = dropped_counts + stored_validation.dropped_counts
    warnings += [f"Dropped {format_count(count, 'row')} {reason}." for reason, count in dropped_counts.items()]
    cluster_names = [label.name for label in parsed.labels if label.role == "cluster"]
    cluster_names = cluster_names or [label.name for label in parsed.labels if label.role == "group"]
    return Dataset(
        schema,
        train,
        validation,
        dropped_counts.total(),
        warnings,
        cluster_names,
        parsed.roles.formula,
        stored.unchecked_origin,
        parsed.has_dropped_missing_numbers,
        parsed.dropped_sample,
    )


def _gather_warnings(stream: BatchStream, processes: ProcessGroup) -> list[str]:
    """Return the reader's warnings from all processes, without duplicates."""
    return list(dict.fromkeys(warning for warnings in processes.all_gather(stream.warnings) for warning in warnings))
