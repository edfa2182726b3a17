"""Coordinate descent for the lasso on a Gram matrix (Friedman, Hastie and Tibshirani 2010), compiled by Numba.

Sweeps identify the support. On correlated terms they converge slowly to its values, so those come from a Cholesky
factor that is updated as terms enter and leave. Throughout, `xr` is the product of the terms with the residual, which
is -1/2 times the gradient, and `thresholds` is l1 * penalty_factor / 2.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from torch import Tensor

from torchreg.linalg.lasso_batch import DUALITY_GAP_RTOL

Array = np.ndarray
ZERO_OBJECTIVE_RTOL = 1e-9  # the objective counts as at least this fraction of the initial error, for perfect fits
MAX_ROUNDS = 1000
MAX_STALLED_ROUNDS = 2  # consecutive rounds without a decrease of the objective
MAX_SWEEPS = 30  # per round
MIN_LAPACK_SUPPORT = 600  # support size from which LAPACK factorizes a warm start faster than one update per term
JITTER = 1e-13  # relative, on the diagonal: keeps collinear terms factorizable until a step sets one of them to 0

_JIT_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
# Inner functions are not called from Python, and compile faster without wrappers. `_nrt=False`, the option shown in the
# docstring of `numba.extending.register_jitable`, disables reference counting, which would make a path over 20 terms
# 2.6 times slower. It is safe because they allocate nothing (which would not compile) and return only scalars.
_INNER_OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
_compile_inner = njit(**_JIT_OPTIONS, **_INNER_OPTIONS)


class LassoProblem(NamedTuple):
    """Minimize error - 2 xr'd + d' gram d + l1 * sum(penalty_factor * |w|) over w = start + d. Arrays are (terms,)."""

    start: Array
    xr: Array  # at `start`
    error: float  # the mean squared error at `start`
    penalty_factor: Array
    positive_mask: Array  # the terms that are constrained to w >= 0

    def to_kernel_types(self) -> "LassoProblem":
        """Copy to writable contiguous arrays, so that Numba compiles only one signature."""
        start, xr, factor = (np.array(array, float) for array in (self.start, self.xr, self.penalty_factor))
        return LassoProblem(start, xr, float(self.error), factor, self.positive_mask.copy())


class LassoState(NamedTuple):
    """The current iterate, which kernels update in place. Arrays are (terms,)."""

    coef: Array
    xr: Array
    thresholds: Array


class LassoPath(NamedTuple):
    coef: Array  # (penalties, terms)
    duality_gap: Array  # (penalties,)


class _SupportFactor(NamedTuple):
    """The Cholesky factor of the Gram matrix on the support. Kernels pass its current `size` separately."""

    upper: Array  # (terms, terms), of which the leading (size, size) block is in use
    indices: Array  # the term of each of those columns
    member_mask: Array  # marks those terms
    workspace: Array  # (terms,)


def solve_lasso_path(gram: Array, problem: LassoProblem, l1s: Array) -> LassoPath:
    """Solve `problem` with the (terms, terms) matrix `gram` for each of `l1s`, starting from the previous solution."""
    gram, l1s = (np.require(array, float, ["C", "W"]) for array in (gram, l1s))
    problem = problem.to_kernel_types()
    state = LassoState(problem.start.copy(), problem.xr.copy(), np.empty(len(gram)))
    factor = _factorize_support(gram, np.flatnonzero((problem.start != 0) & (gram.diagonal() > 0)))
    path = LassoPath(np.empty((len(l1s), len(gram))), np.empty(len(l1s)))
    _fill_path(gram, gram.diagonal().copy(), problem, l1s, state, factor, int(factor.member_mask.sum()), path)
    return path


def solve_lasso_steps(
    hessians: Tensor, ridges: Tensor, gradients: Tensor, points: Tensor, l1s: Array, factor: Array, positive_mask: Array
) -> Tensor:
    """For each fit, minimize gradient'd + d'(hessian + diag(ridge))d / 2 + l1 * sum(factor * |point + d|) over d.

    `gradients`, `points` and the result are (fits, n). `hessians`, `ridges`, `l1s` and `factor` have a first axis of
    length fits or 1, which `factor` may omit. point + d >= 0 where `positive_mask` (n,) is set. Runs on the CPU.
    A non-finite gradient gives NaN steps.
    """
    # An unpenalized parameter starts at 0, because adding its step to a huge intercept would round the step away.
    factors = np.atleast_2d(factor)
    starts = np.where((factors > 0) | positive_mask, points.numpy(force=True), 0)
    xrs, matrices, diagonals = (tensor.numpy(force=True) for tensor in (-gradients, hessians, ridges))
    steps = np.full_like(starts, np.nan)
    for fit in np.flatnonzero(np.isfinite(xrs + starts).all(axis=1)):
        gram = matrices[fit % len(matrices)] + np.diag(diagonals[fit % len(diagonals)])
        error = xrs[fit] @ (xrs[fit] / gram.diagonal())  # only sets the scale of the stopping rule
        problem = LassoProblem(starts[fit], xrs[fit], error, factors[fit % len(factors)], positive_mask)
        steps[fit] = solve_lasso_path(gram, problem, 2 * l1s[fit % len(l1s), None]).coef[0] - starts[fit]
    return torch.from_numpy(steps).to(points.device)


def _factorize_support(gram: Array, support: Array) -> _SupportFactor:
    """Return the factor for the terms in `support` if they are many, and otherwise an empty factor."""
    term_count, size = len(gram), len(support)
    factor = _SupportFactor(
        np.empty(gram.shape), np.empty(term_count, np.int64), np.zeros(term_count, np.bool_), np.empty(term_count)
    )
    if size >= MIN_LAPACK_SUPPORT:
        matrix = gram[np.ix_(support, support)]
        np.fill_diagonal(matrix, matrix.diagonal() * (1 + JITTER))
        with suppress(np.linalg.LinAlgError):  # rounding errors exceeded the jitter
            factor.upper[:size, :size] = np.linalg.cholesky(matrix, upper=True)
            factor.indices[:size] = support
            factor.member_mask[support] = True
    return factor


def compile_kernel(function: Any) -> Any:
    """Decorate a function that Python calls: compiled on first use, cached on disk, and run without the GIL."""
    dispatcher = njit(nogil=True, **_JIT_OPTIONS)(function)
    with suppress(RuntimeError):  # no cache directory is writable, so each process compiles again
        dispatcher.enable_caching()
    return dispatcher


@compile_kernel
def _fill_path(
    gram: Array,
    diagonal: Array,
    problem: LassoProblem,
    l1s: Array,
    state: LassoState,
    factor: _SupportFactor,
    size: int,
    path: LassoPath,
) -> None:
    """Write the solution for each of `l1s` into `path`. `diagonal` is that of `gram`, and `size` that of `factor`."""
    start, initial_xr, initial_error, penalty_factor, positive_mask = problem
    coef, xr, thresholds = state
    for point in range(len(l1s)):
        for j in range(len(coef)):
            thresholds[j] = 0.5 * l1s[point] * penalty_factor[j]
        gap = best_objective = np.inf
        stall_count = 0
        for _ in range(MAX_ROUNDS):
            size = _minimize_on_support(gram, positive_mask, state, factor, size)
            for j in range(len(coef)):  # recompute `xr`, so that rounding errors do not accumulate
                xr[j] = initial_xr[j]
            for j in range(len(coef)):
                _subtract_scaled(xr, gram[j], coef[j] - start[j])
            gap, objective = compute_gap_and_objective(diagonal, problem, state)
            stall_count = stall_count + 1 if objective >= best_objective else 0
            best_objective = min(best_objective, objective)
            tolerance = DUALITY_GAP_RTOL * max(abs(objective), ZERO_OBJECTIVE_RTOL * initial_error)
            if gap <= tolerance or stall_count > MAX_STALLED_ROUNDS:
                break
            # Sweep for about as long as it would take to add the entering terms to the factor.
            for sweep in range(1, MAX_SWEEPS + 1):
                if _sweep_coordinates(gram, positive_mask, state, factor.member_mask) <= 4 * sweep:
                    break
        path.duality_gap[point] = gap
        for j in range(len(coef)):
            path.coef[point, j] = coef[j]


@_compile_inner
def _subtract_scaled(vector: Array, other: Array, scale: float) -> None:
    if scale != 0:
        for k in range(len(other)):
            vector[k] -= scale * other[k]


@_compile_inner
def minimize_coordinate(coef: float, xr: float, diagonal: float, threshold: float, is_positive: bool) -> float:
    """Return the optimal value of one coefficient with the others fixed, by soft thresholding."""
    partial_xr = xr + diagonal * coef
    magnitude = (partial_xr if is_positive else abs(partial_xr)) - threshold * (1 + 1e-14)
    return 0.0 if magnitude <= 0 else (magnitude if partial_xr > 0 else -magnitude) / diagonal


@_compile_inner
def _sweep_coordinates(gram: Array, positive_mask: Array, state: LassoState, member_mask: Array) -> int:
    """Minimize along each coordinate in turn. Return the number of nonzero coefficients outside `member_mask`."""
    coef, xr, thresholds = state
    entering_count = 0
    for j in range(len(coef)):
        if gram[j, j] > 0:
            updated = minimize_coordinate(coef[j], xr[j], gram[j, j], thresholds[j], positive_mask[j])
            _subtract_scaled(xr, gram[j], updated - coef[j])
            coef[j] = updated
            entering_count += updated != 0 and not member_mask[j]
    return entering_count


@compile_kernel
def compute_gap_and_objective(diagonal: Array, problem: LassoProblem, state: LassoState) -> tuple[float, float]:
    """Return the duality gap and the objective at `state`. The dual point is the residual, scaled to be feasible."""
    start, initial_xr, error, _, positive_mask = problem
    coef, xr, thresholds = state
    dual_scale = 1.0
    penalty = inner_product = unpenalized_gap = 0.0
    for j in range(len(coef)):
        error -= (initial_xr[j] + xr[j]) * (coef[j] - start[j])
        kkt_score = xr[j] if positive_mask[j] else abs(xr[j])
        if thresholds[j] > 0:
            penalty += 2 * thresholds[j] * abs(coef[j])
            inner_product += 2 * xr[j] * coef[j]
            if kkt_score * dual_scale > thresholds[j]:
                dual_scale = thresholds[j] / kkt_score
        elif diagonal[j] > 0 and (kkt_score > 0 or coef[j] != 0):
            unpenalized_gap += xr[j] * xr[j] / diagonal[j]
    gap = (1 - dual_scale) * (1 - dual_scale) * abs(error) + penalty - dual_scale * inner_product + unpenalized_gap
    return gap, error + penalty


@_compile_inner
def _minimize_on_support(
    gram: Array, positive_mask: Array, state: LassoState, factor: _SupportFactor, size: int
) -> int:
    """Minimize over the nonzero coefficients with their signs fixed, removing each one that reaches zero.

    Return the new size of `factor`. Only the support's elements of `state.xr` are kept up to date.
    """
    coef, xr, thresholds = state
    upper, indices, _, step = factor
    while True:
        size = _update_factor(gram, coef, factor, size)
        for i in range(size):
            j = indices[i]
            step[i] = xr[j] - (thresholds[j] if coef[j] > 0 else -thresholds[j])
        _solve_lower_triangular(upper, step, size)
        for i in range(size - 1, -1, -1):  # back substitution
            row, solved, total = upper[i, i + 1 : size], step[i + 1 : size], step[i]
            for k in range(len(row)):
                total -= row[k] * solved[k]
            step[i] = total / upper[i, i]
        step_size = 1.0
        leaving_term = -1
        for i in range(size):
            j = indices[i]
            if (thresholds[j] > 0 or positive_mask[j]) and coef[j] * (coef[j] + step_size * step[i]) < 0:
                step_size = -coef[j] / step[i]
                leaving_term = j
        for i in range(size):
            j = indices[i]
            xr[j] -= step_size * (xr[j] - (thresholds[j] if coef[j] > 0 else -thresholds[j]))
            coef[j] += step_size * step[i]
        if leaving_term < 0:
            return size
        coef[leaving_term] = 0.0


@_compile_inner
def _update_factor(gram: Array, coef: Array, factor: _SupportFactor, size: int) -> int:
    """Remove and append terms until `factor` covers exactly the nonzero elements of `coef`. Return its new size."""
    upper, indices, member_mask, column = factor
    for i in range(size - 1, -1, -1):
        if coef[indices[i]] == 0:
            member_mask[indices[i]] = False
            size -= 1
            _delete_column(upper, indices, i, size)
    for j in range(len(coef)):
        if coef[j] != 0 and not member_mask[j] and gram[j, j] > 0:
            for i in range(size):
                column[i] = gram[j, indices[i]]
            _solve_lower_triangular(upper, column, size)
            pivot = gram[j, j]
            for i in range(size):
                upper[i, size] = column[i]
                pivot -= column[i] * column[i]
            upper[size, size] = np.sqrt(max(pivot, 0.0) + JITTER * gram[j, j])
            indices[size] = j
            member_mask[j] = True
            size += 1
    return size


@_compile_inner
def _solve_lower_triangular(upper: Array, vector: Array, size: int) -> None:
    """Overwrite vector[:size] with the solution x of upper[:size, :size].T @ x = vector[:size]."""
    for i in range(size):
        vector[i] /= upper[i, i]
        _subtract_scaled(vector[i + 1 : size], upper[i, i + 1 : size], vector[i])


@_compile_inner
def _delete_column(upper: Array, indices: Array, column: int, new_size: int) -> None:
    """Delete `column` from the factor, and restore its triangular form by Givens rotations."""
    for k in range(column, new_size):
        indices[k] = indices[k + 1]
    for i in range(new_size + 1):
        row = upper[i, max(column, i - 1) : new_size + 1]
        for k in range(len(row) - 1):
            row[k] = row[k + 1]
    for i in range(column, new_size):
        above, below = upper[i, i:new_size], upper[i + 1, i:new_size]
        radius = np.sqrt(above[0] * above[0] + below[0] * below[0])
        cosine, sine = above[0] / radius, below[0] / radius
        for k in range(len(above)):
            above[k], below[k] = cosine * above[k] + sine * below[k], cosine * below[k] - sine * above[k]
