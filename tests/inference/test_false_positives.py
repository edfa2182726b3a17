"""How often the default tests reject at 5%. The replications of a design are the targets of one fit."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit, join_notes
from scipy.signal import lfilter

REPLICATION_COUNT = 300
MAX_FALSE_POSITIVE_RATE = 0.08


def compute_rejection_rate(result, term=None):
    """Return the share of targets with p < 0.05 for `term`, or for the overall F test. None may be withheld."""
    fit_result = result._get_fit()
    estimates = [fit_result.estimates.select_target(target) for target in range(REPLICATION_COUNT)]
    if term:
        indices = np.array([1 + result.terms.index(term)])
        p = np.array([item.compute_coefficient_table(fit_result.model.terms, indices).p for item in estimates])
    else:
        p = np.array([item.compute_summary().f_p for item in estimates])
    assert np.isfinite(p).all()
    return (p < 0.05).mean()


def draw_noise(rng, row_count):
    return rng.standard_normal((row_count, REPLICATION_COUNT))


def make_treated_panel(treated_count):
    """Return 50 firms over 20 years, of which `treated_count` are treated from year 10, and AR(0.8) noise."""
    firm, year = np.divmod(np.arange(1000), 20)
    shocks = np.random.default_rng(treated_count).standard_normal((50, 60, REPLICATION_COUNT))
    noise = lfilter([1], [1, -0.8], shocks, axis=1)[:, 40:].reshape(1000, -1)
    return pd.DataFrame({"x": (firm < treated_count) * (year >= 10) * 1.0, "firm": firm, "year": year}), noise


@pytest.mark.parametrize("design", ["lognormal", "treated", "three treated", "sampling weights"])
def test_unequal_noise(design):
    rng = np.random.default_rng(0)
    x, scale, weight = rng.standard_normal(1000), np.ones(1000), None
    if design == "lognormal":
        x = scale = np.exp(x)
    elif design == "sampling weights":
        weight = rng.lognormal(size=1000)
    else:
        x = 1.0 * (np.arange(1000) < (100 if design == "treated" else 3))
        scale = 1 + 2 * x
    result = fit(pd.DataFrame({"x": x}), scale[:, None] * draw_noise(rng, 1000), weight=weight)
    assert 0.01 < compute_rejection_rate(result, "x") <= MAX_FALSE_POSITIVE_RATE


@pytest.mark.parametrize(("treated_count", "cluster"), [(2, "firm"), (5, "firm"), (25, None)])
def test_treated_firms(treated_count, cluster):
    frame, noise = make_treated_panel(treated_count)
    result = fit(frame, noise, formula="~ x | firm + year", cluster=cluster)
    assert 0.01 < compute_rejection_rate(result, "x") <= MAX_FALSE_POSITIVE_RATE
    assert not result.notes


def test_a_real_effect_in_a_panel_is_found():
    frame, noise = make_treated_panel(25)
    result = fit(frame, 0.6 * noise + 0.8 * frame[["x"]].to_numpy(), formula="~ x | firm + year")
    assert compute_rejection_rate(result, "x") > 0.85


def test_one_treated_firm_has_no_p_value():
    frame, noise = make_treated_panel(1)
    result = fit(frame.assign(z=noise[:, 1]), noise[:, 0], formula="~ x + z | firm + year", cluster="firm")
    table = result.table()
    assert np.isfinite(table["estimate"]).all()
    assert np.isnan(table["p"]).tolist() == [True, False]
    assert "about one cluster" in join_notes(result)


@pytest.mark.parametrize("sizes", [600 // np.arange(1, 51), [100] * 6], ids=["unequal", "few"])
def test_cluster_sizes(sizes):
    rng, clusters = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    x = rng.standard_normal(len(sizes))[clusters] + rng.standard_normal(len(clusters))
    y = draw_noise(rng, len(sizes))[clusters] + draw_noise(rng, len(clusters))
    assert compute_rejection_rate(fit(pd.DataFrame({"x": x}), y, cluster=clusters), "x") <= MAX_FALSE_POSITIVE_RATE


@pytest.mark.parametrize("design", ["clusters", "small levels", "many terms"])
def test_overall_f_holds_its_level_and_finds_effects(design):
    rng, clusters = np.random.default_rng(0), np.arange(200) // 8
    x, y = pd.DataFrame(rng.standard_normal((200, 30))).add_prefix("x"), draw_noise(rng, 200)
    if design == "clusters":
        x, y = x.iloc[:, :10] + rng.standard_normal((25, 10))[clusters], y + draw_noise(rng, 25)[clusters]
    elif design == "small levels":
        x = pd.DataFrame({"x0": x.x0, "level": [f"level {row // 4}" for row in range(200)]})
    options = {"cluster": clusters} if design == "clusters" else {}
    assert compute_rejection_rate(fit(x, y, **options)) <= MAX_FALSE_POSITIVE_RATE
    assert fit(x, y[:, 0] + 2 * x.x0, **options).to_dict()["inference"]["f_p"] < 0.01


@pytest.mark.parametrize(
    ("firm_count", "period_count", "formula"),
    [
        (50, 20, "~ x | year + firm"),
        (20, 40, "~ x | wave + firm"),
        (20, 40, "~ x | fiscal + firm"),  # only its levels show that it holds years
        (12, 25, "~ x | firm + year"),
        (4, 30, "~ x | firm + year"),
        (15, 10, "~ x | year + firm"),
        (10, 8, "~ x + year | firm"),
        (10, 8, "~ x | firm"),  # the rows are dated
    ],
)
def test_a_panel_is_clustered_by_its_units(firm_count, period_count, formula):
    firm, period = np.divmod(np.arange(firm_count * period_count), period_count)
    shocks = np.random.default_rng(0).standard_normal((firm_count, 40 + period_count, 1 + REPLICATION_COUNT))
    series = lfilter([1], [1, -0.8], shocks, axis=1)[:, 40:].reshape(len(firm), -1)
    frame = pd.DataFrame({"x": series[:, 0], "firm": firm, "wave": period, "year": 1980 + period})
    frame["fiscal"] = frame.year
    if formula == "~ x | firm":
        frame["date"] = pd.to_datetime(frame.year.astype(str), format="%Y")
    result = fit(frame, series[:, 1:], formula=formula)
    assert result[0].to_dict()["inference"]["clusters"] == {"firm": firm_count}
    assert 0.01 < compute_rejection_rate(result, "x") <= MAX_FALSE_POSITIVE_RATE


def test_a_panel_with_listed_levels_gets_a_note():
    frame, noise = make_treated_panel(25)
    assert "one 'firm' are independent" in join_notes(fit(frame, noise[:, 0], formula="~ x + C(firm) + C(year)"))


@pytest.mark.parametrize("time_columns", ["year", "two dates"])
def test_a_series_without_a_single_date_column(time_columns):
    series = lfilter([1], [1, -0.8], np.random.default_rng(0).standard_normal((300, 1 + REPLICATION_COUNT)), axis=0)
    dates = pd.date_range("2020", periods=300)
    columns = {"year": np.arange(1720, 2020)} if time_columns == "year" else {"start": dates, "end": dates.shift(1)}
    result = fit(pd.DataFrame({"x": series[:, 0], **columns}), series[:, 1:], features=["x"])
    p_values = np.array([result[target].table()["p"][1] for target in range(100)])
    assert (p_values < 0.05).mean() <= MAX_FALSE_POSITIVE_RATE
    assert np.isfinite(p_values).mean() > 0.95


def test_shocks_common_to_a_date_are_detected_beside_a_group():
    rng, (period, firm) = np.random.default_rng(0), np.divmod(np.arange(1200), 30)
    x = rng.standard_normal(40)[period] + rng.standard_normal(1200)
    frame = pd.DataFrame({"x": x, "firm": firm, "date": pd.date_range("2020", periods=40)[period]})
    result = fit(frame, draw_noise(rng, 40)[period] + draw_noise(rng, 1200), formula="~ x | firm", group="firm")
    assert compute_rejection_rate(result, "x") <= MAX_FALSE_POSITIVE_RATE
