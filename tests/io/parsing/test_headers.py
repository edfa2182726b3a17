"""Detection of the header, title rows and a row of units."""

import numpy as np
import pytest
from helpers import HOUSES, fit, get_coefficients, join_notes, make_linear_data, write_text
from pytest import approx
from reader_helpers import LINES, write_rows

from torchreg import InputError


def test_columns_without_header_get_generated_names():
    assert get_coefficients(fit(write_text("\n".join(LINES)), "x4")) == approx(get_coefficients(fit(HOUSES, "price")))


def test_numeric_names_require_header_row():
    path = write_text("2019,2020\n1,2\n2,4\n4,8\n")
    with pytest.raises(InputError, match="header_row"):
        fit(path, "2020")
    assert fit(path, "2020", header_row=1).coefficients == approx({"2019": 2})


def test_header_with_a_missing_name_raises_input_error():
    with pytest.raises(InputError, match="the header has 2 names and the rows have 3 cells"):
        fit(write_text("year,mean\n1980,338.8,0.1\n1981,340.1,0.2\n1982,341.5,0.1\n1983,343.2,0.1\n"), "mean")


@pytest.mark.parametrize(
    ("preamble", "note"),
    [
        ("# a b y", ""),
        ("# Measured, in May, twice\n# a,b,y", "1 comment line"),
        ("# one, two, three\n#\n# four\na,b,y", "3 comment lines"),
        ("a,b,y\nm,kg/s,%", "as units: 'm', 'kg/s', '%'"),
        ("Results\n\na,b,y\n(m),,[s]", "1 row above the table"),
    ],
)
def test_comments_and_units_are_skipped_and_counted(preamble, note):
    x, y = make_linear_data(40, 2)
    np.savetxt("t.txt", np.c_[x, y], delimiter="," if "," in preamble else " ", header=preamble, comments="")
    result = fit("t.txt", "y")
    assert result.coefficients == approx(dict(zip("ab", get_coefficients(fit(x, y)), strict=True)))
    assert note in join_notes(result)


def test_first_data_row_is_not_skipped_as_units():
    result = fit(
        write_rows("g,x,z,y / a,gone,gone,4 / b,1,2,3 / a,2,1,5 / b,3,7,8 / a,4,2,9 / b,4,4,1"), "y", na_values="gone"
    )
    assert len(result.predict(write_rows("g,x,z / a,gone,gone / b,1,2 / b,2,1 / b,3,3"))) == 4
    with pytest.raises(InputError, match="row 2, column 'x': 'low'"):
        result.predict(write_rows("g,x,z / a,low,high / b,1,2 / a,2,1 / b,3,3"))
