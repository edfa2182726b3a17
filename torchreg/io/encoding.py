"""`encode`: convert a source to batches of arrays under a schema, for training, validation and prediction alike."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from torchreg.data.blocks import is_scipy_sparse
from torchreg.errors import InputError
from torchreg.io.columns import resolve_columns
from torchreg.io.encoded_batch import EncodedBatch, to_target_array
from torchreg.io.labels import Label
from torchreg.io.readers.matrix import MatrixSource, to_float_array
from torchreg.io.readers.sources import Source
from torchreg.io.schema import Schema
from torchreg.runtime.process_group import SINGLE_PROCESS, ProcessGroup

if TYPE_CHECKING:
    from torchreg.io.levels import TrainingLevels


@dataclass(frozen=True)
class AuxiliaryArrays:
    """Targets, weights and labels that were passed beside the source, with one entry for each of its rows."""

    y: Any = None  # (rows,) or (rows, targets): an array, tensor or DiskArray
    weight: Any = None  # (rows,), of the same types
    labels: list[Label] = field(default_factory=list)

    @property
    def lengths(self) -> list[tuple[str, int]]:
        """The role and the length of each array."""
        arrays = [("target", self.y), ("weight", self.weight), *((label.role, label.codes) for label in self.labels)]
        return [(role, len(values)) for role, values in arrays if values is not None]

    def validate_lengths(self, row_count: int) -> None:
        for role, length in self.lengths:
            if length != row_count:
                raise InputError(
                    f"The {role} has {length:,} values and the data has {row_count:,} rows. Give one for each row."
                )

    def stack_labels(self, rows: slice, leading: np.ndarray | None = None) -> np.ndarray | None:
        """Return the (rows, labels) codes of `rows`, to the right of the columns of `leading`."""
        columns = [] if leading is None else [leading]
        columns += [label.codes[rows] for label in self.labels if label.codes is not None]
        return np.column_stack(columns) if columns else None

    def attach_rows(self, batch: EncodedBatch, rows: slice) -> EncodedBatch:
        """Return `batch`, which holds `rows` of the source, with the same rows of these arrays."""
        return replace(
            batch,
            y=batch.y if self.y is None else to_target_array(self.y[rows]),
            weight=batch.weight if self.weight is None else to_float_array(self.weight[rows]).astype(np.float64),
            labels=self.stack_labels(rows, batch.labels),
        )


@dataclass(frozen=True)
class BatchStream:
    """This process's encoded batches, in row order. They are read lazily, and can be iterated once."""

    batches: Iterator[EncodedBatch]
    source: Source | None = None
    has_weights: bool = False
    matrix_view: EncodedBatch | None = None  # for a matrix source: the rows of all processes, without conversion

    def __iter__(self) -> Iterator[EncodedBatch]:
        return self.batches

    @property
    def warnings(self) -> list[str]:
        """The files and lines that the reader skipped. Complete only after the last batch."""
        return [] if self.source is None else list(self.source.warnings)


def encode(
    source: Source,
    schema: Schema,
    auxiliary: AuxiliaryArrays,
    processes: ProcessGroup = SINGLE_PROCESS,
    *,
    training_levels: "TrainingLevels | None" = None,
    samples: dict[str, Any] | None = None,
    keep: Sequence[str] = (),
    detect_totals_by_sum: bool = True,
) -> BatchStream:
    """Encode the columns that `schema` names. The batches' methods then validate missing and infinite cells.

    Args:
        auxiliary: Has targets only if `schema.target_columns` is empty, and weights only if `weight_column` is None.
        training_levels: Accumulates the levels of the training data. Without it, levels are looked up in `schema`.
        samples: For training data, each `ValueSample` to add its column's cells to. See `infer_column_types`.
        keep: Columns to copy unchanged to `EncodedBatch.passthrough`.
        detect_totals_by_sum: See `totals.iter_chunks_without_total`.
    """
    has_weights = schema.weight_column is not None or auxiliary.weight is not None
    if isinstance(source, MatrixSource):
        x, auxiliary = _split_matrix(source, schema, auxiliary)
        view = EncodedBatch(source.origin, x, None, auxiliary.y, auxiliary.weight, auxiliary.stack_labels(slice(None)))
        return BatchStream(_iter_matrix_batches(source, view, auxiliary, processes), source, has_weights, view)

    from torchreg.io.table_encoder import TableEncoder  # imports polars

    encoder = TableEncoder(source, schema, training_levels, samples, keep)
    if auxiliary.lengths:  # every process must encode all rows, to know their offsets in the auxiliary arrays
        batches = _attach_auxiliary(encoder.iter_batches(SINGLE_PROCESS, detect_totals_by_sum), auxiliary, processes)
    else:
        batches = encoder.iter_batches(processes, detect_totals_by_sum)
    return BatchStream(batches, source, has_weights)


def _split_matrix(matrix: MatrixSource, schema: Schema, auxiliary: AuxiliaryArrays) -> tuple[Any, AuxiliaryArrays]:
    """Return the input columns, and `auxiliary` completed by the schema's target and weight columns."""

    def resolve(names: list[str]) -> list[str]:
        return names if names == matrix.names else resolve_columns(names, matrix.names, matrix.label)

    x = matrix.select_columns(resolve(schema.numeric_names))
    if targets := schema.target_columns:
        y = matrix.select_columns(resolve(targets)) if len(targets) > 1 else matrix.get_column(*resolve(targets))
        auxiliary = replace(auxiliary, y=y.toarray() if is_scipy_sparse(y) else y)
    if schema.weight_column is not None:
        auxiliary = replace(auxiliary, weight=matrix.get_column(*resolve([schema.weight_column])))
    auxiliary.validate_lengths(len(matrix))
    return x, auxiliary


def _iter_matrix_batches(
    matrix: MatrixSource, view: EncodedBatch, auxiliary: AuxiliaryArrays, processes: ProcessGroup
) -> Iterator[EncodedBatch]:
    """Yield this process's batches of `view`, which holds all rows of `matrix`, with their rows of `auxiliary`."""
    for chunk_index, rows in list(enumerate(matrix.get_batch_slices()))[processes.rank :: processes.size]:
        x = view.x if is_scipy_sparse(view.x) else view.x[rows]  # a sparse matrix is one batch, and slicing copies it
        yield auxiliary.attach_rows(EncodedBatch(view.origin.slice_rows(rows), x, chunk_index=chunk_index), rows)


def _attach_auxiliary(
    batches: Iterable[EncodedBatch], auxiliary: AuxiliaryArrays, processes: ProcessGroup
) -> Iterator[EncodedBatch]:
    """From the `batches` of all processes, yield this process's with their rows of `auxiliary`."""
    min_length = min(length for _, length in auxiliary.lengths)
    row_count = 0
    for batch in batches:
        rows = slice(row_count, row_count + len(batch))
        row_count = rows.stop
        if batch.chunk_index % processes.size == processes.rank and row_count <= min_length:
            yield auxiliary.attach_rows(batch, rows)
    auxiliary.validate_lengths(row_count)
