"""The assignment of rows to parts: the folds of the training rows, and the validation rows."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from torchreg.data.lookup_table import LookupTable
from torchreg.data.store import RowStore
from torchreg.linalg.dispatch import NativeArray, get_namespace, to_numpy

PATTERN_BITS = 14
PATTERN_LENGTH = 2**PATTERN_BITS  # a random split repeats one shuffled pattern, rotated by a new offset each time
FOLD_PERMUTATION_COUNT = 4099  # a prime, so that the repeats of the fold pattern match no likely period of the data
INDEX_CHUNK_ROWS = 2**18  # rows whose parts the host computes at a time


def assign_folds(unit_ids: NativeArray, fold_count: int, seed: int) -> NativeArray:
    """Return each unit's int8 fold. Each run of `fold_count` ids is a random permutation of the folds.

    The folds are therefore balanced for any number of units, which a stream of batches does not know in advance.
    """
    return _make_fold_pattern(fold_count, seed).take(unit_ids % (FOLD_PERMUTATION_COUNT * fold_count))


@lru_cache(maxsize=8)
def _make_fold_pattern(fold_count: int, seed: int) -> LookupTable:
    keys = np.random.default_rng(seed).random((FOLD_PERMUTATION_COUNT, fold_count))
    return LookupTable(keys.argsort(axis=1).astype(np.int8).ravel())


class Split:
    """Assigns each unit (a row, or a group of rows) to a part, as a function of its id and `seed` only.

    Parts 0 to `validation_part - 1` are the training rows. With `has_user_folds`, their parts are `RowStore.fold`.
    With `period_ids` (periods,), a row's unit id is that of its period in the store's timeline.
    Random parts come from `assign_folds`, or with a validation fraction or `is_permuted` from a permutation of the ids.
    The arithmetic is on integers, in native arrays, so every device assigns the same parts.
    """

    def __init__(
        self,
        unit_count: int,
        *,
        validation_fraction: float,
        ordered: bool,
        fold_count: int,
        seed: int,
        has_user_folds: bool = False,
        period_ids: np.ndarray | None = None,
        is_permuted: bool = False,
    ) -> None:
        self._is_ordered = ordered
        self._has_user_folds = has_user_folds
        # An ordered fold trains on all earlier parts, so there is one more part, which is never held out.
        self.validation_part = fold_count + (ordered and fold_count > 1 and not has_user_folds)
        self.is_trivial = self.validation_part == 1 and not validation_fraction
        position_count = unit_count if ordered else min(unit_count, PATTERN_LENGTH)
        validation_count = max(1, round(validation_fraction * position_count)) if validation_fraction else 0
        self._training_count = max(1, position_count - validation_count)
        self._seed = seed
        self._is_permuted = bool(validation_fraction) or (is_permuted and not self.is_trivial)
        if self._is_permuted and not ordered:
            generator = np.random.default_rng(seed)
            self._pattern = LookupTable(self._get_position_parts(generator.permutation(position_count)))
            offsets = generator.integers(PATTERN_LENGTH, size=unit_count // PATTERN_LENGTH)
            self._offsets = LookupTable(np.append(0, offsets))
        self._period_parts = None if period_ids is None else LookupTable(self.get_unit_parts(period_ids))

    def get_row_parts(self, store: RowStore, indices: NativeArray) -> NativeArray:
        """Return the part of each row of `store` at the local `indices`."""
        if self._period_parts is None:
            parts = self.get_unit_parts(store.get_unit_ids(indices))
        else:
            parts = self._period_parts.take(store.get_periods(indices))
        if not self._has_user_folds:
            return parts
        user_folds = store.read_labels(store.fold, indices)[:, 0]
        return get_namespace(parts).where(parts == self.validation_part, parts, user_folds)

    def count_rows(self, store: RowStore, index_chunks: Iterable[NativeArray]) -> np.ndarray:
        """Return the row count of each part. `index_chunks` cover `store`, and are not read for consecutive ids."""
        has_labels = store.group is not None or self._period_parts is not None or self._has_user_folds
        if has_labels or len(store.segment_starts) > 1 or len(store) <= PATTERN_LENGTH:
            return to_numpy(sum(self._count_parts(self.get_row_parts(store, indices)) for indices in index_chunks))
        start = int(store.segment_global_starts[0])
        return self._count_units_below(start + len(store)) - self._count_units_below(start)

    def get_unit_parts(self, unit_ids: NativeArray) -> NativeArray:
        """Return the int8 part of each of `unit_ids`, which are in `range(unit_count)`. User folds are not applied."""
        if self._is_ordered:
            return self._get_position_parts(unit_ids)
        if not self._is_permuted:
            return assign_folds(unit_ids, self.validation_part, self._seed)
        return self._pattern.take((unit_ids + self._offsets.take(unit_ids >> PATTERN_BITS)) & (PATTERN_LENGTH - 1))

    def list_folds(self) -> list[tuple[list[int], int]]:
        """Return the training parts and the held-out part of each fold."""
        parts = range(self.validation_part)
        if self._is_ordered:
            return [(list(range(held_out)), held_out) for held_out in parts[1:]]
        return [([part for part in parts if part != held_out], held_out) for held_out in parts]

    def _get_position_parts(self, positions: NativeArray) -> NativeArray:
        """Return the part of each of `positions`: equal training parts below `_training_count`, then validation."""
        xp = get_namespace(positions)
        parts = (positions * self.validation_part // self._training_count).clip(max=self.validation_part)
        return xp.asarray(parts, dtype=xp.int8)

    def _count_units_below(self, stop: int) -> np.ndarray:
        """Return the number of ids in `range(stop)` in each part. Each repeat of a pattern has the same counts."""
        if self._is_ordered:
            starts = -(-np.arange(self.validation_part + 1) * self._training_count // self.validation_part)
            return np.diff(starts.clip(max=stop), append=stop)
        pattern = (self._pattern if self._is_permuted else _make_fold_pattern(self.validation_part, self._seed)).values
        repeat_count, remainder = divmod(stop, len(pattern))
        last_parts = self.get_unit_parts(np.arange(stop - remainder, stop))
        return repeat_count * self._count_parts(pattern) + self._count_parts(last_parts)

    def _count_parts(self, parts: NativeArray) -> NativeArray:
        return get_namespace(parts).bincount(parts, minlength=self.validation_part + 1)
