"""How unlike the training rows a row is: the variance of its prediction, and whether it lies in their span."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import is_scipy_sparse
from torchreg.data.deferred import DeferredCall
from torchreg.data.rows import Rows
from torchreg.inference.estimators import concatenate_functions, unscale_null_space
from torchreg.linalg.dispatch import to_numpy
from torchreg.linalg.factorization import decompose_psd
from torchreg.model.design import Design, OneHot
from torchreg.model.links import Linearized
from torchreg.model.params import Coefficients, Params
from torchreg.model.scaler import Scaler
from torchreg.objective.moments import compute_moments, count_dense_terms
from torchreg.objective.objective import Objective
from torchreg.solvers.base import LeastSquaresFit, SolverResult
from torchreg.solvers.fixed_effects.least_squares import DemeanedLeastSquares
from torchreg.solvers.fixed_effects.level_system import LevelSystem, find_components
from torchreg.solvers.fixed_effects.plan import MAX_DENSE_LEVELS, FixedEffectsPlan
from torchreg.solvers.fixed_effects.schur_complement import SchurComplement

MAX_BASIS_ELEMENTS = 2**22  # a larger basis is replaced by a diagonal, which ignores the terms' correlations
MAX_LEVEL_BASIS_ELEMENTS = 2**20
MAX_PASS_MULTIPLICATIONS = 1e11  # of a pass for products that the solver did not compute
MAX_TERMS_PER_ROW = 0.9  # with more, the training rows' span is an accident of sampling
MAX_NULL_FUNCTIONS = 4  # a larger null space is represented by this many random combinations
GRAM_NULL_RTOL = 1e-12
# In standard deviations: a row that is farther from the training rows' span gets no interval.
MAX_NULL_SPACE_DISTANCE = 1e-4
MAX_IMPUTED_NULL_SPACE_DISTANCE = 0.1  # an imputed value keeps a linear relation only approximately
MAX_MEAN_SPARSE_LEVERAGE = 0.1  # new rows share few columns with the training rows, so their leverage is lower


@dataclass(frozen=True)
class Leverage:
    """The variance of a least-squares prediction at x, for noise of variance 1 at weight 1, is the sum of two parts.

    They are |basis(x)|^2 and diagonal . (x - center)^2 + |slope_basis(x)|^2, each divided by `total_weight`.
    """

    basis: Coefficients  # functions that are orthonormal on the training rows
    diagonal: np.ndarray  # (terms,), for the terms that `basis` omits
    center: np.ndarray  # (dense terms,). Sparse terms are not centered
    null: Coefficients  # functions that are 0 on every training row
    total_weight: float
    diagonal_rank: float  # the sum of the training rows' leverages from `diagonal`
    # For a curve, the next two describe the derivatives of the prediction on the training rows.
    mean_squared_derivative: np.ndarray | None = None  # (targets,), with respect to the linear predictor
    # (targets, functions + 1, functions + 1), with respect to `basis` and the link's parameter. None if too large.
    inverse_information: np.ndarray | None = None
    slope_basis: Coefficients | None = None  # see `DemeanedLeastSquares.compute_slope_basis`

    def select_target(self, target: int) -> "Leverage":
        names = "mean_squared_derivative", "inverse_information"
        arrays: dict = {name: array[[target]] for name in names if (array := getattr(self, name)) is not None}
        return replace(self, **arrays)

    def compute_parts(self, design: Design, point: Linearized) -> tuple[np.ndarray, np.ndarray]:
        """Return the parts from `basis` and from `diagonal`, each of shape (targets or 1, rows)."""
        values = evaluate_functions(self.basis, design)
        basis_part = np.einsum("ij,ij->j", values, values)[None]
        diagonal_part = np.zeros_like(basis_part)
        if self.diagonal.any():
            centered = design.dense - torch.from_numpy(self.center).to(design.dense.device)
            squares = Design(centered.square(), tuple(part.square() for part in design.sparse))
            diagonal_part = evaluate_functions(Coefficients(self.diagonal[None], np.zeros(1)), squares)
        if self.slope_basis:
            diagonal_part = diagonal_part + np.square(evaluate_functions(self.slope_basis, design)).sum(0)
        if point.eta_derivative is not None and self.mean_squared_derivative is not None:
            ratio = point.eta_derivative.numpy(force=True) ** 2 / self.mean_squared_derivative[:, None]
            basis_part, diagonal_part = basis_part * ratio, diagonal_part * ratio
        for target, inverse in enumerate([] if self.inverse_information is None else self.inverse_information):
            jacobian = _compute_jacobian(values, point, target)
            basis_part[target] = np.einsum("ij,ij->j", inverse @ jacobian, jacobian)
        return basis_part / self.total_weight, diagonal_part / self.total_weight

    def fit_information(self, design: Design, point: Linearized, weight: np.ndarray, row_count: int) -> "Leverage":
        """Estimate `inverse_information` from a sample of the `row_count` training rows, unless it is too large."""
        size = len(self.basis.coef) + 1
        if len(point.prediction) * size**2 > MAX_BASIS_ELEMENTS:
            return self
        values, inverses = evaluate_functions(self.basis, design), []
        for target in range(len(point.prediction)):
            jacobian = _compute_jacobian(values, point, target)
            information = (jacobian * weight / weight.sum()) @ jacobian.T
            # The rows outside the sample count as one row in every direction, such as that of a rare level.
            prior = 1e-12 + max(0, 1 / len(weight) - 1 / row_count)
            ridge = np.append(np.full(size - 1, information.diagonal()[:-1].max(initial=0)), information[-1, -1])
            inverses.append(np.linalg.inv(information + np.diag(prior * np.where(ridge > 0, ridge, 1))))
        return replace(self, inverse_information=np.array(inverses))

    def find_rows_outside_span(self, design: Design, is_imputed: np.ndarray | bool) -> np.ndarray:
        """Mark the rows that violate a linear relation of the training rows. An unseen level may be any level."""
        tolerance = np.where(is_imputed, MAX_IMPUTED_NULL_SPACE_DISTANCE, MAX_NULL_SPACE_DISTANCE)
        _, *sparse_coefs = np.split(self.null.coef, np.cumsum(design.column_counts[:-1]), axis=1)
        for part, coef in zip(design.sparse, sparse_coefs, strict=True):
            if isinstance(part, OneHot) and (is_unseen := part.codes < 0).any():
                magnitudes = is_unseen if part.values is None else is_unseen * part.values.abs()
                tolerance = tolerance + np.ptp(coef, axis=1)[:, None] * magnitudes.numpy(force=True)
        return (np.abs(evaluate_functions(self.null, design)) > tolerance).any(axis=0)


class _TrainingSummary(NamedTuple):
    """What a `Leverage` needs from an objective, without its rows. Tensors are (terms,)."""

    scaler: Scaler
    mean: Tensor
    total_weight: float
    row_count: int
    dense_count: int
    has_intercept: bool
    is_sparse: bool
    slope_basis: Coefficients | None = None
    slope_indices: np.ndarray | None = None  # of the terms whose leverage `slope_basis` gives


def prepare_leverage(objective: Objective, exact: SolverResult | None) -> Callable[[], Leverage]:
    """Return a picklable function that builds the `Leverage` of `objective`, and holds none of its rows.

    It uses the factorization in `exact` or the moments. If neither has the products of terms, one pass computes them.
    """
    terms, rows, moments = objective.terms, objective.rows, objective.moments
    summary = _TrainingSummary(
        objective.scaler,
        moments.x_mean,
        moments.weight,
        rows.row_count,
        count_dense_terms(rows, terms),
        objective.intercept,
        is_scipy_sparse(rows.store.x),
    )
    fit = exact.least_squares_fit if exact else None
    plan = FixedEffectsPlan.from_terms(terms)
    function_count = len(plan.ordinary_indices) if plan else terms.term_count
    is_small = function_count * terms.term_count <= MAX_BASIS_ELEMENTS
    is_affordable = rows.row_count * function_count**2 <= MAX_PASS_MULTIPLICATIONS
    if fit is None and function_count < MAX_TERMS_PER_ROW * rows.row_count:
        if is_small and moments.is_full and (plan is None or terms.term_count <= MAX_DENSE_LEVELS):
            return DeferredCall(rows, _decompose_covariance, summary, moments.xx)
        if is_affordable and is_small and plan is None:
            (moments,) = compute_moments(rows.select_targets(slice(0, 1)), terms, full=True, by_part=False)
            return DeferredCall(rows, _decompose_covariance, summary, moments.xx)
        if is_affordable and plan and exact and exact.fit_least_squares:
            fit = exact.fit_least_squares()
        elif is_affordable and is_small:
            fit = SchurComplement(objective.select_targets(slice(0, 1))).fit_least_squares()
    if fit is None or fit.rank >= rows.row_count:
        return DeferredCall(rows, _build_leverage, summary, None, None)
    return _describe_fit(rows, summary, fit)


def evaluate_functions(functions: Coefficients, design: Design) -> np.ndarray:
    """Return the values of `functions` on the rows of `design`: (functions, rows)."""
    if not len(functions.coef):
        return np.empty((0, len(design.dense)))
    coef = torch.from_numpy(functions.coef).to(design.dense.device)
    return design.matmul(coef).numpy(force=True) + functions.intercept[:, None]


def _compute_jacobian(values: np.ndarray, point: Linearized, target: int) -> np.ndarray:
    """Return the derivatives (functions + 1, rows) of a prediction, given the `values` of the basis functions."""
    assert point.eta_derivative is not None
    derivative = point.eta_derivative[target].numpy(force=True)
    parameter = point.parameter_derivative
    return np.vstack([values * derivative, 0 * derivative if parameter is None else to_numpy(parameter[target])])


def _describe_fit(rows: Rows, summary: _TrainingSummary, fit: LeastSquaresFit) -> Callable[[], Leverage]:
    """Like `prepare_leverage`, from an unpenalized `fit`. Demeaned levels get a diagonal, or if few a basis."""
    basis = fit.basis if fit.basis.coef.numel() <= MAX_BASIS_ELEMENTS else None
    if not isinstance(fit, DemeanedLeastSquares):
        return DeferredCall(rows, _build_leverage, summary, basis, fit.null_space)
    indices, system = fit.plan.level_indices, fit.system
    if basis is not None:
        summary = summary._replace(slope_basis=fit.compute_slope_basis(), slope_indices=fit.plan.slope_indices)
    is_small = 0 < (len(indices) - system.eliminated_count) * len(summary.mean) <= MAX_LEVEL_BASIS_ELEMENTS
    if basis is not None and is_small and system.is_factorized:
        return DeferredCall(rows, _build_level_leverage, summary, basis, fit.null_space, indices, system)
    components = _find_component_functions(fit)
    return DeferredCall(rows, _build_leverage, summary, basis, fit.null_space, indices, [], components)


def _build_level_leverage(
    summary: _TrainingSummary, basis: Params, null_space: Params, indices: np.ndarray, system: LevelSystem
) -> Leverage:
    """The diagonal covers the largest category of `system`, whose levels are the terms at `indices`."""
    level_basis, level_null = system.compute_bases(indices, len(summary.mean))
    return _build_leverage(summary, basis, null_space, indices[: system.eliminated_count], [level_basis], [level_null])


def _find_component_functions(fit: DemeanedLeastSquares) -> list[Coefficients]:
    """For each pair of demeaned categories, return a function that is 0 where both levels are in one component."""
    slices = {key: fit.plan.term_slices[key] for key in fit.plan.categories}
    frequencies = to_numpy(fit.problem.objective.moments.arrays.x_mean)
    level_count = sum(np.count_nonzero(frequencies[term_slice]) for term_slice in slices.values())
    if not slices or fit.compute_rank(list(slices)) > level_count - len(slices):
        return []  # every pair is connected

    functions = []
    for first, second in itertools.combinations(slices, 2):
        table = fit.problem.pair_weights[first, second]
        _, labels = find_components(table)
        coef = np.zeros((1, len(frequencies)))
        coef[0, slices[first]], coef[0, slices[second]] = labels[: table.shape[0]], -labels[table.shape[0] :]
        functions.append(Coefficients(coef, np.zeros(1)))
    return functions


def _decompose_covariance(summary: _TrainingSummary, covariance: Tensor) -> Leverage:
    """Build the leverage from the eigenvectors of the terms' `covariance`, after standardizing it."""
    mean, scale = map(to_numpy, summary.scaler)
    varying = np.flatnonzero(scale < np.inf)
    offset = summary.mean.numpy() - mean
    gram = (covariance.numpy() + np.outer(offset, offset)) / scale / scale[:, None]
    decomposition = decompose_psd(gram[np.ix_(varying, varying)], GRAM_NULL_RTOL)

    def to_functions(columns: np.ndarray) -> Params:
        coef = np.zeros((columns.shape[1], len(scale)))
        coef[:, varying] = columns.T
        return Params.from_linear(torch.from_numpy(coef), torch.from_numpy(np.zeros((len(coef), 1))))

    basis, null_space = map(to_functions, (decomposition.inverse_root, decomposition.null_space))
    constant = Coefficients(np.zeros((1, len(scale))), np.ones(1))
    return _build_leverage(summary, basis, null_space, extra_basis=[constant] * summary.has_intercept)


