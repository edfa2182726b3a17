import numpy as np
import pandas as pd
import pytest
from formula.sample_data import DATA
from helpers import fit
from pytest import approx

from torchreg import InputError


def test_domain_error_names_the_row(cli):
    invalid_data = DATA.assign(a=DATA.a.mask(DATA.index == 7, 0))
    for formula in ("y ~ log(a)", "log(a) ~ b", "y ~ I(b/a)", "y ~ bs(sqrt(a - 1), df=4)", "y ~ I(1/a > 1):g"):
        with pytest.raises(InputError, match=r"row 7, column .* has no finite value where .*'a' is 0"):
            fit(invalid_data, formula=formula)
    result = fit(DATA, formula="y ~ log(a)", log_dir="logs", report=False)
    for method in (result.predict, result.encode):
        with pytest.raises(InputError, match="row 7, column 'a'"):
            method(invalid_data)
    invalid_data.to_csv("bad.csv", index=False)
    process = cli("predict", result.to_dict()["run"], "bad.csv")
    assert (process.status, "bad.csv, row 9, column 'a'" in process.err) == (2, True)


@pytest.mark.parametrize("comparison", ["v > 0.3", "v == 0.1", "0.2 >= v"])
def test_comparison_ignores_float32_rounding(comparison):
    frame = pd.DataFrame({"v": np.arange(200) % 5 / 10})
    frame["y"] = 1.0 * frame.eval(comparison)
    assert fit(frame.astype("float32"), formula=f"y ~ I({comparison})").coef == approx([1])
