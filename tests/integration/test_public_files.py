"""Public data sets, read as they are published."""

import numpy as np
import pytest
from helpers import fit
from pytest import approx


@pytest.mark.parametrize(
    ("name", "target", "options", "rows", "r2"),
    [
        ("winequality-red.csv", "quality", {}, 1599, 0.360552),
        ("housing.csv", "median_house_value", {"missing": "drop"}, 20433, 0.646464),
        (
            "AirQualityUCI.csv",
            "RH",
            {"exclude": ["Date", "Time"], "na_values": "-200", "missing": "drop"},
            827,
            0.964416,
        ),
        ("SeoulBikeData.csv", "Rented Bike Count", {"exclude": "Date"}, 8760, 0.550440),
        ("auto-mpg.data", "x0", {"exclude": "x8", "missing": "drop"}, 392, 0.821478),
    ],
)
def test_text_files_give_the_reference_r2(reference, name, target, options, rows, r2):
    record = fit(reference / "wild" / name, target, solver="both", **options).to_dict()
    assert (record["rows"]["train"], record["model"]) == (rows, "exact")
    assert [solution["train"]["r2"] for solution in record["solutions"].values()] == approx([r2, r2], abs=5e-7)


def test_workbook_gives_all_rows(reference):
    result = fit(reference / "wild/Real_estate_valuation.xlsx", "Y house price of unit area")
    assert result.to_dict()["rows"]["train"] == 414


def test_ames_model_predicts_every_test_row(reference):
    result = fit(reference / "wild/ames_train.csv", "SalePrice", solver="both", validation=0.2, log_dir="logs")
    predictions = result.predict(reference / "wild/ames_test.csv")
    assert result.to_dict()["model"] == "refit"
    assert len(predictions) == 1459
    assert np.isfinite(predictions).all()
