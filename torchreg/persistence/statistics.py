"""The saved form of a fit's intervals, covariance and estimates: sections of model.json, and arrays by name.

Formats only add keys. A key that a run lacks, because it is older or the value is None, takes its field's default.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from torchreg.inference.covariance import Covariance
from torchreg.inference.estimates import Estimates
from torchreg.inference.grouped import GroupedIntervals, GroupStatistics
from torchreg.inference.intervals import Calibration, Intervals
from torchreg.inference.leverage import Leverage
from torchreg.inference.noise import CalibrationResiduals, NoiseModel
from torchreg.model.params import Coefficients
from torchreg.persistence.key_map import JsonObject, KeyMap, make_identity_map, serialize_fields

type Arrays = dict[str, np.ndarray]


class Section(NamedTuple):
    """The fields of one object. Those in `array_keys` are arrays or `Coefficients`, which are saved as NAME.KEY."""

    name: str
    json_keys: KeyMap
    array_keys: KeyMap

    def serialize_arrays(self, source: Any) -> Arrays:
        """Return the arrays of `source`. `Coefficients` become the two arrays NAME.KEY.coef and NAME.KEY.intercept."""
        arrays: Arrays = {}
        for key, value in serialize_fields(source, self.array_keys).items():
            if isinstance(value, Coefficients):
                arrays |= {f"{self.name}.{key}.{field}": array for field, array in value._asdict().items()}
            elif value is not None:
                arrays[f"{self.name}.{key}"] = value
        return arrays

    def parse_fields(self, metadata: JsonObject, arrays: Arrays) -> dict[str, Any]:
        """Return the constructor's keyword arguments, or none if the section is absent."""
        if (saved := metadata.get(self.name)) is None:
            return {}
        fields = {attribute: saved[key] for key, attribute in self.json_keys.items() if key in saved}
        for key, attribute in self.array_keys.items():
            if (name := f"{self.name}.{key}") in arrays:
                fields[attribute] = arrays[name]
            elif f"{name}.coef" in arrays:
                fields[attribute] = Coefficients(arrays[f"{name}.coef"], arrays[f"{name}.intercept"])
        return fields


INTERVALS = Section(
    "intervals",
    {
        "covers_mean": "has_mean_interval",
        "by_formula": "uses_formula",
        "usual_weight": "default_weight",
        "refusal": "unavailable_reason",
        "validation_row_count": "validation_row_count",
    },
    make_identity_map("level_design_effects", "incomplete_row_factors"),
)
RESIDUALS = Section(
    "residuals",
    {"signed": "is_signed", **make_identity_map("has_missing", "has_unseen")},
    {"plain": "unweighted", "scaled": "weighted", "effective_rows": "effective_row_count"},
)
CALIBRATION = Section(
    "calibration", {}, make_identity_map("leverage_factor", "design_effect", "unseen_factors", "min_level_variances")
)
NOISE = Section(
    "noise",
    {},
    make_identity_map(
        "variance", "df", "weight_exponent", "default_weight_factor", "knots", "scales", "is_normal", "argument_coef"
    ),
)
LEVERAGE = Section(
    "leverage",
    make_identity_map("total_weight", "diagonal_rank"),
    make_identity_map(
        "basis", "diagonal", "center", "null", "mean_squared_derivative", "inverse_information", "slope_basis"
    ),
)
COVARIANCE = Section(
    "covariance",
    {"clusters": "cluster_counts", **make_identity_map("kind", "df", "lags", "cluster_category")},
    {
        "middle": "meat",
        "unknown": "unidentified_mask",
        "forced": "unit_leverage_projection",
        **make_identity_map("basis", "null", "sigma2", "level_variance", "coefficient_df", "coefficient_variance"),
    },
)
ESTIMATES = Section(
    "inference",
    {"rows": "row_count", **make_identity_map("rank", "has_constant", "df_model")},
    {
        "spread": "term_variance",
        **make_identity_map("estimate", "mse", "null_mse", "f", "f_df", "log_likelihood", "within_mse"),
    },
)
GROUP_ARRAYS = "unidentified", "row_counts"  # the optional fields of `GroupStatistics`


