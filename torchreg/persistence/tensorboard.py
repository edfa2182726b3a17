"""Write TensorBoard events: scalars, histograms, the report's images and the HParams row."""

import io
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter
from torch.utils.tensorboard.summary import hparams

from torchreg.errors import TrainingError, escape_control_characters, make_write_error
from torchreg.results.fit_result import FitResult, get_common_value
from torchreg.results.metrics import SolverMetrics, average_scores

# The HParams tab opens on the first five hyperparameters that differ between runs, and the first five scalar tags,
# both in ASCII order. These prefixes sort the saved model's scores first, and `PRIMARY_HPARAMS` before other options.
SAVED_PREFIX = "Saved/"
SECONDARY_PREFIX = "setting/"
PRIMARY_HPARAMS = ("degree", "l1", "l2", "lr", "schedule")
# The HParams columns that hold a number in every run, so that they sort. 0 means that the option does not apply.
NUMERIC_HPARAMS = (
    *("l1", "l2", "degree", "epochs", "lr", "batch_size", "tol", "patience", "validation", "seed"),
    *("folds", "quantile", "huber_threshold", "ceiling", "lags", "header_row", "devices", "num_nodes"),
)
OUTPUT_OPTIONS = ("log_dir", "name", "resume", "report", "json", "quiet")  # no columns: they do not affect the fit
FINAL_SCORE_TAGS = ("val/r2", "val/mse", "train/loss", "train/mse")
HISTOGRAM_BIN_COUNT = 30
MAX_HISTOGRAM_VALUE_COUNT = 100_000
FLOAT32_MAX = float(np.finfo(np.float32).max)  # events store float32


class TensorBoardWriter:
    def __init__(self, directory: Path, options: dict[str, Any]) -> None:
        self._directory = directory
        self._options = options
        self._has_hparams = False
        with self._translate_errors():
            self._writer = _SynchronousSummaryWriter(str(directory))

    def add_scalars(self, metrics: dict[str, Any], step: int) -> None:
        """Log `metrics`, which are numbers by tag. None is skipped."""
        with self._write_and_flush() as writer:
            _add_scalars(writer, metrics, step)

    def add_coefficients(self, coef: np.ndarray, names: Sequence[str], step: int) -> None:
        """Log the standardized `coef` as a histogram. The first `len(names)` of them also get a curve each."""
        with self._write_and_flush() as writer:
            _add_histogram(writer, "weights", coef, step)
            curves = zip(names, coef.flat, strict=False)
            _add_scalars(writer, {f"weights/{escape_control_characters(name)}": value for name, value in curves}, step)

    def add_result(self, fit: FitResult, figures: dict[str, bytes]) -> None:
        """Log the HParams row, the final scores and `figures`, which are PNG images by title."""
        sgd = fit.metrics["sgd"].sgd if "sgd" in fit.metrics else None
        history = sgd.history if sgd else []
        last_step = int(history[-1]["step"]) if history else 0
        learning_rate = self._options["lr"] or (history[0]["lr"] if history else None)
        with self._write_and_flush() as writer:
            self._add_hparams(self._options | _get_resolved_options(fit) | {"lr": learning_rate})
            _add_scalars(writer, _get_saved_scores(fit), 0)
            if not history:
                _add_scalars(writer, _get_final_scores(fit, "exact" if "exact" in fit.metrics else "sgd"), 0)
            elif "exact" in fit.metrics:
                # A separate run with the same tags, which TensorBoard draws as a horizontal line in the same charts.
                with closing(_SynchronousSummaryWriter(str(self._directory / "exact"))) as exact_writer:
                    for step in (0, last_step):
                        _add_scalars(exact_writer, _get_final_scores(fit, "exact"), step)
            if fit.is_multi_target:
                _add_histogram(writer, "val/r2_of_targets", _get_validation_r2(fit.saved_metrics), last_step)
            for title, png in figures.items():
                writer.add_image(f"report/{title}", _decode_png(png), last_step, dataformats="HWC")

    def close(self, error: BaseException | None) -> None:
        """`error` is what ended the run early, if anything did. A failed write does not replace it."""
        suppressed_types = [TrainingError] if error else []
        with suppress(*suppressed_types), self._translate_errors(), closing(self._writer):
            # A failed run gets its HParams row here. An interrupted one gets it when it is resumed.
            if isinstance(error, Exception) and not self._has_hparams:
                self._add_hparams(self._options)

    def _add_hparams(self, values: dict[str, Any]) -> None:
        """Log `values` by option name.

        The experiment summary is omitted. TensorBoard would take the columns from one arbitrary run's summary, and
        finds those that differ between runs only if there is none.
        """
        numbers = {key: value if isinstance(value := values.get(key), int | float) else 0 for key in NUMERIC_HPARAMS}
        strings = {key: _format_option(value) for key, value in values.items() if key not in OUTPUT_OPTIONS}
        columns = {
            key if key in PRIMARY_HPARAMS else SECONDARY_PREFIX + key: value
            for key, value in (strings | numbers).items()
        }
        _, session_start, session_end = hparams(columns, {})
        for summary in (session_start, session_end):
            self._writer.file_writer.add_summary(summary)
        self._has_hparams = True

    @contextmanager
    def _write_and_flush(self) -> Iterator[SummaryWriter]:
        """Flush on exit, so that the events are visible at once and survive SIGKILL."""
        with self._translate_errors():
            yield self._writer
            self._writer.flush()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise make_write_error(f"TensorBoard's events in {self._directory}", error) from None


