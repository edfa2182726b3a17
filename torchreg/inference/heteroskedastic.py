"""The meat of HC0 and HC3, from one pass over independent rows."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import Block, is_scipy_sparse
from torchreg.inference.sandwich import UNIT_LEVERAGE_TOLERANCE, Sandwich
from torchreg.linalg.dispatch import NativeArray, convert_like, get_namespace, to_native, to_numpy, to_tensor
from torchreg.model.design import Design
from torchreg.model.params import Coefficients
from torchreg.objective.gram import compute_cross_products
from torchreg.objective.moments import count_dense_terms
from torchreg.objective.objective import Objective
from torchreg.solvers.fixed_effects.least_squares import DemeanedLeastSquares
from torchreg.solvers.fixed_effects.level_sums import LinearFunctions

MIN_CONCENTRATED_LEVERAGE = 0.005  # all rows of lower leverage add at most this much to a concentration
MAX_CHUNK_ELEMENTS = 2**18  # of the dense values that a sum by term evaluates at a time
MIN_SPARSE_COST = 1e8  # in rows times functions squared. From here, the meat of mostly sparse terms is summed by term
MAX_SPARSE_VARIANCE_INFLATION = 1e7  # sums by term multiply rounding errors by this much


class RowMeat(NamedTuple):
    meat: np.ndarray  # shaped as the result of `Sandwich.sum_squares`
    projection: np.ndarray  # on the functions that are 0 outside one row
    concentration: np.ndarray  # (coefficients,): the sum of the squares of the rows' shares of each one's information


def compute_heteroskedastic_meat(sandwich: Sandwich, uses_leverage: bool) -> RowMeat:
    """Return HC3's meat if `uses_leverage`, else HC0's."""
    objective, fit = sandwich.objective, sandwich.fit
    if _suits_sums_by_term(sandwich):
        return _sum_by_term(sandwich, uses_leverage)
    subtract_levels, level_count = None, 0
    if uses_leverage and isinstance(fit, DemeanedLeastSquares):
        subtract_levels, level_count = _prepare_level_leverages(objective, fit)

    def sum_block(block: Block) -> tuple[Tensor, NativeArray, NativeArray]:
        factors = sandwich.compute_factors(block)
        basis, residual, weight, leverages = map(to_native, (*factors, factors.compute_leverages()))
        remainder = 1 - leverages
        if subtract_levels:
            remainder = to_native(subtract_levels(block, factors.weight, to_tensor(remainder)))
        is_unit = remainder < UNIT_LEVERAGE_TOLERANCE  # such a row's residual is 0 whatever its noise
        if uses_leverage:
            residual /= get_namespace(remainder).where(is_unit, np.inf, remainder)  # in `factors` too
        indices, weight = _select_concentrated_rows(leverages, weight, len(basis))
        concentrated_rows = basis[:, indices] * weight**0.5
        shares = (to_native(sandwich.direction_tensor) @ concentrated_rows) ** 2
        is_unit = is_unit[indices]
        unit_rows = concentrated_rows * is_unit if isinstance(is_unit, Tensor) else concentrated_rows[:, is_unit]
        return sandwich.sum_row_squares(factors), unit_rows @ unit_rows.T, (shares**2).sum(1)

    return RowMeat(*map(to_numpy, sandwich.rows.with_block_size_hint(16 * level_count).reduce(sum_block)))


def _select_concentrated_rows(
    leverages: NativeArray, weight: NativeArray, rank: int, min_leverage: float = MIN_CONCENTRATED_LEVERAGE
) -> tuple[NativeArray, NativeArray]:
    """Return the indices and weights of the rows above `min_leverage`. Leverages add up to at most `rank`.

    On a GPU, other rows with a weight of 0 pad the result to a known length, which avoids a synchronization.
    """
    mask = leverages > min_leverage
    if isinstance(to_native(mask), Tensor):
        indices = leverages.topk(min(len(mask), int(rank / min_leverage)), sorted=False).indices
    else:
        indices = convert_like(np.flatnonzero(to_native(mask)), mask)
    return indices, weight[indices] * mask[indices]


def _prepare_level_leverages(
    objective: Objective, fit: DemeanedLeastSquares
) -> tuple[Callable[[Block, Tensor, Tensor], Tensor], int]:
    """Return a function that takes the demeaned levels' leverage out of 1 - leverage, and the size of their basis.

    It takes a block, its normalized weights and that remainder. Without a basis, categories count as orthogonal.
    """
    if levels := fit.compute_level_basis():
        variance = Coefficients(np.nan_to_num(levels.variance)[None], np.zeros(1))
        level_variance = LinearFunctions.from_coefficients(variance, objective)
        level_basis = LinearFunctions.from_coefficients(levels.basis, objective)
    if slopes := fit.compute_slope_basis():
        slope_basis = LinearFunctions.from_coefficients(slopes, objective)

    def subtract_leverages(block: Block, weight: Tensor, remainder: Tensor) -> Tensor:
        design: Any = objective.terms(block.x, block.codes)
        slope_part = slope_basis(design).square_().sum(0) if slopes else 0.0
        if levels:
            return remainder - weight * (level_variance(design)[0] + level_basis(design).square_().sum(0) + slope_part)
        parts = {next(iter(fit.plan.term_slices)): slope_part}  # by category: its leverage over the row's weight
        for key in fit.plan.categories:
            level_weights = objective.moments.x_mean[fit.plan.term_slices[key]][design.sparse[key].codes]
            parts[key] = parts.get(key, 0.0) + 1 / level_weights.clamp(min=1e-300)
        for part in parts.values():
            remainder = remainder * (1 - weight * part)
        return remainder

    return subtract_leverages, len(levels.basis.coef) if levels else 0


def _suits_sums_by_term(sandwich: Sandwich) -> bool:
    """Whether a large, well-conditioned fit of one target has mostly sparse terms, none of them demeaned."""
    objective, fit = sandwich.objective, sandwich.fit
    return (
        len(fit.mse) == 1
        and not isinstance(fit, DemeanedLeastSquares)
        and 4 * count_dense_terms(objective.rows, objective.terms) < len(fit.basis)
        and objective.rows.row_count * len(fit.basis) ** 2 >= MIN_SPARSE_COST
        and fit.basis.coef.square().sum(0).max().item() < MAX_SPARSE_VARIANCE_INFLATION
    )


def _sum_by_term(sandwich: Sandwich, uses_leverage: bool) -> RowMeat:
    """Sum the weighted Gram matrix of the terms, which keeps them sparse, and transform it to the basis afterward."""
    objective, scaler, directions = sandwich.objective, sandwich.objective.scaler, sandwich.coefficient_directions
    basis = scaler.unscale_params(sandwich.fit.basis)
    influence = Coefficients(directions.T @ basis.coef, directions.T @ basis.intercept)
    evaluate_basis, evaluate_influence, predict = (
        LinearFunctions.from_coefficients(functions, objective)
        for functions in (basis, influence, scaler.unscale_params(sandwich.fit.params))
    )
    dense_count = count_dense_terms(objective.rows, objective.terms)
    shift = scaler.mean.numpy(force=True) * (np.arange(basis.coef.shape[1]) < dense_count)
    matrix = basis._replace(intercept=basis.intercept + basis.coef @ shift).to_matrix()  # of the shifted terms
    shift_tensor, is_sparse = objective.to_tensor(shift), is_scipy_sparse(objective.rows.store.x)
    inverse_gram = None if is_sparse else objective.to_tensor(matrix.T @ matrix)
    chunk_size = max(1, MAX_CHUNK_ELEMENTS // len(matrix))

    def sum_block(block: Block) -> tuple[Tensor, ...]:
        design, y, weight = objective.make_batch(block)
        if inverse_gram is None:
            leverages = weight * evaluate_basis(design).square_().sum(0)
        else:
            leverages = weight * _compute_quadratic_forms(design, shift_tensor, inverse_gram)
        is_unit = 1 - leverages < UNIT_LEVERAGE_TOLERANCE
        scores = weight * (y - predict(design))[0]
        if uses_leverage:
            scores /= (1 - leverages).masked_fill(is_unit, np.inf)
        sums = compute_cross_products(design, shift_tensor, y, scores.square())
        indices, selected_weight = _select_concentrated_rows(leverages, weight, len(matrix))
        concentration = weight.new_zeros(len(influence.coef))
        for chunk, chunk_weight in zip(indices.split(chunk_size), selected_weight.split(chunk_size), strict=True):
            concentration += evaluate_influence(design.take_rows(chunk)).square_().square_() @ chunk_weight.square()
        indices, selected_weight = _select_concentrated_rows(leverages * is_unit, weight, len(matrix), 0.5)
        unit_rows = evaluate_basis(design.take_rows(indices)) * selected_weight.sqrt()
        return sums.weight, sums.x, sums.xx, unit_rows @ unit_rows.T, concentration

    row_bytes = 16 * len(matrix) if is_sparse else 48 * (dense_count + 4)
    rows = objective.rows.with_block_size_hint(row_bytes, 16 * matrix.size)
    total, x, xx, projection, concentration = (tensor.numpy(force=True) for tensor in rows.reduce(sum_block))
    gram = np.block([[total, x], [x[:, None], xx]])
    return RowMeat((matrix @ gram @ matrix.T)[None], projection, concentration)


def _compute_quadratic_forms(design: Design, shift: Tensor, matrix: Tensor) -> Tensor:
    """Return z' `matrix` z for each row, where z is 1 and then the terms minus `shift`. Sparse groups are `OneHot`."""
    dense_count = design.dense.shape[1]
    dense = torch.cat([design.dense.new_ones((len(design.dense), 1)), design.dense - shift[:dense_count]], dim=1)
    starts = 1 + np.cumsum(design.column_counts)[:-1]
    groups: Any = design.sparse
    entries = [
        (group.codes + int(start), dense[:, 0] if group.values is None else group.values)
        for group, start in zip(groups, starts, strict=True)
    ]
    dense_columns = matrix[:, : 1 + dense_count].contiguous()
    products = dense @ dense_columns[: 1 + dense_count]
    for columns, values in entries:
        products += 2 * values[:, None] * dense_columns.index_select(0, columns)
    forms = torch.linalg.vecdot(products, dense)
    for (left, left_values), (right, right_values) in itertools.product(entries, repeat=2):
        forms += left_values * right_values * matrix.view(-1).index_select(0, left * len(matrix) + right)
    return forms
