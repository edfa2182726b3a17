"""Standard errors of rows in time, against the planted truth. Each target is one replication."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.fft import dct
from scipy.signal import lfilter

from torchreg import fit
from torchreg.data import rows
from torchreg.inference import cosine, estimators

OPTIONS = {"solver": "exact", "quiet": True}


def draw_series(rng, correlation, *shape):
    """Return AR(1) series along the first axis: of variance 1, or random walks if `correlation` is 1."""
    values = rng.standard_normal(shape)
    values[1:] *= np.sqrt(1 - correlation**2) or 1
    return lfilter([1], [1, -correlation], values, axis=0)


def make_dates(count):
    return pd.date_range("2015-01-01", periods=count)


def compute_p_values(frame, y, **options):
    """Return the p-value of x for each column of `y`."""
    result = fit(frame, y, **{"validation": 0} | OPTIONS | options)
    tables = (result[target].table() for target in range(y.shape[1]))
    return np.array([table["p"][table["term"].index("x")] for table in tables], float)


def test_dated_autoregression_in_any_row_order_holds_its_level_and_power():
    rng, p_values = np.random.default_rng(0), []
    for _ in range(6):
        frame = pd.DataFrame({"date": make_dates(1000), "x": draw_series(rng, 0.9, 1000)})
        y = draw_series(rng, 0.9, 1000, 100) + np.outer(frame.x, [0] * 80 + [0.4] * 20)
        order = rng.permutation(1000)
        p_values.append(compute_p_values(frame.iloc[order], y[order]))
    is_significant = np.array(p_values) < 0.05
    assert is_significant[:, :80].mean() <= 0.08
    assert is_significant[:, 80:].mean() >= 0.85


def test_overall_test_of_many_persistent_terms_holds_its_level():
    values = draw_series(np.random.default_rng(0), 0.9, 1000, 92)
    result = fit(values[:, :12], values[:, 12:], split="ordered", validation=0, **OPTIONS)
    assert np.mean([result[target].to_dict()["inference"]["f_p"] < 0.05 for target in range(80)]) <= 0.1


def test_slow_component_of_the_noise_narrows_the_bandwidth():
    rng, p_values = np.random.default_rng(0), []
    for _ in range(8):
        y = draw_series(rng, 0.99, 2000, 50) / 2 + rng.standard_normal((2000, 50))
        p_values.append(compute_p_values({"x": draw_series(rng, 0.99, 2000)}, y, split="ordered"))
    assert np.mean(np.array(p_values) < 0.05) <= 0.13
    assert np.isnan(p_values).mean() < 0.1


@pytest.mark.parametrize("noise", [0, 5])
def test_random_walks_are_rarely_significant(noise):
    rng, p_values = np.random.default_rng(0), []
    for _ in range(8):
        walks = draw_series(rng, 1, 500, 26) + noise * rng.standard_normal((500, 26))
        p_values.append(compute_p_values({"date": make_dates(500), "x": walks[:, 0]}, walks[:, 1:], features="x"))
    assert np.mean(np.array(p_values) < 0.05) <= 0.13


def test_only_terms_that_drift_lose_their_p_values():
    rng = np.random.default_rng(0)
    walk, y = draw_series(rng, 1, 500, 2).T
    x = rng.standard_normal(500)
    result = fit({"walk": walk, "x": x}, y + 3 * x, split="ordered", **OPTIONS)
    p_values = dict(zip(result.table()["term"], result.table()["p"], strict=True))
    assert np.isnan(p_values["walk"])
    assert p_values["x"] < 1e-6
    assert any("random walk" in note for note in result.notes)


@pytest.mark.parametrize(
    ("firm_count", "correlation", "shock_size", "options"),
    [(40, 0.9, 0, {"split": "ordered"}), (40, 0, 0.5, {"time": "year"}), (8, 0.5, 0.5, {"time": "year"})],
)
def test_panel_holds_its_level_and_power(firm_count, correlation, shock_size, options):
    rng, p_values = np.random.default_rng(0), []
    years, firms = np.divmod(np.arange(25 * firm_count), firm_count)
    for _ in range(4):
        values = draw_series(rng, correlation, 25, firm_count, 61) + shock_size * rng.standard_normal((25, 1, 61))
        x, y = np.split(values.reshape(-1, 61), [1], axis=1)
        frame = {"x": x[:, 0], "firm": firms, "year": years}
        p_values.append(compute_p_values(frame, y + x * ([0] * 50 + [0.5] * 10), formula="~ x | firm", **options))
    is_significant = np.array(p_values) < 0.05
    assert is_significant[:, :50].mean() <= 0.08
    assert is_significant[:, 50:].mean() >= 0.85


def test_variance_of_a_single_term_is_the_mean_power_of_its_lowest_frequencies():
    x, y = draw_series(np.random.default_rng(0), 0.7, 1000, 2).T
    result = fit({"x": x}, y, intercept=False, split="ordered", **OPTIONS)
    power = dct(x * (y - x * (x @ y) / (x @ x)), norm="ortho")[1:40] ** 2
    shares = np.cumsum(dct(x, norm="ortho") ** 2) / (x @ x)
    leverage = shares[4 * 39] * shares[39] / 40
    assert result.table()["std_error"] == approx([np.sqrt(1000 * power.mean()) / (1 - leverage) / (x @ x)])


@pytest.mark.parametrize("order", ["x", "y", "date"])
def test_cross_section_keeps_hc3_in_any_row_order(order):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.standard_normal(400), "date": make_dates(400)})
    frame = frame.assign(y=frame.x + rng.standard_normal(400)).sort_values(order)
    frame = frame if order == "date" else frame[["x", "y"]]
    assert fit(frame, "y", **OPTIONS).vcov() == approx(fit(frame, "y", covariance="robust", **OPTIONS).vcov())


def make_weighted_series():
    rng = np.random.default_rng(0)
    values = draw_series(rng, 0.8, 600, 3)
    frame = pd.DataFrame(values, columns=["x", "z", "y"]).assign(w=rng.lognormal(size=600), t=np.arange(600) // 2)
    return frame.assign(t=frame.t.mask(frame.index % 17 == 0), z=frame.z.mask(frame.index % 23 == 0))


def test_covariance_does_not_depend_on_row_order_blocks_or_other_targets(monkeypatch):
    frame, options = (
        make_weighted_series(),
        {"features": ["x", "z"], "weight": "w", "time": "t", "missing": "drop", **OPTIONS},
    )
    monkeypatch.setattr(cosine, "MAX_BINS", 128)
    expected = fit(frame, "y", **options)
    assert expected.to_dict()["inference"]["covariance"] == "cosine"
    assert np.linalg.eigvalsh(expected.vcov()).min() > 0
    monkeypatch.setitem(rows.BLOCK_BYTES, "cpu", 2**12)
    actual = fit(
        frame.assign(other=frame.x.shift(9).fillna(0)).sample(frac=1, random_state=0), ["other", "y"], **options
    )
    assert actual["y"].vcov() == approx(expected.vcov())
    assert actual["y"].table()["p"] == approx(expected.table()["p"])


def test_very_many_targets_get_nearly_the_same_standard_errors(monkeypatch):
    values = draw_series(np.random.default_rng(0), 0.8, 600, 22)
    expected = fit(values[:, :2], values[:, 2:], split="ordered", **OPTIONS)[3].table()["std_error"]
    monkeypatch.setattr(estimators, "MAX_MATRIX_ELEMENTS", 0)
    actual = fit(values[:, :2], values[:, 2:], split="ordered", **OPTIONS)[3].table()["std_error"]
    assert actual == approx(expected, rel=0.1)
