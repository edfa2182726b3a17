"""`result.cv_scores` against scikit-learn's predictions on the same folds."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from helpers import fit, make_linear_data
from pytest import approx
from sklearn.linear_model import Lasso, LinearRegression, QuantileRegressor, Ridge
from sklearn.metrics import mean_squared_error, r2_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import torchreg
from torchreg.data.split import Split
from torchreg.selection import cv_scores
from torchreg.solvers import missing_targets


def make_split(unit_count, ordered=False, validation=0):
    """Return the part of each row or group, and the folds, that `fit` uses by default."""
    split = Split(unit_count, validation_fraction=validation, ordered=ordered, fold_count=5, seed=0)
    return split.get_unit_parts(np.arange(unit_count)), split.list_folds()


def make_targets(row_count, column_count, target_count=3, noise=1.0):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(row_count, column_count))
    y = x[:, :4] @ generator.normal(size=(4, target_count))
    return x, y + noise * generator.normal(size=y.shape) * np.linspace(1, 2, target_count) + 50


def compute_expected_scores(x, y, parts, folds, l1=0, l2=0, weight=None, model=None):
    """Pool the held-out predictions of the rows that have `y`. Unlike `cross_val_predict`, this takes ordered folds."""
    weight = np.ones(len(y)) if weight is None else weight
    prediction = np.full(len(y), np.nan)
    for train_parts, held_out_part in folds:
        train, test = np.isin(parts, train_parts) & ~np.isnan(y), (parts == held_out_part) & ~np.isnan(y)
        if train.any() and test.any():
            z = StandardScaler().fit(x[train], sample_weight=weight[train]).transform(x)
            estimator = model or (Lasso(l1 / 2, tol=1e-12, max_iter=10**5) if l1 else Ridge(l2 * weight[train].sum()))
            prediction[test] = estimator.fit(z[train], y[train], sample_weight=weight[train]).predict(z[test])
    is_scored = ~np.isnan(prediction)
    arguments = {"y_true": y[is_scored], "y_pred": prediction[is_scored], "sample_weight": weight[is_scored]}
    return {"mse": mean_squared_error(**arguments), "r2": r2_score(**arguments)}


def assert_target_scores(result, x, y, parts, folds, weight=None):
    for index in range(y.shape[1]):
        expected = compute_expected_scores(x, y[:, index], parts, folds, result.l1[index], result.l2[index], weight)
        assert result[index].cv_scores == approx(expected, rel=1e-6)


@pytest.mark.parametrize(("options", "ordered"), [({"l2": "auto"}, True), ({"l1": "auto", "rule": "one-se"}, False)])
def test_weighted_scores_are_those_of_each_selected_penalty(options, ordered):
    x, y = make_targets(120, 8)
    weight = np.random.default_rng(1).uniform(0.2, 3, len(y))
    result = fit(x, y, weight=weight, split="ordered" if ordered else "random", validation=0.2, **options)
    assert_target_scores(result, x, y, *make_split(len(y), ordered, 0.2), weight)


@pytest.mark.parametrize("penalty", [{"l2": "auto"}, {"l1": [0.3, 0.6]}])
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_wide_data(penalty, convert):
    x, y = make_targets(40, 150, target_count=2)
    assert_target_scores(fit(convert(x), y, **penalty), x, y, *make_split(len(y)))


def test_groups_stay_in_one_fold():
    x, y = make_targets(120, 5)
    group = np.arange(120) // 4
    parts, folds = make_split(30)
    assert_target_scores(fit(x, y, group=group, l2="auto"), x, y, parts[group], folds)


def test_selected_degree_matches_cross_val_predict():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(100, 1))
    y = x[:, 0] ** 2 + generator.normal(size=100)
    result = fit(x, y, degree="auto")
    model = make_pipeline(PolynomialFeatures(result.to_dict()["selected"]["degree"]), LinearRegression())
    prediction = cross_val_predict(model, x, y, cv=PredefinedSplit(make_split(100)[0]))
    assert result.cv_scores == approx({"mse": mean_squared_error(y, prediction), "r2": r2_score(y, prediction)})


def test_another_loss_reports_squared_error():
    x, y = make_linear_data(row_count=83, column_count=3)
    result = fit(x, y, loss="quantile", quantile=0.77, l1=[0.03])
    model = QuantileRegressor(quantile=0.77, alpha=result.l1)
    assert result.cv_scores == approx(compute_expected_scores(x, y, *make_split(83), model=model), rel=1e-2)


@pytest.mark.parametrize(("column_count", "penalty"), [(6, "l2"), (6, "l1"), (220, "l2")])
def test_missing_target_cells_are_not_scored(column_count, penalty, monkeypatch):
    monkeypatch.setattr(cv_scores, "MAX_COPIED_CELLS", 200)
    x, y = make_targets(100, column_count, target_count=5, noise=2)
    generator = np.random.default_rng(1)
    y[generator.random(y.shape) < [0, 0.05, 0.6, 0.1, 0.1]] = np.nan
    weight = generator.uniform(0.2, 3, len(y))
    assert_target_scores(fit(x, y, weight=weight, **{penalty: "auto"}), x, y, *make_split(100), weight)


@pytest.mark.parametrize("column_count", [6, 220])
def test_batches_with_missing_cells_share_each_folds_decomposition(column_count, monkeypatch):
    x, y = make_targets(100, column_count, target_count=5, noise=30)
    y[np.random.default_rng(1).random(y.shape) < [0.05, 0.05, 0.7, 0.05, 0.05]] = np.nan
    calls, decompose = [], missing_targets.decompose_psd
    monkeypatch.setattr(missing_targets, "decompose_psd", lambda *args: calls.append(args) or decompose(*args))
    monkeypatch.setattr(cv_scores, "MAX_COPIED_CELLS", 200)
    fit(x, y, l2=[1, 10])
    assert len(calls) == 6  # five folds and the final solve


def test_target_skips_folds_without_its_rows():
    x, y = make_targets(120, 4, noise=10)
    y[:20, 0] = y[60:80, 1] = np.nan
    assert_target_scores(fit(x, y, split="ordered", l2="auto"), x, y, *make_split(120, ordered=True))


def test_constant_target_has_no_r2():
    x, y = make_targets(60, 4)
    y[:, 1] = 0.1
    scores = fit(x, y, l2="auto").cv_scores
    assert np.isnan(scores["r2"]).tolist() == [False, True, False]
    assert scores["mse"][1] == approx(0)


def test_scores_need_folds_and_a_list_of_one_penalty_requests_them():
    x, y = make_linear_data(row_count=60)
    assert fit(x, y, l2=0.1).cv_scores is None
    assert fit(x, y, l2="auto", folds=1, validation=0.3).cv_scores is None
    for l2 in ([0.1], "0.1,", [0]):
        result = fit(x, y, l2=l2)
        assert result.coef == approx(fit(x, y, l2=result.l2).coef)
        assert result.cv_scores == approx(compute_expected_scores(x, y, *make_split(60), l2=result.l2))


@pytest.mark.parametrize("target_count", [1, 2])
def test_scores_are_saved_and_shown(target_count, tmp_path):
    x, y = make_targets(60, 4, target_count)
    result = fit(x, pd.DataFrame(y, columns=["a", "b"][:target_count]), l2="auto")
    loaded = torchreg.load(result.save(tmp_path / "run", report=False))
    saved_scores = json.loads((tmp_path / "run" / "result.json").read_bytes())["cv_scores"]
    np.testing.assert_equal(loaded.cv_scores, result.cv_scores)
    assert saved_scores == {name: np.array(values).tolist() for name, values in result.cv_scores.items()}
    assert loaded["a"].cv_scores == result["a"].to_dict()["cv_scores"]
    assert f"{result['a'].cv_scores['r2']:.3f}"[:-1] in loaded.summary()
    assert "cross-validated" in loaded._repr_html_()
    with torch.no_grad():
        loaded.model.weight += 1
    assert loaded.cv_scores is None
