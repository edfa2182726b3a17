"""Builds a formula's terms as layers, and fits their means, knots and level frequencies to the training rows."""

import itertools
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import Block
from torchreg.data.rows import Rows
from torchreg.errors import InputError
from torchreg.formula.expression import Expression, make_column
from torchreg.formula.parser import Formula
from torchreg.io.schema import Schema
from torchreg.linalg.group_sums import GroupSums, sum_by_group
from torchreg.model.products import Interaction, Products, Transform, evaluate_expression
from torchreg.model.terms import Indicators, TermGroup, Terms
from torchreg.preprocessing.centering import ProductCentering
from torchreg.preprocessing.contrasts import CodedTerm, ContrastCoder

CONSTANT_VARIANCE_RTOL = 1e-12  # of the variance within levels, relative to the total
MAX_KNOT_ROWS = 2**22  # beyond this, evenly spaced rows determine a spline's interior knots

# What may be centered besides linear terms. Centering a product changes what a penalty or sign constraint acts on.
type CenteringMode = Literal["products", "poly", "nothing"]


def build_formula_terms(
    formula: Formula, schema: Schema, rows: Rows, input_mean: Tensor, intercept: bool, centering_mode: CenteringMode
) -> Terms:
    """Return the fitted terms, on the device of `rows`. `input_mean` has the mean of each numeric input."""
    coder = ContrastCoder(formula, schema, intercept, lambda: _find_constant_columns(formula, schema, rows, input_mean))
    groups = list(_iter_groups(coder, intercept))
    if not groups:
        raise InputError(f"The formula {formula.text[:100]!r} has no term left to predict from. Add one.")
    terms = Terms(len(schema.numeric_names), [group for group, _ in groups])
    inputs = [make_column(name)._replace(indices=(index,)) for index, name in enumerate(schema.numeric_names)]
    means = _fit_buffers(terms, rows) | dict(zip(inputs, input_mean.tolist(), strict=True))

    start_indices = {
        term: group_slice.start + index
        for (_, coded_terms), group_slice in zip(groups, terms.group_slices, strict=True)
        for index, term in enumerate(coded_terms)
    }
    centering = ProductCentering(terms, start_indices, intercept)
    for group, coded_terms in groups:
        products: Any = group.product if isinstance(group, Interaction) else group
        for index, term in enumerate(coded_terms):
            if _can_center(term, centering_mode, intercept):
                shifts = centering.center_term(term, means)
                products.shift[: len(shifts), index] = torch.tensor(shifts, dtype=torch.float64)
    centering.store_lower_terms()
    return terms.to(rows.device)


def _find_constant_columns(formula: Formula, schema: Schema, rows: Rows, input_mean: Tensor) -> list[set[str]]:
    """Return, for each absorbed category, the columns of interactions that are constant within each of its levels."""
    factors = (factor for term in formula.terms if len(term) > 1 for factor in term)
    crossed = set(schema.expand_vectors(name for factor in factors for name in factor.expression.columns))
    numbers = {name: index for index, name in enumerate(schema.numeric_names) if name in crossed}
    categories = {name: index for index, name in enumerate(schema.levels) if name in crossed}
    absorbed = {
        index: len(levels) for index, (name, levels) in enumerate(schema.levels.items()) if name in formula.absorbed
    }

    def sum_block(block: Block) -> tuple[Tensor, list[GroupSums]]:
        """Return each column's sum of squares, and by level its sum and its count of present values."""
        x, codes = _get_inputs(block)
        columns = [x[:, index] - input_mean[index] for index in numbers.values()]
        values = torch.stack(columns + [codes[:, index].double() for index in categories.values()])
        summands = torch.cat([values.nan_to_num(0), values.isfinite().double()])
        by_level = [GroupSums.from_codes(codes[:, index].long(), count, summands) for index, count in absorbed.items()]
        return summands[: len(values)].square().sum(1), by_level

    squares, by_level = rows.reduce(sum_block)
    constant_columns = []
    for sums, counts in (np.split(level_sums.to_array(), 2) for level_sums in by_level):
        is_constant = (sums**2 / counts.clip(1)).sum(1) >= (1 - CONSTANT_VARIANCE_RTOL) * squares.numpy(force=True)
        constant_columns.append(set(itertools.compress([*numbers, *categories], is_constant)))
    return constant_columns


def _can_center(term: CodedTerm, mode: CenteringMode, intercept: bool) -> bool:
    """Whether the variables of `term` may have their means subtracted under `mode`."""
    is_poly = mode == "poly" and all(variable.is_poly for variable in term.product)
    return mode == "products" or (intercept and not term.codings and (len(term.product) == 1 or is_poly))


