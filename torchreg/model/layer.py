"""The base class of the model's layers, which maps attribute names to the keys of the saved format."""

from typing import Any, ClassVar, Self

import torch
from torch import nn


def alias_buffer(key: str) -> Any:
    """Return a property that reads and writes the buffer `key`, whose name is fixed because it is a saved key."""
    return property(lambda layer: getattr(layer, key), lambda layer, tensor: setattr(layer, key, tensor))


def is_tracing(*tensors: torch.Tensor | None) -> bool:
    """Whether code must not branch on `tensors`, as in `torch.export`, `torch.compile` and `torch.vmap`."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return any(tensor is not None and torch.func.debug_unwrap(tensor) is not tensor for tensor in tensors)


class Layer(nn.Module):
    """A module whose buffers may be None until they are fitted, or loaded from a `state_dict` with any shape.

    Saved runs and users' checkpoints contain the buffers' names and the config keys, so neither may be renamed.
    """

    CONFIG_KEYS: ClassVar[dict[str, str]] = {}  # constructor parameter, also an attribute -> `to_config` key
    OPTIONAL_BUFFERS: ClassVar[tuple[str, ...]] = ()  # set to None by a `state_dict` that lacks them

    def to_config(self) -> dict[str, Any]:
        """Return the constructor's arguments as JSON-compatible data. Fitted values are in the `state_dict`."""
        return {key: getattr(self, name) for name, key in self.CONFIG_KEYS.items()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """The inverse of `to_config`."""
        names = {key: name for name, key in cls.CONFIG_KEYS.items()}
        return cls(**{names.get(key, key): value for key, value in config.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for name, buffer in self._buffers.items():
            if buffer is None or name in self.OPTIONAL_BUFFERS:
                saved = state_dict.get(prefix + name)
                device = None if buffer is None else buffer.device
                self._buffers[name] = None if saved is None else torch.empty_like(saved, device=device)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
