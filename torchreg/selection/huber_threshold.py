"""The default threshold of the Huber loss."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchreg.data.rows import Rows
from torchreg.data.sampling import sample_rows
from torchreg.objective.losses import AbsoluteError
from torchreg.objective.moments import compute_moments
from torchreg.objective.objective import Objective
from torchreg.objective.penalties import ElasticNet
from torchreg.selection.stepwise_pilot import compute_held_out_residuals
from torchreg.solvers.fixed_effects.newton import choose_newton_solver
from torchreg.solvers.fixed_effects.plan import FixedEffectsPlan
from torchreg.solvers.plan import SMALL_GRAM_TERMS
from torchreg.solvers.prox_newton import ProxNewton

PILOT_ROW_COUNT = 20_000
PILOT_ROWS_PER_LEVEL = 5  # for demeaned levels, if that gives more rows
PILOT_RTOL = 1e-5
HUBER_TUNING_CONSTANT = 1.345  # standard deviations, for 95% efficiency under normal noise
NORMAL_MAD = 0.6744897501960817  # the median absolute deviation (MAD) of standard normal noise
MIN_RELATIVE_MAD = 1e-6  # relative to the target's MAD, for a pilot fit that is perfect on most rows


def estimate_huber_thresholds(objective: Objective) -> Tensor:
    """Return 1.345 robust standard deviations of the residuals of a pilot fit on a sample, as (targets, 1)."""
    plan = FixedEffectsPlan.from_terms(objective.terms)
    solver_class = choose_newton_solver(plan, is_smooth_penalty=True)
    level_count = len(plan.level_indices) if plan and solver_class is not ProxNewton else 0
    rows = sample_rows(objective.rows, max(PILOT_ROW_COUNT, PILOT_ROWS_PER_LEVEL * level_count))
    batch = objective.make_batch(rows.gather_all_rows())
    if objective.terms.term_count - level_count <= min(SMALL_GRAM_TERMS, (rows.row_count - level_count) // 2):
        pilot = _build_median_objective(objective, rows, needs_full_moments=not level_count)
        residuals = batch.y - pilot.make_datafit().predict(batch.design, solver_class(pilot).solve(PILOT_RTOL).params)
        # A median regression interpolates one row per coefficient, and those zero residuals do not measure the noise.
        interpolated_count = int(pilot.free_mask.coef.sum()) + 1
    else:
        residuals = torch.stack([compute_held_out_residuals(objective, batch._replace(y=y[None])) for y in batch.y])
        interpolated_count = 0
    weights = batch.weight.numpy(force=True)
    deviations = []
    for residual, y in zip(residuals.numpy(force=True), batch.y.numpy(force=True), strict=True):
        min_deviation = MIN_RELATIVE_MAD * (_compute_mad(y, weights) or y.std())
        deviations.append(max(_compute_mad(residual, weights, interpolated_count), min_deviation) or 1.0)
    return objective.to_tensor(HUBER_TUNING_CONSTANT / NORMAL_MAD * np.array(deviations)[:, None])


def _build_median_objective(objective: Objective, rows: Rows, needs_full_moments: bool) -> Objective:
    """Return the objective of an unpenalized median regression on `rows`."""
    (moments,) = compute_moments(rows, objective.terms, full=needs_full_moments)
    penalty = ElasticNet(np.zeros(1), np.zeros(1), np.ones(objective.terms.term_count), rows.device)
    return replace(objective, rows=rows, moments=moments, loss=AbsoluteError(), penalty=penalty)


def _compute_mad(values: np.ndarray, weights: np.ndarray, skipped_count: int = 0) -> float:
    """Return the weighted median absolute deviation, without the `skipped_count` values nearest to zero."""
    indices = np.argsort(np.abs(values))[min(skipped_count, len(values) - 1) :]
    values, weights = values[indices], weights[indices]
    median = np.quantile(values, 0.5, weights=weights, method="inverted_cdf")
    return float(np.quantile(np.abs(values - median), 0.5, weights=weights, method="inverted_cdf"))
