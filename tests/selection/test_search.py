"""Cross-validation of penalties and degrees, against explicit refits and scikit-learn."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from helpers import fit, get_coefficients, get_saved_solution, join_notes, make_linear_data, standardize_columns
from pytest import approx
from sklearn.linear_model import Lasso, LassoCV, QuantileRegressor, Ridge, RidgeCV, lasso_path
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import torchreg
from torchreg import InputError
from torchreg.data.split import Split


def cross_validate_by_refitting(terms, y, weight, options, make_model, loss=np.square):
    """Return the mean error and its standard error, from `make_model(total_weight)` fitted on each scaled fold."""
    is_ordered = options.get("split") == "ordered"
    split = Split(len(y), validation_fraction=0, ordered=is_ordered, fold_count=options["folds"], seed=0)
    parts = split.get_unit_parts(np.arange(len(y)))
    errors, fold_weights = [], []
    for train_parts, held_out_part in split.list_folds():
        train, test = np.isin(parts, train_parts), parts == held_out_part
        _, scale = standardize_columns(terms[train], weight[train])
        z = (terms - np.average(terms[train], axis=0, weights=weight[train])) / scale
        model = make_model(weight[train].sum()).fit(z[train], y[train], sample_weight=weight[train])
        errors.append(np.average(loss(y[test] - model.predict(z[test])), weights=weight[test]))
        fold_weights.append(weight[test].sum())
    mean = np.average(errors, weights=fold_weights)
    return mean, np.sqrt(np.average((errors - mean) ** 2, weights=fold_weights) / (len(errors) - 1))


def get_search_curve(result, index=0):
    return result.to_dict()["search"]["curves"][index]


def make_reference_model(penalty, strength, total_weight):
    return Lasso(strength / 2, tol=1e-13, max_iter=10**5) if penalty == "l1" else Ridge(strength * total_weight)


@pytest.mark.parametrize("split", ["random", "ordered"])
@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_error_curve_matches_refitting_each_fold(penalty, split):
    x, y = make_linear_data(row_count=150, column_count=3)
    weight = np.random.default_rng(0).uniform(0.2, 3, len(y))
    options = {penalty: "auto", "degree": "auto", "split": split, "folds": 4}
    curve = get_search_curve(fit(x, y, weight=weight, **options), index=1)
    terms = PolynomialFeatures(2, include_bias=False).fit_transform(x - np.average(x, axis=0, weights=weight))
    assert curve["degree"] == 2
    assert len(curve[penalty]) >= 100
    for index in (0, 30, 60, 99):
        make_model = partial(make_reference_model, penalty, curve[penalty][index])
        actual = [np.ravel(curve[key])[index] for key in ("error", "std_error")]
        assert actual == approx(cross_validate_by_refitting(terms, y, weight, options, make_model), rel=1e-8)


def test_held_out_error_uses_the_training_loss():
    x, y = make_linear_data(row_count=200, column_count=3)
    options = {"l1": "auto", "loss": "mae", "folds": 3}
    curve = get_search_curve(fit(x, y, **options))
    model = QuantileRegressor(alpha=curve["l1"][6] / 2)
    expected, _ = cross_validate_by_refitting(x, y, np.ones(200), options, lambda _: model, abs)
    assert curve["error"][0][6] == approx(expected, rel=1e-2)


def test_rules_select_the_minimum_or_one_standard_error_above():
    x, y = make_linear_data(row_count=80, column_count=12, noise=2)
    auto, minimum, one_se = (fit(x, y, l1="auto", rule=rule) for rule in ("auto", "min", "one-se"))
    curve = get_search_curve(minimum)
    (errors,) = np.array(curve["error"])
    (std_errors,) = curve["std_error"]
    assert auto.l1 == minimum.l1 == curve["l1"][errors.argmin()]
    assert one_se.l1 == curve["l1"][np.argmax(errors <= errors.min() + std_errors[errors.argmin()])] > minimum.l1


def test_listed_penalties_are_all_evaluated():
    curve = get_search_curve(fit(*make_linear_data(), l1=[0.01, 1, 0], l2=[0.5, 2]))
    assert (curve["l1"], curve["l2"], np.shape(curve["error"])) == ([1, 0.01, 0], [2, 0.5], (2, 3))


@pytest.mark.parametrize(("penalty", "reference_model"), [("l1", LassoCV()), ("l2", RidgeCV(np.geomspace(1, 1e5, 30)))])
def test_weak_signal_is_predicted_as_well_as_by_scikit_learn(penalty, reference_model):
    random = np.random.default_rng(0)
    x = random.standard_normal((13_000, 100))
    y = x @ (0.03 * random.standard_normal(100)) + random.standard_normal(len(x))
    actual = torchreg.Regressor(**{penalty: "auto"}).fit(x[:3000], y[:3000]).score(x[3000:], y[3000:])
    expected = reference_model.fit(x[:3000], y[:3000]).score(x[3000:], y[3000:])
    assert actual > expected - 0.002 > 0.03


def test_ames_is_predicted_as_well_as_by_lasso_cv(reference):
    frame = pd.read_csv(reference / "wild" / "ames_train.csv").drop(columns="Id", errors="ignore")
    y = np.log(frame.pop("SalePrice").to_numpy())
    train = np.arange(len(frame)) % 4 > 0
    actual = fit(frame[train], y[train], l1="auto").predict(frame[~train])
    x = pd.get_dummies(frame.fillna(frame[train].mean(numeric_only=True)), dtype=float).to_numpy()
    expected = make_pipeline(StandardScaler(), LassoCV(eps=5e-3, alphas=30)).fit(x[train], y[train]).predict(x[~train])
    assert np.linalg.norm(actual - y[~train]) < 1.04 * np.linalg.norm(expected - y[~train])


def test_quadratic_is_selected_in_most_samples():
    def select_degree(seed):
        random = np.random.default_rng(seed)
        x = random.uniform(-2, 2, (100, 1))
        y = 1 + x[:, 0] + 0.5 * x[:, 0] ** 2 + random.standard_normal(100)
        return len(fit(x, y, degree="auto", covariance="none").coef)

    assert sum(select_degree(seed) == 2 for seed in range(100)) >= 85


@pytest.mark.parametrize("option", ["l1", "l2", "degree"])
def test_one_outlier_does_not_cause_underfitting(option):
    random = np.random.default_rng(0)
    x = random.standard_normal((300, 3))
    expected = x @ [1, 2, 3]
    if option == "degree":
        x = x[:, :1]
        expected = 2 * x[:, 0] ** 2
    y = expected + random.standard_normal(300)
    y[7] = 999
    assert np.std(fit(x, y, loss="huber", **{option: "auto"}).predict(x) - expected) < 0.2


def test_both_solvers_use_the_selected_penalties():
    x, y = make_linear_data(row_count=120, column_count=12, noise=2)
    result = fit(x, y, l1="auto", l2="auto", solver="both", rule="one-se")
    record = result.to_dict()
    l1, l2 = record["selected"]["l1"], record["selected"]["l2"]
    assert l1 > fit(x, y, l1="auto", l2="auto", rule="min").to_dict()["selected"]["l1"]
    assert get_coefficients(result) == approx(get_coefficients(fit(x, y, l1=l1, l2=l2)), rel=1e-5)
    index = record["path"]["values"].index(l1)
    assert record["path"]["weights"]["x0"][index] == approx(get_coefficients(result)[0] * x[:, 0].std(), rel=1e-5)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_grid_is_extended_when_the_minimum_is_at_its_end(penalty):
    result = fit(*make_linear_data(noise=1e-5), **{penalty: "auto"})
    assert result.to_dict()["selected"][penalty] < get_search_curve(result)[penalty][99]


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("degree", [1, 2, 3])
def test_true_degree_is_selected(degree, noise):
    random = np.random.default_rng(degree)
    x = random.uniform(-2, 2, (300, 2))
    y = x[:, 0] ** degree + x[:, 1] + noise * random.standard_normal(300)
    result = fit(x, y, degree="auto")
    assert result.to_dict()["selected"]["degree"] == degree
    assert get_coefficients(result) == approx(get_coefficients(fit(x, y, degree=degree)), abs=1e-9)


def test_ridge_path_with_unpenalized_columns_matches_a_direct_fit():
    x, y = make_linear_data()
    path = fit(x, y, l2="auto", unpenalized="x1").to_dict()["path"]
    expected = get_coefficients(fit(x, y, l2=path["values"][30], unpenalized="x1")) * x.std(0)
    assert [weights[30] for weights in path["weights"].values()] == approx(expected)


def test_one_fold_tunes_on_the_validation_rows():
    result = fit(*make_linear_data(row_count=80, column_count=20, noise=3), l2="auto", folds=1, validation=0.4)
    assert get_saved_solution(result)["validation"]["mse"] == approx(np.min(get_search_curve(result)["error"]))
    assert "(tuned)" in repr(result)


def test_groups_are_not_split_between_training_and_validation():
    random = np.random.default_rng(0)
    customer = np.tile(np.arange(40), 10)
    frame = pd.DataFrame(random.standard_normal((40, 50))[customer]).add_prefix("trait")
    frame = frame.assign(customer=customer, y=random.standard_normal(40)[customer])
    ungrouped = fit(frame, "y", exclude="customer", validation=0.25, l2=1e-6)
    grouped = fit(frame, "y", group="customer", validation=0.25, l2=1e-6)
    assert get_saved_solution(ungrouped)["validation"]["r2"] > 0.99
    assert get_saved_solution(grouped)["validation"]["r2"] < 0.2
    assert grouped.to_dict()["rows"]["validation"] == 100
    assert "overfits" in join_notes(grouped)
    assert "overfits" not in join_notes(ungrouped)
    assert np.min(get_search_curve(fit(frame, "y", group="customer", l2="auto"))["error"]) > 0.5


def test_ordered_split_validates_on_the_last_rows():
    x, y = make_linear_data()
    result = fit(x, y, validation=0.2, split="ordered", refit=False)
    assert get_coefficients(result) == approx(get_coefficients(fit(x[:240], y[:240])))
    assert get_saved_solution(result)["validation"]["mse"] == approx(np.mean((y - result.predict(x))[240:] ** 2))


def test_fewer_rows_than_folds_raises_input_error():
    with pytest.raises(InputError, match="too few to split"):
        fit(*make_linear_data(row_count=4, column_count=1), l1="auto")


@pytest.mark.parametrize("column_count", [8, 1500])
def test_lasso_path_matches_scikit_learn(column_count):
    x, y = make_linear_data(row_count=60, column_count=column_count)
    l1s, actual = torchreg.lasso_path(x, y, points=30, depth=0.02)
    z, scale = standardize_columns(x)
    expected = lasso_path(z, y - y.mean(), alphas=l1s / 2, tol=1e-13, max_iter=10**5)[1].T
    assert actual[:, :-1] * scale == approx(expected, abs=1e-6)
    assert [np.count_nonzero(row[:-1]) > 0 for row in actual[:2]] == [False, True]
    assert actual[:, -1] == approx(y.mean() - actual[:, :-1] @ x.mean(0))
