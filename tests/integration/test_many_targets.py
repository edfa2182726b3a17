"""Several targets in one fit: each gets the result of a separate fit."""

from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import fit, get_saved_solution
from pytest import approx
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import torchreg
from torchreg import InputError
from torchreg.solvers import dual_ridge


def make_targets_data(row_count=120, column_count=6, target_count=3, seed=0):
    """Return x and y, whose targets have different scales and range from nearly noiseless to nearly pure noise."""
    random = np.random.default_rng(seed)
    z = random.standard_normal((row_count, column_count)) + random.standard_normal((row_count, 1))
    signal = z[:, :4] @ random.standard_normal((4, target_count))
    y = signal + np.geomspace(0.05, 20, target_count) * random.standard_normal((row_count, target_count))
    return (z + 2) * random.uniform(0.5, 5, column_count), (y + 7) * np.geomspace(1, 100, target_count)


def assert_matches_separate_fits(x, y, rel=1e-7, **options):
    joint_result = fit(x, y, **options)
    for target, prediction in enumerate(joint_result.predict(x).T):
        actual = joint_result[target]
        expected = fit(x, y[:, target], **options)
        assert (actual.l1, actual.l2) == approx((expected.l1, expected.l2))
        assert get_saved_solution(actual)["converged"]
        expected_objective = get_saved_solution(expected)["objective"]
        assert get_saved_solution(actual)["objective"] == approx(expected_objective, rel=rel, abs=1e-12)
        assert prediction == approx(expected.predict(x), abs=10 * rel**0.5 * y[:, target].std())
        assert actual.predict(x) == approx(prediction)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l2": 0.3, "degree": 2},
        {"l2": "auto"},
        {"l2": "auto", "unpenalized": "x1", "intercept": False, "standardize": False},
        {"l2": "auto", "folds": 1, "validation": 0.3},
        {"l2": [0, 0.1, 10], "rule": "one-se", "split": "ordered"},
        {"l1": 0.2},
        {"l1": "auto"},
        {"l1": "auto", "l2": "auto", "folds": 3},
        {"l2": [0.01, 1], "positive": True},
        {"loss": "mae", "rel": 1e-5},
        {"loss": "quantile", "quantile": 0.8, "l1": 0.02, "rel": 1e-5},
        {"loss": "huber", "l2": [0.01, 1], "folds": 2, "rel": 1e-4},
    ],
    ids=str,
)
def test_joint_fit_matches_separate_fits(options):
    x, y = make_targets_data()
    assert_matches_separate_fits(x, y, weight=np.random.default_rng(0).uniform(0.5, 2, len(y)), **options)


@pytest.mark.parametrize("curve", ["logarithmic", "exponential", "logistic"])
def test_joint_curve_fit_matches_separate_fits(curve):
    random = np.random.default_rng(0)
    x = random.uniform(1, 9, (80, 1))
    y = [2, -30] / (1 + np.exp([5, 4] - x)) + [0.05, 1] * random.standard_normal((80, 2))
    assert_matches_separate_fits(x, y, curve=curve)


@pytest.mark.parametrize("options", [{}, {"l2": "auto"}, {"l1": [1, 0.3], "folds": 2}], ids=str)
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_joint_wide_fit_matches_separate_fits(monkeypatch, convert, options):
    monkeypatch.setattr("torchreg.solvers.plan.TARGET_BATCH_ELEMENTS", 2200)
    x, y = make_targets_data(row_count=40, column_count=1100)
    assert_matches_separate_fits(convert(x), y, **options)


def test_wide_targets_share_one_factorization_per_fold(monkeypatch):
    monkeypatch.setattr("torchreg.solvers.plan.TARGET_BATCH_ELEMENTS", 2200)
    with mock.patch.object(dual_ridge, "decompose_psd", wraps=dual_ridge.decompose_psd) as decompose_psd:
        fit(*make_targets_data(row_count=40, column_count=1100, target_count=30), l2="auto")
    assert sorted(len(call.args[0]) for call in decompose_psd.call_args_list) == [32] * 5 + [40]


def test_conjugate_gradient_search_stops_separately_for_each_target(monkeypatch):
    monkeypatch.setattr("torchreg.solvers.plan.SMALL_GRAM_TERMS", 10)
    monkeypatch.setattr("torchreg.solvers.plan._prefers_conjugate_gradient", lambda *_: True)
    random = np.random.default_rng(0)
    x = sparse.random_array((100, 120), density=0.2, format="csr", rng=random)
    y = x @ random.standard_normal((120, 2)) + [2, 20] * random.standard_normal((100, 2))
    assert_matches_separate_fits(x, y, l2="auto", folds=2)


@pytest.mark.parametrize("options", [{}, {"l1": 0.2}, {"loss": "huber"}], ids=str)
def test_sgd_matches_the_exact_solver(options):
    x, y = make_targets_data()
    sgd_result = fit(x, y, solver="sgd", tol=1e-5, **options)
    exact_result = fit(x, y, **options)
    for target in range(3):
        expected = get_saved_solution(exact_result[target])["objective"]
        assert get_saved_solution(sgd_result[target])["objective"] == approx(expected, rel=2e-5)


