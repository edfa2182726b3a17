"""Samples of rows that cover the data evenly and do not depend on the number of processes."""

import numpy as np

from torchreg.data.blocks import Block
from torchreg.data.rows import Rows


def sample_rows(rows: Rows, row_count: int, seed: int = 0) -> Rows:
    """Draw about `row_count` rows into memory: one at random from each of equally long ranges of global indices."""
    if rows.row_count <= row_count:
        return rows.cache_rows()
    draw_count = min(rows.total_row_count, row_count * rows.total_row_count // rows.row_count)
    edges = np.arange(draw_count + 1) * rows.total_row_count // draw_count
    global_indices = np.random.default_rng(seed).integers(edges[:-1], edges[1:])
    return rows.copy_rows(rows.filter_indices(rows.store.to_local_indices(global_indices)))


def sample_block(rows: Rows, row_count: int) -> Block:
    """Return about `row_count` rows, and at least one, as one block that is the same on every process."""
    if rows.split is None and rows.processes.size == 1 and not rows.is_on_disk:
        return rows.get_block(slice(0, rows.total_row_count, max(1, rows.total_row_count // row_count)))
    while not (sample := sample_rows(rows, row_count)).total_row_count:
        row_count *= 4
    return sample.gather_all_rows()
