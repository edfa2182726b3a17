import numpy as np
import patsy
import pytest
from formula.sample_data import DATA
from helpers import fit, standardize_columns
from pytest import approx
from sklearn.linear_model import Lasso, LinearRegression, QuantileRegressor, Ridge


def test_variance_inflation_uses_the_uncentered_terms():
    design = patsy.dmatrix("g*a + I(a**2)", DATA, return_type="dataframe").iloc[:, 1:]
    terms = fit(DATA, formula="y ~ g*a + I(a^2)").to_dict()["inference"]["terms"]
    inflation = [row["vif"] for name, row in terms.items() if name != "intercept"]
    assert sorted(inflation) == approx(sorted(np.linalg.inv(design.corr()).diagonal()))


def test_years_and_timestamps_keep_their_precision():
    year, second = 2000 + DATA.a.round(), (100 * DATA.c).round()
    frame = DATA.assign(year=year, time=1.7e9 + second)
    frame["y"] = 0.5 * (year - 2005) ** 3 + np.where(DATA.g == "q", 3, 1) * second
    for powers in ("poly(year, 3)", "year + I(year^2) + I(year*year*year)"):
        coefficients = fit(frame, formula=f"y ~ {powers} + g*time").coefficients
        expected = {"year^3": 0.5, "year^2": -1.5 * 2005, "year": 1.5 * 2005**2, "g[q]*time": 2, "g[q]": -3.4e9}
        assert {name: coefficients[name] for name in expected} == approx(expected, rel=1e-9)


FORMULA = "y ~ a*b + h*log(c) + I(a^2)"
DESIGN = "0 + a*b + np.log(c) + I(a**2)"


def build_raw_terms():
    is_v = (DATA.h == "v").to_numpy()
    return np.c_[patsy.dmatrix(DESIGN, DATA), ~is_v, is_v, is_v * np.log(DATA.c)]


@pytest.mark.parametrize(
    ("options", "reference_model"),
    [
        ({"l2": 0.1}, Ridge(0.1 * len(DATA))),
        ({"l1": 0.2}, Lasso(0.1, tol=1e-12, max_iter=10**6)),
        ({"positive": True}, LinearRegression(positive=True)),
        ({"loss": "quantile", "quantile": 0.7}, QuantileRegressor(quantile=0.7, alpha=0)),
    ],
    ids=["ridge", "lasso", "positive", "quantile"],
)
def test_penalties_and_losses_use_the_uncentered_terms(options, reference_model):
    x, _ = standardize_columns(build_raw_terms())
    assert fit(DATA, formula=FORMULA, **options).predict(DATA) == approx(
        reference_model.fit(x, DATA.y).predict(x), abs=2e-3
    )


def test_penalized_poly_matches_the_degree_option():
    actual = fit(DATA, formula="y ~ poly(b, 4)", l1="auto", weight="c")
    assert actual.coefficients == approx(fit(DATA, "y", features=["b"], degree=4, l1="auto", weight="c").coefficients)
