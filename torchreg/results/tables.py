"""A single target's coefficient table, its covariance matrix, and joint tests on its terms."""

import csv
import io
import math
from collections.abc import Sequence

import numpy as np

from torchreg.errors import InputError, format_names, suggest_name
from torchreg.inference.covariance import Covariance
from torchreg.inference.estimates import compute_f_p_value
from torchreg.inference.joint_tests import compute_coefficient_f_test
from torchreg.io.schema import get_intercept_name
from torchreg.results.comparison import has_matching_inference
from torchreg.results.fit_result import FitResult, InferenceSummary, JointTest, TermStatistics

ERROR_COLUMNS = ("std_error", "t", "p", "lower", "upper")
SPREADSHEET_FORMULA_PREFIXES = ("=", "+", "-", "@")


def build_coefficient_table(fit: FitResult) -> dict[str, list]:
    """The saved model's `term`, `estimate` and `ERROR_COLUMNS`, which are NaN unless `has_matching_inference`."""
    _validate_single_target(fit, "table")
    estimates = fit.get_estimates(fit.saved_solver)
    statistics = fit.inference.terms if fit.inference and has_matching_inference(fit) else {}
    missing = TermStatistics(math.nan)
    rows = [statistics.get(term, missing) for term in estimates]
    errors = {column: [getattr(row, column) for row in rows] for column in ERROR_COLUMNS}
    return {"term": list(estimates), "estimate": list(estimates.values()), **errors}


def format_table_as_csv(table: dict[str, list]) -> str:
    """Format a `build_coefficient_table` result. NaN is an empty cell, and a formula-like term gets an apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(table)
    for term, *values in zip(*table.values(), strict=True):
        is_formula = term.lstrip().startswith(SPREADSHEET_FORMULA_PREFIXES) or term.startswith(("\t", "\r"))
        writer.writerow([f"'{term}" if is_formula else term, *("" if math.isnan(value) else value for value in values)])
    return text.getvalue()


def compute_covariance_matrix(fit: FitResult) -> np.ndarray:
    """Of shape (terms, terms), in the order of `fit.inference.terms`. A term without a standard error has NaN."""
    statistics = _get_inference(fit, "vcov").terms
    covariance, coordinates, indices = _project_onto_basis(fit, list(statistics))
    matrix = covariance.compute_matrix(coordinates, covariance.get_level_variances(indices))
    is_missing = np.isnan([row.std_error for row in statistics.values()])
    return np.where(is_missing | is_missing[:, None], np.nan, matrix)


def compute_joint_test(fit: FitResult, names: Sequence[str]) -> JointTest:
    """Test that all terms in `names` are zero. A column's name stands for all terms that use the column."""
    inference = _get_inference(fit, "test")
    terms = _resolve_terms(fit, names, list(inference.terms))
    if untestable_terms := [term for term in terms if math.isnan(inference.terms[term].std_error)]:
        raise InputError(
            f"{format_names(untestable_terms)} cannot be tested: there is no standard error. The fit's notes say why."
        )
    estimates = np.array([inference.terms[term].estimate for term in terms])
    f, df = compute_coefficient_f_test(estimates, *_project_onto_basis(fit, terms))
    if math.isnan(f):
        raise InputError(
            f"{format_names(terms)} cannot be tested together: some are redundant, or the clusters are too few."
        )
    return JointTest(list(names), terms, f, df, compute_f_p_value(*df, f))


def _resolve_terms(fit: FitResult, names: Sequence[str], available_terms: list[str]) -> list[str]:
    """The distinct terms that `names` refer to. A column takes precedence over a term of the same name."""
    if not names:
        raise InputError("Name the terms or columns to test.")
    schema = fit.schema
    source_columns = fit.model.terms.get_source_columns_by_name(schema.numeric_names, schema.levels)
    terms = []
    for name in names:
        columns = set(schema.expand_vectors([name]))
        if matches := [term for term in available_terms if columns & source_columns.get(term, set())]:
            terms += matches
        elif name in available_terms:
            terms.append(name)
        elif name in fit.categories and fit.categories[name].is_absorbed:
            raise InputError(f"{name} is absorbed, so it has no terms to test. Make it an ordinary category.")
        else:
            hint = suggest_name(name, [*available_terms, *schema.input_names])
            raise InputError(f"There is no term or column {name!r} to test.{hint}")
    return list(dict.fromkeys(terms))


def _project_onto_basis(fit: FitResult, terms: list[str]) -> tuple[Covariance, np.ndarray, np.ndarray]:
    """Return the covariance, the (basis functions, terms) coordinates of `terms`, and their coefficient indices."""
    covariance = fit.predictor.covariance
    if covariance is None:
        raise InputError("This run was saved without its covariance matrix. Train it again.")
    if covariance.coefficient_variance is not None:
        raise InputError(
            "With so many targets, only the coefficients' variances are computed. Fit this target alone, or name a "
            "--covariance."
        )
    index_by_name = {name: index + 1 for index, name in fit.listed_terms.names_by_index.items()}
    index_by_name[get_intercept_name(index_by_name)] = 0
    indices = np.array([index_by_name[term] for term in terms], int)
    coordinates = fit.model.terms.uncenter(covariance.basis).to_matrix()[:, indices]
    return covariance, coordinates, indices


def _get_inference(fit: FitResult, method_name: str) -> InferenceSummary:
    """Return `fit.inference`, or raise InputError. `method_name` is the public method that the message names."""
    _validate_single_target(fit, method_name)
    if fit.inference is None:
        raise InputError(
            "This fit has no standard errors. They need the exact solver on a linear fit with --loss mse, and with a "
            "penalty or in Regressor, large data needs an explicit --covariance. A fit from moments needs "
            "--covariance classical."
        )
    return fit.inference


def _validate_single_target(fit: FitResult, method_name: str) -> None:
    if fit.is_multi_target:
        example = f"result[{fit.schema.target_names[0]!r}].{method_name}"
        raise InputError(f"{method_name} is for one target. Choose it first, as in {example}.")
