"""Bias, false positives, power and coverage of the defaults: `python -m benchmarks.calibration [--designs 400]`."""

import argparse
import sys
from typing import NamedTuple

import numpy as np
import patsy
from scipy import stats

import torchreg
from benchmarks.designs import SLOPE, STRUCTURES, Design
from benchmarks.measure import print_header, print_row

EFFECT_SIZE = 5  # the effect that tests should find, in true standard deviations of the least-squares estimate
MAX_FALSE_POSITIVE_RATE = 0.08
MIN_POWER = 0.7
MIN_COVERAGE = 0.85
MAX_COVERAGE = 0.97
CHANCE_PROBABILITY = 1e-4  # a rate misses its limit only if chance explains the difference less often than this


class Calibration(NamedTuple):
    replication_count: int
    bias: float  # of a's mean estimate, in its standard errors over the replications
    estimate_error: float  # the largest difference from least squares on the complete rows
    false_positive_rate: float  # of p < 0.05 for b where it has no effect
    power: float  # the same where b has an effect. A withheld p-value counts as a miss
    coverage: float  # of 90% intervals on new rows. A withheld interval counts as a miss
    incomplete_coverage: float  # the same on the new rows that have a missing cell; NaN if there are none

    def list_failures(self):
        """Return the names of the fields that miss their limits."""
        count = self.replication_count
        max_false_positives = stats.binom.isf(CHANCE_PROBABILITY, count, MAX_FALSE_POSITIVE_RATE)
        checks = {
            "bias": abs(self.bias) < stats.t.isf(CHANCE_PROBABILITY / 2, count),
            "estimate_error": self.estimate_error < 1e-6,
            "false_positive_rate": self.false_positive_rate * count <= max_false_positives,
            "power": self.power * count >= stats.binom.ppf(CHANCE_PROBABILITY, count, MIN_POWER),
            "coverage": MIN_COVERAGE <= self.coverage <= MAX_COVERAGE,
            "incomplete_coverage": not self.incomplete_coverage < MIN_COVERAGE - 0.05,  # a few dozen rows
        }
        return [name for name, is_passed in checks.items() if not is_passed]


def fit_complete_rows(design, frame, y):
    """Return the least-squares estimates of a and b as (2, targets), with patsy's dummy columns and NumPy's solver."""
    is_complete = frame.notna().all(axis=1)
    rows = frame[is_complete]
    x = patsy.dmatrix(" + ".join([design.terms, *(f"C({name})" for name in design.absorbed)]), rows)
    scale = np.sqrt(rows.w.to_numpy())[:, None] if "w" in rows else 1
    coef = np.linalg.lstsq(np.asarray(x) * scale, y[is_complete] * scale)[0]
    return coef[[x.design_info.column_names.index(name) for name in "ab"]]


def measure_calibration(seed, replication_count):
    """Fit the design of `seed` to `replication_count` targets where b has no effect, and as many where it has one."""
    design, rng = Design.from_seed(seed), np.random.default_rng([seed, 1])
    (frame, y), (new_frame, new_y) = design.draw_samples(rng, 2 * replication_count)
    expected = fit_complete_rows(design, frame, y)
    effects = np.repeat([0, EFFECT_SIZE * expected[1].std()], replication_count)
    y += np.outer(frame.b, effects)
    new_y += np.outer(new_frame.b, effects)
    expected[1] += effects

    result = torchreg.fit(frame, y, solver="exact", seed=seed, quiet=True, **design.options)
    actual = np.array([result.coefficients[name] for name in "ab"])
    tables = (result[target].table() for target in range(len(effects)))
    is_significant = np.array([table["p"][table["term"].index("b")] < 0.05 for table in tables])
    _, lower, upper = result.predict(new_frame, interval=0.9).transpose(2, 0, 1)
    row_coverage = ((lower < new_y) & (new_y < upper)).mean(1)
    is_incomplete = new_frame.isna().any(axis=1).to_numpy()
    return Calibration(
        replication_count,
        bias=(actual[0].mean() - SLOPE) / stats.sem(actual[0]),
        estimate_error=np.abs(actual - expected).max(),
        false_positive_rate=is_significant[:replication_count].mean(),
        power=is_significant[replication_count:].mean(),
        coverage=row_coverage.mean(),
        incomplete_coverage=row_coverage[is_incomplete].mean() if is_incomplete.any() else np.nan,
    )


def format_rates(rates, find_worst):
    return f"{np.nanmean(rates):.1%} ({find_worst(rates):.0%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--designs", type=int, default=400, help="the number of designs")
    parser.add_argument("--first-seed", type=int, default=0, help="the seed of the first design")
    parser.add_argument("--replications", type=int, default=200, help="for each design, with and without an effect")
    arguments = parser.parse_args()
    calibrations = {structure: [] for structure in STRUCTURES}
    failure_count = 0
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.designs):
        design, calibration = Design.from_seed(seed), measure_calibration(seed, arguments.replications)
        calibrations[design.structure].append(calibration)
        if failures := calibration.list_failures():
            failure_count += 1
            values = ", ".join(f"{name} {getattr(calibration, name):.3g}" for name in failures)
            print(f"Seed {seed}: {values}. {design}", flush=True)

    print("Each rate is the mean over the designs, and in parentheses that of the worst one.\n")
    print_header("Rows", "Designs", "False positives", "Power", "Coverage", "Coverage with a missing cell")
    for structure, values in calibrations.items():
        columns = Calibration(*np.transpose(values))
        lower_limited = (columns.power, columns.coverage, columns.incomplete_coverage)
        false_positives = format_rates(columns.false_positive_rate, np.max)
        print_row(structure, len(values), false_positives, *(format_rates(rates, np.nanmin) for rates in lower_limited))
    if failure_count:
        sys.exit(f"{failure_count} designs miss a limit.")


if __name__ == "__main__":
    main()
