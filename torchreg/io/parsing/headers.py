"""Find the header, the title rows and the first data row of a text file or a sheet."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torchreg.errors import InputError, format_count, format_names
from torchreg.io.parsing.numbers import MISSING_MARKERS, is_number

MAX_COLUMNS = 100_000
MAX_TITLE_ROWS = 100
_LOWERCASE_MARKERS = {marker.lower() for marker in MISSING_MARKERS}

type TextRows = Sequence[Sequence[str]]


@dataclass(frozen=True)
class TableLayout:
    names: list[str]
    unnamed_columns: set[str]  # their header cell is empty, so the name is generated
    padding_columns: set[str]  # no name and no values, as trailing separators produce
    first_data_row: int  # 0-based
    has_header: bool
    warnings: list[str]  # about skipped rows


def infer_layout(
    rows: TextRows, header_row: int | None, na_values: Sequence[str], label: str, is_first_column_quoted: bool = False
) -> TableLayout:
    """Infer the layout of the file `label` from its first `rows` of stripped cells.

    `header_row` is 1-based; 0 means that there is no header, and None that it is to be detected.
    `is_first_column_quoted` is evidence that a first column without a header cell holds row names, as R writes them.
    """
    raw_rows = rows
    if markers := {marker.strip().lower() for marker in na_values if marker.strip() and not is_number(marker)}:
        rows = [["NA" if cell.lower() in markers else cell for cell in row] for row in rows]
    nonempty_indices = [index for index, row in enumerate(rows) if any(row)]
    if not nonempty_indices:
        raise InputError(f"{label} is empty. Give a table with a row for each observation.")
    body = [rows[index] for index in nonempty_indices[len(nonempty_indices) // 2 :]]  # the half without titles
    width = Counter(map(len, body)).most_common(1)[0][0]
    if width > MAX_COLUMNS:
        raise InputError(f"{label} has {width:,} columns, and a table may have {MAX_COLUMNS:,}. Use .npy or svmlight.")
    columns = list(zip(*[row for row in body if len(row) == width][-100:], strict=True))
    if header_row is None:
        header_index, data_index = _find_header(rows, nonempty_indices[:MAX_TITLE_ROWS], columns)
    elif header_row > nonempty_indices[-1] + 1:
        raise InputError(f"{label} has no row {header_row} to take names from. Lower --header-row.")
    else:
        header_index = header_row - 1 if header_row else None
        data_index = header_row

    header = [""] * width if header_index is None else list(raw_rows[header_index])
    if len(header) == width - 1 and any(columns[-1]):
        if not _is_row_name_column([row[0] for row in rows[data_index:] if any(row)], is_first_column_quoted):
            raise InputError(
                f"{label}, row {data_index}: the header has {format_count(len(header), 'name')} and the rows have "
                f"{width} cells. Add the missing name, or an empty one in front if the first column names the rows."
            )
        header.insert(0, "")  # R writes no header cell for its row names
    warnings = []
    table_start = data_index if header_index is None else header_index
    if title_count := sum(index < table_start for index in nonempty_indices):
        warnings.append(f"Skipped {format_count(title_count, 'row')} above the table in {label}.")
    if header_index is not None and data_index < len(rows) - 1 and _starts_with_units(rows[data_index:], columns):
        warnings.append(f"Skipped the row under the header of {label} as units: {format_names(rows[data_index])}.")
        data_index += 1
    if not any(map(any, columns[len(header) :])):
        header += [""] * (width - len(header))
    names = normalize_column_names(header, label)
    unnamed_indices = [index for index, name in enumerate(header) if not name]
    data_rows = rows[data_index:]
    padding = {names[i] for i in unnamed_indices if not any(i < len(row) and row[i] for row in data_rows)}
    unnamed = set() if header_index is None else {names[index] for index in unnamed_indices}
    return TableLayout(names, unnamed, padding, data_index, header_index is not None, warnings)


def normalize_column_names(header: Sequence[str], label: str) -> list[str]:
    """Strip each name, and replace an empty one with x<index>. Raise InputError for duplicates."""
    names = [name.strip() or f"x{index}" for index, name in enumerate(header)]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{label} has {count} columns named {name!r}. Give each a unique name.")
    return names


def _is_row_name_column(cells: list[str], is_quoted: bool) -> bool:
    """Whether `cells` are distinct, and are quoted, mostly words, or integers that start at 0 or 1."""
    if len(set(cells)) < len(cells):
        return False
    is_counter = cells[0] in ("0", "1") and all(map(str.isdigit, cells))
    return is_quoted or is_counter or 2 * sum(cell[:1].isalpha() for cell in cells) > len(cells)


def _starts_with_units(rows: TextRows, columns: TextRows) -> bool:
    """Whether `rows[0]` has words, and no number, above the numeric `columns`.

    A word above the only numeric column may be a typing error, and a word that recurs in its column is data.
    """
    row = rows[0]
    if len(row) != len(columns) or any(is_number(cell) or cell[:1].isdigit() for cell in row):
        return False
    numeric_cells = [cell for cell, column in zip(row, columns, strict=True) if _is_mostly_numeric(column)]
    words = [cell for cell in numeric_cells if cell.lower() not in _LOWERCASE_MARKERS and cell.strip("-.")]
    has_only_words = len(row) > 1 and sum(map(bool, row)) == len(words)
    if not (words and (len(numeric_cells) > 1 or has_only_words)):
        return False
    pairs = (pair for later_row in rows[1:] for pair in zip(row, later_row, strict=False))
    return not any(cell == later_cell and cell.lower() not in _LOWERCASE_MARKERS for cell, later_cell in pairs)


def _find_header(rows: TextRows, candidate_indices: list[int], columns: TextRows) -> tuple[int | None, int]:
    """Return the indices of the header (None without one) and of the first data row.

    The header is the row above the data that has the most words over the numeric `columns`.
    """
    numeric_indices = [index for index, cells in enumerate(columns) if _is_mostly_numeric(cells)]
    column_count = sum(map(any, columns))
    min_cell_count = 1 if column_count == 2 else column_count // 2 + 1  # a row with fewer cells is a title
    header_index = None
    best_score = 0
    for index in candidate_indices:
        row = rows[index]
        has_full_width = len(row) == len(columns)
        if sum(map(bool, row)) < min_cell_count and not (has_full_width and header_index is not None):
            continue
        cells = [row[column] for column in numeric_indices if column < len(row)]
        word_count = sum(cell.lower() not in _LOWERCASE_MARKERS and not is_number(cell) for cell in cells)
        if not numeric_indices:
            word_count = sum(map(bool, row))
        elif not word_count and any(map(is_number, cells)) and has_full_width:
            return header_index, index if header_index is None else header_index + 1
        if word_count and (score := word_count + has_full_width) > best_score:
            header_index = index
            best_score = score
    return header_index, 0 if header_index is None else header_index + 1


def _is_mostly_numeric(cells: Iterable[str]) -> bool:
    valid_cells = [cell for cell in cells if cell.lower() not in _LOWERCASE_MARKERS]
    return 2 * sum(bool(is_number(cell)) for cell in valid_cells) > len(valid_cells)
