"""Approximations H of the Hessian of the objective J, and the proximal step that each defines:

step = argmin over d of  gradient'd + d'Hd / (2 * rate) + l1_term(params + d)

`vectors` are flattened `Params` of shape (fits, size). A field whose first axis has length 1 applies to all fits.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchreg.linalg.conjugate_gradient import Operator
from torchreg.linalg.factorization import HESSIAN_EIGENVALUE_RTOL
from torchreg.linalg.fista import solve_fista
from torchreg.model.params import Params
from torchreg.objective.penalties import Penalty

NULL_SPACE_CURVATURE = 1e-10  # the curvature assumed in the null space, relative to the largest eigenvalue
APPROXIMATE_STEP_ITERATIONS = 20  # of FISTA
EXACT_STEP_ITERATIONS = 20_000
EXACT_STEP_RTOL = 1e-26  # FISTA's squared update at convergence, relative to the squared gradient step


class Curvature(ABC):
    """`multiply` applies H to each row of `vectors`, and `solve` applies H^-1."""

    diagonal: Tensor  # (fits, size): positive, and close to the diagonal of H

    @abstractmethod
    def multiply(self, vectors: Tensor) -> Tensor: ...

    @abstractmethod
    def solve(self, vectors: Tensor) -> Tensor: ...

    @abstractmethod
    def transform_noise(self, noise: Tensor) -> Tensor:
        """Map standard normal vectors (count, size) to vectors with covariance H^-1, as (fits, count, size)."""

    @property
    @abstractmethod
    def max_eigenvalue(self) -> Tensor:
        """An upper bound on the eigenvalues of H relative to diag(`diagonal`): (fits, 1)."""

    def compute_approximate_step(
        self, gradient: Params, params: Params, penalty: Penalty, rate: Tensor | float
    ) -> Params:
        """Approximate the step with fixed work and no device synchronization. The result is 0 only at the optimum."""
        if penalty.is_smooth:
            return params.unflatten(self.solve(gradient.flatten()) * -rate)
        return self._run_fista(gradient, params, penalty, rate, APPROXIMATE_STEP_ITERATIONS)

    def compute_step(self, gradient: Params, params: Params, penalty: Penalty) -> Params:
        """Return the step at rate 1, as accurately as this approximation allows."""
        return self.compute_approximate_step(gradient, params, penalty, 1.0)

    def compute_null_space_step(self, gradient: Params) -> Params | None:
        """Return a descent step within the Hessian's null space, if any, which `compute_step` does not move in."""
        return None

    def predict_decrease(self, gradient: Params, params: Params, penalty: Penalty, step: Params) -> Tensor:
        """Return the decrease of J that the quadratic model predicts for `step`: (fits,), non-negative."""
        vectors = step.flatten()
        change = torch.linalg.vecdot(vectors, gradient.flatten() + self.multiply(vectors) / 2)
        if not penalty.is_smooth:
            change = change + penalty.compute_l1_change(params.coef, step.coef)
        return -change.clamp(max=0)

    def _run_fista(
        self,
        gradient: Params,
        params: Params,
        penalty: Penalty,
        rate: Tensor | float,
        max_iterations: int,
        tolerance: Tensor | None = None,
    ) -> Params:
        diagonal = self.max_eigenvalue * self.diagonal
        step, _ = solve_proximal_step(
            self.multiply, gradient.flatten() * rate, diagonal, penalty, params.coef, rate, max_iterations, tolerance
        )
        return params.unflatten(step)


