"""The passes over the rows that the working-set lasso needs, on standardized terms.

`term_indices` is ascending. Results with one element per term stay on the device. The others are NumPy arrays.
"""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import is_scipy_sparse
from torchreg.data.rows import Rows
from torchreg.linalg.dispatch import NativeArray, to_native, to_numpy
from torchreg.linalg.row_kernels import TILE_ELEMENTS
from torchreg.model.params import Params
from torchreg.model.scaler import Scaler
from torchreg.objective.datafit import Batch
from torchreg.objective.gram import ProductSums, compute_cross_products
from torchreg.objective.objective import Objective

if TYPE_CHECKING:
    from scipy.sparse import csc_array

MAX_CACHED_BYTES = 2**29  # rows up to this size are expanded to terms once, instead of in every pass


class SparseCoef(NamedTuple):
    """Coefficients that are 0 outside `term_indices`."""

    term_indices: np.ndarray
    values: np.ndarray  # (fits, len(term_indices))

    def drop_zero_terms(self) -> "SparseCoef":
        support_mask = self.values.any(axis=0)
        return SparseCoef(self.term_indices[support_mask], self.values[:, support_mask])


class ResidualProducts(NamedTuple):
    xr: NativeArray  # (fits, terms): the mean product of each term with the residual
    mse: np.ndarray  # (fits,)
    rounding: np.ndarray | float = 0.0  # (terms,): a bound on the error of `xr`, relative to sqrt(mse)


