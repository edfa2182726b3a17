"""Runs that earlier releases saved. Each directory's predictions.json holds what that release predicted."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import fit, get_coefficients, get_saved_solution, make_houses
from pytest import approx

import torchreg

RUNS = Path(__file__).parents[1] / "runs"
RUN_NAMES = sorted(path.parent.name for path in RUNS.glob("*/predictions.json"))


@pytest.fixture
def training_file():
    frame = make_houses(120)
    frame.loc[::17, "area"] = np.nan
    frame.to_csv("houses.csv", index=False)


@pytest.mark.parametrize("name", RUN_NAMES)
def test_released_run_loads_and_round_trips(name):
    expected, record = (json.loads((RUNS / name / file).read_text()) for file in ("predictions.json", "result.json"))
    loaded = torchreg.load(RUNS / name)
    for result in (loaded, torchreg.load(loaded.save("copy"))):
        actual = result.predict(expected["data"], interval=0.9)
        assert actual == approx(np.array(expected["predictions"], float), rel=1e-12, nan_ok=True)
        assert result.coefficients == approx(record["solutions"][record["model"]]["coefficients"], rel=1e-12)
        assert result.to_dict()["search"] == record["search"]
        assert f"{record['rows']['train']} rows" in repr(result)


def test_format_1_run_has_covariance_matrix():
    result = torchreg.load(RUNS / "format_1")
    assert np.sqrt(result.vcov().diagonal()) == approx(result.table()["std_error"], rel=1e-9)


@pytest.mark.parametrize("name", ["format_1_logistic", "format_1_logarithmic"])
def test_format_1_options_file_trains(cli, training_file, name):
    completed = cli("train", "--config", RUNS / name / "options.yaml", "--json")
    expected = json.loads((RUNS / name / "result.json").read_text())
    assert (completed.json()["rows"], completed.json()["selected"]["curve"]) == (
        expected["rows"],
        expected["selected"]["curve"],
    )


def test_format_1_checkpoint_resumes_to_the_optimum(cli, training_file):
    shutil.copytree(RUNS / "format_1_interrupted", "run")
    sgd = cli("train", "--resume", "run", "--json", "--no-report").json()["solutions"]["sgd"]
    optimum = fit("houses.csv", "price", l1=5.0, degree=2, validation=0.2, refit=False)
    assert (sgd["converged"], sgd["history"][2]["epoch"]) == (True, 3)
    assert sgd["objective"] == approx(get_saved_solution(optimum)["objective"], rel=1e-10)
    assert list(sgd["coefficients"].values()) == approx(get_coefficients(optimum), rel=1e-4)


@pytest.mark.parametrize("name", RUN_NAMES)
def test_loaded_run_keeps_every_value_of_its_result_json(name):
    def assert_contains(actual, expected):
        if isinstance(expected, dict):
            for key, value in expected.items():
                assert_contains(actual[key], value)
        else:
            assert actual == (approx(expected, rel=1e-9) if isinstance(expected, float) else expected)

    expected = json.loads((RUNS / name / "result.json").read_bytes())
    assert_contains(torchreg.load(RUNS / name).to_dict(), expected | {"run": str(RUNS / name)})
