"""The tables of a multi-target fit. Their size is bounded, whatever the number of targets."""

import numpy as np

from torchreg.report.text import ReportTable, format_label, format_number, format_r_squared
from torchreg.results.fit_result import FitResult

QUANTILES = {"lowest": 0, "25%": 0.25, "median": 0.5, "75%": 0.75, "highest": 1}


def collect_target_columns(fit: FitResult) -> tuple[dict[str, np.ndarray], str]:
    """Return the (targets,) scores and penalties by column title, NaN if undefined, and the title to rank by."""
    metrics = fit.saved_metrics
    splits = {"train": metrics.train, "CV": fit.cv_scores, "validation": metrics.validation}
    available = {split: scores for split, scores in splits.items() if scores}
    columns = {f"{split} R²": scores["r2"] for split, scores in available.items()}
    split, scores = available.popitem()
    columns[f"{split} RMSE"] = np.sqrt(scores["mse"])
    if fit.target_row_counts is not None:
        columns["train rows"] = fit.target_row_counts[:, 0]
    columns |= {name: values for name, values in (("l1", fit.l1), ("l2", fit.l2)) if values.any()}
    return {title: np.where(np.isfinite(values), values, np.nan) for title, values in columns.items()}, f"{split} R²"


def build_target_tables(fit: FitResult, limit: int) -> list[ReportTable]:
    """List every target, or beyond `limit` targets the quantiles of each column and the best and worst targets."""
    names = fit.schema.target_names
    columns, rank_column = collect_target_columns(fit)
    hint = "result[name] has one target's coefficients."

    def build_table(title: str, indices: np.ndarray, caption: str = "") -> ReportTable:
        rows = [[format_label(names[i]), *(_format_cell(key, columns[key][i]) for key in columns)] for i in indices]
        return ReportTable(title, ["target", *columns], rows, caption)

    if len(names) <= limit:
        return [build_table("Targets", np.arange(len(names)), hint)]
    scores = columns[rank_column]
    ranking = np.argsort(-scores, kind="stable")[: np.isfinite(scores).sum()]
    quantile_rows = [
        [key, *(_format_cell(key, value) for value in np.nanquantile(values, list(QUANTILES.values())))]
        for key, values in columns.items()
        if np.isfinite(values).any()
    ]
    count = limit // 4
    unranked_count = len(names) - len(ranking)
    caption = f"Constant targets have no R², and are not ranked: {unranked_count:,} of them." if unranked_count else ""
    return [
        ReportTable(f"Over the {len(names):,} targets", ["", *QUANTILES], quantile_rows, caption),
        build_table("Best targets", ranking[:count]),
        build_table("Worst targets", ranking[::-1][:count], f"result.json has every target's figures, and {hint}"),
    ]


def _format_cell(column: str, value: float) -> str:
    return format_r_squared(value, 4) if column.endswith("R²") else format_number(value, 4)
