"""Non-negativity constraints (`positive=`) against SciPy and scikit-learn."""

import numpy as np
import pytest
from helpers import fit, get_coefficients, get_saved_solution, make_linear_data, standardize_columns
from pytest import approx
from scipy import optimize, sparse
from sklearn.linear_model import ElasticNet, LassoCV
from sklearn.model_selection import PredefinedSplit

import torchreg

X, Y = make_linear_data(row_count=200, column_count=9, correlation=0.8)


def assert_converged_to(result, coef, solver):
    assert get_saved_solution(result)["converged"]
    assert get_coefficients(result).min() >= 0
    assert get_coefficients(result) == approx(coef, rel=1e-7 if solver == "exact" else 1e-2, abs=1e-9)


def get_solver_options(solver):
    return {"solver": solver, "tol": 1e-9} if solver == "sgd" else {}


@pytest.mark.parametrize("intercept", [True, False])
def test_least_squares_agrees_with_nnls(solver, intercept):
    expected, _ = optimize.nnls(X - intercept * X.mean(0), Y - intercept * Y.mean())
    result = fit(X, Y, positive=True, intercept=intercept, **get_solver_options(solver))
    assert 0 < np.count_nonzero(expected) < 9
    assert_converged_to(result, expected, solver)
    assert result.to_dict()["inference"] is None


@pytest.mark.parametrize(("l1", "l2"), [(0.1, 0), (0, 0.3), (0.1, 0.3)])
def test_penalties_agree_with_scikit_learn(solver, l1, l2):
    weight = np.random.default_rng(0).uniform(0.5, 2, len(Y))
    z, scale = standardize_columns(X, weight)
    reference = ElasticNet(
        l1 / 2 + l2, l1_ratio=max(l1 / (l1 + 2 * l2), 1e-12), positive=True, tol=1e-12, max_iter=10**5
    )
    result = fit(X, Y, positive=True, l1=l1, l2=l2, weight=weight, **get_solver_options(solver))
    assert_converged_to(result, reference.fit(z, Y, sample_weight=weight).coef_ / scale, solver)


def test_only_named_columns_are_constrained(solver):
    unconstrained = get_coefficients(fit(X, Y))
    constrained_indices = np.flatnonzero(unconstrained < 0)[:2]
    lower = np.where(np.isin(np.arange(9), constrained_indices), 0, -np.inf)
    expected = optimize.lsq_linear(X - X.mean(0), Y - Y.mean(), (lower, np.inf), method="bvls", tol=1e-14).x
    result = fit(X, Y, positive=[f"x{column}" for column in constrained_indices], **get_solver_options(solver))
    assert get_coefficients(result) == approx(expected, rel=1e-3, abs=1e-9)
    assert get_coefficients(result).min() < 0


def test_median_regression_agrees_with_linear_program(solver):
    identity = np.eye(len(Y))
    matrix = np.c_[X, np.ones(len(Y)), identity, -identity]
    bounds = [(0, None)] * 9 + [(None, None)] + [(0, None)] * (2 * len(Y))
    expected = optimize.linprog(np.r_[np.zeros(10), np.ones(2 * len(Y))] / len(Y), A_eq=matrix, b_eq=Y, bounds=bounds)
    result = fit(X, Y, positive=True, loss="mae", solver=solver)
    assert get_coefficients(result).min() >= 0
    assert get_saved_solution(result)["objective"] == approx(expected.fun, rel=1e-6 if solver == "exact" else 1e-3)


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_wide_data_matches_nnls_and_scikit_learn(to_matrix):
    random = np.random.default_rng(0)
    x = random.uniform(size=(60, 1200))
    y = x[:, :5].sum(1) - x[:, 5:10].sum(1) + random.standard_normal(60) - 4
    result = fit(to_matrix(x), y, positive=True, intercept=False)
    assert get_saved_solution(result)["converged"]
    assert get_saved_solution(result)["objective"] == approx(optimize.nnls(x, y)[1] ** 2 / 60)
    z, scale = standardize_columns(x)
    reference = ElasticNet(0.15, l1_ratio=1 / 3, positive=True, tol=1e-12, max_iter=10**5).fit(z, y)
    assert get_coefficients(fit(to_matrix(x), y, positive=True, l1=0.1, l2=0.1)) == approx(
        reference.coef_ / scale, abs=1e-7
    )
    perfect = fit(to_matrix(x), y, positive=True)
    assert get_saved_solution(perfect)["converged"]
    assert perfect.predict(x) == approx(y)


def test_cross_validated_l1_matches_scikit_learn():
    folds, (z, _) = np.arange(len(Y)) % 5, standardize_columns(X)
    y = Y + 5 * np.random.default_rng(1).standard_normal(len(Y))
    result = fit(z, y, positive=True, l1="auto", fold_id=folds, standardize=False)
    grid = np.array(result.to_dict()["search"]["curves"][0]["l1"])
    reference = LassoCV(alphas=grid / 2, positive=True, cv=PredefinedSplit(folds), tol=1e-12, max_iter=10**5).fit(z, y)
    assert result.l1 == approx(2 * reference.alpha_)
    assert get_coefficients(result) == approx(reference.coef_, abs=1e-7)


def test_all_negative_effects_give_the_mean():
    x = np.random.default_rng(0).standard_normal((100, 3))
    y = 4 - x.sum(1)
    for options in ({}, {"l1": "auto"}, {"l2": "auto"}):
        assert fit(x, y, positive=True, **options).predict(x) == approx(y.mean())


def test_regressor_matches_nnls():
    assert torchreg.Regressor(positive=True).fit(X, Y).coef_ == approx(optimize.nnls(X - X.mean(0), Y - Y.mean())[0])


@pytest.mark.parametrize("solver", ["exact", "sgd"])
def test_raw_powers_and_levels_are_non_negative(solver):
    x, level = np.linspace(0, 4, 90), np.arange(90) % 3
    y = (x - 1.5) ** 2 + level
    design = np.c_[np.ones(90), x, x**2, level == 1, level == 2]
    intercept, *coef = optimize.lsq_linear(design, y, ([-np.inf, 0, 0, 0, 0], np.inf), "bvls").x
    result = fit({"x": x, "level": np.array(list("abc"))[level]}, y, degree=2, positive=True, solver=solver)
    assert_converged_to(result, np.insert(coef, 2, 0), solver)
    assert result.intercept == approx(intercept, rel=1e-2)
