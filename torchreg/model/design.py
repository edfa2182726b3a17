"""A block of the design matrix X: dense columns first, then groups of sparse columns.

`matmul` maps coefficients (fits, columns) to predictions (fits, rows), and `rmatmul` is its transpose.
`take_rows` takes an int64 tensor of row indices. `compute_gram` takes a `weight` of shape (rows,).
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.linalg.dispatch import to_native
from torchreg.linalg.group_sums import sum_by_group
from torchreg.linalg.products import matvec
from torchreg.linalg.sparse_matrix import SparseMatrix


@dataclass(frozen=True)
class OneHot:
    """One column per level of a category. Row i has `values[i]`, or 1, in column `codes[i]`."""

    codes: Tensor  # (rows,), int64. `matmul` also accepts -1, an unseen level, and averages the levels for it
    level_frequencies: Tensor  # (levels,): the weights of that average, from the training rows
    values: Tensor | None = None  # (rows,)

    @property
    def column_count(self) -> int:
        return self.level_frequencies.shape[0]

    def matmul(self, coef: Tensor) -> Tensor:
        effects = torch.cat([(coef @ self.level_frequencies)[:, None], coef], dim=1)
        if effects.requires_grad and effects.is_cuda:  # the gradient of `gather` adds atomically, and this one sorts
            product = effects.T[self.codes + 1].T
        else:
            product = effects.gather(1, (self.codes + 1).expand(coef.shape[0], -1))
        return product if self.values is None else product * self.values

    def compute_unseen_variance(self, effects: Tensor) -> Tensor:
        """Return (fits, rows): the expected squared error of `matmul(effects)` for an unseen level, and otherwise 0."""
        squares = (effects - (effects @ self.level_frequencies)[:, None]).square().sum(1, keepdim=True)
        variance = squares / max(1, self.column_count - 1) * (1 + 1 / self.column_count) * (self.codes < 0)
        return variance if self.values is None else variance * self.values.square()

    def rmatmul(self, vectors: Tensor) -> Tensor:
        return sum_by_group(vectors if self.values is None else vectors * self.values, self.codes, self.column_count)

    def compute_gram(self, other: Any, weight: Tensor) -> Tensor:
        """Return X' diag(weight) Z, where Z is the `OneHot` `other`."""
        weight = weight if other.values is None else weight * other.values
        placeholder = weight.new_zeros(1).expand(self.column_count * other.column_count)  # only its length is used
        level_pairs = OneHot(self.codes * other.column_count + other.codes, placeholder, self.values)
        return level_pairs.rmatmul(weight[None]).view(self.column_count, other.column_count)

    def square(self) -> "OneHot":
        """Square each entry."""
        return self if self.values is None else replace(self, values=self.values.square())

    def take_rows(self, rows: Tensor) -> "OneHot":
        return OneHot(self.codes[rows], self.level_frequencies, None if self.values is None else self.values[rows])

    def to_sparse(self) -> SparseMatrix:
        row_count = len(self.codes)
        values = self.level_frequencies.new_ones(row_count) if self.values is None else self.values
        indptr = to_native(torch.arange(row_count + 1, device=values.device))
        return SparseMatrix(values, self.codes, indptr, (row_count, self.column_count))


@dataclass(frozen=True)
class SparseColumns:
    """General sparse columns."""

    matrix: SparseMatrix

    @property
    def column_count(self) -> int:
        return self.matrix.shape[1]

    def matmul(self, coef: Tensor) -> Tensor:
        return self.matrix.multiply(coef.T).T

    def rmatmul(self, vectors: Tensor) -> Tensor:
        return self.matrix.multiply(vectors.T, transpose=True).T

    def compute_gram(self, other: Any, weight: Tensor) -> Tensor:
        """Return X' diag(weight) Z, where Z is the `SparseColumns` `other`."""
        weighted = self.matrix.with_values(self.matrix.values * weight[self.matrix.row_indices])
        return weighted.compute_cross_product(other.matrix)

    def square(self) -> "SparseColumns":
        """Square each entry."""
        return SparseColumns(self.matrix**2)

    def take_rows(self, rows: Tensor) -> "SparseColumns":
        return SparseColumns(self.matrix.take_rows(rows))

    def to_sparse(self) -> SparseMatrix:
        return self.matrix


class Design(NamedTuple):
    dense: Tensor  # (rows, dense terms)
    sparse: tuple[OneHot | SparseColumns, ...] = ()  # one `SparseColumns`, or any number of `OneHot`

    @property
    def column_counts(self) -> list[int]:
        return [self.dense.shape[1], *(part.column_count for part in self.sparse)]

    def matmul(self, coef: Tensor) -> Tensor:
        if not self.sparse:
            return matvec(self.dense, coef)
        dense_coef, *sparse_coefs = coef.split(self.column_counts, dim=1)
        product = matvec(self.dense, dense_coef)
        for part, part_coef in zip(self.sparse, sparse_coefs, strict=True):
            product = product + part.matmul(part_coef)
        return product

    def rmatmul(self, vectors: Tensor) -> Tensor:
        product = vectors @ self.dense
        return torch.cat([product, *(part.rmatmul(vectors) for part in self.sparse)], dim=1) if self.sparse else product

    def take_rows(self, rows: Tensor) -> "Design":
        return Design(self.dense.index_select(0, rows), tuple(part.take_rows(rows) for part in self.sparse))

    def take_columns(self, columns: Tensor) -> "Design":
        """Select columns by ascending index."""
        dense_count = self.dense.shape[1]
        dense = self.dense.gather(1, columns[columns < dense_count].expand(len(self.dense), -1))
        if not self.sparse:
            return Design(dense)
        matrix = self.concat_sparse_columns().take_columns(columns[columns >= dense_count] - dense_count)
        return Design(dense, (SparseColumns(matrix),))

    def concat_sparse_columns(self) -> SparseMatrix:
        matrices = [part.to_sparse() for part in self.sparse]
        if len(matrices) == 1:
            return matrices[0]
        # Each matrix is one-hot, with one entry per row, so concatenation interleaves their entries.
        *offsets, column_count = np.cumsum([0, *self.column_counts[1:]]).tolist()
        values = torch.stack([matrix.values for matrix in matrices], dim=1)
        indices = torch.stack([part.column_indices + start for part, start in zip(matrices, offsets, strict=True)], 1)
        indptr = matrices[0].indptr * len(matrices)
        return SparseMatrix(values.flatten(), indices.flatten(), indptr, (len(self.dense), column_count))

    def to_dense(self) -> Tensor:
        """Return X as (rows, columns). Without sparse columns, this is `dense` itself, not a copy."""
        if not self.sparse:
            return self.dense
        sparse = self.concat_sparse_columns()
        dense_count = self.dense.shape[1]
        matrix = self.dense.new_zeros((len(self.dense), sum(self.column_counts)))
        matrix[:, :dense_count] = self.dense
        return matrix.index_put_((sparse.row_indices, sparse.column_indices + dense_count), sparse.values)
