"""`RegressionAccumulator` gives the answer of one `fit` to all its batches."""

import copy
import io
import pickle
import warnings

import lightning
import numpy as np
import pytest
import statsmodels.api as sm
import torch
from forked_processes import ForkedScript
from sklearn.linear_model import Lasso
from torch.utils.data import DataLoader, TensorDataset

import torchreg
from torchreg import InputError, RegressionAccumulator
from torchreg.pipeline import running_sums
from torchreg.runtime.launcher import LOOPBACK_ENVIRONMENT


@pytest.fixture(autouse=True)
def use_small_buffer(monkeypatch):
    """Hold 16 rows for each fold, so that batches wait in the buffer, overflow it and bypass it."""
    monkeypatch.setattr(running_sums, "MIN_BUFFER_ELEMENTS", {"cpu": 1})
    monkeypatch.setattr(running_sums, "MIN_BUFFER_ROWS_PER_FOLD", 16)


def make_data(row_count=400, target_count=None):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(row_count, 6)) * np.arange(1, 7) + 3
    noise = generator.normal(size=(row_count, 3)) * [2, 10, 40]
    y = x @ np.array([1, -2, 0, 0, 0.3, 0])[:, None] + noise
    y = y[:, 0] if target_count is None else y[:, :target_count]
    return torch.tensor(x), torch.tensor(y), torch.tensor(generator.uniform(0.5, 2, row_count))


def accumulate(*arrays, batch_size=50, **options):
    accumulator = RegressionAccumulator(quiet=True, **options)
    for batch in zip(*(array.split(batch_size) for array in arrays), strict=True):
        accumulator.update(*batch)
    return accumulator


def fit_all_rows(x, y, weight=None, **options):
    return torchreg.fit(x, y, weight=weight, validation=0, solver="exact", quiet=True, **options)


def assert_same_fit(actual, expected, rtol=1e-8):
    for name in ("l1", "l2", "coef", "intercept"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=rtol, atol=1e-11)


@pytest.mark.parametrize(
    ("options", "target_count", "batch_size"),
    [
        ({}, None, 7),
        ({"intercept": False}, 3, 400),
        ({"l2": 0.3, "standardize": False, "unpenalized": ["x1"]}, None, 50),
        ({"positive": True}, None, 50),
        ({"l2": {"y0": 0.1, "y1": 2}}, 2, 50),
        ({"l2": "auto"}, None, 1),
        ({"l2": "auto", "folds": 3, "seed": 4}, 3, 33),
        ({"l1": "auto", "rule": "one-se"}, 3, 150),
        ({"l1": [0.1, 1], "l2": [0.01, 1]}, None, 70),
    ],
)
def test_batches_give_the_answer_of_fit(options, target_count, batch_size):
    data = make_data(target_count=target_count)
    actual = accumulate(*data, batch_size=batch_size, **options).compute()
    expected = fit_all_rows(*data, **options)
    assert_same_fit(actual, expected)
    assert (actual.terms, actual.targets) == (expected.terms, expected.targets)
    for name, scores in (expected.cv_scores or {}).items():
        np.testing.assert_allclose(actual.cv_scores[name], scores)
    assert repr(actual)


def test_lasso_matches_scikit_learn():
    x, y, _ = make_data()
    expected = Lasso(0.25, tol=1e-12).fit(x, y)
    np.testing.assert_allclose(accumulate(x, y, l1=0.5, standardize=False).compute().coef, expected.coef_, atol=1e-8)


def test_classical_inference_matches_statsmodels():
    x, y, weight = make_data()
    actual = accumulate(x, y, weight, covariance="classical").compute()
    design = sm.add_constant(x.numpy())
    expected = sm.WLS(y.numpy(), design, weight.numpy()).fit()
    np.testing.assert_allclose(actual.table()["std_error"], expected.bse)
    bounds = expected.get_prediction(design[:3], weights=weight.mean().item()).conf_int(obs=True)
    np.testing.assert_allclose(actual.predict(x[:3], interval=0.95)[:, 1:], bounds)


