"""The checksums by which `--resume` detects changed data. Runs store them, so their values must never change."""

import zlib
from dataclasses import replace

import numpy as np
import torch

from torchreg.data.blocks import SparseMatrix, take_rows
from torchreg.data.rows import Rows
from torchreg.runtime.devices import CPU
from torchreg.runtime.threads import map_in_threads

CHECKSUM_BLOCK_BYTES = 2**23
LABEL_BLOCK_ROWS = 2**16


def compute_checksums(rows: Rows, is_resumed: bool) -> list[int]:
    """Return the checksum, and if `is_resumed` also that of 16-bit inputs as float32, as release 0.2.0 spooled them."""
    x = rows.store.get_block(slice(0, 0)).x
    is_16_bit = isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16)
    checksum = _compute_local_checksum(rows, widens_inputs=False)
    widened = _compute_local_checksum(rows, widens_inputs=True) if is_resumed and is_16_bit else checksum
    return list(map(sum, zip(*rows.processes.all_gather((checksum, widened)), strict=True)))


def compute_label_checksums(rows: Rows) -> dict[str, int]:
    """Return a checksum of each kind of integer code in this process's store. It reads no input or target."""
    store = rows.store
    periods = store.timeline.periods if store.timeline else None
    labels = {"groups": store.group, "clusters": store.cluster, "folds": store.fold, "times": periods}
    checksums: dict[str, int] = {}
    for name, array in ({"categories": store.codes} | labels).items():
        for row_slice in () if array is None else store.split_segments(LABEL_BLOCK_ROWS):
            codes = take_rows(array, row_slice) if name in labels else store.read_array(array, row_slice, CPU)
            checksums[name] = zlib.crc32(np.ascontiguousarray(codes.numpy(), np.int32).data, checksums.get(name, 0))
    return checksums


def _compute_local_checksum(rows: Rows, widens_inputs: bool) -> int:
    """Sum the CRC-32 of each block in this process's store. It depends on every value and on the row order."""

    def compute_crc(row_slice: slice) -> int:
        x, *other_tensors = rows.store.get_block(row_slice)
        if timeline := rows.store.timeline:
            other_tensors.append(take_rows(timeline.periods, row_slice))
        x = x.float() if widens_inputs and isinstance(x, torch.Tensor) else x
        x_tensors = [x.row_indices, x.column_indices, x.values] if isinstance(x, SparseMatrix) else [x]
        crc = row_slice.start % 2**32
        for tensor in (*x_tensors, *other_tensors):
            if isinstance(tensor, torch.Tensor) and tensor.numel():  # `view` rejects an empty tensor of stride 0
                crc = zlib.crc32(tensor.contiguous().view(-1).view(torch.uint8).numpy().data, crc)
        return crc

    max_row_count = max(1, CHECKSUM_BLOCK_BYTES // max(rows.store.bytes_per_row // 2, 128))
    return sum(map_in_threads(compute_crc, replace(rows, device=CPU).make_slices(max_row_count)))
