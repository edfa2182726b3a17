"""The moments of all rows, from those of the validated fit and one pass over the validation rows."""

from dataclasses import dataclass, replace

from torchreg.data.rows import Rows
from torchreg.io.row_store_builder import make_row_slices
from torchreg.model.products import Products
from torchreg.model.spline import BSpline
from torchreg.model.terms import Numeric, Terms
from torchreg.objective.moments import Moments, Precision, compute_moments
from torchreg.objective.objective import Objective
from torchreg.pipeline.stage import Stage
from torchreg.preprocessing.first_pass import TrainingStatistics
from torchreg.solvers.plan import SolverPlan


@dataclass
class MomentMerger:
    """Requires that the refit has the levels of `validated`, and that `validated` imputed no cell."""

    validated: Stage
    merged: Moments | None = None  # of all targets, once `reuse_moments` has succeeded

    def reuse_moments(self, terms: Terms, plan: SolverPlan) -> list[Moments] | None:
        """Give the refit's `terms` the validated centers, and return the moments of the first batch of targets.

        Returns None, and leaves `terms` unchanged, if the validated centers or knots would give another model.
        """
        validated = self.validated
        objective = validated.objective
        if plan.needs_full_moments != objective.moments.is_full or terms.to_config() != objective.terms.to_config():
            return None
        may_be_redundant = objective.terms.unidentified is not None or objective.has_missing_targets
        if _depends_on_rows(objective) or (may_be_redundant and terms.degree > 1):  # centers change the norm too
            return None
        _copy_centers(objective.terms, terms)
        validation = validated.validation_moments or _compute_validation_moments(objective, validated.statistics)
        merged = Moments.merge([objective.moments, validation])
        self.merged = replace(merged, is_mixed_precision=objective.moments.is_mixed_precision)
        return [self.merged.select_targets(plan.target_batches[0])]


def compute_scoring_moments(objective: Objective, statistics: TrainingStatistics) -> Moments | None:
    """Return the validation rows' moments if they can both score a solution and be merged for its refit, else None."""
    moments = objective.moments
    can_score = objective.is_least_squares and moments.is_full and not moments.is_mixed_precision
    can_merge = not (statistics.imputed_counts or _depends_on_rows(objective))
    if not (can_score and can_merge and statistics.validation) or _has_unseen_levels(statistics.validation):
        return None
    return _compute_validation_moments(objective, statistics)


def _has_unseen_levels(rows: Rows) -> bool:
    """Whether any process stores the code -1, of a level without training rows. A collective operation."""
    codes = rows.store.codes
    if codes is None:
        return False
    return any(rows.processes.all_gather(any((codes[part] < 0).any() for part in make_row_slices(codes))))


def _depends_on_rows(objective: Objective) -> bool:
    """Whether the model depends on values fitted to the rows: a spline's knots, or a penalized product's centers."""
    terms = objective.terms
    has_spline = terms.numeric is None and any(isinstance(layer, BSpline) for layer in terms.modules())
    return has_spline or (terms.degree > 1 and not objective.penalty.is_zero)


def _compute_validation_moments(objective: Objective, statistics: TrainingStatistics) -> Moments:
    """Return the moments of all targets, with the shifts of `objective.moments`, from one pass per batch of targets."""
    assert statistics.validation is not None
    precision = Precision.MIXED_WITH_SCALES if objective.moments.is_mixed_precision else Precision.DOUBLE
    batches = []
    for targets in statistics.plan.target_batches:
        rows, moments = statistics.validation.select_targets(targets), objective.moments.select_targets(targets)
        batches += compute_moments(rows, objective.terms, moments.is_full, precision=precision, shifts_from=moments)
    return Moments.cat(batches)


def _copy_centers(source: Terms, destination: Terms) -> None:
    """Both arguments must have the same config."""
    destination.expansion_indices, destination.expansion_values = source.expansion_indices, source.expansion_values
    for source_layer, layer in zip(source.modules(), destination.modules(), strict=True):
        if isinstance(layer, Numeric) and isinstance(source_layer, Numeric):
            layer.center = source_layer.center
        elif isinstance(layer, Products) and isinstance(source_layer, Products):
            layer.shift = source_layer.shift
