"""The text of the terminal summary."""

import re
from pathlib import Path

import pytest
from helpers import HOUSES, fit
from report_helpers import (
    SPECIAL_NAMES,
    fit_special_names,
    flatten_summary,
    parse_numbers,
    parse_page_tables,
    parse_summary_tables,
    save_report,
)
from rich.cells import cell_len

import torchreg


@pytest.mark.parametrize(
    ("options", "sentence"),
    [
        ({"cluster": ["city"], "covariance": "cluster"}, "cluster-robust (CR1), clustered by city (3 clusters)."),
        ({"covariance": "hac", "lags": 4, "time": "none"}, "autocorrelation-robust (Newey-West), with 4 lags."),
        ({"covariance": "hac", "lags": 4}, "serial correlation (Driscoll-Kraay), with 4 lags."),
        ({"covariance": "hc1"}, "Standard errors are heteroskedasticity-robust (HC1)."),
        ({"validation": 0.2}, "rows after validating on"),
        ({"degree": "auto"}, "whose difference from the best is within one standard error."),
    ],
)
def test_summary_describes_the_options(options, sentence):
    assert sentence in flatten_summary(fit(HOUSES, "price", **options))


def test_names_are_neither_split_nor_interpreted_as_markup(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("FORCE_COLOR", "1")
    result = fit_special_names(l2="auto")
    names, lines = [name.replace("\x1b", r"\x1b") for name in SPECIAL_NAMES], repr(result).splitlines()
    assert "\x1b" not in repr(result)
    for name in names:
        assert any(line == name or line.startswith(f"{name}  ") for line in lines)
    assert all(cell_len(line) <= 80 or names[-1] in line or names[-2] in line for line in lines)
    assert all(names[-1] in line for line in lines if "long name" in line)
    for page in (save_report(result), result._repr_html_()):
        assert parse_page_tables(page)["Coefficients of the refitted model"].term.tolist() == ["intercept", *names]
        assert not re.search("<b>|<i>|http", re.sub(r"http-equiv|base64,[^\"]*", "", page))


def test_format_1_run_renders_summary_and_page():
    result = torchreg.load(Path(__file__).parents[1] / "runs/format_1")
    expected = pytest.approx(
        [result.coefficients["area"], result.to_dict()["inference"]["terms"]["area"]["std_error"]], 1e-3
    )
    title = "Coefficients of the SGD model"
    assert parse_numbers(parse_summary_tables(repr(result))[title]["area"][:2]) == expected
    assert parse_numbers(parse_page_tables(save_report(result))[title].set_index("term").loc["area"][:2]) == expected
