"""Sandwich covariances, compared with statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import (
    fit,
    get_coefficients,
    join_notes,
    make_houses,
    make_linear_data,
)
from pytest import approx
from scipy import sparse, stats
from scipy.signal import lfilter

import torchreg
from torchreg import InputError


def make_dependent_rows(row_count=600, seed=0):
    """Return rows whose noise is correlated within firms, within years and between consecutive rows."""
    rng = np.random.default_rng(seed)
    firm, year = rng.integers(40, size=row_count), rng.integers(25, size=row_count)
    a, b, noise = (
        lfilter([1], [1, -0.5], rng.standard_normal(row_count)) + rng.standard_normal(40)[firm] + np.sin(year)
        for _ in range(3)
    )
    frame = pd.DataFrame({"a": a, "b": b, "firm": firm, "year": year, "w": rng.uniform(0.2, 5, row_count)})
    return frame.assign(y=1 + 2 * a + noise)


def compute_reference_sandwich(frame, kind, weighted=False):
    """Return the fit options for `kind`, statsmodels' covariance with fixest's factors, and the degrees of freedom."""
    model, row_count = sm.WLS(frame.y, sm.add_constant(frame[["a", "b"]]), frame.w if weighted else 1.0), len(frame)
    options = {"features": ["a", "b"]} | ({"weight": "w"} if weighted else {})
    if kind == "hc1":
        return options | {"covariance": kind}, model.fit(cov_type="HC1").cov_params(), row_count - 3
    if kind == "hac":
        lags = {"maxlags": int(4 * (row_count / 100) ** (2 / 9)), "use_correction": True}
        return options | {"covariance": kind}, model.fit(cov_type="HAC", cov_kwds=lags).cov_params(), row_count - 3
    names = kind.split()
    uncorrected = model.fit(
        cov_type="cluster", cov_kwds={"groups": frame[names].to_numpy().squeeze(), "use_correction": False}
    )
    min_cluster_count = frame[names].nunique().min()
    return (
        options | {"cluster": names, "covariance": "cluster"},
        uncorrected.cov_params() * (row_count - 1) / (row_count - 3) * min_cluster_count / (min_cluster_count - 1),
        min_cluster_count - 1,
    )


@pytest.mark.parametrize("kind", ["hc1", "hac", "firm", "firm year"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("streamed", [False, True])
def test_sandwiches_equal_statsmodels(request, monkeypatch, kind, weighted, streamed):
    frame = make_dependent_rows()
    options, expected, df = compute_reference_sandwich(frame, kind, weighted)
    if streamed:
        request.getfixturevalue("small_blocks")
        monkeypatch.setattr("torchreg.inference.newey_west.MAX_SEGMENT_ELEMENTS", 100)
        frame.to_csv("rows.csv", index=False)
    result = torchreg.load(fit("rows.csv" if streamed else frame, "y", **options).save("run", report=False))
    assert result.vcov() == approx(expected.to_numpy(), rel=1e-8)
    table, inference = result.table(), result.to_dict()["inference"]
    assert table["p"] == approx(2 * stats.t.sf(np.abs(table["t"]), df), rel=1e-8)
    f = get_coefficients(result) @ np.linalg.solve(expected.iloc[1:, 1:], get_coefficients(result)) / 2
    assert [inference["f"], inference["f_p"]] == approx([f, stats.f.sf(f, 2, df)], rel=1e-8)


@pytest.mark.parametrize("kind", ["hac", "absorbed"])
def test_sandwiches_across_processes(kind):
    frame = make_dependent_rows()
    frame.loc[[0, 599], "firm"] = 98, 99
    frame.to_csv("rows.csv", index=False)
    if kind == "absorbed":
        options = {"formula": "y ~ a + b | firm + year", "cluster": ["firm", "year"]}
        expected = fit(frame, **options).vcov()
    else:
        options, expected, _ = compute_reference_sandwich(frame, kind)
        options["target"] = "y"
    assert fit("rows.csv", devices=2, accelerator="cpu", **options).vcov() == approx(np.array(expected), rel=1e-8)


def test_singleton_level_has_no_robust_error():
    frame = make_houses()
    frame.loc[0, "city"] = "Rome"
    terms = fit(frame, "price", covariance="robust").to_dict()["inference"]["terms"]
    assert terms["city[Rome]"]["std_error"] is None
    assert terms["area"]["std_error"] > 0


@pytest.mark.parametrize("covariance", ["auto", "hc1"])
@pytest.mark.parametrize("is_matrix", [False, True])
def test_sums_by_sparse_term_equal_sums_in_the_basis(monkeypatch, small_blocks, covariance, is_matrix):
    frame = make_dependent_rows().assign(a=lambda f: f.a + 1e4)
    frame.loc[0, "firm"] = 99
    data, options = frame, {"formula": "~ a + C(firm) + b:C(year)"}
    if is_matrix:
        data, options = sparse.random_array((600, 30), density=0.03, rng=0, format="csr"), {}
    expected = fit(data, frame.y, weight=frame.w, covariance=covariance, **options)
    monkeypatch.setattr("torchreg.inference.heteroskedastic.MIN_SPARSE_COST", 0)
    monkeypatch.setattr("torchreg.inference.sandwich.Sandwich.compute_factors", None)
    actual = fit(data, frame.y, weight=frame.w, covariance=covariance, **options)
    assert actual.vcov() == approx(expected.vcov(), rel=1e-6, nan_ok=True)
    assert actual.table()["p"] == approx(expected.table()["p"], rel=1e-7, nan_ok=True)


def test_default_is_hc3_with_fewer_degrees_of_freedom_for_a_rare_term():
    frame = make_dependent_rows().assign(rare=np.arange(600) < 4)
    result = fit(frame, "y", features=["a", "rare"])
    expected = sm.OLS(frame.y, sm.add_constant(frame[["a", "rare"]] * 1.0)).fit(cov_type="HC3", use_t=True)
    assert result.vcov() == approx(expected.cov_params().to_numpy())
    assert result.table()["p"][:2] == approx(expected.pvalues[:2].to_numpy(), abs=0, rel=1e-6)
    assert result.test("rare")["df"] == approx((1, 3.5), abs=0.1)
    assert "effective degrees of freedom" in " ".join(repr(result).split())
    assert "effective degrees of freedom" not in " ".join(repr(fit(frame, "y", features=["a"])).split())


def test_inference_is_skipped_on_request_and_where_it_is_an_expensive_extra(monkeypatch):
    x, y = make_linear_data()
    assert fit(x, y, covariance="none").to_dict()["inference"] is None
    assert fit(x, y[:, None], l1=0.1).to_dict()["screening"]
    assert torchreg.Regressor().fit(x, y).result_.to_dict()["inference"]
    monkeypatch.setattr("torchreg.inference.compute.MAX_OPTIONAL_COST", 300 * 5**2)
    for covariance, has_inference in ("auto", False), ("robust", True):
        for result in (
            fit(x, y, l2=0.1, covariance=covariance),
            torchreg.Regressor(covariance=covariance).fit(x, y).result_,
        ):
            assert bool(result.to_dict()["inference"]) == has_inference
    assert fit(x, y).to_dict()["inference"]


def test_saturated_fit_has_no_standard_errors():
    assert "fits its 2 rows exactly" in join_notes(fit(np.arange(2.0)[:, None], np.arange(2.0)))


def test_group_and_lags_select_the_explicit_estimators():
    frame = make_dependent_rows()
    grouped = fit(frame, "y", features=["a", "b"], group="firm", covariance="cluster")
    assert grouped.vcov() == approx(compute_reference_sandwich(frame, "firm")[1].to_numpy())
    lagged = fit(frame, "y", features=["a", "b"], lags=5)
    assert lagged.vcov() == approx(compute_reference_sandwich(frame, "hac")[1].to_numpy())


def test_ordered_split_rejects_overlapping_groups():
    with pytest.raises(InputError, match="groups overlap in time"):
        fit(make_dependent_rows().sort_values("year"), "y", group="firm", split="ordered", validation=0.2)


def test_mean_interval_uses_the_clustered_covariance():
    frame = make_dependent_rows()
    options, covariance, df = compute_reference_sandwich(frame, "firm")
    design = sm.add_constant(frame[["a", "b"]]).to_numpy()
    margin = stats.t.ppf(0.95, df) * np.sqrt(((design @ covariance.to_numpy()) * design).sum(1))
    prediction, lower, upper = fit(frame, "y", **options).predict(frame, interval=0.9, interval_kind="mean").T
    assert np.array([prediction - lower, upper - prediction]) == approx(np.array([margin, margin]))


def test_wagepan(reference):
    path, columns = reference / "books/wagepan.csv", ["educ", "exper", "union", "married"]
    for options, error in (
        ({"covariance": "classical"}, 0.004497),
        ({"covariance": "cluster", "cluster": "nr"}, 0.008673),
    ):
        educ = fit(path, "lwage", features=columns, **options).to_dict()["inference"]["terms"]["educ"]
        assert [educ["estimate"], educ["std_error"]] == approx([0.103232, error], abs=5e-7)
