"""Decide when two cells are one level: their text is equal, or they spell one value and the column has no such pair.

`to_level_names` converts cells, `unify_spellings` takes a whole training column, and `make_matcher` serves new data.
"""

import re
from collections.abc import Callable, Sequence

import polars as pl

from torchreg.io.parsing import dates
from torchreg.io.parsing.numbers import NumberFormat
from torchreg.io.readers.table import TableSource
from torchreg.io.schema import BOOLEAN_LEVELS, MISSING_LEVEL, Schema

type Transform = Callable[[pl.Series], pl.Series]  # maps each level name to a name

_ISO_DATE = r"^(\d{4}-\d\d-\d\d)"
_MAY_BE_DATE = re.compile(r"(?<!\d)(?:1[7-9]|2[01])\d\d(?:\D|\d{4})|[-/. A-Za-z]\d\d(?:\d\d)?\b")  # has a year
_PLAIN_NUMBER = r"^[-+]?\d*[.,]?\d+(?:[eE][-+]\d+)?$"


def to_level_names(cells: pl.Series, number_format: NumberFormat, is_legacy: bool = False) -> pl.Series:
    """Return `cells` as stripped text, null if missing. The float 1.0 becomes 1, and a midnight its date.

    If `is_legacy`, timestamps keep all digits, and spreadsheet errors such as #REF! are levels.
    """
    text = number_format.mask_missing(dates.to_date_text(cells), keeps_errors=is_legacy)
    if markers := number_format.parse_numeric_markers():
        text = text.set(text.cast(pl.Float64, strict=False).is_in(markers), None)
    return _shorten_times(text) if cells.dtype.is_temporal() and not is_legacy else text


def join_parts(parts: Sequence[pl.Series]) -> pl.Series:
    """Return the level names of a crossed category such as firm:year, with null where one of `parts` is null."""
    escaped = [part.str.replace_all(r"[:\\]", r"\$0") for part in parts]
    return pl.select(pl.concat_str(escaped, separator=":")).to_series() if len(parts) > 1 else parts[0]


def split_parts(levels: pl.Series, part_count: int) -> list[pl.Series]:
    """Invert `join_parts`. The parts of `MISSING_LEVEL` are null."""
    levels = levels.set(levels == MISSING_LEVEL, None)
    if part_count == 1:
        return [levels]
    parts = levels.str.extract_all(r"(?s:\\.|[^:\\])+")
    return [parts.list.get(index).str.replace_all(r"\\(.)", "${1}") for index in range(part_count)]


def unify_spellings(levels: pl.Series, part_count: int = 1, is_legacy: bool = False) -> pl.Series:
    """Rewrite all `levels` of a column as typed cells are written. 250.0 becomes 250 only if all levels are numbers.

    `is_legacy` selects the names of `Schema.has_legacy_levels`.
    """
    if not levels.str.contains(r"-0|[.,]0|(?i-u:true|false)|-1[0-2]-").any():  # the only text that a rule changes
        return levels
    parts = []
    for names in split_parts(levels, part_count):
        part = _lowercase_booleans(_shorten_times(names))
        if is_legacy:
            part = _lowercase_booleans(names).str.replace(r"^(-?\d+)\.0$", "${1}")
        elif part.str.contains(_PLAIN_NUMBER).all():
            stripped = _strip_zero_fraction(part)
            if _normalize_numbers(stripped).n_unique() == stripped.n_unique():  # 250.1 and 250.10 would be codes
                part = stripped
        elif (is_iso := part.str.contains(_ISO_DATE)).any():  # another file may have another date format
            part = _to_iso_dates(part, _find_date_format(part.filter(~is_iso)))
        parts.append(part)
    return join_parts(parts).fill_null(MISSING_LEVEL)


def make_matcher(schema: Schema, known: pl.Series, new_date_format: str | None) -> Transform:
    """Return a function that replaces each name by the `known` one with its value, or by null if there is none.

    Each normalization applies only if it keeps the `known` names distinct. New dates are ISO or in `new_date_format`.
    Among codes such as V70, the text 250.0 does not match 250, but the name of the typed number 250 matches 250.0.
    """
    known = known.drop_nulls().unique()
    rules: list[Transform] = []
    if schema.fuzzy_levels:
        has_case_pair = known.str.to_lowercase().n_unique() < len(known)
        rules.append((lambda text: text.str.normalize("NFKC")) if has_case_pair else casefold_levels)
    keys, applied_rules = known, []
    if known.str.contains(r"\d|^(?i:true|false)$").any():
        rules += [_lowercase_booleans, _shorten_times, _strip_zero_seconds, _strip_zero_fraction, _normalize_numbers]
        if known.is_in([*BOOLEAN_LEVELS, "0", "1"]).all():
            rules.append(lambda text: text.replace(BOOLEAN_LEVELS, ["0", "1"]))
        known_format = _find_date_format(known)
        if known_format and (iso_dates := _to_iso_dates(known, known_format)).n_unique() == len(known):
            keys, applied_rules = iso_dates, [lambda text: _to_iso_dates(text, new_date_format or known_format)]
    parses_numbers = schema.has_legacy_levels or known.str.contains(_PLAIN_NUMBER + "|^(?:true|false)$").all()
    for rule in rules:
        if (normalized := rule(keys)).n_unique() == len(known):
            keys = normalized
            if parses_numbers or rule not in (_strip_zero_fraction, _normalize_numbers):
                applied_rules.append(rule)

    def match_names(text: pl.Series) -> pl.Series:
        for rule in applied_rules:
            text = rule(text)
        return text.replace_strict(keys, known, default=None)

    return match_names


