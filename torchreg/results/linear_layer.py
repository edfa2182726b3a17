"""Conversion of a fitted model to a plain `nn.Linear`."""

import math

import numpy as np
import torch
from torch import nn

from torchreg.errors import InputError
from torchreg.formula.expression import Expression
from torchreg.model.products import Products
from torchreg.model.terms import Numeric, TermGroup
from torchreg.results.fit_result import FitResult

MAX_RELATIVE_ERROR = 1e-3  # of rounding, relative to the predictions' standard deviation


@torch.enable_grad()
def build_linear_layer(fit: FitResult, dtype: torch.dtype) -> nn.Linear:
    """Return a layer that maps the numeric inputs to (rows, targets). Raises InputError if the model is not linear."""
    model, schema = fit.model, fit.schema
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InputError(f"dtype must be a floating-point dtype such as torch.float64, not {dtype!r}.")
    if model.link.parameter_count:
        raise InputError(f"to_linear needs a linear model, but the curve is {model.curve}. Use result.model.")
    for group in model.terms.groups:
        if not all(is_affine := _find_affine_terms(group)):
            name = group.get_names(schema.numeric_names, schema.levels)[is_affine.index(False)]
            raise InputError(f"The term {name!r} is not linear in numeric inputs. Use result.model, not to_linear.")
    coef, intercept = (model.scaler.mean.new_tensor(array) for array in model.scaler.unscale_params(model.params))
    origin = coef.new_zeros((len(coef), model.terms.input_count), requires_grad=True)  # a row for each target
    bias = (model.terms(origin).dense * coef).sum(1) + intercept
    (weight,) = torch.autograd.grad(bias.sum(), origin)
    # Initialization on the meta device draws no random numbers.
    layer = nn.Linear(weight.shape[1], len(weight), bool(model.intercept or bias.any()), device="meta")
    state = {"weight": weight.to(dtype), "bias": bias.detach().to(dtype)}
    layer.load_state_dict(state, strict=False, assign=True)
    return layer


def find_imprecise_input(fit: FitResult, layer: nn.Linear) -> str | None:
    """Return the input that contributes most, if rounding the inputs to the dtype of `layer` distorts a prediction."""
    model, scores = fit.model, fit.saved_metrics.train
    means = model.scaler.mean if model.terms.is_shift else fit.predictor.imputer.mean
    if means is None:
        return None
    if model.terms.is_shift and model.terms.center is not None:
        means = means + model.terms.center
    offsets = (layer.weight.double() * means).abs().numpy(force=True)
    with np.errstate(all="ignore"):
        target_deviations = np.sqrt(scores["mse"] / (1 - scores["r2"]))
    # Each of these can overstate the predictions' deviation: the norm for collinear terms, the other if R² is 1.
    deviations = np.fmin(model.params.coef.norm(dim=1).numpy(force=True), target_deviations)
    epsilon = torch.finfo(layer.weight.dtype).eps
    is_imprecise = epsilon * np.linalg.norm(offsets, axis=1) > max(MAX_RELATIVE_ERROR, 100 * epsilon) * deviations
    return fit.schema.numeric_names[offsets[is_imprecise].max(0).argmax()] if is_imprecise.any() else None


def _find_affine_terms(group: TermGroup) -> list[bool]:
    """Return whether each term of `group` is affine in the numeric inputs, or one value that holds for all."""
    if isinstance(group, Numeric) and not group.logarithm:
        return [True] if group.polynomial is None else [len(term) == 1 for term in group.polynomial.terms]
    if not isinstance(group, Products):
        return [False]
    degrees = [1.0] * len(group.input_indices)
    for transform in group.transforms:
        degrees += [math.inf if transform.df else _compute_degree(transform.expression)] * transform.column_count
    return [sum(degrees[variable] for variable in product) <= 1 for product in group.products]


def _compute_degree(node: Expression) -> float:
    """Return the degree of a sum of products of columns, and infinity for any other function of a column."""
    degrees = list(map(_compute_degree, node.operands)) or [{"number": 0, "column": 1}.get(node.operation, math.inf)]
    if not node.operands or node.operation in ("+", "-", "negative"):
        return max(degrees)
    is_product = node.operation == "*" or (node.operation == "/" and degrees[1] == 0)
    return sum(degrees) if is_product or not any(degrees) else math.inf