class ColumnProducts:
    def __init__(self, objective: Objective, parent: "ColumnProducts | None" = None) -> None:
        """For a fold, `parent` covers all rows. The fold reuses its cached rows, with weight 0 on the held-out ones."""
        rows = objective.rows
        self._objective = objective
        self._intercept = objective.fit_null_model().intercept
        self._is_sparse = is_scipy_sparse(rows.store.x)
        self._parent = parent if parent and parent.caches_rows else None
        bytes_per_row = max(rows.store.bytes_per_row, 0 if self._is_sparse else 8 * objective.terms.dense_term_count)
        is_small = all(rows.processes.all_gather(rows.row_count * bytes_per_row <= MAX_CACHED_BYTES))
        self.caches_rows: bool = is_small and rows.processes.size == 1
        self.has_sparse_columns = is_small and self._is_sparse
        self.shares_rows = self._parent is not None

    def to_params(self, coef: SparseCoef) -> Params:
        dense = self._intercept.new_zeros(len(coef.values), self._objective.terms.term_count)
        dense.index_copy_(1, *map(self._objective.to_tensor, coef))
        return Params.from_linear(dense, self._intercept.repeat(len(dense), 1))

    def compute_gram(self, term_indices: np.ndarray, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the Gram matrix of the selected terms, and their `xr` at their coefficients `coef` (1-dimensional)."""
        indices = self._objective.to_tensor(term_indices)
        mean, scale = scaler = Scaler(*(tensor[indices] for tensor in self._objective.scaler))
        params = Params.from_linear(self._objective.to_tensor(coef[None]), self._intercept)
        dense_count = 0 if self._is_sparse else self._objective.terms.dense_term_count
        shift = torch.where(indices < dense_count, mean, 0.0)  # sparse terms must stay sparse

        def sum_batch(batch: Batch) -> ProductSums:
            design = batch.design.take_columns(indices)
            residual = batch.y - scaler.compute_linear_predictor(design, params)
            return compute_cross_products(design, shift, residual, batch.weight)

        sums = self._reduce_batches(sum_batch, 8 * len(indices) ** 2)
        assert sums.xy is not None
        offset = mean - shift
        gram = torch.addr(sums.xx, offset, -offset).div_(scale).div_(scale[:, None])
        return to_numpy(gram), to_numpy((sums.xy[0] - sums.y * offset) / scale)

    def get_sparse_columns(self, term_indices: np.ndarray) -> tuple["csc_array", np.ndarray]:
        """Return the selected terms, uncentered and multiplied by sqrt(row weight), and their means."""
        columns, scale = self._csc_terms[:, term_indices], self._scale[term_indices]
        weight_roots = self._cached_batch.weight.sqrt().numpy(force=True)
        columns.data *= weight_roots[columns.indices] / scale.repeat(np.diff(columns.indptr))
        columns.eliminate_zeros()
        return columns, self._mean[term_indices] / scale

    def compute_residual_products(self, coef: SparseCoef, allow_float32: bool = False) -> ResidualProducts:
        """`allow_float32` permits a product in float32 for cached dense rows on a CPU, which is three times faster."""

        def sum_batch(batch: Batch) -> tuple[Tensor, Tensor]:
            residual = self._compute_residual(batch, coef)
            xr = self._objective.scaler.backward(batch.design, residual * batch.weight).coef
            return xr, residual.square() @ batch.weight

        if allow_float32 and self.caches_rows and self._intercept.is_cpu and not self._cached_batch.design.sparse:
            return self._compute_float32_products(self._compute_residual(self._cached_batch, coef).numpy())
        xr, mse = self._reduce_batches(sum_batch, 64 * len(coef.values) * self._objective.terms.term_count)
        return ResidualProducts(to_native(xr), to_numpy(mse))

    def compute_held_out_mse(self, coef: SparseCoef, held_out_rows: Rows) -> np.ndarray:
        """Return each fit's MSE on `held_out_rows`. Requires `shares_rows`."""
        assert self._parent
        batch = self._parent._mask_cached_batch(held_out_rows)
        return (self._compute_residual(batch, coef).square() @ batch.weight).numpy(force=True)

    def _mask_cached_batch(self, subset: Rows) -> Batch:
        """Return the cached batch with weight 0 outside `subset`, and weights that sum to 1."""
        cached_indices = self._objective.rows.filter_indices(np.arange(len(subset.store)))
        subset_mask = np.isin(cached_indices, subset.filter_indices(cached_indices))
        weight = self._cached_batch.weight * self._objective.to_tensor(subset_mask)
        return self._cached_batch._replace(weight=weight / weight.sum())

    def _compute_residual(self, batch: Batch, coef: SparseCoef) -> Tensor:
        """Return the targets of `batch` minus the predictions of `coef`: (fits, rows)."""
        support, values = coef.drop_zero_terms()
        if self.caches_rows and self._is_sparse:  # with CSC, only the support's entries are read
            raw_coef = values / self._scale[support]
            centered = raw_coef @ self._csc_terms[:, support].T - (raw_coef @ self._mean[support])[:, None]
            return batch.y - self._intercept - self._objective.to_tensor(centered)
        indices = self._objective.to_tensor(support)
        scaler = Scaler(*(tensor[indices] for tensor in self._objective.scaler))
        params = Params.from_linear(self._objective.to_tensor(values), self._intercept.repeat(len(values), 1))
        return batch.y - scaler.compute_linear_predictor(batch.design.take_columns(indices), params)

    def _compute_float32_products(self, residual: np.ndarray) -> ResidualProducts:
        """Multiply `residual` (fits, rows) by the cached float32 terms.

        The error of an inner product of length n is at most about n * eps times the norms (Higham 2002).
        """
        parent = self._parent or self
        weighted = residual * self._cached_batch.weight.numpy()
        magnitude = np.abs(weighted).max() or 1.0
        products = (weighted / magnitude).astype(np.float32) @ parent._float32_terms
        rescaling = magnitude * np.where(parent._scale < np.inf, parent._scale, 0) / self._scale
        rounding = (residual.shape[1] + 4) * 2.0**-24 * np.hypot(1, (self._mean - parent._mean) / self._scale)
        return ResidualProducts(products * rescaling, (weighted * residual).sum(axis=1), rounding)

    def _reduce_batches[T](self, function: Callable[[Batch], T], result_bytes: int) -> T:
        """Sum `function` over the batches. `result_bytes`, the size of one result, is a hint for the block size."""
        if self.caches_rows:
            return function(self._cached_batch)
        return self._objective.reduce_batches(function, self._rows.with_block_size_hint(result_bytes=result_bytes))

    @cached_property
    def _mean(self) -> np.ndarray:
        return to_numpy(self._objective.scaler.mean)

    @cached_property
    def _scale(self) -> np.ndarray:
        return to_numpy(self._objective.scaler.scale)

    @cached_property
    def _rows(self) -> Rows:
        return self._objective.rows.cache_rows()

    @cached_property
    def _cached_batch(self) -> Batch:
        if self._parent:
            return self._parent._mask_cached_batch(self._objective.rows)
        return self._objective.make_batch(self._objective.rows.gather_all_rows())

    @cached_property
    def _float32_terms(self) -> np.ndarray:
        """The standardized terms (rows, terms), converted in tiles so that temporaries stay in the CPU cache."""
        dense = self._cached_batch.design.dense.numpy()
        terms = np.empty_like(dense, np.float32)
        inverse_scale = 1 / self._scale
        tile_rows = len(dense) if dense.flags.f_contiguous else max(1, TILE_ELEMENTS // len(self._mean))
        for start in range(0, len(dense), tile_rows):
            tile = slice(start, start + tile_rows)
            np.multiply(dense[tile] - self._mean, inverse_scale, out=terms[tile], casting="same_kind")
        return terms

    @cached_property
    def _csc_terms(self) -> "csc_array":
        if self._parent:
            return self._parent._csc_terms
        return self._cached_batch.design.concat_sparse_columns().to_scipy().tocsc()
