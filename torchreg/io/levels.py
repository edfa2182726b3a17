"""Map the levels of a category to integer codes: growing during training, and fixed afterward."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from torchreg.io import level_names
from torchreg.io.labels import Label, factorize, factorize_sorted
from torchreg.io.parsing.numbers import NumberFormat
from torchreg.io.readers.table import LevelOrder
from torchreg.io.schema import MISSING_LEVEL, Schema
from torchreg.runtime.process_group import ProcessGroup

MAX_LEVELS = 1_000_000


def factorize_cells(cells: pl.Series, keeps_order: bool = True) -> tuple[pl.Series, np.ndarray]:
    """Return the distinct cells, in order of appearance if `keeps_order`, and each cell's index among them."""
    if not (keeps_order or cells.has_nulls()) and cells.dtype in (pl.Int16, pl.Int32, pl.Int64, pl.UInt32, pl.UInt64):
        distinct, codes = factorize_sorted(cells.to_numpy())
        return pl.Series(distinct), codes
    if cells.dtype.is_float():
        keys = cells.to_numpy()
    else:
        is_coded = cells.to_physical().dtype.is_integer() or cells.dtype == pl.Boolean
        coded = cells if is_coded else cells.cast(pl.String).cast(pl.Categorical(pl.Categories.random()))
        keys = coded.to_physical().cast(pl.Int64, wrap_numerical=True).fill_null(0).to_numpy()
        if cells.has_nulls():
            keys = np.where(cells.is_null().to_numpy(), keys.min() - 1, keys)
    first_indices, codes = factorize(keys)
    return cells.gather(first_indices), codes


class GrowingLevels:
    """Assigns codes in the order of arrival. Beyond `limit` levels it stops, since the column is an id or an error."""

    def __init__(self, limit: float = MAX_LEVELS) -> None:
        self.values = pl.Series(dtype=pl.String)
        self.first_chunk_indices = np.empty(0, np.int64)  # orders the levels when processes merge theirs
        self.is_text = np.empty(0, bool)  # whether some cell of the level had a dtype that is not numeric
        self._limit = limit
        self._categorical: pl.Series | None = None  # keeps polars' hash table of the levels alive between batches
        self._code_by_key = np.empty(0, np.int32)  # indexed by that table's physical keys

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_categorical": None}  # the hash table is local to this process

    @property
    def has_overflowed(self) -> bool:
        return len(self.values) > self._limit

    def encode_levels(self, levels: pl.Series, chunk_index: int) -> np.ndarray:
        """Return the codes of the distinct `levels`, and add those that are new."""
        old_count = len(self.values)
        if self.has_overflowed:
            return np.full(len(levels), -1, np.int32)
        if old_count:
            keys = self._hash_levels(levels)
            is_new = self._code_by_key[keys] < 0
            self._code_by_key[keys[is_new]] = np.arange(old_count, old_count + is_new.sum())
            self.values = pl.concat([self.values, levels.filter(is_new)])
            codes = self._code_by_key[keys]
        else:  # in-memory data is a single batch, and never needs the hash table
            self.values = levels
            codes = np.arange(len(levels), dtype=np.int32)
        new_chunk_indices = np.full(len(self.values) - old_count, chunk_index)
        self.first_chunk_indices = np.append(self.first_chunk_indices, new_chunk_indices)
        self.is_text = np.pad(self.is_text, (0, len(new_chunk_indices)))
        return codes

    def _hash_levels(self, levels: pl.Series) -> np.ndarray:
        """Return the index in `_code_by_key` of each of `levels`, and extend that array with -1 for new ones."""
        if self._categorical is None:
            self._categorical = self.values.cast(pl.Categorical(pl.Categories.random()))
            self._code_by_key = self._categorical.to_physical().to_numpy().argsort().astype(np.int32)
        keys = levels.cast(self._categorical.dtype).to_physical().to_numpy()
        padding = max(0, int(keys.max()) + 1 - len(self._code_by_key))
        self._code_by_key = np.pad(self._code_by_key, (0, padding), constant_values=-1)
        return keys


class FixedLevels:
    """The levels of the category `name` in a trained `schema`, whose `date_formats` are those of the new data."""

    def __init__(self, schema: Schema, name: str) -> None:
        self._schema = schema
        self._enum = pl.Enum(schema.levels[name])
        self._date_formats = list(map(schema.date_formats.get, schema.crossed_columns.get(name, [name])))

    def encode_levels(self, levels: pl.Series, chunk_index: int = 0) -> np.ndarray:
        """Return the codes of `levels`, with -1 for an unseen one."""
        codes = _find_indices(levels, self._enum)
        is_unresolved = (codes < 0) | any(self._date_formats)  # in another format, equal text may be another date
        if is_unresolved.any() and (is_unresolved := is_unresolved & (levels != MISSING_LEVEL).to_numpy()).any():
            parts = level_names.split_parts(levels.filter(is_unresolved), len(self._date_formats))
            matches = [match_names(part) for match_names, part in zip(self._matchers, parts, strict=True)]
            codes[is_unresolved] = _find_indices(level_names.join_parts(matches), self._enum)
        return codes

    @functools.cached_property
    def _matchers(self) -> list[level_names.Transform]:
        parts = level_names.split_parts(self._enum.categories, len(self._date_formats))
        return list(map(functools.partial(level_names.make_matcher, self._schema), parts, self._date_formats))


