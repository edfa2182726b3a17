"""The pipeline: read, preprocess, select, solve, refit, infer and save."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torchreg.config.options import Options
from torchreg.errors import InputError, convert_flags_to_keywords
from torchreg.inference.compute import InferenceResult, compute_inference, computes_estimates
from torchreg.inference.covariance import CovarianceConfig
from torchreg.inference.interval_fitting import SolvedObjective, prepare_intervals
from torchreg.inference.intervals import Intervals
from torchreg.io.dataset import Dataset
from torchreg.io.inputs import Inputs
from torchreg.persistence.run_directory import RunDirectory
from torchreg.pipeline import configs, diagnostics
from torchreg.pipeline.assemble import assemble_fit
from torchreg.pipeline.dropped_rows import calibrate_on_dropped_rows
from torchreg.pipeline.missing_targets import count_observed_rows, infer_by_group
from torchreg.pipeline.moment_merger import compute_scoring_moments
from torchreg.pipeline.placement import create_reader, move_to_device, validate_accelerator
from torchreg.pipeline.refit import refit_on_all_rows, resume_refit
from torchreg.pipeline.save import save_run, validate_resumed_fit
from torchreg.pipeline.solve import prepare_sgd, run_solvers
from torchreg.pipeline.stage import Stage
from torchreg.preprocessing.first_pass import TrainingStatistics, compute_statistics
from torchreg.results.fit_result import FitResult
from torchreg.results.tables import compute_joint_test
from torchreg.runtime.devices import get_data_device
from torchreg.runtime.process_group import ProcessGroup
from torchreg.selection.search import select_model

NO_ROWS_REASON = "it was fitted from moments, which give one only with no penalty and --covariance classical."


@dataclass(frozen=True)
class Job:
    inputs: Inputs
    options: Options
    callbacks: Sequence[Any] = ()
    loggers: Sequence[Any] = ()
    uses_keywords: bool = False  # warnings spell options as Python keywords, not as command-line flags
    is_inference_optional: bool = False  # whether the default covariance skips expensive inference

    @property
    def requests_refit(self) -> bool:
        """Whether the options ask for a refit. It also needs a converged solution."""
        options = self.options
        has_holdout = isinstance(options.validation, float) and options.validation > 0
        return options.refit and has_holdout and self.inputs.validation is None and not options.patience


def run_pipeline(job: Job, processes: ProcessGroup) -> FitResult:
    """Run `job` in one of `processes`. Every process returns the fit, and rank zero saves it."""
    options, data = job.options, job.inputs.data

    # Read
    validate_accelerator(options, processes)
    reader = create_reader(job.inputs, options, processes)
    dataset = move_to_device(reader.read(options), data, options)
    refit_reader = reader if job.requests_refit else None
    del reader  # without a refit, this frees the parser's intermediate arrays

    run_directory = None if options.log_dir is None else RunDirectory(options, processes, is_demo=data is None)
    with run_directory or nullcontext():
        if run_directory:
            run_directory.validate_dataset("training", dataset)
        if refit_reader and run_directory and run_directory.logs_refit:
            validated, shared_seconds = _solve_training_rows(job, dataset, None)
            final = resume_refit(validated, refit_reader, options, run_directory)
        else:
            # Preprocess, select and solve
            validated, shared_seconds = _solve_training_rows(job, dataset, run_directory)

            # Refit
            final = refit_on_all_rows(validated, refit_reader, options) if refit_reader else validated
        del refit_reader
        if run_directory and final is not validated:  # the refit has the levels that only validation rows have
            run_directory.validate_dataset("refit", final.dataset)

        # Infer
        fit = infer_and_assemble(job, validated, final, shared_seconds)
        fit = calibrate_on_dropped_rows(fit, final.dataset.dropped_sample)
        if job.uses_keywords and fit.warnings:
            fit = replace(fit, warnings=list(map(convert_flags_to_keywords, fit.warnings)))

        # Test. An error is raised only after saving, so that a misspelled name does not lose the fit.
        test_error = None
        if options.test:
            try:
                fit = replace(fit, joint_test=compute_joint_test(fit, options.test))
            except InputError as error:
                test_error = str(error)

        # Save
        if run_directory and processes.is_rank_zero:
            fit = replace(fit, run_directory=str(run_directory.path))
            if run_directory.is_resumed:
                validate_resumed_fit(fit, run_directory.path)
            figures = save_run(fit, run_directory.path, options.report, final.dataset.train)
            run_directory.tensorboard.add_result(fit, figures)
    if test_error:
        raise InputError(f"{test_error} The run is saved in {run_directory.path}." if run_directory else test_error)
    return fit


def _solve_training_rows(job: Job, dataset: Dataset, run_directory: RunDirectory | None) -> tuple[Stage, float]:
    """Return the validated stage, and the seconds of its steps before any solver. SGD logs to `run_directory`."""
    options = job.options
    start_time = time.perf_counter()

    # Preprocess
    terms_config = configs.make_terms_config(dataset, options)
    statistics = compute_statistics(dataset, terms_config, configs.make_solver_task(options))
    preprocessing_seconds = time.perf_counter() - start_time
    stage, selection_seconds = select_and_solve(job, statistics, run_directory)
    return stage, preprocessing_seconds + selection_seconds


def select_and_solve(
    job: Job, statistics: TrainingStatistics, run_directory: RunDirectory | None
) -> tuple[Stage, float]:
    """Return the stage that follows from `statistics`, and the seconds of its selection."""
    options, dataset = job.options, statistics.dataset
    start_time = time.perf_counter()

    # Select
    search_config = configs.make_search_config(dataset, options)
    objective_config = configs.make_objective_config(dataset, options)
    selection = select_model(statistics, dataset.schema, objective_config, search_config)
    shared_seconds = time.perf_counter() - start_time

    # Solve
    create_sgd = None
    if options.solver != "exact":
        if run_directory:
            run_directory.register_objective(selection.objective, dataset)
        create_sgd = prepare_sgd(selection, options, statistics.validation, run_directory, job.callbacks, job.loggers)
    validation_moments = compute_scoring_moments(selection.objective, statistics) if job.requests_refit else None
    solutions = run_solvers(selection.objective, statistics, options, create_sgd, validation_moments)
    return Stage(dataset, statistics, selection, solutions, validation_moments), shared_seconds


def infer_and_assemble(job: Job, validated: Stage, final: Stage, shared_seconds: float) -> FitResult:
    """Compute the inference and the warnings of the `final` stage. The scores are those of the `validated` one."""
    options = job.options
    dataset, statistics, solutions = final.dataset, final.statistics, final.solutions
    objective, schema = final.objective, dataset.schema
    exact_result = solutions.results.get("exact")
    search = validated.selection.search_result
    is_tuned = bool(options.patience or (search and search.fold_count == 1))

    covariance_config = replace(configs.make_covariance_config(dataset, options), is_optional=job.is_inference_optional)
    is_ordered = options.split == "ordered"
    infer = partial(_infer_statistics, covariance_config, is_tuned, is_ordered)
    if (target_row_counts := count_observed_rows(validated, final)) is None:
        inference, intervals = infer(final.solved, validated.solved)
    else:
        has_estimates = computes_estimates(objective, exact_result, covariance_config)
        is_explicit = options.covariance != "auto"
        inference, intervals = infer_by_group(validated, final, target_row_counts, infer, has_estimates, is_explicit)

    warnings = [
        *dataset.warnings,
        *dict.fromkeys([*validated.statistics.warnings, *statistics.warnings]),
        *dict.fromkeys([*validated.solutions.warnings, *solutions.warnings]),
        *diagnostics.collect_input_warnings(statistics, schema, objective.terms),
        *diagnostics.collect_term_warnings(objective, schema, exact_result),
        *validated.selection.warnings,
        *diagnostics.collect_score_warnings(validated.objective, validated.dataset.schema, validated.solutions),
        *inference.warnings,
        *diagnostics.collect_inference_warnings(objective.terms, schema, inference.estimates),
    ]
    return assemble_fit(
        options,
        validated,
        final,
        inference,
        intervals,
        model_device=get_data_device(job.inputs.data),
        is_validation_tuned=is_tuned,
        shared_seconds=shared_seconds,
        target_row_counts=target_row_counts,
        warnings=warnings,
    )


def _infer_statistics(
    config: CovarianceConfig, is_tuned: bool, is_ordered: bool, final: SolvedObjective, validated: SolvedObjective
) -> tuple[InferenceResult, Intervals]:
    inference = compute_inference(final.objective, final.statistics, final.exact, config)
    if not (final.objective.has_rows or (inference.estimates and final.objective.penalty.is_zero)):
        return inference, Intervals(unavailable_reason=NO_ROWS_REASON)
    return inference, prepare_intervals(final, validated, inference.estimates, is_tuned, is_ordered)
