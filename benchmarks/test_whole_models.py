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
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"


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


def loaded_by_both(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = available_threads()
    return onnxruntime.InferenceSession(path, options), twinfer.load(path, device="cpu")


def race_on(calls, path, name, bench):
    """All the calls in turn, once each capacity has been compiled."""
    session, model = loaded_by_both(path)
    sizes = set()
    for inputs in calls:
        got, expected = list(model.run(inputs).values()), session.run(None, inputs)
        assert [y.shape for y in got] == [y.shape for y in expected]
        assert distance(got[0], expected[0]) < 1e-2
        sizes.add(got[-1].size)
    assert len(sizes) > 3
    race(calls, session, model, name, bench)


def race(calls, session, model, name, bench):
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


def cut_at_the_spectrum(model):
    """Its readers take the input `given`, and the model's own spectrum is the second output."""
    (spectrum,) = (node.output[0] for node in model.graph.node if node.op_type == "STFT")
    for node in model.graph.node:
        node.input[:] = ["given" if name == spectrum else name for name in node.input]
    declared = partial(onnx.helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    model.graph.input.append(declared("given", shape=[1, "frames", 11, 2]))
    model.graph.output.append(declared(spectrum, shape=None))
    return spectrum


def test_kokoro_given_the_same_phases(tmp_path, bench):
    """Its decoder reads the phases of silent frequencies, which are rounding's own random draws."""
    model, random = onnx.load(hf_hub_download(*KOKORO)), np.random.default_rng(0)
    inputs = {
        "input_ids": np.int64([[0, *random.integers(43, 160, 14), 0]]),
        "style": random.normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.float32([1]),
    }
    whole = onnxruntime.InferenceSession(hf_hub_download(*KOKORO))
    frames = whole.run(None, inputs)[0].size // 5 + 1
    spectrum, path = cut_at_the_spectrum(model), tmp_path / "kokoro.onnx"
    onnx.save(model, path)
    session, twin = loaded_by_both(path)
    (given,) = session.run([spectrum], inputs | {"given": np.ones((1, frames, 11, 2), np.float32)})
    inputs["given"] = given
    of_waveform, of_spectrum = map(distance, twin.run(inputs).values(), session.run(None, inputs))
    assert of_waveform < 1e-3
    # The source's angles reach 7,000, so ONNX Runtime's optimiser alone moves it by 1.4%.
    assert of_spectrum < 3e-2
    race([inputs], session, twin, "Kokoro, 16 phonemes", bench)


def test_a_detector_on_twelve_images(tmp_path, bench):
    onnx.save(detector_with_suppression(100, least_score=0.1), path := tmp_path / "detector.onnx")
    blocks = np.random.default_rng(0).uniform(-1, 1, (12, 1, 3, 30, 40)).astype(np.float32)
    calls = [{"input": x.repeat(8, axis=2).repeat(8, axis=3)} for x in blocks]
    race_on(calls, path, "RFB-320 with its suppression", bench)
