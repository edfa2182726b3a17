"""Newton steps and suboptimality bounds without a Hessian matrix: truncated Newton-CG, and duality gaps.

J is the objective: the weighted mean loss plus the penalty.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import pad

from torchreg.linalg.conjugate_gradient import solve_cg
from torchreg.linalg.factorization import HESSIAN_EIGENVALUE_RTOL
from torchreg.model.params import Params
from torchreg.objective.curvature import Curvature, solve_proximal_step
from torchreg.objective.objective import Evaluation, Objective
from torchreg.objective.penalties import Penalty

MAX_PROJECTIONS = 20  # rounds of fixing sign-changing coefficients at zero and solving for the others
FISTA_RTOL = 1e-7  # times the tolerance: small, because a duality gap is about the square root of the suboptimality


class NewtonCGResult(NamedTuple):
    direction: Params
    decrease: Tensor  # (fits,): of J along `direction`, according to the quadratic model
    remaining_decrease_bound: Tensor  # (fits,): on any further decrease of the model, even at the minimum curvature


def solve_newton_cg(
    objective: Objective,
    evaluation: Evaluation,
    curvature: Curvature,
    tolerance: Tensor,
    max_passes: int,
    coordinate_tolerance: Tensor | float = torch.inf,
) -> NewtonCGResult:
    """Compute the Newton step at `evaluation` by conjugate gradients, with `curvature` as the preconditioner.

    Each iteration is a pass over the rows. They stop once `remaining_decrease_bound` is at most `tolerance`, and steps
    along the single parameters would together gain at most `coordinate_tolerance`. With an L1 term, zero coefficients
    that satisfy the KKT conditions stay zero, and the others keep their signs.
    """
    penalty, params, gradient = objective.penalty, evaluation.params, evaluation.gradient
    violation = replace(gradient, coef=penalty.violation(params.coef, gradient.coef))
    model = _QuadraticModel(
        objective, evaluation, curvature, violation.flatten(), tolerance, coordinate_tolerance, max_passes
    )
    if penalty.is_smooth:
        free_mask = objective.free_mask.flatten()
        minimum = model.minimize(model.origin, free_mask)
        remaining = model.bound_decrease(minimum.residual * free_mask)
        return NewtonCGResult(params.unflatten(minimum.step), minimum.decrease, remaining)

    zero_mask = (params.coef == 0) & (violation.coef == 0)
    free_mask = (replace(params.map(torch.ones_like), coef=(~zero_mask).double()) * objective.free_mask).flatten()
    # With about as many free coefficients as rows, the model has no minimum that preserves their signs.
    # Other losses solve on the support for as long as they can, because their duality gap is linear in the gradient.
    if free_mask.sum(1).max() > objective.rows.row_count / (2 if objective.has_constant_hessian else 1):
        direction, decrease = model.minimize_with_l1_term()
        if (decrease > tolerance).any() or (has_duality_gap(objective) and penalty.l1.all()):
            return NewtonCGResult(direction, decrease, evaluation.value)
    minimum = model.minimize(model.origin, free_mask)
    # After the step, a coefficient that was fixed at zero may violate the KKT conditions.
    final_gradient = gradient.coef - params.unflatten(minimum.residual).coef - violation.coef
    new_violation = replace(params * 0.0, coef=penalty.violation(params.coef, final_gradient) * zero_mask)
    feasible = model.enforce_signs(minimum, free_mask)
    remaining = model.bound_decrease(minimum.residual * free_mask + new_violation.flatten())
    remaining += (minimum.decrease - feasible.decrease).clamp(min=0)
    return NewtonCGResult(params.unflatten(feasible.step), feasible.decrease, remaining)


class _Iterate(NamedTuple):
    step: Tensor  # (fits, size)
    residual: Tensor  # the model's negative gradient at `step`
    decrease: Tensor  # (fits,)

    def where(self, fit_mask: Tensor, other: "_Iterate") -> "_Iterate":
        step = self.step.where(fit_mask[:, None], other.step)
        residual = self.residual.where(fit_mask[:, None], other.residual)
        return _Iterate(step, residual, self.decrease.where(fit_mask, other.decrease))


@dataclass
class _QuadraticModel:
    """The second-order model of J at `evaluation`, with the L1 term linearized. Vectors are flattened `Params`."""

    objective: Objective
    evaluation: Evaluation
    preconditioner: Curvature
    gradient: Tensor  # including the subgradient of the L1 term
    tolerance: Tensor
    coordinate_tolerance: Tensor | float
    remaining_passes: int

    @property
    def origin(self) -> _Iterate:
        return _Iterate(torch.zeros_like(self.gradient), -self.gradient, torch.zeros_like(self.tolerance))

    def bound_decrease(self, residual: Tensor) -> Tensor:
        """Return the largest decrease of the model that is possible from a point with this `residual`."""
        return (residual.square() / self._min_curvature).sum(1) / 2

    def minimize(self, start: _Iterate, free_mask: Tensor) -> _Iterate:
        """Minimize over the parameters whose `free_mask` is 1, ignoring their signs."""
        diagonal = self.preconditioner.diagonal

        def find_unconverged(residual: Tensor, _: int) -> Tensor:
            residual = residual * free_mask
            coordinate_decrease = (residual.square() / diagonal).sum(1) / 2
            return (self.bound_decrease(residual) > self.tolerance) | (coordinate_decrease > self.coordinate_tolerance)

        step, residual = solve_cg(
            self._multiply,
            start.residual,
            lambda residual: self.preconditioner.solve(residual * free_mask) * free_mask,
            range(self.remaining_passes),
            find_unconverged,
            min_curvature=lambda direction: HESSIAN_EIGENVALUE_RTOL * vecdot(direction, diagonal * direction),
        )
        decrease = (vecdot(step, start.residual + residual) / 2).clamp(min=0)
        return _Iterate(start.step + step, residual, start.decrease + decrease)

    def enforce_signs(self, minimum: _Iterate, free_mask: Tensor) -> _Iterate:
        """Fix coefficients at zero that change sign at `minimum`, and minimize again (Moré and Toraldo 1991)."""
        params = self.evaluation.params
        position = params.flatten()
        signs = _get_orthant_signs(self.objective.penalty, params.coef, params.unflatten(self.gradient).coef)
        signs = pad(signs, (0, position.shape[1] - signs.shape[1]))
        feasible = self.origin
        for _ in range(MAX_PROJECTIONS):
            crossing = (position + minimum.step) * signs < 0
            if not crossing.any():
                return minimum
            # Projecting all crossings at once is faster. Truncating at the first crossing is certain to decrease J.
            fractions = torch.where(crossing, (position + feasible.step) / (feasible.step - minimum.step), 1.0)
            first_fraction = fractions.amin(1, keepdim=True)
            partial_step = feasible.step.lerp(minimum.step, first_fraction)
            truncated = self._evaluate(torch.where(crossing & (fractions == first_fraction), -position, partial_step))
            projected = self._evaluate(torch.where(crossing, -position, minimum.step))
            feasible = projected.where(projected.decrease > truncated.decrease, truncated)
            free_mask = free_mask * ~(crossing & (feasible.step == -position))
            if self.remaining_passes <= 0:
                break
            minimum = self.minimize(feasible, free_mask)
        return feasible

    def minimize_with_l1_term(self) -> tuple[Params, Tensor]:
        """Return the step that FISTA finds with the exact L1 term, and its decrease of the model."""
        params, penalty = self.evaluation.params, self.objective.penalty
        gradient = self.evaluation.gradient.flatten()
        multiplier = self.objective.free_mask.flatten() if penalty.is_separable else 1.0
        diagonal, tolerance = self.preconditioner.diagonal, FISTA_RTOL * self.tolerance
        step, product = solve_proximal_step(
            self._multiply, gradient, diagonal, penalty, params.coef, multiplier, self.remaining_passes, tolerance
        )
        direction = params.unflatten(step)
        change = vecdot(step, gradient + product / 2) + penalty.compute_l1_change(params.coef, direction.coef)
        return direction, -change.clamp(max=0)

    @cached_property
    def _min_curvature(self) -> Tensor:
        """A direction with less curvature counts as collinear, as it does for the exact solvers."""
        ridge, diagonal = self.objective.penalty.ridge, self.preconditioner.diagonal
        return torch.maximum(pad(ridge, (0, diagonal.shape[1] - ridge.shape[1])), HESSIAN_EIGENVALUE_RTOL * diagonal)

    def _evaluate(self, step: Tensor) -> _Iterate:
        """Return the model's negative gradient and decrease at `step` (fits, size), from one pass."""
        product = self._multiply(step)
        return _Iterate(step, -self.gradient - product, -vecdot(step, self.gradient + product / 2))

    def _multiply(self, vectors: Tensor) -> Tensor:
        """Multiply each row of `vectors` (fits, size) by the Hessian, and decrement `remaining_passes`."""
        self.remaining_passes -= 1
        params = self.evaluation.params
        return self.objective.hvp(params, self.evaluation.smoothing, params.unflatten(vectors)).flatten()


