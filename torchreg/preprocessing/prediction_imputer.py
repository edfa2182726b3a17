"""The imputer of a fit to complete rows. Only prediction needs it, so most of its work waits for its first use."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from torchreg.data.blocks import Block
from torchreg.data.deferred import DeferredCall, copy_sample
from torchreg.io.schema import Schema
from torchreg.linalg.dispatch import to_numpy
from torchreg.model.imputation import Imputer
from torchreg.model.terms import Terms
from torchreg.preprocessing.first_pass import TrainingStatistics
from torchreg.preprocessing.imputation import MAX_SAMPLE_ELEMENTS, MAX_SAMPLED_LEVELS, fit_input_means
from torchreg.preprocessing.imputer_fitting import MAX_INPUTS, LevelMeans, fit_imputer
from torchreg.runtime.devices import CPU
from torchreg.solvers.base import LeastSquaresFit
from torchreg.solvers.fixed_effects.least_squares import DemeanedLeastSquares

MIN_SAMPLE_ROWS = 2000
SAMPLE_ROWS_PER_PARAMETER = 20  # adds 5% to the mean squared error of an imputed value
BACKFITTING_ITERATIONS = 2


def make_imputer_factory(
    statistics: TrainingStatistics, terms: Terms, sample: Block, fit: LeastSquaresFit | None
) -> Callable[[], Imputer] | None:
    """Return a picklable function that fits an imputer on the CPU, or None if one is fitted or none is needed.

    It refers only to a bounded sample of rows, which is `sample`, from `copy_sample`, if that is large enough.
    `fit` is the exact solver's, whose level effects save passes.
    """
    rows, schema, mean = statistics.train, statistics.dataset.schema, statistics.input_mean
    if statistics.imputer is not None or schema.is_sparse or schema.missing_policy == "error":
        return None
    level_counts = [len(levels) for levels in schema.levels.values()]
    if 0 < len(mean) <= MAX_INPUTS:
        parameter_count = len(mean) + sum(count for count in level_counts if count <= MAX_SAMPLED_LEVELS)
        sample_size = max(MIN_SAMPLE_ROWS, SAMPLE_ROWS_PER_PARAMETER * parameter_count)
        sample_size = min(sample_size, MAX_SAMPLE_ELEMENTS // len(mean))
        if len(sample.y) < min(rows.row_count, 0.9 * sample_size):  # a sample's size is approximate
            sample = copy_sample(rows.select_targets(slice(0, 1)), sample_size)
    assert isinstance(sample.x, Tensor)
    if (log_mask := terms.get_log_mask(CPU)) is not None:
        mean = np.where(log_mask.numpy(), sample.x.double().log().mean(0).numpy(force=True), mean)
    known_means = _get_level_means(fit, schema, log_mask) if isinstance(fit, DemeanedLeastSquares) else {}
    means = fit_input_means(rows, level_counts, mean, log_mask, BACKFITTING_ITERATIONS, known_means)
    return DeferredCall(rows, fit_imputer, sample.x, sample.codes, level_counts, means, log_mask)


def _get_level_means(fit: DemeanedLeastSquares, schema: Schema, log_mask: Tensor | None) -> dict[int, LevelMeans]:
    """Return the effects of each demeaned category on the inputs, by category index, if every input is a term."""
    plan, names = fit.plan, schema.numeric_names
    dense_groups = [group for group in plan.terms.groups if not group.is_sparse]
    term_names = [name for group in dense_groups for name in group.get_names(names, schema.levels)]
    term_indices = {name: index for index, name in enumerate(term_names)}
    if log_mask is not None:
        names = [f"log({name})" if is_log else name for name, is_log in zip(names, log_mask.tolist(), strict=True)]
    if plan.slope_keys or not term_indices.keys() >= set(names):  # slopes take a part of those effects
        return {}
    indices = [term_indices[name] for name in names]
    level_means = {}
    for key, category in plan.categories.items():
        coef, frequencies = (
            fit.demeaned_columns.coef[indices, plan.term_slices[key]],
            to_numpy(category.level_frequencies),
        )
        offsets = np.subtract((coef @ frequencies)[:, None], coef, out=coef).T
        row_counts = frequencies * fit.problem.objective.rows.row_count
        level_means[category.category_index] = LevelMeans(offsets, row_counts)
    return level_means
