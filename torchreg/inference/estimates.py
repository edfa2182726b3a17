"""Standard errors and tests for the unpenalized least-squares fit."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, final

import numpy as np
from scipy import special

from torchreg.inference.covariance import Covariance, CovarianceConfig
from torchreg.inference.estimators import estimate_covariance
from torchreg.inference.joint_tests import compute_overall_f_tests
from torchreg.linalg.dispatch import to_numpy
from torchreg.model.params import Coefficients
from torchreg.model.terms import Terms
from torchreg.objective.objective import Objective
from torchreg.solvers.base import LeastSquaresFit
from torchreg.solvers.fixed_effects.least_squares import DemeanedLeastSquares
from torchreg.solvers.fixed_effects.reduction import get_term_scales
from torchreg.solvers.normal_equations import build_normal_equations

MIN_P_VALUE = sys.float_info.min  # reported in place of any p-value that underflows


class CoefficientTable(NamedTuple):
    """Each column has one element per coefficient, NaN if unidentified."""

    estimate: np.ndarray
    std_error: np.ndarray
    t: np.ndarray
    p: np.ndarray
    lower: np.ndarray  # of the 95% confidence interval
    upper: np.ndarray
    vif: np.ndarray  # the variance inflation factor
    df: np.ndarray  # the degrees of freedom of `t`


class FitStatistics(NamedTuple):
    """The statistics of one target's fit."""

    rows: int
    covariance: str
    clusters: list[int]
    lags: int | None
    df: int
    f: float
    f_p: float
    df_model: int
    df_residual: int
    r2: float
    within_r2: float | None
    adjusted_r2: float
    residual_std_error: float
    aic: float
    bic: float
    f_df: list[float] | None = None  # the effective degrees of freedom of `f`, where they are not `df_model` and `df`


@final
@dataclass(frozen=True)
class Estimates:
    """What the tables are computed from. Arrays have one element per target, except `term_variance`."""

    estimate: Coefficients
    covariance: Covariance
    row_count: int
    rank: int
    has_constant: bool  # whether the terms span the constant function
    df_model: int  # of `f`, which tests all terms beyond a constant or the absorbed categories
    mse: np.ndarray
    null_mse: np.ndarray  # of the best constant, or of 0 without `has_constant`
    f: np.ndarray
    log_likelihood: np.ndarray
    term_variance: np.ndarray  # (terms,): of the terms as the table lists them
    within_mse: np.ndarray | None = None  # of the fit of the absorbed categories alone
    f_df: np.ndarray | None = None  # (targets, 2): the degrees of freedom of `f`. None means `df_model` and `df`

    def select_target(self, target: int) -> "Estimates":
        rows = slice(target, target + 1)
        names = "mse", "null_mse", "f", "log_likelihood", "within_mse", "f_df"
        arrays = {name: array[rows] for name in names if (array := getattr(self, name)) is not None}
        covariance = self.covariance.select_target(target)
        return replace(self, estimate=self.estimate.take_rows(rows), covariance=covariance, **arrays)

    def compute_coefficient_table(self, terms: Terms, indices: np.ndarray) -> CoefficientTable:
        """Tabulate the coefficients at `indices`, where 0 is the intercept. There must be a single target."""
        covariance = self.covariance
        (estimate,) = terms.uncenter(self.estimate).to_matrix()[:, indices]
        values = terms.uncenter(covariance.basis).to_matrix()[:, indices]
        level_variances = covariance.get_level_variances(indices)
        inverse_diagonal = np.einsum("ij,ij->j", values, values) + level_variances
        df = covariance.df[0] if covariance.coefficient_df is None else covariance.coefficient_df[0, indices]
        is_unidentified = (inverse_diagonal == 0) | np.isnan(df)
        if covariance.unidentified_mask is not None:
            is_unidentified |= covariance.unidentified_mask[indices]
        if covariance.coefficient_variance is None:
            (variances,) = covariance.compute_variances(values, level_variances)
        else:
            variances = covariance.coefficient_variance[0, indices]
        with np.errstate(all="ignore"):
            error = np.where(is_unidentified, np.nan, np.sqrt(variances))
            t = estimate / error
            margin = error * special.stdtrit(df, 0.975)
        p = np.maximum(2 * special.stdtr(df, -np.abs(t)), MIN_P_VALUE)
        vif = np.where(is_unidentified, np.nan, inverse_diagonal * np.append(np.nan, self.term_variance)[indices])
        return CoefficientTable(
            estimate, error, t, p, estimate - margin, estimate + margin, vif, np.where(is_unidentified, np.nan, df)
        )

    def compute_summary(self) -> FitStatistics:
        """Return the statistics of the first target."""
        covariance, df_residual = self.covariance, self.row_count - self.rank
        with np.errstate(all="ignore"):
            r2 = float(1 - self.mse[0] / self.null_mse[0])
            within_r2 = None if self.within_mse is None else float(1 - self.mse[0] / self.within_mse[0])
        f_df = None if self.f_df is None else self.f_df[0].tolist()
        numerator_df, denominator_df = f_df or (self.df_model, covariance.df[0])
        deviance = -2 * float(self.log_likelihood[0])
        return FitStatistics(
            rows=self.row_count,
            covariance=covariance.kind,
            clusters=list(covariance.cluster_counts),
            lags=covariance.lags[0] if covariance.lags else None,
            df=int(covariance.df[0]),
            f=float(self.f[0]),
            f_p=compute_f_p_value(numerator_df, denominator_df, self.f[0]),
            df_model=self.df_model,
            df_residual=df_residual,
            r2=r2,
            within_r2=within_r2,
            adjusted_r2=1 - (1 - r2) * (self.row_count - self.has_constant) / df_residual,
            residual_std_error=math.sqrt(covariance.sigma2[0]),
            aic=2 * self.rank + deviance,
            bic=math.log(self.row_count) * self.rank + deviance,
            f_df=f_df,
        )


