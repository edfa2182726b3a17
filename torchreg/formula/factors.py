"""Parses one factor of a term, such as `log(x)` or `bs(age, df=5)`, from an allowlist of Python's syntax nodes."""

import ast
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchreg.errors import InputError, suggest_name
from torchreg.formula.expression import FUNCTIONS, Expression, make_column, make_number

MAX_DEGREE = 20
MAX_DF = 100
MAX_OPERATIONS = 200
SYMBOLS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "^",
    ast.And: "&",
    ast.Or: "|",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
ALLOWED_FUNCTIONS = (*FUNCTIONS, "I", "C", "poly", "bs")
PARAMETER_NAMES = {"C": "ref", "poly": "degree", "bs": "df"}


class Factor(NamedTuple):
    kind: str  # "value", "C", "poly" or "bs". A "value" that is a text column becomes a category
    expression: Expression
    parameter: Any = None  # the reference level, the degree, or the degrees of freedom


def parse_factor(text: str, columns: Mapping[str, str]) -> Factor:
    """`columns` maps each identifier in `text` to its column name."""
    node = ast.parse(text.strip(), mode="eval").body
    if sum(isinstance(child, ast.expr) for child in ast.walk(node)) > 2 * MAX_OPERATIONS:
        raise InputError(f"A term of the formula has more than the {MAX_OPERATIONS} operations allowed. Shorten it.")
    kind, parameter = "value", None
    if isinstance(node, ast.Call) and (name := _get_function_name(node)) in PARAMETER_NAMES:
        kind = name
        node, parameter = _parse_arguments(node, kind)
    expression = _parse_expression(node, columns)
    if not expression.columns:
        raise InputError(f"The formula's term {expression.to_string()!r} uses no column. Remove it.")
    if kind == "C" and expression.operation != "column":
        raise InputError(f"C() takes a column, not {expression.to_string()!r}. For a comparison, use I().")
    return Factor(kind, expression, parameter)


def _get_function_name(call: ast.Call) -> str:
    """Return the name without any `np.` prefix. Raise `InputError` unless it is allowed."""
    name = ast.unparse(call.func)
    if (base_name := name.removeprefix("np.")) in FUNCTIONS or name in ALLOWED_FUNCTIONS:
        return base_name
    hint = " Did you mean 'C'?" if name in ("factor", "as.factor") else suggest_name(base_name, ALLOWED_FUNCTIONS)
    raise InputError(f"A formula has no function {name[:60]!r}. It has {', '.join(ALLOWED_FUNCTIONS)}.{hint}")


def _parse_arguments(call: ast.Call, kind: str) -> tuple[ast.expr, str | int | None]:
    """Return the operand of C, poly or bs, and its one parameter."""
    parameters = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
    has_valid_keywords = all(keyword.arg == PARAMETER_NAMES[kind] for keyword in call.keywords)
    is_valid = bool(call.args) and has_valid_keywords and len(parameters) <= 1
    value = _parse_constant(parameters[0]) if parameters else None
    if kind == "C":
        if not is_valid or (parameters and value is None):
            raise InputError("Write C(x), or C(x, ref='b') with the reference level in quotes.")
        # Levels are strings: True is "true", and 4.0 is "4".
        return call.args[0], value if isinstance(value, str | None) else str(value).lower().removesuffix(".0")
    minimum, maximum, example = (1, MAX_DEGREE, "poly(x, 3)") if kind == "poly" else (3, MAX_DF, "bs(x, df=5)")
    if not (is_valid and type(value) is int and minimum <= value <= maximum):
        raise InputError(
            f"Write {example}, with an integer from {minimum} to {maximum} for its {PARAMETER_NAMES[kind]}, "
            "and no other argument."
        )
    return call.args[0], value


def _parse_constant(node: ast.expr) -> str | float | None:
    """Return the value of a string or number literal, which may be negated, or None for any other `node`."""
    match node:
        case ast.Constant(value=str() | int() | float() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as magnitude)):
            return -magnitude
    return None


def _parse_expression(node: ast.expr, columns: Mapping[str, str]) -> Expression:
    """Convert `node`, or raise `InputError` for unsupported syntax. `columns` maps identifiers to column names."""

    def build_node(operation: str, *operands: ast.expr) -> Expression:
        return Expression(operation, tuple(_parse_expression(operand, columns) for operand in operands))

    if isinstance(value := _parse_constant(node), int | float):
        if not math.isfinite(value):
            raise OverflowError
        return make_number(value)
    match node:
        case ast.Name(id=name) if name in columns:
            return make_column(columns[name])
        case ast.UnaryOp(op=ast.USub()):
            return build_node("negative", node.operand)
        case ast.UnaryOp(op=ast.UAdd()):
            return _parse_expression(node.operand, columns)
        case ast.BinOp() if type(node.op) in SYMBOLS:
            return build_node(SYMBOLS[type(node.op)], node.left, node.right)
        case ast.BoolOp():
            operands = (_parse_expression(operand, columns) for operand in node.values)
            return functools.reduce(lambda a, b: Expression(SYMBOLS[type(node.op)], (a, b)), operands)
        case ast.Compare(ast.Name(id=name), [ast.Eq() | ast.NotEq() as comparison], [ast.Constant(value=str(level))]):
            indicator = Expression("level", name=columns[name], value=level)
            return indicator if isinstance(comparison, ast.Eq) else indicator.to_complement()
        case ast.Compare(left, [comparison], [right]) if type(comparison) in SYMBOLS:
            return build_node(SYMBOLS[type(comparison)], left, right)
        case ast.Call():
            if (name := _get_function_name(node)) in PARAMETER_NAMES:
                raise InputError(f"{name}() cannot be nested in an expression. Make it a separate factor.")
            if len(node.args) != 1 or node.keywords:
                raise InputError(f"{name}() in a formula takes one argument. Write {name}(x).")
            return _parse_expression(node.args[0], columns) if name == "I" else build_node(name, node.args[0])
    for child in ast.walk(node):  # restore the column names for the message
        if isinstance(child, ast.Name):
            child.id = columns.get(child.id, child.id)
    raise InputError(
        f"A formula cannot contain {ast.unparse(node)[:60]!r}. Use numbers, columns, + - * / ^, "
        "and single comparisons joined by & or |."
    )
