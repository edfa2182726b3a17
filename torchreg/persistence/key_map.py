"""Convert between attributes and saved keys by name, so that renaming or reordering fields cannot change a format."""

from collections.abc import Callable, Mapping
from typing import Any

type KeyMap = dict[str, str]  # saved key -> attribute name, in the order in which the keys are saved
type JsonObject = dict[str, Any]


def make_identity_map(*keys: str) -> KeyMap:
    return {key: key for key in keys}


def serialize_fields(source: Any, key_map: KeyMap) -> JsonObject:
    """Return the attributes of `source` by saved key."""
    return {key: getattr(source, name) for key, name in key_map.items()}


def parse_fields(saved: Mapping[str, Any], key_map: KeyMap, convert: Callable = lambda value: value) -> dict[str, Any]:
    """Return `convert` of each saved value by attribute name, as a constructor's keyword arguments."""
    return {name: convert(saved[key]) for key, name in key_map.items()}
