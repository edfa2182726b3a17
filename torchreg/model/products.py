"""The term groups of a formula: products of numeric variables, and their interactions with categories."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchreg.formula.expression import ATOM_PRECEDENCE, PRECEDENCE, Expression
from torchreg.model.design import OneHot
from torchreg.model.layer import Layer, alias_buffer
from torchreg.model.level_regression import LevelRegression
from torchreg.model.spline import BSpline
from torchreg.model.terms import Coding, Levels, TermGroup


def evaluate_expression(expression: Expression, x: Tensor, codes: Any) -> Tensor:
    """Return the value in each row, given `x` (rows, inputs) and `codes` (rows, categories)."""

    def evaluate_leaf(node: Expression) -> Tensor:
        if node.operation == "level":
            category_index, code = node.indices
            return (codes[:, category_index] == code).double()
        if node.operation == "column":
            return x[:, node.indices[0]]
        return torch.tensor(node.value, dtype=x.dtype, device="cpu")

    return expression.evaluate(evaluate_leaf)


class Transform(Layer):
    """Computes one column from an expression, given as by `Expression.to_data`, or the `df` columns of its spline.

    Imputed numbers stay within their columns' ranges, which keeps them in the domain of log(a), but not in that of
    log(a - b) or 1/a. Where such an expression is undefined, it takes its training `mean`.
    """

    mean: Tensor

    def __init__(self, expression: list[Any], df: int = 0) -> None:
        super().__init__()
        self.expression = Expression.from_data(expression)
        self.df = df
        self.column_count = df or 1
        self.spline = BSpline(df) if df else None
        self.input_indices = [node.indices[0] for node in self.expression.iter_nodes() if node.operation == "column"]
        log_operands = (node.operands[0] for node in self.expression.iter_nodes() if node.operation == "log")
        self.log_input_indices = [operand.indices[0] for operand in log_operands if operand.operation == "column"]
        self.can_be_undefined = self.expression.has_domain_gaps
        self.register_buffer("mean", torch.zeros(1, dtype=torch.float64))

    def to_config(self) -> dict[str, Any]:
        return {"expression": self.expression.to_data(), "df": self.df}

    def forward(self, x: Tensor, codes: Any) -> Tensor:
        """Map `x` (rows, inputs) and `codes` (rows, categories), which may be None, to (rows, `column_count`)."""
        values = evaluate_expression(self.expression, x, codes)
        if self.can_be_undefined:
            nan_if_missing = sum(x[:, index] * 0 for index in self.input_indices)
            values = torch.where(values.isfinite(), values, self.mean) + nan_if_missing
        return values[:, None] if self.spline is None else self.spline(values)

    def get_names(self, input_names: list[str], parent_precedence: int) -> list[str]:
        """Return each output column's name, in parentheses if its precedence is below `parent_precedence`."""

        def rename_leaf(leaf: Expression) -> Expression:
            return leaf._replace(name=input_names[leaf.indices[0]]) if leaf.operation == "column" else leaf

        expression = self.expression.map_leaves(rename_leaf)
        if self.spline is None:
            return [expression.to_string(parent_precedence)]
        return [f"bs({expression.to_string()}, df={self.df})[{index}]" for index in range(self.df)]


