"""`make bench-gpu`: the OpenCL twin on a GPU, beside PyTorch with cuDNN and tinygrad.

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

import twinfer
from twinfer.importers import zoo
from twinfer_harness.cli.terminal import say, table
from twinfer_harness.diffs.check import distance
from twinfer_harness.inputs.generated import generate_inputs

TARGETS = {
    ("resnet50", "float32", 1): 1.5,
    ("resnet50", "float32", 32): 1.0,
    ("resnet50", "float16", 32): 0.7,
    ("mobilenet_v2", "float32", 1): 1.0,
    ("mobilenet_v2", "float32", 32): 1.5,
    ("mobilenet_v2", "float16", 32): 1.0,
}
DRIFT = {"float32": 1e-3, "float16": 1e-1}
HEADER = ("network", "precision", "batch", "ms", "untuned", "with transfers")
HEADER += ("cuDNN", "speed-up", "target", "tinygrad", "speed-up")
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


def row(backend, name, network, precision, target=None):
    say(f"Timing {name} in {precision}", stderr=True)
    inputs = generate_inputs(network, 0)
    x = next(iter(inputs.values()))
    runs, result = ours(backend, network, inputs, precision)
    peers = {}
    if target and importlib.util.find_spec("torch"):
        peers["NCHW"] = gpu_peers.cudnn(network, x, precision, channels_last=False)
        peers["NHWC"] = gpu_peers.cudnn(network, x, precision, channels_last=True)
    if target and len(x) == 1 and importlib.util.find_spec("tinygrad"):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            path.write_bytes(zoo.generate(name).SerializeToString())
            *peers["tinygrad"], device = gpu_peers.tinygrad(path, x)
        assert device == backend.device.entry.name, f"tinygrad took {device}; set OCL_ICD_VENDORS"
    for peer, (run, theirs) in peers.items():
        assert distance(theirs, result) < DRIFT[precision], peer
        runs[peer] = run
    times = milliseconds(runs)
    cudnn = min(times["NCHW"], times["NHWC"]) if "NCHW" in times else None

    def beside(peer):
        return [f"{peer:.3f}", f"{peer / times['ms']:.2f}×"] if peer else ["-", "-"]

    own = (f"{times[way]:.3f}" for way in HEADER[3:6])
    goal = f"{target}×" if target else "-"
    return [name, precision, len(x), *own, *beside(cudnn), goal, *beside(times.get("tinygrad"))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minilm", help="all-MiniLM-L6-v2 as ONNX, instead of fetching it")
    arguments = parser.parse_args()
    from support.more_models import MINILM_SHAPES, minilm

    backend, rows = twinfer.backend("opencl", "gpu"), []
    for (name, precision, batch), target in TARGETS.items():
        network = twinfer.read_model(f"zoo:{name}", {"input": (batch, 3, 224, 224)})
        rows.append(row(backend, name, network, precision, target))
    network = twinfer.read_model(arguments.minilm or minilm("model.onnx"), MINILM_SHAPES)
    rows += [row(backend, "MiniLM, 128 tokens", network, precision) for precision in DRIFT]
    if folder := os.environ.get("TWINFER_MODELS"):
        network = twinfer.read_model(Path(folder, "mobilenet_v2_1.0_224_quant.tflite"))
        rows.append(row(backend, "mobilenet_v2", network, "float32"))
        rows[-1][1] = "uint8"
    say(f"{backend}; inline PTX: {', '.join(sorted(backend.device.target.features)) or 'none'}")
    table(HEADER, rows, range(2, len(HEADER)))


if __name__ == "__main__":
    main()
