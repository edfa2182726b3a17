"""The lasso and the elastic net on plain normal equations, by batched ADMM or by coordinate descent on the CPU."""

import itertools
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from torchreg.linalg.dispatch import NativeArray, convert_like, to_native, to_numpy, to_tensor
from torchreg.linalg.lasso_batch import BatchLassoSolver
from torchreg.model.params import Params
from torchreg.objective.objective import Objective
from torchreg.objective.penalties import Penalty
from torchreg.objective.tolerance import MAX_STANDARD_ERROR_DISTANCE, Tolerance
from torchreg.runtime.devices import CPU
from torchreg.solvers.base import SolverResult, split_targets
from torchreg.solvers.lasso.costs import LassoCosts
from torchreg.solvers.normal_equations import make_zeros

if TYPE_CHECKING:
    from torchreg.linalg.lasso_kernel import LassoPath

# Larger penalties are solved first, which keeps irrelevant terms out of the Cholesky factor.
WARM_START_EXPONENTS = np.array([0.8, 0.6, 0.4, 0.2, 0.0])
MAX_PATH_ELEMENTS = 2**24  # coefficients in one item of a path
MAX_UNCERTIFIED_FRACTION = 0.5  # of a batch's targets. Above it, the later batches use coordinate descent
MAX_SQUARED_NULLITY_PER_TERM = 4  # bounds the size of the (nullity, nullity) matrix that tests a fit for uniqueness
CONVERGED_GAP_RTOL = 1e-8  # the largest duality gap of a converged fit, relative to the objective J
ROUNDING_GAP_RTOL = 1e-12  # the rounding error of a duality gap, relative to J at zero coefficients

type TargetSolve = Callable[[int], "LassoPath"]  # coordinate descent for the target at an index


