"""YAML files of options: presets, precedence and resuming."""

import json
from pathlib import Path

import pytest
from helpers import make_houses

from torchreg.config.files import resolve_options

PRESETS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_preset_converges(cli, preset):
    epoch_limit = ["--epochs", 30] if preset.stem == "inverse-time" else []  # it would run all 1,000 epochs
    completed = cli("train", "--config", preset, "--json", "--no-report", *epoch_limit)
    assert (completed.status, completed.json()["solutions"]["sgd"]["converged"]) == (0, True)


def test_flags_override_the_config_and_saved_options_reproduce_the_run(cli, monkeypatch):
    make_houses().to_csv("houses.csv", index=False)
    Path("config.yaml").write_text("data: houses.csv\ntarget: price\nl1: 5\nl2: 1e-3\nbatch-size: 50\nreport: false\n")
    first = cli("train", "--l1", 2, "--config", "config.yaml", "--json").json()
    assert (first["selected"]["l1"], first["selected"]["l2"]) == (2, 1e-3)
    assert first == json.loads(Path("logs/houses-config/version_0/result.json").read_text())
    monkeypatch.chdir("logs")
    repeated = cli("train", "--config", "houses-config/version_0/options.yaml").json()
    assert repeated["solutions"]["sgd"]["coefficients"] == first["solutions"]["sgd"]["coefficients"]


def test_resume_accepts_the_original_relative_paths(cli):
    make_houses().to_csv("houses.csv", index=False)
    make_houses(20, seed=1).to_csv("later.csv", index=False)
    command = ["train", "houses.csv", "--target", "price", "--validation", "later.csv", "--no-report", "--json"]
    first = cli(*command).json()
    assert cli(*command, "--resume", first["run"]).json()["rows"] == first["rows"]


@pytest.mark.parametrize("run", ["format_1_interrupted", "format_2_interrupted_auto"])
def test_options_of_earlier_formats_keep_the_row_order_and_the_validated_model(run):
    options = resolve_options({"resume": str(Path(__file__).parents[1] / "runs" / run)})
    assert (options.time, options.refit, options.missing) == ("none", False, "fill")
