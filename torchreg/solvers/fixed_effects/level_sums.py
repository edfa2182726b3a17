"""The passes over the rows. Their results grow with the levels, and with the pairs of levels that share a row.

A key is an index in `Design.sparse`, and `demeaned` lists the keys of the demeaned categories and slopes.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.data.blocks import Block
from torchreg.linalg.dispatch import NativeArray, get_namespace, to_numpy
from torchreg.linalg.group_sums import GroupSums
from torchreg.linalg.products import matmul
from torchreg.linalg.sparse_matrix import CoordinateList
from torchreg.model.design import Design, OneHot
from torchreg.model.params import Coefficients
from torchreg.objective.objective import Objective
from torchreg.runtime.devices import CPU, fits_in_memory
from torchreg.solvers.fixed_effects.cross_tabulation import Table
from torchreg.solvers.fixed_effects.plan import FixedEffectsPlan

type PairWeights = dict[tuple[int, int], Table]  # for two category keys, the weight of each pair of their levels
MIN_TERM_MAJOR_FUNCTIONS = 16  # from this many functions, a (terms, functions) layout makes the lookup by level faster
# A table of pair weights is dense if it is within both limits.
MAX_DENSE_PAIRS = 2**22
MAX_DENSE_PAIRS_PER_ROW = 2
# The peak GPU memory of the levels' system: for each row and sparse table, and for each level and column.
GPU_BYTES_PER_PAIR = 128
GPU_BYTES_PER_EFFECT = 96


class LevelSums(NamedTuple):
    """Weighted sums of products of the columns x and the targets y, divided by the objective's total weight."""

    products: np.ndarray  # (columns, columns + targets): x'x beside x'y
    yy: np.ndarray  # (targets,)
    # (demeaned levels, columns + targets): the products with each level's indicator, on the device of `LevelSystem`
    by_level: NativeArray


@dataclass(frozen=True)
class LinearFunctions:
    """Linear functions of the terms, stored so that the cost per row does not depend on the number of levels."""

    coef: Tensor  # (functions, terms)
    intercept: Tensor  # (functions,)

    @classmethod
    def from_coefficients(cls, functions: Coefficients, objective: Objective) -> "LinearFunctions":
        is_term_major = len(functions.coef) >= MIN_TERM_MAJOR_FUNCTIONS
        coef = objective.to_tensor(np.ascontiguousarray(functions.coef.T if is_term_major else functions.coef))
        return cls(coef.T if is_term_major else coef, objective.to_tensor(functions.intercept))

    def __call__(self, design: Design) -> Tensor:
        """Return the (functions, rows) values. `design` must have no unseen level."""
        dense_coef, *sparse_coefs = self.coef.split(design.column_counts, dim=1)
        is_term_major = len(self.coef) >= MIN_TERM_MAJOR_FUNCTIONS
        if is_term_major:
            values = matmul(design.dense, dense_coef.T).add_(self.intercept).T
        else:
            values = torch.addmm(self.intercept[:, None], dense_coef, design.dense.T)
        for group, coef in zip(design.sparse, sparse_coefs, strict=True):
            if not isinstance(group, OneHot) or group.values is not None:
                values += group.matmul(coef)
            elif is_term_major:
                values += coef.T.index_select(0, group.codes).T
            else:
                values += coef.gather(1, group.codes.expand(len(coef), -1))
        return values


