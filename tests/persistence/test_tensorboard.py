"""The events that TensorBoard reads from a run directory."""

import errno
import os
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import fit, make_linear_data, standardize_columns
from lightning import Callback
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import backend_context, metadata
from tensorboard.summary.writer.record_writer import RecordWriter

import torchreg
from torchreg.persistence.tensorboard import TensorBoardWriter

X, Y = make_linear_data()
RUN_DIRECTORY = Path("logs/data/version_0")
SAVED_SCORE_NAMES = ("holdout_mse", "holdout_r2", "train_mse", "train_r2")


def fit_with_logging(**options):
    return fit(X, Y, **{"log_dir": "logs", "report": False, "validation": 0.2, **options})


def load_events(directory=RUN_DIRECTORY):
    return EventAccumulator(str(directory), {"scalars": 0, "histograms": 0}).Reload()


def read_scalars(tag, directory=RUN_DIRECTORY):
    return [point.value for point in load_events(directory).Scalars(tag)]


def read_hparams(directory):
    content = load_events(directory).PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    return {key: getattr(value, value.WhichOneof("kind")) for key, value in values.items()}


def read_initial_columns():
    """The names of the hyperparameters and the metrics that the HParams tab opens on: the server's first five."""
    multiplexer = EventMultiplexer().AddRunsFromDirectory("logs").Reload()
    context = backend_context.Context(TBContext(data_provider=MultiplexerDataProvider(multiplexer, "logs")))
    request = RequestContext()
    experiment = context.experiment_from_metadata(request, "", True, context.hparams_metadata(request, ""), None)
    return [info.name for info in experiment.hparam_infos[:5]], [info.name.tag for info in experiment.metric_infos[:5]]


def test_sweep_over_presets_has_named_runs_and_opens_on_the_differing_options():
    presets = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
    curved_y = Y + X[:, 0] ** 2
    for preset in presets:
        torchreg.fit(X[:, :2], curved_y, config=preset, epochs=1, log_dir="logs", report=False, quiet=True)
    assert {path.name for path in Path("logs").iterdir()} == {f"data-{preset.stem}" for preset in presets}
    hparam_names, metric_tags = read_initial_columns()
    assert hparam_names == ["degree", "l1", "l2", "lr", "schedule"]
    assert metric_tags == [f"Saved/{name}" for name in SAVED_SCORE_NAMES] + ["Saved/wall_seconds"]
    run_directory = "logs/data-cosine/version_0"
    assert read_hparams(run_directory)["lr"] == pytest.approx(read_scalars("lr", run_directory)[0])


def test_hparams_open_on_any_option_that_differs():
    fit_with_logging(name="first")
    fit_with_logging(name="second", standardize=False, seed=1)
    assert read_initial_columns()[0][:3] == ["setting/seed", "setting/standardize", "degree"]


@pytest.mark.parametrize("has_refit", [False, True])
def test_hparams_show_the_scores_of_the_saved_model_where_sgd_stopped_early(has_refit):
    options = {"solver": "both", "epochs": 1, "schedule": "constant", "lr": 1e-3, "split": "ordered"}
    fit_with_logging(refit=has_refit, **options)
    design = np.column_stack([np.ones(len(X)), X])

    def compute_scores(fitted_rows, scored_rows):
        coef = np.linalg.lstsq(design[fitted_rows], Y[fitted_rows])[0]
        mse = np.mean((Y - design @ coef)[scored_rows] ** 2)
        return [mse, 1 - mse / Y[scored_rows].var()]

    train_rows = slice(None if has_refit else 240)
    expected = compute_scores(slice(240), slice(240, None)) + compute_scores(train_rows, train_rows)
    assert [read_scalars(f"Saved/{name}")[-1] for name in SAVED_SCORE_NAMES] == pytest.approx(expected)
    assert read_scalars("val/r2")[-1] < 0.5 < expected[1]


def test_scalars_match_the_history_and_end_at_the_optimum():
    result = fit_with_logging(solver="both", validation=0, tol=1e-10)
    sgd, exact = result.to_dict()["solutions"].values()
    assert read_scalars("train/loss") == pytest.approx([epoch["train/loss"] for epoch in sgd["history"]])
    assert read_scalars("lr") == pytest.approx(sgd["rates"]["lr"])
    assert read_scalars("train/loss", RUN_DIRECTORY / "exact") == pytest.approx([exact["objective"]] * 2)
    weights = np.linalg.lstsq(standardize_columns(X)[0], Y - Y.mean())[0]
    assert [read_scalars(f"weights/x{column}")[-1] for column in range(5)] == pytest.approx(weights, abs=1e-4)
    histogram = load_events().Histograms("weights")[-1].histogram_value
    assert (sum(histogram.bucket), histogram.sum) == pytest.approx((5, weights.sum()), abs=1e-3)


