"""A correction to a small, ill-conditioned least-squares fit, from residuals in double-double precision.

The model holds coefficients of centered, standardized terms, and converting them to raw powers cancels digits.
One step of iterative refinement on the raw terms recovers those digits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchreg.linalg.dispatch import to_native
from torchreg.objective.objective import Objective
from torchreg.solvers.base import LeastSquaresFit

MAX_DESIGN_ELEMENTS = 2**17
# From either of these values on, the conversion can lose more than three digits.
MIN_DEGREE = 4
MIN_VARIANCE_INFLATION = 1e3
MAX_RELATIVE_STEP = 1e-6  # a larger correction is discarded as unreliable
MAX_OFFSET = 100  # standard deviations from zero, up to which an input's mean does not disturb the correction


class DoubleDouble(NamedTuple):
    """An array of numbers, each the unevaluated sum of two float64 values (Dekker 1971)."""

    high: np.ndarray
    low: np.ndarray

    @classmethod
    def from_float64(cls, values: np.ndarray) -> "DoubleDouble":
        return cls(values, np.zeros_like(values))

    def add(self, other: "DoubleDouble") -> "DoubleDouble":
        high = self.high + other.high
        addend = high - self.high
        return DoubleDouble(high, (self.high - (high - addend)) + (other.high - addend) + self.low + other.low)

    def multiply(self, other: "DoubleDouble") -> "DoubleDouble":
        high = self.high * other.high
        a, b = _split_mantissa(self.high)
        c, d = _split_mantissa(other.high)
        error = ((a * c - high) + a * d + b * c) + b * d
        return DoubleDouble(high, error + self.high * other.low + self.low * other.high)

    def normalize(self) -> "DoubleDouble":
        """Return the same numbers, with `high` as their rounding to float64."""
        return DoubleDouble.from_float64(self.high).add(DoubleDouble.from_float64(self.low))

    def sum(self) -> "DoubleDouble":
        """Sum pairwise over the first axis."""
        total = self
        while len(total.high) > 1:
            high, low = (np.concatenate([part, 0 * part[: len(part) % 2]]) for part in total)
            total = DoubleDouble(high[::2], low[::2]).add(DoubleDouble(high[1::2], low[1::2]))
        return DoubleDouble(total.high[0], total.low[0]).normalize()


def compute_coefficient_correction(objective: Objective, fit: LeastSquaresFit) -> np.ndarray | None:
    """Return the (1 + terms,) values to add to the fit's raw intercept and coefficients.

    Returns None unless the fit is a small, full-rank polynomial in dense inputs that may have lost digits.
    """
    terms, numeric = objective.terms, objective.terms.numeric
    if numeric is None or len(terms.groups) > 1 or numeric.logarithm or len(fit.null_space) or not objective.has_rows:
        return None
    if objective.target_count > 1 or objective.rows.row_count * terms.term_count > MAX_DESIGN_ELEMENTS:
        return None
    if terms.degree < MIN_DEGREE and (to_native(fit.basis.coef) ** 2).sum(0).max() < MIN_VARIANCE_INFLATION:
        return None
    block = objective.rows.gather_all_rows()
    if not isinstance(block.x, Tensor):
        return None
    x, y = block.x.double().numpy(force=True).T, block.targets[0].numpy(force=True)
    weight = np.ones_like(y) if block.weight is None else block.weight.numpy(force=True)
    (raw_coef,) = terms.uncenter(objective.scaler.unscale_params(fit.params)).to_matrix()
    basis = terms.uncenter(objective.scaler.unscale_params(fit.basis)).to_matrix()
    monomials = numeric.polynomial.terms if numeric.polynomial else [(index,) for index in range(len(x))]
    extend = DoubleDouble.from_float64
    with np.errstate(all="ignore"):
        design = _compute_raw_terms(x, monomials)
        residual = design.multiply(extend(-raw_coef[:, None])).sum().add(extend(y)).normalize()
        products = design.multiply(residual.multiply(extend(weight)))
        gradient = DoubleDouble(products.high.T, products.low.T).sum()
        coordinates = DoubleDouble(gradient.high[:, None], gradient.low[:, None]).multiply(extend(basis.T)).sum()
        step = coordinates.high @ basis / objective.moments.weight
    # Powers, and inputs far from zero, can exceed even this precision, so their step must be small relative to y.
    is_near_zero = terms.degree == 1 and (np.abs(x.mean(1)) <= MAX_OFFSET * x.std(1)).all()
    term_magnitudes = np.abs(design.high).max(1)
    magnitude = np.abs(raw_coef) @ term_magnitudes if is_near_zero else np.abs(y).max()
    return step if np.abs(step) @ term_magnitudes <= MAX_RELATIVE_STEP * magnitude else None


def _compute_raw_terms(x: np.ndarray, monomials: Sequence[tuple[int, ...]]) -> DoubleDouble:
    """Return a row of ones, then a row for each monomial: a tuple of row indices of `x`, listed after its prefix."""
    rows: dict[tuple[int, ...], DoubleDouble] = {(): DoubleDouble.from_float64(np.ones_like(x[0]))}
    for monomial in monomials:
        rows[monomial] = rows[monomial[:-1]].multiply(DoubleDouble.from_float64(x[monomial[-1]]))
    return DoubleDouble(*map(np.array, zip(*rows.values(), strict=True)))


def _split_mantissa(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split each value into two of 26 bits, whose products are exact in float64."""
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high
