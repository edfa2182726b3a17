"""The coefficient table, its covariance matrix and joint tests, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import fit, join_notes, make_houses
from pytest import approx
from scipy import stats

import torchreg
from torchreg import InputError

DATA = make_houses(150).drop(columns="sold").assign(street=np.arange(150) // 5)
FORMULA = "price ~ area + rooms + city"
FEATURES = ["area", "rooms", "city"]
STATSMODELS_TERMS = ["Intercept", "area", "rooms", "city[T.Orléans]", "city[T.Oslo]"]
COVARIANCE_OPTIONS = {
    "classical": ({"covariance": "classical"}, {}),
    "robust": ({"covariance": "robust"}, {"cov_type": "HC3", "use_t": True}),
    "cluster": (
        {"covariance": "cluster", "cluster": "street"},
        {"cov_type": "cluster", "cov_kwds": {"groups": DATA.street}, "use_t": True},
    ),
}


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("kind", COVARIANCE_OPTIONS)
def test_table_vcov_joint_test_and_mean_interval_match_statsmodels(kind, is_loaded):
    options, statsmodels_options = COVARIANCE_OPTIONS[kind]
    result = fit(DATA, "price", features=FEATURES, **options)
    reference = smf.ols(FORMULA, DATA).fit(**statsmodels_options)
    result = torchreg.load(result.save("run", report=False)) if is_loaded else result
    table = pd.DataFrame(result.table()).set_index("term")
    assert table.index.tolist() == ["intercept", "area", "rooms", "city[Orléans]", "city[Oslo]"]
    assert table.columns.tolist() == ["estimate", "std_error", "t", "p", "lower", "upper"]
    expected = pd.concat(
        [reference.params, reference.bse, reference.tvalues, reference.pvalues, reference.conf_int()], axis=1
    )
    assert table.to_numpy() == approx(expected.loc[STATSMODELS_TERMS].to_numpy())
    assert result.vcov() == approx(reference.cov_params().loc[STATSMODELS_TERMS, STATSMODELS_TERMS].to_numpy())

    for names, tested_terms in (
        ("city", STATSMODELS_TERMS[3:]),
        (["rooms", "city[Oslo]"], [STATSMODELS_TERMS[2], STATSMODELS_TERMS[4]]),
    ):
        actual = result.test(names)
        expected_test = reference.f_test(np.array([reference.params.index == term for term in tested_terms]) * 1.0)
        assert (actual["f"], *actual["df"], actual["p"]) == approx(
            (expected_test.fvalue, expected_test.df_num, expected_test.df_denom, expected_test.pvalue), abs=0, rel=1e-6
        )
    means = reference.get_prediction(DATA[:9])
    margins = np.outer(means.se_mean, [0, -1, 1]) * stats.t.ppf(0.9, expected_test.df_denom)
    assert result.predict(DATA[:9], interval=0.8, interval_kind="mean") == approx(
        means.predicted_mean[:, None] + margins
    )


def test_train_command_saves_joint_test_and_coefficient_table(cli):
    DATA.to_csv("t.csv", index=False)
    flags = "--validation", 0, "--solver", "exact", "--no-report"
    completed = cli("train", "t.csv", "--formula", FORMULA, "--test", "city", *flags)
    result = torchreg.load("logs/t/version_0")
    assert result.to_dict()["test"]["f"] == approx(result.test("city")["f"])
    assert "test" in completed.out.lower()
    assert pd.read_csv("logs/t/version_0/coefficients.csv").std_error.tolist() == approx(result.table()["std_error"])
    cli("predict", "logs/t/version_0", "t.csv", "--interval", 0.9, "--interval-kind", "mean", "--output", "p.csv")
    assert pd.read_csv("p.csv").to_numpy() == approx(result.predict(DATA, 0.9, "mean"))


def test_penalized_table_omits_standard_errors_of_unpenalized_fit():
    result = fit(DATA, "price", l1=300.0)
    table = result.table()
    assert table["estimate"] == approx([result.intercept, *result.coef])
    assert np.isnan(table["std_error"]).all()
    with pytest.raises(InputError, match="interval for the mean"):
        result.predict(DATA, 0.9, "mean")


def test_unknown_term_or_missing_inference_raises_input_error():
    with pytest.raises(InputError, match="Did you mean 'rooms'"):
        fit(DATA, "price").test("room")
    mae_result = fit(DATA, "price", loss="mae")
    for method in (mae_result.vcov, lambda: mae_result.test("rooms")):
        with pytest.raises(InputError, match="no standard errors"):
            method()


def test_joint_test_is_accurate_for_ill_conditioned_polynomial():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"year": random.integers(2000, 2021, 300), "y": random.normal(size=300)})
    expected = smf.ols("y ~ t + I(t**2) + I(t**3)", frame.assign(t=frame.year - 2010)).fit().fvalue
    assert fit(frame, formula="y ~ poly(year, 3)", covariance="classical").test("year")["f"] == approx(
        expected, rel=1e-5
    )


def test_run_is_saved_before_unknown_test_term_raises():
    with pytest.raises(InputError, match=r"no term or column 'aera'.*is saved in"):
        fit(DATA, formula=FORMULA, test=["aera"], log_dir="logs", name="run", report=False)
    assert torchreg.load("logs/run/version_0").coef == approx(fit(DATA, formula=FORMULA).coef)


@pytest.mark.parametrize(
    "options", [{"covariance": "robust"}, {"covariance": "hc1"}, {"covariance": "hac"}, {"cluster": "street"}]
)
def test_term_with_unit_leverage_has_no_sandwich_error(options):
    frame = DATA.assign(outlier=(np.arange(len(DATA)) == 7) * 1.0)
    result = torchreg.load(fit(frame, formula="price ~ area + outlier", **options).save("run", report=False))
    assert np.isnan(result.table()["std_error"]).tolist() == [False, False, True]
    assert np.flatnonzero(np.isnan(result.predict(frame, 0.9, "mean")[:, 1])).tolist() == [7]
    assert "any term that rests on" in join_notes(result)


def test_levels_of_cluster_column_have_no_clustered_errors():
    table = fit(DATA, formula="price ~ area + C(street)", cluster="street").table()
    assert [term for term, error in zip(table["term"], table["std_error"], strict=True) if error > 0] == ["area"]


def test_random_walk_is_detected_despite_periodic_missing_values():
    x, y = np.random.default_rng(0).normal(size=(2, 1000)).cumsum(1)
    x[::2] = np.nan
    assert "random walk" in join_notes(fit({"x": x, "y": y}, "y", split="ordered"))
