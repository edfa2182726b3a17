"""Time each GPU case on one CUDA GPU, and CPU tasks on two cores and on all: `python -m benchmarks.gpu [CASE ...]`.

Each measurement has its own process and timeout, so that a crash or a hang loses no other. Host profiles follow the
tables. Exits with an error if a measurement fails or an answer is wrong.
"""

import argparse
import cProfile
import importlib.util
import io
import multiprocessing
import os
import pstats
import sys
import tempfile
import time
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

import torchreg.api  # the forked processes inherit these imports
import torchreg.training.sgd_solver  # noqa: F401
from benchmarks import inputs
from benchmarks.gpu_cases import GPU, GRID, LARGE_CASES, MODELED_CASES, WARM_UP_SCALE
from benchmarks.measure import format_duration, format_ratio, print_header, print_row, time_call
from benchmarks.tasks import TASKS

CASES = LARGE_CASES | MODELED_CASES
CPU_TASKS = ("least-squares", "sgd", "lasso-cv", "targets", "panel-firms", "median")
FULL_SIZE_BYTES = 40e9  # of free GPU memory, for the data and the implementations' copies of it
REPEAT_SECONDS = 1
PROFILE_LINE_COUNT = 12


class Runner:
    """Runs measurements in forked processes, within a timeout for each and a deadline for all."""

    def __init__(self, timeout, total_seconds):
        self._timeout = timeout
        self._deadline = time.monotonic() + total_seconds
        self.failures = []

    def run_measurement(self, name, function, *arguments, timeout_factor=1):
        """Return `function(*arguments)`, or record the failure and return None."""
        context = multiprocessing.get_context("fork")  # this process never starts CUDA or a thread pool
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=lambda: sender.send(function(*arguments)))
        timeout = min(timeout_factor * self._timeout, self._deadline - time.monotonic())
        process.start()
        sender.close()
        try:
            if receiver.poll(max(0, timeout)):
                return receiver.recv()
            self.failures.append(f"{name} timed out")
        except EOFError:
            self.failures.append(f"{name} failed")
        finally:
            process.kill()
            process.join()
        return None


def describe_gpu():
    return torch.cuda.get_device_name(GPU), torch.cuda.mem_get_info(GPU)[0]


def time_gpu_call(call, **timing_options):
    def call_and_synchronize():
        result = call()
        torch.cuda.synchronize()
        return result

    torch.cuda.synchronize()
    return time_call(call_and_synchronize, max_seconds=REPEAT_SECONDS, **timing_options)


def measure_case(case, scale):
    """Return the median seconds, the violation of the optimality conditions, and the host's profile."""
    arguments = case.make_input(scale)
    seconds, result = time_gpu_call(lambda: case.fit(*arguments))
    profiler = cProfile.Profile()
    profiler.runcall(case.fit, *arguments)
    statistics = pstats.Stats(profiler, stream=(profile := io.StringIO())).strip_dirs()
    for order in ("tottime", "cumtime"):
        statistics.sort_stats(order).print_stats(PROFILE_LINE_COUNT if order == "tottime" else 3 * PROFILE_LINE_COUNT)
    arguments = [argument.to(GPU) if isinstance(argument, torch.Tensor) else argument for argument in arguments]
    return seconds, case.compute_violation(result, *arguments), profile.getvalue()


def measure_himalaya(case, scale):
    """Return himalaya's seconds on the input of `case`, and the relative distance of its coefficients from ours."""
    from himalaya.backend import set_backend
    from himalaya.ridge import RidgeCV

    def fit_ridges(x, y):
        penalties = [l2 * len(x) for l2 in GRID["l2"]]
        batch_sizes = {"n_targets_batch": 2000, "n_alphas_batch": 5, "n_targets_batch_refit": 2000}
        return RidgeCV(penalties, fit_intercept=True, cv=GRID["folds"], solver_params=batch_sizes).fit(x, y).coef_

    set_backend("torch_cuda")
    fit_ridges(*case.make_input(scale * WARM_UP_SCALE**2))
    x, y = case.make_input(scale)
    expected = torch.tensor(case.fit(x, y).coef.T)
    seconds, coef = time_gpu_call(lambda: fit_ridges(x, y), repeats=1, warm_up=False, min_seconds=0)
    return seconds, float((torch.as_tensor(coef).cpu() - expected).norm() / expected.norm())


