"""Synchronizations, transfers and insufficient GPU memory."""

import itertools
import threading
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from cuda_cases import (
    GPU,
    SHOPS,
    SHOPS_WITH_NULLS,
    X,
    Y,
    assert_gpu_matches_cpu,
    count_events,
    fit,
    make_arrays,
    make_sparse_data,
)
from lightning import Callback
from pytest import approx

import torchreg
from torchreg.data.rows import Rows
from torchreg.data.store import RowStore
from torchreg.io import row_store_builder
from torchreg.io.readers.array_files import open_npy
from torchreg.runtime import transfer
from torchreg.runtime.devices import CPU


class SyncChecker(Callback):
    """Makes any synchronization raise from the start of one step to the start of the next, including data loading."""

    checked_step_count = 0

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        # The first step uploads the penalty, and the last step of an epoch is followed by a pass over the rows.
        is_checked = trainer.global_step > 0 and batch_idx + 1 < trainer.num_training_batches
        torch.cuda.set_sync_debug_mode("error" if is_checked else "default")
        self.checked_step_count += is_checked


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ((X, Y), {"l1": 0.1, "l2": 0.1}),
        ((SHOPS_WITH_NULLS, "sales"), {"degree": 2, "weight": "staff"}),
        (
            (SHOPS.with_columns(a=pl.int_range(pl.len()) % 2, b=pl.int_range(pl.len()) % 6), "sales"),
            {"categorical": ["a", "b"]},
        ),
        ((X, Y), {"schedule": "line-search"}),
        (make_sparse_data(200, 2500, 0.01), {"l2": 10.0}),
    ],
    ids=["elastic net", "categories", "nested categories", "line search", "sparse"],
)
def test_sgd_step_does_not_synchronize(data, options, monkeypatch):
    # Stop the clock, because the logged values are downloaded once per second.
    monkeypatch.setattr("torchreg.training.callbacks.history.monotonic", lambda: 0.0)
    try:
        fit(*data, solver="both", epochs=2, callbacks=[checker := SyncChecker()], **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert checker.checked_step_count >= 6


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_accumulator_does_not_synchronize(penalty, monkeypatch):
    monkeypatch.setattr("torchreg.pipeline.running_sums.MIN_BUFFER_ELEMENTS", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr("torchreg.pipeline.running_sums.MIN_BUFFER_ROWS_PER_FOLD", 40)
    x, y = make_arrays(target_count=2)
    x, y = torch.tensor(x).bfloat16().view(100, 4, 4), torch.tensor(y).view(100, 4, 2)
    mask = torch.arange(4) <= torch.arange(100)[:, None] % 4
    x[~mask] = torch.nan
    actual, expected = (torchreg.RegressionAccumulator(folds=2, **{penalty: "auto"}) for _ in range(2))
    expected.update(x, y, mask)
    actual.update(x[:2], y[:2], mask[:2])  # the state then moves from the CPU
    x, mask = x.to(GPU), mask.to(GPU)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for rows in (slice(2, 3), slice(3, 4), slice(4, 23), slice(23, 100)):
            actual.update(x[rows], y[rows], None if rows.start == 3 else mask[rows])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert actual.compute().model.weight.is_cuda
    assert actual.compute().coef == approx(expected.compute().coef)
    assert actual.to(GPU).cpu().state_dict()["xx"].is_cpu


@pytest.mark.parametrize(("solver", "sgd_options"), [("exact", {}), ("both", {"epochs": 2, "batch_size": 8000})])
def test_rows_that_fit_are_uploaded_once(simulated_gpu, solver, sgd_options):
    x, y = make_arrays(20_000, 50)
    x = x.astype(np.float32)
    simulated_gpu.free_bytes = 2**26
    with count_events() as counts:
        fit(x, y, solver=solver, validation=0.2, covariance="robust", **sgd_options)
    assert x.nbytes < counts["bytes uploaded"] < 1.6 * x.nbytes  # the rest is the targets, and the row indices
    assert counts["bytes downloaded"] < 0.3 * x.nbytes


def test_categories_stay_sparse(simulated_gpu):
    random = np.random.default_rng(0)
    shop = random.integers(0, 200, 20_000)
    frame = pl.DataFrame({"shop": shop, "area": random.random(len(shop)), "sales": shop % 7 + random.random(len(shop))})
    simulated_gpu.max_allocation_bytes = 8 * len(shop) * 200 // 10
    with count_events() as counts:
        assert_gpu_matches_cpu(frame, "sales", categorical=["shop"])
    assert not counts["out of memory"]


def test_sparse_rows_are_uploaded_once(simulated_gpu):
    x, y = make_sparse_data(1000, 2500, 0.02)
    with count_events() as counts:
        fit(x, y, l2=1.0, solver="sgd", epochs=4, batch_size=500)
    assert counts["bytes uploaded"] < 30 * x.nnz  # 12 bytes an entry. The rest is vectors of terms, and samples


def test_sync_count_is_independent_of_block_count(simulated_gpu, small_blocks):
    def count_syncs(row_count):
        with count_events() as counts:
            fit(*make_arrays(row_count), validation=0.2)
        return counts["syncs"]

    simulated_gpu.free_bytes = 2**10
    assert count_syncs(1500) <= count_syncs(300) + 5


def test_pinned_memory_is_bounded(simulated_gpu, small_upload_chunks):
    x, y = make_arrays(5000, 20)
    assert_gpu_matches_cpu(np.asfortranarray(x), y)
    chunk_count = 2 * (transfer.MAX_PENDING_CHUNKS + transfer.COPY_THREAD_COUNT)
    assert 0 < simulated_gpu.peak_pinned_bytes <= chunk_count * transfer.CHUNK_BYTES < x.nbytes / 5


def test_chunked_copies_preserve_values(small_upload_chunks):
    shapes = [(6000,), (2, 3000), (1000, 6)] * 4
    sources = [torch.arange(6000.0).view(shape) + offset for offset, shape in enumerate(shapes)]
    sources += [sources[2].T, sources[2][:, 1], sources[0][:1].expand(5000), sources[0] > 9, sources[0][7]]
    sources += [sources[1].T, sources[2].bfloat16()[:, 1:]]
    with torch.inference_mode():
        transfer.copy_to_device(sources[0], GPU)
    copies = [transfer.copy_to_device(source, GPU) for source in sources]
    for copy, source in zip(copies, sources, strict=True):
        assert torch.equal(transfer.copy_to_device(copy, CPU), source)


def test_out_of_memory_shrinks_blocks(simulated_gpu):
    x, y = make_arrays(20_000, 10)
    simulated_gpu.max_allocation_bytes = x.nbytes // 8
    with count_events() as counts:
        assert_gpu_matches_cpu(x, y)
    assert counts["out of memory"]


def test_memory_checks_use_free_gpu_memory(simulated_gpu):
    simulated_gpu.free_bytes = 2**20
    with pytest.raises(torchreg.InputError, match=r"A batch of 20,000 rows needs .* on cuda:0"):
        fit(*make_arrays(20_000), solver="sgd", batch_size="full")
    with pytest.raises(torchreg.InputError, match=r"An exact solve of 1,500 terms .* on cuda:0"):
        fit(*make_arrays(40, 1500), l2=1.0)


def test_persistent_out_of_memory_raises_input_error(simulated_gpu):
    simulated_gpu.max_allocation_bytes = 2**10
    with pytest.raises(torchreg.InputError, match=r'GPU ran out of memory.*accelerator="cpu"'):
        fit(*make_arrays(400, 30))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_inputs_are_uploaded_in_16_bits(simulated_gpu, dtype):
    x, y = make_arrays(4000, 40)
    x = torch.tensor(x).to(dtype)
    with count_events() as counts:
        actual = fit(x, y, covariance="none", missing="drop")
    assert x.nbytes < counts["bytes uploaded"] < 1.5 * x.nbytes
    assert actual.coef == approx(fit(x.double(), y, accelerator="cpu").coef)


def test_large_targets_are_checked_on_the_gpu(monkeypatch):
    def record_check(values, lower_bound):
        checked.append(values)
        return is_finite_above(values, lower_bound)

    checked, is_finite_above = [], row_store_builder._is_finite_above
    monkeypatch.setattr(row_store_builder, "_is_finite_above", record_check)
    monkeypatch.setattr(row_store_builder, "MIN_UPLOADED_TARGET_CELLS", 1)
    y = np.append(np.nan, Y[1:])
    assert fit(X, y).coef == approx(fit(X[1:], Y[1:], weight=np.ones(len(X) - 1)).coef)
    assert [values.device for values in checked] == [GPU] * 3


def test_a_streamed_block_is_read_while_another_is_processed(simulated_gpu, small_blocks, small_upload_chunks):
    def sum_block(block):
        if next(call_indices) < 2:
            barrier.wait(timeout=60)
        return block.x.sum(0)

    x = make_arrays(600, 20)[0]
    np.save("x.npy", np.asfortranarray(x))
    simulated_gpu.free_bytes = 2**10
    rows = Rows(RowStore(open_npy(Path("x.npy")), None, x[:, 0], None), len(x)).to_device(GPU)
    barrier, call_indices = threading.Barrier(2), itertools.count()
    assert rows.reduce(sum_block).cpu().numpy() == approx(x.sum(0))
    simulated_gpu.free_bytes = 2**30
    assert rows.make_resident().is_resident
    assert np.array_equal(rows.get_local_block().x.cpu().numpy(), x)


def test_sample_that_does_not_fit_on_the_gpu_is_kept_on_the_host(simulated_gpu):
    x, y = (torch.tensor(array).to(GPU) for array in make_arrays(column_count=8))
    simulated_gpu.max_allocation_bytes = x.nbytes // 2
    actual, expected = (fit(x, y, accelerator=name) for name in ("cuda", "cpu"))
    assert actual.predict(x[:5].cpu(), interval=0.9) == approx(expected.predict(x[:5].cpu(), interval=0.9))
