"""The estimated microseconds of the two lasso methods, from sizes alone, so that the choice is repeatable.

The CPU's constants were measured on one core. The GPU's are an H100's nominal rates.
"""

from typing import NamedTuple

import numpy as np
import torch

from torchreg.linalg.products import has_slow_float64

MIN_SPEEDUP = 1.5  # that a batch must promise
CPU_SETUP_WEIGHT = 3  # bounds the loss if the eigenvalues then rule out a batch
SLOW_FLOAT64_FACTOR = 50


class LassoCosts(NamedTuple):
    term_count: int
    device: torch.device

    @property
    def batch_elements(self) -> int:
        """The number of fits times terms that are solved together. On a CPU, their arrays stay in the cache."""
        return 2**22 if self.device.type == "cuda" else max(2**14, 128 * self.term_count)

    def prefers_batch(self, support_sizes: np.ndarray, condition: float = 1.0, is_factorized: bool = False) -> bool:
        """`support_sizes` is (pairs, targets), and `condition` is the condition number of the Gram matrix."""
        size = self.term_count
        if support_sizes.size == 1 or not size or (support_sizes.shape[1] == 1 and self.device.type != "cuda"):
            return False
        product_count = 50 * min(max(condition, 1), 1e4) ** 0.25
        cost = MIN_SPEEDUP * product_count * self.estimate_product(support_sizes.size)
        if not is_factorized:
            is_gpu = self.device.type == "cuda"
            cost += 2000 + 12 * size + 2e-6 * size**3 if is_gpu else CPU_SETUP_WEIGHT * (300 + 3e-4 * size**3)
        return cost < self.estimate_coordinate_descent(support_sizes)

    def estimate_coordinate_descent(self, support_sizes: np.ndarray) -> float:
        """The sum of a call and a Cholesky factor for each target, and sweeps for each penalty and warm start."""
        sweep_cost = 1.5e-3 * self.term_count * (5 if len(support_sizes) == 1 else 1)
        return float(
            (100 + 0.3 * self.term_count + 7e-5 * support_sizes.max(0) ** 3.0).sum() + sweep_cost * support_sizes.sum()
        )

    def estimate_product(self, fit_count: int) -> float:
        """One product of `fit_count` fits with the Gram matrix, and the elementwise operations of its step."""
        size = self.term_count
        if self.device.type != "cuda":
            return 20 + fit_count * (6e-5 * size**2 + 0.013 * size)
        product_cost = 4e-8 * size**2 * (SLOW_FLOAT64_FACTOR if has_slow_float64(self.device) else 1)
        return 120 + 3e-6 * size**2 + fit_count * (product_cost + 1e-4 * size)
