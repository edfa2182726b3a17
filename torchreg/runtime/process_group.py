"""Communication between the processes of one run. A single process is a group of size 1."""

import io
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torchreg.errors import InputError, TrainingError

HEARTBEAT_TIMEOUT = timedelta(seconds=45)


class ProcessGroup:
    def __init__(self, rank: int = 0, size: int = 1, local_rank: int = 0, node_count: int = 1) -> None:
        self.rank = rank
        self.size = size
        self.local_rank = local_rank
        self.node_count = node_count
        self._is_finished = False
        self._failure = ""  # the error that ends this rank
        self._peer_failure: str | None = None  # set when the heartbeats end. Empty if no rank has failed
        self._message_group: Any = None  # torch's default group, until `connect` creates a gloo group

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    @property
    def local_size(self) -> int:
        """The number of processes on this machine."""
        return self.size // self.node_count

    def all_gather[T](self, value: T) -> list[T]:
        """Return every rank's picklable `value`, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._message_group)
        return values

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Replace the contiguous `tensor` by its sum over all ranks, with the same bits on each."""
        if self.size > 1:
            dist.all_reduce(tensor, group=None if tensor.is_cuda else self._message_group)
            if tensor.is_cuda:  # an aborted NCCL operation raises no error, and leaves arbitrary values
                torch.cuda.current_stream(tensor.device).synchronize()
                if self._peer_failure:
                    self.check_peers()

    def all_equal(self, number: int) -> bool:
        """Return whether every rank passes the same `number`."""
        bounds = torch.tensor([number, -number])
        dist.all_reduce(bounds, dist.ReduceOp.MAX, self._message_group)
        return not bounds.sum()

    def broadcast[T](self, value: T, device: torch.device) -> T:
        """Return rank 0's `value`, with its tensors on `device`."""
        if self.size == 1:
            return value
        buffer = io.BytesIO()
        torch.save(value, buffer)
        return torch.load(io.BytesIO(self.all_gather(buffer.getvalue())[0]), device, weights_only=True)

    def run_with_error_broadcast[T](self, function: Callable[[], T]) -> T:
        """Call `function`. If it raises `InputError` on any rank, raise one on all ranks."""
        try:
            result = function()
        except InputError as error:
            self.all_gather(error)
            raise
        errors: list[InputError | None] = self.all_gather(None)
        for remote_error in filter(None, errors):
            raise remote_error
        return result

    def check_peers(self) -> None:
        """Raise `TrainingError` if the heartbeats have ended, because another rank has finished or failed."""
        if self._peer_failure is not None:
            cause = f" ({self._peer_failure})" if self._peer_failure else ""
            raise TrainingError(
                f"Another process of this run has stopped{cause}. Continue with --resume once it is fixed."
            )

    @contextmanager
    def connect(self, backend: str, rendezvous_path: str | None = None) -> Iterator[None]:
        """Join the other ranks and exchange heartbeats. An existing default group is reused and left open.

        The ranks find each other through the file `rendezvous_path`, or without one through torchrun's variables.
        """
        creates_default_group = not dist.is_initialized()
        if creates_default_group:
            # Not a file:// URI: torch does not decode its escapes, which a space in TMPDIR would produce.
            store = None if rendezvous_path is None else dist.FileStore(rendezvous_path, self.size)
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)
        self._message_group = dist.new_group(backend="gloo")
        heartbeat_group = dist.new_group(backend="gloo", timeout=HEARTBEAT_TIMEOUT)
        nccl_group = dist.group.WORLD if creates_default_group and "nccl" in backend else None
        heartbeat_thread = threading.Thread(
            target=self._send_heartbeats, args=(heartbeat_group, nccl_group), daemon=True
        )
        heartbeat_thread.start()
        try:
            yield
        except BaseException as error:
            if isinstance(error, RuntimeError):  # a failed collective raises this too, so check for a lost peer
                heartbeat_thread.join(timeout=1)
                self.check_peers()
            self._failure = f"rank {self.rank}: {str(error).partition('\n')[0].rstrip('.') or type(error).__name__}"
            raise
        finally:
            self._is_finished = True
            heartbeat_thread.join()
            if creates_default_group:
                dist.destroy_process_group()

    def _send_heartbeats(self, group: Any, nccl_group: Any) -> None:
        """Loop until a rank finishes or fails. This detects a failure even during a long pass with no communication."""
        failures = [""] * self.size
        try:
            while True:
                finished_count = torch.tensor(int(self._is_finished))
                dist.all_reduce(finished_count, group=group)
                if finished_count:
                    break
                time.sleep(0.1)
            dist.all_gather_object(failures, self._failure, group)
        except RuntimeError:
            failures = ["the connection was lost"]
        self._peer_failure = next(filter(None, failures), "")
        if self._peer_failure and nccl_group:  # unlike gloo, NCCL would wait for the failed rank until its timeout
            nccl_group.abort()


SINGLE_PROCESS = ProcessGroup()
