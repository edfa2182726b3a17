"""Write a finished run: the model, its coefficient table and the report."""

import os
from pathlib import Path

import numpy as np

from torchreg.config.files import is_legacy_run
from torchreg.data.rows import Rows
from torchreg.errors import InputError, make_write_error
from torchreg.inference.influence import find_influential_rows
from torchreg.persistence import files
from torchreg.persistence.checkpoint import make_changed_data_error
from torchreg.persistence.model_file import load_fit, save_fit
from torchreg.results.fit_result import FitResult
from torchreg.results.plot_data import compute_plot_data
from torchreg.results.tables import build_coefficient_table, format_table_as_csv
from torchreg.runtime.atomic_write import write_atomically
from torchreg.runtime.global_state import isolate_imports


def create_output_directory(path: Path, with_report: bool) -> None:
    """Create `path` unless it exists. Raise InputError if `save_run` would replace a file in it."""
    if (path / files.MODEL_FILE).exists():
        raise InputError(f"{path} already holds a model. Choose another directory, or delete that one.")
    file_names = [files.WEIGHTS_FILE, files.RESULT_FILE, files.COEFFICIENTS_FILE]
    if with_report:
        file_names.append(files.REPORT_FILE)
    for name in file_names:
        if os.path.lexists(path / name):
            raise InputError(f"{path} already holds a {name}, which would be lost. Choose another directory.")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise make_write_error(path, error) from None


def save_run(fit: FitResult, path: Path, with_report: bool, training_rows: Rows | None = None) -> dict[str, bytes]:
    """Write `fit` into the directory `path`, and return the report's PNG images by title.

    The report's influential rows come from `training_rows`, or without them from `fit.load_samples`.
    """
    if not fit.is_multi_target:
        write_atomically(path / files.COEFFICIENTS_FILE, format_table_as_csv(build_coefficient_table(fit)))
    save_fit(path, fit)
    return _write_report(fit, path, training_rows) if with_report else {}


def validate_resumed_fit(fit: FitResult, path: Path) -> None:
    """Raise InputError if `path` holds a finished exact run that differs from `fit`.

    Only a checkpoint has a checksum of the values. Without one, other coefficients or scores show a change.
    """
    if not (path / files.MODEL_FILE).exists() or (path / files.CHECKPOINT_FILE).exists():
        return
    previous_fit = load_fit(path)
    previous, current = (result.model.compute_coefficients().to_matrix() for result in (previous_fit, fit))
    has_same_size = previous.shape == current.shape and previous_fit.row_counts == fit.row_counts
    if not (has_same_size and np.allclose(previous, current, rtol=1e-9, atol=1e-13 * np.abs(previous).max())):
        raise make_changed_data_error(path)
    if is_legacy_run(path):  # its scores treat unseen levels and missing cells differently
        return
    previous_scores, scores = (result.metrics[result.saved_solver].validation for result in (previous_fit, fit))
    for name, values in (previous_scores or {}).items():
        if not (scores and np.allclose(values, scores[name], rtol=1e-7, atol=1e-10, equal_nan=True)):
            raise make_changed_data_error(path, "validation rows")


def _write_report(fit: FitResult, path: Path, training_rows: Rows | None) -> dict[str, bytes]:
    with isolate_imports():
        from torchreg.report.figures import render_figures
        from torchreg.report.page import render_page

    plot_data = influence = None
    if fit.load_samples and not fit.is_multi_target:
        plot_data = compute_plot_data(fit)
        influence = find_influential_rows(fit.model, fit.estimates, fit.load_samples().train, training_rows)
    figures = render_figures(fit, plot_data)
    write_atomically(path / files.REPORT_FILE, render_page(fit, figures, influence))
    return figures
