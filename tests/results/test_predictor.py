"""Predictions for new data."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit, make_linear_data
from pytest import approx
from scipy import sparse

from torchreg import InputError


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(np.random.default_rng(0).random((20, 2)), columns=["a", "b"])
    result = fit(frame, frame.a + 100 * frame.b)
    Path("new.csv").write_text("b,extra,a\n2,x,1\n")
    assert result.predict("new.csv") == approx([201])
    assert result.predict(pd.DataFrame({"b": [2.0], "a": [1.0]})) == approx([201])
    with pytest.raises(InputError, match="no column 'b'"):
        result.predict(frame[["a"]])
    with pytest.raises(InputError, match="3 column"):
        result.predict(np.ones((4, 3)))


@pytest.mark.parametrize("intercept", [True, False])
def test_unseen_levels_get_the_average_effect(capfd, intercept):
    result = fit({"kind": list("aaab"), "y": [1, 1, 1, 5]}, "y", intercept=intercept, quiet=False)
    assert result.predict({"kind": ["b"]}) == approx([5])
    assert result.predict({"kind": ["c", None, "a"]}) == approx([2, 2, 1])
    assert "2 cells in 'kind' lacked a level or held one unseen" in capfd.readouterr().err


def test_missing_values_in_new_data_get_the_training_mean():
    x, y = make_linear_data()
    assert fit(x, y).predict(np.full((1, 5), np.nan)) == approx([y.mean()])


def test_tensor_input_returns_tensor():
    x, y = make_linear_data()
    result = fit(x, y)
    assert torch.equal(result.predict(torch.tensor(x)), torch.tensor(result.predict(x)))


@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_large_and_small_batches_give_equal_predictions(offset, dtype):
    x, y = make_linear_data(20_000, 40)
    result = fit(x[:500] + offset, y[:500])
    x = (x + offset).astype(dtype)
    assert result.predict(x)[-100:] == approx(result.predict(x[-100:]), rel=1e-11, abs=1e-11)


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "dok", "lil"])
def test_every_sparse_format_predicts(sparse_format):
    x = sparse.random_array((30, 3), density=0.5, rng=0)
    y = x @ np.array([1.0, 2.0, 3.0])
    assert fit(x, y).predict(x.asformat(sparse_format)) == approx(y, abs=1e-9)
    assert fit(x.toarray(), y).predict(x.asformat(sparse_format)) == approx(y, abs=1e-9)
