"""Finalize the categories after all rows are read: keep the levels of the training rows, and drop id columns."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from torchreg.data.rows import Rows
from torchreg.errors import InputError, format_count, format_names
from torchreg.io.level_names import casefold_levels
from torchreg.io.levels import MAX_LEVELS, GrowingLevels, TrainingLevels, argsort_levels, factorize_cells, merge_levels
from torchreg.io.roles import ColumnRoles
from torchreg.io.row_store_builder import make_row_slices, remap_codes
from torchreg.io.schema import MISSING_LEVEL

MIN_ID_FRACTION = 0.7  # of distinct values among the rows, from which a text column is an id


def finalize_categories(
    train: Rows, training_levels: TrainingLevels, roles: ColumnRoles, has_refit: bool = False
) -> tuple[dict[str, list[str]], Any, list[str]]:
    """Return each remaining category's sorted levels, the store's codes remapped to them (or None), and warnings.

    A column that the user named is never dropped as an id. The levels of a declared category are never merged.
    With `has_refit`, the validation rows also decide which columns are ids, so that the split cannot change the model.
    """
    declared_orders = {**dict.fromkeys(roles.categorical, ()), **training_levels.declared_orders}
    crossed_columns = roles.formula.absorbed_interactions if roles.formula else {}
    is_legacy = training_levels.is_legacy
    local_counts = _count_levels(train, training_levels.categories.values())
    inferred_names = training_levels.categories.keys() - {*roles.categorical, *roles.explicit_inputs}
    local_id_counts = local_counts
    if has_refit and inferred_names and train.split is not None:
        local_id_counts = _count_levels(replace(train, split=None), training_levels.categories.values())
    final_levels = {}
    mappings = {}
    id_columns = []
    missing_counts = {}
    warnings = []
    for column, (name, local_levels) in enumerate(training_levels.categories.items()):
        local_shard = local_levels, local_counts[column], local_id_counts[column]
        shards, *shard_counts = zip(*train.processes.all_gather(local_shard), strict=True)
        levels, indices_by_rank = merge_levels(shards, len(crossed_columns.get(name, [name])), is_legacy)
        shard_indices = np.concatenate(indices_by_rank)
        counts, id_counts = (np.bincount(shard_indices, np.concatenate(parts), len(levels)) for parts in shard_counts)
        is_missing = (levels == MISSING_LEVEL).to_numpy()
        is_present = (id_counts > 0) & ~is_missing
        if name in inferred_names and is_present.sum() >= max(10, MIN_ID_FRACTION * id_counts[is_present].sum()):
            id_columns.append(name)
            continue
        if any(shard.has_overflowed for shard in shards) or np.count_nonzero(counts) > MAX_LEVELS:
            raise InputError(f"Column {name!r} has more than {MAX_LEVELS:,} levels. Leave it out with --exclude.")
        canonical, merge_warnings = _find_canonical_levels(name, levels, counts, name in declared_orders, is_legacy)
        warnings += merge_warnings
        indices = np.flatnonzero((counts > 0) & (canonical == np.arange(len(levels))))
        indices = indices[argsort_levels(levels.gather(indices), declared_orders.get(name, ()), is_legacy)]
        codes = np.full(len(levels), -1, np.int32)
        codes[indices] = np.arange(len(indices))
        final_levels[name] = levels.gather(indices).to_list()
        mapping = codes[canonical][indices_by_rank[train.processes.rank]]
        is_identity = np.array_equal(mapping, np.arange(len(mapping)))
        mappings[column] = None if is_identity else np.append(mapping, np.int32(-1))
        if missing_count := int(counts[is_missing].sum()):
            missing_counts[name] = missing_count
    if id_columns:
        names = format_names(id_columns)
        warnings.append(f"Left out {names}: text that is nearly unique to each row. --categorical keeps it.")
    if missing_counts:
        cells = format_count(sum(missing_counts.values()), "missing training cell")
        warnings.append(f"Took {cells} in {format_names(list(missing_counts))} as a level of its own, {MISSING_LEVEL}.")
    if not id_columns and all(mapping is None for mapping in mappings.values()):
        return final_levels, train.store.codes, warnings
    return final_levels, remap_codes(train.store.codes, mappings) if mappings else None, warnings


def _find_canonical_levels(
    name: str, levels: pl.Series, counts: np.ndarray, is_declared: bool, is_legacy: bool
) -> tuple[np.ndarray, list[str]]:
    """Return for each level the index of its most frequent variant in letter case or Unicode form, and warnings.

    `counts` has each level's row count in the column `name`. If `is_declared` categorical, no levels are merged.
    Of equally frequent variants, the last in sorted order is canonical, or if `is_legacy` the first in `levels`.
    """
    canonical = np.arange(len(levels))
    if not levels.str.contains("[^0-9]").any():
        return canonical, []
    is_ascii = not levels.str.contains(r"[^\x00-\x7f]").any()
    lowercase = (levels if is_ascii else levels.str.normalize("NFKC")).str.to_lowercase()
    if lowercase.n_unique() == len(levels):
        return canonical, []
    variants = np.flatnonzero(lowercase.is_duplicated().to_numpy())
    ranks = variants if is_legacy else levels.gather(variants).rank(descending=True).to_numpy()
    variants = variants[np.lexsort((ranks, -counts[variants]))]
    keys, key_indices = factorize_cells(casefold_levels(levels.gather(variants)))
    # If letter case distinguishes some identifiers, the whole column is case-sensitive.
    if is_declared or len(keys) > lowercase.gather(variants).n_unique():
        names = format_names(levels.gather(variants).sort().to_list())
        return canonical, [f"In {name!r}, kept levels apart that differ only in letter case or Unicode form: {names}."]
    canonical[variants] = variants[np.unique(key_indices, return_index=True)[1]][key_indices]
    merged = variants[canonical[variants] != variants][:3].tolist()
    examples = ", ".join(f"{levels[index]!r} as {levels[int(canonical[index])]!r}" for index in merged)
    return canonical, [
        f"In {name!r}, merged levels that differ only in letter case or Unicode form: {examples}. "
        "--categorical keeps them apart."
    ]


def _count_levels(train: Rows, categories: Iterable[GrowingLevels]) -> list[np.ndarray]:
    """Return for each category the frequency of each level in this process's training rows."""
    totals = [np.zeros(len(levels.values) + 1, np.int64) for levels in categories]
    for rows in make_row_slices(train.store.codes):
        indices = rows if train.split is None else train.filter_indices(np.arange(rows.start, rows.stop))
        for total, codes in zip(totals, train.store.codes[indices].T, strict=True):
            total += np.bincount(np.add(codes, 1, dtype=np.intp), minlength=len(total))
    return [total[1:] for total in totals]
