"""Device selection and memory checks. These tests need no GPU."""

from pathlib import Path

import pytest
import torch
from helpers import fit, make_linear_data

import torchreg
from torchreg.runtime.devices import CPU, choose_device, convert_gpu_memory_errors


def test_auto_never_selects_mps(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto", saved_seconds=100) == CPU


@pytest.mark.parametrize("devices", [1, 2])
def test_missing_gpus_raise_input_error(monkeypatch, devices):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: devices - 1)
    with pytest.raises(torchreg.InputError, match=f"needs {devices} CUDA device.* finds {devices - 1}"):
        fit(*make_linear_data(), accelerator="cuda", devices=devices)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "ran out of"),
        (RuntimeError("CUDA error: out of memory"), "ran out of"),
        (RuntimeError("something else"), "something else"),
    ],
)
def test_cuda_out_of_memory_raises_input_error(error, message):
    with pytest.raises((torchreg.InputError, RuntimeError), match=message), convert_gpu_memory_errors():
        raise error


@pytest.mark.parametrize("limited_cgroup", ["", "job", "job/step"])
@pytest.mark.parametrize("version", [1, 2])
def test_memory_limit_on_the_cgroup_or_an_ancestor_is_respected(monkeypatch, tmp_path, version, limited_cgroup):
    membership, controller, names, cache_key, no_limit = {
        1: ("5:cpu:/other\n4:memory:", "memory", ["limit_in_bytes", "usage_in_bytes"], "total_inactive_file", 2**63),
        2: ("0::", "", ["max", "current"], "inactive_file", "max"),
    }[version]
    for cgroup in ("", "job", "job/step", "other"):
        (directory := tmp_path / controller / cgroup).mkdir(exist_ok=True)
        limit = {limited_cgroup: 10**9, "other": 0}.get(cgroup, no_limit)
        for name, content in zip([*names, "stat"], [limit, 9 * 10**8, f"{cache_key} {10**8}"], strict=True):
            (directory / f"memory.{name}").write_text(f"{content}\n")
    Path("cgroup").write_text(f"{membership}/job/step/unmounted\n")
    monkeypatch.setattr("torchreg.runtime.devices.CGROUP_MEMBERSHIP_FILE", Path("cgroup"))
    monkeypatch.setattr("torchreg.runtime.devices.CGROUP_ROOT", tmp_path)
    with pytest.raises(torchreg.InputError, match=r"needs about .* GB of memory, and 0\.2 GB is free"):
        fit(*make_linear_data(row_count=3000, column_count=60), degree=2)
