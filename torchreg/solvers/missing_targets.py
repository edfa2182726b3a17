"""The exact solver for targets with missing cells, which gives each target the fit of its observed rows."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchreg.data.blocks import Block
from torchreg.linalg.conjugate_gradient import CGResult, solve_cg
from torchreg.linalg.dispatch import to_numpy
from torchreg.linalg.factorization import PSEUDO_INVERSE_RTOL, decompose_psd
from torchreg.linalg.products import matmul
from torchreg.model.params import Params
from torchreg.objective.missing_targets import MissingCells, ObservedScaler, compute_missing_grams, make_cell_reducer
from torchreg.objective.objective import Objective
from torchreg.objective.target_groups import iter_target_groups
from torchreg.solvers.base import PathSolver, SolverResult, solve_in_batches
from torchreg.solvers.lasso.gram_lasso import CONVERGED_GAP_RTOL, ROUNDING_GAP_RTOL, GramLasso
from torchreg.solvers.normal_equations import build_normal_equations, is_mse_accurate

MAX_SHARED_MISSING_FRACTION = 0.25  # of a target's weight, for a shared solve
MIN_SHARED_SCALE_RATIO = 0.01  # a term's scale on a target's observed rows, over its scale on all rows
MAX_SHARED_CONDITION = 1e6  # without a penalty. Beyond it, only a refined solve of each group is accurate
MAX_PENALIZED_CONDITION = 1e9
MAX_CG_ITERATIONS = 100
MAX_GRAM_ELEMENTS = 2**22  # of a batch of targets in `solve_shared_lasso`
RESIDUAL_RTOL = 1e-10
COEF_RTOL = 1e-8  # for the relative residual times the condition number
PROBE_ATOL = 1e-4  # about the probability that a random right-hand side misses a singular system

type SharedSolve = Callable[[Objective, dict[str, Any]], SolverResult]  # takes the `factorization_cache`


class MissingTargetsSolver(PathSolver):
    """Solves each group of targets with `create_solver`, except for the targets for which `solve_shared` converges."""

    def __init__(
        self,
        objective: Objective,
        create_solver: Callable[[Objective], PathSolver],
        solve_shared: SharedSolve | None,
    ) -> None:
        super().__init__(objective)
        self._create_solver = create_solver
        self._solve_shared = solve_shared

    def solve(self) -> SolverResult:
        objective = self.objective
        if self._solve_shared:
            result = self._solve_shared(objective, self.factorization_cache)
        else:
            zeros = np.zeros(objective.target_count)
            result = SolverResult(objective.fit_null_model(), zeros, zeros.astype(bool))
        flat_params = result.params.flatten()
        for group in iter_target_groups([objective.rows], ~result.converged):
            observed = group.select_objective(objective)
            solved = self._create_solver(observed).solve()
            scaler = ObservedScaler.from_moments(observed.moments, observed.scaler)
            flat_params[group.targets] = scaler.to_shared_params(
                solved.params, objective.scaler, objective.terms
            ).flatten()
            result.loss[group.targets], result.converged[group.targets] = solved.loss, solved.converged
            result.details.update({key: max(gap, result.details.get(key, gap)) for key, gap in solved.details.items()})
        return replace(result, params=result.params.unflatten(flat_params))

    def compute_path(self, l1s: np.ndarray, l2s: np.ndarray) -> Iterator[Params]:
        """Approximate the path by that of `Objective.with_filled_targets`."""
        return self._create_solver(self.objective.with_filled_targets()).compute_path(l1s, l2s)


def solve_shared_lasso(objective: Objective, _cache: dict[str, Any]) -> SolverResult:
    """Solve each target from the normal equations of all rows minus those of its missing rows, in a pass per batch."""
    batch_size = max(1, MAX_GRAM_ELEMENTS // (1 + objective.terms.term_count) ** 2)
    return solve_in_batches(objective, batch_size, _solve_lasso_batch)


def _solve_lasso_batch(objective: Objective) -> SolverResult:
    moments, term_count, penalty = objective.moments, objective.terms.term_count, objective.penalty

    def sum_block(block: Block) -> Tensor:
        design, _, weight = objective.make_batch(block)
        return compute_missing_grams(pad(objective.scaler.transform(design), (0, 1), value=1).T * weight.sqrt(), block)

    rows = objective.rows.with_block_size_hint(24 * term_count, 8 * objective.target_count * term_count**2)
    grams = rows.reduce(sum_block)
    # Each target's means on its observed rows. The moments hold `y_shift` in the missing cells.
    equations, sums, fraction = build_normal_equations(objective), grams[:, -1, :-1], grams[:, -1, -1:]
    fill, observed_fraction = (moments.y_shift - equations.y_mean)[:, None], (1 - fraction)
    x_mean, y_mean = (-total / observed_fraction * objective.intercept for total in (sums, fill * fraction))
    xx = (equations.xx - grams[:, :-1, :-1]) / observed_fraction[..., None] - x_mean[:, None] * x_mean[..., None]
    xy = (equations.xy - fill * sums) / observed_fraction - y_mean * x_mean
    yy = (equations.yy[:, None] - fraction * fill**2) / observed_fraction - y_mean**2
    ratios = torch.where(objective.scaler.scale.isfinite(), xx.diagonal(dim1=1, dim2=2).relu().sqrt(), 1)
    is_solvable = (ratios >= MIN_SHARED_SCALE_RATIO).all(1) & (fraction[:, 0] <= MAX_SHARED_MISSING_FRACTION)

    factors = penalty.penalty_factor * ratios.numpy(force=True) ** objective.standardize
    coef, gaps, (l1, l2) = torch.from_numpy(np.zeros(xy.shape)), np.full(len(xy), np.inf), objective.strengths
    host_xx, host_xy, host_yy = map(to_numpy, (xx, xy, yy))  # each target has its own Gram matrix: no shared products
    for target in np.flatnonzero(is_solvable.numpy(force=True)).tolist():
        index, target_penalty = slice(target, target + 1), replace(penalty, penalty_factor=factors[target])
        lasso = GramLasso(host_xx[target], host_xy[index], host_yy[target], target_penalty)
        coef[index], gaps[index] = lasso.solve(l1[index], l2[index])
    coef = coef.to(xy.device)
    mse = yy[:, 0] + (coef * ((xx @ coef[..., None])[..., 0] - 2 * xy)).sum(1)
    params = Params.from_linear(coef, equations.y_mean[:, None] + y_mean - (coef * x_mean).sum(1, keepdim=True))
    loss = mse.numpy(force=True)
    if not is_mse_accurate(mse, coef, yy[:, 0]):
        loss = objective.compute_scores(params, objective.rows)["mse"]
    converged = gaps <= CONVERGED_GAP_RTOL * loss + ROUNDING_GAP_RTOL * yy[:, 0].numpy(force=True)
    return SolverResult(params, loss, converged, details={"duality_gap": float(gaps[converged].max(initial=0))})


def solve_shared_ridge(objective: Objective, cache: dict[str, Any]) -> SolverResult:
    return _SharedRidge(objective, cache).solve()


class _SharedRidge:
    """Least squares and ridge by conjugate gradients, preconditioned by one eigendecomposition for all targets.

    A target's normal equations are those of all rows minus those of its missing rows, so an iteration multiplies only
    the missing rows. The unknowns are the coefficients times their penalty factors, and then the intercept.
    """

    def __init__(self, objective: Objective, cache: dict[str, Any]) -> None:
        self._objective = objective
        moments, factor = objective.moments, objective.to_tensor(objective.penalty.penalty_factor)
        self._reduce_cells = make_cell_reducer(objective.rows, objective.terms)
        self._is_fitted = objective.scaler.scale.isfinite()
        if objective.penalty.is_zero and (references := objective.terms.get_reference_indices(objective.intercept)):
            self._is_fitted[references] = False
        self._inverse_factor = torch.where(factor > 0, 1 / factor, 1.0) * self._is_fitted
        self._scaler = objective.scaler._replace(scale=objective.scaler.scale / self._inverse_factor)
        self._y_center = moments.y_mean * objective.intercept
        self._observed_fraction = 1 - moments.missing_fraction
        self._l2 = objective.to_tensor(objective.strengths[1]) * self._observed_fraction
        ridge = objective.with_observed_loss().penalty.ridge / 2 * self._inverse_factor.square()
        self._ridge = pad(ridge * self._observed_fraction[:, None], (0, 1))
        # `_basis` (terms, rank) and `_eigenvalues` decompose the Gram matrix. `_xy` is that of the filled targets.
        key = "least squares" if objective.penalty.is_zero else "ridge"  # which differ in `_is_fitted`
        if moments.is_full:
            equations = build_normal_equations(objective)
            if key not in cache:
                gram = equations.xx * self._inverse_factor * self._inverse_factor[:, None]
                cache[key] = decompose_psd(gram, PSEUDO_INVERSE_RTOL)[:2]
            self._xy = equations.xy * self._inverse_factor
        else:
            batch = objective.make_batch(objective.with_filled_targets().rows.gather_all_rows())
            terms = self._scaler.transform(batch.design).mul_(batch.weight.sqrt()[:, None])
            if key not in cache:
                decomposition = decompose_psd(matmul(terms, terms.T), PSEUDO_INVERSE_RTOL)
                cache[key] = decomposition.eigenvalues, matmul(terms.T, decomposition.inverse_root)
            self._xy = matmul((batch.y - self._y_center[:, None]) * batch.weight.sqrt(), terms)
        self._eigenvalues, self._basis = cache[key]
        self._is_singular = len(self._eigenvalues) < self._is_fitted.sum()

    def solve(self) -> SolverResult:
        """Only targets whose solution is unique and accurate are marked as converged."""
        objective, moments, observed = self._objective, self._objective.moments, self._objective.observed_scaler
        ratios = observed.compute_scale_ratios(objective.scaler)
        condition = self._estimate_condition()
        is_solvable = ((ratios >= MIN_SHARED_SCALE_RATIO) | ~self._is_fitted).all(1)
        is_solvable &= condition <= torch.where(self._l2 > 0, MAX_PENALIZED_CONDITION, MAX_SHARED_CONDITION)
        is_solvable &= moments.missing_fraction <= MAX_SHARED_MISSING_FRACTION
        if (may_be_singular := is_solvable & ((self._ridge[:, :-1] == 0) & self._is_fitted).any(1)).any():
            is_solvable &= ~self._find_singular(may_be_singular)

        # The moments hold `y_shift` in the missing cells, so subtract those cells' products.
        fill = (moments.y_shift - self._y_center)[:, None]
        observed_fraction, missing_fraction = self._observed_fraction[:, None], moments.missing_fraction[:, None]
        missing_sums = (
            (moments.x_mean - self._scaler.mean) - observed_fraction * (observed.mean - self._scaler.mean)
        ) / self._scaler.scale
        xy = torch.cat([self._xy - fill * missing_sums, -fill * missing_fraction * objective.intercept], dim=1)
        yy = moments.y_variance + (moments.y_mean - self._y_center).square() - (missing_fraction * fill**2)[:, 0]
        tolerance = (COEF_RTOL / condition).clamp(max=RESIDUAL_RTOL) * xy.norm(dim=1)
        solution, residual = self._run_cg(xy * is_solvable[:, None], tolerance)

        coef, intercept = solution[:, :-1] * self._inverse_factor, solution[:, -1:] + self._y_center[:, None]
        params = Params.from_linear(coef, intercept)
        squared_error = yy - (solution * (xy + residual + self._ridge * solution)).sum(1)
        mse = (squared_error / self._observed_fraction).numpy(force=True)
        if not is_mse_accurate(squared_error, coef, yy):
            mse = objective.compute_scores(params, objective.rows)["mse"]
        return SolverResult(params, mse, (is_solvable & (residual.norm(dim=1) <= tolerance)).numpy(force=True))

    def _estimate_condition(self) -> Tensor:
        """Return the factor (targets,) by which the equations of all rows amplify errors."""
        if not len(self._eigenvalues):
            return torch.full_like(self._l2, torch.inf)
        smallest = self._l2 + (0 if self._is_singular else self._eigenvalues[0])
        amplification = 10 ** max(0, self._objective.terms.degree - 2)  # by the conversion to raw powers
        return amplification * (self._eigenvalues[-1] + self._l2) / smallest

    def _find_singular(self, target_mask: Tensor) -> Tensor:
        """Mark the targets in `target_mask` whose equations have no moderate solution for a random right-hand side."""
        noise = self._objective.to_tensor(np.random.default_rng(0).standard_normal(len(self._basis)))
        probes = pad(noise * self._is_fitted, (0, 1)) * target_mask[:, None]
        solution, residual = self._run_cg(probes, PROBE_ATOL)
        is_bounded = solution.norm(dim=1) * self._eigenvalues[-1] <= MAX_SHARED_CONDITION * noise.norm()
        return ~(is_bounded & (residual.norm(dim=1) <= PROBE_ATOL))

    def _run_cg(self, right_hand_sides: Tensor, tolerance: Tensor | float) -> CGResult:
        return solve_cg(
            self._multiply,
            right_hand_sides,
            self._precondition,
            range(MAX_CG_ITERATIONS),
            lambda residual, _: residual.norm(dim=1) > tolerance,
        )

    def _multiply(self, vectors: Tensor) -> Tensor:
        """Apply each target's normal equations to its row of `vectors` (targets, terms + 1), in one pass."""
        objective, (mean, scale) = self._objective, self._scaler
        coef, intercept = vectors[:, :-1], vectors[:, -1:]
        slopes = coef / scale
        offsets = intercept - slopes @ mean[:, None]

        def multiply_cells(cells: MissingCells) -> Tensor:
            return cells.sum_terms(cells.weight_predictions(slopes, offsets), cells.design)

        sums = self._reduce_cells(multiply_cells) / objective.moments.weight
        product = self._apply_spectrum(coef, self._eigenvalues) - (sums[:, :-1] - sums[:, -1:] * mean) / scale
        return torch.cat([product, (intercept - sums[:, -1:]) * objective.intercept], dim=1) + self._ridge * vectors

    def _precondition(self, vectors: Tensor) -> Tensor:
        """Solve the equations of all rows, with each target's l2."""
        coef, l2 = vectors[:, :-1], self._l2[:, None]
        null_factor = torch.where(l2 > 0, 1 / l2, 0) * self._is_singular
        solution = self._apply_spectrum(coef, 1 / (self._eigenvalues + l2) - null_factor) + null_factor * coef
        return torch.cat([solution * self._is_fitted, vectors[:, -1:]], dim=1)

    def _apply_spectrum(self, coef: Tensor, factors: Tensor) -> Tensor:
        """Multiply the component of `coef` along each eigenvector by its element of `factors`."""
        return matmul(matmul(coef, self._basis) * factors, self._basis.T) * self._is_fitted
