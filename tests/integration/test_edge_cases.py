"""Small inputs that regression tools often get wrong, for every solver."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit, get_coefficients, get_saved_solution, join_notes, make_houses, make_linear_data
from pytest import approx

from torchreg import InputError, TrainingError

PAIR = np.array([-1.0, 1.0])


@pytest.mark.parametrize(("repeats", "batch_size"), [(1, None), (50, None), (50, 1), (50, 7), (50, "full")])
def test_ridge_ignores_row_count_and_batch_size(repeats, batch_size):
    x = np.tile(PAIR, repeats)
    record = fit(x, 2 * x, l2=1, solver="both", batch_size=batch_size).to_dict()
    assert [solution["coefficients"]["x0"] for solution in record["solutions"].values()] == approx([1, 1], rel=1e-6)


def test_lasso_shrinks_and_then_gives_an_exact_zero(solver):
    assert get_coefficients(fit(PAIR, 2 * PAIR, l1=1, solver=solver)) == approx([1.5])
    assert get_coefficients(fit(PAIR, 2 * PAIR, l1=5, solver=solver))[0] == 0.0


def test_intercept_is_not_penalized(solver):
    x = np.linspace(-1, 1, 21)
    result = fit(x, 1000 + x, l2=1e9, solver=solver)
    assert (get_coefficients(result)[0], result.intercept) == approx((0, 1000), abs=1e-6)


def test_timestamps_keep_their_precision(solver):
    i = np.arange(100)
    result = fit(1_700_000_000 + i, 3 + 2 * i, solver=solver)
    assert (get_coefficients(result)[0], get_saved_solution(result)["train"]["r2"]) == approx((2, 1), rel=1e-9)


def test_cubic_in_years_extrapolates_accurately(solver):
    x = np.arange(2000, 2021)
    result = fit(x, (x - 2010) ** 3 - 2 * (x - 2010), degree=3, solver=solver)
    assert result.predict([[2021]]) == approx([1309], rel=1e-8)


def test_integer_powers_do_not_overflow(solver):
    x = np.arange(100_000, 100_021)
    y = np.sin(np.arange(21) / 4)
    expected = np.polynomial.Polynomial.fit(x, y, 4)(x)
    assert fit(x, y, degree=4, solver=solver).predict(x) == approx(expected, abs=1e-7)


def test_badly_scaled_columns_give_accurate_coefficients(solver):
    frame = make_houses()[["area", "rooms"]]
    result = fit(frame, 150 * frame.area + 10_000 * frame.rooms + 50_000, solver=solver)
    assert [*get_coefficients(result), result.intercept] == approx([150, 10_000, 50_000], rel=1e-8)


@pytest.mark.parametrize("options", [{}, {"epochs": 1}, {"l1": 0.1}, {"precondition": False}, {"loss": "mae"}])
def test_divergence_names_the_rate_and_saves_nothing(tmp_path, options):
    with pytest.raises(TrainingError, match=r"learning rate 1e\+06"):
        fit(make_houses(), "price", lr=1e6, schedule="constant", solver="both", log_dir="logs", **options)
    assert not list(tmp_path.rglob("model.*"))


def test_collinear_columns_get_minimum_norm_coefficients(solver):
    x = np.random.default_rng(0).standard_normal(50)
    result = fit(np.c_[x, x + 2], 4 * x + 1, solver=solver)
    assert [*get_coefficients(result), result.intercept] == approx([2, 2, -3], rel=1e-7)
    if solver == "exact":
        assert "'x0', 'x1'" in join_notes(result)
        assert [result.to_dict()["inference"]["terms"][name]["std_error"] for name in ("x0", "x1")] == [None, None]


def test_constant_column_gets_zero_coefficient(solver):
    x, y = make_linear_data(column_count=2)
    result = fit(np.c_[x, np.full(len(x), 0.1)], y, solver=solver)
    assert get_coefficients(result)[2] == 0
    assert get_coefficients(result)[:2] == approx(get_coefficients(fit(x, y)), rel=1e-6)
    assert "Constant" in join_notes(result)


@pytest.mark.parametrize("options", [{}, {"l1": "auto"}, {"l2": "auto"}, {"loss": "mae"}, {"loss": "huber"}])
@pytest.mark.parametrize("value", [7.0, 0.1, 0.0])
def test_constant_target_gives_intercept_only(solver, options, value):
    result = fit(make_linear_data()[0], np.full(300, value), solver=solver, **options)
    assert not get_coefficients(result).any()
    assert result.intercept == approx(value)
    assert get_saved_solution(result)["train"]["r2"] is None


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_target_may_be_a_column_vector(solver, shape):
    x = np.arange(10.0)
    assert get_coefficients(fit(x, (2 * x).reshape(shape), solver=solver)) == approx([2])


def test_more_columns_than_rows_gives_minimum_norm_solution(solver):
    x, y = make_linear_data(row_count=12, column_count=30)
    result = fit(x, y, solver=solver)
    z = (x - x.mean(0)) / x.std(0)
    assert get_coefficients(result) * x.std(0) == approx(np.linalg.pinv(z) @ (y - y.mean()), abs=1e-7)
    assert 'l2="auto"' in join_notes(result)


def test_too_many_terms_raises_with_the_term_count(solver):
    with pytest.raises(InputError, match="21,084,250 terms"):
        fit(*make_linear_data(row_count=20, column_count=500), degree=3, solver=solver)


def test_integer_weights_equal_repeated_rows(solver):
    x, y = make_linear_data(row_count=60)
    weight = np.random.default_rng(1).integers(0, 4, 60)
    options = {"degree": 2, "l1": 0.05, "l2": 0.1, "solver": solver}
    weighted, repeated = fit(x, y, weight=weight, **options), fit(x.repeat(weight, 0), y.repeat(weight), **options)
    assert weighted.model.scale.numpy() == approx(repeated.model.scale.numpy(), rel=1e-12)
    assert get_coefficients(weighted) == approx(get_coefficients(repeated), rel=1e-5)


def test_validation_rows_do_not_affect_coefficients(solver):
    x, y = make_linear_data()
    options = {"validation": 0.2, "split": "ordered", "degree": 2, "l2": "auto", "solver": solver, "refit": False}
    before = fit(x, y, **options)
    x[-1], y[-2] = 1e6, 1e6
    after = fit(x, y, **options)
    assert get_coefficients(after) == approx(get_coefficients(before), rel=1e-12)
    assert get_saved_solution(after)["validation"]["mse"] > 1e6


@pytest.mark.parametrize("options", [{"l2": 0.1}, {}, {"intercept": False}])
def test_renaming_levels_changes_no_prediction(solver, options):
    frame = make_houses().assign(northern=lambda f: (f.city == "Oslo") * 1.0)  # redundant with the levels
    renamed = frame.assign(city=frame.city.map({"Oslo": "a", "Orléans": "z", "New York": "m"}))
    first, second = (
        fit(table, "price", solver=solver, **options).predict(table.assign(northern=0.5)) for table in (frame, renamed)
    )
    assert first == approx(second, rel=1e-6)


def test_imputation_does_not_make_an_irrelevant_column_significant():
    random = np.random.default_rng(0)
    relevant = random.standard_normal(2000)
    frame = pd.DataFrame({"relevant": relevant, "irrelevant": relevant + 0.5 * random.standard_normal(2000)})
    frame["y"] = 2 * relevant + random.standard_normal(2000)
    frame.loc[::5, "relevant"] = np.nan
    inference = fit(frame, "y").to_dict()["inference"]
    assert inference["rows"] == 1600
    assert inference["terms"]["irrelevant"]["p"] > 0.05


def test_binary_column_gets_no_powers(solver):
    frame = make_houses().assign(big=lambda f: f.rooms > 3)[["area", "big", "price"]]
    expected = fit(
        frame.assign(**{"area^2": frame.area**2, "area*big": frame.area * frame.big, "big": 1 * frame.big}), "price"
    )
    for column in (frame.big, 1 * frame.big):
        assert fit(frame.assign(big=column), "price", degree=2, solver=solver).coefficients == approx(
            expected.coefficients, rel=1e-5
        )


def test_degree_with_categories_suggests_interaction_formula():
    assert "price ~ . + city*area" in join_notes(fit(make_houses(), "price", degree=2))
