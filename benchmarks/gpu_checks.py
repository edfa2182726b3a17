"""Checks of a fit against the optimality conditions of its objective, in plain torch.

Each takes the `Result` and the arguments of `fit`, and returns the largest violation as a fraction of the target's
standard deviation.
"""

import numpy as np
import torch

BLOCK_ELEMENTS = 2**26
PROJECTION_SWEEPS = 30


def compute_dense_violation(result, x, y, loss_gradient=lambda residuals: 2 * residuals):
    """For a loss of the residuals plus the penalties on standardized coefficients. `x` and `y` are tensors."""
    y = y.reshape(len(y), -1)
    coef, intercept, l1, l2 = (
        torch.tensor(np.atleast_2d(values), dtype=torch.float64).to(x.device).T
        for values in (result.coef, result.intercept, result.l1, result.l2)
    )
    gradient = mean = mean_square = intercept_gradient = 0
    block_rows = max(1, BLOCK_ELEMENTS // (x.shape[1] + y.shape[1]))
    for x_block, y_block in zip(x.split(block_rows), y.split(block_rows), strict=True):
        x_block = x_block.double()
        row_gradients = loss_gradient(x_block @ coef + intercept.T - y_block) / len(x)
        gradient = gradient + x_block.T @ row_gradients
        intercept_gradient = intercept_gradient + row_gradients.sum(0)
        mean = mean + x_block.sum(0) / len(x)
        mean_square = mean_square + x_block.square().sum(0) / len(x)
    scale = (mean_square - mean**2).sqrt()[:, None]
    gradient = gradient / scale + 2 * l2.T * coef * scale
    violation = torch.where(coef != 0, (gradient + l1.T * coef.sign()).abs(), gradient.abs() - l1.T)
    return float((violation.amax(0).maximum(intercept_gradient.abs()) / y.std(0)).max())


def compute_median_violation(result, x, y):
    """The rows that the fit interpolates leave a violation of about (columns / rows), which is subtracted."""
    return max(0.0, compute_dense_violation(result, x, y, torch.sign) - x.shape[1] / len(x))


def compute_sparse_violation(result, x, y):
    """For ridge on a SciPy matrix."""
    x = x.astype(np.float64)
    residuals = x @ result.coef + result.intercept - y
    scale = np.sqrt(x.power(2).mean(0) - x.mean(0) ** 2)
    gradient = 2 * (x.T @ residuals / len(y) / scale + result.l2 * result.coef * scale)
    return max(np.abs(gradient).max(), abs(residuals.mean())) / y.std()


def compute_panel_violation(result, frame):
    """For least squares with worker and firm effects, which alternating projections remove from the residuals."""
    names = [name for name in frame.columns if name.startswith("x")]
    x, y = frame[names].to_numpy().astype(np.float64), frame["y"].to_numpy()
    coefficients = result.coefficients
    residuals = y - x @ [coefficients[name] for name in names]
    categories = [(codes := frame[name].to_numpy(), np.bincount(codes)) for name in ("worker", "firm")]
    for codes, counts in categories * PROJECTION_SWEEPS:
        residuals -= (np.bincount(codes, residuals) / counts)[codes]
    return np.abs(residuals @ x / len(y) / x.std(0)).max() / y.std()
