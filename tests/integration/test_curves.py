"""Exponential, logarithmic and logistic curves."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit, get_coefficients, get_saved_solution, make_houses, make_linear_data, standardize_columns
from pytest import approx
from scipy import optimize, special

import torchreg
from torchreg import InputError

TRUE_CURVES = {
    "linear": (lambda x: 2 + 3 * x, None),
    "exponential": (lambda x: -3 * 1.4**x, {"m": -3, "k": 1.4, "sign": -1}),
    "logarithmic": (lambda x: 4 + np.log(x) / np.log(1.2), {"b": 4, "k": 1.2}),
    "logistic": (lambda x: 30 / (1 + np.exp(-1.5 * (x - 6))), {"L": 30, "k": 1.5, "x0": 6}),
}


def make_curve_data(curve, noise=0.1):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.5, 10, 300)
    return x, TRUE_CURVES[curve][0](x) + noise * rng.standard_normal(300)


@pytest.mark.parametrize("loss", ["mse", "mae", "huber"])
@pytest.mark.parametrize("curve", list(TRUE_CURVES)[1:])
def test_true_curve_parameters_are_recovered(solver, curve, loss):
    x, y = make_curve_data(curve)
    result = fit(x, y, curve=curve, loss=loss, solver=solver)
    assert get_saved_solution(result)["converged"]
    assert get_saved_solution(result)["curve"] == approx(TRUE_CURVES[curve][1], rel=0.02)
    result.save("run", report=False)
    assert torchreg.load("run").predict(x) == approx(TRUE_CURVES[curve][0](x), abs=0.2)


@pytest.mark.parametrize("degree", [1, "auto"])
@pytest.mark.parametrize("curve", TRUE_CURVES)
def test_auto_selects_the_true_curve(curve, degree):
    result = fit(*make_curve_data(curve), curve="auto", degree=degree)
    assert result.to_dict()["selected"] == {"curve": curve, "degree": 1, "l1": 0, "l2": 0}
    assert all(name in repr(result) for name in TRUE_CURVES)


def test_auto_skips_curves_that_the_data_does_not_allow():
    x = np.linspace(-3, 3, 100)
    record = fit(x, x**3 - x, curve="auto", degree="auto").to_dict()
    assert {curve["curve"] for curve in record["search"]["curves"]} == {"linear"}
    assert record["selected"]["degree"] == 3


@pytest.mark.parametrize("curve", ["exponential", "logistic"])
def test_several_features_with_weights_and_a_penalty(solver, curve):
    x, score = make_linear_data(noise=0)
    link = np.exp if curve == "exponential" else special.expit
    rng = np.random.default_rng(1)
    y, weight = link((score - 5) / 2) + 0.05 * rng.standard_normal(len(x)), rng.uniform(0.5, 2, len(x))
    z, scale = standardize_columns(x, weight)

    def compute_residuals(theta):
        return np.r_[np.sqrt(weight / weight.sum()) * (y - link(z @ theta[1:] + theta[0])), 0.1 * theta[1:]]

    expected = optimize.least_squares(compute_residuals, np.zeros(6), xtol=1e-15, ftol=1e-15, gtol=1e-15)
    ceiling = 1 if curve == "logistic" else None
    result = fit(x, y, weight=weight, curve=curve, ceiling=ceiling, l2=0.01, solver=solver)
    assert get_coefficients(result) * scale == approx(expected.x[1:], abs=1e-6)


def test_steep_exponential_in_years(solver):
    year = np.arange(1971.0, 2021)
    result = fit(year, 2300 * 2 ** ((year - 1971) / 2), curve="exponential", solver=solver)
    assert get_saved_solution(result)["curve"]["k"] == approx(2**0.5, rel=1e-6)


def test_streamed_fit_equals_in_memory_fit(small_blocks):
    make_houses(300).to_csv("houses.csv", index=False)
    options = {"loss": "quantile", "quantile": 0.7, "curve": "exponential", "validation": 0.2}
    streamed = fit("houses.csv", "price", solver="both", **options).to_dict()
    in_memory = fit(make_houses(300), "price", **options).to_dict()["solutions"]
    assert streamed["solutions"]["sgd"]["converged"]
    assert streamed["solutions"]["exact"]["objective"] == approx(in_memory["exact"]["objective"])
    assert streamed["solutions"]["refit"]["objective"] == approx(in_memory["refit"]["objective"])


def test_domain_errors_name_the_row_and_column():
    frame = pd.DataFrame({"dose": [1.0, 2, 3, 0, 5], "y": [1.0, 2, 3, 4, 5]})
    with pytest.raises(InputError, match=r"row 3, column 'dose'.*above 0"):
        fit(frame, "y", curve="logarithmic")
    with pytest.raises(InputError, match=r"row 3, column 'dose'.*above 0"):
        fit(frame[:3], "y", curve="logarithmic").predict(frame)
    with pytest.raises(InputError, match=r"row 1.*overflows"):
        fit(frame, "y", curve="exponential").predict([[1], [1e9]])


@pytest.mark.parametrize(
    ("name", "curve", "rss"), [("Rat42", "logistic", 8.0565229338), ("DanWood", "exponential", 4.3173084083e-3)]
)
def test_certified_curves(reference, solver, name, curve, rss):
    y, x = np.loadtxt(reference / "nist" / f"{name}.dat", skiprows=60).T
    result = fit(np.log(x) if name == "DanWood" else x, y, curve=curve, solver=solver)
    assert get_saved_solution(result)["train"]["mse"] * len(y) == approx(rss, rel=1e-9)
