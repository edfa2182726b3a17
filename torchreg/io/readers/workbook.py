"""Excel and OpenDocument workbooks. One sheet is loaded into memory, and its cells are parsed as text."""

from pathlib import Path

import fastexcel
import polars as pl

from torchreg.config.options import Options
from torchreg.errors import InputError, format_names
from torchreg.io.columns import HEAD_ROW_COUNT, translate_read_errors
from torchreg.io.parsing.headers import MAX_TITLE_ROWS, infer_layout
from torchreg.io.parsing.numbers import is_number
from torchreg.io.readers.frames import FrameTable
from torchreg.io.readers.table import to_columns


def read_workbook(path: Path, options: Options, decimal: str | None) -> FrameTable:
    """Return the selected sheet as string columns. `decimal` is the default mark for numbers stored as text."""
    if not path.stat().st_size:
        raise InputError(f"{path} is empty: it has 0 bytes. Save the workbook again.")
    with translate_read_errors(str(path), "a workbook"):
        book = fastexcel.read_excel(path)
        sheet, warnings = _select_sheet(book, path, options)
        strings, floats = (
            book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=dtype).to_polars()
            for dtype in ("string", "float")
        )
    cells = pl.DataFrame(list(map(_restore_digits, strings, floats)))
    head = cells.head(MAX_TITLE_ROWS + HEAD_ROW_COUNT).rows()
    layout = infer_layout(head, options.header_row, options.na_values, str(path))
    cells = cells.slice(layout.first_data_row)
    is_nonempty = cells.select(pl.any_horizontal(pl.all() != "")).to_series()
    columns = to_columns(cells.filter(is_nonempty), layout.names)
    frame = pl.DataFrame(
        {name: text for name, text in columns.items() if name not in layout.padding_columns or (text != "").any()}
    )
    row_numbers = (is_nonempty.arg_true() + layout.first_data_row + 1).to_list()
    table = FrameTable(frame, str(path), options, decimal, row_numbers)
    table.unnamed_columns = layout.unnamed_columns
    table.hint = " If the sheet was misread, set --header-row."
    table.may_have_totals = True
    table.warnings = warnings + layout.warnings
    return table


def _select_sheet(book: fastexcel.ExcelReader, path: Path, options: Options) -> tuple[str, list[str]]:
    """Return the name of the sheet to read, and a warning if it was chosen automatically among several."""
    sheets = [
        name for name in book.sheet_names if book.load_sheet(name, header_row=None, n_rows=1, dtypes="string").width
    ]
    matches = [name for name in sheets if name.casefold() == (options.sheet or name).casefold()]
    if len(matches) > 1:
        matches = [name for name in matches if _has_target_column(book, name, options)]
    if len(matches) != 1:
        problem = f"the sheets {format_names(sheets)}. Name one with --sheet" if sheets else "no cells. Give a table"
        raise InputError(f"{path} has {problem}.")
    (sheet,) = matches
    if options.sheet or len(sheets) == 1:
        return sheet, []
    others = format_names([name for name in sheets if name != sheet])
    return sheet, [f"Read the sheet {sheet!r} of {path}, and not {others}. Select another with --sheet."]


def _has_target_column(book: fastexcel.ExcelReader, sheet: str, options: Options) -> bool:
    """Whether `sheet` has numbers below a target's name or, if no target is named, any numeric column."""
    target_names = {name.strip().casefold() for name in (options.target, *options.targets) if name}
    for column in book.load_sheet(sheet, header_row=None, n_rows=2 * MAX_TITLE_ROWS, dtypes="string").to_polars():
        cells = [cell.strip().casefold() for cell in column.drop_nulls()]
        header_index = next((i for i, cell in enumerate(cells) if not target_names or cell in target_names), len(cells))
        values = cells[header_index + 1 :]
        if 2 * sum(bool(is_number(cell)) for cell in values) > len(values):
            return True
    return False


def _restore_digits(strings: pl.Series, floats: pl.Series) -> pl.Series:
    """Return stripped `strings`, with the numbers that fastexcel rounded to nine decimals taken from `floats`."""
    is_rounded = (strings.cast(pl.Float64, strict=False) != floats).fill_null(False)
    return strings.zip_with(~is_rounded, floats.cast(pl.String)).str.strip_chars().fill_null("")
