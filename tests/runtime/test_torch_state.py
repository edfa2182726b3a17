"""Results do not depend on torch's default device and dtype, autocast or grad mode, and those are preserved."""

from contextlib import contextmanager

import pytest
import torch
from helpers import fit, make_houses, make_linear_data
from pytest import approx
from torch.utils.data import DataLoader, IterableDataset

import torchreg


@contextmanager
def use_unusual_state():
    torch.set_default_device("meta")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"), torch.inference_mode():
            yield
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)


def get_state():
    modes = torch.is_autocast_enabled("cpu"), torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return torch.get_default_dtype(), modes


def compute_results(directory):
    frame = make_houses()
    result = fit(frame, formula="price ~ I(area/3) * city + log(rooms)")
    loaded = torchreg.load(result.save(directory, report=False))
    model, inputs = loaded.model, loaded.encode(frame)
    assert not any(tensor.is_inference() for tensor in (*model.parameters(), *model.buffers()))
    x, y = make_linear_data()
    return [
        model(*inputs).numpy(force=True),
        loaded.predict(frame.assign(area=float("nan")), interval=0.9),
        result.table()["std_error"],
        fit(x, y, solver="sgd").coef,
        fit(x, y, l2="auto").to_linear(torch.float64).weight.numpy(force=True),
        torchreg.lasso_path(x, y, points=2)[1],
        torchreg.Regressor(degree=2).fit(x, y).predict(x),
    ]


def test_results_are_independent_of_the_state():
    with use_unusual_state():
        state = get_state()
        results = compute_results("actual")
        assert (get_state(), torch.get_default_device().type) == (state, "meta")
    for actual, expected in zip(results, compute_results("expected"), strict=True):
        assert actual == approx(expected, rel=1e-10)


@pytest.mark.parametrize("uses_loader", [False, True])
def test_batches_are_produced_in_the_callers_state(uses_loader):
    x, y = map(torch.tensor, make_linear_data())
    states = []

    class Batches(IterableDataset):
        def __iter__(self):
            states.append(get_state())
            yield x, y

    with use_unusual_state():
        fit(DataLoader(Batches(), batch_size=None) if uses_loader else iter(Batches()))
        assert states == [get_state()]
