"""The example backend, registered and tested from outside the package."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples/toy_backend"


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder where the example is laid out as an installer would leave it."""
    for module in EXAMPLE.glob("*.py"):
        shutil.copy(module, tmp_path)
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    record = tmp_path / "toy_backend-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-backend\nVersion: 1.0\n")
    ((group, entries),) = project["entry-points"].items()
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (record / "entry_points.txt").write_text("\n".join(lines))

    def run(*words):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
        command = [sys.executable, "-m", *map(str, words)]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


def test_check_takes_another_backend(python, model_file):
    ended = python("twinfer_harness", "check", model_file, "--backend", "toy")
    assert (ended.returncode, "toy on NumPy" in ended.stdout) == (0, True)


@pytest.mark.full
def test_the_readme_shows_a_real_report(python):
    readme = (EXAMPLE.parents[1] / "README.md").read_text(encoding="utf-8")
    shown = readme.split("```text\n$ twinfer check ")[1].split("```")[0]
    command, _, report = shown.partition("\n")
    ended = python("twinfer_harness", "check", *command.split())
    assert ended.returncode == 1
    lines = re.findall(r"^(?:Finding|  (?:nodes|tensor|where|cure|again):).*", report, re.MULTILINE)
    assert len(lines) == 6
    assert set(lines) <= set(ended.stdout.splitlines())


@pytest.mark.full
def test_the_suite_passes_the_example_and_fails_a_broken_one(python, tmp_path):
    suite = "pytest", "-q", "--twinfer-backend", "toy", "--twinfer-fuzz", "5"
    ended = python(*suite, "-n", "2")
    assert ended.returncode == 0, ended.stdout[-2000:]
    assert int(ended.stdout.splitlines()[-1].split()[0]) > 1200
    source = tmp_path / "toy_backend.py"
    source.write_text(source.read_text().replace("@ operands[1]]", "@ operands[1] * 1.001]"))
    ended = python(*suite, "-k", "family")
    assert (ended.returncode, "3 failed" in ended.stdout) == (1, True)
    assert "test_kernel_family[matrix_product]" in ended.stdout