@dataclass(frozen=True)
class DenseCurvature(Curvature):
    """H = matrix + diag(ridge), with H^-1 = basis diag(1 / eigenvalues) basis'."""

    matrix: Tensor  # (fits, size, size)
    ridge: Tensor  # (fits, size)
    basis: Tensor  # (fits, size, size)
    eigenvalues: Tensor  # (fits, size)
    null_mask: Tensor  # marks the columns of `basis` that span the Hessian's null space
    diagonal: Tensor
    eigenvalue_bound: Tensor
    is_singular: bool

    @classmethod
    def from_hessian(cls, hessian: Tensor, penalty: Penalty, free_mask: Params) -> "DenseCurvature":
        """`hessian` (fits or 1, size, size) is that of the loss alone. `free_mask` is 0 for fixed parameters."""
        free = free_mask.flatten()
        ridge = pad(penalty.ridge, (0, free.shape[1] - penalty.ridge.shape[1]))
        shares_hessian = len(hessian) < len(ridge)
        base_ridge = ridge.amin(0, keepdim=True) if shares_hessian else ridge
        hessian = hessian.nan_to_num(0, 0, 0) * free * free.T
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        max_diagonal = diagonal.amax(1, keepdim=True)
        max_diagonal = torch.where(max_diagonal > 0, max_diagonal, 1.0)
        hessian = hessian + torch.diag_embed(max_diagonal * (1 - free))  # keeps fixed parameters out of the null space
        diagonal = torch.where(diagonal > 0, diagonal, max_diagonal)

        scales = (diagonal + base_ridge).sqrt()[:, :, None]
        eigenvalues, eigenvectors = torch.linalg.eigh((hessian + torch.diag_embed(base_ridge)) / scales.mT / scales)
        bound = eigenvalues[:, -1:].clamp(min=1)
        null_mask = eigenvalues < HESSIAN_EIGENVALUE_RTOL * bound
        is_singular = bool(null_mask.any())
        # Rounding errors must not move the coefficients within the null space, but an L1 penalty must be able to.
        added_curvature = null_mask * bound * (1 if penalty.is_smooth else NULL_SPACE_CURVATURE)
        scaled_vectors = eigenvectors * scales
        matrix = hessian + (scaled_vectors * added_curvature[:, None]) @ scaled_vectors.mT if is_singular else hessian
        basis = eigenvectors / scales * free.T
        eigenvalues = eigenvalues.abs() + added_curvature
        if shares_hessian:
            basis, eigenvalues = _diagonalize_with_ridges(basis / eigenvalues.sqrt()[:, None], ridge - base_ridge)
        if shares_hessian or not penalty.is_smooth:
            null_mask = torch.zeros_like(null_mask)
        return cls(matrix, ridge, basis, eigenvalues, null_mask, diagonal + ridge, bound, is_singular)

    @property
    def max_eigenvalue(self) -> Tensor:
        return self.eigenvalue_bound

    def multiply(self, vectors: Tensor) -> Tensor:
        return _multiply_rows(vectors, self.matrix) + self.ridge * vectors

    def solve(self, vectors: Tensor) -> Tensor:
        return _multiply_rows(_multiply_rows(vectors, self.basis) / self.eigenvalues, self.basis.mT)

    def transform_noise(self, noise: Tensor) -> Tensor:
        """The null space gets a very large variance, so that a row with a component in it has a high leverage."""
        eigenvalues = torch.where(self.null_mask, HESSIAN_EIGENVALUE_RTOL, self.eigenvalues)
        eigenvalues = eigenvalues.amin(0, keepdim=True) if len(self.basis) == 1 else eigenvalues
        return (noise / eigenvalues.sqrt()[:, None]) @ self.basis.mT

    def compute_step(self, gradient: Params, params: Params, penalty: Penalty) -> Params:
        if penalty.is_smooth:
            return super().compute_step(gradient, params, penalty)
        if not penalty.supports_coordinate_descent:
            tolerance = EXACT_STEP_RTOL * (gradient.flatten().square() / self.diagonal).sum(1)
            return self._run_fista(gradient, params, penalty, 1.0, EXACT_STEP_ITERATIONS, tolerance)
        from torchreg.linalg.lasso_kernel import solve_lasso_steps

        padding = (0, self.ridge.shape[1] - params.coef.shape[1])
        factors = np.pad(np.atleast_2d(penalty.penalty_factor), [(0, 0), padding])
        l1_term = penalty.l1, factors, np.pad(penalty.positive_mask, padding)
        steps = solve_lasso_steps(self.matrix, self.ridge, gradient.flatten(), params.flatten(), *l1_term)
        return params.unflatten(steps)

    def compute_null_space_step(self, gradient: Params) -> Params | None:
        if not self.is_singular:
            return None
        slopes = _multiply_rows(gradient.flatten(), self.basis) * self.null_mask
        coordinates = slopes / (-NULL_SPACE_CURVATURE * self.eigenvalue_bound)
        return gradient.unflatten(_multiply_rows(coordinates, self.basis.mT))


