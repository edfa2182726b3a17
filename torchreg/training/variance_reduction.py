"""Stochastic variance-reduced gradients (SVRG; Johnson and Zhang 2013)."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from torchreg.objective.objective import Evaluation
from torchreg.training.optimizer import get_loss_scale

if TYPE_CHECKING:
    from torchreg.training.lightning_module import RegressionModule


@torch.no_grad()
def add_gradient_correction(module: "RegressionModule", anchor: Evaluation) -> None:
    """Add (gradient of all rows - gradient of the step's batch), both at `anchor`, to the parameters' `grad`.

    The correction has mean 0, and near the anchor it cancels the batch's noise.
    """
    assert module.step_state and module.step_state.batch
    _, batch_gradient = module.datafit.linearize_with_gradient(module.step_state.batch, anchor.params)
    correction = anchor.gradient - batch_gradient
    correction = replace(correction, coef=correction.coef - module.penalty.ridge * anchor.params.coef)
    factor = get_loss_scale(module.trainer) / module.trainer.accumulate_grad_batches
    for parameter, values in module.model.pair_parameters(correction * factor):
        if parameter.requires_grad:
            values = values.to(parameter.dtype)
            parameter.grad = values if parameter.grad is None else parameter.grad + values
