"""An approximation H of the Hessian of the objective J, from a bounded sample of rows.

`smoothing` is always (targets, 1): the argument of `Loss.smoothed`, which is exact as it goes to 0.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchreg.linalg.factorization import eigh
from torchreg.linalg.products import matmul
from torchreg.model.links import Linearized
from torchreg.model.params import Params
from torchreg.objective.curvature import Curvature, DenseCurvature, LowRankCurvature
from torchreg.objective.datafit import Batch, Datafit
from torchreg.objective.objective import Objective, RowCurvatures
from torchreg.runtime.transfer import copy_to_device
from torchreg.solvers.fixed_effects.newton import prefers_demeaned_step

MAX_DENSE_TERMS = 2048  # beyond this, no (terms, terms) matrix is built
MAX_DENSE_ELEMENTS = MAX_DENSE_TERMS**2  # in the Hessians of all targets together
SAMPLE_ROWS = 2**14
LOW_RANK = 128  # eigenvectors to compute among more than MAX_DENSE_TERMS dense terms
MAX_REPRESENTATIVE_LEVERAGE = 0.05  # below this, no row of a sample can make it overestimate the curvature by much
FIXED_POINT_SCALE = 2**32  # the integer that represents a probability of 1
SKETCH_SIZE = 8  # random directions that estimate a row's leverage


@dataclass(frozen=True)
class Preconditioner:
    curvature: Curvature
    max_leverage: float  # the largest fraction of any direction's curvature that comes from one row
    curvature_ratio: float = 1.0  # the largest eigenvalue of H^-1 times the true Hessian
    is_representative: bool = False  # whether many sampled rows support each direction, so H can certify convergence

    @classmethod
    def from_sample(cls, objective: Objective, params: Params, smoothing: Tensor, seed: int) -> "Preconditioner":
        """Estimate H at `params` from a uniform sample of the rows."""
        sample = objective.with_row_sample(_choose_sample_size(objective), seed)
        curvature: Curvature
        if uses_dense_hessian(objective):
            hessian = sample.value_and_grad(params, smoothing, _get_row_curvatures(objective)).hessian
            assert hessian is not None
            curvature = DenseCurvature.from_hessian(hessian, objective.penalty, objective.free_mask)
            curvature_ratio = 1.0
        else:
            curvature = _estimate_low_rank_curvature(sample, params, smoothing, seed)
            curvature_ratio = _estimate_curvature_ratio(objective, params, smoothing, curvature, seed)
        sampler = LeverageSampler(objective, curvature, seed)
        datafit = objective.make_datafit(smoothing)
        # Reduced by `objective`, so that each row has its weight among all rows, not within the sample.
        objective.reduce_batches(
            lambda batch: len(sampler(datafit, batch, datafit.linearize(batch.design, params))), sample.rows
        )
        max_leverage = sampler.compute_max_leverage()
        is_balanced = max_leverage * objective.rows.row_count / sample.rows.row_count <= MAX_REPRESENTATIVE_LEVERAGE
        is_representative = is_balanced and isinstance(curvature, DenseCurvature) and not curvature.is_singular
        return cls(curvature, max_leverage, curvature_ratio, is_representative)

    def compute_safe_rate(self, step_count: int) -> float:
        """Return a rate at which none of an epoch's `step_count` batches overshoots, even with the most extreme row."""
        ratio = self.curvature_ratio
        return 1 / min(ratio + self.max_leverage * (step_count - 1), ratio * step_count)

    def estimate_max_eigenvalue(self) -> float:
        """Estimate the largest eigenvalue of H by power iteration."""
        vectors = _draw_normal(1, self.curvature.diagonal, seed=0)
        for _ in range(30):
            vectors = self.curvature.multiply(vectors / vectors.norm(dim=1, keepdim=True))
        return float(vectors.norm(dim=1).max())


