"""`Result`, the public interface to a `FitResult`."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchreg.config.options import READER_OPTIONS, Options
from torchreg.config.validation import BOOLEAN, parse_option
from torchreg.errors import InputError, convert_flags_to_keywords, suggest_name, translate_error_flags
from torchreg.model.linear import LinearModel
from torchreg.model.params import Coefficients
from torchreg.persistence.result_json import serialize_result
from torchreg.pipeline.save import create_output_directory, save_run
from torchreg.report.text import format_notes
from torchreg.results.fit_result import FitResult
from torchreg.results.linear_layer import build_linear_layer, find_imprecise_input
from torchreg.results.prediction_stream import PredictionStream
from torchreg.results.predictor import Predictor
from torchreg.results.tables import build_coefficient_table, compute_covariance_matrix, compute_joint_test
from torchreg.runtime.devices import CPU, convert_gpu_memory_errors, get_data_device
from torchreg.runtime.global_state import limit_threads_after_fork
from torchreg.runtime.torch_state import isolate_methods

DEFAULT_OPTIONS = Options()
FLOAT32_RTOL = 1e-7  # a cast of the model to float32 changes no parameter by more


@isolate_methods
class Result:
    """A fitted model, with its scores and tests. `fit` and `load` return one.

    With several targets, `result[name]` is the result of that target alone.
    """

    def __init__(self, fit: FitResult, quiet: bool = False) -> None:
        self._original_fit = fit
        self._is_multi_target = fit.is_multi_target
        self._quiet = quiet
        self._original_params: Tensor | None = None  # copied on the first access to `model`, to detect changes

    @property
    def model(self) -> LinearModel:
        """The `nn.Module`. `predict` and the coefficients reflect any later change to its parameters."""
        if self._original_params is None:
            self._original_params = self._copy_params()
            self._original_fit.predictor.intervals.detach_from_model()
            self._original_fit.model.update_center_ratio()
        return self._original_fit.model

    @property
    def targets(self) -> list[str]:
        return list(self._original_fit.schema.target_names)

    @property
    def terms(self) -> list[str]:
        return list(self._original_fit.listed_terms.names)

    @property
    def coef(self) -> np.ndarray:
        """In the data's units and the order of `terms`: (targets, terms), or (terms,) for one target."""
        coef = self._compute_coefficients().coef
        return coef if self._is_multi_target else coef[0]

    @property
    def intercept(self) -> Any:
        """A number, or an array with one for each target."""
        return self._squeeze_targets(self._compute_coefficients().intercept)

    @property
    def coefficients(self) -> dict[str, Any]:
        """Each term's coefficient, or with several targets an array of them."""
        return dict(zip(self.terms, self.coef.T if self._is_multi_target else self.coef.tolist(), strict=True))

    @property
    def l1(self) -> Any:
        """The lasso penalty that was given or selected: a number, or an array with one for each target."""
        return self._squeeze_targets(self._original_fit.l1)

    @property
    def l2(self) -> Any:
        """The ridge penalty that was given or selected: a number, or an array with one for each target."""
        return self._squeeze_targets(self._original_fit.l2)

    @property
    def cv_scores(self) -> dict[str, Any] | None:
        """The cross-validated "mse" and "r2" of the selected model: numbers, or arrays with one for each target.

        None without a search on folds. A list of one penalty, such as `l2=[0.1]`, cross-validates that penalty.
        """
        scores = self._get_fit().cv_scores
        return scores and {name: self._squeeze_targets(values) for name, values in scores.items()}

    @property
    def notes(self) -> list[str]:
        """The warnings about this fit."""
        return list(self._get_fit().warnings)

    def to_dict(self) -> dict[str, Any]:
        """The same strict JSON as `--json` and `result.json`."""
        return serialize_result(self._get_fit())

    @translate_error_flags()
    def predict(
        self,
        data: Any,
        interval: float | None = None,
        interval_kind: str = "prediction",
        original_scale: bool = False,
        **reading: Any,
    ) -> Any:
        """One prediction for each row, and for each target if there are several.

        Args:
            data: Anything that `fit` takes. A tensor gives a tensor on its device, and all else a NumPy array.
            interval: A level such as 0.95. It adds a last axis of three: the prediction, lower and upper.
            interval_kind: "prediction" for a new row's target, or "mean" for the mean at its inputs.
            original_scale: Invert the transform of a formula's left side, such as log(y), in the interval too.
            **reading: The options for an ambiguous file, such as `decimal`.
        """
        original_scale = parse_option("original_scale", BOOLEAN, original_scale)
        predictor = self._get_fit().predictor
        request = predictor.parse_interval(interval, interval_kind)
        values = self._predict_rows(predictor, data, reading, interval=request, original_scale=original_scale)
        return self._convert_output(values if request else values[..., 0], data)

    @translate_error_flags()
    def residuals(self, data: Any, target: Any = None, **reading: Any) -> Any:
        """The target minus the prediction, for each row of `data`. Give `target` if `data` does not hold it.

        The result is (rows,) or (rows, targets), of the same type as in `predict`, and omits a file's final row of
        totals. With a formula, it is on the scale of the left side, such as log(y). `reading` is as in `predict`.
        """
        rows = data if target is None else (data, target)
        values = self._predict_rows(self._original_fit.predictor, rows, reading, as_residuals=True)
        return self._convert_output(values[..., 0], rows[0] if isinstance(rows, tuple) and rows else rows)

    @translate_error_flags()
    def encode(self, data: Any, **reading: Any) -> tuple[Tensor, ...]:
        """Return the arguments of `model`: (x,), or (x, codes) with categories. `data` and `reading`: see `predict`."""
        return self._original_fit.predictor.encode_inputs(data, _parse_reader_options(reading))

    def to_linear(self, dtype: torch.dtype | None = None) -> torch.nn.Linear:
        """A plain `nn.Linear` on the model's device, from the numbers that `encode` gives to (rows, targets).

        Raises InputError for a term that is not linear in numeric inputs, and if `dtype` is None and torch's default
        dtype is too coarse for an input with a large offset, such as a timestamp.
        """
        fit = self._get_fit()
        layer = build_linear_layer(fit, torch.get_default_dtype() if dtype is None else dtype)
        if layer.weight.dtype != torch.float64 and (name := find_imprecise_input(fit, layer)):
            message = (
                f"The input {name!r} has too large an offset for {layer.weight.dtype}, whose rounding distorts the "
                "predictions. Pass dtype=torch.float64, or center that input before the fit."
            )
            if dtype is None:
                raise InputError(message)
            if not self._quiet:
                sys.stderr.write(format_notes([message]))
        return layer

    def table(self) -> dict[str, list]:
        """The columns term, estimate, std_error, t, p, lower and upper, ready for pandas or polars.

        The estimates are the saved model's. If the standard errors belong to another fit, the other columns hold NaN.
        """
        return build_coefficient_table(self._get_fit())

    @translate_error_flags()
    def vcov(self) -> np.ndarray:
        """The covariance matrix of the unpenalized least-squares coefficients, in the order of their table."""
        return compute_covariance_matrix(self._get_fit())

    @translate_error_flags()
    def test(self, names: str | Sequence[str]) -> dict[str, Any]:
        """Return the joint Wald test that the terms or columns `names` are zero, with the keys f, df, p and terms."""
        test = compute_joint_test(self._get_fit(), [names] if isinstance(names, str) else list(names))
        return {"f": test.f, "df": list(test.df), "p": test.p, "terms": test.terms}

    def summary(self) -> str:
        """What `print` shows, with every term."""
        from torchreg.report.terminal import render_summary

        return render_summary(self._get_fit(), all_terms=True)

    def save(self, folder: str | os.PathLike[str], report: bool = True) -> Path:
        """Write and return the directory `folder` for `load`, replacing no file. `report` adds plots and HTML."""
        path = Path(folder).expanduser()
        create_output_directory(path, report)
        save_run(replace(self._get_fit(), run_directory=str(path)), path, report)
        self._original_fit = replace(self._original_fit, run_directory=str(path))
        return path

    def __getitem__(self, name: str | int) -> "Result":
        targets = self._original_fit.schema.target_names
        if not (name in targets or (isinstance(name, int | np.integer) and -len(targets) <= name < len(targets))):
            raise KeyError(f"There is no target {name!r}.{suggest_name(str(name), targets)}")
        if not self._is_multi_target:
            return self
        index = targets.index(name) if isinstance(name, str) else int(name) % len(targets)
        return Result(self._get_fit().select_target(index), self._quiet)

    __iter__ = None  # otherwise Python would iterate through `__getitem__`; loop over `targets` instead

    def __repr__(self) -> str:
        from torchreg.report.terminal import render_summary

        return render_summary(self._get_fit())

    def _repr_html_(self) -> str:
        from torchreg.report.page import render_page

        return render_page(self._get_fit(), {}, is_fragment=True)

    def _get_fit(self) -> FitResult:
        """The fit for the model's current parameters, which the user may have changed through `model`."""
        original = self._original_params
        if original is None or torch.allclose(self._copy_params(), original, rtol=FLOAT32_RTOL, atol=0):
            return self._original_fit
        return self._original_fit.drop_statistics()

    def _copy_params(self) -> Tensor:
        """Return the model's parameters as one flat float64 tensor on the CPU."""
        return self._original_fit.model.params.flatten().detach().to(CPU, torch.float64, copy=True)

    def _compute_coefficients(self) -> Coefficients:
        fit = self._original_fit
        return fit.listed_terms.select_coefficients(fit.model.compute_coefficients())

    def _squeeze_targets(self, values: np.ndarray) -> Any:
        """A copy of `values`, which has one entry for each target, or a float for a single target."""
        return values.copy() if self._is_multi_target else float(values[0])

    def _predict_rows(self, predictor: Predictor, data: Any, reading: dict[str, Any], **request: Any) -> Tensor:
        """Return (rows, targets, 1 or 3) from `PredictionStream(..., **request)`. `reading` holds reader options."""
        with limit_threads_after_fork(), convert_gpu_memory_errors():
            if (device := get_data_device(data)) != CPU:
                predictor = predictor.copy_to_device(device)
            stream = PredictionStream(predictor, data, _parse_reader_options(reading), **request)
            batches = [values for _, values in stream]
            if stream.warnings and not self._quiet:
                sys.stderr.write(format_notes(map(convert_flags_to_keywords, stream.warnings)))
            if not batches:
                return torch.empty((0, len(self.targets), 3), dtype=torch.float64)
            return batches[0] if len(batches) == 1 else torch.cat(batches)

    def _convert_output(self, values: Tensor, data: Any) -> Any:
        """Drop the target axis (axis 1) for a single target. Return a tensor if `data` is one, else an array."""
        values = values if self._is_multi_target else values[:, 0]
        if getattr(data, "ndim", 0) == 3:  # (sequences, tokens, width) inputs keep their two leading axes
            values = values.reshape(*data.shape[:2], *values.shape[1:])
        return values.to(data.device) if isinstance(data, Tensor) else values.numpy(force=True)


def _parse_reader_options(keywords: dict[str, Any]) -> Options:
    if unknown_names := set(keywords) - {*READER_OPTIONS, "na_values"}:
        raise InputError(
            f"Prediction has no option {unknown_names.pop()!r}. It takes {', '.join(READER_OPTIONS)} and na_values."
        )
    return Options.parse(keywords) if keywords else DEFAULT_OPTIONS
