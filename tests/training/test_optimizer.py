from functools import partial

import numpy as np
import pytest
import torch
from helpers import fit, get_coefficients, make_linear_data, standardize_columns
from lightning import Callback
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import MixedPrecision
from pytest import approx
from sklearn.linear_model import ElasticNet, Lasso
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from training.trainers import get_epoch_rates, get_weights, make_loader, make_module, make_trainer

from torchreg import LinearModel, RegressionModule

pytestmark = pytest.mark.filterwarnings("ignore")


OPTIMIZERS = {
    "adam-plateau": (
        partial(torch.optim.Adam, lr=0.1),
        partial(lr_scheduler.ReduceLROnPlateau, patience=4, factor=0.5),
    ),
    "momentum-one-cycle": (partial(torch.optim.SGD, momentum=0.9), partial(lr_scheduler.OneCycleLR, max_lr=0.1)),
    "plain-step": (None, partial(lr_scheduler.ConstantLR, factor=1)),
    "lbfgs": (partial(torch.optim.LBFGS, max_iter=1, history_size=1, lr=0.5), None),
    "rmsprop": (partial(torch.optim.RMSprop, lr=0.2), partial(lr_scheduler.ExponentialLR, gamma=0.9)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_and_scheduler_apply_both_penalties(name):
    x, y = make_linear_data(row_count=100, correlation=0)
    y = y - 5
    optimizer, scheduler = OPTIMIZERS[name]
    steps = 120 if name in ("adam-plateau", "momentum-one-cycle") else 60  # momentum oscillates for longer
    scheduler = partial(scheduler, total_steps=steps) if "one-cycle" in name else scheduler
    module = make_module(x, 0.4, 0.1, optimizer=optimizer, lr_scheduler=scheduler, lr=None if optimizer else 0.2)
    make_trainer(max_epochs=steps).fit(module, DataLoader([(torch.tensor(x), torch.tensor(y))], None))
    expected = ElasticNet(alpha=0.3, l1_ratio=2 / 3, tol=1e-12).fit(standardize_columns(x)[0], y).coef_
    assert 0 in expected
    assert list(get_weights(module) == 0) == list(expected == 0)
    assert get_weights(module) == approx(expected, abs=0.01)


def make_lasso_problem(l1, correlation=0):
    """Return standardized x, y and the lasso's coefficients."""
    x, y = make_linear_data(row_count=90, correlation=correlation)
    x, y = standardize_columns(x)[0], y - 5
    return x, y, Lasso(alpha=l1 / 2, tol=1e-12).fit(x, y).coef_


def assert_is_lasso(module, expected, tolerance=0.01):
    assert 0 < np.count_nonzero(expected) < len(expected)
    assert list(get_weights(module) == 0) == list(expected == 0)
    assert get_weights(module) == approx(expected, abs=tolerance)


class ParameterGroups(RegressionModule):
    def configure_optimizers(self):
        return torch.optim.SGD([{"params": [self.model.bias], "lr": 0.4}, {"params": [self.model.weight]}], 0.3)


class TwoOptimizers(RegressionModule):
    def configure_optimizers(self):
        return [torch.optim.SGD([parameter], 0.3) for parameter in (self.model.weight, self.model.bias)]

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()


@pytest.mark.parametrize("module_class", [ParameterGroups, TwoOptimizers])
def test_overridden_configure_optimizers_gives_the_lasso(module_class):
    x, y, expected = make_lasso_problem(2)
    module = module_class(LinearModel(5), l1=2)
    module.automatic_optimization = module_class is ParameterGroups
    make_trainer(max_epochs=10).fit(module, make_loader(x, y, size=90))
    assert_is_lasso(module, expected)


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_gives_the_lasso(line_search):
    x, y, expected = make_lasso_problem(0.4, correlation=0.9)
    module = make_module(x, 0.4, optimizer=partial(torch.optim.LBFGS, line_search_fn=line_search))
    make_trainer(max_epochs=5).fit(module, make_loader(x, y, size=90))
    assert_is_lasso(module, expected, 1e-3)


@pytest.mark.parametrize("feature", ["accumulation", "clipping", "loss scaling"])
@pytest.mark.parametrize("optimizer", ["proximal", "fused", "default"])
def test_trainer_options_do_not_move_the_lasso(feature, optimizer):
    x, y, expected = make_lasso_problem(2)
    options = {
        "proximal": {"lr": 0.4, "schedule": "constant"},
        "fused": {"optimizer": partial(torch.optim.SGD, lr=0.4, fused=feature == "loss scaling")},
    }.get(optimizer, {})
    trainer_options = {
        "accumulation": {"accumulate_grad_batches": 2},
        "clipping": {"gradient_clip_val": 0.5},
        "loss scaling": {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))},
    }[feature]
    module = make_module(x, 2, **options)
    make_trainer(max_epochs=2 if optimizer == "default" else 12, **trainer_options).fit(
        module, make_loader(x, y, size=90)
    )
    assert_is_lasso(module, expected)


