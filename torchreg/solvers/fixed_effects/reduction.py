"""Reduce a weighted least-squares problem to its ordinary columns, by the Frisch-Waugh-Lovell theorem."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import Block
from torchreg.linalg.dispatch import get_namespace, to_numpy
from torchreg.model.params import Coefficients, Params
from torchreg.objective.objective import Objective
from torchreg.solvers.fixed_effects.level_sums import MIN_TERM_MAJOR_FUNCTIONS, LevelSums, PairWeights, sum_terms
from torchreg.solvers.fixed_effects.level_system import LevelSystem
from torchreg.solvers.fixed_effects.plan import FixedEffectsPlan
from torchreg.solvers.normal_equations import NormalEquations


class Reduction(NamedTuple):
    """The columns x and the targets y, each minus its (ridge) regression on the demeaned levels."""

    system: LevelSystem
    columns: Coefficients  # the demeaned x, as functions of the terms
    offsets: Coefficients  # the functions that demean y when they are added to it
    products: np.ndarray  # (columns, columns + targets): x'x beside x'y, including the penalty on the levels
    yy: np.ndarray  # (targets,)
    converged: bool

    @classmethod
    def from_sums(
        cls, plan: FixedEffectsPlan, system: LevelSystem, functions: Coefficients, sums: LevelSums
    ) -> "Reduction":
        """Demean `functions` in place. They are the columns and then the target offsets that `sums` describes."""
        count = len(sums.products)
        effects, residual, converged = system.solve(sums.by_level, np.append(sums.products.diagonal(), sums.yy))
        for key, category_effects in plan.split_by_category(to_numpy(effects)).items():
            functions.coef[:, plan.term_slices[key]] -= category_effects.T
        products, yy = sums.products, sums.yy
        # The residual term makes the error of the products quadratic in the error of the effects.
        for left, right in (effects, sums.by_level), (effects[system.eliminated_count :], residual):
            products = products - to_numpy(left[:, :count].T @ right)
            yy = yy - to_numpy(get_namespace(left).einsum("ij,ij->j", left[:, count:], right[:, count:]))
        columns, offsets = functions.take_rows(slice(count)), functions.take_rows(slice(count, None))
        return cls(system, columns, offsets, products, yy, converged)

    def select_columns(self, indices: np.ndarray, scales: np.ndarray) -> "Reduction":
        """Keep the columns at `indices`, each divided by its element of `scales`."""
        coef, intercept = self.columns.take_rows(indices)
        xx, xy = np.hsplit(self.products[indices] / scales[:, None], [len(self.products)])
        columns = Coefficients(np.divide(coef, scales[:, None], out=coef), intercept / scales)
        return self._replace(columns=columns, products=np.hstack([xx[:, indices] / scales, xy]))

    def to_equations(self) -> NormalEquations:
        """Return the normal equations of the demeaned problem, which has no intercept, as CPU tensors."""
        xx, xy = map(torch.from_numpy, np.hsplit(self.products, [len(self.products)]))
        return NormalEquations(xx, xy.T, torch.from_numpy(self.yy), xx.new_zeros(len(xx)), xx.new_zeros(len(self.yy)))

    def combine_columns(self, coef: np.ndarray) -> Coefficients:
        """Return a linear combination of the demeaned columns for each row of `coef` (functions, columns)."""
        return Coefficients(coef @ self.columns.coef, coef @ self.columns.intercept)

    def back_substitute(self, coef: np.ndarray) -> Coefficients:
        """Return the predictions, levels included, for `coef` (targets, columns), or (fits, columns) for one target."""
        combined = self.combine_columns(coef)
        return Coefficients(combined.coef - self.offsets.coef, combined.intercept - self.offsets.intercept)


@dataclass(frozen=True)
class FixedEffectsProblem:
    """The sums of a weighted least-squares problem, whose columns are `plan.ordinary_indices` and then a constant."""

    objective: Objective
    plan: FixedEffectsPlan
    sums: LevelSums
    pair_weights: PairWeights
    target_shift: np.ndarray  # (targets,), subtracted from the targets

    @classmethod
    def from_objective(
        cls,
        objective: Objective,
        plan: FixedEffectsPlan,
        target_shift: Tensor | None = None,
        reweight: Callable[[Block], Block] | None = None,
    ) -> "FixedEffectsProblem":
        """Make one pass. `reweight` replaces a block's weights and targets. By default the targets are centered."""
        if target_shift is None:
            target_shift = objective.moments.y_mean * objective.intercept
        sums, pair_weights = sum_terms(objective, plan, target_shift, reweight)
        return cls(objective, plan, sums, pair_weights, target_shift.numpy(force=True))

    def create_system(self, keys: list[int], level_ridge: np.ndarray | float = 0.0) -> LevelSystem:
        """Return the equations of the demeaned categories whose keys in `plan.term_slices` are `keys`.

        `level_ridge` is the L2 penalty on the raw effect of each of their levels.
        """
        weights = self.plan.split_by_category(self.sums.by_level[:, len(self.plan.ordinary_indices)])
        shows_progress = self.objective.rows.shows_progress
        weights, slope_keys = {key: weights[key] for key in keys}, [key for key in keys if key in self.plan.slope_keys]
        return LevelSystem(weights, self.pair_weights, level_ridge, shows_progress, slope_keys)

    def demean(self, level_ridge: np.ndarray | float = 0.0) -> Reduction:
        """Eliminate the levels. `level_ridge` is the L2 penalty on the raw effect of each of `plan.level_indices`."""
        terms, ordinary = self.objective.terms, self.plan.ordinary_indices
        count = len(ordinary) + 1 + len(self.target_shift)
        coef = np.zeros((count, terms.term_count), order="F" if count >= MIN_TERM_MAJOR_FUNCTIONS else "C")
        coef[np.arange(len(ordinary)), ordinary] = 1
        dense_mean = self.objective.scaler.mean[: terms.dense_term_count].numpy(force=True)
        intercept = np.r_[-dense_mean, np.zeros(len(ordinary) - len(dense_mean)), 1, -self.target_shift]
        system = self.create_system(list(self.plan.term_slices), level_ridge)
        return Reduction.from_sums(self.plan, system, Coefficients(coef, intercept), self.sums)


