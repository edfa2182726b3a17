"""Design effects for intervals: the factors by which dependent rows raise the variance of a mean."""

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import Block
from torchreg.data.rows import Rows
from torchreg.inference.sandwich import count_labels
from torchreg.linalg.dispatch import NativeArray, stack_arrays, to_native, to_numpy, to_tensor
from torchreg.linalg.group_sums import sum_by_group
from torchreg.model.params import Params
from torchreg.objective.objective import Objective

MAX_TIME_RANGES = 500
MAX_SERIES_LENGTH = 50  # a longer series is corrected like one of this length, with a shorter correlation time
AUTOCORRELATIONS = np.linspace(0, 0.9, 19)


def estimate_dependence(objective: Objective, params: Params, rows: Rows, is_ordered: bool) -> np.ndarray:
    """Return each target's design effect (Kish 1965) for the mean residual of grouped or ordered `rows`, in one pass.

    Ordered rows are grouped into ranges of time, whose sums count as a first-order autoregression.
    """
    store = rows.store
    if store.group is None and not is_ordered:
        return np.ones(len(params))
    datafit = objective.make_datafit()
    period_count = len(store.timeline.row_counts) if store.timeline else rows.total_row_count
    group_count = min(period_count, MAX_TIME_RANGES) if store.group is None else count_labels(rows, store.group)[0]

    def sum_block(block: Block, indices: NativeArray) -> tuple[Tensor, Tensor, Tensor]:
        if store.group is None:
            groups = to_tensor(store.get_periods(indices)).long() * group_count // period_count
        else:
            groups = to_tensor(store.get_unit_ids(indices)).long()
        batch = objective.make_batch(block)
        residual = batch.y - datafit.predict(batch.design, params)
        sizes = sum_by_group(torch.ones_like(batch.weight)[None], groups, group_count)[0]
        return sum_by_group(residual, groups, group_count), sizes, residual.square().sum(1)

    sized_rows = rows.with_block_size_hint(result_bytes=8 * len(params) * group_count)
    sums, sizes, squares = map(to_native, sized_rows.reduce_indexed(sum_block))
    sums = sums[:, sizes > 0]
    with np.errstate(all="ignore"):
        totals = stack_arrays([squares, (sums**2).sum(1), (sums[:, 1:] * sums[:, :-1]).sum(1)])
        row_squares, group_squares, lag_products = to_numpy(totals)
        effect = np.nan_to_num(group_squares / row_squares, nan=1).clip(1, rows.row_count / sums.shape[1])
        correlation = np.nan_to_num(lag_products / group_squares).clip(0, 1 - 1e-9)
    return effect * (1 + correlation) / (1 - correlation) if store.group is None else effect


def estimate_level_dependence(objective: Objective, params: Params, keys: list[int]) -> np.ndarray:
    """Return the design effects (targets, sparse groups) of a level's mean for rows in time, in one pass.

    A level's residuals sum to 0, so this measures the variance of their trend in time over that for independent rows.
    `keys` are the indices of the demeaned categories in `Design.sparse`. The other groups get 1.
    """
    rows, datafit = objective.rows, objective.make_datafit()
    period_count = len(rows.store.timeline.row_counts) if rows.store.timeline else rows.total_row_count

    def sum_block(block: Block, indices: NativeArray) -> tuple[list[Tensor], Tensor]:
        batch = objective.make_batch(block)
        time = to_tensor(rows.store.get_periods(indices)).double() / period_count
        residual = batch.y - datafit.predict(batch.design, params)
        vectors = torch.cat([torch.stack([time**0, time, time**2]), residual * time]) * batch.weight
        return [batch.design.sparse[key].rmatmul(vectors) for key in keys], residual.square() @ batch.weight

    sized_rows = rows.with_block_size_hint(result_bytes=8 * (3 + len(params)) * objective.terms.term_count)
    level_sums, squares = sized_rows.reduce_indexed(sum_block)
    effects = np.ones((len(params), sum(group.is_sparse for group in objective.terms.groups)))
    df = max(1, rows.row_count - objective.terms.term_count)
    for key, totals in zip(keys, level_sums, strict=True):
        sums = totals[:, totals[0] > 0].numpy(force=True)
        time_squares = (sums[2] - sums[1] ** 2 / sums[0]).sum()
        if time_squares > 1e-12 * sums[0].sum():  # otherwise each level has one period
            ratios = (sums[3:] ** 2).sum(1) / time_squares / (squares.numpy(force=True) / df).clip(1e-300)
            effects[:, key] = _convert_trend_ratios(ratios.clip(1), rows.row_count / sums.shape[1])
    return effects


def _convert_trend_ratios(ratios: np.ndarray, row_count: float) -> np.ndarray:
    """Return the design effects for the mean of `row_count` rows of a first-order autoregression.

    `ratios` are those for its trend. Both are relative to the variance of the rows around their mean.
    """
    length = int(np.clip(round(row_count), 3, MAX_SERIES_LENGTH))
    time = np.arange(length) - (length - 1) / 2
    correlations = AUTOCORRELATIONS[:, None, None] ** np.abs(time - time[:, None])
    mean_variances, trend_variances = correlations.sum((1, 2)) / length, correlations @ time @ time / (time @ time)
    trend_ratios = trend_variances * (length - 1) / (length - mean_variances)
    return ratios * np.interp(ratios * min(1, length / row_count), trend_ratios, mean_variances / trend_variances)
