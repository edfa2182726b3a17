"""Convert the polars batches of a table source to numeric arrays and level codes, as the schema prescribes."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

import numpy as np
import polars as pl

from torchreg.errors import format_count
from torchreg.io.column_types import count_elements, is_opaque, is_vector
from torchreg.io.columns import resolve_columns
from torchreg.io.encoded_batch import EncodedBatch, to_target_array
from torchreg.io.level_names import join_parts, to_level_names
from torchreg.io.levels import FixedLevels, GrowingLevels, TrainingLevels, factorize_cells
from torchreg.io.parsing import dates, units
from torchreg.io.parsing.numbers import NumberFormat, is_number
from torchreg.io.readers.table import Batch, Columns, Table, TableSource
from torchreg.io.schema import MISSING_LEVEL, Schema
from torchreg.io.totals import iter_chunks_without_total
from torchreg.io.value_sample import ValueSample
from torchreg.runtime.process_group import ProcessGroup
from torchreg.runtime.threads import map_in_threads, prefetch_items

MIN_THREADED_ROWS = 2**18  # of an in-memory frame, from which its categories are encoded in parallel
_NOT_NUMERIC = (
    "is not a number. Correct it, mark it with --na-values, or name the column in --categorical or --exclude."
)

type FloatType = type[pl.Float32] | type[pl.Float64]


class TableEncoder:
    """Encodes the columns that `schema` names. `encoding.encode` describes the arguments."""

    def __init__(
        self,
        source: TableSource,
        schema: Schema,
        training_levels: TrainingLevels | None,
        samples: dict[str, ValueSample] | None,
        keep: Sequence[str],
    ) -> None:
        self._source = source
        self._schema = schema
        self._inputs = schema.collapse_vectors(schema.numeric_names)
        self._targets = schema.target_columns
        self._weight = schema.weight_column
        self._keep = keep
        self._is_training = samples is not None
        self._samples = {name: sample for name, sample in (samples or {}).items() if sample.guessed_type}
        self._labels = training_levels.labels if training_levels else {}
        self._levels: Mapping[str, GrowingLevels | FixedLevels]
        if training_levels:
            self._levels = training_levels.categories
        else:
            self._levels = {name: FixedLevels(schema, name) for name in schema.levels}
        numeric = [*self._inputs, *self._targets, *([] if self._weight is None else [self._weight])]
        self._unit_by_column = {name: schema.units.get(name) for name in numeric if name not in schema.date_formats}
        self._number_columns = [name for name, unit in self._unit_by_column.items() if unit is None]
        self._text_columns = [
            *schema.date_formats,
            *schema.category_columns,
            *(label.name for label in self._labels if label.role != "time" or label.parse),
        ]
        self._text_columns += [*keep, *(name for name in numeric if name in schema.units)]
        self._x_dtype = _choose_float_type(source, self._inputs)
        self._y_dtype = _choose_float_type(source, self._targets)
        # A sample without a guess shows that the first rows were misleading, so later rows may decide the mark.
        self._infer_decimal_marks(reads_all_rows=len(self._samples) < len(samples or ()))

    def iter_batches(self, processes: ProcessGroup, detect_totals_by_sum: bool) -> Iterator[EncodedBatch]:
        """Yield this process's batches. Chunks are assigned to the processes round-robin."""
        columns = list(dict.fromkeys([*self._number_columns, *self._text_columns]))
        # The reader's number parsing also blanks missing markers, which passthrough columns must preserve.
        parsed = set() if self._keep else set(self._number_columns) - set(self._text_columns)

        def iter_chunks(table: Table) -> Iterator[Iterable[Batch]]:
            if not table.may_have_totals:
                return table.iter_chunks(columns, parsed)
            return iter_chunks_without_total(
                table, columns, parsed, self._unit_by_column, self._schema.date_formats, detect_totals_by_sum
            )

        chunks = itertools.chain.from_iterable(map(iter_chunks, self._source.tables))
        local_chunks = itertools.islice(enumerate(chunks), processes.rank, None, processes.size)
        batches = ((chunk_index, batch) for chunk_index, chunk in local_chunks for batch in chunk)
        for chunk_index, batch in batches if self._source.in_memory else prefetch_items(batches):
            yield self._encode_batch(batch, chunk_index)

    def _infer_decimal_marks(self, reads_all_rows: bool) -> None:
        """Infer each table's decimal mark. A table that does not show it takes that of the others, if they agree."""
        names = list(self._unit_by_column)
        for table in self._source.tables:
            keys = resolve_columns(names, table.names, table.label, table.hint)
            head = {name: table.head[key] for name, key in zip(names, keys, strict=True)}
            self._infer_decimal(table.number_format, head)
            batches = itertools.chain.from_iterable(table.iter_chunks(names) if reads_all_rows else ())
            while table.number_format.decimal is None and (batch := next(batches, None)):
                self._infer_decimal(table.number_format, batch.columns)
        if len(marks := {table.number_format.decimal for table in self._source.tables} - {None}) == 1:
            for table in self._source.tables:
                (table.number_format.decimal,) = marks

    def _infer_decimal(self, number_format: NumberFormat, columns: Columns) -> None:
        amounts = (
            units.strip_unit(columns[name].str.strip_chars(), unit) if unit else columns[name]
            for name, unit in self._unit_by_column.items()
            if columns[name].dtype == pl.String
        )
        if number_format.decimal is None and (text_columns := list(amounts)):
            number_format.infer_decimal(pl.concat(text_columns))

    def _encode_batch(self, batch: Batch, chunk_index: int) -> EncodedBatch:
        if not self._is_training:  # training data is read again if a cell contradicts the assumed mark
            self._infer_decimal(batch.number_format, batch.columns)
        x = self._encode_matrix(batch, self._inputs, self._x_dtype)
        y = to_target_array(self._encode_matrix(batch, self._targets, self._y_dtype)) if self._targets else None
        weight = None if self._weight is None else self._encode_matrix(batch, [self._weight], pl.Float64)[:, 0]

        def encode_category(name: str) -> tuple[np.ndarray, np.ndarray]:
            keeps_order = self._schema.has_legacy_levels  # whose sort breaks ties by the order of appearance
            return self._encode_category(batch, name, self._levels[name], chunk_index, keeps_order)

        codes = missing_mask = None
        if self._levels:
            map_columns = map_in_threads if self._source.in_memory and len(x) >= MIN_THREADED_ROWS else map
            encoded = map_columns(encode_category, self._levels)
            codes, missing_mask = (np.stack(columns).T for columns in zip(*encoded, strict=True))
        label_columns = []
        for label, levels in self._labels.items():
            if label.role == "time":
                times = label.parse(batch) if label.parse else x[:, self._schema.numeric_names.index(label.name)]
                label_columns.append(times.astype(np.float64))
                continue
            label_codes, is_missing = self._encode_category(batch, label.name, levels, chunk_index)
            label.validate_complete(is_missing, batch.origin)
            label_columns.append(label_codes)
        labels = np.column_stack(label_columns) if label_columns else None
        passthrough = {name: batch.columns[name] for name in self._keep}
        return EncodedBatch(batch.origin, x, codes, y, weight, labels, missing_mask, passthrough, chunk_index)

    def _encode_matrix(self, batch: Batch, names: Sequence[str], dtype: FloatType) -> np.ndarray:
        """Return the (rows, elements) values of the columns `names`, with NaN for missing cells."""
        order: Literal["fortran", "c"] = "fortran" if self._source.in_memory else "c"  # files are spooled by row
        blocks = []
        for are_vectors, adjacent in itertools.groupby(names, self._schema.vector_lengths.__contains__):
            if are_vectors:
                blocks += [_encode_vectors(batch, name, self._schema.vector_lengths[name], dtype) for name in adjacent]
            else:
                columns = {str(index): self._parse_column(batch, name, dtype) for index, name in enumerate(adjacent)}
                blocks.append(pl.DataFrame(columns).to_numpy(order=order))
        values = blocks[0] if len(blocks) == 1 else np.hstack(blocks or [np.empty((len(batch.origin.row_numbers), 0))])
        markers = batch.number_format.parse_numeric_markers()
        return np.where(np.isin(values, np.array(markers, values.dtype)), np.nan, values) if markers else values

    def _parse_column(self, batch: Batch, name: str, dtype: FloatType) -> pl.Series:
        """Return a scalar column as numbers. Dates become days since 1970, and durations seconds."""
        cells = batch.columns[name]
        unit = self._schema.units.get(name)
        is_date = name in self._schema.date_formats
        if cells.dtype == dtype and not is_date:
            return cells
        if cells.dtype.is_temporal():
            return units.to_seconds(cells) if unit else dates.to_elapsed_days(cells)
        date_format = self._schema.date_formats.get(name) or dates.DATE_FORMATS[0]
        is_numeric = cells.dtype.is_numeric() and not dates.is_numeric_format(date_format)
        if is_numeric or cells.dtype in (pl.Boolean, pl.Null):
            return cells.cast(dtype)  # in a date column, numbers are days
        if is_opaque(cells.dtype):
            raise batch.origin.make_error(0, name, f"the cell holds {cells.dtype.base_type()}. Give a single number.")
        text = batch.number_format.mask_missing(dates.to_date_text(cells))
        if name in self._samples:
            self._samples[name].add_cells(text)
        if is_date:
            century_start = self._schema.century_starts.get(name, dates.DEFAULT_CENTURY_START)
            values = dates.parse_dates(text, date_format, century_start)
        elif unit:
            values = units.parse_quantities(text, unit, batch.number_format)
            text = text.replace(unit, None)  # a unit without a number is a missing cell
        else:
            values = batch.number_format.parse_numbers(text)
        if values.null_count() == text.null_count():
            return values
        row = int((values.is_null() & text.is_not_null()).arg_true()[0])
        if is_date:
            problem = (
                f"is not a date like {date_format}. Correct it, or use --date-format, --na-values or --categorical."
            )
        elif unit and (unit in units.CLOCK_PATTERNS or not is_number(units.strip_unit(text, unit)[row])):
            problem = f"is not in {unit}, unlike the other cells. Convert it, or use --na-values or --categorical."
        elif unit or is_number(text[row]):
            problem = "depends on whether the decimal mark is '.' or ','. Specify it with --decimal, or correct it."
        elif name in self._inputs:
            problem = _NOT_NUMERIC
        else:
            problem = "is not a number, as targets and weights must be. Correct it, or mark it with --na-values."
        raise batch.origin.make_error(row, name, f"{text[row][:60]!r} {problem}")

    def _encode_category(
        self, batch: Batch, name: str, levels: GrowingLevels | FixedLevels, chunk_index: int, keeps_order: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's level code, and the mask of missing cells. Only distinct cells are converted to text."""
        is_legacy = self._schema.has_legacy_levels
        if crossed := self._schema.crossed_columns.get(name):
            distinct, indices = _factorize_crossed_columns(batch, crossed, is_legacy)
        else:
            distinct, indices = _factorize_column(batch, name, keeps_order)
        raw_text = distinct.cast(pl.String)
        is_integer = distinct.dtype.is_integer() and not batch.number_format.parse_numeric_markers()
        text = raw_text if is_integer else to_level_names(distinct, batch.number_format, is_legacy)
        if name in self._samples:
            self._samples[name].add_cells(text, np.bincount(indices))
        is_missing = text.is_null().to_numpy()
        if is_integer or text.equals(raw_text):
            codes = levels.encode_levels(text.fill_null(MISSING_LEVEL), chunk_index)
        else:  # formatting may have made several cells equal
            merged, merged_indices = factorize_cells(text.fill_null(MISSING_LEVEL))
            codes = levels.encode_levels(merged, chunk_index)[merged_indices]
        if isinstance(levels, GrowingLevels) and not distinct.dtype.is_numeric():
            levels.is_text[codes] = True
        row_codes = indices if np.array_equal(codes, np.arange(len(codes))) else codes.take(indices)
        return row_codes, is_missing.take(indices) if is_missing.any() else np.zeros(len(indices), bool)


def _choose_float_type(source: TableSource, names: Sequence[str]) -> FloatType:
    """Return Float32 if every table stores the columns `names` as float32 or float16, and otherwise Float64."""
    for table in source.tables:
        for name in resolve_columns(names, table.names, table.label, table.hint):
            if getattr(dtype := table.head[name].dtype, "inner", dtype) not in (pl.Float32, pl.Float16):
                return pl.Float64
    return pl.Float32


def _encode_vectors(batch: Batch, name: str, length: int, dtype: FloatType) -> np.ndarray:
    """Return a list column as (rows, length). A missing vector has NaN in every element."""
    cells = batch.columns[name]
    if cells.null_count() == len(cells):
        cells = pl.repeat(None, len(cells), dtype=pl.Array(dtype, length), eager=True)
    if not is_vector(cells.dtype):
        raise batch.origin.make_error(0, name, f"the cell is no list of {length:,} numbers. Give one in each row.")
    lengths = count_elements(cells)
    if (is_mismatch := lengths != length).any():
        row = int(is_mismatch.arg_true()[0])
        size = format_count(lengths[row], "element")
        raise batch.origin.make_error(row, name, f"the vector has {size}, not {length:,}. Give all vectors one length.")
    return cells.cast(pl.Array(dtype, length)).to_numpy()


def _factorize_column(batch: Batch, name: str, keeps_order: bool = True) -> tuple[pl.Series, np.ndarray]:
    """Return the distinct cells of the column `name`, and each row's index among them."""
    if is_opaque((cells := batch.columns[name]).dtype):
        raise batch.origin.make_error(0, name, f"the cell holds {cells.dtype.base_type()}. Give a single label.")
    distinct, indices = factorize_cells(cells, keeps_order)
    return distinct.dt.to_string("polars") if distinct.dtype == pl.Duration else distinct, indices


def _factorize_crossed_columns(batch: Batch, names: Sequence[str], is_legacy: bool) -> tuple[pl.Series, np.ndarray]:
    """Factorize the columns' levels joined by colons. The result is missing where any of the columns is."""
    factorized = (_factorize_column(batch, name) for name in names)
    parts = [to_level_names(cells, batch.number_format, is_legacy).gather(indices) for cells, indices in factorized]
    return factorize_cells(join_parts(parts))
