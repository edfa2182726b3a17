"""The lasso with too many terms for a full Gram matrix: coordinate descent on working sets, as in Blitz and celer."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from torchreg.errors import ResourceLimitError
from torchreg.linalg.dispatch import NativeArray, convert_like, get_namespace, to_native, to_numpy, to_tensor
from torchreg.linalg.top_k import find_largest_indices
from torchreg.model.params import Params
from torchreg.objective.objective import Objective
from torchreg.runtime.devices import require_memory
from torchreg.solvers.base import HeldOutData, PathSolver, SolverResult, solve_in_batches
from torchreg.solvers.lasso.column_products import ColumnProducts, SparseCoef
from torchreg.solvers.lasso.gram_lasso import build_lasso_solution, find_constant_runs

if TYPE_CHECKING:
    from torchreg.linalg.lasso_kernel import LassoPath

MAX_ROUND_PENALTIES = 16  # solved on one working set, and then checked in one pass
LOOKAHEAD = 4  # a round attempts this many more penalties than the previous round solved
WARM_STARTS_PER_DECADE = 3  # penalties between the largest useful l1 and the first requested one
MAX_NONZERO = 5000  # coefficients, for a solve on the Gram matrix
FOLD_NONZERO_FRACTION = 0.7  # a fold's limit is lower, so that the final fit stays within it at the selected penalty
MIN_CANDIDATES = 400  # terms with a zero coefficient that are added to a working set
MAX_CANDIDATES = 2000
MAX_SPARSE_GRAM_TERMS = 500  # larger working sets first try sweeps over the sparse columns
SPARSE_GAP_RTOL = 1e-10  # the relative duality gap at which those sweeps stop
FOLD_SPARSE_GAP_RTOL = 1e-6
ZERO_MSE_RTOL = 1e-18  # an MSE below this fraction of the null model's is a rounding error, which no term can reduce
TOO_LARGE_HINT = "Raise --l1, or use --solver sgd."


class _Iterate(NamedTuple):
    coef: SparseCoef  # one fit, on its support
    xr: NativeArray  # (terms,): the mean product of each term with the residual
    mse: float
    priority: NativeArray  # (terms,): higher for a term that is likely to enter the support sooner


class _Round(NamedTuple):
    """The result of one working set for a sequence of penalties."""

    coef: SparseCoef  # the leading solutions that are optimal over all terms
    duality_gap: np.ndarray  # (solved penalties,)
    iterate: _Iterate  # the first solution that is not optimal, or the last one


class WorkingSetSolver(PathSolver):
    """Solves on a subset of the terms, and accepts a solution once a pass confirms the KKT conditions of the rest."""

    min_l1_ratio = 1e-2
    stops_early = True

    def __init__(self, objective: Objective, parent_products: ColumnProducts | None = None) -> None:
        super().__init__(objective)
        self._factor = objective.penalty.penalty_factor
        self._positive_mask = objective.penalty.positive_mask
        self._device_factor = to_native(objective.to_tensor(self._factor))
        self._products = ColumnProducts(objective, parent_products)
        self._is_fold = False
        self.parallelizes_folds = self._products.caches_rows

    def solve(self) -> SolverResult:
        objective = self.objective
        if objective.target_count > 1:
            return solve_in_batches(objective, 1, lambda batch: WorkingSetSolver(batch).solve())
        l1s, (l2,) = objective.strengths
        if objective.initial_params is None:
            start = self._compute_warm_start(l1s[0], l2)
        else:
            coef = SparseCoef(np.arange(len(self._factor)), to_numpy(objective.initial_params.coef))
            start = self._make_iterate(coef.drop_zero_terms())
        *_, result = self._iter_rounds(start, l1s, l2)
        params = self._products.to_params(result.coef)
        return build_lasso_solution(objective, params, np.array([result.iterate.mse]), result.duality_gap)

    def compute_path(self, l1s: np.ndarray, l2s: np.ndarray) -> Iterator[Params]:
        return map(self._products.to_params, self._iter_path(l1s, l2s))

    def _iter_path(self, l1s: np.ndarray, l2s: np.ndarray) -> Iterator[SparseCoef]:
        iterate = self._origin
        for run in find_constant_runs(l2s):
            if run.start == 0 or l1s[run.start] != l1s[run.start - 1]:
                iterate = self._compute_warm_start(l1s[run.start], l2s[run.start])
            for result in self._iter_rounds(iterate, l1s[run], l2s[run.start]):
                yield result.coef
            iterate = result.iterate

    def compute_path_errors(self, l1s: np.ndarray, l2s: np.ndarray, held_out: HeldOutData) -> Iterator[np.ndarray]:
        self._is_fold = True
        if not self._products.shares_rows:
            return super().compute_path_errors(l1s, l2s, held_out)
        return (self._products.compute_held_out_mse(coef, held_out.rows)[:, None] for coef in self._iter_path(l1s, l2s))

    def create_fold_solver(self, objective: Objective) -> "WorkingSetSolver":
        return WorkingSetSolver(objective, self._products)

    def _compute_null_gradient(self) -> Tensor:
        if self._factor.all():
            return to_tensor(-2 * self._origin.xr[None])
        return super()._compute_null_gradient()

    @cached_property
    def _origin(self) -> _Iterate:
        """The iterate at zero coefficients."""
        return self._make_iterate(SparseCoef(np.zeros(0, int), np.zeros((1, 0))))

    def _make_iterate(self, coef: SparseCoef) -> _Iterate:
        """Evaluate the one fit `coef` in one pass."""
        (xr,), (mse,), _ = self._products.compute_residual_products(coef)
        return _Iterate(coef, xr, mse, self._compute_kkt_scores(xr))

    def _compute_warm_start(self, l1: float, l2: float) -> _Iterate:
        """Run one round, which need not converge, at each of a decreasing sequence of penalties above `l1`."""
        iterate = self._origin
        max_l1 = 2 * float(self._divide_by_factor(iterate.priority, 0.0).max())
        if 0 < l1 < max_l1:
            point_count = 2 + int(WARM_STARTS_PER_DECADE * np.log10(max_l1 / l1))
            for larger_l1 in np.geomspace(max_l1, l1, point_count)[1:-1]:
                iterate = self._run_round(iterate, np.array([larger_l1]), l2).iterate
        return iterate

    def _iter_rounds(self, iterate: _Iterate, l1s: np.ndarray, l2: float) -> Iterator[_Round]:
        """Run rounds until all `l1s` are solved, and yield those that solved at least one."""
        solved_count = MAX_ROUND_PENALTIES
        while len(l1s):
            attempted_l1s = l1s[: min(MAX_ROUND_PENALTIES, solved_count + LOOKAHEAD)]
            result = self._run_round(iterate, attempted_l1s, l2, allow_float32=solved_count > 0 and len(l1s) > 1)
            solved_count = len(result.duality_gap)
            iterate, l1s = result.iterate, l1s[solved_count:]
            if solved_count:
                yield result

    def _run_round(self, iterate: _Iterate, l1s: np.ndarray, l2: float, allow_float32: bool = False) -> _Round:
        """Solve `l1s` on one working set from `iterate`, and check the other terms' KKT conditions in one pass."""
        working_set = self._select_working_set(iterate)
        path = self._solve_on_working_set(iterate, working_set, l1s, l2)
        xrs, mses, rounding = self._products.compute_residual_products(
            SparseCoef(working_set, path.coef), allow_float32
        )
        scores, xp = self._compute_kkt_scores(xrs), get_namespace(xrs)
        is_exact = (l1s + l2 == 0) & (mses <= ZERO_MSE_RTOL * self._origin.mse)
        slopes, roots = convert_like(np.array([l1s * (1 + 1e-9) / 2, np.sqrt(mses)])[..., None], xrs)
        # Subtract the float32 error bound `rounding` from the KKT threshold, so that no violation is missed.
        violations = scores > slopes * self._device_factor + (1e-14 - rounding) * roots
        to_tensor(violations).index_fill_(1, self.objective.to_tensor(working_set), False)
        solved_count = int(np.append(to_numpy(violations.any(1)) & ~is_exact, True).argmax())
        # The first failed solution is the best start for the next round, and its violating terms get top priority.
        index = min(solved_count, len(l1s) - 1)
        priority = scores[index] + xp.amax(scores[index:], 0)
        priority += priority.max() * violations[index]
        start = SparseCoef(working_set, path.coef[index, None]).drop_zero_terms()
        next_iterate = _Iterate(start, xrs[index], mses[index], priority)
        return _Round(SparseCoef(working_set, path.coef[:solved_count]), path.duality_gap[:solved_count], next_iterate)

    def _select_working_set(self, iterate: _Iterate) -> np.ndarray:
        """Return the ascending indices of the support, the unpenalized terms and the candidates of highest priority."""
        priority = self._divide_by_factor(iterate.priority, np.inf)
        to_tensor(priority).index_fill_(0, self.objective.to_tensor(iterate.coef.term_indices), np.inf)
        required_count = int((priority == np.inf).sum())
        candidate_count = max(required_count, MIN_CANDIDATES)
        if not self._products.has_sparse_columns:
            candidate_count = min(candidate_count, MAX_CANDIDATES)
        return find_largest_indices(priority, min(len(priority), required_count + candidate_count))

    @np.errstate(all="ignore")
    def _divide_by_factor(self, scores: NativeArray, unpenalized_value: float) -> NativeArray:
        return get_namespace(scores).where(self._device_factor > 0, scores / self._device_factor, unpenalized_value)

    def _solve_on_working_set(
        self, iterate: _Iterate, working_set: np.ndarray, l1s: np.ndarray, l2: float
    ) -> "LassoPath":
        """Return the solutions for `l1s`, with one column for each term index in `working_set`."""
        from torchreg.linalg.lasso_kernel import LassoProblem, solve_lasso_path
        from torchreg.linalg.sparse_lasso_kernel import solve_sparse_lasso_path

        factor, start = self._factor[working_set], np.zeros(len(working_set))
        start[np.searchsorted(working_set, iterate.coef.term_indices)] = iterate.coef.values[0]
        ridge = l2 * factor**2
        xr = to_numpy(iterate.xr[convert_like(working_set, iterate.xr)]) - ridge * start
        problem = LassoProblem(start, xr, iterate.mse + ridge @ start**2, factor, self._positive_mask[working_set])
        if self._products.has_sparse_columns and len(working_set) > MAX_SPARSE_GRAM_TERMS:
            columns, means = self._products.get_sparse_columns(working_set)
            gap_rtol = FOLD_SPARSE_GAP_RTOL if self._is_fold else SPARSE_GAP_RTOL
            if path := solve_sparse_lasso_path(columns, means, ridge, problem, l1s, gap_rtol):
                return path
        nonzero_count = np.count_nonzero((start != 0) | (factor == 0))
        limit = int(MAX_NONZERO * (FOLD_NONZERO_FRACTION if self._is_fold else 1))
        if nonzero_count > limit:
            message = f"The lasso keeps over {limit:,} terms, too many to solve exactly."
            raise ResourceLimitError(message, TOO_LARGE_HINT)
        task = f"An exact lasso that keeps {nonzero_count:,} terms"
        self.objective.rows.processes.run_with_error_broadcast(
            lambda: require_memory(40 * len(working_set) ** 2, task, TOO_LARGE_HINT)
        )
        gram, exact_xr = self._products.compute_gram(working_set, start)  # `iterate.xr` may come from float32
        np.fill_diagonal(gram, gram.diagonal() + ridge)
        return solve_lasso_path(gram, problem._replace(xr=exact_xr - ridge * start), l1s)

    def _compute_kkt_scores(self, xr: NativeArray) -> NativeArray:
        """Return |xr|, or xr for non-negative terms. A zero coefficient is optimal if this is <= l1 * factor / 2."""
        if not self._positive_mask.any():
            return abs(xr)
        return get_namespace(xr).where(convert_like(self._positive_mask, xr), xr, abs(xr))
