"""Save and load a fit: model.json, model.safetensors and result.json.

Loading reads no pickle, so it executes no code.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from torchreg import __version__
from torchreg.errors import InputError
from torchreg.io.schema import Schema
from torchreg.model.imputation import Imputer
from torchreg.model.linear import LinearModel
from torchreg.persistence import files, format_1
from torchreg.persistence.key_map import JsonObject
from torchreg.persistence.result_json import format_result_json, parse_result, serialize_result, to_json_value
from torchreg.persistence.statistics import parse_statistics, serialize_statistics
from torchreg.results.fit_result import FitResult
from torchreg.results.predictor import Predictor
from torchreg.runtime.atomic_write import write_atomically


def save_fit(directory: Path, fit: FitResult) -> None:
    predictor = fit.predictor
    metadata, arrays = serialize_statistics(predictor.intervals, predictor.covariance, fit.estimates)
    metadata = {
        "format": files.FORMAT_VERSION,
        "torchreg": __version__,
        "schema": fit.schema.to_dict(),
        "model": fit.model.to_config(),
        **metadata,
    }
    modules = {"model": fit.model} | ({} if predictor.imputer_source is None else {"imputer": predictor.imputer})
    for prefix, module in modules.items():
        arrays |= {f"{prefix}.{name}": tensor.numpy(force=True) for name, tensor in module.state_dict().items()}
    tensors = {name: torch.tensor(np.ascontiguousarray(array)) for name, array in arrays.items()}
    weights = safetensors.torch.save(tensors)
    metadata["weights_crc32"] = zlib.crc32(weights)
    write_atomically(directory / files.WEIGHTS_FILE, weights)
    write_atomically(directory / files.RESULT_FILE, format_result_json(serialize_result(fit)) + "\n")
    # Written last, because it marks the run as finished.
    write_atomically(directory / files.MODEL_FILE, json.dumps(to_json_value(metadata)) + "\n")


def load_fit(directory: Path) -> FitResult:
    """Load a run of any format. Raises InputError if it is missing, unfinished or damaged."""
    if not (directory / files.MODEL_FILE).is_file():
        hint = "Name a run directory, such as logs/NAME/version_0."
        if (directory / files.OPTIONS_FILE).is_file():
            hint = "Its training did not finish. Continue it with --resume."
        raise InputError(f"{directory} holds no saved model. {hint}")
    with files.translate_read_errors(directory):
        metadata = json.loads((directory / files.MODEL_FILE).read_bytes())
        weights = (directory / files.WEIGHTS_FILE).read_bytes()
        files.validate_format_version(metadata["format"], directory)
        if zlib.crc32(weights) != metadata["weights_crc32"]:
            raise ValueError(f"{files.WEIGHTS_FILE} fails its checksum")
        tensors = safetensors.torch.load(weights)
        record = json.loads((directory / files.RESULT_FILE).read_bytes())
        if metadata["format"] == 1:
            record = format_1.migrate_result(record)
            metadata, tensors = format_1.migrate_model(metadata, tensors)

        schema = Schema.from_dict(metadata["schema"])
        model = _load_model(metadata["model"], tensors, schema)
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        intervals, covariance, estimates = parse_statistics(metadata, arrays)
        predictor = Predictor(schema, model, intervals, covariance)
        if imputer_state := _select_tensors(tensors, "imputer."):
            predictor.imputer_source = Imputer()
            predictor.imputer_source.load_state_dict(imputer_state)
        return parse_result(record, predictor, estimates)


def _load_model(config: JsonObject, tensors: dict[str, Tensor], schema: Schema) -> LinearModel:
    model = LinearModel.from_config(config)
    level_counts = [len(levels) for levels in schema.levels.values()]
    has_matching_levels = all(
        level_counts[group.category_index] == group.term_count for group, _ in model.terms.categories
    )
    if model.terms.input_count != len(schema.numeric_names) or not has_matching_levels:
        raise ValueError("its columns do not match its weights")
    model.load_state_dict(_select_tensors(tensors, "model."))
    return model


def _select_tensors(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, by the rest of their names."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
