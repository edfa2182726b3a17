"""Expands a formula's terms into columns, with the contrast coding that patsy and R use for categories."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torchreg.errors import InputError, format_names, suggest_name
from torchreg.formula.expression import Expression, make_column
from torchreg.formula.factors import MAX_DEGREE, Factor
from torchreg.formula.parser import Formula, Term
from torchreg.io.schema import Schema
from torchreg.model.polynomial import MAX_TERMS
from torchreg.model.terms import Coding

MAX_CATEGORIES_PER_TERM = 6
MAX_INTERACTIONS = 500  # with categories: each costs a pass over a block's rows


class Variable(NamedTuple):
    """One numeric factor of a product."""

    expression: Expression
    df: int = 0  # of its spline, or 0
    basis_index: int = 0  # among that spline's basis functions
    is_poly: bool = False

    @property
    def key(self) -> "Variable":
        """Equal for x and the x of poly(x, 3)."""
        return self._replace(is_poly=False)


type Monomial = frozenset[tuple[Variable, int]]  # each variable with its power
type Category = int | Expression  # an index in `Schema.levels`, or a boolean or comparison, which has two levels


class CodedTerm(NamedTuple):
    """A product of variables, times each combination of some categories' encoded levels."""

    product: tuple[Variable, ...]
    codings: tuple[Coding, ...] = ()
    positions: tuple[int, ...] = ()  # of the categories among the factors, in the formula's order

    @property
    def column_count(self) -> int:
        return math.prod(coding.term_count for coding in self.codings)


def to_monomial(product: tuple[Variable, ...]) -> Monomial:
    return frozenset(Counter(variable.key for variable in product).items())


class ContrastCoder:
    """`find_constant_columns` returns, for each absorbed category, the columns that are constant within its levels."""

    def __init__(
        self, formula: Formula, schema: Schema, intercept: bool, find_constant_columns: Callable[[], list[set[str]]]
    ) -> None:
        self._find_constant_columns = functools.cache(find_constant_columns)
        self._formula = formula
        self._schema = schema
        self._numeric_indices = {name: index for index, name in enumerate(schema.numeric_names)}
        self._category_indices = {name: index for index, name in enumerate(schema.levels)}
        self.level_counts = [len(levels) for levels in schema.levels.values()]
        self.absorbed_indices = [self._category_indices[name] for name in formula.absorbed]
        self.reference_codes = [0] * len(schema.levels)
        for name, level in formula.reference_levels.items():
            self.reference_codes[self._category_indices[name]] = self._get_level_code(name, level)
        # For each monomial, the sets of categories whose contrasts with it the model already spans.
        self._spanned: dict[Monomial, set[frozenset[Category]]] = {}
        self._encoded: set[tuple[Monomial, tuple[Coding, ...]]] = set()  # I(b*x) and b:x share a column
        if intercept:
            self._spanned[to_monomial(())] = {frozenset(), *(frozenset([index]) for index in self.absorbed_indices)}

    def encode_terms(self) -> list[CodedTerm]:
        """Expand the formula's terms, in order. Raise `InputError` for too many columns or interactions."""
        coded_terms = []
        column_count = interaction_count = 0
        for term in itertools.chain.from_iterable(map(self._encode_term, self._formula.terms)):
            coded_terms.append(term)
            if term.product or len(term.codings) > 1:  # a category's main effect is exempt from the limits
                column_count += term.column_count
                interaction_count += bool(term.codings)
            _validate_column_count(column_count)
            if interaction_count > MAX_INTERACTIONS:
                raise InputError(
                    f"The formula makes more than the {MAX_INTERACTIONS} interactions with categories allowed. "
                    "Use fewer."
                )
        return coded_terms

    def _encode_term(self, term: Term) -> Iterator[CodedTerm]:
        """Yield the coded terms that `term` adds to the span of the earlier terms, and record them in `_spanned`."""
        expansions = [self._expand_factor(factor) for factor in term]
        _validate_column_count(math.prod(map(len, expansions)))
        # In an interaction, C(x, ref=r) leaves out level r, so the term implies no lower-order term without x.
        referenced = {factor.expression.name for factor in term if factor.kind == "C" and factor.parameter is not None}
        required = {self._category_indices[name] for name in referenced} if len(term) > 1 else set()
        for combination in itertools.product(*expansions):
            factors = list(itertools.chain.from_iterable(combination))
            product = tuple(factor for factor in factors if isinstance(factor, Variable))
            categories = list(dict.fromkeys(factor for factor in factors if not isinstance(factor, Variable)))
            if len(product) > MAX_DEGREE or len(categories) > MAX_CATEGORIES_PER_TERM:
                raise InputError(
                    f"A term of the formula has a degree above {MAX_DEGREE}, or more than {MAX_CATEGORIES_PER_TERM} "
                    "categories, booleans and comparisons. Split it."
                )
            # A term spans the contrasts of every subset of its categories.
            spanned = self._spanned.setdefault(to_monomial(product), set())
            subsets = [
                subset
                for size in range(len(categories) + 1)
                for subset in itertools.combinations(categories, size)
                if frozenset(subset) not in spanned and required.issubset(subset)
                if size == len(categories) or not self._is_absorbed([*product, *subset])
            ]
            spanned.update(map(frozenset, subsets))
            for is_full_rank in _merge_contrasts(subsets):
                yield from self._apply_contrasts(factors, is_full_rank)

    def _apply_contrasts(
        self, factors: list[Variable | Category], is_full_rank: dict[Category, bool]
    ) -> Iterator[CodedTerm]:
        """Yield a term for each combination of the booleans' encoded values. Only `is_full_rank`'s categories stay."""
        choices: list[Sequence[Variable | int]] = []
        for index, factor in enumerate(factors):
            if isinstance(factor, Variable):
                choices.append([factor])
            elif factor not in is_full_rank or factor in factors[:index]:
                continue
            elif isinstance(factor, int):
                choices.append([factor])
            else:
                choices.append([Variable(factor.to_complement())] * is_full_rank[factor] + [Variable(factor)])
        for items in itertools.product(*choices):
            product = tuple(item for item in items if isinstance(item, Variable))
            indices = [item for item in items if isinstance(item, int)]
            codings = tuple(self._make_coding(index, is_full_rank[index]) for index in indices)
            coded_term = CodedTerm(product, codings, tuple(map(list(dict.fromkeys(items)).index, indices)))
            if coded_term.column_count and (key := (to_monomial(product), codings)) not in self._encoded:
                self._encoded.add(key)
                yield coded_term

    def _expand_factor(self, factor: Factor) -> list[tuple[Variable | Category, ...]]:
        """Return a product of variables for each of `factor`'s columns, or the category that it is."""
        name, schema = factor.expression.name, self._schema
        is_column = factor.kind == "value" and factor.expression.operation == "column"
        if factor.kind == "C" or (is_column and name in schema.levels and name not in self._numeric_indices):
            return [(self._category_indices[name],)]
        if is_column and not _is_boolean(name, schema):
            # A vector has several elements, and a column from `.` may have been dropped.
            names = [element for element in schema.expand_vectors([name]) if element in self._numeric_indices]
            return [(Variable(self._bind_leaf(make_column(element))),) for element in names]
        expression = factor.expression.map_leaves(self._bind_leaf)
        if factor.kind == "bs":
            return [(Variable(expression, factor.parameter, index),) for index in range(factor.parameter)]
        if factor.kind == "poly":
            return [(Variable(expression, is_poly=True),) * power for power in range(1, factor.parameter + 1)]
        if is_column or expression.is_comparison:
            return [(expression,)]
        return [tuple(map(Variable, _split_product(expression)))]

    def _is_absorbed(self, factors: list[Variable | Category]) -> bool:
        """Whether an absorbed category spans the product of `factors`, as state does treat in treat:post | state."""
        columns = {list(self._schema.levels)[item] for item in factors if isinstance(item, int)}
        expressions = (item.expression if isinstance(item, Variable) else item for item in factors)
        columns.update(*(item.columns for item in expressions if isinstance(item, Expression)))
        return bool(self.absorbed_indices) and any(map(columns.issubset, self._find_constant_columns()))

    def _make_coding(self, index: int, is_full_rank: bool) -> Coding:
        """Encode the category at `index` with all levels if `is_full_rank`, and otherwise without its reference."""
        return Coding(index, self.level_counts[index], None if is_full_rank else self.reference_codes[index])

    def _bind_leaf(self, leaf: Expression) -> Expression:
        """Return `leaf` with `indices` set: (input index,) for a column, and (category index, code) for a level."""
        if leaf.operation == "level":
            code = self._get_level_code(leaf.name, leaf.value)
            return leaf._replace(indices=(self._category_indices[leaf.name], code))
        return leaf._replace(indices=(self._numeric_indices[leaf.name],)) if leaf.operation == "column" else leaf

    def _get_level_code(self, name: str, level: str) -> int:
        levels = self._schema.levels[name]
        if level not in levels:
            hint = suggest_name(level, levels) or f" It has {format_names(levels)}."
            raise InputError(f"The formula names the level {level!r}, which no training row of {name!r} has.{hint}")
        return levels.index(level)


