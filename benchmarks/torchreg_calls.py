"""torchreg's implementation of each task. A `prepare_*` function takes the input and returns the call to time."""

import json
import sys

import numpy as np

from benchmarks.inputs import FLIGHTS, PATH_DEPTH, PATH_POINTS, RIDGE_PENALTIES, make_house_frame, make_panel_frame
from benchmarks.measure import run_command

EXACT_SOLVER_FLAGS = ("--solver", "exact", "--validation", 0, "--no-report")


def fit(data, target=None, **options):
    """Fit all rows exactly. As with most peers there are no standard errors, unless `covariance` names them."""
    import torchreg

    task_options = {"solver": "exact", "validation": 0, "covariance": "none", "quiet": True}
    return torchreg.fit(data, target, **(task_options | options))


def run_train_command(path, *flags):
    """Run `torchreg train` on `path`, with the run directory beside that file."""
    return run_command(
        sys.executable, "-m", "torchreg.train", path, *flags, "--json", "--quiet", "--log-dir", path.parent
    )


def get_saved_solution(command_result):
    record = json.loads(command_result.output)
    return record["solutions"][record["model"]]


def prepare_fit(**options):
    def prepare(data):
        def run_once():
            result = fit(data.x, data.y, **options)
            return result.coef, result.intercept

        return run_once

    return prepare


def prepare_prediction(data):
    result = fit(data.x[:10_000], data.y[:10_000])
    return lambda: result.predict(data.x)


def prepare_row_prediction(data):
    frame = make_house_frame(data)
    result, first_row = fit(frame, data.y), frame.head(1)
    return lambda: result.predict(first_row)


def prepare_table(data):
    def run_once():
        columns = fit(data.x, data.y, covariance="classical").table()
        return columns["estimate"], columns["std_error"], columns["p"]

    return run_once


def prepare_lasso(data):
    return prepare_fit(l1=float(data.l1))(data)


def prepare_lasso_cv(data):
    return prepare_fit(l1="auto", fold_id=data.fold)(data)


def prepare_lasso_path(data):
    import torchreg

    def run_once():
        _, path = torchreg.lasso_path(data.x, data.y, points=PATH_POINTS, depth=PATH_DEPTH)
        return path[:, :-1], path[:, -1]

    return run_once


def prepare_ridge_cv(data):
    return prepare_fit(l2=RIDGE_PENALTIES.tolist(), standardize=False)(data)


def prepare_panel(data):
    frame, formula = make_panel_frame(data)

    def run_once():
        columns = fit(frame, formula=formula, cluster="worker", covariance="cluster").table()
        return columns["estimate"], columns["std_error"]

    return run_once


def prepare_huber_panel(data):
    frame, formula = make_panel_frame(data)
    return lambda: [fit(frame, formula=formula, loss="huber").coef]


def prepare_csv_command(data):
    def run_once():
        solution = get_saved_solution(
            run_train_command(data.directory / "table.csv", "--target", "x50", *EXACT_SOLVER_FLAGS)
        )
        return np.array(list(solution["coefficients"].values())), solution["intercept"]

    return run_once


def prepare_flights_command(*flags):
    def prepare(data):
        arguments = data.directory / FLIGHTS.name, "--target", "arr_delay", "--categorical", "hour", "month", *flags
        return lambda: get_saved_solution(run_train_command(*arguments))["objective"]

    return prepare
