"""The covariance of the unpenalized least-squares coefficients. Row weights are precision weights.

Arrays over coefficients list the intercept first, and then the terms.
"""

from dataclasses import dataclass, replace

import numpy as np

from torchreg.io.schema import Schema
from torchreg.model.params import Coefficients


class CovarianceUnavailable(Exception):
    """The rows give no valid standard errors. The message is the reason."""


@dataclass(frozen=True)
class CovarianceConfig:
    kind: str = "classical"  # or "auto", "robust" (HC3), "hc1", "cluster", "hac" (Newey-West), "none"
    lags: int | None = None  # for "hac". None selects Newey and West's (1994) rule
    is_ordered: bool = False  # whether rows without a timeline are in time order
    is_optional: bool = False  # whether "auto" skips expensive inference even without a penalty
    schema: Schema | None = None  # names the categories. Without it, none of them defines the clusters


@dataclass(frozen=True)
class Covariance:
    """The coefficients are linear combinations of the functions in `basis`, whose coordinates have covariance `meat`.

    The methods describe linear quantities by `values` (functions, quantities), their values on each basis function.
    """

    kind: str  # a `CovarianceConfig.kind` other than "auto" and "none", or "jackknife", "cosine", "driscoll-kraay"
    basis: Coefficients
    meat: np.ndarray  # (targets, functions, functions), or (targets,) for that multiple of the identity
    sigma2: np.ndarray  # (targets,): the noise variance of a row of weight 1
    df: np.ndarray  # (targets,): of the t and F tests
    null: Coefficients  # functions that are 0 on every training row
    unidentified_mask: np.ndarray | None = None  # marks the coefficients that have no standard error
    cluster_counts: tuple[int, ...] = ()
    lags: tuple[int, ...] = ()  # of each target
    # (terms,): the variance of each demeaned level's mean, in units of a classical `meat`. It adds to that of `basis`.
    level_variance: np.ndarray | None = None
    # (functions, functions): projects on the coordinates that one row or cluster determines. Their meat is 0.
    unit_leverage_projection: np.ndarray | None = None
    # (targets, 1 + terms): the effective degrees of freedom, which replace `df` in tests. NaN if too few for a test.
    coefficient_df: np.ndarray | None = None
    # (targets, 1 + terms): stored if a matrix for each target is too expensive. `meat` is then an average multiple.
    coefficient_variance: np.ndarray | None = None
    cluster_category: int | None = None  # the index of the absorbed category whose levels are the clusters
    is_repaired: bool = False  # whether a two-way variance was negative. It is not saved
    has_drift: bool = False  # whether some `coefficient_df` is NaN because of a random walk. It is not saved

    def select_target(self, target: int) -> "Covariance":
        names = "meat", "sigma2", "df", "lags", "coefficient_df", "coefficient_variance"
        fields = {name: value for name in names if (value := getattr(self, name)) is not None}
        return replace(self, **{name: value[target : target + 1] for name, value in fields.items()})

    def compute_variances(self, values: np.ndarray, level_variances: np.ndarray | float = 0.0) -> np.ndarray:
        """Return the variances as (targets, quantities)."""
        if self.meat.ndim == 1:
            return self.meat[:, None] * (np.einsum("ij,ij->j", values, values) + level_variances)
        return np.einsum("tij,ij->tj", self.meat @ values, values)

    def has_unit_leverage(self, values: np.ndarray) -> np.ndarray:
        """Mark the quantities that depend on a coordinate that one row or cluster determines."""
        if self.unit_leverage_projection is None:
            return np.zeros(values.shape[1], bool)
        projected = self.unit_leverage_projection @ values
        return np.einsum("ij,ij->j", projected, values) > 1e-6 * np.einsum("ij,ij->j", values, values)

    def get_level_variances(self, indices: np.ndarray) -> np.ndarray:
        """Return `level_variance` for the coefficients at `indices`, where 0 is the intercept."""
        return np.zeros(len(indices)) if self.level_variance is None else np.append(0, self.level_variance)[indices]

    def compute_matrix(self, values: np.ndarray, level_variances: np.ndarray) -> np.ndarray:
        """Return the first target's (quantities, quantities) covariance matrix."""
        if self.meat.ndim == 1:
            return self.meat[0] * (values.T @ values + np.diag(level_variances))
        return values.T @ (self.meat[0] @ values)

    @property
    def has_reduced_df(self) -> bool:
        """Whether any coefficient's test has fewer degrees of freedom than `df`."""
        return self.coefficient_df is not None and bool((self.coefficient_df < self.df[:, None]).any())
