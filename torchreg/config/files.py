"""Read options from a YAML file, or from the run that is being resumed."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torchreg.config.options import IN_MEMORY_PLACEHOLDER, Options
from torchreg.config.validation import format_flag
from torchreg.errors import InputError

OPTIONS_FILE = "options.yaml"  # in a run directory
CHECKSUMS_FILE = "checksums.json"  # in a run directory, unless the run is a legacy run
MUTABLE_ON_RESUME = ("resume", "data", "log_dir", "epochs", "accelerator", "report", "json", "quiet")
DATA_STEM_PLACEHOLDER = "{data}"  # in `name`. It is saved unexpanded, so that the name follows another data file


def read_config(path: Path) -> dict[str, Any]:
    """Return the unparsed option values in the YAML file `path`, keyed by field name."""
    import yaml

    try:
        values = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}. Check the path.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold lines of 'option: value', such as 'l1: 0.1'.")
    values = {str(key).replace("-", "_"): value for key, value in values.items()}
    is_saved_by_run = {"num_nodes", "rule", "covariance"} <= values.keys()
    if is_saved_by_run and "refit" not in values:
        values = _migrate_format_1(values)
    if is_saved_by_run and "time" not in values:  # formats 1 and 2 kept the row order, and had other random folds
        values["time"] = "none"
        if values.get("split") == "random":
            values["split"] = "permuted"
    return values


def _migrate_format_1(values: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had no refit. It saved `rule` and `covariance` even where they have no effect, which is now an error."""
    values = values | {"refit": False}
    options = Options.parse(values | {"rule": None, "covariance": None})
    return values | {key: None for key in ("rule", "covariance") if options.find_unmet_requirement(key)}


def resolve_options(values: dict[str, Any], default_log_dir: str | None = None) -> Options:
    """Parse `values` over those of its `config` file. With `resume`, only `MUTABLE_ON_RESUME` may change.

    `name` defaults to the data's stem and the config's. A run's own options file adds no stem.
    """
    values = dict(values)
    if (config := values.pop("config", None)) is not None:
        values = read_config(Path(config).expanduser()) | values
    if default_log_dir and not values.get("log_dir"):
        values["log_dir"] = default_log_dir
    if values.get("resume") is None:
        if config and values.get("log_dir") and values.get("name") is None and Path(config).name != OPTIONS_FILE:
            values["name"] = f"{DATA_STEM_PLACEHOLDER}-{Path(config).stem}"
        return Options.parse(values)
    path = Path(values["resume"], OPTIONS_FILE).expanduser()
    if not path.is_file():
        raise InputError(f"{values['resume']} is not a run directory. Name one such as logs/NAME/version_0.")
    saved_values = read_config(path)
    overrides = {key: value for key, value in values.items() if value is not None}
    saved_options = Options.parse(saved_values)
    if (saved_options.split, overrides.get("split")) == ("permuted", "random"):  # the command of a migrated run
        del overrides["split"]
    options = Options.parse(saved_values | overrides)
    absolute_options = with_absolute_paths(options)
    for key in overrides:
        if key not in MUTABLE_ON_RESUME and getattr(absolute_options, key) != getattr(saved_options, key):
            raise InputError(f"{format_flag(key)} cannot change on --resume. Omit it, or start a new run.")
    return options


def is_legacy_run(run_directory: str | Path | None) -> bool:
    """Whether `run_directory` holds a run without `CHECKSUMS_FILE`, which all runs of release 0.2.0 or earlier lack."""
    return run_directory is not None and not Path(run_directory, CHECKSUMS_FILE).expanduser().exists()


def with_absolute_paths(options: Options) -> Options:
    """Make the input paths absolute, so that saved options work from any directory."""
    paths: dict[str, Any] = {}
    for key in ("data", "validation", "target", "weight"):
        value = getattr(options, key)
        if not isinstance(value, str) or value == IN_MEMORY_PLACEHOLDER:
            continue
        if key in ("data", "validation") or (value.endswith(".npy") and Path(value).exists()):
            paths[key] = str(Path(value).expanduser().absolute())
    return replace(options, **paths)
