"""A bounded sample of a column's distinct values that does not depend on row order, chunks or processes."""

import functools
from typing import Any

import numpy as np
import polars as pl

from torchreg.config.options import Options
from torchreg.io.columns import resolve_columns
from torchreg.io.parsing.dates import to_date_text
from torchreg.io.readers.table import TableSource

SAMPLE_SIZE = 1000


class ValueSample:
    """The `SAMPLE_SIZE` distinct strings with the smallest hashes, in hash order, and the row count of each."""

    def __init__(self, guessed_type: Any = None) -> None:
        self.values = pl.Series(dtype=pl.String)
        self.row_counts = np.empty(0)
        self.guessed_type = guessed_type  # from the column's first rows, for `validate_guessed_types`

    def add_cells(self, cells: pl.Series, row_counts: np.ndarray | None = None) -> "ValueSample":
        """Add the non-null string `cells`, each with its entry of `row_counts` (default 1). Return `self`."""
        counts = np.concatenate([self.row_counts, np.ones(len(cells)) if row_counts is None else row_counts])
        cells = pl.concat([self.values, cells])
        hashes = cells.hash().to_numpy()
        is_candidate = cells.is_not_null().to_numpy()
        if len(self.values) == SAMPLE_SIZE:
            is_candidate = is_candidate & (hashes <= hashes[SAMPLE_SIZE - 1])
        _, first, inverse = np.unique(hashes[is_candidate], return_index=True, return_inverse=True)
        values = cells.gather(np.flatnonzero(is_candidate)[first[:SAMPLE_SIZE]])
        self.values = pl.Series(values.to_list(), dtype=pl.String)  # a copy, since a view keeps its batch in memory
        self.row_counts = np.bincount(inverse, counts[is_candidate])[:SAMPLE_SIZE]
        return self


def sample_column(source: TableSource, name: str) -> ValueSample:
    """Read all rows of the column `name`, and sample its non-missing cells as text."""
    return functools.reduce(ValueSample.add_cells, map(to_date_text, source.iter_valid_cells(name)), ValueSample())


def sample_text_columns(source: TableSource, names: list[str | None], options: Options) -> dict[str, ValueSample]:
    """Read all rows, and sample each column of `names` that a table stores as text. Reset inferred decimal marks."""
    columns = [name for name in names if name is not None and name in source.head]
    samples: dict[str, ValueSample] = {}
    for table in source.tables:
        table.number_format.decimal = options.decimal
        keys = resolve_columns(columns, table.names, table.label, table.hint)
        samples |= {
            name: ValueSample() for name, key in zip(columns, keys, strict=True) if table.head[key].dtype == pl.String
        }
    for batch in source.iter_batches(list(samples)) if samples else ():
        for name, cells in batch.columns.items():
            if cells.dtype in (pl.String, pl.Boolean, pl.Categorical, pl.Enum) or cells.dtype.is_numeric():
                samples[name].add_cells(batch.number_format.mask_missing(to_date_text(cells)))
    return {name: sample for name, sample in samples.items() if len(sample.values)}
