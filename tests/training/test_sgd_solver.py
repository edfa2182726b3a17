import numpy as np
import pytest
from helpers import fit, get_saved_solution, join_notes, make_linear_data
from lightning import Callback
from pytest import approx

from torchreg import TrainingError
from torchreg.config.validation import SCHEDULES


def measure_true_gap(x, y, **options):
    """Return SGD's relative gap and both solutions. SGD runs separately, so only its certificate can stop it."""
    sgd = get_saved_solution(fit(x, y, solver="sgd", **options))
    options = {key: value for key, value in options.items() if key not in ("schedule", "batch_size", "tol")}
    exact = get_saved_solution(fit(x, y, **options))
    assert sgd["converged"]
    return sgd["objective"] / exact["objective"] - 1, sgd, exact


@pytest.mark.parametrize("l1", [0, 0.2])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_converges_without_tuning(schedule, l1):
    gap, sgd, exact = measure_true_gap(*make_linear_data(correlation=0.9), schedule=schedule, l1=l1, tol=1e-8)
    assert gap < 1e-8
    assert [value == 0 for value in sgd["coefficients"].values()] == [v == 0 for v in exact["coefficients"].values()]


def make_hard_data(kind, row_count):
    x, y = make_linear_data(row_count, 30, correlation=0.999 if kind == "correlated" else 0.3)
    rng = np.random.default_rng(1)
    match kind:
        case "heavy-tailed":
            x = rng.standard_cauchy(x.shape) + rng.lognormal(0, 3, (row_count, 1))
            y = x @ rng.standard_normal(30) + rng.standard_t(2, row_count)
        case "sorted":
            x, y = x[y.argsort()], np.sort(y)
        case "rare":
            x[:, :10] = rng.random((row_count, 10)) < 3 / row_count
            y = y + 300 * x[:, :10].sum(1)
        case "hidden":  # two columns differ in only two rows, which a uniform sample misses
            x[:, 1] = x[:, 0]
            x[:2, 1] += x[:, 0].std() / 100
            y[:2] += 500
        case "offset":
            x, y = x + 1e7, 1e-6 * y + 1e3
    return x, y


@pytest.mark.parametrize("row_count", [400, 25_000])
@pytest.mark.parametrize("kind", ["correlated", "heavy-tailed", "sorted", "rare", "hidden", "offset"])
def test_converges_on_hard_data(monkeypatch, kind, row_count):
    """With these limits, 25,000 rows are sampled and stop at the tolerance, as 100,000 do by default."""
    monkeypatch.setattr("torchreg.training.preconditioner.SAMPLE_ROWS", 2**12)
    monkeypatch.setattr("torchreg.training.convergence.SMALL_PROBLEM_ELEMENTS", 500_000)
    gap, sgd, exact = measure_true_gap(*make_hard_data(kind, row_count))
    assert gap < 1e-4
    assert sgd["epochs"] < 40
    if row_count < 1000:
        assert sgd["coefficients"] == approx(exact["coefficients"], rel=1e-4)


def test_finds_the_lasso_support_on_large_data():
    gap, sgd, exact = measure_true_gap(*make_linear_data(100_000, 30), l1=0.05)
    zeros = [name for name, value in exact["coefficients"].items() if value == 0]
    assert gap < 1e-4
    assert 0 < len(zeros) < 30
    assert [name for name, value in sgd["coefficients"].items() if value == 0] == zeros


def test_converges_on_a_sorted_file_on_disk(small_blocks):
    x, y = make_hard_data("sorted", 2000)
    np.save("sorted.npy", np.c_[y, x])
    assert measure_true_gap("sorted.npy", "x0", tol=1e-7)[0] < 1e-7


def test_early_stopping_restores_the_best_weights():
    x, y = make_linear_data(row_count=60, column_count=40, noise=6)
    result = fit(x, y, solver="sgd", validation=0.3, patience=3, precondition=False, schedule="constant")
    solution = get_saved_solution(result)
    losses = [epoch["val/mse"] for epoch in solution["history"]]
    assert (solution["stopped_by"], solution["epochs"]) == ("patience", np.argmin(losses) + 4)
    assert solution["validation"]["mse"] == approx(min(losses))


