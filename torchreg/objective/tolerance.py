"""Convergence tolerances, based on medians so that an outlier in the target cannot loosen them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, wraps

import torch
from torch import Tensor

from torchreg.model.links import IDENTITY
from torchreg.model.params import Params
from torchreg.objective.objective import Evaluation, Objective

MAX_STANDARD_ERROR_DISTANCE = 0.25  # between a converged coefficient and the optimal one
ZERO_RESIDUAL_RTOL = 1e-9  # a residual below this fraction of the target's spread counts as zero
ROUNDING_RTOL = 1e-15
TIED_LOSS_RATIO = 50  # if the median loss is within this multiple of the loss floor, most targets are tied
TIED_LOSS_RTOL = 1e-4  # the tolerance is then that multiple of the floor, but at most this fraction of the loss
OUTLIER_LOSS_RATIO = 3000  # `tol` is relative to at most this multiple of the median loss
MAX_INTERPOLATED_FRACTION = 0.6  # of rows skipped in the median loss, so that it withstands 20% of outliers


def _cache_last_result(method: Callable[["Tolerance", Params], Tensor]) -> Callable[["Tolerance", Params], Tensor]:
    """Reuse the result while `params` is the same object. Neither may be modified in place."""

    @wraps(method)
    def get_result(self: "Tolerance", params: Params) -> Tensor:
        cache = vars(self).setdefault("_last_results", {})
        if method not in cache or cache[method][0] is not params:
            cache[method] = params, method(self, params)
        return cache[method][1]

    return get_result


@dataclass(frozen=True)
class Tolerance:
    """Tolerances and rounding estimates for the objective J. Results have the shape (fits,) unless stated otherwise."""

    objective: Objective
    tol: float | None = None  # a tolerance relative to J, which replaces the rule in standard errors

    def compute_tolerance(self, evaluation: Evaluation) -> Tensor:
        """Return the largest J - min J of a converged fit.

        If J - min J = e, each coefficient is within sqrt(row_count * e / dispersion) standard errors of the optimum.
        The median loss is a low estimate of the dispersion, which for squared error is the noise variance.
        """
        floor = self.compute_loss_floor(evaluation.params)
        dispersion = self._compute_median_loss(evaluation.params).minimum(evaluation.loss)
        # If most but not all rows are fitted exactly, as with tied targets, the standard errors vanish.
        tie_limit = TIED_LOSS_RATIO * floor
        tie_tolerance = torch.minimum(tie_limit, TIED_LOSS_RTOL * evaluation.loss) * (dispersion <= tie_limit)
        if self.tol is None:
            tolerance = dispersion * (MAX_STANDARD_ERROR_DISTANCE**2 / self.objective.rows.row_count)
            return tolerance.maximum(tie_tolerance).maximum(floor)
        fraction = self.tol / (1 + self.tol)
        capped_value = OUTLIER_LOSS_RATIO * dispersion + evaluation.value - evaluation.loss
        return (fraction * capped_value).maximum(tie_tolerance).minimum(fraction * evaluation.value).maximum(floor)

    def compute_robust_value(self, evaluation: Evaluation) -> Tensor:
        """Estimate J without its few largest residuals."""
        median_loss = self._compute_median_loss(evaluation.params)
        return evaluation.value.minimum(3 * median_loss + evaluation.value - evaluation.loss)

    def compute_tight_tolerance(self, evaluation: Evaluation, rtol: float) -> Tensor:
        """Return `rtol` times the robust J plus its rounding error, but no more than `compute_tolerance`."""
        rounding = self._compute_residual_loss(10 * self.estimate_residual_rounding(evaluation.params))
        return self.compute_tolerance(evaluation).minimum(rtol * self.compute_robust_value(evaluation) + rounding)

    @_cache_last_result
    def compute_loss_floor(self, params: Params) -> Tensor:
        """Return the loss below which a fit counts as perfect."""
        residual = 10 * self.estimate_residual_rounding(params) + ZERO_RESIDUAL_RTOL * self._target_spread
        return self._compute_residual_loss(residual)

    def compute_relative_gap(self, suboptimality: Tensor, value: Tensor, params: Params) -> Tensor:
        """Return (J - min J) / min J, given J as `value` and J - min J as `suboptimality`. 0 for a perfect fit."""
        relative_gap = suboptimality.clamp(min=0) / torch.maximum(value - suboptimality, 1e-6 * value)
        return torch.where(value <= self.compute_loss_floor(params), 0, relative_gap)

    def estimate_value_rounding(self, evaluation: Evaluation) -> Tensor:
        """Estimate the rounding error of a difference between two values of J near `evaluation`."""
        error = self.estimate_residual_rounding(evaluation.params)
        slopes = self.objective.loss.grad(self.objective.sample_batch.y, self._predict_sample(evaluation.params))
        loss_error = slopes.abs().mean(1) * error + self._compute_residual_loss(error)
        return 10 * ROUNDING_RTOL * evaluation.value + 2 * loss_error

    def has_decreased(self, new: Evaluation, old: Evaluation, min_decrease: Tensor | float = 0.0) -> Tensor:
        """Mark the fits whose smoothed J fell by at least `min_decrease`.

        A change within the rounding error of J is recomputed from the two gradients, by the trapezoidal rule.
        """
        change = new.smoothed_value - old.smoothed_value
        is_unresolved = change.abs() <= self.estimate_value_rounding(old)
        if not is_unresolved.any():
            return change <= -min_decrease
        step = new.params - old.params
        integral = (new.gradient + old.gradient).dot(step) / 2
        if not self.objective.penalty.is_smooth:
            integral += self.objective.penalty.compute_l1_change(old.params.coef, step.coef)
        return torch.where(is_unresolved, integral, change) <= -min_decrease

    @_cache_last_result
    def estimate_residual_rounding(self, params: Params) -> Tensor:
        """Estimate the rounding error of a typical residual."""
        magnitude = self._target_center.abs() + self._target_spread
        if self.objective.link == IDENTITY:
            mean, scale = self.objective.scaler
            magnitude = magnitude + params.coef.abs() @ (1 + (mean / scale).abs())
        return ROUNDING_RTOL * magnitude

    def compute_initial_smoothing(self, params: Params) -> Tensor:
        """Return a smoothing (fits, 1) whose quadratic region covers the median residual at `params`."""
        if self.objective.is_least_squares:
            return torch.zeros_like(params.intercept)
        residual = self.compute_median_residual(params)
        return self.objective.loss.compute_initial_smoothing(1.5 * torch.where(residual > 0, residual, 1.0)[:, None])

    def compute_median_residual(self, params: Params) -> Tensor:
        """Return the median magnitude of the sample's nonzero residuals."""
        return _compute_median_magnitude(self._perfect_predictions - self._predict_sample(params))

    @_cache_last_result
    def _predict_sample(self, params: Params) -> Tensor:
        return self.objective.make_datafit().predict(self.objective.sample_batch.design, params)

    @_cache_last_result
    def _compute_median_loss(self, params: Params) -> Tensor:
        """Return the median weighted loss of the sample's rows.

        A nonsmooth loss interpolates one row per parameter, so that fraction of the lowest losses is skipped.
        """
        objective, sample = self.objective, self.objective.sample_batch
        losses = sample.weight * objective.loss.value(sample.y, self._predict_sample(params))
        if objective.has_missing_targets:
            losses = losses.masked_fill(sample.y.isnan(), torch.nan)
        skipped_fraction = 0.0
        if not objective.loss.is_smooth:
            parameters_per_row = (objective.terms.term_count + 1) / objective.rows.row_count
            skipped_fraction = min(MAX_INTERPOLATED_FRACTION, parameters_per_row)
        return _compute_row_quantiles(losses, (1 + skipped_fraction) / 2)

    def _compute_residual_loss(self, residual: Tensor) -> Tensor:
        """Return the loss of a prediction that misses the median target by `residual`."""
        loss, y = self.objective.loss, self._median_target[:, None]
        return loss.value(y, loss.perfect_prediction(y) + residual[:, None])[:, 0].nan_to_num(0).clamp(min=0)

    @cached_property
    def _median_target(self) -> Tensor:
        return _compute_row_quantiles(self.objective.sample_batch.y)

    @cached_property
    def _perfect_predictions(self) -> Tensor:
        """The sample's targets on the scale of the predictions, which `_target_center` and `_target_spread` use too."""
        y = self.objective.sample_batch.y
        return torch.where(y.isnan(), y, self.objective.loss.perfect_prediction(y).nan_to_num(0, 0, 0))

    @cached_property
    def _target_center(self) -> Tensor:
        return _compute_row_quantiles(self._perfect_predictions)

    @cached_property
    def _target_spread(self) -> Tensor:
        return _compute_median_magnitude(self._perfect_predictions - self._target_center[:, None])


def _compute_row_quantiles(values: Tensor, quantile: float = 0.5) -> Tensor:
    """NaN, as for a missing target cell, is skipped. A row with nothing else gives 0."""
    indices = (quantile * ((~values.isnan()).sum(1, keepdim=True, dtype=values.dtype) - 1)).long()
    return values.sort(dim=1).values.gather(1, indices.clamp(min=0))[:, 0].nan_to_num(0, torch.inf, -torch.inf)


def _compute_median_magnitude(values: Tensor) -> Tensor:
    """Return the median absolute value of the elements that are neither 0 nor NaN, in each row of `values`."""
    magnitudes = values.abs().nan_to_num(0, torch.inf).sort(dim=1, descending=True).values
    median_index = ((magnitudes > 0).sum(1, keepdim=True) // 2).clamp(max=magnitudes.shape[1] - 1)
    return magnitudes.gather(1, median_index)[:, 0]
