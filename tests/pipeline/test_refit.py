"""`refit`: the selected model, fitted again on all rows."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from helpers import fit, get_saved_solution, join_notes, make_houses, make_linear_data
from pytest import approx
from torch.utils.data import DataLoader, TensorDataset

import torchreg
from torchreg.errors import ResourceLimitError
from torchreg.objective import moments
from torchreg.solvers import plan
from torchreg.solvers.cholesky import CholeskySolver

RUNS = Path(__file__).parents[1] / "runs"
DATA = make_houses(150).drop(columns="sold").assign(street=np.arange(150) // 5)
# With `split="ordered"`, only validation rows have the level "Bergen", which sorts first and so becomes the reference.
WITH_LATE_LEVEL = DATA.assign(city=DATA.city.where(DATA.index < 140, "Bergen"))
WITH_MISSING_CELLS = DATA.assign(area=DATA.area.where(DATA.index % 25 > 0))


def get_table_matrix(result):
    return np.array([values for name, values in result.table().items() if name != "term"])


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (DATA, {}),
        (DATA, {"degree": 2, "weight": "rooms"}),
        (DATA, {"degree": 2, "l2": 0.1, "standardize": False}),
        (DATA, {"formula": "price ~ area*city + I(area^2) + log(rooms)"}),
        (DATA, {"formula": "price ~ bs(area, df=4) + rooms | street"}),
        (DATA, {"loss": "huber", "curve": "exponential"}),
        (WITH_LATE_LEVEL, {"split": "ordered", "covariance": "classical"}),
        (WITH_LATE_LEVEL, {"split": "ordered", "formula": "price ~ area*city", "l1": 5.0}),
        (WITH_MISSING_CELLS, {}),
        (WITH_MISSING_CELLS, {"l2": 0.1}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_refit_equals_the_fit_without_validation_rows(data, options):
    target = None if "formula" in options else "price"
    actual, expected = (fit(data, target, validation=fraction, **options) for fraction in (0.3, 0))
    assert actual.terms == expected.terms
    assert get_table_matrix(actual) == approx(get_table_matrix(expected), rel=1e-6, nan_ok=True)
    new_rows = WITH_MISSING_CELLS.assign(city=DATA.city.where(DATA.index % 2 > 0, "Rome"))
    assert actual.predict(new_rows) == approx(expected.predict(new_rows))


@pytest.mark.parametrize(
    "options",
    [
        {"l1": "auto"},
        {"degree": "auto", "l2": "auto", "folds": 2},
        {"curve": "auto", "folds": 2},
        {"loss": "mae", "group": "street"},
    ],
    ids=str,
)
def test_refit_keeps_the_validated_solution_and_its_hyperparameters(options):
    validated, refitted = (fit(DATA, "price", validation=0.3, refit=refit, **options) for refit in (False, True))
    record, validated_record = refitted.to_dict(), validated.to_dict()
    selected = validated_record["selected"]
    expected = fit(DATA.drop(columns=options.get("group", [])), "price", loss=options.get("loss"), **selected)
    assert (record["model"], record["selected"], record["search"]) == ("refit", selected, validated_record["search"])
    assert refitted.predict(DATA) == approx(expected.predict(DATA))
    exact, validated_exact = record["solutions"]["exact"], validated_record["solutions"]["exact"]
    assert exact["validation"] == approx(validated_exact["validation"], rel=1e-12)  # from moments, and from rows
    assert exact | {"seconds": 0, "validation": 0} == validated_exact | {"seconds": 0, "validation": 0}
    assert get_saved_solution(refitted)["validation"] == exact["validation"]
    assert np.isfinite(refitted.predict(DATA, interval=0.8)).all()


@pytest.mark.parametrize("seed", [0, 3, 4])
def test_wage_estimates_do_not_depend_on_the_seed(reference, seed):
    formula = "log(wage) ~ female*educ + exper + I(exper^2) + tenure + I(tenure^2)"
    result = torchreg.fit(reference / "books" / "wage1.csv", formula=formula, seed=seed, solver="exact")
    assert result.coefficients["female"] == approx(-0.226789, abs=1e-6)
    assert result.to_dict()["inference"]["rows"] == 526


@pytest.mark.parametrize("options", [{}, {"degree": 2}, {"l2": "auto"}, {"formula": "~ x0*x1 + I(x2^2)"}], ids=str)
def test_refit_of_squared_error_multiplies_each_row_once(monkeypatch, options):
    row_counts, compute_cross_products = [], moments.compute_cross_products

    def count_rows(design, *arguments):
        row_counts.append(len(design.dense))
        return compute_cross_products(design, *arguments)

    monkeypatch.setattr(moments, "compute_cross_products", count_rows)
    assert fit(*make_linear_data(), validation=0.2, **options).to_dict()["model"] == "refit"
    assert sum(row_counts) == 300


@pytest.mark.parametrize(("noise", "options"), [(1, {}), (1, {"intercept": False, "split": "ordered"}), (1e-7, {})])
def test_scores_from_the_validation_moments_equal_those_from_the_rows(noise, options):
    x, y = make_linear_data(noise=noise)
    results = (fit(x, y, validation=0.2, weight=np.arange(1, 301), refit=refit, **options) for refit in (True, False))
    actual, expected = (get_saved_solution(result)["validation"] for result in results)
    assert actual == approx(expected, rel=1e-10, abs=0)


def test_refit_keeps_each_targets_penalty_and_saves_one_run(monkeypatch):
    monkeypatch.setattr(plan, "TARGET_BATCH_ELEMENTS", 1)
    x, y = make_linear_data(row_count=80, column_count=2)
    targets = np.c_[y, np.random.default_rng(1).standard_normal((80, 2))]
    result = fit(x, targets, l2="auto", validation=0.25, log_dir="logs", report=False)
    assert result.l2[0] < result.l2[1]
    for target, l2 in enumerate(result.l2):
        assert result.coef[target] == approx(fit(x, targets[:, target], l2=l2).coef)
    (run_directory,) = Path("logs").glob("*/*")
    loaded = torchreg.load(run_directory)
    assert loaded.predict(x) == approx(result.predict(x))
    assert loaded.summary() == result.summary()


def test_refit_of_a_wide_lasso_equals_the_fit_without_validation_rows():
    rng = np.random.default_rng(0)
    x = scipy.sparse.random_array((200, 1500), density=0.05, rng=rng, format="csr")
    y = x[:, :10].sum(1) + 0.01 * rng.standard_normal(200)
    assert fit(x, y, l1=0.02, validation=0.2).coef == approx(fit(x, y, l1=0.02).coef, abs=1e-7)


def test_refit_of_a_curve_does_not_start_from_a_solution_that_overflows():
    x = np.append(np.linspace(0, 2, 49), 1000)[:, None]
    y = np.exp(2 * x[:, 0].clip(max=2))
    result = fit(x, y, curve="exponential", split="ordered", validation=0.2)
    assert result.coef == approx(fit(x, y, curve="exponential").coef)


def test_sgd_refit_calls_no_callback_and_keeps_the_validated_coefficients():
    from lightning.pytorch.callbacks import LambdaCallback

    trainers = []
    callback = LambdaCallback(on_fit_start=lambda trainer, _: trainers.append(trainer))
    options = {"formula": "log(price) ~ city*log(area) + bs(rooms, df=4)", "split": "ordered"}
    result = fit(WITH_LATE_LEVEL, validation=0.3, solver="sgd", callbacks=callback, **options)
    assert result.predict(DATA) == approx(fit(WITH_LATE_LEVEL, **options).predict(DATA), rel=1e-6)
    assert len(trainers) == 1
    solutions = torchreg.load(result.save("run", report=False)).to_dict()["solutions"]
    assert solutions == result.to_dict()["solutions"]
    assert solutions["refit"]["coefficients"].keys() - solutions["sgd"]["coefficients"].keys() == {
        "city[New York]",
        "city[New York]*log(area)",
    }


@pytest.mark.parametrize(
    "options",
    [
        {"validation": 0},
        {"validation": DATA},
        {"solver": "sgd", "patience": 2},
        {"solver": "sgd", "epochs": 1, "precondition": False},
    ],
    ids=["no validation", "validation data", "early stopping", "not converged"],
)
def test_refit_needs_held_out_rows_and_a_converged_solution(options):
    record = fit(DATA, "price", refit=True, **{"validation": 0.2} | options).to_dict()
    assert (record["refit"], list(record["solutions"])) == (False, [record["model"]])


def test_failed_refit_keeps_the_validated_model_and_warns(monkeypatch):
    solve = CholeskySolver.solve

    def solve_up_to_120_rows(solver):
        if solver.objective.rows.row_count > 120:
            raise ResourceLimitError("Too many rows.", "Use fewer.")
        return solve(solver)

    monkeypatch.setattr(CholeskySolver, "solve", solve_up_to_120_rows)
    result = fit(DATA, "price", validation=0.2)
    assert result.coef == approx(fit(DATA, "price", validation=0.2, refit=False).coef)
    assert "only the training rows. Too many rows." in join_notes(result)


def test_refit_iterates_over_the_data_once():
    x, y = map(torch.tensor, make_linear_data())
    single_use_loader = DataLoader(TensorDataset(x, y), batch_size=32, sampler=iter(range(len(y))))
    assert fit(single_use_loader, validation=0.2).coef == approx(fit(x, y).coef)


def test_interrupted_format_2_refit_resumes_to_the_uninterrupted_weights():
    """The checkpoint is that of a penalized polynomial on all rows, and only validation rows have some levels."""
    run_directory = shutil.copytree(RUNS / "format_2_interrupted_refit", Path("run"))
    shutil.copy(RUNS / "houses.csv", "houses.csv")
    expected = json.loads((run_directory / "expected.json").read_text())
    for _ in range(2):  # the second run loads the checkpoint that the first one wrote
        result = torchreg.fit(resume=run_directory, report=False, quiet=True)
        solution = get_saved_solution(result)
        assert [epoch["train/loss"] for epoch in solution["history"]] == approx(expected["loss"], rel=1e-9)
        assert result.model.weight.tolist() == approx(expected["weight"], rel=1e-9)
        # The validated fit has no checkpoint. Its six epochs run again, and their result varies with torch's version.
        assert solution["validation"] == approx(expected["validation"], rel=2e-3)


@pytest.mark.parametrize("data", [DATA, WITH_LATE_LEVEL], ids=["seen levels", "unseen level"])
def test_refit_keeps_the_validation_scores_of_a_fit_with_categories(data):
    options = {"formula": "price ~ area*city", "split": "ordered", "validation": 0.3}
    actual, expected = (get_saved_solution(fit(data, refit=refit, **options))["validation"] for refit in (True, False))
    assert actual == approx(expected, rel=1e-10)


@pytest.mark.parametrize(("level_count", "is_kept"), [(40, True), (45, False)])
def test_id_columns_do_not_depend_on_the_split(level_count, is_kept):
    data = DATA[["area", "price"]][:60].assign(owner=[f"n{index % level_count}x" for index in range(60)])
    expected = fit(data, "price")
    assert (len(expected.terms) > 1) == is_kept
    for seed in range(3):
        assert fit(data, "price", validation=0.2, seed=seed).coefficients == approx(expected.coefficients)
