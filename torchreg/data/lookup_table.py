"""A host array that is indexed on whichever device the indices are."""

import numpy as np
import torch
from torch import Tensor

from torchreg.linalg.dispatch import NativeArray, convert_like


class LookupTable:
    """`values` is uploaded once to each GPU that reads it."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self._device_copies: dict[torch.device, Tensor] = {}

    def take(self, indices: NativeArray) -> NativeArray:
        """Return `values[indices]` for a vector of non-negative `indices`, as an array of the same kind."""
        if not isinstance(indices, Tensor):
            return self.values.take(indices)
        if indices.device not in self._device_copies:
            self._device_copies[indices.device] = convert_like(self.values, indices)
        return self._device_copies[indices.device].index_select(0, indices.long())
