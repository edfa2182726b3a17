"""Encoding prediction data under a trained schema."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import HOUSES, fit, make_linear_data
from pytest import approx

from torchreg.config.options import Options
from torchreg.io.dataset import read_dataset
from torchreg.io.few_rows import encode_few_rows
from torchreg.io.inputs import Inputs
from torchreg.io.new_data import encode_new_data
from torchreg.runtime.process_group import SINGLE_PROCESS

X, Y = make_linear_data(60, 3)


def train_schema(data, y=None, **options):
    return read_dataset(Inputs(data, y), Options(validation=0.0, **options), SINGLE_PROCESS).schema


def test_single_row_encodes_identically_in_every_container():
    schema = train_schema(HOUSES, target="price")
    (expected,) = encode_new_data(HOUSES, schema, Options(na_values=("none",)))
    row = HOUSES[3:4]
    for data in (
        row,
        pl.from_pandas(row),
        row.iloc[0],
        row.iloc[0].to_dict(),
        row.to_dict("list"),
        row.to_dict("records"),
    ):
        for options in (Options(), Options(na_values=("none",))):
            (actual,) = encode_new_data(data, schema, options)
            assert (actual.x.tolist(), actual.codes.tolist()) == (
                expected.x[3:4].tolist(),
                expected.codes[3:4].tolist(),
            )


def test_series_row_matches_integer_and_uppercase_names():
    frame, result = pd.DataFrame(X), fit(X, Y)
    assert result.predict(frame.iloc[2]) == approx(result.predict(X)[2:3])
    result = fit(HOUSES, "price", features="area")
    assert result.predict(HOUSES.rename(columns=str.upper).iloc[2]) == approx(result.predict(HOUSES.area)[2:3])


def test_array_is_not_copied():
    (actual,) = encode_new_data(X, train_schema(X, Y), Options())
    assert np.shares_memory(actual.x, X)


def test_targets_and_weights_are_read_on_request():
    schema = train_schema(HOUSES, target="price", weight="rooms")
    (actual,) = encode_new_data(HOUSES, schema, Options(), with_target=True, with_weight=True)
    assert (actual.y, actual.weight) == (approx(HOUSES.price), approx(HOUSES.rooms))
    (unweighted,) = encode_new_data(HOUSES.drop(columns="rooms"), schema, Options(), with_weight=True)
    assert unweighted.weight is None


@pytest.mark.parametrize("degree", [1, 2])
def test_fast_path_agrees_with_the_table_encoder(degree):
    frame = HOUSES.assign(large=HOUSES.area > 3000, sold=HOUSES.sold + pd.Timedelta(hours=7))
    schema = train_schema(frame, target="price", categorical=("rooms",), degree=degree)
    (expected,) = encode_new_data(frame, schema, Options(), keep=["city"])
    actual = encode_few_rows(frame[:50], schema, with_weight=False)
    assert (actual.x, actual.codes.tolist()) == (approx(expected.x[:50], rel=1e-15), expected.codes[:50].tolist())


@pytest.mark.parametrize("column", ["area", "rooms", "city", "large", "sold"])
def test_fast_path_declines_or_agrees_for_every_cell_type(column):
    frame = HOUSES.assign(large=HOUSES.area > 3000)
    schema = train_schema(frame, target="price", categorical=("rooms",))
    numbers = [1, 3.0, np.int32(3), np.float32(0.5), np.nan, True, np.False_]
    texts = ["3", "3.0", "true", "TRUE", "Oslo", " oslo", "NA", "", None]
    times = [pd.Timestamp("2021-03-04 05:06"), pd.Timestamp("2021-03-04", tz="CET"), pd.NaT, pd.Timedelta(days=2)]
    accepted_count = 0
    for cell in (*numbers, *texts, *times):
        rows = [frame.iloc[0].to_dict() | {column: cell}]
        if (actual := encode_few_rows(rows, schema, with_weight=False)) is not None:
            (expected,) = encode_new_data(rows, schema, Options(), keep=["price"])
            assert actual.x == approx(expected.x, rel=1e-15, nan_ok=True)
            assert actual.codes.tolist() == expected.codes.tolist()
            accepted_count += 1
    assert accepted_count


def test_weight_in_a_later_row_mapping_is_read():
    schema = train_schema(HOUSES, target="price", features=("area",), weight="rooms")
    (actual,) = encode_new_data([{"area": 1.0}, {"area": 2.0, "rooms": 3}], schema, Options(), with_weight=True)
    assert actual.weight == approx([np.nan, 3], nan_ok=True)
