"""Form a process group: join the one that torchrun started, or start worker processes on this machine."""

import copyreg
import io
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from torchreg.errors import InputError, TrainingError
from torchreg.runtime.devices import convert_gpu_memory_errors, require_gpus
from torchreg.runtime.process_group import SINGLE_PROCESS, ProcessGroup

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "NCCL_NET": "Socket",  # InfiniBand and network plugins open their own adapters
}


class Hardware(NamedTuple):
    """The options of the same names."""

    accelerator: str
    devices: int
    num_nodes: int


def is_rank_zero_process() -> bool:
    return not dist.is_torchelastic_launched() or os.environ["RANK"] == "0"


@convert_gpu_memory_errors()
def run_in_processes[T](job: Callable[[ProcessGroup], T], hardware: Hardware) -> T:
    """Run `job`, which must be picklable, on every rank, and return this process's result."""
    if dist.is_torchelastic_launched():
        return _run_under_torchrun(job, hardware)
    if hardware.num_nodes > 1:
        raise InputError(f"--num-nodes needs torchrun --nnodes {hardware.num_nodes} to start each machine.")
    if hardware.devices == 1:
        return job(SINGLE_PROCESS)
    if hardware.accelerator not in ("auto", "cpu"):
        require_gpus(hardware.devices)
    with tempfile.TemporaryDirectory(prefix="torchreg-") as directory, ExitStack() as workers:
        rendezvous_path = str(Path(directory, "rendezvous"))  # torch's TCP store would listen on every interface
        for rank in range(1, hardware.devices):
            workers.enter_context(_start_worker((job, hardware, rendezvous_path, rank), directory))
        return _run_local_rank(job, hardware, rendezvous_path, 0)


def run_worker(parent_id: int, rendezvous_directory: str) -> None:
    """The entry point of a worker process, which reads the arguments of `_run_local_rank` from stdin.

    The parent kills the worker. If the parent dies first, the worker removes `rendezvous_directory` and exits.
    """

    def exit_with_parent() -> None:
        while os.getppid() == parent_id or os.name == "nt":  # there the parent may be a venv's redirector
            time.sleep(0.05)
        shutil.rmtree(rendezvous_directory, ignore_errors=True)
        os._exit(1)

    watchdog = threading.Thread(target=exit_with_parent, daemon=True)
    watchdog.start()
    try:
        arguments = pickle.load(sys.stdin.buffer)
        print("ready", flush=True)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the parent stops reading the pipe, and a full pipe would block
        with convert_gpu_memory_errors():
            _run_local_rank(*arguments)
        watchdog.join()
    except (InputError, TrainingError):
        sys.exit(1)  # rank 0 reports the error
    finally:
        watchdog.join(timeout=0.3)  # the parent's death may have caused the error


def _run_under_torchrun[T](job: Callable[[ProcessGroup], T], hardware: Hardware) -> T:
    rank, size, local_rank, local_size = (
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    node_count = size // local_size
    if hardware.devices not in (1, local_size) or hardware.num_nodes not in (1, node_count):
        raise InputError(
            f"torchrun started {local_size} process(es) on each of {node_count} machine(s). "
            "Make --devices and --num-nodes match that, or omit them."
        )
    processes = ProcessGroup(rank, size, local_rank, node_count)
    environment = LOOPBACK_ENVIRONMENT if node_count == 1 else {}
    with _override_environment(environment), processes.connect(_choose_backend(hardware)):
        return job(processes)


def _run_local_rank[T](job: Callable[[ProcessGroup], T], hardware: Hardware, rendezvous_path: str, rank: int) -> T:
    processes = ProcessGroup(rank, hardware.devices, rank)
    # NCCL's watchdog would abort the user's process once a worker dies. The heartbeats raise `TrainingError` instead.
    environment = LOOPBACK_ENVIRONMENT | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
    with _override_environment(environment), processes.connect(_choose_backend(hardware), rendezvous_path):
        return job(processes)


def _choose_backend(hardware: Hardware) -> str:
    """Include NCCL if a GPU may be used: the device is not yet chosen. NCCL initializes on first use."""
    may_use_gpus = hardware.accelerator != "cpu" and torch.cuda.is_available() and dist.is_nccl_available()
    return "cpu:gloo,cuda:nccl" if may_use_gpus else "gloo"


@contextmanager
def _override_environment(variables: dict[str, str]) -> Iterator[None]:
    original = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original)


@contextmanager
def _start_worker(arguments: tuple, rendezvous_directory: str) -> Iterator[None]:
    """Run `run_worker` in a subprocess until exit. `arguments` go through a pipe, so the user's script is not rerun."""
    # As in the commands, a high threshold keeps the garbage collector from slowing the imports down.
    script = "import gc; gc.set_threshold(200_000); from torchreg.runtime.launcher import run_worker"
    command = [sys.executable, "-c", f"{script}; run_worker({os.getpid()}, {rendezvous_directory!a})"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, env=environment, close_fds=False, start_new_session=True
    ) as process:
        assert process.stdin
        assert process.stdout
        try:
            pickler = pickle.Pickler(process.stdin)
            # A `Spool`'s file has no path, so the worker opens the descriptor that it inherited.
            pickler.dispatch_table = copyreg.dispatch_table | {
                io.BufferedRandom: lambda file: (open, (file.fileno(), "rb"))
            }
            pickler.dump(arguments)
            process.stdin.flush()
            if not process.stdout.readline():
                raise TrainingError("A worker process could not start. Try --devices 1.")
            yield
        finally:
            process.kill()
