"""`RegressionModule` in the user's Trainer."""

import pickle
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from forked_processes import ForkedScript
from helpers import fit, get_saved_solution, make_houses, make_linear_data
from pytest import approx
from sklearn import metrics
from torch.utils.data import DataLoader
from training.trainers import make_loader, make_module, make_trainer, predict

from torchreg import InputError, LinearModel, RegressionModule, TrainingError, load

pytestmark = pytest.mark.filterwarnings("ignore")


def test_module_round_trips_through_state_dict_checkpoint_and_pickle():
    x, y = make_linear_data()
    module, trainer = make_module(x, 0.1, degree=2, loss="huber", huber_threshold=2), make_trainer(max_epochs=2)
    trainer.fit(module, make_loader(x, y), make_loader(x, y))
    trainer.save_checkpoint("module.ckpt")
    fresh = LinearModel(5, degree=2)
    fresh.load_state_dict(module.model.state_dict())
    loaded = RegressionModule.load_from_checkpoint("module.ckpt")
    for copy in (fresh, loaded, pickle.loads(pickle.dumps(module))):
        assert list(predict(copy, x)) == list(predict(module, x))
    assert (loaded.l1, loaded.loss) == (0.1, module.loss)

    make_trainer(max_epochs=10).fit(loaded, make_loader(x, y), ckpt_path="module.ckpt")
    expected = fit(x, y, degree=2, l1=0.1, loss="huber", huber_threshold=2)
    assert predict(loaded, x) == approx(expected.predict(x), abs=1e-5)


def test_validation_with_several_loaders_then_test_and_predict():
    x, y = make_linear_data()
    module, trainer, parts = make_module(x), make_trainer(max_epochs=2), (slice(0, 65), slice(65, None))
    trainer.fit(module, make_loader(x, y), [make_loader(x[part], y[part], shuffle=False) for part in parts])
    predicted = predict(module, x)
    for index, part in enumerate(parts):
        r2 = trainer.callback_metrics[f"val/r2/dataloader_idx_{index}"]
        assert float(r2) == approx(metrics.r2_score(y[part], predicted[part]))
    (scores,) = trainer.test(module, make_loader(x, y), verbose=False)
    assert scores["test/mse"] == approx(metrics.mean_squared_error(y, predicted))
    assert scores["test/mae"] == approx(metrics.mean_absolute_error(y, predicted))
    for loader in (make_loader(x, y, shuffle=False), DataLoader(torch.tensor(x), 64)):
        assert torch.cat(trainer.predict(module, loader)).numpy() == approx(predicted)


DDP_SCRIPT = """
import warnings
import lightning, numpy as np, torch
from torch.utils.data import DataLoader, TensorDataset
from torchreg import LinearModel, RegressionModule

warnings.simplefilter("ignore", FutureWarning)  # Lightning's own use of deprecated torch functions
warnings.filterwarnings("ignore", ".*(many workers|GPU available)")
torch.set_num_threads(1)
x, y = torch.tensor(np.random.default_rng(0).standard_normal((2, 80, 1)))

class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(x, y), 20, shuffle=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(x, y), 20)

module = RegressionModule(LinearModel(1), backbone=torch.nn.Dropout())
options = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", max_epochs=3, **options).fit(module, Data())
print(module.model.weight.item() - np.polyfit(x[:, 0], y[:, 0], 1)[0])
"""


def test_ddp_with_a_data_module_reaches_the_optimum_without_warnings():
    status, output, errors = ForkedScript(DDP_SCRIPT).wait()
    assert status == 0, errors
    assert ".py:" not in errors, errors  # a warning starts with its source location
    assert float(output.split()[-1]) == approx(0, abs=1e-9)


