"""Write predictions as CSV or Parquet, one batch at a time."""

import gzip
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO

import polars as pl
from torch import Tensor

from torchreg.errors import InputError
from torchreg.io.encoded_batch import EncodedBatch
from torchreg.io.parsing.numbers import NUMBER_PATTERN
from torchreg.io.readers.files import list_data_files
from torchreg.io.readers.table import Columns
from torchreg.runtime.atomic_write import replace_atomically, write_stdout

OUTPUT_SUFFIXES = (".csv", ".csv.gz", ".parquet")
SPREADSHEET_FORMULA_PATTERN = r"^[\s]*[=+\-@]|^[\t\r]"

type Predictions = Iterable[tuple[EncodedBatch, Tensor]]  # each batch with its (rows, output columns) values


def validate_output_path(output: Path, data: str) -> None:
    """Raise `InputError` unless `output` has a valid suffix and directory, and is not in the path or glob `data`."""
    if not (output.name.lower().endswith(OUTPUT_SUFFIXES) or output.is_char_device() or output.is_fifo()):
        raise InputError(f"--output must end in .csv, .csv.gz or .parquet, unlike {output}.")
    if not output.parent.is_dir():
        raise InputError(f"There is no directory {output.parent} for --output. Create it first.")
    if output.exists() and any(output.samefile(file) for file in list_data_files(data)[0]):
        raise InputError(f"--output {output} is also the input, which would be overwritten. Choose another file.")


def write_predictions(predictions: Predictions, keep: Sequence[str], names: Sequence[str], output: Path | None) -> None:
    """Write the `keep` columns, then the predicted columns under `names`. Without `output`, write CSV to stdout."""
    tables = _iter_output_columns(predictions, keep, names)
    if output is None:
        return _write_csv(tables, lambda text: write_stdout(text, "the predictions"))
    with replace_atomically(output) as file:
        if output.suffix.lower() == ".parquet":
            return _write_parquet(tables, file)
        with gzip.GzipFile("", "wb", fileobj=file) if output.suffix.lower() == ".gz" else nullcontext(file) as stream:
            return _write_csv(tables, lambda text: stream.write(text.encode()))


def _iter_output_columns(predictions: Predictions, keep: Sequence[str], names: Sequence[str]) -> Iterator[Columns]:
    """Yield at least one table, so that data without rows still gets a header."""
    if conflicts := set(keep) & set(names):
        raise InputError(f"--keep {conflicts.pop()} conflicts with the output column of that name. Rename it.")
    is_empty = True
    for batch, values in predictions:
        is_empty = False
        columns = (pl.Series(column).fill_nan(None) for column in values.cpu().numpy().T)
        yield batch.passthrough | dict(zip(names, columns, strict=True))
    if is_empty:
        yield dict.fromkeys(keep, pl.Series(dtype=pl.String)) | dict.fromkeys(names, pl.Series(dtype=pl.Float64))


def _write_csv(tables: Iterable[Columns], write: Callable[[str], object]) -> None:
    for table_index, columns in enumerate(tables):
        if any(cells.dtype.is_nested() or cells.dtype == pl.Binary for cells in columns.values()):
            raise InputError("CSV cannot hold a --keep column of lists or bytes. Write to a .parquet file.")
        frame = pl.DataFrame({str(index): _escape_formulas(cells) for index, cells in enumerate(columns.values())})
        if table_index == 0:
            header = _escape_formulas(pl.Series(list(columns))).to_frame().transpose()
            write(header.write_csv(include_header=False))
        write(frame.write_csv(include_header=False))


def _escape_formulas(cells: pl.Series) -> pl.Series:
    """Prefix an apostrophe to text, other than numbers, that a spreadsheet would execute as a formula."""
    if not isinstance(cells.dtype, pl.String | pl.Categorical | pl.Enum):
        return cells
    text = cells.cast(pl.String)
    is_formula = text.str.contains(SPREADSHEET_FORMULA_PATTERN) & ~text.str.strip_chars().str.contains(NUMBER_PATTERN)
    return ("'" + text).zip_with(is_formula.fill_null(False), text).replace("", None)


def _write_parquet(tables: Iterator[Columns], file: IO[bytes]) -> None:
    from pyarrow import parquet, table

    arrow_tables = (table({name: cells.to_arrow() for name, cells in columns.items()}) for columns in tables)
    first_table = next(arrow_tables)
    with parquet.ParquetWriter(file, first_table.schema) as writer:
        for arrow_table in itertools.chain([first_table], arrow_tables):
            writer.write_table(arrow_table.cast(first_table.schema))
