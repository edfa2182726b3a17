"""Coverage and width of 90% prediction intervals against the planted truth, and the cases that get no interval."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import fit, make_linear_data
from pytest import approx
from scipy import linalg, sparse

import torchreg
from torchreg import InputError

MIN_COVERAGE = 0.85
MODELS = [{}, {"l2": "auto"}, {"covariance": "none"}, {"loss": "huber"}]


def find_covered(result, data, y):
    """Return the mask of the cells of `y` that their intervals cover. A withheld interval covers nothing."""
    intervals = result.predict(data, interval=0.9)
    return (intervals[..., 1] < y) & (y < intervals[..., 2])


def compute_widths(result, data):
    intervals = result.predict(data, interval=0.9)
    return intervals[..., 2] - intervals[..., 1]


def compute_textbook_interval(x, y, new_x, weight=1.0, new_weight=1.0):
    fitted = sm.WLS(y, sm.add_constant(x), weights=weight).fit()
    prediction = fitted.get_prediction(sm.add_constant(new_x, has_constant="add"), weights=new_weight)
    return prediction.conf_int(obs=True, alpha=0.1)


@pytest.mark.parametrize("row_count", [12, 300])
@pytest.mark.parametrize("options", [{}, {"covariance": "none"}, {"covariance": "classical"}])
def test_normal_noise_gives_the_textbook_interval_without_validation_rows(row_count, options):
    x, y = make_linear_data(row_count)
    assert fit(x, y, **options).predict(3 * x, interval=0.9)[:, 1:] == approx(compute_textbook_interval(x, y, 3 * x))


@pytest.mark.parametrize(
    "options", [{"l2": "auto"}, {"l1": 0.01}, {"loss": "mae"}, {"solver": "sgd"}, {"validation": 0.2, "refit": True}]
)
def test_ordinary_rows_are_at_most_a_tenth_wider_than_the_textbook(options):
    x, y = make_linear_data()
    expected = np.diff(compute_textbook_interval(x, y, x))[:, 0]
    assert compute_widths(fit(x, y, **options), x) == approx(expected, rel=0.1)


@pytest.mark.parametrize("options", [{}, {"cluster": np.arange(300) // 3}])
def test_rows_of_high_leverage_do_not_widen_the_others(options):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((300, 2)), rng.standard_normal(300)
    expected = compute_widths(fit(x, y, degree=6, covariance="classical"), x)
    assert compute_widths(fit(x, y, degree=6, **options), x) == approx(expected, rel=0.1)


@pytest.mark.parametrize("options", [{}, {"missing": "fill"}, {"l2": "auto"}])
def test_imputed_cell_adds_its_variance(options):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((3000, 2)), columns=["a", "b"])
    y = 5 * frame.a.to_numpy() + rng.standard_normal(3000)
    frame.loc[0, "b"] = np.nan
    result, new_rows = fit(frame[:1000], y[:1000], **options), frame[1000:]
    for rows in (new_rows, new_rows.assign(a=np.nan)):
        assert find_covered(result, rows, y[1000:]).mean() == approx(0.9, abs=0.03)


@pytest.mark.parametrize(
    "options", [{"formula": "y ~ x | f + t"}, {"cluster": "f", "formula": "y ~ x + f"}, {"l2": "auto"}, {"l2": 1.0}]
)
def test_unseen_and_rare_levels_are_covered(options):
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, 1001)
    f, t, x = rng.choice(1000, 6000, p=frequencies / frequencies.sum()), rng.integers(5, size=6000), rng.random(6000)
    y = x + 3 * rng.standard_normal(1000)[f] + t + rng.standard_normal(6000)
    frame = pd.DataFrame({"x": x, "f": [f"f{level}" for level in f], "t": [f"t{level}" for level in t], "y": y})
    result = fit(frame[:1500], None if "formula" in options else "y", validation=0.2, refit=True, **options)
    is_covered = find_covered(result, frame[1500:], y[1500:])
    level_sizes = np.bincount(f[:1500], minlength=1000)[f[1500:]]
    for mask in (level_sizes == 0, level_sizes == 1, level_sizes > 1):
        assert MIN_COVERAGE <= is_covered[mask].mean() < 0.97


@pytest.mark.parametrize("options", [*MODELS, {"covariance": "robust"}, {"missing": "fill"}])
def test_extrapolation_is_covered(options):
    rng = np.random.default_rng(0)
    x = np.vstack([rng.random((200, 2)), [20, 0.5]])
    y = 10 * x[:, :1] + rng.standard_normal((201, 60 if options.get("loss") else 300))
    x[:2, 1] = np.nan
    assert MIN_COVERAGE <= find_covered(fit(x[:200], y[:200], **options), x[200:], y[200:]).mean() <= 0.97


@pytest.mark.parametrize(("curve", "new_x"), [("exponential", 2.0), ("logistic", 3.0)])
def test_extrapolated_curve_is_covered(curve, new_x):
    rng = np.random.default_rng(0)
    x = np.append(np.linspace(0, 1, 100), new_x)[:, None]
    mean = np.exp(3 * x) if curve == "exponential" else 20 / (1 + np.exp(6 - 8 * x))
    y = mean + 0.3 * rng.standard_normal((101, 100))
    assert MIN_COVERAGE <= find_covered(fit(x[:100], y[:100], curve=curve), x[100:], y[100:]).mean() <= 0.97


@pytest.mark.parametrize("draw_x", [np.random.Generator.standard_normal, np.random.Generator.random])
def test_noisiest_fifth_is_covered(draw_x):
    rng = np.random.default_rng(0)
    x = draw_x(rng, (4000, 1))
    y = x + x**2 * rng.standard_normal((4000, 20))
    is_covered = find_covered(fit(x[:1000], y[:1000]), x[1000:], y[1000:])
    is_noisy = np.abs(x[1000:, 0]) > np.quantile(np.abs(x), 0.8)
    assert [is_covered[is_noisy].mean(), is_covered[~is_noisy].mean()] == approx([0.9, 0.92], abs=0.03)


@pytest.mark.parametrize("exponent", [0, 1])
def test_noise_depends_on_the_weight_only_for_precision_weights(exponent):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.random(3000), "w": rng.choice([0.1, 1, 5], 3000)})
    y = rng.standard_normal((3000, 10)) / frame[["w"]].to_numpy() ** (exponent / 2)
    is_covered = find_covered(fit(frame[:1000], y[:1000], weight="w"), frame[1000:], y[1000:])
    assert [is_covered[frame.w[1000:] == weight].mean() for weight in (0.1, 1, 5)] == approx([0.9] * 3, abs=0.02)


def test_skewed_noise_gets_equal_tails():
    rng = np.random.default_rng(0)
    x = rng.random((6000, 1))
    y = x[:, 0] + rng.exponential(size=6000)
    _, lower, upper = fit(x[:3000], y[:3000]).predict(x[3000:], interval=0.9).T
    assert [np.mean(y[3000:] < lower), np.mean(y[3000:] > upper)] == approx([0.05, 0.05], abs=0.02)


@pytest.mark.parametrize("kind", ["wide", "sparse"])
def test_more_terms_than_rows_are_covered(kind):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1500, 600)) if kind == "wide" else sparse.random(1500, 3000, 0.005, "csr", rng=rng)
    y = (x[:, :300] @ np.ones(300))[:, None] / 5 + rng.standard_normal((1500, 5))
    result = fit(x[:500], y[:500], l2=1.0, validation=0.3, refit=True)
    assert MIN_COVERAGE <= find_covered(result, x[500:], y[500:]).mean() < 0.95


@pytest.mark.parametrize("has_missing", [False, True])
@pytest.mark.parametrize("options", [*MODELS, {"missing": "fill"}, {"solver": "sgd"}, {"l1": 0.1}])
def test_row_outside_the_training_span_has_no_interval(options, has_missing, capfd):
    rng = np.random.default_rng(0)
    a, c, noise = rng.standard_normal((3, 200))
    c[: 4 * has_missing] = np.nan
    result = fit(pd.DataFrame({"a": a, "b": 2 * a, "c": c}), a + noise, quiet=False, **options)
    new_rows = pd.DataFrame({"a": [3, np.nan, 3, 3], "b": [6, 1, 200, 200], "c": [0, 0, 0, np.nan]})
    assert np.isnan(compute_widths(result, new_rows)).tolist() == [False, False, True, True]
    assert "No interval for 2 rows" in capfd.readouterr().err


@pytest.mark.parametrize("firm_count", [20, 600])
@pytest.mark.parametrize("options", [{"cluster": "firm"}, {"l2": 0.1, "validation": 0.1, "refit": True}])
def test_levels_from_disconnected_components_have_no_interval(firm_count, options):
    rng = np.random.default_rng(0)
    worker = np.repeat(np.arange(2 * firm_count), 6)
    firm = 2 * rng.integers(firm_count // 2, size=len(worker)) + worker % 2
    frame = pd.DataFrame({"worker": worker, "firm": firm, "x": rng.random(len(firm)), "y": rng.random(len(firm))})
    result = fit(frame, formula="y ~ x | worker + firm", **options)
    new_rows = pd.DataFrame({"worker": [0, -1, 0], "firm": [2, 3, 3], "x": 0.5})
    assert np.isnan(compute_widths(result, new_rows)).tolist() == [False, False, True]


@pytest.mark.parametrize("option", ["group", "cluster"])
def test_new_groups_are_covered_after_training_on_six(option):
    rng = np.random.default_rng(0)
    group = np.arange(1200) // 20
    x, y = rng.standard_normal((60, 1))[group], rng.standard_normal((60, 100))[group] + rng.standard_normal((1200, 100))
    result = fit(x[:120], y[:120], **{option: group[:120]})
    assert MIN_COVERAGE <= find_covered(result, x[120:], y[120:]).mean() <= 0.95


def test_ordered_intervals_do_not_depend_on_the_row_order():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"day": np.arange(400), "x": rng.random(400), "y": rng.standard_normal(400).cumsum()})
    options = {"formula": "y ~ x", "time": "day", "split": "ordered", "validation": 0.2}
    expected = compute_widths(fit(frame, **options), frame)
    assert compute_widths(fit(frame.sample(frac=1, random_state=0), **options), frame) == approx(expected)


def test_few_rows_for_each_term_need_enough_untuned_validation_rows():
    x, y = make_linear_data(row_count=50)
    with pytest.raises(InputError, match="no rows were held out"):
        fit(x, y, l2=1).predict(x, interval=0.8)
    with pytest.raises(InputError, match="needs 99 validation rows"):
        fit(x, y, l2=1, validation=0.2).predict(x, interval=0.99)
    with pytest.raises(InputError, match="used for tuning"):
        fit(x, y, l2="auto", folds=1, validation=0.5).predict(x, interval=0.5)


def test_textbook_interval_is_withheld_for_a_missing_number():
    x, y = make_linear_data(row_count=50)
    result = fit(x, y, covariance="classical")
    x[0, 0] = np.nan
    assert np.isnan(result.predict(x, interval=0.9)[:2]).tolist() == [[False, True, True], [False] * 3]


def test_intervals_survive_copies_and_changes_to_the_data():
    x, _ = make_linear_data()
    y = np.exp(x[:, :2] / x[:, :2].std(0) + np.random.default_rng(0).standard_normal((len(x), 2)))
    new_x = np.where(np.eye(4, 5), np.nan, x[:4])
    expected, result = fit(x, y).predict(new_x, interval=0.9), fit(x, y)
    x[:], y[:] = 0, 0
    for copy in (pickle.loads(pickle.dumps(result)), torchreg.load(result.save("run", report=False))):
        assert copy.predict(new_x, interval=0.9) == approx(expected)
        assert copy[1].predict(new_x, interval=0.9) == approx(expected[:, 1])


@pytest.mark.parametrize(("level_count", "row_count", "validation"), [(1000, 1500, 0.2), (200, 3000, 0)])
def test_strong_lasso_covers_rare_levels(level_count, row_count, validation):
    rng = np.random.default_rng(0)
    frequencies = np.arange(1, level_count + 1) ** -1.2
    f = rng.choice(level_count, 12000, p=frequencies / frequencies.sum())
    y = 3 * rng.standard_normal((level_count, 4))[f] + rng.standard_normal((12000, 4))
    frame = pd.DataFrame({"x": rng.random(12000), "f": [f"f{level}" for level in f]})
    result = fit(frame[:row_count], y[:row_count], l1=0.15, validation=validation)
    is_covered = find_covered(result, frame[row_count:], y[row_count:])
    level_sizes = np.bincount(f[:row_count], minlength=level_count)[f[row_count:]]
    for mask in (level_sizes == 1, (level_sizes > 1) & (level_sizes < 5), level_sizes >= 5):
        assert MIN_COVERAGE <= is_covered[mask].mean() < 0.97


@pytest.mark.parametrize(
    ("firm_count", "period_count", "autocorrelation", "options"),
    [
        (100, 6, 0, {}),
        (100, 6, 0, {"covariance": "robust", "weight": "w"}),
        (200, 10, 0.6, {"time": "t"}),
        (25, 100, 0.8, {"time": "t"}),
    ],
)
def test_mean_is_covered_with_absorbed_categories(firm_count, period_count, autocorrelation, options):
    rng = np.random.default_rng(0)
    f, t = np.divmod(np.arange(firm_count * period_count), period_count)
    frame = pd.DataFrame({"f": f, "t": t, "x": rng.standard_normal(len(f)), "w": rng.uniform(0.2, 5, len(f))})
    mean = (frame.x + rng.standard_normal(firm_count)[f] + t % 3).to_numpy()
    cholesky = np.linalg.cholesky(linalg.toeplitz(float(autocorrelation) ** np.arange(period_count)))
    rates = []
    for _ in range(4):
        noise = (rng.standard_normal((firm_count, period_count)) @ cholesky.T).ravel()
        frame["y"] = mean + noise / (frame.w**0.5 if "weight" in options else 1)
        result = fit(frame.sample(frac=1, random_state=0), formula="y ~ x | f + t", **options)
        _, lower, upper = (intervals := result.predict(frame, 0.9, "mean")).T
        rates.append(np.mean((lower < mean) & (mean < upper)))
    assert MIN_COVERAGE <= np.mean(rates) <= 0.95
    assert torchreg.load(result.save("run", report=False)).predict(frame, 0.9, "mean") == approx(intervals)


def test_mean_interval_with_absorbed_categories_rejects_declared_clusters():
    frame = pd.DataFrame(np.random.default_rng(0).random((90, 2)), columns=["x", "y"]).assign(f=np.arange(90) // 3)
    with pytest.raises(InputError, match="interval for the mean"):
        fit(frame, formula="y ~ x | f", cluster="f").predict(frame, 0.9, "mean")


def test_pending_calibration_is_the_same_in_all_threads():
    x, y = make_linear_data()
    expected, result = fit(x, y**3).predict(x, interval=0.9), fit(x, y**3)
    with ThreadPoolExecutor(4) as executor:
        for actual in executor.map(result.predict, [x] * 4, [0.9] * 4):
            assert np.array_equal(actual, expected)


def test_calibration_frees_its_sample():
    x, y = make_linear_data(row_count=4000)
    result = fit(x, y)
    byte_count = len(pickle.dumps(result))
    result.predict(x[:1], interval=0.9)
    assert len(pickle.dumps(result)) < byte_count - x.nbytes / 2


def test_pending_calibration_ignores_changes_to_the_model():
    x, y = make_linear_data()
    expected, result = fit(x, y, l2=0.1).predict(x, interval=0.9), fit(x, y, l2=0.1)
    state_dict = deepcopy(result.model.state_dict())
    for buffer in result.model.buffers():
        buffer *= 2
    result.predict(x, interval=0.9)
    result.model.load_state_dict(state_dict)
    assert result.predict(x, interval=0.9) == approx(expected)


@pytest.mark.parametrize("option", ["l1", "l2"])
def test_selected_penalty_on_wide_data_is_covered(option):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((900, 400))
    y = x[:, :20].reshape(900, 4, 5).sum(2) / 2 + rng.standard_normal((900, 4))
    result = fit(x[:200], y[:200], validation=0.2, **{option: "auto"})
    assert MIN_COVERAGE <= find_covered(result, x[200:], y[200:]).mean() <= 0.96


def test_ames_is_covered(reference):
    frame = pd.read_csv(reference / "wild/ames_train.csv")
    result = fit(frame[:1000], "SalePrice", l2="auto", validation=0.2)
    assert MIN_COVERAGE <= find_covered(result, frame[1000:], frame.SalePrice[1000:].to_numpy()).mean() <= 0.97


@pytest.mark.parametrize("source", ["x", "level"])
def test_noise_that_depends_on_one_of_several_inputs_is_covered(source):
    rng = np.random.default_rng(0)
    x, z = rng.standard_normal((2, 4000))
    frame = pd.DataFrame({"x": x, "z": z, "level": rng.choice(list("abcde"), 4000)})
    scale = x**2 if source == "x" else np.where(frame.level == "a", 4, 1)
    y = (x + 3 * z)[:, None] + np.column_stack([scale, scale, np.ones(4000)]) * rng.standard_normal((4000, 3))
    result = fit(frame[:1000], y[:1000])
    is_covered, is_noisy = find_covered(result, frame[1000:], y[1000:]), scale[1000:] >= np.quantile(scale, 0.81)
    assert [is_covered[is_noisy].mean(), is_covered[~is_noisy].mean()] == approx([0.9, 0.9], abs=0.04)
    loaded = torchreg.load(result.save("run", report=False))
    assert loaded[1].predict(frame, interval=0.9) == approx(result.predict(frame, interval=0.9)[:, 1])
