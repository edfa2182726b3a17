"""Sums over the rows that share a label, such as a cluster or a period."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import Block, take_rows
from torchreg.data.lookup_table import LookupTable
from torchreg.data.rows import Rows
from torchreg.inference.sandwich import Sandwich
from torchreg.linalg.dispatch import NativeArray, to_tensor
from torchreg.linalg.group_products import sum_products_by_group
from torchreg.linalg.group_sums import GroupSums
from torchreg.solvers.base import split_targets

type LabelReader = Callable[[NativeArray], NativeArray]  # maps ascending local row indices to labels; -1 skips a row
type RowFilter = Callable[[Block], Tensor]
MAX_BATCH_ELEMENTS = 2**22  # of the sums from one pass. A single target may have four times as many
MIN_MATMUL_TARGETS = 4  # from this many targets, a matrix product for each label is faster than a scatter


class LabelSums(NamedTuple):
    scores: NativeArray  # (targets, functions, labels)
    row_counts: NativeArray  # (labels,)
    leverages: NativeArray  # (labels,): the sum of the rows' leverages in `fit.basis`


def sum_scores_by_label(
    sandwich: Sandwich, get_labels: LabelReader, label_count: int, find_counted_rows: RowFilter | None = None
) -> LabelSums:
    """Make one pass. `row_counts` counts the rows that `find_counted_rows` marks, or else those of positive weight."""
    shape = len(sandwich.fit.mse), len(sandwich.fit.basis)
    uses_matmul = shape[0] >= MIN_MATMUL_TARGETS

    def sum_block(block: Block, labels: Tensor) -> tuple[GroupSums, GroupSums]:
        factors = sandwich.compute_factors(block)
        if uses_matmul:
            scores = sum_products_by_group(factors.residual * factors.weight, factors.basis, labels, label_count)
        else:
            scores = GroupSums.from_codes(labels, label_count, factors.compute_scores().flatten(0, 1))
        is_counted = factors.weight > 0 if find_counted_rows is None else find_counted_rows(block)
        totals = torch.stack([is_counted.double(), factors.compute_leverages()])
        return scores, GroupSums.from_codes(labels, label_count, totals)

    row_bytes = 40 * sum(shape) if uses_matmul else 24 * shape[0] * shape[1]
    rows = sandwich.objective.rows.with_block_size_hint(row_bytes, 8 * shape[0] * shape[1] * label_count)
    scores, totals = reduce_labeled(rows, get_labels, sum_block)
    return LabelSums(scores.to_native().reshape(*shape, label_count), *totals.to_native())


def iter_label_sums(
    sandwich: Sandwich, get_labels: LabelReader, label_count: int, find_counted_rows: RowFilter | None = None
) -> Iterator[tuple[slice, slice, LabelSums]]:
    """Yield `sum_scores_by_label` in batches of bounded size, each after its slices of the targets and the labels."""
    function_count = max(1, len(sandwich.fit.basis))
    batch_size = max(1, min(label_count, 4 * MAX_BATCH_ELEMENTS // function_count))
    for targets in split_targets(len(sandwich.fit.mse), max(1, MAX_BATCH_ELEMENTS // (function_count * batch_size))):
        batch = sandwich.select_targets(targets)
        for start in range(0, label_count, batch_size):
            stop = min(start + batch_size, label_count)
            reader = get_labels
            if batch_size < label_count:
                reader = select_labels(get_labels, np.arange(start, stop), label_count)
            yield targets, slice(start, stop), sum_scores_by_label(batch, reader, stop - start, find_counted_rows)


def select_labels(get_labels: LabelReader, selected_labels: np.ndarray, label_count: int) -> LabelReader:
    """Return a reader of each row's index in `selected_labels`, which skips rows with other labels."""
    table = LookupTable(np.full(1 + label_count, -1))
    table.values[1 + selected_labels] = np.arange(len(selected_labels))
    return lambda indices: table.take(1 + get_labels(indices))


def reduce_labeled[T](
    rows: Rows, get_labels: LabelReader, function: Callable[[Block, Tensor], T], removes_rows: bool = False
) -> T:
    """Sum `function` of each block and its int64 labels, without the rows whose label is negative.

    A GPU gives those rows the label 0 and the weight 0, unless `removes_rows`, which synchronizes for each block.
    """

    def process_block(block: Block, indices: NativeArray) -> T:
        labels = get_labels(indices)
        is_selected = labels >= 0
        if isinstance(labels, Tensor) and not removes_rows:
            block = block._replace(weight=is_selected.double() if block.weight is None else block.weight * is_selected)
            labels = labels.clamp(min=0)
        elif not is_selected.all():
            block, labels = rows.get_block(indices[is_selected]), labels[is_selected]
        return function(block, to_tensor(labels).long())

    return rows.reduce_indexed(process_block)


def make_label_reader(rows: Rows, labels: Any, column: int) -> LabelReader:
    """Return a reader of one column of `labels`, an array of the store with a row for each local index."""

    def read_labels(indices: NativeArray) -> NativeArray:
        if isinstance(indices, np.ndarray) and len(indices) and indices[-1] - indices[0] == len(indices) - 1:
            return take_rows(labels, slice(int(indices[0]), int(indices[-1]) + 1)).numpy()[:, column]
        return rows.store.read_labels(labels, indices)[:, column]

    return read_labels
