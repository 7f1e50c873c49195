"""`make bench`: each model on the CPU device and on its fastest peer, with equal threads."""

import importlib.util
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import twinfer
from support.models import FLOAT_MODELS, QUANTIZED_MODELS, model_source
from support.more_models import MINILM_SHAPES, minilm
from twinfer.importers import zoo
from twinfer.importers.sources import is_zoo_name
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
    # Where floats are quantised on the way, one rounding error can move a value a whole step.
    race_the_peers(name, case, 5e-2 if name in SECTIONS["dynamic"] else 1e-2, bench)


@pytest.mark.section("qdq")
@pytest.mark.parametrize("name", ["zoo:resnet50", "zoo:mobilenet_v2", "yunet_n_320_320.onnx"])
def test_qdq(name, tmp_path, bench):
    """As ONNX Runtime's quantiser writes it by default."""
    floats, source, target = (
        Case(model_source(name), FLOAT_MODELS[name]),
        *(tmp_path / x for x in "ab"),
    )
    model = zoo.generate(name[4:]) if is_zoo_name(name) else onnx.load(model_source(name))
    onnx.save(model, source)
    quantization.quant_pre_process(source, source, skip_symbolic_shape=True)
    calls = iter([floats.inputs])
    quantization.quantize_static(
        source, target, SimpleNamespace(get_next=lambda: next(calls, None))
    )
    race_the_peers(name, Case(str(target), floats.setup.shapes), 0.25, bench)


def race_the_peers(name, case, tolerance, bench):
    """The format's own runtime, and OpenVINO in float32 if it is installed and reads the model."""
    if not (runtime := peer_of(case.setup.model)):
        bench.missing(f"the peer of {name} is not installed")
    with ExitStack() as stack:
        twin = case.ours(stack, tolerance)
        peers = {runtime: Entrant(stack, runtime, case.setup, case.inputs)}
        if importlib.util.find_spec("openvino"):
            exact = replace(case.setup, device=None, options={"INFERENCE_PRECISION_HINT": "f32"})
            with suppress(twinfer.UnsupportedError):
                peers["openvino"] = Entrant(stack, "openvino", exact, case.inputs)
        fastest = min(peers, key=lambda peer: peers[peer].round())
        ours, theirs = bench.alternate(twin.round, peers[fastest].round)
    bench.row(f"{name}, beside {fastest}", "ms", ours, theirs, theirs / ours)


@pytest.mark.section("batch")
@pytest.mark.parametrize("name", ["zoo:mobilenet_v2", "zoo:resnet50"])
def test_batch_time(name, bench):
    with ExitStack() as stack:
        large, small = (Case(name, {"input": (n, 3, 224, 224)}).ours(stack) for n in (10, 1))
        ten, one = bench.alternate(large.round, small.round)
    bench.row(f"{name}, time", "ms", ten, one, ten / one)
