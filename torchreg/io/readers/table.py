"""The source type for tabular data, and `Table`, the interface that each tabular format implements."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from torchreg.config.options import Options
from torchreg.errors import format_names
from torchreg.io.columns import HEAD_ROW_COUNT, INDEX_COLUMN_NAMES, RowOrigin, normalize_name, resolve_columns
from torchreg.io.parsing.headers import normalize_column_names
from torchreg.io.parsing.numbers import NumberFormat

type Columns = dict[str, pl.Series]
type LevelOrder = Sequence[str] | pl.Series  # the levels of an ordered category; empty if it is unordered
type RawBatches = Iterable[tuple[Columns, Sequence[int]]]  # columns, with each row's number for error messages


def to_columns(frame: pl.DataFrame, names: Sequence[str] | None = None) -> Columns:
    """Key the series by `names`, and clear their names: polars treats a name such as * or ^a$ as a pattern."""
    return {name: cells.alias("") for name, cells in zip(names or frame.columns, frame.get_columns(), strict=True)}


@dataclass(frozen=True)
class Batch:
    columns: Columns
    origin: RowOrigin
    number_format: NumberFormat


class Table(ABC):
    """One file or frame. A subclass sets `label`, `head` and `number_format`, and implements `_iter_raw_chunks`.

    A chunk is a sequence of consecutive batches, and the unit of work that is assigned to a process.
    """

    label: str  # the table's name in messages
    head: Columns  # the first rows, for type inference
    number_format: NumberFormat
    unnamed_columns: Collection[str] = ()
    index_columns: Sequence[str] = ()  # the saved index of a pandas frame
    categories: Mapping[str, LevelOrder] = {}  # the columns whose stored dtype is categorical
    warnings: Sequence[str] = ()
    hint = ""  # appended to the error for a missing column
    in_memory = False
    single_batch = False  # whether an in-memory frame is read as one batch
    may_have_totals = False  # whether the last row may be a spreadsheet's totals
    partition: Mapping[str, str | None] = {}  # constant columns from Hive directories, such as region=north

    @property
    def names(self) -> list[str]:
        return list(self.head)

    def add_partition(self, values: Mapping[str, str | None]) -> None:
        """Add a constant string column for each of the partition `values` that is not a stored column."""
        self.partition = {name: value for name, value in values.items() if name not in self.head}
        self.head = self.head | self._repeat_partition(len(next(iter(self.head.values()), ())))

    def iter_chunks(self, columns: Sequence[str], numeric_columns: Collection[str] = ()) -> Iterator[Iterable[Batch]]:
        """Yield `columns` in row order. A chunk is parsed only when iterated, so a process can skip it cheaply.

        A text reader may return the `numeric_columns` as floats instead of strings.
        """
        resolved = dict(zip(columns, resolve_columns(columns, self.names, self.label, self.hint), strict=True))
        stored = [name for name in dict.fromkeys(resolved.values()) if name not in self.partition] or self.names[:1]

        def make_batch(raw: Columns, row_numbers: Sequence[int]) -> Batch:
            raw = raw | self._repeat_partition(len(row_numbers))
            selected = {name: raw[key] for name, key in resolved.items()}
            return Batch(selected, RowOrigin(self.label, row_numbers), self.number_format)

        for chunk in self._iter_raw_chunks(stored, {resolved[name] for name in numeric_columns}):
            yield (make_batch(raw, row_numbers) for raw, row_numbers in chunk if len(row_numbers))

    def _repeat_partition(self, row_count: int) -> Columns:
        return {
            name: pl.repeat(value, row_count, dtype=pl.String, eager=True).alias("")
            for name, value in self.partition.items()
        }

    @abstractmethod
    def _iter_raw_chunks(self, columns: list[str], numeric_columns: set[str]) -> Iterator[RawBatches]:
        """Yield the batches of each chunk, with at least `columns`."""


class TypedTable(Table):
    """A table whose format stores dtypes. `decimal` is the default mark for numbers in its string columns."""

    categories: dict[str, LevelOrder]

    def __init__(self, head: pl.DataFrame, label: str, options: Options, decimal: str | None) -> None:
        names = normalize_column_names(head.columns, label)
        self._stored_names = dict(zip(names, head.columns, strict=True))
        self.label = label
        self.head = to_columns(head, names)
        self.unnamed_columns = {name for name, key in self._stored_names.items() if key in INDEX_COLUMN_NAMES}
        self.number_format = NumberFormat(options.na_values, options.decimal, decimal or ".")
        self.categories = {
            name: dtype.categories if isinstance(dtype, pl.Enum) else ()
            for name, dtype in zip(names, head.dtypes, strict=True)
            if isinstance(dtype, pl.Enum | pl.Categorical)
        }

    def _count_cells_per_row(self, columns: list[str]) -> int:
        """Count each element of a vector column as a cell."""
        vectors = (self.head[name] for name in columns if self.head[name].dtype in (pl.List, pl.Array))
        return len(columns) + sum(len(cells.explode()) // max(1, cells.count()) for cells in vectors)


class TableSource:
    """The concatenation of `tables`. The first defines the columns, and the attributes that `Table` documents."""

    def __init__(self, tables: list[Table], warnings: Iterable[str] = ()) -> None:
        first = tables[0]
        self.tables = tables
        self.names = first.names
        self.label = first.label
        self.hint = first.hint
        self.head = first.head
        self.number_format = first.number_format
        self.in_memory = first.in_memory
        self.unnamed_columns = first.unnamed_columns
        self.index_columns = list(first.index_columns)
        self.categories = first.categories
        self._warnings = list(warnings)

    @property
    def warnings(self) -> list[str]:
        """The warnings so far. If the tables have more than six, the first five and a count."""
        warnings = list(dict.fromkeys(warning for table in self.tables for warning in table.warnings))
        if len(warnings) > 6:
            warnings[5:] = [f"{len(warnings) - 5:,} more notes like these are not shown."]
        return self._warnings + warnings

    def collect_extra_column_warnings(self) -> list[str]:
        """Warn about columns that a later table has and the first lacks."""
        known = set(map(normalize_name, self.names)) if len(self.tables) > 1 else set()
        extra = {name: None for table in self.tables[1:] for name in table.names if normalize_name(name) not in known}
        return [f"Left out {format_names(list(extra))}: not in the first file, {self.label}."] if extra else []

    def disable_frame_batching(self) -> None:
        """Read each in-memory frame as one batch, which saves the copy that concatenates batches."""
        for table in self.tables:
            table.single_batch = True

    def iter_batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        return (batch for table in self.tables for chunk in table.iter_chunks(columns) for batch in chunk)

    def iter_valid_cells(self, name: str) -> Iterator[pl.Series]:
        """Yield the non-missing cells of column `name`, one batch at a time."""
        return (self._drop_missing(batch.columns[name]) for batch in self.iter_batches([name]))

    def sample_valid_cells(self, name: str) -> pl.Series:
        """Return up to HEAD_ROW_COUNT non-missing cells of column `name`, from the first batch that has any."""
        (key,) = [name] if name in self.head else resolve_columns([name], self.names, self.label, self.hint)
        if key in self.tables[0].partition:  # constant within each file, so sample every file
            return self._drop_missing(pl.concat([table.head[key] for table in self.tables if key in table.partition]))
        batches = itertools.chain([self._drop_missing(self.head[key])], self.iter_valid_cells(name))
        return next((cells.head(HEAD_ROW_COUNT) for cells in batches if len(cells)), pl.Series())

    def _drop_missing(self, cells: pl.Series) -> pl.Series:
        if cells.dtype == pl.String:
            return self.number_format.mask_missing(cells).drop_nulls()
        cells = cells.drop_nulls() if cells.has_nulls() else cells  # the tests are far cheaper than the polars calls
        return cells.drop_nans() if cells.dtype.is_float() and np.isnan(cells.to_numpy()).any() else cells
