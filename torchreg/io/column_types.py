"""Infer which columns of a table are numbers, dates, quantities, vectors and categories.

`infer_type` is the rule, and its input is a `ValueSample` of the whole column. To parse a table only once, the rule is
first applied to the first rows. That guess is wrong if a cell does not parse, or `validate_guessed_types` raises.
"""

import itertools
from collections import Counter
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import polars as pl

from torchreg.config.options import Options
from torchreg.errors import InputError, format_names
from torchreg.io.columns import HEAD_ROW_COUNT
from torchreg.io.parsing import dates, units
from torchreg.io.parsing.numbers import NUMBER_PATTERN
from torchreg.io.readers.table import TableSource
from torchreg.io.roles import ColumnRoles
from torchreg.io.schema import Schema
from torchreg.io.value_sample import SAMPLE_SIZE, ValueSample, sample_column
from torchreg.runtime.process_group import ProcessGroup

MIN_DISTINCT_VALUES = 10  # with fewer, cells such as 2 XL and 3 XL, or 08:00 and 16:00, are category levels
NO_DATE_FORMAT = "none"  # as --date-format, keeps numbers such as 20200131 numeric
_MAY_PARSE_PATTERN = rf"(?i)^(?:\PL|pt?\d|q\d|inf)|\b{dates.MONTH_PATTERN}.*\d"  # matches every number, amount and date
_IDENTIFIER_PATTERN = r"^(?:0\d{4,}|\+\d{9,})$"  # such as a ZIP code or a phone number
_UNKNOWN_FORMATS = (
    (dates.DATE_LIKE_PATTERN, "dates, such as {!r}, but not in one known format. Give it with --date-format"),
    (units.DURATION_LIKE_PATTERN, "durations, such as {!r}, but not in one known format. Write them as h:mm:ss"),
)


class ColumnType(NamedTuple):
    kind: Literal["number", "date", "quantity", "boolean", "vector", "category", "invalid"]
    detail: Any = None  # the date format, unit or vector length, or why the column is invalid


def infer_type(
    source: TableSource, name: str, values: ValueSample | pl.Series, options: Options, is_target: bool = False
) -> ColumnType:
    """Return the type of the column `name` from its `values`: a sample of all rows, or its first non-missing cells.

    Text has the type of most of its distinct values. It is a category only if they are not numbers, dates, amounts or
    durations in any format, and most of its rows are not numbers. A target is never a date or a category.
    """
    if isinstance(values, pl.Series) and values.dtype != pl.String:
        if values.dtype.is_numeric():
            return _infer_number_type(source, name, values, options, is_target)
        if is_vector(values.dtype):
            return ColumnType("vector", max(1, min(count_elements(values).mode())))
        if values.dtype in (pl.Duration, pl.Time):
            return ColumnType("quantity", "h:mm:ss")
        if values.dtype.is_temporal():
            return ColumnType("date")
        return ColumnType("boolean" if values.dtype == pl.Boolean else "category")
    text = values if isinstance(values, pl.Series) else values.values
    if not text.cast(pl.Float64, strict=False).has_nulls() or text.str.contains(NUMBER_PATTERN).all():
        return _infer_number_type(source, name, text, options, is_target)
    if text.str.contains("^(?i:true|false)$").all():
        return ColumnType("boolean")
    if not (options.date_format or text.str.contains(_MAY_PARSE_PATTERN).any()):
        return ColumnType("category")
    sample = ValueSample().add_cells(values) if isinstance(values, pl.Series) else values
    text = sample.values
    is_number = text.str.contains(NUMBER_PATTERN).to_numpy()
    is_placeholder = ~text.str.contains(r"[\pL\pN]").to_numpy()  # such as - or ..
    if is_number.mean() > 0.5 or (is_number.sum() > 1 and (is_number | is_placeholder).all()):
        return _infer_number_type(source, name, text, options, is_target)
    if not is_target and (dates.is_season_column(text, options.date_format) or units.is_ratio_column(text)):
        return ColumnType("category")
    if not is_target and (date_format := _infer_date_format(source, name, text, None, options)):
        return ColumnType("date", date_format)
    if unit := units.infer_unit(text, any(sample.row_counts > 1), 1 if is_target else MIN_DISTINCT_VALUES):
        return ColumnType("quantity", unit)
    if 2 * sample.row_counts[is_number].sum() > sample.row_counts.sum():
        return ColumnType("number")
    for pattern, problem in _UNKNOWN_FORMATS:  # a few values count only if each is a date, in mixed formats
        matches = text.filter(text.str.contains(pattern) & ~pl.Series(is_number))
        if 2 * (len(matches) + is_number.sum()) > len(text) and (
            len(matches) >= MIN_DISTINCT_VALUES or all(dates.find_best_formats(pl.Series([cell])) for cell in text)
        ):
            return ColumnType("invalid", problem.format(matches.min()))
    return ColumnType("category")


