"""Moments and their combinations against NumPy's covariances."""

import numpy as np
import pytest
import torch
from pytest import approx
from torch.overrides import TorchFunctionMode

from torchreg.model.design import Design
from torchreg.objective.gram import compute_column_sums, compute_cross_products
from torchreg.objective.moments import Moments

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((60, 4)) + 3
Y = RANDOM.standard_normal((60, 12)) - 2
WEIGHT = RANDOM.uniform(0.5, 2, 60)


def make_moments(is_full, rows=slice(None), x=X, y=Y):
    x_shift, y_shift = torch.tensor(x[0]), torch.tensor(y[0])
    compute_sums = compute_cross_products if is_full else compute_column_sums
    sums = compute_sums(
        Design(torch.tensor(x[rows])), x_shift, torch.tensor(y[rows] - y[0]).T, torch.tensor(WEIGHT[rows])
    )
    return Moments.from_sums(sums, x_shift, y_shift)


def assert_moments_match(moments, x, y):
    covariance = np.cov(np.c_[x, y].T, aweights=WEIGHT, bias=True)
    term_count = x.shape[1]
    assert moments.weight == approx(WEIGHT.sum())
    assert moments.x_mean.numpy() == approx(np.average(x, 0, WEIGHT))
    assert moments.y_mean.numpy() == approx(np.average(y, 0, WEIGHT))
    assert torch.cat([moments.x_variance, moments.y_variance]).numpy() == approx(covariance.diagonal())
    if moments.is_full:
        assert np.r_[moments.arrays.xx, moments.arrays.xy] == approx(covariance[:, :term_count])


@pytest.mark.parametrize("is_full", [True, False])
def test_merged_parts_match_all_rows(is_full):
    parts = [make_moments(is_full, rows) for rows in (slice(10), slice(10, 45), slice(45, None))]
    assert_moments_match(Moments.merge(parts), X, Y)


@pytest.mark.parametrize("is_full", [True, False])
def test_selection_and_concatenation_match_selected_columns(is_full):
    moments = make_moments(is_full)
    assert_moments_match(moments.subset(np.array([0, 3])), X[:, [0, 3]], Y)
    assert_moments_match(moments.select_targets(slice(2, 5)), X, Y[:, 2:5])
    assert_moments_match(Moments.cat([make_moments(is_full, y=Y[:, :3]), make_moments(is_full, y=Y[:, 3:])]), X, Y)


def test_merging_and_scaling_on_a_cpu_run_no_torch_operation():
    """A search does both once per fold and model, where torch's dispatch cost would dominate a small fit."""
    parts = [make_moments(True, slice(30)), make_moments(True, slice(30, None))]
    calls = []

    class CallRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **(kwargs or {}))

    with CallRecorder():
        Moments.merge(parts).subset(np.array([0, 3])).compute_scaler(intercept=True)
    assert calls == []
