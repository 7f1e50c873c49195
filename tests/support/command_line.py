"""Runs the `twinfer` command in this process, on a small model."""

import signal
import sys
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from support.onnx_models import make_model
from twinfer_harness.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def twinfer_command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["twinfer", *map(str, arguments)])
        # A shell's background job starts with the signal ignored.
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(SystemExit) as ended:
            main()
        signal.signal(signal.SIGINT, handler)
        return Outcome(ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def echo(twinfer_command, tmp_path):
    """Runs a model on the reference, and returns its outputs. `echo_model`'s are its inputs."""

    def run(model, *arguments):
        flags = "--backend", "reference", "--output", tmp_path / "echoed.npz"
        outcome = twinfer_command("run", model, *flags, *arguments)
        assert outcome.status == 0, outcome.err
        with np.load(tmp_path / "echoed.npz") as outputs:
            return {name.removesuffix(".out"): array for name, array in outputs.items()}

    return run


def echo_model(**inputs):
    """Saved in the working directory."""
    nodes = [helper.make_node("Identity", [name], [f"{name}.out"]) for name in inputs]
    onnx.save(make_model(nodes, inputs, [f"{name}.out" for name in inputs]), "echo.onnx")
    return "echo.onnx"


def save_model(path, batch=1, names=("first", "second", "third")):
    """Three convolutions, whose nodes are `names` and whose tensors add `.out` to those."""
    random, nodes, weights, x = np.random.default_rng(0), [], [], "x"
    for index, (name, inputs, outputs) in enumerate(zip(names, (3, 8, 12), (8, 12, 5))):
        values = random.standard_normal((outputs, inputs, 3, 3)).astype("float32") / 5
        weights.append(numpy_helper.from_array(values, f"w{index}"))
        nodes.append(
            helper.make_node("Conv", [x, f"w{index}"], [f"{name}.out"], name, pads=[1] * 4)
        )
        x = f"{name}.out"
    source = helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, 3, 6, 5])
    result = helper.make_tensor_value_info(x, TensorProto.FLOAT, [batch, 5, 6, 5])
    graph = helper.make_graph(nodes, "small", [source], [result], weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )
    return path
