"""The value types of options and arguments: how each is parsed, and the error for an invalid value."""

import codecs
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torchreg.errors import InputError

CURVES = ("linear", "logarithmic", "exponential", "logistic")  # simplest first
LOSS_NAMES = ("mse", "mae", "huber", "quantile")
SCHEDULES = ("auto", "constant", "inverse-time", "bold-driver", "line-search", "cosine")


@dataclass(frozen=True)
class OptionType:
    """Accepts one of `choices`, or any value for which `convert` succeeds and the result `is_valid`."""

    description: str
    convert: Callable[[Any], Any] | None = None
    is_valid: Callable[[Any], Any] = lambda value: True
    choices: tuple[str, ...] = ()

    def parse(self, value: Any) -> Any:
        """Return the lowercase choice or converted `value`. Raise ValueError, TypeError or LookupError if invalid."""
        if isinstance(value, str) and value.lower() in self.choices:
            return value.lower()
        if self.convert is None or not self.is_valid(converted := self.convert(value)):
            raise ValueError(value)
        return converted

    def with_choice(self, choice: str) -> "OptionType":
        return replace(self, description=f"{self.description}, or {choice}", choices=(choice,))


def make_choice_type(*choices: str) -> OptionType:
    return OptionType("one of " + ", ".join(choices), choices=choices)


def format_flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def parse_option(key: str, option_type: OptionType, value: Any) -> Any:
    """Return `value` converted to `option_type`, or raise an `InputError` that names the flag of `key`."""
    try:
        return option_type.parse(value)
    except InputError as error:
        raise InputError(f"{format_flag(key)} {error}") from None
    except (TypeError, ValueError, LookupError, OverflowError):
        actual = repr(value) if len(repr(value)) < 60 else f"a {type(value).__name__}"
        raise InputError(f"{format_flag(key)} must be {option_type.description}, not {actual}.") from None


def _to_float(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(number := float(value)):
        raise ValueError(value)
    return number


def _to_integer(value: Any) -> int:
    if not (number := _to_float(value)).is_integer():
        raise ValueError(value)
    return int(value if str(value).strip().isdecimal() else number)  # a float rounds integers above 2**53


def _to_text(value: Any) -> str:
    if isinstance(value, Iterable) and not isinstance(value, str):
        raise TypeError(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _to_names(value: Any) -> tuple[str, ...]:
    is_scalar = isinstance(value, str) or not isinstance(value, Iterable)
    return tuple(map(_to_text, [value] if is_scalar else value))


def _to_fraction_or_path(value: Any) -> float | str:
    """Return a number or a percentage such as "20%" as a float, and any other `value` as a path string."""
    try:
        return float(value[:-1]) / 100 if isinstance(value, str) and value.endswith("%") else float(value)
    except (TypeError, ValueError):
        return _to_text(value)


def _to_penalty(value: Any) -> float | tuple[float, ...] | dict[str, float]:
    """Return one penalty, a grid of distinct ones in descending order, or a penalty for each target's name."""
    if isinstance(value, Mapping):
        return _to_target_penalties(value.items())
    if isinstance(value, str) and "=" in value:
        return _to_target_penalties(item.strip().rsplit("=", 1) for item in value.split(","))
    if isinstance(value, str) and "," in value:
        value = value.removesuffix(",").split(",")
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str) or not isinstance(value, Iterable):
        return NON_NEGATIVE_NUMBER.parse(value)
    return tuple(sorted(set(map(NON_NEGATIVE_NUMBER.parse, value)), reverse=True))


def _to_target_penalties(items: Iterable[Any]) -> dict[str, float]:
    penalties = {}
    for name, value in items:
        if str(name) in penalties:
            raise InputError(f"names the target {name!r} twice.")
        try:
            penalties[str(name)] = NON_NEGATIVE_NUMBER.parse(value)
        except (TypeError, ValueError):
            raise InputError(f"of the target {name!r} must be a non-negative number, not {value!r:.60}.") from None
    return penalties


def _to_separator(value: Any) -> str:
    return {"tab": "\t", "\\t": "\t", "space": " ", "whitespace": " "}.get(value, _to_text(value))


TEXT = OptionType("text", _to_text)
NAME_LIST = OptionType("a list", _to_names)
BOOLEAN = OptionType("true or false", {True: True, False: False}.__getitem__)
BOOLEAN_OR_NAME_LIST = OptionType("true, or a list of columns", lambda v: v if isinstance(v, bool) else _to_names(v))
POSITIVE_INTEGER = OptionType("a positive integer", _to_integer, lambda number: number >= 1)
NON_NEGATIVE_INTEGER = OptionType("a non-negative integer", _to_integer, lambda number: number >= 0)
POSITIVE_NUMBER = OptionType("a number above 0", _to_float, lambda number: number > 0)
NON_NEGATIVE_NUMBER = OptionType("a non-negative number", _to_float, lambda number: number >= 0)
NONZERO_NUMBER = OptionType("a nonzero number", _to_float, bool)
FRACTION = OptionType("a number between 0 and 1", _to_float, lambda number: 0 < number < 1)
FRACTION_OR_PATH = OptionType(
    "a fraction from 0 to below 1, or a file", _to_fraction_or_path, lambda value: type(value) is str or 0 <= value < 1
)
PENALTY = OptionType(
    "a non-negative number, a list such as 0.01,0.1,1, a number for each target such as a=0.1,b=1",
    _to_penalty,
    lambda penalty: penalty not in ((), {}),
).with_choice("auto")
FOLD_COUNT = OptionType("an integer from 1 to 100", _to_integer, lambda number: 1 <= number <= 100)
DEGREE = OptionType("an integer from 1 to 100", _to_integer, lambda number: 1 <= number <= 100).with_choice("auto")
SEPARATOR = OptionType("one character, tab or space", _to_separator, lambda text: len(text.encode()) == 1)
ENCODING = OptionType("the name of an encoding, such as utf-8 or cp1252", _to_text, codecs.lookup)
