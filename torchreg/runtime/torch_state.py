"""Isolation from torch's ambient state: the default device and dtype, autocast and inference mode."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import NamedTuple

import torch

from torchreg.runtime.devices import CPU

AUTOCAST_DEVICE_TYPES = ("cpu", "cuda")


class TorchState(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    autocast_flags: tuple[bool, ...]  # for `AUTOCAST_DEVICE_TYPES`
    is_inference_mode: bool
    is_grad_enabled: bool


_caller_state = ContextVar[TorchState | None]("caller_state", default=None)


@contextmanager
def isolate_torch_state() -> Iterator[None]:
    """Create ordinary tensors on the CPU, in at least float32 and without autocast. The grad mode stays the caller's.

    The default dtype is process-wide, so only one of less than 32 bits is replaced.
    """
    state = _get_state()
    dtype = torch.float32 if state.dtype.itemsize < 4 else state.dtype
    isolated = TorchState(CPU, dtype, (False, False), False, state.is_grad_enabled)
    with _apply_state(isolated, state) as stack:
        stack.callback(_caller_state.reset, _caller_state.set(_caller_state.get() or state))
        yield


def isolate_methods[T: type](cls: T) -> T:
    """Run the methods and properties of `cls` in `isolate_torch_state`, except those with a private name."""
    for name, member in list(vars(cls).items()):
        if isinstance(member, property) and member.fget:
            setattr(cls, name, property(isolate_torch_state()(member.fget)))
        elif inspect.isfunction(member) and name != "__init__" and (name[0] != "_" or name[-1] == "_"):
            setattr(cls, name, isolate_torch_state()(member))
    return cls


def iterate_in_caller_state[T](items: Iterable[T]) -> Iterator[T]:
    """Produce each of the user's `items` in the state that the outermost `isolate_torch_state` replaced."""
    state = _caller_state.get() or _get_state()
    if state.device.type == "meta":  # it holds no values, not even a DataLoader's seed
        state = state._replace(device=CPU)
    source = ((item,) for item in chain(items))  # `chain` defers `iter(items)`, and None marks the end
    while True:
        with _apply_state(state, _get_state()):
            wrapped_item = next(source, None)
        if wrapped_item is None:
            return
        yield wrapped_item[0]


def _get_state() -> TorchState:
    autocast_flags = tuple(map(torch.is_autocast_enabled, AUTOCAST_DEVICE_TYPES))
    modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    return TorchState(torch.get_default_device(), torch.get_default_dtype(), autocast_flags, *modes)


def _apply_state(state: TorchState, current: TorchState) -> ExitStack:
    """Change what differs from `current`, and return the stack that restores it."""
    stack = ExitStack()
    if state == current:
        return stack
    if state.device != current.device:
        stack.enter_context(state.device)
    if state.dtype != current.dtype:
        torch.set_default_dtype(state.dtype)
        stack.callback(torch.set_default_dtype, current.dtype)
    for device_type, is_enabled in zip(AUTOCAST_DEVICE_TYPES, state.autocast_flags, strict=True):
        stack.callback(torch.set_autocast_enabled, device_type, torch.is_autocast_enabled(device_type))
        torch.set_autocast_enabled(device_type, is_enabled)
    stack.enter_context(torch.inference_mode(state.is_inference_mode))
    stack.enter_context(torch.set_grad_enabled(state.is_grad_enabled))
    return stack
