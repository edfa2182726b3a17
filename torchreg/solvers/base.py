"""The solver interfaces, their results, and the loop over batches of targets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from torchreg.data.rows import Rows
from torchreg.linalg.dispatch import NativeArray, to_numpy
from torchreg.model.params import Params
from torchreg.objective.moments import Moments
from torchreg.objective.objective import Objective

INFINITE_L1 = 1e200  # an L1 penalty that keeps every penalized coefficient at zero


@dataclass(frozen=True)
class LeastSquaresFit:
    """An unpenalized least-squares fit and its factorization, downloaded to the host for inference."""

    params: Params
    mse: np.ndarray  # (targets,)
    rank: int  # of the design matrix, including the intercept
    basis: Params  # linear functions whose values on the rows are orthonormal under the row weights
    coordinates: np.ndarray  # (targets, functions): the fit in `basis`
    constant_coordinates: np.ndarray | None  # the constant function 1 in `basis`, or None if it is outside the span
    null_space: Params  # linear functions that are 0 on every row
    # (1 + terms,), intercept first: the coefficients whose standard errors `basis` determines. None means all.
    standard_error_mask: np.ndarray | None = None


@dataclass(frozen=True)
class SolverResult:
    params: Params  # one fit per target
    loss: np.ndarray  # (targets,): the objective J without the penalty
    converged: np.ndarray  # (targets,)
    details: dict[str, Any] = field(default_factory=dict)  # solver diagnostics, saved in result.json
    least_squares_fit: LeastSquaresFit | None = None  # if solving produced it
    # After a penalized solve: computes the unpenalized fit from the solver's cached work.
    fit_least_squares: Callable[[], LeastSquaresFit] | None = None

    def compute_objective_value(self, objective: Objective) -> np.ndarray:
        """Return J, the loss plus the penalty, for each target."""
        if objective.penalty.is_zero:
            return self.loss
        return self.loss + objective.compute_penalty(self.params).numpy(force=True)


@dataclass(frozen=True)
class HeldOutData:
    """The rows on which a path is scored, and their full moments if those are known."""

    rows: Rows
    moments: Moments | None = None


class Solver(ABC):
    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    @abstractmethod
    def solve(self) -> SolverResult:
        """Minimize the objective for each target."""


class PathSolver(Solver):
    """A solver that can also compute a regularization path."""

    grid_size = 100  # the default number of penalties in a search
    min_l1_ratio = 1e-4  # the end of a default L1 grid, relative to `compute_max_l1s()`
    stops_early = False  # whether a path is so expensive that a search should stop once the held-out error rises
    parallelizes_folds = False  # whether folds gain from one thread each. Passes over rows already use all cores
    batches_targets = False  # whether a lasso path takes several targets, and penalties of shape (pairs, targets)

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        # Work that does not depend on the targets. A search shares it among the solvers of a fold's target batches.
        self.factorization_cache: dict[str, Any] = {}

    @abstractmethod
    def compute_path(self, l1s: np.ndarray, l2s: np.ndarray) -> Iterator[Params]:
        """Yield the fits at each pair (l1s[i], l2s[i]), in order.

        An item holds one or more pairs, with the fits of all targets for each pair in turn.
        """

    def compute_path_errors(self, l1s: np.ndarray, l2s: np.ndarray, held_out: HeldOutData) -> Iterator[NativeArray]:
        """Yield the mean loss of the path's fits on `held_out`, as consecutive arrays of shape (pairs, targets)."""
        return score_path(self.objective, self.compute_path(l1s, l2s), held_out.rows)

    def create_fold_solver(self, objective: Objective) -> "PathSolver":
        """Return a solver of the same kind for `objective`, which has a subset of this solver's rows."""
        return type(self)(objective)

    def compute_max_l1s(self) -> np.ndarray:
        """Return the smallest L1 penalty (targets,) that keeps all penalized coefficients at zero."""
        penalty = self.objective.penalty.with_strength(0, 0)
        return to_numpy(penalty.alpha_max(self._compute_null_gradient())) * (1 + 1e-12)

    def _compute_null_gradient(self) -> Tensor:
        """Return the loss gradient (targets, terms) at the fit of only the unpenalized coefficients."""
        params = next(self.compute_path(np.array([INFINITE_L1]), np.zeros(1)))
        return self.objective.with_strength(0, 0).value_and_grad(params).gradient.coef


def score_path(objective: Objective, path: Iterator[Params], rows: Rows) -> Iterator[np.ndarray]:
    """Yield the mean loss on `rows` of each fit in `path`, as consecutive arrays of shape (pairs, targets)."""
    rows, target_count = rows.cache_rows(), objective.target_count
    for params in path:
        for fits in split_targets(len(params), target_count) if target_count > 1 else [slice(None)]:
            yield objective.compute_mean_loss(params[fits], rows).reshape(-1, target_count)


def split_targets(target_count: int, batch_size: int) -> list[slice]:
    """Return consecutive slices of at most `batch_size` targets."""
    return [slice(start, start + batch_size) for start in range(0, target_count, batch_size)]


def solve_in_batches(objective: Objective, batch_size: int, solve: Callable[[Objective], SolverResult]) -> SolverResult:
    """Call `solve` on each batch of targets and concatenate the results. Each detail is the maximum over batches."""
    results = [solve(objective.select_targets(batch)) for batch in split_targets(objective.target_count, batch_size)]
    return SolverResult(
        params=Params.cat([result.params for result in results]),
        loss=np.concatenate([result.loss for result in results]),
        converged=np.concatenate([result.converged for result in results]),
        details={key: max(result.details[key] for result in results) for key in results[0].details},
    )
