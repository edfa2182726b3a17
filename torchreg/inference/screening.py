"""The screening table of a lasso fit: for each term, the L1 penalty at which it enters, and its univariate F test."""

from typing import NamedTuple

import numpy as np

from torchreg.inference.estimates import compute_f_p_value
from torchreg.model.params import Params
from torchreg.objective.objective import Objective
from torchreg.selection.cross_validation import make_l1_grid
from torchreg.solvers.lasso.coordinate_descent import CoordinateDescentSolver
from torchreg.solvers.normal_equations import build_normal_equations


class ScreeningTable(NamedTuple):
    """Each column has one element per term."""

    lasso_weight: np.ndarray  # the coefficient that the penalty acts on
    enters_at: np.ndarray  # the largest l1 at which it is non-zero, or NaN for an unpenalized term
    f: np.ndarray  # of the regression of the target on this term alone
    p: np.ndarray
    variance: np.ndarray


def compute_screening_table(
    objective: Objective, params: Params, complete: Objective, row_count: int
) -> ScreeningTable:
    """`params` is the fit of one target. The F tests use `complete`, the objective on `row_count` complete rows."""
    solver, penalty = CoordinateDescentSolver(objective), objective.penalty
    l1s = make_l1_grid(solver, grid_size=max(30, min(1000, 20_000 // objective.terms.term_count)), min_l1_ratio=1e-6)
    is_active = next(solver.compute_path(l1s, penalty.l2.repeat(len(l1s)))).coef.numpy(force=True) != 0
    entry_l1s = np.where(is_active.any(axis=0), l1s[is_active.argmax(axis=0)], 0.0)
    equations, df = build_normal_equations(complete), row_count - 1 - objective.intercept
    r2 = (equations.xy[0] ** 2 / equations.yy).where(equations.xx.diagonal() > 0, np.nan)
    f = (r2 / (1 - r2).clamp(min=0) * df).numpy(force=True)
    return ScreeningTable(
        lasso_weight=params.coef[0].numpy(force=True) * objective.coef_units + 0.0,  # adding 0 turns -0.0 into 0.0
        enters_at=np.where(penalty.penalty_factor > 0, entry_l1s, np.nan),
        f=f,
        p=np.array(compute_f_p_value(1, df, f)),
        variance=objective.moments.x_variance.numpy(force=True),
    )
