"""Column names: lookup, and collisions with generated term names."""

import numpy as np
import pandas as pd
import pytest
from helpers import HOUSES, fit, get_coefficients, to_csv, write_text
from pytest import approx

from torchreg import InputError


def test_names_match_inexactly_or_get_a_suggestion():
    assert list(fit(HOUSES, " PRICE ", features=["Area"]).coefficients) == ["area"]
    with pytest.raises(InputError, match="Did you mean 'price'"):
        fit(HOUSES, "prise")
    with pytest.raises(InputError, match="could be 'price', 'Price'"):
        fit(HOUSES.assign(Price=1), "PRICE")
    with pytest.raises(InputError, match=r"with target.*'area', 'rooms'"):
        fit(HOUSES)


def test_names_are_not_treated_as_regular_expressions():
    frame = HOUSES.rename(columns={"area": "^a.*$", "rooms": "*", "city": "^c$"})
    for data in (frame, write_text(to_csv(frame, sep=";", decimal=","))):
        assert get_coefficients(fit(data, "price")) == approx(get_coefficients(fit(HOUSES, "price")))


def test_comma_separated_names_get_a_hint():
    with pytest.raises(InputError, match="Separate names with spaces"):
        fit(HOUSES, "price", features="area,rooms")


def test_column_named_like_a_generated_term_keeps_its_coefficient():
    names = ["a", "b", "a*b", "a^2", "c[v]"]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 5)), columns=names).assign(c=["u", "v"] * 100)
    y = 5 * frame["a*b"] + 3 * frame.a * frame.b + 2 * frame["a^2"] + 7 * frame["c[v]"] + 4 * (frame.c == "v")
    actual = {term: value for term, value in fit(frame, y, degree=2).coefficients.items() if abs(value) > 1e-9}
    assert actual == approx({"'a*b'": 5, "a*b": 3, "'a^2'": 2, "'c[v]'": 7, "c[v]": 4})


def test_column_named_intercept_has_a_separate_summary_row():
    result, plain = (fit(HOUSES.rename(columns={"rooms": name}), "price") for name in ("intercept", "rooms"))
    rows, expected = (
        {line.split()[0]: line.split()[1:] for line in str(summary).splitlines() if line} for summary in (result, plain)
    )
    assert (rows["(intercept)"], rows["intercept"]) == (expected["intercept"], expected["rooms"])
