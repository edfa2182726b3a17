"""Orthogonalize a category's indicators and slopes within each level, so that their Gram matrix becomes diagonal.

A slope group is an `Interaction` of one category. Its terms and the indicators overlap only within a level, so their
Gram matrix has one small block per level. All matrices are SciPy CSR arrays, with a size linear in the levels.
"""

from typing import NamedTuple

import numpy as np

from torchreg.errors import InputError
from torchreg.solvers.fixed_effects.cross_tabulation import Table

PIVOT_RTOL = 1e-12  # a smaller squared norm, relative to those of the function's summands, is mostly rounding error
CONSTANT_RTOL = 1e-14  # a term with a larger one does vary within its level
MAX_UNRESOLVED_COUNT = 4  # of terms between these thresholds. A few arise by chance among levels of two rows


class Orthogonalization(NamedTuple):
    """One function per term: the term minus its regression on the same level's terms in the preceding groups."""

    transform: Table  # (functions, terms), unit lower triangular
    pivots: np.ndarray  # (functions,): the squared norms, or 0 where the preceding groups explain the term
    term_squares: np.ndarray  # (terms,): the diagonal of the Gram matrix
    group_slices: list[slice]
    unresolved_count: int  # of terms that vary within their level, but too little to have a pivot

    @classmethod
    def from_gram(cls, gram: Table, group_sizes: list[int]) -> "Orthogonalization":
        """Run modified Gram-Schmidt on all levels at once. `gram` is diagonal within each group."""
        from scipy.sparse import diags_array, eye_array, vstack

        bounds, term_squares = np.cumsum([0, *group_sizes]), gram.diagonal()
        group_slices, identity = list(map(slice, bounds[:-1], bounds[1:])), eye_array(bounds[-1], format="csr")
        transforms, pivots, unresolved_count = [], [], 0
        projections: list[Table] = []
        for group_slice in group_slices:
            functions = identity[group_slice]
            for projection in projections:
                functions = functions - functions @ projection
            products = functions @ gram
            squares = (products * functions).sum(1)
            summand_squares = functions**2 @ term_squares
            is_zero = squares <= PIVOT_RTOL * summand_squares
            unresolved_count += int(np.count_nonzero(is_zero & (squares > CONSTANT_RTOL * summand_squares)))
            squares[is_zero] = 0
            projections.append(products.T @ diags_array(1 / np.where(squares > 0, squares, np.inf)) @ functions)
            transforms.append(functions)
            pivots.append(squares)
        return cls(
            vstack(transforms, format="csr"), np.concatenate(pivots), term_squares, group_slices, unresolved_count
        )

    def validate_resolution(self) -> None:
        """Raise `InputError` if slopes that the data identifies would be dropped as redundant."""
        if self.unresolved_count > MAX_UNRESOLVED_COUNT:
            raise InputError(
                f"The slopes of {self.unresolved_count:,} levels cannot be computed: within each, the number varies by "
                "less than a millionth of its size. Subtract each level's mean or first value from that column."
            )

    def compute_basis(self) -> np.ndarray:
        """Return (groups, terms): the sum of each group's orthonormal functions.

        At most one summand is non-zero in any data row, so the squares of these sums add up to that row's leverage.
        """
        return self._sum_functions(np.where(self.pivots > 0, self.pivots, np.inf))

    def compute_null_space(self) -> np.ndarray:
        """Return (groups, terms): the sum of each group's functions that are 0 on every row, except for zero terms."""
        return self._sum_functions(np.where((self.pivots == 0) & (self.term_squares > 0), self.term_squares, np.inf))

    def zero_redundant_effects(self, effects: np.ndarray) -> np.ndarray:
        """Return equivalent `effects` (fits, terms) that are 0 for each term whose pivot is 0."""
        return effects - (effects * (self.pivots == 0)) @ self.transform

    def _sum_functions(self, squared_scales: np.ndarray) -> np.ndarray:
        return np.array([squared_scales[part] ** -0.5 @ self.transform[part] for part in self.group_slices])
