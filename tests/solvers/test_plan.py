"""The solver that each kind of job gets."""

from unittest import mock

import numpy as np
import pytest
from helpers import fit, get_saved_solution, join_notes, make_linear_data
from panel_data import make_panel
from pytest import approx
from scipy import sparse

from torchreg import InputError
from torchreg.solvers import plan
from torchreg.solvers.prox_newton import ProxNewton


@pytest.fixture
def solver_classes(monkeypatch):
    """The classes of the solvers that plans have created so far."""
    classes = []
    create_solver = plan.SolverPlan.create_solver

    def record_solver(self, objective):
        solver = create_solver(self, objective)
        classes.append(type(solver))
        return solver

    monkeypatch.setattr(plan.SolverPlan, "create_solver", record_solver)
    return classes


@pytest.mark.parametrize(
    ("column_count", "options", "expected"),
    [
        (5, {}, plan.CholeskySolver),
        (5, {"l1": 0.1}, plan.CoordinateDescentSolver),
        (5, {"positive": True}, plan.CoordinateDescentSolver),
        (5, {"loss": "mae"}, ProxNewton),
        (150, {"l2": 0.1}, plan.DualRidgeSolver),
        (150, {"l1": 0.1}, plan.CoordinateDescentSolver),
        (1100, {"l1": 0.1}, plan.WorkingSetSolver),
    ],
    ids=str,
)
def test_solver_follows_size_and_objective(solver_classes, column_count, options, expected):
    fit(*make_linear_data(40, column_count), **options)
    assert solver_classes == [expected]


def test_large_sparse_ridge_uses_conjugate_gradients(solver_classes):
    random = np.random.default_rng(0)
    x = sparse.random_array((2100, 2100), density=0.002, format="csr", rng=random)
    fit(x, random.standard_normal(2100), l2=1.0)
    assert solver_classes == [plan.ConjugateGradientSolver]


@pytest.mark.parametrize(
    ("formula", "options", "expected"),
    [
        ("y ~ a + b | worker", {}, plan.DemeanedNewton),
        ("y ~ a + b | worker + firm", {"l1": 0.05}, plan.DemeanedNewton),
        ("y ~ a + b | firm", {}, ProxNewton),
        ("y ~ a + b + worker | year", {}, ProxNewton),
    ],
)
def test_newton_steps_are_demeaned_from_100_absorbed_levels(monkeypatch, solver_classes, formula, options, expected):
    frame = make_panel(worker_count=100)
    options = options | {"formula": formula, "loss": "huber", "huber_threshold": 1.0}
    result = fit(frame, **options)
    assert solver_classes == [expected]
    if expected is plan.DemeanedNewton:
        monkeypatch.setattr("torchreg.solvers.fixed_effects.newton.MIN_DEMEANED_NEWTON_LEVELS", np.inf)
        dense_result = fit(frame, **options)
        assert solver_classes[-1] is ProxNewton
        assert get_saved_solution(result)["converged"]
        assert result.coef == approx(dense_result.coef, rel=1e-6)


def test_search_that_selects_zero_l1_ends_with_the_closed_form(solver_classes):
    assert fit(*make_linear_data(), l1=[100, 0]).l1 == 0
    assert solver_classes[0] is plan.CoordinateDescentSolver
    assert solver_classes[-1] is plan.CholeskySolver


def test_oversized_job_fails_before_the_first_pass_unless_sgd_can_run(monkeypatch):
    for name in ("SMALL_GRAM_TERMS", "MAX_GRAM_TERMS", "MAX_DUAL_ROWS"):
        monkeypatch.setattr(plan, name, 1)
    x, y = make_linear_data()
    with (
        mock.patch("torchreg.preprocessing.first_pass.compute_moments") as compute_moments,
        pytest.raises(InputError, match="An exact solve of 5 terms on 300 rows needs a matrix"),
    ):
        fit(x, y)
    compute_moments.assert_not_called()
    assert join_notes(fit(x, y, solver="both")).count("SGD alone") == 1
