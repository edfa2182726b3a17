"""Cross-validation of one model over grids of penalties, and the choice among all models and penalties."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from torchreg.data.rows import Rows
from torchreg.errors import ResourceLimitError
from torchreg.linalg.dispatch import NativeArray, convert_like, get_namespace, to_numpy
from torchreg.model.links import IDENTITY
from torchreg.objective.moments import Moments
from torchreg.objective.objective import Objective
from torchreg.runtime.devices import CPU
from torchreg.selection.early_stopping import (
    FoldPath,
    average_folds,
    compute_std_error,
    evaluate_path_with_early_stopping,
    mask_errors,
)
from torchreg.selection.result import UNEVALUATED_ERROR
from torchreg.selection.unseen_levels import needs_level_regressions, restrict_to_seen_levels
from torchreg.solvers.base import HeldOutData, PathSolver, score_path
from torchreg.solvers.cholesky import CholeskySolver
from torchreg.solvers.dual_ridge import DualRidgeSolver
from torchreg.solvers.lasso.gram_lasso import find_constant_runs

MAX_GRID_EXTENSIONS = 3  # times that a grid may grow by a quarter at an end that holds the best value
JOINT_L2_GRID_SIZE = 9  # if l1 is searched too
LOOKAHEAD_FRACTION = 1 / 8  # of a grid, evaluated after the lowest error before an expensive path may stop
TIED_ERROR_RTOL = 1e-9  # closer errors count as equal, so that rounding does not choose among the points of a plateau
ZERO_MSE_RTOL = 1e-13  # an MSE below this fraction of the variance is rounding, and must not favor a higher degree

# One value, a descending tuple to search, "auto" for a grid that suits the data, or an array with one value per target.
type PenaltySetting = float | tuple[float, ...] | Literal["auto"] | np.ndarray


@dataclass(frozen=True)
class CVResult:
    """The held-out error of one model at every pair of penalties. Both grids descend, and are on the host.

    The errors of several targets stay on the fit's device, unless the solver `stops_early`.
    """

    l1s: np.ndarray
    l2s: np.ndarray
    fold_errors: NativeArray  # (folds, l2s, l1s, targets)
    fold_weights: np.ndarray  # (folds,), with the sum 1
    size_error: ResourceLimitError | None = None  # what ended a path before its error had risen

    @cached_property
    def error(self) -> NativeArray:
        """The weighted mean over folds, as (l2s, l1s, targets)."""
        return average_folds(self.fold_errors, self.fold_weights)

    @property
    def std_error(self) -> NativeArray:
        return compute_std_error(self.fold_errors, self.fold_weights)

    @cached_property
    def best_indices(self) -> tuple[NativeArray, NativeArray]:
        """The index into `l2s` and the index into `l1s` of each target's lowest error."""
        indices = _find_first_minimum(self.error.reshape(-1, self.error.shape[2]))
        return indices // len(self.l1s), indices % len(self.l1s)

    def drop_unevaluated(self, at_l2: float | None = None) -> "CVResult":
        """Remove a single target's unevaluated penalties, and the L1 penalties not evaluated with `at_l2`."""
        if self.fold_errors.shape[3] > 1:
            return self
        is_evaluated = self.fold_errors.min(axis=(0, 3)) < UNEVALUATED_ERROR
        l2_mask = is_evaluated.any(axis=1)
        l1_mask = (is_evaluated if at_l2 is None else is_evaluated[self.l2s == at_l2]).any(axis=0)
        if not l1_mask.any() or (l2_mask.all() and l1_mask.all()):
            return self
        errors = self.fold_errors[:, l2_mask][:, :, l1_mask]
        return replace(self, l1s=self.l1s[l1_mask], l2s=self.l2s[l2_mask], fold_errors=errors)


class Hyperparameters(NamedTuple):
    """Host arrays whose last axis is the targets."""

    model_index: np.ndarray
    l1: np.ndarray
    l2: np.ndarray
    fold_errors: np.ndarray  # (folds, targets), at these hyperparameters
    min_error: np.ndarray  # among all candidates


