"""Thread pools that keep results in order and memory bounded."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

import torch
from threadpoolctl import ThreadpoolController

_blas_limit_lock = threading.Lock()


@functools.cache
def _get_controller(user_api: str) -> ThreadpoolController:
    return ThreadpoolController().select(user_api=user_api)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, so only the lock holder sets and resets it."""
    if not _blas_limit_lock.acquire(blocking=False):
        yield
        return
    try:
        with _get_controller("blas").limit(limits=1):
            yield
    finally:
        _blas_limit_lock.release()


@functools.cache
def _get_pool(name: str, worker_count: int, is_serial: bool, process_id: int) -> ThreadPoolExecutor:
    """Cached, because a new thread's first products are slow. `process_id` only gives a fork a separate cache entry."""

    def initialize_thread() -> None:
        torch.get_num_threads()  # torch sets a thread's count on first use, which would undo the limit
        _get_controller("openmp").limit(limits=1)  # OpenMP's limit is per thread

    return ThreadPoolExecutor(worker_count, f"torchreg-{name}", initialize_thread if is_serial else None)


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Map `function` over `items` in order, on as many threads as torch uses, each with single-threaded arithmetic.

    One block per core scales better than all cores on each block, and the fixed order makes sums reproducible.
    """
    worker_count = torch.get_num_threads()
    with limit_blas_threads():
        yield from map_in_pool(function, items, "compute", worker_count, lookahead=2 * worker_count)


def map_in_pool[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    name: str,
    worker_count: int,
    lookahead: int = 0,
    is_serial: bool = True,
) -> Iterator[R]:
    """Map `function` over `items` in order on the pool `name`, `lookahead` (default: `worker_count`) items ahead.

    With `is_serial`, each worker's torch operations are single-threaded. A call from the same pool uses no threads.
    """
    if worker_count == 1 or threading.current_thread().name.startswith(f"torchreg-{name}"):
        yield from map(function, items)
        return
    pool = _get_pool(name, worker_count, is_serial, os.getpid())
    pending = deque[Future[R]]()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > (lookahead or worker_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])


def bind_current_stream[**P, R](function: Callable[P, R], device: torch.device) -> Callable[P, R]:
    """Make `function` use the caller's stream of `device` on any thread. Each thread has its own current stream."""
    if device.type != "cuda":
        return function
    stream = torch.cuda.current_stream(device)

    def call_in_stream(*args: P.args, **kwargs: P.kwargs) -> R:
        with torch.cuda.device(device), torch.cuda.stream(stream):  # `stream` alone would create a context on GPU 0
            return function(*args, **kwargs)

    return call_in_stream


def prefetch_items[T](items: Iterable[T]) -> Iterator[T]:
    """Produce the next item on another thread while the caller processes the current one."""
    source = ((item,) for item in items)  # wrapped, so that None can mark the end
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(next, source, None)
        while (wrapped_item := future.result()) is not None:
            future = pool.submit(next, source, None)
            yield wrapped_item[0]
