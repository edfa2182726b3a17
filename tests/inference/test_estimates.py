"""Coefficient tables, fit statistics and classical intervals, compared with statsmodels and published results."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import (
    fit,
    get_coefficients,
    get_saved_solution,
    join_notes,
    make_houses,
    make_linear_data,
)
from pytest import approx

import torchreg


def make_frame_and_design(degree, intercept, categories):
    frame = make_houses(120).drop(columns="sold").assign(area=lambda f: f.area / 1000)
    design = frame[["area", "rooms"]].astype(float)
    if degree == 2:
        design = design.assign(
            **{"area^2": frame.area**2, "area*rooms": frame.area * frame.rooms, "rooms^2": frame.rooms**2}
        )
    if categories:
        design = design.join(
            pd.get_dummies(frame.city, drop_first=intercept, dtype=float).rename(columns="city[{}]".format)
        )
    if intercept:
        design.insert(0, "intercept", 1.0)
    return frame if categories else frame.drop(columns="city"), design


@pytest.mark.parametrize("covariance", ["classical", "robust"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("categories", [False, True])
@pytest.mark.parametrize(("degree", "intercept"), [(1, True), (2, True), (1, False), (2, False)])
def test_equals_statsmodels(degree, intercept, categories, weighted, covariance):
    frame, design = make_frame_and_design(degree, intercept, categories)
    weight = np.random.default_rng(0).uniform(0.2, 5, len(frame)) if weighted else None
    expected = sm.WLS(frame.price, design, 1.0 if weight is None else weight)
    expected = expected.fit(cov_type="HC3" if covariance == "robust" else "nonrobust", use_t=True)
    result = fit(frame, "price", weight=weight, degree=degree, intercept=intercept, covariance=covariance)
    actual = result.to_dict()["inference"]

    table = pd.DataFrame(actual["terms"]).T
    assert list(table.index) == list(design.columns)
    expected_table = np.c_[expected.params, expected.bse, expected.tvalues, expected.pvalues, expected.conf_int()]
    assert table.iloc[:, :6].to_numpy(float) == approx(expected_table, rel=1e-8, abs=0)
    assert get_coefficients(result) == approx(expected.params[int(intercept) :].to_numpy(), rel=1e-8)
    overall = [expected.rsquared_adj, expected.scale**0.5, expected.aic, expected.bic]
    assert [actual[key] for key in ("adjusted_r2", "residual_std_error", "aic", "bic")] == approx(overall, rel=1e-8)
    if intercept or not categories or covariance == "classical":
        assert [actual["f"], actual["f_p"]] == approx([expected.fvalue, expected.f_pvalue], rel=1e-8, abs=0)


@pytest.mark.parametrize("degree", [1, 2])
def test_variance_inflation(degree):
    frame, design = make_frame_and_design(degree, True, True)
    terms = fit(frame, "price", degree=degree).to_dict()["inference"]["terms"]
    for name in design.columns[1:]:
        r2 = sm.OLS(design[name], design.drop(columns=name)).fit().rsquared
        assert terms[name]["vif"] == approx(1 / (1 - r2), rel=1e-8)


def test_p_values_are_never_zero_and_ignore_units():
    x, y = make_linear_data(row_count=3000, noise=0.01)
    p, rescaled = (
        [term["p"] for term in fit(x * units, y).to_dict()["inference"]["terms"].values()]
        for units in (1, [1e-12, 1, 1e12, 1e-6, 1])
    )
    assert 0 < min(p) < 1e-300
    assert rescaled == approx(p, rel=1e-8)


def test_too_few_complete_rows():
    x, y = make_linear_data(row_count=30, column_count=3)
    x[np.arange(30), np.arange(30) % 3] = np.nan
    result = fit(x, y)
    assert result.to_dict()["inference"] is None
    assert "too few rows are complete" in join_notes(result)


def test_penalized_fit_reports_the_unpenalized_inference():
    x, y = make_linear_data()
    penalized = fit(x, y, l2=1.0)
    assert penalized.to_dict()["inference"] == fit(x, y).to_dict()["inference"]
    assert "unpenalized" in repr(penalized)


@pytest.mark.parametrize("weighted", [False, True])
def test_classical_interval_equals_statsmodels(weighted):
    frame, design = make_frame_and_design(2, True, True)
    frame["w"] = np.random.default_rng(0).uniform(0.2, 5, len(frame)) if weighted else 1.0
    expected = sm.WLS(frame.price, design, frame.w).fit().get_prediction(design, weights=frame.w.to_numpy())
    fit(frame, "price", degree=2, weight="w", covariance="classical").save("run", report=False)
    actual = torchreg.load("run").predict(frame, interval=0.9)
    assert actual == approx(np.c_[expected.predicted, expected.conf_int(obs=True, alpha=0.1)], rel=1e-8)


@pytest.mark.parametrize("covariance", ["nonrobust", "HC1"])
def test_a_column_of_ones_is_a_constant(covariance):
    x, y = np.column_stack([np.ones(5), np.arange(1, 6)]), np.array([51.0, 49, 52, 50, 51])
    actual = fit(x, y, intercept=False, covariance=covariance.replace("nonrobust", "classical").lower())
    expected = sm.OLS(y, x).fit(cov_type=covariance)
    assert [actual.to_dict()["inference"][key] for key in ("f", "r2")] == approx([expected.fvalue, expected.rsquared])


def test_advertising(reference):
    result = fit(reference / "books/Advertising.csv", "Sales", covariance="classical")
    inference = result.to_dict()["inference"]
    assert [result.intercept, *get_coefficients(result)] == approx([2.939, 0.046, 0.189, -0.001], abs=5e-4)
    assert inference["terms"]["Newspaper"]["p"] == approx(0.8599, abs=5e-5)
    assert (round(inference["f"]), round(inference["r2"], 3)) == (570, 0.897)


def test_auto(reference):
    result = fit(reference / "books/Auto.csv", "mpg", features="horsepower", degree=2, missing="drop")
    assert [result.intercept, *get_coefficients(result)] == approx([56.9001, -0.4662, 0.0012], abs=5e-5)
    assert round(get_saved_solution(result)["train"]["r2"], 3) == 0.688


def test_prostate(reference):
    frame = pd.read_csv(reference / "books/prostate.csv", index_col="id")
    frame = frame.assign(**{name: (frame[name] - frame[name].mean()) / frame[name].std() for name in frame.columns[:8]})
    frame[frame.train == "F"].to_csv("test.csv")
    result = fit(frame[frame.train == "T"], "lpsa", exclude="train", validation="test.csv", covariance="classical")
    actual = pd.DataFrame(result.to_dict()["inference"]["terms"]).T[["estimate", "std_error", "t"]]
    published = pd.read_csv(reference / "books/esl_table_3_2.csv", index_col="term")
    assert actual.to_numpy(float) == approx(published.to_numpy(), abs=0.0051)
    assert round(get_saved_solution(result)["validation"]["mse"], 3) == 0.521