def choose_hyperparameters(results: Sequence[CVResult], rule: str) -> Hyperparameters:
    """Apply `rule` ("min", "one-se" or "auto") to `results`, which has one item per model, simplest first.

    Within a model, the largest l1 and then the largest l2 is the simplest.
    """
    weights, first = results[0].fold_weights, results[0].fold_errors
    xp = get_namespace(first)
    targets = xp.arange(first.shape[3], device=first.device)
    flat_shape = len(weights), -1, len(targets)  # (folds, candidates, targets)
    fold_errors = xp.concatenate([result.fold_errors.swapaxes(1, 2).reshape(flat_shape) for result in results], 1)
    model_indices = np.repeat(np.arange(len(results)), [len(result.l1s) * len(result.l2s) for result in results])
    errors = average_folds(fold_errors, weights)
    selected = best = _find_first_minimum(errors)
    if rule == "one-se":
        margin = xp.nan_to_num(compute_std_error(fold_errors[:, best, targets], weights))
        selected = (errors <= errors[best, targets] + margin).view(xp.uint8).argmax(0)
    elif rule == "auto" and len(results) > 1:  # which implies a single target
        # Compare each model at its best penalties. Paired differences cancel the error that all share in a fold.
        model_masks = (model_indices[:, None] == index for index in range(len(results)))
        model_best = np.array([_find_first_minimum(np.where(mask, errors, np.inf)) for mask in model_masks])
        differences = fold_errors[:, model_best, targets] - fold_errors[:, best, targets][:, None]
        is_close = average_folds(differences, weights) <= np.nan_to_num(compute_std_error(differences, weights))
        selected = model_best[is_close.argmax(axis=0), targets]
    l1s = np.concatenate([result.l1s.repeat(len(result.l2s)) for result in results])
    l2s = np.concatenate([np.tile(result.l2s, len(result.l1s)) for result in results])
    indices, summaries = to_numpy(selected), map(to_numpy, (fold_errors[:, selected, targets], xp.amin(errors, 0)))
    return Hyperparameters(model_indices[indices], l1s[indices], l2s[indices], *summaries)


def list_usable_folds(objective: Objective, part_moments: Sequence[Moments]) -> list[tuple[list[int], int]]:
    """Return the folds that have both held-out and training rows. A target with missing cells can lack either."""
    return [
        (train_parts, held_out_part)
        for train_parts, held_out_part in (objective.rows.split.list_folds() if objective.rows.split else [])
        if part_moments[held_out_part].weight and any(part_moments[part].weight for part in train_parts)
    ]


