"""The closed form and its refinements, against certified and high-precision results."""

import re
from unittest import mock

import mpmath
import numpy as np
import pytest
from helpers import fit, get_coefficients, join_notes, make_linear_data, standardize_columns
from pytest import approx

from torchreg.data import rows
from torchreg.solvers.refinement import RowRefiner

NIST_DEGREES = {"Norris": 1, "Pontius": 2, "NoInt1": 1, "NoInt2": 1, "Longley": 1, "Filip": 10}
NIST_DEGREES |= {f"Wampler{number}": 5 for number in range(1, 6)}


def make_ill_conditioned_data(condition_number, seed, row_count=40, column_count=6):
    random = np.random.default_rng(seed)
    left = np.linalg.qr(np.c_[np.ones(row_count), random.standard_normal((row_count, column_count))]).Q[:, 1:]
    right = np.linalg.qr(random.standard_normal((column_count, column_count))).Q
    z, _ = standardize_columns((left * np.geomspace(1, 1 / condition_number, column_count)) @ right)
    x = z * 10 ** random.uniform(-3, 3, column_count)
    return x, z.sum(1) + 10.0 ** -(3 * (seed % 4)) * random.standard_normal(row_count)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("condition_number", [1e3, 1e5, 5e6])
def test_solution_is_as_accurate_as_qr(condition_number, seed):
    x, y = make_ill_conditioned_data(condition_number, seed)
    design = np.c_[x, np.ones(len(y))]
    with mpmath.workdps(60):
        matrix = mpmath.matrix(design.tolist())
        solution = mpmath.lu_solve(matrix.T * matrix, matrix.T * mpmath.matrix(y.tolist()))
    expected = np.array(solution.tolist(), float)[:-1, 0]

    def compute_error(coef):
        return np.linalg.norm((coef - expected) * x.std(0))

    def solve_by_qr(permutation_seed):
        order = np.random.default_rng(permutation_seed).permutation(len(y))
        q, r = np.linalg.qr(design[order])
        return np.linalg.solve(r, q.T @ y[order])[:-1]

    # One solve's rounding errors may cancel by chance, so take the median over permutations of the rows.
    qr_error = np.median([compute_error(solve_by_qr(permutation_seed)) for permutation_seed in range(21)])
    result = fit(x, y)
    assert compute_error(get_coefficients(result)) <= 10 * qr_error
    assert "Redundant" not in join_notes(result)


@pytest.mark.parametrize("seed", range(4))
def test_numerically_singular_columns_are_reported_redundant(seed):
    assert "Redundant" in join_notes(fit(*make_ill_conditioned_data(1e9, seed)))


def test_rounded_multiple_of_a_column_is_reported_redundant():
    x, y = make_linear_data()
    assert "Redundant" in join_notes(fit(np.c_[x, [float(f"{value:.9e}") for value in x[:, 0] / 3]], y))


@pytest.mark.parametrize("options", [{}, {"l2": 0.1}, {"l1": "auto", "l2": "auto"}])
def test_well_conditioned_data_needs_one_pass(options):
    with mock.patch.object(rows, "reduce_slices", wraps=rows.reduce_slices) as reduce_slices:
        fit(*make_linear_data(row_count=5000, column_count=20), covariance="classical", **options)
    assert reduce_slices.call_count == 1


@pytest.mark.parametrize("name", NIST_DEGREES)
def test_estimates_match_nist_certified_values(reference, name):
    path = reference / "nist" / f"{name}.dat"
    certified = np.array(re.findall(r"^ +B\d+ +(\S+) +(\S+)", path.read_text(), re.MULTILINE), float)
    data = np.loadtxt(path, skiprows=60)
    result = fit(
        data[:, 1:],
        data[:, 0],
        degree=NIST_DEGREES[name],
        intercept=not name.startswith("NoInt"),
        covariance="classical",
    )
    terms = result.to_dict()["inference"]["terms"].values()
    actual = np.array([[term["estimate"], term["std_error"]] for term in terms])
    tolerance = np.where(certified == 0, 1e-9, abs(certified) * 1e-12)
    assert (abs(actual - certified) / tolerance).max() <= 1
    coefficients = get_coefficients(result)
    assert coefficients == approx(actual[-len(coefficients) :, 0], rel=1e-13)


