"""`Regressor` inside scikit-learn."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import fit, get_coefficients, make_houses, make_linear_data
from pytest import approx
from sklearn import clone, preprocessing
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import torchreg


@parametrize_with_checks([torchreg.Regressor()])
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_estimator_works_in_pipeline_and_grid_search():
    x, y = make_linear_data(row_count=100)
    regressor = torchreg.Regressor(l2=0.1)
    reference = make_pipeline(preprocessing.StandardScaler(), Ridge(alpha=80 * 0.1))
    assert cross_val_score(regressor, x, y) == approx(cross_val_score(reference, x, y))
    search = GridSearchCV(make_pipeline(preprocessing.MinMaxScaler(), regressor), {"regressor__l1": [0.01, 100]})
    assert search.fit(x, y).best_params_ == {"regressor__l1": 0.01}


def test_estimator_accepts_frames_with_text_columns():
    frame = make_houses()
    x, y = frame.drop(columns="price"), frame.price
    model = torchreg.Regressor().fit(x, y, sample_weight=frame.rooms)
    expected = fit(frame, "price", weight=frame.rooms)
    assert list(model.feature_names_in_) == list(x)
    assert [*model.coef_, model.intercept_] == approx([*get_coefficients(expected), expected.intercept])
    assert model.predict(x) == approx(expected.predict(x))


@pytest.mark.parametrize("options", [{}, {"l2": "auto"}, {"l1": "auto"}, {"l1": 0.05, "intercept": False}], ids=str)
def test_partial_fit_calls_give_the_answer_of_one_fit(options):
    x, y = make_linear_data(row_count=90)
    x, y = pd.DataFrame(x, columns=list("abcde")), pd.DataFrame({"u": y, "v": y[::-1] + x[:, 0] / x[:, 0].std()})
    weight = np.arange(90) % 3
    model = torchreg.Regressor(**options)
    for rows in (slice(1), slice(1, 40), slice(40, 90)):
        model = pickle.loads(pickle.dumps(model.partial_fit(x[rows], y[rows], weight[rows])))
        if rows.stop == 40:
            assert model.predict(x).shape == (90, 2)
    assert "result_" not in vars(model)
    expected = (clone(model) if options else LinearRegression()).fit(x, y, weight)
    assert model.coef_ == approx(expected.coef_, rel=1e-5)
    assert model.predict(x) == approx(expected.predict(x), rel=1e-5)
    assert (model.result_.terms, model.result_.targets) == (list("abcde"), ["u", "v"])
    assert not hasattr(clone(model), "coef_")


def test_refused_batch_leaves_partial_fit_unchanged():
    x, y = make_linear_data(row_count=40, column_count=2)
    x, y = pd.DataFrame(x, columns=["a", "b"]), pd.DataFrame({"u": y, "v": -y})
    model = torchreg.Regressor()
    with pytest.raises(ValueError, match="shape"):
        model.partial_fit(x[["a"]], y[1:])
    model.partial_fit(x, y)
    for arguments, message in [
        ((x.assign(b=np.nan), y), "NaN"),
        ((x.assign(b=pd.Categorical(range(40))), y), "only numeric"),
        ((x[["b", "a"]], y), "same order"),
        ((x, y[["v", "u"]]), "earlier batches"),
        ((x, y.u), "1 targets"),
        ((x, y, -np.ones(40)), "egative"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*arguments)
    assert model.result_.to_dict()["rows"]["train"] == 40
    assert model.partial_fit(x, 9 * y, np.zeros(40)).coef_ == approx(LinearRegression().fit(x, y).coef_)


@pytest.mark.parametrize("options", [{"loss": "mae"}, {"degree": 2}, {"solver": "sgd"}, {"split": "ordered"}], ids=str)
def test_partial_fit_raises_for_options_that_need_rows(options):
    with pytest.raises(torchreg.InputError, match=f"{next(iter(options))} needs the rows"):
        torchreg.Regressor(**options).partial_fit(*make_linear_data(row_count=20))


def test_fit_and_partial_fit_discard_each_others_rows():
    x, y = make_linear_data(row_count=40)
    model = torchreg.Regressor().partial_fit(x, -y).fit(x, 2 * y)
    with pytest.warns(UserWarning, match="starts again"):
        model.partial_fit(x, y)
    assert model.coef_ == approx(LinearRegression().fit(x, y).coef_)
