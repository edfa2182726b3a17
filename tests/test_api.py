"""The arguments of `fit`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import fit, get_coefficients, get_saved_solution, make_houses, make_linear_data
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from pytest import approx
from torch.utils.data import DataLoader, TensorDataset

import torchreg
from torchreg import InputError

DATA = make_houses(150).drop(columns="sold").assign(street=np.arange(150) // 5)


def test_keywords_override_config_file():
    DATA.to_csv("t.csv", index=False)
    Path("c.yaml").write_text("data: t.csv\nformula: price ~ area*city - 1\nl2: 5\n")
    expected = fit(DATA, formula="price ~ area*city - 1", l2=0.5)
    assert fit(None, config="c.yaml", l2=0.5).coefficients == approx(expected.coefficients)
    assert fit(DATA[:50], config=Path("c.yaml")).to_dict()["rows"]["train"] == 50
    saved = fit(None, config="c.yaml", log_dir="logs", report=False)
    assert get_coefficients(torchreg.fit(config="logs/t-c/version_0/options.yaml")) == approx(get_coefficients(saved))


@pytest.mark.parametrize(
    ("role", "options"), [("fold_id", {}), ("cluster", {"covariance": "classical"}), ("group", {"lags": 3})]
)
def test_unused_array_argument_raises_input_error(role, options):
    with pytest.raises(InputError, match="would be ignored"):
        fit(make_houses(), "price", **{role: np.arange(200) % 5}, **options)


def test_dataloader_is_iterated_once(small_blocks):
    x, y = make_linear_data()
    order = np.random.default_rng(0).permutation(len(y))
    single_use_sampler = iter(order.tolist())
    batches = DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), batch_size=32, sampler=single_use_sampler)
    assert get_coefficients(fit(batches, validation=0.2, solver="sgd")) == approx(
        get_coefficients(fit(x[order], y[order], validation=0.2)), rel=1e-5
    )


def test_callbacks_and_loggers_reach_the_trainer(tmp_path):
    callbacks = [
        EarlyStopping("val/mse", min_delta=1e9, patience=1),
        ModelCheckpoint("checkpoints", monitor="train/loss"),
    ]
    result = fit(
        *make_linear_data(),
        solver="sgd",
        validation=0.2,
        schedule="constant",
        callbacks=callbacks,
        loggers=[CSVLogger("csv")],
    )
    assert (get_saved_solution(result)["epochs"], get_saved_solution(result)["stopped_by"]) == (2, "callback")
    assert {"val/r2", "train/loss", "lr"} < set(
        next(tmp_path.glob("csv/**/metrics.csv")).read_text().split()[0].split(",")
    )
    assert len(list(tmp_path.glob("checkpoints/*.ckpt"))) == 1


def test_import_and_fit_leave_global_state_unchanged(tmp_path):
    script = """
import logging, os, random, signal, warnings
import numpy as np, threadpoolctl, torch

def get_global_state():
    pools = {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    return dict(
        random=(random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        torch=(torch.get_default_dtype(), torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()),
        warnings=list(warnings.filters),
        logging=(logging.root.level, list(logging.root.handlers)),
        signals=[signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        **pools,
    )

torch.set_num_threads(2)
x = np.random.default_rng(0).random((40_000, 30))
before = get_global_state()
import torchreg
torchreg.fit(x, x[:, 0] ** 2, l1=0.001)
after = get_global_state()
assert not [key for key in before if before[key] != after[key]], [key for key in before if before[key] != after[key]]
"""
    completed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (completed.returncode, completed.stdout, completed.stderr) == (0, "", "")
    assert not list(tmp_path.iterdir())
