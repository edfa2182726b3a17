"""Multi-process runs, signals and full disks, tested with real processes."""

import json
import os
import signal
import socket
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from forked_processes import START_WORKER_INTERPRETER, TIMEOUT, ForkedScript, make_module_script
from helpers import fit, get_coefficients, get_saved_solution, make_houses, make_linear_data
from lightning import Callback
from pytest import approx

import torchreg
from torchreg import InputError
from torchreg.config.validation import SCHEDULES
from torchreg.runtime.launcher import LOOPBACK_ENVIRONMENT

TRAIN_SCRIPT = make_module_script("torchreg.train")
NONCONVERGING_FLAGS = ["--solver", "sgd", "--schedule", "constant", "--lr", "1e-5", "--no-report"]
RUN_DIRECTORY = "logs/demo/version_0"


@pytest.fixture
def fork_script():
    scripts = []

    def start_script(*arguments, **environment):
        scripts.append(ForkedScript(*arguments, **environment))
        return scripts[-1]

    yield start_script
    for script in scripts:
        script.wait(timeout=0)


def wait_until(predicate, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wait_for_checkpoint(script):
    wait_until(lambda: Path(RUN_DIRECTORY, "checkpoint.pt").exists() or not script.process.is_alive())
    assert script.process.is_alive(), script.read_output("stderr")


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def uneven_files():
    frame = make_houses(900).assign(customer=np.arange(900) // 7)
    frame.loc[::50, "area"] = frame.loc[::70, "price"] = np.nan
    frame.loc[700:, "city"] = frame.city.replace("Oslo", "Rome")  # a level that only one rank reads
    Path("parts").mkdir()
    for index, part in enumerate((frame[:600], frame[600:630], frame[630:])):
        part.to_csv(f"parts/{index}.csv", index=False)


def assert_matches_single_process(actual, expected):
    assert actual["rows"] == expected["rows"]
    assert actual["selected"]["l1"] == approx(expected["selected"]["l1"], rel=1e-10)
    for key in ("coefficients", "train", "validation"):
        assert actual["solutions"]["exact"][key] == approx(expected["solutions"]["exact"][key], rel=1e-10)
        assert actual["solutions"]["refit"][key] == approx(expected["solutions"]["refit"][key], rel=1e-10)
    sgd = actual["solutions"]["sgd"]
    assert sgd["converged"]
    assert sgd["history"][-1]["val/r2"] == approx(expected["solutions"]["exact"]["validation"]["r2"], rel=1e-5)


def test_two_ranks_equal_one_process(uneven_files):
    options = {
        "l1": "auto",
        "degree": 2,
        "group": "customer",
        "validation": 0.2,
        "solver": "both",
        "accelerator": "cpu",
    }
    environment = dict(os.environ)
    actual = fit("parts", "price", devices=2, log_dir="logs", report=False, **options).to_dict()
    assert_matches_single_process(actual, fit("parts", "price", **options | {"solver": "exact"}).to_dict())
    assert [path.name for path in Path("logs/parts").iterdir()] == ["version_0"]
    assert os.environ.get("GLOO_SOCKET_IFNAME") == environment.get("GLOO_SOCKET_IFNAME")


def test_two_ranks_share_an_array(tmp_path, monkeypatch):
    monkeypatch.setattr("torchreg.runtime.launcher._start_worker", START_WORKER_INTERPRETER)
    (temporary_directory := tmp_path / "a URI would escape é").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    x, y = make_linear_data(row_count=301)
    x[:200:3, 0] = np.nan  # the ranks drop different numbers of rows
    y += y.std() * np.sin(np.arange(301) / 2)
    y = np.column_stack([y] * 9)
    y[::40, 1] = y[:200, 2::6] = np.nan  # two targets have no value on the first rank
    y[[10, 20, 211, 220], [4, 5, 6, 7]] = np.nan  # enough groups to share the standard errors
    monkeypatch.setattr("torchreg.data.storage.SPOOL_MEMORY", 0)  # the worker inherits the batches' unlinked file
    actual, expected = (
        fit([(x, y)], devices=count, validation=0.2, split="ordered", accelerator="cpu") for count in (2, 1)
    )
    assert actual["y0"].to_dict()["inference"]["covariance"] == "cosine"
    for name in "y0", "y6", "y8":
        assert actual[name].vcov() == approx(expected[name].vcov())
    assert get_saved_solution(actual)["validation"] == approx(get_saved_solution(expected)["validation"], rel=1e-10)
    assert get_coefficients(actual) == approx(get_coefficients(expected), rel=1e-10)


def test_two_ranks_find_unidentified_terms_and_nested_categories():
    index = np.arange(6000)  # enough rows that both searches start from a sample
    x, noise = np.random.default_rng(0).normal(size=(2, len(index)))
    frame = pd.DataFrame({"x": x, "store": index // 100, "region": index // 2000, "area": np.sin(index // 100)})
    frame["y"] = x + 10 * frame.region + 3 * frame.area + noise
    options = {"formula": "y ~ x + I(2*x) + area + C(store) + C(region)", "solver": "sgd", "accelerator": "cpu"}
    actual, expected = (fit(frame, devices=count, **options) for count in (2, 1))
    assert actual.to_dict()["unidentified"] == expected.to_dict()["unidentified"]
    new_stores = frame[::1000].assign(store=-1)
    assert actual.predict(new_stores) == approx(expected.predict(new_stores), abs=1e-3)


def test_bad_input_on_another_rank_is_reported(uneven_files):
    with Path("parts/1.csv").open("a") as file:
        file.write("big,1,Oslo,2020-01-01,1,1\n")
    with pytest.raises(InputError, match=r"1\.csv, row 32, column 'area'"):
        fit("parts", "price", devices=2, accelerator="cpu")


def test_two_nodes_under_torchrun_of_which_one_has_no_rows(fork_script):
    frame = make_houses()
    frame.loc[::9, "area"] = frame.loc[::11, "city"] = np.nan
    frame.to_csv("small.csv")  # a single chunk, which one rank reads
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # With --run-path, torchrun waits for the script to return, which the command's `os._exit` would prevent.
    Path("train.py").write_text("from torchreg import train; assert train.main() == 0")
    flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}", "--start-method=fork", "--run-path"]
    flags += ["train.py", "small.csv", "--target", "price", "--schedule", "line-search", "--json"]
    flags += ["--no-report", "--num-nodes", 2, "--accelerator", "cpu"]
    torchrun = make_module_script("torch.distributed.run")
    nodes = [fork_script(torchrun, f"--node-rank={rank}", *flags, **LOOPBACK_ENVIRONMENT) for rank in (0, 1)]
    (status, stdout, stderr), (second_status, second_stdout, second_stderr) = (node.wait() for node in nodes)
    assert (status, second_status, second_stdout) == (0, 0, ""), second_stderr + stderr
    expected = fit("small.csv", "price", validation=0.2).to_dict()
    assert_matches_single_process(json.loads(stdout), expected)


@pytest.mark.parametrize("killed_rank", [0, 1])
def test_ranks_listen_on_loopback_and_exit_when_a_peer_is_killed(fork_script, killed_rank):
    flags = [*NONCONVERGING_FLAGS, "--epochs", 10**6, "--devices", 2, "--accelerator", "cpu"]
    Path("temporary").mkdir()
    script = fork_script("import tempfile; tempfile.tempdir = 'temporary'\n" + TRAIN_SCRIPT, *flags)
    wait_for_checkpoint(script)
    assert list(Path("temporary").glob("torchreg-*"))
    ranks = [psutil.Process(script.process.pid), *psutil.Process(script.process.pid).children()]
    connections = [connection for rank in ranks for connection in rank.net_connections()]
    assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {"127.0.0.1"}
    ranks[killed_rank].kill()
    wait_until(lambda: all(map(has_exited, ranks)), timeout=60)
    status, _, stderr = script.wait()
    assert "Traceback" not in stderr
    assert not list(Path("temporary").glob("torchreg-*"))
    if killed_rank:
        assert status == 1
        assert "Another process of this run has stopped" in stderr


def test_worker_exits_when_its_parent_is_killed_before_the_rendezvous(fork_script):
    parent_script = """
import os, tempfile, time
from torchreg.runtime import launcher
tempfile.tempdir = "."
def block_rank(job, hardware, rendezvous_path, rank):
    os.mkdir(f"rank_{rank}")
    time.sleep(600)
launcher._run_local_rank = block_rank
launcher.run_in_processes(print, launcher.Hardware("cpu", 2, 1))
"""
    script = fork_script(parent_script)
    wait_until(Path("rank_1").exists)
    (worker,) = psutil.Process(script.process.pid).children()
    script.process.kill()
    wait_until(lambda: has_exited(worker))
    assert not list(Path().glob("torchreg-*"))


@pytest.mark.parametrize(("signum", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_killed_run_resumes_to_the_same_weights(fork_script, cli, signum, status):
    script = fork_script(TRAIN_SCRIPT, *NONCONVERGING_FLAGS, "--epochs", 10**6)
    wait_for_checkpoint(script)
    os.kill(script.process.pid, signum)
    actual_status, _, stderr = script.wait()
    assert actual_status == status
    assert "Traceback" not in stderr
    assert signum == signal.SIGKILL or f"--resume {RUN_DIRECTORY}" in stderr
    assert not Path(RUN_DIRECTORY, "model.json").exists()
    epoch_count = len(torch.load(Path(RUN_DIRECTORY, "checkpoint.pt"))["state"]["epochs"]) + 3
    resumed, uninterrupted = (
        cli("train", *flags, "--epochs", epoch_count, "--json").json()["solutions"]["sgd"]
        for flags in (["--resume", RUN_DIRECTORY], NONCONVERGING_FLAGS)
    )
    assert resumed["epochs"] == epoch_count
    assert resumed["coefficients"] == approx(uninterrupted["coefficients"], rel=1e-12)


class Interrupt(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if (trainer.current_epoch, index) == (2, 3):
            raise KeyboardInterrupt


def interrupt_fit(x, y, **options):
    with pytest.raises(KeyboardInterrupt):
        fit(x, y, solver="sgd", log_dir="logs", report=False, callbacks=[Interrupt()], **options)
    return "logs/data/version_0"


@pytest.mark.parametrize("options", [{"l1": 0.1, "patience": 9, "validation": 0.2}, {"loss": "mae", "tol": 1e-6}])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_resuming_under_every_schedule(schedule, options):
    x, y = make_linear_data()
    options = {"schedule": schedule, "epochs": 6, "batch_size": 50, **options}
    resumed = torchreg.fit(x, y, resume=interrupt_fit(x, y, **options))
    uninterrupted = fit(x, y, solver="sgd", **options)
    assert get_saved_solution(resumed)["history"] == get_saved_solution(uninterrupted)["history"]
    assert resumed.coefficients == uninterrupted.coefficients


def test_resuming_rejects_changed_data_and_options():
    x, y = make_linear_data()
    run_directory = interrupt_fit(x, y)
    with pytest.raises(InputError, match=r"l2=? cannot change"):
        torchreg.fit(x, y, resume=run_directory, l2=1)
    x[100, 2] += 1e-9
    with pytest.raises(InputError, match="data has changed"):
        torchreg.fit(x, y, resume=run_directory)


def test_full_disk_leaves_the_last_checkpoint_intact(fork_script, cli):
    setup_script = """
import resource, signal
from torchreg.persistence import checkpoint
save_checkpoint = checkpoint.save_checkpoint
def save_with_size_limit(run_directory, *arguments):
    if (run_directory / "checkpoint.pt").exists():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    save_checkpoint(run_directory, *arguments)
checkpoint.save_checkpoint = save_with_size_limit
"""
    status, _, stderr = fork_script(setup_script + TRAIN_SCRIPT, "--no-report").wait()
    assert (status, stderr.count("\n")) == (1, 1)
    assert f"Could not write {RUN_DIRECTORY}/checkpoint.pt" in stderr
    assert cli("train", "--resume", RUN_DIRECTORY, "--json").json()["solutions"]["sgd"]["converged"]
