"""`missing="auto"` fits the complete rows if there is no penalty and they are enough, and otherwise fills."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch
from helpers import fit, get_saved_solution, join_notes, make_houses, make_linear_data
from pytest import approx

import torchreg
from torchreg.data.rows import Rows
from torchreg.io.complete_rows import has_enough_rows


def make_frame(missing_fraction, row_count=1000):
    """y = 2a + noise, where a depends on z nonlinearly, and is missing at random."""
    random = np.random.default_rng(0)
    z, c, error, noise = random.standard_normal((4, row_count))
    frame = pd.DataFrame({"a": z**2 + c * z + error / 2, "z": z, "c": c})
    frame["y"] = 2 * frame.a + 0.3 * noise
    frame.loc[random.random(row_count) < missing_fraction, "a"] = np.nan
    return frame


def get_row_counts(result):
    counts = result.to_dict()["rows"]
    return counts["train"], counts["dropped"]


@pytest.mark.parametrize(
    ("formula", "missing_fraction"), [("y ~ a + z + I(z**2)", 0.1), ("y ~ a + c*z", 0.3), ("y ~ a + z + I(a > 0)", 0.3)]
)
def test_one_table_holds_the_estimates_of_the_complete_rows(formula, missing_fraction):
    frame = make_frame(missing_fraction)
    expected = smf.ols(formula, frame.dropna()).fit(cov_type="HC3")
    result = fit(frame, formula=formula, validation=0.2, covariance="robust")
    table = result.table()
    assert sorted(table["estimate"]) == approx(sorted(expected.params), abs=1e-9)
    assert sorted(table["std_error"]) == approx(sorted(expected.bse), rel=1e-7)
    assert result.coefficients["a"] == approx(2, abs=0.03)
    assert str(result).count("estimate") == 1
    dropped_count = frame.a.isna().sum()
    assert get_row_counts(result) == (1000 - dropped_count, dropped_count)
    assert f"Dropped {dropped_count} rows with missing cells in 'a'" in join_notes(result)


def test_missing_cells_do_not_bias_slopes_within_levels():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"f": np.arange(5000) // 5, "a": random.standard_normal(5000)})
    frame["b"] = 0.8 * frame.a + 0.6 * random.standard_normal(5000)
    frame["y"] = 2 * frame.a + np.sin(frame.f) + 0.3 * random.standard_normal(5000)
    frame.loc[random.random(5000) < 0.2, "a"] = np.nan
    assert fit(frame, formula="y ~ a + b | f").coef == approx([2, 0], abs=0.025)


def test_more_inputs_than_the_imputer_models_get_the_fit_of_the_complete_rows(monkeypatch):
    monkeypatch.setattr("torchreg.preprocessing.imputer_fitting.MAX_INPUTS", 4)
    x, y = make_linear_data(correlation=0.9)
    x[::3, 0] = np.nan
    is_complete = ~np.isnan(x[:, 0])
    assert fit(x, y).coef == approx(np.linalg.lstsq(np.c_[x, y * 0 + 1][is_complete], y[is_complete])[0][:-1])


def test_missing_confounding_category_gives_no_false_positives():
    random = np.random.default_rng(0)
    codes = random.integers(3, size=1000)
    frame = pd.DataFrame({"x": codes + random.standard_normal(1000), "kind": np.array(["u", "v", "w"])[codes]})
    frame.loc[::10, "kind"] = None
    targets = 3 * codes[:, None] + random.standard_normal((1000, 200))
    result = fit(frame, targets)
    assert result.terms == ["x", "kind[v]", "kind[w]"]
    assert np.mean([result[name].table()["p"][1] < 0.05 for name in result.targets]) <= 0.08


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "huber"},
        {"curve": "auto", "degree": "auto", "validation": 0.2},
        {"solver": "sgd", "validation": 0.2, "epochs": 2},
        {"weight": "weight", "cluster": "firm", "validation": 0.2, "split": "ordered", "time": "day"},
        {"group": "firm", "validation": 0.2, "seed": 3},
    ],
)
def test_fit_equals_that_of_missing_drop(options, request):
    indices = np.arange(200)
    data = make_frame(0.3, 200).assign(weight=1 + indices % 3, firm=indices % 7, day=indices * 37 % 150)
    if "weight" in options:
        request.getfixturevalue("small_blocks")
        data.to_csv(data := "rows.csv", index=False)
    actual, expected = (fit(data, "y", features=["a", "z"], missing=policy, **options) for policy in ("auto", "drop"))
    assert actual.to_dict()["rows"] == expected.to_dict()["rows"]
    assert get_saved_solution(actual)["validation"] == approx(get_saved_solution(expected)["validation"])
    for column in expected.table().keys() - {"term"}:
        assert actual.table()[column] == approx(expected.table()[column], nan_ok=True)


def test_array_file_with_missing_cells_stays_on_disk(small_blocks):
    x, y = make_linear_data()
    x[::4, 1] = np.nan
    np.save("x.npy", x)
    assert fit("x.npy", y).coef == approx(fit(np.delete(x, np.s_[::4], 0), np.delete(y, np.s_[::4])).coef)


def test_complete_array_costs_no_extra_pass(monkeypatch):
    passes = []
    run_pass = Rows._run_pass
    monkeypatch.setattr(Rows, "_run_pass", lambda *arguments: passes.append(1) or run_pass(*arguments))
    x, y = make_linear_data()
    fit(x, y, missing="fill")
    expected_count = len(passes)
    fit(x, y)
    assert len(passes) == 2 * expected_count


@pytest.mark.parametrize(
    ("complete_row_count", "row_count", "term_count", "expected"),
    [(50, 100, 10, True), (49, 100, 10, False), (200, 9000, 10, True), (199, 9000, 10, False), (6, 10, 5, False)],
)
def test_enough_rows_are_half_of_all_or_20_for_each_term(complete_row_count, row_count, term_count, expected):
    assert has_enough_rows(complete_row_count, row_count, term_count) == expected


@pytest.mark.parametrize(
    ("options", "is_filled"),
    [
        ({"target": "y", "exclude": "f"}, False),
        ({"target": "y", "exclude": "f", "l2": 0.01}, True),
        ({"target": "y", "exclude": "f", "degree": 2}, True),
        ({"target": "y", "exclude": "f", "degree": "auto"}, False),
        ({"formula": "y ~ a + poly(z, 4) | f"}, False),
        ({"formula": "y ~ a + poly(z, 5)"}, True),
        ({"formula": "y ~ a + C(f)"}, True),
    ],
)
def test_rule_counts_listed_terms_in_all_rows(options, is_filled):
    frame = make_frame(0).assign(f=np.arange(1000) % 10)
    frame.loc[100:, "a"] = np.nan
    for seed in (0, 1):
        result = fit(frame, validation=0.2, seed=seed, **options)
        assert get_row_counts(result) == ((1000, 0) if is_filled else (100, 900))
    assert not is_filled or "p" not in result.table() or np.isnan(result.table()["p"]).all()


def test_mostly_missing_category_and_id_column_make_no_row_incomplete():
    frame = make_houses(100)
    frame["pool"] = np.where(frame.index % 5, None, "yes")
    frame["owner"] = [f"owner {index}" if index % 9 else None for index in frame.index]
    result = fit(frame, "price")
    assert get_row_counts(result) == (100, 0)
    assert result.terms[-1] == "pool[NA]"
    assert np.isfinite(result.table()["p"]).all()


def test_missing_categories_that_leave_few_rows_invalidate_no_p_value():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.choice(["u", "v", None], (200, 3)), columns=["f", "g", "h"])
    frame[["x", "y"]] = random.standard_normal((200, 2))
    result = fit(frame, "y", covariance="classical")
    assert get_row_counts(result) == (200, 0)
    assert result.to_dict()["inference"]["rows"] == len(frame.dropna())
    assert "p" not in result.table() or np.isnan(result.table()["p"]).all()


def test_level_without_a_complete_row_and_missing_category_are_unseen(solver):
    frame = make_houses(100)
    frame.loc[:1, ["city", "area"]] = "Bergen", np.nan
    frame.loc[2:5, "city"] = None
    result = fit(frame, "price", solver=solver)
    assert get_row_counts(result) == (94, 6)
    assert "No row is left for 'city[Bergen]'" in join_notes(result)
    assert result.terms == fit(frame.dropna(), "price").terms
    assert result.predict(frame[:6]) == approx(result.predict(frame[:6].assign(city="Rome")))


@pytest.mark.parametrize("label", ["group", "fold_id"])
def test_label_without_a_complete_row_leaves_no_empty_fold(label):
    x, y = make_linear_data(column_count=2)
    x[:90, 0] = np.nan
    result = fit(x, y, degree="auto", validation=0.2, **{label: np.arange(300) // 30})
    assert get_row_counts(result) == (210, 90)


@pytest.mark.parametrize("complete_count", [0, 8])
def test_target_with_few_complete_rows_is_filled_and_the_others_are_not(complete_count):
    frame = make_frame(0.2, 400).assign(kind=np.resize(["u", "v", "w", "u", "v", "w", None], 400))
    is_complete = frame.notna().all(axis=1)
    has_rare = (~is_complete & (frame.index < 300)) | (is_complete & (is_complete.cumsum() <= complete_count))
    frame["rare"] = (3 * frame.z + np.sin(frame.index) / 10).where(has_rare)
    result = fit(frame, ["y", "rare"], features=["z", "a", "kind"])
    assert result["rare"].coefficients["z"] == approx(3, abs=0.05)
    assert "Too few complete rows have 'rare'" in join_notes(result)
    expected = fit(frame, "y", features=["z", "a", "kind"]).table()
    for column in ("estimate", "std_error"):
        assert result["y"].table()[column][:5] == approx(expected[column])


@pytest.mark.parametrize(("state_count", "options"), [(40, {}), (40, {"missing": "fill"}), (150, {"missing": "fill"})])
def test_filling_does_not_identify_a_term_that_levels_explain(state_count, options):
    random = np.random.default_rng(0)
    state, year = np.divmod(np.arange(10 * state_count), 10)
    treat, post, x = state % 2 * 1.0, (year > 4) * 1.0, random.standard_normal(len(state))
    y = 2 * treat * post + x + np.sin(state) + 0.3 * random.standard_normal(len(state))
    frame = pd.DataFrame({"state": state, "year": year, "treat": treat, "post": post, "x": x, "y": y})
    for name, missing_fraction in (("treat", 0.2), ("x", 0.85)):
        frame.loc[random.random(len(frame)) < missing_fraction, name] = np.nan
    result = fit(frame, formula="y ~ treat*post + x | state + year", **options)
    estimates = dict(zip(result.table()["term"], result.table()["estimate"], strict=True))
    assert get_row_counts(result) == (len(frame), 0)
    assert np.isnan(estimates["treat"])
    assert estimates["treat*post"] == approx(2, abs=0.4)


def test_complete_rows_that_are_too_few_to_split_are_filled():
    x, y = make_linear_data(row_count=9, column_count=1)
    x[:4] = np.nan
    assert get_row_counts(fit(x, y, degree="auto", validation=0.2)) == (9, 0)


def test_rows_without_numeric_inputs_are_dropped():
    frame = make_houses(50)[["city", "price"]]
    frame.loc[:4, "city"] = None
    assert fit(frame, "price").coef == approx(fit(frame.dropna(), "price").coef)


def test_separate_validation_rows_are_filled():
    frame = make_frame(0.2)
    result = fit(frame[:800], "y", validation=frame[800:])
    record = result.to_dict()
    assert record["rows"]["validation"] == 200
    assert record["solutions"]["exact"]["validation"]["mse"] == approx(np.mean(result.residuals(frame[800:]) ** 2))
    assert np.isfinite(result.table()["p"]).all()


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_module_fills_only_if_its_data_had_missing_numbers(missing_fraction):
    result = fit(make_frame(missing_fraction), "y")
    row = np.array([[np.nan, 1, 1]])
    expected = result.predict(row)
    assert np.isfinite(expected).all()
    for each_result in (result, torchreg.load(result.save("run", report=False))):
        assert each_result.predict(row) == approx(expected)
        assert each_result.model(torch.tensor(row)).item() == approx(
            expected[0] if missing_fraction else np.nan, nan_ok=True
        )
        assert any("imputer" in key for key in each_result.model.state_dict()) == bool(missing_fraction)
