"""Protection of the caller's global state from imports, concurrent fits and forks."""

import os
import random
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from torchreg.errors import TrainingError

POLARS_WORKER_PATTERN = rb"polars-\d|async-executor|tokio-"  # thread names. An import starts only a cleanup thread
_thread_pool_owners: dict[str, int] = {}  # by library, the id of the first process that forked while it had threads


def _record_thread_pools() -> None:
    """polars starts its workers on first use. Without /proc, which lists them, its import counts as a use."""
    thread_names = b""
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # the thread has exited
            thread_names += (task / "comm").read_bytes()
    for library in {"torch", "polars"} & sys.modules.keys():
        if library == "torch" or not thread_names or re.search(POLARS_WORKER_PATTERN, thread_names):
            _thread_pool_owners.setdefault(library, os.getpid())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_record_thread_pools)


def share_across_threads(create_context: Callable[[], AbstractContextManager]) -> Callable[[], AbstractContextManager]:
    """Reference-count a process-wide context: the first thread to enter opens it, and the last to exit closes it."""
    lock = threading.Lock()
    stack = ExitStack()
    reference_count = 0

    @contextmanager
    def enter_shared_context() -> Iterator[None]:
        nonlocal reference_count
        with lock:
            if not reference_count:
                stack.enter_context(create_context())
            reference_count += 1
        try:
            yield
        finally:
            with lock:
                reference_count -= 1
                if not reference_count:
                    stack.close()

    return enter_shared_context


preserve_warning_filters = share_across_threads(warnings.catch_warnings)


@contextmanager
def isolate_imports() -> Iterator[None]:
    """Restore the warning filters and the state of `random`, which libraries change when they are imported."""
    state = random.getstate()
    try:
        with preserve_warning_filters():
            yield
    finally:
        random.setstate(state)


@contextmanager
def limit_threads_after_fork() -> Iterator[None]:
    """Run torch on one thread in a fork, which inherits torch's thread pool without its threads and would deadlock."""
    if _thread_pool_owners.get("torch") in (None, os.getpid()):
        yield
        return
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def validate_polars_not_forked() -> None:
    if _thread_pool_owners.get("polars") not in (None, os.getpid()):
        raise TrainingError(
            "Tables cannot be read in a process that was forked after polars was used. "
            "Start the workers with multiprocessing.get_context('spawn')."
        )