class CrossValidator:
    """Scores penalties on every fold, with the terms standardized on each fold's training rows.

    Args:
        objective: The model on all training rows.
        solver: The solver of `objective`, which creates the folds' solvers.
        part_moments: The moments of each part of the rows' split.
        tuning_rows: If given, these score the fit to all training rows, in place of folds.
        fold_caches: If given, each fold's `factorization_cache`, for later batches of targets on the same rows.
    """

    def __init__(
        self,
        objective: Objective,
        solver: PathSolver,
        part_moments: Sequence[Moments],
        tuning_rows: Rows | None,
        fold_caches: dict[int, dict[str, Any]] | None = None,
    ) -> None:
        self._scales: list[np.ndarray | None] = [None, None]  # of l1 and of l2: each target's factor on the grid
        self._fold_caches = fold_caches
        self._objective = objective
        self._solver = solver
        self._part_moments = part_moments
        self._tuning_rows = tuning_rows
        self._folds = [] if tuning_rows else list_usable_folds(objective, part_moments)
        weights = np.array([part_moments[held_out_part].weight for _, held_out_part in self._folds] or [1.0])
        self._weights = weights / weights.sum()

    @property
    def has_held_out_rows(self) -> bool:
        return bool(self._tuning_rows.row_count if self._tuning_rows else self._folds)

    def search_penalties(self, l1: PenaltySetting, l2: PenaltySetting) -> CVResult:
        """Score every pair of penalties. An "auto" grid is extended while the best value is at one of its ends."""
        solver = self._solver
        l1, l2 = (self._extract_scales(index, setting) for index, setting in enumerate((l1, l2)))
        is_auto_l1, is_auto_l2 = isinstance(l1, str), isinstance(l2, str)
        if is_auto_l1 and self._objective.target_count > 1:
            max_l1s = solver.compute_max_l1s()
            self._scales[0] = np.where(max_l1s > 0, max_l1s, 1.0)
            l1s = np.geomspace(1, solver.min_l1_ratio, solver.grid_size)
        else:
            l1s = make_l1_grid(solver) if is_auto_l1 else np.array(l1, float, ndmin=1)
        l2_grid_size = JOINT_L2_GRID_SIZE if is_auto_l1 else solver.grid_size
        l2s = _make_l2_grid(self._objective, l2_grid_size) if is_auto_l2 else np.array(l2, float, ndmin=1)
        if is_auto_l2 and isinstance(solver, CholeskySolver | DualRidgeSolver):
            return self._score_fully_extended_grid(l1s, l2s).drop_unevaluated()
        result = self._score_grid(l1s, l2s, may_stop=is_auto_l1 or (is_auto_l2 and len(l1s) == 1))
        if result.size_error and (result.fold_errors == UNEVALUATED_ERROR).all():
            raise result.size_error
        for _ in range(MAX_GRID_EXTENSIONS * (is_auto_l1 or is_auto_l2)):
            result = self._extend_grids(result, is_auto_l1, is_auto_l2)
        return result.drop_unevaluated()

    def scale_penalties(self, l1s: np.ndarray, l2s: np.ndarray, multiply: Callable = np.multiply) -> list[np.ndarray]:
        """Convert values of the searched grids to the targets' penalties."""
        pairs = zip((l1s, l2s), self._scales, strict=True)
        return [values if scales is None else multiply(values, scales) for values, scales in pairs]

    def _extract_scales(self, index: int, setting: PenaltySetting) -> PenaltySetting:
        """Replace an array `setting` by one number, which multiplies `_scales[index]` if the targets' values differ."""
        if not isinstance(setting, np.ndarray):
            return setting
        strengths = self._objective.strengths[index]  # of this batch's targets
        if strengths.min() == strengths.max():
            return strengths[0]
        self._scales[index] = strengths
        return 1.0

    def _score_grid(self, l1s: np.ndarray, l2s: np.ndarray, may_stop: bool = False) -> CVResult:
        objective, solver, weights = self._objective, self._solver, self._weights
        pair_l1s, pair_l2s = self.scale_penalties(np.tile(l1s, len(l2s)), l2s.repeat(len(l1s)), np.multiply.outer)
        device = objective.rows.device if objective.target_count > 1 and not solver.stops_early else CPU
        uses_threads = solver.parallelizes_folds and device == CPU
        # An expensive solver follows each L1 path separately, so that one can stop while the others continue.
        runs = find_constant_runs(pair_l2s) if solver.stops_early and len(l1s) > 1 else [slice(None)]
        run_errors = []
        size_error = None
        for run in runs:
            point_count = len(pair_l1s[run])
            folds = (self._iter_fold_errors(index, pair_l1s[run], pair_l2s[run]) for index in range(len(weights)))
            paths = [FoldPath(error_batches, (point_count, objective.target_count), device) for error_batches in folds]
            lookahead = math.ceil(LOOKAHEAD_FRACTION * point_count) if may_stop and solver.stops_early else point_count
            run_errors.append(evaluate_path_with_early_stopping(paths, weights, lookahead, uses_threads))
            size_error = next((path.size_error for path in paths if path.size_error), size_error)
        variance = objective.moments.arrays.y_variance
        min_error = ZERO_MSE_RTOL * (objective.loss.name == "mse") * (to_numpy(variance) if device == CPU else variance)
        errors = get_namespace(min_error).concatenate(run_errors, 1).clip(min_error)
        return CVResult(l1s, l2s, errors.reshape(len(weights), len(l2s), len(l1s), -1), weights, size_error)

    def _iter_fold_errors(self, fold_index: int, l1s: np.ndarray, l2s: np.ndarray) -> Iterator[NativeArray]:
        """Like `compute_path_errors`, but the fold's solver is created only at the first request."""
        cache = {} if self._fold_caches is None else self._fold_caches.setdefault(fold_index, {})
        if self._tuning_rows:
            self._solver.factorization_cache = cache
            yield from self._solver.compute_path_errors(l1s, l2s, HeldOutData(self._tuning_rows))
            return
        rows = self._objective.rows
        train_parts, held_out_part = self._folds[fold_index]
        train_moments = Moments.merge([self._part_moments[part] for part in train_parts])
        fold = self._objective.with_rows(rows.select_parts(train_parts), train_moments)
        solver = self._solver.create_fold_solver(fold)
        solver.factorization_cache = cache
        moments = self._part_moments[held_out_part]
        held_out = HeldOutData(rows.select_parts([held_out_part]), moments if moments.is_full else None)
        if needs_level_regressions(self._objective.terms, train_moments, moments):
            yield from score_path(restrict_to_seen_levels(fold), solver.compute_path(l1s, l2s), held_out.rows)
        else:
            yield from solver.compute_path_errors(l1s, l2s, held_out)

    def _score_fully_extended_grid(self, l1s: np.ndarray, l2s: np.ndarray) -> CVResult:
        """Score `l2s` and all its possible extensions at once, for solvers whose cost is one factorization per fold.

        Each target keeps `l2s`, and enough of an extension to show its best value with a few neighbors.
        """
        added_count = MAX_GRID_EXTENSIONS * len(l2s) // 4
        ratios = (l2s[1] / l2s[0]) ** np.arange(1, added_count + 1)
        result = self._score_grid(l1s, np.concatenate([l2s[0] / ratios[::-1], l2s, l2s[-1] * ratios]))
        best, _ = result.best_indices
        indices = convert_like(np.arange(len(result.l2s)), best)[:, None]
        margin = len(l2s) // 20
        is_original = (indices >= added_count) & (indices < added_count + len(l2s))
        first, last = (best - margin).clip(max=added_count), (best + margin).clip(min=added_count)
        is_retained = is_original | ((indices >= first) & (indices <= last) & ~is_original[best, 0])
        return replace(result, fold_errors=mask_errors(result.fold_errors, is_retained[:, None]))

    def _extend_grids(self, result: CVResult, extends_l1: bool, extends_l2: bool) -> CVResult:
        """Extend a grid at each end that holds a target's best value. Other targets do not see the new values."""
        l2_index, l1_index = result.best_indices
        concatenate = get_namespace(l1_index).concatenate
        if extends_l1 and (is_at_end := l1_index == len(result.l1s) - 1).any():
            added = self._score_grid(_extrapolate_grid(result.l1s), result.l2s)
            errors = concatenate([result.fold_errors, mask_errors(added.fold_errors, is_at_end)], 2)
            return replace(added, l1s=np.append(result.l1s, added.l1s), fold_errors=errors)
        for order, end_index in [(1, len(result.l2s) - 1), (-1, 0)]:  # append smaller values, then prepend larger ones
            if extends_l2 and (is_at_end := l2_index == end_index).any():
                added = self._score_grid(result.l1s, _extrapolate_grid(result.l2s[::order])[::order], extends_l1)
                errors = concatenate([result.fold_errors, mask_errors(added.fold_errors, is_at_end)][::order], 1)
                result = replace(result, l2s=np.concatenate([result.l2s, added.l2s][::order]), fold_errors=errors)
        return result


