"""F tests of several linear hypotheses at once.

The Wald test inverts the hypotheses' estimated covariance, so it rejects too often unless that has many more degrees of
freedom than there are hypotheses. Covariances with `coefficient_df` then use the ANOVA-type statistic of Brunner, Dette
and Munk (1997), which needs only traces. For one hypothesis, both equal the t test.
"""

import math
from typing import NamedTuple

import numpy as np

from torchreg.inference.covariance import Covariance
from torchreg.linalg.factorization import PSEUDO_INVERSE_RTOL
from torchreg.model.terms import Terms
from torchreg.solvers.base import LeastSquaresFit

MIN_WALD_DF_RATIO = 10  # the Wald test of q hypotheses needs this many degrees of freedom, times q ** 1.5


class FTests(NamedTuple):
    f: np.ndarray  # (targets,), NaN where there is no test
    df: np.ndarray  # (targets, 2): of the numerator and the denominator


def compute_coefficient_f_test(
    estimate: np.ndarray, covariance: Covariance, values: np.ndarray, indices: np.ndarray
) -> tuple[float, tuple[float, float]]:
    """Test that the single target's coefficients at `indices` are 0. Return F, or NaN, and its degrees of freedom.

    `values` (functions, n) are their values on the basis. Its columns are orthogonalized first, because forming the
    covariance matrix would square the condition number.
    """
    level_variances = covariance.get_level_variances(indices)
    stacked = np.vstack([values, np.diag(np.sqrt(level_variances))[level_variances > 0]])
    norms = np.linalg.norm(stacked, axis=0)
    if len(stacked) < len(estimate) or not norms.all():
        return math.nan, (math.nan, math.nan)
    q, r = np.linalg.qr(stacked / norms)
    if np.abs(r.diagonal()).min() < 1e-13:
        return math.nan, (math.nan, math.nan)
    matrix = covariance.compute_matrix(q, np.zeros(len(estimate)))
    tests = _compute_f_tests(np.linalg.solve(r.T, estimate / norms)[None], matrix[None], covariance, values, indices)
    numerator_df, denominator_df = (int(df) if df.is_integer() else df for df in tests.df[0].tolist())
    return float(tests.f[0]), (numerator_df, denominator_df)


def compute_overall_f_tests(fit: LeastSquaresFit, covariance: Covariance, terms: Terms) -> FTests:
    """Test that each target's fit is a constant. With `coefficient_df`, functions of unit leverage are not tested."""
    untested = np.zeros((len(fit.basis), len(fit.basis)))  # its null space is tested
    if (constant := fit.constant_coordinates) is not None and constant.any():
        untested += np.outer(constant, constant) / (constant @ constant)
    if covariance.coefficient_df is not None and covariance.unit_leverage_projection is not None:
        untested += covariance.unit_leverage_projection
    mask = untested.any(0)  # usually only the intercept's function. Every other function is a contrast by itself
    eigenvalues, vectors = np.linalg.eigh(untested[mask][:, mask])
    contrasts = vectors[:, eigenvalues < 1e-12]

    def apply_contrasts(array: np.ndarray) -> np.ndarray:
        return np.concatenate([array.compress(~mask, -1), array.compress(mask, -1) @ contrasts], axis=-1)

    values = terms.uncenter(covariance.basis).to_matrix()
    is_tested = np.append(False, values[:, 1:].any(axis=0))
    if covariance.unidentified_mask is not None:
        is_tested &= ~covariance.unidentified_mask
    matrices = apply_contrasts(apply_contrasts(covariance.meat).mT)
    indices = np.flatnonzero(is_tested)
    return _compute_f_tests(apply_contrasts(fit.coordinates), matrices, covariance, values[:, indices], indices)


def _compute_f_tests(
    coordinates: np.ndarray, matrices: np.ndarray, covariance: Covariance, values: np.ndarray, indices: np.ndarray
) -> FTests:
    """Test that orthonormal `coordinates` (targets, q) are 0, given their covariance `matrices` (targets, q, q).

    The hypotheses concern the coefficients at `indices`, which have `values` on the basis.
    """
    target_count, count = coordinates.shape
    df = np.column_stack([np.full(target_count, count), covariance.df]).astype(float)
    if covariance.coefficient_df is None or not len(indices):
        return FTests(_compute_wald_statistics(coordinates, matrices), df)
    coefficient_df = covariance.coefficient_df[:, indices]
    df[:, 1] = coefficient_df.min(1)
    is_wald = df[:, 1] >= MIN_WALD_DF_RATIO * count**1.5
    f = np.full(target_count, np.nan)
    f[is_wald] = _compute_wald_statistics(coordinates[is_wald], matrices[is_wald])
    if (is_anova := ~is_wald & np.isfinite(df[:, 1])).any():
        with np.errstate(all="ignore"):
            traces = np.einsum("tii->t", matrices)
            numerator_df = traces**2 / np.square(matrices).sum((1, 2))
            # The coefficients whose variances dominate the trace determine its degrees of freedom.
            weights = np.square(covariance.compute_variances(values / np.linalg.norm(values, axis=0)))
            mean_df = weights.sum(1) / (weights / coefficient_df).sum(1)
            f[is_anova] = (np.square(coordinates).sum(1) / traces)[is_anova]
        df[is_anova] = np.column_stack([numerator_df, np.minimum(numerator_df * mean_df, covariance.df)])[is_anova]
    return FTests(f, df)


def _compute_wald_statistics(coordinates: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Return the F statistics (targets,), with NaN where a matrix is singular or not finite."""
    variances = np.einsum("tii->ti", matrices)
    is_valid = (variances > 0).all(1) & np.isfinite(matrices).all((1, 2)) & (coordinates.shape[1] > 0)
    f = np.full(len(coordinates), np.nan)
    if is_valid.any():
        errors = np.sqrt(variances[is_valid])
        eigenvalues, eigenvectors = np.linalg.eigh(matrices[is_valid] / errors[:, None] / errors[..., None])
        eigenvalues[eigenvalues <= PSEUDO_INVERSE_RTOL * eigenvalues[:, -1:]] = np.nan
        projections = np.einsum("ti,tij->tj", coordinates[is_valid] / errors, eigenvectors)
        f[is_valid] = (np.square(projections) / eigenvalues).mean(1)
    return f
