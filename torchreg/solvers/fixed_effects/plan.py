"""The choice of the categories to demean."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from torchreg.linalg.dispatch import NativeArray
from torchreg.model.params import Coefficients
from torchreg.model.terms import Coding, Indicators, Terms
from torchreg.runtime.threads import limit_blas_threads

MAX_DENSE_LEVELS = 1000  # in total. Up to here full moments are fast, and give every level every kind of standard error
MIN_DEMEANED_NEWTON_LEVELS = 100  # in total. With fewer levels, demeaning a Newton step gains nothing
MIN_DEMEANED_LEVELS = 300  # in the largest category. Demeaning only smaller categories gains little
MAX_ORDINARY_TERMS = 2000
MAX_ORDINARY_TERMS_IF_ABSORBED = 12_000
# Small categories stay ordinary to keep their standard errors. Each ordinary column stores an effect for every level.
MIN_ORDINARY_LEVEL_BUDGET = 32
MAX_EFFECT_ELEMENTS = 2**24
MAX_SINGLE_THREAD_TERMS = 100


@dataclass(frozen=True)
class FixedEffectsPlan:
    """Which categories of `terms` are demeaned. A category's key is its group's index in `Design.sparse`."""

    terms: Terms
    term_slices: dict[int, slice]  # of the demeaned groups: a category and its slopes, then the rest, the largest first
    slope_keys: list[int]

    @classmethod
    def from_terms(cls, terms: Terms) -> "FixedEffectsPlan | None":
        """Return None if no category is absorbed or large, or if too many ordinary terms would remain."""
        groups = [pair for pair in zip(terms.groups, terms.group_slices, strict=True) if pair[0].is_sparse]
        categories = {key: group for key, (group, _) in enumerate(groups) if isinstance(group, Indicators)}
        sizes = {key: group.term_count for key, group in categories.items()}
        has_absorbed = any(group.is_absorbed for group in categories.values())
        block_keys = _find_block_keys([group.sole_coding for group, _ in groups], list(categories))
        is_small = sum(sizes.values()) <= MAX_DENSE_LEVELS or max(sizes.values()) < MIN_DEMEANED_LEVELS
        if is_small and not (has_absorbed or block_keys):
            return None
        budget = MAX_DENSE_LEVELS  # for the levels that stay ordinary
        if terms.term_count > MAX_DENSE_LEVELS:
            budget = min(MIN_DEMEANED_LEVELS, max(MIN_ORDINARY_LEVEL_BUDGET, MAX_EFFECT_ELEMENTS // terms.term_count))
        demeaned = []
        for key in sorted(sizes, key=sizes.__getitem__):
            if categories[key].is_absorbed or sizes[key] > budget:
                demeaned.append(key)
            else:
                budget -= sizes[key]
        slices = {key: groups[key][1] for key in [*block_keys, *reversed(demeaned)]}
        ordinary_count = terms.term_count - sum(groups[key][0].term_count for key in slices)
        if not slices or ordinary_count > (MAX_ORDINARY_TERMS_IF_ABSORBED if has_absorbed else MAX_ORDINARY_TERMS):
            return None
        return cls(terms, slices, [key for key in block_keys if key not in categories])

    @cached_property
    def codings(self) -> dict[int, Coding]:
        """The coding of each group in `term_slices`."""
        codings = [group.sole_coding for group in self.terms.groups if group.is_sparse]
        return {key: coding for key in self.term_slices if (coding := codings[key])}

    @cached_property
    def categories(self) -> dict[int, Indicators]:
        """The demeaned categories, in the order of `term_slices`."""
        groups = {term_slice.start: group for group, term_slice in self.terms.categories}
        return {key: groups[part.start] for key, part in self.term_slices.items() if key not in self.slope_keys}

    @property
    def absorbed_keys(self) -> list[int]:
        return [key for key, group in self.categories.items() if group.is_absorbed]

    @property
    def is_all_absorbed(self) -> bool:
        return len(self.absorbed_keys) == len(self.term_slices)

    @cached_property
    def level_indices(self) -> np.ndarray:
        """The term indices of the demeaned levels and slopes, in the order of `term_slices`."""
        return np.r_[*self.term_slices.values()]

    @property
    def slope_indices(self) -> np.ndarray:
        return np.r_[0:0, *(self.term_slices[key] for key in self.slope_keys)]

    @cached_property
    def ordinary_indices(self) -> np.ndarray:
        """The ascending indices of the ordinary terms, which are all terms except `level_indices`."""
        mask = np.ones(self.terms.term_count, bool)
        for term_slice in self.term_slices.values():
            mask[term_slice] = False
        return np.flatnonzero(mask)

    def suits_newton_steps(self, is_smooth_penalty: bool) -> bool:
        """False if an L1 penalty or sign constraint can act on a demeaned level, or if most terms are ordinary."""
        return (is_smooth_penalty or self.is_all_absorbed) and len(self.level_indices) >= len(self.ordinary_indices)

    def limit_blas_threads(self) -> AbstractContextManager:
        """Return a context that limits BLAS threads if few terms are ordinary: idle threads spin during passes."""
        return limit_blas_threads() if len(self.ordinary_indices) <= MAX_SINGLE_THREAD_TERMS else nullcontext()

    def estimate_memory_bytes(self, target_count: int) -> int:
        """Return the peak memory of a solve, which holds about eight float64 copies of each column's level effects."""
        return 64 * self.terms.term_count * (len(self.ordinary_indices) + 1 + target_count)

    def to_functions(self, effects: np.ndarray) -> Coefficients:
        """Return functions of the terms, given the coefficients (functions, n) of the first n of `level_indices`."""
        coef = np.zeros((len(effects), self.terms.term_count))
        coef[:, self.level_indices[: effects.shape[1]]] = effects
        return Coefficients(coef, np.zeros(len(effects)))

    def split_by_category(self, values: NativeArray) -> dict[int, NativeArray]:
        """Split `values`, which has a row for each of `level_indices`, by category key."""
        bounds = pairwise(accumulate((coding.term_count for coding in self.codings.values()), initial=0))
        return {key: values[start:stop] for key, (start, stop) in zip(self.term_slices, bounds, strict=True)}


def _find_block_keys(codings: list[Coding | None], category_keys: list[int]) -> list[int]:
    """Return the keys of the large category with the most slopes: its indicators, which precede them, and its slopes.

    `codings` has each sparse group's `sole_coding`. The result is empty if no large category has slopes.
    """
    blocks: dict[int, dict[int, int]] = {}  # by category and key, the number of slopes
    for key, coding in enumerate(codings):
        if coding and coding.level_count > MAX_DENSE_LEVELS:
            blocks.setdefault(coding.category, {})[key] = 0 if key in category_keys else coding.term_count
    block = max(blocks.values(), key=lambda counts: sum(counts.values()), default={})
    return list(block) if any(block.values()) else []
