"""The cases of `breadth`: each feature, with its peer."""

import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import optimize, sparse, special
from sklearn import linear_model
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler

import torchreg
from benchmarks.inputs import RIDGE_PENALTIES, make_embeddings, make_regression, to_frame
from benchmarks.measure import run_command
from benchmarks.peers import NO_PENALTY
from benchmarks.torchreg_calls import EXACT_SOLVER_FLAGS, fit, run_train_command

COLUMN_COUNT = 20
TARGET_COUNT = 30
COMPARED_ROW_COUNT = 200
ROUNDING_RTOL = 1e-6  # for two answers by the same method
SOLVER_RTOL = 5e-3  # where the peer stops at its default tolerance
METHOD_RTOL = 0.2  # where the methods differ
FORMULA = "y ~ x0*x1 + I(x2**2) + bs(x3, df=5) + x4*city"
STATSMODELS_SCRIPT = """
import sys, pandas, statsmodels.formula.api as smf
frame = pandas.read_parquet(sys.argv[1])
errors = {"cov_type": "cluster", "cov_kwds": {"groups": frame[sys.argv[3]]}} if sys.argv[3:] else {}
fitted = smf.ols(sys.argv[2], frame).fit(**errors)
fitted.summary()
print([float(fitted.params["x0"]), float(fitted.bse["x0"])])
"""
LISTS_SCRIPT = """
import sys, polars
from sklearn.linear_model import Ridge
x, y = (column.to_numpy() for column in polars.read_parquet(sys.argv[1]))
print(Ridge(0.1 * len(x)).fit(x, y).score(x, y))
"""

make_ridge = partial(linear_model.Ridge, alpha=NO_PENALTY)


class Case(NamedTuple):
    name: str
    peer: str
    run_torchreg: Callable
    run_peer: Callable
    get_answers: Callable  # from the results of the two calls to two arrays that should be equal
    tolerance: float = ROUNDING_RTOL
    note: str = ""


def generate_cases(row_count):
    x, y = make_regression(row_count, COLUMN_COUNT, adjacent_correlation=0.5, nonzero_count=8)
    for generate_group in (
        generate_input_cases,
        generate_penalty_cases,
        generate_term_cases,
        generate_inference_cases,
        generate_loss_cases,
        generate_target_cases,
        generate_command_cases,
    ):
        yield from generate_group(x, y, np.random.default_rng(1))


def make_sklearn_case(name, peer, run_torchreg, model, x, y, tolerance=ROUNDING_RTOL, note=""):
    """Return a `Case` that compares with the scikit-learn `model` by the predictions for the first rows."""
    return Case(
        name, peer, partial(run_torchreg, x, y), partial(model.fit, x, y), compare_predictions(x), tolerance, note
    )


def add_scaler(model):
    return make_pipeline(StandardScaler(), model)


def compare_predictions(x):
    return lambda actual, expected: (actual.predict(x[:COMPARED_ROW_COUNT]), expected.predict(x[:COMPARED_ROW_COUNT]))


def generate_input_cases(x, y, rng):
    yield make_sklearn_case("float64", "Ridge", fit, make_ridge(), x, y)
    yield make_sklearn_case(
        "float32", "Ridge", fit, make_ridge(), x.astype(np.float32), y, 1e-3, "The peer solves in float32"
    )
    yield make_sklearn_case("Fortran order", "Ridge", fit, make_ridge(), np.asfortranarray(x), y)
    yield make_sklearn_case("pandas", "Ridge", fit, make_ridge(), to_frame(x), y)
    yield make_sklearn_case("polars", "Ridge", fit, make_ridge(), pl.DataFrame(x), y)
    yield make_sklearn_case("Regressor", "Ridge", torchreg.Regressor().fit, make_ridge(), x, y)
    weight = rng.uniform(0.5, 2, len(y))
    yield Case(
        "weights",
        "Ridge",
        partial(fit, x, y, weight=weight),
        partial(make_ridge().fit, x, y, weight),
        compare_predictions(x),
    )
    incomplete_x = np.where(rng.random(x.shape) < 0.01, np.nan, x)
    for name, run_torchreg in (("missing numbers", fit), ("missing numbers, Regressor", torchreg.Regressor().fit)):
        peer, note = make_pipeline(SimpleImputer(), make_ridge()), "The peer fills in means, and torchreg predictions"
        run_peer = partial(peer.fit, incomplete_x, y)
        yield Case(
            name,
            "SimpleImputer + Ridge",
            partial(run_torchreg, incomplete_x, y),
            run_peer,
            compare_predictions(x),
            METHOD_RTOL,
            note,
        )
    run_torchreg, run_peer = partial(fit(x, y).predict, x), partial(make_ridge().fit(x, y).predict, x)
    yield Case("predict", "Ridge", run_torchreg, run_peer, lambda *both: both)


