"""Device selection and checks of available memory."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from torchreg.errors import InputError, ResourceLimitError

CPU = torch.device("cpu")
CUDA_START_SECONDS = 1.0  # to create the context, and to load the libraries and kernels of a first fit
MIN_GPU_FREE_BYTES = 2**30  # "auto" assumes that another job is using a GPU with less free memory
MIN_GPU_MATRIX_SIZE = 128  # from this size, a factorization on the GPU outweighs the transfers
FACTORIZATION_COPIES = 6  # the matrix, its factors and the library's workspace
UNCHECKED_HOST_BYTES = 2**27  # smaller host allocations are assumed to fit
USABLE_MEMORY_FRACTION = {"cpu": 0.7, "cuda": 0.9}  # the host also needs memory for its page cache
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
# By controller, "" in cgroups v2 and "memory" in v1: the limit and usage files, and the key of the reclaimable cache.
CGROUP_MEMORY_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def choose_device(
    accelerator: str, rank: int = 0, data: object = None, *, process_count: int = 1, saved_seconds: float = 0.0
) -> torch.device:
    """Choose the device of local process `rank` out of `process_count`. Never Apple's MPS, which has no float64.

    "auto" chooses a working GPU if `data` is already on one, or if `saved_seconds` exceeds any startup time.
    """
    is_auto = accelerator == "auto"
    data_device = get_data_device(data)
    start_seconds = 0.0 if torch.cuda.is_initialized() else CUDA_START_SECONDS
    if accelerator == "cpu" or (is_auto and data_device == CPU and saved_seconds <= start_seconds):
        return CPU
    if is_auto and (not torch.cuda.is_available() or torch.cuda.device_count() < process_count):
        return CPU
    require_gpus(max(process_count, rank + 1))
    device = data_device if data_device != CPU and process_count == 1 else torch.device("cuda", rank)
    failure = _probe_device(device)
    if is_auto:
        return CPU if failure or (data_device == CPU and get_free_memory(device) < MIN_GPU_FREE_BYTES) else device
    if failure:
        raise InputError(
            f"PyTorch {torch.__version__} cannot use {device}: {failure}. "
            "Free the GPU or install a build of PyTorch that supports it, or pass --accelerator cpu."
        )
    return device


def start_cuda_in_background(device: torch.device) -> None:
    """Initialize CUDA on another thread. `choose_device` reports any failure."""
    if not torch.cuda.is_initialized():
        threading.Thread(target=_probe_device, args=(device,)).start()


def get_data_device(data: object) -> torch.device:
    """Return the device of a CUDA tensor, and the CPU for anything else."""
    return data.device if isinstance(data, torch.Tensor) and data.is_cuda else CPU


def require_gpus(count: int) -> None:
    if count > (available_count := torch.cuda.device_count()):
        raise InputError(
            f"This run needs {count} CUDA device(s) and PyTorch finds {available_count}. "
            "Lower --devices, or pass --accelerator cpu."
        )


def choose_factorization_device(size: int, device: torch.device) -> torch.device:
    """Choose where to factorize a float64 (size, size) matrix in a fit that runs on `device`."""
    is_large = device.type == "cuda" and size >= MIN_GPU_MATRIX_SIZE
    return device if is_large and fits_in_memory(8 * FACTORIZATION_COPIES * size**2, device) else CPU


def fits_in_memory(byte_count: float, device: torch.device = CPU) -> bool:
    if device.type == "cpu" and byte_count < UNCHECKED_HOST_BYTES:
        return True
    return byte_count < USABLE_MEMORY_FRACTION[device.type] * get_free_memory(device)


def require_memory(byte_count: float, job: str, hint: str, device: torch.device = CPU) -> None:
    """Raise `ResourceLimitError` unless `byte_count` fits. `job` begins the message, and `hint` says what to change."""
    if not fits_in_memory(byte_count, device):
        location = "" if device.type == "cpu" else f" on {device}"
        free_gb = get_free_memory(device) / 1e9
        reason = f"{job} needs about {byte_count / 1e9:,.1f} GB of memory{location}, and {free_gb:,.1f} GB is free."
        raise ResourceLimitError(reason, hint)


def get_free_memory(device: torch.device) -> int:
    """Return the bytes available on a GPU, or on the host within a container's limit."""
    if device.type == "cuda":  # the driver counts the blocks in torch's cache as used
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    import psutil

    return min([psutil.virtual_memory().available, *_iter_cgroup_free_bytes()])


def _iter_cgroup_free_bytes() -> Iterator[int]:
    """Yield the bytes left below each memory limit on this process's cgroup and its ancestors."""
    membership = os.fsdecode(CGROUP_MEMBERSHIP_FILE.read_bytes()) if CGROUP_MEMBERSHIP_FILE.exists() else ""
    for controllers, cgroup in re.findall(r"^\d+:([^:]*):/(.*)", membership, re.MULTILINE):
        for controller in CGROUP_MEMORY_FILES.keys() & controllers.split(","):
            *file_names, cache_key = CGROUP_MEMORY_FILES[controller]
            for ancestor in (Path(cgroup), *Path(cgroup).parents):
                directory = CGROUP_ROOT / controller / ancestor
                with suppress(OSError, ValueError):  # a container does not mount this cgroup, or the limit is "max"
                    limit, usage = (int((directory / name).read_text()) for name in file_names)
                    statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                    yield max(0, limit - usage + int(statistics.get(cache_key, 0)))


@contextmanager
def convert_gpu_memory_errors() -> Iterator[None]:
    """Convert CUDA out-of-memory errors to `ResourceLimitError`. cuBLAS and cuSOLVER raise a plain `RuntimeError`."""
    try:
        yield
    except RuntimeError as error:
        is_from_cuda = any(text in str(error) for text in ("CUDA error: out of memory", "_STATUS_ALLOC_FAILED"))
        if not (is_from_cuda or isinstance(error, torch.OutOfMemoryError)):
            raise
        raise ResourceLimitError("The GPU ran out of memory.", "Free some of it, or pass --accelerator cpu.") from None


def _probe_device(device: torch.device) -> str | None:
    """Run a kernel and return its error message, if any. Nothing else detects an unsupported, full or locked GPU."""
    try:
        torch.ones(1, dtype=torch.float64, device=device).add_(1).item()
    except RuntimeError as error:
        return str(error).partition("\n")[0].rstrip(".")
    return None
