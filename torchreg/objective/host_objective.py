"""An objective whose passes run on a GPU, while its parameters and Hessians are on the host."""

from dataclasses import fields, is_dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from torchreg.model.design import Design
from torchreg.model.params import Params
from torchreg.objective.datafit import Batch
from torchreg.objective.objective import Objective
from torchreg.runtime.devices import CPU
from torchreg.runtime.transfer import copy_to_device


class HostObjective(Objective):
    """`source`, for `value_and_grad`, `line_search` and `Tolerance` with host tensors. Its terms must be few.

    A Newton step takes hundreds of operations on small tensors, and a CPU runs each faster than it launches a kernel.
    """

    def __init__(self, source: Objective) -> None:
        loss, scaler = _move_tensors((source.loss, source.scaler), CPU)
        copy = replace(source, loss=loss, penalty=replace(source.penalty, device=CPU), scaler_override=scaler)
        super().__init__(**vars(copy))
        self._source = source

    @cached_property
    def sample_batch(self) -> Batch:
        batch = self._source.sample_batch
        return _move_tensors(batch._replace(design=Design(batch.design.to_dense())), CPU)

    def to_tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array)

    def _sum_losses(self, *arguments: Any) -> Any:
        return _move_tensors(self._source._sum_losses(*_move_tensors(arguments, self.rows.device)), CPU)

    def _sum_slopes(self, *arguments: Any) -> Any:
        return self._source._sum_slopes(*_move_tensors(arguments, self.rows.device)).cpu()


def _move_tensors(value: Any, device: torch.device) -> Any:
    """Copy the tensors in any nesting of sequences and dataclasses to `device`."""
    if isinstance(value, torch.Tensor):
        return copy_to_device(value, device)
    if isinstance(value, Params):
        return value.unflatten(copy_to_device(value.flatten(), device))
    if isinstance(value, tuple | list):
        return getattr(value, "_make", tuple)(_move_tensors(item, device) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{key.name: _move_tensors(getattr(value, key.name), device) for key in fields(value)})
    return value
