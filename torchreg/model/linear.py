"""`LinearModel`, the module whose parameters every solver fits."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchreg.config.validation import CURVES, POSITIVE_INTEGER, make_choice_type, parse_option
from torchreg.data.blocks import SparseMatrix
from torchreg.errors import InputError
from torchreg.model.design import Design
from torchreg.model.imputation import Imputer
from torchreg.model.layer import Layer, alias_buffer, is_tracing
from torchreg.model.links import create_link
from torchreg.model.params import Coefficients, Params
from torchreg.model.scaler import Scaler
from torchreg.model.terms import Numeric, Terms

# Up to this |center| / scale, a product with uncentered inputs keeps 12 digits in float64 and 5 in float32.
MAX_CENTER_RATIOS = {torch.float64: 1000, torch.float32: 32}


class LinearModel(Layer):
    """prediction = link(bias + weight . (terms - mean) / scale), computed in float64.

    Takes x of shape (rows, inputs) in the data's units. Returns (rows,), or (rows, targets), in x's dtype.
    After `float()`, a model that is linear in all its inputs computes in float32 if x is float32.

    Args:
        inputs: The number of columns of x, or the `Terms` to compute from them.
        degree: Use every product of up to this many inputs.
        targets: The number of outputs. If None, there is one, and the output has no target axis.
        interaction_only: Use products of distinct inputs, but no powers.
        intercept: Whether `bias` is fitted.
        curve: "linear", "logarithmic" (of the inputs), "exponential" or "logistic".
        ceiling: The logistic curve's ceiling. If None, it is fitted.
        device: Where to create the parameters. `to` also moves the terms.
    """

    mean: Tensor
    scale: Tensor
    # (1 + terms,): low-order parts of the intercept and the raw coefficients, which `weight` cannot represent.
    coefficient_correction: Tensor | None = alias_buffer("last_digits")

    def __init__(
        self,
        inputs: int | Terms,
        degree: int = 1,
        *,
        targets: int | None = None,
        interaction_only: bool = False,
        intercept: bool = True,
        curve: str = "linear",
        ceiling: float | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        self.curve = parse_option("curve", make_choice_type(*CURVES), curve)
        self.target_count = None if targets is None else parse_option("targets", POSITIVE_INTEGER, targets)
        self.intercept = intercept
        self.ceiling = ceiling
        self.link = create_link(self.curve, ceiling)
        if not isinstance(inputs, Terms):
            numeric = Numeric(int(inputs), int(degree), interaction_only, self.curve == "logarithmic")
            inputs = Terms.from_numeric(numeric)
        self.imputer = Imputer()
        self.terms = inputs
        output_count, term_count = self.target_count or 1, inputs.term_count
        weight_shape = (term_count,) if targets is None else (output_count, term_count)
        bias = torch.zeros(output_count, dtype=torch.float64, device=device)
        self.weight = nn.Parameter(bias.new_zeros(weight_shape))
        self.bias = nn.Parameter(bias, intercept)
        self.link_params: nn.Parameter | None = None
        if self.link.parameter_count:
            values = self.bias.new_full((output_count, self.link.parameter_count), ceiling or 1.0)
            self.link_params = nn.Parameter(values, self.link.is_fitted)
        self.register_buffer("mean", self.bias.new_zeros(term_count))
        self.register_buffer("scale", self.bias.new_ones(term_count))
        self.register_buffer("last_digits", None)
        self._center_ratio = math.inf
        self.register_load_state_dict_post_hook(_finish_loading)

    def forward(self, x: Tensor | SparseMatrix, codes: Tensor | None = None) -> Tensor:
        """`codes` (rows, categories) holds the level indices, if the model has categories."""
        if not isinstance(x, Tensor):
            return self._apply_terms(x, codes)
        if x.ndim == 1:
            return self(x[None], None if codes is None else codes[None])[0]
        terms = self.terms
        if terms.is_shift and not self.link.parameter_count and x.shape[-1] == terms.input_count:
            prediction = self._apply_linear(self.imputer(x.flatten(0, -2) if x.ndim > 2 else x, codes), terms.center)
        else:
            prediction = self._apply_terms(x, codes)
        prediction = prediction.unflatten(0, x.shape[:-1]) if x.ndim > 2 else prediction
        return prediction.to(x.dtype) if x.is_floating_point() and x.dtype != prediction.dtype else prediction

    def build_design(
        self, x: Tensor | SparseMatrix, codes: Tensor | None = None, regresses_levels: bool = True
    ) -> Design:
        """Return the unstandardized terms of `x` (..., inputs) and `codes` (rows, categories), after imputation."""
        if x.shape[-1] != self.terms.input_count:
            raise InputError(
                f"The model takes {self.terms.input_count} input(s), and x has the shape {tuple(x.shape)}. "
                f"Give (rows, {self.terms.input_count})."
            )
        return self.terms(
            self.imputer(x.flatten(0, -2), codes) if isinstance(x, Tensor) else x, codes, regresses_levels
        )

    def predict(self, design: Design) -> Tensor:
        """Return predictions of shape (targets, rows)."""
        params = self.params
        return self.link(self.scaler.compute_linear_predictor(design, params), params.link)

    @property
    def scaler(self) -> Scaler:
        return Scaler(self.mean.double(), self.scale.double())

    @property
    def params(self) -> Params:
        """Differentiable views of the parameters."""
        return self._collect_params(lambda parameter: parameter)

    @property
    def grads(self) -> Params:
        return self._collect_params(lambda param: torch.zeros_like(param) if param.grad is None else param.grad)

    @torch.no_grad()
    def set_params(self, params: Params) -> "LinearModel":
        for parameter, values in self.pair_parameters(params):
            parameter.copy_(values)
        return self

    def pair_parameters(self, params: Params) -> list[tuple[nn.Parameter, Tensor]]:
        """Pair each of the module's parameters with the corresponding field of `params`, reshaped to match."""
        pairs = (self.weight, params.coef), (self.bias, params.intercept), (self.link_params, params.link)
        return [(parameter, values.reshape(parameter.shape)) for parameter, values in pairs if parameter is not None]

    @torch.no_grad()
    def standardize(self, x: Tensor) -> "LinearModel":
        """Fit the centers, means and scales to the training inputs `x`, as `fit` does. Call it before training."""
        if self.intercept and (numeric := self.terms.numeric) is not None:
            numeric.center = None
            numeric.center = numeric.with_degree(1)(x.double()).mean(0)
        terms = self.build_design(x).to_dense()
        self.mean = terms.mean(0) if self.intercept else torch.zeros_like(terms[0])
        is_informative = (terms != (terms[0] if self.intercept else 0)).any(0)
        self.scale = torch.where(is_informative, (terms - self.mean).square().mean(0).sqrt(), torch.inf)
        self.update_center_ratio()
        return self

    def update_center_ratio(self) -> None:
        """Record the largest |center| / scale, which tells `forward` whether it can skip a centered copy of x."""
        if self.terms.is_shift and self.terms.center is not None and len(self.scale) and not self.scale.is_meta:
            self._center_ratio = float((self.terms.center.abs() / self.scale).max())

    def compute_coefficients(self, params: Params | None = None) -> Coefficients:
        """Convert `params`, by default the module's, to coefficients of the uncentered terms in the data's units."""
        raw = self.terms.uncenter(self.scaler.unscale_params(self.params if params is None else params))
        if self.coefficient_correction is None:
            return raw
        correction = self.coefficient_correction.numpy(force=True)
        return Coefficients(raw.coef + correction[1:], raw.intercept + correction[0])

    def to_config(self) -> dict[str, Any]:
        return {
            "terms": self.terms.to_config(),
            "targets": self.target_count,
            "intercept": bool(self.intercept),
            "curve": self.curve,
            "ceiling": None if self.ceiling is None else float(self.ceiling),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "LinearModel":
        options = {key: config[key] for key in ("targets", "intercept", "curve", "ceiling")}
        return cls(Terms.from_config(config["terms"]), **options)

    def extra_repr(self) -> str:
        sizes = f"inputs={self.terms.input_count}, terms={self.terms.term_count}, targets={self.target_count or 1}"
        return sizes if self.curve == "linear" else f"{sizes}, curve={self.curve!r}"

    def _apply_terms(self, x: Tensor | SparseMatrix, codes: Tensor | None) -> Tensor:
        prediction = self.predict(self.build_design(x, codes))
        return prediction[0] if self.target_count is None else prediction.T

    def _apply_linear(self, x: Tensor, center: Tensor | None) -> Tensor:
        """Return `_apply_terms` of `x` (rows, inputs) as one matrix product. Requires `terms.is_shift`."""
        is_autocast = torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")  # it would round float32 further
        weight: Tensor = self.weight
        dtype = torch.float32 if x.dtype == weight.dtype == torch.float32 and not is_autocast else torch.float64

        def cast_tensor(tensor: Tensor) -> Tensor:  # a redundant `to` adds two nodes to an exported graph
            return tensor if tensor.dtype == dtype else tensor.to(dtype)

        x, weight, bias, mean, scale = map(cast_tensor, (x, weight, self.bias, self.mean, self.scale))
        # With few rows, standardizing x costs less than unscaling the weights. A graph cannot branch on that.
        has_few_rows = not is_tracing() and x.shape[0] <= (self.target_count or 1)
        if center is not None and self._center_ratio <= MAX_CENTER_RATIOS[dtype] and not has_few_rows:
            mean = mean + cast_tensor(center)
        elif center is not None:
            x = x - cast_tensor(center)
        if has_few_rows:
            x = (x - mean) / scale
        else:
            weight = weight / scale
            bias = bias - weight @ mean
        return torch.addmv(bias, x, weight) if weight.ndim == 1 else nn.functional.linear(x, weight, bias)

    def _collect_params(self, get_tensor: Callable[[nn.Parameter], Tensor]) -> Params:
        coef = get_tensor(self.weight).double().reshape(self.target_count or 1, self.terms.term_count)
        link = coef[:, :0] if self.link_params is None else get_tensor(self.link_params).double()
        return Params(coef, get_tensor(self.bias).double()[:, None], link)


def _finish_loading(model: LinearModel, _: Any) -> None:
    """Run after `load_state_dict`, which leaves a buffer that was None on the `state_dict`'s device."""
    model.to(model.weight.device).update_center_ratio()
