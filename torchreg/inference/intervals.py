"""Prediction intervals, and intervals for the mean.

`level` is the coverage probability, and `kind` is "prediction" or "mean".
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special
from torch import Tensor

from torchreg.data.blocks import TargetIndex
from torchreg.errors import InputError
from torchreg.inference.covariance import Covariance
from torchreg.inference.leverage import MAX_NULL_SPACE_DISTANCE, Leverage, evaluate_functions
from torchreg.inference.noise import CalibrationResiduals, NoiseModel, compute_conformal_rank
from torchreg.model.design import Design, OneHot
from torchreg.model.links import Linearized
from torchreg.model.params import Coefficients

FREQUENCY_BIN_COUNT = 8


class NewRows(NamedTuple):
    """A block of rows to predict. Tensors are (targets, rows) unless stated otherwise."""

    design: Design  # after imputation
    weight: np.ndarray | None  # (rows,)
    is_imputed: np.ndarray  # (rows,)
    is_unseen: np.ndarray  # (rows,): whether the row has a level that training did not have
    has_new_level: np.ndarray  # (rows,): whether any such level is not merely a missing cell
    point: Linearized
    slopes: Tensor  # (targets, terms): the model's coefficients of the unstandardized terms
    imputation_variance: Tensor | None  # of the prediction. None if no cell is imputed, or without a `Calibration`

    def select_targets(self, targets: TargetIndex) -> "NewRows":
        point = Linearized._make(None if field is None else field[targets] for field in self.point)
        variance = None if self.imputation_variance is None else self.imputation_variance[targets]
        return self._replace(point=point, slopes=self.slopes[targets], imputation_variance=variance)


@dataclass(frozen=True)
class Calibration:
    """A new row's error is its noise plus the errors of the fit, of its imputed cells and of its unseen levels.

    Each tail of the noise and that of the other errors, which count as normal, add in quadrature.
    """

    noise: NoiseModel
    leverage: Leverage
    leverage_factor: np.ndarray  # (targets,): converts a leverage to a variance, given the loss and the weights
    design_effect: np.ndarray  # (targets,): multiplies the variance from `leverage.basis`, as for dependent rows
    unseen_factors: np.ndarray  # (targets, sparse groups): undo a penalty's shrinkage of the variance between levels
    # (targets, sparse groups, frequency bins): the least variance of the fit at a level, over that of the noise.
    # A lasso biases rare levels the most. None without a lasso or without levels.
    min_level_variances: np.ndarray | None = None

    def select_target(self, target: int) -> "Calibration":
        arrays: dict = {name: array[[target]] for name, array in vars(self).items() if isinstance(array, np.ndarray)}
        return Calibration(self.noise.select_target(target), self.leverage.select_target(target), **arrays)

    def compute_offsets(self, rows: NewRows, level: float) -> np.ndarray:
        """Return the bounds minus the prediction as (2, targets, rows), with NaN outside the training rows' span."""
        noise = self.noise
        scales = noise.compute_scales(rows.design, rows.point.prediction.numpy(force=True))
        deviation = scales * np.sqrt(noise.variance[:, None] * noise.compute_weight_factors(rows.weight))
        basis_part, diagonal_part = self.leverage.compute_parts(rows.design, rows.point)
        variance = self.leverage_factor[:, None] * (
            self.design_effect[:, None] * basis_part + scales**2 * diagonal_part
        )
        for index, part in enumerate(rows.design.sparse):
            if self.min_level_variances is not None and isinstance(part, OneHot):
                bins = compute_frequency_bins(part)
                ratios = self.min_level_variances[:, index, bins] * (bins >= 0)
                variance = np.maximum(variance, ratios * scales**2 * noise.mean_variance[:, None])
        if rows.imputation_variance is not None:
            variance += rows.imputation_variance.numpy(force=True)
        squared_margin = special.stdtrit(noise.df[:, None], (1 + level) / 2) ** 2 * variance
        if rows.is_unseen.any():
            squared_margin += self._compute_unseen_margins(rows, level)
        lower, center, upper = noise.compute_quantiles(level)[..., None] * deviation
        lower_margin, upper_margin = (np.sqrt((bound - center) ** 2 + squared_margin) for bound in (lower, upper))
        offsets = np.array([center - lower_margin, center + upper_margin])
        offsets[..., self.leverage.find_rows_outside_span(rows.design, rows.is_imputed)] = np.nan
        return offsets

    def compute_level_variances(
        self, rows: NewRows, basis_values: np.ndarray, design_effects: np.ndarray
    ) -> np.ndarray:
        """Return the variance (targets, rows) that demeaned levels add to a mean, with NaN outside the span.

        `basis_values` (functions, rows) are those of the covariance's basis, whose share of the leverage is excluded.
        """
        leverage = self.leverage
        basis_part, diagonal_part = leverage.compute_parts(rows.design, rows.point)
        basis_part = (basis_part - (basis_values**2).sum(0) / leverage.total_weight).clip(0)
        for part, effects in zip(rows.design.sparse, design_effects.T, strict=True):
            if isinstance(part, OneHot):
                level_weights = part.level_frequencies[part.codes].numpy(force=True) * leverage.total_weight
                basis_part = basis_part + (effects[:, None] - 1) / np.where(level_weights > 0, level_weights, np.inf)
        scales = self.noise.compute_scales(rows.design, rows.point.prediction.numpy(force=True))
        variance = self.leverage_factor[:, None] * (basis_part + scales**2 * diagonal_part)
        return np.where(leverage.find_rows_outside_span(rows.design, rows.is_imputed), np.nan, variance)

    def _compute_unseen_margins(self, rows: NewRows, level: float) -> np.ndarray:
        """Return the squared margins (targets, rows) of t intervals for the effects of unseen levels."""
        margins = np.zeros(rows.point.prediction.shape)
        _, *effects = rows.slopes.split(rows.design.column_counts, dim=1)
        for part, part_effects, factors in zip(rows.design.sparse, effects, self.unseen_factors.T, strict=True):
            if isinstance(part, OneHot) and (is_unseen := (part.codes < 0).numpy(force=True)).any():
                variance = factors[:, None] * part.compute_unseen_variance(part_effects).numpy(force=True)
                count, probability = part.column_count, (1 + level) / 2
                # A missing cell hides a known level, so the variance between the levels has no sampling error.
                missing_factor = special.ndtri(probability) ** 2 * (count - 1) / (count + 1)
                factor = np.where(rows.has_new_level, special.stdtrit(count - 1, probability) ** 2, missing_factor)
                margins += np.where(is_unseen, factor, 0) * variance
        derivative = rows.point.eta_derivative
        return margins if derivative is None else margins * derivative.numpy(force=True) ** 2


