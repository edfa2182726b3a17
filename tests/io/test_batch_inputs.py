"""Lists, generators and datasets of batches, token batches, and arrays beside a DataLoader."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from helpers import fit, get_saved_solution
from pytest import approx
from safetensors.torch import save_file
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, Subset, TensorDataset

from torchreg import InputError, RegressionAccumulator
from torchreg.api import parse_arguments
from torchreg.io.dataset import read_dataset
from torchreg.runtime.process_group import SINGLE_PROCESS

RNG = np.random.default_rng(0)
TOKEN_X = torch.tensor(RNG.normal(size=(24, 5, 3)))
TOKEN_Y = TOKEN_X @ torch.tensor([1.0, -2.0, 3.0]).double() + torch.tensor(RNG.normal(size=(24, 5)))
TOKEN_WEIGHT = torch.tensor(RNG.uniform(0.5, 2, (24, 5)))
X, Y, WEIGHT = TOKEN_X.flatten(0, 1), TOKEN_Y.flatten(), TOKEN_WEIGHT.flatten()
ROWS = TensorDataset(X, Y)


class ItemDataset(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def make_batches(*tensors, size=7):
    return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))


def to_dictionaries(batches):
    return [dict(zip(("x", "y", "weight"), batch, strict=False)) for batch in batches]


def fit_reference(x=X, y=Y, weight=None):
    return sm.WLS(y.numpy(), sm.add_constant(x.numpy()), 1 if weight is None else weight.numpy()).fit()


CONTAINERS = {
    "list": list,
    "generator": lambda batches: (batch for batch in batches),
    "iterable dataset": ItemDataset,
    "loader": lambda batches: DataLoader(batches, None),
    "numpy": lambda batches: [[tensor.numpy() for tensor in batch] for batch in batches],
    "dictionaries": to_dictionaries,
    "dataset of dictionaries": lambda batches: ItemDataset(to_dictionaries(batches)),
}


@pytest.mark.parametrize("tensors", [(X, Y, WEIGHT), (TOKEN_X, TOKEN_Y, TOKEN_WEIGHT)], ids=["rows", "tokens"])
@pytest.mark.parametrize("container", CONTAINERS)
def test_batches_give_one_row_for_each_row_or_token(container, tensors):
    def wrap_tensors(tensor_count=3):
        return CONTAINERS[container](make_batches(*tensors[:tensor_count]))

    result, expected = fit(wrap_tensors(), validation=wrap_tensors()), fit_reference(weight=WEIGHT)
    assert [result.intercept, *result.coef] == approx(expected.params)
    assert get_saved_solution(result)["validation"]["r2"] == approx(expected.rsquared)
    assert result.predict(wrap_tensors(1)) == approx(expected.fittedvalues)
    assert result.residuals(wrap_tensors()) == approx(expected.resid)


@pytest.mark.parametrize("wrap_inputs", [lambda x: x, np.asarray, lambda x: list(x.split(7)), lambda x: {"v": x}])
def test_token_arrays_pair_with_separate_targets_and_weights(wrap_inputs):
    data, targets = wrap_inputs(TOKEN_X), torch.stack([TOKEN_Y, -TOKEN_Y], -1)
    result = fit(data, targets, weight=TOKEN_WEIGHT[:, 0], validation=(data, targets), cluster=TOKEN_WEIGHT // 0.1)
    expected = fit_reference(weight=TOKEN_WEIGHT[:, 0].repeat_interleave(5))
    assert result.coef == approx(np.outer([1, -1], expected.params[1:]))
    assert np.asarray(result.residuals(data, targets))[..., 0].ravel() == approx(expected.resid)


def test_named_token_columns_give_one_row_for_each_token():
    batches = [{"hidden": x, "label": y, "mask": mask} for x, y, mask in make_batches(TOKEN_X, TOKEN_Y, TOKEN_Y > 0)]
    result, expected = fit(batches, "label", weight="mask"), fit_reference(X[Y > 0], Y[Y > 0])
    assert result.coef == approx(expected.params[1:])
    assert result.predict(batches)[Y > 0] == approx(expected.fittedvalues)


@pytest.mark.parametrize("is_dataset", [False, True])
def test_sequences_of_any_length_stay_in_one_part(is_dataset, small_blocks):
    lengths = 1 + np.arange(24) % 5
    sequences = [(TOKEN_X[i, :length], torch.full((length,), i)) for i, length in enumerate(lengths)]
    data = Subset(sequences, range(24)) if is_dataset else ((x[None], y[None]) for x, y in sequences)
    dataset = read_dataset(*parse_arguments(data, None, {"l2": "auto", "validation": 0.25}), SINGLE_PROCESS)
    store = dataset.train.store
    parts = dataset.train.split.get_row_parts(store, np.arange(lengths.sum()))
    assert len(set(parts)) == 6
    assert len(set(zip(store.y[:], parts, strict=True))) == 24
    assert dataset.cluster_names == ["sequence"]


def test_generator_is_read_once_by_two_processes(small_blocks):
    batches = make_batches(TOKEN_X, TOKEN_Y)
    result, expected = fit(iter(batches), validation=iter(batches), devices=2), fit_reference()
    assert result.coef == approx(expected.params[1:])
    assert get_saved_solution(result)["validation"]["r2"] == approx(expected.rsquared)


def test_generator_may_reuse_its_buffers():
    x, y = torch.empty_like(X[:8]), torch.empty_like(Y[:8])
    batches = ((x.copy_(batch_x), y.copy_(batch_y)) for batch_x, batch_y in make_batches(X, Y, size=8))
    assert fit(batches).coef == approx(fit_reference().params[1:])
    assert fit((x[0].copy_(row), target) for row, target in ROWS).coef == approx(fit_reference().params[1:])


def test_loader_without_a_batch_size_may_yield_single_rows():
    assert fit(DataLoader(ROWS, None)).coef == approx(fit_reference().params[1:])


@pytest.mark.parametrize("container", [list, ItemDataset, lambda rows: Subset(rows, range(24))])
def test_image_is_one_row(container):
    y = TOKEN_Y[:, 0]
    result = fit(container(list(zip(TOKEN_X, y, strict=True))))
    expected = fit_reference(TOKEN_X.flatten(1), y)
    assert result.predict(container(list(TOKEN_X))) == approx(expected.fittedvalues)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((make_batches(Y, Y),), "may be 7 rows, or one row with 7 targets"),
        ((ItemDataset(make_batches(TOKEN_X, TOKEN_Y[:, 0])),), "may be 7 rows"),
        ((TOKEN_X, TOKEN_Y[:, 0]), r"shape \(24, 5, 3\) and the target \(24,\)"),
        (([(TOKEN_X, TOKEN_Y[:, 0]), (TOKEN_X[:, :4], TOKEN_Y[:, 0])],), "Batch 1 has the shapes"),
        (([(X, Y), (X, Y[1:])],), "first axes"),
        ((iter([]),), "no batches"),
        ((iter(["text"]),), "Batches must be"),
    ],
)
def test_ambiguous_or_inconsistent_shapes_raise_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        fit(*arguments)


@pytest.mark.parametrize("role", ["target", "weight", "group", "cluster", "time", "fold_id"])
def test_array_beside_a_shuffled_loader_raises_input_error(role):
    options = {role: np.arange(120) % 5 + 1, "l2": "auto"}
    dataset = X if role == "target" else ROWS
    for loader in (
        DataLoader(dataset, 16, shuffle=True),
        iter(DataLoader(dataset, 16, shuffle=True)),
        DataLoader(dataset, batch_sampler=BatchSampler(RandomSampler(dataset), 16, False)),
        DataLoader(ItemDataset(dataset), 16, num_workers=2),
    ):
        with pytest.raises(InputError, match=f"do not pair with the {role} array"):
            fit(loader, **options)
    assert fit(DataLoader(dataset, 16), **options).terms == ["x0", "x1", "x2"]


def test_shuffled_loader_pairs_with_no_other_array():
    loader, result = DataLoader(X, 16, shuffle=True), fit(DataLoader(ROWS, 16, shuffle=True))
    assert result.coef == approx(fit_reference().params[1:])
    for call in (
        lambda: result.residuals(loader, Y),
        lambda: fit(X, Y, validation=(loader, Y)),
        lambda: fit(loader, "y.npy"),
    ):
        with pytest.raises(InputError, match="do not pair with the target array"):
            call()


def test_token_batches_have_the_folds_of_the_accumulator():
    accumulator, batches = RegressionAccumulator(l2="auto"), make_batches(TOKEN_X, TOKEN_Y)
    for batch in batches:
        accumulator.update(*batch)
    assert fit(batches, l2="auto").cv_scores["mse"] == approx(accumulator.compute().cv_scores["mse"])


def test_prediction_for_a_token_tensor_has_its_leading_axes():
    result = fit(TOKEN_X, TOKEN_Y)
    assert result.predict(TOKEN_X).numpy() == approx(fit_reference().fittedvalues.reshape(24, 5))
    assert result.predict(TOKEN_X, interval=0.9).shape == (24, 5, 3)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".pt"])
def test_token_files_give_one_row_for_each_token(suffix, tmp_path):
    save = {".npz": lambda arrays, path: np.savez(path, **arrays), ".safetensors": save_file, ".pt": torch.save}[suffix]
    (directory := tmp_path / "shards").mkdir()
    for index, (x, y, weight) in enumerate(make_batches(TOKEN_X, TOKEN_Y, TOKEN_WEIGHT, size=12)):
        save({"hidden": x.clone(), "label": y.clone(), "mask": weight.clone()}, directory / f"{index}{suffix}")
    save({"hidden": TOKEN_X, "label": TOKEN_Y, "mask": TOKEN_WEIGHT}, file := tmp_path / f"all{suffix}")
    expected = fit_reference(weight=WEIGHT)
    for path in (file, directory / f"*{suffix}"):
        result = fit(path, "label", weight="mask", validation=path)
        assert result.coef == approx(expected.params[1:])
        assert result.predict(path) == approx(expected.fittedvalues)
        assert get_saved_solution(result)["validation"]["r2"] == approx(expected.rsquared)
    assert read_dataset(*parse_arguments(file, "label", {}), SINGLE_PROCESS).cluster_names == ["sequence"]


def test_token_targets_may_be_in_a_pair_an_array_or_a_npy_file(tmp_path):
    torch.save((TOKEN_X, TOKEN_Y), pair_path := tmp_path / "pair.pt")
    np.savez(x_path := tmp_path / "x.npz", hidden=TOKEN_X)
    np.save(y_path := tmp_path / "y.npy", TOKEN_Y)
    for arguments in [(pair_path,), (x_path, TOKEN_Y), (x_path, y_path), (TOKEN_X, y_path)]:
        assert fit(*arguments).coef == approx(fit_reference().params[1:])


@pytest.mark.parametrize("options", [{"formula": "label ~ ."}, {"target": "Label", "group": "document"}])
def test_token_target_is_found_like_any_column(options):
    data = {"hidden": TOKEN_X, "label": TOKEN_Y} | ({"document": list("abcdefgh") * 3} if "group" in options else {})
    assert fit(data, **options).coef == approx(fit_reference().params[1:])


@pytest.mark.parametrize("has_names", [False, True])
def test_targets_of_another_length_than_the_tokens_are_reported(has_names):
    def fit_targets(y):
        batches = make_batches(TOKEN_X, y)
        return fit(to_dictionaries(batches), "y") if has_names else fit(batches)

    with pytest.raises(InputError, match=r"shape \(7, 5, 3\) and the targets \(7, 4\)"):
        fit_targets(TOKEN_Y[:, 1:])
    assert sum("one row with 2 targets" in note for note in fit_targets(TOKEN_Y[:, :2]).notes) == 1
