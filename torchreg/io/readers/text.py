"""Delimited text, such as CSV. polars parses regular chunks, and the csv module parses and validates the others."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from torchreg.config.options import Options
from torchreg.errors import InputError, format_count
from torchreg.io.columns import HEAD_ROW_COUNT
from torchreg.io.parsing.headers import MAX_TITLE_ROWS, TableLayout, infer_layout
from torchreg.io.parsing.numbers import NumberFormat
from torchreg.io.parsing.separators import WHITESPACE, detect_separator
from torchreg.io.readers.table import Columns, RawBatches, Table, to_columns
from torchreg.io.readers.text_stream import TextStream
from torchreg.runtime.threads import prefetch_items

CHUNK_BYTES = 2**23
# Not comments: a header whose first name is #, and a data row such as #1001,2.5.
_COMMENTS = re.compile(rb'(?:(?:\r?\n)*#(?![,;|\t]|[^\s#].*[,;|\t][ "]*-?\d[\d.]*[ "]*[,;|\t\r\n]).*\n)*')
_NUMPY_HEADER = re.compile(rb"# +[^\s,;|]+ *[,;|\t][^#]*")  # unlike '# of rooms,area', where # is part of a name

type NumberedRows = dict[int, list[str]]  # stripped cells, by the 1-based line on which the row starts


class TextTable(Table):
    """`decimal` is the mark to assume for an ambiguous cell such as 1.234, if no other cell decides it."""

    hint = " If the file was misread, set --header-row, --separator or --encoding."
    may_have_totals = True

    def __init__(self, path: Path, options: Options, decimal: str | None) -> None:
        self.label = str(path)
        self._stream = TextStream(path, options.encoding, CHUNK_BYTES)
        text = next(iter(self._stream), b"")
        text = b"".join(itertools.islice(io.BytesIO(text), (options.header_row or 0) + MAX_TITLE_ROWS + HEAD_ROW_COUNT))
        end = match.end() if (match := _COMMENTS.match(text)) and text[match.end() :].strip() else 0
        comments, body = text[:end].splitlines(), text[end:]  # if every line starts with #, none is a comment
        self._separator = options.separator or detect_separator(body.decode())
        # A spreadsheet that opens a semicolon-separated file as comma-separated pads each line with commas.
        self._has_comma_padding = self._separator == ";" and body.partition(b"\n")[0].rstrip().endswith(b",")
        rows, self._layout = self._read_head(comments, body, options)
        self._first_data_line = [*rows, text.count(b"\n") + 1][self._layout.first_data_row]
        self._has_missing_markers = False  # set once a chunk fails to parse without matching them
        self.warnings = self._stream.warnings
        self.warnings += self._layout.warnings
        self.unnamed_columns = self._layout.unnamed_columns
        self.head, _ = self._transpose_rows({line: row for line, row in rows.items() if line >= self._first_data_line})
        if decimal is None and self._separator != ";":  # semicolons indicate a locale where 1.234 may mean 1234
            decimal = "."
        self.number_format = NumberFormat(options.na_values, options.decimal, decimal)

    def _read_head(self, comments: list[bytes], body: bytes, options: Options) -> tuple[NumberedRows, TableLayout]:
        """Parse the first lines. The leading `comments` are skipped, unless one is the header, as NumPy writes it."""
        is_quoted = body.rstrip().rpartition(b"\n")[2].startswith(b'"')

        def parse_head(header_line: int | None) -> NumberedRows:
            lines = [b""] * len(comments)
            if header_line and header_line <= len(comments):
                header = comments[header_line - 1]
                is_prefixed = self._separator == WHITESPACE or _NUMPY_HEADER.fullmatch(header)
                lines[header_line - 1] = header.lstrip(b"# ") if is_prefixed else header
            return self._parse_with_csv(self._strip_padding(b"\n".join([*lines, body])), 0)

        rows = parse_head(options.header_row)
        layout = infer_layout(list(rows.values()), options.header_row, options.na_values, self.label, is_quoted)
        is_headerless = comments and options.header_row is None and not layout.has_header
        if is_headerless and len((candidate := parse_head(len(comments)))[len(comments)]) == len(layout.names):
            rows = candidate
            layout = infer_layout(list(rows.values()), len(comments), options.na_values, self.label, is_quoted)
        if skipped_count := sum(bool(comment and not rows.get(line)) for line, comment in enumerate(comments, 1)):
            layout.warnings.append(f"Skipped {format_count(skipped_count, 'comment line')} at the top of {self.label}.")
        return rows, layout

    def _iter_raw_chunks(self, columns: list[str], numeric_columns: set[str]) -> Iterator[RawBatches]:
        is_single_column = len(self._layout.names) - len(self._layout.padding_columns) == 1
        line_offset = 0
        blank_lines = b""
        for text in prefetch_items(iter(self._stream)):
            while line_offset + 1 < self._first_data_line and text:
                text = text.partition(b"\n")[2]
                line_offset += 1
            if is_single_column:  # a blank line is a missing cell, except at the end of the file, so defer those
                text = blank_lines + text
                content_length = len(text.rstrip())
                end = text.find(b"\n", content_length) + 1 if content_length else 0
                text, blank_lines = text[:end], text[end:]
            yield self._parse_chunk(text, line_offset, numeric_columns)
            line_offset += _count_character(text, "\n")

    def _strip_padding(self, text: bytes) -> bytes:
        """Remove commas that pad lines. If the separator is WHITESPACE, reduce each unquoted run of it to a space."""
        if self._has_comma_padding:
            return re.sub(rb"(?m)(?<!,),++\r?$", b"", text)
        if self._separator != WHITESPACE:
            return text
        cells = pl.Series(text.decode().split("\n")).str.extract_all(r'"[^"]*"|\S+')
        return cells.list.join(WHITESPACE).str.join("\n").item().encode()

    def _parse_chunk(self, text: bytes, line_offset: int, numeric_columns: set[str]) -> RawBatches:
        """Yield the UTF-8 rows in `text` as one batch. `line_offset` counts the lines before `text` in the file."""
        text = self._strip_padding(text)
        frame = self._parse_with_polars(text, numeric_columns)
        if frame is not None and self._is_regular(frame, text):
            yield to_columns(frame, self._layout.names), range(line_offset + 1, line_offset + 1 + len(frame))
        else:
            yield self._transpose_rows(self._parse_with_csv(text, line_offset))

    def _parse_with_polars(self, text: bytes, numeric_columns: set[str]) -> pl.DataFrame | None:
        """Parse `numeric_columns` as floats if possible, else all columns as strings. Return None if both fail."""
        decimal = self.number_format.decimal or self.number_format.default_decimal
        attempts: list[tuple[set[str], bool]] = [(set(), False)]
        if numeric_columns and decimal is not None and not (decimal == "," and b"." in text):
            attempts.insert(0, (numeric_columns, True))
            if not self._has_missing_markers:  # matching markers slows parsing by a quarter, so try without first
                attempts.insert(0, (numeric_columns, False))
        for float_columns, match_markers in attempts:
            dtypes = [pl.Float64 if name in float_columns else pl.String for name in self._layout.names]
            markers = self.number_format.missing_markers if match_markers else []
            try:
                frame = pl.read_csv(
                    text,
                    has_header=False,
                    separator=self._separator,
                    schema={str(index): dtype for index, dtype in enumerate(dtypes)},
                    null_values=[marker for marker in markers if marker[:1].encode() in text] or None,
                    decimal_comma=decimal == "," and self._separator != ",",
                    truncate_ragged_lines=False,
                )
            except pl.exceptions.PolarsError:
                continue
            self._has_missing_markers |= match_markers
            return frame
        return None

    def _is_regular(self, frame: pl.DataFrame, text: bytes) -> bool:
        """Whether `frame` is a correct parse of `text`. polars accepts short rows, blank rows and padded quotes."""
        names = self._layout.names
        strings = [column for column in frame if column.dtype == pl.String]
        if strings and (b' "' in text or (len(strings) == frame.width and (strings[0].str.strip_chars() == "").any())):
            return False
        if not frame[:, -1].has_nulls():
            return not self._layout.padding_columns
        quoted_count = sum(int(column.str.count_matches(self._separator, literal=True).sum()) for column in strings)
        return (
            _count_character(text, self._separator) - quoted_count == len(frame) * (frame.width - 1)
            and not frame.select(pl.all_horizontal(pl.all().is_null()).any()).item()
            and not any(frame[:, names.index(name)].count() for name in self._layout.padding_columns)
        )

    def _parse_with_csv(self, text: bytes, line_offset: int) -> NumberedRows:
        """Split the UTF-8 `text` into rows. `line_offset` counts the lines before `text` in the file."""
        reader = csv.reader(io.StringIO(text.decode(), newline=""), delimiter=self._separator, skipinitialspace=True)
        rows = {}
        line = line_offset + 1
        try:
            for row in reader:
                rows[line] = [cell.strip() for cell in row]
                line = line_offset + reader.line_num + 1
        except csv.Error:
            raise InputError(
                f"{self.label}, row {line}: a cell has more than {csv.field_size_limit():,} "
                "characters. Look for a quotation mark that is never closed."
            ) from None
        return rows

    def _transpose_rows(self, rows: NumberedRows) -> tuple[Columns, list[int]]:
        """Return string columns and line numbers, without blank rows. Raise InputError for a row of the wrong width."""
        names = self._layout.names
        indices = [index for index, name in enumerate(names) if name not in self._layout.padding_columns]
        data_rows = {}
        for line, row in rows.items():
            if not any(row) and len(indices) != 1:
                continue
            cells = [row[index] for index in indices] if len(row) > max(indices, default=0) else [""] * len(indices)
            if sum(map(bool, cells)) != sum(map(bool, row)):
                raise InputError(
                    f"{self.label}, row {line}: {len(row)} cell(s) where the table has {len(indices)} column(s). "
                    "Correct or remove the row, or set --separator or --header-row."
                )
            data_rows[line] = cells
        columns = zip(*data_rows.values(), strict=True) if data_rows else [()] * len(indices)
        series = {names[i]: pl.Series(cells, dtype=pl.String) for i, cells in zip(indices, columns, strict=True)}
        return series, list(data_rows)


def _count_character(text: bytes, character: str) -> int:
    """A faster `bytes.count`, in slices that fit in the CPU cache."""
    characters = np.frombuffer(text, np.uint8)
    step = 2**19
    return sum(int(np.count_nonzero(characters[i : i + step] == ord(character))) for i in range(0, len(text), step))
