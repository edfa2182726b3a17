"""The choice of exact solvers, moments and target batches, made from the job's size before the first pass."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchreg.data.rows import Rows
from torchreg.errors import ResourceLimitError
from torchreg.model.terms import Terms
from torchreg.objective.moments import count_dense_terms
from torchreg.objective.objective import Objective
from torchreg.runtime.devices import CPU, require_memory
from torchreg.solvers.base import PathSolver, split_targets
from torchreg.solvers.cholesky import CholeskySolver
from torchreg.solvers.conjugate_gradient import ConjugateGradientSolver
from torchreg.solvers.dual_ridge import DualRidgeSolver
from torchreg.solvers.fixed_effects.lasso import DemeanedLasso
from torchreg.solvers.fixed_effects.newton import DemeanedNewton, choose_newton_solver
from torchreg.solvers.fixed_effects.plan import FixedEffectsPlan
from torchreg.solvers.fixed_effects.schur_complement import SchurComplement
from torchreg.solvers.lasso.coordinate_descent import CoordinateDescentSolver
from torchreg.solvers.lasso.working_set import WorkingSetSolver
from torchreg.solvers.missing_targets import MissingTargetsSolver, SharedSolve, solve_shared_lasso, solve_shared_ridge

SMALL_GRAM_TERMS = 1000  # up to this many terms, the Gram matrix needs no memory check
MAX_GRAM_TERMS = 12_000
MAX_SHARED_LASSO_TERMS = 256  # with more, a batch has too few targets to be worth a pass
MAX_DUAL_ROWS = 12_000
MIN_CG_SIZE = 2000  # above this many rows and terms, hundreds of sparse passes cost less than one factorization
TARGET_BATCH_ELEMENTS = 2**21  # terms times targets, whose moments are computed in one pass
GPU_BATCH_MULTIPLIER = 16  # a GPU takes larger batches, because each batch repeats the factorizations


class SolverTask(NamedTuple):
    """What the options say about the objectives of a job."""

    is_least_squares: bool  # squared error and the identity link, for every curve that is tried
    is_smooth: bool  # no L1 penalty and no sign constraint
    has_fixed_l2: bool
    searches_degree: bool
    is_required: bool = False  # whether the job cannot fall back on SGD


@dataclass(frozen=True)
class SolverPlan:
    """The exact solver for each class of objective, or None where there is none.

    One job can need several: a search tries more than one curve, and may choose l1 = 0 from a list.
    """

    needs_full_moments: bool  # all products of pairs of terms, rather than only their squares
    target_batches: list[slice]  # the targets whose per-fold moments are in memory at the same time
    ridge_solver: type[PathSolver] | None = None  # for least squares with a smooth penalty, or none
    lasso_solver: type[PathSolver] | None = None  # for least squares with an L1 penalty or sign constraints
    general_solver: type[PathSolver] | None = None  # for any loss, link and penalty
    size_error: ResourceLimitError | None = None  # why no exact solver fits

    def create_solver(self, objective: Objective) -> PathSolver:
        solver_class = self.general_solver
        if objective.is_least_squares and objective.penalty.is_smooth:
            solver_class = self.ridge_solver
        elif objective.is_least_squares and objective.penalty.supports_coordinate_descent:
            solver_class = self.lasso_solver
        if solver_class is None:
            reason = f"No exact solver takes these options on {objective.terms.term_count:,} terms."
            raise ResourceLimitError(reason, "Use --solver sgd.")
        if not objective.has_missing_targets:
            return solver_class(objective)
        return MissingTargetsSolver(objective, self.create_solver, _choose_shared_solve(objective, solver_class))


def _choose_shared_solve(objective: Objective, solver: type[PathSolver]) -> SharedSolve | None:
    """Return the function that does the work of `solver` for many targets with missing cells at once, if any."""
    rows, term_count = objective.rows, objective.terms.term_count
    if solver is CoordinateDescentSolver and term_count <= MAX_SHARED_LASSO_TERMS:
        return solve_shared_lasso
    is_dense = 2 * count_dense_terms(rows, objective.terms) >= term_count
    return solve_shared_ridge if solver is CholeskySolver or (solver is DualRidgeSolver and is_dense) else None


def plan_solver(terms: Terms, rows: Rows, task: SolverTask | None) -> SolverPlan:
    """Plan the exact solve of `terms` on `rows`, without reading them. `task` is None if only SGD runs.

    If no exact solver fits, raises ResourceLimitError when `task.is_required`, and otherwise sets `size_error`.
    """
    all_targets = [slice(0, rows.store.target_count)]
    if task is None:
        return SolverPlan(False, all_targets)
    fixed_effects = FixedEffectsPlan.from_terms(terms)
    try:
        needs_full_moments = _needs_full_moments(terms, rows, task, fixed_effects)
    except ResourceLimitError as error:
        if task.is_required:
            raise
        return SolverPlan(False, all_targets, size_error=error.with_traceback(None))

    ridge_solver: type[PathSolver] | None = None
    if fixed_effects:
        ridge_solver = SchurComplement
    elif needs_full_moments:
        ridge_solver = CholeskySolver
    elif _prefers_conjugate_gradient(terms, rows):
        ridge_solver = ConjugateGradientSolver
    elif rows.row_count <= min(MAX_DUAL_ROWS, terms.term_count):
        ridge_solver = DualRidgeSolver
    if needs_full_moments:
        newton_solver = choose_newton_solver(fixed_effects, task.is_smooth)
        return SolverPlan(True, _plan_target_batches(terms, rows), ridge_solver, CoordinateDescentSolver, newton_solver)
    # Without the products of terms, moments are small, and one batch lets all targets share each factorization.
    lasso_solver = DemeanedLasso if fixed_effects and fixed_effects.is_all_absorbed else WorkingSetSolver
    general_solver = DemeanedNewton if fixed_effects and fixed_effects.suits_newton_steps(task.is_smooth) else None
    return SolverPlan(False, all_targets, ridge_solver, lasso_solver, general_solver)


def _needs_full_moments(terms: Terms, rows: Rows, task: SolverTask, fixed_effects: FixedEffectsPlan | None) -> bool:
    """Decide whether to solve from the Gram matrix. Raises ResourceLimitError if the chosen method does not fit."""
    term_count, row_count = terms.term_count, rows.row_count
    job = f"An exact solve of {term_count:,} terms on {row_count:,} rows"
    hint = "Use --solver sgd, or fewer terms."

    def require_bytes(byte_count: int, device: torch.device = CPU) -> None:
        rows.processes.run_with_error_broadcast(lambda: require_memory(byte_count, job, hint, device))

    is_ridge = task.is_least_squares and task.is_smooth
    is_small = term_count <= SMALL_GRAM_TERMS
    if fixed_effects:
        # Even a small lasso demeans: coordinate descent leaves an arbitrary constant in the effects of each category,
        # which changes the held-out error of the levels that a fold lacks.
        can_demean = fixed_effects.is_all_absorbed
        if not task.is_least_squares:
            can_demean = fixed_effects.suits_newton_steps(task.is_smooth) and not is_small
        if is_ridge or can_demean:
            require_bytes(fixed_effects.estimate_memory_bytes(rows.store.target_count))
            return False
    if is_small:
        prefers_dual = is_ridge and term_count > max(100, 2 * row_count)
        return task.searches_degree or not prefers_dual
    is_sparse_ridge = is_ridge and _prefers_conjugate_gradient(terms, rows)
    if is_sparse_ridge and task.has_fixed_l2:
        return False
    if term_count <= MAX_GRAM_TERMS and (term_count <= row_count or not task.is_least_squares or task.searches_degree):
        gram_bytes = 8 * term_count**2
        require_bytes(gram_bytes * (6 + len(rows.parts) * (2 + 2 * torch.get_num_threads())))
        if rows.device.type == "cuda":  # for each part: its total, one block's products, and their sum
            require_bytes(gram_bytes * 3 * len(rows.parts), rows.device)
        return True
    needs_dual = is_ridge and not is_sparse_ridge
    if not task.is_least_squares or (needs_dual and row_count > MAX_DUAL_ROWS):
        raise ResourceLimitError(f"{job} needs a matrix with more than {MAX_GRAM_TERMS:,} rows and columns.", hint)
    if needs_dual:
        expanded_term_count = terms.dense_term_count if terms.degree > 1 else 0
        design_size = row_count * max(expanded_term_count, rows.store.bytes_per_row // 8)
        require_bytes(8 * (6 * row_count**2 + 3 * design_size), rows.device)
    return False


def _prefers_conjugate_gradient(terms: Terms, rows: Rows) -> bool:
    is_sparse = rows.store.bytes_per_row < terms.term_count
    return is_sparse and min(terms.term_count, rows.row_count) > MIN_CG_SIZE


def _plan_target_batches(terms: Terms, rows: Rows) -> list[slice]:
    element_count = TARGET_BATCH_ELEMENTS * (GPU_BATCH_MULTIPLIER if rows.device.type == "cuda" else 1)
    # Each batch recomputes the Gram matrix, so it has at least as many targets as terms.
    return split_targets(rows.store.target_count, max(element_count // terms.term_count, terms.term_count))
