"""The examples in the README and the docs run, and the docs name every option."""

import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import make_houses

from torchreg.config.options import OPTION_TYPES
from torchreg.config.validation import format_flag

ROOT = Path(__file__).parents[2]
HAS_ONNXRUNTIME = find_spec("onnxruntime") is not None  # it has no build for Python 3.15
EXAMPLE = re.compile(r"^```(python|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if EXAMPLE.search(page.read_text())]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(cli, page):
    make_houses().to_csv("houses.csv", index=False)
    make_houses(5).drop(columns="price").to_csv("new.csv", index=False)
    namespace = {}
    for language, code in EXAMPLE.findall(page.read_text()):
        if language == "python" and ("onnxruntime" not in code or HAS_ONNXRUNTIME):
            exec(code, namespace)
        for command in re.findall(r"^python -m torchreg\.(.*)", code, re.MULTILINE):
            arguments = shlex.split(command, comments=True)
            if arguments[0] == "train" and page.name != "README.md":
                arguments.append("--no-report")  # rendering the figures takes longer than the fit
            completed = cli(*arguments)
            assert completed.status == 0, completed.err


def test_readme_shows_actual_output(cli):
    readme = (ROOT / "README.md").read_text()
    expected = re.search(r"```text\n(.*?)```", readme, re.DOTALL)[1]
    arguments = re.search(r"ARGS=(.*?) +#", readme)[1]
    output_lines = iter(cli("train", *shlex.split(shlex.split(arguments)[0]), "--no-report").out.splitlines())
    # `in` consumes the iterator, so the lines must appear in order.
    assert [line for line in expected.splitlines() if line != "..." and line not in output_lines] == []


def test_every_option_is_documented():
    page = (ROOT / "docs/options.md").read_text()
    assert [key for key in OPTION_TYPES if f"`{format_flag(key)}" not in page] == ["data"]
