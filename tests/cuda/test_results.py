"""Every solver, loss and kind of input gives the same result on CUDA as on the CPU."""

import numpy as np
import polars as pl
import pytest
import torch
from cuda_cases import (
    GPU,
    HUBER,
    PANEL,
    SHOPS,
    SHOPS_WITH_NULLS,
    TWO_STEP_SGD,
    X,
    Y,
    assert_gpu_matches_cpu,
    fit,
    get_saved_solution,
    make_arrays,
    make_sparse_data,
)
from lightning import Trainer
from pytest import approx
from scipy import sparse

import torchreg
from torchreg.data.blocks import take_rows


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l2": "auto", "degree": "auto", "folds": 3},
        {"l1": "auto", "l2": 0.01, "degree": 2, "folds": 3},
        {"positive": True},
        {"loss": "mae", "rel": 1e-3},
        {"loss": "quantile", "quantile": 0.8, "l1": 0.01, "refit": False, "rel": 1e-3},
        {"loss": "huber", "curve": "exponential", "refit": False, "rel": 1e-5},
        {"curve": "logistic", "rel": 1e-4},
        {"curve": "logarithmic", "intercept": False, "weight": "staff"},
        {"l2": [0.01, 1.0], "refit": True},
    ],
    ids=str,
)
def test_exact_solvers(options):
    on_gpu, on_cpu = assert_gpu_matches_cpu(SHOPS_WITH_NULLS, "sales", exclude=["chain"], validation=0.2, **options)
    assert on_gpu.predict(SHOPS_WITH_NULLS, interval=0.9) == approx(
        on_cpu.predict(SHOPS_WITH_NULLS, interval=0.9), rel=1e-3, nan_ok=True
    )


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "both", "validation": 0.2, "positive": True},
        {"l1": 0.05, "l2": 0.01, "degree": 2},
        {"loss": "mae", "epochs": 3, "solver": "both"},
        HUBER | {"curve": "exponential", "weight": "staff"},
        {"schedule": "line-search", "validation": 0.2, "patience": 2},
    ],
    ids=str,
)
def test_sgd(options):
    assert_gpu_matches_cpu(SHOPS_WITH_NULLS, "sales", 1e-3, exclude=["chain"], **TWO_STEP_SGD | options)


@pytest.mark.parametrize(
    "options",
    [
        {"validation": 0},
        {"covariance": "robust"},
        {"cluster": ["chain", "city"], "features": ["area", "staff"]},
        {"group": "chain", "validation": 0.3},
        {"split": "ordered", "lags": 3},
        {"time": "staff", "features": ["area"]},  # the rows of a period share the effect of staff
    ],
    ids=str,
)
def test_standard_errors_and_intervals(options):
    on_gpu, on_cpu = assert_gpu_matches_cpu(SHOPS, "sales", **{"validation": 0.2} | options)
    assert on_gpu.vcov() == approx(on_cpu.vcov(), rel=1e-7, abs=1e-12)
    for kind in ("prediction", "mean"):
        actual, expected = (result.predict(SHOPS, interval=0.9, interval_kind=kind) for result in (on_gpu, on_cpu))
        assert actual == approx(expected, rel=1e-7)


@pytest.mark.parametrize(
    "options", [{"covariance": "robust"}, {"l2": "auto"}, {"l1": 0.05}, {"loss": "huber"}, TWO_STEP_SGD], ids=str
)
def test_many_targets(options, monkeypatch):
    monkeypatch.setattr("torchreg.solvers.plan.TARGET_BATCH_ELEMENTS", 40)  # two batches of targets on either device
    monkeypatch.setattr("torchreg.solvers.plan.GPU_BATCH_MULTIPLIER", 1)
    assert_gpu_matches_cpu(*make_arrays(target_count=12), 1e-5, **options)