def make_l1_grid(solver: PathSolver, grid_size: int | None = None, min_l1_ratio: float | None = None) -> np.ndarray:
    """Return a geometric grid down from the smallest l1 that zeroes all coefficients. Defaults are the solver's."""
    max_l1 = solver.compute_max_l1s().item() or 1.0
    return np.geomspace(max_l1, max_l1 * (min_l1_ratio or solver.min_l1_ratio), grid_size or solver.grid_size)


def _make_l2_grid(objective: Objective, grid_size: int) -> np.ndarray:
    """Return a geometric grid from an l2 that makes the fit nearly constant to one that barely changes it."""
    factor = objective.penalty.penalty_factor
    curvature = 1.0 if objective.is_least_squares else _estimate_curvature(objective)
    scales = curvature / factor[factor > 0] ** 2 if factor.any() else np.ones(1)
    aspect_ratio = max(1.0, objective.terms.term_count / objective.rows.row_count)
    return np.geomspace(1e3 * aspect_ratio * scales.max(), 1e-5 * aspect_ratio * scales.min(), grid_size)


def _estimate_curvature(objective: Objective) -> float:
    """Return the order of magnitude of the loss's second derivative in a standardized coefficient."""
    sample = objective.sample_batch
    prediction = objective.make_datafit().predict(sample.design, objective.fit_null_model())
    losses = objective.loss.value(sample.y, prediction).numpy(force=True)
    squares = (sample.y - prediction).square().numpy(force=True)
    if not (is_nonzero := squares > 0).any():
        return 1.0
    return float(np.median(losses[is_nonzero] / (squares[is_nonzero] if objective.link == IDENTITY else 1)))


def _extrapolate_grid(grid: np.ndarray) -> np.ndarray:
    """Return a quarter as many values after the end of the geometric `grid`, over at most two decades."""
    ratio = grid[-1] / grid[-2]
    return grid[-1] * ratio ** np.arange(1, max(1, round(min(len(grid) / 4, 2 / abs(np.log10(ratio))))) + 1)


def _find_first_minimum(errors: NativeArray) -> NativeArray:
    """Return, for each column, the index of the first row that is tied with the minimum."""
    xp = get_namespace(errors)
    minimum = xp.amin(errors, 0)
    return (errors <= minimum + TIED_ERROR_RTOL * abs(minimum)).view(xp.uint8).argmax(0)  # torch has no bool argmax
