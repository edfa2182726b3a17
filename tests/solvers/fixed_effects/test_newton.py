"""Demeaned Newton steps, compared with the dense solver, and their cost as the number of levels grows."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from helpers import fit, get_saved_solution
from panel_data import make_panel
from pytest import approx
from scipy.optimize import linprog

from torchreg.solvers.fixed_effects import newton

HUBER = {"loss": "huber", "huber_threshold": 1.0}
WEIGHT = np.random.default_rng(1).uniform(0.2, 5, 200)


@pytest.fixture
def steps(monkeypatch):
    """A list that gets an element for each demeaned Newton step."""
    recorded_steps = []
    compute_step = newton.compute_demeaned_step

    def record_step(*arguments):
        recorded_steps.append(None)
        return compute_step(*arguments)

    monkeypatch.setattr(newton, "compute_demeaned_step", record_step)
    return recorded_steps


def fit_dense_and_demeaned(monkeypatch, frame, formula, **options):
    dense = fit(frame, formula=formula, **options)
    monkeypatch.setattr("torchreg.solvers.plan.SMALL_GRAM_TERMS", 10)
    return dense, fit(frame, formula=formula, **options)


def make_one_way_panel(level_count):
    rng = np.random.default_rng(0)
    levels = rng.integers(level_count, size=10 * level_count)
    x = rng.standard_normal(len(levels)) + np.sin(levels)
    return pd.DataFrame({"x": x, "a": levels, "y": 2 * x + 3 * np.cos(levels) + rng.standard_t(2, len(levels))})


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ a + b | worker", HUBER),
        ("y ~ a + b + year | worker + firm", HUBER | {"weight": WEIGHT}),
        ("y ~ a + b + year | worker + firm", HUBER | {"l2": 0.05}),
        ("y ~ a + b + year | worker + firm", HUBER | {"l1": 0.2}),
        ("y ~ a + b | worker + firm", HUBER | {"positive": True}),
        ("y ~ a + b + worker + firm", HUBER | {"l2": 0.01}),
        ("y ~ 0 + a + b + worker + firm", HUBER),
        ("y ~ a + b | worker", {"loss": "mae"}),
        ("y ~ a + b + worker", {"loss": "mae", "l2": 1e-5}),
        ("y ~ a + b | worker + firm", {"loss": "mae", "l1": 0.1}),
        ("y ~ a + b | worker + firm", {"loss": "quantile", "quantile": 0.8, "weight": WEIGHT}),
        ("y ~ a + b | worker + firm", {"curve": "exponential"}),
        ("y ~ a + b | worker + firm", HUBER | {"curve": "exponential"}),
    ],
)
def test_matches_the_dense_solver(level_solver, monkeypatch, steps, formula, options):
    frame = make_panel(row_count=200, worker_count=24, firm_count=12)
    dense, demeaned = fit_dense_and_demeaned(monkeypatch, frame, formula, **options)
    actual, expected = get_saved_solution(demeaned), get_saved_solution(dense)
    is_smooth = options.get("loss") not in ("mae", "quantile")
    assert steps
    assert actual["converged"]
    assert actual["objective"] == approx(expected["objective"], rel=1e-11 if is_smooth else 1e-6)
    for name in "ab":
        assert demeaned.coefficients[name] == approx(dense.coefficients[name], rel=1e-6 if is_smooth else 1e-3)


def test_fits_the_ceiling_of_a_logistic_curve(monkeypatch, steps):
    frame = make_panel()
    eta = frame.b + np.sin(pd.factorize(frame.worker)[0])
    frame["y"] = 30 / (1 + np.exp(-eta)) + np.random.default_rng(0).normal(0, 0.3, len(frame))
    dense, demeaned = fit_dense_and_demeaned(monkeypatch, frame, "y ~ b | worker", curve="logistic")
    assert steps
    assert demeaned.predict(frame) == approx(dense.predict(frame), rel=1e-6)


def test_penalty_search_matches_the_dense_solver(monkeypatch, steps):
    options = HUBER | {"l1": [1.0, 0.1, 0.01], "folds": 2}
    dense, demeaned = fit_dense_and_demeaned(monkeypatch, make_panel(), "y ~ a + b | firm", **options)
    assert steps
    assert demeaned.l1 == dense.l1
    assert demeaned.coef == approx(dense.coef, rel=1e-6)


def test_column_that_the_levels_explain_gets_coefficient_zero():
    frame = make_one_way_panel(1200).assign(constant_within=lambda frame: frame.a % 7)
    result = fit(frame, formula="y ~ x + constant_within | a", **HUBER)
    assert result.coef == approx([*fit(frame, formula="y ~ x | a", **HUBER).coef, 0])


@pytest.mark.parametrize("options", [HUBER, {"loss": "quantile", "quantile": 0.8}])
def test_step_count_and_memory_do_not_grow_faster_than_the_levels(steps, options):
    step_counts, peak_bytes = [], []
    for level_count in (1250, 5000):
        frame = make_one_way_panel(level_count)
        steps.clear()
        tracemalloc.start()
        result = fit(frame, formula="y ~ x | a", **options)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        step_counts.append(len(steps))
        assert get_saved_solution(result)["converged"]
        assert result.coef == approx([2], abs=0.05)
    assert 0 < step_counts[1] <= step_counts[0] + 10 <= 50
    assert peak_bytes[1] < 5 * peak_bytes[0]


@pytest.mark.parametrize("loss", ["huber", "mae"])
def test_sgd_uses_demeaned_steps_and_reaches_the_exact_optimum(monkeypatch, loss):
    monkeypatch.setattr("torchreg.training.certificate.solve_newton_cg", None)  # a call would raise TypeError
    solutions = fit(make_one_way_panel(2100), formula="y ~ x | a", loss=loss, solver="both").to_dict()["solutions"]
    assert solutions["sgd"]["converged"]
    assert solutions["sgd"]["objective"] == approx(solutions["exact"]["objective"], rel=1e-5)


def test_small_absorbed_category_beside_many_columns_keeps_dense_steps(monkeypatch, steps):
    frame = make_panel().join(pd.DataFrame(np.random.default_rng(0).standard_normal((500, 12))).add_prefix("x"))
    monkeypatch.setattr("torchreg.solvers.plan.SMALL_GRAM_TERMS", 10)
    result = fit(frame, formula=f"y ~ {' + '.join(frame.filter(like='x'))} | year", **HUBER)
    assert get_saved_solution(result)["converged"]
    assert not steps


@pytest.mark.parametrize("large_level_size", [301, 3001])
def test_large_bimodal_level_reaches_its_median(monkeypatch, steps, large_level_size):
    rng = np.random.default_rng(0)
    modes = np.resize([1, -1], large_level_size) * rng.uniform(1, 1.1, large_level_size)
    levels = np.r_[np.arange(303) % 101, np.full(large_level_size, 101)]
    frame = pd.DataFrame({"x": 0.0, "a": levels, "y": np.r_[rng.standard_normal(303), modes]})
    expected = frame.groupby("a").y.transform("median")
    slope_rows = pd.DataFrame({"x": [1.0, 2, 3], "a": 102, "y": [1.0, 2, 3]})
    monkeypatch.setattr("torchreg.solvers.plan.SMALL_GRAM_TERMS", 10)
    result = fit(pd.concat([frame, slope_rows]), formula="y ~ x | a", loss="mae")
    assert steps
    assert result.predict(frame) == approx(expected.to_numpy(), abs=0.005)


def make_quantile_panel(seed):
    """Return 240 rows in 40 levels of `g`, which explain the column `z`."""
    rng = np.random.default_rng(seed)
    g, h = rng.integers(0, 40, 240), rng.integers(0, 8, 240)
    a, b, _ = rng.normal(size=(3, 240))
    a += np.sin(g)
    y = 2 * a - b + 3 * np.cos(g) + h + rng.standard_t(2, 240)
    return pd.DataFrame({"a": a, "b": b, "z": g % 7, "g": g, "h": h, "y": y})


@pytest.mark.parametrize("seed", [1, 21])
def test_dense_quantile_fit_does_not_stop_on_a_masked_slope(seed):
    frame = make_quantile_panel(seed)
    design = np.c_[frame[["a", "b"]], pd.get_dummies(frame.g)]
    dual = linprog(-frame.y, A_eq=design.T, b_eq=np.zeros(design.shape[1]), bounds=(-0.1, 0.9))
    solution = get_saved_solution(fit(frame, formula="y ~ a + b + z | g", loss="quantile", quantile=0.9))
    assert solution["converged"]
    assert solution["objective"] == approx(-dual.fun / len(frame), rel=1e-6)


def test_quantile_fit_that_follows_outliers_takes_few_steps(monkeypatch, steps):
    monkeypatch.setattr(newton, "MIN_DEMEANED_NEWTON_LEVELS", 0)
    frame = make_quantile_panel(2)
    frame.loc[[1, 70, 71, 100], "y"] = [1e8, -1e8, 1e8, 3e8]
    assert get_saved_solution(fit(frame, formula="y ~ a + b + z | g + h", loss="quantile", quantile=0.9))["converged"]
    assert 0 < len(steps) < 150
