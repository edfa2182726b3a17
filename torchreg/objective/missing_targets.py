"""One objective for all targets, although each lacks some rows. A missing cell is NaN in the stored targets.

A target's observed rows are those on which it has a value. Its J is the J of those rows alone, so its penalty
applies to the terms as standardized on them. `Params` always refer to the shared scaler of all rows.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import Block, RowIndex, TargetIndex
from torchreg.data.rows import CACHE_BYTES, Rows
from torchreg.data.store import RowStore
from torchreg.model.design import Design
from torchreg.model.params import Params
from torchreg.model.scaler import Scaler
from torchreg.model.terms import Terms
from torchreg.objective.losses import Loss
from torchreg.objective.moments import Moments, count_dense_terms
from torchreg.runtime.devices import CPU
from torchreg.runtime.threads import map_in_threads

CANCELLATION_RTOL = 1e-6  # of a term's mean square on all rows. A smaller difference of sums has too few digits
CONSTANT_TERM_RTOL = 1e-12  # of a term's mean square on the observed rows. A smaller variance is rounding
MAX_SPARSE_FRACTION = 0.05  # of a block's target cells. If more are missing, dense products are faster
GATHER_ELEMENTS = 2**16  # cells times terms that are gathered at a time, which stay in the CPU cache


@dataclass(frozen=True)
class ObservedLoss(Loss):
    """`base` times `factor` where y has a value, and 0 where y is NaN."""

    base: Loss
    factor: Tensor  # (targets, 1): the weight of all rows over that of the observed rows

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.base.name

    @property
    def is_smooth(self) -> bool:  # type: ignore[override]
        return self.base.is_smooth

    def value(self, y: Tensor, prediction: Tensor) -> Tensor:
        return self._apply_mask(self.base.value, y, prediction)

    def grad(self, y: Tensor, prediction: Tensor) -> Tensor:
        return self._apply_mask(self.base.grad, y, prediction)

    def hess(self, y: Tensor, prediction: Tensor) -> Tensor:
        return self._apply_mask(self.base.hess, y, prediction)

    def compute_newton_weight(self, y: Tensor, prediction: Tensor) -> Tensor:
        return self._apply_mask(self.base.compute_newton_weight, y, prediction)

    def compute_smoothing_gap(self, y: Tensor, prediction: Tensor) -> Tensor | None:
        return self._apply_mask(self.base.compute_smoothing_gap, y, prediction)

    def perfect_prediction(self, y: Tensor) -> Tensor:
        return self.base.perfect_prediction(y)

    def smoothed(self, smoothing: Tensor) -> Loss:
        return replace(self, base=self.base.smoothed(smoothing))

    def compute_initial_smoothing(self, residual_size: Tensor) -> Tensor:
        return self.base.compute_initial_smoothing(residual_size)

    def estimate_best_constant(self, y: Tensor, mean: Tensor) -> Tensor:
        return self.base.estimate_best_constant(y, mean)

    def select_targets(self, targets: TargetIndex) -> Loss:
        return ObservedLoss(self.base.select_targets(targets), self.factor[targets])

    def _apply_mask(self, function: Callable[[Tensor, Tensor], Tensor | None], y: Tensor, prediction: Tensor) -> Any:
        values = function(y.nan_to_num(0), prediction)
        return None if values is None else torch.where(y.isnan(), 0, values * self.factor)


class ObservedScaler(NamedTuple):
    """Each target's statistics of the terms on its observed rows, as (targets, terms)."""

    mean: Tensor
    center: Tensor  # `mean`, or 0 without an intercept
    scale: Tensor  # infinite for a term that is constant on these rows

    @classmethod
    def from_rows(cls, rows: Rows, terms: Terms, moments: Moments, intercept: bool) -> "ObservedScaler":
        """Subtract each target's missing rows from `moments`, which are those of `rows`.

        If that cancels a term's variance, a second pass sums the observed rows instead.
        """
        observed_fraction = 1 - moments.missing_fraction[:, None]

        def sum_powers(cells: MissingCells) -> Tensor:
            dense, sparse = cells.design
            dense = dense - moments.x_shift[: dense.shape[1]]
            powers = Design(dense, sparse), Design(dense.square(), tuple(group.square() for group in sparse))
            return torch.stack([cells.sum_terms(cells.weights, design)[:, :-1] for design in powers]) / moments.weight

        def sum_observed_powers(block: Block) -> Tensor:
            return sum_powers(
                MissingCells(block._replace(y=torch.where(block.y.isnan(), 0, block.y * torch.nan)), terms)
            )

        totals = torch.stack([moments.x_offset, moments.x_variance + moments.x_offset.square()])[:, None]
        offset, mean_square = (totals - make_cell_reducer(rows, terms)(sum_powers)) / observed_fraction
        is_varying = moments.x_variance > 0
        if (is_varying & ((mean_square - offset.square()) * observed_fraction < CANCELLATION_RTOL * totals[1])).any():
            sized_rows = rows.with_block_size_hint(result_bytes=16 * offset.numel())
            offset, mean_square = sized_rows.reduce(sum_observed_powers) / observed_fraction
        variance = mean_square - offset.square()
        is_constant = (variance <= CONSTANT_TERM_RTOL * mean_square) | ~is_varying
        mean = moments.x_shift + offset
        mean = mean.masked_fill(is_constant & (mean.square() <= CONSTANT_TERM_RTOL * mean_square), 0)
        variance = variance.masked_fill(is_constant, 0) + (0 if intercept else mean.square())
        return cls(mean, mean * intercept, torch.where(variance > 0, variance.sqrt(), torch.inf))

    @classmethod
    def from_moments(cls, moments: Moments, scaler: Scaler) -> "ObservedScaler":
        """Return one row for all targets of `moments` and `scaler`, which are those of their observed rows."""
        return cls(moments.x_mean[None], scaler.mean[None], scaler.scale[None])

    def compute_scale_ratios(self, shared: Scaler) -> Tensor:
        """Return the factors that convert coefficients from the `shared` scales to these. 0 for a constant term."""
        return self.scale.nan_to_num(posinf=0) / shared.scale

    def to_observed_params(self, params: Params, shared: Scaler) -> Params:
        """Convert `params` from the `shared` scaler to this one. The intercept takes the effect of constant terms."""
        change = (params.coef / shared.scale * (self.center - shared.mean)).sum(1, keepdim=True)
        return Params(params.coef * self.compute_scale_ratios(shared), params.intercept + change, params.link)

    def to_shared_params(self, params: Params, shared: Scaler, terms: Terms) -> Params:
        """Convert `params` to the `shared` scaler. A level without observed rows gets its category's mean effect."""
        slopes = params.coef / self.scale
        for _, levels in terms.categories:
            mean_effect = (slopes[:, levels] * self.mean[:, levels]).sum(1, keepdim=True)
            slopes[:, levels] = torch.where(self.mean[:, levels] > 0, slopes[:, levels], mean_effect)
        slopes = slopes * shared.scale.isfinite()
        change = (slopes * (shared.mean - self.center)).sum(1, keepdim=True)
        return Params(slopes * shared.scale.nan_to_num(posinf=0), params.intercept + change, params.link)


