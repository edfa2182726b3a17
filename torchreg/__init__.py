"""Linear regression on PyTorch and Lightning. Start with `torchreg.fit`."""

import importlib
from typing import TYPE_CHECKING, Any

from torchreg.errors import InputError, TrainingError
from torchreg.runtime.global_state import isolate_imports

if TYPE_CHECKING:
    from torchreg.accumulator import RegressionAccumulator
    from torchreg.api import fit, lasso_path, load
    from torchreg.estimator import Regressor as Regressor
    from torchreg.model.linear import LinearModel
    from torchreg.model.polynomial import PolynomialFeatures
    from torchreg.result import Result
    from torchreg.training.lightning_module import RegressionModule

__version__ = "0.2.0"
# Regressor is omitted so that `import *` works without scikit-learn.
__all__ = [
    "InputError",
    "LinearModel",
    "PolynomialFeatures",
    "RegressionAccumulator",
    "RegressionModule",
    "Result",
    "TrainingError",
    "fit",
    "lasso_path",
    "load",
]

# These names are imported on first use, because importing torch takes a second and Lightning three.
_MODULE_BY_NAME = {
    "LinearModel": "model.linear",
    "PolynomialFeatures": "model.polynomial",
    "RegressionAccumulator": "accumulator",
    "RegressionModule": "training.lightning_module",
    "Regressor": "estimator",
    "Result": "result",
    "fit": "api",
    "lasso_path": "api",
    "load": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'torchreg' has no attribute {name!r}")
    with isolate_imports():
        globals()[name] = getattr(importlib.import_module(f"torchreg.{_MODULE_BY_NAME[name]}"), name)
    return globals()[name]
