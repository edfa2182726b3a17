"""Convert the flat `Options` to a typed config for each step, so that numerical code does not depend on them."""

from collections.abc import Sequence

import numpy as np

from torchreg.config.options import Options, PenaltyOption
from torchreg.errors import InputError, format_names, suggest_name
from torchreg.inference.covariance import CovarianceConfig
from torchreg.io.columns import resolve_columns
from torchreg.io.dataset import Dataset
from torchreg.objective.moments import Precision
from torchreg.preprocessing.first_pass import TermsConfig
from torchreg.selection.cross_validation import PenaltySetting
from torchreg.selection.search import ObjectiveConfig, SearchConfig
from torchreg.solvers.plan import SolverTask
from torchreg.training.config import SGDConfig


def make_terms_config(dataset: Dataset, options: Options) -> TermsConfig:
    has_constrained_powers = bool(options.positive) and options.degree != 1  # centering changes their signs
    return TermsConfig(
        degree=options.degree,
        interaction_only=options.interaction_only,
        curve=options.curve,
        centered=options.intercept and options.standardize and not (dataset.schema.is_sparse or has_constrained_powers),
        is_penalized=options.is_penalized,
        intercept=options.intercept,
        is_constrained=bool(options.positive),
        precision=_choose_precision(options),
    )


def _choose_precision(options: Options) -> Precision:
    """Only the closed form, which refines its solution, can work from float32 products."""
    if not options.is_least_squares or options.has_search or options.l1 or options.positive:
        return Precision.DOUBLE
    if isinstance(options.l2, dict):  # several penalties are solved from an eigendecomposition, without refinement
        return Precision.DOUBLE
    return Precision.MIXED_WITH_SCALES if options.l2 else Precision.MIXED


def make_solver_task(options: Options) -> SolverTask | None:
    """Describe the problem for the exact solver. Return None if neither the fit nor a search uses that solver."""
    if options.solver == "sgd" and not options.has_search:
        return None
    l1s, l2s = (value.values() if isinstance(value, dict) else [value] for value in (options.l1, options.l2))
    return SolverTask(
        is_least_squares=options.is_least_squares,
        is_smooth=not (any(l1s) or options.positive),
        has_fixed_l2=all(isinstance(l2, float) and l2 > 0 for l2 in l2s),
        searches_degree=options.degree == "auto",
        is_required=options.solver == "exact" or options.has_search,
    )


def make_objective_config(dataset: Dataset, options: Options) -> ObjectiveConfig:
    schema = dataset.schema

    def resolve_inputs(names: Sequence[str]) -> frozenset[str]:
        available_names = [*schema.input_names, *schema.vector_lengths] if names else []
        return frozenset(schema.expand_vectors(resolve_columns(names, available_names, "The model")))

    return ObjectiveConfig(
        loss=options.loss,
        quantile=options.quantile,
        huber_threshold=options.huber_threshold,
        l1=_resolve_penalty("--l1", options.l1, schema.target_names),
        l2=_resolve_penalty("--l2", options.l2, schema.target_names),
        unpenalized=resolve_inputs(options.unpenalized),
        positive=frozenset(schema.input_names) if options.positive is True else resolve_inputs(options.positive or ()),
        intercept=options.intercept,
        standardize=options.standardize,
        ceiling=options.ceiling,
    )


def _resolve_penalty(flag: str, penalty: PenaltyOption, target_names: Sequence[str]) -> PenaltySetting:
    """Convert a dictionary, which must have exactly the keys `target_names`, to an array in their order."""
    if not isinstance(penalty, dict):
        return penalty
    if unknown_names := sorted(penalty.keys() - set(target_names)):
        hint = suggest_name(unknown_names[0], target_names) or f" The targets are {format_names(target_names)}."
        raise InputError(f"{flag} names {unknown_names[0]!r}, which is not a target.{hint}")
    if missing_names := [name for name in target_names if name not in penalty]:
        raise InputError(f"{flag} has no penalty for {format_names(missing_names)}. Give each target one, or 0.")
    return np.array([penalty[name] for name in target_names])


def make_search_config(dataset: Dataset, options: Options) -> SearchConfig | None:
    """Return None if `options` request no search."""
    if not options.has_search:
        return None
    split = dataset.train.split
    fold_count = len(split.list_folds()) if split and dataset.train.store.fold is not None else options.folds
    return SearchConfig(fold_count, options.rule, options.degree == "auto")


def make_sgd_config(options: Options) -> SGDConfig:
    return SGDConfig(
        schedule=options.schedule,
        lr=options.lr,
        batch_size=options.batch_size,
        epochs=options.epochs,
        tol=options.tol,
        patience=options.patience,
        precondition=options.precondition,
        seed=options.seed,
    )


def make_covariance_config(dataset: Dataset, options: Options) -> CovarianceConfig:
    kind = options.covariance if options.lags is None else "hac"
    return CovarianceConfig(kind, options.lags, is_ordered=options.split == "ordered", schema=dataset.schema)
