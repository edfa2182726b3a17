"""The effect of an unseen level: the regression of its category's effects on the row's associated terms."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchreg.linalg.group_sums import sum_by_group
from torchreg.model.design import OneHot
from torchreg.model.layer import Layer, is_tracing

BACKFITTING_SWEEP_COUNT = 30  # one sweep is exact for one predictor, for nested ones, or for covariates alone
CORRELATION_EIGENVALUE_RTOL = 1e-10  # below it, a combination of covariates counts as constant


class LevelRegression(Layer):
    """A weighted least-squares regression of a category's effects, over the training rows.

    Its predictors are other categories, and its covariates are dense terms that are constant within each level. It is
    linear in the effects, so it needs no refit when they change, and predictions do not depend on how a solver divides
    an effect among collinear terms. A cell is a combination of levels that occurs in training. The table has an entry
    for each predictor's unseen level, which stays 0, followed by one for each of its levels.
    """

    OPTIONAL_BUFFERS = (
        *("predictors", "offsets", "inverse_weights", "cell_levels", "cell_indices", "cell_weights"),
        *("covariates", "cell_covariates", "covariate_inverse_covariance"),
    )
    predictors: Tensor | None  # (predictors,): their columns in `codes`, fewest levels first. None if not fitted
    offsets: Tensor  # (predictors,): the table index of each one's code 0
    inverse_weights: Tensor  # (table entries,): 1 / the weight of each entry's cells, or 0 without any
    cell_levels: Tensor  # (cells,): the regressed category's term, or the term count for a level that has none
    cell_indices: Tensor  # (predictors, cells): table indices
    cell_weights: Tensor  # (cells,), with a sum of 1
    covariates: Tensor  # (covariates,): their indices among the dense terms
    cell_covariates: Tensor  # (cells, covariates)
    covariate_inverse_covariance: Tensor  # (covariates, covariates): a pseudo-inverse

    def __init__(self) -> None:
        super().__init__()
        self._buffers.update(dict.fromkeys(self.OPTIONAL_BUFFERS))

    def forward(self, columns: OneHot, dense: Tensor, codes: Tensor) -> OneHot:
        """Return `columns` with the regression attached, if a row needs it. The others are (rows, ...)."""
        if self.predictors is None:
            return columns
        is_traced = is_tracing(columns.codes, dense, codes, self.predictors)
        if not (is_traced or (columns.codes < 0).any()):
            return columns
        predictor_codes = codes.index_select(1, self.predictors).long()
        bits = 2 ** torch.arange(self.predictors.shape[0], device=codes.device)
        # A row's subset of predictors with a seen level, as a bit mask. Rows without an unseen level need no other fit.
        subset_indices = (((predictor_codes >= 0) | (columns.codes >= 0)[:, None]) * bits).sum(1)
        if is_traced:
            bit_masks = torch.arange(2 ** bits.shape[0], device=codes.device)
        else:
            bit_masks, subset_indices = subset_indices.unique(return_inverse=True)
        return RegressedOneHot(
            columns.codes,
            columns.level_frequencies,
            columns.values,
            regression=self,
            subsets=(bit_masks[:, None] // bits % 2).double(),
            subset_indices=subset_indices,
            table_indices=predictor_codes + self.offsets,
            covariates=dense.index_select(1, self.covariates),
        )

    def limit_covariates(self, dense_term_count: int) -> None:
        """Keep only the covariates among the first `dense_term_count` terms."""
        if self.predictors is not None:
            is_kept = self.covariates < dense_term_count
            self.covariates, self.cell_covariates = self.covariates[is_kept], self.cell_covariates[:, is_kept]
            self.set_cell_weights(self.cell_weights)

    def set_cell_weights(self, weights: Tensor) -> None:
        """Set `cell_weights` to the normalized `weights`, and update the buffers that depend on them."""
        self.cell_weights = weights / weights.sum()
        summands = self.cell_weights.repeat(len(self.cell_indices))
        totals = sum_by_group(summands[None], self.cell_indices.flatten(), len(self.inverse_weights))[0]
        self.inverse_weights = torch.where(totals > 0, 1 / totals, 0)
        deviations = self.cell_covariates - self.cell_weights @ self.cell_covariates
        scales = deviations.norm(dim=0).clamp(min=1e-150)
        gram = (deviations / scales).T * self.cell_weights @ (deviations / scales)
        inverse = torch.linalg.pinv(gram, rtol=CORRELATION_EIGENVALUE_RTOL, hermitian=True)
        self.covariate_inverse_covariance = inverse / scales / scales[:, None]


@dataclass(frozen=True, kw_only=True)
class RegressedOneHot(OneHot):
    """One-hot columns whose unseen level takes its `regression` on those predictors whose level in the row is seen."""

    regression: LevelRegression
    subsets: Tensor  # (subsets, predictors): 1 for each predictor that is used, and otherwise 0
    subset_indices: Tensor  # (rows,)
    table_indices: Tensor  # (rows, predictors)
    covariates: Tensor  # (rows, covariates)

    def matmul(self, coef: Tensor) -> Tensor:
        tables, slopes, _ = self._fit_effects(coef)
        indices = self.table_indices + self.subset_indices[:, None] * tables.shape[2]
        summands = [tables.flatten(1).index_select(1, index) for index in indices.T]
        covariates = (self.covariates - self._covariate_means).T
        summands += [slopes[:, self.subset_indices, index] * values for index, values in enumerate(covariates)]
        deviations = torch.where(self.codes < 0, sum(summands), 0)
        return super().matmul(coef) + (deviations if self.values is None else deviations * self.values)

    def compute_unseen_variance(self, effects: Tensor) -> Tensor:
        """Use the residuals of the row's regression, unless that has as many parameters as there are levels."""
        regression, level_count = self.regression, self.column_count
        *_, residuals = self._fit_effects(effects)
        weights = regression.cell_weights.double()
        level_weights = sum_by_group(weights[None], regression.cell_levels, level_count + 1)[0]
        squares = residuals.square() @ (weights / level_weights[regression.cell_levels])
        predictor_level_counts = weights.new_tensor([len(indices.unique()) for indices in regression.cell_indices])
        parameter_counts = self.subsets @ (predictor_level_counts - 1) + len(regression.covariates) + 1
        variances = squares / (level_count - parameter_counts).clamp(min=1) * (1 + parameter_counts / level_count)
        variance = variances[:, self.subset_indices] * (1 if self.values is None else self.values.square())
        is_predicted = (self.codes < 0) & (parameter_counts < level_count)[self.subset_indices]
        return torch.where(is_predicted, variance, super().compute_unseen_variance(effects))

    @property
    def _covariate_means(self) -> Tensor:
        return self.regression.cell_weights.double() @ self.regression.cell_covariates.double()

    def _fit_effects(self, effects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Regress centered `effects` (fits, levels). Return tables, slopes and residuals, each (fits, subsets, ...)."""
        regression = self.regression
        weights, inverse_weights = regression.cell_weights.double(), regression.inverse_weights.double()
        covariates = regression.cell_covariates.double() - self._covariate_means
        projection = weights[:, None] * covariates @ regression.covariate_inverse_covariance.double()
        effects = pad(effects, (0, 1)) - (effects @ self.level_frequencies)[:, None]
        residuals = effects.index_select(1, regression.cell_levels)[:, None].expand(-1, self.subsets.shape[0], -1)
        tables = zeros = effects.new_zeros((*residuals.shape[:2], inverse_weights.shape[0]))
        slopes = effects.new_zeros((*residuals.shape[:2], covariates.shape[1]))
        steps = list(zip(regression.cell_indices, self.subsets.T[:, :, None] * inverse_weights, strict=True))
        has_covariates = covariates.shape[1] > 0
        for _ in range(BACKFITTING_SWEEP_COUNT if len(steps) + has_covariates > 1 else 1):
            for indices, factors in steps:
                if residuals.is_cpu:  # traceable, for export
                    means = zeros.scatter_add(2, indices.expand_as(residuals), residuals * weights) * factors
                else:
                    sums = sum_by_group((residuals * weights).flatten(0, 1), indices, zeros.shape[2])
                    means = sums.reshape(zeros.shape) * factors
                tables, residuals = tables + means, residuals - means.index_select(2, indices)
            if has_covariates:
                change = residuals @ projection
                slopes, residuals = slopes + change, residuals - change @ covariates.T
        return tables, slopes, residuals
