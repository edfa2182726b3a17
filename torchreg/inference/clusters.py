"""The meat of a covariance that is clustered by one label or two: the usual sum of squared scores, or the jackknife.

In the fit's orthonormal basis, let s be a cluster's score and H its Gram matrix, whose trace is its leverage. Deleting
the cluster changes the coordinates by d = inverse(I - H) s. The jackknife (CR3) sums the outer products of d.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchreg.data.blocks import Block
from torchreg.data.store import FREE_BYTES_PER_INDEX
from torchreg.inference import label_sums
from torchreg.inference.label_sums import LabelReader, RowFilter, iter_label_sums, reduce_labeled, select_labels
from torchreg.inference.sandwich import UNIT_LEVERAGE_TOLERANCE, Sandwich
from torchreg.linalg.dispatch import NativeArray, get_namespace, to_native, to_numpy, to_tensor
from torchreg.linalg.group_products import find_repeated_values, solve_systems, sum_products_by_group
from torchreg.linalg.group_sums import GroupSums, sort_by_group
from torchreg.linalg.products import matmul
from torchreg.linalg.sparse_matrix import CoordinateList
from torchreg.runtime.devices import CPU, fits_in_memory

# Up to this leverage, H is replaced by its mean eigenvalue, which changes d by at most about this fraction.
MAX_APPROXIMATED_LEVERAGE = 0.03
MAX_EXACT_COST = 1e6  # in rows times functions squared. Up to here no cluster is approximated
DAMPING = 1e-12  # keeps I - H invertible


class Clustering(NamedTuple):
    get_labels: LabelReader
    label_count: int  # 1 + the largest label in any process
    category_index: int | None = None  # of the category whose levels are the labels, if any


class ClusteredMeat(NamedTuple):
    meat: np.ndarray  # shaped as the result of `Sandwich.sum_squares`
    cluster_count: int  # of those that have a counted row
    projection: np.ndarray  # on the functions that are 0 outside one cluster
    # (coefficients,): the sum of the squares of the clusters' shares of each one's information. Jackknife only.
    concentration: np.ndarray | None = None


def compute_clustered_meat(
    sandwich: Sandwich, clustering: Clustering, find_counted_rows: RowFilter | None
) -> ClusteredMeat:
    """Return the usual meat, from one pass. Batches bound the memory."""
    meat, row_counts, leverages = _sum_score_squares(sandwich, clustering, None, find_counted_rows)
    vectors = np.zeros((len(sandwich.fit.basis), 0))
    if leverages.max() > 1 - UNIT_LEVERAGE_TOLERANCE:
        vectors, _ = _split_single_cluster_functions(sandwich, clustering.get_labels)
    return ClusteredMeat(to_numpy(meat), int((row_counts > 0).sum()), vectors @ vectors.T)


def compute_jackknife_meat(sandwich: Sandwich, clustering: Clustering) -> ClusteredMeat:
    """Return the jackknife's meat. It omits the functions that are 0 outside one cluster, where I - H is singular."""
    result = None
    if len(sandwich.fit.basis) < clustering.label_count:  # otherwise some cluster has a leverage of at least 1
        result, max_leverage = _sum_deletions(sandwich, clustering)
        if max_leverage <= 1 - UNIT_LEVERAGE_TOLERANCE:
            return result
    single_cluster, shared = _split_single_cluster_functions(sandwich, clustering.get_labels)
    if not single_cluster.size:
        return result or _sum_deletions(sandwich, clustering)[0]
    result, _ = _sum_deletions(sandwich.select_subspace(shared), clustering)
    meat = result.meat if sandwich.is_diagonal else shared @ result.meat @ shared.T
    return result._replace(meat=meat, projection=single_cluster @ single_cluster.T)


def _sum_deletions(sandwich: Sandwich, clustering: Clustering) -> tuple[ClusteredMeat, float]:
    """Return the jackknife's meat without a projection, and the largest leverage of a cluster.

    If the mean leverage is low, a first pass approximates the clusters of low leverage, which are usually all.
    """
    function_count, coefficient_count = len(sandwich.fit.basis), len(sandwich.coefficient_indices)
    is_small = sandwich.objective.rows.row_count * function_count**2 <= MAX_EXACT_COST
    if function_count and (is_small or function_count > MAX_APPROXIMATED_LEVERAGE * clustering.label_count):
        meat, row_counts = sandwich.create_empty_meat(), _count_rows(sandwich, clustering)
        exact_sizes, approximated = to_numpy(row_counts), row_counts[:0]
    else:
        meat, row_counts, leverages = _sum_score_squares(sandwich, clustering, MAX_APPROXIMATED_LEVERAGE)
        is_exact = leverages > MAX_APPROXIMATED_LEVERAGE
        exact_sizes = to_numpy(row_counts * is_exact) if is_exact.any() else np.zeros(0)
        approximated = leverages * ~is_exact

    concentration, total_shares = sandwich.make_zeros(2, coefficient_count)
    max_leverage = sandwich.make_zeros()
    for changes, shares, leverages in _iter_deletions(sandwich, clustering.get_labels, exact_sizes.astype(np.int64)):
        meat += sandwich.sum_squares(changes.swapaxes(0, 2))
        concentration += (shares**2).sum(0)
        total_shares += shares.sum(0)
        max_leverage = leverages.max().clip(min=max_leverage)
    if approximated.any():  # these share the remainder in proportion to their leverage
        concentration += (1 - total_shares) ** 2 * (approximated @ approximated) / approximated.sum() ** 2
    projection, cluster_count = np.zeros((function_count, function_count)), int((row_counts > 0).sum())
    return ClusteredMeat(to_numpy(meat), cluster_count, projection, to_numpy(concentration)), float(max_leverage)


