"""The Python peers' implementations of each task.

A `prepare_*` function takes the task's input and returns the call to time, or takes settings and returns such a
function. Most calls return (coefficients, intercept). Imports are local, because each peer runs in a separate process
and adelie in a separate environment.
"""

import importlib
import json
import os
import sys

import numpy as np

from benchmarks.inputs import FLIGHTS, RIDGE_PENALTIES, get_path_penalties, make_house_frame, make_panel_frame
from benchmarks.measure import run_command, time_call

NO_PENALTY = 1e-6  # with it, Ridge is scikit-learn's fastest way to least squares
CSV_SCRIPT = f"""
import sys, polars
from sklearn.linear_model import Ridge
frame = polars.read_csv(sys.argv[1])
model = Ridge({NO_PENALTY}, copy_X=False).fit(frame.drop("x50").to_numpy(writable=True), frame["x50"].to_numpy())
print([model.coef_.tolist(), float(model.intercept_)])
"""
FLIGHTS_SCRIPT = """
import sys, numpy as np, pandas
from scipy import sparse
from scipy.sparse.linalg import lsmr
frame = pandas.read_csv(sys.argv[1]).dropna(subset="arr_delay")
y, distance = (frame.pop(name).to_numpy(float) for name in ("arr_delay", "distance"))
codes = [pandas.factorize(frame[name], use_na_sentinel=False)[0] for name in frame]
dummies = [sparse.csr_array((np.ones(len(y)), (np.arange(len(y)), indices))) for indices in codes]
x = sparse.hstack([sparse.csr_array((distance - distance.mean())[:, None]), *dummies], format="csr")
x = x @ sparse.diags_array(x.power(2).sum(0) ** -0.5)
print(np.mean((y - x @ lsmr(x, y, atol=1e-8, btol=1e-8)[0]) ** 2))
"""


def solve_normal_equations(data):
    """Return the reference (coefficients, intercept) of least squares, in float64. The inputs are well conditioned."""
    x, y = data.x.astype(float), data.y.astype(float)
    x -= (mean := x.mean(0))
    coef = np.linalg.solve(x.T @ x, (y - y.mean()) @ x)
    return coef, y.mean() - coef @ mean


def prepare_ridge(library):
    return lambda data: _bind_fit(_make_ridge(library), data.x, data.y)


def prepare_ridge_prediction(library):
    def prepare(data):
        model = _make_ridge(library).fit(data.x[:10_000], data.y[:10_000])
        return lambda: model.predict(data.x)

    return prepare


def prepare_pipeline_prediction(data):
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    frame = make_house_frame(data)
    encoder = make_column_transformer((OneHotEncoder(sparse_output=False), ["city"]), remainder="passthrough")
    model, first_row = make_pipeline(encoder, _make_ridge("sklearn")).fit(frame, data.y), frame.head(1)
    return lambda: model.predict(first_row)


def prepare_scaled_sgd(rate=None, average_after=None):
    """With a `rate`, a million averaged steps at that constant rate. Without, scikit-learn's defaults."""

    def prepare(data):
        from sklearn.linear_model import SGDRegressor
        from sklearn.preprocessing import StandardScaler

        tuned = {"learning_rate": "constant", "eta0": rate, "average": average_after, "tol": None}
        options = tuned | {"max_iter": max(1, round(1e6 / len(data.x)))} if rate else {}

        def run_once():
            scaler, model = StandardScaler(), SGDRegressor(penalty=None, random_state=0, **options)
            slopes = model.fit(scaler.fit_transform(data.x), data.y).coef_ / scaler.scale_
            return slopes, model.intercept_[0] - slopes @ scaler.mean_

        return run_once

    return prepare


