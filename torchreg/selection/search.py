"""Build the objective that the solvers minimize, with cross-validation of every option that is `auto` or a list."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from torchreg.config.validation import CURVES
from torchreg.data.rows import Rows
from torchreg.errors import InputError, format_names
from torchreg.io.schema import Schema
from torchreg.model.links import create_link
from torchreg.model.terms import Terms
from torchreg.objective.losses import Huber, create_loss
from torchreg.objective.moments import Moments
from torchreg.objective.objective import Objective
from torchreg.objective.penalties import ElasticNet, NonNegative, Penalty
from torchreg.objective.target_groups import iter_target_groups
from torchreg.preprocessing.first_pass import TrainingStatistics
from torchreg.runtime.devices import CPU, fits_in_memory, require_memory
from torchreg.selection.candidate import Candidate, ModelSpec
from torchreg.selection.coefficient_path import compute_coefficient_path
from torchreg.selection.cross_validation import CrossValidator, CVResult, PenaltySetting, choose_hyperparameters
from torchreg.selection.cv_scores import compute_cv_scores, compute_fold_mse
from torchreg.selection.huber_threshold import estimate_huber_thresholds
from torchreg.selection.result import UNEVALUATED_ERROR, CoefficientPath, SearchCurve, SearchResult
from torchreg.solvers.base import PathSolver, split_targets
from torchreg.solvers.lasso.gram_lasso import MAX_PATH_ELEMENTS

MIN_SEARCH_BATCH_SIZE = 2048  # targets searched at once. Batching bounds the size of the table of errors
GPU_FOLD_TARGET_COUNT = 2**17  # folds times targets searched at once on a GPU, where a small batch wastes launches
COEF_COPY_COUNT = 8  # (targets, terms) arrays that a solve holds at once
# A search on filled targets stands if the variance that filling can add is at most this fraction of its error.
MAX_FILL_ERROR_FRACTION = 0.4
MIN_FILLED_WIDE_L2 = 1e-5  # a smaller l2 changes a wide fit little, but keeps it from sharing a factorization


@dataclass(frozen=True)
class ObjectiveConfig:
    loss: str = "mse"
    quantile: float | None = None
    huber_threshold: float | None = None  # None estimates one for each target
    l1: PenaltySetting = 0.0
    l2: PenaltySetting = 0.0
    unpenalized: frozenset[str] = frozenset()  # input names
    positive: frozenset[str] = frozenset()  # input names
    intercept: bool = True
    standardize: bool = True
    ceiling: float | None = None


@dataclass(frozen=True)
class SearchConfig:
    fold_count: int  # 1 tunes on the validation rows
    rule: str
    searches_degree: bool  # whether degrees below that of the terms are tried too


@dataclass(frozen=True)
class Selection:
    objective: Objective  # with the selected terms, link and penalties
    model: ModelSpec
    search_result: SearchResult | None = None
    coefficient_path: CoefficientPath | None = None
    warnings: Sequence[str] = ()
    held_out_error: np.ndarray | None = None  # (targets,): the lowest one in the search of one batch of targets


def select_model(
    statistics: TrainingStatistics, schema: Schema, config: ObjectiveConfig, search: SearchConfig | None
) -> Selection:
    """Select the curve, degree and penalties. Each target gets the penalties and Huber threshold it would get alone."""
    models = _list_models(statistics, search)
    if len(schema.target_names) > 1:
        _validate_multiple_targets(models, statistics)
    selector = _Selector(statistics, schema, config, {} if len(schema.target_names) > 1 else None)
    selections = []
    for targets in statistics.plan.target_batches:
        candidates = [selector.build_candidate(model, targets) for model in models]
        tunes_on_validation = search is not None and search.fold_count == 1 and len(schema.target_names) > 1
        if candidates[0].objective.has_missing_targets or tunes_on_validation:  # which may have missing cells
            selections.append(selector.select_on_observed_rows(candidates[0], search))
        else:
            selections += selector.select(candidates, search)
    return selections[0] if len(selections) == 1 else _concatenate_selections(selections, statistics.train)


@dataclass(frozen=True)
class _Selector:
    statistics: TrainingStatistics
    schema: Schema
    config: ObjectiveConfig
    fold_caches: dict[int, dict[str, Any]] | None = None  # for several ridge targets on the same rows

    @property
    def estimates_threshold(self) -> bool:
        return self.config.loss == "huber" and self.config.huber_threshold is None

    def select(self, candidates: list[Candidate], search: SearchConfig | None) -> list[Selection]:
        """Select among `candidates`, one per model, for consecutive batches of targets without missing cells."""
        if self.estimates_threshold:  # the models share it, so that their errors are comparable
            largest = max(candidates, key=lambda candidate: candidate.objective.terms.term_count)
            loss = Huber(estimate_huber_thresholds(largest.objective))
            candidates = [item._replace(objective=replace(item.objective, loss=loss)) for item in candidates]
        if search is None:
            return [Selection(candidates[0].objective, candidates[0].model)]
        batches = self._split_targets(candidates[0].objective)
        return [self.search([candidate.select_targets(batch) for candidate in candidates], search) for batch in batches]

    def _split_targets(self, objective: Objective) -> list[slice]:
        """Batch the targets that can share a path. A batch is large enough to amortize its fold's matrices."""
        l1, l2, rows = self.config.l1, self.config.l2, objective.rows
        is_shared = objective.target_count > 1 and objective.is_least_squares
        if is_shared and not objective.penalty.is_smooth:
            # Two "auto" grids are extended in an order that depends on the target, and l1 = 0 searches as a ridge.
            has_own_grid = not l1.all() if isinstance(l1, np.ndarray) else isinstance(l2, str) and l1 == "auto"
            is_shared = not has_own_grid and self.statistics.plan.create_solver(objective).batches_targets
        gpu_size = 0 if rows.device == CPU else GPU_FOLD_TARGET_COUNT // len(rows.parts)
        batch_size = max(MIN_SEARCH_BATCH_SIZE, gpu_size, 8 * min(objective.terms.term_count, rows.row_count))
        if rows.device == CPU and not objective.penalty.is_smooth:  # each item of a path repeats the factorizations
            batch_size = max(1, MAX_PATH_ELEMENTS // (PathSolver.grid_size * max(64, objective.terms.term_count)))
        return split_targets(objective.target_count, batch_size if is_shared else 1)

    def _get_fold_caches(self, objective: Objective) -> dict[int, dict[str, Any]] | None:
        """Return `fold_caches` if `objective` is a ridge of only some targets, and the caches leave enough memory."""
        rows, has_all_targets = objective.rows, objective.target_count == len(self.schema.target_names)
        if self.fold_caches is None or has_all_targets or not objective.penalty.is_smooth:
            return None
        matrix_bytes = 8 * min(objective.terms.term_count, rows.row_count) ** 2
        has_memory = self.fold_caches or fits_in_memory(4 * len(rows.parts) * matrix_bytes, rows.device)
        return self.fold_caches if has_memory else None

    def select_on_observed_rows(self, candidate: Candidate, search: SearchConfig | None) -> Selection:
        """Select each target's penalties and Huber threshold on the rows that have it.

        Ridge first searches all targets at once, with a constant in the missing cells. That adds noise, so a target
        is searched again on its own rows unless the noise is small. The scores never include filled cells.
        """
        objective = candidate.objective
        _validate_observed_rows(objective, candidate.target_names)
        if search is None and not self.estimates_threshold:
            return Selection(objective, candidate.model)
        tuning_sets = [candidate.validation] if search and search.fold_count == 1 and candidate.validation else []
        l1, l2 = objective.strengths
        thresholds = objective.to_tensor(np.ones((objective.target_count, 1)))
        is_pending = np.ones(objective.target_count, bool)
        selections, warnings = [], set[str]()
        scores = np.empty((2, objective.target_count)) if search and search.fold_count > 1 else None
        if objective.is_least_squares and objective.penalty.is_smooth and not tuning_sets:
            selections = self.select([candidate.with_filled_targets()], search)
            l1, l2 = _concatenate_strengths(selections)
            if isinstance(self.config.l2, str) and objective.standardize and not objective.moments.is_full:
                l2 = l2.clip(MIN_FILLED_WIDE_L2)
            fill_variance = objective.moments.missing_fraction * objective.moments.compute_observed_target_moments()[1]
            errors = np.hstack([selection.held_out_error for selection in selections])  # type: ignore[misc]
            is_pending = fill_variance.numpy(force=True) > MAX_FILL_ERROR_FRACTION * errors
            if scores is not None:
                parts, plan = candidate.part_moments, self.statistics.plan
                fold_mse = compute_fold_mse(objective.with_strength(l1, l2), parts, plan, ~is_pending)
                scores = compute_cv_scores(objective, parts, fold_mse)
        for group in iter_target_groups([objective.rows, *tuning_sets], is_pending):
            observed, part_moments = group.select_parts(objective, candidate.part_moments)
            validation = group.select_rows(tuning_sets[0]) if tuning_sets else None
            names = np.array(candidate.target_names)[group.targets].tolist()
            selector = replace(self, fold_caches={} if len(names) > 1 else None)  # each group has its own rows
            selections = selector.select(
                [Candidate(candidate.model, observed, part_moments, validation, names)], search
            )
            l1[group.targets], l2[group.targets] = _concatenate_strengths(selections)
            if scores is not None:
                scores[:, group.targets] = _concatenate_scores(selections)
            warnings.update(*(selection.warnings for selection in selections))
            if self.estimates_threshold:
                thresholds[group.targets] = _concatenate_thresholds(selections)
        loss = Huber(thresholds) if self.estimates_threshold else objective.loss
        objective = replace(objective, loss=loss).with_strength(l1, l2)
        search_result = selections[0].search_result and replace(selections[0].search_result, scores=scores)
        return Selection(objective, candidate.model, search_result, warnings=sorted(warnings))

    def search(self, candidates: list[Candidate], search: SearchConfig) -> Selection:
        """Cross-validate the candidates of one batch of targets. Only a single-target job reports curves and a path."""
        plan = self.statistics.plan
        results = []
        caches = self._get_fold_caches(candidates[0].objective)
        may_download = search.fold_count > 1 and caches is None
        searched = [candidate.download_small_moments() if may_download else candidate for candidate in candidates]
        for _, objective, part_moments, validation, target_names in searched:
            tuning_rows = validation if search.fold_count == 1 else None
            validator = CrossValidator(objective, plan.create_solver(objective), part_moments, tuning_rows, caches)
            if not validator.has_held_out_rows:
                raise InputError(
                    f"Too few rows have a value of {format_names(target_names)} to hold any out for the search. "
                    "Leave such targets out, or give the penalties as numbers."
                )
            results.append(validator.search_penalties(self.config.l1, self.config.l2))
        rule = search.rule if search.fold_count > 1 else "min"  # one fold has no standard error
        model_indices, l1, l2, fold_errors, error = choose_hyperparameters(results, rule)
        l1, l2 = validator.scale_penalties(l1, l2)
        best = model_indices[0]  # several targets have only one model
        objective = candidates[best].objective.with_strength(l1, l2)
        curves = []
        path = None
        if len(self.schema.target_names) == 1:
            results[best] = results[best].drop_unevaluated(at_l2=l2[0])
            for candidate, result in zip(candidates, results, strict=True):
                errors = result.error[..., 0], result.std_error[..., 0]
                curves.append(SearchCurve(*candidate.model, result.l1s, result.l2s, *errors))
            path = compute_coefficient_path(
                searched[best].objective.with_strength(l1, l2), plan, results[best], self.schema
            )
        scores = None
        if search.fold_count > 1:
            parts, is_mse = candidates[best].part_moments, objective.loss.name == "mse"
            fold_mse = fold_errors if is_mse else compute_fold_mse(objective, parts, plan)
            scores = compute_cv_scores(searched[best].objective, searched[best].part_moments, fold_mse)
        search_result = SearchResult(search.fold_count, rule, curves, scores)
        warnings = _collect_warnings(results[best])
        return Selection(objective, candidates[best].model, search_result, path, warnings, error)

    def build_candidate(self, model: ModelSpec, targets: slice) -> Candidate:
        statistics, config = self.statistics, self.config
        terms = statistics.terms[model.curve]
        rows = statistics.train.select_targets(targets)
        part_moments = statistics.get_part_moments(terms, targets)
        if model.degree < terms.degree and (numeric := terms.numeric) is not None:  # take a subset of the terms
            truncated = terms.with_degree(model.degree).to(rows.device)
            term_indices = np.r_[: truncated.dense_term_count, numeric.term_count : terms.term_count]
            part_moments = [moments.subset(term_indices) for moments in part_moments]
            terms = truncated
        moments = Moments.merge(part_moments)
        loss = create_loss(config.loss, quantile=config.quantile, huber_threshold=config.huber_threshold or 1.0)
        penalty = self._build_penalty(terms, targets)
        link = create_link(model.curve, config.ceiling)
        objective = Objective(rows, terms, moments, loss, penalty, link, config.intercept, config.standardize)
        if not config.standardize:
            objective = objective.with_rows(rows, moments)  # rescales the penalty factors to the raw coefficients
        validation = None if statistics.validation is None else statistics.validation.select_targets(targets)
        return Candidate(model, objective, part_moments, validation, self.schema.target_names[targets])

    def _build_penalty(self, terms: Terms, targets: slice) -> Penalty:
        config, schema, device = self.config, self.schema, self.statistics.train.device
        l1, l2 = _get_initial_strengths(config.l1, targets), _get_initial_strengths(config.l2, targets)
        factor = (~terms.absorbed_mask).astype(float)
        if config.unpenalized:
            factor[terms.find_terms_using_only(config.unpenalized, schema.numeric_names, schema.levels)] = 0
        if not config.positive:
            return ElasticNet(l1, l2, factor, device)
        is_listed = terms.find_terms_using_only(config.positive, schema.numeric_names, schema.levels)
        if not (positive := is_listed & ~terms.absorbed_mask).any():
            raise InputError("--positive would be ignored: no listed term is made of those columns alone.")
        return NonNegative(l1, l2, factor, device, positive=positive)


def _get_initial_strengths(setting: PenaltySetting, targets: slice) -> np.ndarray:
    if isinstance(setting, str | tuple):  # before the search, any positive value selects the right solver
        return np.ones(1)
    return np.array(setting[targets] if isinstance(setting, np.ndarray) else setting, float, ndmin=1)


def _list_models(statistics: TrainingStatistics, search: SearchConfig | None) -> list[ModelSpec]:
    """List the models to try, simplest first. Among several curves, only the linear one is tried above degree 1."""
    models = []
    for curve, terms in statistics.terms.items():
        degrees: Sequence[int] = [terms.degree]
        if search and search.searches_degree:
            degrees = range(1, terms.degree + 1) if curve == "linear" or len(statistics.terms) == 1 else [1]
        models += [ModelSpec(curve, degree) for degree in degrees]
    return sorted(models, key=lambda model: (model.degree, CURVES.index(model.curve)))


def _validate_multiple_targets(models: list[ModelSpec], statistics: TrainingStatistics) -> None:
    if len(models) > 1:
        raise InputError("Several targets share their terms, so --degree and --curve cannot be auto. Set both.")
    rows = statistics.train
    target_count, term_count = rows.store.target_count, statistics.terms[models[0].curve].term_count
    byte_count = 8 * COEF_COPY_COUNT * target_count * term_count
    job = f"Fitting {target_count:,} targets on {term_count:,} terms"
    hint = "Fit fewer targets at a time, or use fewer terms."
    rows.processes.run_with_error_broadcast(lambda: require_memory(byte_count, job, hint))


def _validate_observed_rows(objective: Objective, target_names: Sequence[str]) -> None:
    if objective.has_missing_targets:
        is_empty = objective.moments.missing_fraction.numpy(force=True) > 1 - 1e-12
        if names := [target_names[index] for index in np.flatnonzero(is_empty).tolist()]:
            raise InputError(f"No training row has a value of {format_names(names)}. Leave such targets out.")


def _collect_warnings(result: CVResult) -> list[str]:
    """Warn if a resource limit ended a single target's search at its lowest error."""
    if result.size_error is None:
        return []
    (l2_index,), (l1_index,) = result.best_indices
    later_errors = result.error[l2_index, l1_index + 1 :] if len(result.l1s) > 1 else result.error[l2_index + 1 :]
    if (later_errors < UNEVALUATED_ERROR / 2).any():
        return []
    return [f"The search ended while its error was still falling. {result.size_error.reason} Try --l2 auto alone."]


def _concatenate_selections(selections: list[Selection], rows: Rows) -> Selection:
    """Join the selections of consecutive batches of targets. `rows` has all targets."""
    objectives = [selection.objective for selection in selections]
    loss = objectives[0].loss
    if isinstance(loss, Huber) and torch.is_tensor(loss.huber_threshold):
        loss = Huber(_concatenate_thresholds(selections))
    l1, l2 = _concatenate_strengths(selections)
    moments = Moments.cat([objective.moments for objective in objectives])
    objective = replace(objectives[0], rows=rows, moments=moments, loss=loss).with_strength(l1, l2)
    warnings = sorted({warning for selection in selections for warning in selection.warnings})
    if search_result := selections[0].search_result:
        search_result = replace(search_result, scores=_concatenate_scores(selections))
    return replace(selections[0], objective=objective, search_result=search_result, warnings=warnings)


def _concatenate_scores(selections: list[Selection]) -> np.ndarray | None:
    searches = [selection.search_result for selection in selections]
    scores = [search.scores for search in searches if search and search.scores is not None]
    return np.hstack(scores) if scores else None


def _concatenate_strengths(selections: list[Selection]) -> tuple[np.ndarray, np.ndarray]:
    l1s, l2s = zip(*(selection.objective.strengths for selection in selections), strict=True)
    return np.concatenate(l1s), np.concatenate(l2s)


def _concatenate_thresholds(selections: list[Selection]) -> torch.Tensor:
    losses = [selection.objective.loss for selection in selections]
    return torch.cat([loss.huber_threshold for loss in losses if isinstance(loss, Huber)])