class Products(TermGroup):
    """Dense terms, each a product of factors of the form (variable - `shift`). The parameter names are config keys.

    Args:
        inputs: The indices of the numeric inputs that are the first variables.
        transforms: The config of each `Transform`, whose columns are the remaining variables.
        products: Each term's variable indices. A power repeats its index.
    """

    kind = "products"
    shift: Tensor  # (degree, terms)
    variable_indices: Tensor  # (degree, terms), padded with the index of a column of ones
    input_index_tensor: Tensor

    def __init__(self, inputs: Sequence[int], transforms: Sequence[dict], products: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.input_indices = list(inputs)
        self.products = [list(product) for product in products]
        self.transforms: Any = nn.ModuleList(map(Transform.from_config, transforms))
        self.term_count = len(products)
        self.degree = max(1, *map(len, products))
        has_power = any(len(set(product)) < len(product) for product in products)
        self.is_nonlinear = has_power or any(config["df"] for config in transforms)
        variable_count = len(inputs) + sum(config["df"] or 1 for config in transforms)
        self._terms_are_variables = self.products == [[variable] for variable in range(variable_count)]
        self._has_consecutive_inputs = all(later == earlier + 1 for earlier, later in itertools.pairwise(inputs))
        padded = [[*product, *[variable_count] * (self.degree - len(product))] for product in products]
        self.register_buffer("variable_indices", torch.tensor(padded).T.contiguous(), persistent=False)
        self.register_buffer("input_index_tensor", torch.tensor(self.input_indices, dtype=torch.long), persistent=False)
        self.register_buffer("shift", torch.zeros(self.degree, self.term_count, dtype=torch.float64))
        self.is_shift = self._terms_are_variables and not transforms and list(inputs) == list(range(len(inputs)))

    @property
    def center(self) -> Tensor:
        return self.shift[0]

    @property
    def needs_codes(self) -> bool:
        nodes = (node for transform in self.transforms for node in transform.expression.iter_nodes())
        return any(node.operation == "level" for node in nodes)

    def to_config(self) -> dict[str, Any]:
        transforms = [transform.to_config() for transform in self.transforms]
        return {"inputs": self.input_indices, "transforms": transforms, "products": self.products}

    def forward(self, x: Tensor, codes: Any = None) -> Tensor:
        """Map `x` (rows, inputs) and `codes` (rows, categories), which may be None, to (rows, terms)."""
        parts = [self._select_inputs(x)] if self.input_indices else []
        parts += [transform(x, codes) for transform in self.transforms]
        if self._terms_are_variables:
            return (parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)) - self.shift
        variables = torch.cat([*parts, x.new_ones((x.shape[0], 1))], dim=1)
        terms = variables.gather(1, self.variable_indices[0].expand(x.shape[0], -1)) - self.shift[0]
        for i in range(1, self.degree):
            terms = terms * (variables.gather(1, self.variable_indices[i].expand(x.shape[0], -1)) - self.shift[i])
        return terms

    def get_names(self, input_names: list[str], levels: Levels) -> list[str]:
        variable_names = self._get_variable_names(input_names, 0)
        return [
            variable_names[product[0]] if len(product) == 1 else "*".join(factor_names)
            for product, factor_names in zip(self.products, self.get_factor_names(input_names), strict=True)
        ]

    def get_factor_names(self, input_names: list[str]) -> list[list[str]]:
        """Return the names of each term's factors, such as ["a^2", "(b + c)"]."""
        factors = self._get_variable_names(input_names, PRECEDENCE["*"] + 1)
        bases = self._get_variable_names(input_names, ATOM_PRECEDENCE)
        return [
            [factors[index] if power == 1 else f"{bases[index]}^{power}" for index, power in Counter(product).items()]
            for product in self.products
        ]

    def get_source_columns(self, input_names: list[str], levels: Levels) -> list[set[str]]:
        sources = [[input_names[index]] for index in self.input_indices]
        for transform in self.transforms:
            sources += [transform.expression.columns] * transform.column_count
        return [{name for variable in product for name in sources[variable]} for product in self.products]

    def _select_inputs(self, x: Tensor) -> Tensor:
        if self._has_consecutive_inputs:  # a view avoids the copy
            return x.narrow(1, self.input_indices[0], len(self.input_indices))
        return x.gather(1, self.input_index_tensor.expand(x.shape[0], -1))

    def _get_variable_names(self, input_names: list[str], parent_precedence: int) -> list[str]:
        names = (name for transform in self.transforms for name in transform.get_names(input_names, parent_precedence))
        return [*(input_names[index] for index in self.input_indices), *names]


