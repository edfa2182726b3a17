"""`converged` must imply optimality. TORCHREG_CONVERGENCE_CASES sets the number of random problems."""

import os
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from helpers import fit, get_coefficients, get_saved_solution, make_linear_data, standardize_columns
from pytest import approx
from scipy import optimize, sparse, special
from sklearn.linear_model import QuantileRegressor

from torchreg.config.validation import SCHEDULES
from torchreg.errors import DivergenceError

SEEDS = range(int(os.environ.get("TORCHREG_CONVERGENCE_CASES", "12")))
HARD_SEEDS = (
    *(1067, 1068),  # quantile losses on 14 rows, with nearly collinear columns
    1857,  # the same, with an outlier and a tol
    *(1307, 1502),  # FISTA alone does not close the duality gap
    1325,  # the duality gap omits the intercept, whose curvature comes from a few heavy rows
    1869,  # rounding limits the duality gap of a lasso with huge coefficients
    1946,  # the optimum follows an outlier, so the smoothing must increase
)
ROW_COUNTS = (14, 40, 300)
ROBUST_LOSSES = [{"loss": "mae"}, {"loss": "quantile", "quantile": 0.8}, {"loss": "huber"}]


@dataclass
class Problem:
    """Ill-conditioned data, options for it, and an independent implementation of J."""

    frame: pd.DataFrame
    y: np.ndarray
    weight: np.ndarray
    options: dict
    has_bound: bool = False  # whether a bound of 1e-4 on J replaces the tolerance in standard errors

    @classmethod
    def generate(cls, rng):
        row_count, column_count = rng.choice(ROW_COUNTS), rng.choice([1, 3, 8])
        z = rng.standard_t(rng.choice([1.5, 4, 100]), (row_count, column_count))
        z[:, 1:] = z[:, :1] + z[:, 1:] * rng.choice([10, 1, 0.1, 1e-3])
        noise = rng.standard_t(rng.choice([1, 3, 100]), row_count) * rng.choice([1e-3, 0.3, 3])
        y = z @ (rng.standard_normal(column_count) * (rng.random(column_count) < 0.7)) + noise
        offsets = rng.choice([0, 3, 1e3], column_count)
        frame = pd.DataFrame((z + offsets) * 10 ** rng.uniform(-4, 4, column_count)).add_prefix("x")
        if rng.random() < 0.3:
            level = np.r_[:4, rng.choice(4, row_count - 4, p=[0.6, 0.3, 0.09, 0.01])]
            frame["kind"], y = np.array(list("abcd"))[level], y + level
        if rng.random() < 0.2:
            frame.loc[rng.random(row_count) < 0.1, "x0"] = np.nan
        if rng.random() < 0.15:  # ties, and often mostly zeros
            y = np.r_[1, 2, (y[2:] / 2).round().clip(0)]
        if rng.random() < 0.2:
            y[0] = 10 ** rng.uniform(2, 7)
        unit = 10 ** rng.uniform(-4, 4)
        weight = rng.lognormal(0, rng.choice([0, 0, 1, 2]), row_count)

        options = {"loss": str(rng.choice(["mse", "mse", "mae", "quantile", "huber"]))}
        if options["loss"] == "quantile":
            options["quantile"] = float(rng.choice([0.05, 0.3, 0.9]))
        if options["loss"] == "huber":
            options["huber_threshold"] = unit * 10 ** rng.uniform(-2, 1)
        penalty_unit = unit if options["loss"] in ("mse", "huber") else 1.0
        options["l1"] = penalty_unit * 10 ** rng.uniform(-4, 0) * (rng.random() < 0.4)
        options["l2"] = penalty_unit / unit * 10 ** rng.uniform(-4, 0) * (rng.random() < 0.3)
        options["positive"] = bool(rng.random() < 0.15 and "kind" not in frame)
        return cls(frame, (y + rng.choice([0, 1e3])) * unit, weight, options)

    def fit(self, **options):
        return fit(self.frame, self.y, weight=self.weight, missing="fill", **self.options, **options)

    def build_terms(self, result):
        """Return the model's imputed and encoded terms, and their names."""
        x, *codes = result.encode(self.frame)
        numbers = result.model.imputer(x, *codes).numpy()
        levels = pd.get_dummies(self.frame.get("kind", pd.Series(index=self.frame.index, dtype=str)), dtype=float)
        names = [*self.frame.columns[: numbers.shape[1]], *(f"kind[{level}]" for level in levels)]
        return np.c_[numbers, levels], names

    def compute_loss(self, residual, smoothing=0.0):
        """Return each row's loss and its derivative by the residual. `smoothing` applies to nonsmooth losses."""
        match self.options:
            case {"loss": "mse"}:
                return residual**2, 2 * residual
            case {"huber_threshold": threshold}:
                return special.huber(threshold, residual), residual.clip(-threshold, threshold)
        quantile, factor = self.options.get("quantile", 0.5), 2 if self.options["loss"] == "mae" else 1
        slope = (residual / smoothing if smoothing else np.sign(residual)).clip(quantile - 1, quantile)
        return factor * slope * (residual - slope * smoothing / 2), factor * slope

    def compute_value(self, z, coef, intercept):
        loss = np.average(self.compute_loss(self.y - z @ coef - intercept)[0], weights=self.weight)
        return loss + self.options["l1"] * abs(coef).sum() + self.options["l2"] * coef @ coef

    def find_lowest_value(self, z, coef, intercept):
        """Return the lowest J that SciPy finds, starting from the solution under test."""
        fractions = self.weight / self.weight.sum()
        term_count = len(coef)
        l1, l2 = self.options["l1"], self.options["l2"]
        is_positive = self.options["positive"]
        residual = self.y - z @ coef - intercept
        unit = np.median(abs(residual)) or abs(residual).max() or 1.0
        is_nonsmooth = self.options["loss"] in ("mae", "quantile")
        candidates = [(coef, intercept)]
        # Coefficients are differences of two parts that are not negative, and the unknowns are their changes.
        parts, signs = np.r_[coef.clip(0), (-coef).clip(0)], np.c_[np.eye(term_count), -np.eye(term_count)]
        design = np.c_[z @ signs, np.ones(len(z))]
        bounds = [(-part / unit, 0 if is_positive and i >= term_count else None) for i, part in enumerate(parts)]
        bounds.append((None, None))

        def add_candidate(change):
            candidates.append(
                (signs @ (parts + unit * change[: 2 * term_count]), intercept + unit * change[2 * term_count])
            )

        if is_nonsmooth:
            positive_slope, negative_slope = abs(self.compute_loss(np.array([1.0, -1]))[1])
            costs = np.r_[[l1] * 2 * term_count, 0, positive_slope * fractions, negative_slope * fractions]
            matrix, clipped_residual = np.c_[design, np.eye(len(z)), -np.eye(len(z))], (residual / unit).clip(-1e7, 1e7)
            program = optimize.linprog(
                costs, A_eq=matrix, b_eq=clipped_residual, bounds=bounds + [(0, None)] * 2 * len(z)
            )
            if program.success:
                add_candidate(program.x)

        def evaluate_smoothed(change, smoothing):
            new_parts = parts + unit * change[:-1]
            loss, slope = self.compute_loss(residual - unit * design @ change, smoothing)
            gradient = np.r_[l1 + 2 * l2 * signs.T @ signs @ new_parts, 0] - (fractions * slope) @ design
            value = fractions @ loss + l1 * new_parts.sum() + l2 * np.square(signs @ new_parts).sum()
            return value / typical_loss, gradient * unit / typical_loss

        typical_loss, change = self.compute_loss(np.array(unit))[0], np.zeros(2 * term_count + 1)
        smoothings = [0]
        if is_nonsmooth:  # without an L2 term, the linear program is exact
            smoothings = unit * np.array([1e-1, 1e-3, 1e-5]) if l2 else []
        settings = {"ftol": 1e-15, "gtol": 1e-10, "maxcor": 30, "maxiter": 300}
        for smoothing in smoothings:
            change = optimize.minimize(
                evaluate_smoothed, change, smoothing, jac=True, bounds=bounds, options=settings
            ).x
            add_candidate(change)
        return min(self.compute_value(z, *candidate) for candidate in candidates)

    def verify(self, result, tol=None):
        """Assert that the reported J is correct, and that a converged J is within the documented tolerance."""
        solution, (terms, names) = get_saved_solution(result), self.build_terms(result)
        z, scale = standardize_columns(terms, self.weight)
        raw = np.array([result.coefficients.get(name, 0.0) for name in names])
        coef, intercept = raw * scale, result.intercept + raw @ np.average(terms, axis=0, weights=self.weight)
        value = self.compute_value(z, coef, intercept)
        deviations = abs(self.y - np.median(self.y))
        rounding = self.compute_loss(np.array([-1e-7, 1e-7]) * np.median(deviations[deviations > 0]))[0].max()
        assert solution["objective"] == approx(value, rel=1e-5, abs=rounding)
        assert not self.options["positive"] or coef.min() >= 0
        if solution["converged"]:
            # A quarter of a standard error, with the losses' 80th percentile as a dispersion that no outlier inflates.
            losses = self.weight / self.weight.mean() * self.compute_loss(self.y - z @ coef - intercept)[0]
            tolerance = max(np.quantile(losses, 0.8) / 16 / len(z), 1e-4 * value * self.has_bound)
            tolerance = tol * value if tol else tolerance
            assert value - self.find_lowest_value(z, coef, intercept) <= tolerance + rounding + 1e-13 * value
        return solution


