"""Choose and compute the covariance estimator. Arrays over coefficients list the intercept first."""

from dataclasses import replace

import numpy as np

from torchreg.errors import InputError, format_count
from torchreg.inference.absorbed import AbsorbedCorrection
from torchreg.inference.clusters import (
    ClusteredMeat,
    Clustering,
    compute_clustered_meat,
    compute_intersection_meat,
    compute_jackknife_meat,
)
from torchreg.inference.cosine import adjust_for_time
from torchreg.inference.covariance import Covariance, CovarianceConfig, CovarianceUnavailable
from torchreg.inference.default_clusters import find_cluster_category
from torchreg.inference.heteroskedastic import compute_heteroskedastic_meat
from torchreg.inference.label_sums import make_label_reader
from torchreg.inference.newey_west import estimate_newey_west
from torchreg.inference.sandwich import Sandwich, count_labels, is_singular
from torchreg.model.params import Coefficients, Params
from torchreg.model.scaler import Scaler
from torchreg.objective.objective import Objective
from torchreg.runtime.devices import fits_in_memory
from torchreg.solvers.base import LeastSquaresFit
from torchreg.solvers.fixed_effects.least_squares import DemeanedLeastSquares, LevelBasis

# A coefficient whose information comes from m equally informative rows or clusters has m - LOST_DF degrees of freedom.
# For two noisy rows, a 5% test then has a level of up to 7.4%, against 10.4% with m and 3.5% with m - 1.
LOST_DF = 0.5
MIN_REGULAR_DF = 30  # HC3 tests with more effective degrees of freedom use the residual ones, as other software does
# More targets than this get only their coefficients' variances, if their matrices would exceed either limit.
MAX_MATRIX_TARGETS = 16
MAX_MATRIX_ELEMENTS = 2**22
MAX_MATRIX_COST = 1e9  # in rows times elements
NULL_SPACE_RTOL = 1e-5  # a smaller component of a coefficient in the null space is rounding error


def estimate_covariance(
    objective: Objective, fit: LeastSquaresFit, row_count: int, config: CovarianceConfig
) -> Covariance:
    """`row_count` counts the rows with a positive weight. Raises `CovarianceUnavailable`."""
    if (df_residual := row_count - fit.rank) < 1:
        rows = format_count(row_count, "row")
        raise CovarianceUnavailable(f"the model fits its {rows} exactly, so no residual shows the noise")
    if isinstance(fit, DemeanedLeastSquares) and not fit.converged:
        raise CovarianceUnavailable("the levels' effects did not converge")
    is_auto = config.kind == "auto"
    store = objective.rows.store
    if store.cluster is None:
        is_in_time = config.is_ordered or store.timeline is not None
    else:  # a group is named for the split, so it does not claim that groups are independent
        is_in_time = store.group is not None and store.timeline is not None
    clusterings = _find_clusterings(objective, config, is_in_time) if config.kind in ("auto", "cluster") else []
    kind = config.kind if not is_auto else "jackknife" if clusterings else "robust"

    total_weight = objective.moments.weight
    basis, null = objective.scaler.unscale_params(fit.basis), _find_null_functions(objective, fit)
    sigma2 = fit.mse * total_weight / df_residual
    unidentified_mask = _find_unidentified(objective, fit, basis, null)
    df = np.full(len(sigma2), df_residual)
    classical = Covariance(kind, basis, sigma2 / total_weight, sigma2, df, null, unidentified_mask)
    if kind == "classical":
        if isinstance(fit, DemeanedLeastSquares) and not fit.plan.slope_keys and (levels := fit.compute_level_basis()):
            return _add_level_covariance(classical, objective, fit, levels)
        return classical
    element_count = len(fit.mse) * len(fit.basis) ** 2
    is_large = element_count > MAX_MATRIX_ELEMENTS or (kind == "robust" and row_count * element_count > MAX_MATRIX_COST)
    sandwich = Sandwich(objective, fit, is_diagonal=is_auto and is_large and len(fit.mse) > MAX_MATRIX_TARGETS)
    if not (sandwich.is_diagonal or element_count < MAX_MATRIX_ELEMENTS or fits_in_memory(80 * element_count)):
        raise CovarianceUnavailable(f"{kind} errors for {format_count(len(fit.mse), 'target')} would not fit in memory")
    if kind == "jackknife":
        covariance = _estimate_jackknife(classical, sandwich, clusterings, row_count)
        return adjust_for_time(covariance, sandwich) if is_in_time else covariance
    if kind == "robust":
        meat, projection, concentration = compute_heteroskedastic_meat(sandwich, uses_leverage=True)
        covariance = _store_meat(_mark_unit_leverage(classical, objective, projection), sandwich, meat)
        if not is_auto:
            return covariance
        effective_df = _compute_effective_df(concentration).clip(1)
        covariance = _store_df(covariance, sandwich, np.where(effective_df < MIN_REGULAR_DF, effective_df, np.inf))
        return adjust_for_time(covariance, sandwich) if is_in_time else covariance

    correction = None
    if isinstance(fit, DemeanedLeastSquares) and fit.plan.absorbed_keys:
        correction = AbsorbedCorrection.from_fit(objective, fit, fit.plan.absorbed_keys, row_count)
        row_count = correction.counted_row_count
    if kind == "cluster":
        return _estimate_clustered(classical, sandwich, clusterings, row_count, correction)
    if kind == "hac":
        covariance = estimate_newey_west(classical, sandwich, row_count, config.lags)
        if not is_singular(covariance.meat):
            return covariance
        projection = compute_heteroskedastic_meat(sandwich, uses_leverage=False).projection
        return _mark_unit_leverage(covariance, objective, projection)
    meat, projection, _ = compute_heteroskedastic_meat(sandwich, uses_leverage=False)
    return replace(_mark_unit_leverage(classical, objective, projection), meat=meat * (row_count / df_residual))


