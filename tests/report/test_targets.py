"""The tables of a multi-target fit."""

import numpy as np
import pytest
from helpers import fit, make_linear_data
from report_helpers import parse_numbers, parse_page_tables, parse_summary_tables, save_report


def test_output_size_is_bounded_for_many_targets():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 3))
    y = x @ (rng.normal(size=(3, 10_000)) * rng.uniform(0, 2, 10_000)) + rng.normal(size=(60, 10_000))
    result = fit(x, y, l2="auto")
    r2 = 1 - ((y - result.predict(x)) ** 2).mean(0) / y.var(0)
    actual, page = parse_summary_tables(repr(result)), save_report(result)
    quantiles = parse_numbers(actual["Over the 10,000 targets"]["train R²"])
    assert quantiles == pytest.approx(np.quantile(r2, [0, 0.25, 0.5, 0.75, 1]), abs=1e-4)
    cv_r2 = result.cv_scores["r2"]
    best = cv_r2.argmax()
    assert (
        next(iter(actual["Best targets"])) == parse_page_tables(page)["Best targets"].target[0] == result.targets[best]
    )
    assert parse_numbers(actual["Best targets"][result.targets[best]])[-1] == pytest.approx(result.l2[best], rel=1e-3)
    assert [parse_numbers(row)[1] for row in actual["Worst targets"].values()] == pytest.approx(
        np.sort(cv_r2)[:5], abs=1e-4
    )
    assert len(repr(result).splitlines()) < 50
    assert len(page) < 100_000


def test_targets_with_missing_cells_show_their_row_counts():
    x, y = make_linear_data()
    targets = np.c_[y, np.where(np.arange(300) % 10, y, np.nan)]
    rows = parse_summary_tables(repr(fit(x, targets, validation=0.2)))["Targets"]
    assert [cells[-1] for cells in rows.values()] == ["300", "270"]
