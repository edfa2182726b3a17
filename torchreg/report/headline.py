"""The sentences around a summary's tables: the fitted equation, the rows and settings, and the saved model."""

import itertools

import numpy as np

from torchreg.errors import format_count
from torchreg.report.coefficients import select_leading_terms
from torchreg.report.text import NO_BREAK_SPACE, SOLVER_LABELS, format_nonbreaking, format_number, join_names
from torchreg.results.fit_result import FitResult, get_common_value

MAX_EQUATION_TERMS = 6
ZERO_COEFFICIENT_RTOL = 1e-6  # of a standardized coefficient, relative to the largest one


def format_equation(fit: FitResult) -> str:
    """Return "y = 1 + 2·x" for a single target, or a list of the targets."""
    if fit.is_multi_target:
        return f"{fit.target_label}: {join_names(list(map(format_nonbreaking, fit.schema.target_names)), 4)}"
    return f"{format_nonbreaking(fit.target_label)} = {_format_univariate_curve(fit) or _format_prediction(fit)}"


def describe_fit(fit: FitResult) -> str:
    """Return the row counts, the curve, the loss, the penalties and any absorbed categories, as sentences."""
    train_count, validation_count, dropped_count = fit.row_counts
    counts = [f"Fitted on {'all ' if fit.is_refit and not dropped_count else ''}{format_count(train_count, 'row')}"]
    if fit.is_refit:
        counts[0] += f" after validating on {validation_count:,}"
    elif validation_count:
        counts.append(f"validated on {validation_count:,}")
    if dropped_count:
        counts.append(f"dropped {dropped_count:,}")
    description = f"{', '.join(counts)}: {', '.join(_list_settings(fit))}."
    absorbed = [f"{name} ({format_count(count, 'level')})" for name, count in _list_absorbed_categories(fit)]
    return f"{description} Absorbed: {join_names(absorbed)}." if absorbed else description


def describe_saved_model(fit: FitResult) -> str:
    model = f"the {SOLVER_LABELS[fit.saved_solver]} model"
    return f"Saved {model} in {format_nonbreaking(fit.run_directory)}" if fit.run_directory else f"Kept {model}."


def _list_absorbed_categories(fit: FitResult) -> list[tuple[str, int]]:
    """Return the formatted name and the level count of each absorbed category."""
    return [(format_nonbreaking(name), item.level_count) for name, item in fit.categories.items() if item.is_absorbed]


def _list_settings(fit: FitResult) -> list[str]:
    settings = [f"{fit.model.curve} curve"]
    if not fit.formula:
        settings.append(f"degree {fit.model.terms.degree}")
    settings.append(f"loss {fit.loss}")
    penalties = {"l1": get_common_value(fit.l1), "l2": get_common_value(fit.l2)}
    values = {"quantile": fit.quantile, "threshold": get_common_value(fit.huber_threshold), **penalties}
    settings += [f"{name}={format_number(value, 4)}" for name, value in values.items() if value]
    return settings + [f"each target's own {name}" for name, value in penalties.items() if value is None]


def _format_univariate_curve(fit: FitResult) -> str | None:
    """Return a nonlinear curve of one term in textbook notation, or None if that notation does not apply."""
    if len(fit.listed_terms.indices) != 1 or _list_absorbed_categories(fit) or fit.listed_terms.unidentified_names:
        return None
    parameters = _get_scalar_parameters(fit)
    if not np.isfinite(list(parameters.values())).all() or not parameters.get("k") or parameters.get("m") == 0:
        return None
    x = format_nonbreaking(fit.listed_terms.names[0])
    k = format_number(parameters["k"], 8)
    if fit.model.curve == "exponential":
        return f"{format_number(parameters['m'])} · {k}^{x}"
    if fit.model.curve == "logistic":
        exponent = f"{format_number(-parameters['k'])} · ({x} {_format_signed(-parameters['x0'])})"
        return f"{format_number(parameters['L'])} / (1 + e^({exponent}))"
    if x.startswith("log("):
        return f"{format_number(parameters['b'])} + log_k{x.removeprefix('log')}, with k = {k}"
    return None


def _format_prediction(fit: FitResult) -> str:
    """Return the sum of the largest identified terms, inside the curve's inverse link function."""
    coefficients = fit.saved_coefficients
    estimates = fit.get_estimates(fit.saved_solver)
    listed_terms = fit.listed_terms
    nonzero_terms = {term for term in listed_terms.names if abs(estimates[term]) > 0}  # NaN is not above 0
    terms = [term for term in select_leading_terms(fit, MAX_EQUATION_TERMS) if term in nonzero_terms]
    has_intercept = listed_terms.has_intercept and not np.isnan(estimates[listed_terms.row_names[0]])
    summands = [_format_signed(coefficients.intercept)] if has_intercept else []
    summands += [f"{_format_signed(estimates[term])}·{format_nonbreaking(term)}" for term in terms]
    if omitted_count := len(nonzero_terms) - len(terms):
        summands.append(format_nonbreaking(f"+ {omitted_count:,} more"))
    if count := _count_unidentified_summands(fit):
        summands.append(format_nonbreaking("+ ") + format_count(count, "unidentified term"))
    summands += [format_nonbreaking("+ effect of ") + name for name, _ in _list_absorbed_categories(fit)]
    sign, _, expression = (" ".join(summands) or _format_signed(0)).partition(NO_BREAK_SPACE)
    expression = sign.removeprefix("+") + expression  # the first summand has no plus sign and no space
    parameters = _get_scalar_parameters(fit)
    if fit.model.curve == "exponential":
        return f"{'-' if parameters['sign'] < 0 else ''}exp({expression})"
    if fit.model.curve == "logistic":
        return f"{format_number(parameters['L'])} / (1 + e^-({expression}))"
    return expression


def _count_unidentified_summands(fit: FitResult) -> int:
    """Count the unidentified terms that contribute to predictions: not constant, nor explained by absorbed levels."""
    listed_terms, model = fit.listed_terms, fit.model
    threshold = ZERO_COEFFICIENT_RTOL * model.weight.abs().max().item() / model.scale.numpy(force=True)
    is_zero = np.abs(fit.saved_coefficients.coef) <= threshold[listed_terms.indices]
    return len(set(listed_terms.unidentified_names).difference(itertools.compress(listed_terms.names, is_zero)))


def _get_scalar_parameters(fit: FitResult) -> dict[str, float]:
    """Return the scalars of m * k^x (and `sign`, that of m), b + log_k(x) or L / (1 + e^(-k (x - x0))), by name."""
    return {name: value for name, value in fit.saved_coefficients.curve_parameters.items() if isinstance(value, float)}


def _format_signed(value: float) -> str:
    return f"{'-' if value < 0 else '+'}{NO_BREAK_SPACE}{format_number(abs(value))}"
