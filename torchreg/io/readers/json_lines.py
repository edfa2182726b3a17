"""JSON Lines, which is streamed, and a JSON array of objects, which is loaded. A missing key is a missing cell."""

import re
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from torchreg.config.options import Options
from torchreg.errors import InputError, format_names
from torchreg.io.columns import HEAD_ROW_COUNT, translate_read_errors
from torchreg.io.readers.frames import FrameTable
from torchreg.io.readers.table import RawBatches, TypedTable, to_columns
from torchreg.io.readers.text_stream import NumberedLines, TextStream

CHUNK_BYTES = 2**23
# Python's json module writes NaN and Infinity, which are not JSON. Strings are matched so that they are skipped.
_STRING_OR_CONSTANT = re.compile(rb'("(?:[^"\\]|\\.)*+")|NaN|-?Infinity')
_CONSTANTS = {b"NaN": b"null", b"Infinity": b'"inf"', b"-Infinity": b'"-inf"'}


def open_json(path: Path, options: Options, decimal: str | None) -> TypedTable:
    """Open `path` as an array if it starts with [, else as JSON Lines."""
    stream = TextStream(path, options.encoding, CHUNK_BYTES)
    if not next(stream.iter_utf8(), b"").lstrip().startswith(b"["):
        return JsonLinesTable(stream, options, decimal)
    with translate_read_errors(str(path), "an array of JSON rows"):
        records = pl.read_json(_replace_constants(b"".join(stream.iter_utf8())), infer_schema_length=None)
    table = FrameTable(records, str(path), options, decimal)
    table.warnings = stream.warnings
    return table


class JsonLinesTable(TypedTable):
    """The first chunk's keys are the columns. `decimal` is the default decimal mark of string columns."""

    def __init__(self, stream: TextStream, options: Options, decimal: str | None) -> None:
        self.label = str(stream.path)
        self._stream = stream
        self.warnings = stream.warnings
        lines = next(stream.iter_line_chunks(), {})
        if not re.fullmatch(rb"\s*\{.*\}\s*", next(iter(lines.values()), b"")):
            raise InputError(f"{self.label} has no JSON rows. Write one object on each line, or an array of objects.")
        super().__init__(self._parse_lines(lines).head(HEAD_ROW_COUNT), self.label, options, decimal)

    def _parse_lines(self, lines: NumberedLines) -> pl.DataFrame:
        with translate_read_errors(self.label, "JSON Lines"):
            return pl.read_ndjson(_replace_constants(b"\n".join(lines.values())), infer_schema_length=None)

    def _iter_raw_chunks(self, columns: list[str], numeric_columns: set[str]) -> Iterator[RawBatches]:
        return (self._read_chunk(lines, columns) for lines in self._stream.iter_line_chunks())

    def _read_chunk(self, lines: NumberedLines, columns: list[str]) -> RawBatches:
        parsed = to_columns(self._parse_lines(lines))
        if extra_keys := [key for key in parsed if key not in self._stored_names.values()]:
            warning = f"Left out {format_names(extra_keys)}: not in the first rows of {self.label}."
            self.warnings = [*self._stream.warnings, warning]
        nulls = pl.repeat(None, len(lines), eager=True)
        yield {name: parsed.get(self._stored_names[name], nulls) for name in columns}, list(lines)


def _replace_constants(text: bytes) -> bytes:
    if not any(constant in text for constant in _CONSTANTS):
        return text
    return _STRING_OR_CONSTANT.sub(lambda match: match[1] or _CONSTANTS[match[0]], text)