@dataclass(frozen=True, kw_only=True)
class CrossedOneHot(OneHot):
    """One-hot columns for the level combinations of several categories. An unseen level averages over its category."""

    marginal_frequencies: tuple[Tensor, ...]  # of each category's levels
    table_indices: Tensor  # (rows,): flat indices into a table with an axis per category, where index 0 is that average

    def matmul(self, coef: Tensor) -> Tensor:
        table = coef.reshape(coef.shape[0], *(frequencies.shape[0] for frequencies in self.marginal_frequencies))
        for frequencies in self.marginal_frequencies:
            table = table.movedim(1, -1)
            table = torch.cat([(table * frequencies).sum(-1, keepdim=True), table], dim=-1)
        product = table.flatten(1).gather(1, self.table_indices.expand(coef.shape[0], -1))
        return product if self.values is None else product * self.values


class Interaction(TermGroup):
    """One numeric product times each level combination of several categories. The parameter names are config keys.

    Args:
        codings: Each category's `Coding`.
        product: The config of a `Products` with one term, which may have no variables.
        positions: Each category's index among the factors of a term's name.
    """

    kind = "interaction"
    is_sparse = True
    level_frequencies: Tensor = alias_buffer("shares")  # in the training rows, of each category's `encoded_levels`

    def __init__(self, codings: Sequence[Sequence[Any]], product: dict[str, Any], positions: Sequence[int]) -> None:
        super().__init__()
        self.codings = [Coding(*coding) for coding in codings]
        self.positions = list(positions)
        self.product = Products.from_config(product)
        term_counts = [coding.term_count for coding in self.codings]
        self.term_count = math.prod(term_counts)
        self.degree = len(self.product.products[0]) + len(codings)
        self.is_nonlinear = self.product.is_nonlinear
        self.register_buffer("shares", torch.zeros(sum(term_counts), dtype=torch.float64))
        self.regression = LevelRegression()

    @property
    def sole_coding(self) -> Coding | None:
        return self.codings[0] if len(self.codings) == 1 else None

    def to_config(self) -> dict[str, Any]:
        codings = list(map(list, self.codings))
        return {"codings": codings, "product": self.product.to_config(), "positions": self.positions}

    def forward(self, x: Tensor, codes: Any) -> OneHot:
        """Map `x` (rows, inputs) and `codes` (rows, categories) to one sparse column per level combination."""
        values = self.product(x, codes)[:, 0]
        term_codes = []
        for category, _, reference in self.codings:
            level_codes = codes[:, category].long()
            if reference is not None:  # its rows get the value 0, and the code of an arbitrary term
                values = values * (level_codes != reference).double()
                level_codes = level_codes - (level_codes >= max(1, reference)).long()
            term_codes.append(level_codes)
        marginals = self.level_frequencies.double().split([coding.term_count for coding in self.codings])
        if len(marginals) == 1:
            return OneHot(term_codes[0], marginals[0], values)
        joint_codes, table_indices = term_codes[0], term_codes[0] + 1
        joint = marginals[0]
        for level_codes, marginal in zip(term_codes[1:], marginals[1:], strict=True):
            count = marginal.shape[0]
            joint_codes = (joint_codes * count + level_codes).masked_fill((joint_codes < 0) | (level_codes < 0), -1)
            table_indices = table_indices * (count + 1) + level_codes + 1
            joint = (joint[:, None] * marginal).flatten()
        return CrossedOneHot(joint_codes, joint, values, marginal_frequencies=marginals, table_indices=table_indices)

    def get_names(self, input_names: list[str], levels: Levels) -> list[str]:
        factors = [[name] for name in self.product.get_factor_names(input_names)[0]]
        for coding, position in zip(self.codings, self.positions, strict=True):
            name, level_names = list(levels.items())[coding.category]
            factors.insert(position, [f"{name}[{level_names[level]}]" for level in coding.encoded_levels])
        return list(map("*".join, itertools.product(*factors)))

    def get_source_columns(self, input_names: list[str], levels: Levels) -> list[set[str]]:
        categories = {list(levels)[coding.category] for coding in self.codings}
        return [self.product.get_source_columns(input_names, levels)[0] | categories] * self.term_count
