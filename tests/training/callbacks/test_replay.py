"""`RegressionModule` with default options, in the user's Trainer."""

import numpy as np
import pytest
import torch
from helpers import fit, get_saved_solution, make_linear_data, standardize_columns
from lightning import LightningDataModule
from pytest import approx
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Lasso
from training.trainers import RecordingLogger, compute_mse, get_weights, make_loader, make_module, make_trainer

from torchreg import InputError, LinearModel, RegressionModule

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("buffer_bytes", "epochs", "gap"), [(2**28, 6, 1e-9), (2**20, 8, 1e-2)], ids=["buffered", "streamed"]
)
def test_defaults_reach_the_optimum_on_a_power_law_spectrum(monkeypatch, buffer_bytes, epochs, gap):
    monkeypatch.setattr("torchreg.training.callbacks.replay.BUFFER_BYTES", buffer_bytes)
    rng = np.random.default_rng(0)
    z = rng.standard_normal((2000, 128))
    rotation = np.linalg.qr(rng.standard_normal((128, 128))).Q
    x = (z / np.arange(1, 129) ** 1.15 @ rotation).astype(np.float32)  # the Hessian's condition number is 70,000
    y = z.sum(1) / 11 + 0.3 * rng.standard_normal(len(z))
    make_trainer(max_epochs=epochs).fit(module := make_module(x), make_loader(x, y, size=128))
    design = np.c_[x, np.ones(len(x))]
    assert compute_mse(module, x.astype(float), y) == approx(np.linalg.lstsq(design, y)[1][0] / len(x), rel=gap)


@pytest.mark.parametrize("options", [{}, {"size": 63}, {"drop_last": True}, {"shuffle": False}], ids=str)
def test_defaults_find_the_lasso_support(options):
    x, y = load_diabetes(return_X_y=True)
    epoch_count = 10 if "drop_last" in options else 6  # omitted rows add noise, which later epochs average out
    make_trainer(max_epochs=epoch_count).fit(module := make_module(x, 10), make_loader(x, y, **options))
    expected = Lasso(alpha=5, tol=1e-12).fit(standardize_columns(x)[0], y).coef_
    assert list(get_weights(module) == 0) == list(expected == 0)
    assert get_weights(module) == approx(expected, abs=1 if "drop_last" in options else 1e-5)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "options", [{"loss": "mae"}, {"loss": "quantile", "quantile": 0.9}, {"loss": "huber", "huber_threshold": 0.5}]
)
def test_defaults_converge_with_robust_losses_row_weights_and_two_targets(options, drop_last):
    x, y = make_linear_data(row_count=402, correlation=0.99)
    y, weight = np.c_[y, 100 * y[::-1]], np.random.default_rng(0).uniform(0.1, 3, len(y))
    module, logger = make_module(x, targets=2, **options), RecordingLogger()
    make_trainer(max_epochs=8, logger=logger).fit(module, make_loader(x, y, weight, size=100, drop_last=drop_last))
    optimum = np.mean([get_saved_solution(fit(x, target, weight=weight, **options))["objective"] for target in y.T])
    (scores,) = make_trainer().test(module, make_loader(x, y, weight), verbose=False)
    assert scores["test/loss"] == approx(optimum, rel=1e-3)
    assert logger.get_curve("train/loss")[-1] == approx(optimum, rel=1e-2 if drop_last else 1e-3)


def test_epoch_truncated_by_max_steps_counts_no_row_twice():
    x, y = make_linear_data()
    make_trainer(max_steps=32).fit(module := make_module(x), make_loader(x, y))
    assert compute_mse(module, x, y) == approx(get_saved_solution(fit(x, y))["objective"], rel=1e-10)


class GeneratedBatches:
    """Yields `make_arrays(epoch)` in batches of 100 rows."""

    def __init__(self, make_arrays):
        self.make_arrays, self.epoch = make_arrays, -1

    def __iter__(self):
        self.epoch += 1
        self.arrays = self.make_arrays(self.epoch)
        yield from zip(*(torch.as_tensor(array).split(100) for array in self.arrays), strict=True)


def solve_least_squares(x, y):
    return np.linalg.lstsq(np.c_[x, np.ones(len(x))], y)[0][:-1]


def make_day(day, slopes, row_count=400):
    x, noise = np.random.default_rng(day).standard_normal((2, row_count, 1))
    return x, (slopes[day] * x + noise)[:, 0]


@pytest.mark.parametrize("last_slope", [-3, 2.99])
def test_reloaded_data_replaces_earlier_epochs(last_slope):
    slopes = 3, 3, last_slope

    class DailyData(LightningDataModule):
        def train_dataloader(self):
            return make_loader(*make_day(self.trainer.current_epoch, slopes), size=200)

    module = RegressionModule(LinearModel(1))
    make_trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(module, DailyData())
    assert get_weights(module) == approx(solve_least_squares(*make_day(2, slopes)))


@pytest.mark.parametrize(("buffer_bytes", "tolerance"), [(2**28, 1e-9), (3200, 0.05)], ids=["buffered", "streamed"])
def test_drift_within_one_loader_replaces_earlier_epochs(monkeypatch, buffer_bytes, tolerance):
    monkeypatch.setattr("torchreg.training.callbacks.replay.BUFFER_BYTES", buffer_bytes)
    batches, module = GeneratedBatches(lambda day: make_day(day, (3, 3, -3))), RegressionModule(LinearModel(1))
    make_trainer(max_epochs=3).fit(module, batches)
    assert get_weights(module) == approx(solve_least_squares(*batches.arrays), abs=tolerance)