@pytest.mark.parametrize("seed", sorted({*SEEDS, *HARD_SEEDS}))
def test_random_problems(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    problem = Problem.generate(rng)
    assert problem.verify(problem.fit())["converged"]
    monkeypatch.setattr("torchreg.training.preconditioner.SAMPLE_ROWS", rng.choice([100, 10_000]))
    if seed % 3 == 2:  # as if there were too many terms for a Hessian
        monkeypatch.setattr("torchreg.training.preconditioner.MAX_DENSE_ELEMENTS", 0)
        problem.has_bound = bool(problem.options["l1"] or problem.options["l2"])
    assert problem.verify(problem.fit(solver="sgd", epochs=30))["converged"]

    options = {
        "schedule": str(rng.choice(SCHEDULES)),
        "tol": rng.choice([None, 1e-2, 1e-6]),
        "precondition": bool(rng.random() < 0.8),
        "batch_size": rng.choice([None, "full", 40]),
    }
    if options["schedule"] != "line-search" and rng.random() < 0.4:
        options["lr"] = 10 ** rng.uniform(-3, 0.5)
    # Only a run without the safeguard may diverge.
    is_safeguarded = options["precondition"] and (options["schedule"] == "auto" or "lr" not in options)
    with nullcontext() if is_safeguarded else suppress(DivergenceError):
        problem.verify(problem.fit(solver="sgd", epochs=12, **options), options["tol"])


@pytest.mark.parametrize("precondition", [True, False])
@pytest.mark.parametrize("schedule", ["constant", "inverse-time", "cosine", "bold-driver"])
def test_fixed_schedule_converges_at_a_stable_rate(schedule, precondition):
    """These runs have no safeguard, so `test_random_problems` would accept their divergence."""
    x, y = make_linear_data(row_count=40, column_count=3, correlation=0.2)
    options = {"loss": "mse", "l1": 0.1, "l2": 0.01, "positive": False}
    problem = Problem(pd.DataFrame(x).add_prefix("x"), y, np.ones(len(y)), options)
    sgd_options = {"schedule": schedule, "lr": 0.8 if precondition else 0.6, "precondition": precondition}
    result = problem.fit(solver="sgd", epochs=60, tol=1e-3, batch_size="full", **sgd_options)
    assert problem.verify(result, tol=1e-3)["converged"]


@pytest.mark.parametrize("outlier", [999_999_999, -1e15])
@pytest.mark.parametrize("options", ROBUST_LOSSES, ids=lambda options: options["loss"])
def test_robust_losses_ignore_the_magnitude_of_an_outlier(solver, options, outlier):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1000, 3))
    y = x @ [1, 2, 3] + rng.standard_normal(1000)
    expected = fit(x, np.r_[np.sign(outlier) * 999, y[1:]], **options)
    result = fit(x, np.r_[outlier, y[1:]], solver=solver, **options)
    assert get_saved_solution(result)["converged"]
    assert get_coefficients(expected) == approx([1, 2, 3], abs=0.15)
    assert get_coefficients(result) == approx(get_coefficients(expected), abs=0.01)  # a quarter of a standard error