class MissingCells:
    """Products of a block's terms with only the rows that each target lacks. `weights` is 0 for the other rows.

    Matrices of cells are (targets, rows): SciPy's sparse ones if that is faster, and otherwise tensors.
    """

    def __init__(self, block: Block, terms: Terms) -> None:
        self.design = design = terms(block.x, block.codes)
        weight = block.y.new_ones(len(block.y)) if block.weight is None else block.weight
        if (
            design.sparse
            or not weight.is_cpu
            or block.y.isnan().count_nonzero() > MAX_SPARSE_FRACTION * block.y.numel()
        ):
            self.weights: Any = block.targets.isnan() * weight
            return
        from scipy.sparse import coo_array

        self.design = Design(design.dense.contiguous())
        rows, targets = np.divmod(np.flatnonzero(np.isnan(block.y.numpy())), block.y.shape[1])
        self.weights = coo_array((weight.numpy()[rows], (targets, rows)), block.targets.shape)

    def weight_predictions(self, slopes: Tensor, offsets: Tensor) -> Any:
        """Return `weights` times the predictions of `slopes` (targets, terms) and `offsets` (targets, 1)."""
        if isinstance(self.weights, Tensor):
            return (self.design.matmul(slopes) + offsets).mul_(self.weights)
        cells, x, coef = self.weights.copy(), self.design.dense.numpy(), slopes.numpy()
        step = max(1, GATHER_ELEMENTS // x.shape[1])
        for start in range(0, len(cells.data), step):
            targets, rows = (indices[start : start + step] for indices in cells.coords)
            cells.data[start : start + step] *= np.vecdot(x[rows], coef[targets]) + offsets.numpy()[targets, 0]
        return cells

    @staticmethod
    def sum_terms(cells: Any, design: Design) -> Tensor:
        """Return the product (targets, terms + 1) of `cells` with the columns of `design` and with a column of ones."""
        if isinstance(cells, Tensor):
            return torch.cat([design.rmatmul(cells), cells.sum(1, keepdim=True)], dim=1)
        return torch.from_numpy(np.column_stack([cells @ design.dense.numpy(), cells.sum(axis=1)]))


def compute_missing_grams(values: Tensor, block: Block) -> Tensor:
    """Return (targets, n, n): the Gram matrix of `values` (n, rows) on the rows of `block` that each target lacks."""
    return torch.stack([columns @ columns.T for columns in (values[:, mask] for mask in block.targets.isnan())])


type CellReducer = Callable[[Callable[[MissingCells], Tensor]], Tensor]  # sums a function over all blocks


def make_cell_reducer(rows: Rows, terms: Terms) -> CellReducer:
    """Each call of the result is a pass, unless the cells of all blocks are small enough to be kept."""
    bytes_per_row = 8 * (count_dense_terms(rows, terms) + rows.store.target_count)
    if rows.processes.size == 1 and rows.device.type == "cpu" and rows.row_count * bytes_per_row <= CACHE_BYTES:
        blocks = [MissingCells(block, terms) for block in rows.iter_blocks()]
        return lambda function: functools.reduce(torch.add, map_in_threads(function, blocks))
    rows = rows.with_block_size_hint(bytes_per_row, 8 * terms.term_count * rows.store.target_count)
    return lambda function: rows.reduce(lambda block: function(MissingCells(block, terms)))


@dataclass(frozen=True)
class _FilledStore(RowStore):
    fill: Callable[[Block], Tensor] = field(kw_only=True)

    def get_block(self, rows: RowIndex | Tensor, device: torch.device = CPU) -> Block:
        block = super().get_block(rows, device)
        return block._replace(y=torch.where(block.y.isnan(), self.fill(block).to(device), block.y))

    def select_targets(self, targets: TargetIndex) -> RowStore:
        return _FilledStore.from_store(super().select_targets(targets), lambda block: self.fill(block)[..., targets])

    @classmethod
    def from_store(cls, store: RowStore, fill: Callable[[Block], Tensor]) -> "_FilledStore":
        return cls(**{member.name: getattr(store, member.name) for member in fields(RowStore)}, fill=fill)


def fill_missing_targets(rows: Rows, fill: Tensor | Callable[[Block], Tensor]) -> Rows:
    """Return a view of `rows` whose missing target cells hold `fill`: (targets,), or a function of the block."""
    return replace(
        rows, store=_FilledStore.from_store(rows.store, (lambda _: fill) if isinstance(fill, Tensor) else fill)
    )
