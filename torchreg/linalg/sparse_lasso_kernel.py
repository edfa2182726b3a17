"""Coordinate descent for the lasso on sparse columns, where a sweep costs far less than one over their Gram matrix."""

from typing import TYPE_CHECKING

import numpy as np

from torchreg.linalg.lasso_kernel import (
    ZERO_OBJECTIVE_RTOL,
    Array,
    LassoPath,
    LassoProblem,
    LassoState,
    compile_kernel,
    compute_gap_and_objective,
    minimize_coordinate,
)

if TYPE_CHECKING:
    from scipy.sparse import csc_array

MAX_ROUNDS = 300
SWEEPS_PER_ROUND = 8  # the first covers all terms, and the others only the nonzero coefficients


def solve_sparse_lasso_path(
    columns: "csc_array", means: Array, ridge: Array, problem: LassoProblem, l1s: Array, gap_rtol: float
) -> LassoPath | None:
    """Like `solve_lasso_path` with gram = columns'columns - outer(means, means) + diag(ridge), which is not formed.

    `columns` is (rows, terms), and `means` and `ridge` are (terms,). Return the solution for each L1 penalty in `l1s`,
    or None if the sweeps do not reduce every duality gap to `gap_rtol` times the objective.
    """
    problem = problem.to_kernel_types()
    diagonal = columns.power(2).sum(axis=0) - means**2 + ridge
    csc = columns.indptr.astype(np.uint64), columns.indices.astype(np.uint32), columns.data  # unsigned indexes faster
    path = LassoPath(np.empty((len(l1s), len(means))), np.empty(len(l1s)))
    coef = problem.start.copy()
    for point, l1 in enumerate(l1s):
        for _ in range(MAX_ROUNDS):
            change = coef - problem.start
            xr = problem.xr - (columns @ change) @ columns + means * (means @ change) - ridge * change
            state = LassoState(coef, xr, l1 / 2 * problem.penalty_factor)
            gap, objective = compute_gap_and_objective(diagonal, problem, state)
            if gap <= gap_rtol * max(objective, ZERO_OBJECTIVE_RTOL * problem.error):
                break
            _run_sweeps(csc, columns.shape[0], means, ridge, diagonal, problem.positive_mask, state)
        else:
            return None
        path.coef[point], path.duality_gap[point] = coef, gap
    return path


@compile_kernel
def _run_sweeps(
    csc: tuple[Array, Array, Array],
    row_count: int,
    means: Array,
    ridge: Array,
    diagonal: Array,
    positive_mask: Array,
    state: LassoState,
) -> None:
    """Update `state.coef`, but not `state.xr`, by one round of sweeps. `csc` is (indptr, row indices, values)."""
    indptr, row_indices, values = csc
    coef, initial_xr, thresholds = state
    initial_coef = coef.copy()
    prediction_change = np.zeros(row_count)  # of the uncentered predictions
    mean_change = 0.0
    for sweep in range(SWEEPS_PER_ROUND):
        for j in range(len(coef)):
            if diagonal[j] <= 0 or (sweep and coef[j] == 0):
                continue
            xr = initial_xr[j] + means[j] * mean_change - ridge[j] * (coef[j] - initial_coef[j])
            for entry in range(indptr[j], indptr[j + 1]):
                xr -= values[entry] * prediction_change[row_indices[entry]]
            updated = minimize_coordinate(coef[j], xr, diagonal[j], thresholds[j], positive_mask[j])
            change = updated - coef[j]
            coef[j] = updated
            if change != 0:
                mean_change += change * means[j]
                for entry in range(indptr[j], indptr[j + 1]):
                    prediction_change[row_indices[entry]] += change * values[entry]