class GramLasso:
    """For each target, minimizes yy - 2 xy'w + w' xx w + l1 * sum |f * w| + l2 * sum (f * w)^2 over w.

    `xx` is (terms, terms), `xy` (targets, terms) and `yy` (targets,). Coefficients are returned on their device.
    `penalty` supplies the factors f and the sign constraints, but not l1 and l2.
    """

    def __init__(self, xx: NativeArray, xy: NativeArray, yy: NativeArray, penalty: Penalty) -> None:
        self._xx, self._xy, self._yy = map(to_native, (xx, xy, yy))
        self._penalty_factor = penalty.penalty_factor
        self._positive_mask = penalty.positive_mask
        self._costs = LassoCosts(len(xx), yy.device if isinstance(yy, Tensor) else CPU)

    def solve(self, l1s: np.ndarray, l2s: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Given one l1 and l2 per target, return the coefficients (targets, terms) and the duality gaps (targets,)."""

        def solve_target(target: int) -> "LassoPath":
            l1 = l1s[target]
            max_l1 = max(l1, 2 * np.abs(self._host_equations[1][target]).max(initial=0))
            schedule = l1 * (max_l1 / l1) ** WARM_START_EXPONENTS if l1 else np.zeros(1)
            path = self._solve_path(schedule, l2s[target], target)
            return type(path)(path.coef[-1:], path.duality_gap[-1:])

        return self._solve_grid(l1s[None], l2s, solve_target)

    def iter_path(self, l1s: np.ndarray, l2s: np.ndarray) -> Iterator[Tensor]:
        """Yield the coefficients at consecutive pairs (l1s[i], l2s[i]), as (pairs * targets, terms), pair by pair.

        `l1s` and `l2s` are each (pairs,), or (pairs, targets) for a grid per target. An item has one l2 per target.
        """
        target_count, term_count = self._xy.shape
        grid, l2_grid = (array if array.ndim == 2 else array[:, None].repeat(target_count, 1) for array in (l1s, l2s))
        pair_count = max(1, MAX_PATH_ELEMENTS // max(1, target_count * term_count))
        starts: dict[int, np.ndarray] = {}  # by target, from its latest coordinate descent

        def solve_target(l1s: np.ndarray, l2: np.ndarray, start_index: int, target: int) -> "LassoPath":
            path = self._solve_path(l1s[:, target], l2[target], target, starts.get(target))
            starts[target] = path.coef[start_index].copy()
            return path

        for run in find_constant_runs(l2s):
            for index in range(run.start, run.stop, pair_count):
                batch, l2 = grid[run][index - run.start :][:pair_count], l2_grid[index]
                start_index = 0 if len(batch) == len(grid[run]) else -1  # the next run begins at the same l1
                yield self._solve_grid(batch, l2, partial(solve_target, batch, l2, start_index))[0]

    def _solve_grid(self, l1s: np.ndarray, l2s: np.ndarray, solve_target: TargetSolve) -> tuple[Tensor, np.ndarray]:
        """Solve `l1s` (pairs, targets) and `l2s` (targets,) in batches where that is faster, and the rest by target."""
        coef = make_zeros((l1s.size, len(self._xx)), self._xy)
        grid_coef, gaps = coef.reshape(*l1s.shape, len(self._xx)), np.full(l1s.shape, np.inf)
        if self._costs.prefers_batch(np.full(l1s.shape, len(self._xx))):  # a bound, which needs no array operations
            solve_target = cache(solve_target)  # keeps the pilot fit
            self._solve_batches(l1s, l2s, solve_target, grid_coef, gaps)
        if len(targets := np.flatnonzero((gaps == np.inf).any(0))):
            host_coef = np.empty((len(l1s), len(targets), len(self._xx)))
            for index, target in enumerate(targets.tolist()):
                host_coef[:, index], gaps[:, target] = solve_target(target)
            grid_coef[:, convert_like(targets, coef)] = convert_like(host_coef, coef)
        return to_tensor(coef), gaps.ravel()

    def _solve_batches(
        self, l1s: np.ndarray, l2s: np.ndarray, solve_target: TargetSolve, coef: NativeArray, gaps: np.ndarray
    ) -> None:
        """Write certified fits to `coef` (pairs, targets, terms) and `gaps`, unless batches are slower."""
        xx, xy, costs = self._xx, self._xy, self._costs
        thresholds = convert_like(l1s[..., None] / 2, xy) * convert_like(self._penalty_factor, xy)
        support_sizes = to_numpy((abs(xy) > thresholds).sum(2))  # exact for uncorrelated terms
        spread = float((xx * xx).sum() * len(xx) / xx.diagonal().sum().clip(1) ** 2)  # at most the condition number
        if not costs.prefers_batch(support_sizes, spread**2):
            return
        if costs.device == CPU:  # the two methods' costs are close, so calibrate the sizes by a pilot fit
            target = int(np.argsort(support_sizes[-1])[len(xy) // 2])
            fraction = np.count_nonzero(solve_target(target).coef) / max(1, support_sizes[:, target].sum())
            support_sizes = fraction * support_sizes
            if not costs.prefers_batch(support_sizes, spread**2):
                return
        solver = self._batch_solver
        is_too_singular = solver.nullity**2 > MAX_SQUARED_NULLITY_PER_TERM * len(xx)
        if is_too_singular or not costs.prefers_batch(support_sizes, solver.condition, is_factorized=True):
            return
        fit_cost = costs.estimate_coordinate_descent(support_sizes) / gaps.size
        target_count = max(1, costs.batch_elements // (len(l1s) * len(xx)))
        for batch in split_targets(len(xy), target_count):
            targets = np.tile(np.arange(len(xy))[batch], len(l1s))
            indices = convert_like(targets, xy)
            batch_coef, batch_gaps = solver.solve(
                xy[indices],
                self._yy[indices],
                l1s[:, batch].ravel(),
                l2s[targets],
                lambda fit_count: max(fit_count, len(l1s)) * fit_cost / costs.estimate_product(fit_count),
            )
            coef[:, batch], gaps[:, batch] = batch_coef.reshape(len(l1s), -1, len(xx)), batch_gaps.reshape(len(l1s), -1)
            if np.isinf(gaps[:, batch]).any(0).mean() > MAX_UNCERTIFIED_FRACTION:
                return

    @cached_property
    def _batch_solver(self) -> BatchLassoSolver:
        return BatchLassoSolver(self._xx, self._penalty_factor, self._positive_mask)

    @cached_property
    def _host_equations(self) -> list[np.ndarray]:
        return [to_numpy(array) for array in (self._xx, self._xy, self._yy)]

    def _solve_path(self, l1s: np.ndarray, l2: float, target: int, start: np.ndarray | None = None) -> "LassoPath":
        """Solve the target at index `target` for each of `l1s`, from the coefficients `start` (terms,) or zeros."""
        from torchreg.linalg.lasso_kernel import LassoProblem, solve_lasso_path

        xx, all_xy, yy = self._host_equations
        xy = all_xy[target]
        gram = xx + np.diag(l2 * self._penalty_factor**2) if l2 else xx
        start, xr = (np.zeros_like(xy), xy) if start is None else (start, xy - gram @ start)
        error = yy[target] - (xy + xr) @ start
        return solve_lasso_path(gram, LassoProblem(start, xr, error, self._penalty_factor, self._positive_mask), l1s)


def build_lasso_solution(
    objective: Objective, params: Params, mse: np.ndarray, duality_gaps: np.ndarray
) -> SolverResult:
    """A target has converged if its duality gap is within `Tolerance`. `mse` and `duality_gaps` are (targets,)."""
    moments = objective.moments.arrays
    value = mse + objective.penalty.value(params.coef).numpy(force=True)
    null_mse = moments.y_variance if objective.intercept else moments.y_variance + moments.y_mean**2
    converged = duality_gaps <= CONVERGED_GAP_RTOL * value + ROUNDING_GAP_RTOL * to_numpy(null_mse)
    # Huge coefficients of nearly collinear terms have larger rounding errors in the gap.
    if not objective.has_rows:  # the mean loss replaces the median loss of `Tolerance`
        converged |= duality_gaps <= mse * MAX_STANDARD_ERROR_DISTANCE**2 / objective.rows.row_count
    elif not converged.all():
        tolerance = Tolerance(objective).compute_tolerance(objective.value_and_grad(params))
        converged |= duality_gaps <= tolerance.numpy(force=True)
    return SolverResult(params, mse, converged, details={"duality_gap": max(0.0, float(duality_gaps.max()))})


def find_constant_runs(values: np.ndarray) -> list[slice]:
    """Return the slices of the first axis of `values` over which consecutive elements are equal."""
    boundaries = [0, *(np.unique((values[1:] != values[:-1]).nonzero()[0]) + 1).tolist(), len(values)]
    return [slice(start, stop) for start, stop in itertools.pairwise(boundaries)]
