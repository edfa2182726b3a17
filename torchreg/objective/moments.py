"""Weighted means and covariances in float64: the sufficient statistics of least squares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchreg.data.blocks import Block, TargetIndex, is_scipy_sparse
from torchreg.data.rows import Rows
from torchreg.data.sampling import sample_block, sample_rows
from torchreg.linalg.dispatch import (
    NativeArray,
    add_scaled,
    convert_like,
    get_namespace,
    stack_arrays,
    subtract_product,
    to_native,
    to_tensor,
)
from torchreg.linalg.products import prefers_float32_gram
from torchreg.linalg.row_kernels import compute_column_medians
from torchreg.model.design import Design
from torchreg.model.scaler import Scaler
from torchreg.model.terms import Terms
from torchreg.objective.gram import (
    MAX_FUSED_TARGETS,
    ProductSums,
    compute_column_sums,
    compute_cross_products,
    compute_mixed_precision_products,
)

SHIFT_SAMPLE_SIZE = 31  # rows whose medians are the shifts
ZERO_VARIANCE_RTOL = 1e-13  # relative to the squared offset that was subtracted to obtain the variance
MIXED_PRECISION_MIN_ELEMENTS = 2**24  # in the design matrix. Below this, refinement costs more than float32 saves
MIXED_PRECISION_MAX_CONDITION = 1000  # above this condition number, float32 leaves standard errors too few digits


class Precision(Enum):
    """The lowest precision allowed for the products. Only the closed form refines float32, and only for one fit."""

    DOUBLE = auto()
    MIXED = auto()
    MIXED_WITH_SCALES = auto()  # the terms' scales stay in float64, because a penalty depends on them


@dataclass(frozen=True)
class MomentArrays:
    """The means and covariances of the terms x and the targets y, as native arrays (see `linalg/dispatch.py`).

    Means are stored as offsets from a shift that all blocks, folds and processes share. The shift is a median, which
    lies within one standard deviation of the mean, so neither centering nor merging cancels many digits.
    """

    x_shift: NativeArray  # (terms,)
    y_shift: NativeArray  # (targets,)
    x_offset: NativeArray
    y_offset: NativeArray
    xx: NativeArray  # (terms, terms), or only its diagonal
    xy: NativeArray  # (targets, terms), or None if `xx` is a diagonal
    yy: NativeArray  # (targets,)
    # (targets,): the fraction of the weight on rows where a target is missing, and counts as `y_shift`. None if all 0.
    missing_fraction: NativeArray = None

    @property
    def x_mean(self) -> NativeArray:
        return self.x_shift + self.x_offset

    @property
    def y_mean(self) -> NativeArray:
        return self.y_shift + self.y_offset

    @property
    def xx_diagonal(self) -> NativeArray:
        return self.xx if self.xy is None else self.xx.diagonal()

    @cached_property
    def x_variance(self) -> NativeArray:
        """Exactly 0 for a term that is constant to within rounding. The same holds for `y_variance`."""
        return _denoise_variance(self.xx_diagonal, self.x_shift, self.x_offset)

    @cached_property
    def y_variance(self) -> NativeArray:
        return _denoise_variance(self.yy, self.y_shift, self.y_offset)


def _make_tensor_view(name: str) -> "cached_property[Tensor]":
    """Return a cached property that exposes the attribute `name` of `Moments.arrays` as a tensor."""
    return cached_property(lambda moments: to_tensor(getattr(moments.arrays, name)))


@dataclass(frozen=True)
class Moments:
    """The moments of a set of rows. The attributes below the fields are tensor views of those in `arrays`."""

    weight: float  # the sum of the row weights, which is the divisor of the covariances
    arrays: MomentArrays
    log_weight_sum: float = 0.0  # the sum of the logarithms of the row weights, for the likelihood
    is_mixed_precision: bool = False  # whether `xx` and `xy` come from float32 products, with about 8 correct digits

    x_shift = _make_tensor_view("x_shift")
    y_shift = _make_tensor_view("y_shift")
    x_offset = _make_tensor_view("x_offset")
    x_mean = _make_tensor_view("x_mean")
    y_mean = _make_tensor_view("y_mean")
    x_variance = _make_tensor_view("x_variance")
    y_variance = _make_tensor_view("y_variance")
    xx = _make_tensor_view("xx")
    yy = _make_tensor_view("yy")
    missing_fraction = _make_tensor_view("missing_fraction")

    @classmethod
    @np.errstate(all="ignore")
    def from_sums(cls, sums: ProductSums, x_shift: Tensor, y_shift: Tensor, log_weight_sum: float = 0.0) -> "Moments":
        """Center `sums`, which were taken of x - x_shift and y - y_shift. The result may be non-finite."""
        weight = float(sums.weight)
        x, y, xx, yy = (to_native(total) / weight for total in (sums.x, sums.y, sums.xx, sums.yy))
        xy = None if sums.xy is None else subtract_product(to_native(sums.xy) / weight, y[:, None], x)
        subtract_product(xx, x if xy is None else x[:, None], x)
        arrays = MomentArrays(to_native(x_shift), to_native(y_shift), x, y, xx, xy, subtract_product(yy, y, y))
        return cls(weight, arrays, log_weight_sum)

    @classmethod
    def merge(cls, parts: Sequence["Moments"]) -> "Moments":
        """Return the moments of the union of disjoint sets of rows (Chan, Golub and LeVeque 1979).

        A part with a negative `weight` removes its rows from the others.
        """
        parts = [part for part in parts if part.weight] or parts[:1]  # an empty part has NaN moments
        if len(parts) == 1:
            return parts[0]
        arrays = [part.arrays for part in parts]
        first = arrays[0]
        weight = sum(part.weight for part in parts)
        fractions = convert_like(np.array([part.weight / weight for part in parts]), first.yy)
        x_offsets, y_offsets = stack_arrays([a.x_offset for a in arrays]), stack_arrays([a.y_offset for a in arrays])
        x, y = fractions @ x_offsets, fractions @ y_offsets
        # Start from the covariance between the parts, and add the covariance within each.
        dx, dy = x_offsets - x, y_offsets - y
        weighted_dx = fractions[:, None] * dx
        xx, xy = (fractions @ (dx * dx), None) if first.xy is None else (dx.T @ weighted_dx, dy.T @ weighted_dx)
        yy = fractions @ (dy * dy + stack_arrays([a.yy for a in arrays]))
        for part in parts:
            add_scaled(xx, part.weight / weight, part.arrays.xx)
            if xy is not None:
                add_scaled(xy, part.weight / weight, part.arrays.xy)
        missing = None if (by_part := _list_missing_fractions(arrays)) is None else fractions @ stack_arrays(by_part)
        merged = MomentArrays(first.x_shift, first.y_shift, x, y, xx, xy, yy, missing)
        return cls(weight, merged, sum(part.log_weight_sum for part in parts))

    @classmethod
    def cat(cls, parts: Sequence["Moments"]) -> "Moments":
        """Concatenate the moments of different targets on the same rows and terms."""
        first = parts[0]
        if len(parts) == 1:
            return first
        concatenate = get_namespace(first.arrays.yy).concatenate
        fields = {name: concatenate([getattr(part.arrays, name) for part in parts]) for name in first._target_fields}
        missing = _list_missing_fractions([part.arrays for part in parts])
        return first._replace_arrays(**fields, missing_fraction=None if missing is None else concatenate(missing))

    def select_targets(self, targets: TargetIndex) -> "Moments":
        if len(self.arrays.yy[targets]) == len(self.arrays.yy):
            return self
        names = [*self._target_fields, *["missing_fraction"] * self.has_missing_targets]
        return self._replace_arrays(**{name: getattr(self.arrays, name)[targets] for name in names})

    def without_missing(self) -> "Moments":
        """Return these moments as those of complete targets, which hold `y_shift` in place of each missing cell."""
        return self._replace_arrays(missing_fraction=None)

    def compute_observed_target_moments(self) -> tuple[Tensor, Tensor]:
        """Return each target's mean and variance on the rows where it has a value."""
        if not self.has_missing_targets:
            return self.y_mean, self.y_variance
        arrays = self.arrays
        observed_fraction = 1 - arrays.missing_fraction
        offset = arrays.y_offset / observed_fraction
        variance = (arrays.yy + arrays.y_offset**2) / observed_fraction - offset**2
        return to_tensor(arrays.y_shift + offset), to_tensor(_denoise_variance(variance, arrays.y_shift, offset))

    @property
    def has_missing_targets(self) -> bool:
        return self.arrays.missing_fraction is not None

    def subset(self, term_indices: np.ndarray) -> "Moments":
        """Return the moments of the terms at `term_indices`."""
        arrays = self.arrays
        indices = convert_like(term_indices, arrays.xx)
        xx, xy = (
            (arrays.xx[indices[:, None], indices], arrays.xy[:, indices])
            if self.is_full
            else (arrays.xx[indices], None)
        )
        return self._replace_arrays(x_shift=arrays.x_shift[indices], x_offset=arrays.x_offset[indices], xx=xx, xy=xy)

    @property
    def is_full(self) -> bool:
        """Whether `xx` is the full covariance matrix, and `xy` is present."""
        return self.arrays.xy is not None

    def compute_scaler(self, intercept: bool) -> Scaler:
        """Return the terms' means and standard deviations, or without an intercept zeros and root mean squares."""
        mean, variance = self.arrays.x_mean, self.arrays.x_variance
        xp = get_namespace(mean)
        if not intercept:
            mean, variance = xp.zeros_like(mean), variance + mean**2
        return Scaler(to_tensor(mean), to_tensor(xp.where(variance > 0, xp.sqrt(variance), xp.inf)))

    @property
    def _target_fields(self) -> list[str]:
        """The names of the arrays whose first axis is the targets."""
        return ["y_shift", "y_offset", "yy", "xy"] if self.is_full else ["y_shift", "y_offset", "yy"]

    def _replace_arrays(self, **fields: NativeArray) -> "Moments":
        return replace(self, arrays=replace(self.arrays, **fields))


