"""The models as `nn.Module`s: composition, gradients and export."""

import numpy as np
import pytest
import torch
from helpers import fit, get_coefficients, make_houses, make_linear_data
from pytest import approx
from sklearn import preprocessing

import torchreg


@pytest.mark.parametrize("interaction_only", [False, True])
def test_polynomial_layer_matches_sklearn_and_composes(interaction_only):
    x = torch.randn(7, 3, generator=torch.Generator().manual_seed(0))
    layer = torchreg.PolynomialFeatures(3, 4, interaction_only)
    reference = preprocessing.PolynomialFeatures(4, interaction_only=interaction_only, include_bias=False).fit(x)
    assert layer(x).numpy() == approx(reference.transform(x), rel=1e-5)
    assert layer.get_names(["x0", "x1", "x2"]) == [name.replace(" ", "*") for name in reference.get_feature_names_out()]
    network = torch.nn.Sequential(torch.nn.Linear(3, 3), layer, torchreg.LinearModel(len(layer.terms)))
    assert (network(x).shape, network(x).dtype) == ((7,), torch.float32)


def test_fitted_model_is_differentiable():
    x, y = make_linear_data()
    with torch.no_grad():
        result = fit(x, y, solver="sgd")
    point = torch.tensor(x[:1], requires_grad=True)
    result.model(point).sum().backward()
    assert point.grad[0].numpy() == approx(get_coefficients(result))


@pytest.mark.parametrize("shape", [(6_007, 100), (7, 100_000)])
def test_large_batch_matches_matrix_product_and_its_gradient(shape):
    random = np.random.default_rng(0)
    x, weights, output_gradient = (random.standard_normal(size) for size in (shape, shape[1], shape[0]))
    model = torchreg.LinearModel(shape[1])
    model.weight.data = torch.tensor(weights)
    prediction = model(torch.tensor(x))
    prediction.backward(torch.tensor(output_gradient))
    assert prediction.detach().numpy() == approx(x @ weights, abs=1e-9)
    assert model.weight.grad.numpy() == approx(output_gradient @ x, abs=1e-9)


def test_exported_model_matches_predict():
    houses = make_houses()
    houses.loc[0, "area"] = np.nan
    result = fit(houses, "price", degree=2, curve="exponential")
    inputs = result.encode(make_houses())
    program = torch.export.export(result.model, inputs, dynamic_shapes=[{0: torch.export.Dim("rows")}] * 2)
    new_rows = make_houses(7, seed=1).assign(city=["Oslo", "Rome", *["New York"] * 5], rooms=np.nan)
    assert program.module()(*result.encode(new_rows)).detach().numpy() == approx(result.predict(new_rows))
