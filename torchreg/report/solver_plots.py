"""Plots of SGD's progress and of the hyperparameter search."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from torchreg.report.style import BLUE, GRAY, LIGHT_GRAY, ORANGE, escape_label, set_log_ticks
from torchreg.report.tables import find_selected_penalties, is_selected_curve
from torchreg.results.fit_result import FitResult
from torchreg.results.metrics import SolverMetrics
from torchreg.selection.result import UNEVALUATED_ERROR, CoefficientPath, SearchCurve
from torchreg.training.summary import SGDSummary

MAX_LABELED_PATHS = 8
MAX_MARKERS = 50  # a line with this many points or more has no markers
LOG_SCALE_RATIO = 30  # values whose maximum exceeds their minimum by this factor get a logarithmic axis
MAX_SYMLOG_RATIO = 1000  # the range of a path's logarithmic axis on each side of 0
MAX_PENALTY_RATIO = 30  # penalties this far below the selected one are hidden, because noise coefficients dominate
MAX_STD_ERRORS = 12  # the error axis ends this many standard errors above the selected model's error


def plot_loss(axes: Axes, sgd: SGDSummary, exact: SolverMetrics | None) -> None:
    losses = np.array([epoch["train/loss"] for epoch in sgd.history], float)
    axes.plot(range(1, len(losses) + 1), losses, ".-" if len(losses) < MAX_MARKERS else "-", color=BLUE, label="SGD")
    if exact:
        axes.axhline(exact.objective.mean(), color=ORANGE, linestyle="--", label="exact optimum")
    _format_epoch_axes(axes, losses, "objective")
    axes.legend(frameon=False, loc="upper right")


def plot_learning_rate(axes: Axes, sgd: SGDSummary) -> None:
    """Plot the rate at each recorded step, and at the first step of each epoch."""
    steps_per_epoch = sgd.history[0]["step"]
    rate_by_step = {epoch["step"] - steps_per_epoch + 1: epoch["lr"] for epoch in sgd.history}
    rate_by_step.update(zip(sgd.rate_steps, sgd.rates, strict=True))
    steps, rates = np.array(sorted(rate_by_step.items()), float).T
    axes.plot((steps - 1) / steps_per_epoch, rates, ".-" if len(steps) < MAX_MARKERS else "-", color=BLUE)
    _format_epoch_axes(axes, rates, "learning rate")
    if axes.get_yscale() == "linear":
        axes.set_ylim(bottom=0)


def plot_penalty_path(axes: Axes, fit: FitResult, path: CoefficientPath) -> None:
    """Plot each term's weight against the penalty. The terms that are largest at the selected penalty are labeled."""
    names = list(path.weights)
    weights = np.array(list(path.weights.values()), float).reshape(len(names), len(path.values))
    selected = (fit.l1 if path.penalty == "l1" else fit.l2)[0]
    magnitudes = np.abs(weights[:, np.abs(path.values - selected).argmin()])
    is_shown = _is_penalty_shown(path.values, selected)
    penalties = path.values[is_shown]
    weights = weights[:, is_shown]
    order = np.lexsort((-np.abs(weights).max(axis=1, initial=0), -magnitudes))
    labeled, unlabeled = np.split(order, [MAX_LABELED_PATHS])
    if len(unlabeled):
        axes.plot(penalties, weights[unlabeled].T, color=LIGHT_GRAY, linewidth=0.6)
    if lines := [axes.plot(penalties, weights[index])[0] for index in labeled]:
        texts = [escape_label(names[index], 30) for index in labeled]
        axes.legend(lines, texts, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8, handlelength=1)
        axes.set_position((0.15, 0.13, 0.76 - 0.012 * max(map(len, texts)), 0.79))
    nonzero = magnitudes[labeled][magnitudes[labeled] > 0]
    if len(nonzero) and nonzero.max() > LOG_SCALE_RATIO * nonzero.min():  # a linear axis would hide the small weights
        threshold = max(nonzero.min(), nonzero.max() / MAX_SYMLOG_RATIO)
        axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(threshold)))
        axes.yaxis.set_major_formatter("{x:,g}")
    axes.set(ylabel="weight of the centered term" if fit.model.terms.degree > 1 else "weight")
    _format_penalty_axis(axes, path.penalty, penalties, selected)


