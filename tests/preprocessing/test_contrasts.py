"""A formula's columns, against statsmodels and patsy."""

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.formula.api as smf
from formula.sample_data import DATA, NEW_DATA, to_patsy
from helpers import fit
from panel_data import make_treated_panel
from pytest import approx

# From torchreg's formula to patsy's, or to None where `to_patsy` translates it.
FORMULAS = {
    "y ~ a": None,
    "y ~ a + b - 1": None,
    "y ~ 0 + a + I(a^2)": None,
    "log(y) ~ a*b": None,
    "y ~ a:b": None,
    "y ~ a + a:b": None,
    "y ~ a*b*c": None,
    "y ~ (a + b + c)^2 - a:c": None,
    "y ~ a + I(a^2) + I(a^3) + I(a^2):b": None,
    "y ~ I(a + b^2) + I((a + b)^2) + I(-a^2/c)": None,
    "y ~ np.log(a)*b + I(log(a)^2)": None,
    "sqrt(y) ~ log1p(a) + exp(b/4) + abs(b - 3)": "np.sqrt(y) ~ np.log1p(a) + np.exp(b/4) + np.abs(b - 3)",
    "I(y/c) ~ a + c": None,
    "y ~ I(a > 5)*b": "y ~ I(1.0*(a > 5))*b",
    "y ~ I(a > 3 & b <= 4 | c > 18)": "y ~ I(1.0*((a > 3) & (b <= 4) | (c > 18)))",
    "y ~ a*I(g == 'q') + I(h != 'u')": "y ~ a*I(1.0*(g == 'q')) + I(1.0*(h != 'u'))",
    "y ~ g": None,
    "y ~ g + h - 1": None,
    "y ~ g*a": None,
    "y ~ g:a": None,
    "y ~ g/a": None,
    "y ~ 0 + g + g:a": None,
    "y ~ 0 + h + g + g:a + b + I(b^2)": None,
    "y ~ g*h": None,
    "y ~ g:h": None,
    "y ~ 0 + g:h": None,
    "y ~ g + g:h": None,
    "y ~ 0 + g:h + h:C(k)": None,
    "y ~ g*h*a": None,
    "y ~ g*a*b": None,
    "y ~ g*h*C(k)": None,
    "y ~ C(k) + k:a": None,
    "y ~ C(g, ref='q')*a": "y ~ C(g, Treatment('q'))*a",
    "y ~ C(k, ref=4)/b + C(g, 'r') + g:h": "y ~ C(k, Treatment(4))/b + C(g, Treatment('r'))/h",
    "y ~ (0 + a)": None,
    "y ~ (a - 1) + b": None,
    "y ~ 0 + (1 + a)": None,
    "y ~ poly(a, 4)": "y ~ a + I(a**2) + I(a**3) + I(a**4)",
    "y ~ g*poly(b, 2)": "y ~ g*(b + I(b**2))",
    "y ~ poly(a, 2)*poly(log(c), degree=2)": "y ~ (a + I(a**2))*(np.log(c) + I(np.log(c)**2))",
    "y ~ bs(a, df=3)": None,
    "y ~ bs(b, df=7) + a": None,
    "y ~ h*bs(log(a), df=4)": None,
    "y ~ c*bs(a, df=4)": None,
    "y ~ .": "y ~ a + b + c + g + h + k",
    "y ~ . - c + C(k) + log(a)": "y ~ a + b + g + h + C(k) + np.log(a)",
    "y ~ (. - g - k)^2": "y ~ (a + b + c + h)**2",
}


@pytest.mark.parametrize("formula", FORMULAS)
def test_estimates_and_intervals_match_statsmodels(formula):
    actual, expected_fit = (
        fit(DATA, formula=formula, covariance="classical"),
        smf.ols(FORMULAS[formula] or to_patsy(formula), DATA).fit(),
    )
    table = pd.DataFrame(actual.table())
    assert np.sort(table.estimate) == approx(np.sort(expected_fit.params), rel=1e-7)
    assert table.sort_values("estimate").std_error.tolist() == approx(
        expected_fit.bse[expected_fit.params.sort_values().index].tolist(), rel=1e-7
    )
    expected = expected_fit.get_prediction(NEW_DATA).summary_frame(0.1)[["mean", "obs_ci_lower", "obs_ci_upper"]]
    assert actual.predict(NEW_DATA, interval=0.9) == approx(expected.to_numpy(), rel=1e-8)
    assert actual.residuals(DATA) == approx(expected_fit.resid.to_numpy(), abs=1e-8)


