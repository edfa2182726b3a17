"""Workbooks: numeric precision and the choice of sheet."""

import numpy as np
import pandas as pd
import pytest
from helpers import HOUSES, fit, get_coefficients, join_notes, write_text
from pytest import approx

from torchreg import InputError


def test_numbers_keep_full_precision():
    x = np.random.default_rng(0).random(30) * 1e-9
    pd.DataFrame({"x": [*x, "?"], "y": [*x * 3e9, None]}).to_excel("t.xlsx", index=False)
    assert get_coefficients(fit("t.xlsx", "y")) == approx([3e9], rel=1e-12)


def test_empty_file_is_named_in_the_error():
    with pytest.raises(InputError, match=r"t\.xlsx is empty"):
        fit(write_text("", "t.xlsx"), "y")


def test_ambiguous_sheets_require_the_sheet_option():
    with pd.ExcelWriter("t.xlsx") as book:
        HOUSES[:20].to_excel(book, sheet_name="Old")
        HOUSES.to_excel(book, sheet_name="New")
    with pytest.raises(InputError, match=r"'Old', 'New'.*with sheet"):
        fit("t.xlsx", "price")
    assert fit("t.xlsx", "price", sheet="new").to_dict()["rows"]["train"] == 200


def test_sheet_with_the_target_column_is_selected():
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"column": ["area", "price", "rooms"], "meaning": list("abc")}).to_excel(
            book, sheet_name="Read me", index=False
        )
        HOUSES.to_excel(book, sheet_name="Sales", index=False)
    result = fit("t.xlsx", "price")
    assert result.predict("t.xlsx") == approx(fit(HOUSES, "price").predict(HOUSES))
    assert "the sheet 'Sales' of t.xlsx, and not 'Read me'" in join_notes(result)
