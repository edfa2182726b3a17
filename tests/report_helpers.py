"""Parsers for the terminal summary and the HTML report."""

import html
import re

import numpy as np
import pandas as pd
from helpers import fit, make_linear_data

SPECIAL_NAMES = [
    "<b>",
    "$x$",
    "[red]",
    ":smile:",
    r"$\nonsense{$",
    "\x1b[31mred",
    "_hidden",
    "価格" * 30,
    ("a very long name " * 9).strip(),
]


def fit_special_names(**options):
    x, y = make_linear_data(row_count=200, column_count=len(SPECIAL_NAMES))
    return fit(pd.DataFrame(x, columns=SPECIAL_NAMES).assign(**{"<i>y</i>": y}), "<i>y</i>", validation=0.2, **options)


def parse_summary_tables(text):
    """Return {title: {first cell: other cells}} for the tables of a terminal summary."""
    tables = {}
    for part in text.split("\n\n")[1:-1]:
        title, _, _, *lines = part.splitlines()
        rows = [re.split(r"  +", line) for line in lines]
        tables[title] = {row[0]: row[1:] for row in rows if len(row) > 1}
    return tables


def parse_page_tables(page):
    """Return {title: frame of strings} for the tables of an HTML page."""
    tables = {}
    for title, table in re.findall(r'<h2>([^<]*)</h2>\s*<div class="scroll[^>]*>(.*?)</table>', page, re.DOTALL):
        header, *rows = (
            list(map(html.unescape, re.findall("<t[hd][^>]*>([^<]*)</t", row))) for row in table.split("<tr>")[1:]
        )
        tables[html.unescape(title)] = pd.DataFrame(rows, columns=header)
    return tables


def parse_numbers(cells):
    return np.array([float(cell.replace(",", "").lstrip("<")) for cell in cells])


def flatten_summary(result):
    return " ".join(repr(result).split())


def save_report(result, directory="run"):
    return (result.save(directory) / "report.html").read_text()
