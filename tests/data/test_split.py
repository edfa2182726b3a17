"""Without a validation fraction, folds are balanced and do not depend on the number of rows."""

import numpy as np
import pytest
import yaml

import torchreg
from torchreg.data.split import Split, assign_folds
from torchreg.data.store import RowStore


@pytest.mark.parametrize("row_count", [5, 23, 30_000])
def test_folds_are_balanced_and_independent_of_row_count(row_count):
    options = {"validation_fraction": 0, "ordered": False, "fold_count": 5}
    row_ids = np.arange(row_count)
    folds = Split(row_count, seed=0, **options).get_unit_parts(row_ids)
    assert np.ptp(np.bincount(folds, minlength=5)) <= 1
    assert (folds == Split(10**6, seed=0, **options).get_unit_parts(row_ids)).all()
    assert (folds != Split(row_count, seed=1, **options).get_unit_parts(row_ids)).any()


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize(("validation_fraction", "fold_count"), [(0, 5), (0.2, 1), (0.37, 7)])
@pytest.mark.parametrize(("start", "stop"), [(0, 70_001), (0, 2**15), (20_495, 2**16), (41_234, 70_001)])
def test_part_sizes_from_the_pattern_match_row_counts(ordered, validation_fraction, fold_count, start, stop):
    split = Split(70_001, validation_fraction=validation_fraction, ordered=ordered, fold_count=fold_count, seed=3)
    store = RowStore(None, None, np.empty(stop - start), None, segment_global_starts=np.array([start]))
    expected = np.bincount(split.get_unit_parts(np.arange(start, stop)), minlength=split.validation_part + 1)
    assert split.count_rows(store, [np.arange(len(store))]).tolist() == expected.tolist()


@pytest.mark.parametrize("period", [2, 5, 7, 10, 24, 100])
def test_folds_are_independent_of_periodic_rows(period):
    row_ids = np.arange(30_000)
    counts = np.bincount(5 * (row_ids % period) + assign_folds(row_ids, 5, 0))
    expected_count = len(row_ids) / len(counts)
    assert np.abs(counts - expected_count).max() < 5 * expected_count**0.5


@pytest.mark.parametrize("unit_count", [5, 6, 9, 12])
def test_few_units_fill_every_fold_at_random(unit_count):
    folds = np.array([assign_folds(np.arange(unit_count), 5, seed) for seed in range(60)])
    assert all(np.ptp(np.bincount(seed_folds, minlength=5)) <= 1 for seed_folds in folds)
    assert all(set(unit_folds) == set(range(5)) for unit_folds in folds.T)


def test_format_2_options_keep_their_folds(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 9))
    y = x[:, 0] + 2 * x[:, -1]
    options = {"l2": "auto", "validation": 0, "solver": "exact", "report": False}
    release_folds = np.random.default_rng(0).permutation(40) * 5 // 40
    expected = torchreg.fit(x[:, :-1], y, fold_id=release_folds, **options).cv_scores["mse"]
    assert torchreg.fit(x[:, :-1], y, **options).cv_scores["mse"] != pytest.approx(expected)
    assert torchreg.fit(x[:, :-1], y, split="permuted", **options).cv_scores["mse"] == pytest.approx(expected)
    saved_values = {"num_nodes": 1, "rule": "auto", "covariance": "auto", "refit": False, "split": "random"}  # no time
    (path := tmp_path / "options.yaml").write_text(yaml.safe_dump(saved_values | options | {"log_dir": str(tmp_path)}))
    for keywords in ({"config": path}, {"resume": str(tmp_path)}, {"resume": str(tmp_path), "split": "random"}):
        assert torchreg.fit(x[:, :-1], y, **keywords).cv_scores["mse"] == pytest.approx(expected)
    assert torchreg.fit(x[:, :-1], y, config=path, l2=0.1, covariance="none").l2 == 0.1  # the split has no effect
