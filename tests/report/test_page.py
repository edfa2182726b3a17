"""The HTML page."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import HOUSES, fit
from report_helpers import SPECIAL_NAMES, fit_special_names, parse_page_tables, save_report


def test_notes_precede_the_equation():
    page = save_report(fit(HOUSES.assign(area=HOUSES.area.mask(HOUSES.index < 3)), "price"))
    assert page.index("Dropped 3 rows") < page.index('<p class="equation">')


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_page_loads_in_a_browser():
    page = fit_special_names().save("run") / "report.html"
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    command = ["chromium", *flags.split(), "--disable-component-update", f"--user-data-dir={Path.cwd() / 'profile'}"]
    command += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    actual = subprocess.run(
        [*command, "--dump-dom", page.absolute().as_uri()], capture_output=True, text=True, timeout=90
    )
    table = parse_page_tables(actual.stdout)["Coefficients of the refitted model"]
    assert table.term.tolist()[1:5] == SPECIAL_NAMES[:4]