def _sum_score_squares(
    sandwich: Sandwich, clustering: Clustering, max_leverage: float | None, find_counted_rows: RowFilter | None = None
) -> tuple[NativeArray, NativeArray, NativeArray]:
    """Return the meat of s, or of the approximate d up to `max_leverage`, and each cluster's row count and leverage."""
    meat, function_count = sandwich.create_empty_meat(), max(1, len(sandwich.fit.basis))
    row_counts, leverages = sandwich.make_zeros(2, clustering.label_count)
    for targets, labels, (scores, *totals) in iter_label_sums(sandwich, *clustering[:2], find_counted_rows):
        row_counts[labels], leverages[labels] = totals
        if max_leverage is not None:
            eigenvalues = leverages[labels].clip(max=max_leverage) / row_counts[labels].clip(1, function_count)
            scores *= (leverages[labels] <= max_leverage) / (1 - eigenvalues)
        meat[targets] += sandwich.sum_squares(scores)
    return meat, row_counts, leverages


def _count_rows(sandwich: Sandwich, clustering: Clustering) -> NativeArray:
    """Return each cluster's number of rows with a positive weight."""

    def count_block(block: Block, labels: Tensor) -> GroupSums:
        counts = block.y.new_ones(len(labels)) if block.weight is None else block.weight.sign()
        return GroupSums.from_codes(labels, clustering.label_count, counts[None])

    return reduce_labeled(sandwich.objective.rows, clustering.get_labels, count_block).to_native()[0]


def compute_intersection_meat(sandwich: Sandwich, first: Clustering, second: Clustering) -> np.ndarray:
    """Return the usual meat for clusters of the rows that share both labels.

    A pair of labels that occurs in one row needs no sum. For panel data, that avoids a table with one entry per row.
    """
    rows = sandwich.objective.rows

    def get_pairs(indices: NativeArray) -> NativeArray:
        return to_native(to_tensor(first.get_labels(indices)).long()) * second.label_count + second.get_labels(indices)

    is_local, sort_bytes = rows.processes.size == 1, FREE_BYTES_PER_INDEX * len(rows.store)
    sorts_on_device = is_local and rows.is_resident and fits_in_memory(sort_bytes, rows.device)
    source, chunk_size = (rows, 2**24) if sorts_on_device else (replace(rows, device=CPU), 2**20)
    chunks = [get_pairs(source.make_indices(chunk)) for chunk in source.make_slices(chunk_size)]
    pairs = get_namespace(chunks[0]).concatenate(chunks)
    pairs = find_repeated_values(pairs if is_local else np.concatenate(rows.processes.all_gather(pairs)))
    repeated_pairs = to_native(pad(to_tensor(pairs), (0, 1), value=-1).to(rows.device))  # -1 matches no pair

    def get_repeated_labels(indices: NativeArray) -> NativeArray:
        xp, row_pairs = get_namespace(indices), get_pairs(indices)
        labels = xp.searchsorted(repeated_pairs[:-1], row_pairs)
        return xp.where(repeated_pairs[labels] == row_pairs, labels, -1)

    meat = reduce_labeled(
        sandwich.rows,
        lambda indices: (get_repeated_labels(indices) >= 0) * -1,
        lambda block, _: to_native(sandwich.sum_row_squares(sandwich.compute_factors(block))),
    )
    for targets, _, sums in iter_label_sums(sandwich, get_repeated_labels, len(pairs)):
        meat[targets] += sandwich.sum_squares(sums.scores)
    return to_numpy(meat)


def _iter_equal_sized_clusters(labeled_rows: CoordinateList, sizes: np.ndarray) -> Iterator[NativeArray]:
    """Yield (clusters, size, columns) for each of the labels' ascending `sizes`. Skips the label `len(sizes)`."""
    labels, values = map(torch.cat, zip(*labeled_rows.parts, strict=True))
    order, _ = sort_by_group(labels, len(sizes) + 1)
    distinct_sizes, counts = np.unique(sizes, return_counts=True)
    for size, count in zip(distinct_sizes.tolist(), counts.tolist(), strict=True):
        yield to_native(values)[order[: size * count]].reshape(count, size, -1)
        order = order[size * count :]


