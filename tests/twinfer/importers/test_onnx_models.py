"""MiniLM and onnx's light models on the reference, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from support.more_models import LIGHT_MODELS, MINILM_SHAPES, light_model, minilm, minilm_inputs
from support.onnx_models import run_onnxruntime
from support.operands import assert_same_outputs, noise, outputs_of
from twinfer.importers import read_model
from twinfer.numpy_backend.operators import evaluate, evaluate_network

pytestmark = pytest.mark.full

DRIFT = 1e-4
"""The peer's float32 errors accumulate with depth. As a fraction of a tensor's largest value."""


def exposing_every_tensor(model):
    listed = {output.name for output in model.graph.output}
    results = (node.output[0] for node in model.graph.node)
    extras = (x for n in model.graph.node if n.op_type != "Dropout" for x in n.output[1:])
    names = [name for name in (*results, *extras) if name not in listed]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return model


def assert_close(actual, expected, name):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    assert np.abs(actual - expected).max() <= DRIFT * np.abs(expected).max(), name


@pytest.mark.parametrize("name", LIGHT_MODELS)
def test_a_light_model_matches_at_every_tensor_and_stays_in_scale(name):
    model = light_model(name)
    network = read_model(model)
    inputs = {x: noise(*network.types[x].shape) for x in network.inputs}
    theirs = run_onnxruntime(exposing_every_tensor(model), inputs)
    ours = evaluate_network(network, inputs)
    assert theirs.keys() >= {*network.outputs}
    for tensor in theirs.keys() & network.producers.keys():
        assert_close(ours[tensor], theirs[tensor], tensor)
        if tensor not in network.outputs:
            assert 0.03 < np.sqrt(np.mean(ours[tensor] ** 2)) < 30, tensor


def test_minilm_matches():
    path, inputs = minilm("model.onnx"), minilm_inputs()
    actual = outputs_of(read_model(path, MINILM_SHAPES), inputs)
    assert_same_outputs(actual, run_onnxruntime(onnx.load(path), inputs), atol=DRIFT)


def test_quantized_minilm_matches_node_by_node():
    """One value rounded the other way grows with depth, so each node gets the peer's operands."""
    path, inputs = minilm("model_quantized.onnx"), minilm_inputs()
    network = read_model(path, MINILM_SHAPES)
    theirs = run_onnxruntime(exposing_every_tensor(onnx.load(path)), inputs)
    values = {**network.constants, **inputs}
    for node in network.nodes:
        (result,) = evaluate(node.op, [values[x] for x in node.inputs])
        values[node.output] = expected = theirs.get(node.output, result)
        if result.dtype.kind == "f":
            assert_close(result, expected, node.output)
        else:
            np.testing.assert_array_equal(result, expected, node.output, strict=True)
    assert theirs.keys() >= {*network.outputs.values()}
