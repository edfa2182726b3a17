"""`RegressionModule` with a backbone, an overridden `forward`, and dictionary or token batches."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import make_linear_data
from pytest import approx
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader
from training.trainers import compute_mse, get_weights, make_loader, make_trainer, predict

from torchreg import InputError, LinearModel, RegressionModule

pytestmark = pytest.mark.filterwarnings("ignore")


def make_backbone(*layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Softsign(), *layers).double()


def compute_min_mse(features, y):
    design = np.c_[features, np.ones(len(y))]
    return np.mean((design @ np.linalg.lstsq(design, y)[0] - y) ** 2)


class AppliesBackbone(RegressionModule):
    def __init__(self):
        super().__init__(LinearModel(8))
        self.backbone = make_backbone().requires_grad_(False)

    def forward(self, x):
        return super().forward(self.backbone(x))


def test_overridden_forward_is_trained_validated_and_predicted():
    x, y = make_linear_data()
    module, trainer, loader = AppliesBackbone(), make_trainer(max_epochs=2), make_loader(x, y, shuffle=False)
    trainer.fit(module, loader, loader)
    expected = compute_min_mse(module.backbone(torch.tensor(x)), y)
    assert float(trainer.callback_metrics["val/mse"]) == approx(expected)
    assert np.mean((torch.cat(trainer.predict(module, loader)).numpy() - y) ** 2) == approx(expected)


class ScaledModel(LinearModel):
    def forward(self, x, codes=None):
        return 10 * super().forward(x, codes)


@pytest.mark.parametrize("change", ["subclass", "hook", "in-place hook"])
def test_changed_model_output_is_trained(change):
    x, y = make_linear_data(correlation=0.999)
    model = (ScaledModel if change == "subclass" else LinearModel)(5).standardize(torch.tensor(x))
    if change != "subclass":
        model.register_forward_hook(lambda _, inputs, output: 10 * output if change == "hook" else output.mul_(10))
    make_trainer(max_epochs=5).fit(module := RegressionModule(model), make_loader(x, y, size=100))
    assert compute_mse(module, x, y) == approx(compute_min_mse(x, y), rel=0.003)


class ModelWithMethod(LinearModel):
    def __init__(self):
        super().__init__(5)

    def count_terms(self):
        return len(self.weight)


def test_subclass_that_adds_a_method_reaches_the_optimum():
    x, y = make_linear_data(correlation=0.999)
    make_trainer(max_epochs=1).fit(module := RegressionModule(ModelWithMethod()), make_loader(x, y))
    assert compute_mse(module, x, y) == approx(compute_min_mse(x, y))


@pytest.mark.parametrize("make_model", [ModelWithMethod, lambda: ScaledModel(5)])
def test_checkpoint_of_a_model_subclass_loads(make_model):
    x, y = make_linear_data()
    (trainer := make_trainer(max_epochs=1)).fit(module := RegressionModule(make_model()), make_loader(x, y))
    trainer.save_checkpoint("subclass.ckpt")
    assert list(predict(RegressionModule.load_from_checkpoint("subclass.ckpt"), x)) == list(predict(module, x))
    with pytest.raises(InputError, match=r"is a Path\. Pass an instance of it as model="):
        RegressionModule({**module.hparams["model"], "class": "pathlib:Path"})


def test_nan_padding_with_zero_weight_is_masked():
    x, y = make_linear_data()
    weight = np.arange(len(y)) % 3 > 0
    x[~weight], y[~weight] = np.nan, np.nan
    loader = make_loader(x.reshape(-1, 6, 5), y.reshape(-1, 6), weight.reshape(-1, 6))
    (trainer := make_trainer(max_epochs=1)).fit(RegressionModule(LinearModel(5)), loader, loader)
    assert float(trainer.callback_metrics["val/mse"]) == approx(compute_min_mse(x[weight], y[weight]))


def test_frozen_backbone_stays_in_evaluation_mode_and_its_checkpoint_loads():
    x, y = make_linear_data()
    backbone, loaded_backbone = (make_backbone(nn.BatchNorm1d(8), nn.Dropout()).requires_grad_(False) for _ in range(2))
    module, trainer = RegressionModule(LinearModel(8), backbone=backbone), make_trainer(max_epochs=2)
    trainer.fit(module, make_loader(x, y), make_loader(x, y))
    assert not module.train().backbone.training
    assert backbone[2].num_batches_tracked == 0
    assert compute_mse(module, x, y) == approx(compute_min_mse(backbone(torch.tensor(x)), y))
    trainer.save_checkpoint("probe.ckpt")
    loaded_backbone[0].weight.zero_()
    loaded = RegressionModule.load_from_checkpoint("probe.ckpt", backbone=loaded_backbone)
    assert list(predict(loaded, x)) == list(predict(module, x))


def test_backbone_without_parameters_is_required_to_load():
    module = RegressionModule(LinearModel(5), backbone=nn.Tanh())
    (trainer := make_trainer(max_epochs=1)).fit(module, make_loader(*make_linear_data()))
    trainer.save_checkpoint("probe.ckpt")
    with pytest.raises(InputError, match="backbone="):
        RegressionModule.load_from_checkpoint("probe.ckpt")


def test_unfrozen_backbone_returns_to_training_mode():
    module, x = RegressionModule(LinearModel(8), backbone=make_backbone().requires_grad_(False)), torch.ones(2, 5)
    module(x.double())
    module.requires_grad_(True)(x.double())
    assert module.backbone.training


def test_backbone_under_no_grad_reaches_the_optimum():
    x, y = make_linear_data()
    module, backbone = RegressionModule(LinearModel(8), backbone=make_backbone()), make_backbone()
    module.backbone.register_forward_hook(lambda _, inputs, output: output.detach())
    make_trainer(max_epochs=1).fit(module, make_loader(x, y))
    assert compute_mse(module, x, y) == approx(compute_min_mse(backbone(torch.tensor(x)).detach(), y))


def test_custom_optimizer_keeps_its_rate_in_a_subclass():
    class Delegating(RegressionModule):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx)

    module = Delegating(LinearModel(5), optimizer=partial(torch.optim.Adam, lr=0.05))
    make_trainer(max_epochs=2).fit(module, make_loader(*make_linear_data(), size=300))
    assert module.learning_rate == 0.05


def test_pruned_weight_requires_an_optimizer():
    module = RegressionModule(prune.identity(LinearModel(5), "weight"))
    with pytest.raises(InputError, match="optimizer="):
        make_trainer(max_epochs=1).fit(module, make_loader(*make_linear_data()))


def test_probe_needs_no_standardization():
    x, y = make_linear_data()
    features = np.c_[x / x.std(0) + 1e6, np.full(len(x), 0.1), np.zeros(len(x))]
    module = RegressionModule(LinearModel(7), backbone=nn.Identity())
    make_trainer(max_epochs=2).fit(module, make_loader(features, y))
    assert np.mean((features @ get_weights(module) + module.model.bias.item() - y) ** 2) == approx(
        compute_min_mse(x, y)
    )


def test_trainable_backbone_is_trained_and_resumes():
    x = np.random.default_rng(0).standard_normal((400, 5))
    y, backbone = 1000 * np.tanh(3 * x[:, 0]) + 500, make_backbone()
    probe_mse = compute_min_mse(backbone(torch.tensor(x)).detach(), y)
    module, trainer = RegressionModule(LinearModel(8), backbone=backbone), make_trainer(max_epochs=15)
    trainer.fit(module, make_loader(x, y, size=40))
    assert compute_mse(module, x, y) < 0.85 * probe_mse
    trainer.save_checkpoint("tuned.ckpt")
    resumed, trainer = RegressionModule(LinearModel(8), backbone=make_backbone()), make_trainer(max_epochs=16)
    trainer.fit(resumed, make_loader(x, y, size=40), ckpt_path="tuned.ckpt")
    assert trainer.optimizers[0].state[resumed.backbone[0].weight]["step"] == 160
    assert compute_mse(resumed, x, y) < 0.85 * probe_mse


@pytest.mark.parametrize("weight_shape", [(40, 6), (40,)])
def test_dictionaries_of_token_ids_give_one_row_per_token(weight_shape):
    rng = np.random.default_rng(0)
    ids, y, weight = rng.integers(30, size=(40, 6)), rng.standard_normal((40, 6)), rng.integers(3, size=weight_shape)
    table = torch.tensor(rng.standard_normal((30, 4))).bfloat16()
    module = RegressionModule(LinearModel(4), backbone=nn.Embedding.from_pretrained(table))
    loader = DataLoader([{"x": ids[row], "y": y[row], "weight": weight[row]} for row in range(40)], 16)
    (trainer := make_trainer(max_epochs=2)).fit(module, loader, loader)
    root_weight = np.broadcast_to(weight.reshape(40, -1), y.shape).reshape(-1, 1) ** 0.5
    design = np.c_[table.double().numpy()[ids.ravel()], np.ones(y.size)]
    expected, (squared_error,), *_ = np.linalg.lstsq(root_weight * design, root_weight[:, 0] * y.ravel())
    assert get_weights(module) == approx(expected[:-1])
    assert float(trainer.callback_metrics["val/mse"]) == approx(squared_error / (root_weight**2).sum(), rel=1e-5)
    assert torch.cat(trainer.predict(module, loader)).shape == y.shape
    with pytest.raises(InputError, match=r"y has the shape \(6, 40\)"):
        trainer.test(module, DataLoader([{"x": ids, "y": y.T}], None))
