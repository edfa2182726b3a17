"""What a hyperparameter search reports: plain data, with no reference to rows or solvers."""

from dataclasses import dataclass

import numpy as np

UNEVALUATED_ERROR = 1e150  # the error of a candidate that overflowed, or that the search did not reach


@dataclass(frozen=True)
class SearchCurve:
    """The cross-validated error of one curve and degree at each pair of penalties."""

    curve: str
    degree: int
    l1: np.ndarray  # descending
    l2: np.ndarray  # descending
    error: np.ndarray  # (l2, l1)
    std_error: np.ndarray  # (l2, l1), NaN with one fold


@dataclass(frozen=True)
class SearchResult:
    fold_count: int
    rule: str
    curves: list[SearchCurve]  # empty with several targets
    # (2, targets): the selected model's cross-validated MSE and R². None with one fold, and before format 3.
    scores: np.ndarray | None = None


@dataclass(frozen=True)
class CoefficientPath:
    """The penalized coefficients along the grid of one penalty, with the other at its selected value."""

    penalty: str  # "l1" or "l2"
    values: np.ndarray  # the grid
    weights: dict[str, np.ndarray]  # by term name, a coefficient for each of `values`
