"""Containers for the parameters of several fits, and for coefficients in the data's units."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Params:
    """The parameters of several fits at once: one for each target, or for each penalty along a path.

    Gradients and steps have the same type.
    """

    coef: Tensor  # (fits, terms), of the standardized terms
    intercept: Tensor  # (fits, 1)
    link: Tensor  # (fits, link parameters), such as the logistic curve's ceiling

    @classmethod
    def from_linear(cls, coef: Tensor, intercept: Tensor) -> "Params":
        """Return `coef` and `intercept` with no link parameters."""
        return cls(coef, intercept, coef[:, :0])

    @classmethod
    def cat(cls, parts: Sequence["Params"]) -> "Params":
        return parts[0] if len(parts) == 1 else parts[0].map(lambda *fields: torch.cat(fields), *parts[1:])

    def map(self, function: Callable[..., Tensor], *others: "Params") -> "Params":
        """Apply `function` to each field, passing the same field of each of `others` as further arguments."""
        coef = function(self.coef, *(other.coef for other in others))
        intercept = function(self.intercept, *(other.intercept for other in others))
        link = self.link  # usually empty, and then reused
        if link.shape != (*coef.shape[:-1], 0) or link.device != coef.device or link.requires_grad:
            link = function(link, *(other.link for other in others))
        return Params(coef, intercept, link)

    def __len__(self) -> int:
        return self.coef.shape[0]

    def __getitem__(self, index: Any) -> "Params":
        return self.map(lambda field: field[index])

    def __add__(self, other: "Params") -> "Params":
        return self.map(operator.add, other)

    def __sub__(self, other: "Params") -> "Params":
        return self.map(operator.sub, other)

    def __mul__(self, factor: "Params | Tensor | float") -> "Params":
        """Multiply by a scalar, by a (fits,) tensor, or elementwise by other parameters."""
        if isinstance(factor, Params):
            return self.map(operator.mul, factor)
        column = factor[:, None] if isinstance(factor, Tensor) else factor
        return self.map(lambda field: field * column)

    def dot(self, other: "Params") -> Tensor:
        """Return one inner product per fit."""
        return torch.linalg.vecdot(self.flatten(), other.flatten())

    def where(self, mask: Tensor, other: "Params") -> "Params":
        """Take the fits where `mask` (fits,) is true from `self`, and the rest from `other`."""
        return self.map(lambda left, right: torch.where(mask[:, None], left, right), other)

    def to(self, device: torch.device) -> "Params":
        return self if self.coef.device == device else self.map(lambda field: field.to(device))

    def flatten(self) -> Tensor:
        """Return one row per fit: `coef`, `intercept`, `link`. Hessians use the same order."""
        return torch.cat([self.coef, self.intercept, self.link], dim=1)

    def unflatten(self, rows: Tensor) -> "Params":
        """The inverse of `flatten`, with the field sizes of `self`."""
        return Params(*rows.split([self.coef.shape[1], 1, self.link.shape[1]], dim=1))


class Coefficients(NamedTuple):
    """Linear functions of terms that are not standardized, on the host."""

    coef: np.ndarray  # (functions, terms)
    intercept: np.ndarray  # (functions,)

    def take_rows(self, index: Any) -> "Coefficients":
        return Coefficients(self.coef[index], self.intercept[index])

    def to_matrix(self) -> np.ndarray:
        """Return (functions, 1 + terms) with the intercept first, as in a coefficient table."""
        return np.concatenate([self.intercept[:, None], self.coef], axis=1)