def _get_orthant_signs(penalty: Penalty, coef: Tensor, violation: Tensor) -> Tensor:
    """Return the sign that each coefficient has or is about to take, and 0 where `penalty` has no kink."""
    has_kink = penalty.prox(torch.full_like(coef, -1e-300), torch.ones_like(coef[:, :1])) == 0
    return torch.where(coef == 0, -violation, coef).sign() * has_kink


def has_duality_gap(objective: Objective) -> bool:
    """Whether `compute_duality_gap` covers all parameters except the intercept, which can be bounded separately."""
    return bool(objective.penalty.penalty_factor.all()) and not objective.link.parameter_count


def compute_duality_gap(objective: Objective, evaluation: Evaluation) -> Tensor:
    """Bound the decrease of J that the penalized coefficients alone can achieve: (fits,), possibly infinite."""
    penalty, coef, gradient = objective.penalty, evaluation.params.coef, evaluation.gradient.coef
    penalized = objective.to_tensor(penalty.penalty_factor > 0)
    # The L2 term makes J strongly convex.
    l2_bound = torch.where(penalized, penalty.violation(coef, gradient).square() / penalty.ridge, 0).sum(1) / 2
    # The dual point is the vector of the rows' loss gradients, scaled until it is feasible for the L1 term.
    dual_scale = (objective.to_tensor(penalty.l1) / penalty.alpha_max(gradient)).nan_to_num(1.0).clamp(max=1)
    l1_term = penalty.l1_term(coef)
    loss_gap = (1 - dual_scale) ** (2 if objective.is_least_squares else 1) * (evaluation.smoothed_value - l1_term)
    l1_bound = loss_gap + l1_term + dual_scale * (gradient * coef * penalized).sum(1)
    return torch.minimum(l2_bound.nan_to_num(torch.inf, torch.inf), l1_bound.clamp(min=0))
