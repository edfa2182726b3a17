"""The passes that imputation needs: the inputs' means and missing counts, and a copy of the rows, imputed."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import Block, SparseMatrix
from torchreg.data.rows import Rows
from torchreg.data.sampling import sample_rows
from torchreg.data.storage import DiskArray, Spool
from torchreg.data.store import RowStore
from torchreg.errors import InputError
from torchreg.linalg.group_sums import sum_by_group
from torchreg.model.imputation import Imputer, apply_log
from torchreg.preprocessing.imputer_fitting import MAX_INPUTS, InputMeans, LevelMeans, fit_imputer
from torchreg.preprocessing.level_constants import find_level_constants, set_level_constants
from torchreg.runtime.devices import fits_in_memory
from torchreg.runtime.threads import map_in_threads

MAX_SAMPLE_ROWS = 20_000
MAX_SAMPLE_ELEMENTS = 2**22
MEAN_IMPUTER_SAMPLE_ROWS = 200  # for the inputs' scales
MAX_SAMPLED_LEVELS = 100  # a category with more levels gets its means from all rows, not from the sample
MAX_LEVEL_MEAN_ELEMENTS = 2**26  # levels times inputs
BACKFITTING_ITERATIONS = 10
BLOCK_BYTES = 2**22


class InputSums(NamedTuple):
    """Sums over rows, which add up over blocks. Each field has the shape (numeric inputs,)."""

    total: Tensor  # the weighted sum of the observed values
    weight: Tensor  # the total weight of the rows with an observed value
    missing_count: Tensor

    @classmethod
    def from_block(cls, block: Block) -> "InputSums":
        if isinstance(block.x, SparseMatrix):  # sparse inputs get here only if their moments overflowed
            raise InputError("The sparse data has values too large to square. Rescale it.")
        x = block.x.double()
        weight = x.new_ones(len(x)) if block.weight is None else block.weight
        total = weight @ x
        if not total.isnan().any():
            return cls(total, weight.sum().expand_as(total), torch.zeros_like(total))
        incomplete_indices = x.sum(1).isnan().nonzero()[:, 0]
        is_missing = x.index_select(0, incomplete_indices).isnan().double()
        total = weight @ x.nan_to_num(0, torch.inf, -torch.inf)
        return cls(total, weight.sum() - weight[incomplete_indices] @ is_missing, is_missing.sum(0))

    def compute_mean(self, row_count: int) -> Tensor:
        """Return each input's mean, or 1 (which has a logarithm) if it is missing in all `row_count` rows."""
        return torch.where(self.missing_count < row_count, self.total / self.weight, 1.0)


class ImputedRows(NamedTuple):
    train: Rows
    validation: Rows | None
    imputer: Imputer


