"""The reference against LiteRT and ONNX Runtime on whole models, tensor by tensor."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from support.models import FLOAT_MODELS, detector_with_suppression, model_source
from support.onnx_models import run_onnxruntime
from support.tflite_models import run_litert
from twinfer import load
from twinfer.importers import read_model, zoo
from twinfer.numpy_backend.operators import evaluate_network

pytestmark = pytest.mark.full

COMPARED = {
    "pretrainedResnet.tflite": 16,
    "hand_recrop.tflite": 63,
    "face_detection_short_range.tflite": 90,
    "palm_detection_lite.tflite": 119,
    "ch_ppocr_mobile_v2.0_cls_infer.onnx": 233,
    "version-RFB-320.onnx": 163,
    "yunet_n_320_320.onnx": 115,
    "ch_PP-OCRv4_det_infer.onnx": 330,
    "zoo:mobilenet_v2": 152,
    "zoo:resnet50": 175,
}
"""The computed tensors of each model: all but inputs, constants and the results of Identity."""

DRIFT = 1e-4
"""The peer's float32 errors accumulate with depth. As a fraction of a tensor's largest value."""

SIGMOID_ERROR = 2e-7
"""ONNX Runtime's sigmoid is off by this much even where all its results are tiny."""


def peer_tensors(source, inputs):
    if source.endswith(".tflite"):
        return run_litert(Path(source).read_bytes(), inputs, every_tensor=True)
    model = zoo.generate(source[4:]) if source.startswith("zoo:") else onnx.load(source)
    listed = {output.name for output in model.graph.output}
    results = (name for node in model.graph.node for name in node.output if name not in listed)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    return run_onnxruntime(model, inputs)


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_every_tensor_matches_the_peer(name):
    source = model_source(name)
    network = read_model(source, FLOAT_MODELS[name])
    random = np.random.default_rng(0)
    inputs = {x: random.uniform(-1, 1, network.types[x].shape).astype("f") for x in network.inputs}
    ours, theirs = evaluate_network(network, inputs), peer_tensors(source, inputs)
    ours |= {output: ours[tensor] for output, tensor in network.outputs.items()}
    computed = [tensor for tensor in theirs if tensor in network.producers]
    assert len(computed) == COMPARED[name]
    for tensor in [*computed, *network.outputs]:
        actual, expected = ours[tensor], theirs[tensor]
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), tensor
        allowed = max(DRIFT * np.abs(expected).max(), SIGMOID_ERROR)
        assert np.abs(actual - expected).max() <= allowed, tensor


def test_a_detector_with_its_suppression(backend):
    model = detector_with_suppression(20)
    blocks = np.random.default_rng(0).uniform(-1, 1, (1, 3, 30, 40)).astype(np.float32)
    inputs = {"input": blocks.repeat(8, axis=2).repeat(8, axis=3)}
    kept, expected = (
        load(model, backend).run(inputs)["kept"],
        run_onnxruntime(model, inputs)["kept"],
    )
    assert len(kept) == 40
    np.testing.assert_array_equal(kept[20:], expected[20:])  # The background's scores nearly tie.
