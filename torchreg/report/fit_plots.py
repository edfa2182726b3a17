"""Plots of the fitted model: predictions, residuals, coefficients, and histograms over targets."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from torchreg.errors import format_count
from torchreg.report.style import BLUE, GRAY, LIGHT_GRAY, ORANGE, add_legend_above, escape_label, set_log_ticks
from torchreg.results.comparison import has_matching_inference
from torchreg.results.fit_result import FitResult
from torchreg.results.plot_data import PlotData, Points, Profile

MAX_LARGE_MARKERS = 200  # more points get smaller, more transparent markers
NORMAL_IQR = 1.349
BIN_COUNT = 30
MIN_R2 = -1  # lower scores are clipped, so that they do not compress the others into one bin


def plot_fit(axes: Axes, data: PlotData, target: str) -> None:
    """Plot the target against the only input or, with several inputs, against the prediction."""
    if profile := data.single_input_profile:
        _scatter_points(axes, data, lambda points: (points.x[:, profile.column], points.actual))
        axes.plot(profile.grid, profile.predicted, color=ORANGE)
        axes.set(xlabel=escape_label(profile.name), ylabel=escape_label(target))
    else:
        _scatter_points(axes, data, lambda points: (points.predicted, points.actual))
        axes.axline((np.nanmedian(data.points["training"].predicted),) * 2, slope=1, color=ORANGE)
        axes.set(xlabel=f"predicted {escape_label(target)}", ylabel=f"actual {escape_label(target, 35)}")


def plot_residuals(axes: Axes, data: PlotData) -> None:
    _scatter_points(axes, data, lambda points: (points.predicted, points.residuals))
    axes.axhline(0, color=ORANGE)
    axes.set(xlabel="predicted", ylabel="actual - predicted")


def plot_normal_quantiles(axes: Axes, data: PlotData) -> None:
    def compute_quantiles(points: Points) -> tuple[np.ndarray, np.ndarray]:
        row_count = len(points.actual)
        return ndtri((np.arange(row_count) + 0.5) / row_count), np.sort(points.residuals)

    _scatter_points(axes, data, compute_quantiles)
    lower, median, upper = np.nanquantile(data.points["training"].residuals, [0.25, 0.5, 0.75])
    axes.axline((0, median), slope=(upper - lower) / NORMAL_IQR, color=ORANGE)
    axes.set(xlabel="normal quantile", ylabel="residual")


def plot_profile(axes: Axes, data: PlotData, profile: Profile, target: str) -> None:
    """Plot `profile` with partial residuals: each row's residual plus the profile's value at the row's input."""

    def compute_partial_residuals(points: Points) -> tuple[np.ndarray, np.ndarray]:
        x = points.x[:, profile.column]
        return x, points.residuals + np.interp(x, profile.grid, profile.predicted, left=np.nan, right=np.nan)

    _scatter_points(axes, data, compute_partial_residuals)
    axes.plot(profile.grid, profile.predicted, color=ORANGE, linewidth=2)
    axes.set(xlabel=escape_label(profile.name), ylabel=f"{escape_label(target, 20)}, other inputs typical")


def plot_coefficients(axes: Axes, fit: FitResult, terms: list[str]) -> None:
    """Plot the coefficients of `terms` times the terms' scales, which makes different units comparable."""
    estimates = fit.get_estimates(fit.saved_solver)
    scales = np.array([fit.largest_terms[term] for term in terms])
    scales[np.isinf(scales)] = np.nan  # constant terms
    positions = -np.arange(len(terms))
    if fit.inference and has_matching_inference(fit):
        lower, upper = np.array([(row.lower, row.upper) for row in map(fit.inference.terms.__getitem__, terms)]).T
        axes.hlines(positions, lower * scales, upper * scales, color=ORANGE, linewidth=3, label="95% interval")
        add_legend_above(axes)
    axes.plot(np.array([estimates[term] for term in terms]) * scales, positions, "o", color=BLUE, markersize=4)
    axes.axvline(0, color=GRAY, linewidth=0.8)
    labels = list(map(escape_label, terms))
    axes.set_yticks(positions, labels, fontsize=8)
    left = max(0.18, 0.04 + 0.0125 * max(map(len, labels)))  # the margin for the longest label
    axes.locator_params("x", nbins=3 if left > 0.3 else 5)
    axes.set(position=(left, 0.13, 0.95 - left, 0.79), ylim=(-len(terms), 1), xlabel="coefficient × its term's spread")
    if count := len(fit.listed_terms.unidentified_names):
        axes.figure.text(0.01, 0.945, f"Not plotted: {format_count(count, 'unidentified term')}", fontsize=8)


def plot_score_histogram(axes: Axes, values: np.ndarray, name: str) -> None:
    """Plot `values`, the (targets,) R² scores, with the axis label `name`."""
    values = values[np.isfinite(values)]
    _plot_histogram(axes, values.clip(MIN_R2).round(6), BIN_COUNT)
    axes.set(xlabel=f"{name} (any below {MIN_R2} counted there)" if (values < MIN_R2).any() else name)


def plot_penalty_histogram(axes: Axes, values: np.ndarray, name: str) -> None:
    """Plot `values`, the (targets,) strengths of the penalty `name` ("l1" or "l2"), on a logarithmic axis."""
    positive = values[values > 0]
    edges = np.geomspace(positive.min() / 1.5, positive.max() * 1.5, BIN_COUNT + 1)
    _plot_histogram(axes, positive, edges)
    zero_count = len(values) - len(positive)
    axes.set(xscale="log", xlabel=f"{name} (0 for {zero_count:,} more targets)" if zero_count else name)
    set_log_ticks(axes.xaxis, np.log10(edges[-1] / edges[0]))


def _plot_histogram(axes: Axes, values: np.ndarray, bins: int | np.ndarray) -> None:
    axes.stairs(*np.histogram(values, bins), fill=True, color=BLUE)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set(ylabel="targets")


def _scatter_points(axes: Axes, data: PlotData, get_xy: Callable[[Points], tuple[np.ndarray, np.ndarray]]) -> None:
    """Draw `get_xy` of each split. Any validation rows are blue, above gray training rows."""
    for split, points in data.points.items():
        color = LIGHT_GRAY if split == "training" and len(data.points) > 1 else BLUE
        size, alpha = (4, 0.5) if len(points.actual) > MAX_LARGE_MARKERS else (7, 0.8)
        axes.plot(*get_xy(points), ".", color=color, markersize=size, alpha=alpha, label=f"{split} rows")
    add_legend_above(axes)