def prepare_lightning_epoch(x, y):
    import lightning
    import torch

    class Textbook(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(x.shape[1], 1, dtype=inputs.dtype)

        def training_step(self, batch, _):
            return torch.nn.functional.mse_loss(self.linear(batch[0])[:, 0], batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.005)

    inputs, targets = torch.as_tensor(x), torch.as_tensor(y)
    mean, scale = inputs.mean(0), inputs.std(0)
    dataset = torch.utils.data.TensorDataset((inputs - mean) / scale, targets)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)

    def run_once():
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", devices=1, **quiet)
        trainer.fit(module := Textbook(), torch.utils.data.DataLoader(dataset, batch_size=256, shuffle=True))
        slopes = module.linear.weight.detach()[0].to(scale.device) / scale
        return slopes.cpu().numpy(), module.linear.bias.item() - float(slopes @ mean)

    return run_once


def prepare_ols_table(data):
    from statsmodels.api import OLS, add_constant

    design = add_constant(data.x)

    def run_once():
        fitted = OLS(data.y, design).fit()
        return fitted.params, fitted.bse, fitted.pvalues

    return run_once


def prepare_quant_reg(data):
    from statsmodels.api import QuantReg, add_constant

    design = add_constant(data.x)

    def run_once():
        parameters = QuantReg(data.y, design).fit(0.5).params
        return parameters[1:], parameters[0]

    return run_once


def prepare_lasso_cv(data):
    from sklearn.linear_model import LassoCV
    from sklearn.model_selection import PredefinedSplit

    model = LassoCV(cv=PredefinedSplit(data.fold), alphas=100, eps=1e-4, n_jobs=-1)
    return _bind_fit(model, np.asfortranarray(data.x), data.y)


def prepare_adelie_lasso(data):
    """adelie solves for one penalty fastest along a short path. The best of three lengths is chosen before timing."""
    paths = (_bind_adelie_path(data, np.geomspace(data.l1_max, data.l1, points)) for points in (5, 10, 20))
    path = min(paths, key=lambda path: time_call(path, repeats=1, warm_up=False, min_seconds=0)[0])
    return lambda: tuple(part[-1] for part in path())


def prepare_adelie_path(data):
    return _bind_adelie_path(data, get_path_penalties(data))


def prepare_ridge_cv(data):
    from sklearn.linear_model import RidgeCV

    return _bind_fit(RidgeCV(RIDGE_PENALTIES * len(data.x), alpha_per_target=True), data.x, data.y)


def prepare_himalaya_ridge_cv(data):
    from himalaya.backend import set_backend
    from himalaya.prepare_ridge import RidgeCV

    set_backend("torch")
    model = RidgeCV(RIDGE_PENALTIES * len(data.x), fit_intercept=True, cv=5, solver_params={"n_alphas_batch": 5})
    return lambda: (np.asarray(model.fit(data.x, data.y).coef_).T, np.asarray(model.intercept_))


def prepare_pyfixest_panel(demeaner):
    def prepare(data):
        import pyfixest

        frame, formula = make_panel_frame(data)
        options = {"demeaner": getattr(pyfixest, demeaner)(), "copy_data": False, "store_data": False, "lean": True}

        def run_once():
            fitted = pyfixest.feols(formula, frame, vcov={"CRV1": "worker"}, **options)
            return fitted.coef(), fitted.se()

        return run_once

    return prepare


def prepare_polars_script(data):
    return _bind_script(CSV_SCRIPT, data.directory / "table.csv")


def prepare_lsmr_script(data):
    return _bind_script(FLIGHTS_SCRIPT, data.directory / FLIGHTS.name)


def _make_ridge(library):
    return importlib.import_module(f"{library}.linear_model").Ridge(NO_PENALTY)


def _bind_fit(model, x, y):
    return lambda: (model.fit(x, y).coef_, model.intercept_)


def _bind_adelie_path(data, l1s):
    import adelie

    x = np.asfortranarray(data.x)
    options = {"tol": 1e-10, "early_exit": False, "progress_bar": False, "n_threads": os.cpu_count()}

    def run_once():
        state = adelie.grpnet(x, adelie.glm.gaussian(data.y), lmda_path=l1s / 2, **options)
        return state.betas.toarray(), state.intercepts

    return run_once


def _bind_script(source, path):
    return lambda: json.loads(run_command(sys.executable, "-c", source, path).output)
