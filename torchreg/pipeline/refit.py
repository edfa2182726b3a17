"""`--refit`: solve the selected model again on the training and validation rows together."""

import time
from dataclasses import replace

import numpy as np
from torch.nn.functional import pad

from torchreg.config.options import Options
from torchreg.errors import ResourceLimitError, TrainingError
from torchreg.io.dataset import Dataset, DatasetReader
from torchreg.io.schema import Schema
from torchreg.model.links import IDENTITY
from torchreg.model.params import Params
from torchreg.objective.objective import Objective
from torchreg.persistence.run_directory import RunDirectory
from torchreg.pipeline import configs
from torchreg.pipeline.moment_merger import MomentMerger
from torchreg.pipeline.solve import prepare_sgd, run_solvers
from torchreg.pipeline.stage import Stage
from torchreg.preprocessing.first_pass import TrainingStatistics, compute_statistics
from torchreg.selection.search import Selection, select_model


def refit_on_all_rows(validated: Stage, reader: DatasetReader, options: Options) -> Stage:
    """Return the stage that `validation=0` gives with the hyperparameters that `validated` selected.

    Returns `validated` if its saved solution did not converge, and adds a warning to it if the refit fails.
    """
    solutions = validated.solutions
    if validated.dataset.validation is None or not solutions.metrics[solutions.saved_solver].converged.all():
        return validated
    reason = "The solver did not converge."
    options = replace(
        _fix_hyperparameters(options, validated), schedule="auto", lr=None, epochs=None, precondition=True
    )
    for solver in ("exact", "sgd"):
        if solver in solutions.metrics and solutions.metrics[solver].converged.all():
            try:
                final = _solve_all_rows(validated, reader, replace(options, solver=solver))
            except ResourceLimitError as error:
                reason = error.reason
            except TrainingError:
                continue
            else:
                if final.solutions.metrics[solver].converged.all():
                    return final
    warning = f"The refit on all rows failed, so the saved model uses only the training rows. {reason}"
    return validated._replace(solutions=replace(solutions, warnings=[*solutions.warnings, warning]))


def resume_refit(validated: Stage, reader: DatasetReader, options: Options, run_directory: RunDirectory) -> Stage:
    """Continue a format 2 refit, with the solvers and the schedule of `options` and no merged moments."""
    options = _fix_hyperparameters(options, validated)
    dataset = _read_all_rows(validated.dataset, reader, options)
    statistics = compute_statistics(
        dataset, configs.make_terms_config(dataset, options), configs.make_solver_task(options)
    )
    selection = _select_validated_model(validated, statistics, options)
    run_directory.register_objective(selection.objective, dataset)
    create_sgd = prepare_sgd(selection, options, run_directory=run_directory)
    return Stage(dataset, statistics, selection, run_solvers(selection.objective, statistics, options, create_sgd))


def _fix_hyperparameters(options: Options, validated: Stage) -> Options:
    """Hold no rows out, and replace each "auto" with the selected value.

    `l1` and `l2` only choose the exact solver here: the objective takes each target's penalties from `validated`.
    """
    l1, l2 = validated.objective.strengths
    curve, degree = validated.selection.model
    degree = degree if options.degree == "auto" else options.degree
    return replace(options, validation=0.0, curve=curve, degree=degree, l1=float(l1.max()), l2=float(l2.max()))


def _select_validated_model(validated: Stage, statistics: TrainingStatistics, options: Options) -> Selection:
    """Return the objective on the rows of `statistics`, with each target's penalties from `validated`."""
    l1, l2 = validated.objective.strengths
    objective_config = replace(configs.make_objective_config(statistics.dataset, options), l1=l1, l2=l2)
    return select_model(statistics, statistics.dataset.schema, objective_config, None)