def impute_rows(
    train: Rows, validation: Rows | None, level_counts: list[int], mean: Tensor, log_mask: Tensor | None
) -> ImputedRows:
    """Fit an imputer on `train` and store imputed copies of the rows, so that later passes do not repeat the work.

    `mean` holds the inputs' training means, and `log_mask` marks the inputs that are imputed on a log scale.
    """
    input_count = len(mean)
    sample_size = min(MAX_SAMPLE_ROWS, max(8 * input_count, MAX_SAMPLE_ELEMENTS // input_count))
    sample = sample_rows(
        train, sample_size if input_count <= MAX_INPUTS else MEAN_IMPUTER_SAMPLE_ROWS
    ).gather_all_rows()
    assert isinstance(sample.x, Tensor)
    if log_mask is not None:
        sums = train.reduce(lambda block: InputSums.from_block(block._replace(x=_transform_inputs(block, log_mask))))
        mean = sums.compute_mean(train.row_count)
    means = fit_input_means(train, level_counts, mean.numpy(force=True), log_mask)
    imputer = fit_imputer(sample.x, sample.codes, level_counts, means, log_mask)
    if sample.codes is not None and imputer.level_effects is not None:
        for category, columns in find_level_constants(sample.x, sample.codes, level_counts).items():
            if level_counts[category] * input_count <= MAX_LEVEL_MEAN_ELEMENTS:
                levels = _fit_level_means(
                    train, category, level_counts[category], InputMeans(means.overall, {}), log_mask
                )
                set_level_constants(imputer, category, columns, levels.offsets[:, columns])

    store = _impute_store(train, imputer)
    if validation is not None:
        validation_store = store if validation.store is train.store else _impute_store(validation, imputer)
        validation = replace(validation, store=validation_store)
    store.device_copies.clear()  # on a GPU, the imputed rows replace the original ones
    train = replace(train, store=store).make_resident()
    return ImputedRows(train, None if validation is None else validation.make_resident(), imputer)


def fit_input_means(
    rows: Rows,
    level_counts: list[int],
    mean: np.ndarray,
    log_mask: Tensor | None,
    iteration_count: int = BACKFITTING_ITERATIONS,
    known_means: dict[int, LevelMeans] | None = None,
) -> InputMeans:
    """Add each large category's effects to the inputs' `mean`, by backfitting (Buja, Hastie and Tibshirani 1989).

    A sample would miss most levels. Their values would be imputed from the overall mean, and a fit within levels
    would mistake that jump for variation. One category takes one pass, several take `iteration_count` each, and those
    in `known_means` take none.
    """
    categories = [
        category
        for category, level_count in sorted(enumerate(level_counts), key=lambda pair: pair[1])
        if 0 < len(mean) <= MAX_INPUTS and MAX_SAMPLED_LEVELS < level_count <= MAX_LEVEL_MEAN_ELEMENTS // len(mean)
    ]
    by_level = {category: means for category, means in (known_means or {}).items() if category in categories}
    categories = [category for category in categories if category not in by_level]

    for category in categories * (iteration_count if len(categories) > 1 else 1):
        by_level.pop(category, None)
        by_level[category] = _fit_level_means(
            rows, category, level_counts[category], InputMeans(mean, by_level), log_mask
        )
    return InputMeans(mean, by_level)


def _fit_level_means(
    rows: Rows, category: int, level_count: int, means: InputMeans, log_mask: Tensor | None
) -> LevelMeans:
    """Return the level means in `category` of the inputs minus `means`, from one pass."""
    effects = {index: torch.from_numpy(levels.offsets).to(rows.device) for index, levels in means.by_level.items()}

    def sum_residuals(block: Block) -> tuple[Tensor, Tensor]:
        """Return each level's sums of the inputs minus `effects`, and its observed counts."""
        assert block.codes is not None
        residuals = _transform_inputs(block, None if log_mask is None else log_mask.to(rows.device))
        for index, effect in effects.items():
            residuals = residuals - effect.index_select(0, block.codes[:, index])
        codes = block.codes[:, category].long()
        total = sum_by_group(residuals.T, codes, level_count)
        counts = sum_by_group(residuals.new_ones((1, len(codes))), codes, level_count)
        if not total.is_cpu or total.sum().isnan():  # the check would synchronize with a GPU
            total = sum_by_group(residuals.nan_to_num(0).T, codes, level_count)
            counts = counts - sum_by_group(residuals.isnan().double().T, codes, level_count)
        return total.T, counts.T

    sums = rows.with_block_size_hint(result_bytes=16 * level_count * len(means.overall)).reduce(sum_residuals)
    total, counts = (tensor.numpy(force=True) for tensor in sums)
    return LevelMeans((total - counts * means.overall) / np.maximum(1, counts), counts.mean(1))


def _transform_inputs(block: Block, log_mask: Tensor | None) -> Tensor:
    assert isinstance(block.x, Tensor)
    return apply_log(block.x.double(), log_mask)


def _impute_store(rows: Rows, imputer: Imputer) -> RowStore:
    """Return this process's store with imputed inputs."""
    store = rows.store.slice_local_rows()
    stays_in_memory = not isinstance(store.x, DiskArray) and fits_in_memory(2 * len(store) * store.bytes_per_row)
    spool = Spool(np.inf if stays_in_memory else None)

    def impute_block(row_slice: slice) -> np.ndarray:
        block = store.get_block(row_slice, rows.device)
        return imputer(block.x, block.codes).numpy(force=True)

    row_slices = rows.make_slices(max(1, BLOCK_BYTES // store.bytes_per_row))
    map_blocks = map_in_threads if rows.device.type == "cpu" and len(row_slices) > 1 else map
    for x in map_blocks(impute_block, row_slices):
        spool.append(x)
    return replace(store, x=spool.finish())
