"""The public `Result`: summaries, residuals and single targets."""

import pickle

import numpy as np
import pytest
import torch
from helpers import fit, get_saved_solution, make_houses, make_linear_data
from pytest import approx

import torchreg
from torchreg import InputError

DATA = make_houses(150).drop(columns="sold").assign(street=np.arange(150) // 5)


def test_summary_lists_every_term():
    result = fit(*make_linear_data(column_count=60))
    assert set(result.terms) <= set(result.summary().split())
    assert not set(result.terms) <= set(str(result).split())


def test_residuals_keep_every_row_and_the_input_type():
    frame = DATA.assign(price=DATA.price.mask(DATA.index == 3))
    result = fit(frame, "price")
    assert result.residuals(frame) == approx(frame.price.to_numpy() - result.predict(frame), nan_ok=True)
    x, y = map(torch.tensor, make_linear_data())
    result = fit(x, y)
    assert torch.allclose(result.residuals(x, y), y - result.predict(x))
    assert torch.allclose(result.residuals((x, y)), y - result.predict(x))
    with pytest.raises(InputError, match="needs targets"):
        result.residuals(x)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_selected_target_equals_single_target_fit(is_loaded):
    multi_target = fit(DATA, ["price", "area"], validation=0.2)
    expected = fit(DATA, "area", exclude=["price"], validation=0.2)
    multi_target = torchreg.load(multi_target.save("many", report=False)) if is_loaded else multi_target
    for actual in (
        multi_target["area"],
        multi_target[np.int64(1)],
        torchreg.load(multi_target[-1].save("one", report=False)),
    ):
        assert actual.coefficients == approx(expected.coefficients)
        assert actual.table()["p"] == approx(expected.table()["p"])
        assert actual.test("city")["f"] == approx(expected.test("city")["f"])
        assert actual.predict(DATA, 0.9) == approx(expected.predict(DATA, 0.9))
        assert actual.residuals(DATA) == approx(expected.residuals(DATA))
        assert get_saved_solution(actual)["validation"] == approx(get_saved_solution(expected)["validation"])
        assert "area" in actual.summary()
    with pytest.raises(KeyError, match="Did you mean 'price'"):
        multi_target["prize"]
    with pytest.raises(InputError, match=r"result\['price'\]"):
        multi_target.table()


def test_table_follows_a_change_to_the_models_scale():
    result = fit(*make_linear_data())
    original_estimates = result.table()["estimate"]
    result.model.scale.mul_(2)
    assert result.table()["estimate"][1:] == approx(np.array(original_estimates[1:]) / 2)


def test_model_is_trainable_after_a_first_prediction_in_inference_mode():
    x, y = map(torch.tensor, make_linear_data())
    result = fit(x, y)
    with torch.inference_mode():
        result.predict(x)
    result.model(x).sum().backward()
    assert result.model.bias.grad.tolist() == [len(y)]


def test_result_can_be_pickled_before_its_model_is_built():
    result = fit(DATA, "price", degree=2)
    assert pickle.loads(pickle.dumps(result)).predict(DATA) == approx(result.predict(DATA), rel=1e-12)