def test_lightning_cli_optimizer_gives_the_lasso(monkeypatch):
    pytest.importorskip("jsonargparse")
    monkeypatch.setattr("sys.argv", ["train"])
    x, y, expected = make_lasso_problem(2)
    model = '{"class_path": "torchreg.LinearModel", "init_args": {"inputs": 5}}'
    arguments = [f"--model.model={model}", "--model.l1=2", "--optimizer=Adam", "--optimizer.lr=0.1"]
    arguments.append("--optimizer.betas=[0.5, 0.999]")
    cli = LightningCLI(RegressionModule, args=arguments, run=False, seed_everything_default=False)
    make_trainer(max_epochs=40).fit(cli.model, make_loader(x, y, size=90))
    assert_is_lasso(cli.model, expected)


TEXTBOOK_OPTIONS = {"solver": "sgd", "precondition": False, "standardize": False}


class BatchRecorder(Callback):
    def __init__(self):
        self.recorded = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.recorded.append((batch.x.numpy().copy(), batch.y.numpy().copy()))


@pytest.mark.parametrize("batch_size", ["full", 4])
@pytest.mark.parametrize(("l1", "l2"), [(0, 0), (0.5, 0.2)])
def test_steps_match_the_textbook_update(batch_size, l1, l2):
    x, y = np.random.default_rng(0).uniform(1, 2, (10, 2)), np.arange(10.0)
    recorder, lr = BatchRecorder(), 0.01
    options = {"lr": lr, "l1": l1, "l2": l2, "schedule": "constant", "epochs": 2, "batch_size": batch_size}
    result = fit(x, y, callbacks=[recorder], **options, **TEXTBOOK_OPTIONS)
    w, b = np.zeros(2), 0.0
    for inputs, targets in recorder.recorded:
        errors = inputs @ w + b - targets
        w, b = w - lr * (2 * inputs.T @ errors / len(inputs) + 2 * l2 * w), b - lr * 2 * errors.mean()
        w = np.sign(w) * np.maximum(abs(w) - lr * l1, 0)
    assert sorted(np.concatenate([targets for _, targets in recorder.recorded])) == sorted([*y, *y])
    assert [*get_coefficients(result), result.intercept] == approx([*w, b], rel=1e-12)


def test_line_search_finds_the_optimal_rate():
    x, y = make_linear_data()
    design = np.c_[x, np.ones(len(y))]
    gradient = -2 * design.T @ y / len(y)
    optimal_rate = gradient @ gradient / (2 * np.mean((design @ gradient) ** 2))
    result = fit(x, y, schedule="line-search", batch_size="full", epochs=1, **TEXTBOOK_OPTIONS)
    assert get_epoch_rates(result) == approx([optimal_rate], rel=1e-9)
    assert get_coefficients(result) == approx(-optimal_rate * gradient[:-1], rel=1e-9)
