"""Conversion of Python and pandas columns."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit, get_coefficients, get_saved_solution, make_linear_data
from pytest import approx
from reader_helpers import write_file

from torchreg import InputError

X, Y = make_linear_data(60, 3)


def test_lists_of_mixed_types_keep_their_values():
    result = fit({"a": [np.int64(1), 2.5, np.float32(3.5), 4.9], "y": [1, 2.5, 3.5, 4.9]}, "y")
    assert (get_coefficients(result), result.intercept) == (approx([1]), approx(0, abs=1e-9))
    assert result.predict({"a": [np.True_, 2.5] * 600}) == approx([1, 2.5] * 600)
    with pytest.raises(InputError, match="row 1: this is not a dictionary"):
        result.predict([{"a": 1}, None])


@pytest.mark.parametrize(
    "cells",
    [
        np.float32([0.1, 0.2, 0.3] * 4),
        pd.Categorical(pd.to_datetime(["2020-01-01", "2020-02-01"] * 6)),
        pd.cut(np.arange(12.0), 3),
        *(pd.period_range("2020-01", periods=12, freq=unit) for unit in "YQMWD"),
    ],
)
def test_pandas_dtypes_predict_the_same_from_every_container(cells):
    frame = pd.DataFrame({"x": X[:12, 0], "c": cells, "y": Y[:12]})
    options = {"categorical": "c"} if cells.dtype == np.float32 else {}
    result = fit(frame, "y", **options)
    expected = result.predict(frame)
    assert np.mean((expected - frame.y) ** 2) == approx(get_saved_solution(result)["train"]["mse"])
    for data in (write_file("t.feather", frame.to_feather), frame.to_dict("records"), frame.to_dict("list")):
        assert result.predict(data) == approx(expected)
    assert result.predict(frame.iloc[5]) == approx(expected[5:6])
    assert get_coefficients(fit("t.feather", "y", **options)) == approx(get_coefficients(result))
