"""The first pass over the training rows: build the terms, plan the solver, impute, and compute the moments."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import Block, SparseMatrix
from torchreg.data.rows import Rows
from torchreg.data.sampling import sample_block
from torchreg.errors import InputError
from torchreg.io.complete_rows import copy_complete_rows, find_missing_codes
from torchreg.io.dataset import Dataset
from torchreg.io.schema import Schema
from torchreg.linalg.dispatch import get_namespace, to_numpy
from torchreg.linalg.row_kernels import compute_column_medians
from torchreg.model.imputation import Imputer
from torchreg.model.terms import Numeric, Terms
from torchreg.objective.moments import SHIFT_SAMPLE_SIZE, Moments, Precision, compute_moments
from torchreg.preprocessing.candidates import choose_max_degree, find_binary_inputs, list_curves
from torchreg.preprocessing.formula_terms import CenteringMode, build_formula_terms
from torchreg.preprocessing.imputation import InputSums, impute_rows
from torchreg.preprocessing.nesting import fit_level_regressions
from torchreg.solvers.plan import SolverPlan, SolverTask, plan_solver

ALWAYS_CENTERED_ELEMENTS = 2**20  # smaller data is always centered
MAX_UNCENTERED_OFFSET = 1e4  # in mean absolute deviations. Without centering, such an offset costs four digits
MIN_TERM_RANGE = 1e-150  # the square of a smaller range underflows


@dataclass(frozen=True)
class TermsConfig:
    degree: int | Literal["auto"] = 1
    interaction_only: bool = False
    curve: str = "linear"
    centered: bool = True  # whether inputs are centered before they are raised to powers
    is_penalized: bool = False
    intercept: bool = True
    is_constrained: bool = False  # whether any coefficient has a sign constraint
    precision: Precision = Precision.DOUBLE  # of the products of linear terms
    # For a refit: returns the first batch's moments without a pass over all rows, or None. It may recenter the terms.
    reuse_moments: Callable[[Terms, SolverPlan], list[Moments] | None] = lambda terms, plan: None


@dataclass(frozen=True)
class TrainingStatistics:
    dataset: Dataset  # replaces the one passed to `compute_statistics`, from which --missing auto may drop rows
    train: Rows  # with missing values imputed, as in `validation`
    validation: Rows | None
    terms: dict[str, Terms]  # for each curve to try, at the highest degree
    plan: SolverPlan
    input_mean: np.ndarray  # (numeric inputs,)
    first_batch_moments: dict[Terms, list[Moments]]  # `get_part_moments` of the plan's first batch of targets
    imputer: Imputer | None = None  # if any value is missing
    imputed_counts: dict[str, int] = field(default_factory=dict)  # by input name, in training and validation rows
    has_imputed_training_rows: bool = False
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def missing_codes(self) -> dict[int, int]:
        """See `find_missing_codes`. With --missing fill, a missing category is an ordinary level."""
        schema = self.dataset.schema
        return find_missing_codes(self.train, schema) if schema.missing_policy == "auto" else {}

    @property
    def is_filled(self) -> bool:
        """Whether `train` has imputed numbers or missing categories, which would invalidate its standard errors."""
        return self.has_imputed_training_rows or bool(self.missing_codes)

    def select_complete_rows(self) -> Rows:
        """Copy the rows of `train` that had no missing cell."""
        rows = self.dataset.train
        return copy_complete_rows(rows, self.missing_codes, rows.store).to_device(rows.device)

    def compute_all_moments(self, rows: Rows, terms: Terms) -> Moments:
        """Return the moments of all targets on `rows`, from one pass per batch of targets."""
        batches = map(rows.select_targets, self.plan.target_batches)
        is_full = self.plan.needs_full_moments
        return Moments.cat([compute_moments(batch, terms, is_full, by_part=False)[0] for batch in batches])

    def get_part_moments(self, terms: Terms, targets: slice) -> list[Moments]:
        """Return the moments of each part of `train` for one of the plan's batches. Later batches cost a pass."""
        if targets.start == 0:
            return self.first_batch_moments[terms]
        return compute_moments(self.train.select_targets(targets), terms, self.plan.needs_full_moments)


def compute_statistics(dataset: Dataset, config: TermsConfig, task: SolverTask | None) -> TrainingStatistics:
    """Build the terms and compute the moments that the exact solver for `task` needs. None means that only SGD runs."""
    if dataset.schema.is_sparse and (config.degree != 1 or config.curve == "logarithmic"):
        raise InputError("Sparse data has no powers or logarithms. Drop --degree and --curve, or make it dense.")
    statistics = _compute_in_one_pass(dataset, config, task) or _compute_in_two_passes(dataset, config, task)
    for terms, part_moments in statistics.first_batch_moments.items():
        if terms.categories:
            term_means = Moments.merge(part_moments).x_mean
            for category, term_slice in terms.categories:
                category.level_frequencies = term_means[term_slice].clone()
        fit_level_regressions(terms, statistics.train)
    return statistics


