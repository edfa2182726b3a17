"""A GPU selects the rows that a CPU selects, and multiplies them in tiles."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from cuda_cases import GPU, count_events, fit, make_arrays
from pytest import approx

from torchreg.data.rows import Rows
from torchreg.data.split import Split
from torchreg.data.store import RowStore
from torchreg.data.timeline import Timeline
from torchreg.linalg.products import compute_gram
from torchreg.runtime.devices import CPU

ROW_COUNT = 40_000  # more than two repeats of the split's pattern
LABELS = np.random.default_rng(0).integers(0, 900, (ROW_COUNT, 1), dtype=np.int32)
SEGMENTS = {"segment_starts": np.array([0, 999]), "segment_global_starts": np.array([500, 9000])}
SPLITS = {  # the fields of the store, and the arguments of the split
    "random": ({}, {}),
    "folds": ({}, {"validation_fraction": 0}),
    "permuted": ({}, {"validation_fraction": 0, "is_permuted": True}),
    "ordered": ({}, {"ordered": True}),
    "grouped": ({"group": LABELS}, {"unit_count": 900}),
    "user folds": ({"fold": LABELS % 3}, {"has_user_folds": True}),
    "periods": (
        {"timeline": Timeline("day", LABELS, np.bincount(LABELS[:, 0]), 0, False)},
        {"ordered": True, "period_ids": np.arange(900) * 44},
    ),
    "segments": (SEGMENTS, {"unit_count": 2 * ROW_COUNT}),
}


def make_rows(store_fields, split_arguments, device=CPU):
    """Each row's target is its local index."""
    store = RowStore(np.zeros((ROW_COUNT, 1)), None, np.arange(ROW_COUNT, dtype=float), None, **store_fields)
    defaults = {"unit_count": ROW_COUNT, "validation_fraction": 0.2, "ordered": False, "fold_count": 3, "seed": 1}
    return Rows(store, ROW_COUNT).with_split(Split(**defaults | split_arguments), device).select_parts([0, 2])


@pytest.mark.parametrize("is_resident", [True, False])
@pytest.mark.parametrize("name", SPLITS)
def test_gpu_selects_the_same_rows(name, is_resident):
    on_cpu = make_rows(*SPLITS[name])
    on_gpu = on_cpu.to_device(GPU) if is_resident else replace(on_cpu, device=GPU)
    expected = on_cpu.get_selected_indices()
    assert on_gpu.is_resident == is_resident
    assert len(expected) == on_gpu.row_count > 0
    assert on_gpu.get_selected_indices().tolist() == expected.tolist()
    assert on_gpu.cache_rows().get_local_block().y.tolist() == expected.tolist()
    shuffled = np.random.default_rng(0).permutation(ROW_COUNT)[:500]
    assert (
        on_gpu.filter_indices(torch.from_numpy(shuffled).to(GPU)).tolist()
        == shuffled[np.isin(shuffled, expected)].tolist()
    )
    assert on_gpu.reduce_indexed(lambda block, indices: block.y @ indices.double()).item() == expected @ expected
    part_sums = [
        [total.item() for total in rows.reduce_by_part(lambda block: block.y.sum())] for rows in (on_gpu, on_cpu)
    ]
    assert part_sums[0] == part_sums[1]


@pytest.mark.parametrize("name", ["grouped", "user folds", "periods", "segments"])
def test_gpu_counts_the_same_part_sizes(name):
    rows = make_rows(*SPLITS[name], GPU)
    assert rows.part_sizes.tolist() == make_rows(*SPLITS[name]).part_sizes.tolist()
    assert bool(rows.store.device_copies) == (name != "segments")


def test_selecting_resident_rows_transfers_no_indices():
    rows = make_rows({}, {}).to_device(GPU)
    with count_events() as counts:
        rows.reduce_by_part(lambda block: block.y.sum())
        rows.cache_rows()
    assert counts["bytes uploaded"] + counts["bytes downloaded"] < ROW_COUNT / 2


@pytest.mark.parametrize("row_count", [3000, 5 * 1024, 9001])
@pytest.mark.parametrize("order", ["C", "F"])
def test_tiled_gram_matrix(row_count, order):
    matrix = np.asarray(np.random.default_rng(0).standard_normal((row_count, 5)), order=order)
    assert compute_gram(torch.from_numpy(matrix).to(GPU)).cpu().numpy() == approx(matrix.T @ matrix, abs=1e-9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_inputs_are_widened_before_any_arithmetic(dtype):
    x, y = make_arrays()
    x = torch.from_numpy(100 * x).to(dtype)  # the sums of squares overflow float16
    expected = np.linalg.lstsq(np.column_stack([x.double().numpy(), np.ones(len(x))]), y)[0][:-1]
    assert fit(x.to(GPU), y, validation=0.2, covariance="none").coef == approx(expected, rel=1e-9)
