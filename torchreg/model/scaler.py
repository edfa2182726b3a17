"""Standardization applied to the coefficients, so that products need no standardized copy of the terms."""

from typing import NamedTuple

from torch import Tensor

from torchreg.model.design import Design
from torchreg.model.params import Coefficients, Params


class Scaler(NamedTuple):
    mean: Tensor  # (terms,)
    scale: Tensor  # (terms,), infinite for a constant term, which removes it from the model

    def compute_linear_predictor(self, design: Design, params: Params) -> Tensor:
        """Return eta = intercept + coef . (terms - mean) / scale, of shape (fits, rows)."""
        slopes = params.coef / self.scale
        return design.matmul(slopes) + params.intercept.addmm(slopes, self.mean[:, None], alpha=-1)

    def backward(self, design: Design, eta_gradient: Tensor) -> Params:
        """Convert a gradient with respect to eta, (fits, rows), to one with respect to the parameters."""
        total = eta_gradient.sum(1, keepdim=True)
        return Params.from_linear(design.rmatmul(eta_gradient).addcmul(total, self.mean, value=-1) / self.scale, total)

    def transform(self, design: Design) -> Tensor:
        """Return the standardized terms as a dense (rows, terms) matrix."""
        return (design.to_dense() - self.mean).div_(self.scale)

    def unscale_params(self, params: Params) -> Coefficients:
        """Express the same linear predictors in the unstandardized terms."""
        coef = params.coef.numpy(force=True) / self.scale.numpy(force=True)
        return Coefficients(coef, params.intercept.numpy(force=True)[:, 0] - coef @ self.mean.numpy(force=True))
