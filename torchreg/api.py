"""The Python entry points: `fit`, `load` and `lasso_path`."""

import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchreg.config.files import resolve_options
from torchreg.config.options import Options, append_option_docs
from torchreg.config.validation import FRACTION, POSITIVE_INTEGER, parse_option
from torchreg.errors import InputError, convert_flags_to_keywords, translate_error_flags
from torchreg.io.batch_inputs import read_batch_inputs
from torchreg.io.dataset import read_dataset
from torchreg.io.inputs import Inputs, split_inputs
from torchreg.model.params import Params
from torchreg.persistence.model_file import load_fit
from torchreg.pipeline.configs import make_objective_config, make_solver_task, make_terms_config
from torchreg.pipeline.placement import move_to_device, validate_accelerator
from torchreg.pipeline.steps import Job, run_pipeline
from torchreg.preprocessing.first_pass import compute_statistics
from torchreg.report.text import format_notes
from torchreg.result import Result
from torchreg.runtime.devices import convert_gpu_memory_errors
from torchreg.runtime.global_state import limit_threads_after_fork, preserve_warning_filters
from torchreg.runtime.launcher import Hardware, is_rank_zero_process, run_in_processes
from torchreg.runtime.process_group import SINGLE_PROCESS
from torchreg.runtime.torch_state import isolate_torch_state
from torchreg.selection.cross_validation import make_l1_grid
from torchreg.selection.search import select_model


@append_option_docs
@translate_error_flags()
def fit(data: Any = None, target: Any = None, *, callbacks: Any = (), loggers: Any = (), **options: Any) -> Result:
    """Fit a regression. Nothing is written unless `log_dir` is given.

    Args:
        data: A path, data frame, array, tensor, sparse matrix, Dataset, DataLoader, or list or generator of batches.
            Inputs of (sequences, tokens, width) give a row for each token. Without it, demo data.
        target: A column's name or an array. Several names, or a matrix, give a fit for each.
        callbacks: Lightning callbacks, for SGD's Trainer.
        loggers: Lightning loggers, for the same Trainer.
        **options: Those below. `weight`, `group`, `cluster` and `fold_id` also take arrays, `validation` takes a
            frame, an (X, y) pair or batches, and `config` names a YAML file of further options.

    Returns:
        A `Result`, with `coefficients`, `predict`, `table`, `summary` and `save`.

    Raises:
        InputError: The data or the options are wrong. The message says what to change.
        TrainingError: SGD diverged or did not converge, or a file could not be written.

    Options:
    """
    job = Job(*parse_arguments(data, target, options), _to_list(callbacks), _to_list(loggers), uses_keywords=True)
    if (job.callbacks or job.loggers) and job.options.solver == "exact":
        raise InputError("Callbacks and loggers would be ignored: they need --solver sgd or both.")
    return run_job(job)


@isolate_torch_state()
def run_job(job: Job) -> Result:
    """Run the pipeline in `devices` processes on each node, and print its warnings unless `quiet` is set."""
    options = job.options
    hardware = Hardware(options.accelerator, options.devices, options.num_nodes)
    with preserve_warning_filters(), limit_threads_after_fork(), torch.enable_grad():
        fit_result = run_in_processes(partial(run_pipeline, job), hardware)
    if fit_result.warnings and not options.quiet and is_rank_zero_process():
        sys.stderr.write(format_notes(fit_result.warnings))
    return Result(fit_result, options.quiet)


@isolate_torch_state()
def load(folder: str | os.PathLike[str]) -> Result:
    """Open a saved model.

    Args:
        folder: A run directory, such as logs/houses/version_0, or one written by `Result.save`.
    """
    return Result(replace(load_fit(Path(folder).expanduser()), run_directory=os.fspath(folder)))


@translate_error_flags()
@isolate_torch_state()
def lasso_path(
    data: Any, target: Any = None, *, points: int = 100, depth: float | None = None, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The lasso at each of many penalties. All rows are used, and nothing is cross-validated.

    Args:
        data: As for `fit`.
        target: One column's name, or an array.
        points: How many penalties, from the one that zeroes every coefficient downwards.
        depth: The last penalty as a fraction of the first. Without it, 1e-4, or 1e-2 for wide data.
        **options: Those of `fit` that describe the data and the model.

    Returns:
        The (points,) penalties, and (points, terms + 1) coefficients in the data's units, with the intercept last.
    """
    if ignored_names := sorted(options.keys() & {"l1", "solver", "log_dir", "resume", "refit", "devices", "test"}):
        raise InputError(f"lasso_path would ignore {ignored_names[0]}. Leave it out, or use fit.")
    inputs, path_options = parse_arguments(data, target, {"validation": 0, **options, "solver": "exact", "l1": 1.0})
    grid_size = parse_option("points", POSITIVE_INTEGER, points)
    min_l1_ratio = None if depth is None else parse_option("depth", FRACTION, depth)
    with preserve_warning_filters(), limit_threads_after_fork(), convert_gpu_memory_errors():
        validate_accelerator(path_options, SINGLE_PROCESS)
        dataset = move_to_device(read_dataset(inputs, path_options, SINGLE_PROCESS), inputs.data, path_options)
        if len(dataset.schema.target_names) > 1 or path_options.has_search:
            raise InputError("lasso_path follows one model of one target. Use fit for several, and for auto.")
        terms_config = make_terms_config(dataset, path_options)
        statistics = compute_statistics(dataset, terms_config, make_solver_task(path_options))
        objective_config = make_objective_config(dataset, path_options)
        objective = select_model(statistics, dataset.schema, objective_config, None).objective
        solver = statistics.plan.create_solver(objective)
        l1_grid = make_l1_grid(solver, grid_size, min_l1_ratio)
        params = Params.cat(list(solver.compute_path(l1_grid, objective.penalty.l2.repeat(grid_size))))
    if not path_options.quiet:
        sys.stderr.write(format_notes(map(convert_flags_to_keywords, dataset.warnings)))
    return l1_grid, np.column_stack(objective.terms.uncenter(objective.scaler.unscale_params(params)))


@isolate_torch_state()
def parse_arguments(data: Any, target: Any, keywords: dict[str, Any]) -> tuple[Inputs, Options]:
    """Separate the in-memory data from the options, validate both, and read any batches."""
    inputs, option_values = split_inputs(data, target, keywords)
    options = resolve_options(option_values)
    if placeholders := inputs.to_placeholder_options():
        Options.parse(options.to_dict() | placeholders)  # raises for an array that the options would ignore
    return read_batch_inputs(inputs, options), options


def _to_list(value: Any) -> list[Any]:
    """Accept an iterable, a single object, or a false value such as None."""
    if isinstance(value, Iterable):
        return list(value)
    return [value] if value else []
