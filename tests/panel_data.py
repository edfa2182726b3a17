"""Panel data and reference designs for the tests of fixed effects."""

import numpy as np
import pandas as pd
import statsmodels.api as sm


def make_panel(row_count=500, worker_count=70, firm_count=24, seed=0):
    """Return a worker-firm panel with two connected components, in which workers move only among adjacent firms."""
    rng = np.random.default_rng(seed)
    worker = rng.permutation(np.arange(row_count) % worker_count)
    half = firm_count // 2
    firm = (worker // 2 + rng.integers(0, 3, row_count)) % half + half * (worker % 2)
    year, (a, b, noise) = rng.integers(0, 4, row_count), rng.standard_normal((3, row_count))
    a += np.sin(worker) + 100
    y = 2 * a - b + 3 * np.cos(worker) + np.sin(firm) + year + noise * (1 + np.abs(b))
    labels = {"worker": worker, "firm": firm, "year": year}
    labels = {name: [f"{name[0]}{code:05}" for code in codes] for name, codes in labels.items()}
    return pd.DataFrame({"a": a, "b": b, **labels, "y": y})


def make_dummy_design(frame, columns=("a", "b", "year", "worker", "firm")):
    """Return a full-rank design with a constant, omitting each column that the earlier ones explain."""
    design = sm.add_constant(pd.get_dummies(frame[list(columns)], drop_first=True, dtype=float))
    while (is_explained := np.abs(np.linalg.qr(design, mode="r").diagonal()) < 1e-8).any():
        design = design.drop(columns=design.columns[is_explained.argmax()])
    return design


def get_term_statistics(result, names, key="std_error"):
    terms = result.to_dict()["inference"]["terms"]
    return [terms[name][key] for name in names]


def make_treated_panel(state_count=24, year_count=6):
    """From 2015 on, the effect of `treat`, which a third of the states have, is 1.5."""
    rng = np.random.default_rng(0)
    state, year = np.indices((state_count, year_count)).reshape(2, -1)
    frame = pd.DataFrame({"state": state, "year": 2012 + year, "treat": (state % 3 == 0) * 1, "post": (year >= 3) * 1})
    effects = rng.normal(size=state_count)[state] + rng.normal(size=year_count)[year]
    return frame.assign(y=1.5 * frame.treat * frame.post + effects + 0.3 * rng.normal(size=len(frame)))
