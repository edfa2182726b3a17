"""A run's directory, and what is written to it during training: options, TensorBoard events and checkpoints."""

import itertools
import json
import re
import zlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchreg.config.files import DATA_STEM_PLACEHOLDER, with_absolute_paths
from torchreg.config.options import Options
from torchreg.data.checksum import compute_checksums, compute_label_checksums
from torchreg.errors import InputError
from torchreg.io.dataset import Dataset
from torchreg.objective.objective import Objective
from torchreg.persistence import checkpoint
from torchreg.persistence.files import CHECKPOINT_FILE, CHECKSUMS_FILE, OPTIONS_FILE, translate_read_errors
from torchreg.runtime.atomic_write import write_atomically
from torchreg.runtime.global_state import isolate_imports
from torchreg.runtime.process_group import ProcessGroup

if TYPE_CHECKING:
    from torchreg.persistence.tensorboard import TensorBoardWriter

MAX_COEFFICIENT_CURVE_COUNT = 20  # a larger model gets only a histogram


class RunDirectory:
    """Implements training's `RunLogger`. Every process has one, but only rank zero writes."""

    def __init__(self, options: Options, processes: ProcessGroup, is_demo: bool) -> None:
        """`is_demo` means that the user gave no data. The run's default name is then "demo"."""
        self._options = options
        self._processes = processes
        default_name = "demo" if is_demo else "data"
        data_stem = _get_data_stem(options.data) if options.data else default_name
        self._name = (options.name or data_stem).replace(DATA_STEM_PLACEHOLDER, data_stem)
        self._path = Path(options.resume).expanduser() if options.resume else None
        self.is_resumed = self._path is not None
        self._checksums: dict[str, dict[str, int]] = {}  # by stage and by part of the data

    def __enter__(self) -> "RunDirectory":
        return self

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        if "tensorboard" in vars(self):
            self.tensorboard.close(error)
        # A signal or KeyboardInterrupt is no `Exception`.
        if error and not isinstance(error, Exception) and self._path and (self._path / CHECKPOINT_FILE).exists():
            error.add_note(f"Continue with --resume {self._path}")

    @property
    def path(self) -> Path:
        """Created on first use, so that invalid input leaves no directory behind."""
        if self._path is None:
            import yaml

            self._path = create_version_directory(str(self._options.log_dir), self._name)
            write_atomically(self._path / CHECKSUMS_FILE, json.dumps(self._checksums))
            options = with_absolute_paths(self._options).to_dict()
            write_atomically(self._path / OPTIONS_FILE, yaml.safe_dump(options, sort_keys=False, allow_unicode=True))
        return self._path

    def validate_dataset(self, stage: str, dataset: Dataset) -> None:
        """Record the checksums of the names and labels of `stage`. Raise `InputError` if the run has saved others.

        A collective operation. Inputs, targets and weights are left to the checkpoint and `validate_resumed_fit`.
        """
        schema = dataset.schema
        column_names = [schema.input_names, schema.target_names, schema.weight_column]
        parts: dict[str, Any] = {"column names": column_names, "units": schema.units, "levels": schema.levels}
        all_rows = {id(rows.store): rows for rows in (dataset.train, dataset.validation) if rows}.values()
        for label_checksums in itertools.chain(*self._processes.all_gather([*map(compute_label_checksums, all_rows)])):
            for part, checksum in label_checksums.items():
                parts.setdefault(part, []).append(checksum)
        checksums = {part: zlib.crc32(json.dumps(value, sort_keys=True).encode()) for part, value in parts.items()}

        def compare_on_rank_zero() -> None:
            if self._path and self._processes.is_rank_zero and (self._path / CHECKSUMS_FILE).exists():
                with translate_read_errors(self._path):
                    self._checksums = json.loads((self._path / CHECKSUMS_FILE).read_bytes())
                if stage not in self._checksums:
                    write_atomically(self._path / CHECKSUMS_FILE, json.dumps(self._checksums | {stage: checksums}))
                saved = self._checksums.get(stage, checksums)
                for part in saved | checksums:
                    if checksums.get(part) != saved.get(part):
                        raise checkpoint.make_changed_data_error(self._path, part)
            self._checksums[stage] = checksums

        self._processes.run_with_error_broadcast(compare_on_rank_zero)

    @property
    def logs_refit(self) -> bool:
        """Whether SGD's checkpoint and curves are the refit's, as in a format 2 run. Only it saved no `time` option."""
        if not (self.is_resumed and self._options.refit and self._options.solver != "exact"):
            return False
        import yaml

        return "time" not in yaml.safe_load((self.path / OPTIONS_FILE).read_bytes())

    @cached_property
    def tensorboard(self) -> "TensorBoardWriter":
        with isolate_imports():
            from torchreg.persistence.tensorboard import TensorBoardWriter

        return TensorBoardWriter(self.path, with_absolute_paths(self._options).to_dict())

    def register_objective(self, objective: Objective, dataset: Dataset) -> None:
        """Record SGD's data and parameter shapes. Call it before `log_coefficients` or `load_checkpoint`."""
        self._dataset, schema = dataset, dataset.schema
        self._parameter_template = objective.free_mask
        self._curve_names: list[str] = []
        if objective.target_count * objective.terms.term_count <= MAX_COEFFICIENT_CURVE_COUNT:
            self._curve_names = term_names = objective.terms.get_names(schema.numeric_names, schema.levels)
            if objective.target_count > 1:
                self._curve_names = [f"{target}: {term}" for target in schema.target_names for term in term_names]

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        if self._processes.is_rank_zero:
            self.tensorboard.add_scalars(metrics, step)

    def log_coefficients(self, coef: np.ndarray, step: int) -> None:
        """Log `coef` (targets, terms), the coefficients of the standardized terms."""
        if self._processes.is_rank_zero:
            self.tensorboard.add_coefficients(coef, self._curve_names, step)

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        """Requires an earlier `load_checkpoint`, which computes the data's checksum."""
        if self._processes.is_rank_zero:
            checkpoint.save_checkpoint(self.path, state, self._data_checksum)

    def load_checkpoint(self, device: torch.device) -> dict[str, Any] | None:
        """Return the state of a resumed run, else None. A collective operation: every process must call it."""
        train, validation = self._dataset.train, self._dataset.validation
        rows_by_store = {id(rows.store): rows for rows in (train, validation) if rows}
        checksums_by_store = [compute_checksums(rows, self.is_resumed) for rows in rows_by_store.values()]
        checksums = list(map(sum, itertools.product(*checksums_by_store)))
        self._data_checksum = checksums[0]

        def load_on_rank_zero() -> dict[str, Any] | None:
            if not (self.is_resumed and self._processes.is_rank_zero):
                return None
            return checkpoint.load_checkpoint(self.path, checksums, self._parameter_template, device)

        return self._processes.broadcast(self._processes.run_with_error_broadcast(load_on_rank_zero), device)


def create_version_directory(log_dir: str, name: str) -> Path:
    """Create the next LOG_DIR/NAME/version_N. `mkdir` is exclusive, so concurrent runs get different directories."""
    parent = Path(log_dir, name).expanduser()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        while True:
            matches = (re.fullmatch(r"version_(\d+)", path.name) for path in parent.iterdir())
            last_version = max((int(match[1]) for match in matches if match), default=-1)
            directory = parent / f"version_{last_version + 1}"
            with suppress(FileExistsError):
                directory.mkdir()
                return directory
    except OSError as error:
        raise InputError(
            f"Could not create a run directory in {parent}: {error.strerror}. Choose another --log-dir."
        ) from None


def _get_data_stem(path: str) -> str:
    """The last component of `path` that has no wildcard, without its format and compression suffixes."""
    parts = [part for part in Path(path).absolute().parts if not set(part) & set("*?[") and part != ".."]
    return Path(re.sub(r"\.(gz|bz2|xz|zip|zst)$", "", parts[-1])).stem or "data"
