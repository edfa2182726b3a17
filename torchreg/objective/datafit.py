"""The loss of one batch as a function of the parameters, and its derivatives."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchreg.linalg.row_kernels import compute_tiled_gradient, supports_tiled_gradient
from torchreg.model.design import Design
from torchreg.model.links import IDENTITY, Linearized, Link
from torchreg.model.params import Params
from torchreg.model.scaler import Scaler
from torchreg.objective.gram import compute_cross_products, concat_blocks
from torchreg.objective.losses import Loss, SquaredError

MAX_BATCHED_JACOBIAN_ELEMENTS = 2**21  # up to this size, one batched product gives the Hessians of all fits


class Batch(NamedTuple):
    design: Design
    y: Tensor  # (targets, rows). A single target broadcasts over several fits
    weight: Tensor  # (rows,), normalized so that a weighted sum over all batches is a mean


class Datafit(NamedTuple):
    """sum(weight * loss(y, link(eta))), where eta is the linear predictor.

    Second derivatives are Gauss-Newton's, which omit the link's curvature. `point` is the result of `linearize`.
    """

    scaler: Scaler
    link: Link
    loss: Loss

    def linearize(self, design: Design, params: Params) -> Linearized:
        """Return the predictions (fits, rows) and the link's derivatives."""
        return self.link.linearize(self.scaler.compute_linear_predictor(design, params), params.link)

    def predict(self, design: Design, params: Params) -> Tensor:
        return self.linearize(design, params).prediction

    def compute_gradient(self, batch: Batch, point: Linearized) -> Params:
        return self._vjp(batch.design, point, batch.weight * self.loss.grad(batch.y, point.prediction))

    def linearize_with_gradient(self, batch: Batch, params: Params) -> tuple[Linearized, Params]:
        """Call `linearize` and `compute_gradient`, fused into one read of the rows for one dense least-squares fit."""
        x = batch.design.dense
        is_least_squares = isinstance(self.loss, SquaredError) and self.link == IDENTITY
        if not (is_least_squares and len(params) == 1 and not batch.design.sparse and supports_tiled_gradient(x)):
            point = self.linearize(batch.design, params)
            return point, self.compute_gradient(batch, point)
        mean, scale = self.scaler
        raw_coef = params.coef[0] / scale
        raw_intercept = params.intercept[0] - raw_coef @ mean
        product, errors, gradient = compute_tiled_gradient(x, raw_coef, batch.y[0] - raw_intercept, 2 * batch.weight)
        total = errors.sum().view(1, 1)
        return Linearized(product[None] + raw_intercept), Params.from_linear((gradient - total * mean) / scale, total)

    def compute_row_curvatures(self, batch: Batch, point: Linearized) -> Tensor:
        """Return the weighted second derivatives of the loss with respect to the predictions: (fits, rows)."""
        return batch.weight * self.loss.compute_newton_weight(batch.y, point.prediction)

    def hvp(self, batch: Batch, point: Linearized, direction: Params) -> Params:
        """Multiply the Hessian at `point` by `direction`."""
        eta_change = self.scaler.compute_linear_predictor(batch.design, direction)
        prediction_change = _apply_link_jacobian(point, eta_change, direction)
        return self._vjp(batch.design, point, self.compute_row_curvatures(batch, point) * prediction_change)

    def compute_directional_derivatives(
        self, batch: Batch, params: Params, direction: Params, step_sizes: Tensor
    ) -> Tensor:
        """Return the derivative along `direction` at params + s * direction for each s: (step sizes, fits)."""
        eta, eta_change = (self.scaler.compute_linear_predictor(batch.design, part) for part in (params, direction))
        step_sizes = step_sizes[:, None, None]
        link_params = params.link + step_sizes * direction.link
        point = self.link.linearize(torch.addcmul(eta, step_sizes, eta_change), link_params)
        prediction_change = _apply_link_jacobian(point, eta_change, direction)
        return (self.loss.grad(batch.y, point.prediction) * prediction_change) @ batch.weight

    def compute_hessian(self, design: Design, point: Linearized, curvatures: Tensor, shift: Tensor) -> Tensor:
        """Return (fits, size, size), ordered as `Params.flatten`, for the row curvatures `curvatures` (fits, rows).

        `shift` (terms,) is close to the terms' means, and is subtracted from them to avoid cancellation.
        """
        fit_count, row_count = curvatures.shape
        link_columns = curvatures.new_zeros((fit_count, self.link.parameter_count, row_count))
        if point.eta_derivative is not None:
            curvatures = curvatures * point.eta_derivative.square()
            if point.parameter_derivative is not None:
                link_columns = (point.parameter_derivative / point.eta_derivative).nan_to_num(0, 0, 0)[:, None]
        if fit_count * row_count * len(shift) > MAX_BATCHED_JACOBIAN_ELEMENTS or (fit_count == 1 and row_count > 1024):
            fits = zip(curvatures, link_columns, strict=True)
            return torch.stack([self._compute_fit_hessian(design, *fit, shift) for fit in fits])
        terms = self.scaler.transform(design).T.expand(fit_count, -1, -1)
        jacobian = torch.cat([terms, torch.ones_like(curvatures)[:, None], link_columns], dim=1)
        return (jacobian * curvatures[:, None]) @ jacobian.mT

    def _compute_fit_hessian(self, design: Design, curvatures: Tensor, link_columns: Tensor, shift: Tensor) -> Tensor:
        """Return one fit's (size, size) Hessian from cross products weighted by `curvatures` (rows,).

        `link_columns` (link parameters, rows) is the link's derivative by its parameter over its derivative by eta.
        """
        if 4 * len(row_indices := curvatures.nonzero()[:, 0]) < 3 * len(curvatures):
            design = design.take_rows(row_indices)
            curvatures, link_columns = curvatures[row_indices], link_columns[:, row_indices]
        sums = compute_cross_products(design, shift, link_columns, curvatures)
        assert sums.xy is not None
        offset, scale = self.scaler.mean - shift, self.scaler.scale
        x = sums.x.addcmul(sums.weight, offset, value=-1)
        xx = sums.xx.addr(offset, sums.x, alpha=-1).addr_(x, offset, alpha=-1) / scale / scale[:, None]
        x = x / scale
        hessian = concat_blocks([xx, x[:, None]], [x[None], sums.weight.view(1, 1)])
        if not self.link.parameter_count:
            return hessian
        cross = torch.cat([sums.xy.addr(sums.y, offset, alpha=-1) / scale, sums.y[:, None]], 1)
        return concat_blocks([hessian, cross.T], [cross, sums.yy.diag()])

    def _vjp(self, design: Design, point: Linearized, prediction_grad: Tensor) -> Params:
        """Map a gradient with respect to the predictions (fits, rows) to one with respect to the parameters."""
        eta_grad = prediction_grad if point.eta_derivative is None else prediction_grad * point.eta_derivative
        linear = self.scaler.backward(design, eta_grad)
        if point.parameter_derivative is None:
            link_grad = linear.coef.new_zeros((len(linear), self.link.parameter_count))
        else:
            link_grad = (prediction_grad * point.parameter_derivative).sum(1, keepdim=True)
        return Params(linear.coef, linear.intercept, link_grad)


def _apply_link_jacobian(point: Linearized, eta_change: Tensor, direction: Params) -> Tensor:
    """Return the first-order change of the predictions, given that of eta and of the link's parameter."""
    change = eta_change if point.eta_derivative is None else point.eta_derivative * eta_change
    return change if point.parameter_derivative is None else change + point.parameter_derivative * direction.link


def find_slope_root(step_sizes: Tensor, slopes: Tensor) -> Tensor:
    """Interpolate the first step size at which each fit's slope reaches zero, which is exact for a quadratic.

    `slopes` (steps, fits) are the derivatives at the ascending `step_sizes`. The result (fits,) stays in their range.
    """
    is_rising = torch.cat([~(slopes[:-1] < 0), torch.ones_like(slopes[:1], dtype=torch.bool)])  # NaN counts as rising
    upper_index = is_rising.long().argmax(0).clamp(min=1)
    bracket = torch.stack([upper_index - 1, upper_index])
    lower, upper = step_sizes[bracket]
    lower_slope, upper_slope = slopes.gather(0, bracket)
    fraction = torch.where(upper_slope < 0, 1.0, lower_slope / (lower_slope - upper_slope))
    return lower + (upper - lower) * fraction.nan_to_num(0.0).clamp(0, 1)
