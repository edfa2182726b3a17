"""The equal-weighted cosine estimator (Lazarus, Lewis, Stock and Watson 2018), with adaptive bandwidths.

The long-run variance of a series is the mean power of its lowest cosine frequencies, whose number, the bandwidth, is
also its degrees of freedom. The series here are the scores' sums by period, along directions of the basis that are
ordered by persistence. Each direction has its own bandwidth, and multiplies the variance of an estimator that ignores
time. So the result is positive semidefinite and of full rank for any number of terms.

Powers are normalized so that independent rows give 1, and have the frequencies on their last axis.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from torchreg.data.blocks import Block
from torchreg.inference.covariance import Covariance
from torchreg.inference.label_sums import MAX_BATCH_ELEMENTS, reduce_labeled
from torchreg.inference.sandwich import Sandwich
from torchreg.linalg.dispatch import NativeArray
from torchreg.linalg.factorization import MEAT_EIGENVALUE_RTOL
from torchreg.linalg.group_products import sum_products_by_group
from torchreg.linalg.group_sums import GroupSums
from torchreg.solvers.base import split_targets

MAX_BINS = 2048  # of adjacent periods
MIN_BANDWIDTH = 4
MAX_LEVERAGE = 0.4  # of the inputs on a band of frequencies. An intercept and a trend reach it on the narrowest band
DETECTION_LEVEL = 0.1  # Bonferroni's bound for all tests of one target's scores. It errs on about 3% of targets
STRICT_LEVEL = 0.005  # of a test that is conclusive alone
LENIENT_LEVEL = 0.25  # of a test whose false rejection only costs degrees of freedom
NARROWING_LEVEL = 0.1  # of the test that the spectrum falls beyond the bandwidth


class _PeriodSums(NamedTuple):
    """Sums over the bins that have rows, in time order. The last two weight each row by the root of its weight."""

    scores: np.ndarray  # (targets, functions, bins)
    basis: np.ndarray  # (functions, bins)
    residuals: np.ndarray  # (targets, bins)
    period_count: int  # in those bins


class _Adjustment(NamedTuple):
    """Every field but the first is (targets, directions)."""

    directions: np.ndarray  # (functions, directions), orthonormal
    variances: np.ndarray  # of the baseline
    inflation: np.ndarray  # the factors on `variances`
    bandwidths: np.ndarray  # infinite where the baseline holds
    is_drifting: np.ndarray

    def compute_df(self, baseline_df: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the (targets, coefficients) degrees of freedom, with NaN where most of the variance drifts.

        They are the harmonic mean of the directions', weighted by their shares of the coefficient's variance.
        """
        loadings, variances = np.square(self.directions.T @ values), self.variances * self.inflation
        totals = variances @ loadings
        reciprocals = (variances / self.bandwidths) @ loadings
        reciprocals += (variances * np.isinf(self.bandwidths)) @ loadings / baseline_df
        df = np.where(totals > 0, np.minimum(baseline_df, totals / reciprocals), baseline_df)
        return np.where((variances * self.is_drifting) @ loadings > totals / 2, np.nan, df)

    def compute_variance_ratios(self, values: np.ndarray) -> np.ndarray:
        """Return the (targets, coefficients) factors on the baseline's variances."""
        loadings = np.square(self.directions.T @ values)
        return np.fmax(1, (self.variances * self.inflation) @ loadings / (self.variances @ loadings))

    def scale_meat(self, meat: np.ndarray) -> np.ndarray:
        if meat.ndim == 1:
            return meat * self.inflation.mean(1)
        scaling = (self.directions * np.sqrt(self.inflation)[:, None]) @ self.directions.T
        return scaling @ meat @ scaling


