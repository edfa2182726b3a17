"""Upper bounds on the suboptimality J - min J of the objective J, from a pass over all rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchreg.objective.curvature import Curvature
from torchreg.objective.newton import NewtonStep, get_smoothed_loss, is_small_sample
from torchreg.objective.newton_cg import compute_duality_gap, has_duality_gap, solve_newton_cg
from torchreg.objective.objective import Evaluation
from torchreg.objective.tolerance import Tolerance
from torchreg.solvers.fixed_effects.newton import compute_demeaned_step, prefers_demeaned_step
from torchreg.training.preconditioner import uses_dense_hessian

PENALIZED_RELATIVE_GAP = 1e-4  # the tolerance of a penalized fit without a dense Hessian, relative to J
NONSMOOTH_MARGIN = 30  # safety factor on the predicted decrease of a nonsmooth loss
SMALL_SAMPLE_MARGIN = 300  # the same, if `is_small_sample`
CG_PASSES_PER_EPOCH = 30
MAX_CG_PASSES = 5000


class ConvergenceCertificate(NamedTuple):
    """Each tensor has the shape (targets,) and the units of J."""

    evaluation: Evaluation
    step: NewtonStep
    suboptimality_bound: Tensor  # J itself, if no smaller bound is known
    tolerance: Tensor

    @property
    def converged(self) -> Tensor:
        return self.suboptimality_bound <= self.tolerance

    @property
    def suboptimality_estimate(self) -> Tensor:
        """J - min J without the bound's safety factors."""
        return torch.minimum(self.step.decrease + self.evaluation.smoothing_gap, self.suboptimality_bound)


def compute_certificate(
    tolerance: Tolerance, evaluation: Evaluation, curvature: Curvature, slow_decrease: Tensor | float, epoch_count: int
) -> ConvergenceCertificate:
    """Bound the suboptimality by the Newton decrement, from a dense `curvature` or from demeaning large categories.

    A low-rank `curvature` gives no valid bound, so a duality gap or conjugate gradients on all rows replace it. Those
    cost passes, more as `epoch_count` grows, and run only near convergence or if a Newton step's predicted decrease
    exceeds `slow_decrease`, which is a scalar or (targets,).
    """
    objective = tolerance.objective
    threshold = tolerance.compute_tolerance(evaluation)
    if is_demeaned := prefers_demeaned_step(objective):
        step = compute_demeaned_step(objective, evaluation)
    else:
        step = NewtonStep.from_curvature(objective, evaluation, curvature)
    newton_bound = _compute_newton_bound(tolerance, evaluation, step)
    if is_demeaned or uses_dense_hessian(objective):
        return ConvergenceCertificate(evaluation, step, newton_bound, threshold)

    bound = evaluation.value
    if tolerance.tol is None and (objective.penalty.l1.all() or objective.penalty.l2.all()):
        threshold = threshold.maximum(PENALIZED_RELATIVE_GAP * tolerance.compute_robust_value(evaluation))
    if has_duality_gap(objective):
        # The duality gap fixes the intercept, whose own Newton step needs the same safety factors as any other.
        intercept_curvature = curvature.diagonal[:, objective.terms.term_count]
        intercept_step = step._replace(decrease=evaluation.gradient.intercept[:, 0] ** 2 / (2 * intercept_curvature))
        intercept_bound = _compute_newton_bound(tolerance, evaluation, intercept_step)
        bound = bound.minimum(compute_duality_gap(objective, evaluation) + intercept_bound)
    is_near = newton_bound <= threshold
    if ((bound > threshold) & (is_near | (step.decrease > slow_decrease))).any():
        is_final = is_near.all() or (objective.is_least_squares and objective.penalty.is_smooth)
        max_passes = MAX_CG_PASSES if is_final else min(CG_PASSES_PER_EPOCH * max(1, epoch_count), MAX_CG_PASSES)
        result = solve_newton_cg(objective, evaluation, curvature, threshold / 4, max_passes)
        step = NewtonStep(result.direction, result.decrease)
        bound = bound.minimum(_compute_newton_bound(tolerance, evaluation, step) + result.remaining_decrease_bound)
    return ConvergenceCertificate(evaluation, step, bound, threshold)


def _compute_newton_bound(tolerance: Tolerance, evaluation: Evaluation, step: NewtonStep) -> Tensor:
    """Return the (targets,) bound on J - min J that `step` gives.

    A smoothed loss needs a margin: a direction's curvature may come from a few rows about to enter a linear tail.
    """
    objective = tolerance.objective
    bound = step.compute_suboptimality_bound(objective, evaluation)
    if get_smoothed_loss(objective, evaluation.smoothing) is None:
        return bound
    if not is_small_sample(objective):
        return torch.minimum(bound + NONSMOOTH_MARGIN * step.decrease, evaluation.value)
    masked_decrease = step.estimate_masked_decrease(tolerance, evaluation)
    return torch.minimum(bound + masked_decrease.maximum(SMALL_SAMPLE_MARGIN * step.decrease), evaluation.value)


def estimate_relative_gap(tolerance: Tolerance, certificate: ConvergenceCertificate, curvature: Curvature) -> Tensor:
    """Estimate each target's (J - min J) / min J, for display only.

    Under heavy smoothing, the smoothing gap is a loose bound. One more pass then gives the Newton decrement of the
    unsmoothed loss, with the curvature rescaled to the current size of the residuals.
    """
    objective, evaluation = tolerance.objective, certificate.evaluation
    params, smoothing = evaluation.params, evaluation.smoothing
    estimate = certificate.suboptimality_estimate
    if (~certificate.converged & (evaluation.smoothing_gap > certificate.step.decrease)).any():
        sample = objective.sample_batch
        prediction = objective.make_datafit().predict(sample.design, params)
        assumed_curvature, actual_curvature = (
            objective.loss.smoothed(width).compute_newton_weight(sample.y, prediction) @ sample.weight
            for width in (smoothing, smoothing.minimum(tolerance.compute_initial_smoothing(params)))
        )
        step = NewtonStep.from_curvature(objective, objective.value_and_grad(params, smoothing * 1e-6), curvature)
        estimate = estimate.fmin(step.decrease * assumed_curvature / actual_curvature)
    return tolerance.compute_relative_gap(estimate, evaluation.value, params)
