"""Detect the field separator of delimited text."""

import re

import clevercsv

from torchreg.io.parsing.numbers import is_number

WHITESPACE = " "  # as a separator: any run of spaces and tabs
# A first line that has a tab, or that has a semicolon and commas only at its end, where a spreadsheet pads it.
_HEADER_SEPARATOR = re.compile(r"[^\n]*(\t)|[^,\n]*(;)[^,\n]*,+\r?\n")


def detect_separator(text: str) -> str:
    """Return one of , ; | tab and WHITESPACE, judging by the last lines of `text`, which are past any title."""
    lines = [line for line in text.splitlines() if line.strip()]
    lines = lines[-max(2, min(30, 2**16 // len(lines[-1]))) :] if lines else [""]
    sample = "\n".join(line[: 2**16] for line in lines)
    dialect = clevercsv.Detector().detect(sample, delimiters=[",", ";", "\t", "|", WHITESPACE])
    separator = dialect.delimiter if dialect and dialect.delimiter else ","
    # Columns aligned with spaces may contain one tab, which the detector takes for the separator.
    if separator == "\t" and all(map(_starts_with_several_numbers, lines[-2:])):
        return WHITESPACE
    # The detected separator is inside cells if a mark that cells hold more rarely occurs equally often in every line.
    unquoted = [re.sub(r'"[^"]*"|(?<=,)\t|\t(?=,|$)', "", line) for line in lines]
    header_mark = match[1] or match[2] if (match := _HEADER_SEPARATOR.match(text)) else ""
    for mark in {WHITESPACE: ",;|", ",": header_mark}.get(separator, ""):
        words = [word for word in unquoted[-1].split(WHITESPACE) if mark in word and not is_number(word)]
        if words and len({line.count(mark) for line in unquoted[1:] or unquoted}) == 1:
            return mark
    return separator


def _starts_with_several_numbers(line: str) -> bool:
    cell = line.split("\t")[0].strip()
    return not is_number(cell) and sum(bool(is_number(word)) for word in cell.split()) > 2
