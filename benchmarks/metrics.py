"""Metrics that show whether two implementations agree.

A metric function takes a task's input `data` and an implementation's `answer`, usually (coefficients, intercept), and
returns a dictionary of numbers or arrays.
"""

import sys

import numpy as np

from benchmarks.inputs import get_path_penalties


def compute_relative_error(actual, expected):
    """Return max |actual - expected| / max |expected|, or infinity if the shapes differ."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    if actual.shape != expected.shape:
        return np.inf
    return abs(actual - expected).max() / abs(expected).max()


def compare_metrics(metrics, expected, tolerance):
    """Return a table cell, and whether each metric's relative error is within `tolerance`. `expected` may be None."""
    parts, agrees = [], True
    for name, actual in metrics.items():
        parts.append(f"{name} {actual:.7g}" if np.isscalar(actual) else name)
        if expected is not None:
            error = compute_relative_error(actual, expected[name])
            agrees &= bool(error <= tolerance)
            parts[-1] += f" ({actual / expected[name] - 1:+.0e})" if np.isscalar(actual) else f" within {error:.0e}"
    verdict = "Reference: " if expected is None else "" if agrees else "**DIFFERS:** "
    return verdict + ", ".join(parts), agrees


def exit_on_failures(failures):
    if failures:
        sys.exit(f"\nFAILED, or the answers differ: {'; '.join(failures)}")


def compare_directly(*names):
    """Return a metric function that names the parts of an answer and leaves them unchanged."""
    return lambda data, answer: dict(zip(names, map(np.ravel, answer), strict=True))


def get_coefficients(data, answer):
    return {"coefficients": np.append(*answer)}


def sample_predictions(data, answer):
    return {"predictions": answer[:: max(1, len(answer) // 1000)]}


def compute_mse(data, answer):
    return {"MSE": np.mean(_compute_residuals(data.x, data.y, *answer) ** 2)}


def compute_mae(data, answer):
    return {"MAE": np.mean(abs(_compute_residuals(data.x, data.y, *answer)))}


def compute_test_mse(data, answer):
    return {"test MSE": np.mean(_compute_residuals(data.x_test, data.y_test, *answer) ** 2)}


def compute_test_r2(data, answer):
    errors = np.mean(_compute_residuals(data.x_test, data.y_test, *answer) ** 2, axis=0)
    return {"mean test R²": np.mean(1 - errors / data.y_test.var(axis=0))}


def compute_lasso_objective(data, answer):
    return {"objective": _compute_lasso_objectives(data, data.l1, *answer)}


def compute_path_objectives(data, answer):
    objectives = _compute_lasso_objectives(data, get_path_penalties(data), *answer)
    return {"last objective": objectives[-1], "all objectives": objectives}


def _compute_lasso_objectives(data, l1, coef, intercept):
    y = data.y if coef.ndim == 1 else data.y[:, None]
    return np.mean(_compute_residuals(data.x, y, coef, intercept) ** 2, axis=0) + l1 * abs(coef).sum(axis=-1)


def _compute_residuals(x, y, coef, intercept):
    return y - x @ np.asarray(coef, float).T - intercept
