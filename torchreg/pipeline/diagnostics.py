"""Warnings about a fit's inputs, terms, standard errors and scores."""

from collections.abc import Iterator

import numpy as np

from torchreg.errors import format_count, format_names
from torchreg.inference.estimates import Estimates
from torchreg.io.schema import Schema
from torchreg.model.links import IDENTITY
from torchreg.model.terms import Terms
from torchreg.objective.objective import Objective
from torchreg.pipeline.solve import Solutions
from torchreg.preprocessing.first_pass import TrainingStatistics
from torchreg.results.coefficients import ListedTerms
from torchreg.solvers.base import SolverResult
from torchreg.solvers.fixed_effects.plan import FixedEffectsPlan
from torchreg.solvers.identification import count_parameters

MAX_NAMED_LEVELS = 3  # of one category, in a note
MIN_PERFECT_R2 = 1 - 1e-12
# A model overfits if its validation scores are worse than its training scores by both of these.
OVERFIT_MSE_RATIO = 1.5
OVERFIT_R2_DIFFERENCE = 0.1


def collect_input_warnings(statistics: TrainingStatistics, schema: Schema, terms: Terms) -> Iterator[str]:
    if statistics.imputed_counts and statistics.imputer:
        cells = format_count(sum(statistics.imputed_counts.values()), "missing cell")
        columns = format_names(list(statistics.imputed_counts))
        yield f"Filled {cells} in {columns} with {statistics.imputer.description}."
    if terms.numeric and terms.degree > 1 and schema.levels and schema.numeric_names:
        names = schema.target_names[0], next(iter(schema.levels)), schema.numeric_names[0]
        target, category, number = (name if name.isidentifier() else f"`{name}`" for name in names)
        yield (
            f"--degree leaves categories additive: {format_names(list(schema.levels))}. "
            f"To cross one with a number, use --formula {f'{target} ~ . + {category}*{number}'!r}."
        )


def collect_term_warnings(objective: Objective, schema: Schema, exact: SolverResult | None) -> Iterator[str]:
    """Report constant and redundant terms, and an exact solver that did not converge. `exact` is its result."""
    terms, row_count = objective.terms, objective.rows.row_count
    listed = ListedTerms(terms, schema, objective.intercept, not objective.penalty.is_zero)
    constant_names = []
    if len(constant_indices := np.flatnonzero(objective.scaler.scale.numpy(force=True) == np.inf)):
        names = listed.names_by_index
        constant_names = [names[index] for index in constant_indices.tolist() if index in names]
    if constant_names:
        consequence = "given coefficient 0" if listed.is_penalized else "without an estimate"
        yield f"Constant in the training rows, so {consequence}: {format_names(constant_names, 8)}."

    skipped_names = set(constant_names)
    redundant_names = [name for name in listed.unidentified_names if name not in skipped_names]
    is_underdetermined = not listed.is_penalized and terms.term_count >= row_count < count_parameters(objective)
    if exact and exact.least_squares_fit:
        is_underdetermined = is_underdetermined and exact.least_squares_fit.rank >= row_count
    if is_underdetermined:
        omitted = f" There is no estimate for {format_names(redundant_names, 4)}." if redundant_names else ""
        yield (
            f"With {format_count(terms.term_count, 'term')} for {format_count(row_count, 'row')}, many fits are "
            f"equally good.{omitted} A penalty such as --l2 auto or --l1 auto should predict better."
        )
    elif redundant_names:
        absorbed = [list(schema.levels)[group.category_index] for group, _ in terms.categories if group.is_absorbed]
        levels = f"the levels of {format_names(absorbed)}, or of " if absorbed else ""
        yield (
            f"Redundant, so without an estimate: {_summarize_terms(redundant_names, schema)}. Each is a combination of "
            f"{levels}other terms, so the data cannot identify its own effect. Predictions still include their sum. "
            "To estimate the others, leave out one term of each combination."
        )
    if exact and not exact.converged.all():
        hint = "Check the data and weights for outliers." if objective.link == IDENTITY else "There may be no minimum."
        yield f"The exact solver did not converge. {hint} A penalty or another model may help."


def _summarize_terms(names: list[str], schema: Schema) -> str:
    """List `names`, with a count in place of a category's levels if they exceed `MAX_NAMED_LEVELS`."""
    name_set = set(names)
    counts = []
    for category, levels in schema.levels.items():
        if len(level_names := name_set.intersection(f"{category}[{level}]" for level in levels)) > MAX_NAMED_LEVELS:
            name_set -= level_names
            counts.append(f"{format_count(len(level_names), 'level')} of {category!r}")
    other_names = [name for name in names if name in name_set]
    return "; ".join([format_names(other_names, 12), *counts] if other_names else counts)


def collect_inference_warnings(terms: Terms, schema: Schema, estimates: Estimates | None) -> Iterator[str]:
    """Report listed categories whose levels were demeaned and have no standard errors."""
    if estimates is None or not terms.needs_codes or estimates.covariance.level_variance is not None:
        return
    plan = FixedEffectsPlan.from_terms(terms)
    groups = plan.categories.values() if plan else ()
    if plan and plan.slope_keys:
        keys = (key for key in plan.codings if key not in plan.absorbed_keys)
        names = list(dict.fromkeys(list(schema.levels)[plan.codings[key].category] for key in keys))
        prefix = "the intercept, nor for " if groups else ""
        yield f"No standard errors for {prefix}the very many levels and slopes of {format_names(names)}."
    elif names := [list(schema.levels)[group.category_index] for group in groups if not group.is_absorbed]:
        is_classical = estimates.covariance.kind == "classical"
        hint = "" if is_classical or len(groups) > 1 else " --covariance classical gives them, if the noise is equal."
        yield f"No standard errors for the intercept, nor for the very many levels of {format_names(names)}.{hint}"


def collect_score_warnings(objective: Objective, schema: Schema, solutions: Solutions) -> Iterator[str]:
    """Report a single term that fits a target perfectly, and overfitting, for the saved solution."""
    terms = objective.terms
    metrics = solutions.metrics[solutions.saved_solver]
    is_perfect = metrics.train["r2"] > MIN_PERFECT_R2
    if is_perfect.any() and 1 < terms.term_count < objective.rows.row_count / 2:
        magnitudes = solutions.saved_params.coef[int(is_perfect.argmax())].abs()
        if magnitudes.max() > (1 - 1e-6) * magnitudes.sum():
            name = terms.get_names(schema.numeric_names, schema.levels)[int(magnitudes.argmax())]
            yield f"{name!r} alone fits perfectly. If it is a copy of the target, exclude it."
    if metrics.validation and np.median(metrics.validation["mse"] - OVERFIT_MSE_RATIO * metrics.train["mse"]) > 0:
        train_r2, validation_r2 = np.median(metrics.train["r2"]), np.median(metrics.validation["r2"])
        if train_r2 - validation_r2 > OVERFIT_R2_DIFFERENCE:
            remedies = "--l2 auto, --l1 auto" if objective.penalty.is_zero else "a larger penalty"
            if terms.numeric is not None and terms.degree > 1:
                remedies += ", a lower --degree"
            yield (
                f"The model overfits: R² is {train_r2:.3g} on the training rows and {validation_r2:.3g} on the "
                f"validation rows. Try {remedies}, fewer columns or more rows."
            )
