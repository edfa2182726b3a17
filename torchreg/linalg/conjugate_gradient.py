"""Batched preconditioned conjugate gradients (Hestenes and Stiefel 1952) for any positive semidefinite operator."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.linalg.dispatch import NativeArray

type Operator = Callable[[Tensor], Tensor]  # a linear map, applied to each row of a (systems, n) tensor


class CGResult(NamedTuple):
    solution: Tensor  # (systems, n)
    residual: Tensor  # (systems, n): b - A x, by the recurrence


def solve_cg(
    multiply: Operator,
    right_hand_sides: Tensor,
    precondition: Operator,
    iterations: Iterable[int],
    find_unconverged: Callable[[Tensor, int], Tensor] | None = None,
    min_curvature: Callable[[Tensor], Tensor] | float = 0.0,
) -> CGResult:
    """Solve A x = b for each row b of `right_hand_sides` (systems, n), starting from x = 0.

    Args:
        multiply: applies A. It is called once per iteration.
        precondition: applies an approximate inverse of A.
        iterations: `range(max_iterations)`, or a progress bar around it.
        find_unconverged: maps the residuals and the iteration number to a (systems,) mask of the systems that
            continue. The others get a zero direction, and the loop ends when none is left. If None, all iterations
            run with no data-dependent control flow, so that the call can be exported and differentiated.
        min_curvature: a system stops at the first direction d for which d'Ad does not exceed this number, or this
            function of the directions, which returns (systems,).
    """
    solution = direction = torch.zeros_like(right_hand_sides)
    residual = right_hand_sides
    previous_norm = None
    active = torch.ones_like(residual[:, :1], dtype=torch.bool)
    for iteration in iterations:
        if find_unconverged is not None:
            active = active & find_unconverged(residual, iteration)[:, None]
            if not active.any():
                break
        preconditioned = precondition(residual)
        squared_norm = (residual * preconditioned).sum(1, keepdim=True)
        if previous_norm is None:
            direction = preconditioned
        else:
            direction = preconditioned + squared_norm / previous_norm * direction
        if find_unconverged is not None:
            direction = direction * active
        product = multiply(direction)
        curvature = (direction * product).sum(1, keepdim=True)
        threshold = min_curvature(direction)[:, None] if callable(min_curvature) else min_curvature
        active = active & (curvature > threshold)
        # Dividing by infinity gives inactive systems a step of 0 and a finite gradient.
        step_size = squared_norm / torch.where(active, curvature, torch.inf)
        previous_norm = torch.where(active, squared_norm, torch.inf)
        solution = solution + step_size * direction
        residual = residual - step_size * product
    return CGResult(solution, residual)


def wrap_column_operator(operator: Callable[[NativeArray], NativeArray]) -> Operator:
    """Adapt an operator on native (n, systems) arrays to `solve_cg`. A CPU skips columns of zeros.

    No copy is made while all systems are active, if the right-hand sides are the transpose of a C-contiguous array.
    """

    def apply_operator(vectors: Tensor) -> Tensor:
        if not vectors.is_cpu:
            return operator(vectors.T).T
        columns = vectors.numpy().T
        if (nonzero := columns.any(axis=0)).all():
            return torch.from_numpy(operator(np.ascontiguousarray(columns)).T)
        product = np.zeros_like(columns)
        product[:, nonzero] = operator(np.ascontiguousarray(columns[:, nonzero]))
        return torch.from_numpy(product.T)

    return apply_operator
