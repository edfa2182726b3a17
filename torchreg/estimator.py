"""`fit` as a scikit-learn estimator."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchreg.api import parse_arguments, run_job
from torchreg.errors import InputError, ResourceLimitError, translate_error_flags
from torchreg.io.readers.matrix import to_host_array
from torchreg.pipeline.from_moments import fit_running_sums, parse_moment_options
from torchreg.pipeline.running_sums import RunningSums
from torchreg.pipeline.steps import Job
from torchreg.result import Result

try:
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.utils import check_consistent_length, column_or_1d
    from sklearn.utils.validation import _check_sample_weight, check_array, check_is_fitted, validate_data
except ModuleNotFoundError as error:
    raise ImportError("torchreg.Regressor needs scikit-learn. Install it, or use torchreg.fit.") from error

NUMERIC_DTYPE_PREFIXES = ("int", "uint", "float", "bool", "double", "sparse")  # of a pandas or polars column
SOLUTION_ATTRIBUTES = ("result_", "coef_", "intercept_", "l1_", "l2_")


@dataclass(repr=False, eq=False, kw_only=True)
class Regressor(RegressorMixin, BaseEstimator):
    """Takes the options of `torchreg.fit` that describe a model, and holds no rows out.

    Without a `solver`, it uses the exact one, or SGD if that exceeds a memory or size limit. Data frames may hold
    text and dates, and `y` several targets. `help(torchreg.fit)` describes each parameter. Standard errors are
    computed where rows x terms² is under 1e9, or `covariance` is given.

    Attributes:
        coef_: A value for each name in `result_.terms`, in a row for each target if there are several.
        intercept_: A number, or one for each target.
        l1_, l2_: The penalties that were used: a number, or one for each target.
        result_: The whole `Result`.
    """

    formula: str | None = None
    l1: Any = 0.0
    l2: Any = 0.0
    degree: int | str = 1
    interaction_only: bool = False
    curve: str = "linear"
    ceiling: float | None = None
    intercept: bool = True
    standardize: bool = True
    loss: str = "mse"
    quantile: float | None = None
    huber_threshold: float | None = None
    categorical: Any = None
    missing: str = "auto"
    unpenalized: Any = None
    positive: Any = False
    folds: int = 5
    rule: str = "auto"
    split: str = "random"
    time: str | None = None
    covariance: str = "auto"
    lags: int | None = None
    solver: str | None = None
    schedule: str = "auto"
    lr: float | None = None
    batch_size: int | str | None = None
    epochs: int | None = None
    tol: float | None = None
    precondition: bool = True
    seed: int = 0
    accelerator: str = "auto"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "Regressor":
        X = self._validate_inputs(X, reset=True)
        values, names = _validate_targets(y)
        weight = None if sample_weight is None else _check_sample_weight(sample_weight, values)
        options = {**self.get_params(), "weight": weight, "validation": 0, "quiet": True}
        # A frame of several targets is passed as it is, so that the targets keep their names.
        target = y if names else values
        try:
            result = _run_fit(X, target, options | {"solver": self.solver or "exact"})
        except ResourceLimitError:
            if self.solver:
                raise
            result = _run_fit(X, target, options | {"solver": "sgd"})
        self.__dict__.pop("_sums", None)
        self._has_column_target = values.shape[1:] == (1,)  # scikit-learn keeps the target axis of a (rows, 1) y
        self._store_result(result)
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> "Regressor":
        """Add finite, numeric rows to those of earlier calls. The model is solved when it is next used.

        Only moments are kept, so this takes the options of `RegressionAccumulator`. A refused batch changes nothing.
        """
        options = parse_moment_options(self.get_params())
        if not all(str(dtype).lower().startswith(NUMERIC_DTYPE_PREFIXES) for dtype in getattr(X, "dtypes", ())):
            raise InputError("partial_fit takes only numeric columns. Encode categories and dates, or use fit.")
        x = check_array(to_host_array(X), accept_sparse="csr", input_name="X")
        values, names = _validate_targets(y)
        weight = (
            None if sample_weight is None else column_or_1d(check_array(to_host_array(sample_weight), ensure_2d=False))
        )
        if "n_features_in_" in vars(self):
            validate_data(self, X, reset=False, skip_check_array=True)
        has_sums = "_sums" in vars(self)
        if has_sums and names and self._target_names and names != self._target_names:
            raise InputError(f"y has the columns {names}, and earlier batches had {self._target_names}.")
        if weight is not None:  # as in `fit`, a row of weight 0 is dropped before the folds are assigned
            check_consistent_length(x, values, weight)
            x, values, weight = (array[np.flatnonzero(weight)] for array in (x, values, weight))
        sums = self._sums if has_sums else RunningSums()
        sums.update(x.toarray() if hasattr(x, "toarray") else x, values, weight, options)
        if not has_sums:
            if "result_" in vars(self):
                warnings.warn("fit keeps no moments, so partial_fit starts again without its rows.", stacklevel=2)
            validate_data(self, X, reset=True, skip_check_array=True)
            self._sums: RunningSums = sums
            self._target_names: list[str] = names
            self._has_column_target = values.shape[1:] == (1,)
        self._moment_options = options
        for name in SOLUTION_ATTRIBUTES:
            self.__dict__.pop(name, None)
        return self

    def __getattr__(self, name: str) -> Any:
        """Solve on the first access to one of `SOLUTION_ATTRIBUTES` after `partial_fit`."""
        if name in SOLUTION_ATTRIBUTES and "_sums" in vars(self):
            input_names = list(getattr(self, "feature_names_in_", ()))
            fit = fit_running_sums(self._sums, self._moment_options, input_names, self._target_names)
            self._store_result(Result(fit, quiet=True))
        return object.__getattribute__(self, name)

    def _store_result(self, result: Result) -> None:
        self.result_ = result
        self.coef_ = result.coef
        self.intercept_ = result.intercept
        self.l1_ = result.l1
        self.l2_ = result.l2
        if self._has_column_target:
            self.coef_ = self.coef_[None]
            self.intercept_ = np.array([self.intercept_])

    def predict(self, X: Any) -> np.ndarray:
        """A prediction for each row, and for each target if `y` had several."""
        check_is_fitted(self)
        prediction = self.result_.predict(self._validate_inputs(X, reset=False))
        return prediction[:, None] if self._has_column_target else prediction

    def _validate_inputs(self, X: Any, reset: bool) -> Any:
        """Validate `X`, and return an array, CSR matrix or frame with names. `reset` records its columns for `fit`."""
        if hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns):
            validate_data(self, X, reset=reset, skip_check_array=True)
            return X if hasattr(self, "feature_names_in_") else np.asarray(X)
        checks = {"accept_sparse": "csr", "ensure_all_finite": False, "ensure_min_samples": 2 if reset else 1}
        return validate_data(self, to_host_array(X), reset=reset, **checks)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags


@translate_error_flags()
def _run_fit(X: Any, target: Any, options: dict[str, Any]) -> Result:
    """Run `torchreg.fit`, but skip standard errors that are expensive and not requested."""
    return run_job(Job(*parse_arguments(X, target, options), uses_keywords=True, is_inference_optional=True))


def _validate_targets(y: Any) -> tuple[np.ndarray, list[str]]:
    """Return `y` as an array, and its column names if it has several."""
    if y is None:
        raise ValueError("Regressor requires y to be passed, but the target y is None.")
    names = list(getattr(y, "columns", ()))
    has_names = len(names) > 1 and all(isinstance(name, str) for name in names)
    values = check_array(to_host_array(y), ensure_2d=False, dtype=(np.float64, np.float32), input_name="y")
    return values, names if has_names else []