def serialize_statistics(
    intervals: Intervals, covariance: Covariance | None, estimates: Estimates | None
) -> tuple[JsonObject, Arrays]:
    """Return the sections of model.json, and the arrays of model.safetensors."""
    if isinstance(intervals, GroupedIntervals):
        return _serialize_groups(intervals)
    calibration = intervals.calibration
    sources = [
        (INTERVALS, intervals),
        (RESIDUALS, calibration.noise.residuals if calibration else intervals.residuals),
        (CALIBRATION, calibration),
        (NOISE, calibration and calibration.noise),
        (LEVERAGE, calibration and calibration.leverage),
        (COVARIANCE, covariance),
        (ESTIMATES, estimates),
    ]
    metadata: JsonObject = {}
    arrays: Arrays = {}
    for section, source in sources:
        metadata[section.name] = serialize_fields(source, section.json_keys) if source else None
        arrays |= section.serialize_arrays(source) if source else {}
    if calibration and covariance and all(map(np.array_equal, calibration.leverage.basis, covariance.basis)):
        del arrays["leverage.basis.coef"], arrays["leverage.basis.intercept"]
    return metadata, arrays


def parse_statistics(metadata: JsonObject, arrays: Arrays) -> tuple[Intervals, Covariance | None, Estimates | None]:
    """The inverse of `serialize_statistics`."""
    if metadata.get("target_groups"):
        return _parse_groups(metadata["target_groups"], arrays), None, None
    residuals = covariance = estimates = None
    if fields := RESIDUALS.parse_fields(metadata, arrays):
        residuals = CalibrationResiduals(weighted=fields.pop("weighted", None), **fields)
    if fields := COVARIANCE.parse_fields(metadata, arrays):
        fields["df"] = np.array(fields["df"], ndmin=1)
        fields |= {name: tuple(fields[name] or ()) for name in ("cluster_counts", "lags")}
        covariance = Covariance(**fields)
    if covariance and (fields := ESTIMATES.parse_fields(metadata, arrays)):
        estimates = Estimates(**fields, covariance=covariance)
    intervals: dict = INTERVALS.parse_fields(metadata, arrays) | {"residuals": residuals}
    if fields := CALIBRATION.parse_fields(metadata, arrays):
        noise = NoiseModel(**NOISE.parse_fields(metadata, arrays), residuals=intervals.pop("residuals"))
        leverage_fields: dict = {"basis": covariance and covariance.basis} | LEVERAGE.parse_fields(metadata, arrays)
        intervals["calibration_source"] = Calibration(noise, Leverage(**leverage_fields), **fields)
    return Intervals(**intervals), covariance, estimates


def _serialize_groups(intervals: GroupedIntervals) -> tuple[JsonObject, Arrays]:
    """Save each group as a fit of its own, with the prefix "target_groups.INDEX." on the names of its arrays."""
    records = []
    arrays: Arrays = {}
    for index, group in enumerate(intervals.groups):
        record, group_arrays = serialize_statistics(group.intervals, group.covariance, group.estimates)
        records.append({"targets": group.targets.tolist(), "notes": group.warnings, **record})
        group_arrays |= {name: array for name in GROUP_ARRAYS if (array := getattr(group, name)) is not None}
        arrays |= {f"target_groups.{index}.{name}": array for name, array in group_arrays.items()}
    return {"target_groups": records}, arrays


def _parse_groups(records: list[JsonObject], arrays: Arrays) -> GroupedIntervals:
    arrays_by_group: dict[int, Arrays] = defaultdict(dict)
    for name, array in arrays.items():
        if name.startswith("target_groups."):
            _, index_text, key = name.split(".", 2)
            arrays_by_group[int(index_text)][key] = array
    groups = []
    for index, record in enumerate(records):
        intervals, _, estimates = parse_statistics(record, arrays_by_group[index])
        unidentified, row_counts = map(arrays_by_group[index].get, GROUP_ARRAYS)
        targets = np.array(record["targets"])
        groups.append(GroupStatistics(targets, intervals, estimates, unidentified, record["notes"], row_counts))
    return GroupedIntervals(groups=groups)
