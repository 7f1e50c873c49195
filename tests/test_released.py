"""Programs that follow the released manual still work, and files that it wrote still open.

`released/` holds that release's example and Python, and what it wrote for `save_model`'s network.
Nothing there may be changed to make a test pass.
"""

import functools
import inspect
import json
import re
import runpy
import shutil
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

import twinfer
from support.command_line import save_model, twinfer_command  # noqa: F401
from twinfer.backends import registry
from twinfer_accel.devices import tuning_files

RELEASED = Path(__file__).with_name("released")
_, *_PAGES = re.split(r"^## ", (RELEASED / "manual.md").read_text("utf-8"), flags=re.MULTILINE)
PAGES = dict(page.split("\n", 1) for page in _PAGES)

MODEL_FLAGS = "backend device precision shape"
INPUT_FLAGS = "input image seed"
FLAGS = {
    "bench": f"{MODEL_FLAGS} {INPUT_FLAGS} profile rounds threads",
    "check": f"{MODEL_FLAGS} {INPUT_FLAGS} baseline save-baseline bisect no-bisect html json junit "
    "in-process timeout",
    "compare": "image input json rounding shape",
    "devices": "",
    "fuzz": "backend device precision cases jobs seconds seed shard timeout",
    "plan": f"{MODEL_FLAGS} output",
    "reduce": f"{MODEL_FLAGS} {INPUT_FLAGS} in-process output seconds timeout",
    "run": f"{MODEL_FLAGS} {INPUT_FLAGS} output threads",
    "selftest": "device jobs quick seed",
    "tune": "device precision shape seed jobs trials",
}


@pytest.fixture
def command(twinfer_command, tmp_path, monkeypatch):  # noqa: F811
    """Runs a command line beside the model and a copy of the released files."""
    monkeypatch.chdir(tmp_path)
    save_model("small.onnx")
    for path in RELEASED.glob("*.json"):
        shutil.copy(path, tmp_path)
    return lambda line: twinfer_command(*line.split())


@pytest.fixture
def toy_backends(monkeypatch):
    example = RELEASED / "toy_backend"
    monkeypatch.syspath_prepend(example)
    project = tomllib.loads((example / "pyproject.toml").read_text())["project"]
    for name, target in project["entry-points"]["twinfer.backends"].items():
        monkeypatch.setitem(registry._installed(), name, EntryPoint(name, target, ""))


def test_the_names_and_their_parameters():
    for line in re.findall(r"^\w.*", (RELEASED / "names.txt").read_text(), re.MULTILINE):
        path, members, parameters = re.fullmatch(r"([\w.]+)(?:: (.*)|\((.*)\))?", line).groups("")
        found = functools.reduce(getattr, path.split("."), twinfer)
        assert set(members.split()) <= set(dir(found)), line
        if parameters:
            today = list(inspect.signature(found).parameters)
            ordered, _, keywords = (re.findall(r"\w+", part) for part in parameters.partition("*"))
            assert len(today) >= len(ordered), line
            assert all(old in ("_", new) for old, new in zip(ordered, today)), line
            assert set(keywords) <= set(today), line


@pytest.mark.parametrize("name", FLAGS)
def test_the_flags(command, name):
    words = " ".join(f"--{flag} 1" for flag in FLAGS[name].split())
    # The parser objects to the first flag that it does not know, and to that before all else.
    status, _, err = command(f"{name} {words} --unheard-of")
    assert (status, "No such option: --unheard-of" in err) == (2, True), err


@pytest.mark.full
@pytest.mark.parametrize("page", PAGES)
def test_the_python_of_the_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "__main__"})


@pytest.mark.usefixtures("toy_backends")
def test_the_example_backend(command):
    assert command("check small.onnx --backend toy --in-process").status == 0


@pytest.mark.usefixtures("toy_backends")
def test_a_reduced_test_fails_until_the_backend_is_mended(monkeypatch):
    test = runpy.run_path(RELEASED / "reduced.py")["test_the_backend_agrees_with_the_reference"]
    with pytest.raises(AssertionError, match="outside the bound"):
        test()
    monkeypatch.setattr("faulty_backend.VECTOR", 33)
    test()


@pytest.mark.parametrize("where", ["--backend reference", "--device cpu"])
def test_a_baseline_is_still_compared_with(command, where):
    line = f"check small.onnx {where} --in-process --baseline baseline.json"
    assert command(line).status == 0
    baseline = Path("baseline.json")
    baseline.write_text(baseline.read_text().replace('"kernels": 3', '"kernels": 2'))
    assert command(line).status == 1


def keys_of(content):
    """The path of each key in a JSON value, with the type of what is there."""
    if isinstance(content, list):
        return {key for item in content for key in keys_of(item)}
    if isinstance(content, dict):
        return {(name, *key) for name, item in content.items() for key in keys_of(item) or [()]}
    return {(type(content),)}


def test_a_report_keeps_its_keys(command):
    released = json.loads(Path("report.json").read_text())
    line = "check small.onnx --backend reference --in-process --json report.json"
    assert command(line).status == 0
    today = json.loads(Path("report.json").read_text())
    assert keys_of(released) <= keys_of(today)
    assert (today["format_version"], today["verdict"]) == (1, "agree")


@pytest.mark.full
def test_a_tuning_file_is_still_read(command, tmp_path, monkeypatch):
    device = twinfer.backend("opencl", "emulated").device
    identity = {"device": device.entry.name, "driver": device.entry.handle.driver_version}
    content = json.loads(Path("tuning.json").read_text()) | identity
    Path(tuning_files.file_name(device.entry)).write_text(json.dumps(content))
    monkeypatch.setenv("TWINFER_TUNING", str(tmp_path))
    assert tuning_files.schedules_of(device.entry).keys() == content["schedules"].keys()
    assert command("check small.onnx --device emulated").status == 0
