"""The lasso with absorbed categories, compared with scikit-learn on demeaned data."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit, get_saved_solution
from panel_data import make_panel
from pytest import approx
from sklearn.linear_model import Lasso, LinearRegression


@pytest.mark.parametrize("options", [{"l1": 0.1}, {"l1": 2.5}, {"l1": "auto", "folds": 3}, {"positive": True}])
def test_lasso_with_many_absorbed_levels(options):
    frame = make_panel(row_count=6000, worker_count=1500).assign(born=lambda f: pd.factorize(f.worker)[0] % 7)
    result = fit(frame, formula="y ~ a + b + born | worker", **options)
    columns = frame[["a", "b", "y"]]
    within, scale = columns - columns.groupby(frame.worker).transform("mean"), frame[["a", "b"]].std(ddof=0)
    reference_fit = Lasso(result.l1 / 2, tol=1e-12) if result.l1 else LinearRegression(positive=True)
    reference_fit.fit(within[["a", "b"]] / scale, within.y)
    assert result.coef == approx([*reference_fit.coef_ / scale, 0], abs=1e-7)
    assert result.residuals(frame) == approx(within.y - reference_fit.predict(within[["a", "b"]] / scale), abs=1e-6)
    assert get_saved_solution(result)["converged"]


def test_held_out_error_of_a_small_lasso_equals_that_of_separate_fits():
    """Some held-out workers are missing from a fold's training rows."""
    frame = make_panel(row_count=300, worker_count=100).assign(shift=np.arange(300) % 7)
    folds, options = np.arange(300) // 100, {"formula": "y ~ a + b | worker + shift", "standardize": False}
    errors = [fit(frame[folds != fold], l1=0.1, **options).residuals(frame[folds == fold]) for fold in range(3)]
    result = fit(frame, l1=[0.1], fold_id=folds, **options)
    assert result.cv_scores["mse"] == approx(np.mean(np.square(errors)), rel=1e-8)
