"""Parse quantities such as 74 bhp, clock times such as 1:05:30, and booleans.

A column's `unit` is a suffix such as "bhp", a key of CLOCK_PATTERNS, SCALED_UNIT or BOOLEAN_UNIT. It is saved.
"""

import re

import polars as pl

from torchreg.io.parsing.dates import MONTH_PATTERN
from torchreg.io.parsing.numbers import NUMBER_PATTERN, NumberFormat

BOOLEAN_UNIT = "true or false"
SCALED_UNIT = "K, M or B"  # 45K is 45,000
_SCALES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9}
_DAYS = r"(?:(?<d>-?\d+) days?,? \+?)?"
_HOURS = r"(?<h>\d+):(?<m>[0-5]\d)"
_MERIDIEM = r"(?<meridiem> ?[APap][Mm])?"
CLOCK_PATTERNS = {  # all define the same groups, some of them empty
    "h:mm:ss": rf"^(?<sign>-)??{_DAYS}{_HOURS}:(?<s>[0-5]\d(?:\.\d+)?){_MERIDIEM}$",
    "h:mm": rf"^(?<sign>-)?(?<d>){_HOURS}(?<s>){_MERIDIEM}$",
    "m:ss.f": r"^(?<sign>-)?(?<d>)(?<h>)(?<m>\d+):(?<s>[0-5]\d\.\d+)(?<meridiem>)$",
    "#h #m #s": (  # such as 1h 5m
        r"^(?<sign>-)?\b(?:(?<d>\d+) ?d(?:ays?)?,? ?)?(?:(?<h>\d+(?:\.\d+)?) ?h(?:ours?|rs?)?,? ?)?"
        r"(?:(?<m>\d+) ?m(?:ins?|inutes?)?,? ?)?(?:(?<s>\d+(?:\.\d+)?) ?s(?:ecs?|econds?)?)?(?<meridiem>)$"
    ),
}
_UNIT = r"[\pL°][\pL/²³.]{0,11}(?:[23]| (?i:ft|in|yd|mi|k?m|oz)\.?)?"
_AMOUNT = r"[-+−]?[$€£]?\d[\d.,]*"
_SCALED = rf"^{_AMOUNT}[kKMB]$"
_QUANTITY = rf"^(?<number>{_AMOUNT})(?<space>\s?)(?<unit>{_UNIT})$"
_CODE = rf"^\d+(?:\p{{Lu}}$|(?i:(?:st|nd|rd|th)\b|\s?(?:[ap]\.?m\.?|{MONTH_PATTERN})$))"  # 12A, 5th, 9 AM, 1 Jan
_PLURAL = r"(\pL\pL)s$"  # ms is not the plural of m
DURATION_LIKE_PATTERN = (
    r"(?i)^(?:\d+(?::[0-5]\d)+(?:[.,]\d+)? ?[\pL.]{0,4}|PT?\d[\dTDHMS.]*[DHMS]|(?:\d+ ?(?-i:[dhms])\pL{0,6},? ?){1,4})$"
)
MAX_DISTINCT_UNITS = 3  # more suffixes than this indicate identifiers, such as the postcode 1007 CD


def infer_clock_format(text: pl.Series) -> str | None:
    """Return the key of CLOCK_PATTERNS that a majority of the cells match, if any has two fields, unlike 5 min."""
    if not text.str.contains(r"\d:\d|\d ?[dhm]\pL*,? ?[\d.]+ ?[hms]").any():
        return None
    return next((key for key, regex in CLOCK_PATTERNS.items() if 2 * text.str.contains(regex).sum() > len(text)), None)


def is_ratio_column(text: pl.Series) -> bool:
    """Whether more than a tenth of the cells are like 1:160 or 2:1, which are not times."""
    return 10 * text.str.contains(r"^\d+:(?:\d|[6-9]\d|\d{3,})$").sum() > len(text)


