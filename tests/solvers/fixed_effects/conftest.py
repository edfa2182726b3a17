"""Fixtures for the tests of fixed effects."""

import pytest


@pytest.fixture(params=["factorized", "iterative"])
def level_solver(request, monkeypatch):
    """Demean small categories too, and solve their levels by each method in turn."""
    monkeypatch.setattr("torchreg.solvers.fixed_effects.plan.MAX_DENSE_LEVELS", 10)
    monkeypatch.setattr("torchreg.solvers.fixed_effects.plan.MIN_DEMEANED_LEVELS", 10)
    if request.param == "iterative":
        monkeypatch.setattr("torchreg.solvers.fixed_effects.level_system.MAX_FACTORIZED_LEVELS", 0)
    return request.param