def infer_column_types(
    source: TableSource, roles: ColumnRoles, options: Options, samples: dict[str, ValueSample]
) -> tuple[Schema, list[str]]:
    """Return a schema with its inputs, date formats, units and vector lengths, and warnings.

    A column without an entry in `samples` is typed from its first rows. If all its cells could parse although that type
    is wrong, it gets an empty sample, which `encode` fills for `validate_guessed_types`.
    """
    if not any(map(len, source.head.values())) and next(source.iter_batches(source.names[:1]), None) is None:
        raise InputError(f"{source.label} has 0 rows of data. A fit needs at least 2.")
    schema = Schema([], crossed_columns=roles.formula.absorbed_interactions if roles.formula else {})
    warnings = source.collect_extra_column_warnings() if roles.has_implicit_inputs else []
    formula_numbers = set(roles.formula.numeric_columns).difference(options.categorical) if roles.formula else ()
    has_all_rows = source.in_memory and len(source.tables) == 1 and len(source.head[source.names[0]]) < HEAD_ROW_COUNT
    numeric_columns = []
    empty_columns = []

    def record_type(name: str, cells: pl.Series, is_target: bool) -> str:
        kind, detail = column_type = infer_type(source, name, samples.get(name, cells), options, is_target)
        is_month = kind == "date" and not dates.has_directive(detail or "%d", "dq")
        needs_sample = cells.dtype == pl.String and (is_month or kind not in ("number", "date"))
        if needs_sample and not has_all_rows and name not in samples:
            samples[name] = ValueSample(column_type)
        if kind == "boolean" and (is_target or options.degree != 1 or roles.formula):
            kind, schema.units[name] = "number", units.BOOLEAN_UNIT
        elif kind == "vector":
            schema.vector_lengths[name] = detail
        elif kind == "date" and not is_target:
            warnings.extend(record_date_format(schema, source, name, detail, options))
        elif kind == "quantity":
            schema.units[name] = detail
            warnings.extend([f"Read {name!r} as {units.describe_unit(detail)}."] if cells.dtype == pl.String else [])
        elif kind == "invalid" and not is_target and name not in schema.levels:
            hint = "or name the column in --categorical or --exclude"
            raise InputError(f"{source.label}, column {name!r} holds {detail}, {hint}.")
        return kind

    for name in roles.inputs:
        if name in schema.crossed_columns:
            schema.levels[name] = []
            continue
        _validate_dtype(source, name)
        if name in roles.categorical or (name in source.categories and source.head[name].dtype != pl.Boolean):
            schema.levels[name] = []
            if name in source.categories or name not in formula_numbers:
                continue
        if (cells := source.sample_valid_cells(name)).is_empty():
            empty_columns.append(name)
        elif (
            name in source.unnamed_columns and name not in roles.explicit_inputs and _is_row_index(source, name, cells)
        ):
            warnings.append("Left out a column that has no name and only numbers the rows.")
        elif (kind := record_type(name, cells, is_target=False)) in ("category", "boolean", "invalid"):
            schema.levels[name] = []
        else:
            numeric_columns.append(name)
            warnings += _check_identifiers(name, cells, roles) if kind == "number" else []
    for name in roles.targets:
        _validate_dtype(source, name)
        if len(cells := source.sample_valid_cells(name)):
            record_type(name, cells, is_target=True)
    schema.numeric_names = schema.expand_vectors(numeric_columns)
    if schema.vector_lengths:
        name_counts = Counter([*schema.numeric_names, *schema.levels.keys() - set(numeric_columns)])
        if duplicates := [name for name, count in name_counts.items() if count > 1]:
            raise InputError(f"{source.label} has a column and a vector's element named {duplicates[0]!r}. Rename one.")
    if empty_columns and len(empty_columns) < len(roles.inputs):
        warnings.append(f"Left out {format_names(empty_columns)}: no values.")
    return schema, warnings + _check_date_format_used(schema, options.date_format)