def plot_error_by_penalty(axes: Axes, fit: FitResult, curves: list[SearchCurve], penalty: str) -> None:
    """Plot the selected curve's error along `penalty` ("l1" or "l2"), with the other penalty at its selected value."""
    curve = next(curve for curve in curves if is_selected_curve(curve, fit))
    l2_index, l1_index = find_selected_penalties(curve, fit)
    grid, index = (curve.l1, np.s_[l2_index]) if penalty == "l1" else (curve.l2, np.s_[:, l1_index])
    errors = curve.error[index]
    std_errors = np.nan_to_num(curve.std_error[index], posinf=0)
    selected_index = l1_index if penalty == "l1" else l2_index
    selected = grid[selected_index]
    is_shown = _is_penalty_shown(grid, selected) & (errors < UNEVALUATED_ERROR / 2)
    lower, upper = (errors - std_errors)[is_shown], (errors + std_errors)[is_shown]
    axes.fill_between(grid[is_shown], lower, upper, color=BLUE, alpha=0.2, linewidth=0)
    axes.plot(grid[is_shown], errors[is_shown], color=BLUE)
    height = max(MAX_STD_ERRORS * std_errors[selected_index], errors[selected_index] / 4)
    if is_shown.any() and 0 < height < upper.max() - errors[selected_index]:
        axes.set_ylim(lower.min() - height / 20, errors[selected_index] + height)
    axes.set(ylabel=f"held-out {fit.loss} ± one standard error")
    _format_penalty_axis(axes, penalty, grid[is_shown], selected)


def plot_error_by_model(axes: Axes, fit: FitResult, curves: list[SearchCurve]) -> None:
    """Plot one error for each curve and degree, for a search with fixed penalties."""
    errors = np.array([curve.error[0, 0] for curve in curves])
    errors[errors > UNEVALUATED_ERROR / 2] = np.nan
    for index, curve in enumerate(curves):
        color = ORANGE if is_selected_curve(curve, fit) else BLUE
        axes.errorbar(index, errors[index], np.nan_to_num(curve.std_error[0, 0], posinf=0), fmt="o", color=color)
    labels = [f"degree {curve.degree}" if curve.curve == "linear" else curve.curve for curve in curves]
    axes.set_xticks(range(len(curves)), labels, rotation=25, ha="right", fontsize=8)
    axes.set(ylabel=f"held-out {fit.loss} (orange: chosen)")
    _choose_y_scale(axes, errors)


def _is_penalty_shown(grid: np.ndarray, selected: float) -> np.ndarray:
    """Return the mask of the penalties in `grid` to plot, given the `selected` one."""
    return (grid > 0) & (grid >= selected / MAX_PENALTY_RATIO)


def _format_penalty_axis(axes: Axes, penalty: str, values: np.ndarray, selected: float) -> None:
    """Set up the x axis for the plotted `values` of `penalty` ("l1" or "l2"), and mark the `selected` value."""
    if selected:
        axes.axvline(selected, color=GRAY, linestyle="--")
    axes.set(xlabel=f"{penalty} (dashed: chosen)" if selected else f"{penalty} (chosen: 0)")
    if len(values):
        axes.set_xscale("log")
        set_log_ticks(axes.xaxis, np.ptp(np.log10(values)))


def _format_epoch_axes(axes: Axes, values: np.ndarray, ylabel: str) -> None:
    """Label the axes, and choose the y scale for the plotted y `values`."""
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.set(xlabel="epoch", ylabel=ylabel)
    _choose_y_scale(axes, values)


def _choose_y_scale(axes: Axes, values: np.ndarray) -> None:
    values = values[np.isfinite(values)]
    if len(values) and 0 < LOG_SCALE_RATIO * values.min() < values.max():
        axes.set_yscale("log")
        set_log_ticks(axes.yaxis, np.ptp(np.log10(values)))
