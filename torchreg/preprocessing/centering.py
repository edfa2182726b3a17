"""Centers the variables inside a formula's products, so that year^2 and city*timestamp do not lose precision.

A centered product is the raw product plus lower-order terms. A variable is centered only if the model has all of
those, so the fitted function does not change.
"""

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from torchreg.formula.expression import Expression
from torchreg.model.terms import Coding, Terms
from torchreg.preprocessing.contrasts import CodedTerm, Monomial, Variable, to_monomial

MAX_LOWER_TERMS = 256  # of one product

type SparseEntries = tuple[np.ndarray, np.ndarray, np.ndarray]  # row indices, column indices and values


class ProductCentering:
    """`start_indices` maps each coded term, except the categories' main effects, to its first column in `terms`."""

    def __init__(self, terms: Terms, start_indices: Mapping[CodedTerm, int], intercept: bool) -> None:
        self._terms = terms
        self._intercept = intercept
        self._starts = {(to_monomial(term.product), term.codings): start for term, start in start_indices.items()}
        self._reference_indices = terms.get_reference_indices(intercept)
        self._main_effects = {group.category_index: (group, columns) for group, columns in terms.categories}
        self._entries: list[SparseEntries] = []

    def center_term(self, term: CodedTerm, means: Mapping[Expression, float]) -> list[float]:
        """Return the shift to subtract from each variable of `term`, and record the lower-order terms that it adds."""
        monomial = to_monomial(term.product)
        centers: dict[Variable, float] = {}
        for variable in dict.fromkeys(variable.key for variable in term.product if not variable.df):
            candidate = centers | {variable: means[variable.expression]}
            lower = list(itertools.islice(_iter_lower_terms(monomial, candidate), MAX_LOWER_TERMS + 1))
            if len(lower) <= MAX_LOWER_TERMS and all(self._expand_term(part, term.codings) for part, _ in lower):
                centers = candidate
        start = self._starts[monomial, term.codings]
        for part, weight in _iter_lower_terms(monomial, centers):
            for rows, columns, values in self._expand_term(part, term.codings):
                self._entries.append((start + rows, columns, weight * values))
        return [centers.get(variable.key, 0.0) for variable in term.product]

    def store_lower_terms(self) -> None:
        """Give `terms` the recorded lower-order terms, with which it converts coefficients to those of raw products."""
        if self._entries:
            self._terms.set_lower_terms(*map(np.concatenate, zip(*self._entries, strict=True)))

    def _expand_term(self, monomial: Monomial, codings: tuple[Coding, ...]) -> list[SparseEntries]:
        """Write `monomial` times each combination of levels (a row) as a sum of the model's columns, or return []."""
        rows = np.arange(math.prod(coding.term_count for coding in codings))
        if (start := self._starts.get((monomial, codings))) is not None:
            return [(rows, start + rows, np.ones(len(rows)))]
        if monomial or len(codings) > 1:
            return []
        if not codings:
            return self._expand_constant(0)
        if codings[0].category not in self._main_effects:
            return []
        group, columns = self._main_effects[codings[0].category]
        levels, reference = np.array(codings[0].encoded_levels), group.reference_level
        if codings[0].reference is not None or columns.start + reference not in self._reference_indices:
            return [(rows, columns.start + levels, np.ones(len(rows)))]
        # The reference level's coefficient stays 0, so its indicator is the constant minus all other indicators.
        others = np.delete(levels, reference)
        return [
            (others, columns.start + others, np.ones(len(others))),
            (np.full(len(others), reference), columns.start + others, -np.ones(len(others))),
            *self._expand_constant(reference),
        ]

    def _expand_constant(self, row: int) -> list[SparseEntries]:
        """Return entries in `row` that write 1 as the intercept (the column after the terms) or the first category's
        indicators, or [] if the model has neither.
        """
        if not (self._intercept or self._main_effects):
            return []
        columns = np.array([self._terms.term_count]) if self._intercept else np.r_[self._terms.categories[0][1]]
        return [(np.full(len(columns), row), columns, np.ones(len(columns)))]


def _iter_lower_terms(monomial: Monomial, centers: Mapping[Variable, float]) -> Iterator[tuple[Monomial, float]]:
    """Expand the centered `monomial` by the binomial theorem, and yield each lower-order monomial with its weight."""
    powers = dict(monomial)
    for choice in itertools.product(*(range(powers[variable] + 1) for variable in centers)):
        if (lowered := powers | dict(zip(centers, choice, strict=True))) != powers:
            with np.errstate(over="ignore"):  # a term that overflows is rejected later, by its moments
                weight = math.prod(
                    math.comb(powers[variable], power) * np.float64(-center) ** (powers[variable] - power)
                    for (variable, center), power in zip(centers.items(), choice, strict=True)
                )
            yield frozenset((variable, power) for variable, power in lowered.items() if power), weight
