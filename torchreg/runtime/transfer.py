"""Copies from the host to a GPU, in chunks that several threads pass through bounded pinned memory."""

import math
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from torchreg.runtime.threads import map_in_pool

CHUNK_BYTES = 2**23  # large enough for a copy to reach the bandwidth of the bus
COPY_THREAD_COUNT = 8  # one thread copies host memory at a fraction of that bandwidth
MAX_PENDING_CHUNKS = 8

_pending_copies: deque[torch.cuda.Event] = deque()


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. The caller may modify `tensor` as soon as this returns."""
    if tensor.device == device:
        return tensor
    if not (tensor.is_cpu and device.type == "cuda" and tensor.numel()) or tensor.requires_grad:
        return tensor.to(device)
    if tensor.ndim == 2 and tensor.stride(0) < tensor.stride(1) and len(tensor) * tensor.itemsize <= CHUNK_BYTES:
        return copy_to_device(tensor.T, device).T  # stay column-major, so that nothing is transposed
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if tensor.nbytes <= CHUNK_BYTES:
        _enqueue_upload(_copy_to_pinned(tensor), result)
    else:
        source, destination = (tensor.view(-1), result.view(-1)) if tensor.is_contiguous() else (tensor, result)
        upload_rows(source.__getitem__, destination)
    return result


def upload_rows(read_rows: Callable[[slice], Tensor], destination: Tensor) -> None:
    """Fill `destination`, on a GPU, with the host tensors that `read_rows` returns for slices of its rows.

    Threads read and pin the next chunks while the caller's stream copies earlier ones.
    """
    step = max(1, CHUNK_BYTES // max(1, destination.itemsize * math.prod(destination.shape[1:])))
    slices = [slice(start, min(start + step, len(destination))) for start in range(0, len(destination), step)]
    pinned_chunks = map_in_pool(lambda rows: _copy_to_pinned(read_rows(rows)), slices, "copy", COPY_THREAD_COUNT)
    for rows, pinned in zip(slices, pinned_chunks, strict=True):
        _enqueue_upload(pinned, destination[rows])


def _copy_to_pinned(tensor: Tensor) -> Tensor:
    """Return a dense copy, row-major or column-major like `tensor`. `pin_memory()` would keep the gaps of a view."""
    if tensor.ndim == 2 and tensor.stride(0) < tensor.stride(1):
        return _copy_to_pinned(tensor.T).T
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)


def _enqueue_upload(pinned: Tensor, destination: Tensor) -> None:
    """Block only while more than `MAX_PENDING_CHUNKS` are queued. Torch reuses the buffer of each completed copy."""
    if not pinned.is_contiguous():  # torch would transpose a column-major source on the host, in pageable memory
        pinned, destination = pinned.T, destination.T
    destination.copy_(pinned, non_blocking=True)
    if pinned.nbytes > CHUNK_BYTES // 256:  # the depth of CUDA's launch queue bounds the smaller buffers
        _pending_copies.append(torch.cuda.current_stream(destination.device).record_event())
        if len(_pending_copies) > MAX_PENDING_CHUNKS:
            _pending_copies.popleft().synchronize()
