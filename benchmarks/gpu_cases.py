"""The fits that `benchmarks.gpu` times on a GPU, and that `benchmarks.gpu_cost` prices without one.

Inputs are float32. `scale` multiplies the rows, or for many targets and wide data divides among the dimensions.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

import torchreg
from benchmarks import gpu_checks

GPU = torch.device("cuda", 0)
WARM_UP_SCALE = 0.01
PENALTIES = np.geomspace(1e2, 1e-3, 20).tolist()
EXACT = {"solver": "exact", "validation": 0, "covariance": "none"}
RIDGE = EXACT | {"l2": 1e-3}
LASSO = EXACT | {"l1": 0.02}
GRID = EXACT | {"l2": PENALTIES, "folds": 5}
SGD = RIDGE | {"solver": "sgd", "tol": 1e-4}
SGD_VIOLATION = 2e-2  # a relative gap of 1e-4 allows a gradient of twice its square root
PANEL = {"formula": "y ~ x0 + x1 + x2 + x3 + x4 | worker + firm", "cluster": "worker"}


@dataclass(frozen=True)
class Case:
    title: str
    make_input: Callable[[float], tuple]  # from the scale to the positional arguments of `fit`
    options: dict
    target_seconds: float | None = None  # on an H100
    max_violation: float = 1e-7
    compute_violation: Callable = gpu_checks.compute_dense_violation

    def fit(self, *arguments):
        result = torchreg.fit(*arguments, **{"accelerator": "cuda", "quiet": True} | self.options)
        assert result.coef.size  # downloads the coefficients, which is part of the job
        return result


def make_dense_input(row_count, column_count, target_count=1, *, nonzero_count=None, device=GPU):
    """Half of each target's variance is noise. `nonzero_count` columns (default: all) have an effect."""

    def generate_tensors(scale):
        if target_count == 1 and row_count > column_count:
            shape = round(row_count * scale), column_count, 1
        else:
            shape = (max(1, round(size * math.sqrt(scale))) for size in (row_count, column_count, target_count))
        scaled_row_count, scaled_column_count, scaled_target_count = shape
        torch.manual_seed(0)
        x = torch.randn(scaled_row_count, scaled_column_count, device=GPU)
        used_columns = x[:, :nonzero_count]
        coef = torch.randn(used_columns.shape[1], scaled_target_count, device=GPU) / math.sqrt(used_columns.shape[1])
        y = torch.randn(scaled_row_count, scaled_target_count, device=GPU).addmm_(used_columns, coef)
        return x.to(device), y.squeeze(1).to(device)

    return generate_tensors


