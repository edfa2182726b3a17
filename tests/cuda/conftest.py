"""The tests in this directory use a real GPU if there is one, and otherwise run in a process with the simulator."""

from pathlib import Path

import pytest

CUDA_TEST_DIRECTORY = Path(__file__).parent


@pytest.fixture
def simulated_gpu(monkeypatch):
    import simulated_cuda

    if not simulated_cuda.is_installed:
        pytest.skip("needs the simulator's counters and limits")
    monkeypatch.setattr(simulated_cuda, "GPU_STATE", simulated_cuda.GpuState())
    return simulated_cuda.GPU_STATE


@pytest.fixture
def small_upload_chunks(monkeypatch):
    monkeypatch.setattr("torchreg.runtime.transfer.CHUNK_BYTES", 2**12)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    import torch
    from simulator_session import run_on_simulator

    if not item.path.is_relative_to(CUDA_TEST_DIRECTORY) or torch.cuda.is_available():
        return None
    run_on_simulator(item, nextitem)
    return True
