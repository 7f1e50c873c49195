"""`make bench-gpu`: the OpenCL twin on a GPU, beside PyTorch and tinygrad.

A time runs from the call until the device is done. It is the median over alternating rounds of
each round's median, after a warm-up. Every runtime's result is held against ours.
"""

import argparse
import importlib.util
import os
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import gpu_peers
import gpu_transformers

import twinfer
from support.models import model_source
from support.more_models import MINILM_SHAPES, minilm
from twinfer.importers import zoo
from twinfer_harness.cli.terminal import say, table
from twinfer_harness.diffs.check import distance
from twinfer_harness.inputs.generated import generate_inputs

TARGETS = {
    ("resnet50", "float32", 1): 1.5,
    ("resnet50", "float32", 32): 1.0,
    ("resnet50", "float16", 32): 1.6,
    ("mobilenet_v2", "float32", 1): 2.5,
    ("mobilenet_v2", "float32", 32): 1.5,
    ("mobilenet_v2", "float16", 32): 1.0,
    ("vit_b_16", "float32", 16): 1.5,
    ("vit_b_16", "float16", 16): 1.0,
    ("bert_base", "float32", 16): 1.5,
    ("bert_base", "float16", 16): 1.0,
    ("bert_base", "float16", 1): 1.2,
}
MINILM = "MiniLM, 128 tokens"
DRIFT = {"float32": 1e-3, "float16": 1e-1}
HEADER = ("network", "precision", "batch", "ms", "untuned", "with transfers")
HEADER += ("PyTorch", "speed-up", "target", "tinygrad", "speed-up")
ROUNDS, ROUND_SECONDS = 5, 0.08


def milliseconds(runs):
    rounds = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            times = []
            while sum(times) < ROUND_SECONDS or len(times) < 8:
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
            rounds[name].append(statistics.median(times[len(times) // 2 :]))
    return {name: statistics.median(medians) * 1e3 for name, medians in rounds.items()}


def ours(backend, network, inputs, precision):
    """Three ways to run, and the first output."""

    def resident(model):
        held = model.on_device()
        for name, array in inputs.items():
            with held.inputs[name].mapped() as elements:
                elements[...] = array
        held.run()
        with next(iter(held.outputs.values())).mapped() as elements:
            return held.run, elements.copy()

    model, target = twinfer.load(network, backend, precision=precision), backend.device.target
    tuned, result = resident(model)
    backend.device.target = replace(target, tuned={})
    untuned, other = resident(twinfer.load(network, backend, precision=precision))
    backend.device.target = target
    assert distance(other, result) < DRIFT[precision]
    assert distance(next(iter(model.run(inputs).values())), result) == 0
    return {"ms": tuned, "untuned": untuned, "with transfers": lambda: model.run(inputs)}, result


def configurations():
    """The name, precision and batch of each row."""
    found = [*TARGETS, *((MINILM, precision, 1) for precision in DRIFT)]
    return [*found, ("mobilenet_v2", "uint8", 1)] if os.environ.get("TWINFER_MODELS") else found


def subject(name, precision, batch, minilm_path):
    """A row's network and its inputs."""
    if name in gpu_transformers.NETWORKS:
        network = twinfer.read_model(gpu_transformers.as_onnx(name, batch))
        return network, gpu_transformers.example_inputs(name, batch)
    if name == MINILM:
        network = twinfer.read_model(minilm_path or minilm("model.onnx"), MINILM_SHAPES)
    elif precision == "uint8":
        network = twinfer.read_model(model_source("mobilenet_v2_1.0_224_quant.tflite"))
    else:
        network = twinfer.read_model(f"zoo:{name}", {"input": (batch, 3, 224, 224)})
    return network, generate_inputs(network, 0)


def peers_of(backend, name, network, inputs, precision):
    """Each peer that is installed, as a run and its result."""
    x, peers = next(iter(inputs.values())), {}
    has_torch, has_tinygrad = map(importlib.util.find_spec, ("torch", "tinygrad"))
    if name in gpu_transformers.NETWORKS:
        return {"torch": gpu_peers.transformer(name, inputs, precision)} if has_torch else {}
    if has_torch:
        peers["torch"] = gpu_peers.cudnn(network, x, precision, channels_last=False)
        peers["torch NHWC"] = gpu_peers.cudnn(network, x, precision, channels_last=True)
    if has_tinygrad and len(x) == 1:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            path.write_bytes(zoo.generate(name).SerializeToString())
            *peers["tinygrad"], device = gpu_peers.tinygrad(path, x)
        assert device == backend.device.entry.name, f"tinygrad took {device}; set OCL_ICD_VENDORS"
    return peers


def row(backend, name, precision, batch, minilm_path):
    network, inputs = subject(name, precision, batch, minilm_path)
    runs, result = ours(backend, network, inputs, precision if precision in DRIFT else "float32")
    target = TARGETS.get((name, precision, batch))
    peers = peers_of(backend, name, network, inputs, precision) if target else {}
    for peer, (run, theirs) in peers.items():
        assert distance(theirs, result) < DRIFT[precision], peer
        runs[peer] = run
    times = milliseconds(runs)
    torch = min((ms for way, ms in times.items() if way.startswith("torch")), default=None)

    def beside(peer):
        return [f"{peer:.3f}", f"{peer / times['ms']:.2f}×"] if peer else ["-", "-"]

    own = (f"{times[way]:.3f}" for way in HEADER[3:6])
    goal = f"{target}×" if target else "-"
    return [name, precision, batch, *own, *beside(torch), goal, *beside(times.get("tinygrad"))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minilm", help="all-MiniLM-L6-v2 as ONNX, instead of fetching it")
    parser.add_argument("--only", default="", help="the rows whose network's name holds this text")
    arguments = parser.parse_args()
    backend, rows = twinfer.backend("opencl", "gpu"), []
    for name, precision, batch in configurations():
        if arguments.only in name:
            rows.append(row(backend, name, precision, batch, arguments.minilm))
            say("  ".join(map(str, rows[-1])), stderr=True)
    say(f"{backend}; inline PTX: {', '.join(sorted(backend.device.target.features)) or 'none'}")
    table(HEADER, rows, range(2, len(HEADER)))


if __name__ == "__main__":
    main()
