"""The cluster jackknife, compared with refits that each leave out one cluster."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit, join_notes, make_linear_data
from panel_data import get_term_statistics, make_dummy_design
from pytest import approx
from scipy import stats

import torchreg
from torchreg import InputError
from torchreg.inference import label_sums


def make_clustered_rows(seed=0):
    """Return shuffled rows in 30 firms, which have from 2 to 60 rows."""
    rng = np.random.default_rng(seed)
    firm = rng.permutation(np.repeat(np.arange(30), 60 // np.arange(1, 31)))
    a, b, noise = rng.standard_normal((3, len(firm))) + rng.standard_normal((3, 30))[:, firm]
    year, weight = rng.integers(8, size=len(firm)), rng.uniform(0.2, 5, len(firm))
    return pd.DataFrame({"a": a, "b": b, "firm": firm, "year": year, "w": weight, "y": 1 + 2 * a + noise})


def compute_jackknife(design, y, clusters, weight=1.0):
    """Return the sum of the outer products of the changes in the least-squares coefficients."""
    scale = np.sqrt(np.broadcast_to(weight, len(y)))
    x, y = np.asarray(design) * scale[:, None], np.asarray(y) * scale
    refits = [np.linalg.lstsq(x[clusters != label], y[clusters != label])[0] for label in np.unique(clusters)]
    changes = refits - np.linalg.lstsq(x, y)[0]
    return changes.T @ changes


@pytest.mark.parametrize("role", ["cluster", "group"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_jackknife_equals_refits(request, monkeypatch, role, is_streamed):
    frame = make_clustered_rows()
    design = make_dummy_design(frame, ["a", "b"]).to_numpy()
    if is_streamed:
        request.getfixturevalue("small_blocks")
        monkeypatch.setattr("torchreg.inference.label_sums.MAX_BATCH_ELEMENTS", 20)
    result = fit(frame, "y", features=["a", "b"], weight="w", **{role: "firm"})
    result = torchreg.load(result.save("run", report=False))
    assert result.vcov() == approx(compute_jackknife(design, frame.y, frame.firm, frame.w), rel=1e-8)

    influence = design @ np.linalg.inv(design.T * frame.w.to_numpy() @ design)
    information = pd.DataFrame(influence**2).mul(frame.w, axis=0).groupby(frame.firm).sum()
    effective_count = information.sum() ** 2 / (information**2).sum()
    table = result.table()
    assert table["p"] == approx(2 * stats.t.sf(np.abs(table["t"]), effective_count - 0.5), rel=1e-8)
    assert result.test("b")["p"] == approx(table["p"][2])
    assert "jackknife (CR3), clustered by firm (30 clusters)" in " ".join(result.summary().split())


@pytest.mark.parametrize("formula", ["y ~ a + b | firm", "y ~ a + b + C(firm)"])
def test_levels_nested_in_the_clusters_equal_refits(formula):
    frame = make_clustered_rows()
    design = make_dummy_design(frame.astype({"firm": str}), ["a", "b", "firm"])
    expected = np.sqrt(compute_jackknife(design, frame.y, frame.firm).diagonal()[1:3])
    assert get_term_statistics(fit(frame, formula=formula, cluster="firm"), "ab") == approx(expected, rel=1e-8)


@pytest.mark.parametrize("absorbed", ["firm + year", "year + firm"])
def test_the_absorbed_units_define_the_clusters(absorbed):
    frame = make_clustered_rows()
    result = fit(frame, formula=f"y ~ a + b | {absorbed}")
    assert result.vcov() == approx(fit(frame, formula=f"y ~ a + b | {absorbed}", cluster="firm").vcov())
    assert result.to_dict()["inference"]["clusters"] == {"firm": 30}
    design = make_dummy_design(frame.astype({"firm": str, "year": str}), ["a", "b", "year", "firm"])
    expected = np.sqrt(compute_jackknife(design, frame.y, frame.firm).diagonal()[1:3])
    assert get_term_statistics(result, "ab") == approx(expected, rel=0.1)
    assert fit(frame, formula="y ~ a + b | year").to_dict()["inference"]["covariance"] == "robust"


def test_clusters_of_low_leverage_are_approximated_closely(monkeypatch):
    x, y = make_linear_data(row_count=1500, column_count=4)
    clusters = np.maximum(np.arange(1500) // 4, 40)  # one large cluster, and 334 small ones
    expected = fit(x, y, cluster=clusters).table()
    monkeypatch.setattr("torchreg.inference.clusters.MAX_EXACT_COST", 0)
    actual = fit(x, y, cluster=clusters).table()
    assert actual["std_error"] == approx(expected["std_error"], rel=0.005)
    assert np.subtract(actual["upper"], actual["lower"]) == approx(
        np.subtract(expected["upper"], expected["lower"]), rel=0.01
    )


@pytest.mark.parametrize("cluster", [None, "firm", ["firm", "year"]])
@pytest.mark.parametrize("is_diagonal", [False, True])
def test_each_of_many_targets_gets_its_own_errors(monkeypatch, cluster, is_diagonal):
    frame = make_clustered_rows()
    y = np.random.default_rng(1).standard_normal((len(frame), 20)) * np.arange(1, 21)
    options = {"features": ["a", "b"], "weight": "w", "cluster": cluster}
    expected = fit(frame, y[:, 17], **options).table()
    monkeypatch.setattr("torchreg.inference.label_sums.MAX_BATCH_ELEMENTS", 500)
    if is_diagonal:
        monkeypatch.setattr("torchreg.inference.estimators.MAX_MATRIX_ELEMENTS", 0)
    result = torchreg.load(fit(frame, y, **options).save("run", report=False))[17]
    tolerance = 0.15 if is_diagonal and isinstance(cluster, list) else 1e-8  # the lower bound is then elementwise
    for column in ("std_error", "upper"):
        assert result.table()[column] == approx(expected[column], rel=tolerance)
    if is_diagonal:
        with pytest.raises(InputError, match="only the coefficients' variances"):
            result.vcov()


def test_memory_does_not_grow_with_targets_times_groups(monkeypatch):
    """The scores of 300 targets, 50 inputs and 10,000 groups would take 1.2 GB at once. This is a smaller case."""
    batch_sizes, sum_scores = [], label_sums.sum_scores_by_label

    def record_batch_size(*arguments):
        batch_sizes.append((sums := sum_scores(*arguments)).scores.size)
        return sums

    monkeypatch.setattr(label_sums, "sum_scores_by_label", record_batch_size)
    monkeypatch.setattr(label_sums, "MAX_BATCH_ELEMENTS", 2**17)
    x, y = np.split(np.random.default_rng(0).standard_normal((4000, 60)), [20], axis=1)
    fit(x, y, group=np.arange(4000) // 2)
    assert max(batch_sizes) <= 2**17 < sum(batch_sizes) / 10


@pytest.mark.parametrize(("firm_count", "year_count", "formula"), [(4, 3, "y ~ a + b"), (50, 20, "y ~ a + b | firm")])
def test_two_way_variance_is_at_least_each_one_way_variance(firm_count, year_count, formula):
    rng = np.random.default_rng(0)
    firm, year = np.divmod(np.arange(firm_count * year_count), year_count)
    for _ in range(4):
        frame = pd.DataFrame(rng.standard_normal((len(firm), 3)), columns=["a", "b", "y"]).assign(firm=firm, year=year)
        two_way = fit(frame, formula=formula, cluster=["firm", "year"]).vcov()
        for name in ("firm", "year"):
            assert np.linalg.eigvalsh(two_way - fit(frame, formula=formula, cluster=name).vcov()).min() > -1e-12


def test_explicit_two_way_formula_reports_a_negative_variance():
    x, y = make_linear_data(row_count=36, column_count=4)
    result = fit(x, y, cluster=[np.arange(36) % 3, np.arange(36) // 12], covariance="cluster")
    assert np.linalg.eigvalsh(result.vcov()).min() > -1e-12
    assert "negative variance" in join_notes(result)
    assert "only 3 clusters" in join_notes(result)
