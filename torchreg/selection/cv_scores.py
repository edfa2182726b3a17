"""The cross-validated MSE and R² of the selected model, over the held-out rows of all folds together."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchreg.data.rows import Rows
from torchreg.model.params import Params
from torchreg.objective.datafit import Batch
from torchreg.objective.moments import Moments
from torchreg.objective.objective import Objective
from torchreg.objective.target_groups import MAX_COPIED_CELLS
from torchreg.selection.cross_validation import list_usable_folds
from torchreg.selection.result import UNEVALUATED_ERROR
from torchreg.selection.unseen_levels import needs_level_regressions, restrict_to_seen_levels
from torchreg.solvers.plan import SolverPlan


@np.errstate(all="ignore")
def compute_cv_scores(objective: Objective, part_moments: Sequence[Moments], fold_mse: np.ndarray) -> np.ndarray:
    """Return the MSE and R² (2, targets) from `fold_mse` (folds, targets), which is NaN where a target skips a fold."""
    held_out = [part_moments[part] for _, part in list_usable_folds(objective, part_moments)]
    pairs = [torch.stack(moments.compute_observed_target_moments()) for moments in held_out]
    means, variances = torch.stack(pairs, dim=1).numpy(force=True)
    means = means - objective.moments.y_shift.numpy(force=True)
    weights = np.where(np.isnan(fold_mse), 0, list(map(_compute_observed_weights, held_out)))

    def average_folds(values: np.ndarray) -> np.ndarray:
        return np.nansum(weights * values, axis=0) / weights.sum(axis=0)

    mse = average_folds(np.where(fold_mse == UNEVALUATED_ERROR, np.inf, fold_mse))
    variance = average_folds(variances + (means - average_folds(means)) ** 2)
    return np.array([mse, np.where(variance > 0, 1 - mse / variance, np.nan)])


def compute_fold_mse(
    objective: Objective, part_moments: Sequence[Moments], plan: SolverPlan, target_mask: np.ndarray | bool = True
) -> np.ndarray:
    """Solve `objective` on each fold, and return the held-out MSE (folds, targets) on each target's observed rows.

    It is NaN outside `target_mask`, and where a target lacks all training rows or all held-out rows of a fold.
    """
    rows, folds = objective.rows, list_usable_folds(objective, part_moments)
    fold_mse = np.full((len(folds), objective.target_count), np.nan)
    for mse, (train_parts, held_out_part) in zip(fold_mse, folds, strict=True):
        train, held_out = Moments.merge([part_moments[part] for part in train_parts]), part_moments[held_out_part]
        weights = _compute_observed_weights(held_out)
        is_scored = target_mask & (weights > 0) & (_compute_observed_weights(train) > 0)
        batch_size = len(mse) if is_scored.all() else max(1, MAX_COPIED_CELLS // rows.total_row_count)
        cache: dict[str, Any] = {}
        for targets in map(np.array, itertools.batched(np.flatnonzero(is_scored), batch_size)):
            selected = objective.select_targets(targets)
            fold = selected.with_rows(selected.rows.select_parts(train_parts), train.select_targets(targets))
            solver = plan.create_solver(fold)
            solver.factorization_cache = cache
            # Other losses have one target, and are solved to the search's tolerance, which takes half the time.
            params = solver.solve().params if fold.is_least_squares else next(solver.compute_path(*fold.strengths))
            if needs_level_regressions(fold.terms, train, held_out):
                fold = restrict_to_seen_levels(fold)
            mse[targets] = _sum_squared_errors(fold, params, selected.rows.select_parts([held_out_part]))
        mse[is_scored] /= weights[is_scored]
    return fold_mse


def _compute_observed_weights(moments: Moments) -> np.ndarray:
    """Return the total weight (targets,) of the rows that have each target."""
    if not moments.has_missing_targets:
        return np.full(len(moments.arrays.yy), moments.weight)
    fraction = 1 - moments.missing_fraction.numpy(force=True)
    return np.where(fraction > 1e-12, fraction * moments.weight, 0)


def _sum_squared_errors(objective: Objective, params: Params, rows: Rows) -> np.ndarray:
    """Return the weighted sum (targets,) over the cells of `rows` that are not missing. An overflow gives infinity."""
    datafit = objective.make_datafit()

    def sum_batch(batch: Batch) -> Tensor:
        residual = batch.y - datafit.predict(batch.design, params)
        return residual.square_().masked_fill_(batch.y.isnan(), 0) @ batch.weight

    total = objective.reduce_batches(sum_batch, rows, len(params)).numpy(force=True) * objective.moments.weight
    return np.where(np.isnan(total), np.inf, total)
