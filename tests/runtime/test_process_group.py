"""Sums across real processes. Each worker imports this module, so it imports little."""

from unittest import mock

import numpy as np
import pytest
import torch
from pytest import approx

from torchreg.data.rows import Rows
from torchreg.data.store import RowStore
from torchreg.errors import InputError, TrainingError
from torchreg.linalg.group_sums import GroupSums
from torchreg.runtime.devices import CPU
from torchreg.runtime.launcher import Hardware, run_in_processes

PROCESS_COUNT = 3  # with two, every order of addition gives the same bits


def make_shard(rank):
    return np.random.default_rng(rank).standard_normal((5, 3))


def check_sums_and_fail(processes):
    def reduce_rows(function, expected_pickle_count):
        with mock.patch.object(processes, "all_gather", wraps=processes.all_gather) as all_gather:
            total = rows.reduce(function)
        assert all_gather.call_count == expected_pickle_count
        return total

    rank, x = processes.rank, make_shard(processes.rank)
    rows = Rows.from_shards(RowStore(x, None, x[:, 0], None), processes, CPU)
    expected = np.sum(list(map(make_shard, range(PROCESS_COUNT))), axis=0)
    matrix, (scalar, absent), array, integers, group_sums = reduce_rows(
        lambda block: (
            block.x.T,
            (block.y.sum(), None),
            x.T,
            torch.tensor([2**60 + rank]),
            GroupSums.from_codes(torch.full((5,), rank), 4, torch.ones(1, 5)),
        ),
        0,
    )
    assert matrix.numpy() == approx(expected.T) == array
    assert all(torch.equal(matrix, other) for other in processes.all_gather(matrix))
    assert (float(scalar), absent, integers.item()) == (approx(expected[:, 0].sum()), None, 3 * 2**60 + 3)
    assert group_sums.to_array().tolist() == [[5, 5, 5, 0]]
    ranks, mask = reduce_rows(lambda block: (frozenset([rank]), np.array([rank == 1])), 1)
    assert (ranks, mask.tolist()) == ({0, 1, 2}, [True])
    assert reduce_rows(lambda block: torch.ones(1, dtype=torch.float64 if rank else torch.float32), 1) == 3
    if rank == 2:
        raise InputError("The GPU ran out of memory.")
    rows.reduce(lambda block: block.y)


def test_arrays_are_summed_without_pickles_and_an_error_ends_all_ranks():
    with pytest.raises(TrainingError, match=r"has stopped \(rank 2: The GPU ran out of memory\)"):
        run_in_processes(check_sums_and_fail, Hardware("cpu", PROCESS_COUNT, 1))
