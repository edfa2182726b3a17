"""Categorical columns: ids, level order and variants of one level."""

import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import HOUSES, fit, join_notes, to_csv, write_text
from pytest import approx


def test_id_columns_are_dropped_and_numbers_can_be_categorical():
    frame = HOUSES.assign(owner=[f"owner {i}" for i in range(200)], garden=HOUSES.rooms > 3, rooms=HOUSES.rooms * 5.0)
    result = fit(frame.drop(columns=["sold", "city"]), "price", categorical="rooms", l2=0.1)
    assert list(result.coefficients) == [
        "area",
        *(f"rooms[{5 * n}]" for n in range(1, 7)),
        "garden[false]",
        "garden[true]",
    ]
    assert "'owner'" in join_notes(result)
    assert result.predict(write_text(to_csv(frame.astype({"rooms": int})))) == approx(result.predict(frame))


def test_case_and_unicode_variants_of_a_level_are_merged():
    cities = ["Oslo", "Oslo", "OSLO", "Orléans", "Orléans", unicodedata.normalize("NFD", "Orléans")]
    cities += ["New York", "New York", "New\u00a0York", "\uff2fslo"]
    result = fit({"city": cities, "y": [5, 5, 5, 3, 3, 3, 0, 0, 0, 5]}, "y")
    assert result.coefficients == approx({"city[Orléans]": 3, "city[Oslo]": 5})
    assert "'OSLO' as 'Oslo'" in join_notes(result)
    assert result.predict({"city": ["oslo", "NEW YORK"]}) == approx([5, 0], abs=1e-9)


@pytest.mark.parametrize(
    ("levels", "keywords"),
    [
        (["AA", "Aa"], {}),
        (["AABB", "AaBb", "aabb"], {}),
        (["AAA", "Aaa"], {}),
        (["OSLO", "Oslo"], {"categorical": "c"}),
    ],
)
def test_identifiers_are_case_sensitive(levels, keywords):
    result = fit({"c": levels * 3, "y": list(range(len(levels))) * 3}, "y", **keywords)
    assert result.predict({"c": levels}) == approx(range(len(levels)), abs=1e-9)
    assert "kept levels apart" in join_notes(result)


def test_integer_levels_that_tie_as_floats_are_sorted():
    ids = 2**60 + np.array([5, 1, 3])
    frame = pl.DataFrame({"id": np.tile(ids, 4), "y": np.arange(12.0)})
    result = fit(frame, formula="y ~ C(id)")
    assert result._original_fit.schema.levels["id"] == list(map(str, sorted(ids)))


def test_ordered_category_keeps_its_order():
    order = ["low", "unused", "medium", "high"]
    frame = pd.DataFrame({"size": pd.Categorical(["high", "low", "medium"] * 2, order, True), "y": [5, 1, 2] * 2})
    enum = pl.DataFrame({"size": pl.Series(frame["size"].tolist(), dtype=pl.Enum(order)), "y": frame.y})
    frame.to_parquet("a.parquet"), frame.to_feather("b.feather"), enum.write_parquet("c.parquet")
    for data in (frame, enum, "a.parquet", "b.feather", "c.parquet"):
        assert list(fit(data, "y").coefficients.items()) == [("size[medium]", approx(1)), ("size[high]", approx(4))]


@pytest.mark.parametrize(
    "levels",
    [
        *([cell.format(n) for n in range(10, 25)] for cell in ("{} Main St", "{}A", "100{}X", "{}th Ave")),
        [f"{n} AM" for n in range(1, 13)],
        [f"{row}{seat}" for row in range(1, 31) for seat in "ABCD"],
        [f"{1000 + n} {letters}" for n, letters in enumerate(["AB", "CD", "XZ", "KL"] * 5)],
        ["2 XL", "3 XL", "4 XL"],
        ["1 Series", "3 Series", "5 Series"],
        ["50:50", "60:40", "70:30"],
        ["00:00", "08:00", "16:00"],
        [f"1:{n}" for n in (*range(10, 60, 5), 80, 160)],
        [f"{home}:{away}" for home in range(6) for away in range(6)],
        [f"{hour:02}:{minute:02}-{hour:02}:{minute + 29}" for hour in range(24) for minute in (0, 30)],
        ["1/1200", "1/2500", "1/5000"],
        ["01-4410", "02-7730"],
        ["4410/01", "7730/02"],
        [f"{year}/{year - 1999:02}" for year in range(2005, 2013)],
    ],
    ids=lambda levels: levels[0],
)
def test_identifiers_that_resemble_quantities_or_dates_are_categorical(levels):
    y = np.arange(len(levels)) % 3
    result = fit({"c": levels * 2, "y": np.tile(y, 2)}, "y")
    assert all(term.startswith("c[") for term in result.coefficients)
    assert result.predict({"c": levels}) == approx(y, abs=1e-8)
