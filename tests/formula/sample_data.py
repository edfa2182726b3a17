"""The data that the formula tests share."""

import numpy as np
import pandas as pd


def make_data(row_count=240, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "a": rng.uniform(1, 9, row_count),
            "b": rng.normal(3, 2, row_count),
            "c": rng.uniform(10, 20, row_count),
            "g": rng.choice(list("pqr"), row_count, p=[0.5, 0.3, 0.2]),
            "h": rng.choice(list("uv"), row_count),
            "k": rng.integers(1, 5, row_count),
        }
    )
    mean = frame.a * (1 + (frame.g == "q")) + 0.3 * frame.b**2 + frame.k + 2 * (frame.h == "v")
    return frame.assign(y=20 + mean + rng.normal(0, 1, row_count))


DATA = make_data()
NEW_DATA = make_data(40, seed=1).query("1.5 < a < 8.5 and 0 < b < 6")


def to_patsy(formula):
    return formula.replace("^", "**").replace("log(", "np.log(").replace("np.np.", "np.")
