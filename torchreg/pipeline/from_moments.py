"""The pipeline from `RunningSums`, which replace its first two steps: read and preprocess."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchreg.config.options import Options
from torchreg.data.discarded_rows import make_discarded_rows
from torchreg.errors import InputError, convert_flags_to_keywords, format_count, format_names, translate_error_flags
from torchreg.io.dataset import Dataset
from torchreg.io.inputs import Inputs
from torchreg.io.schema import Schema
from torchreg.linalg.dispatch import to_numpy
from torchreg.linalg.factorization import GRAM_EIGENVALUE_RTOL, factorize_psd
from torchreg.model.imputation import Imputer
from torchreg.model.terms import Numeric, Terms
from torchreg.objective.gram import ProductSums
from torchreg.objective.moments import Moments
from torchreg.objective.objective import Objective
from torchreg.pipeline.configs import make_terms_config
from torchreg.pipeline.diagnostics import MIN_PERFECT_R2
from torchreg.pipeline.running_sums import RunningSums
from torchreg.pipeline.steps import Job, infer_and_assemble, select_and_solve
from torchreg.preprocessing.first_pass import MIN_TERM_RANGE, TrainingStatistics
from torchreg.results.fit_result import FitResult
from torchreg.runtime.devices import convert_gpu_memory_errors
from torchreg.runtime.global_state import limit_threads_after_fork
from torchreg.runtime.torch_state import isolate_torch_state
from torchreg.solvers.cholesky import CholeskySolver
from torchreg.solvers.lasso.coordinate_descent import CoordinateDescentSolver
from torchreg.solvers.normal_equations import add_ridge, build_normal_equations
from torchreg.solvers.plan import SolverPlan

MOMENT_OPTIONS = "l1 l2 intercept standardize unpenalized positive folds rule seed covariance quiet".split()  # noqa: SIM905
IMPLIED_OPTIONS = {"solver": "exact", "validation": 0}
MAX_RESOLVED_CONDITION = 1e12  # of the correlation matrix. Above it, moments leave predictions under 4 digits
ILL_CONDITIONED_FIT = (
    "Predictions may be wrong: the target depends on differences between nearly collinear inputs, which are near the "
    "rounding error of the moments. Use fit, which refines on the rows, or pass those differences as inputs."
)
NO_NOISE_ESTIMATE = "No standard errors or intervals: the residuals are below the rounding error of the moments."
NO_DEFAULT_ERRORS = (
    "No standard errors or intervals: the default ones need the rows, and only their moments were kept. "
    "If the rows are independent and their noise is equal, use covariance='classical'."
)


@translate_error_flags()
def parse_moment_options(keywords: Mapping[str, Any]) -> Options:
    """Validate keywords of `fit`. Those that are not in `MOMENT_OPTIONS` may only have their default values."""
    options = Options.parse(keywords)
    for name in keywords:
        is_default = getattr(options, name) in (getattr(Options, name), IMPLIED_OPTIONS.get(name))
        if name not in MOMENT_OPTIONS and not is_default:
            raise InputError(f"{name} needs the rows, so use fit. Moments allow {', '.join(MOMENT_OPTIONS)}.")
    if options.covariance not in ("auto", "classical", "none"):
        raise InputError(f"covariance={options.covariance!r} needs the rows, so use fit. Moments allow 'classical'.")
    if options.has_search and options.folds < 2:
        raise InputError("folds=1 needs validation rows, which a fit from moments does not have. Use at least 2.")
    return replace(options, solver="exact", validation=0.0)


@translate_error_flags()
def fit_running_sums(
    sums: RunningSums,
    options: Options,
    input_names: Sequence[str] | None = None,
    target_names: Sequence[str] | None = None,
) -> FitResult:
    """Fit on the device of `sums`, with the `options` of `parse_moment_options`. Default names are as in `fit`."""
    with limit_threads_after_fork(), convert_gpu_memory_errors(), isolate_torch_state():
        state = sums.copy_state()
        if (row_count := int(state["row_count"].sum()) if "row_count" in state else 0) < 2:
            raise InputError(f"The batches had {format_count(row_count, 'row')} of positive weight. A fit needs 2.")
        _, target_count, input_count = state["xy"].shape
        schema = Schema(_resolve_names(input_names, input_count, "x", "input_names"), source_column_count=input_count)
        target_names = target_names or ["y"] * (target_count == 1)
        schema.target_names = _resolve_names(target_names, target_count, "y", "target_names")
        statistics = _build_statistics(state, schema, options)
        job = Job(Inputs(state["xy"]), options)
        stage, shared_seconds = select_and_solve(job, statistics, None)
        warnings = [ILL_CONDITIONED_FIT] if _is_fit_ill_conditioned(stage.objective) else []
        is_perfect = (stage.solutions.metrics["exact"].train["r2"] > MIN_PERFECT_R2).any()
        if options.covariance == "auto" and stage.objective.penalty.is_zero:
            warnings.append(NO_DEFAULT_ERRORS)
        elif options.covariance == "classical" and is_perfect:
            warnings.append(NO_NOISE_ESTIMATE)
        if options.covariance == "auto" or is_perfect:
            job = replace(job, options=replace(options, covariance="none"))
        fit = infer_and_assemble(job, stage, stage, shared_seconds)
        fit.predictor.imputer_source = imputer = Imputer()
        imputer.mean = torch.from_numpy(statistics.input_mean)
    warnings = [*map(convert_flags_to_keywords, fit.warnings), *warnings]
    return replace(fit, warnings=warnings, shared_seconds=None)  # the updates were not timed


def _resolve_names(names: Sequence[str] | None, count: int, prefix: str, keyword: str) -> list[str]:
    if names and not len(names) == len(set(names)) == count:
        raise InputError(f"{keyword} needs {format_count(count, 'distinct name')}, one for each column of {prefix}.")
    return list(map(str, names or (f"{prefix}{index}" for index in range(count))))


def _build_statistics(state: dict[str, Tensor], schema: Schema, options: Options) -> TrainingStatistics:
    _validate_magnitudes(state, schema)
    fold_sizes = to_numpy(state["row_count"]).astype(np.int64)
    if options.has_search and len(fold_sizes) != options.folds:
        raise InputError(f"The rows were accumulated in {format_count(len(fold_sizes), 'fold')}, not {options.folds}.")
    if options.has_search and not fold_sizes.all():
        raise InputError(f"Too few rows or sequences for {options.folds} folds. Add batches, or use fewer folds.")
    x_shift, y_shift = state["x_shift"], state["y_shift"]
    rows = make_discarded_rows(fold_sizes, len(x_shift), len(y_shift), x_shift.device)
    dataset = Dataset(schema, rows, None, 0, [], [], None, None)
    numeric = Numeric(len(x_shift))
    if make_terms_config(dataset, options).centered:
        numeric.center, x_shift = x_shift, torch.zeros_like(x_shift)
    terms = Terms.from_numeric(numeric, []).to(rows.device)
    fold_sums = map(ProductSums, *(state[name] for name in ProductSums._fields))
    log_sums = state["log_weight"].tolist()
    parts = [Moments.from_sums(sums, x_shift, y_shift, log) for sums, log in zip(fold_sums, log_sums, strict=True)]
    input_mean = to_numpy(state["x_shift"] + state["x"].sum(0) / state["weight"].sum())
    plan = SolverPlan(True, [slice(0, len(y_shift))], CholeskySolver, CoordinateDescentSolver)
    return TrainingStatistics(dataset, rows, None, {"linear": terms}, plan, input_mean, {terms: parts})


def _validate_magnitudes(state: dict[str, Tensor], schema: Schema) -> None:
    """Raise InputError for a value that was not finite, or whose square overflowed or underflowed float64."""
    if not state["log_weight"].isfinite().all():
        raise InputError("A batch had a negative, NaN or infinite weight. Start again without it.")
    x, y, xx, xy = state["x"], state["y"], state["xx"], state["xy"]
    squares = torch.cat([xx.diagonal(dim1=1, dim2=2), state["yy"]], dim=1).sum(0) / state["weight"].sum()
    # All sums of a constant column are exactly 0, because the shift is one of its values.
    is_varying = torch.cat([x.any(0) | xy.any(1).any(0), y.any(0) | xy.any(2).any(0)])
    problems = {
        "a NaN or infinite value. Start again, and give such rows weight 0": ~torch.cat([x, y], 1).isfinite().all(0),
        "values too large to square. Rescale it": ~squares.isfinite(),
        f"values too small to square: the limit is about {MIN_TERM_RANGE:g}. Rescale it": (
            is_varying & (squares < MIN_TERM_RANGE**2)
        ),
    }
    for problem, column_mask in problems.items():
        if names := list(compress([*schema.numeric_names, *schema.target_names], column_mask.tolist())):
            raise InputError(f"{format_names(names, 5)} {'has' if len(names) == 1 else 'have'} {problem}.")


def _is_fit_ill_conditioned(objective: Objective) -> bool:
    """Whether a direction that the moments barely resolve explains more of a target than 5 standard errors of noise."""
    penalty = objective.penalty
    if penalty.l1.all():  # the lasso reports that it did not converge
        return False
    equations = build_normal_equations(objective)
    matrix, scales = add_ridge(equations.xx, objective.to_tensor(penalty.l2.min() * penalty.penalty_factor**2))
    inverse_root, null_space, *_ = factorize_psd(matrix)
    inverse_eigenvalues = inverse_root.square().sum(0)
    if not len(inverse_eigenvalues):
        return False
    # A null direction counts with the largest eigenvalue that it can have, which bounds its effect from below.
    directions = torch.cat([inverse_root, null_space * (inverse_eigenvalues.min() / GRAM_EIGENVALUE_RTOL).sqrt()], 1)
    is_unresolved = directions.square().sum(0) > MAX_RESOLVED_CONDITION * inverse_eigenvalues.min()
    explained = (equations.xy / scales @ directions).square()  # (targets, directions)
    threshold = 25 * (equations.yy - explained.sum(1)).relu() / objective.rows.row_count + 1e-6 * equations.yy
    return bool(((explained > threshold[:, None]) & is_unresolved).any())
