"""Each coefficient table shows the values of one fit."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from helpers import HOUSES, fit, get_saved_solution, make_linear_data, standardize_columns
from report_helpers import flatten_summary, parse_numbers, parse_page_tables, parse_summary_tables, save_report
from scipy import stats
from sklearn.linear_model import Lasso


def test_coefficient_table_matches_statsmodels():
    frame = HOUSES.drop(columns="sold").assign(price=HOUSES.price * 1000)
    result, reference = fit(frame, "price", covariance="classical"), smf.ols("price ~ area + rooms + city", frame).fit()
    actual, page = parse_summary_tables(repr(result)), parse_page_tables(save_report(result))
    page_table = page["Coefficients of the exact model"].set_index("term")
    for term, name in {"intercept": "Intercept", "area": "area", "city[Oslo]": "city[T.Oslo]"}.items():
        expected = [reference.params[name], reference.bse[name], reference.tvalues[name]]
        cells = actual["Coefficients of the exact model"][term]
        assert parse_numbers(cells[:3] + cells[4:]) == pytest.approx(
            [*expected, *reference.conf_int().loc[name]], rel=5e-3
        )
        assert page_table.loc[term].tolist()[:6] == cells
    assert actual["Scores"]["train RMSE"] == [f"{np.sqrt(np.mean(reference.resid**2)):,.0f}"]
    assert "e+" not in repr(result)
    assert "Reference level: city[New York]." in flatten_summary(result)
    assert f"F(4, 195) = {reference.fvalue:,.6g}" in flatten_summary(result)
    assert repr(result).endswith("Saved the exact model in run")


def test_lasso_has_one_table_and_attributes_its_test_to_the_unpenalized_fit():
    x, y = make_linear_data()
    result = fit(x, y, l1=0.5, covariance="classical", test=["x0"])
    actual = parse_summary_tables(repr(result))
    z, scale = standardize_columns(x)
    lasso, ols = Lasso(0.25, tol=1e-12).fit(z, y).coef_ / scale, sm.OLS(y, sm.add_constant(x)).fit()
    assert list(actual) == ["Scores", "Coefficients of the exact model", "Which terms to drop"]
    for column in range(5):
        cells = actual["Coefficients of the exact model"][f"x{column}"]
        assert parse_numbers(cells) == pytest.approx([lasso[column]], rel=1e-5)
        row = result.to_dict()["inference"]["terms"][f"x{column}"]
        assert (row["estimate"], row["std_error"]) == pytest.approx((ols.params[column + 1], ols.bse[column + 1]))
    expected = f"the unpenalized fit to 300 rows. Joint test of x0 in that fit: F(1, 294) = {ols.tvalues[1] ** 2:,.6g}"
    assert expected in flatten_summary(result)


def test_filled_fit_has_one_table_without_standard_errors():
    x, y = make_linear_data()
    x[:30, 0] = np.nan
    result = fit(x, y, missing="fill")
    actual = parse_summary_tables(repr(result))
    assert parse_numbers(actual["Coefficients of the exact model"]["x0"]) == pytest.approx([result.coef[0]], rel=1e-5)
    assert list(actual) == ["Scores", "Coefficients of the exact model"]
    assert "has those of the exact fit to 270 complete rows." in flatten_summary(result)
    assert "Tests use only the 270 complete rows" in result.notes[-1]


def test_polynomial_lasso_shows_no_nonzero_term_as_zero():
    x = np.random.default_rng(0).normal(3, 1, (300, 2))
    result = fit(x, (x[:, 0] - x[:, 0].mean()) ** 2, degree=2, l1=0.5)
    assert "x0" in get_saved_solution(result)["zeroed_terms"]
    assert result.coefficients["x0"] < -1
    assert not any("0" in table.get("x0", [])[:1] for table in list(parse_summary_tables(repr(result)).values())[:2])
    assert "lasso weight" not in repr(result)
    assert "gives the coefficient of x0." in flatten_summary(result)


def test_solver_comparison_is_shown_only_if_coefficients_differ():
    x, y = make_linear_data()
    converged = fit(x, y, solver="both")
    assert "coefficients agree" in flatten_summary(converged)
    assert "Where the solvers differ" not in repr(converged)
    assert re.search(r"SGD +exact \(saved\)", repr(converged))
    assert (
        f"took {converged.to_dict()['shared_seconds']:.3f} s before any solver. The device was cpu"
        in flatten_summary(converged)
    )

    unconverged = fit(x, y, solver="both", epochs=1, lr=1e-3)
    expected = [unconverged.to_dict()["solutions"][solver]["coefficients"]["x0"] for solver in ("sgd", "exact")]
    assert parse_numbers(parse_summary_tables(repr(unconverged))["Where the solvers differ"]["x0"]) == pytest.approx(
        expected, rel=1e-5
    )
    assert "agree" not in flatten_summary(unconverged)
    assert repr(unconverged).endswith("Kept the exact model.")
    refitted = fit(x, y, solver="both", epochs=1, lr=1e-3, validation=0.2)
    assert "neither is the saved model" in flatten_summary(refitted)


def test_early_stopped_model_has_no_standard_errors():
    result = fit(*make_linear_data(), solver="both", validation=0.2, patience=2, epochs=1, lr=1e-3)
    assert len(parse_summary_tables(repr(result))["Coefficients of the SGD model"]["x0"]) == 1
    assert np.isnan(result.table()["std_error"]).all()
    assert repr(result).endswith("Kept the SGD model.")


def test_joint_test_matches_statsmodels():
    frame = HOUSES.drop(columns="sold")
    f = smf.ols("price ~ area + rooms + city", frame).fit().f_test(np.eye(5)[1:3]).fvalue
    actual = flatten_summary(fit(frame, "price", test=["city"], covariance="classical"))
    assert f"Joint test of city[Orléans] and city[Oslo]: F(2, 195) = {f:,.6g}" in actual


def test_absorbed_levels_are_summarized_and_not_listed():
    result = fit(HOUSES, formula="price ~ area + I(area^2) | city")
    within = HOUSES[["price", "area"]].assign(square=HOUSES.area**2)
    within -= within.groupby(HOUSES.city).transform("mean")
    reference = smf.ols("price ~ area + square - 1", within).fit()
    actual = parse_summary_tables(repr(result))["Coefficients of the exact model"]
    assert list(actual) == ["area", "area^2"]
    assert parse_numbers(row[0] for row in actual.values()) == pytest.approx(reference.params.to_numpy(), rel=1e-5)
    assert f"within R² {reference.rsquared:.4g}," in flatten_summary(result)
    assert "+ effect of city Fitted on 200 rows: linear curve, loss mse. Absorbed: city (3 levels)." in flatten_summary(
        result
    )


def test_reference_level_of_an_interaction_is_named():
    assert "Reference level: city[New York]." in flatten_summary(fit(HOUSES, formula="price ~ area + area:city"))


def test_category_levels_do_not_displace_numeric_terms():
    rng = np.random.default_rng(0)
    shop = np.arange(1800) % 600
    frame = pd.DataFrame({"shop": [f"s{level}" for level in shop], "small_effect": rng.normal(size=1800)})
    y = rng.normal(0, 100, 600)[shop] + 1e-3 * frame.small_effect + rng.normal(0, 1e-3, 1800)
    result = fit(frame.assign(y=y), "y", categorical=["shop"])
    short, full = (
        parse_summary_tables(text)["Coefficients of the exact model"] for text in (repr(result), result.summary())
    )
    assert len(short) == 21
    assert parse_numbers(short["small_effect"][:1]) == pytest.approx([1e-3], rel=0.1)
    assert list(full) == ["intercept", *result.terms]


def test_fit_with_a_few_missing_cells_has_one_table_of_all_complete_rows():
    frame = HOUSES.assign(area=HOUSES.area.where(HOUSES.index % 40 > 0))
    result = fit(frame, formula="price ~ area + rooms", validation=0.2)
    reference = smf.ols("price ~ area + rooms", frame).fit(cov_type="HC3")
    expected = np.c_[reference.params, reference.bse]
    title = "Coefficients of the refitted model"
    summary_tables, page_tables = parse_summary_tables(repr(result)), parse_page_tables(save_report(result))
    assert list(summary_tables) == ["Scores", title]
    assert list(page_tables) == ["Scores", title, "Most influential rows"]
    assert parse_numbers(summary_tables["Scores"]["train rows"]).tolist() == [156, 195]
    assert parse_numbers(summary_tables[title]["area"][:2]) == pytest.approx(expected[1], rel=1e-3)
    assert parse_numbers(page_tables[title].set_index("term").loc["area"][:2]) == pytest.approx(expected[1], rel=1e-3)
    for table in (pd.DataFrame(result.table()), pd.read_csv(result.save("saved", report=False) / "coefficients.csv")):
        assert table[["estimate", "std_error"]].to_numpy() == pytest.approx(expected)


def test_each_p_value_follows_from_its_terms_degrees_of_freedom():
    frame = HOUSES.assign(street=np.sqrt(np.arange(200)).astype(int))
    terms = fit(frame, formula="price ~ area + rooms", cluster="street").to_dict()["inference"]["terms"].values()
    assert len({row["df"] for row in terms}) == 3
    assert [row["p"] for row in terms] == pytest.approx([2 * stats.t.sf(abs(row["t"]), row["df"]) for row in terms])
