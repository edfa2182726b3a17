"""Penalties against SciPy, and a custom penalty that needs no change to any solver."""

import numpy as np
import pytest
import torch
from helpers import make_linear_data, standardize_columns
from objective.problems import draw_normal, make_objective, make_penalty, minimize_objective
from pytest import approx
from scipy import optimize

from torchreg.objective.curvature import DenseCurvature
from torchreg.objective.datafit import Datafit
from torchreg.objective.losses import SquaredError
from torchreg.objective.penalties import ElasticNet, NonNegative, Penalty


class GroupLasso(Penalty):
    """l1 times the sum of the Euclidean norms of each pair of coefficients."""

    def l1_term(self, coef):
        return self.l1.item() * self._compute_norms(coef).sum(1) / 2

    def prox(self, coef, step):
        return coef * (1 - step * self.l1.item() / self._compute_norms(coef)).clamp(min=0).nan_to_num(0)

    def violation(self, coef, gradient):
        norms = self._compute_norms(coef)
        return torch.where(norms > 0, gradient + self.l1.item() * coef / norms, self.prox(gradient, 1.0))

    def alpha_max(self, gradient):
        return self._compute_norms(gradient).amax(1)

    def _compute_norms(self, coef):
        return coef.unflatten(1, (-1, 2)).norm(dim=2).repeat_interleave(2, dim=1)


FACTOR = np.array([1, 0, 2, 0.5, 1, 1])
POSITIVE = np.array([1, 1, 0, 0, 1, 0], bool)
PENALTIES = {
    "elastic net": (make_penalty(ElasticNet, 0.8, 0.1, FACTOR), lambda w: 0.8 * FACTOR @ abs(w)),
    "non-negative": (make_penalty(NonNegative, 0.8, 0.1, FACTOR, positive=POSITIVE), lambda w: 0.8 * FACTOR @ abs(w)),
    "group lasso": (make_penalty(GroupLasso, 0.8), lambda w: 0.8 * np.hypot(w[::2], w[1::2]).sum()),
}


@pytest.mark.parametrize("name", PENALTIES)
def test_prox_matches_numerical_minimum(name):
    penalty, formula = PENALTIES[name]
    start = torch.tensor([[-1.5, -0.2, 0.3, -0.1, 2, -0.9]]).double()
    step = 0.7
    bounds = [(0 if name == "non-negative" and positive else -3, 3) for positive in POSITIVE]

    def compute_cost(w):
        return formula(w) + np.square(w - start[0].numpy()).sum() / (2 * step)

    expected = optimize.minimize(
        compute_cost, np.ones(6), method="Powell", bounds=bounds, options={"xtol": 1e-9, "ftol": 1e-14}
    )
    actual = penalty.prox(start, torch.full((1, 1), step, dtype=torch.float64))
    assert actual[0].numpy() == approx(expected.x, abs=1e-4)
    assert float(penalty.l1_term(actual)) == approx(formula(actual[0].numpy()))
    assert penalty.violation(actual, (actual - start) / step).numpy() == approx(0, abs=1e-12)


@pytest.mark.parametrize("name", PENALTIES)
def test_alpha_max_is_the_smallest_l1_with_all_coefficients_zero(name):
    penalty, gradient = PENALTIES[name][0], draw_normal(1, 6) * torch.tensor(FACTOR > 0)
    max_l1 = float(penalty.alpha_max(gradient))
    above, below = (penalty.with_strength(fraction * max_l1, 0).prox(-gradient, 1.0) for fraction in (1.001, 0.999))
    assert not above.any()
    assert below.any()


def test_approximate_steps_converge_to_exact_proximal_step():
    x, y = make_linear_data(column_count=6, correlation=0.9)
    objective = make_objective(x, y, SquaredError(), penalty := PENALTIES["non-negative"][0])
    evaluation = objective.value_and_grad(objective.fit_null_model(), hessian=Datafit.compute_row_curvatures)
    curvature, params = DenseCurvature.from_hessian(evaluation.hessian, penalty, objective.free_mask), evaluation.params
    for _ in range(30):
        params += curvature.compute_approximate_step(objective.value_and_grad(params).gradient, params, penalty, 1.0)
    exact = evaluation.params + curvature.compute_step(evaluation.gradient, evaluation.params, penalty)
    assert 0 < exact.coef.count_nonzero() < 6
    torch.testing.assert_close(params.flatten(), exact.flatten())


def test_solvers_minimize_custom_group_lasso_penalty(solver):
    x, _ = make_linear_data(column_count=6)
    z = standardize_columns(x)[0]
    y = z @ [2, 0.1, 0, 0, -1, 1] + np.random.default_rng(1).standard_normal(len(x))
    coef, intercept = minimize_objective(make_objective(x, y, SquaredError(), make_penalty(GroupLasso, 0.8)), solver)
    # KKT conditions: a nonzero pair's gradient is -l1 times its unit vector, and a zero pair's has a norm below l1.
    pairs, gradients = coef.reshape(3, 2), (2 * z.T @ (z @ coef + intercept - y) / len(y)).reshape(3, 2)
    assert list(pairs[1]) == [0, 0]
    assert np.linalg.norm(gradients[1]) < 0.8
    assert gradients[::2] == approx(-0.8 * pairs[::2] / np.linalg.norm(pairs[::2], axis=1, keepdims=True), abs=1e-6)
    assert intercept == approx(y.mean())
