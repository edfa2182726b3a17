"""The data that each plot shows."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import fit, make_linear_data, standardize_columns
from matplotlib.figure import Figure
from report_helpers import parse_summary_tables, save_report
from sklearn.linear_model import Lasso


@pytest.fixture
def draw_plots(monkeypatch):
    """Return a function that saves a result's report and returns the Axes of its plots by title."""
    all_axes, add_axes = [], Figure.add_axes

    def record_axes(figure, *arguments):
        all_axes.append(add_axes(figure, *arguments))
        return all_axes[-1]

    def render_axes(result):
        return dict(zip(re.findall('<img alt="([^"]*)"', save_report(result)), all_axes, strict=True))

    monkeypatch.setattr(Figure, "add_axes", record_axes)
    return render_axes


def test_profile_of_a_spline_matches_the_true_function(draw_plots):
    frame = pd.DataFrame(np.random.default_rng(0).uniform(0, 3, (300, 2)), columns=["a", "b"])
    plots = draw_plots(fit(frame.assign(y=np.sin(frame.a) + frame.b), formula="y ~ bs(a, df=7) + b"))
    grid, predicted = plots["Shape in a"].lines[-1].get_data()
    assert predicted == pytest.approx(np.sin(grid) + frame.b.quantile(0.5, "lower"), abs=1e-3)
    assert "Shape in b" not in plots


def test_few_targets_are_all_listed_and_plotted(draw_plots):
    x, y = make_linear_data()
    result = fit(x, np.column_stack([y, x[:, 0], 0 * y]))
    actual = parse_summary_tables(repr(result))["Targets"]
    assert [row[0] for row in actual.values()] == [f"{sm.OLS(y, sm.add_constant(x)).fit().rsquared:.4f}", "1.0000", "-"]
    assert draw_plots(result)["Scores of the targets"].patches[0].get_data().values.sum() == 2


def test_plots_show_validation_rows_and_polynomial_profile(draw_plots):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (250, 2))
    y = x[:, 0] ** 2 + x[:, 1] + rng.normal(0, 0.01, 250)
    result = fit(x[:200], y[:200], degree=2, validation=(x[200:], y[200:]))
    plots = draw_plots(result)
    (held_out,) = (line for line in plots["Fit"].lines if line.get_label() == "validation rows")
    assert held_out.get_xydata() == pytest.approx(np.column_stack([result.predict(x[200:]), y[200:]]))
    grid, predicted = plots["Shape in x0"].lines[-1].get_data()
    assert predicted == pytest.approx(grid**2 + np.median(x[:200, 1]), abs=0.03)


def test_plots_show_penalty_path_and_learning_rate_within_epochs(draw_plots):
    x, y = make_linear_data()
    result = fit(x, y, l1="auto", solver="both")
    plots, sgd = draw_plots(result), result.to_dict()["solutions"]["sgd"]
    path = plots["Penalty path"]
    lines = dict(zip((text.get_text() for text in path.get_legend().texts), path.lines, strict=False))
    for column, weight in enumerate(Lasso(result.l1 / 2, tol=1e-12).fit(standardize_columns(x)[0], y).coef_):
        assert dict(lines[f"x{column}"].get_xydata())[result.l1] == pytest.approx(weight, abs=1e-6)
    penalties, errors = plots["Cross-validation"].lines[0].get_data()
    assert penalties[errors.argmin()] == result.l1
    epochs, rates = plots["Learning rate"].lines[0].get_data()
    assert rates.tolist() == sgd["rates"]["lr"]
    assert len(epochs) > 2 * sgd["epochs"]
    assert sgd["epochs"] - 1 < epochs[-1] < sgd["epochs"]


@pytest.mark.parametrize(("searched", "fixed"), [("l1", "l2"), ("l2", "l1")])
def test_error_plot_marks_the_selected_penalty(draw_plots, searched, fixed):
    result = fit(*make_linear_data(), **{searched: "auto", fixed: 1e-3})
    error_line, selection_line = draw_plots(result)["Cross-validation"].lines
    penalties, errors = error_line.get_data()
    assert selection_line.get_xdata()[0] == penalties[errors.argmin()] == getattr(result, searched)


@pytest.mark.parametrize("options", [{"l1": "auto"}, {"curve": "exponential"}, {"curve": "logistic"}])
def test_constant_target_is_plotted(draw_plots, options):
    result = fit(make_linear_data(column_count=1)[0], [2.0] * 300, **options)
    assert draw_plots(result)["Fit"].lines[-1].get_ydata() == pytest.approx(2, rel=1e-3)
