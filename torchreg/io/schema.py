"""The columns that a model reads: inferred from the training data, saved, and applied to all later data."""

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torchreg.formula.expression import Expression

MISSING_LEVEL = "NA"  # cannot collide with a real level, because this text is always a missing marker
BOOLEAN_LEVELS = ("false", "true")  # indexed by the value


def get_intercept_name(terms: Container[str]) -> str:
    """Return the intercept's name in tables, in parentheses if one of the term names `terms` is "intercept"."""
    return "(intercept)" if "intercept" in terms else "intercept"


def _load_expressions(saved: Iterable[Any]) -> list[Expression]:
    return list(map(Expression.from_data, saved))


# Each saved key's field in `Schema`, and the function that loads it. A key must not follow its field's rename.
_SAVED_FIELDS: dict[str, tuple[str, Any]] = {
    "numbers": ("numeric_names", list),
    "levels": ("levels", dict),
    "dates": ("date_formats", dict),
    "centuries": ("century_starts", dict),
    "units": ("units", dict),
    "vectors": ("vector_lengths", dict),
    "targets": ("target_names", list),
    "target_columns": ("target_columns", list),
    "weight": ("weight_column", None),
    "na_values": ("na_values", list),
    "decimal": ("decimal", None),
    "missing": ("missing_policy", None),
    "loose_levels": ("fuzzy_levels", bool),
    "legacy_levels": ("has_legacy_levels", bool),
    "width": ("source_column_count", int),
    "sparse": ("is_sparse", bool),
    "formula": ("formula", None),
    "combinations": ("crossed_columns", dict),
    "left": ("target_expressions", _load_expressions),
    "partial": ("partial_expressions", _load_expressions),
}


@dataclass
class Schema:
    numeric_names: list[str]  # the columns of x, including dates and vector elements
    levels: dict[str, list[str]] = field(default_factory=dict)  # of each category, the reference level first
    date_formats: dict[str, str | None] = field(default_factory=dict)  # None for a column with a date dtype
    century_starts: dict[str, int] = field(default_factory=dict)  # the earliest year that a two-digit year denotes
    units: dict[str, str] = field(default_factory=dict)  # of each quantity, duration or boolean column
    vector_lengths: dict[str, int] = field(default_factory=dict)  # of each list column, input or target
    target_names: list[str] = field(default_factory=lambda: ["y"])  # the columns of y
    target_columns: list[str] = field(default_factory=list)  # their source columns; empty if y was an array
    weight_column: str | None = None
    na_values: list[str] = field(default_factory=list)
    decimal: str | None = None  # the training data's decimal mark, if it was given or inferred
    missing_policy: str = "fill"
    fuzzy_levels: bool = True  # whether level lookup ignores letter case and Unicode form
    has_legacy_levels: bool = False  # as in release 0.2.0: 250.0 is the level 250 in any column, and 10,5 precedes 2,5
    source_column_count: int = 0  # all columns of the training data, including unused ones
    is_sparse: bool = False
    formula: str | None = None  # for display only
    crossed_columns: dict[str, list[str]] = field(default_factory=dict)  # of each category such as firm:year
    target_expressions: list[Expression] = field(default_factory=list)  # empty unless a formula transforms a target
    partial_expressions: list[Expression] = field(default_factory=list)  # factors with a restricted domain

    @property
    def input_names(self) -> list[str]:
        """Numeric inputs, then categories, without duplicates: a formula may use a column as both."""
        return list(dict.fromkeys([*self.numeric_names, *self.levels]))

    @property
    def category_columns(self) -> list[str]:
        """The source columns of the categories: firm and year for the category firm:year."""
        return [column for name in self.levels for column in self.crossed_columns.get(name, [name])]

    @functools.cached_property
    def level_codes(self) -> dict[str, dict[str, int]]:
        """For each category, the code of each level. Cached, so `levels` must be final."""
        return {name: {level: code for code, level in enumerate(levels)} for name, levels in self.levels.items()}

    def expand_vectors(self, columns: Iterable[str]) -> list[str]:
        """Replace each vector column `v` by its elements `v[0]`, `v[1]` and so on."""
        names: list[str] = []
        for name in columns:
            length = self.vector_lengths.get(name)
            names += [name] if length is None else [f"{name}[{index}]" for index in range(length)]
        return names

    def collapse_vectors(self, elements: Sequence[str]) -> list[str]:
        """The inverse of `expand_vectors`."""
        columns = []
        index = 0
        while index < len(elements):
            stem = elements[index].removesuffix("[0]")
            columns.append(stem if stem in self.vector_lengths else elements[index])
            index += self.vector_lengths.get(stem, 1)
        return columns

    def select_target(self, index: int) -> "Schema":
        name = self.target_names[index]
        columns = [name] if name in self.target_columns else []
        if expressions := self.target_expressions[index : index + 1]:
            columns = expressions[0].columns
        return replace(self, target_names=[name], target_columns=columns, target_expressions=expressions)

    def to_dict(self) -> dict[str, Any]:
        """Serialize in format 2."""
        saved = {key: getattr(self, name) for key, (name, _) in _SAVED_FIELDS.items()}
        return saved | {key: list(map(Expression.to_data, saved[key])) for key in ("left", "partial")}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Schema":
        """Deserialize format 1 or 2. Corrupt input raises KeyError, TypeError or ValueError."""
        if "targets" not in saved:  # format 1 has one target, and matches levels exactly
            columns = [] if saved["target"] is None else [saved["target"]]
            saved = {**saved, "targets": columns or ["y"], "target_columns": columns, "loose_levels": False}
            saved |= {"centuries": {}, "units": {}, "vectors": {}}
        saved = {"formula": None, "combinations": {}, "left": (), "partial": (), "legacy_levels": True, **saved}
        return cls(**{name: load(saved[key]) if load else saved[key] for key, (name, load) in _SAVED_FIELDS.items()})