def _find_clusterings(objective: Objective, config: CovarianceConfig, is_in_time: bool) -> list[Clustering]:
    """Return the store's clusters or else, under "auto", the levels of a suitable absorbed category."""
    rows, store = objective.rows, objective.rows.store
    if store.cluster is not None:
        counts = enumerate(count_labels(rows, store.cluster))
        return [Clustering(make_label_reader(rows, store.cluster, column), count) for column, count in counts]
    if config.kind != "auto":
        raise InputError("--covariance cluster needs the clusters. Name a column with --cluster.")
    if config.schema and (group := find_cluster_category(objective, config.schema, is_in_time)):
        codes = store.codes if store.local_slice is None else store.codes[store.local_slice]
        get_labels = make_label_reader(rows, codes, group.category_index)
        return [Clustering(get_labels, group.term_count, group.category_index)]
    return []


def _add_level_covariance(
    classical: Covariance, objective: Objective, fit: DemeanedLeastSquares, levels: LevelBasis
) -> Covariance:
    """Extend the classical covariance to the demeaned levels, and so to the intercept."""
    terms, variance = objective.terms, levels.variance.copy()
    basis, null = map(concatenate_functions, (classical.basis, classical.null), (levels.basis, levels.null_space))
    if fit.plan.is_all_absorbed:
        return replace(classical, basis=basis, null=null, level_variance=variance)

    # The largest category's levels are measured from its reference level, so they all include that level's variance.
    key, largest = next(iter(fit.plan.categories.items()))
    reference = fit.plan.term_slices[key].start + largest.reference_level
    indicator = Coefficients(np.eye(1, terms.term_count, reference), np.zeros(1))
    redundant = concatenate_functions(classical.null.take_rows(slice(len(fit.null_space))), levels.null_space)
    if np.isnan(variance[reference]):
        redundant = concatenate_functions(redundant, indicator)
    else:
        basis = concatenate_functions(basis, indicator._replace(coef=indicator.coef * np.sqrt(variance[reference])))
        variance[reference] = 0
    basis, redundant = (terms.rebase_to_references(functions, objective.intercept) for functions in (basis, redundant))
    mask = _find_redundant(objective, basis, redundant, np.append(0, variance)) | np.append(False, np.isnan(variance))
    mask[1 + fit.redundant_terms] = True
    return replace(classical, basis=basis, null=null, unidentified_mask=mask, level_variance=variance)


def _mark_unit_leverage(classical: Covariance, objective: Objective, projection: np.ndarray) -> Covariance:
    """Store `projection`, and mark the coefficients that depend on it as unidentified."""
    if not projection.any():
        return classical
    covariance = replace(classical, unit_leverage_projection=projection)
    mask = covariance.has_unit_leverage(objective.terms.uncenter(classical.basis).to_matrix())
    if classical.unidentified_mask is not None:
        mask |= classical.unidentified_mask
    return replace(covariance, unidentified_mask=mask)


