"""Format numbers, names and lists as text. A value that is None, NaN or infinite is shown as "-"."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchreg.errors import escape_control_characters

SOLVER_LABELS = {"sgd": "SGD", "exact": "exact", "refit": "refitted"}
NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"  # `format_label` escapes it, so none in the output comes from the user
MAX_LABEL_LENGTH = 200  # a longer name is free text that became a category level


class ReportTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str = ""


def format_notes(notes: Iterable[str]) -> str:
    """Return one line "note: ..." for each warning in `notes`, each ending in a newline."""
    return "".join(f"note: {escape_control_characters(note)}\n" for note in notes)


def format_number(value: float | None, digits: int = 6) -> str:
    """Round to `digits` significant digits. Larger numbers below 1e15 are written in full, as in 2,202,410."""
    if value is None or not math.isfinite(value):
        return "-"
    return f"{value:,.0f}" if 10**digits - 0.5 <= abs(value) < 1e15 else f"{value + 0.0:,.{digits}g}"


def format_r_squared(value: float, decimals: int = 6) -> str:
    return f"{value:.{decimals}f}" if value > -100 else format_number(value)


def format_p_value(value: float) -> str:
    if math.isnan(value):
        return "-"
    return "<1e-300" if value < 1e-300 else f"{value:.4f}" if value >= 1e-3 else f"{value:.0e}"


def format_label(name: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Escape the control characters in a user-supplied `name`, and truncate it."""
    name = escape_control_characters(name)
    return name if len(name) <= max_length else f"{name[: max_length - 1]}…"


def format_nonbreaking(name: str) -> str:
    """Like `format_label`, with no-break spaces so that line wrapping cannot split `name`."""
    return format_label(name).replace(" ", NO_BREAK_SPACE)


def join_names(names: Sequence[str], limit: int = 8) -> str:
    """Return "a, b and c", or "a, b and 7 more" beyond `limit` names."""
    if len(names) > limit:
        names = [*names[:limit], f"{len(names) - limit:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def join_sentences(*sentences: str) -> str:
    """Join the non-empty `sentences` with spaces."""
    return " ".join(filter(None, sentences))
