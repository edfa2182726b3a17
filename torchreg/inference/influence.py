"""Find the training rows with the largest Cook's distance or, without a covariance, the largest weighted residual."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import Block
from torchreg.data.rows import Rows
from torchreg.inference.estimates import Estimates
from torchreg.inference.sandwich import UNIT_LEVERAGE_TOLERANCE
from torchreg.linalg.dispatch import NativeArray, to_tensor
from torchreg.model.design import Design
from torchreg.model.linear import LinearModel
from torchreg.model.params import Coefficients

TOP_ROW_COUNT = 10
BLOCK_CELLS = {"cpu": 2**20, "cuda": 2**24}
MAX_COST = 2e10  # in multiplications, about one second; above it, only the sample is searched
CELL_COST = 100  # multiplications that take as long as reading one cell
CELLS_PER_CATEGORY = 20  # numeric cells that take as long as one categorical cell


class InfluentialRow(NamedTuple):
    score: float  # Cook's distance, or the weighted squared residual
    row_index: int | None  # 0-based, in the row store; None for a row of the sample
    x: list[float]  # empty for sparse inputs
    codes: list[int]
    actual: float
    predicted: float
    leverage: float


class Influence(NamedTuple):
    rows: list[InfluentialRow]  # by descending score
    searched_row_count: int
    is_cooks_distance: bool


@torch.no_grad()
def find_influential_rows(
    model: LinearModel, estimates: Estimates | None, sample: Block, train: Rows | None
) -> Influence:
    """Rank the rows of a single-target fit. Searches `sample` if `train` is None, distributed or too large."""
    if estimates and len(estimates.covariance.basis.coef) < estimates.rank:
        estimates = None  # the basis omits the fixed effects, so it would underestimate the leverage
    basis_size = len(estimates.covariance.basis.coef) if estimates else 1
    category_count = 0 if sample.codes is None else sample.codes.shape[1]
    row_cost = (model.terms.dense_term_count + CELLS_PER_CATEGORY * category_count + 1) * (basis_size + CELL_COST)
    if train is None or train.processes.size > 1 or train.row_count * row_cost > MAX_COST:
        rows = _rank_block(copy_model_to_device(model, sample.y.device), estimates, sample, None)
        return Influence(rows, len(sample.y), estimates is not None)
    model = copy_model_to_device(model, train.device)
    cells_per_row = max(basis_size, model.terms.dense_term_count if isinstance(sample.x, Tensor) else 0)
    rows = []
    for row_slice in train.make_slices(max(256, BLOCK_CELLS[train.device.type] // cells_per_row)):
        if len(indices := train.filter_indices(train.make_indices(row_slice))):
            rows += _rank_block(model, estimates, train.get_block(indices), indices)
    rows.sort(key=lambda row: -row.score)
    return Influence(rows[:TOP_ROW_COUNT], train.row_count, estimates is not None)


def copy_model_to_device(model: LinearModel, device: torch.device) -> LinearModel:
    """Return `model` if it is on `device`, else a copy, because `Module.to` would move the user's module."""
    return model if model.weight.device == device else copy.deepcopy(model).to(device)


def _rank_block(
    model: LinearModel, estimates: Estimates | None, block: Block, row_indices: NativeArray | None
) -> list[InfluentialRow]:
    """Return up to TOP_ROW_COUNT rows of `block` with a positive score, in descending order.

    `row_indices` has each row's index in the row store, or is None for the sample.
    """
    design = model.build_design(block.x, block.codes)
    actual = block.targets[0].double()
    weight = torch.ones_like(actual) if block.weight is None else block.weight.double()
    predicted = model.predict(design)[0]
    if estimates:
        score, leverage = _compute_cooks_distance(estimates, design, actual, weight)
        if isinstance(block.x, Tensor):  # `estimates` excludes rows with imputed cells
            score = score.masked_fill(block.x.isnan().any(1), 0)
    else:
        score = weight * (actual - predicted) ** 2
        leverage = torch.zeros_like(actual)
    score = score.nan_to_num(0)
    top = score.topk(min(TOP_ROW_COUNT, len(score))).indices
    inputs, codes = (array[top].tolist() if isinstance(array, Tensor) else [[]] * len(top) for array in block[:2])
    indices = [None] * len(top) if row_indices is None else to_tensor(row_indices)[top].tolist()
    scores, *values = torch.stack([score, actual, predicted, leverage])[:, top].tolist()
    return [row for row in map(InfluentialRow, scores, indices, inputs, codes, *values) if row.score > 0]


def _compute_cooks_distance(estimates: Estimates, design: Design, y: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's distance (Cook, 1977) and leverage. The basis is orthonormal under weights that sum to 1."""

    def evaluate_functions(functions: Coefficients) -> Tensor:
        coef, intercept = (torch.from_numpy(np.ascontiguousarray(array)).to(y.device) for array in functions)
        return design.matmul(coef) + intercept[:, None]

    sigma2 = y.new_tensor(float(estimates.covariance.sigma2[0]))  # a tensor, so that a perfect fit gives NaN
    total_weight = sigma2 * (estimates.row_count - estimates.rank) / float(estimates.mse[0])
    leverage = weight / total_weight * evaluate_functions(estimates.covariance.basis).square().sum(0)
    squared_residual = weight * (y - evaluate_functions(estimates.estimate)[0]) ** 2 / sigma2
    distance = squared_residual * leverage / (estimates.rank * (1 - leverage) ** 2)
    return distance.masked_fill(1 - leverage < UNIT_LEVERAGE_TOLERANCE, 0), leverage
