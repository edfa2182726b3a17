"""Parse dates into days since 1970-01-01. One strftime format, with %q for a quarter, applies to a whole column."""

import itertools
import re
from collections.abc import Iterable
from datetime import datetime

import numpy as np
import polars as pl

MICROSECONDS_PER_DAY = 86_400e6
DEFAULT_CENTURY_START = 1940  # two-digit years map to [start, start + 100)
COMPACT_FORMAT = "%Y%m%d"
MIN_DATETIME = datetime(1000, 1, 1)  # %Y also matches years of fewer than four digits
MIN_SAMPLED_CELLS = 2**12
PLAUSIBLE_YEARS = (1700, 2200)  # outside this range, a cell such as 4410/01 is an identifier

_YEAR_LAST_FORMATS = [
    *("%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m/%d/%Y", "%m.%d.%Y", "%m-%d-%Y"),
    *("%d %B %Y", "%d-%B-%Y", "%d/%B/%Y", "%d%B%Y", "%B %d, %Y", "%B-%Y"),
]
DATE_FORMATS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y-%B-%d", "%Y年%m月%d日"),
    *("%Y%m%dT%H%M%SZ", "%Y%m%dT%H%M%S", "%Y%m%dT%H%M", COMPACT_FORMAT),
    *(date_format.replace("%Y", "%y") for date_format in _YEAR_LAST_FORMATS),
    *_YEAR_LAST_FORMATS,
    *("%B %d %Y", "%A, %d %B %Y", "%A, %B %d, %Y", "%A %d %B %Y", "%A %B %d %Y"),
    *("%Y-%m", "%Y/%m", "%YM%m", "%Ym%m", "%Y年%m月", "%m/%Y", "%m-%Y", "%B %Y", "%Y %B", "%Y-%B"),
    *("%YQ%q", "%Y-Q%q", "%Y Q%q", "Q%q %Y", "Q%q-%Y"),
]
# polars parses a format of fixed length six times as fast as one with %.f.
_ISO_TIME_FORMATS = ("%H:%M:%S", "%H:%M:%S%.f", "%H:%M", "%H:%M:%S%.f%#z")
_TIME_FORMATS = (*_ISO_TIME_FORMATS, "%I:%M:%S %p", "%I:%M %p", "%H:%M:%S %#z", "%H:%M:%S %Z")
_TIME_SUFFIXES = ["", *(" " + time for time in _TIME_FORMATS), *("T" + time for time in _ISO_TIME_FORMATS)]
_DIRECTIVE_PATTERNS = {"Y": r"\d{4}", "B": "[A-Za-z]{3,9}", "A": "[A-Za-z]{3,9}", "y": r"\d\d", "q": "[1-4]"}

MONTH_PATTERN = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sept?(?:ember)?|oct(?:ober)?"
    r"|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
DATE_LIKE_PATTERN = (  # also matches formats that are not in DATE_FORMATS
    rf"(?i)^(?:\d{{1,4}}/\d\d?/\d|\d{{4}}[-.]\d\d?[-.]\d\d?\b|\d\d?[-.]\d\d?[-.]\d{{4}}\b|\d{{4}}-?W\d\d"
    rf"|(?:19|20)\d\d(?:[-/](?:0\d|1[0-2])$|[01]\d[0-3]\d[T ]\d)|{MONTH_PATTERN} \d{{4}}$"
    rf"|{_DAY} \pL{{3,10}}\.?,? \d{{4}}\b|(?:\pL+,? )?(?:{MONTH_PATTERN}[ -]{_DAY}\b"
    rf"|{_DAY}[ -]{MONTH_PATTERN}(?:$|[ ,-]+\d)))"
)


def _build_prefilter(date_format: str) -> str:
    """Return a regex that matches every date in `date_format` and rejects most other text faster than parsing."""
    escaped = date_format.replace(".", r"\.")
    pattern = re.sub("%(.)", lambda match: _DIRECTIVE_PATTERNS.get(match[1], r"\d\d?"), escaped)
    return pattern.replace(" ", " +") + r"(?:$|[ T]\d)"