def _iter_deletions(
    sandwich: Sandwich, get_labels: LabelReader, sizes: np.ndarray
) -> Iterator[tuple[NativeArray, NativeArray, NativeArray]]:
    """For batches of the clusters with positive `sizes`, yield d (clusters, functions, targets), shares and leverages.

    A share (clusters, coefficients) is the cluster's fraction of the information on the coefficient. A cluster with
    fewer rows than functions solves a system in its rows instead of forming H.
    """
    function_count, target_count = len(sandwich.fit.basis), len(sandwich.fit.mse)
    directions, column_count = to_native(sandwich.direction_tensor).T, function_count + target_count
    xp = get_namespace(directions)
    identity = (1 + DAMPING) * xp.eye(function_count, dtype=xp.float64, device=directions.device)
    element_counts = np.minimum(sizes, function_count) * column_count + function_count * target_count

    def scale_rows(block: Block) -> Tensor:
        basis, residual, weight = sandwich.compute_factors(block)
        return torch.cat([basis.T, residual.T], dim=1).T.mul_(weight.sqrt())

    def collect_rows(block: Block, labels: Tensor) -> CoordinateList:
        labels = labels if block.weight is None else labels.masked_fill(block.weight == 0, len(batch))
        return CoordinateList([(labels, scale_rows(block).T)])

    def sum_products(block: Block, labels: Tensor) -> GroupSums:
        return sum_products_by_group(slice(function_count), scale_rows(block), labels, len(batch))

    def reduce_batch[T](function: Callable[[Block, Tensor], T], result_bytes: int = 0) -> T:
        """Removing rows from a batch of less than half of them bounds its work and its memory on a GPU."""
        rows = sandwich.objective.rows.with_block_size_hint(48 * column_count, result_bytes)
        removes_rows = sizes[batch].sum() < rows.row_count / 2
        return reduce_labeled(rows, select_labels(get_labels, batch, len(sizes)), function, removes_rows)

    for labels in _split_batches(np.flatnonzero((sizes > 0) & (sizes < function_count)), element_counts):
        batch = labels[sizes[labels].argsort(kind="stable")]
        for values in _iter_equal_sized_clusters(reduce_batch(collect_rows), sizes[batch]):
            basis, residual, size = values[..., :function_count], values[..., function_count:], values.shape[1]
            shares = xp.square(xp.tensordot(basis, directions, 1)).sum(1)
            hat = basis @ basis.mT
            yield basis.mT @ solve_systems(identity[:size, :size] - hat, residual), shares, xp.einsum("cii->c", hat)
    for batch in _split_batches(np.flatnonzero(sizes >= max(1, function_count)), element_counts):
        sums = reduce_batch(sum_products, 8 * len(batch) * function_count * column_count).to_native()
        sums = sums.T.reshape(len(batch), function_count, column_count)
        gram, scores = sums[..., :function_count], sums[..., function_count:]
        shares = (xp.tensordot(gram, directions, 1) * directions).sum(1)
        yield solve_systems(identity - gram, scores), shares, xp.einsum("cii->c", gram)


def _split_batches(labels: np.ndarray, element_counts: np.ndarray) -> list[np.ndarray]:
    """Split `labels` into consecutive batches whose `element_counts` add up to about `MAX_BATCH_ELEMENTS`."""
    batch_indices = element_counts[labels].cumsum() // label_sums.MAX_BATCH_ELEMENTS
    return np.split(labels, np.flatnonzero(np.diff(batch_indices)) + 1) if len(labels) else []


def _split_single_cluster_functions(sandwich: Sandwich, get_labels: LabelReader) -> tuple[np.ndarray, np.ndarray]:
    """Return orthonormal coordinates, in columns, of the functions that are 0 outside one cluster, and of the rest.

    The former are the eigenfunctions of the multiplication by a distinct positive number for each cluster.
    """
    sandwich = sandwich.select_targets(slice(0, 1))

    def sum_block(block: Block, labels: Tensor) -> tuple[Tensor, Tensor]:
        basis, _, weight = sandwich.compute_factors(block)
        numbers = 1 + labels.double().sin()
        first, second = basis * (weight * numbers).sqrt(), basis * (weight.sqrt() * numbers)
        return matmul(first, first.T), matmul(second, second.T)

    totals = reduce_labeled(sandwich.rows, get_labels, sum_block)
    first_moment, second_moment = (total.numpy(force=True) for total in totals)
    means, vectors = np.linalg.eigh(first_moment)
    is_eigenfunction = np.einsum("ij,ij->j", second_moment @ vectors, vectors) - means**2 < 1e-11
    return vectors[:, is_eigenfunction], vectors[:, ~is_eigenfunction]
