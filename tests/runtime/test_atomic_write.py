"""Output files and stdout: permissions, links, devices, terminals, SIGKILL and full disks."""

import gzip
import os
import stat
import sys
from pathlib import Path

import pytest
from forked_processes import ForkedScript
from helpers import fit

from torchreg.runtime.atomic_write import replace_atomically, write_atomically

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE or /dev/full")


@pytest.fixture
def predict_arguments():
    Path("data.csv").write_text("x,y,note\n1,2,a\x1b[2Jb\n2,4,\x9b31m\n3,6,é\n")
    fit("data.csv", formula="y ~ x", log_dir="logs", report=False)
    return "predict", "logs/data/version_0", "data.csv", "--keep", "note"


@pytest.mark.parametrize("mode", [0o600, 0o666])
@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_replacement_keeps_the_mode_and_the_symbolic_link(monkeypatch, mode, has_unnamed_files):
    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    path, link = Path("x" * 255), Path("link")
    write_atomically(path, "old")
    path.chmod(mode)
    link.symlink_to(path)
    with replace_atomically(link) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
        file.write(b"new")
    with pytest.raises(KeyboardInterrupt), replace_atomically(link):
        raise KeyboardInterrupt
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode), link.is_symlink()) == ("new", mode, True)
    assert set(Path().iterdir()) == {path, link}


@linux_only
def test_sigkill_during_a_write_leaves_only_the_old_file():
    Path("out.csv").write_text("old")
    script = """
import os, pathlib
from torchreg.runtime.atomic_write import replace_atomically
with replace_atomically(pathlib.Path("out.csv")) as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), 9)
"""
    assert ForkedScript(script).wait()[0] == -9
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"out.csv": "old"}


@linux_only
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.parquet"])
def test_full_disk_prints_one_line(cli, monkeypatch, predict_arguments, name):
    Path(name).write_text("old")
    monkeypatch.setattr(os, "fdopen", lambda descriptor, _: os.close(descriptor) or Path("/dev/full").open("wb", 0))  # noqa: SIM115
    monkeypatch.setattr(os, "fchmod", lambda *_: None)  # the descriptor is that of the device
    monkeypatch.setattr(os, "fchown", lambda *_: None)
    completed = cli(*predict_arguments, "--output", name)
    assert (completed.status, completed.err.count("\n"), Path(name).read_text()) == (1, 1, "old")
    assert f"Could not write {name}: No space left on device" in completed.err


def test_output_may_be_stdout_a_pipe_or_gzip(cli, predict_arguments):
    expected = cli(*predict_arguments).out
    assert "a\x1b[2Jb" in expected
    assert cli(*predict_arguments, "--output", "/dev/stdout").out == expected
    cli(*predict_arguments, "--output", "out.csv.gz")
    assert gzip.decompress(Path("out.csv.gz").read_bytes()).decode() == expected
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), encoding="utf-8") as pipe:
        cli(*predict_arguments, "--output", "pipe")
        assert pipe.read() == expected


def test_control_characters_are_escaped_on_a_terminal(cli, monkeypatch, predict_arguments):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    lines = cli(*predict_arguments).out.splitlines()
    assert [line.split(",")[0] for line in lines] == ["note", r"a\x1b[2Jb", r"\x9b31m", "é"]
