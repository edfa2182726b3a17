"""Targets and weights that are passed as pandas objects."""

import numpy as np
import pandas as pd
import pytest
from helpers import HOUSES, fit, get_coefficients, join_notes
from pytest import approx

from torchreg import InputError


def test_target_series_of_the_frame_is_not_an_input():
    assert fit(HOUSES, HOUSES.price).coefficients == fit(HOUSES, "price").coefficients
    assert list(fit(pd.DataFrame(np.eye(3)[:, :2]), 0).coefficients) == ["x1"]


def test_series_with_a_permuted_index_raises_input_error():
    ordered = HOUSES.sort_values("area")[["area"]]
    with pytest.raises(InputError, match="target has the data's index in another order"):
        fit(ordered, HOUSES.price)
    with pytest.raises(InputError, match="weight has the data's index in another order"):
        fit(ordered, HOUSES.price[ordered.index], weight=HOUSES.rooms)
    with pytest.raises(InputError, match="weight has the data's index in another order"):
        fit(HOUSES[["area"]], HOUSES.price, validation=(ordered, HOUSES.price[ordered.index], HOUSES.rooms))
    sample = HOUSES.sample(50, random_state=0)
    assert get_coefficients(fit(sample[["area"]].reset_index(drop=True), sample.price)) == approx(
        np.polyfit(sample.area, sample.price, 1)[0]
    )


def test_input_equal_to_the_target_gets_a_warning():
    assert "'price' alone fits perfectly" in join_notes(fit(HOUSES, HOUSES.price.to_numpy()))
    assert not join_notes(fit(HOUSES, 2 * HOUSES.area + HOUSES.rooms))


def test_target_named_like_an_input_gets_a_warning():
    assert "has the name of 'price', which is still an input" in join_notes(fit(HOUSES, np.log(HOUSES.price)))
    assert not join_notes(fit(HOUSES, np.log(HOUSES.price), exclude="price"))
