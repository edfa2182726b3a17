"""The largest elements of a native array."""

import numpy as np

from torchreg.linalg.dispatch import NativeArray, to_numpy


def find_largest_indices(values: NativeArray, count: int) -> np.ndarray:
    """Return the ascending host indices of the `count` largest `values`. Ties break the same way in every run."""
    if isinstance(values, np.ndarray):
        return np.sort(np.argpartition(-values, count - 1)[:count])
    return np.sort(to_numpy(values.argsort(descending=True, stable=True)[:count]))