def _compute_in_one_pass(dataset: Dataset, config: TermsConfig, task: SolverTask | None) -> TrainingStatistics | None:
    """Handle linear terms of finite inputs, which need no pass for their means. Returns None for any other job."""
    train, validation = dataset.train, dataset.validation
    may_take_logarithms = config.curve in ("logarithmic", "auto") and not dataset.schema.is_sparse
    if dataset.formula or config.degree != 1 or may_take_logarithms:
        return None
    numeric = Numeric(len(dataset.schema.numeric_names))
    terms = _add_categories(numeric, dataset)
    plan = plan_solver(terms, train, task)
    if not (parts := config.reuse_moments(terms, plan)):
        sample = sample_block(train, SHIFT_SAMPLE_SIZE)
        if not math.isfinite(_sum_inputs(sample)) or (validation and not math.isfinite(validation.reduce(_sum_inputs))):
            return None
        if config.centered and isinstance(sample.x, Tensor):
            numeric.center = _choose_center(sample.x.double(), train.total_row_count)
        rows = train.select_targets(plan.target_batches[0])
        shift_sample = sample if train.store.target_count == 1 else None
        parts = compute_moments(rows, terms, plan.needs_full_moments, shift_sample, precision=config.precision)
    term_means, variances = _download_summary(parts)
    if not np.isfinite(variances).all():
        return None
    _validate_magnitudes(variances, terms, dataset.schema, train)
    input_mean = term_means[: numeric.input_count]
    if numeric.center is not None:
        input_mean += numeric.center.numpy(force=True)
    terms_by_curve = dict.fromkeys(list_curves(dataset, config.curve), terms)
    return TrainingStatistics(dataset, train, validation, terms_by_curve, plan, input_mean, {terms: parts})


def _compute_in_two_passes(dataset: Dataset, config: TermsConfig, task: SolverTask | None) -> TrainingStatistics:
    """Compute the inputs' means and missing counts in one pass, then impute, then compute the moments."""
    schema, train = dataset.schema, dataset.train
    curves = list_curves(dataset, config.curve)
    warnings: list[str] = []
    if not dataset.formula:  # too many terms are an error before the first pass
        terms_by_curve, warnings = _build_polynomial_terms(dataset, config, curves)
        plan = plan_solver(terms_by_curve[curves[0]], train, task)
    mean, missing_counts = _summarize_inputs(dataset)
    if missing_counts.any() and dataset.read_complete_rows and (complete := dataset.read_complete_rows()):
        train.store.device_copies.clear()
        return compute_statistics(complete.to_device(train.device), config, task)
    if dataset.formula:
        terms = build_formula_terms(dataset.formula, schema, train, mean, config.intercept, _choose_centering(config))
        terms_by_curve = dict.fromkeys(curves, terms)
        plan = plan_solver(terms, train, task)
    else:
        for terms in terms_by_curve.values():
            if config.centered and (numeric := terms.numeric) is not None:
                numeric.center = mean.log() if numeric.logarithm else mean

    input_mean = mean.numpy(force=True)
    statistics = TrainingStatistics(
        dataset, train, dataset.validation, terms_by_curve, plan, input_mean, {}, warnings=warnings
    )
    if missing_counts.any():
        log_mask = terms_by_curve[curves[0]].get_log_mask(mean.device)
        imputed = impute_rows(train, dataset.validation, _count_levels(schema), mean, log_mask)
        counts_by_name = zip(schema.numeric_names, missing_counts.sum(0), strict=True)
        statistics = replace(
            statistics,
            train=imputed.train,
            validation=imputed.validation,
            imputer=imputed.imputer,
            imputed_counts={name: int(count) for name, count in counts_by_name if count},
            has_imputed_training_rows=bool(missing_counts[0].any()),
        )
    rows = statistics.train.select_targets(plan.target_batches[0])
    moments = {}
    for terms in dict.fromkeys(terms_by_curve.values()):
        moments[terms] = config.reuse_moments(terms, plan) or compute_moments(rows, terms, plan.needs_full_moments)
        _validate_magnitudes(_download_summary(moments[terms])[1], terms, schema, statistics.train)
    return replace(statistics, first_batch_moments=moments)


