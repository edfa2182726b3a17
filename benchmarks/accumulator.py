"""The cost of `RegressionAccumulator.update` relative to a float64 `x.T @ x`: `python -m benchmarks.accumulator`."""

from functools import partial

import torch

import torchreg
from benchmarks.measure import format_duration, format_ratio, print_header, print_row, time_call

BATCH_SHAPES = [(32, 16), (4096, 64), (256, 384), (4096, 384)]  # rows and inputs
ROWS_PER_TIMING = 2**15  # enough to flush the accumulator's buffer several times


def time_batch(call, row_count):
    """Return the mean seconds of one `call` on a batch of `row_count` rows."""
    batch_count = ROWS_PER_TIMING // row_count

    def call_repeatedly():
        for _ in range(batch_count):
            call()

    return time_call(call_repeatedly)[0] / batch_count


def main():
    torch.manual_seed(0)
    print_header("Batch", "`x.T @ x`", "No folds", "5 folds", "5 folds and weights")
    for row_count, input_count in BATCH_SHAPES:
        x = torch.randn(row_count, input_count, dtype=torch.float64)
        y, weight = torch.rand(2, row_count, dtype=torch.float64)
        baseline_seconds = time_batch(partial(torch.matmul, x.T, x), row_count)
        ratios = []
        for l2, batch in [(0, (x, y)), ("auto", (x, y)), ("auto", (x, y, weight))]:
            seconds = time_batch(partial(torchreg.RegressionAccumulator(l2=l2).update, *batch), row_count)
            ratios.append(format_ratio(seconds / baseline_seconds))
        print_row(f"{row_count:,} x {input_count}", format_duration(baseline_seconds), *ratios)


if __name__ == "__main__":
    main()
