"""The pipeline's step for intervals: choose the rows that calibrate them, and calibrate on first use."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import Block, take_rows
from torchreg.data.deferred import DeferredCall, copy_sample
from torchreg.data.rows import Rows
from torchreg.inference.dependence import estimate_dependence, estimate_level_dependence
from torchreg.inference.estimates import Estimates
from torchreg.inference.intervals import FREQUENCY_BIN_COUNT, Calibration, Intervals, compute_frequency_bins
from torchreg.inference.leverage import Leverage, evaluate_functions, prepare_leverage
from torchreg.inference.noise import NoiseModel
from torchreg.model.design import Design, OneHot
from torchreg.model.params import Params
from torchreg.model.terms import Terms
from torchreg.objective.datafit import Datafit
from torchreg.objective.losses import SquaredError
from torchreg.objective.moments import count_dense_terms
from torchreg.objective.objective import Objective
from torchreg.preprocessing.first_pass import TrainingStatistics
from torchreg.runtime.devices import CPU
from torchreg.solvers.base import SolverResult
from torchreg.solvers.fixed_effects.least_squares import DemeanedLeastSquares
from torchreg.solvers.fixed_effects.plan import FixedEffectsPlan

MIN_ROWS_PER_TERM = 10  # from here, any fit overfits so little that the leverage corrects its training residuals
MIN_CALIBRATION_ROWS = 50  # a subset of the rows, such as the complete ones, is preferred only with this many
SAMPLE_BYTES = 2**20
MIN_SAMPLE_ROWS = 1000
MAX_SAMPLE_ROWS = 5000
MAX_SAMPLE_BYTES = 2**25  # takes precedence over `MIN_SAMPLE_ROWS`, down to `MIN_LARGE_SAMPLE_ROWS`
MIN_LARGE_SAMPLE_ROWS = 400
MAX_RETAINED_BYTES = 2**26  # on the host. A larger sample is calibrated at once
MAX_LEVERAGE = 0.99  # the residual of a training row with a higher leverage shows none of its noise
INDEPENDENT_KINDS = ("classical", "robust", "hc1")
DESIGN_EFFECT_ROWS = 63
MIN_DESIGN_EFFECT = 1.5  # a smaller estimate is likely to be a chance result, and counts as 1


class SolvedObjective(NamedTuple):
    objective: Objective
    statistics: TrainingStatistics
    params: Params  # of the saved solution
    exact: SolverResult | None  # the exact solver's result, if it ran


def prepare_intervals(
    final: SolvedObjective, validated: SolvedObjective, estimates: Estimates | None, is_tuned: bool, is_ordered: bool
) -> Intervals:
    """Return the intervals of `final`, whose `estimates` these are. `validated` is the fit before any refit.

    `is_tuned` means that the validation rows selected the model, and `is_ordered` that the rows are in time order.
    """
    objective, statistics = final.objective, final.statistics
    rows, terms = objective.rows, objective.terms
    is_unbiased = objective.penalty.is_zero and not is_tuned
    fit = final.exact.least_squares_fit if final.exact else None
    has_mean_interval, level_design_effects = False, None
    if estimates and is_unbiased and not statistics.is_filled:
        covariance, store, plan = estimates.covariance, rows.store, FixedEffectsPlan.from_terms(terms)
        has_mean_interval = covariance.level_variance is not None or plan is None
        if has_mean_interval and covariance.kind == "classical" and not is_ordered and store.group is None:
            return Intervals(has_mean_interval, True, objective.moments.weight / rows.row_count)
        # A level's residuals sum to 0, so they cannot show how clusters raise the variance of its effect.
        has_level_basis = isinstance(fit, DemeanedLeastSquares) and fit.has_level_basis
        is_in_time = is_ordered or store.timeline or covariance.kind == "hac"
        has_dependent_slopes = plan and plan.slope_keys and is_in_time  # their design effect is not estimated
        if plan and not has_mean_interval and store.cluster is None and has_level_basis and not has_dependent_slopes:
            has_mean_interval = True
            level_design_effects = np.ones((len(final.params), sum(group.is_sparse for group in terms.groups)))
            if is_in_time:
                level_design_effects = estimate_level_dependence(objective, final.params, list(plan.term_slices))

    rank = fit.rank if fit else terms.term_count + objective.intercept + objective.link.is_fitted
    is_least_squares = is_unbiased and isinstance(objective.loss, SquaredError)
    allows_training_rows = rows.row_count > rank if is_least_squares else rows.row_count >= MIN_ROWS_PER_TERM * rank
    validation = None if is_tuned else validated.statistics.validation
    source, source_rows, block = final, rows, None
    if validation and (is_ordered or not allows_training_rows):  # later rows show how errors grow with time
        block = _draw_sample(validated, validation)
        if not allows_training_rows or _find_seen_rows(block).sum() >= MIN_CALIBRATION_ROWS:
            source, source_rows = validated, validation
    if source_rows is rows and not allows_training_rows:
        cause = "no rows were held out. Train with --validation 0.2."
        if validated.statistics.validation:
            cause = "the validation rows were used for tuning. Train without that."
        return Intervals(has_mean_interval, unavailable_reason=f"it has too few rows for its terms, and {cause}")

    if source_rows is rows or block is None:
        block = _draw_sample(final, rows)
    sample = CalibrationSample(
        block=block,
        terms=source.objective.terms,
        datafit=source.objective.make_datafit(),
        params=source.params,
        is_held_out=source_rows is not rows,
        is_penalized=not objective.penalty.is_zero,
        is_lasso=bool(objective.penalty.l1.any()),
        dependence=estimate_dependence(source.objective, source.params, source_rows, is_ordered),
        source_row_count=source_rows.row_count,
        row_count=rows.row_count,
        rank=rank,
        build_leverage=prepare_leverage(objective, final.exact),
        estimates=estimates,
    )
    calibrate = DeferredCall(rows, CalibrationSample.fit_calibration, sample)
    is_retained = calibrate.is_on_gpu or len(block.y) * rows.store.bytes_per_row <= MAX_RETAINED_BYTES
    return Intervals(
        has_mean_interval,
        calibration_source=calibrate if is_retained else calibrate(),
        validation_row_count=None if allows_training_rows else len(block.y),
        level_design_effects=level_design_effects,
    )


@dataclass(frozen=True, kw_only=True)
class CalibrationSample:
    """Rows, and their fit: `terms`, `datafit` and `params`. The last six fields describe the saved model."""

    block: Block  # a row of weight 0 is ignored
    terms: Terms
    datafit: Datafit
    params: Params
    is_held_out: bool  # False if the rows are among the saved model's training rows
    dependence: np.ndarray  # (targets,): the number of rows that are as informative as one independent row
    source_row_count: int  # of the rows that `block` samples
    is_penalized: bool
    is_lasso: bool
    row_count: int
    rank: int
    build_leverage: Callable[[], Leverage]
    estimates: Estimates | None

    @torch.no_grad()
    @np.errstate(all="ignore")
    def fit_calibration(self) -> Calibration:
        design, y, weight = self._select_rows()
        point = self.datafit.linearize(design, self.params)
        prediction, residuals = point.prediction.numpy(force=True), (y - point.prediction).numpy(force=True)
        leverage = self.build_leverage()
        if point.eta_derivative is not None:
            squares = point.eta_derivative.numpy(force=True) ** 2
            leverage = replace(leverage, mean_squared_derivative=np.average(squares, axis=1, weights=weight))
            if not self.is_held_out:
                leverage = leverage.fit_information(design, point, weight, self.row_count)

        if self.is_held_out:  # a refit may have other terms, so each row counts with the mean leverage
            ratios = np.full((1, len(weight)), 1 + self._estimate_mean_leverage(leverage))
        else:
            basis_part, diagonal_part = leverage.compute_parts(design, point)
            ratios = 1 - weight * (basis_part + diagonal_part)
        is_informative = ratios.min(0) > 1 - MAX_LEVERAGE
        mask = is_informative | (is_informative.sum() <= 1)
        row_weight, row_ratios = weight, ratios
        weight, ratios = weight[mask], ratios[:, mask].clip(1e-9)
        effective_count = (self.source_row_count / self.dependence).clip(min(2, len(weight)), len(weight))
        inputs = None if self.is_held_out else design.take_rows(torch.from_numpy(np.flatnonzero(mask)))
        noise = NoiseModel.from_residuals(
            residuals[:, mask], prediction[:, mask], weight, ratios, effective_count, inputs
        )

        factor = noise.variance * (weight ** (2 - noise.weight_exponent[:, None])).mean(1) / weight.mean()
        function_count = len((self.estimates.covariance if self.estimates else leverage).basis.coef)
        mean_leverage = max(1, function_count) / self.row_count
        design_effect = self._estimate_design_effect(design, factor / leverage.total_weight)
        design_effect = design_effect.clip(max=max(1, 1 / mean_leverage))
        # Dependence multiplies the leverage, which lowers training residuals and raises held-out ones.
        excess = (design_effect - 1) * mean_leverage
        excess = -excess if self.is_held_out else excess.clip(max=0.5)
        noise = replace(noise, variance=noise.variance / (1 - excess))
        factor *= self._estimate_loss_factor(y, point.prediction) / (1 - excess)
        unseen_factors = self._estimate_unseen_factors(design, y, row_weight, noise)
        min_variances = None
        if self.is_lasso and any(isinstance(part, OneHot) for part in design.sparse):
            squares = (residuals / noise.compute_scales(design, prediction)) ** 2 / noise.variance[:, None]
            excess = squares - noise.compute_weight_factors(row_weight)
            excess /= noise.default_weight_factor[:, None]
            min_variances = self._estimate_min_level_variances(design, excess, (1 - row_ratios).clip(0, 1))
        return Calibration(noise, leverage, factor, design_effect, unseen_factors, min_variances)

    def _select_rows(self) -> tuple[Design, Tensor, np.ndarray]:
        """Return the design, targets and weights. Rows with an unseen level are omitted if enough others remain."""
        block, terms = self.block, self.terms
        if any(buffer.device != CPU for buffer in terms.buffers()):  # the terms move with the model
            terms = copy.deepcopy(terms).to(CPU)
        weight = np.ones(len(block.y)) if block.weight is None else block.weight.numpy(force=True)
        is_selected, is_seen = weight > 0, _find_seen_rows(block)
        if (is_selected & is_seen).sum() >= min(MIN_CALIBRATION_ROWS, len(weight) / 2):
            is_selected &= is_seen
        indices = np.flatnonzero(is_selected)
        block = Block._make(take_rows(array, indices) for array in block)
        return terms(block.x, block.codes), block.targets, weight[indices]

    def _estimate_mean_leverage(self, leverage: Leverage) -> float:
        """Return the mean leverage of new rows that are distributed like the training rows."""
        if len(leverage.basis.coef) or leverage.slope_basis:
            return min(self.rank, self.row_count) / max(1, self.row_count - self.terms.dense_term_count - 1)
        return leverage.diagonal_rank / self.row_count

    def _estimate_design_effect(self, design: Design, classical_variance: np.ndarray) -> np.ndarray:
        """Return the factor (targets,) by which dependence between rows raises the variance of a typical prediction.

        `classical_variance` (targets,) is that of a coordinate in an orthonormal basis, if the rows are independent.
        """
        effect, estimates = self.dependence, self.estimates
        if estimates and estimates.covariance.kind not in INDEPENDENT_KINDS and not self.is_held_out:
            indices = np.linspace(0, len(design.dense) - 1, DESIGN_EFFECT_ROWS).astype(np.int64)
            rows = design.take_rows(torch.from_numpy(indices))
            values = evaluate_functions(estimates.covariance.basis, rows)
            # The median ignores the rows of high leverage, whose variance the jackknife overstates most.
            ratios = np.median(estimates.covariance.compute_variances(values) / (values**2).sum(0).clip(1e-300), axis=1)
            ratios *= (1 - estimates.rank / estimates.row_count) / classical_variance
            effect = np.where(np.isnan(ratios), effect, ratios)
        return np.where((effect > MIN_DESIGN_EFFECT) & (effect < np.inf), effect, 1.0)

    def _estimate_loss_factor(self, y: Tensor, prediction: Tensor) -> np.ndarray | float:
        """Return the variance (targets,) of the loss's estimates over that of least squares (Huber 1964)."""
        loss = self.datafit.loss
        if isinstance(loss, SquaredError):
            return 1.0
        residuals = (y - prediction).numpy(force=True)
        lower, upper = np.quantile(residuals, [0.1, 0.9], axis=1, keepdims=True)
        step = torch.from_numpy((upper - lower) / 5)  # a difference also finds the curvature of a kink
        curvature = ((loss.grad(y, prediction + step) - loss.grad(y, prediction - step)) / (2 * step)).mean(1)
        variance = (loss.grad(y, prediction).square().mean(1) / curvature**2).numpy(force=True)
        return np.nan_to_num(variance / (residuals**2).mean(1), nan=1, posinf=1)

    def _estimate_unseen_factors(self, design: Design, y: Tensor, weight: np.ndarray, noise: NoiseModel) -> np.ndarray:
        """Return (targets, sparse groups): the squared error that an unseen level adds, over the model's own estimate.

        A penalty shrinks that estimate, so the rows are predicted again as if their levels were unseen.
        """
        factors = np.ones((len(y), len(design.sparse)))
        scaler, link, params = self.datafit.scaler, self.datafit.link, self.params
        eta = scaler.compute_linear_predictor(design, params)
        _, *effects = (params.coef / scaler.scale).split(design.column_counts, dim=1)
        for index, part in enumerate(design.sparse):
            if not isinstance(part, OneHot):
                continue
            if ((codes := part.codes.numpy(force=True)) < 0).mean() > 0.5:
                factors[:, index] = 0  # the noise includes it
            elif self.is_penalized:
                unseen = replace(part, codes=torch.full_like(part.codes, -1))
                point = link.linearize(eta - part.matmul(effects[index]) + unseen.matmul(effects[index]), params.link)
                estimate = unseen.compute_unseen_variance(effects[index])
                estimate = estimate if point.eta_derivative is None else estimate * point.eta_derivative**2
                scales = noise.compute_scales(design, point.prediction.numpy(force=True))
                excess = (y - point.prediction).numpy(force=True) ** 2
                excess -= scales**2 * noise.variance[:, None] * noise.compute_weight_factors(weight)
                level_weights = 1 / part.level_frequencies.numpy(force=True)[codes]  # each level counts once
                level_weights = np.nan_to_num(level_weights * (codes >= 0), posinf=0)
                ratios = (excess @ level_weights) / (estimate.numpy(force=True) @ level_weights)
                factors[:, index] = np.nan_to_num(ratios, posinf=0).clip(1)
        return factors

    def _estimate_min_level_variances(self, design: Design, excess: np.ndarray, leverages: np.ndarray) -> np.ndarray:
        """Return `Calibration.min_level_variances`: each bin's mean of `excess`, where that exceeds its standard error.

        The bias falls with the frequency, so a bin is pooled with the following bins if that raises its mean.

        `excess` (targets, rows) is the squared residual minus the noise's variance, over that variance. `leverages` are
        0 for held-out rows. At a nonzero effect, a new row's squared error exceeds a training row's by twice that.
        """
        variances = np.zeros((len(excess), len(design.sparse), FREQUENCY_BIN_COUNT))
        _, *effects = self.params.coef.split(design.column_counts, dim=1)
        for index, part in enumerate(design.sparse):
            assert isinstance(part, OneHot)
            is_nonzero = (effects[index] != 0)[:, part.codes].numpy(force=True)
            indicators = compute_frequency_bins(part)[:, None] == np.arange(FREQUENCY_BIN_COUNT)
            sums, row_counts = (excess + 2 * leverages * is_nonzero) @ indicators, indicators.sum(0)
            for start in range(FREQUENCY_BIN_COUNT):
                pooled_counts = row_counts[start:].cumsum()
                means = sums[:, start:].cumsum(1) / pooled_counts
                upper_bounds = means + (1 + means) / np.sqrt(pooled_counts)  # as few rows estimate the mean
                variances[:, index, start] = upper_bounds.max(1, where=means > np.sqrt(2 / pooled_counts), initial=0)
        return variances


def _draw_sample(solved: SolvedObjective, rows: Rows) -> Block:
    """Copy a bounded sample of `rows`. Imputed rows get weight 0 if enough others remain."""
    row_bytes = max(rows.store.bytes_per_row, 8 * count_dense_terms(rows, solved.objective.terms))
    size = min(max(SAMPLE_BYTES // row_bytes, MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)
    size = min(size, max(MAX_SAMPLE_BYTES // row_bytes, MIN_LARGE_SAMPLE_ROWS))
    block = copy_sample(rows, size)
    if (statistics := solved.statistics).imputer is None:
        return block
    raw_rows = statistics.dataset.validation if rows is statistics.validation else statistics.dataset.train
    assert raw_rows is not None
    raw_inputs = copy_sample(raw_rows, size).x
    assert isinstance(raw_inputs, Tensor)
    is_complete = ~raw_inputs.isnan().any(1).to(block.y.device)
    if is_complete.sum() < MIN_CALIBRATION_ROWS:
        return block
    return block._replace(weight=is_complete.double() * (1 if block.weight is None else block.weight))


def _find_seen_rows(block: Block) -> np.ndarray:
    return np.ones(len(block.y), bool) if block.codes is None else (block.codes >= 0).all(1).numpy(force=True)
