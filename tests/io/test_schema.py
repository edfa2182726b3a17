"""Serialization of the schema."""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np
from helpers import HOUSES

from torchreg.config.options import Options
from torchreg.io.dataset import read_dataset
from torchreg.io.inputs import Inputs
from torchreg.io.new_data import encode_new_data
from torchreg.io.schema import Schema
from torchreg.runtime.process_group import SINGLE_PROCESS


def read_saved_schema(run):
    return json.loads((Path(__file__).parents[1] / "runs" / run / "model.json").read_text())["schema"]


def test_every_field_round_trips_through_json():
    frame = HOUSES.assign(v=list(np.ones((200, 2))), born="25/03/25", power=[f"{i} kW" for i in range(200)])
    schema = read_dataset(Inputs(frame), Options(target="price"), SINGLE_PROCESS).schema
    assert len(schema.to_dict()) == len(fields(Schema))
    assert Schema.from_dict(json.loads(json.dumps(schema.to_dict()))) == schema


def test_format_1_schema_keeps_its_encoding_rules():
    schema = Schema.from_dict(read_saved_schema("format_1"))
    rows = {"area": [1, 1], "rooms": [1, 1], "sold": ["25/03/39", "25/03/40"], "city": ["Oslo", "OSLO"]}
    (actual,) = encode_new_data(rows, schema, Options())
    assert (schema.target_names, actual.codes[:, 0].tolist()) == (["price"], [2, -1])
    assert actual.x[:, 2].tolist() == np.array(["2039-03-25", "1940-03-25"], "datetime64[D]").astype(int).tolist()


def test_format_2_keys_and_values_are_unchanged():
    saved = read_saved_schema("format_2_formula")
    assert json.loads(json.dumps(Schema.from_dict(saved).to_dict())) == saved | {"legacy_levels": True}
