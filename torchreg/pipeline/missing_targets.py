"""The inference step for targets with missing cells.

Each group of targets with the same rows gets the inference of those rows alone. If there are many groups, the nearly
complete targets share one inference instead.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor

from torchreg.data.blocks import Block, TargetIndex
from torchreg.data.rows import Rows
from torchreg.errors import format_names
from torchreg.inference.compute import InferenceResult
from torchreg.inference.grouped import GroupedIntervals, GroupStatistics
from torchreg.inference.interval_fitting import SolvedObjective
from torchreg.inference.intervals import Intervals
from torchreg.inference.missing_targets import MAX_MISSING_SHARE, correct_estimates
from torchreg.inference.sandwich import Sandwich
from torchreg.model.params import Params
from torchreg.objective.missing_targets import ObservedScaler, fill_missing_targets
from torchreg.objective.moments import compute_moments
from torchreg.objective.objective import Objective
from torchreg.objective.target_groups import TargetGroup, iter_target_groups
from torchreg.pipeline.stage import Stage
from torchreg.runtime.devices import fits_in_memory
from torchreg.solvers.base import SolverResult
from torchreg.solvers.fixed_effects.plan import FixedEffectsPlan
from torchreg.solvers.identification import Identification, count_parameters

# Limits on the standard errors of all groups together, unless --covariance asks for them.
MAX_ESTIMATE_ELEMENTS = 2**24  # in groups times terms squared
MAX_ESTIMATE_COST = 1e11  # in groups times rows times terms squared
MIN_LIMITED_GROUPS = 17
MIN_SHARING_GROUPS = 5
MAX_FILLED_FRACTION = 0.03  # of a target's rows, if it is to share the inference

type Infer = Callable[[SolvedObjective, SolvedObjective], tuple[InferenceResult, Intervals]]  # final, validated


def count_observed_rows(validated: Stage, final: Stage) -> np.ndarray | None:
    """Return each target's training and validation rows as (targets, 2), or None if no target cell is missing."""
    objective, validation = final.objective, validated.statistics.validation
    may_differ = validation is not None and final.objective is validated.objective and objective.target_count > 1
    if not (objective.has_missing_targets or may_differ):
        return None
    counts = np.zeros((objective.target_count, 2), np.int64)
    counts[:, 0] = _count_values(objective.rows) if objective.has_missing_targets else objective.rows.row_count
    if validation:
        counts[:, 1] = _count_values(validation)
        if not objective.has_missing_targets and (counts[:, 1] == validation.row_count).all():
            return None
    return counts


def infer_by_group(
    validated: Stage, final: Stage, row_counts: np.ndarray, infer: Infer, has_estimates: bool, is_explicit: bool
) -> tuple[InferenceResult, GroupedIntervals]:
    """Call `infer` once for the nearly complete targets, and once for each group of the others.

    `row_counts` comes from `count_observed_rows`. `has_estimates` says whether `infer` computes standard errors.
    `is_explicit` means that the user chose the covariance, which every group then gets exactly.
    """
    solved, objective = final.solved, final.objective
    owners = final.statistics, final.statistics.dataset, validated.statistics, validated.statistics.dataset
    row_sets = [objective.rows, *(rows for owner in owners for rows in (owner.train, owner.validation) if rows)]
    warnings = list(_iter_warnings(final, row_counts[:, 0]))
    groups, is_shared = [], np.zeros(objective.target_count, bool)
    if not (has_estimates and (is_explicit or final.statistics.is_filled)):
        is_shareable = _find_shareable_targets(validated, objective, row_counts, has_estimates)
        if _count_groups(row_sets, is_shareable, MIN_SHARING_GROUPS) == MIN_SHARING_GROUPS:
            shared, is_valid = _infer_shared(solved, validated.solved, row_counts[:, 0], infer, has_estimates)
            groups, is_shared = [shared], is_shareable & is_valid
    if has_estimates and (reason := _check_estimate_size(objective, row_sets, ~is_shared, is_explicit)):
        scope = " for targets that lack many rows" if is_shared.any() else ""
        warnings.append(f"No standard errors{scope}: each set of rows needs a covariance matrix, {reason}")
        solved = solved._replace(exact=None)
    for group in iter_target_groups(row_sets, ~is_shared):
        groups.append(_infer_observed(solved, validated.solved, group, infer))
    return InferenceResult(None, None, warnings), GroupedIntervals(groups=groups)


