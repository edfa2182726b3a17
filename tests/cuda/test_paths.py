"""A search keeps its errors on the device, and factorizes each fold once however the targets are batched."""

import numpy as np
import pytest
from cuda_cases import assert_gpu_matches_cpu, fit, make_arrays
from pytest import approx

from torchreg.linalg import factorization

PENALTIES = [10, 1, 0.1, 0.01]


@pytest.mark.parametrize("options", [{"l2": "auto", "rule": "one-se"}, {"l1": "auto"}], ids=str)
def test_each_target_gets_the_same_penalties_and_scores_as_on_a_cpu(options):
    x, y = make_arrays(60, 4, 3)
    on_gpu, on_cpu = assert_gpu_matches_cpu(x, y * [1, 1e3, 1e-2], folds=2, **options)
    assert on_gpu.to_dict()["search"] == approx_tree(on_cpu.to_dict()["search"])


def approx_tree(value):
    return {key: approx_tree(item) for key, item in value.items()} if isinstance(value, dict) else approx(value)


@pytest.mark.parametrize("shape", [(60, 4), (20, 120)], ids=["primal", "dual"])
def test_target_batches_share_one_eigendecomposition_per_fold(monkeypatch, shape):
    x, y = make_arrays(*shape, 5)
    y += np.random.default_rng(1).standard_normal(y.shape) * np.arange(5) ** 2
    expected = fit(x, y, l2=PENALTIES, folds=2, accelerator="cpu")
    sizes, eigh = [], factorization.eigh
    monkeypatch.setattr(factorization, "eigh", lambda matrix: sizes.append(len(matrix)) or eigh(matrix))
    monkeypatch.setattr("torchreg.selection.search.split_targets", lambda *_: [slice(0, 2), slice(2, 4), slice(4, 5)])
    actual = fit(x, y, l2=PENALTIES, folds=2)
    assert actual.coef == approx(expected.coef)
    assert len(sizes) == 3  # two folds and the final solve
