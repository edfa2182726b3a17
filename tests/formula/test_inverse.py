import numpy as np
import pytest
from formula.sample_data import DATA, NEW_DATA
from helpers import fit
from pytest import approx

from torchreg import InputError


@pytest.mark.parametrize(
    ("left", "inverse"),
    [
        ("y", lambda z: z),
        ("log1p(y)", np.expm1),
        ("sqrt(y)", np.square),
        ("I(100*log(y + 5))", lambda z: np.exp(z / 100) - 5),
        ("I(3 - y^0.25/2)", lambda z: (6 - 2 * z) ** 4),
        ("I(1/y)", lambda z: 1 / z),
    ],
)
def test_original_scale_inverts_the_left_side(left, inverse):
    result = fit(DATA, formula=f"{left} ~ g*a + poly(b, 2)")
    expected = inverse(result.predict(NEW_DATA, interval=0.9))
    expected[:, 1:].sort()
    assert result.predict(NEW_DATA, interval=0.9, original_scale=True) == approx(expected)
    assert result.predict(NEW_DATA, original_scale=True) == approx(expected[:, 0])


@pytest.mark.parametrize("left", ["abs(y)", "I(y^2)", "log(y/c)", "I(y > 30)"])
def test_non_invertible_left_side_raises_input_error(left):
    with pytest.raises(InputError, match="is not invertible"):
        fit(DATA, formula=f"{left} ~ a").predict(NEW_DATA, original_scale=True)
