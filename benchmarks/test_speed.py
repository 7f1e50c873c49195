"""`make bench`: each model on the OpenCL twin, the reference and its peer, with equal threads."""

import pytest

import twinfer
from support.models import FLOAT_MODELS, model_source
from twinfer_harness.bench.runtimes import Setup, available_threads, create_runner, peer_of
from twinfer_harness.check import distance
from twinfer_harness.inputs import generate_inputs

MODELS = [name for name in FLOAT_MODELS if name != "pretrainedResnet.tflite"]


@pytest.mark.benchmark(min_rounds=3, max_time=2, warmup=False)
@pytest.mark.parametrize("runtime", ["opencl", "peer", "reference"])
@pytest.mark.parametrize("name", MODELS)
def test_inference(name, runtime, benchmark):
    source = model_source(name)
    network = twinfer.read_model(source, FLOAT_MODELS[name])
    inputs = generate_inputs(network, 0)
    setup = Setup(source, {key: x.shape for key, x in inputs.items()}, available_threads(), "cpu")
    run = create_runner(peer_of(source) if runtime == "peer" else runtime, setup)
    expected = twinfer.load(network, "reference").run(inputs).values()
    assert max(map(distance, run(inputs), expected)) < 1e-2
    benchmark.group, benchmark.name = name, runtime
    benchmark(run, inputs)
