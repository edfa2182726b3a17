"""Spool 16-bit inputs in 16 bits, although their validation reads them as float32."""

from typing import Any

import numpy as np
import torch

from torchreg.data.storage import DiskArray, Spool, as_tensor

HALF_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class Bfloat16DiskArray(DiskArray):
    """NumPy has no bfloat16, so the file is mapped as int16, and a read returns a tensor."""

    def __getitem__(self, rows: slice | np.ndarray) -> Any:
        return as_tensor(super().__getitem__(rows)).view(torch.bfloat16)


class HalfSpool(Spool):
    """Takes chunks whose values `half_dtype` represents exactly."""

    def __init__(self, half_dtype: torch.dtype, memory_limit: float | None) -> None:
        super().__init__(memory_limit)
        self.half_dtype = half_dtype

    def append(self, chunk: np.ndarray) -> None:
        values = as_tensor(chunk).to(self.half_dtype)
        super().append((values if self.half_dtype == torch.float16 else values.view(torch.int16)).numpy())

    def finish(self) -> Any:
        array = super().finish()
        if self.half_dtype == torch.float16:
            return array
        return (
            Bfloat16DiskArray(**vars(array)) if isinstance(array, DiskArray) else as_tensor(array).view(torch.bfloat16)
        )


def get_half_dtype(values: Any) -> torch.dtype | None:
    """Return the dtype of a 16-bit floating-point array or tensor, and None for anything else."""
    dtype = getattr(values, "dtype", None)
    return HALF_DTYPES.get(str(dtype).removeprefix("torch.")) if getattr(dtype, "itemsize", 0) == 2 else None


def create_spool(source: Any, memory_limit: float | None) -> Spool:
    """Return a spool for values that come from the array or tensor `source`."""
    half_dtype = get_half_dtype(source)
    return Spool(memory_limit) if half_dtype is None else HalfSpool(half_dtype, memory_limit)
