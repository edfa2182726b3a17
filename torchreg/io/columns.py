"""Resolve column names, and locate cells and files in error messages."""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torchreg.errors import InputError, format_names, suggest_name

IN_MEMORY_LABEL = "the data"  # replaces the file name in messages
VALIDATION_LABEL = "the validation data"
HEAD_ROW_COUNT = 1000  # leading rows from which column types are inferred
INDEX_COLUMN_NAMES = ("", "Unnamed: 0")  # the second is pandas' name for an unnamed column


@dataclass(frozen=True)
class RowOrigin:
    """The source of a batch, and the number that messages show for each of its rows."""

    label: str
    row_numbers: Sequence[int]

    def make_error(self, row_index: int, column: str, problem: str) -> InputError:
        return InputError(f"{self.label}, row {self.row_numbers[int(row_index)]}, column {column!r}: {problem}")

    def slice_rows(self, rows: slice) -> "RowOrigin":
        return RowOrigin(self.label, self.row_numbers[rows])


def make_row_numbers(label: str, row_count: int) -> range:
    """Number rows from 0 for in-memory data, and from 1 for files."""
    start = 0 if label in (IN_MEMORY_LABEL, VALIDATION_LABEL) else 1
    return range(start, start + row_count)


@contextmanager
def translate_read_errors(label: str, kind: str = "text") -> Iterator[None]:
    """Convert any exception of a third-party reader to a one-line `InputError`. `kind` names the file format."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"{label} cannot be read as {kind}: {cause}. Check the file, or save it again.") from None


def resolve_columns(requested: Sequence[str], names: Sequence[str], label: str, hint: str = "") -> list[str]:
    """Return the entry of `names` that matches each requested name: exactly, or else uniquely by `normalize_name`.

    The error for an unknown name cites the source `label`, and ends with `hint`.
    """
    exact_names = set(names) if requested else ()
    return [name if name in exact_names else _resolve_inexact(name, names, label, hint) for name in requested]


def normalize_name(name: str) -> str:
    """Return `name` in NFC form and casefolded, without whitespace or a leading '#'."""
    return "".join(unicodedata.normalize("NFC", name).casefold().split()).removeprefix("#")


def _resolve_inexact(name: str, names: Sequence[str], label: str, hint: str) -> str:
    matches = [candidate for candidate in names if normalize_name(candidate) == normalize_name(name)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InputError(f"{name!r} could be {format_names(matches)} in {label}. Type it exactly.")
    if "," in name and {normalize_name(part) for part in name.split(",") if part} <= set(map(normalize_name, names)):
        raise InputError(f"{label} has no column {name!r}. Separate names with spaces, or in Python give a list.")
    advice = suggest_name(name, names) or f" Its columns are {format_names(names, 30)}.{hint}"
    raise InputError(f"{label} has no column {name!r}.{advice}")
