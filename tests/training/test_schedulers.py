import numpy as np
import pytest
import torch
from helpers import fit, get_saved_solution, make_linear_data
from lightning import Callback
from pytest import approx
from training.trainers import compute_mse, get_epoch_rates, get_weights, make_loader, make_module, make_trainer

from torchreg.training.schedulers import AveragingLR, BoldDriver

pytestmark = pytest.mark.filterwarnings("ignore")


class RateRecorder(Callback):
    def __init__(self):
        self.recorded = []

    def on_train_batch_start(self, trainer, *_):
        self.recorded.append(trainer.optimizers[0].param_groups[0]["lr"])


def test_cosine_spans_max_steps():
    x, y = make_linear_data()
    make_trainer(max_steps=56, callbacks=[rates := RateRecorder()]).fit(
        make_module(x, lr=0.1, schedule="cosine"), make_loader(x, y)
    )
    assert rates.recorded == approx(0.05 * (1 + np.cos(np.pi * np.arange(56) / 56)))


@pytest.mark.parametrize(
    "options", [{"schedule": "cosine"}, {"lr": 0.05, "schedule": "cosine"}, {"lr": 0.05, "schedule": "bold-driver"}]
)
def test_named_schedule_approaches_the_optimum_in_a_user_trainer(options):
    x, y = make_linear_data()
    module = make_module(x, 0.1, 0.05, degree=2, **options)
    make_trainer(max_epochs=30).fit(module, make_loader(x, y, size=100))
    weights = get_weights(module)
    value = compute_mse(module, x, y) + 0.1 * abs(weights).sum() + 0.05 * weights @ weights
    assert value == approx(get_saved_solution(fit(x, y, degree=2, l1=0.1, l2=0.05))["objective"], rel=1e-2)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [("constant", [1, 1, 1, 1]), ("inverse-time", [1, 1 / 2, 1 / 3, 1 / 4]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
def test_rates_follow_the_schedule(schedule, factors):
    result = fit(*make_linear_data(), solver="sgd", schedule=schedule, lr=0.01, epochs=4)
    assert get_epoch_rates(result) == approx(0.01 * np.array(factors), rel=1e-5)


@pytest.mark.parametrize(
    ("scheduler_class", "keys"), [(BoldDriver, {"factor", "previous"}), (AveragingLR, {"limit", "decay_start"})]
)
def test_state_dict_has_the_released_keys(scheduler_class, keys):
    assert scheduler_class(torch.optim.SGD([torch.zeros(1)])).state_dict().keys() >= keys


def test_bold_driver_compares_epoch_losses():
    options = {"schedule": "bold-driver", "lr": 1.5, "epochs": 12, "precondition": False}
    history = get_saved_solution(fit(*make_linear_data(), solver="sgd", **options))["history"]
    losses, rates = ([epoch[key] for epoch in history] for key in ("train/loss", "lr"))
    expected = np.where(np.diff(losses[:-1]) > 0, 0.5, 1.01)
    assert set(expected) == {0.5, 1.01}
    assert np.divide(rates[2:], rates[1:-1]) == approx(expected)
