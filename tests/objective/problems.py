"""Helpers that build and minimize an `Objective` directly, without the pipeline."""

import numpy as np
import torch

from torchreg import LinearModel
from torchreg.data.rows import Rows
from torchreg.data.store import RowStore
from torchreg.model.links import IDENTITY
from torchreg.objective.moments import compute_moments
from torchreg.objective.objective import Objective
from torchreg.solvers.prox_newton import ProxNewton
from torchreg.training.config import SGDConfig
from torchreg.training.sgd_solver import SGDSolver


def draw_normal(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape))


def make_penalty(penalty_class, l1=0.0, l2=0.0, factor=(1,) * 6, **fields):
    return penalty_class(np.array([l1]), np.array([l2]), np.array(factor, float), **fields)


def make_objective(x, y, loss, penalty, link=IDENTITY):
    rows, terms = Rows(RowStore(x, None, y, None), len(y)), LinearModel(x.shape[1]).terms
    return Objective(rows, terms, *compute_moments(rows, terms, full=True), loss, penalty, link)


def minimize_objective(objective, solver):
    solution = (
        ProxNewton(objective) if solver == "exact" else SGDSolver(objective, LinearModel(6), SGDConfig())
    ).solve()
    assert solution.converged.all()
    return solution.params.coef[0].numpy(), float(solution.params.intercept)
