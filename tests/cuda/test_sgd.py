"""SGD's shuffles, and Newton steps whose passes run on a GPU."""

import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cuda_cases import GPU, assert_gpu_matches_cpu, count_events, make_arrays

from torchreg.data.rows import Rows
from torchreg.data.split import Split
from torchreg.data.store import RowStore
from torchreg.io.readers.array_files import open_npy
from torchreg.runtime.devices import CPU
from torchreg.solvers import prox_newton
from torchreg.training.batches import ShuffledBatches, choose_batch_size
from torchreg.training.config import SGDConfig


def make_numbered_rows(row_count, device, validation_fraction):
    """Each row's target is its index."""
    y = torch.arange(row_count, dtype=torch.float64)
    rows = Rows(RowStore(y[:, None].numpy().copy(), None, y, None), row_count).to_device(device)
    if validation_fraction:
        split = Split(row_count, validation_fraction=validation_fraction, ordered=False, fold_count=1, seed=0)
        rows = rows.with_split(split)
    return rows


def list_batches(rows, step_count):
    return [block.y for block in ShuffledBatches(rows, -(-rows.row_count // step_count), seed=3, get_epoch=lambda: 1)]


@pytest.mark.parametrize(("row_count", "validation_fraction"), [(301, 0), (70_001, 0.2)])
def test_shuffled_batches_equal_those_on_a_cpu(row_count, validation_fraction):
    gpu_rows, cpu_rows = (make_numbered_rows(row_count, device, validation_fraction) for device in (GPU, CPU))
    actual, expected = list_batches(gpu_rows, 5), list_batches(cpu_rows, 5)
    assert all(torch.equal(left.cpu(), right) for left, right in zip(actual, expected, strict=True))
    np.testing.assert_array_equal(torch.cat(expected).sort().values, cpu_rows.get_local_block().y)


def test_transfers_of_a_shuffle_do_not_grow_with_resident_rows():
    for row_count in (20_000, 200_000):
        rows = make_numbered_rows(row_count, GPU, 0.2)
        with count_events() as counts:
            list_batches(rows, 4)
        assert counts["bytes uploaded"] < 50_000  # 8 bytes for each of 2,600 runs, and the pattern of the split
        assert counts["bytes downloaded"] == 0
        assert counts["syncs"] <= 2


def test_prefetched_batches_are_uploaded_in_the_callers_stream(simulated_gpu, monkeypatch):
    @contextmanager
    def enter_stream(stream):
        entered_streams.append((stream, threading.current_thread()))
        yield

    np.save("x.npy", x := make_arrays(600, 20)[0])
    simulated_gpu.free_bytes = 2**10
    rows = Rows(RowStore(open_npy(Path("x.npy")), None, x[:, 0], None), len(x)).to_device(GPU)
    caller, caller_stream, entered_streams = threading.current_thread(), torch.cuda.current_stream(), []
    monkeypatch.setattr(torch.cuda, "stream", enter_stream)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda *_: caller_stream if threading.current_thread() is caller else None
    )
    list_batches(rows, 3)
    assert [stream for stream, thread in entered_streams if thread is not caller] == [caller_stream] * 3


@pytest.mark.parametrize(
    ("column_count", "precondition", "expected_size"), [(14, True, 32), (14, False, 8), (6, True, 16)]
)
def test_only_wide_resident_rows_get_larger_preconditioned_batches(
    column_count, precondition, expected_size, monkeypatch
):
    monkeypatch.setattr("torchreg.training.batches.BATCH_BYTES", {"cpu": 2**10, "cuda": 2**10})
    rows = Rows(RowStore(np.ones((640, column_count)), None, np.ones(640), None), 640).to_device(GPU)
    terms = SimpleNamespace(**dict.fromkeys(("dense_term_count", "input_count", "term_count"), column_count))
    objective = SimpleNamespace(rows=rows, terms=terms, target_count=1)
    assert choose_batch_size(objective, SGDConfig(precondition=precondition)) == expected_size


@pytest.mark.parametrize("max_host_terms", [0, 200])
def test_newton_steps_on_either_device_match_a_cpu(max_host_terms, monkeypatch):
    monkeypatch.setattr(prox_newton, "MAX_HOST_TERMS", max_host_terms)
    assert_gpu_matches_cpu(*make_arrays(100, 3), loss="huber", huber_threshold=3.0, l1=0.01, rel=1e-6)
