"""Penalties on the coefficients. To add one, subclass `Penalty`.

`coef`, `gradient` and steps of the coefficients are (fits, terms). Penalty values are (fits,).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchreg.data.blocks import TargetIndex
from torchreg.runtime.devices import CPU
from torchreg.runtime.transfer import copy_to_device


@dataclass(frozen=True, eq=False)
class Penalty(ABC):
    """l1 * (a norm of f * w) + l2 * sum (f * w)^2, where f is `penalty_factor` and w the standardized coefficients.

    Solvers differentiate the L2 term. They apply the L1 term through `prox`, so that it gives exact zeros.
    """

    is_separable: ClassVar[bool] = False  # whether `prox` accepts a different step size for each term
    # Whether the L1 term is l1 * sum |f * w| with w >= 0 on `positive_mask`, which the lasso kernels minimize.
    supports_coordinate_descent: ClassVar[bool] = False

    l1: np.ndarray  # (fits,), or (1,) for all fits
    l2: np.ndarray
    # (terms,): 0 leaves a term unpenalized, and 1 / scale penalizes its raw coefficient. SGD also takes (fits, terms).
    penalty_factor: np.ndarray
    device: torch.device = CPU

    @abstractmethod
    def l1_term(self, coef: Tensor) -> Tensor: ...

    @abstractmethod
    def prox(self, coef: Tensor, step: Tensor) -> Tensor:
        """Return argmin over w of l1_term(w) + |w - coef|^2 / (2 * step), for step sizes of shape (fits, 1)."""

    @abstractmethod
    def violation(self, coef: Tensor, gradient: Tensor) -> Tensor:
        """Return `gradient` plus the subgradient of the L1 term that minimizes the norm. It is 0 at the optimum."""

    @abstractmethod
    def alpha_max(self, gradient: Tensor) -> Tensor:
        """Return the smallest l1 at which zero is optimal for all penalized coefficients, given `gradient` there."""

    def l2_term(self, coef: Tensor) -> Tensor:
        return (self.ridge * coef.square()).sum(1) / 2

    def value(self, coef: Tensor) -> Tensor:
        return self.l2_term(coef) if self.is_smooth else self.l1_term(coef) + self.l2_term(coef)

    def compute_l1_change(self, coef: Tensor, step: Tensor) -> Tensor:
        return self.l1_term(coef + step) - self.l1_term(coef)

    @cached_property
    def ridge(self) -> Tensor:
        """The diagonal of the L2 term's Hessian: (fits or 1, terms)."""
        return self._to_tensor(2 * self.l2[:, None]) * self._to_tensor(self.penalty_factor**2)

    @property
    def positive_mask(self) -> np.ndarray:
        """Marks the terms whose coefficients are constrained to be non-negative."""
        return np.zeros(self.penalty_factor.shape[-1], bool)

    @cached_property
    def is_smooth(self) -> bool:
        """Whether there is neither an L1 term nor a constraint."""
        return not self.l1.any()

    @cached_property
    def is_zero(self) -> bool:
        return self.is_smooth and not self.l2.any()

    def with_strength(self, l1: ArrayLike, l2: ArrayLike) -> Self:
        return replace(self, l1=np.array(l1, float, ndmin=1), l2=np.array(l2, float, ndmin=1))

    def select_fits(self, fits: TargetIndex) -> Self:
        return self.with_strength(*(values if len(values) == 1 else values[fits] for values in (self.l1, self.l2)))

    def select_terms(self, term_indices: np.ndarray) -> Self:
        return replace(self, penalty_factor=self.penalty_factor[term_indices])

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return copy_to_device(torch.from_numpy(array), self.device)


class ElasticNet(Penalty):
    """l1 * sum |f * w| + l2 * sum (f * w)^2"""

    is_separable = True
    supports_coordinate_descent = True

    def l1_term(self, coef: Tensor) -> Tensor:
        return (self._right_slopes * coef.abs()).sum(1)

    def prox(self, coef: Tensor, step: Tensor) -> Tensor:
        return coef - coef.clamp(step * self._left_slopes, step * self._right_slopes)

    def violation(self, coef: Tensor, gradient: Tensor) -> Tensor:
        subgradient_at_zero = (-gradient).clamp(self._left_slopes, self._right_slopes)
        return gradient + torch.where(coef == 0, subgradient_at_zero, self._right_slopes * coef.sign())

    def alpha_max(self, gradient: Tensor) -> Tensor:
        factor = self._to_tensor(self.penalty_factor)
        kkt_scores = torch.where(self._to_tensor(self.positive_mask), -gradient, gradient.abs())
        return torch.where(factor > 0, kkt_scores / factor, 0).amax(1).clamp(min=0)

    def compute_l1_change(self, coef: Tensor, step: Tensor) -> Tensor:
        """Return l1_term(coef + step) - l1_term(coef), without cancellation for coefficients that keep their sign."""
        updated = coef + step
        magnitude_change = torch.where(updated * coef > 0, coef.sign() * step, updated.abs() - coef.abs())
        return (self._right_slopes * magnitude_change).sum(1)

    @cached_property
    def _right_slopes(self) -> Tensor:
        """The L1 term's derivatives for positive coefficients."""
        return self._to_tensor(self.l1[:, None]) * self._to_tensor(self.penalty_factor)

    @cached_property
    def _left_slopes(self) -> Tensor:
        """The L1 term's derivatives for negative coefficients, or -inf on `positive_mask`: (fits or 1, terms)."""
        return (-self._right_slopes).masked_fill(self._to_tensor(self.positive_mask), -torch.inf)


@dataclass(frozen=True, eq=False)
class NonNegative(ElasticNet):
    """The elastic net with the constraint w >= 0 on the terms that the mask `positive` selects."""

    positive: np.ndarray = field(kw_only=True)

    @property
    def positive_mask(self) -> np.ndarray:
        return self.positive

    @cached_property
    def is_smooth(self) -> bool:
        return False

    def select_terms(self, term_indices: np.ndarray) -> Self:
        return replace(super().select_terms(term_indices), positive=self.positive[term_indices])
