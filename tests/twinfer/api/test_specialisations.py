"""Models whose graphs depend on what their inputs hold."""

import numpy as np
import onnx
import pytest

import twinfer
from support.checking import assert_agrees
from support.command_line import twinfer_command  # noqa: F401
from support.control_flow_cases import ONNX_CALLS, onnx_model
from support.onnx_models import run_onnxruntime
from support.operands import assert_same_outputs, floats
from twinfer.api import specialisations
from twinfer.importers import folding
from twinfer.numpy_backend.operators import evaluate
from twinfer_harness.compare import compare
from twinfer_harness.verdict import Verdict


def network_for(name):
    inputs = ONNX_CALLS[name][0]
    shapes = {name: x.shape for name, x in inputs.items()}
    return twinfer.read_model(onnx_model(name), shapes, inputs=inputs), inputs


@pytest.mark.parametrize("twin", ["reference", pytest.param("opencl", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ONNX_CALLS)
def test_each_call_equals_onnxruntime(name, twin):
    model = twinfer.load(proto := onnx_model(name), twin)
    for inputs in ONNX_CALLS[name]:
        expected = run_onnxruntime(proto, inputs)
        assert_same_outputs(model.run(inputs), expected)
        assert {y: info.shape for y, info in model.outputs.items()} == {
            y: array.shape for y, array in expected.items()
        }


def test_a_network_serves_every_call_that_meets_its_assumptions():
    model, compiled = twinfer.load(onnx_model("a range"), "reference"), []
    for total in 2.5, 7, 2.25, 7:
        model.run({"x": floats(total, 0, 0)})
        compiled.append(model.compiled)
    assert compiled[0] is compiled[2] is not compiled[1] is compiled[3]


def test_only_the_networks_used_last_are_kept(monkeypatch):
    monkeypatch.setattr(specialisations, "KEPT", 2)
    model, compiled = twinfer.load(onnx_model("a range"), "reference"), []
    for total in 1, 2, 3, 1:
        model.run({"x": floats(total, 0, 0)})
        compiled.append(model.compiled)
    assert compiled[0] is not compiled[3]


def test_the_backend_overrules_a_prediction(monkeypatch):
    monkeypatch.setattr(folding, "evaluate", lambda op, xs: [y * 2 for y in evaluate(op, xs)])
    y = twinfer.load(onnx_model("a range"), "reference").run({"x": floats(1, 1, 1)})["y"]
    assert y.tolist() == [0, 3, 6]


def test_a_bad_index_in_the_branch_that_is_taken_is_an_error():
    model = twinfer.load(onnx_model("a guarded index"), "reference")
    with pytest.raises(twinfer.OperandError, match="'y/t'"):
        model.run({"x": floats(-9, 0, 0)})
    assert model.run({"x": floats(1, 0, 0)})["y"] == 8


@pytest.mark.parametrize("name", ["a branch on an input", "a range"])
def test_a_network_refuses_a_call_that_it_was_not_read_for(name):
    network, inputs = network_for(name)
    model = twinfer.load(network, "reference")
    assert list(model.run(inputs)) == ["y"]
    with pytest.raises(twinfer.ExecutionError, match="differs from what the network was read for"):
        model.run(ONNX_CALLS[name][1])
    with pytest.raises(twinfer.UnsupportedError, match="needs `run`"):
        model.on_device()


def test_nothing_is_known_before_a_call():
    with pytest.raises(twinfer.UnsupportedError, match=r"node 'steps' .* only with inputs"):
        twinfer.read_model(onnx_model("a range"))
    model = twinfer.load(onnx_model("a range"), "reference")
    with pytest.raises(twinfer.ArgumentError, match="run the model first"):
        _ = model.outputs
    for inputs in {}, {"x": floats(1)}, {"x": np.int32([1, 2, 3])}:
        with pytest.raises(twinfer.BindingError, match="'x'"):
            model.run(inputs)


def test_a_loop_past_the_limit_is_refused():
    model = twinfer.load(
        onnx_model("a loop on data"), "reference", limits=twinfer.Limits(max_trips=9)
    )
    with pytest.raises(twinfer.ModelError, match="needs max_trips=10"):
        model.run({"x": floats(0, 0, 0)})


@pytest.mark.parametrize("name", ["a branch on an input", "a mask"])
def test_compare_follows_the_inputs_of_the_dump(name):
    proto, inputs = onnx_model(name), ONNX_CALLS[name][1]
    y = run_onnxruntime(proto, inputs)["y"]
    assert compare(proto, {**inputs, "y": y}).verdict is Verdict.AGREE
    assert compare(proto, {**inputs, "y": y * np.float32(1.001)}).verdict is Verdict.DISAGREE


@pytest.mark.full
@pytest.mark.parametrize("name", ["a loop on data", "a mask"])
def test_check_agrees(name, device):
    network, inputs = network_for(name)
    assert_agrees(network, device, inputs)


@pytest.mark.full
@pytest.mark.parametrize("command", ["check", "run", "plan"])
def test_the_commands_read_such_a_model(command, twinfer_command, tmp_path):  # noqa: F811
    onnx.save(onnx_model("a mask"), path := tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", floats(4, -1, 9))
    assert twinfer_command(command, path, "--shape", "x=9").status == 0
    if command != "plan":
        assert twinfer_command(command, path, "--input", tmp_path / "x.npy").status == 0
