"""Evaluate a single-target model for the report's plots: on the sampled rows, and along each numeric input."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import Block
from torchreg.inference.influence import copy_model_to_device
from torchreg.io.schema import Schema
from torchreg.model.linear import LinearModel
from torchreg.results.fit_result import FitResult
from torchreg.runtime.devices import CPU

GRID_SIZE = 100
MAX_PROFILES = 6
MAX_PROFILE_CANDIDATES = 24  # each evaluates all terms on the grid
LINEARITY_RTOL = 1e-6  # a profile is linear if it deviates from its chord by less than this fraction of its range


class Points(NamedTuple):
    x: np.ndarray  # (rows, numeric inputs); no columns for sparse inputs
    actual: np.ndarray
    predicted: np.ndarray

    @property
    def residuals(self) -> np.ndarray:
        return self.actual - self.predicted


class Profile(NamedTuple):
    """The prediction along one numeric input, with the other inputs at their medians or most frequent levels."""

    name: str
    column: int  # the input's index in `Points.x`
    grid: np.ndarray
    predicted: np.ndarray


class PlotData(NamedTuple):
    points: dict[str, Points]  # "training", and "validation" if there are such rows
    single_input_profile: Profile | None  # if the model has only one input
    nonlinear_profiles: list[Profile]  # if it has several


@torch.no_grad()
def compute_plot_data(fit: FitResult) -> PlotData:
    """Requires `fit.load_samples`, which a loaded run lacks."""
    assert fit.load_samples is not None
    train, validation = fit.load_samples()
    schema = fit.schema
    model = copy_model_to_device(fit.model, CPU)
    points = {"training": _predict_points(model, train)}
    if validation:
        points["validation"] = _predict_points(model, validation)
    if schema.is_sparse or not schema.numeric_names:
        return PlotData(points, None, [])
    x = torch.from_numpy(points["training"].x)
    if len(schema.input_names) == 1:
        return PlotData(points, _compute_profile(model, schema, x, train.codes, 0), [])
    if model.terms.numeric is not None and model.terms.degree == 1 and model.curve == "linear":
        return PlotData(points, None, [])
    column_by_name = {name: column for column, name in enumerate(schema.numeric_names)}
    columns = [column_by_name[name] for name in rank_inputs(fit) if name in column_by_name][:MAX_PROFILE_CANDIDATES]
    columns = [column for column in columns if len(_find_distinct_values(x[:, column])) > 2]
    profiles = (_compute_profile(model, schema, x, train.codes, column) for column in columns)
    return PlotData(points, None, list(filter(_is_nonlinear, profiles))[:MAX_PROFILES])


def rank_inputs(fit: FitResult) -> list[str]:
    """Return the input columns in the order in which they first occur in `fit.largest_terms`."""
    columns = fit.model.terms.get_source_columns_by_name(fit.schema.numeric_names, fit.schema.levels)
    return list(dict.fromkeys(name for term in fit.largest_terms for name in sorted(columns[term])))


def _predict_points(model: LinearModel, block: Block) -> Points:
    x = block.x.double().numpy() if isinstance(block.x, Tensor) else np.empty((len(block.y), 0))
    predicted = model.predict(model.build_design(block.x, block.codes))[0]
    return Points(x, block.targets[0].double().numpy(), predicted.numpy())


def _find_distinct_values(values: Tensor) -> Tensor:
    """Return the finite `values`, sorted and without duplicates."""
    return values[values.isfinite()].unique()


def _compute_profile(model: LinearModel, schema: Schema, x: Tensor, codes: Tensor | None, column: int) -> Profile:
    """Predict over the range of `x[:, column]`. `x` (float64) and `codes` are the inputs of the sampled rows."""
    values = _find_distinct_values(x[:, column]).tolist() or [0.0]
    grid = torch.linspace(values[0], values[-1], GRID_SIZE, dtype=torch.float64)
    x = x.nanmedian(0).values.repeat(GRID_SIZE, 1)
    x[:, column] = grid
    codes = None if codes is None else codes.mode(0).values.repeat(GRID_SIZE, 1)
    name = schema.numeric_names[column]
    unit = " (days since 1970)" if name in schema.date_formats else ""
    return Profile(name + unit, column, grid.numpy(), model.predict(model.build_design(x, codes))[0].numpy())


def _is_nonlinear(profile: Profile) -> bool:
    y = profile.predicted
    deviation = np.abs(y - np.linspace(y[0], y[-1], len(y))).max()
    return bool(deviation > LINEARITY_RTOL * np.ptp(y) + 1e-12 * np.abs(y).max())
