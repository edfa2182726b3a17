"""Open any supported input as a `Source`. polars is imported only for tables, so that array inputs start faster."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from torchreg.config.options import Options
from torchreg.config.validation import format_flag
from torchreg.data.blocks import is_scipy_sparse
from torchreg.errors import InputError
from torchreg.io.columns import IN_MEMORY_LABEL, INDEX_COLUMN_NAMES
from torchreg.io.readers.array_files import open_npy, read_arrays
from torchreg.io.readers.files import UNSUPPORTED_FORMATS, detect_format, list_data_files, parse_partition_values
from torchreg.io.readers.matrix import MatrixSource, to_numeric_array
from torchreg.io.readers.tokens import FIELD_NAMES, BatchFormat
from torchreg.runtime.global_state import validate_polars_not_forked

if TYPE_CHECKING:
    from torchreg.io.readers.table import Table, TableSource

type Source = MatrixSource | TableSource
SMALL_FRAME_CELLS = 2**20  # up to this size, copying a polars frame is faster than inferring its column types
_NUMERIC_DTYPES = ("Float64", "Float32", "Int64", "Int32", "Int16", "Int8", "UInt32", "UInt16", "UInt8")
_TABLE_READERS = {  # imported on first use, because each loads another library
    "text": "text:TextTable",
    "json lines": "json_lines:open_json",
    "parquet": "parquet:ParquetTable",
    "arrow": "arrow:IpcTable",
    "workbook": "workbook:read_workbook",
}
_OPTION_FORMATS = {
    "separator": {"text"},
    "encoding": {"text", "json lines", "svmlight"},
    "sheet": {"workbook"},
    "header_row": {"text", "workbook"},
}


def open_source(
    data: Any,
    options: Options,
    decimal: str | None = None,
    label: str = IN_MEMORY_LABEL,
    keep_dtypes: bool = False,
    batch_format: BatchFormat | None = None,
) -> Source:
    """Open a path, directory, glob, frame, mapping of columns, list of rows, array or tensor.

    `decimal` is the mark to assume where a file's cells are ambiguous. `label` names in-memory data in messages.
    `keep_dtypes` keeps a numeric frame a table, because casting to one dtype would change the names of its levels.
    `batch_format` flattens the tokens of a mapping or a file of arrays.
    """
    batch_format = batch_format or BatchFormat()
    if isinstance(data, MatrixSource):
        return data
    if isinstance(data, str | os.PathLike):
        return _open_files(os.fspath(data), options, decimal, batch_format)
    if not hasattr(data, "columns") and "complex" in str(getattr(data, "dtype", "")):
        raise InputError(f"{label} holds complex numbers. Give their real and imaginary parts as separate columns.")
    if is_scipy_sparse(data):
        return MatrixSource.from_array(data, label)
    if isinstance(data, Mapping):
        data = batch_format.flatten_tokens(data)
    if hasattr(data, "replace_schema_metadata"):  # an Arrow table
        from torchreg.io.readers.arrow_types import convert_arrow_types

        data = convert_arrow_types(data)
    if hasattr(data, "to_frame"):
        data = data.to_frame()
    keep_dtypes = keep_dtypes or bool(options.categorical or options.date_format or options.formula)
    if not keep_dtypes and (matrix := _convert_numeric_frame(data, label)) is not None:
        return matrix
    is_row_list = isinstance(data, list) and bool(data) and isinstance(data[0], Mapping)
    is_table = is_row_list or isinstance(data, Mapping) or hasattr(data, "collect_schema") or hasattr(data, "columns")
    if not is_table and (values := to_numeric_array(data)) is not None:
        return MatrixSource.from_array(values, label)
    validate_polars_not_forked()
    from torchreg.io.readers.frames import open_frame
    from torchreg.io.readers.table import TableSource

    if not is_table:
        rows = np.asarray(data, dtype=object)
        if rows.ndim != 2:
            raise InputError(f"{label.capitalize()} must be a path, a data frame, or an array with equal-length rows.")
        data = {f"x{i}": [None if cell is None else str(cell) for cell in cells] for i, cells in enumerate(rows.T)}
    return TableSource([open_frame(data, label, options, decimal)])


def to_table_source(source: Source, options: Options) -> "TableSource":
    """Wrap a dense MatrixSource as a TableSource. Raise InputError for a sparse one."""
    if not isinstance(source, MatrixSource):
        return source
    if is_scipy_sparse(source.values):
        raise InputError("Sparse data has no categories, named groups or missing markers. Drop those options.")
    validate_polars_not_forked()
    from torchreg.io.readers.frames import MatrixTable
    from torchreg.io.readers.table import TableSource

    return TableSource([MatrixTable(source, options)], source.warnings)


def validate_reader_options(inputs: list[Any], options: Options) -> None:
    """Raise InputError if a format-specific option, such as `sheet`, applies to none of the `inputs`."""
    keys = [key for key in _OPTION_FORMATS if getattr(options, key) is not None]
    patterns = [os.fspath(data) for data in inputs if keys and isinstance(data, str | os.PathLike)]
    formats = {detect_format(file) for pattern in patterns for file in list_data_files(pattern)[0]}
    for key in keys:
        if not formats & _OPTION_FORMATS[key]:
            raise InputError(f"{format_flag(key)} would be ignored: it does not apply to this data format. Drop it.")


def _open_files(pattern: str, options: Options, decimal: str | None, batch_format: BatchFormat) -> Source:
    files, warnings = list_data_files(pattern)
    formats = set(map(detect_format, files))
    if len(files) == 1 and formats <= {"npy", "arrays"}:
        source = _open_array_file(files[0], options, decimal, batch_format)
        return replace(source, warnings=warnings) if isinstance(source, MatrixSource) else source
    validate_polars_not_forked()
    if formats == {"svmlight"}:
        from torchreg.io.readers.svmlight import read_svmlight

        return replace(read_svmlight(files, pattern, options.encoding), warnings=warnings)
    from torchreg.io.readers.table import TableSource

    tables = [_open_table(file, options, decimal, batch_format) for file in files]
    for file, table in zip(files, tables, strict=True):
        table.add_partition(parse_partition_values(file, pattern))
    tables.sort(key=lambda table: not any(map(len, table.head.values())))  # an empty file has no levels, so goes last
    return TableSource(tables, warnings)


def _open_array_file(file: Path, options: Options, decimal: str | None, batch_format: BatchFormat) -> Source:
    if detect_format(file) == "npy":
        return MatrixSource.from_array(open_npy(file), str(file))
    contents = read_arrays(file)
    if isinstance(contents, tuple | list):
        if len(contents) not in (2, 3):
            raise InputError(f"{file} holds a list of {len(contents)}. Save a tensor, an (x, y) pair or a dictionary.")
        x, *others = batch_format.flatten_tokens(dict(zip(FIELD_NAMES, contents, strict=False))).values()
        matrix = cast(MatrixSource, open_source(x, options, label=str(file)))
        return MatrixSource.from_array(matrix.values, str(file), *others)
    if isinstance(contents, dict) and len(contents) == 1:  # a single array is the matrix, whatever its name
        (contents,) = batch_format.flatten_tokens(contents).values()
    return open_source(contents, options, decimal, str(file), batch_format=batch_format)


def _open_table(file: Path, options: Options, decimal: str | None, batch_format: BatchFormat) -> "Table":
    file_format = detect_format(file)
    if file_format in UNSUPPORTED_FORMATS:
        raise InputError(f"{file} is {file_format}, which torchreg does not read. Save the table as CSV or Parquet.")
    if file_format in ("npy", "arrays"):
        return to_table_source(_open_array_file(file, options, decimal, batch_format), options).tables[0]
    if file_format == "svmlight":
        raise InputError(f"{file} is an svmlight file, unlike the others. Select the files of one format with a glob.")
    return resolve_name(f"{__package__}.{_TABLE_READERS[file_format]}")(file, options, decimal)


def _convert_numeric_frame(data: Any, label: str) -> MatrixSource | None:
    """Return a pandas or polars frame as a matrix if no column needs type inference or renaming, else None."""
    if hasattr(data, "iloc"):
        names = data.columns.tolist()
        is_numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in data.dtypes.tolist())
    elif hasattr(data, "to_dicts") and 0 < data.height * data.width <= SMALL_FRAME_CELLS:
        validate_polars_not_forked()
        names = data.columns
        is_numeric = all(str(dtype) in _NUMERIC_DTYPES for dtype in set(data.dtypes))
        is_numeric = is_numeric and not any(data.null_count().row(0))
    else:
        return None
    if not is_numeric or len(set(names)) < len(names):
        return None
    if not all(isinstance(name, str) and name == name.strip() and name not in INDEX_COLUMN_NAMES for name in names):
        return None
    values = data.to_numpy()
    first_row = values[:1].astype(np.float64)
    may_be_dates = ((first_row >= 17000101) & (first_row <= 22001231) & (first_row == first_row.round())).any()
    return None if may_be_dates else MatrixSource(values, names, label, has_names=True)