def test_scalars_are_readable_during_training():
    snapshots = []

    class ScalarReader(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch:
                snapshots.append(read_scalars("train/loss"))

    history = fit_with_logging(solver="sgd", callbacks=[ScalarReader()]).to_dict()["solutions"]["sgd"]["history"]
    assert snapshots[0] == pytest.approx([history[0]["train/loss"]])
    assert len(snapshots[-1]) == len(history) - 1


def test_hparams_hold_resolved_options_with_consistent_types():
    search_result = fit_with_logging(l1="auto", degree="auto", folds=2)
    sgd_result = fit_with_logging(solver="sgd", l2=0.5, lr=0.5)
    with pytest.raises(torchreg.TrainingError, match="diverged"):
        fit_with_logging(solver="sgd", lr=3, schedule="constant", batch_size="full")
    first, second, failed = (read_hparams(f"logs/data/version_{version}") for version in range(3))
    value_types = [{key: type(value) for key, value in run.items()} for run in (first, second, failed)]
    assert value_types[0] == value_types[1] == value_types[2]
    assert (first["l1"], first["degree"], first["lr"], first["schedule"]) == (search_result.l1, 1, 0, "auto")
    assert read_scalars("val/r2") == pytest.approx([search_result.to_dict()["solutions"]["exact"]["validation"]["r2"]])
    record = sgd_result.to_dict()
    sgd = record["solutions"]["sgd"]
    assert [second[key] for key in ("l2", "lr", "setting/batch_size")] == [0.5, 0.5, sgd["batch_size"]]
    solver_seconds = sgd["seconds"] + record["solutions"]["refit"]["seconds"]
    wall_seconds = read_scalars("Saved/wall_seconds", "logs/data/version_1")
    assert wall_seconds == pytest.approx([record["shared_seconds"] + solver_seconds])
    assert failed["lr"] == 3


def test_many_targets_log_mean_and_standard_deviation_of_r2(solver):
    y = Y[:, None] + np.random.default_rng(1).normal(size=(300, 4)) * [0, 1, 2, 4]
    result = fit(X[:200], y[:200], validation=(X[200:], y[200:]), solver=solver, log_dir="logs", report=False)
    r2 = 1 - ((y[200:] - result.predict(X[200:])) ** 2).mean(0) / y[200:].var(0)
    assert (read_scalars("val/r2")[-1], read_scalars("val/r2_std")[-1]) == pytest.approx(
        (r2.mean(), r2.std()), rel=1e-4
    )
    histogram = load_events().Histograms("val/r2_of_targets")[-1].histogram_value
    assert (histogram.min, histogram.max) == pytest.approx((r2.min(), r2.max()))


@pytest.mark.parametrize(
    "coef", [[np.nan, np.nan], [np.inf, -1e300, np.nan], [1e17, 1e17], [1.0, 1 + 2e-16], [0.0], [5e-324, 0.0]]
)
def test_histogram_accepts_extreme_coefficients(coef):
    writer = TensorBoardWriter(Path(), {})
    writer.add_coefficients(np.array([[1.0]]), [], 0)
    writer.add_coefficients(np.array([coef]), [], 1)
    writer.close(None)
    counts = [sum(event.histogram_value.bucket) for event in load_events(".").Histograms("weights")]
    assert sum(counts[1:]) == np.count_nonzero(~np.isnan(coef))


@pytest.mark.parametrize("max_write_count", [0, 20])
def test_full_disk_prints_one_error_line(cli, monkeypatch, max_write_count):
    writes = []
    threads = set()
    write = RecordWriter.write

    def write_until_disk_full(writer, data):
        threads.add(threading.current_thread())
        writes.append(data)
        if len(writes) > max_write_count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(writer, data)

    monkeypatch.setattr(RecordWriter, "write", write_until_disk_full)
    completed = cli("train", "--quiet", "--no-report")
    assert (completed.status, completed.out, completed.err.count("\n")) == (1, "", 1)
    assert "TensorBoard's events" in completed.err
    assert "Make room" in completed.err
    assert threads == {threading.current_thread()}
