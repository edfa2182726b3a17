"""Fits with too many terms for a full Gram matrix."""

import numpy as np
import pytest
from helpers import fit, get_coefficients, get_saved_solution, make_linear_data, standardize_columns
from pytest import approx
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import ElasticNet

import torchreg
from torchreg import InputError


def make_sparse_data(row_count, column_count, nonzeros_per_row, seed=0):
    random = np.random.default_rng(seed)
    x = sparse.random_array(
        (row_count, column_count), density=nonzeros_per_row / column_count, format="csr", rng=random
    )
    return x, x @ random.standard_normal(column_count) + 0.3 * random.standard_normal(row_count) + 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l2": 0.5},
        {"l2": 0.5, "intercept": False},
        {"l2": 0.5, "standardize": False, "unpenalized": ["x3", "x4"]},
        {"l1": 0.1},
        {"l1": 0.1, "l2": 0.1, "unpenalized": "x3", "intercept": False},
        {"l1": "auto"},
        {"l2": "auto"},
        {"l2": "auto", "unpenalized": ["x3", "x4"], "standardize": False},
        {"l2": "auto", "intercept": False},
    ],
)
@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_wide_solvers_match_full_gram_solvers(monkeypatch, storage, options):
    monkeypatch.setattr("torchreg.solvers.lasso.working_set.MIN_CANDIDATES", 60)
    x, y = make_linear_data(row_count=40, column_count=150) if storage == "dense" else make_sparse_data(40, 150, 20)
    weight = np.random.default_rng(0).uniform(0.5, 2, 40)
    monkeypatch.setattr("torchreg.solvers.normal_equations.MomentSolver.min_l1_ratio", 1e-2)
    with monkeypatch.context() as patch:
        patch.setattr("torchreg.solvers.plan._needs_full_moments", lambda *_: True)
        expected = fit(x if storage == "dense" else x.toarray(), y, weight=weight, **options)
    monkeypatch.setattr("torchreg.solvers.plan.SMALL_GRAM_TERMS", 10)
    result = fit(x, y, weight=weight, **options)
    assert get_saved_solution(result)["converged"]
    assert result.to_dict()["selected"] == approx(expected.to_dict()["selected"])
    assert get_saved_solution(result)["objective"] == approx(
        get_saved_solution(expected)["objective"], rel=1e-9, abs=1e-15
    )
    assert result.predict(x) == approx(expected.predict(x), rel=1e-7)
    if "l1" not in options:
        assert get_coefficients(result) == approx(get_coefficients(expected), rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("options", [{}, {"degree": 1, "l1": 0.02}, {"loss": "huber"}, {"covariance": "robust"}])
def test_sparse_input_matches_dense_input(options):
    x, y = make_sparse_data(300, 60, 3)
    actual = fit(x.tocsc(), y, validation=0.2, solver="both", **options).to_dict()
    expected = fit(x.toarray(), y, validation=0.2, refit=False, **options).to_dict()
    for part in ("objective", "validation"):
        assert actual["solutions"]["exact"][part] == approx(expected["solutions"]["exact"][part], rel=1e-6)


def test_svmlight_file_matches_sparse_matrix():
    x, y = make_sparse_data(300, 20, 4)
    dump_svmlight_file(x.toarray(), y, "train.svm", comment="Generated")
    dump_svmlight_file(x[:3, :10].toarray(), y[:3], "new.svm")
    result = fit("train.svm")
    assert get_coefficients(result) == approx(get_coefficients(fit(x, y)))
    assert result.predict("new.svm") == approx(x[:3, :10] @ get_coefficients(result)[:10] + result.intercept)
    with open("train.svm", "a") as file:  # noqa: PTH123
        file.write("1 3:x\n")
    with pytest.raises(InputError, match="row 305: '3:x'"):
        fit("train.svm")


@pytest.mark.parametrize(
    ("make_data", "options"),
    [
        (lambda: make_sparse_data(1500, 50_000, 20), {"l2": 1.0}),
        (lambda: make_sparse_data(6000, 2500, 8), {}),
        (lambda: make_sparse_data(1000, 10_000, 20), {"l1": 0.1}),
        (lambda: make_linear_data(200, 2500, correlation=0.9), {"l2": 0.5}),
        (lambda: make_linear_data(200, 2500, correlation=0.9), {"l1": 6.0}),
    ],
)
def test_sgd_converges_without_a_dense_preconditioner(make_data, options):
    (x, y), options = make_data(), options | {"covariance": "none"}
    actual, expected = (get_saved_solution(fit(x, y, solver=solver, **options)) for solver in ("sgd", "exact"))
    assert actual["converged"]
    assert actual["objective"] == approx(expected["objective"], rel=1e-4)


def test_regressor_falls_back_to_sgd_above_exact_solver_limits(monkeypatch):
    monkeypatch.setattr("torchreg.solvers.plan.SMALL_GRAM_TERMS", 1)
    monkeypatch.setattr("torchreg.solvers.plan.MAX_GRAM_TERMS", 1)
    monkeypatch.setattr("torchreg.solvers.plan.MAX_DUAL_ROWS", 1)
    assert torchreg.Regressor().fit(*make_linear_data()).result_.to_dict()["model"] == "sgd"


@pytest.mark.parametrize("options", [{}, {"intercept": False, "standardize": False, "unpenalized": "x7"}])
def test_conjugate_gradients_match_full_gram_solvers(monkeypatch, options):
    monkeypatch.setattr("torchreg.solvers.plan.SMALL_GRAM_TERMS", 10)
    monkeypatch.setattr("torchreg.solvers.plan.MIN_CG_SIZE", 10)
    x, y = make_sparse_data(700, 600, 8)
    result = fit(x, y, l2=0.01, **options)
    monkeypatch.setattr("torchreg.solvers.plan.SMALL_GRAM_TERMS", 3000)
    assert get_saved_solution(result)["converged"]
    assert get_coefficients(result) == approx(get_coefficients(fit(x, y, l2=0.01, **options)), abs=1e-7)


def make_data_with_few_effects(row_count=300, column_count=1500):
    x, _ = make_sparse_data(row_count, column_count, 150)
    return x, x[:, :10].sum(1) * 3 + np.random.default_rng(1).standard_normal(row_count)


@pytest.mark.parametrize("max_rounds", [300, 1])
def test_sparse_sweeps_and_gram_fallback_match_scikit_learn(monkeypatch, max_rounds):
    monkeypatch.setattr("torchreg.solvers.lasso.working_set.MAX_SPARSE_GRAM_TERMS", 0)
    monkeypatch.setattr("torchreg.linalg.lasso_kernel.MIN_LAPACK_SUPPORT", 10)
    monkeypatch.setattr("torchreg.linalg.sparse_lasso_kernel.MAX_ROUNDS", max_rounds)
    (x, y), weight = make_data_with_few_effects(), np.random.default_rng(0).uniform(0.5, 2, 300)
    z, scale = standardize_columns(x.toarray(), weight)
    reference = ElasticNet(0.1, l1_ratio=0.5, tol=1e-12).fit(z, y, sample_weight=weight)
    result = fit(x, y, l1=0.1, l2=0.05, weight=weight)
    assert get_saved_solution(result)["converged"]
    assert get_coefficients(result) == approx(reference.coef_ / scale, abs=1e-6)


def test_streamed_lasso_matches_cached_lasso(monkeypatch):
    x, y = make_data_with_few_effects()
    expected = get_coefficients(fit(x, y, l1=0.1))
    monkeypatch.setattr("torchreg.solvers.lasso.column_products.MAX_CACHED_BYTES", 0)
    monkeypatch.setattr("torchreg.data.rows.BLOCK_BYTES", {"cpu": 2**13})
    for data in (x, x.toarray()):
        assert get_coefficients(fit(data, y, l1=0.1)) == approx(expected, abs=1e-8)


@pytest.mark.parametrize("fold_count", [3, 7])
def test_search_stops_early_after_error_minimum(fold_count):
    x, y = make_data_with_few_effects(row_count=200, column_count=1100)
    options = {"folds": fold_count, "seed": 2}  # with some folds, the rise stays within its standard error
    early = fit(x, y, l1="auto", **options).to_dict()
    (curve,) = early["search"]["curves"]
    complete = fit(x, y, l1=list(curve["l1"][0] * np.geomspace(1, 1e-2, 100)), **options).to_dict()
    assert len(curve["l1"]) < 70
    assert early["path"]["values"][-1] == early["selected"]["l1"]
    assert early["selected"] == approx(complete["selected"])
    assert curve["error"][0] == approx(complete["search"]["curves"][0]["error"][0][: len(curve["l1"])], rel=1e-4)


def test_search_keeps_best_penalty_when_working_set_exceeds_limit(monkeypatch):
    monkeypatch.setattr("torchreg.solvers.lasso.working_set.MAX_NONZERO", 150)
    x, y = make_linear_data(row_count=600, column_count=1200, correlation=0)
    y = standardize_columns(x)[0][:, :150].sum(1)
    result = fit(x, y, l1="auto")
    grid = result.to_dict()["search"]["curves"][0]["l1"]
    assert result.l1 == grid[-1] > grid[0] / 10
    assert get_coefficients(result) == approx(get_coefficients(fit(x, y, l1=result.l1)))
    with pytest.raises(InputError, match="keeps over 150 terms"):
        fit(x, y, l1=0.01)
