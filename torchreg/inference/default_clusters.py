"""Choose the absorbed category that defines the clusters if none are named.

Clusters by unit allow any autocorrelation within a unit, and clusters by period do not. So a category of periods ranks
last, wherever the formula lists it. The choice does not depend on the targets.
"""

import math
import re

from torchreg.io.schema import MISSING_LEVEL, Schema
from torchreg.model.terms import Indicators
from torchreg.objective.objective import Objective

MIN_CLUSTERS = 20
MIN_PANEL_CLUSTERS = 6  # applies to units that are observed over time, whose rows are rarely independent
MIN_SERIES_CLUSTERS = 3

_PERIOD_WORDS = "t|time|date|period|wave|round|f?year|yr|season|quarter|qtr|month|ym|week|weekday|day|hour"
_PERIOD_NAME = re.compile(rf"(.*[_. ])?({_PERIOD_WORDS})(_?(id|index|num|number))?", re.IGNORECASE)
_PERIOD_LEVEL = re.compile(r"(19|20)\d\d(\D.*|(0[1-9]|1[0-2])([0-3]\d)?)?")  # 2019, 2019-03-01, 2019Q1 or 201903


def find_cluster_category(objective: Objective, schema: Schema, is_in_time: bool) -> Indicators | None:
    """Return None if no absorbed category has enough levels."""
    absorbed = [(group, term_slice) for group, term_slice in objective.terms.categories if group.is_absorbed]
    if not absorbed:
        return None
    timeline = objective.rows.store.timeline
    is_period = [_holds_periods(schema, name, timeline.name if timeline else None) for name in schema.levels]
    has_trend = any(re.fullmatch(_PERIOD_WORDS, name, re.IGNORECASE) for name in schema.numeric_names)
    is_panel = is_in_time or has_trend or any(is_period)
    level_counts = {group: int(objective.moments.x_mean[part].count_nonzero()) for group, part in absorbed}
    units = {group: count for group, count in level_counts.items() if not is_period[group.category_index]}
    periods = {group: count for group, count in level_counts.items() if group not in units}
    # Without a time order, nothing else covers the autocorrelation in a few series of at most one row per period.
    min_series_count = math.inf if is_in_time else objective.rows.row_count / max(periods.values(), default=1)
    candidates = [
        *(group for group, count in units.items() if count >= MIN_CLUSTERS),
        *(group for group, count in units.items() if count >= MIN_PANEL_CLUSTERS and is_panel),
        *(group for group, count in units.items() if count >= max(MIN_SERIES_CLUSTERS, min_series_count)),
        *(group for group, count in periods.items() if count >= MIN_CLUSTERS),
    ]
    return candidates[0] if candidates else None


def find_panel_unit(objective: Objective, schema: Schema) -> str | None:
    """Return the name of a category that has at most one row per level and period, if another one holds the periods."""
    counts = {name: len(levels) for name, levels in schema.levels.items() if len(levels) >= MIN_PANEL_CLUSTERS}
    periods = {name: count for name, count in counts.items() if _holds_periods(schema, name, None)}
    min_count = objective.rows.row_count / max(periods.values(), default=1)
    return next((name for name, count in counts.items() if name not in periods and count >= min_count), None)


def _holds_periods(schema: Schema, category: str, time_name: str | None) -> bool:
    """Whether a column of `category` is the time column or is named like one, or its levels are years or dates."""
    return any(
        column == time_name or column in schema.date_formats or _PERIOD_NAME.fullmatch(column)
        for column in schema.crossed_columns.get(category, [category])
    ) or all(_PERIOD_LEVEL.fullmatch(level) for level in schema.levels[category] if level != MISSING_LEVEL)
