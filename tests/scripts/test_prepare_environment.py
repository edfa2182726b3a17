"""scripts/prepare_environment.py, with `venv.create` and pip replaced by fakes that write the same kinds of files."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "prepare_environment.py"
SITE_PACKAGES = Path(".venv/lib/python/site-packages")


@pytest.fixture
def prepare(monkeypatch):
    """A function that runs the script and returns its actions: "create", and each requirement that pip is given."""
    actions = []
    pip = SimpleNamespace(returncode=0)

    def create_environment(directory, clear=False, **_):
        actions.append("create")
        if clear:
            shutil.rmtree(directory)
        (SITE_PACKAGES / "pip").mkdir(parents=True)
        Path(".venv/pyvenv.cfg").touch()
        Path(".venv/bin").mkdir()
        Path(".venv/bin/python").write_text(sys.implementation.cache_tag)

    def run_command(command, **_):
        if "pip" not in command:
            return SimpleNamespace(stdout=Path(command[0]).read_text())
        actions.append(command[-1])
        (SITE_PACKAGES / "torch-2.dist-info").mkdir(exist_ok=True)
        (SITE_PACKAGES / "torch-2.dist-info/RECORD").write_text("torch.py,sha256=0,0\n")
        (SITE_PACKAGES / "torch.py").touch()
        return pip

    def run_script(*extras, pip_status=0):
        actions.clear()
        pip.returncode = pip_status
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, *extras])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return actions

    Path("pyproject.toml").touch()
    Path("constraints.txt").touch()
    monkeypatch.setattr("venv.create", create_environment)
    monkeypatch.setattr(subprocess, "run", run_command)
    return run_script


def test_pip_runs_only_for_new_extras_or_requirements(prepare):
    assert prepare() == ["create", "."]
    assert prepare() == []
    assert prepare("dev") == [".[dev]"]
    assert prepare() == []
    Path("constraints.txt").write_text("torch==3")
    assert prepare() == ["."]


@pytest.mark.parametrize(
    "damage",
    [
        lambda: Path(".venv/bin/python").write_text("cpython-311"),
        Path(".venv/bin/python").unlink,
        (SITE_PACKAGES / "torch.py").unlink,
        (SITE_PACKAGES / "torch-2.dist-info/RECORD").unlink,
    ],
    ids=["another Python", "removed Python", "missing file", "interrupted installation"],
)
def test_unusable_environment_is_rebuilt(prepare, damage):
    prepare()
    damage()
    assert prepare() == ["create", "."]


def test_failed_download_keeps_the_environment(prepare):
    prepare()
    with pytest.raises(SystemExit, match="pip failed"):
        prepare("dev", pip_status=1)
    assert prepare() == []
    assert prepare("dev") == [".[dev]"]


@pytest.mark.parametrize("directory", [".venv", "linked"])
def test_other_files_are_never_deleted(prepare, directory):
    Path(directory).mkdir()
    Path(directory, "data").touch()
    if directory == "linked":
        Path(directory, "pyvenv.cfg").touch()
        Path(".venv").symlink_to(directory)
    with pytest.raises(SystemExit, match="Move it away"):
        prepare()
    assert Path(directory, "data").exists()