def _store_meat(covariance: Covariance, sandwich: Sandwich, meat: np.ndarray) -> Covariance:
    """Store `meat`, which is shaped as the result of `sandwich.sum_squares`."""
    if not sandwich.is_diagonal:
        return replace(covariance, meat=meat)
    variances = np.full((len(meat), 1 + sandwich.objective.terms.term_count), np.nan)
    variances[:, sandwich.coefficient_indices] = meat * np.square(sandwich.coefficient_values).sum(0)
    return replace(covariance, meat=meat.sum(1) / max(1, meat.shape[1]), coefficient_variance=variances)


def _store_df(covariance: Covariance, sandwich: Sandwich, effective_df: np.ndarray) -> Covariance:
    """Store `effective_df` of the sandwich's coefficients, limited to `covariance.df`, for all targets."""
    df = np.full(1 + sandwich.objective.terms.term_count, float(covariance.df[0]))
    df[sandwich.coefficient_indices] = np.minimum(effective_df, covariance.df[0])
    return replace(covariance, coefficient_df=np.broadcast_to(df, (len(covariance.df), len(df))))


def _compute_effective_df(concentration: np.ndarray) -> np.ndarray:
    """The inverse of `concentration` is the effective number of units of Carter, Schnepel and Steigerwald (2017)."""
    return 1 / concentration.clip(1e-300) - LOST_DF


def _estimate_jackknife(
    classical: Covariance, sandwich: Sandwich, clusterings: list[Clustering], row_count: int
) -> Covariance:
    """Return `classical` with the cluster jackknife's meat, and each coefficient's effective degrees of freedom.

    Demeaned levels are not refitted for each deletion. That is exact for those nested in the clusters. For the others,
    a factor restores the share of the residual degrees of freedom that they take.
    """
    objective, fit, df_residual = sandwich.objective, sandwich.fit, classical.df[0]
    results = [compute_jackknife_meat(sandwich, clustering) for clustering in clusterings]
    covariance = _store_clusters(classical, objective, results)
    factors = [1.0] * len(results)
    if isinstance(fit, DemeanedLeastSquares) and any(
        coding.category != clustering.category_index
        for coding in fit.plan.codings.values()
        for clustering in clusterings
    ):
        correction = AbsorbedCorrection.from_fit(objective, fit, list(fit.plan.term_slices), row_count)
        free_count = correction.counted_row_count - 1 - len(fit.basis)
        pairs = zip(clusterings, covariance.cluster_counts, strict=True)
        nested_ranks = (correction.compute_nested_rank([clustering], [count]) for clustering, count in pairs)
        factors = [max(1, (free_count - rank) / df_residual) for rank in nested_ranks]
    meat, *others = (result.meat * factor for result, factor in zip(results, factors, strict=True))
    if others:
        intersection = compute_intersection_meat(sandwich, *clusterings) * min(factors)
        meat = _combine_two_ways(meat, others[0], intersection)
    effective_df = _compute_effective_df(np.max([result.concentration for result in results], axis=0))
    covariance = _store_df(covariance, sandwich, np.where(effective_df < 1 - 1e-9, np.nan, effective_df))
    return replace(_store_meat(covariance, sandwich, meat), cluster_category=clusterings[0].category_index)


def _estimate_clustered(
    classical: Covariance,
    sandwich: Sandwich,
    clusterings: list[Clustering],
    row_count: int,
    correction: AbsorbedCorrection | None,
) -> Covariance:
    """Return `classical` with the cluster-robust meat, and fixest's small-sample factors and degrees of freedom."""
    find_counted_rows = correction.find_counted_rows if correction else None
    results = [compute_clustered_meat(sandwich, clustering, find_counted_rows) for clustering in clusterings]
    covariance = _store_clusters(classical, sandwich.objective, results)
    counts = list(covariance.cluster_counts)
    df_residual = classical.df[0] + (correction.compute_nested_rank(clusterings, counts) if correction else 0)
    meat = results[0].meat
    if len(results) == 2:
        # The formula of Cameron, Gelbach and Miller (2011) subtracts a term, so a variance can be negative.
        parts = [meat, results[1].meat, compute_intersection_meat(sandwich, *clusterings)]
        meat = parts[0] + parts[1] - parts[2]
        variances = replace(covariance, meat=meat).compute_variances(sandwich.coefficient_directions)
        if covariance.unidentified_mask is not None:
            variances = variances[:, ~covariance.unidentified_mask[sandwich.coefficient_indices]]
        is_negative = (variances < 0).any(axis=1)
        meat[is_negative] = _combine_two_ways(*(part[is_negative] for part in parts))
        covariance = replace(covariance, is_repaired=bool(is_negative.any()))
    return replace(covariance, meat=meat * ((row_count - 1) / df_residual * min(counts) / (min(counts) - 1)))