_PREFILTERS = {date_format: _build_prefilter(date_format) for date_format in DATE_FORMATS}
_PREFILTERS[COMPACT_FORMAT] = r"[12]\d{7}(?:$|[ T]\d\d?:)"


def to_elapsed_days(values: pl.Series) -> pl.Series:
    """Convert dates to days since 1970-01-01, and durations and times of day to days."""
    if values.dtype == pl.Time:
        return values.cast(pl.Int64) / (1000 * MICROSECONDS_PER_DAY)
    if values.dtype == pl.Duration:
        return values.dt.total_microseconds() / MICROSECONDS_PER_DAY
    return values.dt.epoch("us") / MICROSECONDS_PER_DAY


def to_date_text(cells: pl.Series) -> pl.Series:
    """Cast `cells` to strings. The float 20200131.0 becomes "20200131", and NaN becomes null."""
    if cells.dtype.is_float():
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return cells.cast(pl.String)


def is_numeric_format(date_format: str) -> bool:
    """Whether a date in `date_format` is also a valid number, as with %Y%m%d."""
    return bool(re.fullmatch(r"(%[YymdjHMSsGVWU])+(\.(%[mdj])+)?", date_format))


def count_format_digits(date_format: str) -> int:
    """Return the digit count of a format without separators (8 for %Y%m%d), or 0 for any other format."""
    return len(date_format) + 2 * date_format.count("%Y") if re.fullmatch("(%[YymdHMS])+", date_format) else 0


def has_directive(date_format: str, letters: str) -> bool:
    """Whether `date_format` contains a directive with one of `letters`: "dq" tests for %d and %q."""
    return bool(re.search(f"%[-_0]?[{letters}]", date_format))


def is_plausible_date(days: pl.Series) -> pl.Series:
    """Return the mask of the elapsed `days` that fall within PLAUSIBLE_YEARS."""
    return (days / 365.25 + 1970).is_between(*PLAUSIBLE_YEARS).fill_null(False)


def is_season_column(text: pl.Series, user_format: str | None) -> bool:
    """Whether every cell names two consecutive years, like 2005/06, unless `user_format` declares them months."""
    matches = (re.fullmatch(r"(\d{4})[-/](\d\d)", cell) for cell in text)
    is_declared = user_format in ("%Y-%m", "%Y/%m")
    return not is_declared and all(match and (int(match[1]) + 1) % 100 == int(match[2]) for match in matches)


def _list_default_prefixes(date_format: str) -> list[tuple[str, str]]:
    """Return (text, format) prefixes that supply the fields that `date_format` lacks, so a period maps to its start."""
    defaults = {}
    if not has_directive(date_format, "YyGgFDscx+"):
        defaults["%Y"] = "2000"  # a leap year, so that 29 February is valid
    if not has_directive(date_format, "jVWUFDscx+"):
        defaults |= {key: "1" for key, alts in (("%m", "mbBh"), ("%d", "de")) if not has_directive(date_format, alts)}
    if has_directive(date_format, "HIklMS"):
        defaults |= {key: "0" for key, alts in (("%H", "HIkl"), ("%M", "M")) if not has_directive(date_format, alts)}
    candidates = [defaults]
    if has_directive(date_format, "VWU") and not has_directive(date_format, "uwaA"):  # week 0 starts on any weekday
        weekdays = "7123456" if has_directive(date_format, "U") else "1234567"
        candidates = [defaults | {"%u": weekday} for weekday in weekdays]
    return [(" ".join([*fields.values(), ""]), " ".join([*fields, ""])) for fields in candidates]


