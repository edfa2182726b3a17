"""Many lassos on one Gram matrix, by matrix products on its device.

Each round takes ADMM steps (Boyd and others 2011), which identify the supports, and then conjugate gradient steps on
those supports. The notation is that of `lasso_kernel.py`. Arrays are native arrays with one row per fit.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from torchreg.linalg.dispatch import NativeArray, convert_like, get_namespace, to_numpy
from torchreg.linalg.factorization import eigh

DUALITY_GAP_RTOL = 1e-13  # relative to the objective
GAP_ROUNDING_RTOL = 1e-14  # relative to yy. A smaller gap is a rounding error, at which coordinate descent stalls too
KKT_RTOL = 1e-12  # relative to sqrt(yy). The gap alone would leave unpenalized coefficients with half their digits
COLLINEARITY_RTOL = 1e-12
FIRST_ROUND_STEPS = 10  # of conjugate gradients. A round has half as many ADMM steps, which take two products each
ROUND_GROWTH = 1.3
RELAXATION = 1.7
MAX_CONTRACTION_CONDITION = 8  # up to this condition number, ADMM alone is faster
MAX_RHO_CHANGE = 30.0  # per round, as a factor


class _Fits(NamedTuple):
    """Each array is (fits, terms), except `yy` (fits, 1). A zero coefficient is optimal if lower <= xr <= upper."""

    xy: NativeArray
    yy: NativeArray
    ridge: NativeArray
    lower: NativeArray
    upper: NativeArray


class BatchLassoSolver:
    """Holds what all fits share: the Gram matrix `xx` and its eigendecomposition, and two NumPy arrays (terms,)."""

    def __init__(self, xx: NativeArray, penalty_factor: np.ndarray, positive_mask: np.ndarray) -> None:
        self._xx, self._xp = xx, get_namespace(xx)
        self._factor, self._positive_mask = convert_like(penalty_factor, xx), convert_like(positive_mask, xx)
        self._constant_mask = xx.diagonal() <= 0  # these terms get the eigenvalue 1, and their coefficients stay 0
        eigenvalues, self._eigenvectors = eigh(xx + self._xp.diag(self._constant_mask))
        self._eigenvalues, spectrum = eigenvalues.clip(0), to_numpy(eigenvalues)
        self.nullity = np.count_nonzero(spectrum <= COLLINEARITY_RTOL * spectrum[-1])
        self.condition = spectrum[-1] / max(spectrum[0], COLLINEARITY_RTOL)
        self._first_rho = spectrum[-1] / self.condition**0.5 if self.condition <= MAX_CONTRACTION_CONDITION else 1.0

    @np.errstate(all="ignore")
    def solve(
        self,
        xy: NativeArray,
        yy: NativeArray,
        l1s: np.ndarray,
        l2s: np.ndarray,
        get_max_products: Callable[[int], float],
    ) -> tuple[NativeArray, np.ndarray]:
        """Return the coefficients (fits, terms) and the duality gaps (fits,), for one l1 and l2 per fit.

        Rounds end after `get_max_products(uncertified fit count)` matrix products. The gap of an uncertified fit is
        infinite, as is that of a solution that is not unique.
        """
        xp, (l1, l2) = self._xp, convert_like(np.array([l1s, l2s])[..., None], xy)
        upper = xp.where(self._constant_mask, np.inf, l1 / 2 * self._factor)
        lower = xp.where(self._positive_mask, -np.inf, -upper)
        fits = _Fits(xy, yy[:, None], l2 * self._factor**2, lower, upper)
        solutions, gaps, indices = xp.zeros_like(xy), np.full(len(xy), np.inf), np.arange(len(xy))
        coef, dual, rho = xp.zeros_like(xy), xy.clip(lower, upper), xp.full_like(l1, self._first_rho)
        product_count = 0
        for relaxation, admm_step_count, cg_step_count in self._iter_rounds():
            start, start_dual = coef, dual
            coef, dual = self._run_admm(fits, coef, dual, rho, relaxation, admm_step_count)
            if product_count:  # the first round's step, from 0, is not typical of the later ones
                rho = _adapt_rho(rho, coef - start, dual - start_dual)
            if cg_step_count:
                coef, dual = self._minimize_on_supports(fits, coef, dual, cg_step_count)
            product_count += 2 * admm_step_count + cg_step_count + 3
            xr, slope, objective = self._evaluate_fits(fits, coef)
            if (is_stationary := xp.amax(abs(xr - slope), 1) <= KKT_RTOL * fits.yy[:, 0] ** 0.5).any():
                gap = _compute_duality_gaps(fits, coef, xr, slope, objective)
                tolerance = xp.maximum(DUALITY_GAP_RTOL * objective, GAP_ROUNDING_RTOL * fits.yy)[:, 0]
                is_solved = to_numpy(is_stationary & (gap <= tolerance))
                gaps[indices[is_solved]] = to_numpy(gap)[is_solved]
                if self.nullity:
                    gaps[indices[is_solved][self._detect_ties(fits, xr, is_solved)]] = np.inf
                solutions[convert_like(indices, xy)] = coef
                if not len(indices := indices[~is_solved]):
                    break
                pending = convert_like(np.flatnonzero(~is_solved), xy)
                fits = _Fits(*(array[pending] for array in fits))
                coef, dual, rho = coef[pending], dual[pending], rho[pending]
            if product_count >= get_max_products(len(indices)):
                break
        return solutions, gaps

    def _iter_rounds(self) -> Iterator[tuple[float, int, int]]:
        """Yield each round's relaxation, its number of ADMM steps, and its number of conjugate gradient steps."""
        if self.condition <= MAX_CONTRACTION_CONDITION:
            # At `_first_rho`, a fully relaxed step multiplies the error by at most `rate` (Giselsson and Boyd 2017).
            rate = max((self.condition**0.5 - 1) / (self.condition**0.5 + 1), 1e-3)
            yield 2.0, math.ceil(math.log(GAP_ROUNDING_RTOL, rate)), 0
        for index in itertools.count():
            step_count = int(FIRST_ROUND_STEPS * ROUND_GROWTH**index)
            yield RELAXATION, step_count // 2, step_count

    def _run_admm(
        self, fits: _Fits, coef: NativeArray, dual: NativeArray, rho: NativeArray, relaxation: float, step_count: int
    ) -> tuple[NativeArray, NativeArray]:
        """Return the new coefficients and dual variables. Eigenvectors let each fit have its own `rho` (fits, 1)."""
        vectors, lower, upper, offset = self._eigenvectors, fits.lower / rho, fits.upper / rho, fits.xy / rho
        gain, shrinkage = relaxation * rho / (rho + self._eigenvalues), rho / (rho + fits.ridge)
        doubled_shrinkage, relaxed_shrinkage = 2 * shrinkage, -relaxation * shrinkage
        state, thresholded = coef + dual / rho, coef / shrinkage
        for _ in range(step_count):
            state += (_add_product(offset - state, doubled_shrinkage, thresholded) @ vectors * gain) @ vectors.T
            state = _add_product(state, relaxed_shrinkage, thresholded)
            thresholded = state - state.clip(lower, upper)  # with exact zeros
        coef = shrinkage * thresholded
        return coef, (state - coef) * rho

    def _minimize_on_supports(
        self, fits: _Fits, start: NativeArray, dual: NativeArray, step_count: int
    ) -> tuple[NativeArray, NativeArray]:
        """Take conjugate gradient steps with the signs of `start` fixed, and zero the coefficients that cross 0.

        Returns the new coefficients and dual variables, except for fits whose objective would rise.
        """
        xp, tiny = self._xp, np.finfo(float).tiny
        xr, slope, start_objective = self._evaluate_fits(fits, start)
        coef, support = start, xp.sign(abs(start))
        direction = residual = (xr - slope) * support
        norm = _multiply_rows(residual, residual)
        for _ in range(step_count):
            product = _add_product(direction @ self._xx * support, fits.ridge, direction)
            step_size = norm / (_multiply_rows(direction, product) + tiny)
            coef, residual = _add_product(coef, step_size, direction), _add_product(residual, -step_size, product)
            norm, previous_norm = _multiply_rows(residual, residual), norm
            direction = _add_product(residual, norm / (previous_norm + tiny), direction)
        coef = xp.where((coef * start > 0) | (fits.lower == fits.upper), coef, 0.0)
        _, slope, objective = self._evaluate_fits(fits, coef)
        is_better = objective <= start_objective + GAP_ROUNDING_RTOL * fits.yy
        return xp.where(is_better, coef, start), xp.where(is_better, slope + fits.ridge * coef, dual)

    def _evaluate_fits(self, fits: _Fits, coef: NativeArray) -> tuple[NativeArray, ...]:
        """Return `xr`, the nearest subgradient of half the L1 penalty, and the objective (fits, 1)."""
        xp = self._xp
        xr = fits.xy - coef @ self._xx - fits.ridge * coef
        slope = xp.where(coef > 0, fits.upper, xp.where(coef < 0, fits.lower, xr.clip(fits.lower, fits.upper)))
        return xr, slope, fits.yy + _multiply_rows(coef, 2 * slope - fits.xy - xr)

    def _detect_ties(self, fits: _Fits, xr: NativeArray, fit_mask: np.ndarray) -> np.ndarray:
        """For each fit in `fit_mask`, return whether a null vector of `xx` uses only terms with `xr` at a bound.

        Coordinate descent then chooses the solution, so that a target's result does not depend on the other targets.
        """
        margin, null_space = KKT_RTOL * fits.yy**0.5, to_numpy(self._eigenvectors[:, : self.nullity])
        is_fixed = to_numpy(((xr > fits.lower + margin) & (xr < fits.upper - margin)) | (fits.ridge > 0))[fit_mask]
        grams = np.tensordot(is_fixed, null_space[:, None] * null_space[..., None], 1)
        return np.linalg.eigvalsh(grams)[:, 0] <= COLLINEARITY_RTOL**0.5


