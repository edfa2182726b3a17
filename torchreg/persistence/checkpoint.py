"""Save and load checkpoint.pt: SGD's state after its last finished epoch, with a checksum of the data."""

import io
from pathlib import Path
from typing import Any

import torch

from torchreg.config.files import is_legacy_run
from torchreg.errors import InputError
from torchreg.model.params import Params
from torchreg.persistence import format_1
from torchreg.persistence.files import CHECKPOINT_FILE, FORMAT_VERSION, translate_read_errors, validate_format_version
from torchreg.runtime.atomic_write import write_atomically


def save_checkpoint(directory: Path, state: dict[str, Any], data_checksum: int) -> None:
    buffer = io.BytesIO()
    torch.save({"format": FORMAT_VERSION, "fingerprint": data_checksum, "state": state}, buffer)
    write_atomically(directory / CHECKPOINT_FILE, buffer.getvalue())


def load_checkpoint(
    directory: Path, valid_checksums: list[int], template: Params, device: torch.device
) -> dict[str, Any] | None:
    """Return the saved state on `device`, or None if there is none. `template` has the trained parameters' shapes."""
    if not (directory / CHECKPOINT_FILE).exists():
        return None
    with translate_read_errors(directory):
        checkpoint = torch.load(directory / CHECKPOINT_FILE, device, weights_only=True)
        validate_format_version(checkpoint["format"], directory)
        if checkpoint["fingerprint"] not in valid_checksums:
            raise make_changed_data_error(directory)
        if checkpoint["format"] == 1:
            return format_1.migrate_checkpoint(checkpoint["state"], template)
        return checkpoint["state"]


def make_changed_data_error(directory: Path, part: str = "values") -> InputError:
    message = f"The data has changed since {directory} began: its {part} differ. Restore it, or start a new run."
    if is_legacy_run(directory):
        message += " If it is unchanged, the run's torchreg version inferred other column types: resume with that one."
    return InputError(message)
