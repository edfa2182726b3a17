from pathlib import Path

import pytest
from formula.sample_data import DATA
from helpers import fit, make_houses

from torchreg import InputError


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y = a", "has no ~"),
        ("y ~ a +", "cannot be parsed"),
        ("y ~ (a + b", "cannot be parsed"),
        ("y ~ a b", "cannot be parsed"),
        ("y ~ I(a +)", "cannot be parsed"),
        ("y ~ `a", "stray `"),
        ("y ~ a ~ b", "cannot be parsed|not allowed"),
        ("y ~ a | g | h", "not allowed"),
        ("y ~ age", "no column 'age'"),
        ("y ~ sin(a)", "no function 'sin'"),
        ("y ~ factor(k)", "Did you mean 'C'"),
        ("y ~ I(open('made', 'w'))", "no function 'open'"),
        ("y ~ I(a[0])", "cannot contain 'a\\[0\\]'"),
        ("y ~ I(1 < a < 3)", "cannot contain"),
        ("y ~ a + a^2", r"Write I\(a\^2\)"),
        ("y ~ 2*a", "inside I"),
        ("y ~ log(a, 10)", "one argument"),
        ("y ~ log(g)", "'g', which in the data is a category"),
        ("y ~ poly(a)", "an integer from 1 to 20"),
        ("y ~ bs(a, df=2)", "an integer from 3 to 100"),
        ("y ~ bs(a, knots=4)", "no other argument"),
        ("y ~ C(g, ref='z')", "level 'z'"),
        ("y ~ C(g, ref='q') + C(g, ref='r'):a", "two reference levels"),
        ("", "has no ~"),
        ("y ~ I(a/(g == 'q'))", "no finite value"),
        ("y ~ C(log(a))", "takes a column"),
        ("y ~ log(poly(a, 2))", "cannot be nested"),
        ("y ~ a | log(k)", "only columns"),
        ("y ~ 1", "no column to predict from"),
        ("log(y) ~ a + y", "'y' is the target"),
        ("g ~ a", "is not a number"),
        ("C(k) ~ a", "left side"),
        ("~ a", "Name the column to predict"),
        ("y ~ bs(a, df=100):bs(b, df=100):bs(c, df=100)", "200,000 coefficients"),
        ("y ~ C(a):C(b):C(c)", "200,000 coefficients"),
        ("y ~ (" + "+".join(f"I(a + {n})" for n in range(40)) + ")^40", "20,000 terms"),
        ("y ~ " + " + ".join(["(a + b + c + g + h + k)^6"] * 1000), "20,000 terms"),
        ("y ~ " + "log(" * 3000 + "a" + ")" * 3000, "cannot be parsed|too deeply"),
        ("y ~ a" + " + a" * 30000, "100,000"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_formula_raises_a_one_line_error(formula, message):
    with pytest.raises(InputError, match=message) as error_info:
        fit(DATA, formula=formula)
    assert "\n" not in str(error_info.value)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("left", ["price - area", "log(price) - log(area)", "rooms + (price - area)"])
def test_subtraction_on_the_left_side_raises_input_error(left):
    with pytest.raises(InputError, match=r"write I\(y - z\)"):
        fit(make_houses(), formula=f"{left} ~ city")
