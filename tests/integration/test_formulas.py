"""Formulas, from the input to the saved and exported model."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch
from forked_processes import ForkedScript
from formula.sample_data import DATA, NEW_DATA, make_data, to_patsy
from helpers import fit, get_coefficients, get_saved_solution
from pytest import approx
from scipy import sparse

import torchreg
from torchreg import InputError


def test_command_reproduces_published_estimates(cli, reference):
    def train(file, formula, *extra_flags):
        flags = "--validation", 0, "--solver", "exact", "--no-report", "--json"
        record = cli("train", reference / "books" / file, "--formula", formula, *flags, *extra_flags).json()
        return record, {name: [row["estimate"], row["std_error"]] for name, row in record["inference"]["terms"].items()}

    formula = "log(wage) ~ female*educ + exper + I(exper^2) + tenure + I(tenure^2)"
    record, estimates = train("wage1.csv", formula, "--test", "female", "--covariance", "classical")
    assert estimates["female"] + estimates["female*educ"] == approx(
        [-0.226789, 0.167539, -0.005565, 0.013062], abs=1e-6
    )
    assert (record["inference"]["r2"], record["test"]["f"]) == approx((0.440964, 34.3255), rel=2e-6)
    formula = "lwage ~ educ + exper + union + married"
    assert train("wagepan.csv", formula, "--covariance", "classical")[1]["educ"] == approx(
        [0.103232, 0.004497], abs=1e-6
    )
    clustered = "--covariance", "cluster", "--cluster", "nr"
    assert train("wagepan.csv", formula, *clustered)[1]["educ"] == approx([0.103232, 0.008673], abs=1e-6)
    _, estimates = train("wagepan.csv", "lwage ~ union + married + I(exper^2) | nr + year", *clustered)
    # fixest's errors, whose small-sample factor counts the year effects. pyfixest 0.60 gives them with `year + nr`.
    assert estimates["union"] + estimates["married"] == approx([0.080002, 0.022743, 0.046680, 0.021004], abs=1e-6)


def test_non_identifier_names_and_mixed_column_types():
    frame = DATA.rename(columns={"a": "floor area", "b": "class", "c": "x.y"}).assign(
        new=DATA.k > 2, g=pd.Categorical(DATA.g, list("rqp"), ordered=True), id=[f"n{i}" for i in range(len(DATA))]
    )
    actual = fit(frame, formula="Y ~ log(`floor area`)*new + I(class^2) + sqrt(x.y) + g")
    assert actual.terms == ["log(floor area)", "new", "class^2", "sqrt(x.y)", "log(floor area)*new", "g[q]", "g[p]"]
    expected = smf.ols("y ~ np.log(a)*I(k > 2) + I(b**2) + np.sqrt(c) + g", DATA).fit().fittedvalues
    assert actual.predict(frame) == approx(expected.to_numpy())
    dotted = fit(frame, formula="y ~ .", cluster="h", weight="k", exclude=["x.y"])
    assert dotted.terms == ["floor area", "class", "new", "g[q]", "g[p]"]
    assert fit(frame, formula="y ~ h + k", cluster="g", weight="k").terms == ["k", "h[v]"]


def test_arrays_and_a_separate_target():
    x, expected = DATA[["a", "b", "k"]].to_numpy(), fit(DATA, formula="y ~ a*b + C(k)")
    assert fit(x, DATA.y.to_numpy(), formula="~ x0*x1 + C(x2)").predict(x) == approx(expected.predict(DATA))
    assert get_coefficients(fit(DATA, "y", formula="~ a*b + C(k)")) == approx(get_coefficients(expected))
    numbers = DATA[["a", "b", "y"]]
    logged = fit(numbers, formula="log(y) ~ log(a)*b", validation=numbers[:50])
    assert get_saved_solution(logged)["validation"]["mse"] == approx(np.mean(logged.residuals(numbers[:50]) ** 2))
    tensor = fit(torch.tensor(numbers.to_numpy()), formula="log(x2) ~ log(x0)*x1")
    assert get_coefficients(tensor) == approx(get_coefficients(logged))


def test_several_targets():
    joint, separate = fit(DATA, formula="log(y) + I(c/a) ~ g*b"), fit(DATA, formula="I(c/a) ~ g*b")
    assert joint.targets == ["log(y)", "c/a"]
    assert joint["c/a"].residuals(NEW_DATA.drop(columns="y")) == approx(separate.residuals(NEW_DATA))
    assert joint.residuals(NEW_DATA)[:, 1] == approx(separate.residuals(NEW_DATA))


@pytest.mark.parametrize("loss", ["mse", "huber"])
def test_sgd_reaches_the_exact_solution(loss):
    formula = "log(y) ~ g*a + g:h + bs(b, df=4) | k"
    record = fit(DATA, formula=formula, solver="both", loss=loss, weight="c", validation=0.2).to_dict()["solutions"]
    assert record["sgd"]["converged"]
    assert record["sgd"]["objective"] == approx(record["exact"]["objective"], rel=5e-3)


def test_weights_and_dropped_rows_from_a_chunked_file(small_blocks):
    frame = DATA.assign(a=DATA.a.mask(DATA.index % 9 == 0), y=DATA.y.mask(DATA.index == 4))
    frame.loc[4, "a"] = -1.0  # outside the domain, in a row that is dropped anyway
    frame.to_csv("t.csv", index=False)
    formula = "log(y) ~ g*log(a) + bs(b, df=5)"
    expected_fit = smf.wls(to_patsy(formula), frame.dropna(), weights=frame.dropna().c).fit()
    actual = fit("t.csv", formula=formula, weight="c", missing="drop")
    assert actual.predict(NEW_DATA) == approx(expected_fit.predict(NEW_DATA).to_numpy())


def test_imputed_values_stay_in_the_domain():
    frame = DATA.assign(d=DATA.a + np.exp(2 * DATA.b - 12))
    frame.loc[::4, "d"] = frame.loc[1::7, "a"] = np.nan
    result = fit(frame, formula="y ~ g*log(a) + log(d - a) + I(a > 3) + bs(a, df=4)", validation=0.2, missing="fill")
    assert result.to_dict()["rows"]["dropped"] == 0
    assert np.isfinite(result.predict(frame)).all()
    imputed = result.model.imputer(*result.encode(frame))
    assert (imputed[:, 1] <= imputed[:, 0]).any()
    assert result.predict(frame) == approx(result.model(*result.encode(frame)).detach().numpy())


def test_two_processes_match_one():
    options = {"formula": "log(y) ~ g*log(a) + bs(b, df=5) | k", "validation": 0.2, "accelerator": "cpu"}
    assert fit(DATA, devices=2, **options).predict(NEW_DATA) == approx(
        fit(DATA, **options).predict(NEW_DATA), rel=1e-10
    )


ALL_FEATURES_FORMULA = "log(y) ~ g*h*a + bs(b, df=5) + poly(log(c), 2) + I(c/a - 0.1) + I(g == 'q'):c | k"


def test_saved_run_predicts_without_the_parser():
    result = fit(DATA, formula=ALL_FEATURES_FORMULA)
    result.save("run", report=False)
    NEW_DATA.drop(columns="y").to_csv("new.csv", index=False)
    script = (
        "import sys; assert sys.modules.setdefault('formulaic', None) is None; from torchreg.predict import main;"
        "sys.exit(main('run new.csv --original-scale --interval 0.9 --output out.csv'.split()))"
    )
    status, _, stderr = ForkedScript(script).wait()
    assert status == 0, stderr
    assert pd.read_csv("out.csv").to_numpy() == approx(np.exp(result.predict(NEW_DATA, interval=0.9)))
    assert torchreg.load("run").coefficients == approx(result.coefficients)

    saved = Path("run/model.json")
    saved.write_text(json.dumps(json.loads(saved.read_text())).replace('"log"', '"__class__"'))
    with pytest.raises(InputError, match="__class__"):
        torchreg.load("run")


@pytest.mark.filterwarnings("ignore")
def test_export():
    incomplete = DATA.assign(a=DATA.a.mask(DATA.index == 0))  # so that the module fills missing numbers
    result, new_data = fit(incomplete, formula=ALL_FEATURES_FORMULA, missing="fill"), make_data(9, seed=2)
    new_data.loc[0, "g"], new_data.loc[1, "b"], new_data.loc[2, "a"] = "other", 40.0, np.nan
    shapes = [{0: torch.export.Dim("rows")}] * 2
    program = torch.export.export(result.model, result.encode(DATA), dynamic_shapes=shapes)
    assert program.module()(*result.encode(new_data)).detach().numpy() == approx(result.predict(new_data), rel=1e-12)
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.onnx.export(program, f="model.onnx", verbose=False)
    inputs = dict(zip(("x", "codes"), (tensor.numpy() for tensor in result.encode(new_data)), strict=True))
    assert onnxruntime.InferenceSession("model.onnx").run(None, inputs)[0] == approx(
        result.predict(new_data), rel=1e-10
    )


@pytest.mark.parametrize(
    "options",
    [{"target": "y"}, {"features": ["a"]}, {"degree": 2}, {"curve": "logarithmic"}, {"exclude": ["a"]}],
    ids=lambda options: next(iter(options)),
)
def test_conflicting_options_raise_input_error(options):
    with pytest.raises(InputError, match=next(iter(options))):
        fit(DATA, formula="y ~ a + b", **options)


def test_sparse_data_raises_input_error():
    with pytest.raises(InputError, match="dense"):
        fit(sparse.eye_array(9, format="csr"), np.arange(9.0), formula="~ x0*x1")
