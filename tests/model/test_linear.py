"""`LinearModel` with unusual inputs, and after further training."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit, get_coefficients, make_houses, make_linear_data
from lightning.pytorch.loggers import CSVLogger
from pytest import approx

import torchreg
from torchreg import InputError


def test_bool_and_bfloat16_inputs():
    flags = np.random.default_rng(0).random((300_000, 4)) < 0.5
    assert get_coefficients(fit(flags, flags @ [1.0, 2, 3, 4])) == approx([1, 2, 3, 4])
    x, y = (torch.tensor(values).bfloat16() for values in make_linear_data())
    expected = get_coefficients(fit(x.double(), y.double()))
    result = fit(x, y, solver="both", log_dir="logs", loggers=CSVLogger("csv"))
    assert get_coefficients(result) == approx(expected)
    assert torchreg.Regressor().fit(x, y).coef_ == approx(expected)


@pytest.mark.parametrize("formula", ["price ~ log(area) + rooms + city", "price ~ area * city + rooms"])
def test_buffer_names_are_the_state_dict_keys(formula):
    frame = make_houses()
    frame.loc[::9, "area"] = np.nan
    result = fit(frame, formula=formula)
    model, inputs = result.model, result.encode(frame)
    state = model.state_dict()
    assert state.keys() <= dict(model.named_parameters()).keys() | dict(model.named_buffers()).keys()
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(duplicate(*inputs), model(*inputs))
        for buffer in duplicate.state_dict().values():
            buffer.zero_()
        assert torch.equal(torch.func.functional_call(duplicate, state, inputs), model(*inputs))


def test_coefficients_follow_a_fine_tuned_model():
    frame = make_houses().drop(columns="sold")
    result = fit(frame, "price")
    optimizer = torch.optim.SGD(result.model.parameters(), lr=0.1)
    (result.model(*result.encode(frame)) - torch.tensor(frame.area.to_numpy())).square().mean().backward()
    optimizer.step()
    design = frame.assign(**{f"city[{city}]": frame.city == city for city in set(frame.city)})[result.terms]
    expected = design.to_numpy(float) @ get_coefficients(result) + result.intercept
    assert result.predict(frame) == approx(expected)
    assert abs(expected - fit(frame, "price").predict(frame)).min() > 1
    assert torchreg.load(result.save("run", report=False)).table()["estimate"][1:] == approx(get_coefficients(result))


@pytest.mark.parametrize("column", ["x0", "y"])
def test_values_whose_squares_underflow_raise_input_error(column):
    x, y = make_linear_data()
    x[:, 0] *= 1e-170 if column == "x0" else 1
    with pytest.raises(InputError, match=f"'{column}' has values too small"):
        fit(x, y * (1e-170 if column == "y" else 1))


@pytest.mark.parametrize("targets", [None, 2])
def test_model_of_complete_rows_is_one_matrix_product(targets):
    x = torch.randn(100, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 3
    expected = x.sum(1) if targets is None else x[:, :2] - 1
    result = fit(x, expected)
    x[0, 0] = expected[0] = torch.nan
    assert result.predict(x).isfinite().all()
    model = torchreg.load(result.save("run", report=False)).model
    assert f"inputs=12, terms=12, targets={targets or 1}" in repr(model)
    assert max(tensor.numel() for tensor in model.state_dict().values()) == 12 * (targets or 1)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    (x_node,) = (node for node in program.graph.nodes if node.name == "x")
    assert [node.name for node in x_node.users] == ["addmv" if targets is None else "linear"]
    assert len(program.graph.nodes) <= 12
    for function in (model, program.module(), torch.vmap(model), torch.compile(model, fullgraph=True, backend="eager")):
        torch.testing.assert_close(function(x), expected, equal_nan=True)
    torch.testing.assert_close(model.float()(x.float()), expected.float(), equal_nan=True)


@pytest.mark.parametrize(("offset", "dtype", "tolerance"), [(1e15, torch.float64, 1e-11), (1e6, torch.float32, 1e-4)])
def test_large_offset_costs_no_precision(offset, dtype, tolerance):
    steps = torch.arange(101, dtype=torch.float64)
    fitted_model = fit(offset + steps[:, None], 0.3 * steps, validation=0).model
    model = torchreg.LinearModel(1).standardize(steps[:, None])
    model.load_state_dict(fitted_model.state_dict(), strict=False)
    assert (model.to(dtype)((offset + steps[:, None]).to(dtype)) - 0.3 * steps).abs().max() < tolerance


def test_vmap_imputes_and_regresses_unseen_levels():
    random = np.random.default_rng(0)
    cities = random.integers(20, size=400)
    frame = pd.DataFrame({"a": random.random(400), "b": random.random(400), "city": cities, "region": cities // 5})
    frame["y"] = frame.a + frame.region + 0.1 * random.standard_normal(400)
    frame.loc[::9, "a"] = np.nan
    result = fit(frame, "y", categorical=["city", "region"], missing="fill")
    new_rows = frame[:4].assign(city=99)
    assert torch.vmap(result.model)(*result.encode(new_rows)).numpy(force=True) == approx(result.predict(new_rows))
