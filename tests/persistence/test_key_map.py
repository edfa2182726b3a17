"""Saved keys map to attributes by name."""

from collections import namedtuple

from torchreg.persistence.key_map import parse_fields, serialize_fields


def test_field_order_affects_neither_saving_nor_loading():
    key_map = {"rows": "row_count", "rank": "rank"}
    for field_names in (["row_count", "rank"], ["rank", "row_count"]):
        record_type = namedtuple("Record", field_names)
        record = record_type(row_count=100, rank=3)
        saved = serialize_fields(record, key_map)
        assert list(saved.items()) == [("rows", 100), ("rank", 3)]
        assert record_type(**parse_fields(saved, key_map)) == record
