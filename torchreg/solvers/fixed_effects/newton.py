"""Any loss and link with large categories: each Newton step is a weighted least-squares problem, which is demeaned.

J is the objective: the weighted mean loss plus the penalty.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import Block
from torchreg.model.params import Coefficients, Params
from torchreg.model.scaler import Scaler
from torchreg.objective.curvature import DenseCurvature
from torchreg.objective.losses import Smoothed
from torchreg.objective.newton import NewtonStep
from torchreg.objective.objective import Evaluation, Objective
from torchreg.solvers.fixed_effects.plan import MAX_ORDINARY_TERMS, MIN_DEMEANED_NEWTON_LEVELS, FixedEffectsPlan
from torchreg.solvers.fixed_effects.reduction import FixedEffectsProblem, get_term_scales, to_centered_params
from torchreg.solvers.prox_newton import DAMPING, NONSMOOTH_GAP, ProxNewton

MAX_SECANT_ROWS = 16  # a larger level gets, in total, the secant curvature of only this many of its rows
ROUNDING_RTOL = 1e-12  # a bound on the rounding error of a column's curvature, relative to its value before demeaning
MAX_SGD_STEP_BYTES = 2**31  # above this, SGD uses conjugate gradients, which need less memory


class DemeanedNewton(ProxNewton):
    """Time and memory are linear in rows plus levels. Requires `FixedEffectsPlan.suits_newton_steps`."""

    uses_warm_up = False  # a sample has too few rows per level
    nonsmooth_gap = NONSMOOTH_GAP / 4  # the secant curvature of `_sum_hessian` lowers the predicted decrease

    def _choose_batch_size(self) -> int:
        return 1

    def _evaluate(self, objective: Objective, params: Params, smoothing: Tensor) -> Evaluation:
        return objective.value_and_grad(params, smoothing)

    def _compute_step(self, objective: Objective, evaluation: Evaluation) -> NewtonStep:
        return compute_demeaned_step(objective, evaluation)


def choose_newton_solver(plan: FixedEffectsPlan | None, is_smooth_penalty: bool) -> type[ProxNewton]:
    """Return the faster Newton solver. Only `ProxNewton`, whose steps are cubic in the terms, needs full moments."""
    if plan is None or len(plan.level_indices) < MIN_DEMEANED_NEWTON_LEVELS:
        return ProxNewton
    return DemeanedNewton if plan.suits_newton_steps(is_smooth_penalty) else ProxNewton


def prefers_demeaned_step(objective: Objective) -> bool:
    """Whether SGD should take its Newton steps from `compute_demeaned_step`. Squared error needs few of them."""
    if objective.is_least_squares or objective.target_count > 1:
        return False
    plan = FixedEffectsPlan.from_terms(objective.terms)
    if plan is None or choose_newton_solver(plan, objective.penalty.is_smooth) is ProxNewton:
        return False
    return len(plan.ordinary_indices) <= MAX_ORDINARY_TERMS and plan.estimate_memory_bytes(1) <= MAX_SGD_STEP_BYTES


def compute_demeaned_step(objective: Objective, evaluation: Evaluation) -> NewtonStep:
    """Return the proximal Gauss-Newton step of a single fit, from one pass. `evaluation` needs no Hessian.

    In the basis of the demeaned columns and the level indicators the Hessian is block diagonal, so the step is the sum
    of a step on the ordinary parameters and a step on the levels.
    """
    plan = FixedEffectsPlan.from_terms(objective.terms)
    assert plan is not None
    ordinary, levels = plan.ordinary_indices, plan.level_indices
    scales = get_term_scales(objective)
    gradient = evaluation.gradient.flatten()[0].numpy(force=True)
    coef_gradient, intercept_gradient, link_gradient = np.split(gradient, [len(scales), len(scales) + 1])
    raw_gradient = coef_gradient * scales + intercept_gradient * objective.scaler.mean.numpy(force=True)

    problem = _sum_hessian(objective, evaluation, plan, objective.to_tensor(raw_gradient))
    ridge = objective.penalty.ridge[0].numpy(force=True) * scales**2
    reduction = problem.demean(ridge[levels])
    level_solution = reduction.system.solve(-raw_gradient[levels, None], evaluation.value.numpy(force=True))

    # The reduced parameters are the standardized ordinary coefficients, the intercept and the link's parameter.
    units = np.r_[1 / np.where(scales > 0, scales, np.inf)[ordinary], np.ones(1 + len(link_gradient))]
    basis = Coefficients(*map(np.concatenate, zip(reduction.columns, reduction.offsets, strict=True)))
    reduced_gradient = basis.coef @ raw_gradient + basis.intercept * intercept_gradient
    reduced_gradient[len(ordinary) + 1 :] += link_gradient
    link_rows = np.hstack([reduction.products[:, len(ordinary) + 1 :].T, np.diag(reduction.yy)])
    hessian = np.vstack([reduction.products, link_rows]) * units * units[:, None]
    rounding = ROUNDING_RTOL * np.append(problem.sums.products.diagonal(), problem.sums.yy) * units**2
    reduced_step = _compute_reduced_step(objective, evaluation, ordinary, reduced_gradient * units, hessian, rounding)

    coordinates = reduced_step.direction.flatten().numpy(force=True) * units
    functions = Coefficients(coordinates @ basis.coef, coordinates @ basis.intercept)
    functions.coef[:, levels] += level_solution.effects.T
    fixed_mask = ridge > 0
    fixed_mask[ordinary] = True
    direction = to_centered_params(functions, objective, fixed_mask)
    direction.coef[:, objective.to_tensor(ordinary)] = reduced_step.direction.coef  # exactly, for the lasso's zeros
    decrease = reduced_step.decrease - float(raw_gradient[levels] @ level_solution.effects[:, 0]) / 2
    if not (reduction.converged and level_solution.converged):  # an inexact step must not certify convergence
        decrease = decrease.maximum(evaluation.value)
    return NewtonStep(replace(direction, link=reduced_step.direction.link), decrease)


def _sum_hessian(
    objective: Objective, evaluation: Evaluation, plan: FixedEffectsPlan, raw_gradient: Tensor
) -> FixedEffectsProblem:
    """Sum the terms under each row's curvature. The derivative by the link's parameter serves as the target.

    `raw_gradient` (terms,) is the gradient of J by the raw coefficients. A level whose rows all lie on the linear tails
    of the loss has almost no curvature, so its step would overshoot and shorten the line search for all other levels.
    Each row towards which a level is moving therefore gets at least the secant curvature min(level's gradient, row's
    slope) / |residual|, which ends the level's step at about the nearest kink and vanishes at the optimum. Without
    `MAX_SECANT_ROWS`, the predicted decrease would shrink with the level's size, and certify convergence too early.
    """
    datafit, total_weight = objective.make_datafit(evaluation.smoothing), objective.moments.weight
    level_values = torch.stack([raw_gradient, objective.moments.x_mean])

    def reweight(block: Block) -> Block:
        batch = objective.make_batch(block)
        linearized = datafit.linearize(batch.design, evaluation.params)
        prediction, eta_derivative, parameter_derivative = linearized
        curvatures = datafit.compute_row_curvatures(batch, linearized)
        derivative = 1.0 if eta_derivative is None else eta_derivative
        if isinstance(loss := datafit.loss, Smoothed):
            slopes = batch.weight * loss.grad(batch.y, prediction)
            for key in plan.categories:
                level_gradient, level_weight = batch.design.sparse[key].matmul(level_values[:, plan.term_slices[key]])
                fractions = (MAX_SECANT_ROWS * batch.weight / level_weight).clamp(max=1)
                level_slopes = fractions * level_gradient * slopes.sign() / derivative
                curvatures = curvatures.fmax(level_slopes.minimum(slopes.abs()) / (prediction - batch.y).abs())
            curvatures = curvatures + DAMPING / loss.smoothing * batch.weight
        link_column = prediction.new_zeros((objective.link.parameter_count, len(block.y)))
        if parameter_derivative is not None:
            link_column = (parameter_derivative / derivative).nan_to_num(0, 0, 0)
        weight = curvatures * derivative**2 * total_weight
        return block._replace(y=link_column.T, weight=weight[0].nan_to_num(0, 0, 0))

    target_shift = raw_gradient.new_zeros(objective.link.parameter_count)
    return FixedEffectsProblem.from_objective(objective, plan, target_shift, reweight)


def _compute_reduced_step(
    objective: Objective,
    evaluation: Evaluation,
    ordinary: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
    rounding: np.ndarray,
) -> NewtonStep:
    """Take the dense step on the `ordinary` terms, the intercept and the link's parameter, which index the arrays.

    A parameter stays fixed if its curvature is within `rounding`, because the levels then explain its column.
    """
    is_free = hessian.diagonal() > rounding
    indices = objective.to_tensor(ordinary)
    mean, scale = (field[indices] for field in objective.scaler)
    reduced = replace(
        objective,
        penalty=objective.penalty.select_terms(ordinary),
        intercept=objective.intercept and bool(is_free[len(ordinary)]),
        scaler_override=Scaler(mean, scale.where(objective.to_tensor(is_free[: len(ordinary)]), torch.inf)),
    )
    params = replace(evaluation.params, coef=evaluation.params.coef[:, indices])
    reduced_gradient = params.unflatten(objective.to_tensor(gradient[None])) * reduced.free_mask
    matrix = objective.to_tensor(hessian + np.diag(rounding))[None]
    curvature = DenseCurvature.from_hessian(matrix, reduced.penalty, reduced.free_mask)
    return NewtonStep.from_curvature(reduced, evaluation._replace(params=params, gradient=reduced_gradient), curvature)
