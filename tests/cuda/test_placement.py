"""The choice of a device for the fit, its factorizations and its result."""

import numpy as np
import pytest
import torch
from cuda_cases import GPU, TWO_STEP_SGD, X, Y, assert_gpu_matches_cpu, fit, make_arrays
from pytest import approx

import torchreg
from torchreg.config.options import Options
from torchreg.data.store import RowStore
from torchreg.pipeline.placement import estimate_saved_seconds
from torchreg.runtime.devices import CPU, CUDA_START_SECONDS, choose_device, choose_factorization_device


@pytest.mark.parametrize("index", [0, 1])
def test_auto_uses_the_device_of_gpu_tensors(index, solver):
    if index >= torch.cuda.device_count():
        pytest.skip("needs a second GPU")
    device = torch.device("cuda", index)
    x, y = torch.tensor(X).to(device), torch.tensor(Y).to(device)
    options = TWO_STEP_SGD if solver == "sgd" else {}
    result, expected = fit(x, y, accelerator="auto", **options), fit(X, Y, accelerator="cpu", **options)
    assert result.to_dict()["device"] == str(device)
    assert result.model.weight.device == result.predict(x).device == result.residuals(x, y).device == device
    assert result.model(x).numpy(force=True).ravel() == approx(expected.predict(X), rel=1e-5)


@pytest.mark.parametrize("target_count", [None, 3])
def test_result_methods_accept_gpu_tensors(target_count):
    def compute_outputs(device):
        x, y, weight, cluster = (torch.tensor(array).to(device) for array in arrays)
        result = fit(x, y, weight=weight, cluster=cluster, validation=(x[:99], y[:99]), accelerator="auto")
        result.save(device.type)
        single_target = result["y1"] if target_count else result
        assert "x3" in single_target.summary()
        assert result.encode(x)[0].device == device
        predictions = result.predict(x, interval=0.9), single_target.predict(x), torchreg.load(device.type).predict(x)
        return [single_target.vcov(), *(tensor.numpy(force=True) for tensor in predictions)]

    arrays = *make_arrays(target_count=target_count), np.linspace(1, 2, len(X)), np.arange(len(X)) // 8
    arrays[0][::50, 1] = np.nan
    for actual, expected in zip(compute_outputs(GPU), compute_outputs(CPU), strict=True):
        assert actual == approx(expected, rel=1e-7)


def test_model_is_returned_on_the_input_device():
    x = torch.tensor(X)
    assert fit(x.to(GPU), Y, accelerator="cpu").model.weight.device == GPU
    result = fit(x, Y)
    assert result.predict(x.to(GPU)).device == GPU
    assert result.model(x).numpy(force=True).ravel() == approx(result.predict(X))


def test_each_rank_uses_its_gpu_regardless_of_the_data_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    x = torch.ones(3).to("cuda:1")
    assert [choose_device("auto", rank, x, process_count=2).index for rank in (0, 1)] == [0, 1]


def test_auto_counts_the_startup_of_cuda(simulated_gpu):
    assert [choose_device("auto", saved_seconds=seconds) for seconds in (-0.1, 0.1, 9)] == [CPU, GPU, GPU]
    assert choose_device("auto", saved_seconds=9, process_count=torch.cuda.device_count() + 1) == CPU
    simulated_gpu.is_initialized = False
    assert [choose_device("auto", saved_seconds=seconds) for seconds in (0.1, 9)] == [CPU, GPU]


def test_auto_selects_a_gpu_only_for_large_fits(monkeypatch):
    assert fit(X, Y, accelerator="auto").to_dict()["device"] == "cpu"
    monkeypatch.setattr("torchreg.pipeline.placement.estimate_saved_seconds", lambda *_: 9)
    assert fit(X, Y, accelerator="auto").to_dict()["device"] == "cuda:0"


def test_saved_seconds_follow_the_work_of_the_job(monkeypatch):
    def estimate(row_count, column_count, target_count=1, **options):
        store = RowStore(np.empty((0, column_count)), None, np.empty((0, target_count)), None)
        options = Options.parse({"solver": "exact", "covariance": "none"} | options)
        return estimate_saved_seconds(store, row_count, options)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    assert estimate(500, 10, solver="both", l1="auto") < 0
    assert 0 < estimate(5_000_000, 128) < CUDA_START_SECONDS < estimate(5_000_000, 128, solver="both")
    assert estimate(1_000_000, 50) < 0 < estimate(1_000_000, 50, loss="mae")
    assert estimate(20_000, 1024, 4000, l2=1.0) < CUDA_START_SECONDS < estimate(20_000, 1024, 4000, l2="auto")


def test_unsupported_gpu_raises_input_error(simulated_gpu):
    simulated_gpu.is_supported = False
    assert choose_device("auto", saved_seconds=9) == CPU
    with pytest.raises(torchreg.InputError, match=r'cannot use cuda:0: .*no kernel image.*accelerator="cpu"'):
        fit(X, Y)


def test_only_large_matrices_that_fit_are_factorized_on_gpu():
    assert [choose_factorization_device(size, GPU) for size in (100, 2000, 10**6)] == [CPU, GPU, CPU]
    assert choose_factorization_device(2000, CPU) == CPU


@pytest.mark.parametrize("options", [{"l2": "auto"}, {"l2": 0.1}, {}], ids=str)
def test_factorization_on_gpu(options, monkeypatch):
    def record_devices(factorize):
        def record_and_factorize(matrix, **keywords):
            devices.add(matrix.device)
            return factorize(matrix, **keywords)

        return record_and_factorize

    x, y = make_arrays(column_count=8, target_count=20)
    x = np.column_stack([x, x[:, 0] + x[:, 1]])
    devices = set()
    monkeypatch.setattr("torchreg.runtime.devices.MIN_GPU_MATRIX_SIZE", 5)
    assert_gpu_matches_cpu(x, y, **options)
    for name in ("eigh", "cholesky_ex"):
        monkeypatch.setattr(torch.linalg, name, record_devices(getattr(torch.linalg, name)))
    fit(x, y, **options)
    assert GPU in devices
