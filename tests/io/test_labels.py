from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import HOUSES

from torchreg.config.options import Options
from torchreg.io.dataset import read_dataset
from torchreg.io.inputs import Inputs
from torchreg.io.labels import factorize, factorize_sorted
from torchreg.runtime.process_group import SINGLE_PROCESS


@pytest.mark.parametrize("run_length", [1, 9])
@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64", "float64", "U4"])
@pytest.mark.parametrize("step", [1, 3])
def test_factorization_matches_pandas_and_numpy(run_length, dtype, step):
    values = (np.random.default_rng(0).integers(-40, 40 * (dtype != "uint64"), 1500) * step).astype(dtype)
    values = values.repeat(run_length)
    first_indices, codes = factorize(values)
    assert np.array_equal(codes, pd.factorize(values)[0])
    assert np.array_equal(first_indices, np.unique(codes, return_index=True)[1])
    for actual, expected in zip(factorize_sorted(values), np.unique(values, return_inverse=True), strict=True):
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize("cells", [["10", "2", " 2", "1.0", "1"], ["250", "V70", "250.0"], [1, 1.0, "2"]])
def test_label_array_has_the_codes_of_the_column(cells):
    frame = HOUSES[:30].assign(label=np.resize(np.array(cells, object), 30))
    options = Options(target="price", features=("area",), validation=0.0)
    from_column = read_dataset(Inputs(frame), replace(options, group="label", fold_id="label"), SINGLE_PROCESS)
    from_array = read_dataset(Inputs(frame, group=frame.label, fold_id=frame.label), options, SINGLE_PROCESS)
    for role in ("group", "fold"):
        assert np.array_equal(getattr(from_array.train.store, role), getattr(from_column.train.store, role))


def test_tuples_are_labels():
    groups = pd.Series([("a", 1), ("a", 2), ("b", 1)] * 10)
    dataset = read_dataset(Inputs(HOUSES[:30], group=groups), Options(target="price", validation=0.0), SINGLE_PROCESS)
    assert dataset.train.store.group.ravel().tolist() == [0, 1, 2] * 10
