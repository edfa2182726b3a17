"""The rules for missing and infinite cells."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit, get_coefficients, get_saved_solution, make_linear_data, write_text
from pytest import approx

from torchreg import InputError

CSV_WITH_MISSING_CELLS = "x,kind,y\n1,a,1\n,a,2\nn/a,b,4\n-200.0,b,3\n5,?,9\n7,null,8\n3,b,NA\n2,b,5\n4,a,2\n"


def test_missing_policies_fill_drop_or_raise():
    result = fit(write_text(CSV_WITH_MISSING_CELLS), "y", na_values="-200", missing="fill")
    marked = pd.DataFrame(
        {"x": [1, None, None, None, 5, 7, 2, 4], "kind": list("aabbzzba"), "y": [1, 2, 4, 3, 9, 8, 5, 2]}
    )
    assert list(result.coefficients) == ["x", "kind[b]", "kind[NA]"]
    assert get_coefficients(result) == approx(get_coefficients(fit(marked, "y", missing="fill")))
    assert (result.to_dict()["filled"], result.to_dict()["rows"]["dropped"]) == ({"x": 3}, 1)
    assert fit("t.csv", "y", na_values="-200", missing="drop").to_dict()["rows"] == {
        "train": 3,
        "validation": 0,
        "dropped": 6,
    }
    with pytest.raises(InputError, match=r"t\.csv, row \d, column .*missing"):
        fit("t.csv", "y", missing="error")


def test_fill_values_and_levels_come_from_the_training_rows():
    frame = pd.DataFrame({"x": [1, np.nan, 3, 5, 1000], "kind": list("aabbc"), "y": [1.0, 2, 4, 3, 0]})
    result = fit(frame, "y", validation=0.2, split="ordered", l2=0.1, refit=False)
    assert list(result.coefficients) == ["x", "kind[a]", "kind[b]"]
    assert result.predict(frame[:4]) == approx(fit(frame[:4], "y", l2=0.1).predict(frame[:4]))
    assert get_saved_solution(result)["validation"]["mse"] == approx(result.predict(frame)[-1] ** 2)


@pytest.mark.parametrize("validation", [0, 0.9])
def test_error_locates_an_infinite_cell_in_an_array(validation):
    x, y = make_linear_data()
    x[151, 2] = -np.inf
    with pytest.raises(InputError, match="row 151, column 'x2'"):
        fit(x, y, validation=validation)
