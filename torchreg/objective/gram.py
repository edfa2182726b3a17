"""Weighted sums of products over one block of rows. In all functions `y` is (targets, rows), `weight` is (rows,) or
None for unit weights, and `shift` (terms,) is subtracted from the terms. It must be 0 for sparse terms.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.linalg.dispatch import NativeArray, get_namespace, to_native, to_tensor
from torchreg.linalg.products import compute_gram
from torchreg.linalg.row_kernels import stack_shifted_columns
from torchreg.model.design import Design, SparseColumns

MAX_FUSED_TARGETS = 8  # up to this many targets are appended to the terms, so that one Gram product gives all sums
MAX_SPARSE_DENSITY = 1 / 16  # above this fraction of nonzeros, a sparse matrix multiplies faster as a dense one


class ProductSums(NamedTuple):
    """Weighted sums of the shifted terms x, the targets y and their products. They are additive over blocks."""

    weight: Tensor
    x: Tensor  # (terms,)
    y: Tensor  # (targets,)
    xx: Tensor  # (terms, terms), or only its diagonal
    xy: Tensor | None  # (targets, terms), or None if `xx` is a diagonal
    yy: Tensor  # (targets,)


def compute_cross_products(
    design: Design, shift: Tensor, y: Tensor, weight: Tensor | None, dtype: torch.dtype = torch.float64
) -> ProductSums:
    """Return all sums as float64. Dense terms are multiplied in `dtype`, after the shift."""
    if design.sparse and _is_nearly_dense(design):
        design = Design(design.to_dense())
    dense_count = design.dense.shape[1]
    padded = stack_shifted_columns(design.dense, shift, y, weight, dtype)
    sums = ProductSums._make(map(to_tensor, multiply_stacked_columns(padded, dense_count, y.shape[0])))
    if not design.sparse:
        return sums
    terms, ones, targets = slice(dense_count), dense_count, slice(dense_count + 1, None)  # columns of `matrix`
    matrix = to_tensor(padded[:, : dense_count + 1 + y.shape[0]])
    weighted, weight = (matrix, matrix[:, ones]) if weight is None else (matrix * matrix[:, ones, None], weight)
    mixed = torch.cat([group.rmatmul(weighted.T) for group in design.sparse], dim=1)
    sparse_rows = [torch.cat([a.compute_gram(b, weight) for b in design.sparse], dim=1) for a in design.sparse]
    xx = concat_blocks([sums.xx, mixed[terms]], [mixed[terms].T, torch.cat(sparse_rows)])
    return sums._replace(x=torch.cat([sums.x, mixed[ones]]), xx=xx, xy=concat_blocks([sums.xy, mixed[targets]]))


@np.errstate(all="ignore")
def multiply_stacked_columns(padded: NativeArray, term_count: int, target_count: int) -> tuple[NativeArray, ...]:
    """Return the fields of `ProductSums` for any rows of the result of `stack_shifted_columns`, of the same type."""
    terms, ones, targets = slice(term_count), term_count, slice(term_count + 1, term_count + 1 + target_count)
    if target_count <= MAX_FUSED_TARGETS:
        products = compute_gram(padded)
        yy = to_tensor(products).diagonal()[targets]
    else:
        predictors = padded[:, : term_count + 1]
        products = get_namespace(padded).vstack([compute_gram(predictors), padded[:, targets].T @ predictors])
        yy = to_tensor(padded[:, targets]).square().sum(0)
    yy = yy if isinstance(padded, Tensor) else to_native(yy)
    sums, term_products = products[:, ones], products[:, terms]
    return sums[ones, ...], sums[terms], sums[targets], term_products[terms], term_products[targets], yy


def compute_mixed_precision_products(
    design: Design, shift: Tensor, y: Tensor, weight: Tensor | None, exact_scales: bool
) -> ProductSums:
    """Compute `x`, `xx` and `xy` in float32. With `exact_scales`, `x` and the diagonal of `xx` use float64 too."""
    approximate = compute_cross_products(design, shift, y, weight, torch.float32)
    if not exact_scales:
        weight = y.new_ones(y.shape[1]) if weight is None else weight
        return approximate._replace(weight=weight.sum(), y=y @ weight, yy=y.square() @ weight)
    exact = compute_column_sums(design, shift, y, weight)
    return exact._replace(xx=approximate.xx.diagonal_scatter(exact.xx), xy=approximate.xy)


def compute_column_sums(design: Design, shift: Tensor, y: Tensor, weight: Tensor | None) -> ProductSums:
    """Return the sums with only the diagonal of `xx`, and without `xy`."""
    dense_count = design.dense.shape[1]
    matrix = to_tensor(stack_shifted_columns(design.dense, shift, y, None, padded=False))
    weight = matrix.new_ones(len(matrix)) if weight is None else weight
    sums = weight @ matrix
    squares = weight @ matrix.square_()
    x, xx = [sums[:dense_count]], [squares[:dense_count]]
    for group in design.sparse:
        x.append(group.rmatmul(weight[None])[0])
        xx.append(x[-1] if (squared := group.square()) is group else squared.rmatmul(weight[None])[0])
    targets = slice(dense_count + 1, None)
    return ProductSums(sums[dense_count], torch.cat(x), sums[targets], torch.cat(xx), None, squares[targets])


def concat_blocks(*block_rows: list[Any]) -> Tensor:
    """Assemble a matrix from rows of blocks, like `numpy.block`."""
    return torch.cat([torch.cat(blocks, dim=1) for blocks in block_rows])


def _is_nearly_dense(design: Design) -> bool:
    """Whether the first sparse group is a `SparseColumns` whose density exceeds `MAX_SPARSE_DENSITY`."""
    group = design.sparse[0]
    element_count = len(design.dense) * group.column_count
    return isinstance(group, SparseColumns) and len(group.matrix.values) > MAX_SPARSE_DENSITY * element_count
