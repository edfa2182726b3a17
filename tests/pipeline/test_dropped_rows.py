"""A note says when the fit to the complete rows fails on the dropped ones."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit, join_notes

import torchreg


@pytest.mark.parametrize("column", ["x", "kind"])
@pytest.mark.parametrize("effect", [0, 50])
def test_intervals_widen_only_if_missingness_predicts_the_target(column, effect):
    random = np.random.default_rng(0)
    x, noise = random.standard_normal((2, 600))
    is_missing = random.random(600) < 0.3
    frame = pd.DataFrame({"x": x, "kind": random.choice(["u", "v"], 600), "y": x + effect * is_missing + noise})
    frame[column] = frame[column].mask(is_missing)
    frame["unaffected"] = x + noise
    result = fit(frame[:300], targets=["y", "unaffected"])
    assert ("The dropped rows differ from the complete ones in 'y'," in join_notes(result)) == bool(effect)

    loaded = torchreg.load(result.save("run", report=False))
    new_rows, is_incomplete = frame[300:], is_missing[300:]
    for name in result.targets:
        _, lower, upper = loaded[name].predict(new_rows, interval=0.9).T
        is_covered = ((lower < new_rows[name]) & (new_rows[name] < upper)).to_numpy()
        assert [is_covered[is_incomplete].mean(), is_covered[~is_incomplete].mean()] == pytest.approx(
            [0.9] * 2, abs=0.08
        )
