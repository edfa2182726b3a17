"""Files of arrays: .npy, .npz, .safetensors and .pt. No code in a file is executed."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchreg.data.storage import DiskArray
from torchreg.io.columns import translate_read_errors


def open_npy(path: Path) -> DiskArray:
    """Read only the header. Raise InputError unless the array is numeric and has at least one element."""
    with translate_read_errors(str(path), "a .npy array of numbers"):
        array = np.lib.format.open_memmap(path, "r")
        if array.dtype.kind not in "biuf" or not array.size:
            raise ValueError(f"it holds {array.size} values of type {array.dtype}")
    return DiskArray(str(path), array.dtype, array.shape, array.offset, "C" if array.flags.c_contiguous else "F")


def read_arrays(path: Path) -> Any:
    """Load a .npz, .safetensors or .pt file: a dictionary of arrays, a sparse matrix, or one or more tensors."""
    suffix = path.suffix.lower()
    with translate_read_errors(str(path), f"a {suffix} file of arrays"):
        if suffix == ".safetensors":
            from safetensors.torch import load_file

            return dict(sorted(load_file(path).items()))
        if suffix == ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                if not {"format", "shape", "data"} <= set(arrays):
                    return dict(arrays)
            from scipy.sparse import load_npz

            return load_npz(path)
        try:
            contents = torch.load(path, "cpu", weights_only=True)
        except pickle.UnpicklingError:  # torch's message recommends weights_only=False, which is unsafe
            contents = None
        if isinstance(contents, dict):
            is_valid = all(isinstance(column, torch.Tensor | list) for column in contents.values())
        else:
            is_valid = all(map(torch.is_tensor, contents if isinstance(contents, tuple | list) else [contents]))
        if not is_valid:
            raise ValueError("it holds no tensor, (x, y) pair or dictionary of tensors")
        return contents
