"""Squared error as a quadratic in the coefficients, for the solvers that need only the moments."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchreg.linalg.dispatch import NativeArray, get_namespace, to_native, to_tensor, use_numpy_on_cpu
from torchreg.linalg.factorization import Factorization
from torchreg.model.params import Params
from torchreg.model.scaler import Scaler
from torchreg.objective.moments import Moments
from torchreg.objective.objective import Objective
from torchreg.solvers.base import HeldOutData, PathSolver

MAX_ERROR_AMPLIFICATION = 1e5  # a solve from moments that amplifies rounding errors more than this is refined
MAX_MSE_CANCELLATION = 2e3  # an MSE this many times smaller than its summands is recomputed from the rows
PARALLEL_FOLD_TERMS = range(50, 3001)  # with fewer terms a fold is too fast for a thread, and with more too large


class NormalEquations(NamedTuple):
    """MSE(w, b) = yy - 2 xy'w + w' xx w + (y_mean - b - x_mean'w)^2, for coefficients w and an intercept b.

    On the rows that the terms were standardized on, x_mean is 0, so the optimal intercept is y_mean.
    The fields are tensors on the fit's device, or on a CPU their NumPy views.
    """

    xx: NativeArray  # (terms, terms)
    xy: NativeArray  # (targets, terms)
    yy: NativeArray  # (targets,)
    x_mean: NativeArray  # (terms,)
    y_mean: NativeArray  # (targets,)

    @classmethod
    def from_moments(cls, moments: Moments, scaler: Scaler, has_intercept: bool) -> "NormalEquations":
        """Standardize full `moments` by `scaler`. Without an intercept, the means move into xx, xy and yy."""
        arrays = moments.arrays
        factor = to_native(scaler.scale) ** -1
        yy, y_mean = arrays.y_variance, arrays.y_mean
        xx = arrays.xx * factor * factor[:, None]
        xy = arrays.xy * factor * (yy > 0)[:, None]  # exactly 0 for a constant target
        x_mean = (arrays.x_shift - to_native(scaler.mean) + arrays.x_offset) * factor
        if has_intercept:
            return cls(xx, xy, yy, x_mean, y_mean)
        return cls(xx + x_mean[:, None] * x_mean, xy + y_mean[:, None] * x_mean, yy + y_mean**2, 0 * x_mean, 0 * y_mean)

    def to_tensors(self) -> "NormalEquations":
        return NormalEquations(*map(to_tensor, self))

    def select_terms(self, indices: np.ndarray) -> "NormalEquations":
        """Return the equations of the terms at the ascending `indices`."""
        if len(indices) == len(self.xx):
            return self
        return self._replace(xx=self.xx[indices[:, None], indices], xy=self.xy[:, indices], x_mean=self.x_mean[indices])

    def compute_centered_mse(self, coef: NativeArray) -> Tensor:
        """Return the MSE of each row of `coef` (fits, terms) at the optimal intercept."""
        return _compute_mse(coef, None, *self)

    def compute_mse(self, coef: Tensor, intercept: Tensor) -> Tensor:
        """Return the MSE of each row of `coef` (fits, terms) and `intercept` (fits, 1). Fits cycle through targets."""
        return _compute_mse(coef, intercept, *self)


class LinearFit(NamedTuple):
    """A solution of normal equations with a ridge penalty."""

    coef: Tensor  # (targets, terms)
    intercept: Tensor  # (targets,)
    mse: Tensor  # (targets,), without the penalty
    factorization: Factorization  # of xx + diag(ridge)


class MomentSolver(PathSolver):
    """A least-squares solver that works on the objective's full moments."""

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        self.equations = self.standardize_moments(objective.moments)
        self.parallelizes_folds = objective.terms.term_count in PARALLEL_FOLD_TERMS

    def compute_path_errors(self, l1s: np.ndarray, l2s: np.ndarray, held_out: HeldOutData) -> Iterator[NativeArray]:
        if held_out.moments is None:
            yield from super().compute_path_errors(l1s, l2s, held_out)
            return
        equations = self.standardize_moments(held_out.moments)
        for params in self.compute_path(l1s, l2s):
            yield equations.compute_mse(params.coef, params.intercept).reshape(-1, self.objective.target_count)

    def standardize_moments(self, moments: Moments) -> NormalEquations:
        """Return the equations of the objective's standardized terms on the rows of `moments`."""
        return NormalEquations.from_moments(moments, self.objective.scaler, self.objective.intercept)

    def to_params(self, coef: NativeArray) -> Params:
        """Add the optimal intercept to each row of `coef` (fits, terms)."""
        y_mean = self.equations.y_mean
        intercept = (make_zeros((len(coef) // len(y_mean), 1), y_mean) + y_mean).reshape(-1, 1)
        return Params.from_linear(to_tensor(coef), to_tensor(intercept))

    def compute_mse(self, coef: NativeArray) -> np.ndarray:
        """Return the training MSE of each row of `coef`: from the moments, or from a pass where those cancel."""
        mse = self.equations.compute_centered_mse(coef)
        if is_mse_accurate(mse, coef, self.equations.yy) or not self.objective.has_rows:
            return mse.numpy(force=True).clip(0)
        return self.objective.compute_mean_loss(self.to_params(coef), self.objective.rows)


def build_normal_equations(objective: Objective) -> NormalEquations:
    """Return the equations of the objective's standardized terms, as tensors."""
    return NormalEquations.from_moments(objective.moments, objective.scaler, objective.intercept).to_tensors()


@use_numpy_on_cpu
def is_mse_accurate(mse: Tensor, coef: Tensor, yy: Tensor) -> bool:
    """False if a fit is so nearly perfect that `mse`, from `compute_centered_mse`, is lost to cancellation."""
    return bool((MAX_MSE_CANCELLATION * mse >= yy + (coef * coef).sum(1)).all())


@use_numpy_on_cpu
def add_ridge(xx: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor]:
    """Return xx + diag(ridge) with its rows and columns divided by scales = sqrt(1 + ridge), and those scales.

    This keeps a unit diagonal, so that a huge penalty on some terms does not push the others below a rank threshold.
    """
    scales = (1 + ridge) ** 0.5
    return (xx + get_namespace(xx).diag(ridge)) / scales / scales[:, None], scales


def scatter_columns(values: NativeArray, indices: np.ndarray, column_count: int) -> NativeArray:
    """Return a matrix of `column_count` columns: those of `values` at the ascending `indices`, and zeros elsewhere."""
    if len(indices) == column_count:
        return values
    matrix = make_zeros((len(values), column_count), values)
    matrix[:, indices] = values
    return matrix


@use_numpy_on_cpu
def _compute_mse(coef: Tensor, intercept: Tensor | None, *equations: Tensor) -> Tensor:
    xx, xy, yy, x_mean, y_mean = equations
    shape = len(coef) // len(yy), len(yy), len(xx)  # (penalties, targets, terms)
    mse = yy - (coef.reshape(shape) * (2 * xy - (coef @ xx).reshape(shape))).sum(2)
    if intercept is not None:
        mse += (y_mean - intercept.reshape(-1, len(yy)) - (coef @ x_mean).reshape(shape[:2])) ** 2
    return mse.reshape(-1)


def make_zeros(shape: tuple[int, int], reference: NativeArray) -> NativeArray:
    return get_namespace(reference).zeros(shape, dtype=reference.dtype, device=reference.device)
