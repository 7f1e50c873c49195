"""`make verdicts`: `compare` on the final outputs of honest runtimes, over the real models.

Each run is judged under its own arithmetic, and a reduced one also as if it were float32.
"""

import argparse
import importlib.util
import sys
import time
import tracemalloc
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

import twinfer
from support.models import FLOAT_MODELS, QUANTIZED_MODELS, model_source
from support.more_models import MINILM_FILES, MINILM_SHAPES, minilm, minilm_inputs
from support.tflite_models import run_litert
from twinfer_harness.bench.runtimes import Setup, create_runner, peer_of
from twinfer_harness.cli.terminal import say
from twinfer_harness.compare import compare
from twinfer_harness.results.arithmetic import arithmetic_named
from twinfer_harness.selftest.dumps.imitation import imitate
from twinfer_harness.verdict import Verdict

MODELS = FLOAT_MODELS | dict.fromkeys(QUANTIZED_MODELS) | dict.fromkeys(MINILM_FILES, MINILM_SHAPES)
MODELS["ch_PP-OCRv4_det_infer.onnx"] = {"x": (1, 3, 160, 160)}


def inputs_for(network, seed):
    """Seed 0 is flat, odd seeds are smooth with edges, like a photograph, and the rest noise."""
    if "input_ids" in network.inputs:
        return minilm_inputs(seed)
    (name,) = network.inputs
    tensor, random = network.types[name], np.random.default_rng(seed)
    x = random.uniform(-1, 1, tensor.shape) if seed else np.full(tensor.shape, 0.3)
    if seed % 2:
        smooth = ndimage.gaussian_filter(x, np.array(tensor.shape) / 16)
        x = np.clip(smooth / smooth.std() / 4 + np.sign(smooth) / 4 + x / 50, -1, 1)
    if tensor.dtype.kind != "f":
        x = np.rint((x + 1) * 127.5) + np.iinfo(tensor.dtype).min
    return {name: x.astype(tensor.dtype)}


def runtimes(source, network, is_quantized):
    """Each runtime's name, its arithmetic, and what loads it."""
    setup = Setup(source, {name: network.types[name].shape for name in network.inputs}, 1)
    yield peer_of(source), "float32", partial(create_runner, peer_of(source), setup)
    if source.endswith(".tflite"):
        yield "LiteRT", "float32", partial(litert, source)
    if is_quantized:
        return
    if importlib.util.find_spec("openvino") and not source.startswith("zoo:"):
        yield "OpenVINO", "float32", partial(openvino, source, network)
    yield "twin", "float32+winograd", partial(twin, setup, "float32")
    yield "twin", "float16", partial(twin, setup, "float16")
    for name in "tf32", "bfloat16":
        yield "imitation", name, partial(imitation, network, name)


def litert(source):
    return lambda inputs: list(run_litert(Path(source).read_bytes(), inputs).values())


def openvino(source, network):
    sys.modules["openvino_telemetry"] = None  # It would send usage statistics.
    import openvino as ov

    model = ov.Core().compile_model(source, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda inputs: list(map(model(inputs).__getitem__, network.outputs))


def twin(setup, precision):
    model = twinfer.load(setup.model, shapes=setup.shapes, precision=precision, threads=1)
    return lambda inputs: list(model.run(inputs).values())


def imitation(network, name):
    def run(inputs):
        values = imitate(network, inputs, arithmetic_named(name))
        return [values[tensor] for tensor in network.outputs.values()]

    return run


def source_of(name):
    return str(minilm(name)) if name in MINILM_FILES else model_source(name)


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def peak_memory(work):
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def cost(name):
    """A float32 verdict over a run of the reference. The memory includes loading the model."""
    source = source_of(name)
    inputs = inputs_for(twinfer.read_model(source, MODELS[name]), 1)
    load = partial(twinfer.load, source, "reference", shapes=MODELS[name])
    run = partial(load().run, inputs)
    judge = partial(compare, source, inputs | run())
    times = seconds(judge) / seconds(run)
    memory = peak_memory(judge) / peak_memory(lambda: load().run(inputs))
    say(f"{name}: {times:.1f} times the reference's time, {memory:.1f} times its memory")


def measure(name, seeds, only):
    source = source_of(name)
    network = twinfer.read_model(source, MODELS[name])
    is_quantized = name in QUANTIZED_MODELS or "quantized" in name
    for runtime, arithmetic, load in runtimes(source, network, is_quantized):
        if only and only.isdisjoint([runtime, arithmetic]):
            continue
        run = load()
        for seed in seeds:
            inputs = inputs_for(network, seed)
            try:
                dump = inputs | dict(zip(network.outputs, run(inputs)))
                overflows = any(np.isnan(y).any() for y in dump.values())
            except twinfer.HalfOverflowError:
                overflows = True
            if overflows:
                say(f"{name}, {runtime}, {arithmetic}, seed {seed}: overflows")
                yield "overflows"
                continue
            start = time.process_time()
            result = compare(source, dump, arithmetic=arithmetic, any_rounding=is_quantized)
            worst = max(result.judgements, key=lambda judgement: judgement.worst_ratio)
            line = f"{result.verdict.value}, {worst.worst_ratio:.2f} of the limit"
            if sizes := worst.sampled:
                line += f", drift {sizes.drift:.1e} of {sizes.expected:.1e} by {sizes.samples}"
            line += f", {time.process_time() - start:.1f} s"
            yield result.verdict.value
            if not arithmetic.startswith("float32"):
                undeclared = compare(source, dump)
                line += f"; undeclared: {undeclared.verdict.value}, fits {undeclared.fits}"
                yield f"undeclared, {undeclared.verdict.value}"
                yield f"undeclared, {'named' if undeclared.fits == arithmetic else 'not named'}"
            say(f"{name}, {runtime}, {arithmetic}, seed {seed}: {line}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--only", nargs="+", default=[], help="Runtimes or arithmetics.")
    parser.add_argument("--cost", action="store_true", help="Measure time and memory instead.")
    given = parser.parse_args()
    if given.cost:
        for name in given.models:
            cost(name)
        return False
    counts = Counter(x for name in given.models for x in measure(name, given.seeds, {*given.only}))
    say("; ".join(f"{what}: {count}" for what, count in sorted(counts.items())))
    return bool(counts[Verdict.DISAGREE.value])


if __name__ == "__main__":
    sys.exit(main())
