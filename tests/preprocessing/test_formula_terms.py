import numpy as np
import statsmodels.formula.api as smf
from formula.sample_data import DATA, NEW_DATA
from helpers import fit
from pytest import approx
from scipy.interpolate import BSpline


def test_spline_extrapolates_linearly():
    result = fit(DATA, formula="y ~ bs(a, df=6)")
    knots = np.pad(np.quantile(DATA.a, np.linspace(0, 1, 5)), 3, "edge")
    spline, boundaries = BSpline(knots, [0, *result.coef], 3), knots[[0, -1]]
    outside = boundaries + np.array([-5, 100])
    expected = result.intercept + spline(boundaries) + spline(boundaries, 1) * (outside - boundaries)
    assert result.predict({"a": outside}) == approx(expected)


def test_unseen_level_gets_the_average_effect():
    result, frequencies = fit(DATA, formula="y ~ g*h*a"), DATA.g.value_counts(normalize=True)
    expected = sum(frequency * result.predict(NEW_DATA.assign(g=level)) for level, frequency in frequencies.items())
    assert result.predict(NEW_DATA.assign(g="other")) == approx(expected)


def test_absorbed_and_unpenalized_terms_have_no_penalty():
    result = fit(DATA, formula="y ~ poly(b, 2) + log(a):b | g", l1=1e6, unpenalized=["b"])
    assert result.predict(DATA) == approx(smf.ols("y ~ b + I(b**2) + g", DATA).fit().fittedvalues.to_numpy())