def _solve_all_rows(validated: Stage, reader: DatasetReader, options: Options) -> Stage:
    """Run the solver of the refit's `options` from the saved solution. Its `seconds` include the preprocessing."""
    start_time = time.perf_counter()
    statistics = _preprocess_all_rows(validated, reader, options)
    dataset = statistics.dataset
    selection = _select_validated_model(validated, statistics, options)
    if _uses_warm_start(validated, selection.objective, options.solver):
        initial_params = _convert_saved_params(validated, selection.objective, dataset.schema)
        selection = replace(selection, objective=replace(selection.objective, initial_params=initial_params))
    create_sgd = prepare_sgd(selection, options) if options.solver == "sgd" else None
    solutions = run_solvers(selection.objective, statistics, options, create_sgd)
    metrics = replace(solutions.metrics[options.solver], seconds=time.perf_counter() - start_time)
    return Stage(dataset, statistics, selection, replace(solutions, metrics={options.solver: metrics}))


def _read_all_rows(split_dataset: Dataset, reader: DatasetReader, options: Options) -> Dataset:
    """Return the dataset without a split. It shares the rows, also on a GPU, unless validation rows add levels."""
    rows, levels = split_dataset.train, split_dataset.schema.levels
    dataset = reader.read(options) if levels else split_dataset
    if dataset.schema.levels != levels:
        return dataset.to_device(rows.device)
    return replace(dataset, train=replace(rows, split=None, parts=(0,)), validation=None)


def _preprocess_all_rows(validated: Stage, reader: DatasetReader, options: Options) -> TrainingStatistics:
    """Return the statistics of the dataset without a split. The moments are merged where `MomentMerger` can."""
    dataset = _read_all_rows(validated.dataset, reader, options)
    terms_config = configs.make_terms_config(dataset, options)
    merger = MomentMerger(validated)
    if dataset.schema.levels == validated.dataset.schema.levels and not validated.statistics.imputed_counts:
        terms_config = replace(terms_config, reuse_moments=merger.reuse_moments)
    statistics = compute_statistics(dataset, terms_config, configs.make_solver_task(options))
    if merger.merged and len(statistics.plan.target_batches) > 1:  # later batches of targets need no pass either
        plan = replace(statistics.plan, target_batches=[slice(0, dataset.train.store.target_count)])
        moments = {terms: [merger.merged] for terms in statistics.first_batch_moments}
        statistics = replace(statistics, plan=plan, first_batch_moments=moments)
    return statistics


def _uses_warm_start(validated: Stage, objective: Objective, solver: str) -> bool:
    """False where a start would save no pass, or would let the split decide which solution is found."""
    if objective.penalty.is_zero and objective.terms.term_count > objective.rows.row_count:
        return False
    scores = validated.solutions.metrics[validated.solutions.saved_solver].validation
    if objective.link != IDENTITY and not (scores and (scores["r2"] > 0).all()):
        return False  # a curve's objective is not convex, and this start may be in another basin or overflow
    if solver == "sgd":
        return True
    if objective.is_least_squares:
        return not objective.moments.is_full
    # A nonsmooth loss is smoothed anew from any start, and a small level can have a range of optimal Huber effects.
    return objective.loss.name == "mse" or (objective.loss.is_smooth and not objective.terms.needs_codes)


def _convert_saved_params(validated: Stage, objective: Objective, schema: Schema) -> Params:
    """Return the saved solution in the terms and scales of `objective`, with 0 for a term that `validated` lacks."""
    params, source = validated.solutions.saved_params, validated.objective
    slopes = params.coef / source.scaler.scale
    source_schema = validated.dataset.schema
    if schema.levels != source_schema.levels or objective.terms.term_count != source.terms.term_count:
        source_names = source.terms.get_names(source_schema.numeric_names, source_schema.levels)
        index_by_name = {name: index for index, name in enumerate(source_names)}
        indices = [
            index_by_name.get(name, -1) for name in objective.terms.get_names(schema.numeric_names, schema.levels)
        ]
        slopes = pad(slopes, (0, 1))[:, objective.to_tensor(np.array(indices))]
    return replace(params, coef=slopes * objective.scaler.scale.nan_to_num(posinf=0))
