"""`resume` rejects any change to the data that the run used, and then leaves the run's files unchanged."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import fit

import torchreg

INDEX = np.arange(120)
FRAME = pl.DataFrame(
    {
        "x": np.sin(INDEX),
        "city": [*["Oslo", "Rome"] * 59, "Bern", "Bern"],
        "firm": INDEX % 10,
        "day": INDEX // 2,
        "w": 1.0 + INDEX % 3,
        "y": np.sin(INDEX) + np.cos(INDEX**2),
    }
)
FORMULA = "y ~ x + city"


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_resume_is_rejected(run_directory, part, *arguments, **options):
    expected = read_files(run_directory)
    with pytest.raises(torchreg.InputError, match=f"data has changed .*: its {part} differ"):
        torchreg.fit(*arguments, resume=run_directory, **options)
    assert read_files(run_directory) == expected


@pytest.mark.parametrize(
    ("options", "change", "part"),
    [
        ({"cluster": "firm"}, pl.col("firm") % 7, "clusters"),
        ({"cluster": "firm", "solver": "both"}, pl.col("firm") % 7, "clusters"),
        ({"group": "firm"}, pl.col("firm") % 7, "groups"),
        ({"fold_id": "firm", "l2": "auto"}, pl.col("firm").sort(), "folds"),
        ({"time": "day"}, pl.col("day") % 7, "times"),
        ({"weight": "w"}, pl.col("w") ** 2, "values"),
        ({}, pl.col("y") + 1e-6, "values"),
        ({}, pl.col("city").str.to_uppercase() + "!", "levels"),
        ({"validation": 0.2, "split": "ordered"}, pl.col("city").replace("Bern", "Bonn"), "levels"),
    ],
)
def test_changed_column_is_rejected(options, change, part):
    run_directory = fit(FRAME, formula=FORMULA, log_dir="logs", report=False, **options).to_dict()["run"]
    assert_resume_is_rejected(run_directory, part, FRAME.with_columns(change))
    torchreg.fit(FRAME.with_columns(unused=1), resume=run_directory)


def test_renamed_column_and_changed_validation_data_are_rejected():
    frame = FRAME.select("x", "y")
    run_directory = fit(frame, "y", validation=frame[:20], log_dir="logs", report=False).to_dict()["run"]
    assert_resume_is_rejected(
        run_directory, "column names", frame.rename({"x": "z"}), validation=frame[:20].rename({"x": "z"})
    )
    assert_resume_is_rejected(run_directory, "validation rows", frame, validation=frame[20:40])
    torchreg.fit(frame, validation=frame[:20], resume=run_directory)


def test_home_directory_is_expanded_and_a_large_seed_is_exact(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    seed = 2**70 + 1
    (tmp_path / "config.yaml").write_text(f"seed: '{seed}'")
    fit(FRAME, "y", config="~/config.yaml", solver="both", log_dir="~/logs", name="run", report=False)
    assert f"seed: {seed}\n" in (tmp_path / "logs/run/version_0/options.yaml").read_text()
    torchreg.fit(FRAME, resume="~/logs/run/version_0", seed=seed)
    with pytest.raises(torchreg.InputError, match="seed cannot change"):
        torchreg.fit(FRAME, resume="~/logs/run/version_0", seed=seed + 1)


@pytest.mark.parametrize("solver", ["exact", "sgd"])
def test_moved_data_and_another_accelerator_are_accepted(solver):
    FRAME.write_csv("data.csv")
    options = {"formula": FORMULA, "group": "firm", "validation": 0.2, "solver": solver}
    expected = fit("data.csv", log_dir="logs", report=False, accelerator="auto", **options)
    moved_path = Path("data.csv").rename("moved.csv")
    actual = torchreg.fit(moved_path, resume=expected.to_dict()["run"], accelerator="cpu")
    assert actual.coefficients == pytest.approx(expected.coefficients)


def test_fit_without_log_dir_computes_no_checksum(monkeypatch):
    monkeypatch.delattr("zlib.crc32")
    fit(FRAME, formula=FORMULA, cluster="firm", solver="both", epochs=1)
