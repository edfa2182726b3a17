"""16-bit inputs stay 16-bit when rows are copied."""

import numpy as np
import pytest
import torch
from helpers import fit
from pytest import approx

import torchreg
from torchreg.config.options import Options
from torchreg.io.batch_inputs import read_batch_inputs
from torchreg.io.dataset import read_dataset
from torchreg.io.inputs import Inputs
from torchreg.runtime.process_group import SINGLE_PROCESS

X = 900 * torch.randn(120, 3, generator=torch.Generator().manual_seed(0)) + 2000  # the sums overflow float16
Y = X.sum(1) + torch.arange(120) % 7


def read_inputs(data, target=None, **options):
    options = Options.parse({"validation": 0} | options)
    dataset = read_dataset(read_batch_inputs(Inputs(data, target), options), options, SINGLE_PROCESS)
    dataset = (dataset.read_complete_rows and dataset.read_complete_rows()) or dataset
    return dataset.train.get_local_block().x


@pytest.mark.parametrize("missing", ["drop", "auto"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dropping_rows_keeps_the_dtype(dtype, missing, small_blocks, monkeypatch):
    monkeypatch.setattr("torchreg.data.storage.SPOOL_MEMORY", 100)
    x = X.to(dtype)
    x[0, 0] = torch.nan
    batches = list(zip(x.split(50), Y.split(50), strict=True))
    for arguments in (x, Y), (batches,):
        torch.testing.assert_close(read_inputs(*arguments, missing=missing), x[1:], rtol=0, atol=0)
    assert fit(batches, missing=missing).coef == approx(fit(x[1:].double(), Y[1:]).coef)


def test_float16_files_keep_their_dtype():
    np.save("x.npy", X.half().numpy())
    for missing in "auto", "error":
        assert read_inputs("x.npy", Y, missing=missing).dtype == torch.float16


def test_batches_of_mixed_dtypes_are_not_rounded():
    first = X[:50].bfloat16()
    assert torch.equal(read_inputs([(first, Y[:50]), (X[50:], Y[50:])]), torch.cat([first.float(), X[50:]]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_checkpoint_of_inputs_that_were_spooled_as_float32_resumes(dtype):
    x = X.to(dtype)
    options = {"solver": "sgd", "epochs": 1, "validation": 0}
    expected = fit([(x.float(), Y)], log_dir="logs", report=False, **options)
    run_directory = expected.to_dict()["run"]
    assert torchreg.fit([(x, Y)], resume=run_directory).coef == approx(expected.coef)
    with pytest.raises(torchreg.InputError, match="The data has changed"):
        torchreg.fit([(2 * x, Y)], resume=run_directory)
