"""Correct digits on NIST's linear regression problems: `python -m benchmarks.accuracy DIRECTORY_OF_DAT_FILES`.

torchreg with `degree=` and `Polynomial.fit` center the column before taking powers. The others get the raw powers.
"""

import re
import sys
import warnings
from pathlib import Path

import numpy as np
import statsmodels.api as sm
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import StandardScaler

from benchmarks.measure import print_header, print_row
from benchmarks.torchreg_calls import fit

DEGREES = {"Norris": 1, "Pontius": 2, "NoInt1": 1, "NoInt2": 1, "Longley": 1, "Filip": 10}
DEGREES |= {f"Wampler{number}": 5 for number in range(1, 6)}


def format_correct_digits(actual, certified):
    """Return -log10 of the largest error, which is relative, or absolute where the certified value is 0."""
    if actual is None:
        return "n/a"
    error = abs(np.asarray(actual) - certified) / np.where(certified == 0, 1, abs(certified))
    return f"{np.clip(-np.log10(max(np.nan_to_num(error, nan=1).max(), 1e-15)), 0, None) + 0:.1f}"


def fit_numpy_polynomial(x, y, degree, intercept):
    """Return None unless there is one column and an intercept, which `Polynomial.fit` requires."""
    return np.polynomial.Polynomial.fit(x[:, 0], y, degree).convert().coef if intercept and x.shape[1] == 1 else None


def fit_scikit_learn(powers, y, intercept):
    scaler = StandardScaler(with_mean=intercept)
    model = LinearRegression(fit_intercept=intercept, tol=1e-16).fit(scaler.fit_transform(powers), y)
    slopes = model.coef_ / scaler.scale_
    return np.r_[[model.intercept_ - slopes @ scaler.mean_] * intercept, slopes]


def fit_statsmodels_qr(powers, y, intercept):
    return sm.OLS(y, sm.add_constant(powers) if intercept else powers).fit("qr").params


def main(directory):
    print_header(
        "Problem",
        "torchreg, `degree=`",
        "Its standard errors",
        "`Polynomial.fit`",
        "Raw powers: torchreg",
        "scikit-learn behind `StandardScaler`, `tol=1e-16`",
        "statsmodels, QR",
    )
    for name, degree in DEGREES.items():
        path, intercept = Path(directory, f"{name}.dat"), not name.startswith("NoInt")
        estimates, errors = np.array(re.findall(r"^ +B\d+ +(\S+) +(\S+)", path.read_text(), re.MULTILINE), float).T
        data = np.loadtxt(path, skiprows=60)
        x, y = data[:, 1:], data[:, 0]
        powers = np.hstack([x**power for power in range(1, degree + 1)])
        table = fit(x, y, degree=degree, intercept=intercept, covariance="classical").table()
        other_estimates = (
            fit_numpy_polynomial(x, y, degree, intercept),
            fit(powers, y, intercept=intercept).table()["estimate"],
            fit_scikit_learn(powers, y, intercept),
            fit_statsmodels_qr(powers, y, intercept),
        )
        torchreg_digits = (
            format_correct_digits(table["estimate"], estimates),
            format_correct_digits(table["std_error"], errors),
        )
        print_row(name, *torchreg_digits, *(format_correct_digits(actual, estimates) for actual in other_estimates))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1])
