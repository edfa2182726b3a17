"""The stored training rows: targets, vectors, labels and validation data."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from helpers import HOUSES, fit, get_coefficients, get_saved_solution, join_notes, make_linear_data, to_csv, write_text
from pytest import approx
from torch.utils.data import DataLoader, TensorDataset

from torchreg import InputError
from torchreg.config.options import Options
from torchreg.io.batch_inputs import read_batch_inputs
from torchreg.io.dataset import DatasetReader, read_dataset
from torchreg.io.inputs import Inputs, split_inputs
from torchreg.io.labels import factorize
from torchreg.runtime.process_group import SINGLE_PROCESS, ProcessGroup

X, Y = make_linear_data(60, 3)


TARGETS = np.c_[Y, 2 * Y + X[:, 0]].astype(np.float32)


def read_arguments(data, target=None, processes=SINGLE_PROCESS, **keywords):
    inputs, values = split_inputs(data, target, {"validation": 0, "quiet": True, **keywords})
    pickle.dumps(inputs)
    options = Options.parse(values)
    return read_dataset(read_batch_inputs(inputs, options), options, processes)


def get_stored_array(dataset, field):
    return np.asarray(getattr(dataset.train.store, field)[:])


class ThreadProcessGroup(ProcessGroup):
    """Two ranks in one process."""

    def __init__(self, rank, barrier, values):
        super().__init__(rank, 2)
        self.barrier, self.values = barrier, values

    def all_gather(self, value):
        self.values[self.rank] = value
        self.barrier.wait()
        values = pickle.loads(pickle.dumps(self.values))
        self.barrier.wait()
        return values


def test_multiple_targets_are_read_from_every_container(small_blocks):
    frame = pd.DataFrame(np.c_[X, TARGETS], columns=list("abcuv"))
    np.save("y.npy", TARGETS)
    pl.DataFrame({"x": X, "t": TARGETS}).write_parquet("t.parquet")
    for dataset, names in [
        (read_arguments(X, TARGETS), ["y0", "y1"]),
        (read_arguments(X, torch.tensor(TARGETS)), ["y0", "y1"]),
        (read_arguments(X, "y.npy"), ["y0", "y1"]),
        (read_arguments(DataLoader(TensorDataset(torch.tensor(X), torch.tensor(TARGETS)), 7)), ["y0", "y1"]),
        (read_arguments(frame, targets=["u", "v"]), ["u", "v"]),
        (read_arguments(frame, ["u", "v"]), ["u", "v"]),
        (read_arguments(frame, frame[["u", "v"]]), ["u", "v"]),
        (read_arguments(frame[["a", "b", "c"]], frame[["u", "v"]]), ["u", "v"]),
        (read_arguments(write_text(to_csv(frame)), targets=["U", "v"]), ["u", "v"]),
        (read_arguments("t.parquet", "t"), ["t[0]", "t[1]"]),
    ]:
        assert dataset.schema.target_names == names
        assert (get_stored_array(dataset, "x"), get_stored_array(dataset, "y")) == (approx(X), approx(TARGETS))
    assert read_arguments(X, TARGETS).train.store.y is TARGETS
    assert get_stored_array(read_arguments("t.parquet", "t"), "y").dtype == np.float32
    assert get_stored_array(read_arguments(X, TARGETS[:, :1]), "y").shape == (60,)


@pytest.mark.parametrize(("missing", "dropped_indices"), [("drop", [3, 8]), ("auto", [8])])
def test_row_is_dropped_for_any_missing_target_only_with_missing_drop(missing, dropped_indices):
    y = TARGETS.copy()
    y[3, 1] = y[8] = np.nan
    expected = np.delete(y, dropped_indices, 0)
    for dataset in (
        read_arguments(X, y, validation=(X, y), missing=missing),
        read_arguments({"x": X, "t": y}, "t", validation={"x": X, "t": y}, missing=missing),
    ):
        assert get_stored_array(dataset, "y") == approx(expected, nan_ok=True)
        assert dataset.dropped_row_count == 2 * len(dropped_indices)
        assert dataset.validation.store.y.shape == expected.shape
    y[5, 1] = np.inf
    with pytest.raises(InputError, match="row 5, column 'y1'"):
        read_arguments(X, y)


@pytest.mark.parametrize("keywords", [{}, {"missing": "drop"}, {"na_values": "9"}])
def test_boolean_matrix_is_stored_unchanged(keywords):
    x = np.random.default_rng(0).random((300_000, 4)) < 0.5
    assert np.array_equal(get_stored_array(read_arguments(x, x @ np.arange(4.0), **keywords), "x"), x)


def test_vector_column_is_expanded_among_other_columns():
    frame = pd.DataFrame({"a": X[:, 0], "v": list(X[:, 1:]), "kind": list("ab") * 30, "y": Y})
    result = fit(frame, "y")
    assert list(result.coefficients) == ["a", "v[0]", "v[1]", "kind[b]"]
    assert get_coefficients(result) == approx(get_coefficients(fit(np.c_[X, np.arange(60) % 2], Y)))
    for row in (frame.iloc[3], frame.iloc[3].to_dict()):
        assert result.predict(row) == approx(result.predict(frame)[3:4])
    frame.at[7, "v"] = None
    assert read_arguments(frame, "y", missing="drop").dropped_row_count == 1
    frame.at[9, "v"] = [1.0]
    with pytest.raises(InputError, match="row 9, column 'v': the vector has 1 element, not 2"):
        fit(frame, "y")


def test_clusters_and_folds_are_encoded_and_are_not_inputs(small_blocks):
    frame = HOUSES.assign(part=np.arange(200)[::-1] % 3 * 5)
    expected = np.c_[pd.factorize(frame.city)[0], pd.factorize(frame.rooms)[0]]
    for data in (frame, pl.from_pandas(frame), write_text(to_csv(frame))):
        dataset = read_arguments(data, "price", cluster=["city", "rooms"], fold_id="part", l2="auto")
        assert (dataset.schema.input_names, dataset.cluster_names) == (["area", "sold"], ["city", "rooms"])
        assert get_stored_array(dataset, "cluster").dtype == np.int32
        assert np.array_equal(get_stored_array(dataset, "cluster"), expected)
        assert np.array_equal(get_stored_array(dataset, "fold"), frame[["part"]] // 5)
    cluster_arrays = [frame.city.to_numpy(), torch.tensor(frame.rooms.to_numpy())]
    for data in (frame[["area"]].to_numpy(), "t.csv"):
        dataset = read_arguments(data, frame.price, cluster=cluster_arrays, fold_id=frame.part.tolist(), l2="auto")
        assert np.array_equal(get_stored_array(dataset, "cluster"), expected)
        assert np.array_equal(get_stored_array(dataset, "fold"), frame[["part"]] // 5)
    mixed = read_arguments(frame, "price", cluster=[cluster_arrays[0], "rooms"], group="sold", validation=0.2)
    assert np.array_equal(get_stored_array(mixed, "cluster"), expected)
    explicit = read_arguments(frame, "price", cluster="city", features=["area", "city"])
    assert explicit.schema.input_names == ["area", "city"]


@pytest.mark.parametrize("as_arrays", [False, True])
def test_codes_agree_across_processes(small_blocks, as_arrays):
    frame = HOUSES.assign(row=range(200), firm=[f"f{i * i % 41}" for i in range(200)])
    labels = {"cluster": frame.firm.to_numpy() if as_arrays else "firm", "group": "sold", "fold_id": "rooms"}
    path, keywords = write_text(to_csv(frame)), {"features": ["row", "city"], "l2": "auto", **labels}
    single_process, shared = read_arguments(path, "price", **keywords), (threading.Barrier(2, timeout=20), [None, None])
    with ThreadPoolExecutor(2) as pool:
        shards = list(
            pool.map(lambda rank: read_arguments(path, "price", ThreadProcessGroup(rank, *shared), **keywords), (0, 1))
        )
    for shard in shards:
        rows = get_stored_array(shard, "x")[:, 0].astype(int)
        assert 0 < len(rows) < 200
        for field in ("codes", "group", "cluster", "fold"):
            assert np.array_equal(get_stored_array(shard, field), get_stored_array(single_process, field)[rows])


def test_group_is_the_default_cluster_and_may_be_an_array():
    by_name = read_arguments(HOUSES, "price", group="sold", validation=0.2)
    by_array = read_arguments(HOUSES, "price", group=HOUSES.sold.to_numpy(), exclude="sold", validation=0.2)
    assert (by_name.cluster_names, by_array.cluster_names) == (["sold"], ["group"])
    assert np.array_equal(get_stored_array(by_name, "cluster"), get_stored_array(by_array, "group"))
    assert by_name.validation.row_count == by_array.validation.row_count


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"cluster": "firm"}, "row 4, column 'firm': the cluster is missing"),
        ({"cluster": np.r_[1.0, np.nan, np.ones(198)]}, "row 1, column 'cluster': the cluster is missing"),
        ({"cluster": np.ones(7)}, "cluster has 7 values and the data has 200 rows"),
        ({"cluster": ["city", "rooms", "sold"]}, "one or two"),
        ({"fold_id": "area", "l2": "auto"}, "200 folds. Give 2 to 100"),
    ],
)
def test_invalid_labels_raise_input_error(keywords, message):
    with pytest.raises(InputError, match=message):
        read_arguments(HOUSES.assign(firm=HOUSES.city.where(HOUSES.index != 4)), "price", **keywords)


@pytest.mark.parametrize("values", [[5, -3, 5, 9], [2**62, -(2**62), 2**62, 0], np.int8([127, -128, 127, 0])])
def test_factorize_numbers_values_in_order_of_appearance(values):
    assert [part.tolist() for part in factorize(np.asarray(values))] == [[0, 1, 3], [0, 1, 0, 2]]


def test_ordered_split_requires_contiguous_groups():
    with pytest.raises(InputError, match="--cluster without --group"):
        read_arguments(X, Y, group=np.arange(60) % 10, split="ordered", validation=0.2)
    assert read_arguments(X, Y, group=np.arange(60) // 6, split="ordered", validation=0.2).validation.row_count == 12


def test_validation_file_matches_an_ordered_split():
    HOUSES[150:].iloc[:, ::-1].to_csv("later.csv", index=False)
    by_file = fit(HOUSES[:150], "price", weight="rooms", validation="later.csv")
    by_fraction = fit(HOUSES, "price", weight="rooms", validation=0.25, split="ordered", time="none")
    assert get_saved_solution(by_file)["validation"] == approx(get_saved_solution(by_fraction)["validation"])


def test_validation_data_may_be_in_memory():
    expected = get_saved_solution(fit(X, Y, validation=0.25, split="ordered"))["validation"]
    pair = torch.tensor(X[45:]), torch.tensor(Y[45:])
    for rows in ((X[45:], Y[45:]), (X[45:].tolist(), Y[45:].tolist()), pair, DataLoader(TensorDataset(*pair), 4)):
        assert get_saved_solution(fit(X[:45], Y[:45], validation=rows))["validation"] == approx(expected)
    expected = get_saved_solution(fit(HOUSES, "price", validation=0.25, split="ordered", time="none"))["validation"]
    for rows in (HOUSES[150:], (HOUSES[150:].drop(columns="price"), HOUSES.price[150:])):
        assert get_saved_solution(fit(HOUSES[:150], "price", validation=rows))["validation"] == approx(expected)
    with pytest.raises(InputError, match=r"give an \(X, y\) pair"):
        fit(X, Y, validation=X)
    with pytest.raises(InputError, match="the validation data, row 0, column 'area': 'big'"):
        fit(HOUSES, "price", validation=HOUSES.assign(area="big"))


@pytest.mark.parametrize("keywords", [{}, {"na_values": "none"}], ids=["matrix", "table"])
def test_array_replaces_the_config_column_with_a_warning(keywords):
    frame = pd.DataFrame(np.c_[X, TARGETS, np.full(60, 2)], columns=list("abcuvw"))
    weight = np.arange(1.0, 61)
    result = fit(frame, Y, weight=weight, config=write_text("targets: [u, v]\nweight: w", "c.yaml"), **keywords)
    assert get_coefficients(result) == approx(get_coefficients(fit(X, Y, weight=weight)))
    assert "Ignored 'u', 'v', because the target array replaces" in join_notes(result)
    assert "Ignored 'w', because the weight array replaces" in join_notes(result)
    with pytest.raises(InputError, match=r"give an \(X, y\) pair"):
        fit(frame, Y, config="c.yaml", validation=frame, **keywords)


def test_target_file_with_target_columns_raises_input_error(cli):
    np.save("y.npy", HOUSES.price)
    completed = cli("train", write_text(to_csv()), "--target", "y.npy", "--targets", "price", "rooms")
    assert completed.status == 2
    assert "--targets would be ignored" in completed.err


@pytest.mark.parametrize("keywords", [{}, {"na_values": "none"}], ids=["matrix", "table"])
def test_weight_column_replaces_the_weights_of_a_loader_in_training_and_validation(keywords):
    weight = np.arange(1.0, 61)
    loader = DataLoader(TensorDataset(torch.tensor(np.c_[X, weight]), torch.tensor(Y), torch.ones(60)), 7)
    dataset = read_arguments(loader, validation=loader, weight="x3", **keywords)
    assert dataset.warnings == ["Ignored the weights that the data contains, because --weight replaces them."]
    for rows in (dataset.train, dataset.validation):
        assert np.asarray(rows.store.weight[:]) == approx(weight)


def test_second_read_splits_the_parsed_rows_again():
    frame = HOUSES.assign(city=HOUSES.city.where(HOUSES.index < 190, "Bergen"))
    options = Options(data=write_text(to_csv(frame)), target="price", split="ordered", time="none", quiet=True)
    all_rows = replace(options, validation=0.0)
    expected = read_dataset(Inputs(), all_rows, SINGLE_PROCESS)
    reader = DatasetReader(Inputs(), SINGLE_PROCESS)
    assert "Bergen" not in reader.read(options).schema.levels["city"]
    Path(options.data).unlink()
    actual = reader.read(all_rows)
    assert (actual.schema, actual.warnings, actual.validation) == (expected.schema, expected.warnings, None)
    for field in ("x", "codes", "y"):
        assert np.array_equal(get_stored_array(actual, field), get_stored_array(expected, field))


def test_validated_fit_and_refit_agree_on_which_columns_are_ids():
    reader = DatasetReader(Inputs(HOUSES.assign(owner=[f"o{index % 130}" for index in range(200)])), SINGLE_PROCESS)
    options = Options(target="price", split="ordered")
    for fraction in (0.2, 0.0):  # 130 levels are an id in 160 rows, but not in 200
        assert list(reader.read(replace(options, validation=fraction)).schema.levels) == ["city", "owner"]
