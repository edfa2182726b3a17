"""Stream a text file as UTF-8, in chunks that end at row boundaries."""

import codecs
import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import charset_normalizer
import numpy as np

from torchreg.errors import InputError
from torchreg.io.columns import translate_read_errors
from torchreg.io.readers.files import open_decompressed

MAX_ROW_BYTES = 2**24
ENCODINGS = ["utf_8", "cp1252"]
UTF16_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be"]

type NumberedLines = dict[int, bytes]  # by 1-based line number


@dataclass
class TextStream:
    """Each iteration rereads `path`. Without an `encoding`, it is detected from the first chunk that is not ASCII."""

    path: Path
    encoding: str | None
    chunk_bytes: int
    warnings: list[str] = field(default_factory=list)
    _is_cp1252_detected: bool = field(default=False, init=False)

    def __iter__(self) -> Iterator[bytes]:
        partial_row = b""
        for text in self.iter_utf8():
            if end := _find_last_row_end(partial_row, text):
                yield b"".join((partial_row, memoryview(text)[:end]))
                partial_row = b""
            partial_row += text[end:]
            if len(partial_row) > MAX_ROW_BYTES:
                raise InputError(
                    f"{self.path} has a row of more than {MAX_ROW_BYTES // 2**20} MB. "
                    "Look for a quotation mark that is never closed."
                )
        if partial_row:  # its quotation mark is never closed
            yield partial_row

    def iter_line_chunks(self) -> Iterator[NumberedLines]:
        """Yield the non-blank lines of each chunk, for formats in which quotes do not enclose line breaks."""
        partial_line = b""
        numbers = itertools.count(1)
        for text in self.iter_utf8():
            *lines, partial_line = (partial_line + text).split(b"\n")
            if chunk := {number: line for line, number in zip(lines, numbers, strict=False) if line.strip()}:
                yield chunk

    def iter_utf8(self) -> Iterator[bytes]:
        """Yield chunks, of which only the last must end a line. Raise InputError for a NUL or undecodable bytes."""
        decoder = None
        with translate_read_errors(str(self.path)), open_decompressed(self.path) as file:
            for index, raw in enumerate(iter(lambda: file.read(self.chunk_bytes), b"")):
                is_last = not file.peek(1)
                if decoder is None and (self.encoding or not raw.isascii() or (index == 0 and b"\0" in raw)):
                    self.encoding = self.encoding or self._detect_encoding(raw)
                    decoder = codecs.getincrementaldecoder(self.encoding)()
                if self._is_cp1252_detected and _has_utf8_line(raw):
                    # The encodings are mixed. Reading as UTF-8 raises the same error in any row order.
                    deque(replace(self, encoding="utf-8").iter_utf8(), maxlen=0)
                try:
                    text = raw if decoder is None else decoder.decode(raw, final=is_last).encode()
                except UnicodeDecodeError as error:
                    prefix = error.object[: error.start].decode(error.encoding, "replace").encode()
                    raise self._make_error(index, prefix, f"bytes that are not {self.encoding}") from None
                if index == 0:
                    text = text.removeprefix(codecs.BOM_UTF8)
                    has_cr_endings = b"\n" not in text
                text = text.replace(b"\r", b"\n") if has_cr_endings else text
                if b"\0" in text:
                    raise self._make_error(index, text.partition(b"\0")[0], "a NUL character")
                yield text + b"\n" if is_last and not text.endswith(b"\n") else text

    def _detect_encoding(self, raw: bytes) -> str:
        """Return UTF-8 if the chunk `raw` is valid in it, else cp1252. With a NUL, UTF-16 is a candidate too."""
        detect = partial(charset_normalizer.from_bytes, threshold=math.inf, preemptive_behaviour=False)
        if b"\0" in raw:  # `raw` may end inside a character, so cut it at the code unit of its last line break
            match = detect(raw[: raw.rfind(b"\n") // 2 * 2], cp_isolation=ENCODINGS + UTF16_ENCODINGS).best()
        else:  # one sample of one byte disables the scores for natural language, which misread valid UTF-8
            sample = raw.rstrip(bytes(range(128, 256))) if len(raw) == self.chunk_bytes else raw
            match = detect(sample, steps=1, chunk_size=1, cp_isolation=ENCODINGS).best()
        if match is None:
            raise InputError(f"{self.path} is not text in UTF-8, UTF-16 or cp1252. Set --encoding, or save it as CSV.")
        if match.encoding == "cp1252":
            self._is_cp1252_detected = True
            self.warnings.append(f"Read {self.path} as cp1252: it is not UTF-8. If that is wrong, set --encoding.")
        return match.encoding.replace("_", "-")

    def _make_error(self, chunk_index: int, prefix: bytes, problem: str) -> InputError:
        """`prefix` is the chunk's text before the `problem`. Earlier chunks are reread to count their lines."""
        row = 1 + prefix.count(b"\n") + sum(t.count(b"\n") for t in itertools.islice(self.iter_utf8(), chunk_index))
        return InputError(f"{self.path}, row {row} has {problem}. Correct the row, set --encoding, or save it as CSV.")


def _has_utf8_line(raw: bytes) -> bool:
    """Whether a line of `raw` that is not ASCII is valid UTF-8."""
    return any(not line.isascii() and "\ufffd" not in line.decode(errors="replace") for line in raw.splitlines())


def _find_last_row_end(prefix: bytes, text: bytes) -> int:
    """Return the offset after the last unquoted newline in `text`, or 0. `prefix` may have opened a quote."""
    if b'"' not in text and b'"' not in prefix:
        return text.rfind(b"\n") + 1
    characters = np.frombuffer(text, np.uint8)
    newlines = np.flatnonzero(characters == ord("\n"))
    quote_counts = np.searchsorted(np.flatnonzero(characters == ord('"')), newlines) + prefix.count(b'"')
    row_ends = newlines[quote_counts % 2 == 0]
    return int(row_ends[-1]) + 1 if len(row_ends) else 0
