"""Helpers for tests that run a Lightning Trainer."""

import numpy as np
import torch
from helpers import get_saved_solution
from lightning import Trainer
from lightning.pytorch.loggers import Logger
from torch.utils.data import DataLoader, TensorDataset

from torchreg import LinearModel, RegressionModule


class RecordingLogger(Logger):
    name = "recorder"
    version = 0

    def __init__(self):
        super().__init__()
        self.records = []

    def log_metrics(self, metrics, step=None):
        self.records.append(metrics)

    def log_hyperparams(self, params): ...

    def get_curve(self, name):
        return [record[name] for record in self.records if name in record]


def make_loader(*arrays, size=64, shuffle=True, **options):
    dataset = TensorDataset(*map(torch.as_tensor, arrays))
    return DataLoader(dataset, size, shuffle, generator=torch.Generator().manual_seed(0), **options)


def make_trainer(**options):
    defaults = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    return Trainer(**{"accelerator": "cpu", "logger": False, **defaults, **options})


def make_module(x, *penalties, degree=1, targets=None, **options):
    model = LinearModel(x.shape[1], degree, targets=targets).standardize(torch.as_tensor(x))
    return RegressionModule(model, *penalties, **options)


def predict(module, x):
    return module(torch.as_tensor(x)).detach().numpy()


def get_weights(module):
    return module.model.weight.detach().numpy()


def compute_mse(module, x, y):
    return np.mean((predict(module, x) - y) ** 2)


def get_epoch_rates(result):
    return [epoch["lr"] for epoch in get_saved_solution(result)["history"]]
