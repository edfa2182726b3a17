"""Least squares and ridge on many sparse terms and rows, by conjugate gradients. Each iteration is one pass."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch.nn.functional import pad

from torchreg.model.params import Params
from torchreg.objective.curvature import LowRankCurvature
from torchreg.objective.newton_cg import solve_newton_cg
from torchreg.objective.objective import Objective
from torchreg.objective.tolerance import Tolerance
from torchreg.solvers.base import PathSolver, SolverResult

MAX_PASSES = 5000
MAX_RESTARTS = 3  # each starts from the true gradient, from which the CG recurrence drifts
SOLVE_RTOL = 1e-20  # the remaining decrease at which a solve stops, relative to J
PATH_RTOL = 1e-4  # the same for a point of a path


class ConjugateGradientSolver(PathSolver):
    grid_size = 25
    stops_early = True

    def __init__(self, objective: Objective) -> None:
        rows = objective.rows  # a resident `SparseMatrix` caches the selected rows itself
        super().__init__(objective if rows.is_resident else replace(objective, rows=rows.cache_rows()))

    def solve(self) -> SolverResult:
        return _minimize_objective(self.objective, self.objective.initial_params or self.objective.fit_null_model())

    def compute_path(self, l1s: np.ndarray, l2s: np.ndarray) -> Iterator[Params]:
        params = self.objective.fit_null_model()
        for l2 in l2s:
            params = _minimize_objective(self.objective.with_strength(0, l2), params, PATH_RTOL).params
            yield params


def _minimize_objective(objective: Objective, start: Params, rtol: float | None = None) -> SolverResult:
    """Run restarted CG from `start`: to full precision, or until the suboptimality relative to J is below `rtol`."""
    tolerance = Tolerance(objective, rtol)
    evaluation = objective.value_and_grad(start)
    coordinate_rtol = 1.0 if rtol else SOLVE_RTOL
    # The Jacobi preconditioner: the MSE's second derivative in each standardized coefficient is 2.
    curvature = LowRankCurvature.from_diagonal(2 + pad(objective.penalty.ridge, (0, 1)))
    for _ in range(MAX_RESTARTS):
        max_gap = tolerance.compute_tolerance(evaluation)
        step = solve_newton_cg(
            objective, evaluation, curvature, max_gap / 4, MAX_PASSES, coordinate_rtol * evaluation.value
        )
        evaluation = objective.value_and_grad(evaluation.params + step.direction)
        converged = step.decrease + step.remaining_decrease_bound <= max_gap
        if converged.all():
            break
        coordinate_rtol = 1.0
    return SolverResult(evaluation.params, evaluation.loss.numpy(force=True), converged.numpy(force=True))
