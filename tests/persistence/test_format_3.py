"""The keys of format 3 are pinned by tests/runs/format_3_keys.tsv, for several fits of tests/runs/houses.csv.

To add a key, add a fit that saves it to `FIT_OPTIONS` if none does, and run this file as a script. That rewrites the
table, which has a line for each key. Its diff must only add keys.
"""

import json
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
import safetensors.torch
import torch

import torchreg

RUNS = Path(__file__).resolve().parents[1] / "runs"
HOUSES = RUNS / "houses.csv"
PINNED_KEYS = RUNS / "format_3_keys.tsv"
FIT_OPTIONS = {
    "lasso_search": {
        "target": "price",
        "features": ["area", "city"],
        "l1": "auto",
        "degree": 2,
        "solver": "both",
        "epochs": 2,
    },
    "early_stopping": {
        "target": "price",
        "features": ["rooms"],
        "solver": "sgd",
        "schedule": "bold-driver",
        "epochs": 2,
        "patience": 1,
    },
    "clusters_and_test": {
        "target": "price",
        "features": ["rooms", "age"],
        "cluster": "street",
        "test": ["rooms"],
        "solver": "exact",
    },
    "absorbed": {"formula": "price ~ rooms + street:rooms | street", "solver": "exact", "refit": True},
    "formula": {"formula": "log(price) ~ bs(age, df=4) + rooms*city + log(area)", "solver": "exact"},
    "logistic": {
        "target": "price",
        "features": ["rooms"],
        "curve": "logistic",
        "ceiling": 40000,
        "loss": "huber",
        "solver": "exact",
    },
    "many_targets": {"target": ["price", "rent"], "features": ["rooms", "city"], "l2": "auto", "solver": "exact"},
}


def read_json(path):
    return json.loads(path.read_bytes())


def list_key_paths(value, prefix=""):
    """The path of each key in nested dictionaries. The items of a list share one path."""
    if isinstance(value, list | tuple):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if isinstance(value, dict):
        children = {f"{prefix}/{key}": item for key, item in value.items()}
        return set(children).union(*(list_key_paths(item, path) for path, item in children.items()))
    return set()


@patch("torchreg.solvers.fixed_effects.plan.MAX_DENSE_LEVELS", 5)  # to eliminate the slopes of the 6 streets
def list_saved_keys(options):
    """Fit with `options`, and return the key paths in the run directory, each prefixed with its file name."""
    result = torchreg.fit(HOUSES, log_dir="logs", report=False, quiet=True, **options)
    run_directory = Path(result.to_dict()["run"])
    contents = {name: read_json(run_directory / name) for name in ("model.json", "result.json")}
    contents["model.safetensors"] = safetensors.torch.load_file(run_directory / "model.safetensors")
    if (run_directory / "checkpoint.pt").exists():
        contents["checkpoint.pt"] = torch.load(run_directory / "checkpoint.pt", weights_only=True)
    # The keys under "scheduler/state" that start with an underscore belong to torch, and vary with its version.
    return {
        path for name, content in contents.items() for path in list_key_paths(content, name) if "/state/_" not in path
    }


def read_pinned_keys(fit_name):
    records = (line.split("\t") for line in PINNED_KEYS.read_text(encoding="utf-8").splitlines())
    return {key for key, fit_names in records if fit_name in fit_names.split()}


def write_pinned_keys():
    with TemporaryDirectory() as output_directory, chdir(output_directory):
        keys = {name: list_saved_keys(options) for name, options in FIT_OPTIONS.items()}
    lines = (
        f"{key}\t{' '.join(name for name in keys if key in keys[name])}\n"
        for key in sorted(set().union(*keys.values()))
    )
    PINNED_KEYS.write_text("".join(lines), encoding="utf-8")


@pytest.mark.parametrize("fit_name", FIT_OPTIONS)
def test_new_run_has_exactly_the_keys_of_format_3(fit_name):
    assert list_saved_keys(FIT_OPTIONS[fit_name]) == read_pinned_keys(fit_name)


if __name__ == "__main__":
    write_pinned_keys()
