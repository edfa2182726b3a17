"""SGD's stopping rule and its safeguard against epochs that increase the objective J. Both evaluate all rows.

`smoothing` is always (targets, 1): the argument of `Loss.smoothed`, which is exact as it goes to 0.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchreg.errors import DivergenceError
from torchreg.model.params import Params
from torchreg.objective.curvature import DenseCurvature
from torchreg.objective.objective import Evaluation, Objective
from torchreg.objective.tolerance import Tolerance
from torchreg.training.certificate import ConvergenceCertificate, compute_certificate, estimate_relative_gap
from torchreg.training.config import SGDConfig
from torchreg.training.preconditioner import LeverageSampler, Preconditioner, uses_dense_hessian
from torchreg.training.summary import Metrics

SMALL_PROBLEM_ELEMENTS = 2_000_000  # rows times coefficients, up to which SGD continues to TIGHT_RELATIVE_GAP
TIGHT_RELATIVE_GAP = 1e-14
MAX_RELATIVE_GAP = 5e-4  # at which to stop without a `tol`, however few rows there are
SLOW_PROGRESS_RATIO = 0.1  # an epoch is slow if it leaves more than this fraction of the predicted decrease
MAX_STALLED_EPOCHS = 15


@dataclass
class Progress:
    """Tensors have the shape (targets,), except `step_scale`."""

    step_scale: Tensor  # (targets, 1), the safeguard's factor on the learning rate
    previous_decrease: Tensor  # that a Newton step predicted before the last epoch
    lowest_value: Tensor  # of J
    lowest_gap: Tensor  # of the suboptimality estimate
    epoch_count: int = 0
    stalled_epoch_count: int = 0  # consecutive epochs that improved neither


class ConvergenceMonitor:
    """Holds the accepted parameters' certificate and preconditioner. `start` and `smoothing` are the initial values."""

    def __init__(self, objective: Objective, start: Params, config: SGDConfig, smoothing: Tensor | None = None) -> None:
        self.objective = objective
        self.start = start
        self.config = config
        self.tolerance = Tolerance(objective, config.tol)
        self.smoothing = self.tolerance.compute_initial_smoothing(start) if smoothing is None else smoothing
        self.preconditioner = Preconditioner.from_sample(objective, start, self.smoothing, config.seed)
        self.certificate: ConvergenceCertificate | None = None  # until the first pass
        infinity = torch.full_like(start.intercept[:, 0], math.inf)
        self.progress = Progress(torch.ones_like(start.intercept), infinity, infinity, infinity)
        self._max_leverage = 0.0  # in the last pass that sampled a Hessian
        if objective.is_least_squares and not start.coef.any():  # J follows from the moments, which saves a pass
            self.initial_value = objective.moments.y_variance + (objective.moments.y_mean - start.intercept[:, 0]) ** 2
        else:
            self.initial_value = self.accept(self.evaluate(start, self.smoothing)).evaluation.value

    @property
    def has_converged(self) -> bool:
        """Whether all targets are within tolerance, and either meet the stopping threshold or no longer improve."""
        certificate = self.certificate
        if certificate is None or not certificate.converged.all():
            return False
        if self.progress.stalled_epoch_count >= 2:
            return True
        return bool((certificate.suboptimality_bound <= self.compute_stopping_threshold(certificate)).all())

    @property
    def has_stalled(self) -> bool:
        return self.config.is_safeguarded and self.progress.stalled_epoch_count >= MAX_STALLED_EPOCHS

    @property
    def slow_decrease(self) -> Tensor | float:
        """The predicted decrease above which the last epoch counts as slow, and is followed by Newton steps."""
        return SLOW_PROGRESS_RATIO * self.progress.previous_decrease if self.config.is_safeguarded else math.inf

    def compute_stopping_threshold(self, certificate: ConvergenceCertificate) -> Tensor:
        """Return the (targets,) suboptimality at which to stop. Without `config.tol`, it may be below the tolerance."""
        objective, evaluation = self.objective, certificate.evaluation
        if self.config.tol is not None:
            return certificate.tolerance
        is_small = objective.rows.row_count * self.start.coef.numel() <= SMALL_PROBLEM_ELEMENTS
        if is_small and uses_dense_hessian(objective) and objective.loss.is_smooth:
            return self.tolerance.compute_tight_tolerance(evaluation, TIGHT_RELATIVE_GAP)
        floor = self.tolerance.compute_loss_floor(evaluation.params)
        return certificate.tolerance.minimum(MAX_RELATIVE_GAP * evaluation.value + floor)

    def evaluate(self, params: Params, smoothing: Tensor) -> Evaluation:
        """Compute J and its gradient in one pass, and a dense Hessian unless the current one is still valid."""
        objective, hessian = self.objective, self._hessian
        is_current = objective.has_constant_hessian and (hessian is not None or self.preconditioner.is_representative)
        if uses_dense_hessian(objective) and not is_current:
            return self.evaluate_with_hessian(params, smoothing)
        return objective.value_and_grad(params, smoothing)._replace(hessian=hessian)

    def evaluate_with_hessian(self, params: Params, smoothing: Tensor) -> Evaluation:
        """Compute J, its gradient and a Hessian from rows sampled by leverage, in one pass."""
        sampler = LeverageSampler(self.objective, self.preconditioner.curvature, self.config.seed)
        evaluation = self.objective.value_and_grad(params, smoothing, sampler)
        self._max_leverage = sampler.compute_max_leverage()
        return evaluation

    def accept(self, evaluation: Evaluation) -> ConvergenceCertificate:
        """Make `evaluation` the current iterate: update the smoothing, the preconditioner and the certificate."""
        objective = self.objective
        self.smoothing = evaluation.smoothing
        if evaluation.hessian is not None and evaluation.hessian is not self._hessian:
            curvature = DenseCurvature.from_hessian(evaluation.hessian, objective.penalty, objective.free_mask)
            self.preconditioner = replace(self.preconditioner, curvature=curvature, max_leverage=self._max_leverage)
        elif evaluation.hessian is None and not objective.has_constant_hessian:
            params = evaluation.params
            self.preconditioner = Preconditioner.from_sample(objective, params, self.smoothing, self.config.seed)
        self.certificate = compute_certificate(
            self.tolerance, evaluation, self.preconditioner.curvature, self.slow_decrease, self.progress.epoch_count
        )
        return self.certificate

    def revert_if_worse(self, evaluation: Evaluation) -> Evaluation:
        """Return `evaluation` with the accepted iterate for targets whose J rose, and adapt each `step_scale`."""
        previous = self.certificate.evaluation if self.certificate else None
        if previous:
            is_better = self.tolerance.has_decreased(evaluation, previous)
        else:
            is_better = evaluation.value <= self.initial_value
        step_scale = self.progress.step_scale
        reduced_scale = step_scale / (2 if self.objective.is_least_squares else 4)
        self.progress.step_scale = torch.where(is_better[:, None], 1.5 * step_scale, reduced_scale).clamp(1e-12, 1)
        if is_better.all():
            return evaluation
        return evaluation.where(is_better, previous or self.objective.value_and_grad(self.start))

    def validate_not_diverged(self, value: Tensor, max_ratio: float, params: Params) -> None:
        """Raise if any target's J, `value`, exceeds `max_ratio` times its initial J plus rounding at `params`."""
        if not (value <= max_ratio * self.initial_value + self.tolerance.compute_loss_floor(params)).all():
            raise DivergenceError.from_learning_rate(self.config.lr)

    def accept_epoch(self, evaluation: Evaluation) -> ConvergenceCertificate:
        """Count an epoch, and `accept` its result."""
        if self.certificate:
            self.progress.previous_decrease = self.certificate.step.decrease
        self.progress.epoch_count += 1
        return self.accept(evaluation)

    def update_stall_count(self, certificate: ConvergenceCertificate) -> None:
        """An epoch has stalled unless, for some target, J fell by more than rounding or the estimated gap by 10%."""
        progress = self.progress
        value, gap = certificate.evaluation.value, certificate.suboptimality_estimate
        min_decrease = self.tolerance.estimate_value_rounding(certificate.evaluation)
        if self.objective.link.is_fitted:  # J may then have no minimum, and decrease indefinitely
            min_decrease = min_decrease.maximum(certificate.tolerance)
        has_improved = (value < progress.lowest_value - min_decrease) | (gap < 0.9 * progress.lowest_gap)
        progress.stalled_epoch_count = 0 if has_improved.any() else progress.stalled_epoch_count + 1
        progress.lowest_value = value.minimum(progress.lowest_value)
        progress.lowest_gap = gap.minimum(progress.lowest_gap)

    def restore(self, evaluation: Evaluation, progress: Progress, max_leverage: float) -> None:
        """Continue from a checkpoint. An earlier release may have saved a dense Hessian that would never be updated."""
        if not uses_dense_hessian(self.objective):
            evaluation = evaluation._replace(hessian=None)
        self.progress = progress
        self._max_leverage = max_leverage
        self.accept(evaluation)

    def compute_metrics(self, certificate: ConvergenceCertificate) -> Metrics:
        """Return means over the targets, except that "train/gap" is the largest relative gap."""
        evaluation = certificate.evaluation
        nonzero_counts = evaluation.params.coef.count_nonzero(1).double()
        values = torch.stack([evaluation.value, evaluation.mse, evaluation.value - evaluation.loss, nonzero_counts])
        means = zip(("train/loss", "train/mse", "train/penalty", "train/nonzero"), values.mean(1).tolist(), strict=True)
        return dict(means) | {"train/gap": self.estimate_max_gap(certificate)}

    def estimate_max_gap(self, certificate: ConvergenceCertificate) -> float:
        return float(estimate_relative_gap(self.tolerance, certificate, self.preconditioner.curvature).max())

    @property
    def _hessian(self) -> Tensor | None:
        return self.certificate.evaluation.hessian if self.certificate else None