class LeverageSampler:
    """A `RowCurvatures` that samples rows with probability proportional to leverage (Drineas and others 2012).

    A uniform sample misses outliers and rare levels. This one examines every row, so its Hessian is representative.
    """

    def __init__(self, objective: Objective, curvature: Curvature, seed: int) -> None:
        directions = curvature.transform_noise(_draw_normal(SKETCH_SIZE, curvature.diagonal, seed))
        if objective.is_least_squares:  # all targets share one Hessian
            directions = directions[:1]
        free_mask = objective.free_mask
        self._directions = free_mask.unflatten(directions.flatten(0, 1) / math.sqrt(SKETCH_SIZE)) * free_mask
        self._objective = objective
        self._sample_size = _choose_sample_size(objective)
        self._batch_maxima = [curvature.diagonal.new_zeros(())]  # a list, because several threads append to it

    def __call__(self, datafit: Datafit, batch: Batch, linearized: Linearized) -> Tensor:
        """Return each row's weight in the Hessian, (hessians, rows): its curvature over its probability, or 0."""
        objective = self._objective
        curvatures = _get_row_curvatures(objective)(datafit, batch, linearized)
        sketch = datafit.scaler.compute_linear_predictor(batch.design, self._directions).unflatten(0, (-1, SKETCH_SIZE))
        leverage = sketch.square_().sum(1) * _apply_chain_rule(curvatures, linearized.eta_derivative)
        if leverage.numel():
            self._batch_maxima.append(leverage.max())
        if objective.rows.row_count <= self._sample_size:
            return curvatures
        probability = (leverage * (self._sample_size / (objective.terms.term_count + 1))).clamp(max=1)
        # Systematic sampling needs no generator, so it selects the same rows on any thread.
        # Its cumulative sum is in fixed point, because a GPU adds floats in no fixed order.
        scaled = (probability.nan_to_num(0) * FIXED_POINT_SCALE).long()
        counts = (scaled.cumsum(1) + scaled.sum(1, keepdim=True) % FIXED_POINT_SCALE) // FIXED_POINT_SCALE
        return torch.where(counts.diff(prepend=counts.new_zeros((len(counts), 1))) > 0, curvatures / probability, 0)

    def compute_max_leverage(self) -> float:
        """Return the largest leverage seen so far, over all processes."""
        local_maximum = max(torch.stack(self._batch_maxima).tolist())  # unlike torch's `max`, this skips NaN
        return max(self._objective.rows.processes.all_gather(local_maximum))


def uses_dense_hessian(objective: Objective) -> bool:
    """Whether H is a (terms, terms) matrix, rather than a diagonal with a low-rank correction."""
    hessian_count = 1 if objective.is_least_squares else objective.target_count
    return hessian_count * objective.terms.term_count**2 <= MAX_DENSE_ELEMENTS and not prefers_demeaned_step(objective)


def _get_row_curvatures(objective: Objective) -> RowCurvatures:
    if objective.is_least_squares:  # the same for every target, so one row is enough
        return lambda datafit, batch, linearized: 2 * batch.weight[None]
    return Datafit.compute_row_curvatures


def _apply_chain_rule(curvatures: Tensor, derivative: Tensor | None) -> Tensor:
    """Convert `curvatures` (fits, rows) by the prediction to those by a variable with this `derivative` (None is 1)."""
    return curvatures if derivative is None else curvatures * derivative.square()