def test_raw_powers_keep_their_weak_singular_directions(reference):
    path = reference / "nist/Filip.dat"
    y, x = np.loadtxt(path, skiprows=60).T
    certified = np.array(re.findall(r"^ +B\d+ +(\S+)", path.read_text(), re.MULTILINE), float)
    assert get_coefficients(fit(x[:, None] ** np.arange(1, 11), y)) == approx(certified[1:], rel=1e-7)


@pytest.mark.parametrize(("row_count", "column_count"), [(1152, 23), (1500, 46), (3001, 100)])
def test_large_blocks_match_lstsq(row_count, column_count):
    x, y = make_linear_data(row_count, column_count)
    expected = np.linalg.lstsq(np.c_[x, np.ones(row_count)], y)[0][:-1]
    assert get_coefficients(fit(x, y)) == approx(expected, rel=1e-7)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("case", ["plain", "weighted", "noiseless", "correlated", "overflowing"])
def test_refined_float32_products_match_float64(monkeypatch, case, dtype):
    monkeypatch.setattr("torchreg.linalg.products.MIN_CPU_FLOAT32_COLUMNS", 0)
    correlation = 0.9999 if case == "correlated" else 0.5
    x, y = make_linear_data(8000, 70, correlation=correlation, noise=1e-6 if case == "noiseless" else 1)
    x = (x * (1e25 if case == "overflowing" else 1)).astype(dtype)
    weight = np.random.default_rng(0).uniform(0.1, 3, len(y)) if case == "weighted" else None
    expected = fit(x, y, weight=weight)

    monkeypatch.setattr("torchreg.objective.moments.MIXED_PRECISION_MIN_ELEMENTS", 0)
    refine = RowRefiner.refine_with_residuals
    with mock.patch.object(RowRefiner, "refine_with_residuals", autospec=True, side_effect=refine) as spy:
        actual = fit(x, y, weight=weight)
    assert spy.call_count == (0 if case in ("correlated", "overflowing") else 1)
    scale = x.std(0, float)
    assert get_coefficients(actual) * scale == approx(get_coefficients(expected) * scale, abs=1e-11)
    assert actual.table()["std_error"] == approx(expected.table()["std_error"], rel=1e-5, abs=0)


@pytest.mark.parametrize("noise", [0.1, 0.03, 0.01, 0.003])
def test_standard_errors_of_a_close_fit_have_twelve_digits(noise):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 2))
    y = x.sum(1) + noise * rng.standard_normal(200)
    design = np.c_[np.ones(200), x]
    variance = np.square(y - design @ np.linalg.lstsq(design, y)[0]).sum() / 197
    expected = np.sqrt(variance * np.linalg.inv(design.T @ design).diagonal())
    assert fit(x, y, covariance="classical").table()["std_error"] == approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize("is_affine", [False, True])
def test_float32_rounding_of_collinear_inputs_is_not_fitted(is_affine):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3000, 64), np.float32)
    x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)  # a LayerNorm, whose outputs sum to 0
    if is_affine:
        x = x * rng.uniform(0.5, 2, 64).astype(np.float32) + rng.standard_normal(64, np.float32)
    y = x[:, 0] + rng.standard_normal(3000)
    standardized = (x - x.mean(0, np.float64)) / x.std(0, np.float64)
    expected = np.linalg.lstsq(standardized, y - y.mean(), rcond=1e-5)[0] / x.std(0, np.float64)
    assert fit(x, y).coef == pytest.approx(expected, abs=1e-5)
