"""Standard errors of nearly complete targets, from one shared fit in which predictions fill the missing cells.

A filled cell has a residual of 0, so the shared fit already has each target's coefficients and its sum of scores.
Only the bread differs: in the shared basis it is the identity minus the Gram matrix of the target's missing rows.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchreg.data.blocks import Block
from torchreg.inference.estimates import Estimates
from torchreg.inference.joint_tests import compute_overall_f_tests
from torchreg.inference.sandwich import Sandwich
from torchreg.objective.missing_targets import compute_missing_grams

MAX_MISSING_SHARE = 0.1  # of any coefficient's information. With more, the shared leverages are not the target's


class _MissingRowSums(NamedTuple):
    shares: np.ndarray  # (targets, coefficients): of the information on each of `Sandwich.coefficient_indices`
    grams: np.ndarray  # (targets, functions, functions), or (targets, 0, 0) if there is no matrix to correct
    log_weights: np.ndarray  # (targets,)


def correct_estimates(estimates: Estimates, sandwich: Sandwich, row_counts: np.ndarray) -> tuple[Estimates, np.ndarray]:
    """Convert the shared fit's `estimates` to those of each target's `row_counts` observed rows.

    `sandwich` has the shared fit, and the objective with the missing cells. The second result marks the targets for
    which the conversion is valid. Leverages, effective degrees of freedom and demeaning remain those of all rows.
    """
    moments, covariance = sandwich.objective.moments, estimates.covariance
    shares, grams, log_weights = _sum_missing_rows(sandwich, has_matrices=covariance.meat.ndim == 3)
    is_valid = (shares <= MAX_MISSING_SHARE).all(1)
    observed_fraction = 1 - moments.missing_fraction.numpy(force=True)
    if covariance.coefficient_variance is None:
        bread = np.linalg.inv(np.eye(grams.shape[1]) - grams * is_valid[:, None, None])
        covariance = replace(covariance, meat=bread @ covariance.meat @ bread)
    else:
        variances = covariance.coefficient_variance.copy()
        variances[:, sandwich.coefficient_indices] /= (1 - shares.clip(max=MAX_MISSING_SHARE)) ** 2
        covariance = replace(covariance, meat=covariance.meat / observed_fraction**2, coefficient_variance=variances)
    df_residual = (row_counts - estimates.rank).clip(1)
    assert covariance.coefficient_df is not None  # every default covariance has them
    covariance = replace(
        covariance,
        sigma2=estimates.mse * moments.weight / df_residual,
        df=np.minimum(covariance.df, df_residual),
        coefficient_df=np.minimum(covariance.coefficient_df, df_residual[:, None]),
    )
    if not np.isnan(estimates.f).all():
        f, f_df = compute_overall_f_tests(sandwich.fit, covariance, sandwich.objective.terms)
        estimates = replace(estimates, f=f, f_df=f_df)

    mean, variance = (tensor.numpy(force=True) for tensor in moments.compute_observed_target_moments())
    mse = estimates.mse / observed_fraction
    with np.errstate(divide="ignore"):
        log_variance = np.log(2 * math.pi * estimates.mse * moments.weight / row_counts)
    corrected = replace(
        estimates,
        covariance=covariance,
        mse=mse,
        null_mse=variance if estimates.has_constant else variance + mean**2,
        within_mse=None if estimates.within_mse is None else estimates.within_mse - estimates.mse + mse,
        log_likelihood=(moments.log_weight_sum - log_weights - row_counts * (log_variance + 1)) / 2,
    )
    return corrected, is_valid


def _sum_missing_rows(sandwich: Sandwich, has_matrices: bool) -> _MissingRowSums:
    """Sum over each target's missing rows, in one pass."""
    target_count, function_count = len(sandwich.fit.mse), len(sandwich.fit.basis)
    basis_only = sandwich.select_targets(slice(0, 1))

    def sum_block(block: Block) -> tuple[Tensor, Tensor, Tensor]:
        basis, _, weight = basis_only.compute_factors(block._replace(y=block.y[:, :1]))
        basis, indicators = basis * weight.sqrt(), block.targets.isnan().double()
        grams = compute_missing_grams(basis, block) if has_matrices else basis.new_zeros((target_count, 0, 0))
        log_weights = weight.new_zeros(target_count) if block.weight is None else indicators @ block.weight.log()
        return indicators @ (sandwich.direction_tensor @ basis).square_().T, grams, log_weights

    result_bytes = 8 * target_count * function_count * (function_count if has_matrices else 1)
    rows = sandwich.objective.rows.with_block_size_hint(16 * target_count + 32 * function_count, result_bytes)
    return _MissingRowSums(*(total.numpy(force=True) for total in rows.reduce(sum_block)))
