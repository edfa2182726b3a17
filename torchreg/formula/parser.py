"""Parses a formula's text into terms. formulaic builds the syntax tree, and its evaluator is never used."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torchreg.errors import InputError
from torchreg.formula.expression import Expression, make_column
from torchreg.formula.factors import Factor, parse_factor

MAX_CHARACTERS = 100_000
MAX_FORMULA_TERMS = 20_000
MAX_EXPANSION_STEPS = 20 * MAX_FORMULA_TERMS  # intermediate terms, including duplicates
SYNTAX_HINT = "Write one like 'log(y) ~ a*b + I(c^2) | firm', with backticks around a name that is no identifier."
BOOLEANS = {"True": "True", "TRUE": "True", "False": "False", "FALSE": "False"}
TOKEN = re.compile(
    r"""(?P<literal>"[^"]*"|'[^']*'|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.]))"""
    r"|`(?P<quoted>[^`]+)`|(?P<name>\.?\w[\w.]*)(?P<call_or_keyword>\s*(?:\(|=(?!=)))?|\S"
)

type Term = tuple[Factor, ...]  # the intercept has no factors
type TermSet = dict[frozenset[Factor], Term]  # an ordered set, in which a:b equals b:a
type Node = Any  # formulaic's ASTNode or Token


@dataclass(frozen=True)
class Formula:
    text: str
    targets: list[Expression]  # the left side. Empty if the target is passed separately
    terms: list[Term]  # main effects first
    absorbed: dict[str, list[str]]  # each category after |, with its source columns
    intercept: bool
    explicit_columns: frozenset[str]  # those that `text` names, as opposed to those from `.`

    @property
    def factors(self) -> list[Factor]:
        return _deduplicate(itertools.chain.from_iterable(self.terms))

    @property
    def target_columns(self) -> list[str]:
        return _deduplicate(name for target in self.targets for name in target.columns)

    @property
    def input_columns(self) -> list[str]:
        return _deduplicate((name for factor in self.factors for name in factor.expression.columns), self.absorbed)

    @property
    def categorical_columns(self) -> list[str]:
        """The columns that are categories, whatever their dtype."""
        declared = (factor.expression.name for factor in self.factors if factor.kind == "C")
        nodes = (node for factor in self.factors for node in factor.expression.iter_nodes())
        return _deduplicate(declared, (node.name for node in nodes if node.operation == "level"), self.absorbed)

    @property
    def numeric_columns(self) -> list[str]:
        """The columns that are numeric, unless they contain text."""
        nodes = (node for factor in self.factors if factor.kind != "C" for node in factor.expression.iter_nodes())
        return _deduplicate(node.name for node in nodes if node.operation == "column")

    @property
    def reference_levels(self) -> dict[str, str]:
        """The reference levels that C() sets, by column. A category has the same one in all its terms."""
        levels: dict[str, str] = {}
        for kind, expression, level in self.factors:
            if kind == "C" and level is not None and levels.setdefault(expression.name, level) != level:
                raise InputError(f"The formula gives {expression.name!r} two reference levels. Keep one.")
        return levels

    @property
    def absorbed_interactions(self) -> dict[str, list[str]]:
        """The absorbed categories that have a level for each combination of several columns."""
        return {name: columns for name, columns in self.absorbed.items() if len(columns) > 1}


def parse_formula(
    text: str, resolve_column: Callable[[str], str] = str, available_columns: Sequence[str] = ()
) -> Formula:
    """`resolve_column` maps a name in `text` to the data's. `.` expands to `available_columns` with no other role."""
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser

    if len(text) > MAX_CHARACTERS:
        raise InputError(f"The formula has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Use '.'.")
    excerpt = repr(text if len(text) <= 100 else text[:100] + "...")
    if "~" not in text:
        raise InputError(f"The formula {excerpt} has no ~. {SYNTAX_HINT}")
    source, columns = _to_python_syntax(text, resolve_column)
    try:
        return _TermExpander(columns).build_formula(text, DefaultFormulaParser().get_ast(source), available_columns)
    except InputError:
        raise
    except (RecursionError, MemoryError):
        raise InputError(f"The formula {excerpt} is nested too deeply. Remove some parentheses.") from None
    except (FormulaicError, SyntaxError, ValueError, LookupError, OverflowError) as error:
        cause = str(error).partition("\n")[0].rstrip(".") if isinstance(error, FormulaicError) else "invalid syntax"
        cause = re.sub(r"\bv\d+_", lambda match: columns.get(match[0], match[0]), cause)[:200]
        raise InputError(f"The formula {excerpt} cannot be parsed: {cause}. {SYNTAX_HINT}") from None


