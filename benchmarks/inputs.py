"""Seeded inputs. Arrays need only NumPy, so that a peer in another environment can load them.

An input generator takes a size factor `scale` and a `directory` for any files, and returns a dictionary of arrays.
`python -m benchmarks.inputs FILE ROWS COLUMNS` writes a table.
"""

import gzip
import itertools
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

FLIGHTS = Path(os.environ.get("TORCHREG_REFERENCE_DATA", ""), "wild", "flights.csv.gz")
RIDGE_PENALTIES = np.geomspace(1e-4, 10, 20)
PATH_POINTS, PATH_DEPTH = 100, 0.01
YEARS = 10


def save_arrays(arrays, directory):
    for name, values in arrays.items():
        np.save(directory / f"{name}.npy", values)


def load_arrays(directory):
    return SimpleNamespace(directory=directory, **{path.stem: np.load(path)[()] for path in directory.glob("*.npy")})


def make_regression(
    row_count,
    column_count,
    adjacent_correlation=0.0,
    common_correlation=0.0,
    mixed_scales=False,
    nonzero_count=None,
    noise_df=None,
    seed=0,
):
    """Return (x, y), where the signal has variance 4 and `nonzero_count` columns (default: all) have an effect.

    The noise is standard normal, or Student's t with `noise_df`. `mixed_scales` shifts and rescales each column.
    """
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((row_count, column_count))
    weights = np.zeros(column_count)
    weights[rng.permutation(column_count)[: nonzero_count or column_count]] = rng.standard_normal(
        nonzero_count or column_count
    )
    for block in np.array_split(x, max(1, x.size // 2**18)):
        for column in range(1, column_count) if adjacent_correlation else ():
            block[:, column] = (
                adjacent_correlation * block[:, column - 1] + np.sqrt(1 - adjacent_correlation**2) * block[:, column]
            )
        if common_correlation:
            block[:] = np.sqrt(1 - common_correlation) * block + np.sqrt(common_correlation) * rng.standard_normal(
                (len(block), 1)
            )
    signal = x @ weights
    y = (
        3
        + 2 * signal / signal.std()
        + (rng.standard_t(noise_df, row_count) if noise_df else rng.standard_normal(row_count))
    )
    if mixed_scales:
        x += rng.uniform(-100, 100, column_count)
        x *= 10 ** rng.uniform(-3, 3, column_count)
    return x, y


def make_dense_input(row_count, column_count, dtype=np.float64, **regression_options):
    def generate_arrays(scale, directory):
        x, y = make_regression(max(500, int(row_count * scale)), column_count, **regression_options)
        return {"x": x.astype(dtype, copy=False), "y": y.astype(dtype, copy=False)}

    return generate_arrays


def make_lasso_input(row_count, column_count, fold_count, test_row_count=1000, **regression_options):
    """The inputs are standardized, which some peers require. `l1` is 2% of the penalty that zeroes all coefficients."""

    def generate_arrays(scale, directory):
        training_count, input_count = (
            (int(row_count * scale), column_count)
            if row_count > column_count
            else (row_count, int(column_count * scale))
        )
        x, y = make_regression(training_count + test_row_count, input_count, **regression_options)
        x = (x - x[:training_count].mean(0)) / x[:training_count].std(0)
        x, x_test, y, y_test = x[:training_count], x[training_count:], y[:training_count], y[training_count:]
        l1_max = 2 * abs((y - y.mean()) @ x).max() / training_count
        fold = np.random.default_rng(1).permutation(training_count) % fold_count
        return {"x": x, "y": y, "x_test": x_test, "y_test": y_test, "fold": fold, "l1_max": l1_max, "l1": l1_max / 50}

    return generate_arrays


def get_path_penalties(data):
    return data.l1_max * np.geomspace(1, PATH_DEPTH, PATH_POINTS)


def make_embeddings(row_count, column_count, target_count):
    """Return (x, y) in float32. The noise variance differs between targets, and so does the best penalty."""
    rng = np.random.default_rng(1)
    x = make_regression(row_count, column_count, adjacent_correlation=0.9)[0].astype(np.float32)
    y = x @ (rng.standard_normal((column_count, target_count)) / np.sqrt(column_count)).astype(np.float32)
    y += rng.standard_normal(y.shape, np.float32) * np.geomspace(0.3, 5, target_count, dtype=np.float32)
    return x, y


def make_many_targets_input(scale, directory):
    row_count = int(30_000 * scale**0.5)
    x, y = make_embeddings(row_count + 3000, int(768 * scale**0.5), max(2, int(1000 * scale)))
    return {"x": x[:row_count], "y": y[:row_count], "x_test": x[row_count:], "y_test": y[row_count:]}


def make_panel_input(firms=None, full_worker_count=200_000):
    """Workers over ten years. `firms` is "random", or "local" where a tenth of the rows move to a firm nearby."""

    def generate_arrays(scale, directory):
        rng, worker_count, firm_count = np.random.default_rng(1), int(full_worker_count * scale), int(8000 * scale)
        groups = {"worker": np.arange(worker_count).repeat(YEARS), "year": np.tile(np.arange(YEARS), worker_count)}
        row_count = worker_count * YEARS
        if firms == "random":
            groups["firm"] = rng.integers(firm_count, size=row_count)
        elif firms == "local":
            move = rng.integers(-20, 21, row_count) * (rng.random(row_count) < 0.1)
            groups["firm"] = (rng.integers(firm_count, size=worker_count).repeat(YEARS) + move).clip(0, firm_count - 1)
        x, y = make_regression(row_count, 5)
        fixed_effects = sum(rng.standard_normal(codes.max() + 1)[codes] for codes in groups.values())
        return {"x": x + fixed_effects[:, None] / 2, "y": y + fixed_effects, **groups}

    return generate_arrays


def make_panel_frame(data):
    """Return the data frame and the formula that absorbs its categories."""
    groups = {name: getattr(data, name) for name in ("worker", "year", "firm") if hasattr(data, name)}
    frame = to_frame(data.x)
    return frame.assign(y=data.y, **groups), f"y ~ {' + '.join(frame)} | {' + '.join(groups)}"


def make_house_frame(data):
    return to_frame(data.x).assign(city=np.resize(["Bergen", "Oslo", "Stavanger", "Trondheim"], len(data.x)))


def to_frame(x):
    import pandas as pd

    return pd.DataFrame(x).add_prefix("x")


def make_flights_input(scale, directory):
    with gzip.open(FLIGHTS, "rb") as source, gzip.open(directory / FLIGHTS.name, "wb", compresslevel=6) as destination:
        destination.writelines(itertools.islice(source, 0, None, max(1, round(1 / scale))))
    return {}


def make_csv_input(scale, directory):
    write_table(directory / "table.csv", int(2_000_000 * scale), 50)
    return {}


def write_table(path, row_count, column_count):
    """A CSV, Parquet or .npy file of any size. The target is the last column."""
    import polars as pl
    from pyarrow.parquet import ParquetWriter

    block_size, weights = 100_000, np.random.default_rng(0).standard_normal(column_count)
    with path.open("wb") as file:
        writer = None
        for start in range(0, row_count, block_size):
            rng = np.random.default_rng(start + 1)
            x = rng.standard_normal((min(block_size, row_count - start), column_count))
            block = np.c_[x, x @ weights + 5 * rng.standard_normal(len(x))]
            frame = pl.DataFrame(block, schema=[f"x{index}" for index in range(column_count + 1)], orient="row")
            if path.suffix == ".csv":
                frame.write_csv(file, include_header=start == 0, float_precision=5)
            elif path.suffix == ".parquet":
                writer = writer or ParquetWriter(file, frame.to_arrow().schema, use_dictionary=False)
                writer.write_table(frame.to_arrow())
            else:
                if start == 0:
                    header = {"descr": "<f8", "fortran_order": False, "shape": (row_count, column_count + 1)}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(block.data)
        if writer:
            writer.close()


if __name__ == "__main__":
    write_table(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