def test_term_names_match_their_coefficients():
    actual = fit(DATA, formula="log(y) ~ g*a + b:h + I(a^2) + log(c) + I((a > 5)*c) + I(b/c) + bs(k, df=3)")
    expected_fit = smf.ols(
        "np.log(y) ~ g*a + b:h + I(a**2) + np.log(c) + I(1.0*(a > 5)):c + I(b/c) + bs(k, df=3)", DATA
    ).fit()
    names = {
        "g[q]": "g[T.q]",
        "g[r]*a": "g[T.r]:a",
        "b*h[u]": "b:h[u]",
        "a^2": "I(a ** 2)",
        "log(c)": "np.log(c)",
        "(a > 5)*c": "I(1.0 * (a > 5)):c",
        "b/c": "I(b / c)",
        "bs(k, df=3)[2]": "bs(k, df=3)[2]",
    }
    assert [actual.coefficients[name] for name in names] == approx(expected_fit.params[list(names.values())].tolist())
    assert actual.targets == ["log(y)"]
    crossed, expected_fit = fit(DATA, formula="y ~ g*C(k)"), smf.ols("y ~ g*C(k)", DATA).fit()
    assert crossed.coefficients["g[r]*k[2]"] == approx(expected_fit.params["g[T.r]:C(k)[T.2]"])


@pytest.mark.parametrize(
    ("formula", "dummies"),
    [
        ("y ~ a*b | g + k", "y ~ a*b + g + C(k)"),
        ("y ~ a + b | g:k + h", "y ~ a + b + g*C(k) + h"),
        ("y ~ . - 1 | k", "y ~ a + b + c + g + h + C(k)"),
        ("y ~ g*a + I(k > 2):b | g + k", "y ~ g*a + I(k > 2):b + C(k)"),
    ],
)
def test_absorbed_categories_are_fitted_but_not_listed(formula, dummies):
    actual, expected_fit = fit(DATA, formula=formula, covariance="classical"), smf.ols(dummies, DATA).fit()
    table = pd.DataFrame(actual.table()).set_index("term")
    assert table.loc["a", ["estimate", "std_error"]].tolist() == approx(
        [expected_fit.params["a"], expected_fit.bse["a"]]
    )
    assert not any(name.startswith(("k[", "intercept")) for name in table.index)
    assert actual.predict(NEW_DATA) == approx(expected_fit.predict(NEW_DATA).to_numpy())


def test_boolean_has_a_slope_for_each_value():
    frame = DATA.assign(treated=DATA.h == "v", y=np.where(DATA.h == "v", 10 + 5 * DATA.a, 1 + 2 * DATA.a))
    result = fit(frame, formula="y ~ treated/a")
    assert result.coefficients == approx({"treated": 9, "(1 - treated)*a": 2, "treated*a": 5})
    assert fit(frame, formula="y ~ treated*a + I(treated*a)").terms == ["treated", "a", "treated*a"]
    assert fit(frame, formula="y ~ I(treated*a)").terms == ["treated*a"]


@pytest.mark.parametrize("seed", range(40))
def test_random_formula_has_the_fitted_values_of_patsy(seed):
    rng = np.random.default_rng(seed)
    frame = DATA.assign(**dict(zip("pq", np.random.default_rng(1).random((2, len(DATA))) < 0.4, strict=True)))
    factors = ["a", "b", "g", "C(k)", "p", "q", "I(a > 5)", "I(h != 'u')", "I((b < 3) | (c > 18))", "I(p*c)"]

    def draw_term():
        first, *others = rng.choice(factors, rng.integers(1, 4), replace=False)
        return first + "".join(rng.choice(list("::*/")) + factor for factor in others)

    terms = [*["0"] * rng.integers(2), *(draw_term() for _ in range(rng.integers(1, 4)))]
    formula = rng.choice(["y ~ {}", "y ~ ({})"]).format(" + ".join(terms))
    y, x = patsy.dmatrices(formula, frame)
    assert fit(frame, formula=formula).predict(frame) == approx((x @ np.linalg.lstsq(x, y, 1e-10)[0])[:, 0]), formula


@pytest.mark.parametrize("dtype", [int, bool])
@pytest.mark.parametrize(
    ("formula", "reference"),
    [
        ("y ~ C(year, ref='2014'):treat | state + year", 2014),
        ("y ~ C(year, ref=2014):treat + C(year) + C(state)", 2014),
        ("y ~ C(year):treat | state + year", 2012),
    ],
)
def test_event_study_leaves_out_the_reference_year(formula, reference, dtype):
    frame = make_treated_panel()
    years = [year for year in range(2012, 2018) if year != reference]
    dummies = frame.assign(**{f"d{year}": frame.treat * (frame.year == year) for year in years})
    names = [f"d{year}" for year in years]
    expected = smf.ols(f"y ~ {' + '.join(names)} + C(state) + C(year)", dummies).fit()
    result = fit(frame.astype({"treat": dtype}), formula=formula, covariance="classical")
    table = pd.DataFrame(result.table()).set_index("term").filter(like="treat", axis=0)
    assert table.index.tolist() == [f"year[{year}]*treat" for year in years]
    assert table.estimate.tolist() == approx(expected.params[names].tolist())
    assert table.std_error.tolist() == approx(expected.bse[names].tolist())


@pytest.mark.parametrize("term", ["treat:post", "I(year > 2014):treat", "I(year > 2014):I(1*treat)"])
def test_interaction_of_booleans_omits_what_absorbed_categories_span(term):
    frame = make_treated_panel()
    expected = smf.ols("y ~ treat:post + C(state) + C(year)", frame).fit().params["treat:post"]
    result = fit(frame.astype({"treat": bool, "post": bool}), formula=f"y ~ {term} | state + year")
    assert result.table()["estimate"] == approx([expected])
