"""The layer that replaces a missing number with its linear prediction from the row's other inputs."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchreg.linalg.conjugate_gradient import solve_cg
from torchreg.model.layer import Layer, alias_buffer, is_tracing

MAX_CG_ITERATIONS = 32  # the result is exact for a row with up to this many missing numbers
MAX_PERTURBED_ELEMENTS = 2**20  # of the perturbed copies of rows that `compute_variance` holds at a time
QUADRATURE_NODE = math.sqrt(3)  # of the three-point Gauss-Hermite rule, whose outer nodes have weight 1/6


def apply_log(x: Tensor, log_mask: Tensor | None) -> Tensor:
    """Take the logarithm of the columns of `x` that `log_mask` selects."""
    return x if log_mask is None else torch.where(log_mask, x.log(), x)


class Imputer(Layer):
    """Replaces NaN with its conditional mean, modeling the inputs as jointly normal given the categories' levels.

    Without `precision` it imputes `mean`, and without `mean` it is the identity. `fit_imputer` sets the buffers.
    """

    OPTIONAL_BUFFERS = ("effect_variances",)
    # (inputs,): those whose logarithm is a term. For them, the other buffers describe that logarithm.
    log_mask: Tensor | None = alias_buffer("logged")
    mean: Tensor | None  # (inputs,)
    scale: Tensor
    lower_bound: Tensor = alias_buffer("low")  # of imputed values
    upper_bound: Tensor = alias_buffer("high")
    precision: Tensor | None  # (inputs, inputs): the inverse covariance of the standardized inputs, given the levels
    # (effects, inputs), standardized. Row 0 is zero, for levels without a fitted effect.
    level_effects: Tensor | None = alias_buffer("effects")
    effect_variances: Tensor  # (effects,): each effect's sampling variance, relative to the residual variance
    effect_indices: Tensor = alias_buffer("slots")  # each level's row of `level_effects`
    category_offsets: Tensor = alias_buffer("first_slots")  # the index of each category's code 0 in `effect_indices`

    def __init__(self) -> None:
        super().__init__()
        names = "logged", "mean", "scale", "low", "high", "precision", "effects", "slots", "first_slots"
        # Ten calls of `register_buffer` would be 1% of a small fit.
        self._buffers.update(dict.fromkeys((*names, "effect_variances")))

    @property
    def description(self) -> str:
        return "the training mean" if self.precision is None else "their prediction from the other inputs"

    def forward(self, x: Tensor, codes: Tensor | None = None) -> Tensor:
        """Return `x` (rows, inputs) with NaN imputed. `codes` (rows, categories) holds the level indices."""
        if self.mean is None:
            return x
        x = x.double()
        if self.precision is None:
            return torch.where(x.isnan(), self._invert_log(self.mean), x)
        if is_tracing(x, codes, self.precision):
            return self._impute_rows(x, codes, x.shape[1])
        if not len(incomplete_rows := x.sum(1).isnan().nonzero()[:, 0]):
            return x
        x = x.clone()
        missing_counts = x.index_select(0, incomplete_rows).isnan().sum(1)
        for mask in (missing_counts == 1, missing_counts > 1):  # most rows lack one number, and need no iteration
            if len(rows := incomplete_rows[mask]):
                row_codes = None if codes is None else codes[rows]
                imputed = self._impute_rows(x.index_select(0, rows), row_codes, int(missing_counts[mask].max()))
                x.index_copy_(0, rows, imputed)
        return x

    def compute_variance(
        self, x: Tensor, codes: Tensor | None, predict: Callable[[Tensor, Tensor | None], Tensor]
    ) -> Tensor:
        """Return the (targets, rows) mean squared error that imputing the NaN cells of `x` adds to `predict`.

        `predict` maps imputed inputs and codes to (targets, rows). The result is exact if it is linear in the missing
        inputs, or quadratic in a single one. An imputer of format 1 or 2 lacks the buffers that this needs.
        """
        imputed = self(x, codes)
        prediction = predict(imputed, codes)
        variance = torch.zeros_like(prediction)
        is_missing = x.isnan()
        missing_counts = is_missing.sum(1)
        unseen_covariances = self._compute_unseen_covariances(codes)
        for missing_count in missing_counts[missing_counts > 0].unique().tolist():
            batch_size = max(1, MAX_PERTURBED_ELEMENTS // (missing_count * max(x.shape[1], len(prediction))))
            for rows in (missing_counts == missing_count).nonzero()[:, 0].split(batch_size):
                columns = is_missing[rows].nonzero()[:, 1].view(len(rows), 1, missing_count)
                row_codes = None if codes is None else codes[rows]
                axes = self._compute_error_axes(columns, row_codes, unseen_covariances)
                steps = imputed.new_zeros((len(rows), missing_count, x.shape[1]))
                steps = steps.scatter_(2, columns.expand_as(axes), axes).flatten(0, 1) * self.scale
                repeated_rows = rows.repeat_interleave(missing_count)
                center = apply_log(imputed[repeated_rows], self.log_mask)
                for node in (-QUADRATURE_NODE, QUADRATURE_NODE):
                    perturbed = torch.where(steps == 0, imputed[repeated_rows], self._invert_log(center + node * steps))
                    perturbed_prediction = predict(perturbed, None if codes is None else codes[repeated_rows])
                    change = perturbed_prediction - prediction[:, repeated_rows]
                    variance[:, rows] += change.square().unflatten(1, (len(rows), missing_count)).sum(2) / 6
        return variance

    def _compute_unseen_covariances(self, codes: Tensor | None) -> dict[int, Tensor]:
        """For each category with an unseen level in `codes`, the covariance of `precision` times a level's effect."""
        if self.level_effects is None or self.precision is None or codes is None:
            return {}
        offsets = [*self.category_offsets.tolist(), len(self.effect_indices) + 1]
        covariances = {}
        for category in (codes < 0).any(0).nonzero()[:, 0].tolist():
            indices = self.effect_indices[offsets[category] : offsets[category + 1] - 1]
            gradients = self.level_effects[indices] @ self.precision
            covariances[category] = gradients.T @ gradients / len(gradients)
        return covariances

    def _compute_error_axes(
        self, columns: Tensor, codes: Tensor | None, unseen_covariances: dict[int, Tensor]
    ) -> Tensor:
        """Return matrices A, (rows, k, k), for which A'A is the covariance of the standardized imputation errors.

        `columns` (rows, 1, k) holds the indices of each row's k missing inputs.
        """
        if self.precision is None:
            return torch.diag_embed(torch.ones_like(columns[:, 0], dtype=self.scale.dtype))
        submatrices = columns.mT, columns
        precision = gradient_covariance = self.precision[submatrices]
        if self.level_effects is not None and codes is not None:
            level_variance = self.effect_variances[self.effect_indices[codes.long() + self.category_offsets]].sum(1)
            gradient_covariance = precision * (1 + level_variance[:, None, None])
            for category, covariance in unseen_covariances.items():
                gradient_covariance += covariance[submatrices] * (codes[:, category, None, None] < 0)
        values, vectors = torch.linalg.eigh(gradient_covariance)
        return torch.linalg.solve(precision, vectors * values.clamp(min=0).sqrt()[:, None]).mT

    def _impute_rows(self, x: Tensor, codes: Tensor | None, max_missing_count: int) -> Tensor:
        """Solve for each row's missing entries by conjugate gradients, which `torch.export` can trace."""
        assert self.mean is not None
        assert self.precision is not None
        expected = self.mean
        if self.level_effects is not None and codes is not None:
            effects = self.level_effects[self.effect_indices[codes.long() + self.category_offsets]]
            expected = expected + self.scale * effects.sum(1)
        is_missing = x.isnan()
        standardized = (torch.where(is_missing, expected, apply_log(x, self.log_mask)) - expected).div_(self.scale)
        mask = is_missing.double()
        precision, diagonal = self.precision, self.precision.diagonal()

        def multiply(vectors: Tensor) -> Tensor:
            return (vectors @ precision).mul_(mask)

        gradient = multiply(standardized)
        if max_missing_count == 1:  # each row's system is a single equation
            step = gradient / diagonal
        else:
            iterations = range(min(max_missing_count, MAX_CG_ITERATIONS))
            step = solve_cg(multiply, gradient, lambda r: r / diagonal, iterations, min_curvature=1e-30).solution
        imputed = (expected - step * self.scale).clamp(self.lower_bound, self.upper_bound)
        return torch.where(is_missing, self._invert_log(imputed), x)

    def _invert_log(self, values: Tensor) -> Tensor:
        return values if self.log_mask is None else torch.where(self.log_mask, values.exp(), values)
