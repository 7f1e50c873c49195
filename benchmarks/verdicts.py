"""`make verdicts`: `compare` on the final outputs of honest runtimes, over the real models.

Each run is judged under its own arithmetic, and a reduced one also as if it were finer.
"""

import argparse
import importlib.util
import sys
import tempfile
import time
import timeit
import tracemalloc
from collections import Counter, defaultdict
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
from verdict_cases import MODELS, SEEDS, inputs_for, read

import twinfer
from support.models import QUANTIZED_MODELS
from twinfer_harness.bench.entrants import Setup, create_runner, peer_of
from twinfer_harness.cli.terminal import say
from twinfer_harness.compare import compare
from twinfer_harness.results.arithmetic import arithmetic_named
from twinfer_harness.selftest.dumps.imitation import imitate


def runtimes(source, network, is_quantized):
    """Each runtime's name, its arithmetic, and what loads it, if this machine can."""
    setup = Setup(source, shapes_of(network), 1)
    zeros = {name: np.zeros(setup.shapes[name], network.types[name].dtype) for name in setup.shapes}
    yield peer_of(source), "float32", partial(create_runner, peer_of(source), setup, zeros)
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
    for name in "float32", "tf32", "float16", "bfloat16":
        yield "PyTorch", name, None


def shapes_of(network):
    return {name: network.types[name].shape for name in network.inputs}


def litert(source):
    from support.tflite_models import run_litert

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


def as_file(name, scratch):
    """A path for the model, unless it is of the zoo, and its network."""
    source, network = read(name)
    if isinstance(source, onnx.ModelProto):
        onnx.save(source, source := str(scratch / "model.onnx"))
    return source, network


def seconds(work):
    """The least CPU time of three calls."""
    return min(timeit.repeat(work, timer=time.process_time, repeat=3, number=1))


def peak_memory(work):
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def cost(name, scratch):
    """A float32 verdict over a run of the reference. The memory includes loading the model."""
    source, network = as_file(name, scratch)
    inputs = inputs_for(network, 1)
    load = partial(twinfer.load, source, "reference", shapes=shapes_of(network))
    run = partial(load().run, inputs)
    judge = partial(compare, source, inputs | run())
    times = seconds(judge) / seconds(run)
    memory = peak_memory(judge) / peak_memory(lambda: load().run(inputs))
    say(f"{name}: {times:.1f} times the reference's time, {memory:.1f} times its memory")


def dumps(name, source, network, is_quantized, given):
    """Each run's runtime, arithmetic, seed and dump. Saved outputs spare the run."""
    path = given.outputs / f"{Path(name).name.removeprefix('zoo:')}.npz"
    saved = dict(np.load(path)) if path.exists() else {}
    for runtime, arithmetic, load in runtimes(source, network, is_quantized):
        if given.only and {runtime, arithmetic}.isdisjoint(given.only):
            continue
        loaded = load and cache(load)
        for seed in given.seeds:
            inputs = inputs_for(network, seed)
            keys = [f"{runtime} {arithmetic} {seed} {at}" for at in range(len(network.outputs))]
            if loaded and keys[0] not in saved:
                saved.update(zip(keys, map(np.array, loaded()(inputs))))
                np.savez(path, **saved)
            if keys[0] in saved:
                outputs = dict(zip(network.outputs, map(saved.get, keys)))
                yield runtime, arithmetic, seed, inputs | outputs


def measure(name, scratch, given):
    """The runtime and arithmetic of each run, with each thing that is counted about it."""
    source, network = as_file(name, scratch)
    is_quantized = name in QUANTIZED_MODELS or "quantized" in name
    for runtime, arithmetic, seed, dump in dumps(name, source, network, is_quantized, given):
        result = compare(source, dump, arithmetic=arithmetic, any_rounding=is_quantized)
        overflows = any("overflow, if" in finding.pattern for finding in result.findings)
        counted = ["overflows" if overflows else result.verdict.value]
        line = f"{result.verdict.value}, {described(result)}"
        if not (overflows or arithmetic.startswith("float32")):
            undeclared = compare(source, dump)
            counted += [f"undeclared {undeclared.verdict.value}", f"fits {undeclared.fits}"]
            if arithmetic == "bfloat16":
                as_half = compare(source, dump, arithmetic="float16")
                counted += [f"as float16 {as_half.verdict.value} and fits {as_half.fits}"]
            line += f"; {', '.join(counted[1:])}, {described(undeclared)}"
        say(f"{name}, {runtime}, {arithmetic}, seed {seed}: {line}")
        yield f"{runtime}, {arithmetic}", counted


def described(result):
    worst = max(result.judgements, key=lambda judgement: judgement.worst_ratio)
    text = f"{worst.worst_ratio:.2f} of the limit"
    if sizes := worst.sampled:
        text += f", drift {sizes.drift:.1e} of {sizes.expected:.1e} by {sizes.samples}"
    return text


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--only", nargs="+", default=[], help="Runtimes or arithmetics.")
    parser.add_argument("--outputs", type=Path, default=scratch, help="Keep the outputs here.")
    parser.add_argument("--cost", action="store_true", help="Measure time and memory instead.")
    given, rows = parser.parse_args(), defaultdict(Counter)
    for name in given.models:
        if given.cost:
            cost(name, scratch)
            continue
        for row, counted in measure(name, scratch, given):
            rows[row].update(counted)
    for row, counts in rows.items():
        say(f"{row}: {'; '.join(f'{what}: {count}' for what, count in sorted(counts.items()))}")
    return any(counts["disagree"] for counts in rows.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
