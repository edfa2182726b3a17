"""Estimate a call's time on an H100 from its operations on the simulated device.

The host's time is measured. Kernels and transfers are priced at nominal rates, and nothing is assumed to overlap.
The model shows where the host is the limit. It cannot show that a kernel is slow.
"""

import ctypes
import time
from collections import Counter
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from tests import simulated_cuda

MEMORY_RATE, UPLOAD_RATE, DOWNLOAD_RATE = 2.5e12, 25e9, 5e9  # bytes a second
FLOP_RATES = {torch.float64: 55e12, torch.float32: 45e12, torch.bfloat16: 700e12, torch.float16: 700e12}
LAUNCH_SECONDS, SYNC_SECONDS = 6e-6, 15e-6
PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"}
FACTORIZATION_SECONDS = {  # for one matrix, by its size
    "_linalg_eigh": lambda size: 1.2e-5 * size + 2e-12 * size**3,
    "linalg_cholesky_ex": lambda size: 1e-6 * size + 3e-14 * size**3,
}
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # options of glibc's mallopt


@dataclass
class Cost:
    host_seconds: float  # outside the device's operations
    kernel_seconds: float
    launch_count: int
    sync_count: int
    uploaded_bytes: int
    downloaded_bytes: int

    @property
    def seconds(self):
        transfers = self.uploaded_bytes / UPLOAD_RATE + self.downloaded_bytes / DOWNLOAD_RATE
        overhead = self.launch_count * LAUNCH_SECONDS + self.sync_count * SYNC_SECONDS
        return self.host_seconds + self.kernel_seconds + transfers + overhead


def estimate_kernel_seconds(name, inputs, outputs):
    if name in FACTORIZATION_SECONDS:
        return FACTORIZATION_SECONDS[name](inputs[0].shape[-1]) * inputs[0].shape[:-2].numel()
    if "empty" in name:
        return 0.0
    if name.startswith(("index", "gather")) and not name.endswith("_"):  # reads only what it returns
        inputs = outputs
    seconds = sum(tensor.nbytes for tensor in inputs + outputs) / MEMORY_RATE
    if name in PRODUCTS:
        seconds = max(seconds, 2 * outputs[0].numel() * inputs[-1].shape[-2] / FLOP_RATES[inputs[-1].dtype])
    return seconds


class CostModel:
    """Installs the simulator in this process, as an H100, and records each of its operations."""

    def __init__(self, clock=time.perf_counter):
        self._clock = clock
        self._totals = Counter()
        self._dispatch_seconds = 0.0
        simulated_cuda.install()
        simulated_cuda.GPU_STATE.free_bytes, simulated_cuda.GPU_STATE.max_allocation_bytes = 78 * 2**30, 2**36
        torch.cuda.get_device_capability = lambda *_: (9, 0)
        # Keep freed memory, as CUDA's allocator does. Unmapping the simulator's tensors would count as host time.
        for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)
        self._dispatch = simulated_cuda.SimulatedTensor.__torch_dispatch__
        simulated_cuda.SimulatedTensor.__torch_dispatch__ = classmethod(lambda _, *args: self._record_operation(*args))
        self._create_on_device = simulated_cuda.create_on_device
        simulated_cuda.create_on_device = self._record_factory
        # Entering and leaving a Python tensor subclass takes time that a real device does not.
        probe = torch.ones(4).cuda()
        costs = [self.estimate_cost(lambda: [probe.neg() for _ in range(1000)]) for _ in range(3)]
        self._dispatch_seconds = min(cost.host_seconds for cost in costs) / 1000

    def estimate_cost(self, call):
        counts, totals = simulated_cuda.COUNTS, self._totals
        counts.clear()
        totals.clear()
        start = self._clock()
        call()
        host_seconds = self._clock() - start - totals["simulator seconds"]
        transfers = counts["bytes uploaded"], counts["bytes downloaded"]
        return Cost(host_seconds, totals["kernel seconds"], counts["launches"], counts["syncs"], *transfers)

    def _record_operation(self, op, types, args=(), kwargs=None):
        start = self._clock()
        result = self._dispatch(op, types, args, kwargs)
        if not op.is_view:
            inputs, outputs = (
                [leaf for leaf in tree_leaves(tree) if isinstance(leaf, simulated_cuda.SimulatedTensor)]
                for tree in (args, result)
            )
            self._totals["kernel seconds"] += estimate_kernel_seconds(op.overloadpacket.__name__, inputs, outputs)
        self._totals["simulator seconds"] += self._clock() - start + self._dispatch_seconds
        return result

    def _record_factory(self, factory, *arguments):
        start = self._clock()
        result = self._create_on_device(factory, *arguments)
        self._totals["kernel seconds"] += estimate_kernel_seconds(factory.__name__, [], [result])
        self._totals["simulator seconds"] += self._clock() - start
        return result
