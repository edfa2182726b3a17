"""The plain-text summary. No name is split across lines, and no text is interpreted as markup."""

import shutil
import sys

from rich.cells import cell_len

from torchreg.report.headline import describe_fit, describe_saved_model, format_equation
from torchreg.report.tables import build_fit_tables, build_selection_tables
from torchreg.report.text import NO_BREAK_SPACE, ReportTable
from torchreg.results.fit_result import FitResult

MAX_TERMS = 20
TEXT_WIDTH = 80
DEFAULT_TABLE_WIDTH = 100  # if stdout is not a terminal
COLUMN_GAP = 2


def render_summary(fit: FitResult, all_terms: bool = False) -> str:
    """Each table lists at most MAX_TERMS terms or targets, unless `all_terms` is set."""
    limit = sys.maxsize if all_terms else MAX_TERMS
    tables = [*build_fit_tables(fit, limit), *build_selection_tables(fit, limit // 2)]
    sections = [f"{_wrap_text(format_equation(fit))}\n{_wrap_text(describe_fit(fit))}", *map(_render_table, tables)]
    return "\n\n".join([*sections, describe_saved_model(fit)]).replace(NO_BREAK_SPACE, " ")


def _wrap_text(text: str) -> str:
    """Wrap at ordinary spaces only. rich also breaks at no-break spaces, and textwrap miscounts wide characters."""
    lines: list[str] = []
    for word in text.split(" "):
        if lines and cell_len(lines[-1]) + 1 + cell_len(word) <= TEXT_WIDTH:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return "\n".join(lines)


def _render_table(table: ReportTable) -> str:
    """Align names left and values right. A name that would make its row too wide gets a separate line above it."""
    names, *value_columns = zip(table.header, *table.rows, strict=True)
    widths = [COLUMN_GAP + max(map(len, column)) for column in value_columns]
    max_name_width = max(TEXT_WIDTH, shutil.get_terminal_size((DEFAULT_TABLE_WIDTH, 0)).columns) - sum(widths)
    name_width = max([cell_len(names[0]), *(width for width in map(cell_len, names) if width <= max_name_width)])
    lines = [table.title]
    for name, *values in (table.header, *table.rows):
        if cell_len(name) > name_width:
            lines.append(name)
            name = ""
        lines.append((name + " " * (name_width - cell_len(name)) + "".join(map(str.rjust, values, widths))).rstrip())
    lines.insert(2, "-" * (name_width + sum(widths)))
    return "\n".join([*lines, _wrap_text(table.caption)]).rstrip()
