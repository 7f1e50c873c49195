"""Both twins against LiteRT's reference kernels on whole quantised models, bit for bit."""

from pathlib import Path

import numpy as np
import pytest

import twinfer
from support.models import QUANTIZED_MODELS, model_source
from support.tflite_models import litert_quantizations, run_litert
from twinfer.importers import read_model
from twinfer.numpy_backend.operators import evaluate, evaluate_network

pytestmark = pytest.mark.full

COMPUTED = {
    "pretrainedResnet_quant.tflite": 16,
    "kws_ref_model.tflite": 13,
    "vww_96_int8.tflite": 31,
    "ad01_int8.tflite": 10,
    "mobilenet_v2_1.0_224_quant.tflite": 66,
    "deeplabv3_mnv2_dm05_pascal_quant.tflite": 72,
}
"""One tensor for each operator of the model."""

STORED = {
    "pretrainedResnet_quant.tflite": 10,
    "kws_ref_model.tflite": 12,
    "vww_96_int8.tflite": 30,
    "ad01_int8.tflite": 11,
    "mobilenet_v2_1.0_224_quant.tflite": 55,
    "deeplabv3_mnv2_dm05_pascal_quant.tflite": 62,
}
"""The fewest of the model's tensors that a twin stores. Fusion keeps the others in registers."""


def pictures(shape):
    """Gradients, shapes, texture and noise, from 0 to 1. A vector is drawn as one row."""
    height, width, channels = shape[1:] if len(shape) == 4 else (1, shape[-1], 1)
    y, x, c = np.meshgrid(
        np.linspace(0, 1, height), np.linspace(0, 1, width), np.arange(channels), indexing="ij"
    )
    disc = np.hypot(x - 0.4, y - 0.35) < 0.2 + 0.03 * c
    bar = (abs(x - 0.7) < 0.12) & (y > 0.3 * c)
    yield (x * (c + 1) + y * (2 - c)) / 3
    yield np.where(disc, 1 - 0.3 * c, np.where(bar, 0, 0.3 + 0.4 * y))
    yield (np.sin(60 * x * (1 + y) + c) * np.cos(45 * y) + (x // 0.125 + y // 0.125) % 2 + 1) / 3
    yield np.random.default_rng(0).random(x.shape)


def inputs_for(network):
    (name,) = network.inputs
    declared = network.types[name]
    for picture in pictures(declared.shape):
        stored = np.rint(picture * 255) + np.iinfo(declared.dtype).min
        yield {name: stored.astype(declared.dtype).reshape(declared.shape)}


@pytest.mark.parametrize("name", QUANTIZED_MODELS)
def test_every_tensor_of_the_reference_equals_litert(name):
    path = Path(model_source(name))
    network = read_model(path)
    for inputs in inputs_for(network):
        ours = evaluate_network(network, inputs)
        theirs = run_litert(path.read_bytes(), inputs, every_tensor=True)
        computed = [tensor for tensor in network.producers if tensor in theirs]
        assert len(computed) == COMPUTED[name]
        for tensor in computed:
            np.testing.assert_array_equal(ours[tensor], theirs[tensor], tensor, strict=True)
    declared = litert_quantizations(path.read_bytes())
    for tensor in [*network.inputs, *computed]:
        assert network.types[tensor].quantization == declared[tensor], tensor


def stored_tensors(model, inputs):
    """A copy of what each step writes, as it is written."""
    stored = {}

    def observer(step, handles):
        for tensor, handle in zip(step.outputs, handles, strict=True):
            with handle.mapped() as array:
                stored[tensor] = array.copy()

    return stored, model.run_in(model.create_working_mem_handle(), inputs, observer)


@pytest.mark.parametrize("backend", ["reference", "opencl"])
@pytest.mark.parametrize("name", QUANTIZED_MODELS)
def test_every_stored_tensor_equals_litert(name, backend):
    path = Path(model_source(name))
    model = twinfer.load(path, backend, device="cpu" if backend == "opencl" else None).compiled
    for inputs in inputs_for(model.optimized.network):
        stored, results = stored_tensors(model, inputs)
        theirs, compared = run_litert(path.read_bytes(), inputs, every_tensor=True), set()
        for tensor, array in {**stored, **results}.items():
            derivation = model.optimized.network.derivation(tensor)
            if derivation.source in theirs:
                expected = theirs[derivation.source]
                for move in derivation.moves:
                    (expected,) = evaluate(move, [expected])
                np.testing.assert_array_equal(array, expected, tensor, strict=True)
                compared.add(derivation.source)
        assert len(compared) >= STORED[name]
