"""Links, which map the linear predictor eta to a prediction. Each value of `--curve` has one."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor


class Linearized(NamedTuple):
    """A prediction and its derivatives, each of shape (fits, rows)."""

    prediction: Tensor
    eta_derivative: Tensor | None = None  # None means 1
    parameter_derivative: Tensor | None = None  # None unless the link's parameter is fitted


@dataclass(frozen=True)
class Link:
    """The identity, y = eta. `eta` is (fits, rows), and `parameter` is (fits, `parameter_count`)."""

    parameter_count: ClassVar[int] = 0

    @property
    def is_fitted(self) -> bool:
        """Whether solvers optimize the link's parameter."""
        return False

    def __call__(self, eta: Tensor, parameter: Tensor) -> Tensor:
        return self.linearize(eta, parameter).prediction

    def linearize(self, eta: Tensor, parameter: Tensor) -> Linearized:
        return Linearized(eta)

    def fit_constant(self, constant: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return an intercept and a parameter that predict about `constant` (targets, 1) for `y` (targets, rows)."""
        return constant, constant[:, :0]


@dataclass(frozen=True)
class Exponential(Link):
    """y = sign * exp(eta). The parameter is the sign of the targets."""

    parameter_count = 1

    def linearize(self, eta: Tensor, parameter: Tensor) -> Linearized:
        prediction = parameter * eta.exp()
        return Linearized(prediction, prediction)

    def fit_constant(self, constant: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        constant = torch.where(constant != 0, constant, _estimate_extreme(y.mean(1, keepdim=True), y))
        return constant.abs().log(), constant.sign()


@dataclass(frozen=True)
class Logistic(Link):
    """y = ceiling * sigmoid(eta). The parameter is the ceiling, which is fitted unless it is given."""

    ceiling: float | None = None
    parameter_count = 1

    @property
    def is_fitted(self) -> bool:
        return self.ceiling is None

    def linearize(self, eta: Tensor, parameter: Tensor) -> Linearized:
        sigmoid = eta.sigmoid()
        prediction = parameter * sigmoid
        return Linearized(prediction, prediction * (-eta).sigmoid(), sigmoid if self.is_fitted else None)

    def fit_constant(self, constant: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        ceiling = _estimate_extreme(constant, y) if self.ceiling is None else torch.full_like(constant, self.ceiling)
        return (constant / ceiling).clamp(1e-3, 0.99).logit(), ceiling


IDENTITY = Link()


def create_link(curve: str, ceiling: float | None = None) -> Link:
    """The logarithmic curve has the identity link, because it transforms the inputs."""
    return Exponential() if curve == "exponential" else Logistic(ceiling) if curve == "logistic" else IDENTITY


def _estimate_extreme(direction: Tensor, y: Tensor) -> Tensor:
    """Return the 99th percentile of each row of `y`, or the 1st where `direction` is negative. 0 becomes 1 or -1."""
    sign = torch.where(direction < 0, -1.0, 1.0)
    extreme = sign * (sign * y).quantile(0.99, dim=1, keepdim=True, interpolation="lower")
    return torch.where(extreme != 0, extreme, sign)
