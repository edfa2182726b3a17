"""The inverse of the transform on a formula's left side."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchreg.errors import InputError
from torchreg.formula.expression import Expression

type Inverse = Callable[[Tensor], Tensor]
# A prediction outside a function's range is clamped to that range.
UNARY_INVERSES: dict[str, Inverse] = {
    "log": torch.exp,
    "log1p": torch.expm1,
    "exp": lambda z: z.clamp(min=0).log(),
    "sqrt": lambda z: z.clamp(min=0).square(),
    "negative": torch.neg,
}


def build_inverse(target: Expression) -> Inverse:
    """Return the map from predictions of `target` to its column: (rows, 1), or (rows, 3) with an interval's bounds."""
    steps = []
    node = target
    while node.operation != "column":
        variables = [operand for operand in node.operands if operand.columns]
        if len(variables) != 1 or (step := UNARY_INVERSES.get(node.operation) or _invert_binary(node)) is None:
            raise InputError(f"{target.to_string()!r} is not invertible. Predict without --original-scale.")
        steps.append(step)
        (node,) = variables

    def apply_steps(predictions: Tensor) -> Tensor:
        for step in steps:
            predictions = step(predictions)
        return torch.cat([predictions[:, :1], predictions[:, 1:].sort(1).values], dim=1)  # a step may be decreasing

    return apply_steps


def _invert_binary(node: Expression) -> Inverse | None:
    """Invert an operation on one variable and one constant. Return None if it has no inverse."""
    if len(node.operands) != 2:
        return None
    is_variable_left = bool(node.operands[0].columns)
    operand = node.operands[1 if is_variable_left else 0]
    constant = float(operand.evaluate(lambda leaf: torch.tensor(leaf.value, dtype=torch.float64)))
    match node.operation:
        case "+":
            return lambda z: z - constant
        case "-":
            return lambda z: z + constant if is_variable_left else constant - z
        case "*" if constant:
            return lambda z: z / constant
        case "/" if constant:
            return lambda z: z * constant if is_variable_left else constant * _invert_power(z, -1)
        case "^" if is_variable_left and constant % 2:
            return partial(_invert_power, power=constant)
        case "^" if not is_variable_left and constant > 0 and constant != 1:
            return lambda z: z.clamp(min=0).log() / z.new_tensor(constant).log()
    return None


def _invert_power(z: Tensor, power: float) -> Tensor:
    """Return y with y ** `power` = `z`. Both are (rows, 1), or (rows, 3): prediction, lower and upper."""
    if power % 2 != 1:
        return z.clamp(min=0) ** (1 / power)
    if power < 0:  # an interval that crosses 0 is unbounded on that side
        z = torch.where(z * z[:, :1] < 0, 0 * z[:, :1], z)
    return (z.abs() ** (1 / power)).copysign(z)
