"""`PolynomialFeatures`: products and powers of the inputs."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from torchreg.errors import InputError
from torchreg.model.params import Coefficients

MAX_TERMS = 200_000


def count_terms(input_count: int, degree: int, interaction_only: bool = False) -> int:
    if interaction_only:
        return sum(math.comb(input_count, order) for order in range(1, degree + 1))
    return math.comb(input_count + degree, degree) - 1


class PolynomialFeatures(nn.Module):
    """Maps (..., inputs) to every product of up to `degree` inputs, with no constant term.

    Terms are ordered by degree, so a lower degree's terms are a prefix: a, b, a^2, a*b, b^2, ...

    Args:
        inputs: The number of columns.
        degree: The maximum number of factors in a product.
        interaction_only: Omit all powers, and keep the products of distinct columns.
        two_valued: Indices of columns with two distinct values. They get no powers, which would be collinear.
    """

    term_indices: Tensor | None  # of `terms` among all products, if `two_valued` excludes any

    def __init__(
        self, inputs: int, degree: int, interaction_only: bool = False, two_valued: Sequence[int] = ()
    ) -> None:
        super().__init__()
        if degree < 1:
            raise InputError(f"The degree must be at least 1, not {degree}.")
        if (term_count := count_terms(inputs, degree, interaction_only)) > MAX_TERMS:
            raise InputError(
                f"Degree {degree} on {inputs:,} columns makes {term_count:,} terms, and the limit is {MAX_TERMS:,}. "
                "Lower --degree, or choose columns with --features."
            )
        self.input_count = inputs
        self.degree = degree
        self.interaction_only = interaction_only
        combine = itertools.combinations if interaction_only else itertools.combinations_with_replacement
        products = [term for order in range(1, degree + 1) for term in combine(range(inputs), order)]
        binary_inputs = set(two_valued)
        indices = [
            index
            for index, term in enumerate(products)
            if not any(first == second and first in binary_inputs for first, second in itertools.pairwise(term))
        ]
        self.terms: list[tuple[int, ...]] = [products[index] for index in indices]  # each term's input indices
        term_indices = torch.tensor(indices) if len(indices) < len(products) else None
        self.register_buffer("term_indices", term_indices, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x if x.is_floating_point() else x.double()  # integer powers overflow
        # With the terms along the first axis, every product is one contiguous operation.
        columns = x.movedim(-1, 0).contiguous()
        parts = [columns]
        previous = columns  # the terms of the previous degree. Those whose first input is i begin at starts[i]
        starts = list(range(self.input_count + 1))
        for order in range(2, self.degree + 1):
            products = [columns[i] * previous[starts[i + self.interaction_only] :] for i in range(self.input_count)]
            starts = [0, *itertools.accumulate(product.shape[0] for product in products)]
            parts += products
            previous = torch.cat(products) if order < self.degree and products else previous
        terms = torch.cat(parts)
        return (terms if self.term_indices is None else terms.index_select(0, self.term_indices)).movedim(0, -1)

    def get_names(self, input_names: Sequence[str]) -> list[str]:
        return [
            "*".join(input_names[i] if power == 1 else f"{input_names[i]}^{power}" for i, power in powers.items())
            for powers in map(Counter, self.terms)
        ]

    def uncenter(self, coef: np.ndarray, center: np.ndarray) -> Coefficients:
        """Convert `coef` (functions, terms) on the terms of x - `center` to coefficients on the terms of x."""
        from scipy.sparse import csr_array

        rows, columns, multiplicities, center_indices = self._binomial_expansion
        values = multiplicities * np.append(-center, 1.0)[center_indices].prod(axis=1)
        term_count = len(self.terms)
        raw = (csr_array((values, (rows, columns)), (term_count + 1, term_count + 1))[:, :term_count] @ coef.T).T
        return Coefficients(raw[:, :term_count], raw[:, term_count])

    @cached_property
    def _binomial_expansion(self) -> tuple[np.ndarray, ...]:
        """The summands of all centered terms, as four arrays.

        They hold the index of the raw term (the constant is last), the index of the centered term, the multiplicity,
        and the inputs whose negated centers multiply the summand, padded with -1 to `degree`.
        """
        index_by_term = {term: index for index, term in enumerate([*self.terms, ()])}
        entries = []
        for term, column in index_by_term.items():
            summands: list[tuple[tuple[int, ...], int, tuple[int, ...]]] = [((), 1, ())]
            for i, power in Counter(term).items():
                summands = [
                    (raw_term + (i,) * k, count * math.comb(power, k), centers + (i,) * (power - k))
                    for raw_term, count, centers in summands
                    for k in range(power + 1)
                ]
            entries += [
                (index_by_term[raw_term], column, float(count), centers + (-1,) * (self.degree - len(centers)))
                for raw_term, count, centers in summands
            ]
        return tuple(map(np.array, zip(*entries, strict=True)))

    def extra_repr(self) -> str:
        return f"inputs={self.input_count}, degree={self.degree}, terms={len(self.terms)}"