def adjust_for_time(baseline: Covariance, sandwich: Sandwich) -> Covariance:
    """Return `baseline`, which has `coefficient_df`, or a larger covariance if some scores are dependent in time."""
    if baseline.coefficient_df is None or not (function_count := len(sandwich.fit.basis)):
        return baseline
    indices, values = sandwich.coefficient_indices, sandwich.coefficient_values
    meat, df = baseline.meat.copy(), baseline.coefficient_df.copy()
    variances = None if baseline.coefficient_variance is None else baseline.coefficient_variance.copy()
    is_adjusted = False
    for targets in split_targets(len(meat), max(1, MAX_BATCH_ELEMENTS // (function_count * MAX_BINS))):
        if (sums := _sum_by_period(sandwich.select_targets(targets))) is None:
            break
        with np.errstate(divide="ignore", invalid="ignore"):
            if adjustment := _estimate_adjustment(sums, baseline, sandwich, targets):
                meat[targets] = adjustment.scale_meat(meat[targets])
                df[targets, indices] = adjustment.compute_df(df[targets, indices], values)
                if variances is not None:
                    variances[targets, indices] *= adjustment.compute_variance_ratios(values)
                is_adjusted = True
    if not is_adjusted:
        return baseline
    has_drift = bool((np.isnan(df) > np.isnan(baseline.coefficient_df)).any())
    return replace(
        baseline, kind="cosine", meat=meat, coefficient_df=df, coefficient_variance=variances, has_drift=has_drift
    )


def _estimate_adjustment(
    sums: _PeriodSums, baseline: Covariance, sandwich: Sandwich, targets: slice
) -> _Adjustment | None:
    """Return None if the scores in `sums`, which are those of `targets`, show no dependence."""
    directions, basis_power = _find_directions(sums.basis)
    if baseline.coefficient_variance is None:
        variances = np.einsum("tij,ij->tj", baseline.meat[targets] @ directions, directions)
    else:  # without a matrix, average over the coefficients that load on each direction
        ratios = baseline.coefficient_variance[targets, sandwich.coefficient_indices]
        ratios = np.nan_to_num(ratios / np.square(sandwich.coefficient_values).sum(0))
        shares = np.square(directions.T @ sandwich.coefficient_directions)
        variances = ratios @ shares.T / shares.sum(1)
    is_measured = variances > MEAT_EIGENVALUE_RTOL * variances.max(1, keepdims=True)
    score_power = _compute_power(directions.T @ sums.scores) / np.where(is_measured, variances, np.inf)[..., None]
    residual_power = _compute_power(sums.residuals) / sandwich.fit.mse[targets, None]
    is_dependent = _detect_dependence(score_power, basis_power, residual_power, baseline)
    if not is_dependent.any():
        return None
    bandwidths, long_run_power = _estimate_long_run_power(score_power, basis_power, sandwich.objective.rows.row_count)
    is_autocorrelated = is_dependent & (bandwidths < score_power.shape[-1] - 1)
    return _Adjustment(
        directions,
        variances,
        inflation=np.where(is_dependent, np.fmax(1, long_run_power), 1),
        bandwidths=np.where(is_dependent, bandwidths, np.inf),
        is_drifting=is_autocorrelated & _find_drifting(basis_power, residual_power, sums.period_count),
    )


def _sum_by_period(sandwich: Sandwich) -> _PeriodSums | None:
    """Make one pass. Rows without a time are skipped, and the sums scaled up. Return None if there are too few bins."""
    rows, timeline = sandwich.objective.rows, sandwich.objective.rows.store.timeline
    first_period = int(bool(timeline and timeline.undated_count))
    period_count = (len(timeline.row_counts) if timeline else rows.total_row_count) - first_period
    if period_count <= MIN_BANDWIDTH:
        return None
    bin_width = math.ceil(period_count / MAX_BINS)
    bin_count = math.ceil(period_count / bin_width)
    target_count, function_count = len(sandwich.fit.mse), len(sandwich.fit.basis)

    def sum_block(block: Block, bins: Tensor) -> tuple[GroupSums, GroupSums]:
        basis, residual, weight = sandwich.compute_factors(block)
        root = weight.sqrt()
        factor_sums = GroupSums.from_codes(bins, bin_count, torch.cat([root[None], basis, residual]).mul_(root))
        if target_count == 1:
            return GroupSums.from_codes(bins, bin_count, basis * (weight * residual)), factor_sums
        return sum_products_by_group(residual * weight, basis, bins, bin_count), factor_sums

    def get_bins(indices: NativeArray) -> NativeArray:
        return (rows.store.get_periods(indices) - first_period) // bin_width

    result_bytes = 8 * (1 + target_count) * function_count * bin_count
    sized_rows = rows.with_block_size_hint(32 * (target_count + function_count), result_bytes)
    scores, factors = (sums.to_array() for sums in reduce_labeled(sized_rows, get_bins, sum_block))
    if len(bins := np.flatnonzero(factors[0])) <= MIN_BANDWIDTH:
        return None
    scale = 1 / math.sqrt(factors[0].sum())  # the weights of all rows sum to 1
    basis, residuals = np.split(scale * factors[1:, bins], [function_count])
    return _PeriodSums(
        scale * scores[:, bins].reshape(target_count, function_count, -1), basis, residuals, len(bins) * bin_width
    )


def _compute_power(sums: np.ndarray) -> np.ndarray:
    """Return the power of each frequency from 0, which for independent sums is the variance of their total."""
    return sums.shape[-1] * np.square(_transform_cosine(sums))


def _transform_cosine(sums: np.ndarray) -> np.ndarray:
    from scipy.fft import dct

    return dct(sums, norm="ortho")


def _find_directions(basis_sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return orthonormal columns that separate persistent functions from noisy ones, and each one's power.

    They depend on the inputs alone, so choosing them does not bias the variances.
    """
    amplitudes = _transform_cosine(basis_sums)
    bin_count = amplitudes.shape[1]
    directions = np.linalg.eigh((amplitudes / np.arange(1, bin_count + 1)) @ amplitudes.T)[1]
    return directions, bin_count * np.square(directions.T @ amplitudes)


def _list_test_bandwidths(frequency_count: int) -> np.ndarray:
    """Return ascending bandwidths. The last has all frequencies, and so detects only dependence within bins."""
    candidates = MIN_BANDWIDTH, _choose_initial_bandwidth(frequency_count), frequency_count // 3, frequency_count
    return np.array(sorted(set(candidates)))


def _choose_initial_bandwidth(frequency_count: int) -> int:
    return max(MIN_BANDWIDTH, int(0.4 * (frequency_count + 1) ** (2 / 3)))


def _detect_dependence(
    score_power: np.ndarray, basis_power: np.ndarray, residual_power: np.ndarray, baseline: Covariance
) -> np.ndarray:
    """Return the (targets, directions) mask of the scores with more low-frequency power than `baseline` allows."""
    bandwidths = _list_test_bandwidths(score_power.shape[-1] - 1)
    score_sums, basis_sums, residual_sums = (
        power[..., 1:].cumsum(-1)[..., bandwidths - 1] for power in (score_power, basis_power, residual_power)
    )
    means = score_sums / bandwidths
    residual_p = special.chdtrc(bandwidths, residual_sums)
    if baseline.cluster_counts:  # clusters allow autocorrelation, but not shocks that the rows of a period share
        residual_p = residual_p[:, -1:]
    else:  # HC3 is inflated by the leverages, which would hide dependence in a short series
        means /= np.minimum(1, means[..., -1:]) + 1e-300
    score_p = special.fdtrc(bandwidths, baseline.df[0], means).min(-1)
    is_detected = (score_p.min(1) * means[0].size < DETECTION_LEVEL) | (residual_p.min(1) < STRICT_LEVEL)
    is_persistent = special.chdtrc(bandwidths, basis_sums + basis_power[:, :1]).min(-1) < 10 * STRICT_LEVEL
    return is_detected[:, None] & (score_p < np.where(is_persistent, LENIENT_LEVEL, STRICT_LEVEL))


def _estimate_long_run_power(
    score_power: np.ndarray, basis_power: np.ndarray, row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bandwidths and the mean power within them, both (targets, directions).

    A bandwidth is halved until the spectrum is flat up to four times its frequency. Without autocorrelation it has all
    frequencies, which is clustering by period.
    """
    frequency_count = score_power.shape[-1] - 1
    cumulative = score_power.cumsum(-1)  # frequency 0 has no power, by the normal equations

    def is_falling(bandwidth: int, stop: int, level: float) -> np.ndarray:
        low, high = cumulative[..., bandwidth], cumulative[..., stop] - cumulative[..., bandwidth]
        return special.fdtrc(bandwidth, stop - bandwidth, low / bandwidth / high * (stop - bandwidth)) < level

    bandwidth = _choose_initial_bandwidth(frequency_count)
    bandwidths = np.full(cumulative.shape[:-1], bandwidth)
    while bandwidth > MIN_BANDWIDTH:
        is_narrowed = (bandwidths == bandwidth) & is_falling(bandwidth, 4 * bandwidth, NARROWING_LEVEL)
        bandwidths[is_narrowed] = bandwidth = max(MIN_BANDWIDTH, bandwidth // 2)
    tests = [is_falling(width, frequency_count, LENIENT_LEVEL) for width in _list_test_bandwidths(frequency_count)[:-1]]
    bandwidths[~np.any(tests, axis=0)] = frequency_count

    # The fit removes power from the residuals where the inputs have theirs, so correct for that leverage as HC3 does.
    band_shares = basis_power.cumsum(-1) / row_count
    slow_shares = band_shares[np.arange(len(band_shares)), np.minimum(4 * bandwidths, frequency_count)]
    leverages = np.minimum(MAX_LEVERAGE, slow_shares * band_shares.sum(0)[bandwidths] / (bandwidths + 1))
    band_power = np.take_along_axis(cumulative, bandwidths[..., None], -1)[..., 0]
    return bandwidths, band_power / bandwidths / (1 - leverages) ** 2


def _find_drifting(basis_power: np.ndarray, residual_power: np.ndarray, period_count: int) -> np.ndarray:
    """Return the (targets, directions) mask of functions that share too few frequencies with the residuals for a test.

    Two random walks share about ten, however long they are.
    """
    # With one row in each period, the powers would sum to `period_count`, but binning drops the high frequencies.
    basis_shares, shares = (
        power / power.sum(1, keepdims=True).clip(period_count) for power in (basis_power, residual_power)
    )
    # An intercept and a trend remove the two lowest frequencies, so extrapolate those from the next four.
    shares[:, :2] = np.maximum(shares[:, :2], shares[:, 2:6].mean(1, keepdims=True) / 4)
    return 1 / (shares @ basis_shares.T) < min(period_count / 3, np.clip(period_count / 10, 15, 40))
