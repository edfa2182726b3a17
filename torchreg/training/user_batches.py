"""The batches of a user's DataLoader, and their pass through a `forward` that may do more than call the model."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchreg.data.batch_shapes import flatten_weights
from torchreg.errors import InputError, format_count
from torchreg.model.linear import LinearModel
from torchreg.model.params import Params
from torchreg.objective.losses import Loss

type SlopeFunction = Callable[[Params, Tensor], Tensor]  # (direction, step sizes) -> (step sizes, targets)
PREDICTION_ATTRIBUTES = ("forward", "predict", "build_design", "params", "scaler")  # of `LinearModel`


class UserBatch(NamedTuple):
    inputs: tuple[Any, ...]  # the arguments of `forward`: x, and codes if the model has categories
    y: Tensor | None = None
    weight: Tensor | None = None

    @classmethod
    def from_batch(cls, batch: Any, model: LinearModel, needs_targets: bool = True) -> "UserBatch":
        """Parse a sequence or a dictionary of x, codes, y and weight. Without `needs_targets`, it may be x alone."""
        names = ["x", "codes"] if model.terms.needs_codes else ["x"]
        if isinstance(batch, Mapping) and "x" in batch:
            batch = [batch[name] for name in (*names, "y") if name in batch] + [batch.get("weight")] * ("y" in batch)
        if not needs_targets:
            return cls(tuple(batch[: len(names)]) if isinstance(batch, tuple | list) else (batch,))
        if not isinstance(batch, tuple | list) or len(batch) - len(names) not in (1, 2):
            message = "The DataLoader must yield ({0}, y) or ({0}, y, weight) batches, or dictionaries with those keys."
            raise InputError(message.format(", ".join(names)))
        return cls(tuple(batch[: len(names)]), *batch[len(names) :])

    def align_rows(self, prediction: Tensor, model: LinearModel) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return `prediction` and y as float64 (rows, targets), and the weights (rows,). Each token is one row."""
        assert self.y is not None
        target_count = model.target_count if prediction.shape[-1:] == (model.target_count,) else 1
        assert target_count is not None
        if self.y.squeeze().shape != prediction.squeeze().shape:
            raise InputError(
                f"The model has {format_count(target_count, 'target')}, and y has the shape {tuple(self.y.shape)}. "
                f"The predictions have the shape {tuple(prediction.shape)}."
            )
        row_shape = (
            prediction.shape[:-1] if prediction.ndim > 1 and prediction.shape[-1] == target_count else prediction.shape
        )
        prediction, y = (values.double().reshape(-1, target_count) for values in (prediction, self.y))
        if self.weight is None:
            return prediction, y, None
        weight = flatten_weights(self.weight.double(), row_shape)
        is_padding = weight[:, None] == 0  # such a row may be NaN
        return prediction.masked_fill(is_padding, 0), y.masked_fill(is_padding, 0), weight


def overrides_prediction(model: LinearModel) -> bool:
    """Whether `model` or its class replaces one of `PREDICTION_ATTRIBUTES`."""
    return any(
        name in vars(model) or getattr(type(model), name) is not getattr(LinearModel, name)
        for name in PREDICTION_ATTRIBUTES
    )


def trace_forward(forward: Callable[[], Tensor], model: LinearModel) -> tuple[Tensor, tuple[Tensor, Any] | None, bool]:
    """Return `forward()`, the x and codes of its only call of `model`, and whether it is that call's unchanged output.

    If it is, the loss is that of a linear model of x, which torchreg's solvers can minimize.
    """
    calls: list[Any] = []

    def record_call(_: Any, arguments: tuple, keywords: dict[str, Any], output: Any) -> None:
        inputs = dict(zip(("x", "codes"), arguments, strict=False)) | keywords
        calls.append((inputs.get("x"), inputs.get("codes"), output, getattr(output, "_version", None)))

    with model.register_forward_hook(record_call, prepend=True, with_kwargs=True):
        prediction = forward()
    x = calls[0][0] if len(calls) == 1 else None
    if not isinstance(x, Tensor) or x.shape[-1] != model.terms.input_count:
        return prediction, None, False
    _, codes, output, version = calls[0]
    is_linear = not overrides_prediction(model) and output._version == version
    return prediction, (x.flatten(0, -2), codes), is_linear and prediction.squeeze().is_set_to(output.squeeze())


def linearize_loss(loss: Loss, prediction: Tensor, y: Tensor, weight: Tensor, model: LinearModel) -> SlopeFunction:
    """Return the slopes of the loss, summed over the targets, with `prediction` linearized in `model`'s parameters."""
    # The vector-Jacobian product is linear in `cotangent`, so its derivative is the Jacobian-vector product.
    cotangent = torch.zeros_like(prediction, requires_grad=True)
    parameters = [parameter for parameter, _ in model.pair_parameters(model.params) if parameter.requires_grad]
    products = torch.autograd.grad(prediction, parameters, cotangent, create_graph=True) if parameters else ()

    def compute_slopes(direction: Params, step_sizes: Tensor) -> Tensor:
        tangents = [values for parameter, values in model.pair_parameters(direction) if parameter.requires_grad]
        change = torch.autograd.grad(products, cotangent, tangents)[0] if products else cotangent
        slopes = loss.grad(y, prediction + step_sizes[:, None, None] * change) * change
        return (slopes @ weight).sum(1, keepdim=True)

    return compute_slopes