@dataclass(frozen=True)
class Intervals:
    """Which intervals a model supports, and the data for those that do not come from its covariance."""

    has_mean_interval: bool = False  # whether the covariance is that of the saved model
    uses_formula: bool = False  # whether the prediction interval is the textbook's
    default_weight: float = 1.0  # in the textbook interval, for new rows without a weight
    residuals: CalibrationResiduals | None = None  # in a run of format 1 or 2, in place of a calibration
    unavailable_reason: str = ""  # why there is no prediction interval
    calibration_source: Calibration | Callable[[], Calibration] | None = None  # a function is picklable
    validation_row_count: int | None = None  # if the interval needs validation rows, whose number limits `level`
    # (targets, sparse groups): of a level's mean. Set if `calibration` adds demeaned levels to the covariance.
    level_design_effects: np.ndarray | None = None
    # (targets,): multiplies the width for a row with a missing cell or an unseen level. None stands for 1.
    incomplete_row_factors: np.ndarray | None = None

    @property
    def calibration(self) -> Calibration | None:
        if callable(source := self.calibration_source):
            source = source()
            object.__setattr__(self, "calibration_source", source)  # frees the sample of rows
        return source

    def detach_from_model(self) -> None:
        """Copy a pending `calibration_source`, which shares its terms and scaler with the model."""
        if callable(source := self.calibration_source):
            object.__setattr__(self, "calibration_source", copy.deepcopy(source))

    def select_target(self, target: int) -> "Intervals":
        residuals = self.residuals and self.residuals.select_target(target)
        calibration = self.calibration and self.calibration.select_target(target)
        arrays: dict = {name: array[[target]] for name, array in vars(self).items() if isinstance(array, np.ndarray)}
        return replace(self, residuals=residuals, calibration_source=calibration, **arrays)

    def validate_request(self, level: float, kind: str) -> None:
        """Raise `InputError` if the model has no such interval."""
        if kind == "mean" and not self.has_mean_interval:
            raise InputError(
                "An interval for the mean needs this model's own standard errors, which only an exact, unpenalized "
                "least-squares fit to complete rows has. With absorbed or very many levels, it also needs only one "
                "large category, no --cluster or --group, and no slopes by level on rows in time order. Ask for a "
                "prediction interval, or train such a model."
            )
        if self.uses_covariance(kind):
            return
        if self.residuals is None and self.calibration_source is None:
            raise InputError(f"This model has no valid prediction interval: {self.unavailable_reason}")
        count = self.residuals.unweighted.shape[1] if self.residuals else self.validation_row_count
        if count is not None and compute_conformal_rank(level, count) > count:
            raise InputError(
                f"An interval at {level:g} needs {math.ceil(level / (1 - level) - 1e-9)} validation rows, and this "
                f"model had {count}. Lower --interval, or train with a larger --validation."
            )

    def uses_covariance(self, kind: str) -> bool:
        return kind == "mean" or self.uses_formula

    def uses_calibration(self, kind: str) -> bool:
        return kind != "mean" and self.calibration_source is not None

    def compute_offsets(self, covariance: Covariance | None, rows: NewRows, level: float, kind: str) -> np.ndarray:
        """Return the lower and upper bounds minus the prediction, as (2, targets, rows). NaN if no estimate exists."""
        if self.uses_calibration(kind):
            assert self.calibration is not None
            offsets = self.calibration.compute_offsets(rows, level)
            if self.incomplete_row_factors is None:
                return offsets
            factors = np.where(rows.is_imputed | rows.is_unseen, self.incomplete_row_factors[:, None], 1)
            return offsets.mean(0) + (offsets - offsets.mean(0)) * factors
        design, weight = rows.design, rows.weight
        is_withheld = rows.is_imputed | rows.is_unseen
        if self.uses_covariance(kind):
            assert covariance is not None
            values = evaluate_functions(covariance.basis, design)
            variance = np.where(covariance.has_unit_leverage(values), np.nan, covariance.compute_variances(values))
            if covariance.level_variance is not None:
                level_variance = Coefficients(covariance.level_variance[None], np.zeros(1))
                variance += covariance.meat[:, None] * evaluate_functions(level_variance, design)
            elif self.level_design_effects is not None and self.calibration:
                variance += self.calibration.compute_level_variances(rows, values, self.level_design_effects)
            if kind != "mean":
                variance += covariance.sigma2[:, None] / (self.default_weight if weight is None else weight)
            margin = special.stdtrit(covariance.df[:, None], (1 + level) / 2) * np.sqrt(variance)
            offsets = np.array([-margin, margin])
        else:
            residuals = self.residuals
            assert residuals is not None
            weight = None if residuals.weighted is None else weight
            scales = np.ones(len(design.dense)) if weight is None else np.sqrt(weight)
            offsets = residuals.compute_bounds(level, weight is not None)[..., None] / scales
            is_withheld = (rows.is_imputed & (not residuals.has_missing)) | (
                rows.is_unseen & (not residuals.has_unseen)
            )
        if self.has_mean_interval and covariance is not None:
            is_withheld |= (np.abs(evaluate_functions(covariance.null, design)) > MAX_NULL_SPACE_DISTANCE).any(axis=0)
        offsets[..., is_withheld] = np.nan
        return offsets


def compute_frequency_bins(part: OneHot) -> np.ndarray:
    """Return each row's bin, or -1 for an unseen level. Bin k starts at 2^k times the rarest level's frequency."""
    frequencies, codes = part.level_frequencies.numpy(force=True), part.codes.numpy(force=True)
    ratios = frequencies[codes] / frequencies.min(where=frequencies > 0, initial=1)
    return np.where(codes < 0, -1, np.log2(1.001 * ratios.clip(1)).astype(np.int64).clip(max=FREQUENCY_BIN_COUNT - 1))
