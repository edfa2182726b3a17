import itertools

import numpy as np
import pytest
from helpers import fit, get_saved_solution, make_linear_data
from lightning import Callback
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode
from training.trainers import RecordingLogger, make_loader, make_module, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore")


class MetricsRecorder(Callback):
    """Records `logger`'s batch losses at step 5 of the first epoch, and each epoch's train/loss."""

    def __init__(self, logger):
        self.logger = logger
        self.losses = []

    def on_train_batch_start(self, trainer, module, batch, index):
        if (trainer.current_epoch, index) == (0, 5):
            self.early_losses = self.logger.get_curve("train/batch_loss")

    def on_train_epoch_end(self, trainer, module):
        self.losses.append(float(trainer.callback_metrics["train/loss"]))


def test_batch_losses_are_logged_during_the_first_epoch(monkeypatch):
    x, y = make_linear_data()
    clock = itertools.count(step=2)  # two seconds pass between any two calls
    monkeypatch.setattr("torchreg.training.callbacks.history.monotonic", lambda: next(clock))
    under_fit, under_trainer = MetricsRecorder(RecordingLogger()), MetricsRecorder(RecordingLogger())
    result = fit(x, y, solver="sgd", batch_size=30, loggers=[under_fit.logger], callbacks=[under_fit])
    trainer = make_trainer(max_epochs=2, logger=under_trainer.logger, callbacks=[under_trainer], log_every_n_steps=1)
    trainer.fit(make_module(x), make_loader(x, y, size=30, shuffle=False))
    assert len(under_fit.early_losses) == len(under_trainer.early_losses) == 5
    assert under_trainer.early_losses[0] == approx(np.mean(y[:30] ** 2))
    assert under_fit.losses == approx([epoch["train/loss"] for epoch in get_saved_solution(result)["history"]])
    assert under_trainer.losses == approx(under_trainer.logger.get_curve("train/loss"))


@pytest.mark.parametrize("options", [{}, {"l1": 0.1}, {"loss": "mae"}, {"loss": "huber"}], ids=str)
def test_first_logged_gap_is_within_a_factor_of_three(options):
    x, y = make_linear_data(row_count=2000, column_count=20, correlation=0.95)
    optimum, logger = get_saved_solution(fit(x, y, **options))["objective"], RecordingLogger()
    first, *_ = get_saved_solution(fit(x, y, solver="sgd", loggers=[logger], **options))["history"]
    assert logger.get_curve("train/gap")[0] == approx(first["train/gap"])
    assert 1 / 3 < first["train/gap"] / (first["train/loss"] / optimum - 1) < 3


class OperationRecorder(TorchDispatchMode, Callback):
    """Records the names of the torch operations in every step but an epoch's last."""

    def __init__(self):
        super().__init__()
        self.recorded = set()
        self.is_in_step = False

    def on_train_batch_start(self, trainer, module, batch, index):
        self.is_in_step = index + 1 < trainer.num_training_batches

    def on_train_epoch_end(self, trainer, module):
        self.is_in_step = False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if self.is_in_step:
            self.recorded.add(operation.__name__.split(".")[0])
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("options", [{"l1": 0.1, "loss": "mae"}, {"schedule": "line-search", "curve": "logistic"}])
def test_step_does_not_synchronize_with_the_device(monkeypatch, options):
    monkeypatch.setattr("torchreg.training.callbacks.history.monotonic", lambda: 0.0)
    with OperationRecorder() as recorder:
        fit(*make_linear_data(), solver="sgd", epochs=2, callbacks=[recorder], **options)
    assert "mm" in recorder.recorded
    assert not recorder.recorded & {"_local_scalar_dense", "nonzero", "equal", "allclose", "masked_select"}
