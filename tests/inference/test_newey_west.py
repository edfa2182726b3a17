"""Newey-West and Driscoll-Kraay errors in the order of a time column, against statsmodels on sorted rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from pytest import approx

from torchreg import fit
from torchreg.inference import newey_west

RNG = np.random.default_rng(0)
SERIES = pd.DataFrame(RNG.standard_normal((200, 2)).cumsum(0), columns=["x", "y"]).assign(w=RNG.uniform(1, 3, 200))
OPTIONS = {"formula": "y ~ x", "weight": "w", "lags": 5, "solver": "exact"}


@pytest.fixture(autouse=True)
def use_short_segments(monkeypatch):
    monkeypatch.setattr(newey_west, "MAX_SEGMENT_ELEMENTS", 30)


def compute_reference(cov_type, **keywords):
    return smf.wls("y ~ x", SERIES, weights=SERIES.w).fit(cov_type=cov_type, cov_kwds={"maxlags": 5, **keywords})


@pytest.mark.parametrize(
    ("rows_per_day", "order"), [(1, RNG.permutation(200)), (4, np.arange(200)), (4, np.arange(200)[::-1])]
)
def test_lags_count_rows_in_date_order(rows_per_day, order):
    frame = SERIES.assign(date=pd.date_range("2020-01-01", periods=200).repeat(rows_per_day)[:200])
    expected = compute_reference("HAC", use_correction=True).cov_params().to_numpy()
    assert fit(frame.iloc[order], **OPTIONS).vcov() == approx(expected)


@pytest.mark.parametrize("order", [np.arange(200), RNG.permutation(200)])
def test_repeated_times_give_driscoll_kraay_errors(order):
    frame = SERIES.assign(year=np.arange(200) // 5)
    expected = compute_reference("hac-groupsum", time=frame.year.to_numpy(), use_correction="hac", use_t=True)
    result = fit(frame.iloc[order], time="year", **OPTIONS)
    assert result.vcov() == approx(expected.cov_params().to_numpy())
    assert result.to_dict()["inference"]["df"] == 39
