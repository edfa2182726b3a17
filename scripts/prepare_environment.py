"""Create, update or rebuild the Makefile's virtual environment: `python3 scripts/prepare_environment.py [EXTRA ...]`.

The environment gets torchreg with the named extras, at the versions in constraints.txt. All output goes to stderr.
"""

import csv
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

MINIMUM_PYTHON = (3, 14)
ENVIRONMENT = Path(".venv")
PYTHON = ENVIRONMENT / "bin" / "python"
STATE_FILE = ENVIRONMENT / "installed.txt"  # the digest of the last successful installation, then its extras


def find_defect():
    """Return why the existing environment cannot be used, or None if it can."""
    command = [PYTHON, "-c", "import sys; print(sys.implementation.cache_tag)"]
    cache_tag = subprocess.run(command, capture_output=True, text=True).stdout.strip() if PYTHON.exists() else None
    if cache_tag != sys.implementation.cache_tag:
        return "it was created by another Python"
    if not any(ENVIRONMENT.glob("lib/*/site-packages/pip")):
        return "it has no pip"
    for distribution in ENVIRONMENT.glob("lib/*/site-packages/*.dist-info"):
        site_packages, record = distribution.parent, distribution / "RECORD"
        if not record.exists():
            return f"the installation of {distribution.stem} did not finish"
        for name, *_ in filter(None, csv.reader(record.read_text(encoding="utf-8").splitlines())):
            if not name.endswith(".pyc") and not os.path.exists(f"{site_packages}/{name}"):  # noqa: PTH110 (faster)
                return f"{name} is missing"
    return None


def compute_installation_digest():
    """Return a digest of the requirements, the checkout's path and the installed distributions."""
    requirements = [Path(name).read_text(encoding="utf-8") for name in ("pyproject.toml", "constraints.txt")]
    distributions = sorted(path.name for path in ENVIRONMENT.glob("lib/*/site-packages/*.dist-info"))
    return hashlib.sha256(repr([requirements, str(Path.cwd()), distributions]).encode()).hexdigest()


def read_installed_extras():
    """Return the installed extras, or None if pip has to run whichever extras are requested."""
    words = STATE_FILE.read_text().split() if STATE_FILE.exists() else []
    return words[1:] if words[:1] == [compute_installation_digest()] else None


def install_package(extras):
    requirement = f".[{','.join(extras)}]" if extras else "."
    print(f"Installing {requirement!r} into {ENVIRONMENT}. The first download can be 3 GB.", file=sys.stderr)
    command = [PYTHON, "-m", "pip", "install", "--disable-pip-version-check", "-c", "constraints.txt"]
    if subprocess.run([*command, "-e", requirement], stdout=sys.stderr).returncode:
        sys.exit("error: pip failed. Fix the cause above and run make again.")
    STATE_FILE.write_text(" ".join([compute_installation_digest(), *extras]))


def main():
    version = sys.version.split()[0]
    if sys.version_info < MINIMUM_PYTHON:
        sys.exit(f"error: torchreg needs Python 3.14 or later, not {version}. Run make with PYTHON=python3.14.")
    if not os.path.lexists(ENVIRONMENT):
        print(f"Creating {ENVIRONMENT} with Python {version}.", file=sys.stderr)
        venv.create(ENVIRONMENT, symlinks=True, with_pip=True)
    elif defect := find_defect():
        has_other_files = not (ENVIRONMENT / "pyvenv.cfg").exists() and any(
            path.is_file() for path in ENVIRONMENT.rglob("*")
        )
        if ENVIRONMENT.is_symlink() or has_other_files:
            sys.exit(f"error: {ENVIRONMENT} is a link or not a virtual environment, and is unusable. Move it away.")
        print(f"Rebuilding {ENVIRONMENT} with Python {version}: {defect}.", file=sys.stderr)
        venv.create(ENVIRONMENT, clear=True, symlinks=True, with_pip=True)
    requested_extras, installed_extras = set(sys.argv[1:]), read_installed_extras()
    if installed_extras is None or not requested_extras.issubset(installed_extras):
        install_package(sorted(requested_extras.union(installed_extras or ())))


if __name__ == "__main__":
    main()
