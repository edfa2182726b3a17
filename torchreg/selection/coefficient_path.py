"""The coefficients along a searched penalty, for the report's plot."""

from collections.abc import Iterable

import numpy as np

from torchreg.io.schema import Schema
from torchreg.model.params import Params
from torchreg.objective.objective import Objective
from torchreg.selection.cross_validation import CVResult
from torchreg.selection.result import CoefficientPath
from torchreg.solvers.plan import SolverPlan

MAX_PATH_TERMS = 200


def compute_coefficient_path(
    objective: Objective, plan: SolverPlan, result: CVResult, schema: Schema
) -> CoefficientPath | None:
    """Follow the L1 grid of `result`, or else its L2 grid, with the other penalty at its value in `objective`.

    Returns None if neither penalty was searched.
    """
    if len(result.l1s) == len(result.l2s) == 1:
        return None
    penalty_name, grid = ("l1", result.l1s) if len(result.l1s) > 1 else ("l2", result.l2s)
    strengths = {"l1": objective.penalty.l1, "l2": objective.penalty.l2}
    solver = plan.create_solver(objective.with_strength(result.l1s[0], result.l2s[0]))
    if solver.stops_early:  # the penalties below the selected one are the most expensive, and the least useful
        grid = grid[: max(2, np.count_nonzero(grid >= strengths[penalty_name]))]
    strengths[penalty_name] = grid
    l1s, l2s = map(np.array, np.broadcast_arrays(strengths["l1"], strengths["l2"]))
    term_indices, coef = _collect_first_active_terms(solver.compute_path(l1s, l2s))
    names = objective.terms.get_names(schema.numeric_names, schema.levels)
    columns = (coef * objective.coef_units[term_indices]).T
    weights = {names[index]: column for index, column in zip(term_indices, columns, strict=True)}
    return CoefficientPath(penalty_name, grid, weights)


def _collect_first_active_terms(path: Iterable[Params]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted indices of the first MAX_PATH_TERMS terms to become nonzero, and their (fits, terms) values."""
    term_indices = np.empty(0, int)
    batches = []
    for params in path:
        coef = params.coef.numpy(force=True)
        magnitudes = np.abs(coef)
        entering = np.setdiff1d(np.flatnonzero(magnitudes.any(axis=0)), term_indices)
        order = np.lexsort((-magnitudes[-1, entering], (magnitudes[:, entering] > 0).argmax(axis=0)))
        term_indices = np.append(term_indices, entering[order])[:MAX_PATH_TERMS]
        batches.append(coef[:, term_indices])
    padded = np.vstack([np.pad(batch, ((0, 0), (0, len(term_indices) - batch.shape[1]))) for batch in batches])
    return np.sort(term_indices), padded[:, np.argsort(term_indices)]
