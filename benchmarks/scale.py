"""Time and peak memory of the command on large files: `python -m benchmarks.scale [GB ...]`.

It needs up to twice the largest size free in the temporary directory. CPU time adds up all threads. Waiting is the
time that a core was idle in iowait, which Linux counts for the whole machine, averaged over the cores.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.measure import format_duration, print_header, print_row, run_command
from benchmarks.torchreg_calls import run_train_command

COLUMN_COUNT = 100
BYTES_PER_CELL = {"npy": 8, "parquet": 8, "csv": 8.5}
LINEAR_GROWTH_MARGIN = 1.1  # ten times the rows in at most eleven times the time


def get_iowait_seconds():
    return getattr(psutil.cpu_times(), "iowait", 0) / psutil.cpu_count()


def describe_growth(command_result, row_count, smaller, smaller_row_count):
    time_ratio, cpu_ratio = command_result.seconds / smaller.seconds, command_result.cpu_seconds / smaller.cpu_seconds
    row_ratio = row_count / smaller_row_count
    verdict = "linear" if time_ratio <= LINEAR_GROWTH_MARGIN * row_ratio else "**more than linear**"
    return f"{row_ratio:.3g}x the rows in {time_ratio:.1f}x the time ({cpu_ratio:.1f}x the CPU): {verdict}"


def measure_format(suffix, sizes, solvers):
    previous = {}
    for size in sorted(sizes):
        row_count = int(size * 1e9 / BYTES_PER_CELL[suffix] / (COLUMN_COUNT + 1))
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, f"table.{suffix}")
            run_command(sys.executable, "-m", "benchmarks.inputs", path, row_count, COLUMN_COUNT)
            os.sync()  # or the run would wait for the file to be written
            for solver in solvers:
                before = get_iowait_seconds()
                command_result = run_train_command(path, "--target", f"x{COLUMN_COUNT}", "--solver", solver)
                times = map(
                    format_duration, (command_result.seconds, command_result.cpu_seconds, get_iowait_seconds() - before)
                )
                sgd = json.loads(command_result.output)["solutions"].get("sgd")
                print_row(
                    f"{size:g} GB .{suffix}",
                    f"{row_count:,}",
                    solver,
                    *times,
                    f"{command_result.disk_gb:.1f} GB",
                    f"{command_result.peak_gb:.2f} GB",
                    f"{sgd['gap']:.0e}" if sgd else "",
                    describe_growth(command_result, row_count, *previous[solver]) if solver in previous else "",
                )
                previous[solver] = command_result, row_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=float, default=[1, 10], metavar="GB")
    parser.add_argument("--formats", nargs="+", choices=BYTES_PER_CELL, default=list(BYTES_PER_CELL))
    parser.add_argument("--solvers", nargs="+", choices=("exact", "sgd", "both"), default=["exact", "both"])
    arguments = parser.parse_args()
    print_header(
        "File",
        "Rows",
        "Solver",
        "Time",
        "CPU",
        "Waiting for the disk",
        "Disk traffic",
        "Peak memory",
        "SGD's gap",
        "Growth",
    )
    for suffix in arguments.formats:
        measure_format(suffix, arguments.sizes, arguments.solvers)


if __name__ == "__main__":
    main()
