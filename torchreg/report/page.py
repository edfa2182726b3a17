"""The report as one self-contained HTML file, and the table of influential rows that only this page shows."""

import base64

import numpy as np
from jinja2 import Environment, PackageLoader

from torchreg.errors import format_count
from torchreg.inference.influence import Influence, InfluentialRow
from torchreg.io.schema import Schema
from torchreg.report.coefficients import describe_inference_fit
from torchreg.report.headline import describe_fit, format_equation
from torchreg.report.tables import build_fit_tables, build_selection_tables
from torchreg.report.text import NO_BREAK_SPACE, ReportTable, format_label, format_number
from torchreg.results.comparison import has_matching_inference
from torchreg.results.fit_result import FitResult
from torchreg.results.plot_data import rank_inputs

MAX_NOTEBOOK_ROWS = 20
MAX_TERM_ROWS = 500
MAX_TARGET_ROWS = 60
MAX_INPUT_COLUMNS = 4  # in the table of influential rows
MAX_LEVEL_LENGTH = 24


def render_page(
    fit: FitResult, figures: dict[str, bytes], influence: Influence | None = None, is_fragment: bool = False
) -> str:
    """`figures` are PNG images by title. `is_fragment` gives shorter tables and no <html> element, for a notebook."""
    limit = MAX_NOTEBOOK_ROWS if is_fragment else MAX_TARGET_ROWS if fit.is_multi_target else MAX_TERM_ROWS
    influence_tables = [_build_influence_table(fit, influence)] if influence and influence.rows else []
    template = Environment(loader=PackageLoader("torchreg.report", ""), autoescape=True).get_template("page.html")
    return template.render(
        is_fragment=is_fragment,
        no_break_space=NO_BREAK_SPACE,
        target=format_label(fit.target_label),
        formula=fit.formula,
        notes=fit.warnings,
        equation=format_equation(fit),
        description=describe_fit(fit),
        fit_tables=build_fit_tables(fit, limit, with_vif=True),
        figures={title: base64.b64encode(png).decode() for title, png in figures.items()},
        diagnostic_tables=influence_tables + build_selection_tables(fit, limit),
    )


def _build_influence_table(fit: FitResult, influence: Influence) -> ReportTable:
    rows = influence.rows
    scope = f"all {format_count(fit.row_counts.train, 'training row')}"
    if influence.searched_row_count < fit.row_counts.train:
        sample = f"a sample of {influence.searched_row_count:,} of the {fit.row_counts.train:,} training rows"
        scope = f"{sample}, so others may matter more"
    caption = [f"Among {scope}."]
    columns = {}
    if row_numbers := [f"{row.row_index + 1:,}" for row in rows if row.row_index is not None]:
        columns["row"] = row_numbers
        dropped = " or the dropped rows" if fit.row_counts.dropped else ""
        caption.append(f"Rows count from 1, without the header{dropped}.")
    columns["actual"] = [format_number(row.actual) for row in rows]
    columns["predicted"] = [format_number(row.predicted) for row in rows]
    if influence.is_cooks_distance:
        columns["leverage"] = [format_number(row.leverage, 3) for row in rows]
        columns["Cook's distance"] = [format_number(row.score, 3) for row in rows]
        caption.append("Cook's distance says how far the fit would move without the row; near 1 is far.")
        if fit.inference and not has_matching_inference(fit):
            caption.append(f"It is that of {describe_inference_fit(fit, fit.inference.statistics.rows)}.")
    inputs = [] if fit.schema.is_sparse else rank_inputs(fit)[:MAX_INPUT_COLUMNS]
    cells = [
        [*statistics, *(_format_input(row, name, fit.schema) for name in inputs)]
        for row, *statistics in zip(rows, *columns.values(), strict=True)
    ]
    title = "Most influential rows" if influence.is_cooks_distance else "Largest residuals"
    return ReportTable(title, [*columns, *map(format_label, inputs)], cells, " ".join(caption))


def _format_input(row: InfluentialRow, name: str, schema: Schema) -> str:
    if name in schema.levels:
        return format_label(schema.levels[name][row.codes[list(schema.levels).index(name)]], MAX_LEVEL_LENGTH)
    value = row.x[schema.numeric_names.index(name)]
    if name in schema.date_formats and np.isfinite(value):
        return str(np.datetime_as_string(np.datetime64(round(value * 86_400), "s"), unit="auto"))
    return format_number(value)