def _to_python_syntax(text: str, resolve_column: Callable[[str], str]) -> tuple[str, dict[str, str]]:
    """Return `text` with Python's operators and an alias for each column, and the map from aliases to columns.

    A column may be named `class` or `a.b`, and ^, & and | have a different precedence in Python than in R.
    """
    aliases: dict[str, str] = {}
    depth = 0

    def translate_token(match: re.Match[str]) -> str:
        nonlocal depth
        token = match[0]
        if match["literal"]:
            return token
        if match["call_or_keyword"]:
            token = match["name"] + match["call_or_keyword"].strip()
        elif depth and token in BOOLEANS:
            return BOOLEANS[token]
        elif name := match["quoted"] or match["name"]:
            return aliases.setdefault(resolve_column(name), f"v{len(aliases)}_")
        elif token in "`#{}%":
            raise InputError(f"The formula has a stray {token}. {SYNTAX_HINT}")
        depth += token.count("(") - token.count(")")
        return {"^": "**", "&": " and ", "|": " or " if depth else "|", ".": " . "}.get(token, token)

    source = " ".join(TOKEN.sub(translate_token, text).splitlines())
    return source, {alias: name for name, alias in aliases.items()}


class _TermExpander:
    """Applies Wilkinson's operators to sets of terms. Each step checks the limits, so a huge formula fails early."""

    def __init__(self, columns: dict[str, str]) -> None:
        self._columns = columns  # by alias
        self._step_count = 0
        self._dot_terms: TermSet = {}

    def build_formula(self, text: str, tree: Node, available_columns: Sequence[str]) -> Formula:
        if _get_operator(tree) != "~":
            raise SyntaxError
        *left, right = tree.args
        if any(map(_has_subtraction, left)):
            raise InputError("A - on the left side of a formula would drop a target. To subtract, write I(y - z).")
        targets = [_to_target(term) for node in left for term in self._expand_sum(node).values()]
        if left and not targets:
            raise InputError(f"The left side of the formula names no column. {SYNTAX_HINT}")
        right, *after_bar = right.args if _get_operator(right) == "|" else [right]
        absorbed_terms = [term for node in after_bar for term in self._expand_sum(node).values() if term]
        absorbed = {":".join(columns): columns for columns in map(_to_absorbed_columns, absorbed_terms)}

        explicit_factors = {factor for term in self._expand_sum(right).values() for factor in term}
        excluded = {*absorbed, *(name for target in targets for name in target.columns)}
        excluded |= {factor.expression.name for factor in explicit_factors if factor.kind == "C"}
        dot_columns = (make_column(name) for name in available_columns if name not in excluded)
        self._dot_terms = self._collect_terms((Factor("value", column),) for column in dot_columns)
        terms = sorted(self._expand_sum(right).values(), key=len)
        intercept = _has_intercept(right) or bool(absorbed)
        explicit_columns = frozenset([*self._columns.values(), *absorbed])
        return Formula(text, targets, [term for term in terms if term], absorbed, intercept, explicit_columns)

    def _expand_sum(self, node: Node) -> TermSet:
        summands = []
        while _get_operator(node) in ("+", "-") and len(node.args) == 2:  # a loop, because a long sum is a deep tree
            summands.append((_get_operator(node), node.args[1]))
            node = node.args[0]
        terms = dict(self._expand_product(node))
        for sign, summand in reversed(summands):
            for key, term in self._expand_sum(summand).items():
                if sign == "+":
                    terms.setdefault(key, term)
                else:
                    terms.pop(key, None)
                self._count_step(terms)
        return terms

    def _expand_product(self, node: Node) -> TermSet:
        match _get_operator(node), getattr(node, "args", None):
            case None, _:
                return self._expand_token(node)
            case ".", _:
                return self._dot_terms
            case "+" | "-" as sign, [operand]:
                return self._expand_sum(operand) if sign == "+" else {}
            case "**", [base, power]:
                return self._expand_power(base, power)
            case ":" | "*" | "/" as symbol, [first, second]:
                left, right = self._expand_sum(first).values(), self._expand_sum(second).values()
                if symbol == "/":  # nested terms keep every level, even beside C(x, ref=r)
                    outer = (
                        item._replace(parameter=None) if item.kind == "C" else item for item in _deduplicate(*left)
                    )
                    return self._collect_terms(left, _cross_terms([tuple(_deduplicate(outer))], right))
                main_effects = [*left, *right] if symbol == "*" else []
                return self._collect_terms(main_effects, _cross_terms(left, right))
        raise InputError(f"The formula has a {_get_operator(node)} where it is not allowed. {SYNTAX_HINT}")

    def _expand_token(self, node: Node) -> TermSet:
        if node.token == "1":
            return self._collect_terms([()])
        if node.kind.name == "VALUE":
            raise InputError(f"The formula has {node.token[:60]} as a term. Put arithmetic inside I(), as in I(2*x).")
        return self._collect_terms([(parse_factor(node.token, self._columns),)])

    def _expand_power(self, base: Node, power: Node) -> TermSet:
        terms = result = self._expand_sum(base)
        if _get_operator(power) or not power.token.isdecimal() or not int(power.token):
            raise InputError(
                "After ^ a formula takes a positive integer, as in (a + b)^2. Write a power as I(x^0.5), "
                "and an interaction as a:b."
            )
        if _get_operator(base) is None and (factors := next(iter(terms.values()))):
            name = factors[0].expression.to_string()
            raise InputError(
                f"Outside I(), ^ crosses terms and leaves {name!r} unchanged. Write I({name}^{power.token})."
            )
        for _ in range(min(int(power.token), len(terms)) - 1):
            result = self._collect_terms(result.values(), _cross_terms(result.values(), terms.values()))
        return result

    def _collect_terms(self, *iterables: Iterable[Term]) -> TermSet:
        terms: TermSet = {}
        for term in itertools.chain(*iterables):
            terms.setdefault(frozenset(term), term)
            self._count_step(terms)
        return terms

    def _count_step(self, terms: TermSet) -> None:
        self._step_count += 1
        if len(terms) > MAX_FORMULA_TERMS or self._step_count > MAX_EXPANSION_STEPS:
            raise InputError(f"The formula expands to more than the {MAX_FORMULA_TERMS:,} terms allowed. Use fewer.")


