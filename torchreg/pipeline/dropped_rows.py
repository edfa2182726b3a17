"""Calibrate the intervals of incomplete rows on the rows that `--missing auto` dropped, which no score covers."""

from dataclasses import replace

import numpy as np

from torchreg.errors import InputError, format_names
from torchreg.io.complete_rows import DroppedSample
from torchreg.results.fit_result import FitResult

INTERVAL_LEVEL = 0.9
MIN_COVERAGE = 0.85  # intervals are widened if their coverage is lower by two standard errors
MIN_ROW_COUNT = 20


def calibrate_on_dropped_rows(fit: FitResult, sample: DroppedSample | None) -> FitResult:
    """Widen the intervals of incomplete rows for each target that they miss too often in `sample`, with a warning.

    That happens where a missing cell itself predicts the target, which a fit to the complete rows cannot learn.
    """
    if sample is None or len(sample.y) < MIN_ROW_COUNT:
        return fit
    predictor = fit.predictor
    try:
        interval = predictor.parse_interval(INTERVAL_LEVEL, None)
        predictions, _ = predictor.predict_batch(sample.to_batch(predictor.schema), interval)
    except InputError:  # the model has no interval, or a prediction overflows
        return fit
    _, lower, upper = predictions.numpy(force=True).transpose(2, 0, 1)
    with np.errstate(all="ignore"):
        # (rows, targets): the factor on an interval's width at which it contains the target
        ratios = np.abs(2 * sample.y.reshape(lower.shape) - lower - upper) / (upper - lower)
        ratios[np.isinf(ratios)] = np.nan
        row_counts = np.isfinite(ratios).sum(0)
        threshold = MIN_COVERAGE - 2 * np.sqrt(MIN_COVERAGE * (1 - MIN_COVERAGE) / row_counts)
        is_miscalibrated = ((ratios <= 1).sum(0) < threshold * row_counts) & (row_counts >= MIN_ROW_COUNT)
    if not is_miscalibrated.any():
        return fit
    factors = np.ones(len(is_miscalibrated))
    factors[is_miscalibrated] = np.nanquantile(ratios[:, is_miscalibrated], INTERVAL_LEVEL, axis=0, method="higher")
    names = format_names([fit.schema.target_names[index] for index in np.flatnonzero(is_miscalibrated)])
    warning = (
        f"The dropped rows differ from the complete ones in {names}, and the scores leave them out. Rows with a "
        f"missing cell get intervals up to {factors.max():.3g} times as wide. --missing fill may predict them better."
    )
    intervals = replace(predictor.intervals, incomplete_row_factors=factors)
    return replace(fit, predictor=replace(predictor, intervals=intervals), warnings=[*fit.warnings, warning])