def _validate_column_count(column_count: int) -> None:
    if column_count > MAX_TERMS:
        raise InputError(f"The formula makes more than the {MAX_TERMS:,} coefficients allowed. Use fewer.")


def _split_product(expression: Expression) -> list[Expression]:
    """Return the factors of I(a*b^2), so that it is the same term as a:I(b^2) and can be centered like it."""
    factors = [expression]
    if expression.operation == "*" and all(operand.columns for operand in expression.operands):
        factors = [factor for operand in expression.operands for factor in _split_product(operand)]
    elif expression.operation == "^":
        base, power = expression.operands
        if power.operation == "number" and power.value in range(1, MAX_DEGREE + 1):
            factors = _split_product(base) * int(power.value)
    return factors if len(factors) <= MAX_DEGREE else [expression]


def _is_boolean(name: str, schema: Schema) -> bool:
    if name not in schema.units:
        return False
    from torchreg.io.parsing.units import BOOLEAN_UNIT  # imports polars

    return schema.units[name] == BOOLEAN_UNIT


def _merge_contrasts(subsets: list[tuple[Category, ...]]) -> list[dict[Category, bool]]:
    """Return groups of columns that span the contrasts of `subsets`. Each says whether a category has all its levels.

    Groups are merged where possible: the contrasts of a and of a:b together are those of a times all levels of b.
    """
    groups = [dict.fromkeys(subset, False) for subset in subsets]
    while True:
        for smaller, larger in itertools.combinations(groups, 2):
            if len(larger) == len(smaller) + 1 and smaller.items() <= larger.items():
                groups.remove(smaller)
                larger.update(dict.fromkeys(larger.keys() - smaller.keys(), True))
                break
        else:
            return groups
