"""`make bench`: a decoder with the sizes of SmolLM2-135M, and MiniLM on many lengths."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import twinfer
from support import llama_peer
from support.more_models import minilm
from twinfer.compiler.pipeline import make_plan
from twinfer_harness.bench.entrants import available_threads
from twinfer_harness.diffs.check import distance
from twinfer_harness.inputs.language.decoders import SPELLINGS, Sizes, cache, decoder, tokens
from twinfer_harness.inputs.lengths import padded_case

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc"),
    pytest.mark.section("language"),
]

SMOL = Sizes(vocabulary=49152, layers=30, heads=9, groups=3, channels=64, hidden=1536)


def generation_figures(runtime, path):
    program = Path(__file__).with_name("generation.py")
    command = [sys.executable, program, runtime, path, str(available_threads())]
    return json.loads(subprocess.check_output(command))


@pytest.mark.parametrize("four_bit", [False, True], ids=["float32", "4-bit"])
def test_generation(four_bit, tmp_path, bench):
    path, figures = tmp_path / "decoder.onnx", {}
    path.write_bytes(decoder("onnxruntime", four_bit, SMOL).SerializeToString())

    def seconds(runtime):
        figures[runtime] = generation_figures(runtime, path)
        return figures[runtime]["token"]

    times = bench.alternate(partial(seconds, "twinfer"), partial(seconds, "onnxruntime"), rounds=2)
    ours, theirs = figures["twinfer"], figures["onnxruntime"]
    assert distance(np.array(ours["logits"]), np.array(theirs["logits"])) < 1e-3
    name = "4-bit" if four_bit else "float32"
    bench.row(f"{name}, a token", "ms", *times, times[1] / times[0])
    for key, work in ("prompt", "128 tokens at once"), ("first", "first token of a new process"):
        pair = ours[key] * 1e3, theirs[key] * 1e3
        bench.row(f"{name}, {work}", "ms", *pair, pair[1] / pair[0])
    bench.row(f"{name}, peak memory", "MiB", ours["peak"], theirs["peak"])


@pytest.mark.section("bytes")
def test_generation_with_activations_in_bytes(tmp_path, bench):
    path, theirs = tmp_path / "decoder.onnx", tmp_path / "decoder.gguf"
    path.write_bytes(decoder("onnxruntime", True, SMOL, accuracy_level=4).SerializeToString())
    entrants = {x: partial(generation_figures, x, path) for x in ("twinfer", "onnxruntime")}
    if shutil.which(llama_peer.PROGRAM):
        llama_peer.write(theirs, SMOL)
        entrants["llama.cpp"] = partial(llama_peer.figures, theirs, available_threads())
    rounds = []

    def one_round():
        rounds.append({name: figures() for name, figures in entrants.items()})
        return rounds[-1]["twinfer"]["token"]

    bench.alternate(one_round)
    first = (np.array(rounds[0][name]["logits"][0]) for name in ("twinfer", "onnxruntime"))
    assert distance(*first) < 0.1
    for key, work in ("token", "a token"), ("prompt", "128 tokens at once"):
        times = {x: statistics.median(each[x][key] for each in rounds) * 1e3 for x in entrants}
        ours = times.pop("twinfer")
        for peer, other in times.items():
            bench.row(f"{work}, beside {peer}", "ms", ours, other, other / ours)
    if "llama.cpp" not in entrants:
        bench.missing(f"llama.cpp's {llama_peer.PROGRAM} is not on the path")


def test_sentences_of_fifty_lengths(bench):
    path, options = minilm("model.onnx"), onnxruntime.SessionOptions()
    options.intra_op_num_threads = available_threads()
    session, model = onnxruntime.InferenceSession(path, options), twinfer.load(path, device="cpu")
    random = np.random.default_rng(0)
    sentences = [
        {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        for ids in (random.integers(1000, 20000, (1, n)) for n in random.permutation(50) + 8)
    ]

    def seconds(run):
        time.sleep(0.2)  # The other runtime's threads spin for a while.
        start = time.perf_counter()
        for inputs in sentences:
            run(inputs)
        return time.perf_counter() - start

    (result,) = model.run(sentences[0]).values()
    assert distance(result, session.run(None, sentences[0])[0]) < 1e-3
    peer = partial(session.run, None)
    ours, theirs = bench.alternate(partial(seconds, model.run), partial(seconds, peer))
    bench.row("MiniLM, 8 to 57 tokens", "ms", ours, theirs, theirs / ours)


def test_memory_over_two_thousand_tokens(bench):
    """The cache lies in buffers of its capacity, so anything else that grows is a leak."""
    sizes = replace(SMOL, vocabulary=4096, layers=4, positions=4096)
    model = twinfer.load(decoder("pytorch", sizes=sizes), device="cpu")

    def generate():
        sequence, mib = model.sequence(), []
        sequence.run(tokens(0, 2, sizes=sizes))
        for held in range(2, 2002):
            sequence.run(tokens(held, 1, sizes=sizes))
            mib.append(anonymous_mib())
        return mib

    generate()  # It compiles each capacity.
    mib = generate()
    cache_mib = len(sizes.caches) * sizes.groups * 2048 * sizes.channels * 4 / 2**20
    bench.row("growth over 2,000 tokens, and the cache", "MiB", mib[-1] - mib[9], cache_mib)
    assert mib[-1] - mib[9] < cache_mib + 2


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("device", ["cpu", "emulated"])
def test_memory_of_attention(spelling, device, bench):
    def arena_mib(length):
        sizes = replace(SMOL, vocabulary=576, layers=1, positions=length)
        inputs = tokens(0, length, sizes=sizes) | cache(0, sizes=sizes)
        network, _ = padded_case(decoder(spelling, sizes=sizes), inputs)
        optimized = twinfer.optimize(network, [twinfer.backend("opencl", device)])
        return make_plan(optimized, builds=False).arena_size / 2**20

    short, long = arena_mib(409), arena_mib(4090)
    bench.row(
        f"{spelling}, {device}, arena for 4,090 and 409 tokens", "MiB", long, short, long / short
    )


def anonymous_mib():
    with open("/proc/self/status") as status:
        return next(int(x.split()[1]) for x in status if x.startswith("RssAnon")) / 1024
