"""The distribution of a new row's noise, estimated from residuals: its scale and its shape."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from torchreg.inference.leverage import evaluate_functions
from torchreg.model.design import Design, OneHot
from torchreg.model.params import Coefficients

# A dependence of the scale on the weight, the prediction or a term is modeled only if a test finds it at this level.
SIGNIFICANCE_LEVEL = 0.004
MAX_NORMAL_STATISTIC = 20  # Jarque and Bera's, with a term for the mean. Under 1% of normal samples exceed it
WEIGHT_EXPONENT_RANGE = (-1, 2)
MIN_RELATIVE_SCALE = 1e-3
MAX_BIN_COUNT = 20
MIN_BIN_SIZE = 15
MIN_LEVEL_SIZE = 30  # smaller levels share one scale
MIN_STATISTIC_RATIO = 1.1  # a term replaces the prediction as the scale's argument from this ratio of statistics


@dataclass(frozen=True)
class CalibrationResiduals:
    """Residuals as (targets, rows) in ascending order. `weighted` and the flags serve runs of formats 1 and 2."""

    unweighted: np.ndarray
    weighted: np.ndarray | None  # times the square root of each row's weight, if rows have weights
    effective_row_count: np.ndarray  # (targets,): the number of independent rows that would be as informative
    is_signed: bool = True  # False if only the absolute values are known
    has_missing: bool = True  # whether the data had missing numbers, so that the residuals represent such rows
    has_unseen: bool = True  # the same for levels that were not in the training rows

    def select_target(self, target: int) -> "CalibrationResiduals":
        rows = slice(target, target + 1)
        weighted = None if self.weighted is None else self.weighted[rows]
        effective_count = self.effective_row_count[rows]
        return replace(self, unweighted=self.unweighted[rows], weighted=weighted, effective_row_count=effective_count)

    def compute_bounds(self, level: float, is_weighted: bool) -> np.ndarray:
        """Return the lower and upper bounds of a new residual as (2, targets), by split conformal prediction."""
        residuals = self.weighted if is_weighted and self.weighted is not None else self.unweighted
        count, effective_count = residuals.shape[1], self.effective_row_count
        quantile = (1 + level) / 2
        if self.is_signed and (rank := compute_conformal_rank(quantile, count)) <= count:
            bounds = residuals[:, [count - rank, rank - 1]].T
        else:  # too few residuals to locate each tail, so the interval is symmetric
            margin = np.sort(np.abs(residuals))[:, min(count, compute_conformal_rank(level, count)) - 1]
            bounds = np.array([-margin, margin])
        if not (self.is_signed and (effective_count < count).any()):
            return bounds
        # Dependent residuals understate their spread. Widen the interval by the factor that holds for normal residuals.
        mean, multiplier = residuals.mean(1), _compute_normal_multiplier(effective_count, quantile)
        bounds = mean + (bounds - mean) * multiplier / _compute_normal_multiplier(count, quantile)
        # If the independent rows are too few to contain the quantile, the tails are at least normal.
        is_too_few = (quantile * (effective_count + 1) > effective_count) & (effective_count < count)
        margin = multiplier * residuals.std(1)
        return np.where(
            is_too_few, [np.minimum(bounds[0], mean - margin), np.maximum(bounds[1], mean + margin)], bounds
        )


@dataclass(frozen=True)
class NoiseModel:
    """noise = sqrt(variance / weight^weight_exponent) * scale(argument) * e. Arrays have a row for each target.

    The scale interpolates `scales` at `knots`, and e has a mean square of 1. The argument is the prediction, or the
    linear function `argument_coef` of the terms where that is not 0.
    """

    variance: np.ndarray
    df: np.ndarray  # of `variance`
    weight_exponent: np.ndarray  # 1 for precision weights, and 0 for sampling weights
    default_weight_factor: np.ndarray  # the mean of weight^-weight_exponent, for new rows without a weight
    knots: np.ndarray  # (targets, bins): ascending arguments. NaN for an empty bin, and for a constant scale
    scales: np.ndarray  # (targets, bins)
    is_normal: np.ndarray
    residuals: CalibrationResiduals | None = None  # a sample of e, unless every target's is normal
    argument_coef: np.ndarray | None = None  # (targets, terms). None if it would be 0 for every target

    @classmethod
    def from_residuals(
        cls,
        residuals: np.ndarray,
        predictions: np.ndarray,
        weight: np.ndarray,
        variance_ratios: np.ndarray,
        effective_count: np.ndarray,
        design: Design | None,
    ) -> "NoiseModel":
        """Fit to (targets, rows) `residuals`, whose variances are `variance_ratios` times those of the noise.

        `effective_count` (targets,) is the number of independent rows that would be as informative. Without the rows'
        `design`, the scale can depend only on the prediction.
        """
        row_count = len(weight)
        ratios = np.broadcast_to(variance_ratios, residuals.shape)
        residuals = residuals / np.sqrt(ratios)
        exponent = _fit_weight_exponent(residuals, weight, effective_count)
        residuals *= weight ** (exponent[:, None] / 2)
        variance = np.average(residuals**2, axis=1, weights=ratios)
        roots = np.sqrt(np.abs(residuals))  # nearly normal, and resistant to outliers
        roots /= roots.mean(1, keepdims=True)
        arguments = predictions
        knots, scales, statistic = _fit_scales(roots, arguments, effective_count)
        coef = None if design is None else _select_argument(roots, design, statistic, effective_count)
        if design is not None and coef is not None:
            arguments = _compute_arguments(coef, design, predictions)
            knots, scales, _ = _fit_scales(roots, arguments, effective_count)
        row_scales = _interpolate_scales(knots, scales, arguments)
        residuals /= row_scales
        # Where the scale is small, a residual is mostly the fit's own error. Resample such rows less often.
        for target in np.flatnonzero(np.isfinite(knots).any(1)):
            totals = row_scales[target].clip(max=1).cumsum()
            indices = np.searchsorted(totals, (np.arange(row_count) + 0.5) / row_count * totals[-1])
            residuals[target] = residuals[target, indices]
        spread = np.sqrt(np.average(residuals**2, axis=1, weights=ratios))[:, None]
        residuals, scales = np.nan_to_num(residuals / spread), scales * spread / np.sqrt(variance)[:, None]

        mean, squares = residuals.mean(1), residuals * residuals
        skewness = (squares * residuals).mean(1) - 3 * mean
        kurtosis = np.nan_to_num((squares * squares).mean(1) / squares.mean(1) ** 2, nan=3) - 3
        is_normal = effective_count * (mean**2 + skewness**2 / 6 + kurtosis**2 / 24) < MAX_NORMAL_STATISTIC
        # A scale between two knots rests on the rows of about one bin.
        effective_count = (effective_count / np.isfinite(knots).sum(1).clip(1)).clip(min(2, row_count))
        df = np.minimum(ratios.clip(max=1).sum(1), np.where(effective_count < row_count, effective_count - 1, np.inf))
        sample = None
        if not is_normal.all():
            sample = CalibrationResiduals(np.sort(residuals.astype(np.float32)), None, effective_count)
        weight_factor = (weight ** -exponent[:, None]).mean(1)
        return cls(variance, df, exponent, weight_factor, knots, scales, is_normal, sample, coef)

    @property
    def mean_variance(self) -> np.ndarray:
        """The variance (targets,) at scale 1, averaged over the weights."""
        return self.variance * self.default_weight_factor

    def select_target(self, target: int) -> "NoiseModel":
        arrays: dict = {name: array[[target]] for name, array in vars(self).items() if isinstance(array, np.ndarray)}
        return NoiseModel(**arrays, residuals=self.residuals and self.residuals.select_target(target))

    def compute_scales(self, design: Design, predictions: np.ndarray) -> np.ndarray:
        """Return the scales (targets, rows) of the rows of `design`."""
        coef = self.argument_coef
        arguments = predictions if coef is None else _compute_arguments(coef, design, predictions)
        return _interpolate_scales(self.knots, self.scales, arguments)

    def compute_weight_factors(self, weight: np.ndarray | None) -> np.ndarray:
        """Return the factors (targets, rows or 1) by which `weight` (rows,) multiplies the variance."""
        return self.default_weight_factor[:, None] if weight is None else weight ** -self.weight_exponent[:, None]

    def compute_quantiles(self, level: float) -> np.ndarray:
        """Return the lower bound of e, its center and its upper bound, as (3, targets)."""
        normal = np.outer([-1, 0, 1], special.stdtrit(self.df, (1 + level) / 2))
        if self.residuals is None:
            return normal
        lower, upper = self.residuals.compute_bounds(level, is_weighted=False)
        if compute_conformal_rank(level, count := self.residuals.unweighted.shape[1]) > count:
            lower, upper = np.minimum(lower, normal[0]), np.maximum(upper, normal[2])
        center = self.residuals.unweighted.mean(1).clip(lower, upper)
        return np.where(self.is_normal, normal, [lower, center, upper])


def compute_conformal_rank(probability: float, count: int) -> int:
    """Return the smallest k such that a new value is below the k-th smallest of `count` with this `probability`."""
    return math.ceil(probability * (count + 1) - 1e-9)


def _compute_normal_multiplier(sample_size: np.ndarray | int, quantile: float) -> np.ndarray:
    """Return the `quantile` of a new normal value, in sample standard deviations above the sample mean."""
    return special.stdtrit(sample_size - 1, quantile) * np.sqrt((sample_size + 1) / (sample_size - 1))


def _fit_slope(magnitudes: np.ndarray, x: np.ndarray, effective_count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the slopes (targets,) of `magnitudes`, relative to their mean, on `x`, and whether each is significant."""
    y, x = magnitudes / magnitudes.mean(1, keepdims=True) - 1, x - x.mean(-1, keepdims=True)
    products, x_squares = (x * y).sum(1), (x * x).sum(-1)
    statistic = effective_count * products**2 / x_squares / (y * y).sum(1)
    return products / x_squares, special.chdtrc(1, statistic) < SIGNIFICANCE_LEVEL


