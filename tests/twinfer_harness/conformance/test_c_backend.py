"""The example backend whose kernels, memory and states are a C library."""

import os
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"
pytestmark = pytest.mark.full


@pytest.fixture
def python(tmp_path, monkeypatch):
    """Runs Python in a folder where the example is laid out as an installer would leave it."""
    monkeypatch.chdir(tmp_path)
    example, record = EXAMPLES / "c_backend", Path("c_backend-1.0.dist-info")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", "c_device.so", example / "c_device.c"], check=True
    )
    shutil.copy(example / "c_backend.py", tmp_path)
    project = tomllib.loads((example / "pyproject.toml").read_text())["project"]
    entries = map("=".join, project["entry-points"]["twinfer.backends"].items())
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: c-backend\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("\n".join(["[twinfer.backends]", *entries]))
    runpy.run_path(str(EXAMPLES / "c_runner/make_model.py"))
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))

    def run(line):
        command, environment = (
            [sys.executable, "-m", *line.split()],
            os.environ | {"PYTHONPATH": path},
        )
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


def test_it_agrees_and_its_overrun_is_caught(python):
    assert python("twinfer_harness check mlp.onnx --backend c").returncode == 0
    ended = python("twinfer_harness check mlp.onnx --backend c-overrun --no-bisect")
    assert (ended.returncode, "nodes:  relu1" in ended.stdout) == (1, True)
    assert "outside its outputs" in ended.stdout


def test_its_states_pass_the_suite(python):
    ended = python("pytest -q --twinfer-backend c --twinfer-backend reference -k state")
    assert " passed" in ended.stdout, ended.stdout
    assert " failed" not in ended.stdout
