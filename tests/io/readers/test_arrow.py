"""Parquet and Arrow files: pandas metadata, and types that polars lacks."""

import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import HOUSES, fit, join_notes
from pyarrow import feather, parquet
from pytest import approx

from torchreg.io.readers.arrow_types import convert_arrow_types


@pytest.mark.parametrize(
    ("name", "write"), [("t.parquet", pd.DataFrame.to_parquet), ("t.feather", feather.write_feather)]
)
def test_pandas_index_and_categories_are_restored(name, write):
    frame = HOUSES.astype({"rooms": "category"}).set_index(pd.Index(HOUSES.index**2, name="key"))
    write(frame, name)
    result = fit(name, "price")
    assert result.coefficients == approx(fit(frame, "price").coefficients)
    assert "rooms[2]" in result.coefficients
    assert "Left out 'key'" in join_notes(result)


def test_decimal256_and_time_zones_are_converted():
    x = pa.array([decimal.Decimal(f"{value}.5") for value in (1, 2, 4, 3)], pa.decimal256(50, 2))
    when = pa.array([0, 86_400, 86_400, 5 * 86_400], pa.timestamp("s", "+05:30"))
    table = pa.table({"x": x, "when": when, "y": [2, 7, 11, 21]})
    parquet.write_table(table, "t.parquet")
    for data in ("t.parquet", table.to_pandas()):
        assert fit(data, "y").coefficients == approx({"x": 2, "when": 3})


@pytest.mark.parametrize("order", [[2, 10, 11], ["low", "mid", "high"]])
def test_partitioned_categorical_stays_a_category(order):
    frame = pd.DataFrame({"c": pd.Categorical(order * 2, order), "y": [1, 4, 9] * 2})
    frame.to_parquet("d", partition_cols=["c"])
    assert fit("d", "y").coefficients == approx(fit(frame, "y").coefficients)


@pytest.mark.parametrize("partition_cols", [None, ["x"]])
def test_ordered_categorical_keeps_its_reference_level(partition_cols):
    cells = pd.Categorical([None, "high", "mid", "low", "mid", "high", "low"], ["low", "mid", "high"], ordered=True)
    frame = pd.DataFrame({"x": range(7), "c": cells, "y": [None, 10, 6, 4, 8, 14, 7]})
    frame.to_parquet("t.parquet", partition_cols=partition_cols, row_group_size=1)
    result = fit("t.parquet", "y")
    assert result.coefficients == approx({"x": 1, "c[mid]": 3, "c[high]": 8})
    assert "order of the levels" not in join_notes(result)


def test_level_order_survives_an_empty_first_file():
    frame = pd.DataFrame({"c": pd.Categorical(list("abab"), ["b", "a"], ordered=True), "y": [1, 4, 1, 4]})
    frame[:0].to_parquet("0.parquet")
    frame.to_parquet("1.parquet")
    assert fit("*.parquet", "y").coefficients == approx({"c[a]": -3})


def test_order_of_integer_levels_is_kept_by_feather_and_reported_for_parquet():
    frame = pd.DataFrame({"c": pd.Categorical([1, 2, 3] * 2, [3, 1, 2], ordered=True), "y": [1, 4, 9] * 2})
    frame.to_feather("t.feather")
    assert fit("t.feather", "y").coefficients == approx({"c[1]": -8, "c[2]": -5})
    frame.to_parquet("t.parquet")
    assert "Parquet did not store the order of the levels of 'c'" in join_notes(fit("t.parquet", "y"))


def test_fixed_shape_tensor_is_a_vector():
    values = np.random.default_rng(0).standard_normal((8, 2, 2))
    table = pa.table({"v": pa.FixedShapeTensorArray.from_numpy_ndarray(values), "y": values[:, 0, 1]})
    parquet.write_table(table, "t.parquet")
    for data in ("t.parquet", table):
        assert fit(data, "y").coefficients == approx({"v[0]": 0, "v[1]": 1, "v[2]": 0, "v[3]": 0}, abs=1e-9)


@pytest.mark.parametrize("frequency", ["Q-MAR", "Y-JUN", "W-WED", "2M", "min"])
def test_periods_become_their_starts(frequency):
    periods = pd.Series([*pd.period_range("2020-01", periods=3, freq=frequency), None], dtype=f"period[{frequency}]")
    periods.to_frame("p").to_parquet("t.parquet")
    actual = convert_arrow_types(parquet.read_table("t.parquet"))["p"]
    assert actual.to_pylist() == [*periods[:3].dt.start_time, None]
