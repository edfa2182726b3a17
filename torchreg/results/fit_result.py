"""`FitResult`: the typed outcome of a fit, which both the pipeline and `load` build."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch

from torchreg.data.blocks import Block, take_rows
from torchreg.errors import format_count
from torchreg.inference.estimates import Estimates, FitStatistics
from torchreg.inference.grouped import GroupedIntervals, GroupStatistics
from torchreg.inference.intervals import Intervals
from torchreg.inference.screening import ScreeningTable
from torchreg.io.schema import Schema
from torchreg.model.linear import LinearModel
from torchreg.results.coefficients import (
    Category,
    FittedCoefficients,
    ListedTerms,
    compute_fitted_coefficients,
    find_largest_terms,
    list_categories,
)
from torchreg.results.metrics import Scores, SolverMetrics
from torchreg.results.predictor import Predictor
from torchreg.selection.result import CoefficientPath, SearchResult

MODIFIED_MODEL_REASON = "the model was trained further after this fit."


class RowCounts(NamedTuple):
    train: int  # of the saved model. After a refit, they include the validation rows
    validation: int
    dropped: int


class RowSamples(NamedTuple):
    """Rows sampled across the data, on the CPU, for plots."""

    train: Block
    validation: Block | None

    def select_target(self, index: int) -> "RowSamples":
        """Keep the rows that have a value of the target at `index`."""

        def select_block(block: Block) -> Block:
            block = block._replace(y=block.y[:, index])
            indices = np.flatnonzero(~np.isnan(block.y.numpy()))
            return block if len(indices) == len(block.y) else Block._make(take_rows(array, indices) for array in block)

        validation = None if self.validation is None else select_block(self.validation)
        return RowSamples(select_block(self.train), validation if validation and len(validation.y) else None)


class NamedCoefficients(NamedTuple):
    names: list[str]  # of `values.coef`. A validated fit has no term for a level that only validation rows have
    values: FittedCoefficients


@dataclass
class UnsavedCoefficients:
    """A single target's coefficients from each solver but the saved one, or a picklable function that returns them."""

    source: dict[str, NamedCoefficients] | Callable[[], dict[str, NamedCoefficients]]

    def evaluate(self) -> dict[str, NamedCoefficients]:
        if callable(self.source):
            self.source = self.source()
        return self.source


class TermStatistics(NamedTuple):
    """A row of `CoefficientTable`, with the 95% confidence interval. An unavailable value is NaN."""

    estimate: float
    std_error: float = math.nan
    t: float = math.nan
    p: float = math.nan
    lower: float = math.nan
    upper: float = math.nan
    vif: float = math.nan
    df: float = math.nan  # of `t`. The jackknife and the estimator for rows in time give each term its own


class InferenceSummary(NamedTuple):
    """The tests of a single target's unpenalized least-squares fit, which need not be the saved model."""

    terms: dict[str, TermStatistics]  # the intercept first, if it is listed
    statistics: FitStatistics


class JointTest(NamedTuple):
    """The Wald test that `terms`, which were requested as `names`, are all zero."""

    names: list[str]
    terms: list[str]
    f: float
    df: tuple[float, float]  # of the numerator and the denominator
    p: float


