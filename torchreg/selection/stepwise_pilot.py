"""Held-out residuals of a robust stepwise regression, where a median regression would be too large or overfit."""

import torch
from torch import Tensor

from torchreg.linalg.conjugate_gradient import solve_cg
from torchreg.model.params import Params
from torchreg.objective.datafit import Batch
from torchreg.objective.objective import Objective

FOLD_COUNT = 4
CG_ITERATIONS = 6  # in each step
CLIP_RATIO = 2  # Huber's threshold over the median absolute residual
MIN_RELATIVE_GAIN = 0.2  # a step that lowers the median absolute residual by less doubles the number of terms


def compute_held_out_residuals(objective: Objective, batch: Batch) -> Tensor:
    """Return the cross-validated residuals (rows,) of `batch`'s single target, at the step where they are smallest.

    Each step adds the terms with the largest gradients, and regresses the clipped residuals on all selected terms,
    which majorizes the Huber loss. The folds are fitted together, and no Gram matrix is built.
    """
    scaler, design, (y,) = objective.scaler, batch.design, batch.y
    term_count = objective.terms.term_count
    folds = torch.randperm(len(y), generator=torch.Generator().manual_seed(0)).to(y.device) % FOLD_COUNT
    is_held_out = folds == torch.arange(FOLD_COUNT, device=y.device)[:, None]
    weights = ~is_held_out * (batch.weight / batch.weight.sum())
    intercept = (y.median() * objective.intercept).expand(FOLD_COUNT, 1)
    params = Params.from_linear(y.new_zeros((FOLD_COUNT, term_count)), intercept)
    selected = Params.from_linear(torch.zeros_like(params.coef), torch.full_like(intercept, objective.intercept))

    def multiply_gram(vectors: Tensor) -> Tensor:
        return scaler.backward(
            design, weights * scaler.compute_linear_predictor(design, params.unflatten(vectors))
        ).flatten()

    best_residuals, best_size, selected_count = y, torch.inf, 1
    while True:
        residuals = y - scaler.compute_linear_predictor(design, params)
        held_out_residuals = (residuals * is_held_out).sum(0)
        size = float(held_out_residuals.abs().quantile(0.5))
        is_slow = not size < (1 - MIN_RELATIVE_GAIN) * best_size
        if size < best_size:
            best_residuals, best_size = held_out_residuals, size
        if is_slow and selected_count == min(term_count, len(y)):
            return best_residuals
        selected_count = min(selected_count * (1 + is_slow), term_count, len(y))
        descent = scaler.backward(design, weights * residuals.clamp(-CLIP_RATIO * size, CLIP_RATIO * size))
        scores = descent.coef.abs().masked_fill(selected.coef > 0, torch.inf)
        selected.coef.scatter_(1, scores.topk(selected_count).indices, 1.0)
        step, _ = solve_cg(multiply_gram, descent.flatten(), selected.flatten().mul, range(CG_ITERATIONS))
        params = params + params.unflatten(step)
