"""Inputs and assertions of the CUDA tests, which import only pytest and the package's dependencies."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
import polars as pl
import simulated_cuda
import torch
from pytest import approx
from scipy import sparse

import torchreg
from torchreg.runtime.devices import CPU

GPU = torch.device("cuda", 0)
TWO_STEP_SGD = {"solver": "sgd", "batch_size": 200}  # per epoch of 400 rows. Each step is slow on the simulator
HUBER = {"loss": "huber", "huber_threshold": 1.0}  # estimating the threshold takes a median regression


def fit(data, target=None, **options):
    defaults = {"validation": 0, "solver": "exact", "accelerator": "cuda", "quiet": True}
    return torchreg.fit(data, target, **defaults | options)


def make_arrays(row_count=400, column_count=4, target_count=None):
    random = np.random.default_rng(0)
    x = random.standard_normal((row_count, column_count))
    x[:, 1:] += 0.7 * x[:, :-1]
    y = x[:, :3] @ random.uniform(-2, 2, (3, target_count or 1))
    y += random.standard_normal(y.shape)
    return x + 3, (y if target_count else y[:, 0]) + 20


def make_shops(row_count=400):
    random = np.random.default_rng(0)
    area = random.uniform(1, 9, row_count)
    staff = random.integers(1, 7, row_count)
    city = random.integers(0, 3, row_count)
    chain = random.integers(0, 25, row_count)
    sales = 5 + 2 * area + staff + city + chain % 4 / 4 + random.standard_normal(row_count)
    return pl.DataFrame(
        {
            "area": area.astype(np.float32),
            "staff": staff,
            "city": np.array(["Oslo", "Lima", "Pune"])[city],
            "chain": [f"c{code}" for code in chain],
            "sales": sales,
        }
    )


def make_sparse_data(row_count, column_count, density):
    x = sparse.csr_array(sparse.random(row_count, column_count, density, random_state=0))
    random = np.random.default_rng(0)
    return x, x[:, :20] @ random.standard_normal(20) + 0.1 * random.standard_normal(row_count)


def make_panel(row_count=4400):
    random = np.random.default_rng(0)
    worker, year = np.arange(row_count) // 4, random.integers(0, 6, row_count)
    age, hours = random.uniform(20, 60, row_count), random.uniform(1, 3, row_count)
    wage = 9 + age / 10 + hours + worker % 5 + year + random.standard_normal(row_count)
    return pl.DataFrame({"worker": worker, "year": year, "age": age, "hours": hours, "wage": wage})


X, Y = make_arrays()
SHOPS, PANEL = make_shops(), make_panel()
SHOPS_WITH_NULLS = SHOPS.with_columns(area=pl.when(pl.int_range(pl.len()) % 9 > 0).then("area"))


def get_saved_solution(result):
    record = result.to_dict()
    return record["solutions"][record["model"]]


def assert_gpu_matches_cpu(data, target=None, rel=1e-7, **options):
    on_gpu, on_cpu = (fit(data, target, accelerator=name, **options) for name in ("cuda", "cpu"))
    assert (on_gpu.to_dict()["device"], on_cpu.to_dict()["device"]) == ("cuda:0", "cpu")
    assert on_gpu.model.weight.device == CPU
    assert on_gpu.coef == approx(on_cpu.coef, rel=rel, abs=rel * np.abs(on_cpu.coef).max())
    assert on_gpu.intercept == approx(on_cpu.intercept, rel=rel, abs=rel)
    return on_gpu, on_cpu


@contextmanager
def count_events():
    before = simulated_cuda.COUNTS.copy()
    counts = Counter()
    yield counts
    counts.update(simulated_cuda.COUNTS - before)
