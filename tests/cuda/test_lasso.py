"""Lassos whose products and screening run on the GPU."""

import numpy as np
import pytest
from cuda_cases import assert_gpu_matches_cpu, make_arrays

from torchreg.solvers.lasso.costs import LassoCosts
from torchreg.solvers.lasso.gram_lasso import GramLasso


@pytest.mark.parametrize("max_products", [20, 1000])
def test_batched_lassos_match_coordinate_descent(max_products, monkeypatch):
    x, y = make_arrays(column_count=8, target_count=6)
    x[:, 6], x[:, 7] = 1, x[:, 0] + x[:, 2]  # singular, but each solution is unique
    monkeypatch.setattr(LassoCosts, "prefers_batch", lambda costs, *_, **__: costs.device.type == "cuda")
    monkeypatch.setattr(LassoCosts, "estimate_product", lambda _, fit_count: fit_count)
    monkeypatch.setattr(LassoCosts, "estimate_coordinate_descent", lambda _, sizes: max_products * sizes.size)
    host_targets, solve_path = [], GramLasso._solve_path
    monkeypatch.setattr(GramLasso, "_solve_path", lambda *args: host_targets.append(args[3]) or solve_path(*args))
    options = {"l1": 0.1, "positive": ["x1"], "unpenalized": ["x0"]}
    on_gpu, on_cpu = assert_gpu_matches_cpu(x, y, rel=1e-9, **options)
    assert ((on_gpu.coef == 0) == (np.abs(on_cpu.coef) < 1e-13)).all()
    assert (len(host_targets) > 6) == (max_products == 20)  # the CPU's fit accounts for 6


def test_working_set_screens_with_sign_constraints_and_unpenalized_terms():
    x, y = make_arrays(row_count=40, column_count=1100)
    assert_gpu_matches_cpu(x, y, l1=0.8, l2=0.01, positive=["x1", "x2"], unpenalized=["x900"])
