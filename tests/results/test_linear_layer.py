"""`Result.to_linear`."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit
from pytest import approx
from scipy import sparse

import torchreg
from torchreg import InputError

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(1, 5, (200, 3))
Y = X @ RANDOM.standard_normal((3, 2)) + [3, 4] + 0.1 * RANDOM.standard_normal((200, 2))
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "g": ["u", "v"] * 100, "y": Y[:, 0]})


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("target_count", [1, 2])
def test_layer_of_a_loaded_run_holds_the_least_squares_solution(convert, target_count):
    expected = np.linalg.lstsq(np.column_stack([X, np.ones(len(X))]), Y[:, :target_count])[0]
    result = torchreg.load(fit(convert(X), Y[:, :target_count], validation=0).save("run", report=False))
    random_state = torch.get_rng_state()
    layer = result.to_linear(torch.float64)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert type(layer) is torch.nn.Linear
    assert layer.weight.numpy(force=True) == approx(expected[:3].T)
    assert layer.bias.numpy(force=True) == approx(expected[3])
    result.to_linear()(torch.ones(1, 3)).sum().backward()
    assert result.model.weight.grad is None


@pytest.mark.parametrize("terms", ["c + a", "I((a - 2*b)/10 + 7) + c + b", "0 + a + b", "0 + I(a + 1)"])
def test_layer_of_a_linear_formula_matches_predict(terms):
    result = fit(FRAME, formula=f"y ~ {terms}")
    layer = result.to_linear()
    assert layer(result.encode(FRAME)[0].float()).numpy(force=True)[:, 0] == approx(result.predict(FRAME), abs=1e-5)
    assert (layer.bias is None) == (terms == "0 + a + b")


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"formula": "y ~ a + log(b)"}, "'log(b)'"),
        ({"formula": "y ~ a * b"}, "'a*b'"),
        ({"formula": "y ~ a + I(a/b)"}, "'a/b'"),
        ({"formula": "y ~ a + bs(b, df=4)"}, "'bs(b, df=4)[0]'"),
        ({"formula": "y ~ a | g"}, "'g[u]'"),
        ({"target": "y"}, "'g[u]'"),
        ({"target": "y", "degree": 2}, "'a^2'"),
        ({"target": "y", "curve": "logarithmic"}, "'log(a)'"),
        ({"target": "y", "features": ["a"], "curve": "exponential"}, "exponential"),
    ],
)
def test_error_names_the_nonlinear_term(options, name):
    with pytest.raises(InputError, match=re.escape(name)):
        torchreg.fit(FRAME, solver="exact", quiet=True, **options).to_linear()


@pytest.mark.parametrize("terms", ["a + start", "a + I(end - start)"])
def test_float32_is_not_the_default_for_a_timestamp(terms, capsys):
    frame = FRAME.assign(start=1.7e9 + 60 * FRAME.b, end=1.7e9 + 60 * FRAME.c)
    result = torchreg.fit(frame, formula=f"y ~ {terms}", solver="exact")
    with pytest.raises(InputError, match=r"'(start|end)' has too large an offset.*torch.float64"):
        result.to_linear()
    prediction = result.to_linear(torch.float64)(*result.encode(frame))
    assert prediction.numpy(force=True)[:, 0] == approx(result.predict(frame), abs=1e-6)
    capsys.readouterr()
    assert result.to_linear(torch.float32).weight.dtype == torch.float32
    assert "offset" in capsys.readouterr().err
