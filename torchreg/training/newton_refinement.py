"""Newton steps on all rows, between SGD's epochs. Each function starts from `monitor`'s current `certificate`."""

import torch
from torch import Tensor

from torchreg.objective.newton import take_newton_step
from torchreg.objective.objective import Evaluation
from torchreg.training.certificate import ConvergenceCertificate
from torchreg.training.convergence import ConvergenceMonitor

# Newton steps are cheaper than another epoch once the suboptimality bound is below both of these multiples:
FINISH_RELATIVE_GAP = 1e-3  # of the objective value
FINISH_THRESHOLD_RATIO = 1e5  # of the stopping threshold
MAX_FINISHING_STEPS = 8
MAX_NEWTON_STEPS = 16


def refine_slow_targets(monitor: ConvergenceMonitor, certificate: ConvergenceCertificate) -> ConvergenceCertificate:
    """Take Newton steps for targets whose last epoch was slow, and reduce any smoothing that dominates the gap."""
    for _ in range(1 if monitor.objective.has_constant_hessian else 3):
        step = certificate.step
        threshold = monitor.compute_stopping_threshold(certificate)
        active_mask = step.needs_less_smoothing(certificate.evaluation, threshold / 2)
        active_mask |= step.decrease > monitor.slow_decrease
        active_mask &= certificate.suboptimality_bound > threshold
        if not active_mask.any():
            break
        certificate = _take_step(monitor, certificate, active_mask, threshold)
    return certificate


def take_finishing_steps(monitor: ConvergenceMonitor, certificate: ConvergenceCertificate) -> ConvergenceCertificate:
    """Take Newton steps toward the stopping threshold, if all targets that are above it are near it."""
    threshold = monitor.compute_stopping_threshold(certificate)
    robust_value = monitor.tolerance.compute_robust_value(certificate.evaluation)
    max_bound = torch.minimum(FINISH_RELATIVE_GAP * robust_value, FINISH_THRESHOLD_RATIO * threshold)
    for _ in range(MAX_FINISHING_STEPS):
        bound = certificate.suboptimality_bound
        active_mask = bound > threshold
        if not active_mask.any() or (bound > max_bound)[active_mask].any():
            break
        certificate = _take_step(monitor, certificate, active_mask, threshold)
        if (certificate.suboptimality_bound >= bound).all():
            break
        threshold = monitor.compute_stopping_threshold(certificate)
    return certificate


def minimize_objective(monitor: ConvergenceMonitor) -> ConvergenceCertificate:
    """Take up to MAX_NEWTON_STEPS Newton steps, until all targets are within the tolerance."""
    certificate = monitor.certificate or monitor.accept(monitor.evaluate(monitor.start, monitor.smoothing))
    for _ in range(MAX_NEWTON_STEPS):
        if certificate.converged.all():
            break
        certificate = _take_step(monitor, certificate, ~certificate.converged, certificate.tolerance)
    return certificate


def refine_support(monitor: ConvergenceMonitor, certificate: ConvergenceCertificate) -> Evaluation:
    """Return the final iterate, after one proximal step that zeroes coefficients left nonzero by gradient noise."""
    evaluation = certificate.evaluation
    if monitor.objective.penalty.is_smooth or not certificate.converged.any():
        return evaluation
    params = evaluation.params + certificate.step.direction
    if torch.equal(params.coef == 0, evaluation.params.coef == 0):
        return evaluation
    refined = monitor.objective.value_and_grad(params, evaluation.smoothing)
    is_no_worse = refined.value <= evaluation.value + monitor.tolerance.estimate_value_rounding(evaluation)
    return refined.where(certificate.converged & is_no_worse, evaluation)


def _take_step(
    monitor: ConvergenceMonitor, certificate: ConvergenceCertificate, active_mask: Tensor, threshold: Tensor
) -> ConvergenceCertificate:
    """Step the targets in `active_mask`, and return the new certificate. Both tensors have the shape (targets,)."""
    evaluation, _ = take_newton_step(
        monitor.tolerance, certificate.evaluation, certificate.step, active_mask, monitor.evaluate, threshold / 2
    )
    return monitor.accept(evaluation)