def test_demeaned_steps_do_not_certify_a_bimodal_level_between_its_modes(monkeypatch):
    """There J has the slope of a single row, which the curvature assumed for the level's other rows must not mask."""
    monkeypatch.setattr("torchreg.solvers.fixed_effects.newton.MIN_DEMEANED_NEWTON_LEVELS", 0)
    rng = np.random.default_rng(0)
    small_levels = np.arange(200) % 40
    modes = np.where(np.arange(4001) % 2, -1, 1)
    y = np.r_[rng.standard_normal(200) + np.cos(small_levels), modes * rng.uniform(3, 3.1, 4001)]
    frame = pd.DataFrame({"x": 0, "level": np.r_[small_levels, np.full(4001, 40)], "y": y})
    total_loss = (frame.y - frame.groupby("level").y.transform("median")).abs().sum()
    # Only these rows determine the slope, and their optimal loss is 0.
    frame = pd.concat([frame, pd.DataFrame({"x": [1.0, 2, 3], "level": 41, "y": [1.0, 2, 3]})])
    solution = get_saved_solution(fit(frame, formula="y ~ x | level", loss="mae", solver="sgd", epochs=15))
    assert solution["converged"]
    assert solution["objective"] == approx(total_loss / len(frame), rel=solution["tol"])