def _find_shareable_targets(
    validated: Stage, objective: Objective, row_counts: np.ndarray, has_estimates: bool
) -> np.ndarray:
    """Mark the targets that lack few training and validation rows, and on whose rows every unpenalized term varies."""
    validation = validated.statistics.validation
    total_counts = np.array([objective.rows.row_count, validation.row_count if validation else 0])
    is_shareable = (row_counts >= (1 - MAX_FILLED_FRACTION) * total_counts).all(1)
    is_unobserved = _find_unobserved_terms(objective)
    if has_estimates or objective.penalty.is_zero:
        df_residual = total_counts[0] - count_parameters(objective)
        is_shareable &= total_counts[0] - row_counts[:, 0] < MAX_MISSING_SHARE * df_residual
    else:
        is_unobserved &= objective.penalty.penalty_factor == 0
    return is_shareable & ~is_unobserved.any(1)


def _count_groups(row_sets: list[Rows], target_mask: np.ndarray, limit: int | None = None) -> int:
    return sum(1 for _ in itertools.islice(iter_target_groups(row_sets, target_mask), limit))


def _check_estimate_size(
    objective: Objective, row_sets: list[Rows], target_mask: np.ndarray, is_explicit: bool
) -> str | None:
    """Return the end of a warning if the standard errors of all groups are too expensive, and otherwise None."""
    terms, plan = objective.terms, FixedEffectsPlan.from_terms(objective.terms)
    function_count = len(plan.ordinary_indices) if plan else terms.term_count
    elements, cost = function_count * terms.term_count, objective.rows.row_count * function_count**2

    def is_small(group_count: int) -> bool:
        is_cheap = group_count * elements <= MAX_ESTIMATE_ELEMENTS and group_count * cost <= MAX_ESTIMATE_COST
        return is_cheap or group_count < MIN_LIMITED_GROUPS

    if is_small(target_mask.sum()) or is_small(group_count := _count_groups(row_sets, target_mask)):
        return None
    if not all(objective.rows.processes.all_gather(fits_in_memory(80 * group_count * elements))):
        return "which would not fit in memory. Fit fewer targets at a time."
    return None if is_explicit else "which is slow for so many. Set --covariance to compute them."


def _infer_observed(
    final: SolvedObjective, validated: SolvedObjective, group: TargetGroup, infer: Infer
) -> GroupStatistics:
    shared = final.objective
    objective = group.select_objective(shared)
    scaler = ObservedScaler.from_moments(objective.moments, objective.scaler)
    params = scaler.to_observed_params(final.params[group.targets], shared.scaler)
    final = _select_targets(final, group.targets, group.select_rows)._replace(objective=objective, params=params)
    if final.exact and objective.is_least_squares and objective.penalty.is_zero:
        final = final._replace(exact=final.statistics.plan.create_solver(objective).solve())  # for its factorization
    unidentified = None
    if objective.penalty.is_zero:
        solver_fit = final.exact.least_squares_fit if final.exact else None
        unidentified = Identification(objective, solver_fit).find_unidentified()
    inference, intervals = infer(final, _select_targets(validated, group.targets, group.select_rows))
    intervals = replace(intervals, calibration_source=intervals.calibration)  # frees its sample of rows
    targets = np.arange(shared.target_count)[group.targets]
    return GroupStatistics(targets, intervals, inference.estimates, unidentified, inference.warnings)


def _infer_shared(
    final: SolvedObjective, validated: SolvedObjective, row_counts: np.ndarray, infer: Infer, has_estimates: bool
) -> tuple[GroupStatistics, np.ndarray]:
    """Infer all targets with predictions in their missing cells. Also mark those whose standard errors are valid."""
    objective, exact = final.objective, final.exact
    if has_estimates and exact:
        create_solver = final.statistics.plan.create_solver
        exact = exact if objective.penalty.is_zero else create_solver(objective.with_strength(0, 0)).solve()
        filled = _fill_with_predictions(final, exact.params)
        rows, is_full = filled.objective.rows, objective.moments.is_full
        (moments,) = compute_moments(rows, objective.terms, is_full, by_part=False)
        exact = create_solver(replace(filled.objective, moments=moments).with_strength(0, 0)).solve()
        filled = filled._replace(objective=replace(filled.objective, moments=moments), exact=exact)
    else:
        filled = _fill_with_predictions(final, final.params)
    (estimates, _, warnings), intervals = infer(filled, _fill_with_predictions(validated, validated.params))
    is_valid = np.ones(objective.target_count, bool)
    if estimates and exact and exact.least_squares_fit and objective.has_missing_targets:
        estimates, is_valid = correct_estimates(estimates, Sandwich(objective, exact.least_squares_fit), row_counts)
    unidentified = None if (mask := objective.terms.unidentified) is None else mask.numpy(force=True)
    targets = np.arange(objective.target_count)
    return GroupStatistics(targets, intervals, estimates, unidentified, warnings, row_counts), is_valid


