"""Convergence of conjugate gradients on poorly connected levels."""

import pandas as pd
import pytest
from helpers import fit, get_saved_solution
from panel_data import make_panel
from pytest import approx


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"level_system.MAX_BAND_ELEMENTS": 0},
        {"level_system.MAX_COMPLEMENT_MULTIPLICATIONS": 0, "cross_tabulation.STRIP_ELEMENTS": 15_000},
    ],
)
def test_a_long_chain_of_firms_converges(monkeypatch, limits):
    for name, value in limits.items():
        monkeypatch.setattr(f"torchreg.solvers.fixed_effects.{name}", value)
    frame = make_panel(row_count=16_000, worker_count=4001, firm_count=1400)
    result = fit(frame, "y", covariance="none")
    residuals = pd.Series(result.residuals(frame))
    assert max(residuals.groupby(frame[name]).sum().abs().max() for name in ("worker", "firm", "year")) < 1e-5
    assert residuals @ frame[["a", "b"]].to_numpy() == approx([0, 0], abs=1e-4)
    assert get_saved_solution(result)["converged"]


def test_iteration_limit_is_reported_as_not_converged(monkeypatch):
    monkeypatch.setattr("torchreg.solvers.fixed_effects.level_system.MAX_ITERATIONS", 1)
    monkeypatch.setattr("torchreg.solvers.fixed_effects.level_system.MAX_BAND_ELEMENTS", 0)  # exact in one iteration
    result = fit(make_panel(row_count=16_000, worker_count=4001, firm_count=1400), "y")
    assert not get_saved_solution(result)["converged"]
    assert result.to_dict()["inference"] is None
