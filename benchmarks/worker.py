"""One step of a task, in a separate process, so that no implementation inherits another's threads or memory.

`python -m benchmarks.worker TASK DIRECTORY SCALE` writes the inputs and prints the reference metrics as JSON. With an
implementation's name as a fourth argument, it prints that implementation's seconds and metrics instead.
"""

import json
import logging
import signal
import sys
import warnings
from pathlib import Path

import numpy as np

from benchmarks import inputs
from benchmarks.measure import SLOW_SECONDS, run_command, time_call_once_if_slow
from benchmarks.tasks import TASKS

WARM_UP_SCALE = 0.01
REPEAT_SECONDS = 2.5  # for the repeats of one implementation, at full size
TIMEOUT_SECONDS = 150  # himalaya is exempt


def write_inputs(task, directory, scale):
    for name, input_scale in (("warm-up", min(scale, WARM_UP_SCALE)), ("input", scale)):
        (directory / name).mkdir()
        inputs.save_arrays(task.make_input(input_scale, directory / name), directory / name)
    if task.reference is None:
        return None
    data = inputs.load_arrays(directory / "input")
    return task.compute_metrics(data, task.reference(data))


def time_implementation(task, directory, scale, name):
    max_seconds = REPEAT_SECONDS * min(scale, 1)
    implementation = next(implementation for implementation in task.implementations if implementation.name == name)
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"{name} was not done in {TIMEOUT_SECONDS} s."))
    signal.alarm(0 if name == "himalaya" else TIMEOUT_SECONDS)
    if isinstance(implementation.prepare, str):
        seconds, answer = _time_in_r(implementation.prepare, directory, max_seconds)
        data = inputs.load_arrays(directory / "input")
    else:
        implementation.prepare(inputs.load_arrays(directory / "warm-up"))()
        data = inputs.load_arrays(directory / "input")
        seconds, answer = time_call_once_if_slow(implementation.prepare(data), max_seconds)
    return {"seconds": seconds, "metrics": task.compute_metrics(data, answer)}


def _time_in_r(implementation, directory, max_seconds):
    script = Path(__file__).with_name("peers.R")
    command_result = run_command(
        "Rscript", script, implementation, directory / "input", directory / "warm-up", max_seconds, SLOW_SECONDS
    )
    seconds, coef, second_part = (np.array(line.split(), float) for line in command_result.output.splitlines())
    is_path = 1 < len(second_part) < len(coef)
    return seconds.item(), (coef.reshape(len(second_part), -1) if is_path else coef, second_part)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    task, directory, scale, implementation = TASKS[sys.argv[1]], Path(sys.argv[2]), float(sys.argv[3]), sys.argv[4:]
    output = (
        time_implementation(task, directory, scale, *implementation)
        if implementation
        else write_inputs(task, directory, scale)
    )
    print(json.dumps(output, default=lambda values: values.tolist()))
