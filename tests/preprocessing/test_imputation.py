"""A missing numeric input is imputed by linear prediction from the row's other inputs."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit, get_coefficients, join_notes, make_houses, make_linear_data
from pytest import approx

import torchreg


def test_imputation_does_not_bias_a_correlated_column(solver):
    random = np.random.default_rng(0)
    a = random.standard_normal(5000)
    frame = pd.DataFrame({"a": a, "b": 0.9 * a + 0.44 * random.standard_normal(5000)})
    frame["y"] = 2 * a + random.standard_normal(5000) / 2
    frame.loc[::5, "a"] = np.nan
    result = fit(frame, "y", solver=solver, missing="fill")
    assert get_coefficients(result) == approx([2, 0], abs=0.06)
    assert (result.to_dict()["rows"]["train"], result.to_dict()["filled"]) == (5000, {"a": 1000})


def test_housing_keeps_its_incomplete_rows(reference):
    result = fit(reference / "wild/housing.csv", "median_house_value", missing="fill")
    assert result.to_dict()["rows"]["train"] == 20_640
    assert result.coefficients["total_bedrooms"] == approx(100.6, abs=0.5)


@pytest.mark.parametrize("seed", range(4))
def test_new_missing_patterns_get_the_least_squares_prediction(seed):
    x, y = make_linear_data(row_count=2000, column_count=6, correlation=0.8, seed=seed)
    missing_indices = np.random.default_rng(seed).permutation(6)[: seed + 1]
    observed = np.c_[np.delete(x, missing_indices, axis=1), np.ones(len(x))]
    imputed_rows, new_rows = x[:50].copy(), x[:50].copy()
    imputed_rows[:, missing_indices] = observed[:50] @ np.linalg.lstsq(observed, x[:, missing_indices])[0]
    new_rows[:, missing_indices] = np.nan
    result = fit(x, y)
    assert result.predict(new_rows) == approx(result.predict(imputed_rows), abs=2e-3)


def test_imputation_uses_categories_but_not_the_target():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"kind": random.choice(["low", "high"], 1000)})
    frame["size"] = np.where(frame.kind == "low", 10, 30) + random.standard_normal(1000)
    frame["y"] = frame["size"] + 0.01 * random.standard_normal(1000)
    frame.loc[::4, "size"] = np.nan
    result = fit(frame, "y", missing="fill")
    new_rows = {"kind": ["low", "high"], "size": [None, None]}
    assert result.predict(new_rows) == approx([10, 30], abs=0.2)
    assert result.to_dict()["solutions"]["exact"]["train"]["mse"] == approx(1 / 4, rel=0.2)


def test_imputed_value_is_clipped_to_the_column_range():
    x = np.linspace(1, 2, 100)
    result = fit(np.c_[x, x + np.sin(50 * x) / 100], x)
    assert result.predict([[np.nan, 1000], [np.nan, -1000]]) == approx([2, 1], abs=1e-6)


def test_imputation_needs_no_complete_row():
    x, y = make_linear_data(row_count=6000, column_count=3, correlation=0.9, noise=0.1)
    expected = get_coefficients(fit(x, y)) * x.std(0)
    x[np.arange(6000), np.arange(6000) % 3] = np.nan
    assert get_coefficients(fit(x, y)) * np.nanstd(x, 0) == approx(expected, abs=0.15)


def test_single_input_is_imputed_with_its_mean():
    result = fit([[1.0], [np.nan], [3.0], [8.0]], [1.0, 4.0, 3.0, 8.0], missing="fill")
    assert result.predict([[np.nan]]) == approx([4])
    assert "training mean" in join_notes(result)


def test_streamed_saved_and_exported_models_impute_identically(small_blocks):
    frame = make_houses(400).drop(columns="sold").assign(rooms=lambda houses: houses.area // 800)
    frame.loc[::3, "area"] = frame.loc[::7, "rooms"] = np.nan
    frame.to_csv("houses.csv", index=False)
    result = fit("houses.csv", "price", validation=0.2, missing="fill")
    expected = fit(frame, "price", validation=0.2, missing="fill").predict(frame)
    assert torchreg.load(result.save("run", report=False)).predict(frame) == approx(expected, rel=1e-9)
    program = torch.export.export(
        result.model, result.encode(frame[1:3]), dynamic_shapes=[{0: torch.export.Dim("n")}] * 2
    )
    assert program.module()(*result.encode(frame)).detach().numpy() == approx(expected, rel=1e-9)


@pytest.mark.parametrize("absorbed", ["firm", "firm + town"])
def test_imputation_does_not_bias_a_slope_with_absorbed_levels(absorbed):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"firm": np.arange(16_000) // 8, "town": random.integers(300, size=16_000)})
    effect = 5 * random.standard_normal(2000)[frame.firm] + ("town" in absorbed) * 3 * np.sin(frame.town)
    frame["x"] = effect + random.standard_normal(16_000)
    frame["y"] = frame.x + effect + random.standard_normal(16_000)
    frame.loc[random.random(16_000) < 0.05, "x"] = np.nan
    expected = fit(frame.dropna(), formula=f"y ~ x | {absorbed}").coef
    assert fit(frame, formula=f"y ~ x | {absorbed}", missing="fill").coef == approx(expected, abs=0.003)


@pytest.mark.parametrize("options", [{"formula": "y ~ log(a) + log(b)"}, {"target": "y", "curve": "logarithmic"}])
def test_log_transformed_input_is_imputed_on_the_log_scale(options):
    logs = pd.DataFrame(make_linear_data(5000, 2, correlation=0.8)[0], columns=["a", "b"]).apply(lambda x: x / x.std())
    y = logs.a + logs.b + np.random.default_rng(0).standard_normal(5000) / 4
    logs.loc[::10, "a"] = np.nan
    frame = np.exp(logs).assign(y=y)
    expected = fit(logs, y, missing="fill").predict(logs)
    assert fit(frame, missing="fill", **options).predict(frame) == approx(expected, rel=1e-9)
    assert fit(frame.dropna(), **options).predict(frame) == approx(expected, abs=0.1)


def test_imputer_sample_covers_every_phase_of_periodic_rows():
    frame = pd.DataFrame({"season": list("abcd") * 2000, "x": np.arange(8000) % 4 * 10 + np.sin(np.arange(8000))})
    result = fit(frame, frame.x.to_numpy())
    assert result.predict(frame[:4].assign(x=np.nan)) == approx([0, 10, 20, 30], abs=0.3)


def make_panel(row_count, seed):
    """The input a varies far more among firms and towns than within them."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"firm": random.integers(2000, size=row_count), "town": random.integers(200, size=row_count)})
    frame["a"] = 12 * np.sin(frame.firm**2) + 4 * np.cos(frame.town**2) + random.standard_normal(row_count)
    return frame.assign(y=2 * frame.a + random.standard_normal(row_count) / 10)


