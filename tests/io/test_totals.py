"""A final row of totals is excluded, and a final row of data is not."""

import re

import pandas as pd
import pytest
from helpers import HOUSES, fit, get_coefficients, join_notes, write_text
from pytest import approx

HOUSES_CSV = HOUSES.to_csv(index=False)


SALES_ROWS = "n,ads,y / 2001,10,105 / 2002,12,98 / 2003,15,101 / 2004,11,99 / 2006,14,103 / 2005,13,100"


def write_rows(rows, name="t.csv"):
    """Write a file in which each " / " of `rows` is a line break."""
    return write_text(rows.replace(" / ", "\n") + "\n", name)


@pytest.mark.parametrize("label", [None, "", "Total"])
@pytest.mark.parametrize(("name", "write"), [("t.csv", pd.DataFrame.to_csv), ("t.xlsx", pd.DataFrame.to_excel)])
def test_totals_row_is_excluded_with_a_warning(name, write, label):
    frame = pd.DataFrame({"ads": [10, 12, 15, 11, 14, 13, 75], "sales": [105, 98, 101, 99, 103, 100, 606]})
    write(frame if label is None else frame.assign(month=[*"abcdef", label]), name, index=False)
    result = fit(name, "sales", features="ads")
    assert get_coefficients(result) == approx([-0.171], abs=1e-3)
    assert f"row 8 of {name}: it holds the totals" in join_notes(result)


def test_totals_are_detected_in_a_long_file_but_not_in_three_rows(small_blocks):
    path = write_text(HOUSES_CSV + f"{HOUSES.area.sum():.2f},{HOUSES.rooms.sum()},,Total,{HOUSES.price.sum():.1f}\n")
    assert get_coefficients(fit(path, "price")) == approx(get_coefficients(fit(HOUSES, "price")))
    assert fit(write_text("x,y\n1,1\n2,2\n3,3\n"), "y").to_dict()["rows"]["train"] == 3


@pytest.mark.parametrize("footer", ["Total,,606", "Total,12.5,606", "Total,75,606 / Source: ONS,,", ",75,606"])
@pytest.mark.parametrize("unit", ["", " kg"])
def test_totals_are_neither_fitted_nor_scored(footer, unit):
    path = write_rows(re.sub(r",([\d.]+),", rf",\1{unit},", f"{SALES_ROWS} / {footer}"))
    result = fit(path, "y", features="ads")
    assert (get_coefficients(result), result.intercept) == (approx([-6 / 35]), approx(722 / 7))
    assert len(result.residuals(path)) == 6


def test_totals_are_detected_above_a_footer_without_a_line_break():
    path = write_text(f"{SALES_ROWS} / Total,75,606 / Source: ONS,,".replace(" / ", "\n"))
    assert get_coefficients(fit(path, "y", features="ads")) == approx([-6 / 35])


@pytest.mark.parametrize("features", [["n"], ["n", "ads"]])
def test_row_with_a_total_label_in_a_numeric_column_is_not_predicted(features):
    result = fit(write_rows(f"{SALES_ROWS} / Total,75,606"), "y", features=features)
    assert result.predict("t.csv") == approx(result.predict(write_rows(SALES_ROWS, "plain.csv")))


@pytest.mark.parametrize(
    "rows",
    [
        "a,b,y / 0,0,1.2 / 0,0,1.3 / 1,0,3.1 / 0,1,4.2 / 1,1,9",
        "x,y / -2,-4 / -1,-2 / 0,0 / 1,2 / 2,4 / 3,6 / 3,6",
        "brand,x,y / Shell,1,3.1 / Total,2,4.2 / BP,1,1.1 / Shell,1,2 / BP,1,7 / Total,6,9",
    ],
)
def test_last_data_row_is_not_excluded_as_totals(rows):
    assert fit(write_rows(rows), "y").to_dict()["rows"]["train"] == rows.count(" / ")
