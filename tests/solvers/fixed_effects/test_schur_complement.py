"""Demeaned least squares and ridge, compared with the same models with a column for each level."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import fit, get_saved_solution, join_notes
from panel_data import get_term_statistics, make_dummy_design, make_panel
from pytest import approx

STATSMODELS_COVARIANCES = {
    "classical": {},
    "hc1": {"cov_type": "HC1"},
    "hac": {"cov_type": "HAC", "cov_kwds": {"maxlags": 3, "use_correction": True}},
}


def predict_reference_ridge(frame, l2, weight, unpenalized=(), intercept=True):
    """Return the predictions that minimize the ridge objective, by dense least squares."""
    x = pd.get_dummies(frame.drop(columns="y"), dtype=float)
    fractions = weight / weight.sum()
    centered = x.to_numpy() - intercept * (fractions @ x.to_numpy())
    z, mean = centered / np.sqrt(fractions @ centered**2), intercept * (fractions @ frame.y)
    penalty = np.diag([np.sqrt(l2) * (name.split("_")[0] not in unpenalized) for name in x.columns])
    target = np.append((frame.y - mean) * np.sqrt(fractions), np.zeros(len(penalty)))
    return mean + z @ np.linalg.lstsq(np.vstack([z * np.sqrt(fractions)[:, None], penalty]), target, 1e-10)[0]


@pytest.mark.parametrize("covariance", STATSMODELS_COVARIANCES)
@pytest.mark.parametrize("weighted", [False, True])
def test_disconnected_categories_equal_dummies(level_solver, weighted, covariance):
    frame = make_panel()
    weight = np.random.default_rng(1).uniform(0.2, 5, len(frame)) if weighted else np.ones(len(frame))
    expected = sm.WLS(frame.y, make_dummy_design(frame), weight).fit(use_t=True, **STATSMODELS_COVARIANCES[covariance])
    lags = {"lags": 3} if covariance == "hac" else {}
    result = fit(frame, "y", weight=weight if weighted else None, covariance=covariance, **lags)

    names, reference_names = ["a", "b", "year[y00002]"], ["a", "b", "year_y00002"]
    assert [result.coefficients[name] for name in names] == approx(
        expected.params[reference_names].to_numpy(), rel=1e-8
    )
    assert get_term_statistics(result, names) == approx(expected.bse[reference_names].to_numpy(), rel=1e-8)
    assert result.predict(frame) == approx(expected.fittedvalues.to_numpy(), rel=1e-9)
    inference = result.to_dict()["inference"]
    assert inference["df_residual"] == expected.df_resid
    assert inference["f"] == (approx(expected.fvalue) if covariance == "classical" else None)
    assert get_term_statistics(result, ["worker[w00001]"]) == [
        None
    ]  # it is not in the reference level's connected component
    has_levels = level_solver == "factorized" and covariance == "classical"
    assert ("No standard errors for the intercept" not in join_notes(result)) == has_levels
    assert get_saved_solution(result)["converged"]


@pytest.mark.parametrize("order", [["worker", "year"], ["firm", "worker"]])
def test_result_is_independent_of_row_order(level_solver, monkeypatch, order):
    frame, model = (
        make_panel(row_count=3000),
        {"formula": "y ~ a + b | worker + firm + year", "cluster": ["worker", "firm"]},
    )
    expected = fit(frame, None, **model).table()
    monkeypatch.setattr("torchreg.data.rows.BLOCK_BYTES", {"cpu": 2**14})
    table = fit(frame.sort_values(order), None, **model).table()
    for key in ("estimate", "std_error"):
        assert table[key] == approx(expected[key], rel=1e-8)


def test_solver_comparison_ignores_unidentified_coefficients(level_solver):
    frame = make_panel()
    frame["born"] = 1950 + pd.factorize(frame.worker)[0] % 37 / 3
    result = fit(frame, "y", solver="both")
    assert result.to_dict()["solutions"]["sgd"]["coefficients"]["born"] == approx(0, abs=1e-9)
    assert "coefficients agree" in " ".join(result.summary().split())


def test_nested_levels_singletons_and_an_explained_column(level_solver):
    frame = make_panel()
    frame.loc[:4, "worker"] = list("vwxyz")
    frame["firm"] = "f" + (pd.factorize(frame.worker)[0] // 4).astype(str).astype(object)
    frame["born"] = 1950 + pd.factorize(frame.worker)[0] % 37 / 3
    expected = sm.OLS(frame.y, make_dummy_design(frame, ["a", "b", "year", "worker"])).fit()
    result = fit(frame, "y", covariance="classical")
    assert get_term_statistics(result, "ab") == approx(expected.bse[["a", "b"]].to_numpy(), rel=1e-8)
    assert result.to_dict()["inference"]["df_residual"] == expected.df_resid
    assert result.predict(frame) == approx(expected.fittedvalues.to_numpy(), rel=1e-9)
    assert (result.coefficients["born"], *get_term_statistics(result, ["born"])) == (0, None)
    assert "'intercept', 'born'; 74 levels of 'worker'; 18 levels of 'firm'." in join_notes(result)


@pytest.mark.parametrize(
    ("l2", "options"),
    [
        *((l2, options) for l2 in (0, 1e-6, 0.3) for options in ({}, {"intercept": False})),
        *((l2, {"unpenalized": ["worker", "a"]}) for l2 in (1e-6, 0.3)),
    ],
)
def test_ridge_minimizes_the_objective(level_solver, options, l2):
    frame, weight = make_panel(), np.random.default_rng(1).uniform(0.2, 5, 500)
    result = fit(frame, "y", weight=weight, l2=l2, **options)
    assert result.predict(frame) == approx(predict_reference_ridge(frame, l2, weight, **options), rel=1e-8)
    assert get_saved_solution(result)["train"]["mse"] == approx(
        np.average(result.residuals(frame) ** 2, weights=weight)
    )
    assert get_term_statistics(result, "ab") == approx(get_term_statistics(fit(frame, "y", weight=weight), "ab"))


def test_penalty_is_selected_per_target(level_solver):
    frame = make_panel().assign(z=lambda f: f.b + np.random.default_rng(2).normal(0, 3, len(f)))
    joint_fit = fit(frame, targets=["y", "z"], l2="auto", folds=3)
    assert joint_fit.l2[0] < joint_fit.l2[1]
    for target, other in ("yz", "zy"):
        target_frame = frame.drop(columns=other).rename(columns={target: "y"})
        assert joint_fit[target].predict(frame) == approx(
            predict_reference_ridge(target_frame, joint_fit[target].l2, np.ones(len(target_frame))), abs=1e-6
        )
    assert fit(frame, "z", exclude="y", l2="auto", folds=3).l2 == approx(joint_fit.l2[1])


def test_refinement_resolves_a_small_within_variance():
    rng = np.random.default_rng(0)
    visit, hours = np.arange(65_000) // 5, rng.uniform(0, 8, 65_000)
    y = hours / 2 + rng.normal(0, 0.3, 65_000)
    frame = pd.DataFrame({"visit": visit, "time": rng.uniform(0, 8760, 13_000)[visit] + hours, "y": y})
    within = frame[["time", "y"]] - frame.groupby("visit").transform("mean")
    result = fit(frame, "y", categorical="visit")
    assert result.coefficients["time"] == approx(within.time @ within.y / (within.time @ within.time), rel=1e-10)
    assert result.coefficients["time"] == approx(0.5, abs=0.003)
    assert get_saved_solution(result)["converged"]


def test_flights(reference):
    result = fit(reference / "wild/flights.csv.gz", "arr_delay", categorical=["hour", "month"], covariance="classical")
    assert get_saved_solution(result)["train"]["r2"] == approx(0.088464, abs=5e-7)
    assert [result.coefficients["distance"], *get_term_statistics(result, ["distance"])] == approx(
        [0.043573, 0.020316], abs=5e-7
    )


def test_powers_and_products_with_absorbed_categories():
    frame = make_panel().assign(square=lambda f: f.a**2, product=lambda f: f.a * f.b)
    columns = ["a", "b", "square", "product"]
    within = frame[[*columns, "y"]] - frame.groupby("worker")[[*columns, "y"]].transform("mean")
    expected = sm.OLS(within.y, within[columns]).fit()
    result, names = fit(frame, formula="y ~ a*b + I(a^2) | worker", covariance="classical"), ["a", "b", "a^2", "a*b"]
    assert [result.coefficients[name] for name in names] == approx(expected.params.to_numpy(), rel=1e-7)
    assert get_term_statistics(result, names) == approx(expected.bse.to_numpy() * np.sqrt(496 / 426), rel=1e-7)
