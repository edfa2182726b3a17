"""Standard errors and results on a GPU: the answers of a CPU, with transfers that do not grow with the rows."""

import copy
import pickle
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl
import pytest
import simulated_cuda
import torch
from cuda_cases import GPU, count_events, fit, make_arrays
from pytest import approx

import torchreg
from torchreg.data import deferred, rows

X, Y = make_arrays(600, 4, 5)
RANDOM = np.random.default_rng(1)
# Clusters with fewer rows than terms, with more, and one with a third of all rows.
CLUSTERS = np.append(np.zeros(200, int), RANDOM.integers(1, 120, 400))
WEIGHTS, TIMES = RANDOM.uniform(0.5, 2, 600), np.where(np.arange(600) % 50, np.arange(600) // 7, np.nan)
DRIFTING = Y[:, 0] + 3 * np.sin(np.arange(600) / 30)
PANEL = pl.DataFrame({"x": X[:, 0], "y": Y[:, 0], "unit": RANDOM.integers(0, 300, 600)})
CASES = {
    "jackknife": (X, Y[:, :2], {"cluster": CLUSTERS, "weight": WEIGHTS}),
    "approximate jackknife": (X, Y[:, 0], {"cluster": np.maximum(np.arange(600), 100)}),
    "two ways": (X, Y, {"cluster": [CLUSTERS, np.arange(600) % 30], "covariance": "cluster"}),
    "cosine": (X, DRIFTING, {"time": TIMES}),
    "driscoll-kraay": (X, DRIFTING, {"time": TIMES, "lags": 3, "validation": 0.2, "refit": False}),
    "nested levels": (PANEL, None, {"formula": "y ~ x | unit", "cluster": PANEL["unit"] // 9, "covariance": "cluster"}),
}
needs_simulator = pytest.mark.skipif(not simulated_cuda.is_installed, reason="counts the simulator's events")


@pytest.mark.parametrize("name", CASES)
def test_covariance_matches_cpu(monkeypatch, name):
    monkeypatch.setitem(rows.BLOCK_BYTES, "cuda", 2**16)
    monkeypatch.setattr("torchreg.inference.clusters.MAX_EXACT_COST", 0)
    monkeypatch.setattr("torchreg.inference.newey_west.MAX_SEGMENT_ELEMENTS", 15)
    data, target, options = CASES[name]
    actual, expected = (fit(data, target, accelerator=device, **options)[-1] for device in ("cuda", "cpu"))
    assert actual.vcov() == approx(expected.vcov(), rel=1e-7)
    assert actual.table()["p"] == approx(expected.table()["p"], rel=1e-5)


@needs_simulator
@pytest.mark.parametrize("options", [{}, {"cluster": 3}, {"cluster": 500}, {"split": "ordered"}, {"lags": 5}], ids=str)
def test_downloads_do_not_grow_with_rows(monkeypatch, options):
    monkeypatch.setitem(rows.BLOCK_BYTES, "cuda", 2**20)
    monkeypatch.setattr("torchreg.inference.clusters.MAX_EXACT_COST", 0)
    monkeypatch.setattr("torchreg.inference.cosine.MAX_BINS", 100)
    events = []
    for row_count in (6000, 18_000):
        x, y = (torch.tensor(array, device=GPU) for array in make_arrays(row_count))
        clusters = {"cluster": np.arange(row_count) % options["cluster"]} if "cluster" in options else {}
        with count_events() as counts:
            fit(x, y, **options | clusters)
        events.append((counts["syncs"], counts["bytes downloaded"]))
    assert events[1][0] <= events[0][0]
    assert events[1][1] <= events[0][1] < 20_000


def test_deferred_samples_are_bounded_and_survive_changed_inputs_and_copying(monkeypatch, tmp_path):
    max_bytes, gpu_bytes_by_call = 4 * (X.nbytes + Y.nbytes), WeakKeyDictionary()
    monkeypatch.setattr(deferred, "MAX_GPU_BYTES", max_bytes)
    monkeypatch.setattr(deferred, "_gpu_bytes_by_call", gpu_bytes_by_call)
    x, y = torch.tensor(X, device=GPU), torch.tensor(Y, device=GPU)
    first, _, last = results = [fit(x, y, l2=0.1) for _ in range(3)]
    assert [result._original_fit.load_samples.is_on_gpu for result in results[::2]] == [True, False]
    assert max_bytes / 2 < sum(gpu_bytes_by_call.values()) <= max_bytes
    x.zero_(), y.zero_()
    new_rows = np.where(np.eye(4), np.nan, X[:4])
    expected = fit(X, Y, l2=0.1, accelerator="cpu").predict(new_rows, interval=0.9)
    loaded = torchreg.load(results[1].save(tmp_path / "run", report=False))
    for result in pickle.loads(pickle.dumps(first)), copy.deepcopy(first), loaded, first, last:
        assert result.predict(new_rows, interval=0.9) == approx(expected, rel=1e-6)
    assert not first._original_fit.load_samples.is_on_gpu
