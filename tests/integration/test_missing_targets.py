"""Several targets with missing cells: each must get the result that it gets alone, on the rows that have it."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import fit, join_notes
from pytest import approx
from scipy import sparse

import torchreg
from torchreg import InputError

MISSING_FRACTIONS = [0.02, 0.1, 0.7, 0, 0.02]


def make_incomplete_data(row_count=200, column_count=4, fractions=MISSING_FRACTIONS, noise=3.0):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((row_count, column_count))
    y = x @ rng.standard_normal((column_count, len(fractions))) + 100
    y += noise * rng.standard_normal(y.shape)
    y[rng.random(y.shape) < fractions] = np.nan
    return x * rng.uniform(0.5, 3, column_count) + 5, y


def make_frame(x):
    index = np.arange(len(x))
    return pd.DataFrame(x).add_prefix("x").assign(kind=np.array(list("pqr"))[index % 3], firm=(index // 8).astype(str))


def iter_single_fits(data, y, weight=None, **options):
    for values in y.T:
        mask = ~np.isnan(values)
        yield fit(data[mask], values[mask], weight=None if weight is None else weight[mask], **options)


def get_train_scores(result):
    record = result.to_dict()
    return record["solutions"][record["model"]]["train"]


def test_one_percent_of_missing_cells_drops_no_row():
    x, y = make_incomplete_data(4000, 32, [0] * 300, noise=8)
    y[:2000][np.random.default_rng(1).random((2000, 300)) < 0.01] = np.nan
    result = fit(x[:2000], y[:2000], l2="auto", validation=0.2)
    r2 = 1 - ((result.predict(x[2000:]) - y[2000:]) ** 2).mean(0) / y[2000:].var(0)
    assert result.to_dict()["rows"]["dropped"] == 0
    assert r2.mean() == approx(0.32, abs=0.015)
    (expected,) = iter_single_fits(x[:2000], y[:2000, 7:8], l2=result.l2[7])
    assert result.coef[7] == approx(expected.coef)
    assert fit(x[:2000], y[:2000], l2=1, missing="drop").to_dict()["rows"]["dropped"] > 1850


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((200, 4), {}),
        ((200, 4), {"l2": 0.1}),
        ((200, 4), {"l2": 0.1, "intercept": False}),
        ((200, 4), {"l2": 0.1, "standardize": False, "unpenalized": "x0"}),
        ((200, 4), {"l1": 0.5}),
        ((200, 4), {"l1": 0.5, "l2": 0.1, "intercept": False}),
        ((200, 4), {"l1": 0.5, "standardize": False, "unpenalized": "x0"}),
        ((200, 4), {"loss": "huber"}),
        ((60, 150), {"l2": 0.3}),
    ],
)
def test_each_target_equals_its_own_fit(shape, options):
    x, y = make_incomplete_data(*shape)
    weight = np.random.default_rng(1).uniform(0.1, 3, len(x))
    result = fit(x, y, weight=weight, **options)
    for index, expected in enumerate(iter_single_fits(x, y, weight, **options)):
        assert result.predict(x)[:, index] == approx(expected.predict(x), rel=1e-8)
        assert get_train_scores(result[index]) == approx(get_train_scores(expected))
        assert result[index].to_dict()["rows"] == {**expected.to_dict()["rows"], "dropped": np.isnan(y[:, index]).sum()}


@pytest.mark.parametrize("options", [{"l2": 0.1}, {"l1": 0.5}])
def test_sgd_reaches_the_exact_solution(options):
    x, y = make_incomplete_data()
    frame = make_frame(x).drop(columns="firm")
    y[frame.kind == "r", 0] = np.nan
    result = fit(frame, y, solver="sgd", **options)
    assert result.predict(frame) == approx(fit(frame, y, **options).predict(frame), rel=1e-6)


def test_large_data_downdates_the_moments_and_streams_the_missing_rows(monkeypatch, small_blocks):
    x, y = make_incomplete_data()
    expected = [fit(x, y, **options) for options in ({"l1": "auto"}, {"l2": 0.1})]
    monkeypatch.setattr("torchreg.objective.target_groups.MIN_DOWNDATE_ELEMENTS", 0)
    monkeypatch.setattr("torchreg.objective.target_groups.MAX_MASK_CELLS", 400)
    monkeypatch.setattr("torchreg.objective.missing_targets.CACHE_BYTES", 0)
    monkeypatch.setattr("torchreg.objective.missing_targets.MAX_SPARSE_FRACTION", 1)
    monkeypatch.setattr("torchreg.solvers.plan.TARGET_BATCH_ELEMENTS", 8)
    assert fit(x, y, l1="auto").coef == approx(expected[0].coef)
    assert fit(x, y, l2=0.1).coef == approx(expected[1].coef)


@pytest.mark.parametrize(("shape", "l2"), [((400, 6), 0), ((400, 6), "auto"), ((100, 250), "auto")])
def test_ridge_shares_one_factorization(shape, l2, monkeypatch):
    x, y = make_incomplete_data(*shape, [0.01] * 20)
    frame = make_frame(x).drop(columns="firm")
    monkeypatch.setattr("torchreg.objective.target_groups.TargetGroup.select_parts", None)
    monkeypatch.setattr("torchreg.pipeline.missing_targets.MAX_FILLED_FRACTION", 1)
    result = fit(frame, y, l2=l2)
    assert result.predict(frame)[:, 0] == approx(fit(frame, y[:, 0], l2=result.l2[0]).predict(frame))


def test_small_lasso_solves_no_target_alone(monkeypatch):
    x = sparse.random_array((300, 10), density=0.5, rng=0).tocsr()
    _, y = make_incomplete_data(300, fractions=[0.005] * 8)
    monkeypatch.setattr("torchreg.objective.target_groups.TargetGroup.select_parts", None)
    result = fit(x, y, covariance="none", l1=0.1)
    assert result.coef == approx(np.array([single.coef for single in iter_single_fits(x, y, l1=0.1)]))


def test_search_is_not_misled_by_filled_cells():
    x, y = make_incomplete_data(200, 20, [0.1, 0.5], noise=0.01)
    assert fit(x, y, l2="auto").l2.max() < 1e-4


def test_standard_errors_and_intervals_are_those_of_the_observed_rows():
    x, y = make_incomplete_data()
    changed_x = x.copy()
    result = fit(changed_x, y, validation=0.2)
    changed_x[:] = 0
    mask = ~np.isnan(y[:, 2])
    assert result[2].table()["std_error"] == approx(
        sm.OLS(y[mask, 2], sm.add_constant(x[mask])).fit(cov_type="HC3").bse
    )
    expected = np.stack([single.predict(x, interval=0.9) for single in iter_single_fits(x, y)], axis=1)
    for copy in (result, pickle.loads(pickle.dumps(result)), torchreg.load(result.save("run", report=False))):
        assert copy.predict(x, interval=0.9) == approx(expected)
        assert copy[2].predict(x, interval=0.9) == approx(expected[:, 2])
        assert copy[2].to_dict()["rows"]["train"] == mask.sum()


def test_intervals_without_standard_errors_are_calibrated_together():
    x, y = make_incomplete_data(1000, fractions=[0.01, 0.01, 0.5, 0.01, 0.01, 0.01])
    actual = fit(x, y, l2=0.01, covariance="none").predict(x, interval=0.9)
    for index, expected in enumerate(iter_single_fits(x, y, l2=0.01, covariance="none")):
        assert actual[:, index] == approx(expected.predict(x, interval=0.9), abs=0.25)


@pytest.mark.parametrize(
    ("options", "is_diagonal"),
    [({}, False), ({}, True), ({"cluster": "firm"}, False), ({"l2": 0.1}, False), ({"formula": "~ x0 | firm"}, False)],
)
def test_nearly_complete_targets_share_their_standard_errors(options, is_diagonal, monkeypatch):
    if is_diagonal:
        monkeypatch.setattr("torchreg.inference.estimators.MAX_MATRIX_COST", 0)
    x, y = make_incomplete_data(1000, fractions=[0.01, 0.5, 0, 0, *[0.01] * 14])
    x[:5, 0] += 100
    y[:4, 2] = np.nan  # few rows, but most of the information on x0
    y[np.argsort(x[:, 1])[-10:], 3] = np.nan
    frame = make_frame(x) if {"cluster", "formula"} & set(options) else make_frame(x).drop(columns="firm")
    weight = np.random.default_rng(1).uniform(0.5, 2, len(x))
    result = fit(frame, y, weight=weight, **options)
    assert [len(group.targets) for group in result._original_fit.predictor.intervals.groups][:3] == [18, 1, 1]
    loaded = torchreg.load(result.save("run", report=False))
    for index, expected in enumerate(iter_single_fits(frame, y[:, :4], weight, **options)):
        actual, summary = (single._original_fit.estimates for single in (loaded[index], expected))
        assert actual.compute_summary().rows == summary.row_count
        for name in "r2", "adjusted_r2", "aic", "residual_std_error", "df":
            assert getattr(actual.compute_summary(), name) == approx(getattr(summary.compute_summary(), name))
        if not is_diagonal:
            assert actual.f == approx(summary.f, rel=0.1, nan_ok=True)  # the ANOVA-type F depends on the basis
        if "l2" not in options:
            assert loaded[index].table()["std_error"] == approx(expected.table()["std_error"], rel=0.01, nan_ok=True)


@pytest.mark.parametrize("options", [{}, {"l1": "auto"}, {"loss": "huber"}])
def test_targets_with_the_same_rows_form_a_group_in_any_order(options):
    x, y = make_incomplete_data(fractions=[0] * 4)
    y[:100, ::2] = y[150:, 1::2] = np.nan
    x, y = x[np.isfinite(y).any(1)], y[np.isfinite(y).any(1)]
    result, order = fit(x, y, **options), [0, 2, 1, 3]
    assert [group.targets.tolist() for group in result._original_fit.predictor.intervals.groups] == [[0, 2], [1, 3]]
    expected = fit(x, y[:, order], **options).predict(x, interval=0.9)
    assert torchreg.load(result.save("run", report=False)).predict(x, interval=0.9)[:, order] == approx(expected)


def test_expensive_standard_errors_need_an_explicit_covariance(monkeypatch):
    monkeypatch.setattr("torchreg.pipeline.missing_targets.MAX_ESTIMATE_COST", 0)
    x, y = make_incomplete_data(fractions=[0.1] * 20)
    result = fit(x, y)
    assert "No standard errors" in join_notes(result)
    assert np.isfinite(result[0].predict(x, interval=0.9)).all()
    assert np.isfinite(fit(x, y, covariance="robust")[0].table()["std_error"]).all()


def test_absorbed_categories_cluster_on_the_observed_rows():
    x, y = make_incomplete_data(fractions=[0.02, 0.3])
    frame = make_frame(x)
    y[frame.firm == "3", 0] = np.nan
    result = fit(frame, y, formula="~ x0 + x1 | firm")
    for index, expected in enumerate(iter_single_fits(frame, y, formula="~ x0 + x1 | firm")):
        assert result.predict(frame)[:, index] == approx(expected.predict(frame))
        assert result[index].table()["p"] == approx(expected.table()["p"])


def test_a_term_that_a_target_never_sees_has_no_estimate():
    x, y = make_incomplete_data(fractions=[0, 0, 0])
    frame = make_frame(x).drop(columns="firm").assign(rare=np.arange(200) < 5)
    y[frame.kind == "r", 0] = y[frame.rare, 1] = np.nan
    result = fit(frame, y)
    for index, expected in enumerate(iter_single_fits(frame, y)):
        assert result.predict(frame)[:, index] == approx(expected.predict(frame))
    assert [result[index].to_dict().get("unidentified") for index in range(3)] == [["kind[r]"], ["rare[true]"], None]
    assert "without an estimate" in join_notes(result)


def test_columns_that_are_collinear_on_one_targets_rows_get_the_minimum_norm():
    x, y = make_incomplete_data(fractions=[0, 0.02])
    x[5:, 1] = x[5:, 0]
    y[:5, 0] = np.nan
    assert fit(x, y).coef == approx(np.array([single.coef for single in iter_single_fits(x, y)]))


def test_huge_inputs_in_a_targets_missing_rows_do_not_affect_it():
    x, y = make_incomplete_data(fractions=[0, 0.1])
    x[np.isnan(y[:, 1]), 0] = 1e9
    result = fit(x, y, l2=0.1)
    assert result.coef == approx(np.array([single.coef for single in iter_single_fits(x, y, l2=0.1)]))
    assert "Constant" not in join_notes(result)


def test_validation_scores_skip_missing_cells():
    x, y = make_incomplete_data()
    y[:150] = np.nan_to_num(y[:150], nan=100)
    y[150:, 3] = np.nan
    result = fit(x[:150], y[:150], validation=(x[150:], y[150:]))
    targets = result.to_dict()["targets"]
    squares = (result.predict(x[150:]) - y[150:]) ** 2
    assert targets["validation"]["mse"][:4] == approx([*np.nanmean(squares[:, :3], axis=0), None])
    assert targets["rows"]["validation"] == np.isfinite(y[150:]).sum(0).tolist()


def test_only_a_row_without_any_target_is_dropped():
    x, y = make_incomplete_data()
    y[0] = np.nan
    assert fit(x, y).to_dict()["rows"]["dropped"] == 1


def test_a_target_with_too_few_rows_is_an_error():
    x, y = make_incomplete_data(fractions=[0, 1])
    targets = pd.DataFrame(y, columns=["a", "b"])
    with pytest.raises(InputError, match="No training row has a value of 'b'"):
        fit(x, targets)
    targets.loc[0, "b"] = 1
    with pytest.raises(InputError, match="Too few rows have a value of 'b'"):
        fit(x, targets, l1="auto")
    targets.loc[1, "b"] = 2
    assert "Fewer rows than terms have a value of 'b'" in join_notes(fit(x, targets))