def sum_terms(
    objective: Objective, plan: FixedEffectsPlan, target_shift: Tensor, reweight: Callable[[Block], Block] | None = None
) -> tuple[LevelSums, PairWeights]:
    """Sum the columns: the centered dense terms, the sparse groups that `plan` leaves ordinary, and a constant.

    `target_shift` (targets,) is subtracted from the targets. `reweight` replaces each block's weights and targets.
    `by_level` and the pair weights stay on the fit's device if they fit in every process and `plan` has no slopes.
    Otherwise they go to the host.
    """
    terms, total_weight, demeaned = objective.terms, objective.moments.weight, list(plan.term_slices)
    dense_count = terms.dense_term_count
    sizes = [group.term_count for group in terms.groups if group.is_sparse]
    ordinary = [key for key in range(len(sizes)) if key not in demeaned]
    pairs = [*itertools.combinations(demeaned, 2), *itertools.product(demeaned, ordinary)]
    pairs += itertools.combinations_with_replacement(ordinary, 2)
    pairs += [(key, key) for key in demeaned if plan.slope_keys]
    size_limit = min(MAX_DENSE_PAIRS, MAX_DENSE_PAIRS_PER_ROW * objective.rows.row_count)
    dense_sizes = {(i, j): sizes[i] * sizes[j] for i, j in pairs if sizes[i] * sizes[j] <= size_limit}
    value_count = dense_count + 1 + len(target_shift)
    device = CPU if plan.slope_keys else objective.rows.device
    if device.type != "cpu":
        byte_count = GPU_BYTES_PER_PAIR * objective.rows.row_count * (len(pairs) - len(dense_sizes))
        byte_count += GPU_BYTES_PER_EFFECT * terms.term_count * (value_count + sum(sizes[key] for key in ordinary))
        device = device if all(objective.rows.processes.all_gather(fits_in_memory(byte_count, device))) else CPU

    def sum_block(block: Block) -> tuple[Tensor, Tensor, list[GroupSums], list[Any]]:
        block = reweight(block) if reweight else block
        design = terms(block.x, block.codes)
        dense, groups = design.dense.T, design.sparse
        shape = value_count, len(block.y)
        # Keep the input's memory layout: a transposing copy is slow.
        values = dense.new_empty(shape) if dense.is_contiguous() else dense.new_empty(shape[::-1]).T
        torch.sub(dense, objective.scaler.mean[:dense_count, None], out=values[:dense_count])
        values[dense_count] = 1
        torch.sub(block.targets, target_shift[:, None], out=values[dense_count + 1 :])
        tables = [_cross_tabulate(groups[i], groups[j], block.weight, (i, j) in dense_sizes, device) for i, j in pairs]
        return *_sum_products(values, dense_count + 1, block.weight, groups), tables

    result_bytes = 8 * max(value_count * terms.term_count, sum(dense_sizes.values()))
    rows = objective.rows.with_block_size_hint(16 * value_count, result_bytes)
    products, yy, by_group, tables = rows.reduce(sum_block)
    pair_weights = {
        (i, j): _normalize_table(table, (sizes[i], sizes[j]), total_weight, device)
        for (i, j), table in zip(pairs, tables, strict=True)
    }
    group_sums = [sums.to(device).to_native().T / total_weight for sums in by_group]
    xp = get_namespace(group_sums[0])

    def assemble_rows(key: int) -> NativeArray:
        """Return the products of a sparse group's terms with all columns and targets."""
        tables = (pair_weights[key, j] if (key, j) in pair_weights else pair_weights[j, key].T for j in ordinary)
        arrays = (table if isinstance(table, np.ndarray | Tensor) else table.toarray() for table in tables)
        return xp.hstack([group_sums[key][:, :dense_count], *arrays, group_sums[key][:, dense_count:]])

    dense_rows = products.numpy(force=True) / total_weight
    with_sparse = (to_numpy(group_sums[key][:, : dense_count + 1]).T for key in ordinary)
    dense_rows = np.hstack([dense_rows[:, :dense_count], *with_sparse, dense_rows[:, dense_count:]])
    all_rows = np.vstack([dense_rows[:-1], *(to_numpy(assemble_rows(key)) for key in ordinary), dense_rows[-1:]])
    by_level = xp.vstack([assemble_rows(key) for key in demeaned])
    return LevelSums(all_rows, yy.numpy(force=True) / total_weight, by_level), pair_weights


def sum_functions(objective: Objective, demeaned: list[int], functions: Coefficients) -> LevelSums:
    """Sum columns that are linear `functions` of the terms. The last functions are offsets, added to the targets."""
    evaluate = LinearFunctions.from_coefficients(functions, objective)
    value_count = len(functions.coef)
    column_count = value_count - objective.target_count

    def sum_block(block: Block) -> tuple[Tensor, Tensor, list[GroupSums]]:
        design = objective.terms(block.x, block.codes)
        values = evaluate(design)
        values[column_count:] += block.targets
        return _sum_products(values, column_count, block.weight, [design.sparse[key] for key in demeaned])

    rows = objective.rows.with_block_size_hint(24 * value_count, 8 * value_count * objective.terms.term_count)
    products, yy, by_group = rows.reduce(sum_block)
    totals = products.numpy(force=True), yy.numpy(force=True), np.vstack([sums.to_array().T for sums in by_group])
    return LevelSums(*(total / objective.moments.weight for total in totals))


def _sum_products(
    values: Tensor, column_count: int, weight: Tensor | None, groups: Sequence[Any]
) -> tuple[Tensor, Tensor, list[GroupSums]]:
    """Return unnormalized `products`, `yy` and each one-hot group's sums, for `values` (columns + targets, rows)."""
    weighted = values if weight is None else values * weight
    yy = torch.linalg.vecdot(weighted[column_count:], values[column_count:])
    by_group = []
    for group in groups:
        summands = weighted if group.values is None else weighted * group.values
        by_group.append(GroupSums.from_codes(group.codes, group.column_count, summands))
    return weighted[:column_count] @ values.T, yy, by_group


def _cross_tabulate(first: Any, second: Any, weight: Tensor | None, is_dense: bool, device: torch.device) -> Any:
    """Sum `weight` for each pair of levels of two one-hot groups, as flat `GroupSums` if `is_dense`.

    Otherwise the result is on `device`: a SciPy CSR array, or on a GPU a `CoordinateList`.
    """
    from scipy.sparse import csr_array

    shape = first.column_count, second.column_count
    weight = first.level_frequencies.new_ones(len(first.codes)) if weight is None else weight
    for values in (first.values, second.values):
        weight = weight if values is None else weight * values
    if is_dense:
        return GroupSums.from_codes(second.codes.add(first.codes, alpha=shape[1]), shape[0] * shape[1], weight[None])
    if device.type != "cpu":
        return CoordinateList([(second.codes.add(first.codes, alpha=shape[1]), weight)])
    codes = tuple(group.codes.int().numpy(force=True) for group in (first, second))
    table = csr_array((weight.numpy(force=True), codes), shape)
    table.eliminate_zeros()
    return table


def _normalize_table(total: Any, shape: tuple[int, int], total_weight: float, device: torch.device) -> Table:
    """Convert the sum of `_cross_tabulate` over all blocks to a table on `device`, divided by `total_weight`."""
    if isinstance(total, GroupSums):
        return total.to(device).to_native().reshape(shape) / total_weight
    if isinstance(total, CoordinateList):
        table = total.to_matrix(*shape)
        return table.with_values(table.values / total_weight)
    return total / total_weight
