"""Tensors, vector columns, Datasets, DataLoaders and files of arrays."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch
from helpers import fit, get_coefficients, make_linear_data
from pytest import approx
from reader_helpers import write_file
from safetensors.torch import save_file
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from torchreg import InputError

X, Y = make_linear_data(60, 3)


class RowDataset(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def make_list_frame(x, y):
    return pl.DataFrame({"x": x, "y": y}).with_columns(pl.col("x").arr.to_list())


VECTOR_COLUMN_FACTORIES = {
    "dictionary": lambda x, y: {"x": x, "y": y},
    "pandas": lambda x, y: pd.DataFrame({"x": list(x.float().numpy()), "y": y}),
    "pandas of tensors": lambda x, y: pd.DataFrame({"x": pd.Series(list(x), dtype=object), "y": y}),
    "arrow in pandas": lambda x, y: make_list_frame(x.float().numpy(), y.numpy()).to_pandas(
        use_pyarrow_extension_array=True
    ),
    "polars": lambda x, y: make_list_frame(x.float().numpy(), y.numpy()),
    "parquet": lambda x, y: write_file("t.parquet", make_list_frame(x.float().numpy(), y.numpy()).write_parquet),
    "json lines": lambda x, y: write_file("t.jsonl", make_list_frame(x.double().numpy(), y.numpy()).write_ndjson),
    "npz": lambda x, y: write_file("t.npz", lambda name: np.savez(name, x=x.half().numpy(), y=y.numpy())),
    "safetensors": lambda x, y: write_file("t.safetensors", lambda name: save_file({"x": x, "y": y}, name)),
    "pt": lambda x, y: write_file("t.pt", lambda name: torch.save({"x": x, "y": y}, name)),
    "dictionary batches": lambda x, y: DataLoader([{"x": a, "y": b} for a, b in zip(x, y, strict=True)], 16),
}


TENSOR_FACTORIES = {
    "tensor": lambda x, y: (x, y),
    "sparse": lambda x, y: (x.to_sparse(), y),
    "dataset": lambda x, y: (TensorDataset(x, y),),
    "iterable": lambda x, y: (RowDataset(list(zip(x, y, strict=True))),),
    "pair": lambda x, y: (write_file("t.pt", lambda name: torch.save((x, y), name)),),
    "scipy": lambda x, y: (
        write_file("t.npz", lambda name: scipy.sparse.save_npz(name, scipy.sparse.csr_array(x.float()))),
        y,
    ),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("variant", [*VECTOR_COLUMN_FACTORIES, *TENSOR_FACTORIES])
def test_half_precision_containers_give_the_same_fit(variant, dtype, small_blocks):
    x, y = torch.tensor(X).to(dtype), torch.tensor(Y)
    data = (
        (VECTOR_COLUMN_FACTORIES[variant](x, y), "y")
        if variant in VECTOR_COLUMN_FACTORIES
        else TENSOR_FACTORIES[variant](x, y)
    )
    result, expected = fit(*data), fit(x.double(), y)
    assert get_coefficients(result) == approx(get_coefficients(expected), rel=1e-6)
    for new_data in (data[0], x, DataLoader(TensorDataset(x), 7), DataLoader(x, 7)):
        assert np.asarray(result.predict(new_data)) == approx(expected.predict(x.double().numpy()), rel=1e-5)


def test_dataset_with_unequal_row_shapes_raises_input_error():
    with pytest.raises(InputError, match=r"cannot be stacked.*entry 1"):
        fit(RowDataset([(torch.ones(2), 1.0), (torch.ones(3), 1.0)]))


def test_pt_file_with_pickled_code_raises_input_error():
    torch.save(torch.nn.Linear(1, 1), "t.pt")
    with pytest.raises(InputError, match="holds no tensor"):
        fit("t.pt", "y")


def test_dataset_rows_that_are_lists_become_vectors():
    expected = fit(X, Y)
    pairs = list(zip(X.tolist(), Y, strict=True))
    records = [{"v": x, "y": y} for x, y in pairs]
    for data in ((RowDataset(pairs),), (DataLoader(pairs, 3),), (DataLoader(records, 3), "y")):
        assert get_coefficients(fit(*data)) == approx(get_coefficients(expected))
    assert expected.predict(DataLoader(X.tolist(), 3)) == approx(expected.predict(X))