def compute_moments(
    rows: Rows,
    terms: Terms,
    full: bool,
    sample: Block | None = None,
    by_part: bool = True,
    precision: Precision = Precision.DOUBLE,
    shifts_from: Moments | None = None,
    masks_targets: bool = False,
) -> list[Moments]:
    """In one pass, compute the moments of each part of `rows`, or with `by_part=False` one `Moments` of all rows.

    `full` requests `xy` and all of `xx`. The shifts are the medians of `sample`, which by default is drawn from `rows`.
    With `shifts_from`, they are those of these moments, so that the result can be merged with them.
    `masks_targets` expects missing target cells. Without it, any that `sample` does not reveal cost a second pass.
    """
    dense_count, term_count = count_dense_terms(rows, terms), terms.term_count
    if shifts_from:
        x_shift, y_shift = shifts_from.x_shift, shifts_from.y_shift
        masks_targets |= shifts_from.has_missing_targets
    else:
        sample = sample_block(rows, SHIFT_SAMPLE_SIZE) if sample is None else sample
        dense_shift = compute_column_medians(terms(sample.x, sample.codes).dense)  # shifts a constant to exactly 0
        x_shift = dense_shift if dense_count == term_count else pad(dense_shift, (0, term_count - dense_count))
        masks_targets |= sample.y.ndim == 2 and bool(sample.y.isnan().any())
        y_shift = _choose_observed_shifts(rows, sample) if masks_targets else compute_column_medians(sample.targets.T)
    is_identity = terms.is_identity
    allows_float32 = full and precision is not Precision.DOUBLE and not masks_targets
    uses_float32 = allows_float32 and _benefits_from_float32(rows, terms, precision)

    def sum_block(block: Block) -> tuple[ProductSums, Tensor | None, Tensor | None]:
        # If the terms are the inputs, subtracting the shift makes the only copy.
        design = Design(block.x) if is_identity and isinstance(block.x, Tensor) else terms(block.x, block.codes)
        log_sum = None if block.weight is None else block.weight.log().nan_to_num(neginf=0).sum()
        y, missing_weight = block.targets - y_shift[:, None], None
        if masks_targets:
            missing_mask = y.isnan()
            missing_weight = missing_mask.sum(1) if block.weight is None else missing_mask.double() @ block.weight
            y.masked_fill_(missing_mask, 0)
        arguments = design, x_shift, y, block.weight
        if uses_float32:
            return compute_mixed_precision_products(*arguments, precision is Precision.MIXED_WITH_SCALES), log_sum, None
        return (compute_cross_products if full else compute_column_sums)(*arguments), log_sum, missing_weight

    may_densify = full and term_count < 2 * rows.store.bytes_per_row and not dense_count
    column_count = (term_count if may_densify else dense_count) + len(y_shift)
    result_elements = term_count * (term_count + len(y_shift) if full else 8)
    sized_rows = rows.with_block_size_hint(16 * column_count, 8 * result_elements)  # each row and its shifted copy
    totals = sized_rows.reduce_by_part(sum_block) if by_part else [sized_rows.reduce(sum_block)]
    parts = []
    for sums, logs, missing_weight in totals:
        part = Moments.from_sums(sums, x_shift, y_shift, 0.0 if logs is None else float(logs))
        if missing_weight is not None and missing_weight.any():
            part = part._replace_arrays(missing_fraction=to_native(missing_weight / sums.weight))
        parts.append(part)
    if len(rows.store.y.shape) == 2 and not masks_targets and any(sums.y.isnan().any() for sums, _, _ in totals):
        return compute_moments(rows, terms, full, sample, by_part, shifts_from=shifts_from, masks_targets=True)
    if not uses_float32:
        return parts
    if all(map(_is_float32_accurate, parts)):
        return [replace(part, is_mixed_precision=True) for part in parts]
    return compute_moments(rows, terms, full, sample, by_part, shifts_from=shifts_from)


