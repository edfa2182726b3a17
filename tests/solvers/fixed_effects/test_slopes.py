"""Slopes by level that are eliminated with their category, compared with a column for each slope."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import fit, get_saved_solution, join_notes
from panel_data import get_term_statistics, make_dummy_design, make_panel
from pytest import approx

import torchreg
from torchreg import InputError
from torchreg.solvers.fixed_effects.plan import FixedEffectsPlan

FORMULA = "y ~ C(worker)*a + b"
UNIDENTIFIED_WORKERS = ["w00005", "w00099"]


def make_slope_panel():
    """Return a panel in which `a` is constant for the first of `UNIDENTIFIED_WORKERS`, and the second has one row."""
    frame = make_panel(row_count=240, worker_count=20, firm_count=12)
    frame.loc[frame.worker == "w00005", "a"] = 100.3
    frame.loc[0, "worker"] = "w00099"
    return frame


def demean_small_categories(monkeypatch):
    monkeypatch.setattr("torchreg.solvers.fixed_effects.plan.MAX_DENSE_LEVELS", 10)
    monkeypatch.setattr("torchreg.solvers.fixed_effects.plan.MIN_DEMEANED_LEVELS", 10)


def test_2000_levels_match_separate_regressions_in_linear_memory():
    rng, level_count = np.random.default_rng(0), 2000
    x, noise = rng.standard_normal((2, level_count, 4))
    y = rng.standard_normal((level_count, 1)) * x + noise
    frame = pd.DataFrame({"a": np.arange(level_count).repeat(4), "x": x.ravel(), "y": y.ravel()})
    result = fit(frame, formula="y ~ C(a)*x")
    plan = FixedEffectsPlan.from_terms(result.model.terms)
    assert plan.ordinary_indices.tolist() == [0]
    assert plan.estimate_memory_bytes(1) < 500 * level_count

    centered = x - x.mean(1, keepdims=True)
    slopes = (centered * y).sum(1) / (centered**2).sum(1)
    intercepts = y.mean(1) - slopes * x.mean(1)
    expected = np.r_[slopes[0], intercepts[1:] - intercepts[0], slopes[1:] - slopes[0]]
    assert np.abs(result.coef - expected).max() < 1e-8
    assert "nor for the very many levels and slopes of 'a'" in join_notes(result)


def test_weighted_fit_with_a_second_category_equals_statsmodels(level_solver):
    frame, weight = make_panel(240, 20, 12), np.random.default_rng(1).uniform(0.2, 5, 240)
    design = make_dummy_design(frame, ["a", "b", "worker", "firm"])
    design = design.join(design.filter(like="worker").mul(frame.a, axis=0).add_suffix("*a"))
    expected = sm.WLS(frame.y, design, weight).fit(cov_type="HC3")
    result = fit(frame, formula=f"{FORMULA} + firm", weight=weight, covariance="robust")

    assert result.predict(frame) == approx(expected.fittedvalues.to_numpy(), rel=1e-8)
    assert result.coefficients["worker[w00002]*a"] == approx(expected.params["worker_w00002*a"])
    assert result.to_dict()["inference"]["df_residual"] == expected.df_resid
    expected_errors = expected.bse[["a", "b"]].to_numpy()
    assert get_term_statistics(result, "ab") == approx(
        expected_errors, rel=0.1 if level_solver == "iterative" else 1e-7
    )


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (FORMULA, {"validation": 0.2, "refit": True}),
        (FORMULA, {"l2": 0.1}),
        (FORMULA, {"cluster": "worker"}),
        ("y ~ C(worker):a + b", {}),
        ("y ~ 0 + C(worker):a + b + year", {}),
        ("y ~ C(worker):a + b | worker", {"covariance": "classical"}),
        ("y ~ C(worker)*(a + I(b^2)) + b", {}),
    ],
)
def test_eliminated_slopes_equal_ordinary_slopes(monkeypatch, formula, options):
    frame = make_slope_panel()
    dense = fit(frame, formula=formula, **options)
    demean_small_categories(monkeypatch)
    demeaned = fit(frame, formula=formula, **options)

    assert FixedEffectsPlan.from_terms(demeaned.model.terms).slope_keys
    assert demeaned.predict(frame) == approx(dense.predict(frame), rel=1e-8)
    actual, expected = demeaned.to_dict(), dense.to_dict()
    assert actual.get("unidentified") == expected.get("unidentified")
    for key in "df_residual", "df_model", "r2":
        assert actual["inference"][key] == approx(expected["inference"][key])
    names = [name for name in dense.coefficients if name not in expected.get("unidentified", [])]
    assert [demeaned.coefficients[name] for name in names] == approx([dense.coefficients[name] for name in names])
    names = [name for name in names if "worker" not in name]
    assert get_term_statistics(demeaned, names) == approx(get_term_statistics(dense, names))


def test_saved_intervals_include_the_variance_of_slopes(monkeypatch):
    frame = make_slope_panel()
    frame["y"] = frame.a + np.random.default_rng(2).standard_normal(len(frame))
    new_rows = frame.assign(a=frame.a + 5)
    dense = fit(frame, formula=FORMULA, covariance="classical")
    demean_small_categories(monkeypatch)
    loaded = torchreg.load(fit(frame, formula=FORMULA, covariance="classical").save("run", report=False))
    for kind in "prediction", "mean":
        actual, expected = (
            np.diff(result.predict(new_rows, interval=0.9, interval_kind=kind)[:, 1:])[:, 0]
            for result in (loaded, dense)
        )
        assert np.array_equal(np.isnan(actual), frame.worker.isin(UNIDENTIFIED_WORKERS))
        assert actual == approx(expected, rel=0.03, nan_ok=True)
    with pytest.raises(InputError, match="no slopes by level on rows in time order"):
        fit(frame, formula=FORMULA, covariance="hac").predict(frame, interval=0.9, interval_kind="mean")


def test_newton_steps_reach_the_dense_optimum_and_zero_unidentified_slopes(monkeypatch):
    frame = make_slope_panel()
    dense = fit(frame, formula=FORMULA, loss="huber", huber_threshold=1.0)
    demean_small_categories(monkeypatch)
    monkeypatch.setattr("torchreg.solvers.fixed_effects.newton.MIN_DEMEANED_NEWTON_LEVELS", 10)
    demeaned = fit(frame, formula=FORMULA, loss="huber", huber_threshold=1.0)
    assert get_saved_solution(demeaned)["converged"]
    assert demeaned.predict(frame) == approx(dense.predict(frame), abs=1e-3)
    rows = frame[frame.worker.isin(UNIDENTIFIED_WORKERS)]
    slopes = demeaned.predict(rows.assign(a=rows.a + 1)) - demeaned.predict(rows)
    assert slopes == approx(demeaned.coefficients["a"])


@pytest.mark.parametrize("options", [{}, {"loss": "huber", "huber_threshold": 1.0}], ids=str)
def test_slopes_lost_to_rounding_raise_input_error(options):
    """Sessions of a few seconds are spread over a year."""
    rng, session = np.random.default_rng(0), np.arange(1100).repeat(4)
    elapsed = rng.uniform(0, 10, len(session))
    frame = pd.DataFrame({"session": session, "t": 3e4 * session + elapsed, "y": elapsed * (session % 3)})
    with pytest.raises(InputError, match=r"slopes of [\d,]+ levels cannot be computed.*Subtract each level's mean"):
        fit(frame, formula="y ~ C(session)*t", **options)
    frame["t"] = elapsed
    assert fit(frame, formula="y ~ C(session)*t").predict(frame) == approx(frame.y.to_numpy(), abs=1e-8)
