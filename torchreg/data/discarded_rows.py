"""Rows of which only the counts remain, because they were reduced to moments as they were read."""

from typing import Any, NoReturn

import numpy as np
import torch

from torchreg.data.rows import Rows
from torchreg.data.split import Split
from torchreg.data.store import RowStore


class DiscardedRowStore(RowStore):
    """Its arrays have columns but no rows. A pass would silently sum nothing, so it raises."""

    def get_block(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise RuntimeError("The rows were discarded, so this step must check Objective.has_rows.")


def make_discarded_rows(fold_sizes: np.ndarray, input_count: int, target_count: int, device: torch.device) -> Rows:
    """`fold_sizes` (folds,) are the row counts."""
    y = np.empty((0, target_count) if target_count > 1 else 0)
    store = DiscardedRowStore(np.empty((0, input_count)), None, y, None)
    split = Split(0, validation_fraction=0, ordered=False, fold_count=len(fold_sizes), seed=0)
    return Rows(store, int(fold_sizes.sum()), split, range(len(fold_sizes)), fold_sizes[None], device)
