"""The `model` hyperparameter of a `RegressionModule`'s checkpoint."""

import sys
from typing import Any

from torchreg.errors import InputError
from torchreg.model.linear import LinearModel
from torchreg.training.user_batches import overrides_prediction


def export_model_config(model: LinearModel) -> dict[str, Any]:
    """Return `model.to_config()`, with the name of its class if a `LinearModel` would predict other values."""
    class_name = f"{type(model).__module__}:{type(model).__qualname__}"
    return model.to_config() | ({"class": class_name} if overrides_prediction(model) else {})


def restore_model(config: dict[str, Any]) -> LinearModel:
    """The inverse of `export_model_config`. It imports no module, because a checkpoint may be untrusted."""
    module_name, _, class_name = config.get("class", f"{__name__}:LinearModel").partition(":")
    model_class: Any = getattr(sys.modules.get(module_name), "__dict__", {}).get(class_name)
    is_subclass = isinstance(model_class, type) and issubclass(model_class, LinearModel)
    if not (is_subclass and model_class.__init__ is LinearModel.__init__):
        raise InputError(f"The checkpoint's model is a {class_name}. Pass an instance of it as model=.")
    return model_class.from_config(config)
