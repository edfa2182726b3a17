"""Exit statuses and one-line error messages."""

from pathlib import Path

import pytest
import torch


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--degre 2", "Did you mean '--degree'"),
        ("--degree 1.5", "--degree must be an integer"),
        ("--l1 -1", "--l1 must be a non-negative number, a list such as"),
        ("--l2 nan", "--l2 must be"),
        ("--validation 1", "--validation must be"),
        ("--l1", "expected one argument"),
        ("--solver exact --lr 0.1", "--lr would be ignored"),
        ("--folds 3", "--folds would be ignored"),
        ("--quantile 0.9", "--quantile would be ignored"),
        ("--loss mae --covariance robust", "standard errors"),
        ("--loss quantile", "--quantile 0.9"),
        ("--sheet One", "--sheet would be ignored"),
        ("--num-nodes 2", "torchrun"),
        ("--config alpha.yaml", "The penalties are l1 and l2"),
        ("--resume nowhere", "not a run directory"),
        ("empty.csv --target y", "is empty"),
        ("header.csv --target y", "0 rows"),
        ("one.csv --target y", "1 row of data"),
        ("binary.csv --target y", "binary.csv is not"),
        ("binary.parquet --target y", "cannot be read as Parquet"),
        ("binary.npy --target y", "cannot be read as"),
        ("binary.xlsx --target y", "cannot be read as"),
        ("binary.csv.gz --target y", "cannot be read as"),
        ("nothing.csv --target y", "no data at nothing.csv"),
        pytest.param(
            "--accelerator cuda",
            "CUDA",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is available"),
        ),
    ],
)
def test_invalid_input_exits_with_status_2_and_one_line(cli, arguments, message):
    for name, content in {
        "empty.csv": "",
        "header.csv": "x,y\n",
        "one.csv": "x,y\n1,2\n",
        "alpha.yaml": "alpha: 1",
    }.items():
        Path(name).write_text(content)
    for suffix in ("csv", "parquet", "npy", "xlsx", "csv.gz"):
        Path(f"binary.{suffix}").write_bytes(bytes(range(256)) * 9)
    completed = cli("train", *arguments.split())
    assert (completed.status, completed.out, completed.err.count("\n")) == (2, "", 1)
    assert message in completed.err
    assert not Path("logs").exists()


def test_divergence_exits_with_status_1(cli):
    completed = cli("train", "--schedule", "constant", "--lr", 1e6)
    assert (completed.status, completed.err.count("\n")) == (1, 1)


def test_list_flag_that_consumes_the_data_path_is_an_error(cli):
    Path("data.csv").write_text("area,price\n1,2\n2,4\n3,7\n")
    completed = cli("train", "--na-values", "-200", "data.csv", "--target", "price")
    assert (completed.status, completed.err) == (
        2,
        "error: --na-values took 'data.csv' as part of its list. Put the data first.\n",
    )