def _iter_groups(coder: ContrastCoder, intercept: bool) -> Iterator[tuple[TermGroup, list[CodedTerm]]]:
    """Yield the dense groups, the categories' main effects, then their interactions, each with its coded terms."""
    terms = coder.encode_terms()
    # Each spline and each polynomial is a separate group.
    for _, run in itertools.groupby((term for term in terms if not term.codings), _get_nonlinear_expressions):
        dense_terms = list(run)
        yield Products(**_build_products_config(dense_terms)), dense_terms

    # `Terms` gives every main effect a reference level, except the first in a model without an intercept.
    main_effects = [term for term in terms if len(term.codings) == 1 and not term.product]
    if main_effects and not intercept and main_effects[0].codings[0].reference is not None:
        main_effects = []
    for index in [*(term.codings[0].category for term in main_effects), *coder.absorbed_indices]:
        is_absorbed = index in coder.absorbed_indices
        yield Indicators(index, coder.level_counts[index], coder.reference_codes[index], is_absorbed), []
    for term in terms:
        if term.codings and term not in main_effects:
            yield Interaction(term.codings, _build_products_config([term]), term.positions), [term]


def _get_nonlinear_expressions(term: CodedTerm) -> set[Expression]:
    """Return the expressions that enter `term` through a spline, `poly` or a power above 1."""
    variables = term.product
    return {item.expression for item in variables if item.df or item.is_poly or variables.count(item) > 1}


def _build_products_config(terms: list[CodedTerm]) -> dict[str, Any]:
    """Return the arguments of `Products`. Its source columns are the raw inputs, followed by the transforms."""
    sources = dict.fromkeys((variable.expression, variable.df) for term in terms for variable in term.product)
    inputs = {(expression, df): None for expression, df in sources if expression.operation == "column" and not df}
    transforms = [source for source in sources if source not in inputs]
    offsets = itertools.accumulate((df or 1 for _, df in [*inputs, *transforms]), initial=0)
    starts = dict(zip([*inputs, *transforms], offsets, strict=False))
    return {
        "inputs": [expression.indices[0] for expression, _ in inputs],
        "transforms": [{"expression": expression.to_data(), "df": df} for expression, df in transforms],
        "products": [[starts[item.expression, item.df] + item.basis_index for item in term.product] for term in terms],
    }


def _fit_buffers(terms: Terms, rows: Rows) -> dict[Expression, float]:
    """Set the layers' means, knots and level frequencies, ignoring missing values. Return each transform's mean."""
    transforms = [module for module in terms.modules() if isinstance(module, Transform)]
    interactions = [group for group in terms.groups if isinstance(group, Interaction)]
    if not (transforms or interactions):
        return {}
    expressions = list(dict.fromkeys(transform.expression for transform in transforms))
    level_counts = {coding.category: coding.level_count for group in interactions for coding in group.codings}

    def sum_block(block: Block) -> tuple[list[Tensor], list[Tensor]]:
        """Return each expression's weighted sum and total weight, and each category's weights by level."""
        x, codes = _get_inputs(block)
        weight = x.new_ones(len(x)) if block.weight is None else block.weight
        columns = (evaluate_expression(expression, x, codes) for expression in expressions)
        return (
            [torch.stack([weight @ part.nan_to_num(0, 0, 0), weight @ part.isfinite().double()]) for part in columns],
            [sum_by_group(weight[None], codes[:, index].long(), count)[0] for index, count in level_counts.items()],
        )

    sums, level_weights = rows.reduce(sum_block)
    means = dict(zip(expressions, (float((total / weight).nan_to_num()) for total, weight in sums), strict=True))
    frequencies = dict(zip(level_counts, ((weights / weights.sum()).cpu() for weights in level_weights), strict=True))
    for group in interactions:
        encoded = [frequencies[coding.category][coding.encoded_levels] for coding in group.codings]
        group.level_frequencies = torch.cat(encoded)
    splines = dict.fromkeys(transform.expression for transform in transforms if transform.df)
    samples = {expression: _sample_values(expression, rows) for expression in splines}
    for transform in transforms:
        transform.mean.fill_(means[transform.expression])
        if transform.spline is not None:
            transform.spline.fit_knots(samples[transform.expression])
    return means


def _sample_values(expression: Expression, rows: Rows) -> np.ndarray:
    """Return the finite values over all processes, or about MAX_KNOT_ROWS of them that include both extremes."""
    stride = 1 + rows.row_count // MAX_KNOT_ROWS
    samples = [np.empty(0)]
    for block in rows.iter_blocks():
        column = evaluate_expression(expression, *_get_inputs(block))
        if len(values := column[column.isfinite()].numpy(force=True)):
            samples.append(values if stride == 1 else np.append(values[::stride], [values.min(), values.max()]))
    values = np.concatenate(rows.processes.all_gather(np.concatenate(samples)))
    return values if len(values) else np.zeros(1)


def _get_inputs(block: Block) -> tuple[Tensor, Any]:
    """Return the float64 numeric inputs (rows, inputs), and the level codes (rows, categories) or None."""
    assert isinstance(block.x, Tensor)
    return block.x.double(), block.codes
