"""Predictions for new data, one batch at a time, with warnings about missing values and unseen levels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchreg.config.options import Options
from torchreg.data.blocks import take_rows
from torchreg.errors import format_count, format_names
from torchreg.formula.inverse import build_inverse
from torchreg.io.encoded_batch import EncodedBatch
from torchreg.io.new_data import encode_new_data
from torchreg.results.predictor import IntervalRequest, Predictor


@dataclass
class PredictionStream:
    """Yields each batch of `data` with a tensor of shape (rows, targets, 1), or with `interval` (rows, targets, 3).

    `warnings` is complete once the iteration has ended.
    """

    predictor: Predictor
    data: Any
    options: Options  # only the reader's options are used
    interval: IntervalRequest | None = None
    passthrough_columns: Sequence[str] = ()  # copied into each batch unchanged
    original_scale: bool = False  # invert the transform on a formula's left side
    as_residuals: bool = False  # read the targets too, and yield them minus the predictions
    warnings: list[str] = field(default_factory=list, init=False)

    def __iter__(self) -> Iterator[tuple[EncodedBatch, Tensor]]:
        predictor, interval = self.predictor, self.interval
        schema = predictor.schema
        unseen_counts: Counter[str] = Counter()
        imputed_row_count = 0
        uncovered_row_count = 0
        inverses = list(map(build_inverse, schema.target_expressions)) if self.original_scale else []
        batches = encode_new_data(
            self.data,
            schema,
            self.options,
            with_target=self.as_residuals,
            with_weight=interval is not None and interval.kind != "mean",
            keep=self.passthrough_columns,
        )
        for batch in batches:
            if self.as_residuals:
                batch = batch.transform_targets(schema)
            values, incomplete_mask = predictor.predict_batch(batch, interval)
            if incomplete_mask is not None:
                imputed_row_count += int(incomplete_mask.sum())
            if batch.codes is not None and (is_unseen := batch.codes < 0).any():
                unseen_counts += Counter(dict(zip(schema.levels, is_unseen.sum(axis=0).tolist(), strict=True)))
            if interval:
                uncovered_row_count += int(values.isnan().flatten(1).any(1).sum())
            if inverses:
                values = torch.stack([invert(values[:, index]) for index, invert in enumerate(inverses)], dim=1)
            if self.as_residuals:
                values = take_rows(batch.y, slice(None), values.device).to(values).reshape(values.shape) - values
            yield batch, values
        prediction_warnings = self._format_warnings(unseen_counts, imputed_row_count, uncovered_row_count)
        self.warnings = [*batches.warnings, *prediction_warnings]

    def _format_warnings(
        self, unseen_counts: Counter[str], imputed_row_count: int, uncovered_row_count: int
    ) -> Iterator[str]:
        if unseen_counts:
            columns = format_names([name for name in self.predictor.schema.levels if name in unseen_counts])
            yield (
                f"{format_count(unseen_counts.total(), 'cell')} in {columns} lacked a level or held one unseen "
                "in training, and took the effect that the other categories predict, or else the average."
            )
        if imputed_row_count:
            replacement = self.predictor.imputer.description
            yield f"{format_count(imputed_row_count, 'row')} had missing numbers, which took {replacement}."
        if uncovered_row_count:
            yield (
                f"No interval for {format_count(uncovered_row_count, 'row')}: a value is missing or unseen, "
                "or too few training rows were like them."
            )
