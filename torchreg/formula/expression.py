"""Arithmetic on columns, as a tree of named operations."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:  # only tensor methods are called, so that a formula can be validated before torch is imported
    from torch import Tensor

type Operation = Callable[..., "Tensor"]


def _make_indicator(predicate: Operation) -> Operation:
    """Return an operation that gives 1 where `predicate` holds, 0 where it does not, and NaN for a NaN operand."""
    return lambda a, b: predicate(a, b).double().masked_fill(a.isnan() | b.isnan(), math.nan)


def _make_comparison(predicate: Operation) -> Operation:
    """Treat a non-integer as equal to its float32 rounding: a float32 column's 0.30000001 is not above 0.3."""

    def compare(a: "Tensor", b: "Tensor") -> "Tensor":
        is_rounded = ((a == b.float()) & (b != b.round())) | ((b == a.float()) & (a != a.round()))
        return predicate(b.where(is_rounded, a), b)

    return _make_indicator(compare)


FUNCTIONS = ("log", "log1p", "exp", "sqrt", "abs")
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
COMPARISONS |= {"==": operator.eq, "!=": operator.ne}
# The keys of OPERATIONS and the LEAVES are saved in model files.
OPERATIONS: dict[str, Operation] = {
    **{name: operator.methodcaller(name) for name in FUNCTIONS},
    **{name: _make_comparison(predicate) for name, predicate in COMPARISONS.items()},
    "&": _make_indicator(lambda a, b: (a != 0) & (b != 0)),
    "|": _make_indicator(lambda a, b: (a != 0) | (b != 0)),
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": operator.pow,
    "negative": operator.neg,
}
LEAVES = ("column", "number", "level")  # "level" is the indicator of one level of a category
PRECEDENCE = {"|": 1, "&": 2, **dict.fromkeys([*COMPARISONS, "level"], 3), "+": 4, "-": 4, "*": 5, "/": 5}
PRECEDENCE |= {"negative": 6, "^": 7}
ATOM_PRECEDENCE = 8


class Expression(NamedTuple):
    operation: str  # in OPERATIONS or LEAVES
    operands: tuple["Expression", ...] = ()
    name: str = ""  # a leaf's column
    value: Any = None  # a number, or a level
    indices: tuple[int, ...] = ()  # in a model: the column's index among the inputs, then a level's code

    @classmethod
    def from_data(cls, data: list[Any]) -> "Expression":
        """The inverse of `to_data`."""
        operation, operands, name, value, indices = data
        if operation not in OPERATIONS and operation not in LEAVES:
            raise ValueError(f"a formula has no operation {operation!r}")
        operands = tuple(map(cls.from_data, operands))
        return cls(operation=operation, operands=operands, name=name, value=value, indices=tuple(indices))

    def to_data(self) -> list[Any]:
        """Return the JSON list that model files hold. Its order is part of the format."""
        operands = [operand.to_data() for operand in self.operands]
        return [self.operation, operands, self.name, self.value, list(self.indices)]

    def iter_nodes(self) -> Iterator["Expression"]:
        """Yield all nodes in post-order: each after its operands."""
        for operand in self.operands:
            yield from operand.iter_nodes()
        yield self

    def map_leaves(self, transform: Callable[["Expression"], "Expression"]) -> "Expression":
        if not self.operands:
            return transform(self)
        return self._replace(operands=tuple(operand.map_leaves(transform) for operand in self.operands))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(node.name for node in self.iter_nodes() if node.name))

    @property
    def is_comparison(self) -> bool:
        """Whether this is a comparison, several joined by & or |, or the complement of a level, which != parses to."""
        is_complement = self.operation == "-" and self.operands[0] == make_number(1)
        is_other_level = is_complement and self.operands[1].operation == "level"
        return is_other_level or self.operation in (*COMPARISONS, "&", "|", "level")

    def to_complement(self) -> "Expression":
        """Return 1 minus this expression."""
        if self.operation == "-" and self.operands[0] == make_number(1):
            return self.operands[1]
        return Expression("-", (make_number(1), self))

    @property
    def has_restricted_domain(self) -> bool:
        """Whether finite inputs can give a value that is not finite."""
        return any(map(_restricts_domain, self.iter_nodes()))

    @property
    def has_domain_gaps(self) -> bool:
        """Whether the value can be non-finite even if each input is within its range over rows with a finite value."""
        return any(
            _restricts_domain(node) and not (node.operation in FUNCTIONS and node.operands[0].operation == "column")
            for node in self.iter_nodes()
        )

    def evaluate(self, evaluate_leaf: Callable[["Expression"], "Tensor"]) -> "Tensor":
        """Compute the expression elementwise. `evaluate_leaf` returns the values of a column, number or level node."""
        if not self.operands:
            return evaluate_leaf(self)
        return OPERATIONS[self.operation](*(operand.evaluate(evaluate_leaf) for operand in self.operands))

    def to_string(self, parent_precedence: int = 0) -> str:
        """Return the term's name, in parentheses if its precedence is below `parent_precedence`."""
        operation, operands = self.operation, self.operands
        precedence = PRECEDENCE.get(operation, ATOM_PRECEDENCE)
        if operation == "column":
            text = self.name
        elif operation == "number":
            text = repr(self.value).removesuffix(".0")
            precedence = PRECEDENCE["negative"] if self.value < 0 else precedence
        elif operation == "level":
            text = f"{self.name} == {self.value!r}"
        elif operation == "negative":
            text = f"-{operands[0].to_string(precedence)}"
        elif operation in FUNCTIONS:
            text = f"{operation}({operands[0].to_string()})"
        else:
            is_left_associative = operation != "^" and operation not in COMPARISONS
            left = operands[0].to_string(precedence if is_left_associative else precedence + 1)
            separator = operation if precedence >= PRECEDENCE["*"] else f" {operation} "
            text = left + separator + operands[1].to_string(precedence + 1)
        return f"({text})" if precedence < parent_precedence else text


def _restricts_domain(node: Expression) -> bool:
    if node.operation in ("/", "^") and (right := node.operands[1]).operation == "number":
        return right.value == 0 if node.operation == "/" else right.value < 0 or not right.value.is_integer()
    return node.operation in ("log", "log1p", "sqrt", "exp", "/", "^")


def make_column(name: str) -> Expression:
    return Expression("column", name=name)


def make_number(value: float) -> Expression:
    return Expression("number", value=float(value))
