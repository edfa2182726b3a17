"""A cubic B-spline basis."""

import numpy as np
import torch
from torch import Tensor, nn

DEGREE = 3


class BSpline(nn.Module):
    """Maps (rows,) to (rows, df): all basis functions but the first, extended linearly beyond the boundary knots."""

    knots: Tensor

    def __init__(self, df: int) -> None:
        super().__init__()
        self.df = df
        self.register_buffer("knots", torch.zeros(df + DEGREE + 2, dtype=torch.float64))

    def fit_knots(self, values: np.ndarray) -> None:
        """Put the boundary knots at the extremes of `values`, and the interior knots at evenly spaced quantiles."""
        quantiles = np.quantile(values, np.linspace(0, 1, self.df - DEGREE + 2))
        self.knots.copy_(torch.from_numpy(np.pad(quantiles, DEGREE, "edge")))

    def forward(self, x: Tensor) -> Tensor:
        """Evaluate all basis functions at once by the Cox-de Boor recursion."""
        knots = self.knots.double()
        clamped = x[:, None].maximum(knots[:1]).minimum(knots[-1:])
        starts, ends = knots[:-1], knots[1:]
        is_last = ends == knots[-1:]  # the last interval is closed
        basis = ((starts <= clamped) & ((clamped < ends) | is_last) & (starts < ends)).double()
        for degree in range(1, DEGREE + 1):
            starts, ends = knots[:-degree], knots[degree:]
            normalized = basis / (ends - starts).masked_fill(starts == ends, 1)
            basis = ((clamped - starts) * normalized)[:, :-1] + ((ends - clamped) * normalized)[:, 1:]
        slope = DEGREE * (normalized[:, :-1] - normalized[:, 1:])
        return (basis + slope * (x[:, None] - clamped))[:, 1:]
