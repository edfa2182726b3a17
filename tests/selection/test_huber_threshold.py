"""The pilot fit behind the default Huber threshold."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from helpers import fit
from panel_data import make_panel
from pytest import approx

from torchreg.solvers.prox_newton import ProxNewton


def fit_huber_threshold(frame):
    return fit(frame, formula="y ~ a + b | worker", loss="huber").to_dict()["loss"]["huber_threshold"]


def test_demeaned_pilot_matches_the_dense_pilot(monkeypatch):
    frame = make_panel(row_count=700, worker_count=100)  # an odd row count in each level makes its median unique
    monkeypatch.setattr("torchreg.selection.huber_threshold.PILOT_RTOL", 1e-8)
    with mock.patch.object(ProxNewton, "_compute_step", side_effect=AssertionError("took a dense Newton step")):
        actual = fit_huber_threshold(frame)
    monkeypatch.setattr("torchreg.solvers.fixed_effects.newton.MIN_DEMEANED_NEWTON_LEVELS", np.inf)
    assert actual == approx(fit_huber_threshold(frame), rel=1e-4)


def test_demeaned_pilot_accepts_levels_that_its_sample_omits(monkeypatch):
    frame = make_panel(row_count=3000, worker_count=100)
    frame.loc[:19, "worker"] = [f"singleton{index}" for index in range(20)]
    expected = fit_huber_threshold(frame)
    monkeypatch.setattr("torchreg.selection.huber_threshold.PILOT_ROW_COUNT", 1500)
    assert fit_huber_threshold(frame) == approx(expected, rel=0.1)


def draw_contaminated_noise(rng, row_count):
    return rng.standard_normal(row_count) + 1e4 * (rng.random(row_count) < 0.02)


@pytest.mark.parametrize(("level_count", "rows_per_level"), [(990, 6), (1010, 6), (1010, 3)])
def test_threshold_follows_the_noise_for_any_number_of_levels(monkeypatch, level_count, rows_per_level):
    monkeypatch.setattr("torchreg.selection.huber_threshold.PILOT_ROW_COUNT", 1000)
    rng = np.random.default_rng(0)
    worker = np.arange(level_count * rows_per_level) % level_count
    a, b = rng.standard_normal((2, len(worker)))
    y = 2 * a + 4 * rng.standard_normal(level_count)[worker] + draw_contaminated_noise(rng, len(worker))
    assert fit_huber_threshold(pd.DataFrame({"a": a, "b": b, "worker": worker, "y": y})) == approx(1.345, rel=0.3)


@pytest.mark.parametrize("common_factor", [0, 1])
def test_threshold_follows_each_targets_noise_on_wide_data(common_factor):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((160, 90)) + common_factor * rng.standard_normal((160, 1))
    y = np.c_[5 * x[:, :4].sum(1) + draw_contaminated_noise(rng, 160), 90 * x[:, 9] + 3 * rng.standard_normal(160)]
    thresholds = fit(x, y, loss="huber", l2=0.1).to_dict()["targets"]["huber_threshold"]
    assert thresholds == approx([1.345, 3 * 1.345], rel=0.3)
