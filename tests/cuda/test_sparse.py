"""Sums by group, sparse products and the system of demeaned levels on a GPU, against NumPy and the CPU."""

import numpy as np
import polars as pl
import pytest
import torch
from cuda_cases import GPU, HUBER, count_events, fit, make_sparse_data
from pytest import approx

from torchreg.data.blocks import take_rows
from torchreg.linalg.group_sums import sum_by_group

THREE_CATEGORIES = "y ~ x + C(shift) | worker + firm + year"


def make_workers(mobility, row_count=600):
    """Each worker has four rows, among `mobility` adjacent firms. Even and odd workers share no firm."""
    random = np.random.default_rng(0)
    worker = np.arange(row_count) // 4
    firm = (worker // 8 + random.integers(mobility, size=row_count)) % 20 * 2 + worker % 2
    year, shift = random.integers(12, size=row_count), random.integers(2, size=row_count)
    x, weight = random.standard_normal(row_count) + np.sin(firm), random.integers(1, 4, row_count)
    y = x + np.cos(worker) + firm % 3 + shift + random.standard_normal(row_count)
    return pl.DataFrame({"worker": worker, "firm": firm, "year": year, "shift": shift, "x": x, "w": weight, "y": y})


@pytest.mark.parametrize(("row_count", "group_count"), [(0, 3), (50, 1), (5000, 3), (5000, 9000)])
def test_sum_by_group_matches_bincount_without_synchronizing(row_count, group_count):
    random = np.random.default_rng(0)
    values, codes = random.standard_normal((2, row_count)), (random.zipf(2, row_count) - 1) % group_count
    arguments = torch.tensor(values).to(GPU), torch.tensor(codes).to(GPU), group_count
    with count_events() as counts:
        actual = sum_by_group(*arguments)
    assert not counts["syncs"]
    assert actual.cpu().numpy() == approx(np.array([np.bincount(codes, row, group_count) for row in values]))
    assert torch.equal(actual, sum_by_group(*arguments))


@pytest.mark.parametrize("workspace_elements", [2**25, 2**13])
def test_sparse_products_and_gradient_match_dense(monkeypatch, workspace_elements):
    monkeypatch.setattr("torchreg.linalg.sparse_matrix.MAX_WORKSPACE_ELEMENTS", workspace_elements)
    x, _ = make_sparse_data(3000, 20, 0.08)  # some rows are empty
    matrix, dense = take_rows(x, slice(None), GPU), x.toarray()
    coef = torch.tensor(dense[:60].T @ dense[:60, :3]).to(GPU).requires_grad_()
    product = matrix.multiply(coef)
    (product.square().sum() / 2).backward()
    expected = dense @ coef.numpy(force=True)
    np.testing.assert_allclose(product.numpy(force=True), expected)
    np.testing.assert_allclose(coef.grad.cpu(), dense.T @ expected)
    np.testing.assert_allclose(matrix.compute_cross_product(matrix).cpu(), dense.T @ dense)


def test_repeated_selection_of_sparse_rows_does_not_synchronize():
    x, _ = make_sparse_data(60, 20, 0.1)
    matrix, indices = take_rows(x, slice(None), GPU), torch.arange(0, 60, 2, device=GPU)
    for expected_sync_count in (2, 0):
        with count_events() as counts:
            blocks = [matrix.take_rows(indices[start : start + 15]) for start in (0, 15)]
        assert counts["syncs"] <= expected_sync_count
        assert np.array_equal(torch.cat([block.toarray() for block in blocks]).cpu(), x.toarray()[::2])


@pytest.mark.parametrize(
    ("mobility", "limits", "options"),
    [
        (3, {}, {"formula": THREE_CATEGORIES, "weight": "w", "cluster": "worker"}),
        (20, {"level_system.MAX_FACTORIZED_LEVELS": 0}, {"l2": 0.1}),
        (2, {"level_system.MAX_FACTORIZED_LEVELS": 0, "level_system.MAX_GPU_TRIAL_RATE": 0}, {}),
        (3, {"level_sums.GPU_BYTES_PER_PAIR": 2**40}, {}),
        (3, {}, HUBER | {"huber_threshold": 2.0, "covariance": "none"}),
    ],
    ids=["factorized", "well mixed", "banded preconditioner", "levels on the host", "newton"],
)
def test_absorbed_categories_match_cpu(monkeypatch, mobility, limits, options):
    for name, value in limits.items():
        monkeypatch.setattr(f"torchreg.solvers.fixed_effects.{name}", value)
    frame, options = make_workers(mobility), {"formula": "y ~ x | worker + firm"} | options
    on_gpu, on_cpu = (fit(frame, accelerator=name, **options) for name in ("cuda", "cpu"))
    assert on_gpu.predict(frame) == approx(on_cpu.predict(frame), abs=1e-6)
    if inference := on_cpu.to_dict()["inference"]:
        assert on_gpu.to_dict()["inference"]["terms"]["x"] == approx(inference["terms"]["x"], rel=1e-6)
