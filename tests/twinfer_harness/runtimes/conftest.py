import json
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def mlp(tmp_path, monkeypatch):
    """The example's model, in the working directory."""
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "c_runner/make_model.py"))
    return "mlp.onnx"


@pytest.fixture
def checked(twinfer_command, tmp_path):
    """Gives the exit status and the JSON report of a check. Keywords are its `--option`s."""

    def run(model, backend, *flags, **settings):
        options = [word for entry in settings.items() for word in ("--option", "=".join(entry))]
        path = tmp_path / "report.json"
        ended = twinfer_command(
            "check", model, "--backend", backend, *flags, *options, "--json", path
        )
        assert path.exists(), ended.err
        return ended.status, json.loads(path.read_text())

    return run
