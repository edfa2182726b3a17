"""PSD factorizations against NumPy's pseudo-inverse."""

import numpy as np
import pytest
import torch
from pytest import approx

from torchreg.linalg.factorization import decompose_psd, factorize_psd


def make_psd_matrix(size, rank):
    root = np.random.default_rng(0).standard_normal((size, rank))
    return torch.tensor(root @ root.T)


@pytest.mark.parametrize(("size", "rank"), [(6, 6), (6, 4), (6, 0), (0, 0)])
def test_factorization_matches_pseudo_inverse(size, rank):
    matrix = make_psd_matrix(size, rank)
    right_hand_sides = np.random.default_rng(1).standard_normal((3, size))
    expected = np.linalg.pinv(matrix.numpy(), 1e-12)
    factorization = factorize_psd(matrix, 1e-12)
    assert factorization.rank == rank
    assert factorization.null_space.shape == (size, size - rank)
    assert (factorization.cholesky_factor is not None) == (0 < rank == size)
    assert (matrix @ factorization.null_space).numpy() == approx(0, abs=1e-12)
    assert (factorization.inverse_root @ factorization.inverse_root.T).numpy() == approx(expected)
    assert factorization.solve(torch.tensor(right_hand_sides)).numpy() == approx(right_hand_sides @ expected)


def test_rank_deficiency_is_detected_when_cholesky_succeeds():
    matrix = torch.tensor([[1, 1], [1, 1 + 1e-15]], dtype=torch.float64)
    assert not torch.linalg.cholesky_ex(matrix).info
    assert factorize_psd(matrix).rank == 1


@pytest.mark.parametrize("rank", [5, 3])
def test_rescaled_factorization_solves_rescaled_system(rank):
    matrix = make_psd_matrix(5, rank)
    scales = torch.logspace(-1, 1, 5, dtype=torch.float64)
    rescaled = matrix * scales * scales[:, None]
    solution = factorize_psd(matrix, 1e-12).rescale(scales).solve(rescaled[:2])
    torch.testing.assert_close(solution @ rescaled, rescaled[:2])


def test_absolute_threshold_discards_a_matrix_of_rounding_errors():
    matrix = 1e-16 * make_psd_matrix(4, 4)
    assert len(decompose_psd(matrix).eigenvalues) == 4
    assert len(decompose_psd(matrix, atol=1e-11).eigenvalues) == 0
