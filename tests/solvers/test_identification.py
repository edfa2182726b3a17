"""Only the coefficients that the rows determine get an estimate."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import fit, join_notes, make_linear_data
from panel_data import make_treated_panel
from pytest import approx

import torchreg


def get_unidentified(result):
    table = result.table()
    return [term for term, estimate in zip(table["term"], table["estimate"], strict=True) if np.isnan(estimate)]


@pytest.mark.parametrize("solver", ["exact", "sgd"])
def test_difference_in_differences_shows_only_the_interaction(solver, tmp_path):
    frame = make_treated_panel()
    expected = smf.ols("y ~ treat:post + C(state) + C(year)", frame).fit()
    effect = expected.params["treat:post"]
    fitted = fit(frame, formula="y ~ treat*post | state + year", solver=solver)
    for result in fitted, torchreg.load(fitted.save(tmp_path / "run", report=False)):
        assert result.table()["estimate"] == approx([np.nan, np.nan, effect], nan_ok=True)
        assert result.coef == approx([0, 0, effect], abs=1e-7)
        assert f"y = {effect:.6g}·treat*post + effect of state + effect of year" in " ".join(repr(result).split())
        assert "without an estimate: 'treat', 'post'" in join_notes(result)
        assert result.to_dict()["unidentified"] == ["treat", "post"]
        assert result.predict(frame) == approx(expected.fittedvalues.to_numpy(), abs=1e-6)
        group_means = expected.fittedvalues.groupby([frame.treat, frame.year]).transform("mean")
        assert result.predict(frame.assign(state=-1)) == approx(group_means.to_numpy(), abs=1e-6)
    if solver == "exact":
        assert result.to_dict()["inference"]["terms"]["treat"]["estimate"] is None


@pytest.mark.parametrize("options", [{}, {"solver": "sgd"}, {"loss": "huber"}, {"curve": "exponential"}], ids=str)
def test_collinear_and_constant_columns_have_no_estimate(options):
    x, y = make_linear_data(column_count=2)
    result = fit(np.c_[x, 3 * x[:, 0] + 1, np.ones(len(x))], y, **options)
    assert get_unidentified(result) == ["intercept", "x0", "x2", "x3"]
    assert result.coef[0] == approx(3 * result.coef[2])
    assert result.coef[1] == approx(fit(x, y, **options).coef[1], rel=1e-3)


def test_equation_counts_collinear_terms_beside_absorbed_categories():
    frame = make_treated_panel().assign(a=lambda frame: np.sin(frame.index))
    assert "y = 2 unidentified terms +" in " ".join(repr(fit(frame, formula="y ~ treat + a + I(2*a) | state")).split())


def test_identification_concerns_the_raw_powers():
    frame = make_treated_panel().assign(sign=lambda frame: 2 * frame.treat - 1, noise=lambda frame: frame.y**2)
    assert get_unidentified(fit(frame, formula="y ~ sign + I(sign^2) + noise")) == ["intercept", "sign^2"]
    assert get_unidentified(fit(frame, formula="y ~ poly(year, 3) + noise + I(2*noise)")) == ["noise", "2*noise"]


def test_more_columns_than_rows_identify_no_coefficient():
    result = fit(*make_linear_data(row_count=20, column_count=150))
    assert len(get_unidentified(result)) == 151
    assert "y = 151 unidentified terms" in " ".join(repr(result).split())


def test_penalty_keeps_every_estimate():
    assert not get_unidentified(fit(make_treated_panel(), formula="y ~ treat*post | state + year", l2=0.1))


@pytest.mark.parametrize(("store_count", "city_count"), [(12, 3), (1200, 3), (1200, 600)])
def test_nested_levels_are_identified_only_within_the_reference_level(store_count, city_count):
    store = np.arange(store_count).repeat(2)
    x, y = np.random.default_rng(0).normal(size=(2, len(store)))
    frame = pd.DataFrame({"x": x, "store": store, "city": store % city_count, "y": y})
    result = fit(frame, formula="y ~ x + C(store) + C(city)")
    identified = set(result.table()["term"]) - set(get_unidentified(result))
    assert identified == {"intercept", "x", *(f"store[{code}]" for code in range(city_count, store_count, city_count))}


@pytest.mark.parametrize("solver", ["exact", "sgd"])
@pytest.mark.parametrize(
    ("factor", "slope", "expected"),
    [(2, 1, ["a", "b"]), (2, -1, []), (-2, 1, ["a", "b"])],
    ids=["either can take the effect", "both are held at 0", "both can grow"],
)
def test_sign_constraints_identify_collinear_columns_only_at_their_bounds(solver, factor, slope, expected):
    a, c, noise = np.random.default_rng(0).normal(size=(3, 100))
    frame = pd.DataFrame({"a": a, "b": factor * a, "c": c, "y": slope * a + c + 0.1 * noise})
    assert get_unidentified(fit(frame, "y", positive=True, solver=solver)) == expected


def test_sample_that_misses_a_rare_value_does_not_decide_the_rank():
    x, y = make_linear_data(row_count=5000, column_count=2)
    x = np.c_[x, x[:, 0]]
    x[1234, 2] += x[:, 0].std()
    assert not get_unidentified(fit(x, y, solver="sgd"))
