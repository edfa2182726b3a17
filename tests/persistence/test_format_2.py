"""Format 2 is pinned by files in tests/runs that release 0.2.0 wrote from tests/runs/houses.csv."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

import torchreg

RUNS = Path(__file__).parents[1] / "runs"
HOUSES = RUNS / "houses.csv"
MODULE = RUNS / "format_2_module"


def read_json(path):
    return json.loads(path.read_bytes())


def test_run_with_many_targets_loads():
    run_directory = RUNS / "format_2_many_targets"
    expected = read_json(run_directory / "expected.json")
    loaded = torchreg.load(run_directory)
    for result in (loaded, torchreg.load(loaded.save("copy"))):
        assert result.to_dict() | {"run": None} == read_json(run_directory / "result.json") | {"run": None}
        assert result.predict(expected["data"], interval=0.8) == approx(np.array(expected["predictions"]), rel=1e-12)
        assert result.coef == approx(np.array(expected["coef"]), rel=1e-12)
        assert result.l2 == approx(expected["l2"])
        for name, expected_errors in expected["std_errors"].items():
            actual_errors = [row["std_error"] for row in result[name].to_dict()["inference"]["terms"].values()]
            assert actual_errors == approx(expected_errors, rel=1e-10)


@pytest.mark.parametrize("schedule", ["auto", "bold-driver"])
def test_interrupted_run_resumes_to_the_uninterrupted_weights(schedule):
    run_directory = shutil.copytree(RUNS / f"format_2_interrupted_{schedule.replace('-', '_')}", Path("run"))
    shutil.copy(HOUSES, "houses.csv")
    expected = read_json(run_directory / "expected.json")
    result = torchreg.fit(resume=run_directory, report=False, quiet=True)
    history = result.to_dict()["solutions"]["sgd"]["history"]
    assert [epoch["lr"] for epoch in history] == approx(expected["lr"], rel=1e-9)
    assert result.model.weight.tolist() == approx(expected["weight"], rel=1e-9)


def test_lightning_checkpoint_loads():
    expected = read_json(MODULE / "expected.json")
    module = torchreg.RegressionModule.load_from_checkpoint(MODULE / "lightning.ckpt")
    x = torch.tensor(np.array(expected["x"], float))
    assert module(x, torch.tensor(expected["codes"])).tolist() == approx(expected["lightning_predictions"], rel=1e-12)
    checkpoint = torch.load(MODULE / "lightning.ckpt", weights_only=True)
    assert dict(module.hparams) == checkpoint["hyper_parameters"]
    assert module.state_dict().keys() == checkpoint["state_dict"].keys()


def test_state_dict_loads():
    expected = read_json(MODULE / "expected.json")
    state_dict = torch.load(MODULE / "state_dict.pt", weights_only=True)
    model = torchreg.fit(HOUSES, formula=expected["formula"], solver="exact", quiet=True).model
    assert model.state_dict().keys() >= state_dict.keys()
    for tensor in model.state_dict().values():
        tensor.zero_()
    model.load_state_dict(state_dict)
    x = torch.tensor(np.array(expected["x"], float))
    assert model(x, torch.tensor(expected["codes"])).tolist() == approx(expected["predictions"], rel=1e-12)