def count_dense_terms(rows: Rows, terms: Terms) -> int:
    """Return the number of columns in `Design.dense`, which is 0 for sparse data."""
    return 0 if is_scipy_sparse(rows.store.x) else terms.dense_term_count


def _choose_observed_shifts(rows: Rows, sample: Block) -> Tensor:
    """Return each target's median in `sample`, or else its maximum in `rows`, or 0 if it has no value there either."""
    shifts = sample.targets.nanquantile(0.5, dim=1, interpolation="lower")
    if shifts.isnan().any():
        maxima = torch.full_like(shifts, -torch.inf)
        for block in rows.iter_blocks():
            maxima = torch.cat([maxima[None], block.y.nan_to_num(-torch.inf)]).amax(0)
        maxima = torch.stack(rows.processes.all_gather(maxima.cpu())).amax(0).to(shifts.device)
        shifts = torch.where(shifts.isnan(), maxima.nan_to_num(neginf=0), shifts)
    return shifts


def _list_missing_fractions(parts: Sequence[MomentArrays]) -> list[NativeArray] | None:
    """Return each part's `missing_fraction` with zeros in place of None, or None if all of them are None."""
    if all(part.missing_fraction is None for part in parts):
        return None
    return [0 * part.y_shift if part.missing_fraction is None else part.missing_fraction for part in parts]


