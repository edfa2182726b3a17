"""Fit an `Imputer` to a sample of rows by expectation-maximization (Dempster, Laird and Rubin 1977)."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.model.imputation import MAX_CG_ITERATIONS, Imputer, apply_log

MAX_INPUTS = 2048  # with more inputs, the imputer uses the mean
MAX_FITTED_LEVELS = 500  # the most frequent levels get an effect from the sample, and the others get zero
MAX_EM_ITERATIONS = 30
EM_TOLERANCE = 1e-3  # on the root mean square change of the standardized imputed values
MIN_RESIDUAL_FRACTION = 0.05  # of the rows, in corrections for the degrees of freedom


class LevelMeans(NamedTuple):
    offsets: np.ndarray  # (levels, inputs): deviations from `InputMeans.overall`
    row_counts: np.ndarray  # (levels,)


class InputMeans(NamedTuple):
    """Means of the numeric inputs over all training rows, after `apply_log`."""

    overall: np.ndarray  # (inputs,)
    by_level: dict[int, LevelMeans]  # for some category indices


def fit_imputer(
    x: Tensor, codes: Tensor | None, level_counts: list[int], means: InputMeans, log_mask: Tensor | None
) -> Imputer:
    """Fit an imputer to the sample `x` (rows, inputs), on its device. NaN marks a missing value.

    `codes` (rows, categories) holds the rows' levels, and `level_counts` each category's number of levels.
    `log_mask` (inputs,) marks the inputs that are modeled by their logarithm, and is None if there are none.
    """
    inputs = apply_log(x.double(), log_mask).numpy(force=True)
    buffers = {"mean": means.overall}
    if 0 < len(means.overall) <= MAX_INPUTS and len(means.overall) + len(level_counts) > 1:
        buffers |= _fit_buffers(inputs, None if codes is None else codes.numpy(force=True), level_counts, means)
    else:
        buffers["scale"] = _compute_scale(inputs - means.overall)
    imputer = Imputer()
    imputer.log_mask = log_mask
    for name, values in buffers.items():
        setattr(imputer, name, torch.tensor(np.ascontiguousarray(values), device=x.device))
    return imputer


def _compute_scale(deviations: np.ndarray) -> np.ndarray:
    """Return the root mean square of each column of `deviations`, ignoring NaN."""
    return np.sqrt(np.nansum(deviations**2, 0) / np.maximum(1, (~np.isnan(deviations)).sum(0)))


def _fit_buffers(
    inputs: np.ndarray, codes: np.ndarray | None, level_counts: list[int], means: InputMeans
) -> dict[str, np.ndarray]:
    """Return `Imputer`'s buffers by attribute name, except `mean` and `log_mask`. `inputs` is `x` after `apply_log`."""
    is_missing = np.isnan(inputs)
    expected = means.overall
    if codes is not None:
        expected = expected + sum(levels.offsets[codes[:, index]] for index, levels in means.by_level.items())
    deviations = np.where(is_missing, 0, inputs - expected)
    scale = _compute_scale(inputs - expected)
    scale = np.maximum(scale, 1e-6 * np.abs(expected - means.overall).max(0))  # the levels may explain all variance
    scale = np.where(scale > 0, scale, 1.0)
    observed = np.where(is_missing, means.overall, inputs)
    buffers = {"scale": scale, "lower_bound": observed.min(0), "upper_bound": observed.max(0)}
    if codes is None:
        _, buffers["precision"] = _run_em(deviations / scale, is_missing, np.empty((len(inputs), 0)))
        return buffers

    # Each category's levels follow one entry for its unseen level, code -1.
    category_offsets = np.cumsum([0, *level_counts[:-1]]) + np.arange(1, len(level_counts) + 1)
    unfitted = [category for category in range(len(level_counts)) if category not in means.by_level]
    level_ids = (codes + category_offsets)[:, unfitted]
    indices, indicators = _encode_frequent_levels(level_ids, sum(level_counts) + len(level_counts))
    effects, precision = _run_em(deviations / scale, is_missing, indicators)
    variances = np.append(0, 1 / indicators[:, 1:].sum(0))
    for category, (offsets, row_counts) in means.by_level.items():
        indices[category_offsets[category] + np.arange(len(offsets))] = len(effects) + np.arange(len(offsets))
        effects = np.vstack([effects, offsets / scale])
        variances = np.append(variances, 1 / np.maximum(1, row_counts))
        precision *= max(MIN_RESIDUAL_FRACTION, 1 - np.count_nonzero(row_counts) / row_counts.sum())
    buffers |= {"precision": precision, "effect_variances": variances}
    return buffers | {"level_effects": effects, "effect_indices": indices, "category_offsets": category_offsets}


