"""The proximal SGD optimizer, and L1 penalties for other optimizers."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from torchreg.errors import InputError
from torchreg.model.params import Params
from torchreg.objective.curvature import Curvature, LowRankCurvature
from torchreg.objective.datafit import find_slope_root

if TYPE_CHECKING:
    from torchreg.training.lightning_module import RegressionModule

LINE_SEARCH_RATES = [0, *(4.0**power for power in range(-16, 11))]


def get_loss_scale(trainer: Trainer) -> float:
    """Return the factor by which float16 mixed precision multiplies the loss before the backward pass."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return 1.0 if scaler is None else scaler.get_scale()


def _get_accumulated_fraction(trainer: Trainer) -> float:
    """Return this step's batch count over `accumulate_grad_batches`. It may be below 1 at the end of an epoch."""
    count = trainer.accumulate_grad_batches
    return (trainer.fit_loop.epoch_loop.batch_idx % count + 1) / count


class ProximalSGD(torch.optim.Optimizer):
    """params -= lr * H^-1 gradient, with the L1 penalty applied by a proximal step, which gives exact zeros.

    H is the identity until `set_preconditioner` is called.
    Without an `lr`, a line search on each batch gives the rate, and the scheduler scales it.
    Adafactor, whose steps are relative to each tensor's magnitude, trains the module's other parameters.
    """

    def __init__(self, module: "RegressionModule", lr: float | None) -> None:
        if not isinstance(module.model.weight, torch.nn.Parameter):
            raise InputError("model.weight is pruned or parametrized, so RegressionModule needs optimizer=.")
        super().__init__([pair[0] for pair in module.model.pair_parameters(module.model.params)], {"lr": lr or 1.0})
        self._other_optimizer = None
        if other_parameters := module.get_other_parameters():
            self._other_optimizer = torch.optim.Adafactor(other_parameters)
            self.add_param_group(self._other_optimizer.param_groups[0])
        self.l1_subgradient: Tensor | None = None  # the part of the weight's `grad` that is not the smooth gradient
        self.uses_line_search = lr is None
        self.last_rate: Tensor | float = lr or 1.0
        self._module = module
        self._search_rates = module.model.params.coef.new_tensor(LINE_SEARCH_RATES)
        self.set_preconditioner(None, 1.0)

    def set_preconditioner(self, curvature: Curvature | None, step_scale: Tensor | float) -> None:
        """Use `curvature` or the identity as H, and multiply the rate by `step_scale`, a scalar or (targets, 1)."""
        if curvature is None:
            curvature = LowRankCurvature.from_diagonal(torch.ones_like(self._module.model.params.flatten()[:1]))
        self._curvature = curvature
        self._step_scale = step_scale

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            model = self._module.model
            params, gradient = model.params, model.grads
            rate = self.param_groups[0]["lr"] * self._step_scale
            if self.l1_subgradient is not None:
                gradient = replace(gradient, coef=gradient.coef - self.l1_subgradient)
            if (fraction := _get_accumulated_fraction(self._module.trainer)) < 1:
                gradient, rate = gradient * (1 / fraction), rate * fraction
            self.last_rate = self._search_rate(params, gradient, rate) if self.uses_line_search else rate
            step = self._curvature.compute_approximate_step(gradient, params, self._module.penalty, self.last_rate)
            for parameter, change in model.pair_parameters(step):
                if parameter.requires_grad:
                    parameter.add_(change)
        if other := self._other_optimizer:
            other.param_groups, other.state = self.param_groups[1:2], self.state  # `load_state_dict` replaces both
            other.step()
        return loss

    def _search_rate(self, params: Params, gradient: Params, factor: Tensor | float) -> Tensor:
        """Return `factor` times the rates (targets, 1) that minimize the batch's objective along H^-1 subgradient."""
        module, rates, state = self._module, self._search_rates, self._module.step_state
        if state is None:
            raise InputError("A training_step that does not call super().training_step needs lr or optimizer.")
        subgradient = replace(gradient, coef=module.penalty.violation(params.coef, gradient.coef))
        direction = params.unflatten(-self._curvature.solve(subgradient.flatten()))
        # The slope at rate 0 comes from `gradient`, which variance reduction makes more accurate than the batch's.
        initial_slope = subgradient.dot(direction)
        ridge_curvature = (module.penalty.ridge * direction.coef.square()).sum(1)
        if state.compute_slopes:  # `forward` may mix the targets, so they share one rate
            slopes = state.compute_slopes(direction, rates)
            initial_slope, ridge_curvature = initial_slope.sum(), ridge_curvature.sum()
        else:
            assert state.batch
            slopes = module.datafit.compute_directional_derivatives(state.batch, params, direction, rates)
        slopes = module.trainer.strategy.reduce(slopes) + rates[:, None] * ridge_curvature
        if state.has_own_weights:  # the search cancels the batch's total weight, so restore it up to a full step
            factor = (factor * module.trainer.strategy.reduce(state.weight.sum())).clamp(max=1)
        return factor * find_slope_root(rates, slopes - slopes[0] + initial_slope)[:, None]


class OrthantProjection(Callback):
    """Gives any optimizer the exact zeros of an L1 penalty, as OWL-QN does (Andrew and Gao 2007).

    The minimum-norm subgradient replaces the gradient, and a coefficient that would cross zero stops at zero.
    `ProximalSGD` needs only the former, so that gradient clipping does not move the minimum.
    """

    def __init__(self, module: "RegressionModule") -> None:
        self._module = module
        self._signs: Tensor | None = None  # (targets, terms): the orthant of the current step
        self._iterative_optimizer: Any = None

    @torch.no_grad()
    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Any) -> None:
        model, penalty = self._module.model, self._module.penalty
        parameters = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if (
            model.weight not in parameters
            or model.weight.grad is None
            or (penalty.is_smooth and self._module.step_state)
        ):
            return
        # The gradient has this factor. A fused optimizer removes the loss scale only within its step.
        factor = _get_accumulated_fraction(trainer)
        factor *= get_loss_scale(trainer) if getattr(optimizer, "_step_supports_amp_scaling", False) else 1
        coef, gradient = model.params.coef, model.grads.coef
        if self._module.step_state is None:  # a subclass's own `training_step` has no L2 term
            gradient = gradient + factor * penalty.ridge * coef
        subgradient = factor * penalty.violation(coef, gradient / factor)
        if penalty.is_smooth:
            subgradient = gradient
        elif isinstance(optimizer, ProximalSGD):
            optimizer.l1_subgradient = subgradient - gradient
        elif self._signs is None:
            self._signs = torch.where(coef == 0, -subgradient, coef).sign()
        else:  # a later evaluation within one step, as in LBFGS, stays in the first one's orthant
            subgradient = subgradient.masked_fill((coef == 0) & (subgradient * self._signs >= 0), 0)
            self._iterative_optimizer = optimizer
        model.weight.grad.copy_(subgradient.view_as(model.weight))

    @torch.no_grad()
    def project_weight(self) -> None:
        """Set the coefficients that have left the current step's orthant to zero."""
        if self._signs is not None:
            weight = self._module.model.weight
            weight.masked_fill_(weight * self._signs.view_as(weight) <= 0, 0)

    def on_train_batch_end(self, *_: Any) -> None:
        self.project_weight()
        if isinstance(self._iterative_optimizer, torch.optim.LBFGS):
            self._iterative_optimizer.state.clear()  # its curvature pairs hold only within one orthant
        self._signs = self._iterative_optimizer = None
