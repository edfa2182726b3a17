"""Launches, synchronizations and transfers of the benchmark cases stay within budgets at two sizes ten times apart."""

import numpy as np
import pytest
import torch
from cuda_cases import count_events

from benchmarks.gpu_cases import MODELED_CASES

SCALES = 0.001, 0.01
# The most launches, synchronizations, and kilobytes moved besides the input's upload and the coefficients' download.
# Small inputs take more steps of SGD and of Newton's method, and a panel's levels grow with its rows.
BUDGETS = {
    "ridge": [(150, 25, 70), (150, 25, 70)],
    "ridge-validation": [(350, 50, 100), (350, 50, 100)],
    "lasso-auto": [(300, 45, 1000), (300, 45, 1000)],
    "sgd": [(2200, 100, 280), (1300, 80, 280)],
    "defaults": [(5800, 300, 1250), (1900, 175, 1250)],
    "least-squares": [(160, 30, 150), (160, 30, 150)],
    "many-ridges": [(1000, 70, 170), (1000, 70, 1300)],  # fewer than 128 terms are factorized on the host
    "dual-ridges": [(1150, 75, 400), (1150, 75, 400)],
    "many-lassos": [(160, 28, 20), (160, 28, 110)],
    "wide-lasso": [(480, 70, 8000), (480, 70, 8000)],
    "median": [(4500, 240, 1700), (2300, 150, 1200)],
    "absorbed": [(480, 110, 230), (480, 110, 1700)],
    "absorbed-jackknife": [(540, 115, 230), (540, 115, 1700)],
    "sparse-ridge": [(210, 32, 100), (210, 32, 2300)],
}


def count_input_bytes(data):
    if isinstance(data, torch.Tensor):
        return 0 if data.is_cuda else data.nbytes
    if hasattr(data, "nnz"):
        return data.data.nbytes + data.indices.nbytes + data.indptr.nbytes
    return data.nbytes if isinstance(data, np.ndarray) else data.estimated_size()  # of a frame


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("name", MODELED_CASES)
def test_case_is_correct_and_within_budget(name, scale, simulated_gpu, monkeypatch):
    monkeypatch.setattr("torchreg.training.callbacks.history.monotonic", lambda: 0.0)  # logs download once a second
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    case = MODELED_CASES[name]
    arguments = case.make_input(scale)
    with count_events() as counts:
        result = case.fit(*arguments)
    assert case.compute_violation(result, *arguments) <= case.max_violation
    necessary_bytes = sum(map(count_input_bytes, arguments)) + result.coef.nbytes
    extra_kilobytes = (counts["bytes uploaded"] + counts["bytes downloaded"] - necessary_bytes) // 1000
    actual = counts["launches"], counts["syncs"], extra_kilobytes
    assert np.less_equal(actual, BUDGETS[name][SCALES.index(scale)]).all(), actual