class _SynchronousFileWriter(FileWriter):
    """Writes in the caller's thread. TensorBoard's background thread would print a traceback on a full disk."""

    def __init__(self, directory: str) -> None:
        Path(directory).mkdir(exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self.event_writer: Any = RecordWriter(Path(directory, name).open("ab"))  # noqa: SIM115
        self.add_event(Event(file_version="brain.Event:2"))

    def add_event(self, event: Any, step: int | None = None, walltime: float | None = None) -> None:
        event.wall_time = walltime or time.time()
        event.step = step or 0
        self.event_writer.write(event.SerializeToString())


class _SynchronousSummaryWriter(SummaryWriter):
    file_writer: Any

    def _get_file_writer(self) -> FileWriter:
        if self.file_writer is None:
            self.file_writer = _SynchronousFileWriter(self.log_dir)
        return self.file_writer

    def flush(self) -> None:
        self.file_writer.flush()

    def close(self) -> None:
        self.file_writer.close()


def _add_scalars(writer: SummaryWriter, metrics: dict[str, Any], step: int) -> None:
    for tag, value in metrics.items():
        if value is not None:
            writer.add_scalar(tag, min(max(value, -FLOAT32_MAX), FLOAT32_MAX), step)


def _add_histogram(writer: SummaryWriter, tag: str, values: np.ndarray, step: int) -> None:
    """Sets the bin edges explicitly, because NumPy's automatic ones fail for huge or identical `values`."""
    if values.size > MAX_HISTOGRAM_VALUE_COUNT:
        values = values.flat[np.random.default_rng(0).integers(values.size, size=MAX_HISTOGRAM_VALUE_COUNT)]
    if len(values := values[~np.isnan(values)].clip(-FLOAT32_MAX, FLOAT32_MAX)):
        margin = 1e-6 * np.abs(values).max() or 1.0
        edges: Any = np.linspace(values.min() - margin, values.max() + margin, HISTOGRAM_BIN_COUNT + 1)
        writer.add_histogram(tag, values, step, bins=edges)


def _decode_png(png: bytes) -> np.ndarray:
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))


def _get_final_scores(fit: FitResult, solver: str) -> dict[str, float]:
    """The finite `FINAL_SCORE_TAGS` of `solver`. Several targets also get "val/r2_std"."""
    metrics = fit.metrics[solver]
    scores = {f"val/{name}": value for name, value in average_scores(metrics.validation or {}).items()}
    scores |= {"train/loss": metrics.objective.mean(), "train/mse": average_scores(metrics.train)["mse"]}
    scores = {tag: scores[tag] for tag in FINAL_SCORE_TAGS if tag in scores and np.isfinite(scores[tag])}
    if fit.is_multi_target and len(r2 := _get_validation_r2(metrics)):
        scores["val/r2_std"] = float(r2.std())
    return scores


def _get_saved_scores(fit: FitResult) -> dict[str, float]:
    """The saved model's finite scores, and the run's time. A refit has the validation scores of the fit it replaced.

    Validation scores are named "holdout", which sorts before "train".
    """
    train, validation = average_scores(fit.saved_metrics.train), average_scores(fit.saved_metrics.validation or {})
    scores = {f"holdout_{name}": value for name, value in validation.items()}
    scores |= {f"train_{name}": value for name, value in train.items()}
    scores["wall_seconds"] = (fit.shared_seconds or 0) + sum(metrics.seconds for metrics in fit.metrics.values())
    return {SAVED_PREFIX + name: value for name, value in scores.items() if np.isfinite(value)}


def _get_validation_r2(metrics: SolverMetrics) -> np.ndarray:
    """The finite values among the targets' validation R²."""
    r2 = metrics.validation["r2"] if metrics.validation else np.empty(0)
    return r2[np.isfinite(r2)]


def _get_resolved_options(fit: FitResult) -> dict[str, Any]:
    """The values that the run chose for options left at "auto" or None. Several targets give their median penalty."""
    sgd = fit.metrics["sgd"].sgd if "sgd" in fit.metrics else None
    options = {
        "curve": fit.model.curve,
        "degree": fit.model.terms.degree,
        "l1": float(np.median(fit.l1)),
        "l2": float(np.median(fit.l2)),
        "batch_size": sgd.batch_size if sgd else None,
        "huber_threshold": get_common_value(fit.huber_threshold),
    }
    if fit.inference:
        options |= {"covariance": fit.inference.statistics.covariance, "lags": fit.inference.statistics.lags}
    return options


def _format_option(value: Any) -> str:
    if value is None:
        return ""
    return escape_control_characters(" ".join(value) if isinstance(value, list) else str(value))
