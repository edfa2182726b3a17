"""The interpreter of each implementation, and the installed versions of its packages."""

import functools
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import sys
from pathlib import Path

from benchmarks.measure import run_command

ADELIE_PYTHON = Path(sys.prefix).with_name(".venv-adelie") / "bin/python"  # adelie needs NumPy 1
R_PACKAGES = ("glmnet", "fixest", "doParallel")
DISTRIBUTIONS = "torch lightning numpy scipy polars scikit-learn scikit-learn-intelex statsmodels pyfixest himalaya"


def get_interpreter(implementation):
    return ADELIE_PYTHON if "adelie" in implementation.required_packages else sys.executable


def find_missing_requirements(implementation):
    if isinstance(implementation.prepare, str) and not shutil.which("Rscript"):
        return ["Rscript"]
    return [package for package in implementation.required_packages if not _is_installed(package)]


def describe_environment():
    """Return one sentence that names the machine and the package versions."""
    installed = {
        distribution.name.replace("_", "-"): distribution.version for distribution in importlib.metadata.distributions()
    }
    versions = {name: installed[name] for name in DISTRIBUTIONS.split() if name in installed} | _get_external_versions()
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}, {listed}."


def _is_installed(package):
    return (
        package in _get_external_versions() if package in (*R_PACKAGES, "adelie") else importlib.util.find_spec(package)
    )


@functools.cache
def _get_external_versions():
    """Return the versions of adelie and the R packages, which are installed outside this environment."""
    lines = ""
    if ADELIE_PYTHON.exists():
        lines += run_command(
            ADELIE_PYTHON, "-c", "import importlib.metadata as m; print('adelie', m.version('adelie'))"
        ).output
    if shutil.which("Rscript"):
        r_expression = "with(data.frame(installed.packages()), writeLines(paste(Package, Version)))"
        lines += run_command("Rscript", "-e", r_expression).output
    versions = dict(map(str.split, lines.splitlines()))
    return {name: versions[name] for name in ("adelie", *R_PACKAGES) if name in versions}
