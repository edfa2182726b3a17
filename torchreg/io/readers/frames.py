"""Tables in memory: pandas and polars frames, dictionaries of columns, lists of rows, and arrays."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from torchreg.config.options import Options
from torchreg.errors import InputError
from torchreg.io.columns import HEAD_ROW_COUNT, make_row_numbers
from torchreg.io.parsing.headers import normalize_column_names
from torchreg.io.readers.matrix import MatrixSource, to_float_array, to_host_array
from torchreg.io.readers.series import to_series
from torchreg.io.readers.table import LevelOrder, RawBatches, TypedTable, to_columns

BATCH_CELLS = 2**24
MAX_BATCH_ROWS = 2**20


class FrameTable(TypedTable):
    """`row_numbers` identify the rows of `frame` in messages. By default they are consecutive."""

    in_memory = True

    def __init__(
        self, frame: pl.DataFrame, label: str, options: Options, decimal: str | None, row_numbers: Sequence[int] = ()
    ) -> None:
        super().__init__(frame.head(HEAD_ROW_COUNT), label, options, decimal)
        self._frame = frame
        self._row_numbers = row_numbers or make_row_numbers(label, len(frame))

    def _iter_raw_chunks(self, columns: list[str], numeric_columns: set[str]) -> Iterator[RawBatches]:
        step = row_count = len(self._frame)
        if not self.single_batch:
            step = min(MAX_BATCH_ROWS, BATCH_CELLS // self._count_cells_per_row(columns))
        step = max(1, step)
        names = list(self._stored_names)
        for start in range(0, row_count, step):
            yield [(to_columns(self._frame.slice(start, step), names), self._row_numbers[start : start + step])]


class MatrixTable(TypedTable):
    """A dense MatrixSource as a table, for options that apply to columns, such as `categorical`."""

    def __init__(self, matrix: MatrixSource, options: Options) -> None:
        self._matrix = matrix
        self.in_memory = matrix.in_memory
        super().__init__(self._read_frame(slice(0, HEAD_ROW_COUNT)), matrix.label, options, None)

    def _read_frame(self, rows: slice) -> pl.DataFrame:
        values = to_host_array(self._matrix.values[rows])
        values = values if values.dtype.kind in "iu" else to_float_array(values)
        return pl.from_numpy(values, schema=self._matrix.names, orient="row")

    def _read_chunk(self, rows: slice) -> RawBatches:
        yield to_columns(self._read_frame(rows)), self._matrix.origin.row_numbers[rows]

    def _iter_raw_chunks(self, columns: list[str], numeric_columns: set[str]) -> Iterator[RawBatches]:
        return map(self._read_chunk, self._matrix.get_batch_slices())


def open_frame(data: Any, label: str, options: Options, decimal: str | None) -> FrameTable:
    """Open a pandas or polars frame, an Arrow table, a mapping of columns, or a list of mappings as rows.

    `label` names the data in messages, and `decimal` is the default decimal mark of its string columns.
    """
    categories: dict[str, LevelOrder] = {}
    if isinstance(data, list):
        if invalid := [index for index, row in enumerate(data) if not isinstance(row, Mapping)]:
            raise InputError(f"{label}, row {invalid[0]}: this is not a dictionary, unlike row 0. Give one per row.")
        data = {name: [row.get(name) for row in data] for name in dict.fromkeys(key for row in data for key in row)}
    try:
        if hasattr(data, "iloc") or isinstance(data, Mapping):
            items = list(data.items())
            keys = [str(key) if isinstance(key, str) else f"x{key}" for key, _ in items]
            columns = {}
            for key, name, (_, cells) in zip(keys, normalize_column_names(keys, label), items, strict=True):
                columns[key] = to_series(cells, key)
                if hasattr(cells, "iloc") and hasattr(cells, "cat"):  # categorical even if its levels are numbers
                    categories[name] = cells.cat.categories.astype("string").tolist() if cells.cat.ordered else ()
            _validate_equal_lengths(columns, label)
            frame = pl.DataFrame(columns)
        else:
            frame = data.collect() if isinstance(data, pl.LazyFrame) else pl.DataFrame(data, strict=False)
    except (TypeError, pl.exceptions.PolarsError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"The data must be a path, a data frame, an array or a tensor: {cause}") from None
    table = FrameTable(frame, label, options, decimal)
    table.categories |= categories
    return table


def _validate_equal_lengths(columns: dict[str, pl.Series], label: str) -> None:
    name_by_length = {len(cells): name for name, cells in columns.items()}
    if len(name_by_length) > 1:
        examples = " and ".join(f"{length:,} in {name!r}" for length, name in list(name_by_length.items())[:2])
        raise InputError(f"{label} has columns of different lengths: {examples}. Give each a value for every row.")