class TrainingLevels:
    """The levels that this process has read so far, for each category and each label column."""

    def __init__(self, schema: Schema, labels: list[Label], declared: Mapping[str, LevelOrder]) -> None:
        self.is_legacy = schema.has_legacy_levels
        self.categories = {name: GrowingLevels() for name in schema.levels}
        self.labels = {label: GrowingLevels(math.inf) for label in labels}
        self.declared_orders = declared  # of the columns with a categorical dtype

    def finalize_labels(self, processes: ProcessGroup) -> list[np.ndarray]:
        """Set each label's `level_count`. Return its mapping from local codes to codes that all processes share."""
        mappings = []
        for label, local_levels in self.labels.items():
            levels, mapping_by_rank = merge_levels(processes.all_gather(local_levels), 1, self.is_legacy)
            label.level_count = len(levels)
            mapping = mapping_by_rank[processes.rank]
            if label.role == "fold":  # folds are numbered in sorted order
                mapping = argsort_levels(levels, (), self.is_legacy).argsort().astype(np.int32)[mapping]
            mappings.append(mapping)
        return mappings


def merge_levels(
    shards: Sequence[GrowingLevels], part_count: int, is_legacy: bool
) -> tuple[pl.Series, list[np.ndarray]]:
    """Return the levels of all processes in order of appearance, and for each process its levels' indices in them.

    Spellings of one value become one level. `part_count` is the number of columns that the category crosses.
    """
    values = pl.concat([shard.values for shard in shards])
    names, is_text = values, np.concatenate([shard.is_text for shard in shards])
    if is_text.any() and not (is_text.all() or is_legacy):  # one file has the integer 1001, and another the text 01001
        (known,) = level_names.split_parts(values.filter(is_text), 1)
        names = level_names.make_matcher(Schema([], fuzzy_levels=False), known, None)(values).fill_null(values)
    names = level_names.unify_spellings(names, part_count, is_legacy)
    if len(shards) == 1 and names.equals(values):
        return names, [np.arange(len(names), dtype=np.int32)]
    order = np.concatenate([shard.first_chunk_indices for shard in shards]).argsort(kind="stable")
    levels, codes = factorize_cells(names.gather(order))
    return levels, np.split(codes[order.argsort()], np.cumsum([len(shard.values) for shard in shards])[:-1])


def argsort_levels(levels: pl.Series, declared_order: LevelOrder = (), is_legacy: bool = False) -> np.ndarray:
    """Return the indices that sort by `declared_order`, then numerically or lexically, with the missing level last.

    If `is_legacy`, decimal commas sort as text, and equal numbers keep their order.
    """
    keys = {"is_missing": levels == MISSING_LEVEL}
    if len(declared_order):  # an undeclared level has the code -1, which wraps around to the end
        schema = Schema([], {"declared": list(declared_order)}, fuzzy_levels=False)
        keys["rank"] = pl.Series(FixedLevels(schema, "declared").encode_levels(levels).astype(np.uint32))
    numbers = (levels if is_legacy else levels.str.replace(",", ".", literal=True)).cast(pl.Float64, strict=False)
    if numbers.null_count() == keys["is_missing"].sum():
        keys["number"] = numbers
    if not (is_legacy and "number" in keys):
        keys["text"] = levels
    return pl.DataFrame(keys).select(pl.arg_sort_by(*keys, maintain_order=True)).to_series().to_numpy()


def rank_text_labels(values: np.ndarray) -> np.ndarray:
    """Return the rank of the level of each of the strings or objects `values`, with NaN for a missing one."""
    distinct, indices = factorize_cells(pl.Series(["" if value is None else str(value) for value in values.tolist()]))
    names = level_names.unify_spellings(level_names.to_level_names(distinct, NumberFormat(["NaT"], None, None)))
    levels, codes = factorize_cells(names.fill_null(MISSING_LEVEL))
    return np.where(names.is_null(), np.nan, argsort_levels(levels).argsort()[codes])[indices]


def _find_indices(levels: pl.Series, enum: pl.Enum) -> np.ndarray:
    """Return the index of each level in `enum`, or -1."""
    return levels.cast(enum, strict=False).to_physical().cast(pl.Int32).fill_null(-1).to_numpy(writable=True)