@dataclass(frozen=True, kw_only=True)
class FitResult:
    """Arrays have one entry for each target. Tables are derived on first use."""

    predictor: Predictor  # its model holds the parameters of `saved_solver`
    listed_terms: ListedTerms
    formula: str | None
    row_counts: RowCounts
    imputed_counts: dict[str, int]  # missing cells, by column
    loss: str
    quantile: float | None
    huber_threshold: np.ndarray | None
    l1: np.ndarray
    l2: np.ndarray
    is_penalized: bool
    is_refit: bool  # the saved model also used the validation rows. Format 2 has no solver "refit" for that
    is_validation_tuned: bool  # the validation rows chose the model, so their scores are optimistic
    device: str | None  # that ran the fit; None in format 1
    shared_seconds: float | None  # of preprocessing and selection, which serve both solvers; None in format 1
    saved_solver: str  # "exact", "sgd" or "refit"
    metrics: dict[str, SolverMetrics]  # by solver. "refit" has the validation scores of the solution that it replaced
    unsaved_coefficients: UnsavedCoefficients
    estimates: Estimates | None
    cluster_names: list[str]
    screening: ScreeningTable | None  # in the order of `listed_terms.names`
    search: SearchResult | None
    path: CoefficientPath | None
    warnings: list[str]
    target_row_counts: np.ndarray | None = None  # (targets, 2): training and validation rows, if cells are missing
    joint_test: JointTest | None = None
    run_directory: str | None = None
    load_samples: Callable[[], RowSamples] | None = None  # None in a loaded run
    loaded_inference: InferenceSummary | None = None  # from result.json, because format 1 has no `estimates`

    @property
    def model(self) -> LinearModel:
        return self.predictor.model

    @property
    def schema(self) -> Schema:
        return self.predictor.schema

    @property
    def is_multi_target(self) -> bool:
        return len(self.schema.target_names) > 1

    @property
    def target_label(self) -> str:
        """The target's name, or a count such as "3 targets"."""
        names = self.schema.target_names
        return format_count(len(names), "target") if self.is_multi_target else names[0]

    @property
    def saved_metrics(self) -> SolverMetrics:
        return self.metrics[self.saved_solver]

    @property
    def cv_scores(self) -> Scores | None:
        """Each target's cross-validated "mse" and "r2", or None unless the model was selected on folds."""
        scores = self.search.scores if self.search else None
        return None if scores is None else {"mse": scores[0], "r2": scores[1]}

    @property
    def saved_coefficients(self) -> FittedCoefficients:
        """Requires a single target. Not cached, because the user may change the model."""
        return compute_fitted_coefficients(self.model, self.model.params, self.listed_terms, self.l1)

    @cached_property
    def largest_terms(self) -> dict[str, float]:
        """See `find_largest_terms`. Empty with several targets."""
        return {} if self.is_multi_target else find_largest_terms(self.model, self.listed_terms)

    @cached_property
    def categories(self) -> dict[str, Category]:
        return list_categories(self.model, self.schema)

    @cached_property
    def inference(self) -> InferenceSummary | None:
        """None with several targets, or if the fit has no standard errors."""
        if self.loaded_inference or self.estimates is None or self.is_multi_target:
            return self.loaded_inference
        model, listed_terms = self.model, self.listed_terms
        if self.is_penalized:
            listed_terms = replace(listed_terms, is_penalized=False)
        indices = listed_terms.indices + 1  # index 0 is the intercept
        if listed_terms.has_intercept:
            indices = np.append(0, indices)
        table = self.estimates.compute_coefficient_table(model.terms, indices)
        if model.coefficient_correction is not None and self.estimates.row_count == self.row_counts.train:
            table = table._replace(estimate=table.estimate + model.coefficient_correction.numpy(force=True)[indices])
        if self.is_penalized:  # the model's mask does not describe the unpenalized fit
            null = model.terms.uncenter(self.estimates.covariance.null).to_matrix()
            table.estimate[null[:, indices].any(axis=0) & np.isnan(table.std_error)] = math.nan
        elif model.terms.unidentified is not None:
            table.estimate[model.terms.unidentified.numpy(force=True)[indices]] = math.nan
        columns = (getattr(table, name).tolist() for name in TermStatistics._fields)
        rows = map(TermStatistics, *columns)
        return InferenceSummary(dict(zip(listed_terms.row_names, rows, strict=True)), self.estimates.compute_summary())

    def get_coefficients(self, solver: str) -> NamedCoefficients:
        """Requires a single target. `solver` is a key of `metrics`."""
        if solver == self.saved_solver:
            return NamedCoefficients(self.listed_terms.names, self.saved_coefficients)
        return self.unsaved_coefficients.evaluate()[solver]

    def get_estimates(self, solver: str) -> dict[str, float]:
        """Map the intercept, if it is listed, and each term to `solver`'s coefficient, or to NaN if it is unidentified.

        Requires a single target.
        """
        names, coefficients = self.get_coefficients(solver)
        intercept = {self.listed_terms.row_names[0]: coefficients.intercept} if self.listed_terms.has_intercept else {}
        estimates = intercept | dict(zip(names, coefficients.coef.tolist(), strict=True))
        return estimates | {name: math.nan for name in self.listed_terms.unidentified_names if name in estimates}

    def select_target(self, index: int) -> "FitResult":
        """The result of one of several targets, without the solvers that were not saved."""
        target_slice = slice(index, index + 1)
        search = self.search
        if search and search.scores is not None:
            search = replace(search, scores=search.scores[:, target_slice])
        fit = replace(
            self,
            predictor=self.predictor.select_target(index),
            huber_threshold=None if self.huber_threshold is None else self.huber_threshold[target_slice],
            l1=self.l1[target_slice],
            l2=self.l2[target_slice],
            metrics={self.saved_solver: self.saved_metrics.select_target(index)},
            estimates=None if self.estimates is None else self.estimates.select_target(index),
            unsaved_coefficients=UnsavedCoefficients({}),
            search=search,
            run_directory=None,
            load_samples=self.load_samples and partial(RowSamples, *self.load_samples().select_target(index)),
            target_row_counts=None,
        )
        if self.target_row_counts is not None:
            train_count, validation_count = self.target_row_counts[index].tolist()
            missing_count = self.row_counts.train - train_count
            if not self.is_refit:
                missing_count += self.row_counts.validation - validation_count
            fit = replace(
                fit, row_counts=RowCounts(train_count, validation_count, self.row_counts.dropped + missing_count)
            )
        if isinstance(intervals := self.predictor.intervals, GroupedIntervals):
            return fit._with_statistics(intervals.get_target_statistics(index))
        return fit

    def _with_statistics(self, statistics: GroupStatistics) -> "FitResult":
        """Attach the inference of a target's observed rows. The model, which must be a copy, gets terms of its own."""
        model, mask = self.model, statistics.unidentified
        model.terms = terms = copy.deepcopy(model.terms)
        terms.unidentified = torch.from_numpy(mask).to(model.weight.device) if mask is not None and mask.any() else None
        return replace(
            self,
            predictor=replace(self.predictor, covariance=statistics.covariance),
            listed_terms=replace(self.listed_terms, terms=terms),
            estimates=statistics.estimates,
            warnings=[*self.warnings, *statistics.warnings],
        )

    def drop_statistics(self) -> "FitResult":
        """A copy without scores, standard errors and intervals, for a model whose parameters have changed."""
        intervals = Intervals(unavailable_reason=MODIFIED_MODEL_REASON)
        return replace(
            self,
            predictor=replace(self.predictor, intervals=intervals, covariance=None),
            metrics={self.saved_solver: self.saved_metrics.drop_scores()},
            unsaved_coefficients=UnsavedCoefficients({}),
            estimates=None,
            loaded_inference=None,
            joint_test=None,
            screening=None,
            search=self.search and replace(self.search, scores=None),
            warnings=[f"No scores, standard errors or intervals: {MODIFIED_MODEL_REASON}"],
        )


def get_common_value(values: np.ndarray | None) -> float | None:
    """The value that all targets share, or None if `values` differ or are None."""
    return None if values is None or values.min() < values.max() else float(values[0])
