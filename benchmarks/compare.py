"""Time torchreg and its fastest peers on the same inputs: `python -m benchmarks.compare [TASK ...]`.

A ratio is the peer's time over torchreg's. Least-squares answers on arrays are compared with the normal equations, and
all others with the first implementation. Exits with an error if an implementation fails or the answers differ.
"""

import argparse
import json
import subprocess
import sys
import tempfile

from benchmarks import environment
from benchmarks.inputs import FLIGHTS
from benchmarks.measure import format_duration, format_ratio, print_header, print_row, run_command
from benchmarks.metrics import compare_metrics, exit_on_failures
from benchmarks.tasks import TASKS


def run_task(name, implementations, scale, failures):
    """Print a row for each implementation, append to `failures`, and return the seconds by implementation name."""
    task, seconds = TASKS[name], {}
    if name == "flights" and not FLIGHTS.exists():
        _print_unfinished_row(task.title, "", "Skipped: TORCHREG_REFERENCE_DATA has no wild/flights.csv.gz")
        return seconds
    with tempfile.TemporaryDirectory() as directory:
        reference, _ = _run_worker(sys.executable, name, directory, scale)
        for implementation in implementations:
            is_torchreg = implementation.name == "torchreg"
            title = task.title if is_torchreg else ""
            if missing := environment.find_missing_requirements(implementation):
                _print_unfinished_row(title, implementation.name, f"Skipped: needs {' and '.join(missing)}")
                continue
            try:
                measurement, peak_gb = _run_worker(
                    environment.get_interpreter(implementation), name, directory, scale, implementation.name
                )
            except subprocess.CalledProcessError:
                _print_unfinished_row(title, implementation.name, "**FAILED**")
                failures.append(f"{name}, {implementation.name}")
                continue
            seconds[implementation.name] = measurement["seconds"]
            answer, agrees = compare_metrics(
                measurement["metrics"], reference, implementation.tolerance or task.tolerance
            )
            if not agrees:
                failures.append(f"{name}, {implementation.name}")
            if reference is None:
                reference = measurement["metrics"]
            relative = (
                ""
                if is_torchreg or "torchreg" not in seconds
                else format_ratio(measurement["seconds"] / seconds["torchreg"])
            )
            print_row(
                title,
                implementation.name,
                format_duration(measurement["seconds"]),
                relative,
                answer,
                f"{peak_gb:.2f} GB",
                implementation.note,
            )
    return seconds


def print_summary(seconds_by_task):
    print()
    print_header("Task", "torchreg", "Fastest peer", "Its time", "Ratio")
    for name, seconds in seconds_by_task.items():
        peer_names = [implementation for implementation in seconds if not implementation.startswith("torchreg")]
        if peer_names and "torchreg" in seconds:
            fastest = min(peer_names, key=seconds.get)
            torchreg_seconds = seconds["torchreg"]
            peer_seconds = seconds[fastest]
            print_row(
                TASKS[name].title,
                format_duration(torchreg_seconds),
                fastest,
                format_duration(peer_seconds),
                format_ratio(peer_seconds / torchreg_seconds),
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}; all unless given")
    parser.add_argument("--no-peers", action="store_true", help="run only torchreg")
    parser.add_argument("--himalaya", action="store_true", help="run himalaya too, which takes minutes")
    parser.add_argument("--scale", type=float, default=1, help="shrink the inputs, as far as 0.01, for a trial run")
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"There is no task {unknown.pop()!r}. Choose from {', '.join(TASKS)}.")

    def is_selected(implementation):
        return (
            implementation.name.startswith("torchreg")
            if arguments.no_peers
            else arguments.himalaya or implementation.name != "himalaya"
        )

    print(environment.describe_environment(), end="\n\n")
    if arguments.scale != 1:
        print(f"**A trial run: the inputs are {arguments.scale:g} times their stated size.**\n")
    print_header("Task", "Implementation", "Time", "Ratio", "Answer", "Peak memory", "Method")
    failures = []
    seconds = {
        name: run_task(name, filter(is_selected, TASKS[name].implementations), arguments.scale, failures)
        for name in arguments.tasks or TASKS
    }
    if not arguments.no_peers:
        print_summary(seconds)
    exit_on_failures(failures)


def _run_worker(python, *arguments):
    command_result = run_command(python, "-m", "benchmarks.worker", *arguments)
    return json.loads(command_result.output.splitlines()[-1]), command_result.peak_gb


def _print_unfinished_row(title, implementation, reason):
    print_row(title, implementation, "", "", reason, "", "")


if __name__ == "__main__":
    main()