def compute_estimates(
    objective: Objective, fit: LeastSquaresFit, row_count: int, config: CovarianceConfig
) -> Estimates:
    """`row_count` counts the rows with a positive weight. Raises `CovarianceUnavailable`."""
    covariance = estimate_covariance(objective, fit, row_count, config)
    moments, arrays = objective.moments, objective.moments.arrays
    has_constant = fit.constant_coordinates is not None
    null_mse = to_numpy(arrays.y_variance if has_constant else arrays.y_variance + arrays.y_mean**2)
    df_model = fit.rank - has_constant
    within_mse = None
    if isinstance(fit, DemeanedLeastSquares) and fit.plan.absorbed_keys:
        df_model = fit.rank - fit.compute_rank(fit.plan.absorbed_keys)
        within_mse = fit.within_mse
    with np.errstate(all="ignore"):
        explained = (null_mse if within_mse is None else within_mse) - fit.mse
        f = explained * moments.weight / df_model / covariance.sigma2
        noise_variance = fit.mse * moments.weight / row_count
        log_likelihood = moments.log_weight_sum / 2 - row_count / 2 * (np.log(2 * math.pi * noise_variance) + 1)
    f_df = None
    if covariance.kind != "classical":
        omits_tested_levels = isinstance(fit, DemeanedLeastSquares) and not fit.plan.is_all_absorbed
        if omits_tested_levels or covariance.meat.ndim == 1:
            f = np.full_like(f, np.nan)
        else:
            f, f_df = compute_overall_f_tests(fit, covariance, objective.terms)
    return Estimates(
        estimate=objective.scaler.unscale_params(fit.params),
        covariance=covariance,
        row_count=row_count,
        rank=fit.rank,
        has_constant=has_constant,
        df_model=df_model,
        mse=fit.mse,
        null_mse=null_mse,
        f=f,
        log_likelihood=log_likelihood,
        term_variance=_compute_term_variances(objective),
        within_mse=within_mse,
        f_df=None if covariance.coefficient_df is None else f_df,
    )


def compute_f_p_value(df_numerator: float, df_denominator: float, f: float | np.ndarray) -> Any:
    """Return the upper tail probability of `f`: a float for a float, and a list for an array."""
    return np.maximum(special.fdtrc(df_numerator, df_denominator, f), MIN_P_VALUE).tolist()


def _compute_term_variances(objective: Objective) -> np.ndarray:
    """Return the variances (terms,) of the uncentered terms. Dense terms get NaN if powers lack full moments."""
    terms, scales = objective.terms, get_term_scales(objective)
    if terms.degree == 1:
        return scales**2
    if not objective.moments.is_full:
        return np.where(np.arange(terms.term_count) < terms.dense_term_count, np.nan, scales**2)
    identity = Coefficients(np.eye(terms.term_count), np.zeros(terms.term_count))
    weights = terms.uncenter(identity, reverse=True).coef * scales
    return np.einsum("ij,ij->i", weights @ build_normal_equations(objective).xx.numpy(force=True), weights)
