"""Write one prediction for each row of DATA, in order, from a saved run."""

import sys
from pathlib import Path

from torchreg.cli.exit_status import run_command
from torchreg.cli.flags import OptionParser
from torchreg.cli.process import run_process
from torchreg.config.options import READER_OPTIONS, Options
from torchreg.report.text import format_notes


def predict(arguments: list[str] | None) -> None:
    """Run the command with the command-line `arguments`, or with `sys.argv[1:]` if None."""
    parser = OptionParser("torchreg predict", __doc__, "%(prog)s RUN DATA [options]")
    parser.add_argument("run", metavar="RUN", type=Path, help="a run directory, such as logs/houses/version_0")
    parser.add_argument("data", metavar="DATA", help="a file, directory or glob")
    parser.add_argument("--output", metavar="FILE", type=Path, help="a .csv or .parquet file; CSV on stdout if omitted")
    parser.add_argument("--interval", metavar="LEVEL", help="add lower and upper bounds at this level, such as 0.95")
    parser.add_argument("--interval-kind", metavar="{prediction,mean}", help="bound a new observation, or the mean")
    parser.add_argument("--original-scale", action="store_true", help="invert the transform of a formula's left side")
    parser.add_argument("--keep", metavar="COLUMN", nargs="+", action="extend", help="columns to copy unchanged")
    parser.add_options([*READER_OPTIONS, "na_values", "accelerator", "quiet"])
    values = parser.parse_options(arguments)
    run, output, level, kind = (values.pop(key, None) for key in ("run", "output", "interval", "interval_kind"))
    original_scale = bool(values.pop("original_scale", False))
    keep = list(dict.fromkeys(values.pop("keep", ())))
    options = Options.parse(values)

    # Imported here, so that --help and option errors do not wait for torch.
    from torchreg.io.output import validate_output_path, write_predictions
    from torchreg.persistence.model_file import load_fit
    from torchreg.results.prediction_stream import PredictionStream
    from torchreg.runtime.devices import choose_device, convert_gpu_memory_errors

    output = None if output in (None, Path("/dev/stdout")) else output.expanduser()
    if output:
        validate_output_path(output, values["data"])
    predictor = load_fit(run.expanduser()).predictor
    interval = predictor.parse_interval(level, kind)
    targets = predictor.schema.target_names
    if original_scale and predictor.schema.target_expressions:
        targets = [expression.columns[0] for expression in predictor.schema.target_expressions]
    names = _name_output_columns(targets, ("lower", "upper") if interval else ())
    stream = PredictionStream(predictor, options.data, options, interval, keep, original_scale)
    with convert_gpu_memory_errors():
        # Reading the file costs more than predicting, so `auto` stays on the CPU.
        predictor.model.to(choose_device(options.accelerator))
        write_predictions(((batch, columns.flatten(1)) for batch, columns in stream), keep, names, output)
    if not options.quiet:
        sys.stderr.write(format_notes(stream.warnings))


def _name_output_columns(targets: list[str], bounds: tuple[str, ...]) -> list[str]:
    """Return each target's prediction column, followed by a column for each of `bounds`: ("lower", "upper") or ()."""
    if len(targets) == 1:
        return ["prediction", *bounds]
    return [name for target in targets for name in (target, *(f"{target}_{bound}" for bound in bounds))]


def main(arguments: list[str] | None = None) -> int:
    """Run `predict`, and return the exit status."""
    return run_command(lambda: predict(arguments))


if __name__ == "__main__":
    run_process(main)