def find_date_columns(schema: Schema, source: TableSource) -> dict[str, str | None]:
    """Return the trained format of each column whose levels are dates, unless `source` has ISO or typed dates in it."""
    formats: dict[str, str | None] = {}
    for name, levels in schema.levels.items():
        columns = schema.crossed_columns.get(name, [name])
        for index, column in enumerate(columns if levels and _MAY_BE_DATE.search(levels[0]) else ()):
            cells = source.sample_valid_cells(column)
            if len(cells) and column not in schema.numeric_names and not re.match(_ISO_DATE, str(cells[0])):
                formats[column] = _find_date_format(split_parts(pl.Series(levels), len(columns))[index])
    return {column: date_format for column, date_format in formats.items() if date_format}


def _find_date_format(levels: pl.Series) -> str | None:
    """Return the format of `levels`, or None if they are no dates or could be day-first or month-first."""
    formats = dates.find_best_formats(levels)
    return formats[0] if len(formats) == 1 else None


def casefold_levels(levels: pl.Series) -> pl.Series:
    """Convert to NFKC, and lowercase words. Identifiers such as Aa and AA are case-sensitive, and keep their case."""
    text = levels.str.normalize("NFKC")
    is_identifier = text.str.contains(r"\p{Ll}\p{Lu}|\p{Lu}{2}\p{Ll}|^(?i:aaa|bbb|ccc)\b")  # last: credit ratings
    return text.str.to_lowercase().zip_with(text.str.contains(r"\pL{3}") & ~is_identifier, text)


def _lowercase_booleans(levels: pl.Series) -> pl.Series:
    return levels.str.replace("^(?i)true$", "true").str.replace("^(?i)false$", "false")


def _strip_zero_seconds(levels: pl.Series) -> pl.Series:
    return levels.str.replace(r"(\d:\d\d):00(?:\.0+)?$", "${1}")


def _strip_zero_fraction(levels: pl.Series) -> pl.Series:
    return levels.str.replace(r"^(?:-(0)|(-?\d+))(?:[.,]0)?$", "${1}${2}")


def _normalize_numbers(levels: pl.Series) -> pl.Series:
    """Write numbers in their shortest form: 01001 as 1001, 0,50 as 0.5, and the upcast 0.10000000149011612 as 0.1."""
    is_number = levels.str.contains(_PLAIN_NUMBER) & ~levels.str.contains(r"[1-9]\d*,\d{3}$")  # 1,234 is ambiguous
    doubles = levels.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    singles = doubles.cast(pl.Float32)
    is_upcast = levels.str.contains(r"\.\d{8}") & ((singles.cast(pl.Float64) - doubles).abs() <= 1e-14 * doubles.abs())
    text = dates.to_date_text(singles).zip_with(is_upcast, dates.to_date_text(doubles))
    return text.zip_with(is_number & (doubles.abs() < 2**53), levels.str.replace(r"^0+(\d+)$", "${1}"))


def _shorten_times(levels: pl.Series) -> pl.Series:
    """Write ISO timestamps with a space, and without trailing zeros in the fraction, the UTC offset or a midnight."""
    text = levels.str.replace(_ISO_DATE + r"[ T](\d\d:[\d:]+)(?:\.0+|(\.\d*?)0*)?(?:Z|\+00:?00)?$", "${1} ${2}${3}")
    return text.str.replace(_ISO_DATE + " 00:00(?::00)?$", "${1}")


def _to_iso_dates(levels: pl.Series, date_format: str | None) -> pl.Series:
    """Rewrite the `levels` that are dates in `date_format` as ISO timestamps, to the millisecond."""
    if date_format is None:
        return levels
    milliseconds = (dates.parse_dates(levels, date_format) * 86_400e3).round().cast(pl.Int64)
    return _shorten_times(milliseconds.cast(pl.Datetime("ms")).cast(pl.String)).fill_null(levels)
