"""JSON Lines and JSON arrays of objects, as Python's json module writes them."""

import json
import math

import pytest
from helpers import fit, join_notes, write_text
from pytest import approx

from torchreg import InputError
from torchreg.config.options import Options
from torchreg.io.readers.sources import open_source

RECORDS = [{"x": x, "c": 'a "NaN' if x % 2 else "a", "y": 2 * x + x % 2} for x in range(6)]
SERIALIZERS = {
    "t.jsonl": lambda records: "\n".join(map(json.dumps, records)),
    "t.json": lambda records: json.dumps(records, indent=2),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", SERIALIZERS)
def test_nan_is_a_missing_cell(name, encoding):
    text = SERIALIZERS[name]([*RECORDS, {"x": 9, "c": "a", "y": math.nan}])
    assert fit(write_text(text, name, encoding), "y").coefficients == approx({"x": 2, 'c[a "NaN]': 1})


@pytest.mark.parametrize("name", SERIALIZERS)
def test_infinity_is_named_with_its_row(name):
    text = SERIALIZERS[name]([*RECORDS, {"x": -math.inf, "c": "a", "y": 1}])
    with pytest.raises(InputError, match=r"row 7, column 'x'.*infinite"):
        fit(write_text(text, name), "y")


@pytest.mark.parametrize("name", SERIALIZERS)
def test_cp1252_gives_a_warning(name):
    text = SERIALIZERS[name](RECORDS).replace('"x"', '"é"')
    assert f"Read {name} as cp1252" in join_notes(fit(write_text(text, name, "cp1252"), "y"))


@pytest.mark.parametrize("text", ["", "[]", "[{}]"])
def test_file_without_rows_raises_input_error(text):
    with pytest.raises(InputError, match=r"t\.json"):
        fit(write_text(text, "t.json"), "y")


def test_key_of_a_last_line_without_a_line_break_is_a_column():
    path = write_text('{"y": 1}\n{"y": 1}\n{"c": "a", "y": 4}', "t.jsonl")
    assert set(open_source(path, Options()).names) == {"y", "c"}