@pytest.mark.parametrize("is_augmented_to_the_end", [True, False])
def test_augmentation_counts_only_while_the_loader_applies_it(is_augmented_to_the_end):
    (x, y), rng = make_day(0, [3]), np.random.default_rng(1)
    noise_scales = [1] * 8 if is_augmented_to_the_end else [0.1, 0.1, 0, 0]
    batches = GeneratedBatches(lambda epoch: (x + noise_scales[epoch] * rng.standard_normal(x.shape), y))
    make_trainer(max_epochs=len(noise_scales)).fit(module := RegressionModule(LinearModel(1)), batches)
    expected = solve_least_squares(x, y) * x.var() / (x.var() + noise_scales[-1] ** 2)  # noise acts as a ridge penalty
    assert get_weights(module) == approx(expected, rel=0.04 if is_augmented_to_the_end else 1e-9)


def test_drift_is_detected_with_few_rows_per_term():
    def make_arrays(epoch):
        x = np.random.default_rng(epoch).standard_normal((200, 61))
        return x[:, 1:], (3 if epoch < 3 else -3) * x[:, 1] + 0.1 * x[:, 0]

    make_trainer(max_epochs=4).fit(module := RegressionModule(LinearModel(60)), GeneratedBatches(make_arrays))
    assert get_weights(module) == approx(solve_least_squares(*make_arrays(3)))


@pytest.mark.parametrize("last_slope", [3, -3])
def test_epochs_with_fewer_rows_than_terms_accumulate_until_drift(last_slope):
    def make_arrays(epoch):
        x = np.random.default_rng(epoch).standard_normal((25, 31))
        return x[:, 1:], (3 if epoch < 8 else last_slope) * x[:, 1] + 0.1 * x[:, 0]

    make_trainer(max_epochs=12).fit(module := RegressionModule(LinearModel(30)), GeneratedBatches(make_arrays))
    assert get_weights(module) == approx([last_slope] + [0] * 29, abs=0.1)


def test_small_change_of_static_data_replaces_earlier_epochs():
    x, y = make_day(0, [3])
    batches = GeneratedBatches(lambda epoch: (x, y + 0.01 * x[:, 0] * (epoch == 2)))
    make_trainer(max_epochs=3).fit(module := RegressionModule(LinearModel(1)), batches)
    assert get_weights(module) == approx(solve_least_squares(*batches.arrays))


@pytest.mark.parametrize("hook_name", ["optimizer_step", "on_train_batch_end"])
def test_constraint_applied_by_a_hook_is_kept(hook_name):
    def clamp_weight(self, *arguments, **keywords):
        getattr(RegressionModule, hook_name)(self, *arguments, **keywords)
        self.model.weight.data.clamp_(min=0)

    x = np.random.default_rng(0).standard_normal((400, 2))
    y, module = x @ [3, -2], type("Clamped", (RegressionModule,), {hook_name: clamp_weight})(LinearModel(2))
    make_trainer(max_epochs=8).fit(module, make_loader(x, y, size=400))
    assert get_weights(module) == approx([*solve_least_squares(x[:, :1], y), 0], abs=0.1)


def test_gradient_mask_is_kept():
    x = np.random.default_rng(0).standard_normal((400, 2))
    y, module = x @ [3, -2], RegressionModule(LinearModel(2))
    module.model.weight.register_hook(lambda gradient: gradient * torch.tensor([1, 0]))
    make_trainer(max_epochs=8).fit(module, make_loader(x, y, size=400))
    assert get_weights(module) == approx([*solve_least_squares(x[:, :1], y), 0], abs=0.01)


@pytest.mark.parametrize("l1", [0, 0.5])
def test_overridden_training_step_gets_both_penalties(l1):
    class CustomLoss(RegressionModule):
        def training_step(self, batch, batch_idx):
            return torch.nn.functional.mse_loss(self(batch[0]), batch[1])

    x, y = make_day(0, [3])
    module = CustomLoss(LinearModel(1).standardize(torch.tensor(x)), l1, 0.5, lr=0.3, schedule="constant")
    make_trainer(max_epochs=8).fit(module, make_loader(x, y, size=400))
    assert get_weights(module) == approx((solve_least_squares(x, y) * x.std() - l1 / 2) / 1.5, rel=1e-3)


@pytest.mark.parametrize("change", ["l1", "requires_grad"])
def test_change_between_epochs_is_applied(change):
    class Changing(RegressionModule):
        def on_train_epoch_end(self):
            if change == "l1":
                self.l1 = 100
            else:
                self.model.weight.requires_grad_(False)

    batches, module = GeneratedBatches(lambda day: make_day(day, (3, -3))), Changing(LinearModel(1))
    make_trainer(max_epochs=2).fit(module, batches)
    assert get_weights(module) == approx([0] if change == "l1" else solve_least_squares(*make_day(0, [3])))
    assert module.hparams["l1"] == module.l1


@pytest.mark.parametrize("options", [{"lr": 0.1, "schedule": "cosine"}, {"schedule": "cosine"}], ids=str)
def test_weights_that_are_constant_within_each_batch_count(options):
    x, weight = np.tile([[-1.0], [1.0]], (4, 1)), np.repeat([1.0, 9.0], 4)
    y = x[:, 0] * np.repeat([0, 10], 4)
    module = RegressionModule(LinearModel(1), **options)
    make_trainer(max_epochs=20).fit(module, make_loader(x, y, weight, size=4, shuffle=False))
    assert get_weights(module) == approx([9], abs=0.5)


def test_negative_weights_raise_input_error():
    x, y = make_linear_data()
    with pytest.raises(InputError, match="negative"):
        make_trainer(max_epochs=1).fit(RegressionModule(LinearModel(5)), make_loader(x, y, np.arange(300.0) - 1))
