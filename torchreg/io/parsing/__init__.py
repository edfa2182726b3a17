"""Parsers for text cells: dates, numbers, quantities with units, header rows and field separators."""