def validate_guessed_types(
    source: TableSource, roles: ColumnRoles, options: Options, samples: dict[str, ValueSample], processes: ProcessGroup
) -> None:
    """Raise `InputError` on all processes if one of the `samples`, merged over them, contradicts its `guessed_type`."""
    for name, guess in ((name, sample.guessed_type) for name, sample in samples.items() if sample.guessed_type):
        merged, *others = processes.all_gather(samples[name])
        for other in others:
            merged.add_cells(other.values, other.row_counts)
        if merged.values.is_empty() or infer_type(source, name, merged, options, name in roles.targets) != guess:
            raise InputError(f"{source.label}, column {name!r}: the first rows have another type than all rows.")


def adapt_time_formats(schema: Schema, source: TableSource, options: Options) -> Schema:
    """Return `schema` with the date and clock formats of the new data in `source`."""
    date_formats = {
        name: _infer_date_format(source, name, source.sample_valid_cells(name), trained_format, options)
        for name, trained_format in schema.date_formats.items()
    }
    column_units = dict(schema.units)
    for name in (*schema.numeric_names, *schema.target_columns):  # new data may add or omit the seconds of a time
        is_clock = column_units.get(name) in units.CLOCK_PATTERNS
        if is_clock and (cells := source.sample_valid_cells(name)).dtype == pl.String:
            column_units[name] = units.infer_clock_format(cells) or column_units[name]
    return replace(schema, date_formats=date_formats, units=column_units)


def is_vector(dtype: Any) -> bool:
    return dtype in (pl.List, pl.Array) and (dtype.inner.is_numeric() or dtype.inner == pl.Boolean)


def is_opaque(dtype: pl.DataType) -> bool:
    """Whether cells of `dtype` cannot be converted to a single number or label."""
    return dtype.is_nested() or isinstance(dtype, pl.Binary | pl.Object | pl.BaseExtension)


def count_elements(vectors: pl.Series) -> pl.Series:
    return vectors.list.len() if vectors.dtype == pl.List else vectors.arr.len()


def record_date_format(
    schema: Schema, source: TableSource, name: str, date_format: str | None, options: Options
) -> list[str]:
    """Store in `schema` the `date_format` of the column `name`, and the century of two-digit years. Return warnings."""
    schema.date_formats[name] = date_format
    if date_format is None:
        return []
    prefix = f"Read {name!r} as dates like {date_format}"
    if "%y" in date_format:
        start = dates.infer_century_start(map(dates.to_date_text, source.iter_valid_cells(name)), date_format)
        schema.century_starts[name] = start
        return [f"{prefix}, with years between {start} and {start + 99}."]
    if dates.is_numeric_format(date_format):
        hint = "" if options.date_format else " --date-format none keeps it as numbers."
        return [f"{prefix}, so its coefficient is for one day.{hint}"]
    if date_format != options.date_format and not dates.has_directive(date_format, "dq"):
        return [f"{prefix}, each the first of its month. If they are codes, name it in --categorical."]
    return []


def _infer_date_format(
    source: TableSource, name: str, cells: pl.Series, default: str | None, options: Options
) -> str | None:
    """Return the date format of `cells` of the column `name`. `default` applies if none fits, and breaks a tie."""
    if not (cells.dtype == pl.String or cells.dtype.is_numeric()):
        return default
    if not (formats := _find_date_formats(dates.to_date_text(cells), options.date_format, default)):
        return default
    for later_cells in source.iter_valid_cells(name) if len(formats) > 1 else ():
        text = dates.list_distinct_dates(dates.to_date_text(later_cells), formats[0])
        formats = dates.find_best_formats(text, formats) or formats
        if len(formats) == 1:
            break
    if len(formats) > 1 and default not in formats:
        raise InputError(
            f"{source.label}, column {name!r}: every date, such as {cells.min()!r}, could be day-first or "
            f"month-first. Specify it with --date-format {' or '.join(map(repr, formats))}."
        )
    return default if default in formats else formats[0]


