"""`make bench`: each model on the CPU device and on its peer, with equal threads."""

from contextlib import ExitStack

import numpy as np
import pytest

import twinfer
from support.models import FLOAT_MODELS, QUANTIZED_MODELS, model_source
from support.more_models import MINILM_SHAPES, minilm
from twinfer_harness.bench.entrants import Setup, available_threads, peer_of
from twinfer_harness.bench.race import Entrant
from twinfer_harness.diffs.check import distance
from twinfer_harness.inputs.generated import generate_inputs

TINY = ["pretrainedResnet.tflite", *QUANTIZED_MODELS[:4]]
MINILM = {"MiniLM": "model.onnx", "MiniLM, quantised": "model_quantized.onnx"}
SECTIONS = {
    "float": [*(name for name in FLOAT_MODELS if name not in TINY), "MiniLM"],
    "quantized": [name for name in QUANTIZED_MODELS if name not in TINY],
    "tiny": TINY,
    "dynamic": ["MiniLM, quantised"],
}


class Case:
    """A model with its inputs and the reference's outputs."""

    def __init__(self, source, shapes):
        network = twinfer.read_model(source, shapes)
        self.inputs = generate_inputs(network, 0)
        shapes = {name: x.shape for name, x in self.inputs.items()}
        self.setup = Setup(source, shapes, available_threads(), "cpu")
        self.expected = list(twinfer.load(network, "reference").run(self.inputs).values())

    def ours(self, stack, tolerance=1e-2):
        entrant = Entrant(stack, "opencl", self.setup, self.inputs)
        for got, expected in zip(entrant.outputs, self.expected, strict=True):
            if expected.dtype.kind == "f":
                assert distance(got, expected) < tolerance
            else:
                np.testing.assert_array_equal(got, expected)
        return entrant


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.section(section))
        for section, names in SECTIONS.items()
        for name in names
    ],
)
def test_inference(name, bench):
    if name in MINILM:
        case = Case(str(minilm(MINILM[name])), MINILM_SHAPES)
    else:
        case = Case(model_source(name), FLOAT_MODELS.get(name))
    if not (runtime := peer_of(case.setup.model)):
        bench.missing(f"the peer of {name} is not installed")
    with ExitStack() as stack:
        # Where floats are quantised on the way, one rounding error can move a value a whole step.
        twin = case.ours(stack, 5e-2 if name in SECTIONS["dynamic"] else 1e-2)
        peer = Entrant(stack, runtime, case.setup, case.inputs)
        ours, theirs = bench.alternate(twin.round, peer.round)
    bench.row(name, "ms", ours, theirs, theirs / ours)


@pytest.mark.section("batch")
@pytest.mark.parametrize("name", ["zoo:mobilenet_v2", "zoo:resnet50"])
def test_batch_time(name, bench):
    with ExitStack() as stack:
        large, small = (Case(name, {"input": (n, 3, 224, 224)}).ours(stack) for n in (10, 1))
        ten, one = bench.alternate(large.round, small.round)
    bench.row(f"{name}, time", "ms", ten, one, ten / one)
