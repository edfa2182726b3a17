"""Losses against autograd, and a custom loss that needs no change to any solver."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import make_linear_data, standardize_columns
from objective.problems import draw_normal, make_objective, make_penalty, minimize_objective
from pytest import approx
from sklearn.linear_model import PoissonRegressor

from torchreg.objective.losses import AbsoluteError, Huber, Loss, Quantile, SquaredError
from torchreg.objective.penalties import ElasticNet


@dataclass(frozen=True)
class Poisson(Loss):
    """Half the Poisson deviance. The prediction is the logarithm of the mean."""

    name = "poisson"

    def value(self, y, prediction):
        return prediction.exp() - y * prediction + torch.xlogy(y, y) - y

    def grad(self, y, prediction):
        return prediction.exp() - y

    def hess(self, y, prediction):
        return prediction.exp()

    def perfect_prediction(self, y):
        return y.log()


def compute_huber(residual, threshold):
    return torch.nn.functional.huber_loss(residual, 0 * residual, "none", threshold)


SMOOTHING = torch.tensor([[1.5]], dtype=torch.float64)
FORMULAS = {
    "mse": (SquaredError(), lambda r: r**2),
    "mae": (AbsoluteError(), abs),
    "quantile": (Quantile(0.8), lambda r: torch.maximum(0.8 * r, -0.2 * r)),
    "huber": (Huber(0.7), lambda r: compute_huber(r, 0.7)),
    "smoothed mae": (AbsoluteError().smoothed(SMOOTHING), lambda r: compute_huber(r, 1.5) / 1.5),
    "smoothed quantile": (
        Quantile(0.8).smoothed(SMOOTHING),
        lambda r: compute_huber(r, 1.2).where(r > 0, compute_huber(r, 0.3)) / 1.5,
    ),
    "smoothed huber": (Huber(0.7).smoothed(SMOOTHING), lambda r: compute_huber(r, 1.05) / 1.5),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_loss_and_derivatives_match_autograd(name):
    loss, formula = FORMULAS[name]
    y, prediction = draw_normal(2, 50), draw_normal(2, 50, seed=1).requires_grad_()
    expected = formula(y - prediction)
    (first,) = torch.autograd.grad(expected.sum(), prediction, create_graph=True)
    (second,) = torch.autograd.grad((first + 0 * prediction).sum(), prediction)
    torch.testing.assert_close(loss.value(y, prediction), expected)
    torch.testing.assert_close(loss.grad(y, prediction), first)
    torch.testing.assert_close(loss.hess(y, prediction), second)
    torch.testing.assert_close(torch.autograd.grad(loss.value(y, prediction).sum(), prediction)[0], first)


@pytest.mark.parametrize("base_rate", [0.5, 5000])
def test_solvers_minimize_custom_poisson_loss(solver, base_rate):
    x, score = make_linear_data(column_count=6, noise=0)
    y = np.random.default_rng(0).poisson(base_rate * np.exp((score - 5) / 4)).astype(float)
    coef, intercept = minimize_objective(make_objective(x, y, Poisson(), make_penalty(ElasticNet, l2=0.01)), solver)
    reference = PoissonRegressor(alpha=0.02, tol=1e-12, solver="newton-cholesky").fit(standardize_columns(x)[0], y)
    assert [*coef, intercept] == approx([*reference.coef_, reference.intercept_], abs=1e-6)
