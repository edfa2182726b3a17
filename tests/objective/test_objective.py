"""The objective's value and derivatives against autograd and direct products."""

import numpy as np
import pytest
import torch
from helpers import make_linear_data, standardize_columns
from objective.problems import draw_normal, make_objective, make_penalty
from pytest import approx

from torchreg.model.links import IDENTITY, Exponential, Logistic
from torchreg.objective.datafit import Datafit
from torchreg.objective.losses import SquaredError
from torchreg.objective.penalties import ElasticNet


@pytest.mark.parametrize("link", [IDENTITY, Exponential(), Logistic()], ids=lambda link: type(link).__name__)
def test_objective_derivatives_match_autograd(link):
    x, y = make_linear_data(row_count=50, column_count=6)
    objective = make_objective(x, y, SquaredError(), make_penalty(ElasticNet, l2=0.3), link)
    z = standardize_columns(x)[0]
    free = objective.free_mask.flatten()
    point = objective.fit_null_model().flatten() + 0.1 * draw_normal(1, 7 + link.parameter_count) * free

    def predict(point):
        params = objective.free_mask.unflatten(point)
        return link(params.coef @ torch.tensor(z).T + params.intercept, params.link)[0]

    value = (predict(point.requires_grad_()) - torch.tensor(y)).square().mean() + 0.3 * point[0, :6].square().sum()
    (gradient,) = torch.autograd.grad(value, point)
    jacobian = torch.autograd.functional.jacobian(predict, point)[:, 0] * free
    params, direction = objective.free_mask.unflatten(point.detach()), draw_normal(1, 7 + link.parameter_count, seed=1)
    evaluation = objective.value_and_grad(params, hessian=Datafit.compute_row_curvatures)
    gauss_newton = 2 * jacobian.T @ jacobian / 50
    ridge = torch.tensor([0.6] * 6 + [0] * (1 + link.parameter_count), dtype=float)
    torch.testing.assert_close(evaluation.value[0], value)
    torch.testing.assert_close(evaluation.gradient.flatten(), gradient * free)
    torch.testing.assert_close(evaluation.hessian[0] * free * free.T, gauss_newton)
    product = objective.hvp(params, evaluation.smoothing, params.unflatten(direction)).flatten()
    torch.testing.assert_close(product, direction @ gauss_newton + ridge * direction)


def test_tiled_gradient_matches_direct_product():
    x, y = make_linear_data(row_count=50_001, column_count=6)
    objective, z = make_objective(x, y, SquaredError(), make_penalty(ElasticNet)), standardize_columns(x)[0]
    design, point = np.c_[z, np.ones(len(y))], draw_normal(1, 7)
    batch = objective.make_batch(objective.rows.get_local_block())
    linearized, gradient = objective.make_datafit().linearize_with_gradient(batch, objective.free_mask.unflatten(point))
    expected = design @ point[0].numpy()
    np.testing.assert_allclose(linearized.prediction[0], expected, atol=1e-10)
    assert gradient.flatten()[0].numpy() == approx(2 * (expected - y) @ design / len(y), rel=1e-10)
