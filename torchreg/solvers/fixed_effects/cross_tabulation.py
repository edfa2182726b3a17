"""Products with the table of weights that the largest category's levels share with the other categories' levels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import Any

import numpy as np
from torch import Tensor

from torchreg.linalg.dispatch import NativeArray, get_namespace, to_numpy
from torchreg.linalg.sparse_matrix import SparseMatrix, to_host
from torchreg.runtime.threads import map_in_threads

type Table = Any  # a native array, or CSR: a SciPy array (imported lazily) on a CPU and a `SparseMatrix` on a GPU
MIN_DENSE_FRACTION = 1 / 4  # of non-zero elements, from which a dense product is faster
STRIP_ELEMENTS = 2**19  # table elements that one thread multiplies at a time


@dataclass(frozen=True)
class CrossTabulation:
    """The table L (largest category's levels, other levels), and D = diag(`inverse_weight`) of the largest category.

    `effects` are (other levels, columns), and `means` are (largest category's levels, columns).
    """

    tables: list[Table]  # each other category's columns of L
    inverse_weight: NativeArray

    @cached_property
    def category_slices(self) -> list[slice]:
        """Each other category's columns of L."""
        boundaries = np.cumsum([0, *(table.shape[1] for table in self.tables)])
        return list(map(slice, boundaries[:-1], boundaries[1:]))

    @property
    def element_count(self) -> int:
        return sum(map(count_elements, self.tables))

    def compute_means(self, effects: NativeArray) -> NativeArray:
        """Return D L effects: the weighted mean of the effects within each level of the largest category."""
        return get_namespace(effects).vstack(list(self._map_strips(lambda strip, _: strip._compute_means(effects))))

    def compute_sums(self, means: NativeArray) -> NativeArray:
        """Return L' means."""
        return reduce(add, self._map_strips(lambda strip, levels: strip._compute_sums(means[levels])))

    def apply_schur_term(self, effects: NativeArray) -> NativeArray:
        """Return L' D L effects."""
        return reduce(add, self._map_strips(lambda strip, _: strip._compute_sums(strip._compute_means(effects))))

    def compute_schur_term(self) -> Table:
        """Return L' D L as a SciPy CSR array, computed on the host."""
        from scipy.sparse import block_array, csr_array, diags_array

        indices, tables = range(len(self.tables)), [to_fastest_format(to_host(table)) for table in self.tables]
        scaled = [diags_array(to_numpy(self.inverse_weight), format="csr") @ table for table in tables]
        upper = {(i, j): csr_array(scaled[j].T @ tables[i]).T for i in indices for j in indices[i:]}
        return block_array([[upper[i, j] if i <= j else upper[j, i].T for j in indices] for i in indices], format="csr")

    def compute_schur_diagonal(self) -> NativeArray:
        """Return the diagonal of L' D L as a column."""
        squared = CrossTabulation([table**2 for table in self.tables], self.inverse_weight)
        return squared._compute_sums(self.inverse_weight[:, None])

    def count_multiplications(self, sparse_only: bool = False) -> float:
        """Estimate the multiplications in `compute_schur_term`. `sparse_only` omits the much faster dense tables."""
        row_lengths = get_namespace(self.inverse_weight).zeros_like(self.inverse_weight)
        for table in self.tables:
            if not isinstance(table, np.ndarray | Tensor):
                row_lengths += table.indptr[1:] - table.indptr[:-1]
            elif not sparse_only:
                row_lengths += table.shape[1]
        return float(row_lengths @ row_lengths)

    def _compute_means(self, effects: NativeArray) -> NativeArray:
        means = self.tables[0] @ effects[self.category_slices[0]]
        for table, levels in zip(self.tables[1:], self.category_slices[1:], strict=True):
            means += table @ effects[levels]
        means *= self.inverse_weight[:, None]
        return means

    def _compute_sums(self, means: NativeArray) -> NativeArray:
        return get_namespace(means).vstack([table.T @ means for table in self.tables])

    def _map_strips(self, function: Callable[["CrossTabulation", slice], NativeArray]) -> Iterator[NativeArray]:
        """Yield `function(strip, level slice)` for each of `_strips`, on threads if there are several."""
        return (map_in_threads if len(self._strips) > 1 else map)(lambda strip: function(*strip), self._strips)

    @cached_property
    def _strips(self) -> list[tuple["CrossTabulation", slice]]:
        """Horizontal strips of L, each with its slice of the largest category's levels. A GPU has one."""
        if isinstance(self.inverse_weight, Tensor):
            return [(CrossTabulation(self.tables, self.inverse_weight), slice(None))]
        level_count = len(self.inverse_weight)
        height = max(1, level_count * STRIP_ELEMENTS // max(1, self.element_count))
        slices = [slice(start, start + height) for start in range(0, level_count, height)]
        return [
            (CrossTabulation([table[levels] for table in self.tables], self.inverse_weight[levels]), levels)
            for levels in slices
        ]


def count_elements(table: Table) -> int:
    """Count the stored elements."""
    return table.numel() if isinstance(table, Tensor) else table.size


def to_fastest_format(table: Table) -> Table:
    """Return a host `table` in the format, dense or CSR, that multiplies faster. A GPU's passes unchanged."""
    from scipy.sparse import csr_array

    if isinstance(table, Tensor | SparseMatrix):
        return table
    is_dense = isinstance(table, np.ndarray)
    if (np.count_nonzero(table) if is_dense else table.nnz) < MIN_DENSE_FRACTION * table.shape[0] * table.shape[1]:
        return csr_array(table)
    return table if is_dense else table.toarray()
