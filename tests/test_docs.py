"""Runs the Python examples of the README and of each page in docs/.

The blocks of a page share a namespace. A block fenced `python no-run` is left out.
"""

import re
from pathlib import Path

import pytest

from support.command_line import twinfer_command  # noqa: F401
from twinfer_harness.operator_table import operator_table

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python[ \t]*\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:`|^\$ |^(?=twinfer \w+ .*--))twinfer (\w+)([^`\n]*)", re.MULTILINE)
OPTION = re.compile(r"--[\w-]+")


def run_examples(page):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        # The blank lines make a traceback point at the page's own line.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


def test_a_failing_example_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n```python no-run\nx = 1\n```\n```python\n1 / x\n```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        run_examples(page)
    assert caught.traceback[-1].lineno + 1 == 8


def test_the_operator_table_is_current():
    assert operator_table() in (ROOT / "docs/operators.md").read_text(encoding="utf-8")


@pytest.mark.full
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_shown_have_the_options_shown(page, twinfer_command):  # noqa: F811
    for command, rest in COMMAND.findall(page.read_text(encoding="utf-8")):
        status, usage, _ = twinfer_command(command, "--help")
        assert status == 0, command
        assert set(OPTION.findall(rest)) <= set(OPTION.findall(usage)), (command, rest)
