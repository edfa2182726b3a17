"""Generated house prices, with a quadratic effect of age and three irrelevant columns."""

import numpy as np

from torchreg.io.readers.matrix import MatrixSource

TARGET = "price"
WARNING = "No data was given, so these are generated house prices."


def generate_houses(row_count: int = 2000) -> MatrixSource:
    rng = np.random.default_rng(0)
    area = rng.lognormal(4.6, 0.3, row_count).round()
    columns = {
        "area": area,
        "rooms": np.clip(area / 30 + rng.normal(0, 0.8, row_count), 1, None).round(),
        "age": rng.uniform(0, 100, row_count).round(),
        "distance": rng.gamma(2, 4, row_count).round(1),
        "door_number": rng.integers(1, 200, row_count),
        "day_listed": rng.integers(1, 29, row_count),
        "photos": rng.poisson(12, row_count),
    }
    price = 90 + 2.1 * area + 9 * columns["rooms"] - 3.5 * columns["distance"] + 0.025 * (columns["age"] - 60) ** 2
    columns[TARGET] = (price + rng.normal(0, 20, row_count)).round(1)
    values = np.column_stack(list(columns.values()))
    return MatrixSource(values, list(columns), "the demonstration data", has_names=True)