@pytest.mark.parametrize("options", [{"l2": "auto", "validation": 0.2}, {}, {"l1": 0.1}, TWO_STEP_SGD], ids=str)
def test_targets_with_missing_cells(options):
    x, y = make_arrays(target_count=8)
    y[np.random.default_rng(0).random(y.shape) < [0.01, 0.9, 0, 0, 0.01, 0.01, 0.01, 0.01]] = np.nan
    y[np.isnan(y[:, 1]), 3] = np.nan
    assert_gpu_matches_cpu(x, y, 1e-5, **options)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (make_arrays(40, 300), {"l2": 0.5}),
        (make_arrays(40, 1100), {"l1": 0.3}),
        (make_sparse_data(300, 30, 0.03), {"validation": 0.2}),
        (make_sparse_data(200, 1500, 0.01), {"l2": 1.0}),
        (make_sparse_data(200, 1500, 0.01), {"l1": 0.02, "validation": 0.2}),
        (make_sparse_data(200, 2500, 0.01), {"l2": 10.0, "solver": "sgd"}),
    ],
    ids=["dual ridge", "working set", "sparse", "conjugate gradients", "sparse lasso", "sparse sgd"],
)
def test_wide_and_sparse_data(data, options):
    """Compare objectives, because columns with one non-zero entry each may be interchangeable."""
    actual, expected = (get_saved_solution(fit(*data, accelerator=name, **options)) for name in ("cuda", "cpu"))
    assert actual["objective"] == approx(expected["objective"], rel=1e-6)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("log(sales) ~ city*area + I(staff^2) + bs(area, df=4):staff", {}),
        ("sales ~ poly(area, 2) + log(staff):city | chain", {"cluster": "chain"}),
        ("sales ~ city*area", TWO_STEP_SGD | {"l2": 0.1}),
    ],
)
def test_formulas(formula, options):
    on_gpu, on_cpu = assert_gpu_matches_cpu(SHOPS, formula=formula, rel=1e-5, **options)
    assert on_gpu.predict(SHOPS) == approx(on_cpu.predict(SHOPS), rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [{"cluster": "worker"}, {"covariance": "robust", "weight": "hours"}, {"l2": "auto"}, {"l1": 0.01}],
    ids=str,
)
def test_fixed_effects(options):
    on_gpu, on_cpu = assert_gpu_matches_cpu(PANEL, formula="wage ~ age + hours | worker + year", rel=1e-6, **options)
    assert on_gpu.predict(PANEL) == approx(on_cpu.predict(PANEL), rel=1e-6)
    assert on_gpu.table()["std_error"] == approx(on_cpu.table()["std_error"], rel=1e-6, nan_ok=True)


@pytest.mark.parametrize("options", [{}, HUBER], ids=str)
def test_eliminated_slopes(options, monkeypatch):
    monkeypatch.setattr("torchreg.solvers.fixed_effects.plan.MAX_DENSE_LEVELS", 10)
    monkeypatch.setattr("torchreg.solvers.fixed_effects.newton.MIN_DEMEANED_NEWTON_LEVELS", 10)
    formula, frame = "wage ~ C(worker)*hours + age | year", PANEL[:400]
    on_gpu, on_cpu = assert_gpu_matches_cpu(frame, formula=formula, rel=1e-6, **options)
    interval = None if options else 0.9  # the Huber fit has too few rows per term for one
    actual, expected = (result.predict(frame, interval=interval) for result in (on_gpu, on_cpu))
    assert actual == approx(expected, rel=1e-5, nan_ok=True)


@pytest.mark.parametrize("options", [HUBER | {"l1": 0.01}, {"curve": "exponential"}], ids=str)
def test_demeaned_newton(options):
    assert_gpu_matches_cpu(PANEL, formula="wage ~ age + hours | worker + year", rel=1e-6, **options)


@pytest.mark.parametrize("rows", [slice(3, 9), slice(0, 30, 4), np.array([7, 2, 2, 29]), np.arange(0)], ids=str)
def test_sparse_row_selection(rows):
    x, _ = make_sparse_data(30, 20, 0.05)  # some rows are empty
    actual = take_rows(x, slice(None), GPU).take_rows(rows)
    assert np.array_equal(actual.to_scipy().toarray(), x.toarray()[rows])
    assert np.array_equal(actual.row_indices.cpu(), x.toarray()[rows].nonzero()[0])


@pytest.mark.parametrize("options", [{}, {"loss": "huber"}], ids=str)
def test_nested_categories_and_unidentified_terms(options):
    frame = PANEL.with_columns(region=pl.col("worker").rank("dense") % 3, is_old=pl.col("age") > PANEL["age"].median())
    formula = "wage ~ C(region) + is_old:hours | worker"
    on_gpu, on_cpu = assert_gpu_matches_cpu(frame, formula=formula, rel=1e-6, **options)
    new_data = frame[:20].with_columns(worker=-1)
    assert on_gpu.predict(new_data) == approx(on_cpu.predict(new_data), rel=1e-6)
    assert on_gpu.to_dict()["unidentified"] == ["region[1]", "region[2]"]


def test_collinear_and_badly_scaled_columns():
    assert_gpu_matches_cpu(np.column_stack([X, X[:, 0] + X[:, 1]]), Y)
    assert_gpu_matches_cpu(X[:, :1] + 1e3, Y, 1e-6, degree=6)


