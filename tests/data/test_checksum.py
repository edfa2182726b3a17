"""Checkpoints store the checksum, so it must keep the values that release 0.2.0 computed."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from torchreg.data.checksum import compute_checksums
from torchreg.data.rows import Rows
from torchreg.data.store import RowStore


@pytest.mark.parametrize(("convert", "expected"), [(np.asarray, 9545579638), (csr_array, 5688913539)])
def test_checksum_of_several_blocks_is_unchanged(convert, expected):
    x = np.arange(300_000.0).reshape(-1, 3) % 7
    y = np.arange(len(x), dtype=float)
    assert compute_checksums(Rows(RowStore(convert(x), None, y, None), len(y)), is_resumed=True) == [expected] * 2