@pytest.mark.parametrize("options", [{}, {"l2": "auto", "covariance": "classical"}])
def test_inference_that_needs_rows_is_withheld(options):
    x, y, _ = make_data()
    result = accumulate(x, y, **options).compute()
    assert np.isnan(result.table()["std_error"]).all()
    assert any("covariance='classical'" in note for note in result.notes) == (not options)
    with pytest.raises(InputError, match="fitted from moments"):
        result.predict(x, interval=0.9)


def test_perfect_fit_has_no_standard_errors_from_rounding():
    x, _, _ = make_data()
    result = accumulate(x, x[:, 0] - 2 * x[:, 1], covariance="classical").compute()
    np.testing.assert_allclose(result.coef, [1, -2, 0, 0, 0, 0], atol=1e-12)
    assert np.isnan(result.table()["std_error"]).all()


@pytest.mark.parametrize("row_count", [4, 400])
def test_redundant_inputs_get_the_minimum_norm_solution(row_count):
    x, y, _ = make_data(row_count)
    x = torch.cat([x, x[:, :1] - 0.3 * x[:, 1:2], torch.full((row_count, 1), 0.1)], dim=1)
    assert_same_fit(actual := accumulate(x, y).compute(), fit_all_rows(x, y))
    assert not any("may be wrong" in note for note in actual.notes)


@pytest.mark.parametrize("options", [{}, {"l2": 1e-14}, {"l2": "auto"}])
@pytest.mark.parametrize("difference", [1e-4, 7e-7, 3e-7, 1e-7, 5e-8])
def test_nearly_collinear_fit_is_accurate_or_has_a_note(difference, options):
    u, v, noise = torch.tensor(np.random.default_rng(0).normal(size=(3, 400)))
    x = torch.stack([u, u + difference * v], dim=1)
    actual = accumulate(x, v + 0.1 * noise, **options).compute()
    error = (actual.predict(x) - fit_all_rows(x, v + 0.1 * noise, **options).predict(x)).abs().max()
    has_note = any("may be wrong" in note for note in actual.notes)
    assert has_note or error < 1e-3
    assert not has_note or difference < 1e-6
    assert not any("may be wrong" in note for note in accumulate(x, u + noise, **options).compute().notes)


def test_result_saves_and_loads(tmp_path):
    x, y, _ = make_data(target_count=2)
    result = accumulate(x, y, l2="auto", input_names=list("abcdef"), target_names=["u", "v"]).compute()
    loaded = torchreg.load(result.save(tmp_path / "run", report=False))
    assert (loaded.terms, loaded.targets) == (list("abcdef"), ["u", "v"])
    torch.testing.assert_close(loaded.predict(x), result.predict(x))
    torch.testing.assert_close(result.to_linear(torch.float64)(x), result.predict(x))
    torch.testing.assert_close(loaded.predict(x[:1] * torch.nan)[0], y.mean(0))  # the mean fills a missing input
    assert "before any solver" not in repr(loaded)
    torch.testing.assert_close(loaded["v"].predict(x), x @ torch.tensor(result.coef[1]) + result.intercept[1])


def test_sequences_stay_in_one_fold_and_padding_is_ignored():
    x, y, _ = make_data()
    mask = torch.arange(10) < torch.arange(40)[:, None] % 7 + 3
    is_real = mask.flatten()
    padded = (
        array.where(is_real.view(-1, *[1] * (array.ndim - 1)), torch.nan).unflatten(0, (40, 10)) for array in (x, y)
    )
    actual = accumulate(*padded, mask, batch_size=3, l2="auto").compute()
    group = np.arange(40).repeat(10)[is_real]
    assert_same_fit(actual, fit_all_rows(x[is_real], y[is_real], l2="auto", group=group))


def test_large_offsets_lose_no_precision_after_masked_batches_and_merges():
    x, y, weight = make_data()
    x, y = (x * 8).round(), (y * 8).round()
    weight[:100] = 0
    data = (x + 1e12).where(weight[:, None] > 0, 0), y + 1e12, weight
    first = accumulate(*(array[:250] for array in data))
    first.merge_state(accumulate(*(array[250:] for array in data)))
    np.testing.assert_allclose(first.compute().coef, fit_all_rows(x, y, weight).coef, rtol=1e-10)


