"""The train and predict commands, end to end."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import make_houses
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchreg.persistence.run_directory import create_version_directory


def test_default_run_writes_all_outputs():
    completed = subprocess.run([sys.executable, "-m", "torchreg.train"], capture_output=True, text=True)
    run = Path("logs/demo/version_0")
    record = json.loads((run / "result.json").read_text())
    assert (completed.returncode, completed.stderr) == (
        0,
        "note: No data was given, so these are generated house prices.\n",
    )
    assert f"{record['solutions']['sgd']['validation']['r2']:.6f}" in completed.stdout
    assert {"options.yaml", "model.json", "model.safetensors", "report.html"} < {path.name for path in run.iterdir()}

    events, exact = (EventAccumulator(str(directory)).Reload() for directory in (run, run / "exact"))
    scalars = {"train/loss", "train/mse", "val/mse", "val/r2", "lr", "train/penalty", "train/nonzero"}
    assert scalars < set(events.Tags()["scalars"])
    assert events.Tags()["histograms"] == ["weights"]
    assert len(events.Tags()["images"]) == 6
    assert set(events.PluginTagToContent("hparams")) == {"_hparams_/session_start_info", "_hparams_/session_end_info"}
    optimum = record["solutions"]["exact"]["objective"]
    assert [point.value for point in exact.Scalars("train/loss")] == pytest.approx([optimum] * 2)
    assert events.Scalars("train/loss")[-1].value == pytest.approx(optimum)


def test_demo_data_gets_a_note(cli):
    completed = cli("train", "--solver", "exact", "--validation", "25%", "--no-report")
    assert "generated house prices" in completed.err
    assert "Fitted on all 2,000 rows after validating on 500" in completed.out


def test_concurrent_runs_get_distinct_directories():
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: create_version_directory("logs", "race"), range(40)))) == 40


def test_commands_import_only_required_libraries():
    make_houses().to_csv("houses.csv")
    script = """
import contextlib, sys
from torchreg import predict, train
with contextlib.suppress(SystemExit):
    train.main(["--help"])
assert not {"torch", "numpy"} & set(sys.modules)
assert train.main("houses.csv --target price --solver exact --no-report".split()) == 0
assert predict.main("logs/houses/version_0 houses.csv".split()) == 0
assert not {"lightning", "torchmetrics", "numba", "matplotlib", "sklearn"} & set(sys.modules)
"""
    completed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    assert "--batch-size" in completed.stdout