def measure_cpu_task(task, directory, core_count):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])
    torch.cuda.is_available = lambda: False  # so that the default accelerator is the CPU
    torch.set_num_threads(core_count)
    threadpool_limits(core_count)
    return time_call(task.implementations[0].prepare(inputs.load_arrays(directory)), max_seconds=REPEAT_SECONDS)[0]


def run_gpu_cases(runner, names, scale):
    """Print a row for each case, and return the host profiles by name."""
    print_header("Task", "Time", "Target on an H100", "Violation")
    profiles = {}
    for name in names:
        case = CASES[name]
        if not (measurement := runner.run_measurement(name, measure_case, case, scale)):
            print_row(case.title, f"**{runner.failures[-1]}**", "", "")
            continue
        seconds, violation, profiles[name] = measurement
        target = format_duration(case.target_seconds) if case.target_seconds and scale == 1 else ""
        print_row(case.title, format_duration(seconds), target, f"{violation:.0e}")
        if not violation <= case.max_violation:
            runner.failures.append(f"{name} has a wrong answer")
    return profiles


def run_himalaya(runner, scale):
    case = CASES["large-ridges"]
    if not importlib.util.find_spec("himalaya"):
        print("\nhimalaya is not installed.")
    elif measurement := runner.run_measurement("himalaya", measure_himalaya, case, scale, timeout_factor=3):
        seconds, distance = measurement
        print(f"\n{case.title} with himalaya: {format_duration(seconds)}. Its coefficients differ by {distance:.1%}.")


def run_cpu_tasks(runner, scale):
    core_count = len(os.sched_getaffinity(0))
    print()
    print_header("Task", "2 cores", f"{core_count} cores", "Ratio")
    for name in CPU_TASKS:
        with tempfile.TemporaryDirectory() as directory:
            task, directory = TASKS[name], Path(directory)
            runner.run_measurement(name, _write_input, task, max(scale, WARM_UP_SCALE), directory)
            times = [runner.run_measurement(name, measure_cpu_task, task, directory, n) for n in (2, core_count)]
        if all(times):
            print_row(task.title, *map(format_duration, times), format_ratio(times[0] / times[1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=[*CASES, "himalaya", "cpu"], help="all unless given")
    parser.add_argument("--scale", type=float, help="a fraction of the full size; by default the most that fits")
    parser.add_argument("--timeout", type=float, default=30, help="seconds for each measurement")
    parser.add_argument("--total-seconds", type=float, default=330)
    arguments = parser.parse_args()
    runner = Runner(arguments.timeout, arguments.total_seconds)
    if not (gpu := runner.run_measurement("CUDA", describe_gpu)):
        sys.exit("These benchmarks need a CUDA GPU.")
    gpu_name, free_bytes = gpu
    scale = arguments.scale or min(1, free_bytes / FULL_SIZE_BYTES)
    print(f"{gpu_name} with torch {torch.__version__}, at {scale:.2%} of the full size\n")
    names = arguments.cases or [*CASES, "himalaya", "cpu"]
    profiles = run_gpu_cases(runner, [name for name in names if name in CASES], scale)
    if "himalaya" in names:
        run_himalaya(runner, scale)
    if "cpu" in names:
        run_cpu_tasks(runner, scale)
    for name, profile in profiles.items():
        print(f"\nHost profile of {name}\n{profile}")
    if runner.failures:
        sys.exit(f"{'; '.join(runner.failures)}.")


def _write_input(task, scale, directory):
    inputs.save_arrays(task.make_input(scale, directory), directory)


if __name__ == "__main__":
    main()
