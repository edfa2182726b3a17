"""`Spool` and `DiskArray` keep values intact, and retain no memory beyond the selected values."""

import weakref
from pathlib import Path

import numpy as np
import pytest

from torchreg.data.storage import Spool
from torchreg.io.readers.array_files import open_npy


def test_spool_releases_the_base_array_of_a_view():
    table = np.eye(4)
    spool = Spool()
    spool.append(table[1])
    reference = weakref.ref(table)
    del table
    assert reference() is None
    assert spool.finish().tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("columns", [3, slice(1, 4), [5, 0]])
@pytest.mark.parametrize(
    "rows", [slice(7, 900), slice(600, 5000), slice(0, 1000, 9), np.arange(3, 1000, 7), np.arange(0)]
)
def test_disk_array_copies_selected_columns(small_blocks, order, columns, rows):
    table = np.arange(6000.0).reshape(1000, 6).copy(order)
    np.save("t.npy", table)
    actual = open_npy(Path("t.npy")).select_columns(columns)[rows]
    assert np.array_equal(actual, table[rows][:, columns])
    assert actual.flags.owndata


def test_spool_preserves_chunks_of_mixed_dtypes_on_disk():
    spool = Spool(20)
    for chunk in (np.float32([1, 2]), np.float64([0.1, 0.2]), np.float32([3])):
        spool.append(chunk)
    assert spool.finish()[:].tolist() == [1, 2, 0.1, 0.2, 3]
