"""Two simulated CUDA devices for a CPU-only torch: `python tests/simulated_cuda.py -m MODULE [ARGUMENTS]`.

Tensors hold real CPU data. Torch's C++ sees them on a PrivateUse1 device, and Python on cuda:0 or cuda:1.
They reject NumPy conversion and mixed devices as CUDA does, and count synchronizations and transferred bytes.
A copy from pinned memory runs as late as the stream allows, so overwriting its source too early gives wrong values.

The simulator follows torch's source and documentation. It shows nothing about real kernels, speed or NCCL.
"""

import contextlib
import functools
import runpy
import sys
import threading
import weakref
from collections import Counter
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map

CPU = torch.device("cpu")
DEVICE_COUNT = 2
COUNTS = Counter()  # by event name
SYNCHRONIZING_OPS = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_unique2", "unique_consecutive"),
    *("bincount", "_linalg_eigh", "_linalg_svd", "linalg_pinv", "_linalg_check_errors"),
}
INDEXING_OPS = {"index", "index_put", "index_put_", "_index_put_impl_"}
FLOATING_POINT_OPS = {"mm", "bmm", "mv", "dot", "addmm", "addmm_", "addmv", "baddbmm"}  # a CPU also takes integers
ATOMIC_OPS = {"scatter_add", "scatter_add_", "index_add", "index_add_"}
NONDETERMINISTIC_OPS = {"aten.median.dim", "aten.nanmedian.dim", "aten.histc.default", "aten.put_.default"}
TF32_MASK = -(2**13)  # the bits of a float32 that a product reads once the user enables TF32


@dataclass
class GpuState:
    """What a test may set or inspect."""

    free_bytes: int = 24 * 2**30  # as the driver reports them
    max_allocation_bytes: int = 2**31
    is_supported: bool = True
    is_initialized: bool = True
    raises_on_sync: bool = False
    peak_pinned_bytes: int = 0


GPU_STATE = GpuState()
is_installed = False
_pinned_bytes = {}  # the size of each live pinned storage, by its address


def count_event(name, amount=1):
    if name == "syncs" and amount and GPU_STATE.raises_on_sync:
        raise RuntimeError("called a synchronizing CUDA operation")
    COUNTS[name] += amount


class Event:
    """Completes once the stream has run the first `copy_count` copies that were ever queued."""

    def __init__(self, copy_count):
        self.copy_count = copy_count

    def synchronize(self):
        STREAM.run_copies(self.copy_count)


class Stream:
    """The queue of asynchronous copies. Any other operation runs them first."""

    def __init__(self):
        self._pending_copies = []
        self._completed_count = 0
        self._lock = threading.RLock()

    def enqueue_copy(self, copy):
        with self._lock:
            self._pending_copies.append(copy)

    def record_event(self):
        with self._lock:
            return Event(self._completed_count + len(self._pending_copies))

    def synchronize(self):
        count_event("syncs")
        self.run_copies()

    def run_copies(self, total_count=float("inf")):
        with self._lock:
            while self._pending_copies and self._completed_count < total_count:
                self._pending_copies.pop(0)()
                self._completed_count += 1


