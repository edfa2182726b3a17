"""The lasso with absorbed categories: the Gram lasso on the demeaned columns."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor

from torchreg.linalg.factorization import DEMEANED_SINGULAR_VALUE_ATOL
from torchreg.model.params import Params
from torchreg.objective.objective import Objective
from torchreg.solvers.base import SolverResult
from torchreg.solvers.fixed_effects.reduction import to_centered_params
from torchreg.solvers.fixed_effects.schur_complement import SchurComplement
from torchreg.solvers.lasso.gram_lasso import GramLasso, build_lasso_solution


class DemeanedLasso(SchurComplement):
    """Requires squared error, an elastic net, and that every demeaned category is absorbed."""

    grid_size = 100

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        reduction, ordinary = self._unpenalized_reduction, self._plan.ordinary_indices
        scales = objective.scaler.scale.numpy(force=True)[ordinary]
        # The levels explain the constant, which is the last column, and possibly other columns.
        indices = np.flatnonzero(reduction.products.diagonal()[:-1] / scales**2 > DEMEANED_SINGULAR_VALUE_ATOL**2)
        self._reduction = reduction.select_columns(indices, scales[indices])
        equations, penalty = self._reduction.to_equations(), objective.penalty.select_terms(ordinary[indices])
        self._lasso = GramLasso(equations.xx, equations.xy, equations.yy, penalty)

    def solve(self) -> SolverResult:
        objective = self.objective
        coef, duality_gaps = self._lasso.solve(*objective.strengths)
        params = self._back_substitute(coef)
        mse = objective.compute_mean_loss(params, objective.rows)
        result = build_lasso_solution(objective, params, mse, duality_gaps)
        converged = result.converged & self._reduction.converged
        return replace(result, converged=converged, fit_least_squares=self.fit_least_squares)

    def compute_path(self, l1s: np.ndarray, l2s: np.ndarray) -> Iterator[Params]:
        for coef in self._lasso.iter_path(l1s, l2s):
            yield from map(self._back_substitute, coef.split(self._path_batch_size))

    def _back_substitute(self, coef: Tensor) -> Params:
        predictions = self._reduction.back_substitute(coef.numpy())
        return to_centered_params(predictions, self.objective, ~self.objective.terms.absorbed_mask)