def _fill_with_predictions(stage: SolvedObjective, params: Params) -> SolvedObjective:
    terms, datafit = stage.objective.terms, stage.objective.make_datafit()

    def predict_block(block: Block) -> Tensor:
        return datafit.predict(terms(block.x, block.codes), params).T

    return _select_targets(stage, slice(None), lambda rows: fill_missing_targets(rows, predict_block))


def _select_targets(
    stage: SolvedObjective, targets: TargetIndex, select_rows: Callable[[Rows], Rows]
) -> SolvedObjective:
    """Return `stage` for `targets` on the rows that `select_rows` gives, with the scaler of all rows."""

    def select_optional(rows: Rows | None) -> Rows | None:
        selected = None if rows is None else select_rows(rows)
        return selected if selected and selected.row_count else None

    objective, statistics, params, exact = stage
    dataset, train = statistics.dataset, select_rows(statistics.train)
    dataset = replace(dataset, train=select_rows(dataset.train), validation=select_optional(dataset.validation))
    plan = replace(statistics.plan, target_batches=[slice(0, train.store.target_count)])
    validation = select_optional(statistics.validation)
    statistics = replace(statistics, dataset=dataset, train=train, validation=validation, plan=plan)
    objective = objective.select_targets(targets)
    objective = replace(objective, rows=train, moments=objective.moments.without_missing())
    if exact:
        exact = SolverResult(exact.params[targets], exact.loss[targets], exact.converged[targets])
    return SolvedObjective(objective, statistics, params[targets], exact)


def _count_values(rows: Rows) -> np.ndarray:
    return rows.row_count - rows.reduce(lambda block: block.y.isnan().count_nonzero(0)).numpy(force=True)


def _find_unobserved_terms(objective: Objective) -> np.ndarray:
    """Mark (targets, terms) the terms that vary, but not on the target's observed rows."""
    if not objective.has_missing_targets:
        return np.zeros((objective.target_count, objective.terms.term_count), bool)
    return (objective.observed_scaler.scale.isinf() & objective.scaler.scale.isfinite()).numpy(force=True)


def _iter_warnings(final: Stage, row_counts: np.ndarray) -> Iterator[str]:
    """`row_counts` (targets,) counts each target's rows in `final`."""
    objective, schema = final.objective, final.dataset.schema
    if not objective.has_missing_targets:
        return
    names, terms = np.array(schema.target_names), objective.terms
    counts = " to ".join(f"{count:,}" for count in sorted({row_counts.min(), row_counts.max()}))
    yield f"Each target is fitted on the rows that have it: {counts} of {objective.rows.row_count:,}."
    is_unobserved = _find_unobserved_terms(objective) & ~terms.absorbed_mask
    if is_unobserved.any():
        term_names = np.array(terms.get_names(schema.numeric_names, schema.levels))[is_unobserved.any(0)]
        yield (
            f"Constant on the rows of {format_names(names[is_unobserved.any(1)].tolist(), 5)}, so without an estimate "
            f"for such a target: {format_names(term_names.tolist(), 8)}."
        )
    parameter_counts = count_parameters(objective) - _find_unobserved_terms(objective).sum(1)
    is_underdetermined = (row_counts < parameter_counts) & (count_parameters(objective) <= objective.rows.row_count)
    if objective.penalty.is_zero and is_underdetermined.any():
        yield (
            f"Fewer rows than terms have a value of {format_names(names[is_underdetermined].tolist(), 5)}, so many "
            "fits are equally good. A penalty such as --l2 auto should predict better."
        )
