"""Fit a regression by SGD and by an exact solver, and compare the two solutions."""

import glob
import sys
from pathlib import Path
from typing import Any

from torchreg.cli.exit_status import run_command
from torchreg.cli.flags import OptionParser
from torchreg.cli.process import run_process
from torchreg.config.files import resolve_options
from torchreg.config.validation import format_flag
from torchreg.errors import InputError
from torchreg.runtime.atomic_write import write_stdout


def train(arguments: list[str] | None) -> None:
    """Run the command with the command-line `arguments`, or with `sys.argv[1:]` if None."""
    parser = OptionParser("torchreg train", __doc__, "%(prog)s [DATA --target COLUMN] [options]")
    parser.add_argument("--config", metavar="FILE", type=Path, help="a YAML file of options; flags override it")
    parser.add_options()
    values = parser.parse_options(arguments)
    _validate_data_not_in_list(values)
    options = resolve_options(values, default_log_dir="logs")

    # Imported here, so that --help and option errors do not wait for torch.
    from torchreg.api import run_job
    from torchreg.io.inputs import Inputs
    from torchreg.persistence.result_json import format_result_json
    from torchreg.pipeline.steps import Job
    from torchreg.runtime.launcher import is_rank_zero_process

    result = run_job(Job(Inputs(), options))
    if is_rank_zero_process():
        summary = format_result_json(result.to_dict()) if options.json else str(result)
        write_stdout(f"{summary}\n", "the summary", sys.stdout.encoding)


def _validate_data_not_in_list(values: dict[str, Any]) -> None:
    """A list flag consumes all following arguments. If it consumed DATA, the run would use the demo data."""
    for key, items in values.items():
        if "data" not in values and isinstance(items, list) and len(items) > 1 and glob.glob(items[-1]):  # noqa: PTH207
            raise InputError(f"{format_flag(key)} took {items[-1]!r} as part of its list. Put the data first.")


def main(arguments: list[str] | None = None) -> int:
    """Run `train`, and return the exit status."""
    return run_command(lambda: train(arguments))


if __name__ == "__main__":
    run_process(main)
