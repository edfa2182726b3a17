"""Batched ADMM against coordinate descent, and the choice between them."""

import numpy as np
import pytest
from pytest import approx

import torchreg
from torchreg.linalg.lasso_batch import BatchLassoSolver
from torchreg.linalg.lasso_kernel import LassoProblem, LassoState, compute_gap_and_objective
from torchreg.objective.penalties import NonNegative
from torchreg.runtime.devices import CPU
from torchreg.solvers.lasso.costs import LassoCosts
from torchreg.solvers.lasso.gram_lasso import GramLasso

TERM_COUNT, TARGET_COUNT = 24, 12
L1S = np.geomspace(3, 0.003, TARGET_COUNT)


def make_equations(kind):
    random = np.random.default_rng(0)
    row_count = 16 if kind.startswith("wide") else 120
    x = random.standard_normal((row_count, TERM_COUNT))
    if kind == "correlated":
        x = x.cumsum(1) + 5 * x[:, :1]
    if kind.endswith("duplicated"):
        x[:, 10], x[:, 11] = x[:, 7], -x[:, 8]
    if kind in ("constant", "duplicated"):
        x[:, [0, 12]] = 0
    if kind.endswith("levels"):
        x[:, 6:10] = np.eye(4)[np.arange(row_count) % 4]
    if kind == "nested-levels":
        x[:, 10] = x[:, 6]
    x = (x - x.mean(0)) / np.where(x.any(0), x.std(0), 1)
    y = x @ random.standard_normal((TERM_COUNT, TARGET_COUNT)) / 4 + random.standard_normal((row_count, TARGET_COUNT))
    y[:, 1] = 0
    y -= y.mean(0)
    return x.T @ x / row_count, y.T @ x / row_count, y.var(0)


def make_penalty(is_mixed):
    factor, positive_mask = np.ones(TERM_COUNT), np.zeros(TERM_COUNT, bool)
    if is_mixed:
        factor[:2], factor[-2:], positive_mask[1:5] = 0, (0.1, 7), True
    return NonNegative(np.ones(1), np.zeros(1), factor, CPU, positive=positive_mask)


def force_method(monkeypatch, uses_batch, max_products=3000):
    monkeypatch.setattr(LassoCosts, "prefers_batch", lambda *_, **__: uses_batch)
    monkeypatch.setattr(LassoCosts, "estimate_product", lambda _, fit_count: fit_count)
    monkeypatch.setattr(LassoCosts, "estimate_coordinate_descent", lambda _, sizes: max_products * sizes.size)


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("kind", ["independent", "correlated", "constant", "wide"])
def test_batch_certifies_the_solutions_of_coordinate_descent(kind, is_mixed, monkeypatch):
    (xx, xy, yy), penalty = make_equations(kind), make_penalty(is_mixed)
    factor, positive_mask = penalty.penalty_factor, penalty.positive_mask
    l2s = np.tile([0, 0, 0.3], 4) * is_mixed
    force_method(monkeypatch, False)
    expected = GramLasso(xx, xy, yy, penalty).solve(L1S, l2s)[0].numpy()
    actual, gaps = BatchLassoSolver(xx, factor, positive_mask).solve(xy, yy, L1S, l2s, lambda _: 3000)
    assert (gaps <= 1e-13 * yy).all()
    assert actual == approx(expected, abs=1e-8)
    assert ((actual == 0) == (np.abs(expected) < 1e-13)).all()
    for target, coef in enumerate(actual):
        gram = xx + np.diag(l2s[target] * factor**2)
        problem = LassoProblem(0 * coef, xy[target], yy[target], factor, positive_mask).to_kernel_types()
        state = LassoState(coef, xy[target] - gram @ coef, L1S[target] * factor / 2)
        assert compute_gap_and_objective(gram.diagonal().copy(), problem, state)[0] == approx(gaps[target], abs=1e-13)


@pytest.mark.parametrize(
    ("kind", "max_products"),
    [
        *((kind, 1000) for kind in ("duplicated", "balanced-levels", "nested-levels", "wide", "wide-duplicated")),
        ("correlated", 100),
    ],
)
def test_coordinate_descent_takes_uncertified_and_non_unique_fits(kind, max_products, monkeypatch):
    equations, penalty, l1s = make_equations(kind), make_penalty(True), np.append(L1S[:-1], 0)
    results = []
    for uses_batch in (False, True):
        force_method(monkeypatch, uses_batch, max_products)
        results.append(GramLasso(*equations, penalty).solve(l1s, 0 * l1s))
    (expected, _), (actual, gaps) = results
    assert actual.numpy() == approx(expected.numpy(), abs=1e-8)
    assert gaps.max() < 1e-11


@pytest.mark.parametrize("uses_batch", [False, True])
def test_path_with_a_grid_per_target_equals_separate_solves(uses_batch, monkeypatch):
    equations, penalty = make_equations("correlated"), make_penalty(True)
    l1s, l2s = np.outer([1, 0.5, 0.1, 1, 0.5], L1S), np.array([0, 0, 0, 0.1, 0.1])
    force_method(monkeypatch, False)
    lasso = GramLasso(*equations, penalty)
    expected = np.vstack([lasso.solve(l1, l2.repeat(TARGET_COUNT))[0] for l1, l2 in zip(l1s, l2s, strict=True)])
    force_method(monkeypatch, uses_batch)
    monkeypatch.setattr("torchreg.solvers.lasso.gram_lasso.MAX_PATH_ELEMENTS", 2 * TERM_COUNT * TARGET_COUNT)
    monkeypatch.setattr(LassoCosts, "batch_elements", 10 * TERM_COUNT)
    assert np.vstack(list(lasso.iter_path(l1s, l2s))) == approx(expected, abs=1e-8)


def test_cpu_prefers_a_batch_only_for_many_well_conditioned_fits_with_large_supports():
    costs = LassoCosts(512, CPU)
    assert costs.prefers_batch(np.full((1, 500), 350))
    assert not costs.prefers_batch(np.full((1, 5), 350))
    assert not costs.prefers_batch(np.full((1, 500), 20))
    assert not costs.prefers_batch(np.full((1, 500), 350), condition=1e4)
    assert not costs.prefers_batch(np.full((100, 1), 350))


def test_many_targets_are_batched_and_match_a_single_fit(monkeypatch):
    random = np.random.default_rng(0)
    x, y = random.standard_normal((100, 10)), random.standard_normal((100, 200))
    options = {"l1": 0.05, "solver": "exact", "validation": 0, "quiet": True}
    expected = torchreg.fit(x, y[:, 7], **options).coef
    monkeypatch.setattr(GramLasso, "_solve_path", count_calls(GramLasso._solve_path, calls := []))
    assert torchreg.fit(x, y, **options).coef[7] == approx(expected, abs=1e-11)
    assert len(calls) < 10  # the pilot fit, and the last few uncertified fits


def count_calls(function, calls):
    return lambda *args: calls.append(args) or function(*args)
