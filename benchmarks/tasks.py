"""The benchmark tasks: each one's input, its implementations, and how closely their answers must agree."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks import inputs, metrics, peers, torchreg_calls


@dataclass(frozen=True)
class Implementation:
    name: str
    prepare: Callable | str  # in R, its name in peers.R
    note: str = ""  # how its method differs
    tolerance: float | None = None  # overrides the task's, for the reason in the note
    required_packages: tuple[str, ...] = ()  # packages beyond the development environment's


@dataclass(frozen=True)
class Task:
    title: str
    make_input: Callable
    compute_metrics: Callable
    tolerance: float  # the largest relative error between two answers
    implementations: list[Implementation]  # torchreg first
    reference: Callable | None = None  # the answer to compare with; by default the first implementation's


def describe_torchreg(prepare, note=""):
    return Implementation("torchreg", prepare, note)


def describe_ridge_peers(make_prepare, *method):
    return [
        Implementation("Ridge, Intel extension", make_prepare("sklearnex"), *method, required_packages=("sklearnex",)),
        Implementation("Ridge", make_prepare("sklearn"), *method),
    ]


def make_panel_task(title, firms, methods=("Map", "Lsmr")):
    """pyfixest runs with each of `methods`: alternating projections, and LSMR."""
    implementations = [Implementation("fixest", "fixest_panel", DEFAULT_TOLERANCE, required_packages=("fixest",))]
    for method in methods:
        prepare = peers.prepare_pyfixest_panel(f"{method}Demeaner")
        implementations.append(
            Implementation(f"pyfixest, {method.upper()}", prepare, DEFAULT_TOLERANCE, required_packages=("pyfixest",))
        )
    compute_metrics = metrics.compare_directly("coefficients", "standard errors")
    return Task(
        title,
        inputs.make_panel_input(firms),
        compute_metrics,
        1e-4,
        [describe_torchreg(torchreg_calls.prepare_panel), *implementations],
    )


def make_huber_task(title, worker_count):
    """No peer absorbs categories under Huber's loss, so two sizes of this task show how the time grows."""
    implementation = describe_torchreg(torchreg_calls.prepare_huber_panel)
    make_input = inputs.make_panel_input(full_worker_count=worker_count)
    return Task(title, make_input, metrics.compare_directly("coefficients"), 0, [implementation])


def make_median_task(title, row_count, column_count):
    implementations = [
        describe_torchreg(torchreg_calls.prepare_fit(loss="mae")),
        Implementation("statsmodels' QuantReg", peers.prepare_quant_reg, ALSO_ERRORS),
    ]
    return Task(
        title, inputs.make_dense_input(row_count, column_count, noise_df=2), metrics.compute_mae, 1e-6, implementations
    )


DEFAULT_TOLERANCE = "At its default tolerance"
ALSO_ERRORS = "Also estimates standard errors"
EXACT = describe_torchreg(torchreg_calls.prepare_fit())
SGD = describe_torchreg(torchreg_calls.prepare_fit(solver="sgd", tol=1e-4))
TUNED = "Behind a scaler. One averaged epoch at a rate tuned for this input, with no check of convergence"
WIDE = inputs.make_lasso_input(1000, 20_000, fold_count=5, common_correlation=0.5, nonzero_count=50)
CV_GLMNET = Implementation("cv.glmnet", "glmnet_cv", DEFAULT_TOLERANCE, required_packages=("glmnet", "doParallel"))
TIGHTENED = "Its tolerance is lowered to 1e-10, to reach the same objective"
SHORT_PATH = f"Along the quickest path of 5, 10 or 20 penalties. {TIGHTENED}"

