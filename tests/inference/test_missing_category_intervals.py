"""A missing category hides a known level, so its interval is narrower than that of an unseen level."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit


@pytest.mark.parametrize("level_count", [2, 3, 10])
def test_interval_of_a_missing_category_has_its_level(level_count):
    random = np.random.default_rng(0)
    codes, (x, noise) = random.integers(level_count, size=3000), random.standard_normal((2, 3000))
    y = x + 2 * codes / level_count + noise
    frame = pd.DataFrame({"x": x, "kind": [f"k{code}" for code in codes]})
    result = fit(frame, y)
    _, lower, upper = result.predict(frame.assign(kind=None), interval=0.9).T
    assert np.mean((lower < y) & (y < upper)) == pytest.approx(0.9, abs=0.02)
    assert (result.predict(frame.assign(kind="new"), interval=0.9)[:, 2] > upper).all()
