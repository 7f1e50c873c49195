"""`make bench`: a long recurrent layer, and models whose sizes depend on data."""

import time
from contextlib import ExitStack
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import twinfer
from support.models import detector_with_suppression
from support.recurrent import recurrent
from twinfer_harness.bench.entrants import Setup, available_threads
from twinfer_harness.bench.race import Entrant
from twinfer_harness.diffs.check import distance

pytestmark = pytest.mark.section("whole")

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@pytest.mark.parametrize(("batch", "hidden"), [(1, 64), (1, 256), (16, 256)])
def test_a_long_lstm(batch, hidden, tmp_path, bench):
    model, inputs = recurrent("LSTM", 1000, batch, hidden)
    onnx.save(model, path := tmp_path / "lstm.onnx")
    setup = Setup(str(path), {}, available_threads(), "cpu")
    with ExitStack() as stack:
        twin, peer = (Entrant(stack, name, setup, inputs) for name in ("opencl", "onnxruntime"))
        assert distance(twin.outputs[0], peer.outputs[0]) < 1e-4
        ours, theirs = bench.alternate(twin.round, peer.round)
    bench.row(f"LSTM of {hidden}, batch {batch}, 1,000 steps", "ms", ours, theirs, theirs / ours)


def test_loading_a_long_lstm(bench):
    def seconds(model):
        start = time.perf_counter()
        twinfer.load(model, device="cpu")
        return time.perf_counter() - start

    loads = [partial(seconds, recurrent("LSTM", steps, hidden=256)[0]) for steps in (1000, 10)]
    long, short = bench.alternate(*loads, rounds=9)
    bench.row("loading 1,000 steps, and 10", "ms", long, short, short / long)


def race_on(calls, path, name, bench):
    """All the calls in turn, once each capacity has been compiled."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = available_threads()
    session, model = onnxruntime.InferenceSession(path, options), twinfer.load(path, device="cpu")
    sizes = set()
    for inputs in calls:
        got, expected = list(model.run(inputs).values()), session.run(None, inputs)
        assert [y.shape for y in got] == [y.shape for y in expected]
        assert distance(got[0], expected[0]) < 1e-2
        sizes.add(got[-1].size)
    assert len(sizes) > 3

    def seconds(run):
        time.sleep(0.2)  # The other runtime's threads spin for a while.
        start = time.perf_counter()
        for inputs in calls:
            run(inputs)
        return (time.perf_counter() - start) / len(calls)

    peer = partial(session.run, None)
    ours, theirs = bench.alternate(partial(seconds, model.run), partial(seconds, peer))
    bench.row(name, "ms", ours, theirs, theirs / ours)


def test_piper_on_twelve_sentences(bench):
    """Its noise is scaled by zero, so that both runtimes have the same durations."""
    random, quiet = np.random.default_rng(0), np.float32([0, 1, 0])
    calls = [
        {"input": random.integers(1, 100, (1, n)), "input_lengths": np.array([n]), "scales": quiet}
        for n in range(35, 125, 8)
    ]
    race_on(calls, hf_hub_download(*PIPER), "Piper, 35 to 123 phonemes", bench)


def test_a_detector_on_twelve_images(tmp_path, bench):
    onnx.save(detector_with_suppression(100, least_score=0.1), path := tmp_path / "detector.onnx")
    blocks = np.random.default_rng(0).uniform(-1, 1, (12, 1, 3, 30, 40)).astype(np.float32)
    calls = [{"input": x.repeat(8, axis=2).repeat(8, axis=3)} for x in blocks]
    race_on(calls, path, "RFB-320 with its suppression", bench)