def _benefits_from_float32(rows: Rows, terms: Terms, precision: Precision) -> bool:
    """Whether float32 products save more than the refinement pass costs, and are accurate enough on a sample."""
    term_count = terms.term_count
    return (
        rows.row_count * term_count >= MIXED_PRECISION_MIN_ELEMENTS
        and rows.row_count >= 100 * term_count
        and terms.dense_term_count == term_count
        and rows.store.target_count <= MAX_FUSED_TARGETS
        and prefers_float32_gram(rows.device, term_count, exact_diagonal=precision is Precision.MIXED_WITH_SCALES)
        and _is_float32_accurate(compute_moments(sample_rows(rows, 8 * term_count), terms, full=True)[0])
    )


def _is_float32_accurate(moments: Moments) -> bool:
    """Whether the variances are within float32's range, and one refinement step removes its rounding from a solve."""
    varies = moments.x_variance > 0
    squares = torch.cat([moments.x_variance[varies], moments.yy]) * min(1, moments.weight)
    if not (varies.any() and moments.xx.isfinite().all() and 1e-24 < squares.min() <= squares.max() < 1e24):
        return False
    scale = moments.x_variance[varies].sqrt()
    eigenvalues = torch.linalg.eigvalsh(moments.xx[varies][:, varies] / scale / scale[:, None])
    centering_loss = 1 + (moments.x_offset[varies] / scale).square().max()
    return bool(eigenvalues[-1] * centering_loss < MIXED_PRECISION_MAX_CONDITION * eigenvalues[0])


def _denoise_variance(variance: NativeArray, shift: NativeArray, offset: NativeArray) -> NativeArray:
    """Return `variance` with 0 where it may be a rounding error."""
    xp = get_namespace(variance)
    noise = xp.hypot(ZERO_VARIANCE_RTOL**0.5 * offset, 2e-16 * shift)
    return xp.where(variance > noise * noise, variance, 0.0)
