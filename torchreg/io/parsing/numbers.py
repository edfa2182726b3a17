"""Parse numbers with either decimal mark, digit grouping, a currency sign or a percent sign."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

_SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!")
MISSING_MARKERS = ("", "NA", "NaN", "N/A", "null", "?", "<NA>", *_SPREADSHEET_ERRORS)

_GROUP_MARKS = " '’\u00a0\u202f"
_CURRENCY = "[$€£¥₹]"


def _build_number_pattern(decimal: str, group: str) -> str:
    """Return the regex of a whole cell with the decimal mark `decimal` and the thousands separator `group`."""
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{group}{_GROUP_MARKS}][0-9]{{2,3}})*[{group}{_GROUP_MARKS}][0-9]{{3}}"
    digits = rf"(?:(?:[0-9]+|{grouped})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    amount = rf"(?:{_CURRENCY}\s?[-−]?)?{digits}(?:\s?(?:{_CURRENCY}|%))?"
    return rf"^(?:[-+−]?(?:{amount}|(?i:inf|infinity))|\({amount}\))$"


NUMBER_PATTERNS = {".": _build_number_pattern(".", ","), ",": _build_number_pattern(",", ".")}  # by decimal mark
NUMBER_PATTERN = "|".join(NUMBER_PATTERNS.values())
is_number = re.compile(NUMBER_PATTERN).match


class NumberFormat:
    """The missing-value markers and the decimal mark of one file. `decimal` is None until it is given or inferred."""

    def __init__(self, na_values: Sequence[str], decimal: str | None, default_decimal: str | None) -> None:
        self._user_markers = [marker.strip() for marker in na_values]
        self.missing_markers = [*MISSING_MARKERS, *self._user_markers]
        self._missing_pattern = f"(?i)^(?:{'|'.join(map(pl.escape_regex, self.missing_markers))})$"
        self.decimal = decimal
        self.default_decimal = default_decimal  # decides an ambiguous cell such as 1.234 while `decimal` is None

    def mask_missing(self, cells: pl.Series, keeps_errors: bool = False) -> pl.Series:
        """Return `cells` as stripped strings, with null for each missing-value marker.

        With `keeps_errors`, a spreadsheet error other than #N/A is missing only if it is in `na_values`.
        """
        text = cells.cast(pl.String)
        may_be_plain = not self._user_markers and len(text) and is_number(text[0] or "")
        if may_be_plain and np.isfinite(text.cast(pl.Float64, strict=False).to_numpy()).all():
            return text  # the cast rules out markers and padding faster than the calls below
        text = text.str.strip_chars()
        is_missing = text.str.contains(self._missing_pattern).fill_null(False)
        if keeps_errors:
            is_missing &= ~text.is_in({*_SPREADSHEET_ERRORS} - {"#N/A", *map(str.upper, self._user_markers)})
        return text.set(is_missing, None) if is_missing.any() else text

    def parse_numeric_markers(self) -> list[float]:
        """Return the values of the `na_values` that are numbers, so that -200 also matches -200.0."""
        markers = [marker for marker in self._user_markers if is_number(marker)]
        if not markers:
            return []
        text = pl.Series(markers)
        return _parse_with_decimal(text, ".").fill_null(_parse_with_decimal(text, ",")).to_list()

    def infer_decimal(self, cells: pl.Series) -> None:
        """Set `decimal` by majority vote of the string `cells` that fit only one mark, if there are any."""
        text = cells.filter(cells.str.contains("[.,]")).str.strip_chars()
        fits_point, fits_comma = (text.str.contains(pattern) for pattern in NUMBER_PATTERNS.values())
        if (fits_point != fits_comma).any():
            self.decimal = "." if fits_point.sum() >= fits_comma.sum() else ","

    def parse_numbers(self, text: pl.Series) -> pl.Series:
        """Parse the result of `mask_missing` to float64, with null where a cell is not a number or is ambiguous."""
        if (self.decimal or self.default_decimal) == ".":
            values = text.cast(pl.Float64, strict=False)
            if values.null_count() == text.null_count():
                return values
        if self.decimal is not None:
            return _parse_with_decimal(text, self.decimal)
        values = _parse_with_decimal(text, ".")
        if self.default_decimal == ".":
            is_ambiguous = text.str.contains(",")
        else:
            is_ambiguous = values != _parse_with_decimal(text, ",")
        return values.set(is_ambiguous.fill_null(False), None)


def _parse_with_decimal(text: pl.Series, decimal: str) -> pl.Series:
    """Parse `text` to float64, null where it does not match. (5) is -5, and 5% is 0.05."""
    ignored = rf"[{'.' if decimal == ',' else ','}{_GROUP_MARKS}%)]|{_CURRENCY}"
    cell = pl.col(text.name)
    value = cell.str.replace_all(ignored, "").str.replace_many([",", "−", "("], [".", "-", "-"])
    value = value.cast(pl.Float64, strict=False)
    value = pl.when(cell.str.ends_with("%")).then(value / 100).otherwise(value)
    return text.to_frame().select(pl.when(cell.str.contains(NUMBER_PATTERNS[decimal])).then(value)).to_series()
