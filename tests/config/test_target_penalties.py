"""`l1` and `l2` as dictionaries with a penalty for each target."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit
from pytest import approx

import torchreg
from torchreg import InputError
from torchreg.config.options import Options
from torchreg.objective import moments
from torchreg.selection.cross_validation import CrossValidator

PENALTIES = {"c": 0.5, "a": 0.05, "b": 0.0}  # not in the order of the targets


def make_data(row_count=80, column_count=4):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(row_count, column_count))
    y = x[:, :4] @ generator.normal(size=(4, 3)) + generator.normal(size=(row_count, 3)) * [1, 2, 3]
    return x, pd.DataFrame(y, columns=["a", "b", "c"])


@pytest.mark.parametrize("penalty", ["l1", "l2"])
@pytest.mark.parametrize("solver", ["exact", "sgd"])
def test_each_target_gets_the_fit_of_its_penalty(penalty, solver):
    x, y = make_data()
    tolerance = {"tol": 1e-9} if solver == "sgd" else {}
    result = fit(x, y, solver=solver, validation=0.2, **{penalty: PENALTIES}, **tolerance)
    for name, value in PENALTIES.items():
        assert getattr(result[name], penalty) == value
        assert result[name].coef == approx(fit(x, y[name], **{penalty: value}).coef, abs=1e-3 if tolerance else 1e-6)


@pytest.mark.parametrize(("fixed", "searched"), [("l1", "l2"), ("l2", "l1")])
def test_the_other_penalty_can_be_searched(fixed, searched):
    x, y = make_data()
    result = fit(x, y, **{fixed: PENALTIES, searched: [0.01, 0.1, 1]})
    for name, value in PENALTIES.items():
        expected = fit(x, y[name], **{fixed: value, searched: [0.01, 0.1, 1]})
        assert result[name].coef == approx(expected.coef, abs=1e-6)
        assert result[name].cv_scores == approx(expected.cv_scores)


@pytest.mark.parametrize(("fixed", "searched"), [("l1", "l2"), ("l2", "l1")])
def test_positive_penalties_share_one_search(fixed, searched, monkeypatch):
    (x, y), penalties = make_data(), PENALTIES | {"b": 0.2}
    expected = [fit(x, y[name], **{fixed: penalties[name], searched: "auto"}) for name in y]
    calls, search = [], CrossValidator.search_penalties
    monkeypatch.setattr(CrossValidator, "search_penalties", lambda *args: calls.append(args) or search(*args))
    actual = fit(x, y, **{fixed: penalties, searched: "auto"})
    assert len(calls) == 1
    assert getattr(actual, fixed).tolist() == [penalties[name] for name in y]
    assert getattr(actual, searched) == approx([getattr(result, searched) for result in expected])
    assert actual.coef == approx(np.array([result.coef for result in expected]), abs=1e-9)


@pytest.mark.parametrize(("penalty", "column_count"), [("l1", 4), ("l2", 4), ("l2", 170)])
def test_selected_penalties_reproduce_the_model(penalty, column_count):
    x, y = make_data(column_count=column_count)
    y.iloc[:5, 1] = x[7, 0] = np.nan
    searched = fit(x, y, validation=0.2, **{penalty: "auto"})
    penalties = {key: dict(zip(searched.targets, getattr(searched, key), strict=True)) for key in ("l1", "l2")}
    assert fit(x, y, validation=0.2, **penalties).coef == approx(searched.coef, abs=1e-7)


def test_different_penalties_are_not_solved_from_float32_products(monkeypatch):
    x, y = make_data()
    expected = fit(x, y, l2=PENALTIES).coef
    monkeypatch.setattr(moments, "_benefits_from_float32", lambda *_: True)
    assert fit(x, y, l2=PENALTIES).coef == approx(expected, abs=1e-12)


def test_regressor_takes_a_dictionary():
    x, y = make_data()
    assert torchreg.Regressor(l2=PENALTIES).fit(x, y).l2_.tolist() == [0.05, 0, 0.5]


def test_yaml_flag_and_resume(tmp_path):
    x, y = make_data()
    y.assign(x=x[:, 0]).to_csv(tmp_path / "data.csv", index=False)
    (tmp_path / "config.yaml").write_text("l2: {c: 0.5, a: 5e-2, b: 0}\ntargets: [a, b, c]")
    options = {"config": tmp_path / "config.yaml", "log_dir": tmp_path, "report": False, "quiet": True}
    run_directory = torchreg.fit(tmp_path / "data.csv", epochs=1, **options).to_dict()["run"]
    resumed = torchreg.fit(resume=run_directory, epochs=2, l2="a=0.05, b=0,c=.5")
    assert resumed.l2.tolist() == [0.05, 0, 0.5]
    with pytest.raises(InputError, match="l2 cannot change"):
        torchreg.fit(resume=run_directory, l2=PENALTIES | {"b": 1})


@pytest.mark.parametrize(
    ("l2", "message"),
    [
        ({"a": 1, "b": 1}, "l2 has no penalty for 'c'"),
        ({"a": 1, "b": 1, "C": 1}, "l2 names 'C', which is not a target. Did you mean 'c'"),
        ({"z": 1}, "The targets are 'a', 'b', 'c'"),
        ({"a": "auto"}, "l2 of the target 'a' must be a non-negative number, not 'auto'"),
        ({"a": [1, 2]}, "l2 of the target 'a' must be"),
        ("a=-1", "l2 of the target 'a' must be"),
        ("a=1,a=2", "l2 names the target 'a' twice"),
        ("a=1,2", "l2 must be a non-negative number"),
        ({}, "l2 must be a non-negative number"),
    ],
)
def test_invalid_dictionary_raises_input_error(l2, message):
    with pytest.raises(InputError, match=message):
        fit(*make_data(), l2=l2)


def test_flag_takes_names_with_equal_signs():
    assert Options.parse({"l1": "I(y==1)=0.1,log(z)=2"}).l1 == {"I(y==1)": 0.1, "log(z)": 2}


@pytest.mark.parametrize("l2", [{"a": 0, "b": 0}, [0], {"a": 0, "b": 1}])
def test_zero_penalty_uses_the_complete_rows(l2):
    rng = np.random.default_rng(0)
    u, v, noise = rng.normal(size=(3, 200))
    data = {"u": np.where(v > 1, np.nan, u), "v": v, "a": u + v + noise, "b": u - v + noise}
    result = fit(data, ["a", "b"], l2=l2)
    for index, name in enumerate("ab"):
        expected = fit(data, name, features=["u", "v"], l2=l2[name] if isinstance(l2, dict) else 0)
        assert result.coef[index] == pytest.approx(expected.coef, rel=0.02 if expected.l2 else 1e-6)
