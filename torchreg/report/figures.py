"""Select the plots for a fit and render them as PNG images, without matplotlib's global state."""

import io
import warnings
from collections.abc import Callable
from typing import Concatenate

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from torchreg.report import fit_plots, solver_plots
from torchreg.report.coefficients import select_leading_terms
from torchreg.report.style import ThousandsFormatter
from torchreg.report.targets import collect_target_columns
from torchreg.report.text import format_label
from torchreg.results.fit_result import FitResult, get_common_value
from torchreg.results.plot_data import PlotData

FIGURE_INCHES = (5.6, 4.0)
DPI = 100
MAX_PLOTTED_TERMS = 20


def render_figures(fit: FitResult, data: PlotData | None) -> dict[str, bytes]:
    """Return PNG images by title. `data` is None for a loaded run and for several targets."""
    figures = _render_target_plots(fit) if fit.is_multi_target else _render_model_plots(fit, data)
    if "sgd" in fit.metrics and (sgd := fit.metrics["sgd"].sgd) and sgd.history:
        figures["SGD loss"] = _render_png(solver_plots.plot_loss, sgd, fit.metrics.get("exact"))
        figures["Learning rate"] = _render_png(solver_plots.plot_learning_rate, sgd)
    curves = fit.search.curves if fit.search else []
    if curves and fit.path:
        figures["Penalty path"] = _render_png(solver_plots.plot_penalty_path, fit, fit.path)
        figures["Cross-validation"] = _render_png(solver_plots.plot_error_by_penalty, fit, curves, fit.path.penalty)
    elif curves:
        figures["Cross-validation"] = _render_png(solver_plots.plot_error_by_model, fit, curves)
    return figures


def _render_model_plots(fit: FitResult, data: PlotData | None) -> dict[str, bytes]:
    figures = {}
    if data:
        figures["Fit"] = _render_png(fit_plots.plot_fit, data, fit.target_label)
        figures["Residuals"] = _render_png(fit_plots.plot_residuals, data)
        figures["Normal Q-Q"] = _render_png(fit_plots.plot_normal_quantiles, data)
    if terms := select_leading_terms(fit, MAX_PLOTTED_TERMS):
        figures["Coefficients"] = _render_png(fit_plots.plot_coefficients, fit, terms)
    if data:
        for profile in data.nonlinear_profiles:
            title = f"Shape in {format_label(profile.name)}"
            figures[title] = _render_png(fit_plots.plot_profile, data, profile, fit.target_label)
    return figures


def _render_target_plots(fit: FitResult) -> dict[str, bytes]:
    columns, score = collect_target_columns(fit)
    figures = {"Scores of the targets": _render_png(fit_plots.plot_score_histogram, columns[score], score)}
    for name, values in (("l1", fit.l1), ("l2", fit.l2)):
        if get_common_value(values) is None:
            figures[f"Chosen {name}"] = _render_png(fit_plots.plot_penalty_histogram, values, name)
    return figures


def _render_png[**P](plot: Callable[Concatenate[Axes, P], None], *args: P.args, **kwargs: P.kwargs) -> bytes:
    """Call `plot` with new axes and the other arguments."""
    figure = Figure(FIGURE_INCHES, dpi=DPI)
    axes = figure.add_axes((0.18, 0.13, 0.77, 0.79))  # fixed margins: a layout engine doubles the time
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(nbins=5)
    axes.tick_params(labelsize=9)
    axes.xaxis.set_major_formatter(ThousandsFormatter())
    axes.yaxis.set_major_formatter(ThousandsFormatter())
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        plot(axes, *args, **kwargs)
        FigureCanvasAgg(figure).print_png(buffer, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()
