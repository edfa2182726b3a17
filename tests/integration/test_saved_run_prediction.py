"""Predictions from a saved run, in Python and with the predict command."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import fit, make_houses
from pytest import approx

import torchreg
from torchreg import InputError


@pytest.fixture
def saved_result():
    make_houses().to_csv("houses.csv", index=False)
    fit("houses.csv", "price", degree=2).save("run", report=False)
    return torchreg.load("run")


def test_loaded_run_equals_the_fitted_result():
    frame = make_houses()
    frame.loc[3, "area"] = np.nan
    result = fit(frame, "price", degree=2, l1="auto", validation=0.3, solver="both", log_dir="logs", report=False)
    loaded = torchreg.load("logs/data/version_0")
    assert loaded.to_dict() == result.to_dict()
    assert loaded.predict(frame, interval=0.9).tolist() == result.predict(frame, interval=0.9).tolist()
    assert repr(loaded) == repr(result)
    with pytest.raises(InputError, match="already holds a model"):
        loaded.save("logs/data/version_0")


@pytest.mark.parametrize("output", [None, "out.csv", "out.csv.gz", "out.parquet"])
def test_command_writes_every_row_in_order(saved_result, cli, small_blocks, output):
    completed = cli("predict", "run", "houses.csv", "--interval", 0.95, *(["--output", output] if output else []))
    actual = pd.read_parquet(output) if output == "out.parquet" else pd.read_csv(output or io.StringIO(completed.out))
    assert (completed.status, list(actual)) == (0, ["prediction", "lower", "upper"])
    assert actual.to_numpy() == approx(saved_result.predict(make_houses(), interval=0.95))


def test_passthrough_columns_keep_their_text_and_escape_spreadsheet_formulas(saved_result, cli):
    ids = ["007", "NA", "=1+1", "-5", "@x", "1.50"]
    make_houses(6).assign(**{"=id": ids}).to_csv("new.csv", index=False)
    actual = pl.read_csv(cli("predict", "run", "new.csv", "--keep", "=ID", "rooms").out.encode(), infer_schema=False)
    assert actual.columns == ["'=id", "rooms", "prediction"]
    assert actual["'=id"].to_list() == ["007", "NA", "'=1+1", "-5", "'@x", "1.50"]
    cli("predict", "run", "new.csv", "--keep", "=id", "--output", "out.parquet")
    assert pl.read_parquet("out.parquet")["=id"].to_list() == ids


def test_row_of_missing_markers_gets_a_prediction(saved_result):
    Path("new.csv").write_text("area,rooms,city,sold\nNA,NA,NA,NA\n\n1000,2,Oslo,2021-01-01\n")
    assert len(saved_result.predict("new.csv")) == 2


def test_failure_leaves_existing_output_unchanged(saved_result, cli, small_blocks):
    Path("out.csv").write_text("original")
    Path("bad.csv").write_text(Path("houses.csv").read_text() + "big,1,Oslo,2020-01-01,1\n")
    assert cli("predict", "run", "bad.csv", "--output", "out.csv").status == 2
    assert Path("out.csv").read_text() == "original"
    assert not list(Path().glob(".*partial"))
    original_text = Path("houses.csv").read_text()
    assert "also the input" in cli("predict", "run", "hou*.csv", "--output", "./houses.csv").err
    assert Path("houses.csv").read_text() == original_text


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("model.json", lambda content: content.replace(b'"format": 3', b'"format": 4'), "newer format"),
        ("model.json", lambda content: content[:50], "damaged"),
        ("model.json", lambda content: content.replace(b'"area", ', b""), "damaged"),
        ("model.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1]), "damaged"),
        ("result.json", lambda content: b"{}", "damaged"),
    ],
)
def test_damaged_run_prints_one_error_line(saved_result, cli, name, corrupt, message):
    path = Path("run", name)
    path.write_bytes(corrupt(path.read_bytes()))
    completed = cli("predict", "run", "houses.csv")
    assert (completed.status, completed.out, completed.err.count("\n")) == (2, "", 1)
    assert message in completed.err
