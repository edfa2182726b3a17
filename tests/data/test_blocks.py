"""`SparseMatrix` against NumPy indexing."""

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

from torchreg.data.blocks import take_rows

DENSE = np.array([[0.0, 1, 2, 0], [0, 0, 0, 0], [3, 0, 4, 5], [0, 6, 0, 0], [0, 0, 0, 0]])
MATRIX = take_rows(csr_array(DENSE), slice(None))


@pytest.mark.parametrize("rows", [slice(1, 4), slice(2, 2), slice(0, 5, 2), np.array([3, 1, 0, 3]), np.arange(0)])
def test_take_rows(rows):
    for source in (MATRIX, csr_array(DENSE)):
        actual = take_rows(source, rows)
        assert np.array_equal(actual.to_scipy().toarray(), DENSE[rows])
        assert np.array_equal(actual.row_indices, DENSE[rows].nonzero()[0])


@pytest.mark.parametrize("columns", [[0, 2], [3], []])
def test_take_columns(columns):
    actual = MATRIX.take_columns(torch.tensor(columns, dtype=torch.long))
    assert np.array_equal(actual.to_scipy().toarray(), DENSE[:, columns])