def test_forward_hook_under_autocast_and_inference_mode():
    x, y, _ = make_data()
    network = torch.nn.Linear(6, 4)
    network.accumulator = RegressionAccumulator(l2=0.1)
    activations = []

    def record_activation(module, inputs, output):
        activations.append(output.detach())
        module.accumulator(output, y_batch)

    network.register_forward_hook(record_activation)
    for index, (x_batch, y_batch) in enumerate(zip(x.float().split(10), y.split(10), strict=True)):  # noqa: B007
        with torch.inference_mode(index % 2 == 0), torch.autocast("cpu", torch.bfloat16):
            network(x_batch)
    network.half().to(torch.bfloat16)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        actual = network.accumulator.compute()
    assert_same_fit(actual, fit_all_rows(torch.cat(activations).double(), y, l2=0.1))


def restore_state_dict(accumulator):
    file = io.BytesIO()
    torch.save(torch.nn.Sequential(accumulator).state_dict(), file)
    parent = torch.nn.Sequential(RegressionAccumulator(l2="auto"))
    parent.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return parent[0]


@pytest.mark.parametrize(
    "restore", [restore_state_dict, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_saved_state_continues_with_new_batches(restore):
    x, y, _ = make_data()
    original = accumulate(x[:103], y[:103], l2="auto")
    restored = restore(original)
    restored.update(x[103:], y[103:])
    assert_same_fit(restored.compute(), fit_all_rows(x, y, l2="auto"))
    assert_same_fit(original.compute(), fit_all_rows(x[:103], y[:103], l2="auto"))


class ValidationProbe(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.accumulator = RegressionAccumulator(l2="auto")

    def validation_step(self, batch, batch_index):
        self.accumulator.update(*batch)

    def on_validation_epoch_end(self):
        self.result = self.accumulator.compute()


def test_validation_step_continues_from_a_checkpoint(tmp_path):
    x, y, _ = make_data()
    trainer = lightning.Trainer(accelerator="cpu", precision="bf16-mixed", barebones=True, default_root_dir=tmp_path)
    trainer.validate(ValidationProbe(), DataLoader(TensorDataset(x[:203], y[:203]), 20), verbose=False)
    trainer.save_checkpoint(path := tmp_path / "probe.ckpt")
    module = ValidationProbe.load_from_checkpoint(path)
    assert_same_fit(module.accumulator.compute(), fit_all_rows(x[:203], y[:203], l2="auto"))
    for checkpoint_path in (None, path):  # loading replaces the state, so no row counts twice
        trainer.validate(module, DataLoader(TensorDataset(x[203:], y[203:]), 20), checkpoint_path, verbose=False)
        assert_same_fit(module.result, fit_all_rows(x, y, l2="auto"))


def test_loading_an_empty_state_discards_the_rows():
    accumulator = accumulate(*make_data())
    accumulator.load_state_dict(RegressionAccumulator().state_dict())
    with pytest.raises(InputError, match="0 rows"):
        accumulator.compute()


def test_merged_short_streams_fill_all_folds_and_need_equal_names():
    x, y, _ = make_data()
    merged = RegressionAccumulator(l2="auto", input_names=list("abcdef"))
    for batch in zip(x[:20].split(2), y[:20].split(2), strict=True):
        merged.merge_state(accumulate(*batch, l2="auto"))
    assert merged.state_dict()["row_count"].tolist() == [4] * 5
    with pytest.raises(InputError, match="input_names"):
        merged.merge_state(accumulate(x, y, l2="auto", input_names=list("fedcba")))
    with pytest.raises(InputError, match="Expected an accumulator"):
        merged.merge_state(x)


def test_state_size_is_constant_and_reset_allows_other_shapes():
    x, y, _ = make_data()
    small, large = accumulate(x[:20], y[:20]), accumulate(x, y)
    assert sum(map(torch.numel, small.state_dict().values())) == sum(map(torch.numel, large.state_dict().values())) < 80
    large.reset()
    with pytest.raises(InputError, match="0 rows"):
        large.compute()
    large.update(x[:, :2].numpy(), y.tolist())
    assert_same_fit(large.compute(), fit_all_rows(x[:, :2], y))


def test_rejected_batches_leave_the_state_unchanged():
    x, y, weight = make_data()
    accumulator = accumulate(x[:203], y[:203], l2="auto")
    for batch, message in [
        ((x[:, :5], y), "5 inputs"),
        ((x, y[1:]), "y has the shape"),
        ((x, x), "6 targets"),
        ((y, y), "x has the shape"),
        ((x, y, weight[1:]), "weight has the shape"),
        ((x, y, -weight), "negative"),
        ((x.to_sparse(), y), "dense"),
        (((x,), y), "tuple"),
    ]:
        with pytest.raises(InputError, match=message):
            accumulator.update(*batch)
    with pytest.raises(InputError, match="folds"):
        accumulator.merge_state(accumulate(x, y))
    accumulator.update(x[:0], y[:0])
    accumulator.update(x[203:], y[203:])
    assert_same_fit(accumulator.compute(), fit_all_rows(x, y, l2="auto"))


@pytest.mark.parametrize(("array_index", "message"), [(0, "'x0'"), (1, "'y'"), (2, "weight")])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_compute_reports_non_finite_values(array_index, message, value):
    data = make_data()
    data[array_index].view(-1)[0] = value
    with warnings.catch_warnings(action="error"):
        accumulator = accumulate(*data)
    with pytest.raises(InputError, match=message):
        accumulator.compute()


@pytest.mark.parametrize("array_index", [0, 1])
@pytest.mark.parametrize(("scale", "message"), [(1e-170, "too small to square"), (1e170, "too large to square")])
def test_extreme_magnitudes_raise_as_in_fit(array_index, scale, message):
    data = make_data(target_count=2)[:2]
    data[array_index][:, 1] *= scale
    pattern = f"'{'xy'[array_index]}1' has values {message}"
    with pytest.raises(InputError, match=pattern):
        fit_all_rows(*data)
    with pytest.raises(InputError, match=pattern):
        accumulate(*data, l2="auto").compute()


def test_many_targets_with_a_weight_for_each_sequence():
    x, y, weight = make_data()
    y = y[:, None] + x[:, :1] * torch.arange(10)
    actual = accumulate(x.view(40, 10, 6), y.view(40, 10, 10), weight[:40], batch_size=7).compute()
    assert_same_fit(actual, fit_all_rows(x, y, weight[:40].repeat_interleave(10)))


@pytest.mark.parametrize("options", [{"degree": 2}, {"loss": "huber"}, {"covariance": "robust"}, {"solver": "sgd"}])
def test_options_that_need_rows_raise(options):
    with pytest.raises(InputError, match="needs the rows"):
        RegressionAccumulator(**options)


RANK_SCRIPT = """
import sys, warnings, torch, torchreg
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=3)
warnings.simplefilter("error")
x, y = torch.load(sys.argv[3])
accumulator = torchreg.RegressionAccumulator(l2=0.1)
for rows in torch.arange(400).split(200):
    if rank:
        accumulator.update(x[rows[rank - 1 :: 2]], y[rows[rank - 1 :: 2]])
    with torch.inference_mode():
        result = accumulator.compute()
print(*result.coef)
torch.distributed.destroy_process_group()
"""


def test_compute_merges_the_ranks_including_one_without_batches(tmp_path):
    x, y, _ = make_data()
    torch.save((x, y), tmp_path / "data.pt")
    arguments = f"file://{tmp_path / 'rendezvous'}", tmp_path / "data.pt"
    scripts = [ForkedScript(RANK_SCRIPT, rank, *arguments, **LOOPBACK_ENVIRONMENT) for rank in range(3)]
    for status, stdout, stderr in [script.wait() for script in scripts]:
        assert status == 0, stderr
        np.testing.assert_allclose(np.array(stdout.split(), float), fit_all_rows(x, y, l2=0.1).coef)
