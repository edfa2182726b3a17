"""`Predictor`: a fitted model with its schema, which computes predictions and intervals for encoded rows."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.config.options import Options
from torchreg.config.validation import FRACTION, make_choice_type, parse_option
from torchreg.data.blocks import SparseMatrix, take_rows
from torchreg.errors import InputError
from torchreg.inference.covariance import Covariance
from torchreg.inference.intervals import Intervals, NewRows
from torchreg.io.encoded_batch import EncodedBatch
from torchreg.io.new_data import encode_new_data
from torchreg.io.schema import Schema
from torchreg.model.design import Design
from torchreg.model.imputation import Imputer
from torchreg.model.linear import MAX_CENTER_RATIOS, LinearModel
from torchreg.model.links import IDENTITY
from torchreg.model.scaler import Scaler
from torchreg.runtime.threads import map_in_threads

CELLS_PER_BLOCK = 2**19
MIN_ROWS_PER_BLOCK = 256
MAX_SERIAL_ROW_COUNT = 2**15  # torch starts no threads up to this size, which leaves the cores to BLAS
INTERVAL_KINDS = make_choice_type("prediction", "mean")


class IntervalRequest(NamedTuple):
    level: float  # the coverage probability, such as 0.95
    kind: str  # "prediction" or "mean"


@dataclass(eq=False)
class Predictor:
    schema: Schema
    model_source: LinearModel | Callable[[], LinearModel]  # the model, or a picklable function that builds it
    intervals: Intervals
    covariance: Covariance | None = None
    # The imputer for new rows, or a picklable function that fits it. None means the model's own.
    imputer_source: Imputer | Callable[[], Imputer] | None = None

    @property
    def model(self) -> LinearModel:
        if not isinstance(self.model_source, LinearModel):
            self.model_source = self.model_source()
        return self.model_source

    @property
    def imputer(self) -> Imputer:
        """The imputer for new rows, on the model's device."""
        if self.imputer_source is None:
            return self.model.imputer
        if not isinstance(self.imputer_source, Imputer):
            self.imputer_source = self.imputer_source()
        return self.imputer_source.to(self.model.weight.device)

    def copy_to_device(self, device: torch.device) -> "Predictor":
        """Return `self` if it is on `device`, else a copy, so that the user's model does not move."""
        if device == self.model.weight.device:
            return self
        imputer = (
            copy.deepcopy(self.imputer_source) if isinstance(self.imputer_source, Imputer) else self.imputer_source
        )
        return replace(self, model_source=copy.deepcopy(self.model).to(device), imputer_source=imputer)

    def select_target(self, index: int) -> "Predictor":
        """A predictor of the target at `index`, with a copy of that target's parameters."""
        source = self.model
        model = LinearModel(source.terms, intercept=source.intercept, curve=source.curve, ceiling=source.ceiling)
        model.imputer = source.imputer
        model.mean = source.mean
        model.scale = source.scale
        model.to(source.weight.device).set_params(source.params[index : index + 1])
        covariance = None if self.covariance is None else self.covariance.select_target(index)
        schema, intervals = self.schema.select_target(index), self.intervals.select_target(index)
        return replace(self, schema=schema, model_source=model, intervals=intervals, covariance=covariance)

    def parse_interval(self, level: Any, kind: str | None) -> IntervalRequest | None:
        """Validate the user's `level` and `kind`, and that this model supports them. Return None if `level` is None."""
        if level is None:
            if kind not in (None, "prediction"):
                raise InputError("--interval-kind would be ignored: it needs a level, such as --interval 0.95.")
            return None
        level = parse_option("interval", FRACTION, level)
        request = IntervalRequest(level, parse_option("interval_kind", INTERVAL_KINDS, kind or "prediction"))
        self.intervals.validate_request(*request)
        return request

    def encode_inputs(self, data: Any, options: Options) -> tuple[Tensor, ...]:
        """The model's arguments for `data`: (x,), or (x, codes) if the model has categories."""
        batches = list(encode_new_data(data, self.schema, options))
        for batch in batches:
            self._validate_batch(batch)
        arguments = [[batch.x for batch in batches]]
        if self.schema.levels:
            arguments.append([batch.codes for batch in batches])
        device = self.model.weight.device
        return tuple(torch.cat([take_rows(array, slice(None), device) for array in arrays]) for arrays in arguments)

    def predict_batch(self, batch: EncodedBatch, interval: IntervalRequest | None) -> tuple[Tensor, np.ndarray | None]:
        """Return the predictions, and the mask of the rows with a missing number (None stands for no such row).

        The predictions have shape (rows, targets, 1), or with `interval` (rows, targets, 3): value, lower, upper.
        """
        # A missing number makes its prediction NaN, so a batch without one needs no separate scan.
        if self.schema.missing_policy != "error" and not self.schema.partial_expressions:
            predictions = self._predict_blocks(batch, interval, impute=False)
            if math.isfinite(predictions[..., 0].sum()):
                return predictions, None
        incomplete_mask = self._validate_batch(batch)
        predictions = self._predict_blocks(batch, interval, impute=bool(incomplete_mask.any()))
        if not (finite_mask := predictions[..., 0].isfinite().all(1)).all():
            row_number = batch.origin.row_numbers[int(finite_mask.int().argmin())]
            raise InputError(
                f"{batch.origin.label}, row {row_number}: the prediction overflows. Check that row's values."
            )
        return predictions, incomplete_mask

    def _validate_batch(self, batch: EncodedBatch) -> np.ndarray:
        """Raise InputError for a value that the model cannot take. Return the mask of rows with a missing number."""
        incomplete_mask = batch.find_incomplete_rows(self.schema, self.model.curve == "logarithmic")
        batch.validate_domains(self.schema)
        return incomplete_mask

    def _predict_blocks(self, batch: EncodedBatch, interval: IntervalRequest | None, impute: bool) -> Tensor:
        """Return predictions shaped as in `predict_batch`. Without `impute`, a missing number gives NaN."""
        model = self.model
        imputer = self.imputer if impute else None
        device = model.weight.device
        row_count = len(batch)
        with torch.no_grad():
            params = model.params.map(Tensor.detach)
            scaler = model.scaler
        block_size = self._choose_block_size(interval)
        input_scaler = None
        if row_count > block_size and not (impute or interval or self.schema.is_sparse):
            input_scaler = _make_input_scaler(model)
        if input_scaler and isinstance(batch.x, np.ndarray) and batch.x.dtype == np.float64:
            # The inputs are not copied, so a block need not fit in the cache.
            block_size = max(block_size, MAX_SERIAL_ROW_COUNT, row_count // torch.get_num_threads() + 1)

        def predict_block(start: int) -> Tensor:
            rows = slice(start, min(start + block_size, row_count))
            x, codes, weight = (take_rows(array, rows, device) for array in (batch.x, batch.codes, batch.weight))
            if isinstance(x, SparseMatrix) and not self.schema.is_sparse:
                x = torch.from_numpy(x.to_scipy().toarray()).to(device)
            if input_scaler:
                design = Design(x.double())
            else:
                design = model.terms(imputer(x, codes) if imputer and isinstance(x, Tensor) else x, codes)
            eta = (input_scaler or scaler).compute_linear_predictor(design, params)
            # A link may map an infinite input to a finite prediction. Adding 0 * eta makes that NaN.
            prediction = eta if model.link == IDENTITY else model.link(eta, params.link) + 0 * eta
            if interval is None:
                return prediction.T[..., None]
            if not (impute or math.isfinite(prediction.sum())):  # the caller repeats the batch with `impute`
                return prediction.T[..., None].expand(-1, -1, 3)
            with torch.no_grad():
                missing_mask = None if batch.missing_code_mask is None else batch.missing_code_mask[rows]
                bounds = prediction + self._compute_offsets(x, codes, missing_mask, weight, design, eta, interval)
            return torch.cat([prediction[None], bounds]).permute(2, 1, 0)

        starts = range(0, max(1, row_count), block_size)
        if len(starts) == 1:
            return predict_block(0)
        map_blocks: Any = map_in_threads if device.type == "cpu" else map
        return torch.cat(list(map_blocks(predict_block, starts)))

    def _choose_block_size(self, interval: IntervalRequest | None) -> int:
        """The row count at which the widest intermediate array has `CELLS_PER_BLOCK` cells."""
        column_counts = [8, len(self.schema.target_names)]
        if not self.schema.is_sparse:
            column_counts.append(self.model.terms.dense_term_count)
        if interval and self.covariance and self.intervals.uses_covariance(interval.kind):
            column_counts.append(len(self.covariance.basis.coef))
        elif interval and (calibration := self.intervals.calibration):
            column_counts.append(len(calibration.leverage.basis.coef))
        return max(MIN_ROWS_PER_BLOCK, CELLS_PER_BLOCK // max(column_counts))

    def _compute_offsets(
        self,
        x: Tensor | SparseMatrix,
        codes: Tensor | None,
        missing_code_mask: np.ndarray | None,
        weight: Tensor | None,
        design: Design,
        eta: Tensor,
        interval: IntervalRequest,
    ) -> Tensor:
        """Return the bounds minus the prediction as (2, targets, rows), given the linear predictor `eta`."""
        model = self.model
        no_rows = np.zeros(len(design.dense), bool)
        is_imputed = x.isnan().any(1).numpy(force=True) if isinstance(x, Tensor) else no_rows
        unseen_mask = no_rows[:, None] if codes is None else (codes < 0).numpy(force=True)
        new_level_mask = unseen_mask if missing_code_mask is None else unseen_mask & ~missing_code_mask
        params, variance = model.params, None
        if isinstance(x, Tensor) and is_imputed.any() and self.intervals.uses_calibration(interval.kind):
            variance = self.imputer.compute_variance(x, codes, lambda *inputs: model.predict(model.terms(*inputs)))
        weights = None if weight is None else weight.double().numpy(force=True)
        point, slopes = model.link.linearize(eta, params.link), params.coef / model.scaler.scale
        rows = NewRows(design, weights, is_imputed, unseen_mask.any(1), new_level_mask.any(1), point, slopes, variance)
        with np.errstate(all="ignore"):
            return torch.from_numpy(self.intervals.compute_offsets(self.covariance, rows, *interval)).to(eta.device)


def _make_input_scaler(model: LinearModel) -> Scaler | None:
    """A scaler that applies to the raw inputs, which saves a centered copy of them.

    Returns None unless the terms are just the centered inputs, with centers small enough to cost no precision.
    """
    if not model.terms.is_shift:
        return None
    if (center := model.terms.center) is None:
        return model.scaler
    mean, scale = model.scaler
    return Scaler(mean + center, scale) if (center.abs() <= MAX_CENTER_RATIOS[torch.float64] * scale).all() else None
