"""File writers and sample text for the tests of readers and parsers."""

from helpers import to_csv, write_text

HOUSES_CSV = to_csv()
HEADER, *LINES = HOUSES_CSV.splitlines()


def write_file(name, write):
    """Call `write(name)`, and return `name`."""
    write(name)
    return name


def write_rows(rows):
    """Write a CSV file in which each " / " of `rows` is a line break."""
    return write_text(rows.replace(" / ", "\n") + "\n")