def test_sgd_finds_a_slope_identified_only_within_levels():
    rng = np.random.default_rng(0)
    visit, hours = np.repeat(np.arange(13_000), 5), rng.uniform(0, 8, 65_000)
    frame = pd.DataFrame({"time": rng.uniform(0, 8760, 13_000)[visit] + hours, "visit": pd.Categorical(visit)})
    result = fit(frame, hours / 2 + 0.3 * rng.standard_normal(65_000), solver="sgd")
    assert get_saved_solution(result)["converged"]
    assert result.coefficients["time"] == approx(0.5, abs=0.002)


def test_sgd_finds_the_square_of_a_year_in_a_sparse_matrix():
    rng = np.random.default_rng(0)
    year, level = rng.integers(2000, 2021, 65_000).astype(float), np.arange(65_000) % 13_000
    x = sparse.hstack([sparse.eye_array(13_000, format="csr")[level], np.c_[year, year**2]], format="csr")
    result = fit(x, 0.03 * (year - 2010) ** 2 + 0.3 * rng.standard_normal(65_000), solver="sgd")
    assert get_saved_solution(result)["converged"]
    assert get_coefficients(result)[-1] == approx(0.03, abs=2e-4)


def test_sgd_finds_the_effect_of_distance_among_four_thousand_aircraft(reference):
    result = fit(reference / "wild" / "flights.csv.gz", "arr_delay", categorical=["hour", "month"], solver="sgd")
    assert get_saved_solution(result)["converged"]
    assert result.coefficients["distance"] == approx(0.0436, abs=5e-4)


def test_excessive_rate_reports_divergence(cli):
    pd.DataFrame({"x": range(1, 7), "y": range(3, 15, 2)}).to_csv("six.csv", index=False)
    flags = ["--schedule", "constant", "--lr", 0.1, "--no-precondition", "--no-standardize", "--validation", 0]
    process = cli("train", "six.csv", "--target", "y", *flags)
    assert (process.status, process.err.count("\n")) == (1, 1)
    assert "SGD diverged" in process.err


@pytest.mark.parametrize("has_outlier", [False, True])
def test_exact_median_regression_on_few_rows(monkeypatch, has_outlier):
    monkeypatch.setattr("torchreg.solvers.prox_newton.MAX_STEPS", 100)  # too few unless the smoothing can increase
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 8))
    y = x.sum(1) + rng.normal(size=30)
    if has_outlier:  # its leverage is so high that the optimum interpolates it
        x[0], y[0] = 1e3 * x[0], 1e11
    expected = QuantileRegressor(alpha=0).fit(x, y)
    solution = get_saved_solution(fit(x, y, loss="mae"))
    assert solution["converged"]
    assert solution["objective"] <= np.abs(y - expected.predict(x)).mean() * (1 + 1e-5)