def get_term_scales(objective: Objective) -> np.ndarray:
    """Return the factor from each term's raw coefficient to its standardized one, which is 0 for a constant term."""
    scales = objective.scaler.scale.numpy(force=True)
    return np.where(scales < np.inf, scales, 0)


def to_standardized_params(functions: Coefficients, objective: Objective) -> Params:
    """Return CPU parameters that equal `functions` on the training rows."""
    intercept = functions.intercept + functions.coef @ objective.scaler.mean.numpy(force=True)
    coef = functions.coef * get_term_scales(objective)
    return Params.from_linear(torch.from_numpy(coef), torch.from_numpy(intercept[:, None]))


def to_centered_params(functions: Coefficients, objective: Objective, fixed_mask: np.ndarray) -> Params:
    """Like `to_standardized_params`, but on the fit's device and with a mean effect of 0 for each category.

    A level without training rows then predicts the average of its category. A category is not centered if it has a term
    in `fixed_mask` (terms,), or if the model has no intercept.
    """
    coef, intercept = functions.coef.copy(), functions.intercept.copy()
    frequencies = objective.scaler.mean.numpy(force=True)
    for _, term_slice in objective.terms.categories if objective.intercept else []:
        if not fixed_mask[term_slice].any():
            mean_effect = coef[:, term_slice] @ frequencies[term_slice]
            coef[:, term_slice] -= mean_effect[:, None]
            intercept += mean_effect
    return to_standardized_params(Coefficients(coef, intercept), objective).to(objective.rows.device)
