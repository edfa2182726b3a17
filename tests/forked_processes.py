"""Processes forked from a server that has imported torch and Lightning, which saves each about eight seconds."""

import copyreg
import io
import multiprocessing
import os
import pickle
import signal
import sys
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.reduction import DupFd
from pathlib import Path
from tempfile import mkdtemp
from types import ModuleType

from torchreg.runtime import launcher

# The server must not import polars, which cannot be used after a fork.
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["lightning", "torchreg.api", "torchreg.training.sgd_solver", __name__])
START_WORKER_INTERPRETER = launcher._start_worker  # the original of `start_forked_worker`
TIMEOUT = 120  # seconds


class ForkedScript:
    """Runs `script` as `python -c script *arguments` would, with `environment` added. Its workers are forks too."""

    def __init__(self, script, *arguments, **environment):
        self._output_directory = Path(mkdtemp(dir=Path.cwd().parent))
        arguments = script, list(map(str, arguments)), os.environ | environment, self._output_directory
        self.process = SERVER.Process(target=_run_script, args=arguments)
        self.process.start()

    def read_output(self, stream_name):
        return (self._output_directory / stream_name).read_text()

    def wait(self, timeout=TIMEOUT):
        """Return the exit status, stdout and stderr. On `timeout`, kill the process group: the status is None."""
        self.process.join(timeout)
        if (status := self.process.exitcode) is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        return status, self.read_output("stdout"), self.read_output("stderr")


def make_module_script(module_name):
    """Return the script that `python -m module_name` runs."""
    return f"import runpy; runpy.run_module({module_name!r}, run_name='__main__', alter_sys=True)"


@contextmanager
def start_forked_worker(arguments, rendezvous_directory, context=SERVER):
    """A replacement for `launcher._start_worker`, which starts a new interpreter."""
    pickler = pickle.Pickler(stream := io.BytesIO())
    pickler.dispatch_table = copyreg.dispatch_table | {
        io.BufferedRandom: lambda file: (_open_descriptor, (DupFd(file.fileno()),))
    }
    pickler.dump(arguments)
    process = context.Process(target=_run_worker, args=(stream.getvalue(), rendezvous_directory))
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def _open_descriptor(descriptor):
    """Open a file of the test process, which a fork of the server does not inherit."""
    return os.fdopen(descriptor.detach(), "rb")


def _run_worker(pickled_arguments, rendezvous_directory):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.stdin = io.TextIOWrapper(io.BytesIO(pickled_arguments))
    launcher.run_worker(os.getppid(), rendezvous_directory)


def _run_script(script, arguments, environment, output_directory):
    os.setsid()
    for descriptor, stream_name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(output_directory / stream_name, os.O_WRONLY | os.O_CREAT), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(environment)
    sys.argv[1:] = arguments
    launcher._start_worker = partial(start_forked_worker, context=multiprocessing.get_context("fork"))
    sys.modules["__main__"] = main_module = ModuleType("__main__")  # where pickle finds the script's functions
    exec(script, vars(main_module))
