"""An unseen level takes the effect that the row's other categories predict."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit, get_saved_solution
from pytest import approx

import torchreg

NEW_STORES = pd.DataFrame({"x": 0.0, "store": "new", "region": ["r0", "r1", "r2"]})


def make_stores(store_count=300, rows_per_store=6, moved_fraction=0.0):
    """The effects of the three home regions are 0, 100 and 200. `moved_fraction` of the rows get a random region."""
    rng = np.random.default_rng(0)
    store = rng.permutation(np.arange(store_count).repeat(rows_per_store))
    region = np.where(rng.random(len(store)) < moved_fraction, rng.integers(3, size=len(store)), store % 3)
    x = rng.normal(size=len(store))
    y = 2 * x + 100 * (store % 3) + rng.normal(size=store_count)[store] + rng.normal(size=len(store))
    return pd.DataFrame({"x": x, "store": np.char.mod("s%d", store), "region": np.char.mod("r%d", region), "y": y})


@pytest.mark.parametrize("solver", ["exact", "sgd"])
@pytest.mark.parametrize(
    "options", [{"formula": "y ~ x | store + region"}, {"target": "y"}, {"target": "y", "l2": "auto"}], ids=str
)
def test_new_store_gets_the_effect_of_its_region(solver, options):
    result = fit(make_stores(60), solver=solver, **options)
    assert result.predict(NEW_STORES) == approx([0, 100, 200], abs=1)
    new_region = pd.DataFrame({"x": 0.0, "store": "s2", "region": ["r2", "new"]})
    assert np.ptp(result.predict(new_region)) == approx(0, abs=1e-9)


@pytest.mark.parametrize("moved_fraction", [0.0, 0.3])
def test_unseen_effect_is_the_weighted_regression_on_crossed_categories(moved_fraction, small_blocks):
    frame = make_stores(120, moved_fraction=moved_fraction)
    frame["chain"] = frame.store.map(lambda store: f"c{int(store[1:]) ** 3 % 7}")
    frame["y"] += 30 * (frame.chain == "c1")
    frame["w"] = np.random.default_rng(1).uniform(0.1, 3, len(frame))
    result = fit(frame, formula="y ~ x | store + region + chain", weight="w")
    dummies = pd.get_dummies(frame[["region", "chain"]]).to_numpy(float)
    root = frame.w.to_numpy() ** 0.5
    coef = np.linalg.lstsq(dummies * root[:, None], result.predict(frame.assign(x=0.0)) * root)[0]
    assert result.predict(frame.assign(x=0.0, store="new")) == approx(dummies @ coef, abs=1e-6)


def test_new_store_in_a_new_city_gets_the_effect_of_its_region():
    frame = make_stores(6000, rows_per_store=2).sort_values("store")
    frame["city"] = frame.store.map(lambda store: f"c{int(store[1:]) % 600}")
    result = fit(frame, formula="y ~ x | store + city + region", covariance="none")
    assert result.predict(NEW_STORES.assign(city="new")) == approx([0, 100, 200], abs=0.2)


def test_unrelated_category_predicts_nothing():
    frame = make_stores(moved_fraction=1.0, rows_per_store=3)
    result = fit(frame, formula="y ~ x | store + region")
    assert not any("regression" in key for key in result.model.state_dict())


def test_validation_scores_saved_run_and_exported_module_use_the_region(tmp_path):
    result = fit(make_stores(60), formula="y ~ x | store + region", group="store", validation=0.3, refit=False)
    assert get_saved_solution(result)["validation"]["mse"] < 4
    expected = result.predict(NEW_STORES)
    assert torchreg.load(result.save(tmp_path / "run", report=False)).predict(NEW_STORES) == approx(expected)
    seen = result.encode(make_stores(60)[:5])
    program = torch.export.export(result.model, seen, dynamic_shapes=[{0: torch.export.Dim("rows")}] * 2)
    new_rows = pd.concat([NEW_STORES, NEW_STORES.assign(region="new")])
    assert program.module()(*result.encode(new_rows)).tolist() == approx(result.predict(new_rows))


def test_state_dict_without_a_regression_predicts_the_average_effect():
    frame = make_stores(60)
    model = (result := fit(frame, formula="y ~ x | store + region")).model
    model.load_state_dict({key: value for key, value in model.state_dict().items() if "regression" not in key})
    assert result.predict(NEW_STORES) == approx([100, 100, 100], abs=1)


@pytest.mark.parametrize("solver", ["exact", "sgd"])
def test_unseen_level_is_regressed_on_the_seen_categories_only(solver):
    frame = make_stores(240, rows_per_store=4).assign(x=0.0, z=np.sin(np.arange(960)))
    frame["city"] = frame.store.map(lambda store: f"c{int(store[1:]) % 30}")
    result = fit(frame, formula="y ~ z | store + city + region", solver=solver)
    rows = frame.assign(z=0.0)
    fitted = pd.Series(result.predict(rows))
    new_rows = pd.concat([rows.assign(store="new", region="new"), rows.assign(city="new", region="new")])
    expected = np.append(fitted.groupby(rows.city).transform("mean"), fitted)
    assert result.predict(new_rows) == approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "formula", ["y ~ x*store + x*region", "y ~ x:store + x:region + region", "y ~ x*store + region"]
)
def test_new_store_gets_the_slope_of_its_region(formula):
    frame = make_stores(30, rows_per_store=20)
    frame["y"] += 10 * frame.x * frame.region.str[1].astype(int)
    result = fit(frame, formula=formula)
    assert result.predict(NEW_STORES.assign(x=1.0)) - result.predict(NEW_STORES) == approx([2, 12, 22], abs=0.5)


@pytest.mark.parametrize(
    "options",
    [
        {"formula": "y ~ x + area | store"},
        {"formula": "y ~ x + area + store + region", "solver": "sgd"},
        {"target": "y", "l2": "auto"},
        {"target": "y", "degree": "auto", "exclude": "region"},
    ],
    ids=str,
)
def test_new_store_gets_the_effect_of_a_number_that_is_constant_within_stores(options, tmp_path):
    frame = make_stores(60)
    frame["area"] = 50 + 20 * np.sin(frame.store.str[1:].astype(int))
    frame["y"] += 3 * frame.area - 100 * frame.region.str[1].astype(int)
    new_stores = NEW_STORES.assign(area=[30, 50, 70])
    fitted = fit(frame, **options)
    for result in fitted, torchreg.load(fitted.save(tmp_path / "run", report=False)):
        assert result.predict(new_stores) == approx([90, 150, 210], abs=1)


def test_cross_validation_by_group_scores_new_stores_by_their_region():
    frame = make_stores(60).assign(unit=lambda frame: frame.store)
    (curve,) = fit(frame, "y", group="unit", l2="auto").to_dict()["search"]["curves"]
    assert np.min(curve["error"]) == approx(2, abs=0.5)  # the variances of a store's effect and of the noise
