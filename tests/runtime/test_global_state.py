"""A fit preserves the caller's files, random state, thread limits and signal handlers."""

import random
import signal
from pathlib import Path

import pytest
import torch
from forked_processes import ForkedScript
from helpers import fit, make_linear_data
from lightning import Callback
from pytest import approx
from torch.utils.data import DataLoader, IterableDataset

from torchreg import InputError


@pytest.mark.parametrize("name", ["model.safetensors", "report.html", "result.json", "coefficients.csv"])
def test_save_overwrites_no_file(name):
    Path(name).write_text("user content")
    with pytest.raises(InputError, match=f"already holds a {name}"):
        fit(*make_linear_data()).save(".")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: "user content"}


def test_fit_does_not_reseed_a_random_loader(solver):
    class RandomDataset(IterableDataset):
        def __iter__(self):
            return ((torch.tensor([random.random()]), random.random()) for _ in range(20))

    assert len({fit(DataLoader(RandomDataset(), batch_size=5), solver=solver).intercept for _ in range(3)}) == 3


def test_concurrent_and_forked_fits():
    script = """
import multiprocessing, warnings
from concurrent.futures import ThreadPoolExecutor
import numpy as np, threadpoolctl, torch, torchreg

torch.set_num_threads(2)
threadpoolctl.threadpool_limits(2)
x = np.random.default_rng(0).random((150_000, 20))
def fit_array(_):
    result = torchreg.fit(x, 2 * x[:, 0] + x[:, 1] ** 2, solver="exact", quiet=True)
    return round(result.predict(x)[0], 9)
def fit_table(_):
    return torchreg.fit({"a": list("abab"), "y": [1, 2, 1, 3]}, "y", solver="exact", validation=0).intercept
def get_state():
    thread_counts = [library["num_threads"] for library in threadpoolctl.threadpool_info()]
    return thread_counts, torch.get_num_threads(), warnings.filters[:]

expected = fit_array(0)
import polars
with multiprocessing.get_context("fork").Pool(1) as pool:  # polars has no threads yet
    assert pool.map(fit_table, [0]) == [fit_table(0)]
before = get_state()
with ThreadPoolExecutor(4) as pool:
    assert set(pool.map(fit_array, range(12))) == {expected}
assert get_state() == before
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map(fit_array, [0]) == [expected]
    try:
        pool.map(fit_table, [0])
    except torchreg.TrainingError as error:
        print(error)
"""
    status, stdout, stderr = ForkedScript(script, OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="2").wait()
    assert status == 0, stderr
    assert "spawn" in stdout


def test_interrupt_during_lightning_setup_restores_signal_handlers():
    class Interrupt(Callback):
        def setup(self, *_, **__):
            raise KeyboardInterrupt

    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(KeyboardInterrupt):
        fit(*make_linear_data(), solver="sgd", callbacks=[Interrupt()])
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before


def test_lasso_needs_no_writable_cache_directory():
    script = """
import numba.core.caching as caching, sys, torchreg
assert "torchreg.linalg.lasso_kernel" not in sys.modules
caching.CacheImpl._locator_classes.clear()  # simulates a machine with no writable directory
print(torchreg.fit([-1, 1], [-2, 2], l1=1, solver="exact", validation=0, quiet=True).coef[0])
"""
    _, stdout, stderr = ForkedScript(script, NUMBA_OPT="0").wait()  # compiles faster
    assert (stderr, float(stdout)) == ("", approx(1.5))
