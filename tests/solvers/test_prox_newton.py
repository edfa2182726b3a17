"""Robust and quantile losses, compared with general-purpose optimizers. SGD must reach the same optimum."""

import numpy as np
import pytest
from helpers import fit, get_coefficients, get_saved_solution, make_linear_data, standardize_columns
from pytest import approx
from scipy import optimize, special
from sklearn.linear_model import QuantileRegressor
from sklearn.metrics import mean_pinball_loss


def make_outlier_data(row_count=400, column_count=5, seed=0):
    x, y = make_linear_data(row_count, column_count, seed, noise=0)
    return x, y + np.random.default_rng(seed).standard_t(1.5, row_count)


def solve_linear_program(x, y, quantile, l1=0.0, weight=None):
    z = standardize_columns(x, weight)[0]
    reference_fit = QuantileRegressor(quantile=quantile, alpha=l1).fit(z, y, sample_weight=weight)
    return mean_pinball_loss(y, reference_fit.predict(z), alpha=quantile, sample_weight=weight) + l1 * abs(
        reference_fit.coef_
    ).sum(), reference_fit


@pytest.mark.parametrize(
    ("quantile", "l1", "weighted"), [(0.5, 0, False), (0.9, 0, True), (0.2, 0.05, False), (0.02, 0, False)]
)
def test_quantiles_reach_the_linear_programs_optimum(solver, quantile, l1, weighted):
    x, y = make_outlier_data()
    weight = np.random.default_rng(1).uniform(0.1, 3, len(y)) if weighted else None
    optimum, reference_fit = solve_linear_program(x, y, quantile, l1, weight)
    result = fit(x, y, loss="quantile", quantile=quantile, l1=l1, weight=weight, solver=solver)
    solution = get_saved_solution(result)
    assert solution["converged"]
    assert solution["objective"] == approx(optimum, rel=1e-6 if solver == "exact" else 1e-3)
    assert solution["train"]["pinball"] == approx(
        mean_pinball_loss(y, result.predict(x), alpha=quantile, sample_weight=weight)
    )
    assert list(get_coefficients(result) == 0) == list(reference_fit.coef_ == 0)
    assert result.to_dict()["inference"] is None


@pytest.mark.parametrize("seed", range(10))
def test_median_regression_on_degenerate_data(solver, seed):
    x, y = make_outlier_data(
        row_count=[15, 40, 2000, 300, 120][seed % 5], column_count=[2, 10, 4, 30, 1][seed % 5], seed=seed
    )
    if seed >= 5:  # ties, and a duplicate column
        x, y = np.c_[standardize_columns(x)[0].round(), x[:, 0], x[:, 0]], (y / 2).round()
    solution = get_saved_solution(fit(x, y, loss="mae", solver=solver))
    assert solution["converged"]
    assert solution["objective"] == approx(
        2 * solve_linear_program(x, y, 0.5)[0], rel=1e-6 if solver == "exact" else 1e-3
    )
    assert solution["train"]["mae"] == approx(solution["objective"])


@pytest.mark.parametrize(("threshold", "l2"), [(1.0, 0), (0.05, 0), (2.0, 0.1)])
def test_huber_matches_scipy_minimize(solver, threshold, l2):
    x, y = make_outlier_data()
    z, scale = standardize_columns(x)

    def compute_objective(theta):
        return special.huber(threshold, y - z @ theta[1:] - theta[0]).mean() + l2 * theta[1:] @ theta[1:]

    expected = optimize.minimize(compute_objective, np.zeros(6), jac="3-point", options={"gtol": 1e-11})
    result = fit(x, y, loss="huber", huber_threshold=threshold, l2=l2, solver=solver)
    assert get_saved_solution(result)["objective"] == approx(expected.fun, rel=1e-10)
    assert get_coefficients(result) * scale == approx(expected.x[1:], abs=1e-4)


def test_huber_threshold_ignores_outliers():
    x, y = make_linear_data(row_count=4000, noise=2)
    y[:40] += 1e5
    assert fit(x, y, loss="huber").to_dict()["loss"]["huber_threshold"] == approx(1.345 * 2, rel=0.06)


@pytest.mark.parametrize("loss", ["mae", "huber"])
def test_perfect_fit(solver, loss):
    x, y = make_linear_data(noise=0)
    result = fit(x, y, loss=loss, solver=solver)
    assert get_saved_solution(result)["converged"]
    assert result.predict(x) == approx(y, abs=1e-7)
