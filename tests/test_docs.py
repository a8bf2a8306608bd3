"""The examples of the manual run: each page's blocks in order, in one fresh process."""

import os
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\b.*\n((?s:.*?))^\1```", re.MULTILINE)
OUTPUT = re.compile(r"^```output\n(.*?)^```", re.MULTILINE | re.DOTALL)
"""A listing of what the page's examples print."""


def script_of(page):
    """The page's Python blocks, each at its own line numbers, so that a traceback points into the page."""
    script = ""
    for block in BLOCK.finditer(page):
        script += "\n" * (page.count("\n", 0, block.start(2)) - script.count("\n")) + textwrap.dedent(
            block[2]
        )
    return script


PAGES = [
    page
    for page in (*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md")))
    if script_of(page.read_text())
]


def test_blocks_keep_their_line_numbers():
    page = "# Title\n```python\na = 1\n```\n```sh\nls\n```\n- item\n  ```python\n  b = 2\n  ```\n"
    assert script_of(page) == "\n\na = 1\n" + "\n" * 6 + "b = 2\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_md.py"  # a real file, since capture reads the source of functions
    script.write_text(script_of(page.read_text()))
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    for listing in OUTPUT.findall(page.read_text()):
        assert listing in result.stdout


def test_the_api_page_is_current():
    written = runpy.run_path(str(ROOT / "docs/make_api_page.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text() == written, "run: python docs/make_api_page.py"
