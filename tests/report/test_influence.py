"""The table of influential rows."""

from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm
from helpers import HOUSES, fit, make_linear_data
from report_helpers import parse_numbers, parse_page_tables, save_report


def test_influential_rows_match_statsmodels(small_blocks):
    x, y = make_linear_data(row_count=6000, column_count=3)
    weight = np.random.default_rng(1).uniform(0.5, 2, 6000)
    x[4321, 0] += 20 * x[:, 0].std()
    result = fit(x, y, weight=weight, log_dir="logs")
    page = Path(result.to_dict()["run"], "report.html").read_text()
    root = np.sqrt(weight)
    influence = sm.OLS(root * y, root[:, None] * sm.add_constant(x)).fit().get_influence()
    rows = np.argsort(-influence.cooks_distance[0])[:10]
    actual = parse_page_tables(page)["Most influential rows"]
    assert parse_numbers(actual.row).tolist() == (rows + 1).tolist()
    assert parse_numbers(actual["Cook's distance"]) == pytest.approx(influence.cooks_distance[0][rows], rel=5e-3)
    assert parse_numbers(actual.leverage) == pytest.approx(influence.hat_matrix_diag[rows], rel=5e-3)
    assert parse_numbers(actual.x0) == pytest.approx(x[rows, 0], rel=1e-5)
    assert "Among all 6,000 training rows" in page
    assert "Among a sample of 2,000 of the 6,000 training rows" in save_report(result)


def test_fit_without_covariance_lists_largest_residuals():
    result = fit(HOUSES, "price", loss="mae")
    worst = HOUSES.iloc[np.argsort(-np.abs(result.residuals(HOUSES)))[:10]]
    actual = parse_page_tables(save_report(result))["Largest residuals"]
    assert parse_numbers(actual.actual) == pytest.approx(worst.price.to_numpy(), rel=1e-5)
    assert actual.city.tolist() == worst.city.tolist()
    assert actual.sold.tolist() == worst.sold.dt.strftime("%Y-%m-%d").tolist()