def _encode_frequent_levels(level_ids: np.ndarray, id_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each id's column index, and the indicator matrix of `level_ids`. Rare ids get column 0, which is zero."""
    counts = np.bincount(level_ids.ravel(), minlength=id_count)
    frequent_ids = np.argsort(-counts, kind="stable")[: min(MAX_FITTED_LEVELS, np.count_nonzero(counts > 1))]
    column_indices = np.zeros(id_count, np.int64)
    column_indices[frequent_ids] = np.arange(1, len(frequent_ids) + 1)
    indicators = np.zeros((len(level_ids), len(frequent_ids) + 1))
    np.put_along_axis(indicators, column_indices[level_ids], 1.0, axis=1)
    indicators[:, 0] = 0
    return column_indices, indicators


def _run_em(z: np.ndarray, is_missing: np.ndarray, indicators: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the effects of `indicators` on the standardized inputs `z`, and the residuals' inverse covariance.

    `z` starts with 0 where `is_missing`, and those entries are updated in place.
    """
    row_count, input_count = z.shape
    shrinkage = 1e-8 + (input_count / row_count) ** 2  # negligible unless there are few rows per input
    gram = indicators.T @ indicators
    projection = np.linalg.solve(gram + (1e-6 + len(gram) / row_count) * np.eye(len(gram)), indicators.T)
    missing_counts = is_missing.sum(1)
    is_skipped = missing_counts > 2 * MAX_CG_ITERATIONS  # such rows carry little information, and keep their zeros
    batch_counts = np.unique(missing_counts[(missing_counts > 0) & ~is_skipped])
    batches = [np.flatnonzero(missing_counts == count) for count in batch_counts]
    covariance_sum = np.diag(is_missing.sum(0).astype(float))  # of the missing entries, given the observed ones
    change = np.inf if batches else 0.0
    for iteration in range(MAX_EM_ITERATIONS + 1):
        effects = projection @ z
        residuals = z - indicators @ effects if len(effects) else z
        covariance = (residuals.T @ residuals + covariance_sum) / row_count
        precision = np.linalg.inv(covariance + shrinkage * np.eye(input_count))
        if change < EM_TOLERANCE or iteration == MAX_EM_ITERATIONS:
            break
        covariance_sum = np.diag(is_missing[is_skipped].sum(0).astype(float))
        squared_change = 0.0
        for rows in batches:
            columns = is_missing[rows].nonzero()[1].reshape(len(rows), -1)
            submatrices = columns[:, :, None], columns[:, None, :]
            covariances = np.linalg.inv(precision[submatrices])
            step = (covariances @ np.take_along_axis(residuals[rows] @ precision, columns, 1)[..., None])[..., 0]
            z[rows[:, None], columns] -= step
            np.add.at(covariance_sum, submatrices, covariances)
            squared_change += (step**2).sum() / missing_counts.sum()
        change = squared_change**0.5
    # A regression on the other inputs underestimates its residual variance, and its own error adds as much again.
    input_fraction, level_fraction = input_count / row_count, len(effects) / row_count
    return effects, precision * max(MIN_RESIDUAL_FRACTION, (1 - input_fraction - level_fraction) / (1 + input_fraction))
