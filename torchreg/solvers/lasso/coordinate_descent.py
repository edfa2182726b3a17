"""The lasso, the elastic net and sign constraints, on the full moments, as in glmnet."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from torchreg.linalg.dispatch import to_native, to_tensor
from torchreg.linalg.products import matmul
from torchreg.model.params import Params
from torchreg.objective.objective import Objective
from torchreg.solvers.base import INFINITE_L1, SolverResult
from torchreg.solvers.lasso.gram_lasso import GramLasso, build_lasso_solution
from torchreg.solvers.normal_equations import MomentSolver


class CoordinateDescentSolver(MomentSolver):
    """A path takes many targets, and its `l1s` and `l2s` may be (pairs, targets)."""

    batches_targets = True

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        self._lasso = GramLasso(self.equations.xx, self.equations.xy, self.equations.yy, objective.penalty)

    def solve(self) -> SolverResult:
        coef, duality_gaps = self._lasso.solve(*self.objective.strengths)
        return build_lasso_solution(self.objective, self.to_params(coef), self.compute_mse(coef), duality_gaps)

    def compute_path(self, l1s: np.ndarray, l2s: np.ndarray) -> Iterator[Params]:
        return map(self.to_params, self._lasso.iter_path(l1s, l2s))

    def _compute_null_gradient(self) -> Tensor:
        if self.objective.penalty.penalty_factor.all():
            return to_tensor(-2 * self.equations.xy)
        coef = next(self._lasso.iter_path(np.array([INFINITE_L1]), np.zeros(1)))
        return to_tensor(2 * (matmul(to_native(coef), to_native(self.equations.xx)) - to_native(self.equations.xy)))
