"""`RunningSums`: each fold's sums of products over a stream of batches, without GPU synchronization."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchreg.config.options import Options
from torchreg.data.batch_shapes import flatten_targets, flatten_weights
from torchreg.data.split import assign_folds
from torchreg.data.storage import as_tensor
from torchreg.errors import InputError
from torchreg.linalg.dispatch import to_tensor
from torchreg.linalg.row_kernels import stack_shifted_columns
from torchreg.objective.gram import ProductSums, multiply_stacked_columns
from torchreg.objective.moments import SHIFT_SAMPLE_SIZE
from torchreg.runtime.devices import get_data_device, require_memory
from torchreg.runtime.transfer import copy_to_device

# Small batches wait in a buffer, because adding to each fold's (inputs, inputs) matrix costs more than their products.
MIN_BUFFER_ELEMENTS = {"cpu": 2**17, "cuda": 2**22}
MIN_BUFFER_ROWS_PER_FOLD = 256
MAX_BLOCK_BUFFERS = 8  # a large batch is multiplied in blocks of at most this many buffer lengths
SUM_NAMES = (*ProductSums._fields, "row_count", "log_weight")  # the first axis of each is the folds
STATE_NAMES = (*SUM_NAMES, "x_shift", "y_shift", "sequence_count")


class _Block(NamedTuple):
    x: Tensor  # (rows, inputs)
    y: Tensor  # (rows, targets)
    weight: Tensor | None  # (rows,)
    folds: np.ndarray  # (rows,)


class RunningSums:
    """The `ProductSums` of x - x_shift and y - y_shift. The shifts are medians of the first rows of positive weight."""

    def __init__(self, states: Iterable[Mapping[str, Tensor]] = ()) -> None:
        self._sums: dict[str, Tensor] = {}  # float64; empty until the first batch
        self._sequence_count = 0  # the sum of the batches' first dimensions
        self._has_shifts = False  # False while all rows may have had weight 0
        self._buffer: _Block | None = None
        self._buffered_count = 0
        self._is_buffer_weighted = False
        for state in states:
            self.merge_state(state)

    @property
    def device(self) -> torch.device:
        return get_data_device(self._sums.get("weight"))

    def update(self, x: Any, y: Any, weight: Any, options: Options) -> None:
        """Add a batch, shaped as in `RegressionAccumulator.update`. A batch that raises InputError adds nothing."""
        x, y, weight, rows_per_sequence = _flatten_batch(x, y, weight)
        device, row_count = get_data_device(x), x.shape[0]
        stored_fold_count = self._sums["xy"].shape[0] if self._sums else 1  # without a search, any count will do
        shape = options.folds if options.has_search else stored_fold_count, y.shape[1], x.shape[1]
        self._validate_shape(shape, "The batch")
        if not row_count:
            return
        if not self._sums:
            self._allocate_sums(*shape, device)
        self.move_to(device)

        sequence_ids = np.arange(self._sequence_count, self._sequence_count + row_count // rows_per_sequence)
        folds = assign_folds(sequence_ids, shape[0], options.seed).repeat(rows_per_sequence)
        self._sequence_count += len(sequence_ids)
        x, y = _move_tensor(x, device), _move_tensor(y, device)
        batch = _Block(x, y, None if weight is None else _move_tensor(weight, device).double(), folds)
        buffer = self._buffer or self._allocate_buffer()
        if row_count >= (capacity := len(buffer.folds)):
            block_length = math.ceil(row_count / math.ceil(row_count / (MAX_BLOCK_BUFFERS * capacity)))
            for start in range(0, row_count, block_length):
                self._add_block(_slice_block(batch, slice(start, start + block_length)))
            return
        if row_count > (free_count := capacity - self._buffered_count):
            self._append_to_buffer(buffer, _slice_block(batch, slice(free_count)))
            self._flush_buffer()
            batch = _slice_block(batch, slice(free_count, None))
        self._append_to_buffer(buffer, batch)

    @torch.inference_mode(False)
    def copy_state(self, device: torch.device | None = None) -> dict[str, Tensor]:
        """Return a tensor for each of `STATE_NAMES`, or before the first batch for `sequence_count` only."""
        self._flush_buffer()
        state = {name: total.to(device or self.device, copy=True) for name, total in self._sums.items()}
        return state | {"sequence_count": torch.tensor(self._sequence_count, device="cpu")}

    @torch.inference_mode(False)
    def merge_state(self, state: Mapping[str, Tensor]) -> None:
        """Add the rows of another instance's `copy_state`. The rows of a fold stay together."""
        if state.keys() == {"sequence_count"}:
            return
        if missing_names := [name for name in STATE_NAMES if name not in state]:
            raise InputError(f"Expected an accumulator or its state_dict, which has the key {missing_names[0]!r}.")
        if state["xx"].dtype != torch.float64:
            raise InputError(f"The state was cast to {state['xx'].dtype}, which loses the fit. Keep it in float64.")
        if not self._sums:
            self._allocate_sums(*state["xy"].shape, get_data_device(state["xy"]))  # type: ignore[call-arg]
        self._validate_shape(state["xy"].shape, "The state")
        other = {name: _move_tensor(state[name], self.device) for name in self._sums}
        self._flush_buffer()
        self._initialize_shifts(other["x_shift"], other["y_shift"])

        # Convert the other sums to these shifts.
        dx, dy = other["x_shift"] - self._sums["x_shift"], other["y_shift"] - self._sums["y_shift"]
        x, y = other["x"] + other["weight"][:, None] * dx, other["y"] + other["weight"][:, None] * dy
        xx = other["xx"] + dx[:, None] * other["x"][:, None] + x[:, :, None] * dx
        xy = other["xy"] + dy[:, None] * other["x"][:, None] + y[:, :, None] * dx
        other |= {"x": x, "y": y, "xx": xx, "xy": xy, "yy": other["yy"] + dy * (other["y"] + y)}
        for name in SUM_NAMES:  # renumber the folds, because all short streams fill the same ones
            self._sums[name] += other[name].roll(self._sequence_count, 0)
        self._sequence_count += int(state["sequence_count"])

    def move_to(self, device: torch.device) -> None:
        if self._sums and device != self.device:
            self._flush_buffer()
            with torch.inference_mode(False):
                self._sums = {name: copy_to_device(total, device) for name, total in self._sums.items()}
            self._buffer = None

    def __reduce__(self) -> tuple[type, tuple]:
        return RunningSums, ([self.copy_state()],)  # so that no buffered row is saved

    def _validate_shape(self, shape: tuple[int, ...], label: str) -> None:
        """Raise InputError unless `shape`, which is (folds, targets, inputs), is that of the rows so far."""
        expected_shape = self._sums["xy"].shape if self._sums else shape
        for unit, count, expected in zip(("folds", "targets", "inputs"), shape, expected_shape, strict=True):
            if count != expected:
                raise InputError(f"{label} has {count:,} {unit}, but the rows so far have {expected:,}.")

    @torch.inference_mode(False)  # an inference tensor could not be updated outside that mode
    def _allocate_sums(self, fold_count: int, target_count: int, input_count: int, device: torch.device) -> None:
        byte_count = 8 * (2 * fold_count + 1) * input_count * (input_count + target_count)
        require_memory(byte_count, f"Accumulating {input_count:,} inputs", "Use fewer inputs or folds.", device)
        x, y = (input_count,), (target_count,)
        shapes = dict(zip(SUM_NAMES, [(), x, y, x + x, y + x, y, (), ()], strict=True))
        shapes = {name: (fold_count, *shape) for name, shape in shapes.items()} | {"x_shift": x, "y_shift": y}
        self._sums = {name: torch.zeros(shape, dtype=torch.float64, device=device) for name, shape in shapes.items()}

    @torch.inference_mode(False)
    def _allocate_buffer(self) -> _Block:
        fold_count, target_count, input_count = (xy := self._sums["xy"]).shape
        capacity = fold_count * max(MIN_BUFFER_ROWS_PER_FOLD, input_count // 2)
        capacity = max(capacity, MIN_BUFFER_ELEMENTS[xy.device.type] // (input_count + target_count))
        x, y = xy.new_empty((capacity, input_count)), xy.new_empty((capacity, target_count))
        self._buffer = _Block(x, y, xy.new_ones(capacity), np.empty(capacity, np.int8))
        return self._buffer

    def _append_to_buffer(self, buffer: _Block, batch: _Block) -> None:
        rows = slice(self._buffered_count, self._buffered_count + len(batch.folds))
        buffer.x[rows], buffer.y[rows], buffer.folds[rows] = batch.x, batch.y, batch.folds
        if batch.weight is not None and buffer.weight is not None:
            buffer.weight[rows] = batch.weight
            self._is_buffer_weighted = True
        self._buffered_count = rows.stop

    def _flush_buffer(self) -> None:
        if self._buffer and self._buffered_count:
            block = _slice_block(self._buffer, slice(self._buffered_count))
            self._add_block(block if self._is_buffer_weighted else block._replace(weight=None))
            if self._is_buffer_weighted and block.weight is not None:
                block.weight.fill_(1)
            self._buffered_count, self._is_buffer_weighted = 0, False

    @np.errstate(all="ignore")
    def _add_block(self, block: _Block) -> None:
        sums, (x, y, weight, folds) = self._sums, block
        if not self._has_shifts:
            self._initialize_shifts(_compute_medians(x, weight), _compute_medians(y, weight))
            self._has_shifts = weight is None or (weight.is_cpu and bool(weight.any()))
        # A tensor on a CPU too: between a network's layers, NumPy's BLAS threads would compete with torch's.
        matrix = to_tensor(stack_shifted_columns(x, sums["x_shift"], (y.double() - sums["y_shift"]).T, weight))
        # A CPU skips the rows of weight 0. A GPU would synchronize to find them, so it sets their values to 0.
        if weight is not None and weight.is_cpu:
            folds = np.where(weight.numpy() == 0, -1, folds)
        elif weight is not None:
            matrix.masked_fill_(weight[:, None] == 0, 0)
        totals = [sums[name] for name in SUM_NAMES]
        for fold in range(len(totals[0])):
            if not len(indices := np.flatnonzero(folds == fold)):
                continue
            rows = matrix
            if len(indices) < len(folds):
                rows = matrix.index_select(0, copy_to_device(torch.from_numpy(indices), matrix.device))
            counts: list[Any] = [len(indices), 0]
            if weight is not None:
                is_masked = (weight_root := rows[:, x.shape[1]]) == 0
                counts = [(~is_masked).sum(), 2 * (weight_root + is_masked).log().sum()]
            products = multiply_stacked_columns(rows, x.shape[1], y.shape[1])
            for total, addend in zip(totals, [*products, *counts], strict=True):
                total[fold].add_(addend)

    def _initialize_shifts(self, x_shift: Tensor, y_shift: Tensor) -> None:
        """Set the shifts, unless a row of positive weight has been added."""
        is_empty = self._sums["weight"].sum() == 0
        for name, shift in {"x_shift": x_shift, "y_shift": y_shift}.items():
            self._sums[name].copy_(torch.where(is_empty, shift, self._sums[name]))


def _flatten_batch(x: Any, y: Any, weight: Any) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """Return `x` (rows, inputs), `y` (rows, targets), `weight` (rows,), and the number of rows in each sequence."""
    x, y = _to_real_tensor(x, "x"), _to_real_tensor(y, "y")
    if x.ndim < 2 or not x.shape[-1]:
        raise InputError(f"x has the shape {tuple(x.shape)}. It needs (rows, inputs), or more leading dimensions.")
    row_shape = x.shape[:-1]
    if weight is not None:
        weight = flatten_weights(_to_real_tensor(weight, "weight"), row_shape)
        if weight.is_cpu and (weight < 0).any():
            raise InputError("weight has a negative value. Use 0 to leave a row out.")
    return x.flatten(end_dim=-2), flatten_targets(y, row_shape), weight, math.prod(row_shape[1:])


def _to_real_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        if values.layout == torch.strided and not (values.is_complex() or values.is_nested):
            return values.detach() if values.requires_grad else values
    elif not isinstance(values, tuple) and (array := np.asarray(values)).dtype.kind in "biuf" and array.ndim:
        return as_tensor(array)
    raise InputError(f"{name} must be a dense tensor or array of real numbers, unlike this {type(values).__name__}.")


def _move_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """A device other than CUDA, such as MPS, may lack float64, so its tensors go through the CPU."""
    return copy_to_device(tensor if tensor.is_cpu or tensor.is_cuda else tensor.cpu(), device)


def _slice_block(block: _Block, rows: slice) -> _Block:
    return _Block._make(None if array is None else array[rows] for array in block)


def _compute_medians(values: Tensor, weight: Tensor | None) -> Tensor:
    """Return the column medians of the first rows, or of those of the largest `weight`. 0 replaces a non-finite one."""
    if weight is None:
        sample = values[:SHIFT_SAMPLE_SIZE].double()
    else:
        weight, indices = weight.topk(min(SHIFT_SAMPLE_SIZE, len(weight)))
        sample = values.index_select(0, indices).double().masked_fill(weight[:, None] == 0, torch.nan)
    return sample.nanquantile(0.5, dim=0, interpolation="lower").nan_to_num(0, 0, 0)
