"""Advance the folds along an expensive path together, and stop once their held-out error has clearly risen."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from torchreg.errors import ResourceLimitError
from torchreg.linalg.dispatch import NativeArray, convert_like, get_namespace, stack_arrays, to_native, to_tensor
from torchreg.runtime.threads import map_in_threads
from torchreg.runtime.transfer import copy_to_device
from torchreg.selection.result import UNEVALUATED_ERROR

MAX_MONITORED_FOLDS = 5  # these decide where to stop, and are in memory together. Other folds then go as far
# A rise must exceed both thresholds. A smaller one happens by chance, before terms that only help jointly have entered.
MIN_RELATIVE_RISE = 0.01
MIN_RISE_STD_ERRORS = 2.0


class FoldPath:
    """One fold's native `errors` (points, targets) on `device`, evaluated on demand from consecutive `batches`."""

    def __init__(self, batches: Iterator[NativeArray], shape: tuple[int, int], device: torch.device) -> None:
        self._error_batches = batches
        self._device = device
        self.errors = to_native(torch.full(shape, UNEVALUATED_ERROR, dtype=torch.float64, device=device))
        self.evaluated_count = 0
        self.size_error: ResourceLimitError | None = None  # why no more points can be evaluated

    def evaluate_points(self, point_count: int, is_final: bool) -> None:
        """Evaluate at least the first `point_count` points. If `is_final`, then release the fold's solver."""
        try:
            while self.evaluated_count < point_count and not self.size_error:
                errors = to_native(copy_to_device(to_tensor(next(self._error_batches)), self._device))
                errors = get_namespace(errors).nan_to_num(errors, nan=UNEVALUATED_ERROR).clip(max=UNEVALUATED_ERROR)
                self.errors[self.evaluated_count : self.evaluated_count + len(errors)] = errors
                self.evaluated_count += len(errors)
        except ResourceLimitError as error:
            self.size_error = ResourceLimitError(error.reason, error.hint)  # a traceback would keep the solver alive
        if is_final:
            self._error_batches = iter(())


def evaluate_path_with_early_stopping(
    paths: Sequence[FoldPath], fold_weights: np.ndarray, min_lookahead: int, uses_threads: bool
) -> NativeArray:
    """Return the errors (folds, points, targets), with UNEVALUATED_ERROR after a target stops or any fold fails.

    A target stops where its error has clearly risen, at least `min_lookahead` points after its minimum.
    The errors must be on the host unless `min_lookahead` covers the whole path.
    """

    def evaluate_folds(folds: Sequence[FoldPath], count: int, is_final: bool) -> None:
        map_folds = map_in_threads if uses_threads and len(folds) > 1 else map
        list(map_folds(lambda fold: fold.evaluate_points(count, is_final), folds))

    monitored = paths[-MAX_MONITORED_FOLDS:]  # in an ordered split, the last folds have the most training rows
    weights = fold_weights[-MAX_MONITORED_FOLDS:] / fold_weights[-MAX_MONITORED_FOLDS:].sum()
    point_count, target_count = paths[0].errors.shape
    stops = np.full(target_count, point_count)
    requested_count = min_lookahead + 1
    evaluated_count = 0
    while min_lookahead < point_count and evaluated_count < stops.max():
        evaluate_folds(monitored, min(requested_count, point_count), is_final=False)
        evaluated_count = min(path.evaluated_count for path in monitored)
        if not evaluated_count:
            break
        errors = np.array([path.errors[:evaluated_count] for path in monitored])
        has_failed = any(path.size_error and path.evaluated_count == evaluated_count for path in monitored)
        has_risen = _detect_rise(errors, weights, min_lookahead)
        default_stop = evaluated_count if has_failed else point_count
        stops = np.where(has_risen.any(axis=0), has_risen.argmax(axis=0) + 1, default_stop)
        last_minimum = int(average_folds(errors, weights).argmin(axis=0).max())
        requested_count = max(evaluated_count, last_minimum + min_lookahead) + 1
    evaluate_folds(paths[::-1], stops.max(), is_final=True)
    stops = stops.clip(max=min(path.evaluated_count for path in paths))
    errors = stack_arrays([path.errors for path in paths])
    if stops.min() == point_count:
        return errors
    return mask_errors(errors, convert_like(np.arange(point_count)[:, None] < stops, errors))


def mask_errors(errors: NativeArray, is_retained: NativeArray) -> NativeArray:
    return get_namespace(errors).where(is_retained, errors, UNEVALUATED_ERROR)


def average_folds(values: NativeArray, weights: np.ndarray) -> NativeArray:
    """Return the weighted mean over the first axis, for `weights` with the sum 1."""
    return (convert_like(weights, values) @ values.reshape(len(weights), -1)).reshape(values.shape[1:])


def compute_std_error(values: NativeArray, weights: np.ndarray) -> NativeArray:
    """Return the standard error of `average_folds`, or NaN if there is one fold."""
    variance = average_folds((values - average_folds(values, weights)) ** 2, weights)
    return (variance / (len(weights) - 1 or np.nan)) ** 0.5


def _detect_rise(errors: np.ndarray, weights: np.ndarray, min_lookahead: int) -> np.ndarray:
    """Mark each (point, target) whose mean error is clearly above the minimum of the points up to it."""
    mean = average_folds(errors, weights)
    indices = np.arange(len(mean))[:, None]
    minimum = np.minimum.accumulate(mean)
    best_indices = np.maximum.accumulate(np.where(mean == minimum, indices, 0))
    noise = np.nan_to_num(compute_std_error(errors - np.take_along_axis(errors, best_indices[None], axis=1), weights))
    threshold = np.maximum(MIN_RELATIVE_RISE * minimum, MIN_RISE_STD_ERRORS * noise)
    return (indices - best_indices >= min_lookahead) & (mean - minimum > threshold)
