"""Standard errors, tests and intervals of fits with demeaned categories."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import fit
from panel_data import get_term_statistics, make_dummy_design, make_panel
from pytest import approx

import torchreg
from torchreg import InputError


@pytest.mark.parametrize("numeric_terms", ["a + b", "0 + a + b", "a*b"])
@pytest.mark.parametrize("columns", ["worker", "year + firm + worker", "worker + born + year"])
def test_demeaned_levels_have_the_classical_errors_of_dummies(monkeypatch, columns, numeric_terms):
    frame, weight = make_panel(), np.random.default_rng(1).uniform(0.2, 5, 500)
    frame["born"] = (frame.worker > "w00060") * 1.0
    frame.loc[frame.worker == "w00007", "a"] = np.nan
    dense = fit(frame, formula=f"y ~ {numeric_terms} + {columns}", weight=weight, covariance="classical")
    monkeypatch.setattr("torchreg.solvers.fixed_effects.plan.MAX_DENSE_LEVELS", 10)
    monkeypatch.setattr("torchreg.solvers.fixed_effects.plan.MIN_DEMEANED_LEVELS", 10)
    demeaned = fit(frame, formula=f"y ~ {numeric_terms} + {columns}", weight=weight, covariance="classical")

    names = list(dense.to_dict()["inference"]["terms"])
    identified = [name for name, error in zip(names, get_term_statistics(dense, names), strict=True) if error]
    assert len(identified) >= 5
    for key, selected_names in ("std_error", names), ("vif", identified[-20:]):
        actual, expected = (
            np.array(get_term_statistics(result, selected_names, key), float) for result in (demeaned, dense)
        )
        assert actual == approx(expected, rel=1e-7, nan_ok=True)
    assert get_term_statistics(demeaned, identified, "estimate") == approx(
        get_term_statistics(dense, identified, "estimate"), rel=1e-7
    )
    assert torchreg.load(demeaned.save("run", report=False)).test(identified[-5:])["f"] == approx(
        dense.test(identified[-5:])["f"]
    )


def test_leverages_are_exact_or_approximate(level_solver):
    frame = make_panel()
    model = sm.OLS(frame.y, make_dummy_design(frame))
    robust, classical = fit(frame, "y", covariance="robust"), fit(frame, "y", covariance="classical")
    expected_errors = model.fit(cov_type="HC3").bse[["a", "b"]].to_numpy()
    assert get_term_statistics(robust, "ab") == approx(
        expected_errors, rel=1e-8 if level_solver == "factorized" else 0.02
    )
    loaded = torchreg.load(classical.save("run", report=False))
    disconnected_row = frame[:1].assign(worker="w00000", firm="f00020")
    assert np.isnan(loaded.predict(disconnected_row, interval=0.9)).tolist() == [[False, True, True]]
    if level_solver == "iterative":
        with pytest.raises(InputError, match="only one large category"):
            loaded.predict(frame, interval=0.9, interval_kind="mean")
        expected = model.fit().get_prediction().conf_int(obs=True, alpha=0.1)
        assert np.diff(loaded.predict(frame, interval=0.9)[:, 1:]) == approx(np.diff(expected), rel=0.1)
        return
    for kind in ("prediction", "mean"):
        expected = model.fit().get_prediction().conf_int(obs=kind == "prediction", alpha=0.1)
        assert loaded.predict(frame, interval=0.9, interval_kind=kind)[:, 1:] == approx(expected, rel=1e-9)


def test_inference_uses_only_complete_rows(level_solver):
    frame = make_panel()
    frame.loc[(frame.worker == "w00000") | (frame.index % 9 == 0), "a"] = np.nan
    complete = frame.dropna()
    expected = sm.OLS(complete.y, make_dummy_design(complete)).fit()
    result = fit(frame, "y", covariance="classical")
    assert get_term_statistics(result, "ab", "estimate") == approx(expected.params[["a", "b"]].to_numpy(), rel=1e-8)
    assert get_term_statistics(result, "ab") == approx(expected.bse[["a", "b"]].to_numpy(), rel=1e-8)


def compute_reference_covariance(frame, clusters):
    """Return the clustered covariance of a and b without a small-sample factor, and the dummy-variable fit."""
    expected = sm.OLS(frame.y, make_dummy_design(frame, ["a", "b", "year", "worker"]))
    codes = np.column_stack([pd.factorize(frame[name])[0] for name in clusters])
    uncorrected = expected.fit(cov_type="cluster", cov_kwds={"groups": codes.squeeze(), "use_correction": False})
    return uncorrected.cov_params().loc[["a", "b"], ["a", "b"]].to_numpy(), expected.fit()


@pytest.mark.parametrize(("clusters", "parameter_count"), [(["worker"], 6), (["firm"], 75), (["worker", "year"], 3)])
def test_singletons_and_nested_levels_are_not_counted(level_solver, small_blocks, clusters, parameter_count):
    frame = make_panel()
    singletons = frame[:6].assign(worker=list("uvwxyz"))
    pd.concat([frame, singletons]).to_csv("panel.csv", index=False)
    result = fit("panel.csv", formula="y ~ a + b | worker + year", cluster=clusters, covariance="cluster")
    uncorrected, expected = compute_reference_covariance(frame, clusters)
    min_cluster_count, inference = frame[clusters].nunique().min(), result.to_dict()["inference"]
    small_sample_factor = 499 / (500 - parameter_count) * min_cluster_count / (min_cluster_count - 1)
    assert result.vcov() == approx(uncorrected * small_sample_factor, rel=1e-7)
    assert inference["df"] == min_cluster_count - 1
    assert (inference["df_model"], inference["df_residual"]) == (2, expected.df_resid)
    assert inference["f"] == approx(result.test(["a", "b"])["f"])


@pytest.mark.parametrize(
    ("terms", "options"), [("a + b", {}), ("a + b + firm", {}), ("a + b", {"l1": 0.1}), ("a + b", {"l2": "auto"})]
)
def test_within_r2_and_f_statistic(level_solver, terms, options):
    frame = make_panel()
    absorbed_fit, full_fit = (
        sm.OLS(frame.y, make_dummy_design(frame, ["worker", "year", *extra_columns])).fit()
        for extra_columns in ([], terms.split(" + "))
    )
    inference = fit(frame, formula=f"y ~ {terms} | worker + year", covariance="classical", **options).to_dict()[
        "inference"
    ]
    f, _, df = full_fit.compare_f_test(absorbed_fit)
    assert [inference[key] for key in ("within_r2", "f", "df_model")] == approx(
        [1 - full_fit.ssr / absorbed_fit.ssr, f, df]
    )


@pytest.mark.parametrize("options", [{}, {"cluster": "firm"}, {"covariance": "robust"}, {"covariance": "hac"}])
@pytest.mark.parametrize("terms", ["1", "born"])
def test_model_with_only_absorbed_categories(terms, options):
    frame = make_panel().assign(born=lambda f: pd.factorize(f.worker)[0] % 7)
    result = fit(frame, formula=f"y ~ {terms} | worker", **options)
    assert result.predict(frame) == approx(frame.groupby("worker").y.transform("mean").to_numpy())
    assert result.to_dict()["inference"]["within_r2"] == approx(0)
    assert "worker" in repr(result)


def test_wagepan(reference):
    """The expected standard errors are those of fixest 0.14."""
    formula = "lwage ~ union + married + I(exper^2) | nr + year"
    table = fit(reference / "books/wagepan.csv", formula=formula, cluster="nr", covariance="cluster").table()
    assert table["estimate"][:2] == approx([0.080002, 0.046680], abs=5e-7)
    assert table["std_error"] == approx([0.0227431000, 0.0210038230, 0.0008102389], abs=1e-10)
