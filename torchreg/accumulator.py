"""`RegressionAccumulator`: a torchmetrics `Metric` that fits a regression from one read of each batch."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from torchreg.errors import InputError
from torchreg.pipeline.from_moments import fit_running_sums, parse_moment_options
from torchreg.pipeline.running_sums import STATE_NAMES, RunningSums
from torchreg.report.text import format_notes
from torchreg.result import Result
from torchreg.runtime.devices import CPU
from torchreg.runtime.launcher import is_rank_zero_process


class RegressionAccumulator(Metric):
    """Exact least squares, ridge or lasso from each fold's float64 moments. Memory does not grow with the rows.

    Args:
        input_names: The names of the columns of `x`. Without them, x0, x1 and so on.
        target_names: The names of the targets. Without them, y, or y0, y1 and so on.
        sync_on_compute: Whether `compute` fits the rows of all processes, each of which must then call it.
        process_group: Those processes. Without it, all.
        **options: As in `fit`: l1, l2, folds, rule, seed, intercept, standardize, unpenalized, positive and quiet.
            Standard errors and intervals need covariance="classical", because the other kinds need the rows.
    """

    is_differentiable = False
    full_state_update = False

    # The state's shapes depend on the first batch, and no cast may change it, so it is not registered by `add_state`.
    def __init__(
        self,
        *,
        input_names: Sequence[str] | None = None,
        target_names: Sequence[str] | None = None,
        sync_on_compute: bool = True,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(sync_on_compute=sync_on_compute, process_group=process_group)
        self._options = parse_moment_options(options)
        self._names = [None if names is None else list(names) for names in (input_names, target_names)]
        self._sums = RunningSums()
        self._persistent["sums"] = True  # `persistent` sets it

    def update(self, x: Any, y: Any, weight: Any = None) -> None:
        """Add a batch. The state moves to the device of `x`, and a GPU is not synchronized.

        Args:
            x: (rows, inputs), or with more leading dimensions, such as (sequences, tokens, inputs). A sequence stays
                in one fold.
            y: The leading dimensions of `x`, and a further one for several targets.
            weight: One for each row, or each sequence. A row of weight 0 is ignored, even if it holds NaN.
        """
        self._sums.update(x, y, weight, self._options)
        vars(self)["_update_count"] += 1  # `Module.__setattr__` is slow

    def forward(self, x: Any, y: Any, weight: Any = None) -> None:
        """Call `update`. Unlike other metrics, it computes no value for the single batch."""
        self.update(x, y, weight)

    def compute(self) -> Result:
        """Fit all rows so far. Raises InputError if they are too few, or if any value was not finite."""
        with self.sync_context(
            should_sync=self.sync_on_compute and not self._is_synced, should_unsync=not self._is_synced
        ):
            sums = self._sums
        fit = fit_running_sums(sums, self._options, *self._names)
        if fit.warnings and not self._options.quiet and is_rank_zero_process():
            sys.stderr.write(format_notes(fit.warnings))
        return Result(fit, self._options.quiet)

    def reset(self) -> None:
        super().reset()
        self._sums = RunningSums()

    def merge_state(self, incoming_state: Mapping[str, Any] | Metric) -> None:
        """Add the rows of another accumulator, or of its `state_dict`. The rows of a fold stay together."""
        if isinstance(incoming_state, RegressionAccumulator):
            for names, other_names in zip(self._names, incoming_state._names, strict=True):
                if names and other_names and names != other_names:
                    raise InputError("The accumulators differ in input_names or target_names, or in their order.")
            incoming_state = incoming_state.metric_state
        self._sums.merge_state(incoming_state if isinstance(incoming_state, Mapping) else {})

    @property
    def metric_state(self) -> dict[str, Any]:
        return self._sums.copy_state()

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:  # type: ignore[override]
        """Return a copy of this process's state."""
        destination = super().state_dict(destination, prefix, keep_vars)
        if self._persistent["sums"]:
            destination.update({prefix + name: tensor for name, tensor in self.metric_state.items()})
        return destination

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *arguments: Any) -> None:
        state = {name: state_dict.pop(prefix + name) for name in STATE_NAMES if prefix + name in state_dict}
        if state:
            self._sums = RunningSums([state])
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> torch.nn.Module:
        """Follow a move of the parent module, but no cast."""
        previous_device = self.device
        super()._apply(fn, exclude_state)
        if self.device != previous_device:
            self._sums.move_to(self.device if self.device.type == "cuda" else CPU)
        return self

    def _wrap_update(self, update: Callable) -> Callable:
        """Skip the wrapper, which would count a rejected batch, and take longer than a small one."""
        return update

    def _wrap_compute(self, compute: Callable) -> Callable:
        """Disable the cache, which would skip a collective call, and the warning for a process without batches."""
        return compute

    @torch.inference_mode(False)
    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        """Replace the state by that of all processes until `unsync`, which restores the attributes in `_cache`."""
        group = process_group or self.process_group
        states: list[Any] = [None] * torch.distributed.get_world_size(group)
        torch.distributed.all_gather_object(states, self._sums.copy_state(CPU), group)
        merged = RunningSums(states)
        merged.move_to(self._sums.device)
        self._cache, self._sums = {"_sums": self._sums}, merged  # type: ignore[dict-item]
