"""Coefficients as tables list them: by term name, in the data's units, relative to the reference levels."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torchreg.io.schema import Schema, get_intercept_name
from torchreg.model.linear import LinearModel
from torchreg.model.params import Coefficients, Params
from torchreg.model.terms import Terms

MAX_LARGEST_TERM_COUNT = 500  # of the dense terms, and again of the category levels

type CurveParameters = dict[str, float | list[float]]


@dataclass(frozen=True)
class ListedTerms:
    """The terms that tables list: all except absorbed levels and, without a penalty, reference levels.

    Names are built on first use, because a wide model has millions.
    """

    terms: Terms
    schema: Schema
    intercept: bool
    is_penalized: bool

    @property
    def has_intercept(self) -> bool:
        """Whether the intercept is listed. With absorbed levels, it is not identified."""
        return self.intercept and not any(group.is_absorbed for group in self.terms.groups)

    @cached_property
    def indices(self) -> np.ndarray:
        """The index of each listed term in `terms`."""
        if not self.terms.categories:
            return np.arange(self.terms.term_count)
        hidden_mask = self.terms.absorbed_mask
        if not self.is_penalized:
            hidden_mask[self.terms.get_reference_indices(self.intercept)] = True
        return np.flatnonzero(~hidden_mask)

    @cached_property
    def names_by_index(self) -> dict[int, str]:
        """The name of each term that is not absorbed, reference levels included."""
        return self.terms.get_names_by_index(self.schema.numeric_names, self.schema.levels)

    @cached_property
    def names(self) -> list[str]:
        return [self.names_by_index[index] for index in self.indices.tolist()]

    @cached_property
    def row_names(self) -> list[str]:
        """The rows of a coefficient table: the intercept if it is listed, then `names`."""
        return [get_intercept_name(self.names), *self.names] if self.has_intercept else self.names

    @cached_property
    def unidentified_names(self) -> list[str]:
        """Those of `row_names` whose coefficient the training rows do not determine."""
        if self.terms.unidentified is None:
            return []
        mask = self.terms.unidentified.numpy(force=True)[np.append(0, self.indices + 1)]
        return list(itertools.compress(self.row_names, mask if self.has_intercept else mask[1:]))

    def select_coefficients(self, coefficients: Coefficients) -> Coefficients:
        """Reduce `coefficients` of shape (targets, all terms) to (targets, listed terms)."""
        if self.terms.categories and not self.is_penalized:
            coefficients = self.terms.rebase_to_references(coefficients, self.intercept)
        # Adding 0.0 turns -0.0 into 0.0.
        return Coefficients(coefficients.coef[:, self.indices] + 0.0, coefficients.intercept + 0.0)


class FittedCoefficients(NamedTuple):
    """One solver's coefficients for a single target, in the data's units."""

    intercept: float
    coef: np.ndarray  # in the order of `ListedTerms.names`
    curve_parameters: CurveParameters  # see `_compute_curve_parameters`; empty for the linear curve
    zeroed_terms: list[str] | None  # for a polynomial lasso: the terms whose centered coefficient is 0


class Category(NamedTuple):
    level_count: int
    reference_level: str | None  # the level that an unpenalized fit measures the others from
    is_absorbed: bool


def compute_fitted_coefficients(
    model: LinearModel, params: Params, listed_terms: ListedTerms, l1: np.ndarray
) -> FittedCoefficients:
    """Convert `params`, which are one target's standardized parameters for `model`, fitted with penalty `l1`."""
    (coef,), (intercept,) = listed_terms.select_coefficients(model.compute_coefficients(params))
    curve_parameters: CurveParameters = {}
    if model.curve != "linear":
        curve_parameters = _compute_curve_parameters(model.curve, coef, intercept, params.link.numpy(force=True)[0])
    zeroed_terms = None
    if model.terms.degree > 1 and l1.any():
        names = listed_terms.names_by_index
        zero_indices = np.flatnonzero(params.coef.numpy(force=True)[0] == 0).tolist()
        zeroed_terms = [names[index] for index in zero_indices if index in names]
    return FittedCoefficients(float(intercept), coef, curve_parameters, zeroed_terms)


def find_largest_terms(model: LinearModel, listed_terms: ListedTerms) -> dict[str, float]:
    """Map the terms with the largest standardized coefficients, largest first, to their scales.

    Category levels are limited separately, so that they displace no dense term.
    """
    magnitudes = np.abs(model.params.coef.numpy(force=True)[0, listed_terms.indices])
    indices = listed_terms.indices[np.argsort(-magnitudes, kind="stable")]
    is_level = indices >= model.terms.dense_term_count
    indices = indices[np.where(is_level, is_level.cumsum(), (~is_level).cumsum()) <= MAX_LARGEST_TERM_COUNT]
    names = [listed_terms.names_by_index[index] for index in indices.tolist()]
    return dict(zip(names, model.scale.numpy(force=True)[indices].tolist(), strict=True))


def list_categories(model: LinearModel, schema: Schema) -> dict[str, Category]:
    """Describe each categorical column that `model` uses, by column name."""
    columns = list(schema.levels.items())
    reference_indices = model.terms.get_reference_indices(model.intercept)
    categories = {}
    for group, term_slice in model.terms.categories:
        name, levels = columns[group.category_index]
        has_reference = term_slice.start + group.reference_level in reference_indices
        reference_level = levels[group.reference_level] if has_reference else None
        categories[name] = Category(len(levels), reference_level, group.is_absorbed)
    # A formula may use a category only inside interactions.
    for coding in (coding for group in model.terms.groups for coding in getattr(group, "codings", ())):
        name, levels = columns[coding.category]
        category = categories.setdefault(name, Category(len(levels), None, False))
        if category.reference_level is None and coding.reference is not None:
            categories[name] = category._replace(reference_level=levels[coding.reference])
    return categories


def _compute_curve_parameters(curve: str, coef: np.ndarray, intercept: float, link: np.ndarray) -> CurveParameters:
    """The parameters of m * k^x, b + log_k(x) or L / (1 + e^(-k (x - x0))). With several terms, k is a list."""
    with np.errstate(all="ignore"):
        if curve == "exponential":
            parameters = {"m": link[0] * np.exp(intercept), "k": np.exp(coef), "sign": link[0]}
        elif curve == "logarithmic":
            parameters = {"b": intercept, "k": np.exp(1 / coef)}
        else:
            parameters = {"L": link[0], "k": coef}
            if len(coef) == 1:
                parameters["x0"] = -intercept / coef[0]
    arrays = {name: np.asarray(value) for name, value in parameters.items()}
    return {name: array.item() if array.size == 1 else array.tolist() for name, array in arrays.items()}
