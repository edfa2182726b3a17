"""The screening table of a lasso fit, compared with scikit-learn."""

import numpy as np
import pandas as pd
from helpers import (
    fit,
    get_coefficients,
    make_linear_data,
    standardize_columns,
)
from pytest import approx
from sklearn.feature_selection import f_regression
from sklearn.linear_model import lars_path


def test_screening_table():
    x, y = make_linear_data()
    result = fit(x, y, l1=0.2)
    table = pd.DataFrame(result.to_dict()["screening"]).T
    assert approx(np.array(f_regression(x, y)), rel=1e-8) == table[["f", "p"]].to_numpy().T
    assert table.variance.to_numpy() == approx(x.var(0))
    assert table.lasso_weight.to_numpy() == approx(get_coefficients(result) * x.std(0))
    alphas, _, path = lars_path(standardize_columns(x)[0], y - y.mean(), method="lasso")
    assert table.enters_at.to_numpy() == approx(2 * alphas[(path != 0).argmax(1) - 1], rel=0.02)