TASKS = {
    "least-squares": Task(
        "Least squares, 1M x 100",
        inputs.make_dense_input(1_000_000, 100),
        metrics.get_coefficients,
        1e-9,
        [EXACT, *describe_ridge_peers(peers.prepare_ridge)],
        peers.solve_normal_equations,
    ),
    "float32": Task(
        "Least squares, 1M x 100 in float32",
        inputs.make_dense_input(1_000_000, 100, np.float32),
        metrics.get_coefficients,
        1e-9,
        [EXACT, *describe_ridge_peers(peers.prepare_ridge, "Solves in float32", 1e-3)],
        peers.solve_normal_equations,
    ),
    "sgd": Task(
        "SGD to within 1e-4, 1M x 100 of mixed scales",
        inputs.make_dense_input(1_000_000, 100, mixed_scales=True),
        metrics.compute_mse,
        1e-4,
        [
            SGD,
            Implementation("SGDRegressor, tuned", peers.prepare_scaled_sgd(2e-4, 50_000), TUNED),
            Implementation(
                "A textbook Lightning epoch",
                lambda data: peers.prepare_lightning_epoch(data.x, data.y),
                "Batches of 256, scaled beforehand. Stops short",
                math.inf,
            ),
        ],
        peers.solve_normal_equations,
    ),
    "sgd-correlated": Task(
        "The same, with neighboring columns correlated at 0.99",
        inputs.make_dense_input(1_000_000, 100, mixed_scales=True, adjacent_correlation=0.99),
        metrics.compute_mse,
        1e-4,
        [
            SGD,
            Implementation(
                "SGDRegressor, tuned", peers.prepare_scaled_sgd(2e-3, 100_000), f"{TUNED}. May stop short", 1e-3
            ),
            Implementation(
                "SGDRegressor",
                peers.prepare_scaled_sgd(),
                "Behind a scaler, at its default rate. Stops short",
                math.inf,
            ),
        ],
        peers.solve_normal_equations,
    ),
    "predict": Task(
        "Prediction, 1M x 100",
        inputs.make_dense_input(1_000_000, 100),
        metrics.sample_predictions,
        1e-8,
        [describe_torchreg(torchreg_calls.prepare_prediction), *describe_ridge_peers(peers.prepare_ridge_prediction)],
    ),
    "predict-row": Task(
        "Prediction of one row, from a pandas frame with a category",
        inputs.make_dense_input(500, 10),
        metrics.sample_predictions,
        1e-7,
        [
            describe_torchreg(torchreg_calls.prepare_row_prediction),
            Implementation("A scikit-learn pipeline", peers.prepare_pipeline_prediction),
        ],
    ),
    "small": Task(
        "A fit with p-values, 500 x 10",
        inputs.make_dense_input(500, 10),
        metrics.compare_directly("coefficients", "standard errors", "p-values"),
        1e-9,
        [describe_torchreg(torchreg_calls.prepare_table), Implementation("statsmodels", peers.prepare_ols_table)],
    ),
    "lasso-cv": Task(
        "Lasso, the same 10 folds, 200k x 100",
        inputs.make_lasso_input(200_000, 100, fold_count=10, adjacent_correlation=0.5, nonzero_count=20),
        metrics.compute_test_mse,
        1e-3,
        [
            describe_torchreg(torchreg_calls.prepare_lasso_cv),
            Implementation("LassoCV", peers.prepare_lasso_cv, DEFAULT_TOLERANCE),
            CV_GLMNET,
        ],
    ),
    "wide-lasso": Task(
        "One lasso at 2% of the largest penalty, 1,000 x 20,000",
        WIDE,
        metrics.compute_lasso_objective,
        1e-5,
        [
            describe_torchreg(torchreg_calls.prepare_lasso),
            Implementation("adelie", peers.prepare_adelie_lasso, SHORT_PATH, required_packages=("adelie",)),
            Implementation("glmnet", "glmnet_lasso", SHORT_PATH, required_packages=("glmnet",)),
        ],
    ),
    "wide-path": Task(
        "A lasso path of 100 penalties, 1,000 x 20,000",
        WIDE,
        metrics.compute_path_objectives,
        1e-5,
        [
            describe_torchreg(torchreg_calls.prepare_lasso_path),
            Implementation("glmnet", "glmnet_path", TIGHTENED, required_packages=("glmnet",)),
            Implementation("adelie", peers.prepare_adelie_path, TIGHTENED, required_packages=("adelie",)),
        ],
    ),
    "wide-cv": Task(
        "Lasso, the same 5 folds, 1,000 x 20,000",
        WIDE,
        metrics.compute_test_mse,
        2e-2,
        [describe_torchreg(torchreg_calls.prepare_lasso_cv), CV_GLMNET],
    ),
    "targets": Task(
        "Ridge for 1,000 targets, each with the best of 20 penalties, 30k x 768 in float32",
        inputs.make_many_targets_input,
        metrics.compute_test_r2,
        5e-3,
        [
            describe_torchreg(torchreg_calls.prepare_ridge_cv, "Five folds"),
            Implementation("RidgeCV", peers.prepare_ridge_cv, "Leave-one-out"),
            Implementation(
                "himalaya", peers.prepare_himalaya_ridge_cv, "Five other folds", required_packages=("himalaya",)
            ),
        ],
    ),
    "panel": make_panel_task("200k workers and 10 years absorbed, errors clustered, 2M x 5", None),
    "panel-firms": make_panel_task("The same with 8,000 firms, drawn at random", "random"),
    "panel-local": make_panel_task("The same, where a tenth of the rows move to a firm nearby", "local", ["Lsmr"]),
    "huber-panel": make_huber_task("Huber's loss, 5,000 workers and 10 years absorbed, 50k x 5", 5000),
    "huber-panel-large": make_huber_task("The same with 50,000 workers, 500k x 5", 50_000),
    "flights": Task(
        "flights.csv.gz, whole process, 327k rows and 4,200 levels",
        inputs.make_flights_input,
        lambda data, error: {"MSE": error},
        1e-6,
        [
            describe_torchreg(
                torchreg_calls.prepare_flights_command(*torchreg_calls.EXACT_SOLVER_FLAGS),
                "With standard errors, and no report",
            ),
            Implementation(
                "torchreg's defaults",
                torchreg_calls.prepare_flights_command(),
                "Both solvers on 80% of the rows, and the report",
                0.2,
            ),
            Implementation("pandas and SciPy's LSMR", peers.prepare_lsmr_script, "No standard errors"),
        ],
    ),
    "median": make_median_task("Median regression, 200k x 50", 200_000, 50),
    "median-narrow": make_median_task("Median regression, 1M x 5", 1_000_000, 5),
    "csv": Task(
        "CSV to exact model, whole process, 2M x 51",
        inputs.make_csv_input,
        metrics.get_coefficients,
        1e-9,
        [
            describe_torchreg(torchreg_calls.prepare_csv_command, "No report"),
            Implementation("polars and Ridge", peers.prepare_polars_script),
        ],
    ),
}
