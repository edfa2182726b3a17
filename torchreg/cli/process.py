"""Set up the process of a command, and end it promptly: after the command returns, or after a signal."""

import atexit
import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from torchreg.cli.exit_status import SIGNAL_MESSAGES, report_failure


def run_process(main: Callable[[], int], shutdown_timeout: float = 4) -> NoReturn:
    """Exit with the status that `main` returns, or at most `shutdown_timeout` seconds after SIGINT or SIGTERM.

    Importing torch creates about a million objects. The high threshold keeps the garbage collector from traversing them
    repeatedly, and `os._exit` skips their finalization, which takes over a second.
    """
    gc.set_threshold(200_000)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # its descriptor was closed at startup, as by `2>&-`
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115, PTH123
    _start_signal_watchdog(shutdown_timeout)
    status = main()
    atexit._run_exitfuncs()  # `os._exit` skips these handlers, and this function has no public equivalent
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):  # `run_command` has already reported a failed write
            stream.flush()
    os._exit(status)


def _start_signal_watchdog(timeout: float) -> None:
    """Start a thread that terminates the process `timeout` seconds after SIGINT or SIGTERM.

    A signal handler cannot do that: Python runs it only between bytecodes, and one native call can take minutes.
    """
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach())

    def exit_after_signal() -> None:
        while (number := receiver.recv(1)[0]) not in SIGNAL_MESSAGES:
            pass
        time.sleep(timeout)
        os._exit(report_failure(SIGNAL_MESSAGES[number], 128 + number))

    threading.Thread(target=exit_after_signal, daemon=True).start()
