"""A seeded slice of `benchmarks.calibration`: the defaults on random combinations of features."""

import pytest

from benchmarks.calibration import measure_calibration
from benchmarks.designs import Design


@pytest.mark.parametrize("seed", range(24))
def test_defaults_are_calibrated(seed):
    calibration = measure_calibration(seed, replication_count=100)
    assert not calibration.list_failures(), (Design.from_seed(seed), calibration)