def test_nonconvergence_falls_back_or_raises(monkeypatch):
    monkeypatch.setattr("torchreg.training.sgd_solver.DEFAULT_EPOCHS", 3)
    slow_options = {"schedule": "constant", "lr": 1e-4}
    result = fit(*make_linear_data(), solver="both", **slow_options)
    assert result.to_dict()["model"] == "exact"
    assert "did not converge" in join_notes(result)
    assert not get_saved_solution(fit(*make_linear_data(), solver="sgd", epochs=3, **slow_options))["converged"]
    with pytest.raises(TrainingError, match="did not converge"):
        fit(*make_linear_data(), solver="sgd", **slow_options)


def test_seed_determines_the_result():
    first, repeated, other = (fit(*make_linear_data(), solver="sgd", validation=0.2, seed=seed) for seed in (1, 1, 2))
    assert first.coefficients == repeated.coefficients != other.coefficients


def test_solver_both_saves_the_lower_objective_unless_sgd_stops_early():
    x, y = make_linear_data(row_count=60, column_count=30, noise=4)
    loose_record = fit(x, y, solver="both", schedule="constant", tol=0.1).to_dict()
    sgd, exact = (loose_record["solutions"][name] for name in ("sgd", "exact"))
    assert (loose_record["model"], sgd["converged"]) == ("exact", True)
    assert sgd["gap"] == approx(sgd["objective"] / exact["objective"] - 1)
    early_stopped = fit(x, y, solver="both", validation=0.3, patience=2, precondition=False, schedule="constant")
    assert early_stopped.to_dict()["model"] == "sgd"
    assert early_stopped.coefficients == early_stopped.to_dict()["solutions"]["sgd"]["coefficients"]


def test_divergence_raises_only_with_an_explicit_rate(monkeypatch):
    x, y = make_linear_data()
    options = {"solver": "both", "schedule": "constant", "precondition": False}
    with pytest.raises(TrainingError, match="SGD diverged"):
        fit(x, y, lr=10, **options)
    monkeypatch.setattr("torchreg.training.sgd_solver._choose_learning_rate", lambda *_: 10.0)
    result = fit(x, y, **options)
    assert "The exact solution is the saved model" in join_notes(result)
    assert result.coefficients == fit(x, y).coefficients


@pytest.mark.parametrize(
    "options",
    [{"l2": "auto"}, {"l1": 0.05, "l2": "auto"}, {"positive": True}, {"loss": "huber"}, {"loss": "mae", "l1": 0.05}],
    ids=str,
)
def test_each_target_matches_its_separate_fit(monkeypatch, options):
    x, y = make_linear_data(row_count=200, column_count=8, correlation=0.9)
    noise = np.random.default_rng(1).standard_normal((200, 2))
    targets = np.c_[y, 1e3 * (y + 8 * noise[:, 0]), 1e-2 * (noise[:, 1] - y)]
    separate_solutions = [get_saved_solution(fit(x, target, **options)) for target in targets.T]
    dense = fit(x, targets, solver="sgd", **options)
    monkeypatch.setattr("torchreg.training.preconditioner.MAX_DENSE_ELEMENTS", 0)
    low_rank = fit(x, targets, solver="sgd", **options)
    for result, rtol in ((dense, 1e-9 if "l2" in options else 4e-4), (low_rank, 4e-4)):
        for name, expected in zip(result.targets, separate_solutions, strict=True):
            solution = get_saved_solution(result[name])
            assert solution["converged"]
            assert solution["objective"] == approx(expected["objective"], rel=rtol)
        assert "positive" not in options or result.coef.min() == 0


def test_stopping_mid_epoch_returns_the_last_complete_epoch():
    class StopAtStep(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop |= trainer.global_step == 11

    stopped = fit(*make_linear_data(), solver="sgd", callbacks=[StopAtStep()])
    assert (get_saved_solution(stopped)["epochs"], get_saved_solution(stopped)["stopped_by"]) == (1, "callback")
    assert get_saved_solution(stopped)["objective"] <= get_saved_solution(stopped)["history"][0]["train/loss"]


def test_sample_with_outliers_does_not_certify_convergence(monkeypatch):
    """A small sample either misses these rows or overestimates their curvature."""
    monkeypatch.setattr("torchreg.training.preconditioner.SAMPLE_ROWS", 500)
    x, y = make_linear_data(row_count=20_000, column_count=3)
    x[::1000] *= 300
    assert measure_true_gap(x, y, tol=1e-6)[0] < 1e-6