@pytest.mark.parametrize("formula", ["y ~ a | firm + town", "y ~ I(a + 1) | firm + town", "y ~ a | firm"])
def test_complete_training_rows_impute_as_well_as_incomplete_ones(formula):
    frame, new_rows = make_panel(20_000, seed=0), make_panel(2000, seed=1)
    incomplete = frame.assign(a=frame.a.where(frame.index > 3))
    results = (fit(data, formula=formula, missing="fill", covariance="none") for data in (frame, incomplete))
    actual, expected = ((result.predict(new_rows.assign(a=np.nan)) - new_rows.y).std() for result in results)
    assert actual == approx(expected, rel=0.03)
    assert actual == approx(2.1 if "town" in formula else 6.3, rel=0.06)


@pytest.mark.parametrize("formula", ["y ~ a + b + c", "y ~ I(a**2) + b | firm", "y ~ log(a) + b", "y ~ a"])
@pytest.mark.parametrize("first_firm", [0, 500])
def test_imputation_variance_matches_the_error_on_new_rows(formula, first_firm):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.standard_normal((6000, 3)) @ np.tril(np.ones((3, 3))) + 9, columns=["a", "b", "c"])
    frame["firm"] = random.integers(500, size=6000) + first_firm * (frame.index >= 2000)
    frame["a"] += 2 * np.sin(frame.firm**2)
    frame["y"] = frame.a + 2 * frame.b - frame.c
    result = fit(frame[:2000], formula=formula, covariance="none")
    new_rows = frame[2000:].assign(a=np.nan, b=frame.b.where(frame.index % 2 == 0))
    predictor = result._get_fit().predictor
    x, codes = (*result.encode(new_rows), None)[:2]
    model = predictor.model
    variance = predictor.imputer.compute_variance(x, codes, lambda *inputs: model.predict(model.terms(*inputs)))
    errors = result.predict(new_rows) - result.predict(frame[2000:])
    assert 0.85 < variance.mean().item() / np.mean(errors**2) < 1.3


def test_intervals_are_wider_for_missing_values_and_unseen_levels():
    new_rows = make_houses(3).assign(area=[1000, np.nan, 1000], city=["Oslo", "Oslo", "Rome"])
    intervals = fit(make_houses(), "price", l2=0.01, validation=0.3).predict(new_rows, interval=0.9)
    widths = intervals[:, 2] - intervals[:, 1]
    assert (widths[1:] > 2 * widths[0]).all()
