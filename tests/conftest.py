"""Shared fixtures. Torch is imported lazily, because pytest-xdist loads this file before it starts its workers."""

import gc
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from threadpoolctl import threadpool_limits

from torchreg import predict, train


def pytest_configure():
    gc.set_threshold(200_000)  # the imported libraries hold a million objects, which each full collection traverses
    if os.environ.get("PYTEST_XDIST_WORKER"):  # the workers already use all cores
        os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
        threadpool_limits(1)  # for libraries that were loaded before the variables were set


@pytest.fixture(autouse=True)
def _change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _fork_workers(monkeypatch):
    from forked_processes import start_forked_worker

    monkeypatch.setattr("torchreg.runtime.launcher._start_worker", start_forked_worker)


@pytest.fixture
def reference():
    """The directory of public data sets with certified or published results."""
    if not (directory := os.environ.get("TORCHREG_REFERENCE_DATA")):
        pytest.skip("TORCHREG_REFERENCE_DATA is not set")
    return Path(directory)


@pytest.fixture(params=["exact", "sgd"])
def solver(request):
    return request.param


@pytest.fixture
def small_blocks(monkeypatch):
    """Make small data take the code paths of large data: many chunks, a cache on disk and many blocks."""
    monkeypatch.setattr("torchreg.io.readers.text.CHUNK_BYTES", 3000)
    monkeypatch.setattr("torchreg.io.readers.parquet.BATCH_CELLS", 500)
    monkeypatch.setattr("torchreg.data.storage.SPOOL_MEMORY", 1000)
    monkeypatch.setattr("torchreg.data.storage.MAX_MAPPED_BYTES", 2000)
    monkeypatch.setattr("torchreg.data.rows.CACHE_BYTES", 0)
    monkeypatch.setattr("torchreg.data.rows.BLOCK_BYTES", {"cpu": 2**13, "cuda": 2**13})


@pytest.fixture
def cli(capfd):
    """Run a command in this process."""

    def run_command(command, *arguments):
        capfd.readouterr()
        status = {"train": train, "predict": predict}[command].main(list(map(str, arguments)))
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, json=lambda: json.loads(out))

    return run_command