def _build_leverage(
    summary: _TrainingSummary,
    basis: Params | None,
    null_space: Params | None,
    level_indices: np.ndarray | None = None,
    extra_basis: list[Coefficients] | None = None,
    extra_null: list[Coefficients] | None = None,
) -> Leverage:
    """The diagonal covers the levels at `level_indices`, or without a `basis` all terms.

    `basis` and `null_space` are functions of the standardized terms, to which the `extra_*` functions are appended.
    """
    center, scale, mean = map(to_numpy, (*summary.scaler, summary.mean))
    dense_count, term_count = summary.dense_count, len(scale)
    is_varying = scale < np.inf
    mean_squares = np.where(is_varying, scale**2 + np.where(np.arange(term_count) < dense_count, 0, center**2), np.inf)
    diagonal = np.zeros(term_count)
    if basis is None:
        # The mean leverage of these terms is their number over that of the rows, which a penalty keeps below 1.
        capped = slice(None) if summary.is_sparse else slice(dense_count)
        max_count = summary.row_count * (MAX_MEAN_SPARSE_LEVERAGE if summary.is_sparse else 1)
        diagonal = 1 / mean_squares
        diagonal[capped] /= max(1, np.count_nonzero(diagonal[capped]) / max_count)
    elif level_indices is not None:
        diagonal[level_indices] = 1 / np.where(mean > 0, mean, np.inf)[level_indices]
    if summary.slope_basis:
        diagonal[summary.slope_indices] = 0

    rng, nulls = np.random.default_rng(0), extra_null or []
    if null_space is not None:
        nulls = [*nulls, unscale_null_space(null_space, summary.scaler)]
    if not (is_varying.all() or (summary.is_sparse and null_space is None)):
        # One combination of the constant terms suffices, because its random factors cannot cancel.
        coef = ~is_varying * rng.uniform(1, 2, term_count) / np.where(mean == 0, 1, np.abs(mean))
        nulls = [*nulls, Coefficients(coef[None], -coef[None] @ mean)]
    empty = Coefficients(np.empty((0, term_count)), np.empty(0))
    null = concatenate_functions(empty, *nulls)
    if len(null.coef) > MAX_NULL_FUNCTIONS:
        factors = rng.standard_normal((MAX_NULL_FUNCTIONS, len(null.coef)))
        null = Coefficients(factors @ null.coef, factors @ null.intercept)
    functions = [empty] if basis is None else [summary.scaler.unscale_params(basis), *(extra_basis or [])]
    diagonal_rank = float(diagonal[is_varying] @ mean_squares[is_varying])
    fields = concatenate_functions(*functions), diagonal, center[:dense_count], null, summary.total_weight
    return Leverage(*fields, diagonal_rank, slope_basis=summary.slope_basis)