def _to_target(term: Term) -> Expression:
    is_value = len(term) == 1 and term[0].kind == "value"
    if not is_value or any(node.operation == "level" for node in term[0].expression.iter_nodes()):
        raise InputError("The left side of a formula is a number, such as y or log(y). Put arithmetic inside I().")
    return term[0].expression


def _to_absorbed_columns(term: Term) -> list[str]:
    if any(factor.expression.operation != "column" or factor.kind not in ("value", "C") for factor in term):
        raise InputError("After | a formula takes only columns, as in firm + city:year. Put other terms before it.")
    return _deduplicate(factor.expression.name for factor in term)


def _get_operator(node: Node) -> str | None:
    """Return the symbol of an operator node, or None for a token."""
    return node.operator.symbol if hasattr(node, "operator") else None


def _has_intercept(node: Node) -> bool:
    """Whether the last 1 is added rather than subtracted, at any depth of parentheses, as in R. A 0 parses as -1."""
    stack = [(node, True)]
    while stack:
        node, is_added = stack.pop()
        if (operator := _get_operator(node)) is None:
            if node.token == "1":
                return is_added
        elif operands := node.args[:1] if operator == "**" else node.args:
            stack += [(operand, is_added) for operand in operands[:-1]]
            stack.append((operands[-1], is_added != (operator == "-")))
    return False


def _has_subtraction(node: Node) -> bool:
    while _get_operator(node) == "+" and len(node.args) == 2 and not _has_subtraction(node.args[1]):
        node = node.args[0]
    return _get_operator(node) is not None and (_get_operator(node) == "-" or any(map(_has_subtraction, node.args)))


def _cross_terms(left: Iterable[Term], right: Iterable[Term]) -> Iterator[Term]:
    return (tuple(_deduplicate(first, second)) for first, second in itertools.product(left, right))


def _deduplicate[T](*iterables: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(itertools.chain(*iterables)))
