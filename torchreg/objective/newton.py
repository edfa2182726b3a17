"""One damped proximal Newton step (Lee, Sun and Saunders 2014), with continuation in the smoothing of the loss.

J is the objective: the weighted mean loss plus the penalty. Masks, decreases and bounds have the shape (fits,).
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchreg.model.params import Params
from torchreg.objective.curvature import Curvature
from torchreg.objective.losses import TAIL_CURVATURE, Smoothed, SquaredError
from torchreg.objective.missing_targets import ObservedLoss
from torchreg.objective.objective import Evaluation, Objective
from torchreg.objective.tolerance import Tolerance

MAX_BACKTRACKS = 12
SMOOTHING_REDUCTION = 10  # the smoothing is divided by this once it dominates the suboptimality
MIN_SMOOTHING_INCREASE = 10  # a smaller factor could undo a reduction, and cycle
SMALL_SAMPLE_ROWS_PER_TERM = 50  # with more, the next kink is too near for a masked slope to matter
NULL_SPACE_DECREASE_RTOL = 1e-10  # a decrease in the null space below this fraction of J may be a rounding error
NULL_SPACE_STEP_SCALE = 100.0  # the true curvature there is far below the assumed `NULL_SPACE_CURVATURE`
type Evaluate = Callable[[Params, Tensor], Evaluation]  # takes the parameters and the smoothing


class NewtonStep(NamedTuple):
    direction: Params
    decrease: Tensor  # of the smoothed J according to the quadratic model: half the squared Newton decrement

    @classmethod
    def from_curvature(cls, objective: Objective, evaluation: Evaluation, curvature: Curvature) -> "NewtonStep":
        gradient, params = evaluation.gradient, evaluation.params
        direction = curvature.compute_step(gradient, params, objective.penalty) * objective.free_mask
        decrease = curvature.predict_decrease(gradient, params, objective.penalty, direction)
        if (null_step := curvature.compute_null_space_step(gradient)) is None:
            return cls(direction, decrease)
        null_decrease = -gradient.dot(null_step) / 2
        if not objective.is_least_squares:  # the least-squares J is constant along the null space
            is_significant = (null_decrease > decrease) & (null_decrease > NULL_SPACE_DECREASE_RTOL * evaluation.value)
            direction = direction + null_step * (NULL_SPACE_STEP_SCALE * is_significant)
        return cls(direction, decrease + null_decrease)

    def compute_suboptimality_bound(self, objective: Objective, evaluation: Evaluation) -> Tensor:
        """Estimate an upper bound on J - min J from the Newton decrement and the smoothing gap."""
        # The margin covers a sampled Hessian, and the curvature that Newton steps assume in a smoothed loss's tails.
        margin = 2 if isinstance(objective.loss, SquaredError) else 5
        bound = torch.minimum(margin * self.decrease + evaluation.smoothing_gap, evaluation.value)
        return bound.nan_to_num(torch.inf, torch.inf)

    def estimate_masked_decrease(self, tolerance: Tolerance, evaluation: Evaluation) -> Tensor:
        """Estimate the decrease of J that the curvature of one row, about to enter a linear tail, can mask.

        The slope behind that curvature may persist until another row's residual crosses zero.
        """
        objective, smoothing = tolerance.objective, evaluation.smoothing
        if loss := get_smoothed_loss(objective, smoothing):
            smoothing = loss.smoothing
        slope = (2 * TAIL_CURVATURE * self.decrease / (objective.rows.row_count * smoothing[:, 0])).sqrt()
        return 3 * tolerance.compute_median_residual(evaluation.params) * slope

    def needs_less_smoothing(self, evaluation: Evaluation, gap_tolerance: Tensor | float = 0.0) -> Tensor:
        """Mark the fits whose smoothing gap exceeds both `gap_tolerance` and ten times the predicted decrease."""
        return (self.decrease < 0.1 * evaluation.smoothing_gap) & (evaluation.smoothing_gap > gap_tolerance)


def get_smoothed_loss(objective: Objective, smoothing: Tensor) -> Smoothed | None:
    """Return the objective's loss at `smoothing` (fits, 1), if that is a parabola with linear tails."""
    loss = objective.loss.smoothed(smoothing)
    loss = loss.base if isinstance(loss, ObservedLoss) else loss
    return loss if isinstance(loss, Smoothed) else None


def is_small_sample(objective: Objective) -> bool:
    """Whether a bound on J - min J must allow for `NewtonStep.estimate_masked_decrease`."""
    return objective.rows.row_count <= SMALL_SAMPLE_ROWS_PER_TERM * (objective.terms.term_count + 1)


def reduce_smoothing(evaluation: Evaluation, fit_mask: Tensor) -> Tensor:
    """Return the smoothing (fits, 1) of `evaluation`, reduced for the fits in `fit_mask`."""
    return torch.where(fit_mask[:, None], evaluation.smoothing / SMOOTHING_REDUCTION, evaluation.smoothing)


def take_newton_step(
    tolerance: Tolerance,
    evaluation: Evaluation,
    step: NewtonStep,
    active_mask: Tensor,
    evaluate: Evaluate,
    gap_tolerance: Tensor | float = 0.0,
) -> tuple[Evaluation, Tensor]:
    """For each fit in `active_mask`, either decrease J along `step` with backtracking, or reduce the smoothing.

    Return the new evaluation, and a mask of the fits that stalled because rounding errors exceed any decrease.
    """
    objective, params = tolerance.objective, evaluation.params
    smoothing_mask = active_mask & step.needs_less_smoothing(evaluation, gap_tolerance)
    moving_mask = active_mask & ~smoothing_mask
    direction = step.direction.where(moving_mask, params * 0.0)

    def search_step_size() -> Tensor:
        step_size = objective.line_search(evaluation, direction)
        # With an L1 term, only the full step gives exact zeros.
        return step_size if objective.penalty.is_smooth else torch.where(step_size > 0.5, 1.0, step_size)

    # Near the optimum of a smooth loss the full step succeeds, so try it before spending a pass on a line search.
    is_full_step = not (moving_mask & (evaluation.smoothing_gap > 0)).any()
    step_size = torch.ones_like(evaluation.value) if is_full_step else search_step_size()
    for _ in range(MAX_BACKTRACKS):
        step_size = torch.where(step_size > 0, step_size, 2.0**-14)
        trial = evaluate(params + direction * step_size, reduce_smoothing(evaluation, smoothing_mask))
        failed = moving_mask & ~tolerance.has_decreased(trial, evaluation, step.decrease / 4 if is_full_step else 0.0)
        is_negligible = step_size * step.decrease <= 1e-3 * tolerance.compute_loss_floor(params)
        if not (failed & ~is_negligible).any():
            break
        step_size = torch.where(failed, search_step_size() if is_full_step else step_size / 4, step_size)
        is_full_step = False
    trial = trial.where(~failed, evaluation)
    smoothing_mask = failed & (evaluation.smoothing_gap > step.decrease)
    smoothing = reduce_smoothing(trial, smoothing_mask)
    if loss := get_smoothed_loss(objective, smoothing):
        # An optimum that follows an outlier has far larger residuals than the iterates before it. With a smoothing
        # that is small relative to the decrease of J, each step would end at the next row's kink.
        matching_smoothing = (evaluation.value - trial.value)[:, None] / (loss.upper - loss.lower) ** 2
        smoothing = matching_smoothing.where(matching_smoothing > MIN_SMOOTHING_INCREASE * loss.smoothing, smoothing)
    if not torch.equal(smoothing, trial.smoothing):
        trial = evaluate(trial.params, smoothing)
    return trial, failed & ~smoothing_mask
