from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit, get_saved_solution

import torchreg


@pytest.mark.parametrize("has_saved_hessian", [False, True])
def test_run_with_demeaned_steps_resumes_exactly(monkeypatch, has_saved_hessian):
    """An earlier release saved a dense Hessian for such a run. It must not become the preconditioner."""
    monkeypatch.setattr("torchreg.solvers.fixed_effects.newton.MIN_DEMEANED_NEWTON_LEVELS", 10)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.standard_normal(200), "level": np.arange(200) % 20})
    frame["y"] = 2 * frame.x + np.cos(frame.level) + rng.standard_t(2, 200)
    options = {"formula": "y ~ x | level", "loss": "mae", "solver": "sgd", "report": False}
    uninterrupted = fit(frame, epochs=3, **options)
    run_directory = Path(fit(frame, epochs=1, log_dir="logs", **options).to_dict()["run"])
    if has_saved_hessian:
        checkpoint = torch.load(run_directory / "checkpoint.pt")
        checkpoint["state"]["convergence"]["hessian"] = torch.eye(22, dtype=torch.float64)[None]
        torch.save(checkpoint, run_directory / "checkpoint.pt")
    resumed = torchreg.fit(frame, resume=run_directory, epochs=3)
    assert get_saved_solution(resumed)["history"] == get_saved_solution(uninterrupted)["history"]
    assert resumed.coefficients == uninterrupted.coefficients