def _store_clusters(classical: Covariance, objective: Objective, results: list[ClusteredMeat]) -> Covariance:
    counts = tuple(result.cluster_count for result in results)
    if min(counts) < 2:
        raise CovarianceUnavailable("the rows form a single cluster")
    covariance = _mark_unit_leverage(classical, objective, np.sum([result.projection for result in results], axis=0))
    return replace(covariance, df=np.full_like(classical.df, min(counts) - 1), cluster_counts=counts)


def _combine_two_ways(first: np.ndarray, second: np.ndarray, intersection: np.ndarray) -> np.ndarray:
    """Return `first + second - intersection`, raised where a variance would be below that of `first` or `second`."""

    def compute_maximum(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        if left.ndim == 2:
            return np.maximum(left, right)
        eigenvalues, eigenvectors = np.linalg.eigh(left - right)
        return right + (eigenvectors * eigenvalues.clip(0)[:, None]) @ eigenvectors.mT

    return compute_maximum(first + second - intersection, compute_maximum(first, second))


def _find_null_functions(objective: Objective, fit: LeastSquaresFit) -> Coefficients:
    """Return the fit's null space, and then each constant term minus its value, except for demeaned levels."""
    (indices,) = (objective.scaler.scale.numpy(force=True) == np.inf).nonzero()
    if not (len(indices) or len(fit.null_space)):
        return Coefficients(np.empty((0, objective.terms.term_count)), np.empty(0))
    if isinstance(fit, DemeanedLeastSquares):
        indices = np.intersect1d(indices, fit.plan.ordinary_indices)
    values = objective.moments.x_mean.numpy(force=True)[indices]
    scales = np.where(values == 0, 1, np.abs(values))
    coef = np.zeros((len(indices), objective.terms.term_count))
    coef[np.arange(len(indices)), indices] = 1 / scales
    null_space = unscale_null_space(fit.null_space, objective.scaler)
    return concatenate_functions(null_space, Coefficients(coef, -values / scales))


def _find_unidentified(
    objective: Objective, fit: LeastSquaresFit, basis: Coefficients, null: Coefficients
) -> np.ndarray | None:
    """Mark redundant coefficients, levels without rows, and those that `basis` omits: (1 + terms,), or None if none."""
    mask = np.zeros(1 + objective.terms.term_count, bool)
    if fit.standard_error_mask is not None:
        mask |= ~fit.standard_error_mask
    for _, term_slice in objective.terms.categories:
        mask[1:][term_slice] |= objective.moments.x_mean.numpy(force=True)[term_slice] == 0
    if len(fit.null_space):
        mask |= _find_redundant(objective, basis, null.take_rows(slice(len(fit.null_space))))
    return mask if mask.any() else None


def _find_redundant(
    objective: Objective, basis: Coefficients, null: Coefficients, level_variance: np.ndarray | float = 0.0
) -> np.ndarray:
    """Mark the coefficients that have a component in the functions `null`."""
    basis_norms, null_norms = (
        np.linalg.norm(objective.terms.uncenter(functions).to_matrix(), axis=0) for functions in (basis, null)
    )
    standardized = null.coef * objective.scaler.scale.numpy(force=True).clip(max=1e300)
    is_involved = np.append(False, (np.abs(standardized) > NULL_SPACE_RTOL).any(axis=0))
    return is_involved | (null_norms > NULL_SPACE_RTOL * (basis_norms + np.sqrt(level_variance)))


def unscale_null_space(null_space: Params, scaler: Scaler) -> Coefficients:
    """Zero the rounding errors first, because a small scale would amplify them."""
    return scaler.unscale_params(null_space.map(lambda field: field.where(field.abs() > 1e-9, 0)))


def concatenate_functions(*parts: Coefficients) -> Coefficients:
    return Coefficients(*map(np.concatenate, zip(*parts, strict=True)))
