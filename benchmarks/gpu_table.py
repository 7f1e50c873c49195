"""`make bench-gpu`: the OpenCL twin on a GPU, beside PyTorch and tinygrad.

A time runs from the call until the device is done. It is the median over alternating rounds of
each round's median, after a warm-up. Every runtime's result is held against ours.
"""

import argparse
import importlib.util
import os
import re
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import gpu_decoder
import gpu_peers
import gpu_transformers

import twinfer
from support.models import model_source
from support.more_models import MINILM_SHAPES, minilm
from twinfer.importers import zoo
from twinfer_accel.tuning.peaks import measure_peaks
from twinfer_harness.cli.terminal import say, table
from twinfer_harness.diffs.check import distance
from twinfer_harness.inputs.language import decoders
from twinfer_harness.inputs.noise import noise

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
    ("vit_b_16", "tf32", 16): None,
    ("vit_b_16", "bfloat16", 16): None,
}
DECODER_TARGETS = {"float16": "2.0×, 60% of the bandwidth", "4-bit": "1.5× our float16"}
MINILM = "MiniLM, 128 tokens"
DRIFT = {"float32": 1e-3, "tf32": 1e-1, "float16": 1e-1, "bfloat16": 2e-1}
MINILM_PRECISIONS = ("float32", "float16")
HEADER = ("network", "precision", "batch", "ms", "untuned", "with transfers")
HEADER += ("PyTorch", "speed-up", "target", "torch.compile", "speed-up", "tinygrad", "speed-up")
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


def resident(model, inputs):
    """A run with all on the device, and its first output."""
    held = model.on_device()
    for name, array in inputs.items():
        with held.inputs[name].mapped() as elements:
            elements[...] = array
    held.run()
    with next(iter(held.outputs.values())).mapped() as elements:
        return held.run, elements.copy()


def ours(backend, network, inputs, precision):
    """Three ways to run, and the first output."""

    model, target = twinfer.load(network, backend, precision=precision), backend.device.target
    tuned, result = resident(model, inputs)
    backend.device.target = replace(target, tuned={})
    untuned, other = resident(twinfer.load(network, backend, precision=precision), inputs)
    backend.device.target = target
    assert distance(other, result) < DRIFT[precision]
    assert distance(next(iter(model.run(inputs).values())), result) == 0
    return {"ms": tuned, "untuned": untuned, "with transfers": lambda: model.run(inputs)}, result


def configurations():
    """The name, precision and batch of each row."""
    found = [*TARGETS, *((MINILM, precision, 1) for precision in MINILM_PRECISIONS)]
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
    return network, noise(network, 0)


def torch_ways(compiles):
    """Whether each of PyTorch's columns is compiled."""
    if not importlib.util.find_spec("torch"):
        return {}
    return {"torch": False, "compiled": True} if compiles else {"torch": False}


def peers_of(backend, name, network, inputs, precision, compiles):
    """Each peer that is installed, as a run and its result."""
    x, peers = next(iter(inputs.values())), {}
    has_torch, has_tinygrad = map(importlib.util.find_spec, ("torch", "tinygrad"))
    if name in gpu_transformers.NETWORKS:
        ways = torch_ways(compiles).items()
        return {way: gpu_peers.transformer(name, inputs, precision, x) for way, x in ways}
    if has_torch and compiles:
        peers["compiled"] = gpu_peers.cudnn(
            network, x, precision, channels_last=True, compiled=True
        )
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


def cells(times, target):
    torch = min((ms for way, ms in times.items() if way.startswith("torch")), default=None)

    def beside(peer):
        return [f"{peer:.3f}", f"{peer / times['ms']:.2f}×"] if peer else ["-", "-"]

    own = (f"{times[way]:.3f}" if way in times else "-" for way in HEADER[3:6])
    others = *beside(times.get("compiled")), *beside(times.get("tinygrad"))
    return [*own, *beside(torch), target or "-", *others]


def row(backend, name, precision, batch, options):
    network, inputs = subject(name, precision, batch, options.minilm)
    runs, result = ours(backend, network, inputs, precision if precision in DRIFT else "float32")
    if (name, precision, batch) in TARGETS:
        peers = peers_of(backend, name, network, inputs, precision, options.compile)
        for peer, (run, theirs) in peers.items():
            assert distance(theirs, result) < DRIFT[precision], peer
            runs[peer] = run
    target = TARGETS.get((name, precision, batch))
    return [name, precision, batch, *cells(milliseconds(runs), target and f"{target}×")]


def decoder_runs(backend, weights, compiles):
    """Our two ways and PyTorch's, and the bytes of the weights.

    Ours run the network that serves every length. With transfers, each run is a sequence's next.
    """
    inputs, is_packed = gpu_decoder.example_inputs(), weights == "4-bit"
    with tempfile.TemporaryDirectory() as folder:
        path, nodes, constants = gpu_decoder.write(folder, is_packed)
        model = twinfer.load(path, backend, precision="float16")
        sequence = model.sequence()
        result = sequence.run(inputs)["logits"]
    call = model.padded_call({name: x.shape for name, x in inputs.items()})
    run, same = resident(call.model, call.padded(inputs))
    assert distance(same, result) == 0
    tokens = [decoders.tokens(held, 1) for held in range(gpu_decoder.HELD + 1, 1024)]
    runs = {"ms": run, "with transfers": lambda: sequence.run(tokens.pop(0))}
    for way, compiled in {} if is_packed else torch_ways(compiles).items():
        forward = gpu_decoder.in_torch(nodes, constants, inputs)
        runs[way], theirs = gpu_peers.as_graph(forward, compiled)
        assert distance(theirs, result) < DRIFT["float16"], way
    return runs, gpu_decoder.weight_bytes(nodes, constants, itemsize=2)


def decoder_row(backend, weights, options):
    runs, size = decoder_runs(backend, weights, options.compile)
    times, bandwidth = milliseconds(runs), measure_peaks(backend.device).bytes
    share = size / (times["ms"] / 1e3) / bandwidth
    say(f"{size / 1e9:.2f} GB of weights at {share:.0%} of {bandwidth / 1e9:,.0f} GB/s")
    return [gpu_decoder.NAME, weights, 1, *cells(times, DECODER_TARGETS[weights])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minilm", help="all-MiniLM-L6-v2 as ONNX, instead of fetching it")
    parser.add_argument("--only", default="", help="a pattern for rows, as 'bert_base float16 1$'")
    parser.add_argument("--compile", action="store_true", help="add torch.compile, which is slow")
    options = parser.parse_args()
    backend, rows = twinfer.backend("opencl", "gpu"), []
    makers = {x: partial(row, backend, *x) for x in configurations()}
    makers |= {(gpu_decoder.NAME, x, 1): partial(decoder_row, backend, x) for x in DECODER_TARGETS}
    for words, make in makers.items():
        if re.search(options.only, " ".join(map(str, words))):
            rows.append(make(options))
            say("  ".join(map(str, rows[-1])), stderr=True)
    say(f"{backend}; inline PTX: {', '.join(sorted(backend.device.target.features)) or 'none'}")
    table(HEADER, rows, range(2, len(HEADER)))


if __name__ == "__main__":
    main()
