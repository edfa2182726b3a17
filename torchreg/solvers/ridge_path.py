"""Ridge fits and held-out errors for every penalty and target, from one eigendecomposition."""

from typing import Any, NamedTuple

import numpy as np

from torchreg.linalg.dispatch import NativeArray, convert_like, get_namespace, to_native
from torchreg.linalg.factorization import PSEUDO_INVERSE_RTOL, decompose_psd
from torchreg.linalg.products import matmul
from torchreg.solvers.normal_equations import NormalEquations, scatter_columns

TIED_EIGENVALUE_RTOL = 1e-5  # eigenvalues with a smaller relative difference count as equal


class DirectionProducts(NamedTuple):
    """Mean products, on held-out rows, of each direction's predictions x and each target's base residual r."""

    xx: NativeArray  # (directions, directions)
    xr: NativeArray  # (targets, directions)
    rr: NativeArray  # (targets,)


class RidgePath:
    """A ridge fit is a base fit of the unpenalized terms plus a step along each eigenvector direction.

    Subclasses supply `eigenvalues` (directions,) and the targets' `coordinates` (targets, directions), from the Gram
    matrix of the terms or from the kernel matrix of the rows.
    """

    def __init__(self, eigenvalues: NativeArray, coordinates: NativeArray) -> None:
        self._eigenvalues = to_native(eigenvalues)
        self._coordinates = to_native(coordinates)

    def compute_steps(self, l2s: np.ndarray) -> NativeArray:
        """Return (fits, directions). One target takes any number of `l2s`; several take one in all or one each."""
        return self._coordinates / self._shift_eigenvalues(l2s)

    def compute_errors(self, l2s: np.ndarray, products: DirectionProducts) -> NativeArray:
        """Return the held-out MSE as (penalties, targets), at the cost of about one matrix product in all.

        The MSE is a quadratic in the factors 1 / (eigenvalue + l2). Partial fractions turn each product of two
        different factors into their difference, which leaves sums that are linear in the factors and their squares.
        """
        eigenvalues, coordinates = self._eigenvalues, self._coordinates
        xx, xr, rr = map(to_native, products)
        xp = get_namespace(eigenvalues)
        differences = eigenvalues - eigenvalues[:, None]
        is_tied = abs(differences) <= TIED_EIGENVALUE_RTOL * xp.maximum(eigenvalues, eigenvalues[:, None])
        partial_fractions = xx / xp.where(is_tied, np.inf, differences)
        linear = 2 * coordinates * (matmul(coordinates, partial_fractions.T) - xr)
        quadratic = coordinates * xx.diagonal()
        if len(ties := xp.where(is_tied.sum(1) > 1)[0]):
            tied_block = ties[:, None], ties
            quadratic[:, ties] = matmul(coordinates[:, ties], xx[tied_block] * is_tied[tied_block])
        factors = xp.reciprocal(self._shift_eigenvalues(l2s))
        return rr + matmul(factors, linear.T) + matmul(factors**2, (coordinates * quadratic).T)

    def _shift_eigenvalues(self, l2s: np.ndarray) -> NativeArray:
        return self._eigenvalues + convert_like(l2s[:, None].copy(), self._eigenvalues)


class GramRidgePath(RidgePath):
    """The path of `equations` over the terms at `term_indices`, with the penalty l2 * sum (penalty_factor * w)^2.

    `cache` keeps the decomposition for other targets with the same `equations.xx`.
    """

    def __init__(
        self,
        equations: NormalEquations,
        penalty_factor: np.ndarray,
        term_indices: np.ndarray,
        cache: dict[str, Any],
    ) -> None:
        equations = NormalEquations(*map(to_native, equations))
        if "gram" not in cache:
            cache["gram"] = _decompose_gram(equations, penalty_factor, term_indices)
        eigenvalues, self._directions, self._unpenalized, root = cache["gram"]
        if len(self._unpenalized):
            self._base_coef = equations.xy[:, self._unpenalized] @ root @ root.T
        self._intercept = equations.y_mean
        super().__init__(eigenvalues, matmul(equations.xy, self._directions.T))

    def compute_coef(self, l2s: np.ndarray) -> NativeArray:
        """Return the coefficients (fits, terms), for `l2s` as in `compute_steps`."""
        coef = matmul(self.compute_steps(l2s), self._directions)
        if len(self._unpenalized):
            coef[:, self._unpenalized] += self._base_coef
        return coef

    def project_equations(self, held_out: NormalEquations) -> DirectionProducts:
        """Convert the normal equations of held-out rows to the argument of `compute_errors`."""
        directions, unpenalized = self._directions, self._unpenalized
        xr, rr, mean_residual = held_out.xy, held_out.yy, held_out.y_mean - self._intercept
        if len(unpenalized):
            xr = xr - matmul(self._base_coef, held_out.xx[unpenalized])
            rr = rr - (self._base_coef * (held_out.xy[:, unpenalized] + xr[:, unpenalized])).sum(1)
            mean_residual = mean_residual - self._base_coef @ held_out.x_mean[unpenalized]
        direction_means = matmul(directions, held_out.x_mean)
        return DirectionProducts(
            xx=matmul(matmul(directions, held_out.xx), directions.T) + direction_means[:, None] * direction_means,
            xr=matmul(xr, directions.T) + mean_residual[:, None] * direction_means,
            rr=rr + mean_residual**2,
        )


def _decompose_gram(equations: NormalEquations, penalty_factor: np.ndarray, term_indices: np.ndarray) -> tuple:
    """Return the eigenvalues, the directions (directions, terms), the unpenalized terms, and their inverse root."""
    xx, root = equations.xx, None
    is_penalized = penalty_factor[term_indices] > 0
    penalized, unpenalized = term_indices[is_penalized], term_indices[~is_penalized]
    gram = equations.select_terms(penalized).xx
    if len(unpenalized):  # eliminate them, which leaves the Schur complement
        root = decompose_psd(equations.select_terms(unpenalized).xx, PSEUDO_INVERSE_RTOL).inverse_root
        cross_products = matmul(root.T, xx[unpenalized[:, None], penalized])
        gram = gram - matmul(cross_products.T, cross_products)
    inverse_factor = convert_like(1 / penalty_factor[penalized], xx)
    eigenvalues, eigenvectors, _ = decompose_psd(gram * inverse_factor * inverse_factor[:, None])
    penalized_directions = eigenvectors.T * inverse_factor
    directions = scatter_columns(penalized_directions, penalized, len(xx))
    if root is not None:
        directions[:, unpenalized] = -matmul(penalized_directions, cross_products.T) @ root.T
    return eigenvalues, directions, unpenalized, root