@dataclass(frozen=True)
class LowRankCurvature(Curvature):
    """H = S (I + V diag(eigenvalues - 1) V') S, where S = diag(sqrt(diagonal)) and V is `basis` padded with zeros."""

    diagonal: Tensor
    basis: Tensor  # (leading parameters, rank), orthonormal. With rank 0, H is diagonal
    eigenvalues: Tensor  # (fits, rank)

    @classmethod
    def from_diagonal(cls, diagonal: Tensor) -> "LowRankCurvature":
        return cls(diagonal, diagonal.new_zeros((0, 0)), diagonal.new_zeros((1, 0)))

    @cached_property
    def max_eigenvalue(self) -> Tensor:
        return pad(self.eigenvalues, (0, 1), value=1.0).amax(1, keepdim=True)

    def multiply(self, vectors: Tensor) -> Tensor:
        return self._apply_power(vectors * self._scales, 1) * self._scales

    def solve(self, vectors: Tensor) -> Tensor:
        return self._apply_power(vectors / self._scales, -1) / self._scales

    def transform_noise(self, noise: Tensor) -> Tensor:
        noise_by_fit = noise[:, None].expand(-1, len(self.diagonal), -1)
        return (self._apply_power(noise_by_fit, -0.5) / self._scales).transpose(0, 1)

    def compute_approximate_step(
        self, gradient: Params, params: Params, penalty: Penalty, rate: Tensor | float
    ) -> Params:
        if penalty.is_smooth or self.basis.numel():
            return super().compute_approximate_step(gradient, params, penalty, rate)
        return self._run_fista(gradient, params, penalty, rate, 1)  # one iteration is exact for a diagonal H

    @cached_property
    def _scales(self) -> Tensor:
        return self.diagonal.sqrt()

    def _apply_power(self, vectors: Tensor, exponent: float) -> Tensor:
        """Multiply `vectors` (..., size) by (S^-1 H S^-1) ** exponent."""
        if not self.basis.numel():
            return vectors
        leading_count = len(self.basis)
        change = ((vectors[..., :leading_count] @ self.basis) * (self.eigenvalues**exponent - 1)) @ self.basis.T
        return vectors + pad(change, (0, vectors.shape[-1] - leading_count))


def solve_proximal_step(
    multiply: Operator,
    gradient: Tensor,
    diagonal: Tensor,
    penalty: Penalty,
    coef: Tensor,
    l1_multiplier: Tensor | float,
    max_iterations: int,
    tolerance: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Call `solve_fista` with h(step) = l1_multiplier * penalty.l1_term(coef + step), on flattened `Params`.

    `multiply` applies H, and `coef` is (fits, terms). Return the step and H times the step, both (fits, size).
    """
    term_count = coef.shape[1]

    def make_prox(step_sizes: Tensor) -> Operator:
        coef_step_sizes = (l1_multiplier * step_sizes)[:, :term_count]

        def apply_prox(steps: Tensor) -> Tensor:
            coef_steps = steps[:, :term_count]
            coef_steps.copy_(penalty.prox(coef + coef_steps, coef_step_sizes) - coef)
            return steps

        return apply_prox

    diagonal = diagonal if penalty.is_separable else diagonal.amax(1, keepdim=True)
    return solve_fista(multiply, gradient, diagonal, make_prox, max_iterations, tolerance)


def _diagonalize_with_ridges(inverse_root: Tensor, ridges: Tensor) -> tuple[Tensor, Tensor]:
    """Return a shared basis and each fit's eigenvalues for H + diag(ridges[fit]), where the rows of `ridges` are
    proportional and H^-1 = inverse_root inverse_root'.
    """
    max_ridge = ridges.amax(0)
    ridge_eigenvalues, rotation = torch.linalg.eigh(inverse_root.mT @ (max_ridge[:, None] * inverse_root))
    fractions = (ridges.sum(1, keepdim=True) / max_ridge.sum()).nan_to_num(0)
    return inverse_root @ rotation, 1 + fractions * ridge_eigenvalues.clamp(min=0)


def _multiply_rows(vectors: Tensor, matrices: Tensor) -> Tensor:
    """Return vectors[i] @ matrices[i] for each fit i. A single matrix applies to all fits."""
    return vectors @ matrices[0] if len(matrices) == 1 else (vectors[:, None] @ matrices)[:, 0]