@pytest.mark.parametrize("column_count", [6, 300])
def test_given_folds_and_penalties_match_grid_search_cv(column_count):
    x, y = make_targets_data(row_count=90, column_count=column_count)
    folds = np.arange(90) % 3
    grid = np.geomspace(1e-3, 100, 6)
    result = fit(x, y, l2=list(grid), fold_id=folds)
    for target in range(3):
        expected = GridSearchCV(
            make_pipeline(StandardScaler(), Ridge()),
            {"ridge__alpha": 60 * grid},
            scoring="neg_mean_squared_error",
            cv=PredefinedSplit(folds),
        ).fit(x, y[:, target])
        assert result.l2[target] == approx(grid[expected.best_index_])


@pytest.mark.parametrize("options", [{"l2": "auto"}, {"l1": "auto"}, {"loss": "huber"}, {}], ids=str)
def test_streamed_target_batches_match_one_batch_in_memory(monkeypatch, request, options):
    x, y = make_targets_data(target_count=7)
    expected = fit(x, y, **options)
    pd.DataFrame(np.c_[x, y], columns=[*"uvwxyz", *"abcdefg"]).to_csv("t.csv", index=False)
    request.getfixturevalue("small_blocks")
    monkeypatch.setattr("torchreg.solvers.plan.TARGET_BATCH_ELEMENTS", 12)
    result = fit("t.csv", targets=list("abcdefg"), **options)
    assert np.r_[result.l1, result.l2] == approx(np.r_[expected.l1, expected.l2])
    assert result.coef == approx(expected.coef, rel=1e-3 if "loss" in options else 1e-7)


def test_constant_and_incomplete_targets_do_not_affect_other_targets():
    x, y = make_targets_data()
    y[:, 1] = 4.0
    y[5, 2] = np.nan
    result = fit(x, y, l2="auto", missing="drop")
    is_complete = np.arange(len(y)) != 5
    assert result.to_dict()["rows"]["dropped"] == 1
    assert result.predict(x)[:, 1] == approx(4.0)
    assert result.coef[0] == approx(fit(x[is_complete], y[is_complete, 0], l2="auto").coef)


def test_saved_and_exported_models_keep_all_targets():
    x, y = make_targets_data()
    result = fit(x, pd.DataFrame(y, columns=list("abc")))
    loaded = torchreg.load(result.save("run", report=False))
    assert loaded.targets == list("abc")
    assert loaded.predict(x) == approx(x @ result.coef.T + result.intercept)
    expected = fit(x, y[:, 1])
    assert loaded["b"].table()["std_error"] == approx(expected.table()["std_error"])
    assert loaded.predict(x, interval=0.9)[:, 1] == approx(expected.predict(x, interval=0.9))
    assert torchreg.load(loaded["b"].save("one", report=False)).predict(x) == approx(expected.predict(x))
    inputs = torch.from_numpy(x)
    assert torch.export.export(loaded.model, (inputs,)).module()(inputs).numpy(force=True) == approx(result.predict(x))


def test_refit_keeps_each_targets_penalty():
    x, y = make_targets_data()
    result = fit(x, y, l2="auto", validation=0.25, refit=True)
    assert result.l2 == approx(fit(x, y, l2="auto", validation=0.25).l2)
    assert result.coef[2] == approx(fit(x, y[:, 2], l2=result.l2[2]).coef)


def test_cli_trains_and_predicts_with_list_columns(cli):
    x, y = (
        values.astype(np.float32) for values in make_targets_data(row_count=300, column_count=16, target_count=1000)
    )
    pq.write_table(pa.table({"embedding": list(x), "voxels": list(y)}), "probe.parquet")
    trained = cli("train", "probe.parquet", "--target", "voxels", "--l2", "auto", "--no-report", "--json")
    assert trained.status == 0, trained.err
    record = trained.json()
    expected = fit(x, y[:, 700], l2="auto", validation=0.2)
    assert record["targets"]["l2"][700] == approx(expected.l2)
    assert cli("predict", record["run"], "probe.parquet", "--output", "out.csv").status == 0
    predicted = pd.read_csv("out.csv").to_numpy()
    assert predicted.shape == y.shape
    assert predicted[:, 700] == approx(expected.predict(x), rel=1e-5)


def test_insufficient_memory_error_states_the_required_size(monkeypatch):
    monkeypatch.setattr("torchreg.runtime.devices.get_free_memory", lambda _: 10**9)
    with pytest.raises(InputError, match=r"5,000 targets on 20,000 terms needs about \d+\.\d GB"):
        fit(*make_targets_data(row_count=10, column_count=20_000, target_count=5000), l2=1.0)


def test_degree_search_raises_input_error():
    with pytest.raises(InputError, match="cannot be auto"):
        fit(*make_targets_data(), degree="auto")


def test_estimator_supports_multiple_targets():
    x, y = make_targets_data()
    model = torchreg.Regressor(l2="auto").fit(x, y)
    assert model.l2_ == approx([torchreg.Regressor(l2="auto").fit(x, target).l2_ for target in y.T])
    assert model.predict(x) == approx(x @ model.coef_.T + model.intercept_)
    one_target = torchreg.Regressor().fit(x, y[:, :1])
    assert (one_target.coef_.shape, one_target.predict(x).shape) == ((1, 6), (120, 1))
    assert torchreg.Regressor().fit(x, pd.DataFrame(y, columns=list("abc"))).result_.targets == list("abc")
    estimator_checks.check_regressor_multioutput("Regressor", torchreg.Regressor())
