"""Batched accelerated proximal gradient descent (FISTA; Beck and Teboulle 2009) on a quadratic plus a convex term."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vecdot

from torchreg.linalg.conjugate_gradient import Operator

BACKTRACKING_MARGIN = 1.5  # a rejected step sets the Lipschitz estimate to this multiple of the observed curvature
LIPSCHITZ_DECAY = 0.95  # an accepted step multiplies the estimate by this


def solve_fista(
    multiply: Operator,
    gradient: Tensor,
    diagonal: Tensor,
    make_prox: Callable[[Tensor], Callable[[Tensor], Tensor]],
    max_iterations: int,
    tolerance: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Minimize gradient'x + x'Ax / 2 + h(x) for each row of `gradient` (problems, n), from x = 0. Return x and A x.

    Args:
        multiply: applies A. It is called once per iteration.
        diagonal: (problems or 1, n), the reciprocals of the initial step sizes.
        make_prox: returns the proximal operator of h for the given step sizes. The operator may overwrite its input.
        tolerance: (problems,), the squared step length in the metric `diagonal` at which to stop. With it, step sizes
            adapt by backtracking and the momentum restarts (O'Donoghue and Candès 2015). If None, diag(diagonal) - A
            must be positive semidefinite, and all iterations run without synchronizing with the device.
    """
    solution = product = extrapolated = extrapolated_product = torch.zeros_like(gradient)
    step_sizes = diagonal.reciprocal()
    prox = make_prox(step_sizes)
    lipschitz = 1.0  # an estimate of the largest eigenvalue of A, relative to `diagonal`
    steps_since_restart = 0
    for iteration in range(max_iterations):
        candidate = prox(torch.addcmul(extrapolated, step_sizes, gradient + extrapolated_product, value=-1))
        candidate_product = multiply(candidate)
        if tolerance is None:
            steps_since_restart = iteration
        else:
            step = candidate - extrapolated
            squared_length = vecdot(step, diagonal * step)
            curvatures = vecdot(step, candidate_product - extrapolated_product) / squared_length
            curvature = float(curvatures.nan_to_num(0).max())
            is_rejected = curvature > lipschitz
            lipschitz = BACKTRACKING_MARGIN * curvature if is_rejected else LIPSCHITZ_DECAY * lipschitz
            step_sizes = 1 / (lipschitz * diagonal)
            prox = make_prox(step_sizes)
            if is_rejected:
                continue
            if (lipschitz * squared_length <= tolerance).all():
                return candidate, candidate_product
            opposes_momentum = vecdot(step, diagonal * (candidate - solution)).sum() < 0
            steps_since_restart = 0 if opposes_momentum else steps_since_restart + 1
        momentum = steps_since_restart / (steps_since_restart + 3)
        extrapolated = candidate.lerp(solution, -momentum)
        extrapolated_product = candidate_product.lerp(product, -momentum)
        solution, product = candidate, candidate_product
    return solution, product
