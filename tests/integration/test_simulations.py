"""Simulated error rates of p-values and intervals. Each target is one replication, so few fits are needed."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit
from pytest import approx
from scipy.signal import lfilter

ROW_COUNT = 1000


TARGET_COUNT = 40


SEEDS = range(10)


def simulate_data(kind, has_missing, seed):
    """Return 2 * `ROW_COUNT` rows in which b has no effect, their targets, and the fit options for this `kind`."""
    rng, row_count = np.random.default_rng(seed), 2 * ROW_COUNT
    x, noise = rng.standard_normal((row_count, 2)), rng.standard_normal((row_count, TARGET_COUNT))
    columns, options = {}, {}
    if kind == "weighted":
        columns, options = {"w": rng.choice([0.1, 1, 5], row_count)}, {"weight": "w"}
        noise /= np.sqrt(columns["w"])[:, None]
    elif kind == "grouped":
        group = np.arange(row_count) // 20
        x[:, 1], noise, options = x[group, 1], noise[group], {"group": group[:ROW_COUNT], "covariance": "cluster"}
    elif kind == "ordered":
        x, noise = (lfilter([0.6], [1, -0.8], series, axis=0) for series in (x, noise))
        options = {"split": "ordered"}
    a, b = x[:, 0] + x[:, 1] / 2, x[:, 1]
    y = 2 * a[:, None] + noise
    if has_missing:
        a[rng.random(row_count) < 0.1] = np.nan
    return pd.DataFrame({"a": a, "b": b, **columns}), y, options


@pytest.mark.parametrize("has_missing", [False, True])
@pytest.mark.parametrize("kind", ["independent", "weighted", "grouped", "ordered"])
def test_false_positives_and_coverage(kind, has_missing):
    p_values, below, above = [], [], []
    for seed in SEEDS:
        frame, y, options = simulate_data(kind, has_missing, seed)
        result = fit(frame[:ROW_COUNT], y[:ROW_COUNT], validation=0.2, seed=seed, **options)
        p_values += [result[target].table()["p"][2] for target in range(TARGET_COUNT)]  # of b
        _, lower, upper = result.predict(frame[ROW_COUNT:], interval=0.9).transpose(2, 0, 1)
        below.append(y[ROW_COUNT:] < lower)
        above.append(y[ROW_COUNT:] > upper)
    assert not np.isnan(p_values).any()
    assert np.mean(np.less(p_values, 0.05)) == approx(0.05, abs=0.025)
    assert [np.mean(below), np.mean(above)] == approx([0.05, 0.05], abs=0.015)


def test_intervals_widen_for_rows_of_low_weight():
    frame, y, options = simulate_data("weighted", False, 0)
    frame.loc[:2, "a"] = np.nan
    new_rows, y_new = frame[ROW_COUNT:], y[ROW_COUNT:]
    intervals = fit(frame[:ROW_COUNT], y[:ROW_COUNT], validation=0.4, **options).predict(new_rows, interval=0.9)
    is_covered = (intervals[..., 1] < y_new) & (y_new < intervals[..., 2])
    assert [is_covered[new_rows.w == weight].mean() for weight in (0.1, 1, 5)] == approx([0.9] * 3, abs=0.02)


def test_a_quantile_fit_has_equal_tails():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((20_000, 2))
    y = x @ [1, 2] + rng.standard_normal(20_000)
    result = fit(x[:5000], y[:5000], loss="quantile", quantile=0.9, validation=0.5)
    _, lower, upper = result.predict(x[5000:], interval=0.9).T
    assert [np.mean(y[5000:] < lower), np.mean(y[5000:] > upper)] == approx([0.05, 0.05], abs=0.015)


def test_random_walks_rarely_get_p_values():
    walks = np.random.default_rng(0).standard_normal((300, 102)).cumsum(axis=0)
    result = fit(walks[:, :2], walks[:, 2:], split="ordered", validation=0.2)
    p_values = np.array([result[target].table()["p"][1:] for target in range(100)])
    assert np.isnan(p_values).mean() >= 0.85
    assert np.mean(p_values < 0.05) <= 0.05