STREAM = Stream()


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device = property(lambda self: torch.device("cuda", self.device_index))
    is_cuda = property(lambda self: True)

    def __new__(cls, host_tensor, device_index):
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            host_tensor.shape,
            strides=host_tensor.stride(),
            storage_offset=host_tensor.storage_offset(),
            dtype=host_tensor.dtype,
            device=f"sim:{device_index}",
        )
        self.host_tensor, self.device_index = host_tensor, device_index
        return self

    def numpy(self, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")

    def __setitem__(self, index, value):  # CUDA copies a host scalar into one element synchronously
        count_event("syncs", isinstance(index, int) and self.ndim == 1 and not isinstance(value, torch.Tensor))
        super().__setitem__(index, value)

    def tolist(self):
        return self.detach().cpu().tolist()

    def __repr__(self):
        return f"SimulatedTensor({self.host_tensor}, {self.device_index})"

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        if name == "copy_":
            return _copy_tensor(*args)
        tensors = []
        host_args = _unwrap_argument(args, tensors)
        host_kwargs = {key: _unwrap_argument(value, tensors) for key, value in kwargs.items()}
        if not op.is_view:
            count_event("launches", "empty" not in name)
            STREAM.run_copies()
            _validate_operation(op, name, args, kwargs, tensors)
        if name in ATOMIC_OPS and not torch.are_deterministic_algorithms_enabled():  # the additions run in any order
            host_args[2:] = [tensor.flip(host_args[1] if tensor.ndim > 1 else 0) for tensor in host_args[2:]]
        is_float32_product = name in ("mm", "bmm") and host_args[0].dtype == torch.float32
        if is_float32_product and torch.get_float32_matmul_precision() != "highest":
            host_args = [(factor.view(torch.int32) & TF32_MASK).view(torch.float32) for factor in host_args]
        result = op(*host_args, **host_kwargs)
        if ("out" in kwargs or name.endswith("_")) and op._schema.is_mutable:
            mutated = kwargs.get("out", args[0])
            if torch.Tag.inplace_view in op.tags:  # such as squeeze_, which must change the wrapper's shape too
                with torch.utils._mode_utils.no_dispatch(), torch._C._PreserveDispatchKeyGuard():
                    torch._C._set_meta_in_tls_dispatch_include(True)
                    op(*args, **kwargs)
            assert mutated.shape == result.shape, f"the simulator does not support {op}"
            return mutated
        if (device := kwargs.get("device")) is not None:
            return result if device == CPU else _wrap_result(result, device.index or 0, op.is_view)
        device_index = next(tensor.device_index for tensor in tensors if isinstance(tensor, SimulatedTensor))
        return _wrap_result(result, device_index, op.is_view)


def _unwrap_argument(value, tensors):
    """Return the equivalent of `value` on the host, and append the tensors in it to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.host_tensor if isinstance(value, SimulatedTensor) else value
    if isinstance(value, (list, tuple)):
        return [_unwrap_argument(item, tensors) for item in value]
    return CPU if isinstance(value, torch.device) else value


def _wrap_result(result, device_index, is_view=False):
    if isinstance(result, (list, tuple)):
        return type(result)(_wrap_result(item, device_index, is_view) for item in result)
    if not isinstance(result, torch.Tensor):
        return result
    if not is_view and result.nbytes > GPU_STATE.max_allocation_bytes:
        count_event("out of memory")
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {result.nbytes} bytes")
    return SimulatedTensor(result, device_index)


def _copy_tensor(destination, source, non_blocking=False):
    is_upload, is_download = (not isinstance(tensor, SimulatedTensor) for tensor in (source, destination))
    count_event("bytes uploaded", destination.nbytes if is_upload else 0)
    count_event("bytes downloaded", destination.nbytes if is_download else 0)
    host_destination, host_source = (getattr(tensor, "host_tensor", tensor) for tensor in (destination, source))
    if is_upload and non_blocking and source.is_contiguous() and source.untyped_storage().data_ptr() in _pinned_bytes:
        host_destination.fill_(torch.nan if host_destination.is_floating_point() else 1)
        STREAM.enqueue_copy(torch.inference_mode()(functools.partial(host_destination.copy_, host_source)))
    else:
        count_event("syncs", is_upload or is_download)
        STREAM.run_copies()
        host_destination.copy_(host_source)
    return destination


@functools.cache
def _has_cuda_kernel(op):
    """Ask torch's dispatcher, which knows the answer without a GPU if torch was built with CUDA."""
    return not torch.version.cuda or torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CUDA")


def _validate_operation(op, name, args, kwargs, tensors):
    """Raise the errors that CUDA would raise for `op`, and count its synchronizations."""
    if not GPU_STATE.is_supported:
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nAdvice follows.")
    if not _has_cuda_kernel(op):
        raise NotImplementedError(f"Could not run {op} with arguments from the 'CUDA' backend")
    if name in FLOATING_POINT_OPS and not tensors[0].is_floating_point():
        raise NotImplementedError(f"{op} on CUDA is not implemented for {tensors[0].dtype}")
    if name == "_to_copy" and kwargs.get("device") == CPU:
        count_event("bytes downloaded", args[0].nbytes)
        count_event("syncs")
    if torch.are_deterministic_algorithms_enabled():
        adds_floats = (name == "cumsum" and args[0].is_floating_point()) or (name == "bincount" and len(tensors) > 1)
        if adds_floats or str(op) in NONDETERMINISTIC_OPS:
            raise RuntimeError(f"{op} on CUDA does not have a deterministic implementation")
    has_mask = name in INDEXING_OPS and any(index is not None and index.dtype == torch.bool for index in args[1])
    if name in SYNCHRONIZING_OPS or has_mask or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        count_event("syncs")
    if len({getattr(tensor, "device_index", None) for tensor in tensors}) <= 1:
        return
    if name in INDEXING_OPS and isinstance(args[0], SimulatedTensor):  # host indices and host scalars are uploaded
        uploaded = [t for t in tensors if t.is_cpu and (not t.ndim or any(t is index for index in args[1]))]
        count_event("syncs", any(tensor.ndim for tensor in uploaded))
        tensors = [t for t in tensors if not any(t is other for other in uploaded)]
    elif (torch.Tag.pointwise in op.tags or name == "fill_") and not (op._schema.is_mutable and args[0].is_cpu):
        tensors = [tensor for tensor in tensors if tensor.ndim or not tensor.is_cpu]
    if len(devices := {tensor.device for tensor in tensors}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {devices}")


def _mark_pinned(tensor):
    storage = tensor.untyped_storage()
    _pinned_bytes[storage.data_ptr()] = storage.nbytes()
    GPU_STATE.peak_pinned_bytes = max(GPU_STATE.peak_pinned_bytes, sum(_pinned_bytes.copy().values()))
    weakref.finalize(storage, _pinned_bytes.pop, storage.data_ptr(), None)
    return tensor


def _pin_memory(tensor):
    """Copy with the same shape and strides, so a view of a few rows may take as much memory as its base."""
    return _mark_pinned(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor))


def _get_cuda_index(value):
    """Return the index of the CUDA device that `value` names, or None."""
    if isinstance(value, (torch.device, str)) and str(value).startswith(("cuda", "sim")):
        return torch.device(value).index or 0
    return None


def _translate_device(value):
    return value if (index := _get_cuda_index(value)) is None else torch.device("sim", index)


def _translate_device_arguments(function):
    return lambda *args, **kwargs: function(
        *map(_translate_device, args), **{key: _translate_device(value) for key, value in kwargs.items()}
    )


def _wrap_factory(factory):
    def create_tensor(*args, device=None, pin_memory=False, **kwargs):
        if (index := _get_cuda_index(device)) is None:
            tensor = factory(*args, device=device, **kwargs)
            return _mark_pinned(tensor) if pin_memory else tensor
        return create_on_device(factory, index, args, kwargs)

    return create_tensor


def create_on_device(factory, device_index, args, kwargs):
    count_event("launches", factory.__name__ != "empty")
    return _wrap_result(factory(*args, **kwargs), device_index)


def _register_kernels():
    def create_empty(size, stride=None, dtype=None, device=None, **_):
        tensor = torch.empty(size, dtype=dtype) if stride is None else torch.empty_strided(size, stride, dtype=dtype)
        return _wrap_result(tensor, device.index or 0)

    def copy_from(source, destination, non_blocking=False):
        return _copy_tensor(destination, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl("empty_strided", create_empty, "PrivateUse1")
    library.impl("empty.memory_format", create_empty, "PrivateUse1")
    library.impl("_copy_from", copy_from, "PrivateUse1")
    return library


def _patch_cuda_module():
    return_values = {
        "is_available": True,
        "stream": contextlib.nullcontext(),
        "device_count": DEVICE_COUNT,
        "current_device": 0,
        "current_stream": STREAM,
        "get_device_name": "a simulated device",
        "get_device_capability": (7, 5),
        "get_rng_state_all": [],
        "is_current_stream_capturing": False,
        **dict.fromkeys(("memory_reserved", "memory_allocated", "_exchange_device", "_maybe_exchange_device"), 0),
        **dict.fromkeys(("set_device", "set_rng_state_all", "empty_cache", "synchronize")),
    }
    for name, value in return_values.items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    torch.cuda.is_initialized = lambda: GPU_STATE.is_initialized
    torch.cuda.mem_get_info = lambda *_: (GPU_STATE.free_bytes, GPU_STATE.free_bytes)
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(GPU_STATE, "raises_on_sync", mode == "error")


def _patch_collectives():
    """Let gloo stand in for NCCL."""
    host_all_reduce = torch.distributed.all_reduce

    def all_reduce(tensor, *args, **kwargs):
        if not isinstance(tensor, SimulatedTensor):
            return host_all_reduce(tensor, *args, **kwargs)
        if not tensor.is_contiguous():
            raise ValueError("Tensors must be contiguous")
        count_event("device all_reduce calls")
        STREAM.run_copies()
        return host_all_reduce(tensor.host_tensor, *args, **kwargs)

    torch.distributed.all_reduce = all_reduce
    torch.distributed.is_nccl_available = lambda: False


def install():
    """Patch torch irreversibly. Call it in a dedicated process."""
    global _library, is_installed
    import lightning.fabric.accelerators.cuda as fabric_cuda
    import lightning.pytorch.accelerators.cuda as lightning_cuda

    torch.utils.backend_registration._setup_privateuseone_for_python_backend("sim")
    # Autograd has a thread for the first device only.
    torch.autograd.backward = torch.autograd.set_multithreading_enabled(False)(torch.autograd.backward)
    _library = _register_kernels()  # the kernels stay registered while this reference exists
    is_installed = True
    for owner, names in (
        (torch.Tensor, ("to", "new_empty", "new_zeros")),
        (torch, ("tensor", "as_tensor", "zeros_like", "ones_like", "empty_like")),
    ):
        for name in names:
            setattr(owner, name, _translate_device_arguments(getattr(owner, name)))
    for name in ("empty", "zeros", "ones", "full", "arange", "linspace", "eye", "randn", "rand", "randperm"):
        setattr(torch, name, _wrap_factory(getattr(torch, name)))
    torch.Tensor.pin_memory = _pin_memory
    torch.Tensor.cuda = lambda self, index=0: self.to(f"cuda:{index}")
    host_load = torch.load

    def load(file, map_location=None, **kwargs):
        device = map_location or CPU
        return tree_map(lambda t: t.to(device) if isinstance(t, torch.Tensor) else t, host_load(file, CPU, **kwargs))

    torch.load = load
    _patch_cuda_module()
    _patch_collectives()
    lightning_cuda._clear_cuda_memory = fabric_cuda._clear_cuda_memory = lambda: None


if __name__ == "__main__":
    import simulated_cuda  # tests import this module by name, which is a different object from `__main__`

    if sys.argv[1:2] != ["-m"]:
        sys.exit(__doc__)
    simulated_cuda.install()
    del sys.argv[:2]
    sys.path.insert(0, "")
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