def _fit_weight_exponent(residuals: np.ndarray, weight: np.ndarray, effective_count: np.ndarray) -> np.ndarray:
    """Return each target's exponent by Fisher scoring, or 1 if the `residuals` do not contradict that."""
    exponent = np.ones(len(residuals))
    if weight.min() == weight.max():
        return exponent
    roots, log_weight = np.sqrt(np.abs(residuals)), np.log(weight)
    _, is_significant = _fit_slope(roots * weight**0.25, log_weight, effective_count)
    for _ in range(4 if is_significant.any() else 0):
        slope, _ = _fit_slope(roots * weight ** (exponent[:, None] / 4), log_weight, effective_count)
        exponent = np.where(is_significant, exponent - 4 * slope, 1).clip(*WEIGHT_EXPONENT_RANGE)
    return exponent


def _assign_bins(values: np.ndarray) -> np.ndarray:
    """Return the bin of each of `values` (series, rows). Bins have equal sizes, except that ties share a bin."""
    row_count = values.shape[1]
    bin_count = min(MAX_BIN_COUNT, max(2, row_count // MIN_BIN_SIZE), int(row_count**0.35) + 1)
    # Rounded, so that values which differ only by rounding errors share a bin.
    keys = ((values - values.mean(1, keepdims=True)) / values.std(1, keepdims=True)).round(6)
    edges = np.sort(keys)[:, np.arange(1, bin_count) * row_count // bin_count]
    return sum((keys >= edge[:, None] for edge in edges.T), np.zeros(keys.shape, int))


def _average_by_bin(values: np.ndarray, bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sizes and the means of `values` (targets, rows) by bin. `bins` is (targets or 1, rows)."""
    bin_count = bins.max() + 1
    if len(bins) == 1:  # a matrix product is several times faster for many targets
        indicators = (np.arange(bin_count) == bins.T).astype(float)
        return indicators.sum(0, keepdims=True), values @ indicators / indicators.sum(0)
    indices, size = (bins + bin_count * np.arange(len(values))[:, None]).ravel(), len(values) * bin_count
    counts, sums = (np.bincount(indices, part, size).reshape(-1, bin_count) for part in (None, values.ravel()))
    return counts, sums / counts


def _analyze_variance(
    roots: np.ndarray, bins: np.ndarray, precision: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the means of `roots` by bin, the chi-squared statistics minus their degrees of freedom, and p-values.

    `precision` (targets,) is the effective row count over the sum of squares of `roots` around their mean.
    """
    counts, means = _average_by_bin(roots, bins)
    statistic = precision * np.nansum(counts * (means - 1) ** 2, axis=1)
    df = np.count_nonzero(counts, axis=1) - 1
    return means, np.nan_to_num(statistic - df), np.where(df > 0, special.chdtrc(df, statistic), np.nan)


def _fit_scales(
    roots: np.ndarray, arguments: np.ndarray, effective_count: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean argument and the relative scale in each bin, and the statistics of `_analyze_variance`.

    `roots` are sqrt |residual| over its mean. A target's knots are NaN unless that test or a trend is significant.
    """
    bins = _assign_bins(arguments)
    means, statistic, p_value = _analyze_variance(roots, bins, effective_count / ((roots - 1) ** 2).sum(1))
    is_varying = (p_value < SIGNIFICANCE_LEVEL) | _fit_slope(roots, bins, effective_count)[1]
    _, knots = _average_by_bin(arguments, bins)
    return np.where(is_varying[:, None], knots, np.nan), (means**2).clip(MIN_RELATIVE_SCALE), statistic


def _select_argument(
    roots: np.ndarray, design: Design, prediction_statistic: np.ndarray, effective_count: np.ndarray
) -> np.ndarray | None:
    """Return `NoiseModel.argument_coef`: the dense term or category that explains each target's `roots` best.

    A category's coefficients are its levels' mean `roots`. The tests have a Bonferroni correction.
    """
    dense, starts = design.dense.numpy(force=True), np.cumsum(design.column_counts)
    coef, best = np.zeros((len(roots), starts[-1])), MIN_STATISTIC_RATIO * prediction_statistic.clip(0)
    precision = effective_count / ((roots - 1) ** 2).sum(1)

    def update_best(bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mask of the targets that `bins` explain best so far, and their means by bin."""
        means, statistic, p_value = _analyze_variance(roots, bins, precision)
        is_best = (statistic > best) & (p_value * (dense.shape[1] + len(design.sparse)) < SIGNIFICANCE_LEVEL)
        best[is_best], coef[is_best] = statistic[is_best], 0
        return is_best, np.nan_to_num(means[is_best], nan=1)

    for index, column in enumerate(dense.T):
        coef[update_best(_assign_bins(column[None]))[0], index] = 1
    for start, part in zip(starts, design.sparse, strict=False):
        if isinstance(part, OneHot) and part.values is None:
            codes = part.codes.numpy(force=True)
            is_large = np.bincount(codes, minlength=part.column_count) >= MIN_LEVEL_SIZE
            level_bins = is_large.cumsum() * is_large
            is_best, means = update_best(level_bins[codes[None]])
            coef[is_best, start : start + part.column_count] = means[:, level_bins]
    return coef if coef.any() else None


def _compute_arguments(coef: np.ndarray, design: Design, predictions: np.ndarray) -> np.ndarray:
    values = evaluate_functions(Coefficients(coef, np.zeros(len(coef))), design)
    return np.where(coef.any(1)[:, None], values, predictions)


def _interpolate_scales(knots: np.ndarray, scales: np.ndarray, arguments: np.ndarray) -> np.ndarray:
    """The root of the scale is linear between knots, and beyond an end at which it rises. Otherwise it is constant.

    Farther from the knots than their range, it is the scale itself that rises linearly.
    """
    result = np.ones(arguments.shape)
    for target in np.flatnonzero(np.isfinite(knots).any(1)):
        mask = np.isfinite(knots[target])
        x, roots, argument = knots[target, mask], np.sqrt(scales[target, mask]), arguments[target]
        root, step = np.interp(argument, x, roots), max(1, len(x) // 5)
        for end, inner in (0, step), (-1, -1 - step):
            if roots[end] > roots[inner]:
                distance = ((argument - x[end]) / (x[end] - x[inner])).clip(0)
                max_distance = (x[-1] - x[0]) / abs(x[end] - x[inner])
                root += (roots[end] - roots[inner]) * distance.clip(max=max_distance)
                result[target] *= (distance / max_distance).clip(1)
        result[target] *= root**2
    return result