@pytest.mark.parametrize("is_resident", [True, False], ids=["resident", "streamed"])
def test_all_input_types(is_resident, small_blocks, small_upload_chunks, monkeypatch):
    monkeypatch.setattr("torchreg.data.residency.fits_in_memory", lambda *_: is_resident)
    np.save("x.npy", X)
    SHOPS.write_csv("shops.csv")
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)), 64)
    assert_gpu_matches_cpu("shops.csv", "sales", validation=0.2)
    assert_gpu_matches_cpu(loader)
    assert_gpu_matches_cpu(X, Y, weight=np.broadcast_to(2.0, len(Y)), validation=(X[:50], Y[:50]))
    for x in (np.asfortranarray(X), X[::-1], X > 3, torch.tensor(X).bfloat16(), "x.npy", sparse.csr_array(X)):
        assert_gpu_matches_cpu(x, Y, validation=0.2, refit=False, covariance="none")


def test_tf32_and_deterministic_mode_do_not_change_results(monkeypatch):
    # Force products in float32, as on a consumer GPU.
    monkeypatch.setattr("torchreg.objective.moments.MIXED_PRECISION_MIN_ELEMENTS", 0)
    monkeypatch.setattr("torchreg.linalg.products.has_slow_float64", lambda _: True)
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    torch.use_deterministic_algorithms(True)
    try:
        x, y = make_arrays(5000)
        assert_gpu_matches_cpu(x.astype(np.float32), y, 1e-10)
        assert_gpu_matches_cpu(x.astype(np.float32), y, 1e-10, l2=0.1)
        assert_gpu_matches_cpu(SHOPS_WITH_NULLS, "sales", 1e-3, loss="huber", group="chain", validation=0.3)
        assert_gpu_matches_cpu(PANEL, formula="wage ~ age | worker", cluster="worker", weight="hours")
        assert_gpu_matches_cpu(*make_arrays(17_000), 1e-3, solver="sgd", batch_size=8500)  # preconditioned on a sample
        assert_gpu_matches_cpu(SHOPS, "sales", split="ordered", validation=0.2)
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_float32_matmul_precision(precision)


def test_run_saved_from_gpu_loads_on_any_device(cli):
    result = fit(SHOPS_WITH_NULLS, "sales", solver="both", epochs=1, validation=0.2, log_dir="logs", report=False)
    assert torchreg.load("logs/data/version_0").predict(SHOPS_WITH_NULLS) == approx(
        result.predict(SHOPS_WITH_NULLS), rel=1e-12
    )
    SHOPS_WITH_NULLS.write_parquet("new.parquet")
    run = cli("predict", "logs/data/version_0", "new.parquet", "--interval", 0.9, "--accelerator", "cuda")
    assert pl.read_csv(run.out.encode()).to_numpy() == approx(result.predict(SHOPS_WITH_NULLS, interval=0.9), rel=1e-9)


@pytest.mark.parametrize(("initial_device", "resume_device"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_resuming_on_another_device_keeps_the_batches(initial_device, resume_device, monkeypatch):
    monkeypatch.setattr("torchreg.training.batches.BATCH_BYTES", {"cpu": 2**10, "cuda": 2**11})
    options = {"solver": "both", "schedule": "constant", "lr": 0.01, "accelerator": initial_device, "report": False}
    uninterrupted = fit(X, Y, epochs=2, **options)
    fit(X, Y, epochs=1, log_dir="logs", **options)
    resumed = torchreg.fit(X, Y, resume="logs/data/version_0", epochs=2, accelerator=resume_device)
    actual, expected = (result.to_dict()["solutions"]["sgd"] for result in (resumed, uninterrupted))
    assert (actual["epochs"], actual["batch_size"]) == (2, expected["batch_size"])
    assert actual["objective"] == approx(expected["objective"], rel=1e-9)


def test_module_in_user_trainer():
    x, y = torch.tensor(X), torch.tensor(Y)
    model = torchreg.LinearModel(X.shape[1])
    model.standardize(x)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 100)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    Trainer(accelerator="cuda", devices=1, max_epochs=8, **quiet).fit(torchreg.RegressionModule(model, l1=0.1), loader)
    assert model(x).numpy(force=True).ravel() == approx(fit(X, Y, l1=0.1, accelerator="cpu").predict(X), rel=1e-3)


def test_lasso_path():
    actual, expected = (torchreg.lasso_path(X, Y, points=5, accelerator=name)[1] for name in ("cuda", "cpu"))
    assert actual == approx(expected, rel=1e-7, abs=1e-9)
