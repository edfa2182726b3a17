"""Atomic file writes and unbuffered writes to stdout. Both raise an error if any byte cannot be written."""

import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from torchreg.errors import escape_control_characters, make_write_error


@contextmanager
def replace_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a new file that replaces `path`, with its mode and group, if the body succeeds.

    A symbolic link is followed. A device or a pipe is written in place.
    """
    try:
        is_in_place = path.exists() and not path.is_file()
        with path.open("wb") if is_in_place else _open_replacement(Path(os.path.realpath(path))) as file:
            yield file
    except OSError as error:
        raise make_write_error(path, error) from None


@contextmanager
def _open_replacement(path: Path) -> Iterator[IO[bytes]]:
    """Where O_TMPFILE is supported, the file has no name until it is complete, so SIGKILL leaves nothing behind."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    descriptor = None
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with suppress(OSError):  # as on NFS
            descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    try:
        with temporary_path.open("xb") if descriptor is None else os.fdopen(descriptor, "wb") as file:
            with suppress(OSError):  # a new file, a file system without modes, or an owner outside the user namespace
                if os.name == "posix":  # only root may change the owner
                    os.fchmod(file.fileno(), (previous := path.stat()).st_mode & 0o777)
                    os.fchown(file.fileno(), -1 if os.geteuid() else previous.st_uid, previous.st_gid)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if descriptor is not None:  # `src_dir_fd` selects linkat, which follows the link in /proc
                os.link(f"/proc/self/fd/{descriptor}", temporary_path, src_dir_fd=descriptor)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    with replace_atomically(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_stdout(text: str, description: str, encoding: str = "utf-8") -> None:
    """Bypass Python's buffer, whose flush at exit would fail a second time. Errors call the text `description`.

    On a terminal, control characters other than newlines are escaped.
    """
    if sys.stdout.isatty():
        text = "\n".join(map(escape_control_characters, text.split("\n")))
    stream = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
    remaining = memoryview(text.encode(encoding, "replace"))
    try:
        sys.stdout.flush()
        while remaining:  # a raw write may be partial
            remaining = remaining[stream.write(remaining) or 0 :]
    except BrokenPipeError:
        raise
    except OSError as error:
        raise make_write_error(f"{description} to stdout", error) from None
