"""The commands as processes: signals, and closed or full output streams."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
from forked_processes import ForkedScript, make_module_script
from helpers import fit, write_text


@pytest.mark.parametrize("buffer_size", [-1, 0], ids=["buffered", "as under PYTHONUNBUFFERED"])
def test_failed_write_of_predictions_to_stdout_is_reported(buffer_size):
    fit(write_text("x,y\n" + "1,2\n2,4.5\n" * 30_000), "y").save("run", report=False)
    setup_script = f"""
import io, resource, sys
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
sys.stdout = io.TextIOWrapper(open(1, "wb", {buffer_size}), write_through={not buffer_size})
"""
    status, _, stderr = ForkedScript(setup_script + make_module_script("torchreg.predict"), "run", "t.csv").wait()
    assert (status, stderr.count("\n")) == (1, 1)
    assert "Could not write the predictions" in stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_failed_write_of_the_summary_is_reported(cli, monkeypatch):
    with Path("/dev/full").open("w") as full_device, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full_device)
        completed = cli("train", "--solver", "exact", "--no-report", "--quiet")
    assert completed.status == 1
    assert "Could not write the summary to stdout" in completed.err


@pytest.mark.parametrize("redirection", ["2>&-", ">&-", ">&- 2>&-"])
def test_closed_output_stream_does_not_fail_the_command(redirection):
    script = """
import sys
from torchreg.cli.exit_status import run_command
from torchreg.cli.process import run_process
run_process(lambda: run_command(lambda: sys.stderr.write("note")))
"""
    assert subprocess.run(["bash", "-c", f'"$0" -c "$1" {redirection}', sys.executable, script]).returncode == 0


def test_sigterm_ends_a_long_native_call():
    script = """
import hashlib
from torchreg.cli.exit_status import run_command
from torchreg.cli.process import run_process
def hash_for_minutes():
    print("started", flush=True)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
run_process(lambda: run_command(hash_for_minutes), shutdown_timeout=0.1)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            time.sleep(0.2)
            process.terminate()
            assert (process.wait(30), process.stderr.read()) == (143, b"Terminated.\n")
        finally:
            process.kill()
