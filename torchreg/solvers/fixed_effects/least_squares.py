"""What inference needs from an unpenalized fit with demeaned categories."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from torchreg.model.params import Coefficients, Params
from torchreg.solvers.base import LeastSquaresFit
from torchreg.solvers.fixed_effects.level_system import LevelSystem
from torchreg.solvers.fixed_effects.plan import FixedEffectsPlan
from torchreg.solvers.fixed_effects.reduction import FixedEffectsProblem, to_standardized_params

MAX_BASIS_ELEMENTS = 2**22  # of the functions that the leverages need, which are saved with the model
MIN_CONFOUNDED_EFFECT = 1e-4  # in `LevelSystem.sample_null_space`, above the error of an iterative solve


class LevelBasis(NamedTuple):
    """What the demeaned levels add to a fit's `basis` and `null_space`."""

    basis: Coefficients  # orthonormal functions that span what the other categories add to the largest
    null_space: Coefficients
    variance: np.ndarray  # (terms,): 1 / weight for the largest category's levels, and NaN for levels without rows


@dataclass(frozen=True, kw_only=True)
class DemeanedLeastSquares(LeastSquaresFit):
    """`basis` spans only what the ordinary columns add to the demeaned levels."""

    problem: FixedEffectsProblem
    system: LevelSystem  # of all demeaned categories
    demeaned_columns: Coefficients  # each ordinary column minus its regression on the demeaned levels
    converged: bool
    redundant_terms: np.ndarray  # the ordinary terms that have a component in `null_space`
    within_mse: np.ndarray | None  # (targets,): of the fit of the absorbed categories alone, if there are any

    @property
    def plan(self) -> FixedEffectsPlan:
        return self.problem.plan

    @property
    def has_level_basis(self) -> bool:
        """Whether few levels are outside the largest category, so that the levels' leverages are affordable."""
        other_count = len(self.plan.level_indices) - self.system.eliminated_count
        return self.system.is_factorized and other_count * self.plan.terms.term_count <= MAX_BASIS_ELEMENTS

    def compute_rank(self, keys: list[int]) -> int:
        """Return the rank of the indicator columns of the categories `keys`, a subset of `plan.term_slices`' keys."""
        return (self.system if len(keys) == len(self.plan.term_slices) else self.problem.create_system(keys)).rank

    def find_confounded_levels(self) -> np.ndarray:
        """Return the mask (1 + terms,) of the coefficients that the demeaned categories leave undetermined."""
        terms, effects = self.plan.terms, self.system.sample_null_space().T
        null = terms.rebase_to_references(self.plan.to_functions(effects), self.problem.objective.intercept)
        return (np.abs(null.to_matrix()) > MIN_CONFOUNDED_EFFECT).any(axis=0)

    def zero_unidentified_slopes(self, params: Params) -> Params:
        """Return equivalent `params` in which, as in this fit, a slope that its own level leaves undetermined is 0."""
        if not (orthogonalization := self.system.orthogonalization):
            return params
        objective, indices = self.problem.objective, self.plan.level_indices[: self.system.eliminated_count]
        functions = objective.scaler.unscale_params(params)
        functions.coef[:, indices] = orthogonalization.zero_redundant_effects(functions.coef[:, indices])
        return replace(to_standardized_params(functions, objective).to(params.coef.device), link=params.link)

    def compute_slope_basis(self) -> Coefficients | None:
        """Return functions whose squares sum to what the slopes add to a row's leverage, or None without slopes."""
        if not (orthogonalization := self.system.orthogonalization):
            return None
        return self.plan.to_functions(orthogonalization.compute_basis()[-len(self.plan.slope_keys) :])

    def compute_level_basis(self) -> LevelBasis | None:
        """Return the demeaned levels' basis, or None without `has_level_basis`."""
        if not self.has_level_basis:
            return None
        system, levels, term_count = self.system, self.plan.level_indices, self.plan.terms.term_count
        variance = np.zeros(term_count)
        variance[levels[: system.eliminated_count]] = system.inverse_weight
        variance[self.plan.slope_indices] = 0  # see `compute_slope_basis`
        variance[levels[self.problem.objective.moments.x_mean.numpy(force=True)[levels] == 0]] = np.nan
        return LevelBasis(*system.compute_bases(levels, term_count), variance)
