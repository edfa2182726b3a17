"""The files in a run directory, the format version, and the errors for a run that cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchreg.config.files import CHECKSUMS_FILE as CHECKSUMS_FILE
from torchreg.config.files import OPTIONS_FILE as OPTIONS_FILE
from torchreg.errors import InputError

FORMAT_VERSION = 3
CHECKPOINT_FILE = "checkpoint.pt"
RESULT_FILE = "result.json"
COEFFICIENTS_FILE = "coefficients.csv"
MODEL_FILE = "model.json"
WEIGHTS_FILE = "model.safetensors"
REPORT_FILE = "report.html"


@contextmanager
def translate_read_errors(directory: Path) -> Iterator[None]:
    """Convert any exception into an InputError that says the run in `directory` is damaged."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        cause = f"{type(error).__name__}: {first_line[:100]}"
        raise InputError(f"The run {directory} is damaged ({cause}). Restore it, or train again.") from None


def validate_format_version(version: int, directory: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{directory} has the newer format {version}, and this torchreg reads {FORMAT_VERSION}. Upgrade torchreg."
        )
