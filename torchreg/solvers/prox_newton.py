"""Any loss, link and penalty, by proximal Gauss-Newton steps. Each Hessian is one weighted pass of moments.

J is the objective's value. A `relative_gap` is a fraction of J without its outliers.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from torchreg.linalg.factorization import HESSIAN_EIGENVALUE_RTOL, decompose_psd
from torchreg.model.links import IDENTITY, Linearized
from torchreg.model.params import Params
from torchreg.objective.curvature import DenseCurvature
from torchreg.objective.datafit import MAX_BATCHED_JACOBIAN_ELEMENTS, Batch, Datafit
from torchreg.objective.host_objective import HostObjective
from torchreg.objective.losses import Smoothed
from torchreg.objective.newton import SMOOTHING_REDUCTION, Evaluate, NewtonStep, is_small_sample, take_newton_step
from torchreg.objective.objective import Evaluation, Objective
from torchreg.objective.tolerance import Tolerance
from torchreg.runtime.devices import CPU
from torchreg.solvers.base import INFINITE_L1, PathSolver, SolverResult, solve_in_batches
from torchreg.solvers.normal_equations import build_normal_equations

MAX_STEPS = 500
MAX_PATH_STEPS = 60
# After this many steps, an approximate fit of a link's parameter stops at the first step with a smaller relative gain.
MIN_STEPS_BEFORE_STALL = 12
MIN_RELATIVE_GAIN = 1e-3
MAX_HOST_TERMS = 200  # up to this many, the host computes the steps from a GPU's Hessians
WARM_UP_ROWS = 5000
WARM_UP_GAP = 1e-3
MIN_WARM_UP_ELEMENTS = {"cpu": 0, "cuda": 2**27}  # rows times terms, below which a sample's pass is hardly faster
SMOOTH_GAP = 1e-16
NONSMOOTH_GAP = 2e-7
PATH_GAP = 1e-4
FINAL_STEP_GAIN = 2  # a step that decreases J by at most this many smoothing gaps is the last at its smoothing
TAIL_CUTOFF = 30  # in half-widths of a smoothed loss's parabola. Rows beyond it are omitted from the Hessian
DAMPING = 1e-9  # the minimum row curvature relative to the parabola's, for directions that only distant rows support


class ProxNewton(PathSolver):
    """Requires the full moments."""

    grid_size = 25  # each point costs several passes
    uses_warm_up = True  # whether the first steps use a sample of the rows
    nonsmooth_gap = NONSMOOTH_GAP

    def __init__(self, objective: Objective) -> None:
        super().__init__(replace(objective, rows=objective.rows.cache_rows()))
        self._batch_size = self._choose_batch_size()
        self.stops_early = self._batch_size < self.grid_size
        uses_host = type(self) is ProxNewton and objective.terms.term_count <= MAX_HOST_TERMS  # a dense Hessian
        self._step_device = CPU if uses_host else objective.rows.device

    def solve(self, relative_gap: float | None = None) -> SolverResult:
        """A `relative_gap` requests an approximate solution."""
        objective = self.objective
        if objective.target_count > self._batch_size:
            return solve_in_batches(objective, self._batch_size, lambda batch: type(self)(batch).solve(relative_gap))
        tolerance = Tolerance(step_objective := self._to_step_device(objective))
        params = (objective.initial_params or objective.fit_null_model()).to(self._step_device)
        smoothing = tolerance.compute_initial_smoothing(params)
        rows, term_count = objective.rows, objective.terms.term_count
        is_large = rows.row_count * term_count >= MIN_WARM_UP_ELEMENTS[rows.device.type]
        needs_warm_up = self.uses_warm_up and objective.initial_params is None and is_large
        if needs_warm_up and rows.row_count > 5 * WARM_UP_ROWS + 100 * term_count:
            sample = self._to_step_device(objective.with_row_sample(WARM_UP_ROWS + 20 * term_count))
            evaluation, _ = self._minimize(sample, params, smoothing, WARM_UP_GAP)
            params, smoothing = evaluation.params, evaluation.smoothing
        gap = relative_gap or (SMOOTH_GAP if objective.loss.is_smooth else self.nonsmooth_gap)
        evaluation, bound = self._minimize(step_objective, params, smoothing, gap, MAX_STEPS)
        converged = bound <= tolerance.compute_tolerance(evaluation)
        gaps = tolerance.compute_relative_gap(bound, evaluation.value, evaluation.params)
        loss, details = evaluation.loss.numpy(force=True), {"estimated_gap": float(gaps.max())}
        return SolverResult(evaluation.params.to(rows.device), loss, converged.numpy(force=True), details=details)

    def compute_path(self, l1s: np.ndarray, l2s: np.ndarray) -> Iterator[Params]:
        params, initial_smoothing = self._compute_null_start()
        smoothing = initial_smoothing
        for start in range(0, len(l1s), self._batch_size):
            points = slice(start, start + self._batch_size)
            repeat_indices = [0] * len(l1s[points])
            smoothing = initial_smoothing if len(repeat_indices) > 1 else smoothing
            objective = self._to_step_device(self.objective.with_strength(l1s[points], l2s[points]))
            evaluation, _ = self._minimize(objective, params[repeat_indices], smoothing[repeat_indices], PATH_GAP)
            params = evaluation.params[-1:]
            smoothing = torch.minimum(SMOOTHING_REDUCTION * evaluation.smoothing[-1:], initial_smoothing)
            yield evaluation.params.to(objective.rows.device)

    def _compute_null_gradient(self) -> Tensor:
        objective = self._to_step_device(self.objective.with_strength(INFINITE_L1, 0))
        evaluation, _ = self._minimize(objective, *self._compute_null_start(), PATH_GAP)
        return evaluation.gradient.coef.to(objective.rows.device)

    def _compute_null_start(self) -> tuple[Params, Tensor]:
        """Return the null model and its initial smoothing, on `_step_device`."""
        params = self.objective.fit_null_model().to(self._step_device)
        return params, Tolerance(self._to_step_device(self.objective)).compute_initial_smoothing(params)

    def _minimize(
        self,
        objective: Objective,
        start: Params,
        smoothing: Tensor,
        relative_gap: float,
        max_steps: int = MAX_PATH_STEPS,
    ) -> tuple[Evaluation, Tensor]:
        """Take Newton steps from `start` and `smoothing` (fits, 1), until J - min J is within `relative_gap`.

        Return the last evaluation, and a bound (fits,) on J - min J. Arguments and results are on `_step_device`.
        """
        tolerance = Tolerance(objective, relative_gap if relative_gap > NONSMOOTH_GAP else None)
        # Under a large penalty a logistic curve has no minimum: its upper asymptote diverges while J is nearly flat.
        may_stall = relative_gap >= PATH_GAP and objective.link.is_fitted
        checks_masking = tolerance.tol is None and not objective.loss.is_smooth and is_small_sample(objective)
        evaluate = partial(self._evaluate, objective)
        evaluation = evaluate(start, smoothing)
        stalled = torch.zeros_like(evaluation.value, dtype=torch.bool)
        for step_count in range(max_steps + 1):
            step = self._compute_step(objective, evaluation)
            bound = step.compute_suboptimality_bound(objective, evaluation)
            max_bound = tolerance.compute_tight_tolerance(evaluation, relative_gap)
            active = bound > max_bound
            if checks_masking and not active.all():
                active |= step.estimate_masked_decrease(tolerance, evaluation) > tolerance.compute_tolerance(evaluation)
            if step_count == max_steps or not (active := active & ~stalled).any():
                break
            previous = evaluation
            if trial := _step_and_reduce_smoothing(objective, previous, step, max_bound, evaluate):
                evaluation = trial
                continue
            evaluation, newly_stalled = take_newton_step(tolerance, previous, step, active, evaluate, max_bound / 2)
            stalled |= newly_stalled
            if may_stall and step_count >= MIN_STEPS_BEFORE_STALL:
                min_gain = MIN_RELATIVE_GAIN * tolerance.compute_robust_value(evaluation)
                has_same_smoothing = (evaluation.smoothing == previous.smoothing)[:, 0]
                stalled |= (previous.value - evaluation.value < min_gain) & has_same_smoothing
        return evaluation, bound

    def _to_step_device(self, objective: Objective) -> Objective:
        return objective if self._step_device == objective.rows.device else HostObjective(objective)

    def _choose_batch_size(self) -> int:
        """Return the number of fits to solve together. On few rows, call overhead costs more than the arithmetic."""
        jacobian_size = self.objective.rows.row_count * (self.objective.terms.term_count + 2)
        return max(1, MAX_BATCHED_JACOBIAN_ELEMENTS // 8 // jacobian_size)

    def _evaluate(self, objective: Objective, params: Params, smoothing: Tensor) -> Evaluation:
        return objective.value_and_grad(params, smoothing, _compute_truncated_curvatures)

    def _compute_step(self, objective: Objective, evaluation: Evaluation) -> NewtonStep:
        hessian, loss = evaluation.hessian, objective.loss.smoothed(evaluation.smoothing)
        assert hessian is not None
        if isinstance(loss, Smoothed) and objective.link == IDENTITY:
            hessian = hessian + (DAMPING / loss.smoothing)[..., None] * self._gram
            # Otherwise nearly collinear terms would count as null directions, and hide the slope along them.
            trace = hessian.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
            hessian = hessian + 5 * HESSIAN_EIGENVALUE_RTOL * trace * self._range_projection
        curvature = DenseCurvature.from_hessian(hessian, objective.penalty, objective.free_mask)
        return NewtonStep.from_curvature(objective, evaluation, curvature)

    @cached_property
    def _gram(self) -> Tensor:
        """The (terms + 1, terms + 1) Gram matrix of the standardized terms and the intercept."""
        xx = build_normal_equations(self.objective).xx.to(self._step_device)
        return torch.block_diag(xx, xx.new_ones((1, 1)))

    @cached_property
    def _range_projection(self) -> Tensor:
        """The orthogonal projection on the column space of `_gram`."""
        eigenvectors = decompose_psd(self._gram, HESSIAN_EIGENVALUE_RTOL).eigenvectors
        return eigenvectors @ eigenvectors.T


def _step_and_reduce_smoothing(
    objective: Objective, evaluation: Evaluation, step: NewtonStep, max_bound: Tensor, evaluate: Evaluate
) -> Evaluation | None:
    """If a single fit's `step` is its last at this smoothing, save a pass by evaluating its end with less smoothing.

    Return that evaluation, or None if this does not apply or J does not decrease. `max_bound` (fits,) is the tolerance
    on J - min J.
    """
    if len(max_bound) > 1 or not objective.penalty.is_smooth or step.needs_less_smoothing(evaluation):
        return None
    if evaluation.smoothing_gap <= max_bound or step.decrease > FINAL_STEP_GAIN * evaluation.smoothing_gap:
        return None
    params = evaluation.params + step.direction * objective.line_search(evaluation, step.direction)
    trial = evaluate(params, evaluation.smoothing / SMOOTHING_REDUCTION)
    return trial if trial.value < evaluation.value else None


def _compute_truncated_curvatures(datafit: Datafit, batch: Batch, linearized: Linearized) -> Tensor:
    """Return the row curvatures, with 0 beyond `TAIL_CUTOFF` so that the Hessian's pass skips those rows."""
    if isinstance(datafit.loss, Smoothed) and datafit.link == IDENTITY:
        datafit = datafit._replace(loss=replace(datafit.loss, tail_cutoff=TAIL_CUTOFF))
    return datafit.compute_row_curvatures(batch, linearized)