def _choose_sample_size(objective: Objective) -> int:
    if uses_dense_hessian(objective):
        return max(SAMPLE_ROWS, 16 * objective.terms.term_count)
    return max(512, min(SAMPLE_ROWS, 2**28 // objective.rows.store.bytes_per_row))


def _draw_normal(vector_count: int, like: Tensor, seed: int) -> Tensor:
    """Return (vector_count, like.shape[-1]) standard normals on `like`'s device, the same on every device."""
    generator = torch.Generator().manual_seed(seed % 2**64)
    vectors = torch.randn((vector_count, like.shape[-1]), generator=generator, dtype=torch.float64)
    return copy_to_device(vectors, like.device)


def _estimate_low_rank_curvature(sample: Objective, params: Params, smoothing: Tensor, seed: int) -> LowRankCurvature:
    """Combine a diagonal, since standardized terms have about the mean curvature, with dense terms' eigenvectors."""
    datafit = sample.make_datafit(smoothing)
    ridge = sample.penalty.ridge
    dense_count = sample.sample_batch.design.dense.shape[1]

    def compute_curvatures(batch: Batch) -> list[Tensor]:
        """Return each row's curvature by the linear predictor, and by the link's parameter."""
        linearized = datafit.linearize(batch.design, params)
        curvatures = datafit.compute_row_curvatures(batch, linearized)
        derivatives = linearized.eta_derivative, linearized.parameter_derivative
        return [_apply_chain_rule(curvatures, derivative) for derivative in derivatives]

    mean_curvature, link_curvature = sample.reduce_batches(
        lambda batch: [values.sum(1, keepdim=True) for values in compute_curvatures(batch)], fit_count=len(params)
    )
    intercept_and_link = torch.cat([mean_curvature, link_curvature.expand(-1, sample.link.parameter_count)], dim=1)
    if not dense_count:
        return LowRankCurvature.from_diagonal(torch.cat([mean_curvature + ridge, intercept_and_link], dim=1))

    def multiply_gram(basis: Tensor) -> Tensor:
        def multiply_batch(batch: Batch) -> Tensor:
            terms = (batch.design.dense - sample.scaler.mean[:dense_count]).div_(sample.scaler.scale[:dense_count])
            weight = (compute_curvatures(batch)[0] / mean_curvature).mean(0)
            return matmul(terms.T, weight[:, None] * matmul(terms, basis))

        return sample.reduce_batches(multiply_batch, sample.rows.with_block_size_hint(result_bytes=8 * basis.numel()))

    if is_full_rank := dense_count <= MAX_DENSE_TERMS:
        basis = torch.eye(dense_count, dtype=mean_curvature.dtype, device=mean_curvature.device)
    else:
        basis = _draw_normal(LOW_RANK, ridge[:, :dense_count], seed).T
        for _ in range(2):  # subspace iteration
            basis = torch.linalg.qr(multiply_gram(basis)).Q
    eigenvalues, eigenvectors = eigh(matmul(basis.T, multiply_gram(basis)))
    eigenvalues = eigenvalues.clamp(min=1e-9 * max(1.0, float(eigenvalues[-1])))
    # Directions outside the basis get the smallest eigenvalue within it.
    baseline = mean_curvature * (1 if is_full_rank else eigenvalues[0])
    dense_offset = pad((baseline - mean_curvature).expand(-1, dense_count), (0, ridge.shape[1] - dense_count))
    diagonal = torch.cat([mean_curvature + ridge + dense_offset, intercept_and_link], dim=1)
    mean_ridge = ridge[:, :dense_count].mean(1, keepdim=True)
    relative_eigenvalues = (mean_curvature * eigenvalues + mean_ridge) / (baseline + mean_ridge)
    return LowRankCurvature(diagonal, matmul(basis, eigenvectors), relative_eigenvalues)


def _estimate_curvature_ratio(
    objective: Objective, params: Params, smoothing: Tensor, curvature: Curvature, seed: int
) -> float:
    """Estimate the largest eigenvalue of H^-1 times the true Hessian, by power iteration over all rows."""
    vectors = _draw_normal(1, curvature.diagonal, seed) / curvature.diagonal.sqrt()
    for _ in range(8):
        vectors = vectors / torch.linalg.vecdot(vectors, curvature.multiply(vectors)).sqrt()[:, None]
        vectors = curvature.solve(objective.hvp(params, smoothing, params.unflatten(vectors)).flatten())
    return max(1.0, float(torch.linalg.vecdot(vectors, curvature.multiply(vectors)).sqrt().max()))
