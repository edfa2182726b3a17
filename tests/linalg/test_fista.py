"""FISTA against SciPy's non-negative least squares."""

import numpy as np
import pytest
import torch
from scipy import optimize

from torchreg.linalg.fista import solve_fista


@pytest.mark.parametrize("is_adaptive", [False, True])
def test_projected_fista_matches_nnls(is_adaptive):
    random = np.random.default_rng(0)
    x, y = random.standard_normal((30, 6)), random.standard_normal((2, 30))
    gram = torch.tensor(x.T @ x)
    # With backtracking, step sizes that start far too long must still converge.
    diagonal = torch.full_like(gram[:1], 1e-3 if is_adaptive else float(gram.trace()))
    tolerance = gram.new_full((2,), 1e-22) if is_adaptive else None
    solution, product = solve_fista(
        lambda rows: rows @ gram, torch.tensor(-y @ x), diagonal, lambda _: torch.relu, 1000, tolerance
    )
    torch.testing.assert_close(solution, torch.tensor(np.array([optimize.nnls(x, target)[0] for target in y])))
    torch.testing.assert_close(product, solution @ gram)