def _find_date_formats(text: pl.Series, user_format: str | None, trained_format: str | None) -> list[str]:
    """Return the formats that fit `text` best: `user_format`, else a custom `trained_format`, else built-in ones."""
    try:
        formats = dates.find_best_formats(text, [user_format]) if user_format and user_format != NO_DATE_FORMAT else []
    except pl.exceptions.PolarsError:
        raise InputError(f"--date-format {user_format!r} is no format. Write one like %d/%m/%Y.") from None
    if not formats and trained_format and trained_format not in dates.DATE_FORMATS:
        formats = dates.find_best_formats(text, [trained_format])
    return formats or dates.find_best_formats(text)


def _infer_number_type(
    source: TableSource, name: str, cells: pl.Series, options: Options, is_target: bool
) -> ColumnType:
    """Return the type of a column of numbers: dates such as 20200131 only if all are, since a few may be by chance."""
    digits = (str(cell).removesuffix(".0") for cell in cells.head(2 + len(options.na_values)).to_list())
    may_be_date = options.date_format or options.na_values or any(len(cell) == 8 and cell.isdigit() for cell in digits)
    if is_target or options.date_format == NO_DATE_FORMAT or not may_be_date:
        return ColumnType("number")

    def to_digit_strings(values: pl.Series) -> pl.Series:
        text = source.number_format.mask_missing(dates.to_date_text(values.unique()))
        return text.filter(text.str.contains(r"^[\d.]+$"))

    head = to_digit_strings(cells)
    for date_format in _find_date_formats(head, options.date_format, None)[:1]:
        max_length = 0  # with enough zero padding, even 105 would parse as a date
        for text in itertools.chain([head], map(to_digit_strings, source.iter_valid_cells(name))):
            if not dates.is_plausible_date(dates.parse_dates(text, date_format)).all():
                return ColumnType("number")
            max_length = max(max_length, text.str.len_bytes().to_numpy().max(initial=0))
        if max_length + 1 >= dates.count_format_digits(date_format):
            return ColumnType("date", date_format)
    return ColumnType("number")


def _check_date_format_used(schema: Schema, user_format: str | None) -> list[str]:
    """Return warnings if no column has `user_format` (--date-format). Raise if there is no date column either."""
    if user_format in (None, NO_DATE_FORMAT, *schema.date_formats.values()):
        return []
    problem = f"No column has dates like {user_format!r}."
    if not schema.date_formats:
        raise InputError(f"{problem} Correct or drop --date-format.")
    return [f"{problem} Read {name!r} as dates like {used}." for name, used in schema.date_formats.items() if used]


def _validate_dtype(source: TableSource, name: str) -> None:
    dtype = source.head[name].dtype
    if is_opaque(dtype) and not is_vector(dtype):
        description = dtype if dtype in (pl.List, pl.Array) else dtype.base_type()
        raise InputError(f"{source.label}, column {name!r} holds {description}. Convert it, or use --exclude.")


def _check_identifiers(name: str, head: pl.Series, roles: ColumnRoles) -> list[str]:
    """Return a warning if `head`, the first cells of the numeric input `name`, are row numbers or digit codes."""
    if (first := head[0]) in (0, 1, "0", "1"):
        return roles.check_row_counter(name, head.cast(pl.Float64, strict=False).to_numpy())
    is_digit_string = isinstance(first, str) and first.removeprefix("+").isdigit() and len(first) >= 5
    if is_digit_string and len(codes := head.filter(head.str.contains(_IDENTIFIER_PATTERN))):
        return [f"Read {name!r} as numbers. If cells such as {codes.min()!r} are codes, name it in --categorical."]
    return []


def _is_row_index(source: TableSource, name: str, head: pl.Series) -> bool:
    """Whether the column `name` has distinct integers, or at least `SAMPLE_SIZE`: pandas.concat repeats them."""
    if head.dtype.is_nested() or not head.cast(pl.String).str.contains(r"^\d+$").all():
        return False
    if head.is_unique().all():
        return True
    return sample_column(source, name).values.str.contains(r"^\d+$").sum() == SAMPLE_SIZE