def parse_dates(text: pl.Series, date_format: str, century_start: int = DEFAULT_CENTURY_START) -> pl.Series:
    """Return days since 1970-01-01, null where a cell does not match. A time of day may follow any date."""
    if digit_count := count_format_digits(date_format):  # a date stored as a number has lost its leading zeros
        text = text.str.zfill(digit_count)
    if "%q" in date_format:  # a quarter maps to its first month
        text = text.str.replace_many(["Q1", "Q2", "Q3", "Q4"], ["Q01", "Q04", "Q07", "Q10"])
        date_format = date_format.replace("%q", "%m")
    if has_directive(date_format, "V"):  # ISO week numbers require the ISO year
        date_format = date_format.replace("%Y", "%G")
    suffixes = [""] if has_directive(date_format, "HIklMSTRs") else _TIME_SUFFIXES
    if len(text) > MIN_SAMPLED_CELLS:  # a failing parse is slow, so a suffix that fits most of a sample comes first
        sample = text.gather_every(len(text) // 16)
        matches = (key for key in suffixes if 2 * _parse_datetimes(sample, date_format, [key]).count() > sample.count())
        suffixes = list(dict.fromkeys([*itertools.islice(matches, 1), *suffixes]))
    times = _parse_datetimes(text, date_format, suffixes)
    if "%y" in date_format:
        years = times.dt.year()
        if (offsets := century_start + (years - century_start) % 100 - years).ne(0).any():
            times = times.dt.offset_by(offsets.cast(pl.String) + "y")
    return to_elapsed_days(times)


def _parse_datetimes(text: pl.Series, date_format: str, suffixes: list[str]) -> pl.Series:
    """Parse each cell with the first of the time `suffixes` that fits. A time with a zone is converted to UTC."""
    result = pl.repeat(None, len(text), dtype=pl.Datetime("us"), eager=True)
    for suffix, (text_prefix, format_prefix) in itertools.product(suffixes, _list_default_prefixes(date_format)):
        prefixed = text_prefix + text if text_prefix else text
        full_format = format_prefix + date_format + suffix
        times = prefixed.str.to_datetime(full_format, strict=False, time_unit="us", cache=False).cast(result.dtype)
        result = result.fill_null(times.set((times < MIN_DATETIME).fill_null(False), None))
        if result.null_count() == text.null_count():
            break
    return result


def list_distinct_dates(text: pl.Series, date_format: str) -> pl.Series:
    """Return the distinct cells. For a format in DATE_FORMATS, they lose their time of day, which leaves far fewer."""
    return (text.str.replace(r"[ T]\d\d?:.*", "") if date_format in DATE_FORMATS else text).unique()


def infer_century_start(batches: Iterable[pl.Series], date_format: str) -> int:
    """Return the first year of the 100-year window that keeps a column's two-digit years contiguous and before 2040."""
    distinct_years: set[int] = set()
    for text in batches:
        days = parse_dates(list_distinct_dates(text, date_format), date_format).drop_nulls().floor().cast(pl.Int32)
        distinct_years.update(days.cast(pl.Date).dt.year().unique())
    years = np.array(sorted(distinct_years) or [DEFAULT_CENTURY_START + 50])
    gaps = np.diff(years, prepend=years[-1] - 100)  # from the preceding year, modulo 100
    widest = int(gaps.argmax())
    first_year = years[widest] - 100 if widest else years[0]
    return int(first_year - (gaps[widest] - 1) // 2)


def _count_plausible_dates(text: pl.Series, date_format: str) -> int:
    """Count the cells that parse in a guessed `date_format`. Return 0 if they look like identifiers that match it."""
    days = parse_dates(text, date_format)
    date_count = days.count() if date_format == DATE_FORMATS[0] else int(is_plausible_date(days).sum())
    if has_directive(date_format, "d"):
        return date_count
    return 0 if date_count < 0.9 * int(text.str.contains("^" + _PREFILTERS[date_format]).sum()) else date_count


def find_best_formats(text: pl.Series, candidates: list[str] | None = None) -> list[str]:
    """Return the `candidates` (default DATE_FORMATS) that parse the most distinct cells, if that is a majority."""
    text = text.drop_nulls().unique(maintain_order=True)
    if candidates is None:
        sample = [cell for cell in text.gather_every(1 + len(text) // 9) if re.search(r"\d\d", cell)]
        candidates = [key for key, pattern in _PREFILTERS.items() if any(re.match(pattern, cell) for cell in sample)]
        counts = {date_format: _count_plausible_dates(text, date_format) for date_format in candidates}
    else:
        counts = {date_format: parse_dates(text, date_format).count() for date_format in candidates}
    max_count = max(counts.values(), default=0)
    return [date_format for date_format, count in counts.items() if count == max_count and 2 * count > len(text)]