def generate_penalty_cases(x, y, rng):
    row_count, loose = len(y), (SOLVER_RTOL, "The peer's default tolerance")
    wide = make_regression(row_count // 25, 500)
    run_torchreg, peer = partial(fit, l2=0.1, standardize=False), linear_model.Ridge(0.1 * len(wide[1]))
    yield make_sklearn_case("ridge, 500 columns, 4% of the rows", "Ridge", run_torchreg, peer, *wide)
    peer = add_scaler(linear_model.SGDRegressor(penalty=None, random_state=0))
    yield make_sklearn_case(
        "SGD", "SGDRegressor", partial(fit, solver="sgd"), peer, x, y, METHOD_RTOL, "The peer stops short"
    )
    yield make_sklearn_case(
        "lasso", "Lasso", partial(fit, l1=0.05), add_scaler(linear_model.Lasso(0.025, precompute=True)), x, y, *loose
    )
    peer = add_scaler(linear_model.LassoCV(eps=1e-4))
    yield make_sklearn_case("l1 auto", "LassoCV", partial(fit, l1="auto"), peer, x, y, METHOD_RTOL, "Five other folds")
    peer = add_scaler(linear_model.RidgeCV(np.geomspace(1e-5, 1e3, 100) * row_count))
    yield make_sklearn_case(
        "l2 auto", "RidgeCV", partial(fit, l2="auto"), peer, x, y, METHOD_RTOL, "Five folds against leave-one-out"
    )
    column_count = max(100, row_count // 10)
    cells = sparse.random_array((row_count, column_count), density=10 / column_count, format="csr", rng=0)
    peer = make_pipeline(StandardScaler(with_mean=False), linear_model.Ridge(0.1 * row_count))
    target = y + cells @ rng.standard_normal(column_count)
    yield make_sklearn_case(
        "sparse ridge, Regressor", "Ridge", torchreg.Regressor(l2=0.1).fit, peer, cells, target, *loose
    )


def generate_term_cases(x, y, rng):
    def make_polynomial_model():
        return make_pipeline(PolynomialFeatures(3, include_bias=False), make_ridge())

    def make_one_hot_model(*names, is_sparse=True):
        one_hot = make_column_transformer(
            (OneHotEncoder(sparse_output=is_sparse), list(names)), remainder="passthrough"
        )
        return make_pipeline(one_hot, make_ridge(tol=1e-8))

    yield make_sklearn_case(
        "degree 3, 5 columns",
        "PolynomialFeatures + Ridge",
        partial(fit, degree=3),
        make_polynomial_model(),
        x[:, :5],
        y,
    )
    search, cubic = (
        GridSearchCV(make_polynomial_model(), {"polynomialfeatures__degree": range(1, 11)}),
        y + x[:, 0] ** 3,
    )
    run_torchreg, note = partial(fit, degree="auto"), "Five other folds, and the peer takes the best degree"
    yield make_sklearn_case(
        "degree auto, 1 column", "GridSearchCV", run_torchreg, search, x[:, :1], cubic, METHOD_RTOL, note
    )

    peer, iterative = "OneHotEncoder + Ridge", (SOLVER_RTOL, "The peer iterates to 1e-8")
    frame = to_frame(x).assign(city=_draw_levels(5, len(y), rng), street=_draw_levels(100, len(y), rng))
    yield make_sklearn_case("categories", peer, fit, make_one_hot_model("city", "street", is_sparse=False), frame, y)
    frame = to_frame(x).assign(shop=_draw_levels(len(y) // 10, len(y), rng))
    for name, run_torchreg in (
        ("a level for 10 rows", fit),
        ("a level for 10 rows, Regressor", torchreg.Regressor().fit),
    ):
        yield make_sklearn_case(name, peer, run_torchreg, make_one_hot_model("shop"), frame, y, *iterative)

    frame = to_frame(x).assign(y=y, city=_draw_levels(5, len(y), rng))
    run_torchreg = partial(fit, frame, formula=FORMULA, covariance="classical")
    yield Case(
        "formula", "statsmodels", run_torchreg, lambda: smf.ols(FORMULA, frame).fit(), compare_predictions(frame)
    )


def generate_inference_cases(x, y, rng):
    design, firm = sm.add_constant(x), rng.integers(len(y) // 10, size=len(y))

    def make_covariance_case(name, options, kind, **settings):
        def run_peer():
            fitted = sm.OLS(y, design).fit(cov_type=kind, cov_kwds=settings)
            return fitted.bse, fitted.pvalues

        def get_answers(actual, expected):
            return actual["std_error"], expected[0]

        return Case(name, "statsmodels", lambda: fit(x, y, **options).table(), run_peer, get_answers)

    yield make_covariance_case("robust errors", {"covariance": "robust"}, "HC3")
    yield make_covariance_case("clustered errors", {"cluster": firm, "covariance": "cluster"}, "cluster", groups=firm)
    yield make_covariance_case(
        "Newey-West errors", {"covariance": "hac", "lags": 5}, "HAC", maxlags=5, use_correction=True
    )


def generate_loss_cases(x, y, rng):
    design, compared_rows = sm.add_constant(x), slice(COMPARED_ROW_COUNT)
    yield Case(
        "quantile",
        "QuantReg",
        partial(fit, x, y, loss="quantile", quantile=0.9),
        lambda: sm.QuantReg(y, design).fit(0.9),
        lambda actual, expected: (actual.predict(x[compared_rows]), expected.predict(design[compared_rows])),
        SOLVER_RTOL,
        "The peer's default tolerance",
    )
    run_torchreg, note = partial(fit, loss="huber"), "The peer fits the threshold along with the coefficients"
    yield make_sklearn_case(
        "Huber", "HuberRegressor", run_torchreg, linear_model.HuberRegressor(), x, y, METHOD_RTOL, note
    )

    t = rng.uniform(1, 10, len(y))

    def make_curve_case(name, function, *truth):
        def get_answers(actual, expected):
            return actual.predict(t[compared_rows]), function(t[compared_rows], *expected[0])

        values = function(t, *truth) + rng.standard_normal(len(t))
        run_peer = partial(optimize.curve_fit, function, t, values, 0.8 * np.array(truth))
        note = "The peer is given a start near the truth"
        return Case(name, "curve_fit", partial(fit, t, values, curve=name), run_peer, get_answers, SOLVER_RTOL, note)

    yield make_curve_case("exponential", lambda t, m, k: m * k**t, 2, 1.3)
    yield make_curve_case("logarithmic", lambda t, b, c: b + c * np.log(t), 2, 3)
    yield make_curve_case("logistic", lambda t, top, k, middle: top * special.expit(k * (t - middle)), 20, 1, 5)


def generate_target_cases(x, y, rng):
    x, y = (part.astype(float) for part in make_embeddings(len(y), COLUMN_COUNT, TARGET_COUNT))
    yield make_sklearn_case(f"{TARGET_COUNT} targets", "Ridge", fit, make_ridge(), x, y)
    run_torchreg = torchreg.Regressor(l2=RIDGE_PENALTIES.tolist(), standardize=False).fit
    peer = linear_model.RidgeCV(RIDGE_PENALTIES * len(y), alpha_per_target=True)
    name, note = f"{TARGET_COUNT} targets, a penalty for each, Regressor", "Five folds against leave-one-out"
    yield make_sklearn_case(name, "RidgeCV", run_torchreg, peer, x, y, 2 * METHOD_RTOL, note)
    lists = pl.DataFrame({"x": x, "y": y})
    yield Case(
        "list columns",
        "Ridge",
        partial(fit, lists, "y"),
        lambda: make_ridge().fit(lists["x"].to_numpy(), lists["y"].to_numpy()),
        lambda actual, expected: (actual.coef, expected.coef_),
    )


def generate_command_cases(x, y, rng):
    def bind_script(source, *arguments):
        return lambda: json.loads(run_command(sys.executable, "-c", source, *arguments).output)

    def get_first_term(actual, expected):
        term = json.loads(actual.output)["inference"]["terms"]["x0"]
        return [term["estimate"], term["std_error"]], expected

    def get_mean_r2(actual, expected):
        return np.mean(json.loads(actual.output)["targets"]["train"]["r2"]), expected

    frame, peer = to_frame(x), "A statsmodels script"
    y = y + 3 * x[:, 0]  # the term that is compared
    with tempfile.TemporaryDirectory() as directory:
        plain, panel, lists = (Path(directory, f"{name}.parquet") for name in ("plain", "panel", "lists"))
        frame.assign(y=y).to_parquet(plain)
        run_peer = bind_script(STATSMODELS_SCRIPT, plain, f"y ~ {' + '.join(frame)}")
        run_torchreg = partial(run_train_command, plain, "--target", "y")
        yield Case("command, exact", peer, partial(run_torchreg, *EXACT_SOLVER_FLAGS), run_peer, get_first_term)
        note = "torchreg runs both solvers on 80% of the rows, refits on all, and writes its report"
        yield Case("command, defaults", peer, run_torchreg, run_peer, get_first_term, METHOD_RTOL, note)

        firm = rng.integers(len(y) // 10, size=len(y))
        frame.assign(y=y, city=_draw_levels(5, len(y), rng), firm=firm).to_parquet(panel)
        cluster_flags = ("--cluster", "firm", "--covariance", "cluster")
        run_torchreg = partial(run_train_command, panel, "--formula", FORMULA, *cluster_flags, *EXACT_SOLVER_FLAGS)
        run_peer = bind_script(STATSMODELS_SCRIPT, panel, FORMULA, "firm")
        yield Case("command, formula and clustered errors", peer, run_torchreg, run_peer, get_first_term)

        pl.DataFrame(dict(zip("xy", make_embeddings(len(y), COLUMN_COUNT, TARGET_COUNT), strict=True))).write_parquet(
            lists
        )
        run_torchreg = partial(
            run_train_command, lists, "--target", "y", "--l2", 0.1, "--no-standardize", *EXACT_SOLVER_FLAGS
        )
        name, note = f"command, list columns with {TARGET_COUNT} targets", "The peer solves in float32"
        yield Case(
            name, "A polars and Ridge script", run_torchreg, bind_script(LISTS_SCRIPT, lists), get_mean_r2, 1e-3, note
        )


def _draw_levels(level_count, row_count, rng):
    return np.array([f"level {number}" for number in range(level_count)])[rng.integers(level_count, size=row_count)]
