"""Fits each category's `LevelRegression`, on nested categories and on terms that are constant within its levels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchreg.data.blocks import Block
from torchreg.data.rows import Rows
from torchreg.linalg.group_sums import GroupSums
from torchreg.model.level_regression import LevelRegression
from torchreg.model.terms import Coding, Terms

MIN_SAMPLE_PAIRS = 2048  # of adjacent rows, which share a level in sorted data however many levels there are
SAMPLE_PAIRS_PER_ROOT_LEVEL = 20  # in shuffled data, this samples several hundred rows that share a level
MAX_SAMPLE_BYTES = 2**28
MIN_AGREEMENT = 0.2  # Cohen's kappa, from which one category counts as partly nested in another
MIN_AGREEMENT_Z_SCORE = 4.0
MAX_PARTIAL_PREDICTORS = 2  # per category. Each multiplies the cells, which a wholly nested predictor does not
MAX_PREDICTORS = 6  # per category. An exported graph fits a regression on every subset of them
MIN_COVARIATE_PAIRS = 16  # fewer pairs can have equal values by chance
MAX_COVARIATES = 64
MAX_COMBINATIONS = 2**43  # of the predictors' levels. Times those of one more category, they fit an int64


def fit_level_regressions(terms: Terms, rows: Rows) -> None:
    """Set `regression` in each group with a `sole_coding`. Costs a pass over `rows` only if one has predictors."""
    codings = {group: coding for group in terms.groups if (coding := group.sole_coding)}
    if not codings:
        return
    categories = {coding._replace(reference=None) for coding in codings.values()}
    ordered = sorted(categories, key=lambda coding: (coding.level_count, coding.category))
    sample = _sample_pairs(rows, ordered[-1].level_count, terms.dense_term_count)
    assert sample.codes is not None
    codes = sample.codes.numpy(force=True)[:, [coding.category for coding in ordered]]
    pairs = _pair_rows(codes)
    agreement = _compute_agreement(codes, pairs)
    agreement = np.maximum(agreement, agreement.T)
    sample_terms = terms.forward(sample.x, sample.codes, regresses_levels=False).dense.numpy(force=True)
    members, covariates = {}, {}
    for index, coding in enumerate(ordered):
        predictors = _choose_predictors(agreement[index], ordered)
        term_indices = _choose_covariates(sample_terms, pairs[index], coding.level_count)
        if predictors or len(term_indices):
            members[coding.category] = tuple(ordered[i] for i in sorted([index, *predictors]))
            covariates[coding.category] = term_indices
    # Regressions of the same categories, such as store on region and region on store, share their cells.
    if not (member_sets := list(dict.fromkeys(members.values()))):
        return

    def sum_block(block: Block) -> tuple[list[Any], list[GroupSums]]:
        level_sums = [_sum_covariates(terms, block, coding, covariates.get(coding.category)) for coding in ordered]
        return [_sum_cells(block, member_set) for member_set in member_sets], level_sums

    tables, level_sums = rows.with_block_size_hint(8 * terms.dense_term_count).reduce(sum_block)
    sums = dict(zip((coding.category for coding in ordered), level_sums, strict=True))
    for group, coding in codings.items():
        if member_set := members.get(coding.category):
            cells = tables[member_sets.index(member_set)].tocoo()
            _set_buffers(
                group.regression, coding, member_set, cells, covariates[coding.category], sums[coding.category]
            )
            group.regression.to(rows.device)


def _sample_pairs(rows: Rows, level_count: int, dense_term_count: int) -> Block:
    """Return a sample of pairs of adjacent rows that is the same for any number of processes."""
    pair_count = max(MIN_SAMPLE_PAIRS, int(SAMPLE_PAIRS_PER_ROOT_LEVEL * math.sqrt(level_count)))
    pair_count = min(pair_count, 1 + MAX_SAMPLE_BYTES // (2 * rows.store.bytes_per_row + 16 * dense_term_count))
    if rows.row_count > 2 * pair_count:
        starts = np.random.default_rng(0).integers(rows.total_row_count - 1, size=pair_count)
        indices = np.sort(np.append(starts, starts + 1))  # several times faster than `np.union1d`
        indices = rows.store.to_local_indices(indices[np.diff(indices, prepend=-1) > 0])
        rows = rows.copy_rows(rows.filter_indices(indices))
    return rows.gather_all_rows()


def _pair_rows(codes: np.ndarray) -> list[np.ndarray]:
    """Return, for each column of `codes`, the (2, pairs) indices of random rows that share a level."""
    permutation = np.random.default_rng(0).permutation(len(codes))
    keys = codes[permutation].astype(np.min_scalar_type(codes.max(initial=0)))  # a radix sort up to 16 bits
    orders = (permutation[np.argsort(column, kind="stable")] for column in keys.T)
    neighbors = (np.array([order[:-1], order[1:]]) for order in orders)
    return [pairs[:, column[pairs[0]] == column[pairs[1]]] for pairs, column in zip(neighbors, codes.T, strict=True)]


def _compute_agreement(codes: np.ndarray, pairs: list[np.ndarray]) -> np.ndarray:
    """Element (i, j) is how often the `pairs` of category i share a level of j, as Cohen's kappa.

    It is 1 if i is nested in j, and 0 on the diagonal and where chance explains it.
    """
    chance = np.array([np.square(np.bincount(column) / max(1, len(codes))).sum() for column in codes.T])
    agreement = np.zeros((codes.shape[1], codes.shape[1]))
    for index, (first, second) in enumerate(pairs):
        if pair_count := len(first):
            excess = (codes[first] == codes[second]).mean(0) - chance
            kappa = np.divide(excess, 1 - chance, out=np.zeros_like(excess), where=chance < 1)
            is_significant = excess > MIN_AGREEMENT_Z_SCORE * np.sqrt(chance * (1 - chance).clip(0) / pair_count)
            agreement[index] = kappa * (is_significant | (kappa == 1))
    np.fill_diagonal(agreement, 0)
    return agreement


def _choose_predictors(agreement: np.ndarray, categories: list[Coding]) -> list[int]:
    """Return the indices of the `categories` with the highest `agreement`, within `MAX_COMBINATIONS`."""
    indices: list[int] = []
    count = min(MAX_PREDICTORS, np.count_nonzero(agreement == 1) + MAX_PARTIAL_PREDICTORS)
    for index in np.argsort(-agreement, kind="stable")[:count]:
        combination_count = math.prod(categories[i].level_count for i in [*indices, index])
        if agreement[index] >= MIN_AGREEMENT and combination_count < MAX_COMBINATIONS:
            indices.append(index)
    return indices


def _choose_covariates(values: np.ndarray, pairs: np.ndarray, level_count: int) -> np.ndarray:
    """Return the first columns of `values` that vary, but not within `pairs`: at most one for every two levels."""
    if pairs.shape[1] < MIN_COVARIATE_PAIRS:
        return np.arange(0)
    indices = np.arange(values.shape[1])
    for first, second in (pairs[:, :MIN_COVARIATE_PAIRS], pairs):  # the first few pairs rule out most columns
        indices = indices[(values[first[:, None], indices] == values[second[:, None], indices]).all(0)]
    is_varying = np.ptp(values[pairs[0][:, None], indices], axis=0) > 0
    return indices[is_varying][: min(MAX_COVARIATES, level_count // 2)]


def _sum_covariates(terms: Terms, block: Block, coding: Coding, indices: np.ndarray | None) -> GroupSums:
    """Return each level's row count, and its sums of the dense terms at `indices`."""
    assert block.codes is not None
    summands = block.y.new_ones((1, len(block.y)))
    if indices is not None and len(indices):
        columns = terms.forward(block.x, block.codes, regresses_levels=False).dense.T
        summands = torch.vstack([summands, *(columns[index] for index in indices.tolist())])
    return GroupSums.from_codes(block.codes[:, coding.category].long(), coding.level_count, summands)


