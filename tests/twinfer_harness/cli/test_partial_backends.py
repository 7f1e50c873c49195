"""Commands on a backend that accepts only some operators, with or without the reference behind."""

import json
import re
import runpy
import shlex

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from support.onnx_models import make_model
from support.partial_backends import partial_backends  # noqa: F401

pytestmark = pytest.mark.usefixtures("partial_backends")


def flags(*names):
    return [word for name in names for word in ("--backend", name)]


@pytest.fixture
def model(tmp_path):
    """A product between two other steps."""
    nodes = [
        make_node("Softmax", ["x"], ["a"]),
        make_node("MatMul", ["a", "w"], ["b"], "product"),
        make_node("Softmax", ["b"], ["y"]),
    ]
    weights = np.random.default_rng(0).standard_normal((5, 11)).astype("float32")
    onnx.save(make_model(nodes, {"x": (3, 5)}, ["y"], {"w": weights}), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.fixture
def check(twinfer_command, model):
    return lambda *words: twinfer_command("check", model, *words, "--in-process")


def test_every_report_says_how_much_ran_on_the_backend(check, tmp_path):
    files = "--json", tmp_path / "r.json", "--html", tmp_path / "r.html"
    status, out, _ = check(*flags("products", "reference"), *files)
    line = "1 of 3 steps ran on products, and the rest on reference"
    assert (status, line in out, line in (tmp_path / "r.html").read_text()) == (0, True, True)
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["backend"], report["other_backends"]) == ("products", ["reference"])
    assert report["steps"] == {"on_backend": 1, "total": 3}


@pytest.mark.parametrize("names", [("nothing", "reference"), ("reference", "tail")])
def test_a_backend_that_ran_nothing_is_inconclusive(check, twinfer_command, model, tmp_path, names):
    status, out, _ = check(*flags(*names))
    assert (status, "0 of 3 steps" in out, " agree " in out) == (4, True, False)
    reduce = "reduce", model, *flags(*names), "--in-process", "--output", tmp_path / "test_bug.py"
    assert twinfer_command(*reduce).status == 4


def test_a_fault_is_found_and_its_command_and_reduced_test_keep_the_list(
    check, twinfer_command, model, tmp_path
):
    status, out, _ = check(*flags("tail", "reference"))
    assert (status, "nodes:  product" in out, "none of the switches" in out) == (1, True, True)
    assert "--backend tail --backend reference" in out
    test = tmp_path / "test_bug.py"
    twinfer_command("reduce", model, *flags("tail", "reference"), "--in-process", "--output", test)
    assert 'backend=("tail", "reference")' in test.read_text()
    with pytest.raises(AssertionError, match="product"):
        runpy.run_path(test)["test_the_backend_agrees_with_the_reference"]()


def test_a_baseline_keeps_the_list_and_what_fell_to_the_reference(check, tmp_path):
    path = tmp_path / "baseline.json"
    assert check(*flags("products", "reference"), "--save-baseline", path).status == 0
    assert "products and reference on host" in path.read_text()
    path.write_text(path.read_text().replace('other_backends": 2', 'other_backends": 1'))
    status, out, _ = check(*flags("products", "reference"), "--baseline", path)
    assert (status, "2 steps on other backends, up from 1" in out) == (1, True)


@pytest.mark.parametrize("command", ["run", "plan"])
def test_other_commands_take_the_list(twinfer_command, model, command):
    status, out, _ = twinfer_command(command, model, *flags("products", "reference"))
    assert (status, "1 of 3 steps" in out) == (0, True)


@pytest.mark.full
def test_bench_takes_the_list(twinfer_command, model):
    status, out, _ = twinfer_command("bench", model, *flags("products", "reference"), "--rounds", 1)
    assert (status, out.startswith("products on "), "then reference" in out) == (0, True, True)


@pytest.mark.full
@pytest.mark.parametrize("names", [("tail",), ("tail", "reference")])
def test_fuzz_draws_what_the_backend_accepts(twinfer_command, names):
    status, out, _ = twinfer_command("fuzz", *flags(*names), "--cases", 6)
    assert (status, " 0 refused" in out, "value in MatMul" in out) == (1, True, True)
    again = shlex.split(re.search("again: +twinfer (.*)", out)[1])
    assert again[2:] == flags(*names)
    assert twinfer_command(*again, "--in-process", "--no-bisect").status == 1


@pytest.mark.full
def test_a_campaign_that_judged_nothing_does_not_pass(twinfer_command):
    status, out, _ = twinfer_command("fuzz", *flags("nothing", "reference"), "--cases", 2)
    assert (status, "nothing accepts none of the operators" in out) == (4, True)