def infer_unit(distinct_cells: pl.Series, has_repeats: bool, min_amount_count: int) -> str | None:
    """Return the most frequent unit or clock format if most of a column's `distinct_cells` have one or are numbers.

    Requires `min_amount_count` distinct amounts, unless no cell repeats, which rules out a category.
    """
    if clock_format := infer_clock_format(distinct_cells):
        may_be_category = has_repeats or clock_format == "h:mm"
        return clock_format if len(distinct_cells) >= min_amount_count or not may_be_category else None
    number_count = distinct_cells.str.contains(NUMBER_PATTERN).sum()
    suffixes = distinct_cells.filter(distinct_cells.str.contains(_SCALED)).str.tail(1).str.to_uppercase()
    # A single suffix is a unit or a code, as in 300K (kelvin), 6M (months) or 10B, except for 1.2K beside 900.
    has_scales = suffixes.n_unique() > 1 or (number_count and "K" in suffixes)
    min_count = 0 if distinct_cells.str.contains(r"\.\d+[kKMB]$").any() else min_amount_count  # 1.1M is no code
    if has_scales and len(suffixes) + number_count >= max(min_count, len(distinct_cells) // 2 + 1):
        return SCALED_UNIT
    candidates = distinct_cells.filter(distinct_cells.str.contains(_QUANTITY) & ~distinct_cells.str.contains(_CODE))
    if 2 * (len(candidates) + number_count) <= len(distinct_cells):
        return None
    quantities = candidates.str.extract_groups(_QUANTITY).struct.unnest()
    unit = min(quantities["unit"].mode())
    is_measurement = (quantities["space"] != "").all() and not unit[0].isupper()
    number_count *= is_measurement  # 7 among 8 kg is an amount, but among 8a or 2XL it is a label
    unit_counts = quantities["unit"].str.replace(_PLURAL, "$1").unique_counts()
    has_few_units = unit_counts.top_k(MAX_DISTINCT_UNITS).sum() >= 0.9 * len(quantities)
    has_many_amounts = quantities["number"].n_unique() + number_count >= min_amount_count
    is_quantity = (has_many_amounts or not has_repeats) if is_measurement else (has_many_amounts and has_few_units)
    return unit if is_quantity and 2 * (len(quantities) + number_count) > len(distinct_cells) else None


def describe_unit(unit: str) -> str:
    if unit == SCALED_UNIT:
        return "numbers, with K for thousands, M for millions and B for billions"
    return f"seconds, from {unit}" if unit in CLOCK_PATTERNS else f"numbers in {unit!r}"


def strip_unit(text: pl.Series, unit: str) -> pl.Series:
    """Remove the suffix `unit`, in the singular or the plural, from each cell."""
    stem = re.sub(r"(?<=\w\w)s$", "", unit)
    suffix = "|".join(_SCALES) if unit == SCALED_UNIT else pl.escape_regex(stem) + "s?" * (len(stem) > 1)
    return text.str.replace(rf"\s*(?:{suffix})$", "")


def parse_quantities(text: pl.Series, unit: str, number_format: NumberFormat) -> pl.Series:
    """Return amounts in `unit` (seconds for a clock format), null where a cell does not match. A suffix is optional."""
    if unit == BOOLEAN_UNIT:
        return number_format.parse_numbers(text.str.to_lowercase().replace({"true": "1", "false": "0"}))
    if unit not in CLOCK_PATTERNS:
        amounts = number_format.parse_numbers(strip_unit(text, unit))
        return amounts * text.str.tail(1).replace_strict(_SCALES, default=1.0) if unit == SCALED_UNIT else amounts
    groups = text.str.extract_groups(CLOCK_PATTERNS[unit]).struct.unnest()
    days, hours, minutes, seconds = (pl.col(name).cast(pl.Float64, strict=False).fill_null(0) for name in "dhms")
    meridiem = pl.col("meridiem").fill_null("").str.strip_chars().str.to_uppercase()
    hours = pl.when(meridiem == "").then(hours).otherwise(hours % 12 + 12 * (meridiem == "PM"))
    total = 86_400 * days + 3600 * hours + 60 * minutes + seconds
    signed = pl.when(pl.col("sign") == "-").then(-total).otherwise(total)
    return groups.select(pl.when(text.str.contains(CLOCK_PATTERNS[unit])).then(signed)).to_series()


def to_seconds(cells: pl.Series) -> pl.Series:
    """Convert durations to seconds, and times of day to seconds since midnight."""
    return cells.cast(pl.Duration("us")).dt.total_microseconds() / 1e6
