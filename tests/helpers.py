from pathlib import Path

import numpy as np
import pandas as pd

import torchreg


def fit(data, target=None, **options):
    """`torchreg.fit` on all rows, with the exact solver unless another is named."""
    return torchreg.fit(data, target, **{"validation": 0, "solver": "exact", "quiet": True, **options})


def get_coefficients(result):
    return np.array(list(result.coefficients.values()))


def get_saved_solution(result):
    record = result.to_dict()
    return record["solutions"][record["model"]]


def join_notes(result):
    return " ".join(result.notes)


def make_linear_data(row_count=300, column_count=5, seed=0, correlation=0.5, noise=1.0):
    """Return (x, y). The columns are correlated, with mixed scales and offsets, and every third has no effect."""
    rng = np.random.default_rng(seed)
    z = rng.standard_normal((row_count, column_count))
    for column in range(1, column_count):
        z[:, column] = correlation * z[:, column - 1] + np.sqrt(1 - correlation**2) * z[:, column]
    weights = rng.uniform(0.5, 2, column_count) * rng.choice([-1, 1], column_count) * (np.arange(column_count) % 3 != 2)
    x = (z + rng.uniform(-3, 3, column_count)) * 10 ** rng.uniform(-2, 2, column_count)
    return x, z @ weights + 5 + noise * rng.standard_normal(row_count)


def standardize_columns(x, weight=None):
    mean = np.average(x, axis=0, weights=weight)
    scale = np.sqrt(np.average((x - mean) ** 2, axis=0, weights=weight))
    return (x - mean) / scale, scale


def make_houses(row_count=200, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "area": rng.uniform(500, 5000, row_count).round(2),
            "rooms": rng.integers(1, 7, row_count),
            "city": rng.choice(["Oslo", "Orléans", "New York"], row_count),
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, row_count), "D"),
        }
    )
    effect = frame.city.map({"Oslo": 900.0, "Orléans": 0.0, "New York": 2500.0})
    return frame.assign(price=(3 * frame.area + 400 * frame.rooms + effect + rng.normal(0, 500, row_count)).round(1))


HOUSES = make_houses()


def write_text(content, name="t.csv", encoding="utf-8"):
    Path(name).write_bytes(content.encode(encoding))
    return name


def to_csv(frame=HOUSES, **options):
    return frame.to_csv(index=False, **options)