def _adapt_rho(rho: NativeArray, step: NativeArray, dual_step: NativeArray) -> NativeArray:
    """Return each fit's curvature along its latest step, or `rho` if it did not move."""
    change = (_multiply_rows(dual_step, dual_step) / _multiply_rows(step, step)) ** 0.5 / rho
    return get_namespace(rho).where(change > 0, rho * change.clip(1 / MAX_RHO_CHANGE, MAX_RHO_CHANGE), rho)


def _compute_duality_gaps(
    fits: _Fits, coef: NativeArray, xr: NativeArray, slope: NativeArray, objective: NativeArray
) -> NativeArray:
    """Return the gaps (fits,) of `compute_gap_and_objective`, less the unpenalized terms' share of about KKT_RTOL^2."""
    xp, is_penalized = get_namespace(coef), fits.upper > 0
    ratios = xp.where(is_penalized, xp.maximum(xr / fits.upper, xr / fits.lower), 0.0)
    dual_scale = 1 / xp.amax(ratios, 1).clip(1)
    penalty, inner_product = 2 * _multiply_rows(coef, slope)[:, 0], 2 * _multiply_rows(coef, xr * is_penalized)[:, 0]
    return (1 - dual_scale) ** 2 * abs(objective[:, 0] - penalty) + penalty - dual_scale * inner_product


def _add_product(base: NativeArray, left: NativeArray, right: NativeArray) -> NativeArray:
    return base + left * right if isinstance(base, np.ndarray) else base.addcmul(left, right)


def _multiply_rows(left: NativeArray, right: NativeArray) -> NativeArray:
    """Return the inner products of corresponding rows, as (fits, 1)."""
    return get_namespace(left).linalg.vecdot(left, right)[:, None]
