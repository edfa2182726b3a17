"""Least squares, ridge and the lasso from both solvers, against scikit-learn and the optimality conditions."""

import numpy as np
import pytest
import torch
from helpers import fit, get_coefficients, get_saved_solution, make_linear_data, standardize_columns
from pytest import approx
from sklearn import linear_model
from sklearn.preprocessing import PolynomialFeatures


def make_reference_model(l1, l2, total_weight, **options):
    """Return the scikit-learn model that minimizes MSE + l1 * |w|_1 + l2 * |w|^2."""
    if not l1:
        return linear_model.Ridge(alpha=total_weight * l2, solver="svd", **options)
    alpha = l1 / 2 + l2
    return linear_model.ElasticNet(alpha=alpha, l1_ratio=l1 / 2 / alpha, tol=1e-14, max_iter=10**6, **options)


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("l1", "l2"), [(0, 0), (0.3, 0), (0, 0.3), (0.3, 0.1)])
def test_fit_matches_scikit_learn(solver, l1, l2, is_weighted, degree):
    x, y = make_linear_data()
    weight = np.random.default_rng(1).uniform(0.1, 3, len(y)) if is_weighted else np.ones(len(y))
    terms = PolynomialFeatures(degree, include_bias=False).fit_transform(x - np.average(x, axis=0, weights=weight))
    z, _ = standardize_columns(terms, weight)
    expected = make_reference_model(l1, l2, weight.sum()).fit(z, y, sample_weight=weight)

    result = fit(x, y, weight=weight if is_weighted else None, l1=l1, l2=l2, degree=degree, solver=solver)
    coef = result.model.weight.detach().numpy()
    assert coef == approx(expected.coef_, abs=1e-6)
    assert list(coef == 0) == list(expected.coef_ == 0)
    assert 0 < np.count_nonzero(coef) < len(coef) + (not l1)
    raw_terms = PolynomialFeatures(degree, include_bias=False).fit_transform(x)
    assert raw_terms @ get_coefficients(result) + result.intercept == approx(expected.predict(z), abs=1e-5)
    mse = np.average((y - expected.predict(z)) ** 2, weights=weight)
    assert get_saved_solution(result)["objective"] == approx(mse + l1 * abs(coef).sum() + l2 * coef @ coef)
    assert get_saved_solution(result)["train"]["r2"] == approx(expected.score(z, y, weight))


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("l1", "l2"), [(0.3, 0), (0, 0.3)])
def test_penalty_acts_on_raw_powers_without_standardization(solver, l1, l2, intercept):
    x, y = make_linear_data(column_count=2, seed=3)
    x /= x.std(0) * [1, 4]
    expected = make_reference_model(l1, l2, len(y), fit_intercept=intercept)
    expected.fit(PolynomialFeatures(2, include_bias=False).fit_transform(x), y)
    result = fit(x, y, l1=l1, l2=l2, degree=2, standardize=False, intercept=intercept, solver=solver)
    assert [*get_coefficients(result), result.intercept] == approx([*expected.coef_, expected.intercept_], abs=1e-5)


def test_terms_are_scaled_by_root_mean_square_without_intercept(solver):
    x, y = make_linear_data()
    scale = np.sqrt((x**2).mean(0))
    expected = make_reference_model(0, 0.2, len(y), fit_intercept=False).fit(x / scale, y)
    result = fit(x, y, l2=0.2, intercept=False, solver=solver)
    assert result.intercept == 0
    assert get_coefficients(result) == approx(expected.coef_ / scale, rel=1e-6)


def test_unpenalized_column_is_not_shrunk(solver):
    x, y = make_linear_data()
    result = fit(x, y, l1=1e3, l2=1.0, unpenalized=["x1"], solver=solver)
    assert get_coefficients(result) == approx([0, np.polyfit(x[:, 1], y, 1)[0], 0, 0, 0], rel=1e-6, abs=0)


def test_interaction_only_omits_powers():
    x, _ = make_linear_data(column_count=3)
    result = fit(x, x[:, 0] * x[:, 2] + 2 * x.prod(1), degree=3, interaction_only=True)
    expected = {"x0": 0, "x1": 0, "x2": 0, "x0*x1": 0, "x0*x2": 1, "x1*x2": 0, "x0*x1*x2": 2}
    assert result.coefficients == approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    "convert",
    [np.asfortranarray, torch.tensor, np.ndarray.tolist, lambda x: x.astype(">f8"), lambda x: x[::-1].copy()[::-1]],
)
def test_fit_is_independent_of_array_type_and_layout(convert):
    x, y = make_linear_data()
    expected = get_coefficients(fit(x, y, validation=0.2))
    assert get_coefficients(fit(convert(x), convert(y), validation=0.2)) == approx(expected, rel=1e-12)


def test_float32_data_is_accumulated_in_float64():
    x, y = (values.astype(np.float32) for values in make_linear_data(row_count=30_000, column_count=40))
    assert get_coefficients(fit(x, y)) == approx(get_coefficients(fit(x.astype(float), y.astype(float))), rel=1e-11)


@pytest.mark.parametrize("seed", range(12))
def test_lasso_satisfies_kkt_conditions_on_collinear_designs(seed):
    x, y = make_linear_data(row_count=40, column_count=10 * (1 + seed % 6), seed=seed, correlation=0.999)
    x[:, -1] = 3 * x[:, 0]
    l1 = 10.0 ** -(seed % 4 + 1)
    result = fit(x, y, l1=l1)
    coef = result.model.weight.detach().numpy()
    negative_gradient = 2 * standardize_columns(x)[0].T @ (y - result.predict(x)) / len(y)
    assert get_saved_solution(result)["converged"]
    assert negative_gradient[coef != 0] == approx(l1 * np.sign(coef[coef != 0]), rel=1e-6)
    assert abs(negative_gradient).max() <= l1 * (1 + 1e-6)