def make_panel_input(row_count):
    """A frame of workers with ten rows each, at random firms with 250 rows each."""

    def generate_frame(scale):
        import polars as pl

        random, count = np.random.default_rng(0), round(row_count * scale)
        codes = {"worker": np.arange(count) // 10, "firm": random.integers(max(2, count // 250), size=count)}
        effects = sum(random.standard_normal(column.max() + 1)[column] for column in codes.values())
        x = (random.standard_normal((5, count)) + effects / 2).astype(np.float32)
        y = np.arange(1, 6) @ x + effects + random.standard_normal(count)
        return (pl.DataFrame({f"x{index}": column for index, column in enumerate(x)} | codes | {"y": y}),)

    return generate_frame


def make_sparse_input(row_count, column_count, entries_per_row):
    def generate_matrix(scale):
        from scipy import sparse

        random, count = np.random.default_rng(0), round(row_count * scale)
        shape = count, max(2 * entries_per_row, round(column_count * scale))
        values = random.standard_normal(count * entries_per_row, np.float32)
        columns = random.integers(shape[1], size=len(values))
        x = sparse.csr_array((values, columns, np.arange(count + 1) * entries_per_row), shape)
        x.sum_duplicates()
        return x, x @ random.standard_normal(shape[1]) / math.sqrt(entries_per_row) + random.standard_normal(count)

    return generate_matrix


def make_panel_case(title, row_count, covariance, target_seconds=None):
    options = EXACT | PANEL | {"covariance": covariance}
    return Case(title, make_panel_input(row_count), options, target_seconds, 1e-7, gpu_checks.compute_panel_violation)


TALL = make_dense_input(5_000_000, 128)
TALL_ON_HOST = make_dense_input(5_000_000, 128, device="cpu")
TALLEST = make_dense_input(19_500_000, 128)

# Small enough for the simulator. Tensors are on the GPU, and frames and sparse matrices on the host.
MODELED_CASES = {
    "ridge": Case("Ridge, 5M x 128", TALL, RIDGE, 0.025),
    "ridge-validation": Case("The same with 20% validation", TALL, RIDGE | {"validation": 0.2}, 0.035),
    "lasso-auto": Case("A cross-validated lasso, 5M x 128", TALL, EXACT | {"l1": "auto"}, 0.06, 1e-5),
    "sgd": Case("SGD to 1e-4, 5M x 128", TALL, SGD, 0.10, SGD_VIOLATION),
    "defaults": Case("The defaults, with both solvers, 5M x 128", TALL, {}, 0.20),
    "least-squares": Case("Least squares, 244k x 1,024", make_dense_input(244_000, 1024), EXACT, 0.030),
    "many-ridges": Case("4,000 ridges, 20 penalties, 20k x 1,024", make_dense_input(20_000, 1024, 4000), GRID, 0.20),
    "dual-ridges": Case("2,000 ridges, 20 penalties, 2k x 10,000", make_dense_input(2000, 10_000, 2000), GRID, 0.30),
    "many-lassos": Case("500 lassos, 50k x 512", make_dense_input(50_000, 512, 500), LASSO, 0.05, 1e-5),
    "wide-lasso": Case(
        "One lasso, 2k x 40,000", make_dense_input(2000, 40_000, nonzero_count=50), EXACT | {"l1": 0.1}, 0.12, 1e-5
    ),
    "median": Case(
        "Median regression, 1M x 50",
        make_dense_input(1_000_000, 50),
        EXACT | {"loss": "quantile", "quantile": 0.5},
        0.07,
        1e-4,
        gpu_checks.compute_median_violation,
    ),
    "absorbed": make_panel_case("Two absorbed categories, clustered, 2M x 5", 2_000_000, "cluster", 0.25),
    "absorbed-jackknife": make_panel_case("The same with the jackknife", 2_000_000, "auto"),
    "sparse-ridge": Case(
        "Sparse ridge, 1M x 50,000",
        make_sparse_input(1_000_000, 50_000, 20),
        RIDGE,
        max_violation=1e-5,
        compute_violation=gpu_checks.compute_sparse_violation,
    ),
}
# The targets of these cases are for a real GPU.
LARGE_CASES = {
    "host-ridge": Case("Ridge, 5M x 128, from host memory", TALL_ON_HOST, RIDGE, 0.2),
    "host-lasso": Case("A lasso, 5M x 128, from host memory", TALL_ON_HOST, LASSO, 0.25, 1e-5),
    "host-least-squares": Case(
        "Least squares, 244k x 1,024, from host memory", make_dense_input(244_000, 1024, device="cpu"), EXACT, 0.055
    ),
    "large-ridge": Case("Ridge, 19.5M x 128", TALLEST, RIDGE, 0.06),
    "large-sgd": Case("SGD to 1e-4, 19.5M x 128", TALLEST, SGD, 0.25, SGD_VIOLATION),
    "large-absorbed": make_panel_case("Two absorbed categories, clustered, 10M x 5", 10_000_000, "cluster"),
    "large-ridges": Case("20,000 ridges, 20 penalties, 100k x 4,096", make_dense_input(100_000, 4096, 20_000), GRID, 3),
}
