"""User-facing exceptions, and the formatting helpers that their messages share."""

import difflib
import errno
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# The choices that options accept. Any other word after a flag belongs to the sentence.
_CHOICES = (
    "auto|fill|drop|error|random|ordered|permuted|linear|logarithmic|exponential|logistic|mse|mae|huber|quantile|one-se|"
    "min|classical|robust|hc1|cluster|hac|sgd|exact|both|constant|inverse-time|bold-driver|line-search|cosine|full|"
    "cpu|cuda|gpu|mean|none|tab|utf-8|cp125[0-8]|gbk"
)
_BOOLEAN_KEYS = ("interaction_only", "json", "original_scale", "positive", "quiet", "refit")
_QUOTED = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_NUMBER = r"-?\d+(?:\.\d+)?(?:e-?\d+)?"
_VALUE = rf"(?:{_QUOTED}|(?:{_NUMBER}(?:,{_NUMBER})*|{_CHOICES}|[A-Z]+|%\S*[A-Za-z])(?![\w-]))"
_FLAG = rf"{_QUOTED}|(?<![^\s(])--(?P<key>[a-z][a-z0-9-]*)(?: (?P<values>{_VALUE}(?: or {_VALUE})*))?"


class InputError(ValueError):
    """The data or the options are invalid. The message says what, where and what to change."""


class ResourceLimitError(InputError):
    """The job exceeds the available memory or a size limit. `hint` says what to change."""

    def __init__(self, reason: str, hint: str) -> None:
        super().__init__(reason, hint)
        self.reason = reason
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.reason} {self.hint}"


class TrainingError(RuntimeError):
    """The input was valid, but training could not finish."""


class DivergenceError(TrainingError):
    @classmethod
    def from_learning_rate(cls, lr: float | None) -> "DivergenceError":
        rate = "its learning rate" if lr is None else f"the learning rate {lr:g}"
        return cls(f"SGD diverged with {rate}. Lower --lr, or omit --lr and --schedule to have them chosen.")


def make_write_error(path: object, error: OSError) -> TrainingError:
    is_full = error.errno == errno.ENOSPC
    hint = "Make room on the disk, or choose another directory" if is_full else "Choose another path"
    return TrainingError(f"Could not write {path}: {error.strerror or error}. {hint}.")


def format_names(names: Sequence[str], limit: int = 8) -> str:
    """Quote and join the first `limit` names, as in "'a', 'b' and 3 more"."""
    text = ", ".join(repr(name) for name in names[:limit])
    return text if len(names) <= limit else f"{text} and {len(names) - limit:,} more"


def format_count(count: int, noun: str) -> str:
    """Return "1 row" or "1,200 rows" for the singular `noun` "row"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggest_name(name: str, candidates: Sequence[str]) -> str:
    """Return " Did you mean ...?" with the candidate closest to `name`, or "" if none is close."""
    by_casefold = {candidate.casefold(): candidate for candidate in candidates[:10_000]}
    matches = difflib.get_close_matches(name.casefold(), by_casefold, n=1, cutoff=0.7)
    return f" Did you mean {by_casefold[matches[0]]!r}?" if matches else ""


def escape_control_characters(text: str) -> str:
    """Make user-supplied text safe to print: it must not send escape sequences to a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def convert_flags_to_keywords(message: str) -> str:
    """Rewrite flags as Python keywords: `--missing drop` becomes `missing="drop"`. Quoted text is unchanged."""

    def format_literal(match: re.Match[str]) -> str:
        value = match[0]
        if re.fullmatch(rf"{_NUMBER}(?:,{_NUMBER})+", value):
            return f"[{value.replace(',', ', ')}]"
        return value if re.fullmatch(f"{_QUOTED}|{_NUMBER}", value) else f'"{value}"'

    def format_keyword(match: re.Match[str]) -> str:
        if match["key"] is None:
            return match[0]
        key = match["key"].replace("-", "_")
        suffix = match.string[match.end("key") : match.end()]
        if key.startswith("no_"):
            return f"{key.removeprefix('no_')}=False{suffix}"
        if key in _BOOLEAN_KEYS:
            return f"{key}=True{suffix}"
        return f"{key}={re.sub(_VALUE, format_literal, match['values'])}" if match["values"] else key

    return re.sub(_FLAG, format_keyword, message)


@contextmanager
def translate_error_flags() -> Iterator[None]:
    """For Python entry points: apply `convert_flags_to_keywords` to errors, whose messages are written with flags."""
    try:
        yield
    except ResourceLimitError as error:
        error.reason, error.hint = map(convert_flags_to_keywords, (error.reason, error.hint))
        error.args = (error.reason, error.hint)
        raise
    except (InputError, TrainingError) as error:
        error.args = (convert_flags_to_keywords(str(error)),)
        raise