def _build_polynomial_terms(
    dataset: Dataset, config: TermsConfig, curves: list[str]
) -> tuple[dict[str, Terms], list[str]]:
    """Return the uncentered terms of each curve, and warnings. All curves but the logarithmic one share their terms."""
    train, input_count = dataset.train, len(dataset.schema.numeric_names)
    if config.degree == "auto":
        degree, warnings = choose_max_degree(input_count, train.row_count, config.interaction_only, config.is_penalized)
    else:
        degree, warnings = config.degree, []
    binary_inputs = find_binary_inputs(train) if degree > 1 else []
    terms = {
        is_log: _add_categories(Numeric(input_count, degree, config.interaction_only, is_log, binary_inputs), dataset)
        for is_log in {curve == "logarithmic" for curve in curves}
    }
    return {curve: terms[curve == "logarithmic"] for curve in curves}, warnings


def _add_categories(numeric: Numeric, dataset: Dataset) -> Terms:
    terms = Terms.from_numeric(numeric, _count_levels(dataset.schema))
    return terms if dataset.train.device.type == "cpu" else terms.to(dataset.train.device)


def _count_levels(schema: Schema) -> list[int]:
    return [len(levels) for levels in schema.levels.values()]


def _summarize_inputs(dataset: Dataset) -> tuple[Tensor, np.ndarray]:
    """Return the numeric inputs' training means, and their missing counts: a training row, then any validation row."""
    split_sums = [rows.reduce(InputSums.from_block) for rows in (dataset.train, dataset.validation) if rows]
    if not all(sums.total.isfinite().all() for sums in split_sums):
        dataset.validate_finite()
    missing_counts = np.array([sums.missing_count.numpy(force=True) for sums in split_sums])
    return split_sums[0].compute_mean(dataset.train.row_count), missing_counts


def _choose_centering(config: TermsConfig) -> CenteringMode:
    """Centering a formula's terms changes their coefficients, so a penalty or a sign constraint restricts it."""
    if not (config.is_penalized or config.is_constrained):
        return "products"
    return "poly" if config.centered and not config.is_constrained else "nothing"


def _choose_center(sample: Tensor, row_count: int) -> Tensor | None:
    """Return the column medians of `sample`, or None for large data with moderate offsets: centering copies blocks."""
    center = compute_column_medians(sample)
    if row_count * sample.shape[1] < ALWAYS_CENTERED_ELEMENTS:
        return center
    offset, deviation = abs(to_numpy(center)), to_numpy((sample - center).abs().mean(0))
    return center if (offset / MAX_UNCENTERED_OFFSET > deviation)[(deviation > 0) | (offset > 1)].any() else None


def _sum_inputs(block: Block) -> Tensor | float:
    """Return a sum that is finite only if every input is. Sparse inputs were checked when they were read."""
    return 0.0 if isinstance(block.x, SparseMatrix) else block.x.sum(dtype=torch.float64)


@np.errstate(all="ignore")
def _download_summary(part_moments: list[Moments]) -> tuple[np.ndarray, np.ndarray]:
    """Return each term's mean, and the variance of each term and then of each target, summed over the parts."""
    parts = [part.arrays for part in part_moments]
    fields = [field for part in parts for field in (part.x_shift, part.x_offset, part.xx_diagonal, part.yy)]
    table = to_numpy(get_namespace(fields[0]).concatenate(fields)).reshape(len(part_moments), -1)
    term_count, weights = len(fields[0]), np.array([part.weight for part in part_moments])
    means = table[:, :term_count] + table[:, term_count : 2 * term_count]
    return weights / weights.sum() @ means, table[:, 2 * term_count :].sum(0)


def _validate_magnitudes(variances: np.ndarray, terms: Terms, schema: Schema, train: Rows) -> None:
    """Raise InputError if `variances`, from `_download_summary`, shows that a square overflows or underflows."""
    if variances.min() > MIN_TERM_RANGE**2 and variances.max() < np.inf:
        return
    names = [*terms.get_names(schema.numeric_names, schema.levels), *schema.target_names]
    if not np.isfinite(variances).all():
        name = names[np.isfinite(variances).argmin()]
        raise InputError(f"{name!r} has values too large to square. Rescale it, or lower --degree.")
    sample = sample_block(train.select_targets(slice(0, len(variances) - terms.term_count)), 1000)
    dense_terms = terms(sample.x, sample.codes).dense
    columns = torch.cat([dense_terms, sample.targets.T], dim=1)
    ranges = (columns.amax(0) - columns.amin(0)).numpy(force=True)
    if (underflows := (ranges > 0) & (ranges < MIN_TERM_RANGE)).any():
        name = [*names[: dense_terms.shape[1]], *schema.target_names][underflows.argmax()]
        raise InputError(f"{name!r} has values too small to square: the limit is about {MIN_TERM_RANGE:g}. Rescale it.")
