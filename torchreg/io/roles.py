"""Assign each column of the training data its role: input, target or weight."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from torchreg.config.options import Options
from torchreg.errors import InputError, format_names
from torchreg.formula.parser import Formula, parse_formula
from torchreg.io.columns import resolve_columns
from torchreg.io.readers.sources import Source


@dataclass(frozen=True)
class ColumnRoles:
    inputs: list[str]
    categorical: list[str]  # inputs that the user declared categorical
    targets: list[str]  # empty if the targets were passed as an array
    weight: str | None
    explicit_inputs: Collection[str]  # inputs that the user named, which are never dropped as ids
    formula: Formula | None

    @property
    def has_implicit_inputs(self) -> bool:
        return not self.explicit_inputs or any(name not in self.explicit_inputs for name in self.inputs)

    def check_row_counter(self, name: str, head: np.ndarray) -> list[str]:
        """Return a warning if `head`, the first values of the implicit input `name`, counts up from 0 or 1."""
        if len(self.inputs) < 2 or name in self.explicit_inputs:
            return []
        is_conclusive = len(head) >= 20 or name.casefold() in ("id", "no", "index", "row")
        if not (is_conclusive and head[0] in (0, 1) and (np.diff(head) == 1).all()):
            return []
        return [f"{name!r} counts the rows and is an input. If it is only an id, leave it out with --exclude {name!r}."]


def assign_roles(source: Source, options: Options, reserved: Collection[str]) -> ColumnRoles:
    """Resolve the column names in `options`. A `reserved` column is an input only if the user names it as one."""
    exact_names = set(source.names) if options.formula else ()

    def resolve(*names: str | None) -> list[str]:
        requested = [name for name in names if name is not None]
        return list(dict.fromkeys(resolve_columns(requested, source.names, source.label, source.hint)))

    targets = resolve(options.target, *options.targets)
    weights = resolve(options.weight)
    features = resolve(*options.features)
    excluded = set(resolve(*options.exclude))
    categorical = resolve(*options.categorical)
    assigned = {*excluded, *targets, *weights, *reserved}
    inputs = [name for name in source.names if name not in assigned] if assigned else source.names
    explicit_inputs: Collection[str] = frozenset(features)
    formula = None
    if options.formula:
        formula = parse_formula(options.formula, lambda name: name if name in exact_names else resolve(name)[0], inputs)
        inputs = formula.input_columns
        explicit_inputs = formula.explicit_columns
        targets = formula.target_columns or targets
        categorical = list(dict.fromkeys([*categorical, *formula.categorical_columns]))
        _validate_formula_roles(formula, targets, excluded)
    elif conflicts := [name for name in targets if name in features]:
        raise InputError(f"{conflicts[0]!r} is the target. Remove it from --features.")
    elif features:
        inputs = [name for name in features if name not in excluded]
    if unused := [name for name in categorical if name not in inputs]:
        selector = "the formula" if formula else "--features"
        raise InputError(f"--categorical names {format_names(unused)}, which is no input. Name it in {selector} too.")
    return ColumnRoles(inputs, categorical, targets, weights[0] if weights else None, explicit_inputs, formula)


def _validate_formula_roles(formula: Formula, targets: list[str], excluded: Collection[str]) -> None:
    inputs = set(formula.input_columns)
    if not inputs:
        raise InputError(f"The formula {formula.text[:100]!r} has no column to predict from. Add one after ~.")
    if conflicts := [name for name in excluded if name in inputs]:
        raise InputError(f"The formula uses {conflicts[0]!r}, which --exclude names. Change one of the two.")
    for columns in [target.columns for target in formula.targets] or [[name] for name in targets]:
        if len(columns) == 1 and columns[0] in inputs:
            raise InputError(f"{columns[0]!r} is the target. Remove it from the formula's right side.")
