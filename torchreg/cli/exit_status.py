"""Convert a command's exceptions to a one-line message and an exit status."""

import os
import signal
import sys
from collections.abc import Callable

from torchreg.errors import InputError, TrainingError, escape_control_characters

SIGNAL_MESSAGES: dict[int, str] = {signal.SIGINT: "Interrupted.", signal.SIGTERM: "Terminated."}


class Terminated(BaseException):
    """SIGTERM as an exception, like `KeyboardInterrupt`, so that cleanup handlers run."""


def run_command(command: Callable[[], None]) -> int:
    """Return 0 on success, 1 if training fails, 2 for invalid input, and 128 plus the number of a signal."""

    def raise_terminated(*_: object) -> None:
        raise Terminated

    previous_handler = signal.signal(signal.SIGTERM, raise_terminated)
    try:
        command()
        sys.stdout.flush()
    except InputError as error:
        return report_failure(f"error: {error}", 2)
    except TrainingError as error:
        return report_failure(f"error: {error}", 1)
    except MemoryError:
        return report_failure("error: Ran out of memory. Use fewer terms, or a smaller --batch-size.", 1)
    except (KeyboardInterrupt, Terminated) as error:
        number = signal.SIGTERM if isinstance(error, Terminated) else signal.SIGINT
        return report_failure(" ".join([SIGNAL_MESSAGES[number], *getattr(error, "__notes__", ())]), 128 + number)
    except BrokenPipeError:  # as with `| head`; redirect stdout so that the flush at exit does not raise again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0


def report_failure(message: str, status: int) -> int:
    """Print `message` to stderr, and return `status`."""
    print(escape_control_characters(message), file=sys.stderr, flush=True)
    return status
