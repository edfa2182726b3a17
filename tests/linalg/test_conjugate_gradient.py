"""Batched conjugate gradients against direct solves."""

import numpy as np
import torch

from torchreg.linalg.conjugate_gradient import solve_cg, wrap_column_operator

ROOT = torch.tensor(np.random.default_rng(0).standard_normal((30, 6)))
MATRIX = ROOT.T @ ROOT


def solve_in_fixed_steps(right_hand_sides):
    return solve_cg(lambda rows: rows @ MATRIX, right_hand_sides, torch.clone, range(32), min_curvature=1e-30).solution


def test_fixed_iterations_beyond_convergence_give_exact_solution_and_gradient():
    right_hand_sides = ROOT[:3].clone().requires_grad_()
    solution = solve_in_fixed_steps(right_hand_sides)
    torch.testing.assert_close(solution, ROOT[:3] @ MATRIX.inverse())
    (gradient,) = torch.autograd.grad(solution.sum(), right_hand_sides)
    torch.testing.assert_close(gradient, MATRIX.inverse().sum(0).expand(3, -1))


def test_zero_right_hand_side_gives_zero_solution():
    assert not solve_in_fixed_steps(torch.zeros_like(ROOT[:1])).any()


def test_column_operator_skips_converged_systems():
    column_counts = []

    def multiply_columns(columns):
        column_counts.append(columns.shape[1])
        return MATRIX.numpy() @ columns

    right_hand_sides = torch.stack([torch.linalg.eigh(MATRIX).eigenvectors[:, 0], ROOT[0]])
    solution, residual = solve_cg(
        wrap_column_operator(multiply_columns),
        right_hand_sides,
        torch.clone,
        range(100),
        find_unconverged=lambda residual, _: residual.norm(dim=1) > 1e-10,
    )
    assert column_counts == [2, 1, 1, 1, 1, 1]
    torch.testing.assert_close(solution @ MATRIX, right_hand_sides)
    torch.testing.assert_close(residual, right_hand_sides - solution @ MATRIX)
