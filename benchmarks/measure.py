"""Timing calls and whole processes, and printing tables."""

import os
import statistics
import subprocess
import tempfile
import time
from typing import NamedTuple

SLOW_SECONDS = 5  # a call that takes longer is timed only once


class CommandResult(NamedTuple):
    seconds: float
    cpu_seconds: float  # of all threads together
    peak_gb: float
    disk_gb: float  # read from the disk or written to files
    output: str


def time_call(call, repeats=5, warm_up=True, max_seconds=20, min_seconds=0.5):
    """Return the median seconds of `call` and its last result.

    It runs `repeats` times, or fewer if they exceed `max_seconds`, or more until they add up to `min_seconds`.
    """
    if warm_up:
        call()
    times = []
    while (len(times) < repeats and sum(times) < max_seconds) or sum(times) < min_seconds:
        started = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - started)
    return statistics.median(times), result


def time_call_once_if_slow(call, max_seconds):
    """Like `time_call`, but a first run over `SLOW_SECONDS` is the only one. Warm `call` up on a small input first."""
    seconds, result = time_call(call, repeats=1, warm_up=False, min_seconds=0)
    if seconds > SLOW_SECONDS:
        return seconds, result
    return time_call(call, repeats=9, warm_up=False, max_seconds=max_seconds, min_seconds=max_seconds / 10)


def run_command(*command):
    """Run a command and return its `CommandResult`. Raises CalledProcessError for a non-zero exit status."""
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        with subprocess.Popen(list(map(str, command)), stdout=output) as child:
            try:
                _, status, usage = os.wait4(child.pid, 0)
            except BaseException:
                child.kill()
                raise
            seconds, child.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, command)
        output.seek(0)
        disk_gb = (usage.ru_inblock + usage.ru_oublock) * 512 / 1e9
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return CommandResult(seconds, cpu_seconds, usage.ru_maxrss * 1024 / 1e9, disk_gb, output.read())


def print_header(*titles):
    print_row(*titles)
    print("|" + "---|" * len(titles))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"


def format_ratio(value):
    return f"{value:.2g}x" if value < 9.95 else f"{value:,.0f}x"