def _sum_cells(block: Block, members: Sequence[Coding]) -> Any:
    """Return the weights as a CSR array: (levels of the last of `members`, combinations of the others' levels)."""
    from scipy.sparse import csr_array

    assert block.codes is not None
    *other_codes, last_codes = block.codes.numpy(force=True).T[[member.category for member in members]]
    *shape, level_count = (member.level_count for member in members)
    weight = np.ones(len(last_codes)) if block.weight is None else block.weight.numpy(force=True)
    combinations = np.ravel_multi_index(other_codes, shape) if shape else np.zeros_like(last_codes)
    table = csr_array((weight, (last_codes, combinations)), (level_count, math.prod(shape)))
    table.eliminate_zeros()
    return table


def _set_buffers(
    regression: LevelRegression,
    coding: Coding,
    members: Sequence[Coding],
    cells: Any,
    covariates: np.ndarray,
    sums: GroupSums,
) -> None:
    """Regress `coding`'s terms on the other `members` and `covariates`, given `_sum_cells` and `_sum_covariates`."""
    shape = [member.level_count for member in members[:-1]]
    other_codes = np.unravel_index(cells.col, shape) if shape else ()
    codes = dict(zip((member.category for member in members), (*other_codes, cells.row), strict=True))
    predictors = {member.category: member.level_count for member in members if member.category != coding.category}
    edges = np.cumsum([0, *(level_count + 1 for level_count in predictors.values())])
    term_indices = np.full(coding.level_count, coding.term_count)
    term_indices[coding.encoded_levels] = np.arange(coding.term_count)
    regression.predictors = torch.tensor(list(predictors), dtype=torch.long)
    regression.offsets = torch.from_numpy(edges[:-1] + 1)
    regression.cell_levels = torch.from_numpy(term_indices[codes[coding.category]])
    predictor_codes = np.array([codes[index] for index in predictors], np.int64).reshape(-1, cells.nnz)
    regression.cell_indices = torch.from_numpy(predictor_codes + edges[:-1, None] + 1)
    regression.covariates = torch.from_numpy(covariates)
    cell_sums = sums.to_array().T[codes[coding.category]]
    regression.cell_covariates = torch.from_numpy(np.ascontiguousarray(cell_sums[:, 1:] / cell_sums[:, :1]))
    regression.inverse_weights = torch.empty(edges[-1], dtype=torch.float64)
    regression.set_cell_weights(torch.from_numpy(cells.data).double())