def test_training_without_validation_raises_no_warning():
    x, y = make_linear_data()
    module, trainer = make_module(x), make_trainer(max_epochs=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*(many workers|GPU available|LeafSpec)")  # any module gets these
        trainer.fit(module, make_loader(x, y))
    assert "val/mse" in trainer.validate(module, make_loader(x, y, shuffle=False), verbose=False)[0]


def test_invalid_batches_and_options_raise_errors():
    x, y = make_linear_data(column_count=10)
    for loader, message in (
        (make_loader(x[:, :1], y), r"takes 10 input.*\(64, 1\)"),
        (make_loader(x, np.c_[y, y]), r"1 target.*\(64, 2\)"),
        (make_loader(x), r"must yield \(x, y\)"),
        (make_loader(x, np.r_[np.nan, y[1:]]), "contains a NaN"),
    ):
        with pytest.raises(InputError, match=message):
            make_trainer(max_epochs=1).fit(make_module(x), loader)
    with pytest.raises(InputError, match="set the rate twice"):
        make_module(x, lr=0.1, optimizer=torch.optim.Adam)
    with pytest.raises(TrainingError, match="diverged"):
        make_trainer(max_epochs=5).fit(make_module(x, lr=1e30, schedule="constant"), make_loader(x, y))


def test_subclass_can_override_the_objective():
    class RidgeModule(RegressionModule):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + self.model.weight.square().sum()

    x, y = make_linear_data(correlation=0)
    model = LinearModel(5).standardize(torch.tensor(x))
    make_trainer(max_epochs=15).fit(RidgeModule(model), make_loader(x, y))
    assert model.weight.detach().numpy().ravel() == approx(fit(x, y, l2=1).model.weight.detach().ravel(), abs=0.05)


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_frozen_parameter_does_not_change(name):
    x, y = make_linear_data()
    model = LinearModel(5).standardize(torch.tensor(x))
    frozen = getattr(model, name).requires_grad_(False).fill_(0.5)
    make_trainer(max_epochs=3).fit(RegressionModule(model, l1=0.1), make_loader(x, y))
    assert (frozen == 0.5).all()


def test_trainer_drops_the_callbacks_of_a_previous_module():
    x, y = make_linear_data()
    trainer, model = make_trainer(max_epochs=2), LinearModel(5)
    trainer.fit(RegressionModule(LinearModel(5).standardize(torch.tensor(x))), make_loader(x, y))
    trainer.fit_loop.max_epochs = 5
    trainer.fit(RegressionModule(model, optimizer=partial(torch.optim.SGD, lr=0.0)), make_loader(x, y))
    assert not model.weight.any()


def test_further_training_with_categories_invalidates_the_fit_statistics():
    frame = make_houses().drop(columns="sold")
    result, expected = fit(frame, "price"), fit(frame, "price", l2=1).predict(frame)
    assert result.model.weight.any()
    assert np.isfinite(result.table()["p"]).all()

    module, arrays = RegressionModule(result.model, l2=1), (*result.encode(frame), frame.price.to_numpy(copy=True))
    make_trainer(max_epochs=10).fit(module, make_loader(*arrays))
    assert torch.cat(make_trainer().predict(module, make_loader(*arrays, shuffle=False))).numpy() == approx(
        expected, rel=0.02
    )
    for trained in (result, load(result.save("tuned"))):
        assert np.isnan(trained.table()["p"]).all()
        assert get_saved_solution(trained)["train"]["mse"] is None
        assert "trained further" in trained.notes[0]
        with pytest.raises(InputError, match="trained further"):
            trained.predict(frame, interval=0.9)


def test_epoch_loss_is_the_weighted_mean_when_weights_are_sorted():
    random = np.random.default_rng(0)
    x, weight = random.standard_normal((100, 2)), np.geomspace(0.01, 100, 100)
    y = x.sum(1) + np.linspace(3, 0, 100)
    module = make_module(x, 0.1, 0.2, optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0))
    torch.nn.init.ones_(module.model.weight)
    make_trainer(max_epochs=1).fit(module, make_loader(x, y, weight, size=32, shuffle=False))
    expected = np.average((predict(module, x) - y) ** 2, weights=weight) + 2 * (0.1 + 0.2)
    assert module.latest_metrics["train/loss"] == approx(expected)
