"""The objective J(params) = weighted mean of loss(y, prediction) + penalty(coef), over a set of rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchreg.data.blocks import Block, TargetIndex
from torchreg.data.discarded_rows import DiscardedRowStore
from torchreg.data.rows import Rows
from torchreg.data.sampling import sample_block, sample_rows
from torchreg.model.links import IDENTITY, Linearized, Link
from torchreg.model.params import Params
from torchreg.model.scaler import Scaler
from torchreg.model.terms import Terms
from torchreg.objective.datafit import Batch, Datafit, find_slope_root
from torchreg.objective.losses import Loss, SquaredError
from torchreg.objective.missing_targets import ObservedLoss, ObservedScaler, fill_missing_targets
from torchreg.objective.moments import Moments
from torchreg.objective.penalties import Penalty
from torchreg.objective.scores import ScoreSums
from torchreg.runtime.transfer import copy_to_device

LINE_SEARCH_STEPS = np.array([0, 2**-26, 2**-21, 2**-16, 2**-12, 2**-8, 2**-6, 2**-4, 2**-3, 2**-2, 2**-1, 1, 2, 8])
L1_LINE_SEARCH_STEPS = LINE_SEARCH_STEPS[LINE_SEARCH_STEPS <= 1]
MAX_SAMPLE_ROWS = 1024  # in `Objective.sample_batch`
type RowCurvatures = Callable[[Datafit, Batch, Linearized], Tensor]  # returns the rows' weights in the Hessian


class Evaluation(NamedTuple):
    """The result of one pass over the rows at `params`. Tensors are (fits,) unless stated otherwise."""

    params: Params
    smoothing: Tensor  # (fits, 1): of the loss that `smoothed_value`, `gradient` and `hessian` refer to
    loss: Tensor
    mse: Tensor
    value: Tensor  # J
    smoothed_value: Tensor
    smoothing_gap: Tensor  # a bound on J - min J at the minimum of the smoothed J
    gradient: Params  # without the L1 term
    hessian: Tensor | None  # (fits or 1, size, size), without the penalty

    def where(self, fit_mask: Tensor, other: "Evaluation") -> "Evaluation":
        """Take the fits in `fit_mask` from this evaluation, and the rest from `other`."""

        def select_field(field: Any, other_field: Any) -> Any:
            if isinstance(field, Params):
                return field.where(fit_mask, other_field)
            if field is None or other_field is None or len(field) < len(fit_mask):  # an absent or shared Hessian
                return field
            return torch.where(fit_mask.view(-1, *[1] * (field.ndim - 1)), field, other_field)

        return self if fit_mask.all() else Evaluation(*map(select_field, self, other))


@dataclass(frozen=True, eq=False)
class Objective:
    """A model and its training rows. Each method that takes `params` covers all their fits in one pass.

    If it `has_missing_targets`, J and its derivatives need `with_observed_loss`, or one `TargetGroup` at a time.
    """

    rows: Rows
    terms: Terms
    moments: Moments  # of these rows and terms
    loss: Loss
    penalty: Penalty
    link: Link = IDENTITY
    intercept: bool = True
    standardize: bool = True  # whether the penalty applies to the standardized coefficients, or to the raw ones
    scaler_override: Scaler | None = None  # replaces the means and scales of `moments`
    initial_params: Params | None = None  # a nearby solution, from which iterative solvers start

    @property
    def target_count(self) -> int:
        return len(self.moments.arrays.yy)

    @property
    def has_rows(self) -> bool:
        """False if only the moments were kept, so that no pass over `rows` is possible."""
        return not isinstance(self.rows.store, DiscardedRowStore)

    @property
    def is_least_squares(self) -> bool:
        return isinstance(self.loss, SquaredError) and self.link == IDENTITY

    @property
    def has_constant_hessian(self) -> bool:
        """Whether this is least squares, possibly on different rows for each target."""
        loss = self.loss.base if isinstance(self.loss, ObservedLoss) else self.loss
        return isinstance(loss, SquaredError) and self.link == IDENTITY

    @property
    def has_missing_targets(self) -> bool:
        return self.moments.has_missing_targets

    @cached_property
    def observed_scaler(self) -> ObservedScaler:
        """Requires `has_missing_targets`, and costs a pass."""
        return ObservedScaler.from_rows(self.rows, self.terms, self.moments, self.intercept)

    @cached_property
    def scaler(self) -> Scaler:
        return self.scaler_override or self.moments.compute_scaler(self.intercept)

    @cached_property
    def coef_units(self) -> np.ndarray:
        """The factors (terms,) that convert `Params.coef` to the coefficients that the penalty applies to."""
        if self.standardize:
            return np.ones(len(self.moments.arrays.x_shift))
        scale = self.scaler.scale.numpy(force=True)
        return 1 / np.where(scale < np.inf, scale, 1.0)

    @property
    def strengths(self) -> tuple[np.ndarray, np.ndarray]:
        """l1 and l2, each broadcast to (targets,)."""
        return np.full(self.target_count, self.penalty.l1), np.full(self.target_count, self.penalty.l2)

    @cached_property
    def free_mask(self) -> Params:
        """A single fit that holds 1 for each fitted parameter, and 0 for each fixed one."""
        coef = (self.scaler.scale < torch.inf).double()[None]
        link = coef.new_full((1, self.link.parameter_count), self.link.is_fitted)
        return Params(coef, coef.new_full((1, 1), self.intercept), link)

    @cached_property
    def sample_batch(self) -> Batch:
        """Rows from across the data, for medians. Their weights are normalized to a mean of 1 over all rows."""
        row_count = max(64, min(MAX_SAMPLE_ROWS, 2**22 // self.rows.store.bytes_per_row))
        batch = self.make_batch(sample_block(self.rows, row_count))
        return batch._replace(weight=batch.weight * self.rows.row_count)

    @property
    def gram_rows(self) -> Rows:
        """The rows, with a block size for reductions that return a (terms, terms) matrix."""
        return self.rows.with_block_size_hint(8 * self.terms.term_count, 8 * self.terms.term_count**2)

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return copy_to_device(torch.from_numpy(array), self.rows.device)

    def make_datafit(self, smoothing: Tensor | None = None) -> Datafit:
        """Return the loss term of J, with the loss smoothed by `smoothing` (fits, 1) if that is given."""
        return Datafit(self.scaler, self.link, self.loss if smoothing is None else self.loss.smoothed(smoothing))

    def with_strength(self, l1: ArrayLike, l2: ArrayLike) -> "Objective":
        return replace(self, penalty=self.penalty.with_strength(l1, l2))

    def with_rows(self, rows: Rows, moments: Moments) -> "Objective":
        """Return the objective on other `rows`, with the terms standardized by their `moments`."""
        objective = replace(self, rows=rows, moments=moments)
        if self.standardize:
            return objective
        factor = objective.coef_units * (self.penalty.penalty_factor > 0)
        return replace(objective, penalty=replace(self.penalty, penalty_factor=factor))

    def with_observed_loss(self) -> "Objective":
        """Return the objective in which each target's loss and penalty are those of its observed rows alone."""
        if not self.has_missing_targets:
            return self
        penalty = self.penalty
        if self.standardize and not penalty.is_zero:
            ratios = self.observed_scaler.compute_scale_ratios(self.scaler).numpy(force=True)
            penalty = replace(penalty, penalty_factor=penalty.penalty_factor * np.where(ratios > 0, ratios, 1))
        return replace(
            self, loss=ObservedLoss(self.loss, 1 / (1 - self.moments.missing_fraction[:, None])), penalty=penalty
        )

    def with_filled_targets(self) -> "Objective":
        """Return an objective without missing cells, in which a typical value of each target replaces them."""
        if not self.has_missing_targets:
            return self
        return replace(
            self, rows=fill_missing_targets(self.rows, self.moments.y_shift), moments=self.moments.without_missing()
        )

    def reset_unobserved_terms(self, params: Params) -> Params:
        """Give a term that is constant on a target's observed rows the effect that it would get on those rows alone."""
        if not self.has_missing_targets:
            return params
        observed = self.observed_scaler
        return observed.to_shared_params(observed.to_observed_params(params, self.scaler), self.scaler, self.terms)

    def compute_penalty(self, params: Params) -> Tensor:
        """Return the penalty (targets,), which applies only to the terms that vary on a target's observed rows."""
        if not self.has_missing_targets:
            return self.penalty.value(params.coef)
        ratios = self.observed_scaler.compute_scale_ratios(self.scaler)
        return self.penalty.value(params.coef * (ratios if self.standardize else ratios > 0))

    def select_targets(self, targets: TargetIndex) -> "Objective":
        if len(np.arange(self.target_count)[targets]) == self.target_count:
            return self
        rows, moments = self.rows.select_targets(targets), self.moments.select_targets(targets)
        loss, penalty = self.loss.select_targets(targets), self.penalty.select_fits(targets)
        initial_params = None if self.initial_params is None else self.initial_params[targets]
        return replace(self, rows=rows, moments=moments, loss=loss, penalty=penalty, initial_params=initial_params)

    def with_row_sample(self, row_count: int, seed: int = 0) -> "Objective":
        """Return an estimate of J from `row_count` random rows, with the same standardization."""
        rows = sample_rows(self.rows, row_count, seed)
        return replace(self, rows=rows, moments=replace(self.moments, weight=rows.compute_total_weight()))

    def fit_null_model(self) -> Params:
        """Return parameters with zero coefficients that predict about the best constant for each target."""
        constant = self.moments.compute_observed_target_moments()[0][:, None] * self.intercept
        coef = constant.new_zeros((self.target_count, self.terms.term_count))
        if self.is_least_squares:
            return Params.from_linear(coef, constant)
        y = self.sample_batch.y
        if self.has_missing_targets:
            y = torch.where(y.isnan(), self.moments.y_shift[:, None], y)
        constant = self.loss.estimate_best_constant(y, constant) * self.intercept
        return Params(coef, *self.link.fit_constant(constant, y))

    def make_batch(self, block: Block) -> Batch:
        """Expand `block` to terms, and divide its weights by the total weight of this objective's rows."""
        factor = 1 / self.moments.weight
        weight = block.y.new_full((len(block.y),), factor) if block.weight is None else block.weight * factor
        return Batch(self.terms(block.x, block.codes), block.targets, weight)

    def reduce_batches[T](self, function: Callable[[Batch], T], rows: Rows | None = None, fit_count: int = 1) -> T:
        """Sum `function` over the batches of `rows` (default: `self.rows`), with blocks sized for `fit_count` fits."""
        terms = self.terms
        expanded_count = 0 if terms.dense_term_count == terms.input_count else terms.dense_term_count
        bytes_per_row = 8 * expanded_count + 32 * (fit_count - 1)
        sized_rows = (rows or self.rows).with_block_size_hint(bytes_per_row, 8 * terms.term_count * (7 + fit_count))
        return sized_rows.reduce(lambda block: function(self.make_batch(block)))

    def value_and_grad(
        self, params: Params, smoothing: Tensor | None = None, hessian: RowCurvatures | None = None
    ) -> Evaluation:
        """Evaluate J in one pass. If given, `hessian` supplies the row weights for also computing the Hessian."""
        (loss, mse, smoothed, gap), gradient, matrix = self._sum_losses(params, smoothing, hessian)
        penalty = self.penalty.value(params.coef)
        gradient = replace(gradient, coef=gradient.coef + self.penalty.ridge * params.coef) * self.free_mask
        smoothing = torch.zeros_like(params.intercept) if smoothing is None else smoothing
        return Evaluation(params, smoothing, loss, mse, loss + penalty, smoothed + penalty, gap, gradient, matrix)

    def hvp(self, params: Params, smoothing: Tensor, direction: Params) -> Params:
        """Multiply the Hessian of the smoothed J at `params` by `direction`, in one pass."""
        datafit = self.make_datafit(smoothing)
        direction = direction * self.free_mask

        def multiply_batch(batch: Batch) -> Params:
            # The least-squares Hessian does not depend on the predictions, so any tensor of their shape will do.
            point = Linearized(batch.y[:1]) if self.is_least_squares else datafit.linearize(batch.design, params)
            return datafit.hvp(batch, point, direction)

        product = self.reduce_batches(multiply_batch, fit_count=len(direction))
        return replace(product, coef=product.coef + self.penalty.ridge * direction.coef) * self.free_mask

    def line_search(self, evaluation: Evaluation, direction: Params) -> Tensor:
        """Return the step sizes (fits,) along `direction` that about minimize the smoothed J, from one pass.

        An L1 term is replaced by its chord, which is an upper bound for step sizes up to 1 (Tseng and Yun 2009).
        """
        params, penalty = evaluation.params, self.penalty
        step_sizes = self.to_tensor(LINE_SEARCH_STEPS if penalty.is_smooth else L1_LINE_SEARCH_STEPS)
        slopes = self._sum_slopes(params, evaluation.smoothing, direction, step_sizes)
        if penalty.is_zero:
            return find_slope_root(step_sizes, slopes)
        ridge_product = penalty.ridge * direction.coef
        slopes += (ridge_product * params.coef).sum(1) + step_sizes[:, None] * (ridge_product * direction.coef).sum(1)
        return find_slope_root(step_sizes, slopes + penalty.compute_l1_change(params.coef, direction.coef))

    def compute_mean_loss(self, params: Params, rows: Rows) -> np.ndarray:
        """Return the weighted mean loss on `rows`: (fits,)."""
        datafit = self.make_datafit()

        def sum_batch(batch: Batch) -> tuple[Tensor, Tensor]:
            return self.loss.value(batch.y, datafit.predict(batch.design, params)) @ batch.weight, batch.weight.sum()

        total, weight = self.reduce_batches(sum_batch, rows, len(params))
        return (total / weight).numpy(force=True)

    def compute_scores(self, params: Params, rows: Rows) -> dict[str, np.ndarray]:
        """Return "mse", "r2", "mae" and "loss" on `rows`, each of shape (targets,). Missing cells are skipped."""
        datafit = self.make_datafit()
        shift = sample_block(rows, 15).targets.nanquantile(0.5, dim=1, keepdim=True)
        if self.target_count > 1:
            shift = torch.where(shift.isnan(), self.moments.y_shift[:, None], shift)

        def sum_batch(batch: Batch) -> ScoreSums:
            prediction = datafit.predict(batch.design, params)
            return ScoreSums.from_predictions(prediction, batch.y, batch.weight, shift, self.loss)

        sums = self.reduce_batches(sum_batch, rows, len(params))
        return {name: values.numpy(force=True) for name, values in sums.compute_scores().items()}

    def _sum_losses(self, params: Params, smoothing: Tensor | None, hessian: RowCurvatures | None) -> Any:
        """Return the (4, fits) means of the loss, squared error, smoothed loss and gap, the gradient and a Hessian."""
        datafit = self.make_datafit(smoothing)

        def evaluate_batch(batch: Batch) -> tuple[Tensor, Params, Tensor | None]:
            point, gradient = datafit.linearize_with_gradient(batch, params)
            y, prediction = batch.y, point.prediction
            squared_errors = (prediction - y).square_()
            if isinstance(self.loss, ObservedLoss):
                squared_errors.masked_fill_(y.isnan(), 0).mul_(self.loss.factor)
            loss = mse = smoothed = squared_errors @ batch.weight
            if not isinstance(self.loss, SquaredError):
                loss = self.loss.value(y, prediction) @ batch.weight
                smoothed = datafit.loss.value(y, prediction) @ batch.weight
            gaps = datafit.loss.compute_smoothing_gap(y, prediction)
            sums = torch.stack([loss, mse, smoothed, torch.zeros_like(loss) if gaps is None else gaps @ batch.weight])
            if hessian is None:
                return sums, gradient, None
            curvatures = hessian(datafit, batch, point)
            return sums, gradient, datafit.compute_hessian(batch.design, point, curvatures, self.moments.x_shift)

        rows = self.rows
        if hessian is not None:
            matrix_count = 1 if self.is_least_squares else len(params)
            result_bytes = 8 * matrix_count * self.terms.term_count**2
            rows = rows.with_block_size_hint(8 * self.terms.dense_term_count, result_bytes)
        return self.reduce_batches(evaluate_batch, rows, len(params))

    def _sum_slopes(self, params: Params, smoothing: Tensor, direction: Params, step_sizes: Tensor) -> Tensor:
        datafit = self.make_datafit(smoothing)
        return self.reduce_batches(
            lambda batch: datafit.compute_directional_derivatives(batch, params, direction, step_sizes),
            fit_count=len(step_sizes) * len(direction),
        )
