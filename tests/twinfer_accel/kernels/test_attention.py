"""Attention as one step, packed weights and spare rows pass the three diffs, and faults do not."""

from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import pytest

import twinfer
from support.checking import Sketch, assert_agrees
from support.command_line import twinfer_command  # noqa: F401
from support.onnx_models import run_onnxruntime
from twinfer import ops
from twinfer.importers.lengths import masks
from twinfer_accel.kernels.cpu import attention, gemm, packed
from twinfer_accel.kernels.gpu.attention import long
from twinfer_harness.diffs.check import check
from twinfer_harness.inputs.language.decoders import Sizes, cache, decoder, tokens
from twinfer_harness.inputs.lengths import padded_case
from twinfer_harness.inputs.noise import noise
from twinfer_harness.verdict import Verdict

pytestmark = pytest.mark.full


def packed_weights(s, depth, columns):
    codes, zeros = (s.w(depth // each, columns, dtype="uint8") for each in (2, 16))
    return s.add(ops.Dequantize(4, 16, depth), codes, s.w(depth // 16, columns), zeros)


def softmax_steps(result):
    return [step.label for step in result.plan.steps if "Softmax" in step.label]


def attending(s, rows, keys, depth, columns, live=None):
    """Two heads on one set of keys, as PyTorch spells a softmax that may meet an empty row."""
    k, v = s.add(ops.Transpose((0, 2, 1)), s.x(1, keys, depth)), s.x(1, keys, columns)
    scores = s.f("add", s.add(ops.MatMul(), s.x(2, rows, depth), k), s.x(rows, keys))
    zero = s.constant(np.float32(0))
    if live is not None:
        is_live = np.arange(keys) < live
        scores = s.f("where", s.constant(is_live), scores, s.constant(np.float32(-np.inf)))
        v = s.f("where", s.constant(is_live[:, None]), v, zero)
    weights = s.add(ops.Softmax(2), scores)
    if live is None:
        weights = s.f("where", s.f("equal", weights, weights), weights, zero)
    return s.add(ops.MatMul(), weights, v)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_sizes_around_every_tile(lanes, require_device, monkeypatch):
    device = twinfer.backend("opencl", require_device("cpu")).device
    monkeypatch.setattr(device, "target", replace(device.target, lanes=lanes))
    s = Sketch()
    sizes = [(1, 13, 5, 7), (2, 24, 16, 72, 9), (9, 33, 3, 6), (35, 70, 12, 8, 33), (16, 2, 8, 1)]
    products = (s.add(ops.MatMul(), s.x(rows, 48), packed_weights(s, 48, 77)) for rows in (2, 37))
    network = s.done(*(attending(s, *each) for each in sizes), *products)
    result = assert_agrees(network, "cpu", noise(network, 0))
    assert [label.count("MatMul") for label in softmax_steps(result)] == [2] * len(sizes)


def test_a_gpu_stores_no_scores_past_its_share(gpu_device, monkeypatch):
    monkeypatch.setattr(long, "STORED_SCORES", 0)
    s = Sketch()
    sizes = [(2, 24, 16, 72, 9), (9, 33, 3, 6), (35, 70, 12, 8, 33)]
    network = s.done(*(attending(s, *each) for each in sizes))
    result = assert_agrees(network, gpu_device, noise(network, 0))
    assert [label.count("MatMul") for label in softmax_steps(result)] == [2] * len(sizes)


@pytest.mark.parametrize("spelling", ["pytorch", "onnxruntime"])
def test_a_long_prompt_on_a_gpu(spelling, gpu_device, monkeypatch):
    monkeypatch.setattr(long, "STORED_SCORES", 0)
    network, inputs = padded_case(decoder(spelling), tokens(0, 19) | cache(0))
    result = assert_agrees(network, gpu_device, inputs)
    assert {label.count("MatMul") for label in softmax_steps(result)} == {2}

    monkeypatch.setattr(long.LongAttention, "_mapped", lambda self, maker, value, *_: value)
    assert check(network, twinfer.backend("opencl", gpu_device), inputs).verdict is Verdict.DISAGREE


def test_rows_that_are_all_masked_stay_nan(require_device):
    s = Sketch()
    network = s.done(attending(s, 1, 8, 4, 4, live=0), attending(s, 16, 8, 4, 4, live=0))
    outputs = twinfer.load(network, device=require_device("cpu")).run(noise(network, 0))
    assert all(np.isnan(y).all() for y in outputs.values())


@pytest.mark.parametrize(
    ("spelling", "held", "count", "name"),
    [("pytorch", 1030, 1, "cpu"), ("onnxruntime", 9, 19, "cpu"), ("onnxruntime", 9, 1, "emulated")],
)
def test_a_padded_decoder_agrees(spelling, held, count, name, require_device):
    proto = decoder(spelling, four_bit=True)
    network, inputs = padded_case(proto, tokens(held, count) | cache(held))
    assert np.isnan(inputs["past_key_values.0.key"][:, :, held:]).all()
    assert_agrees(network, require_device(name), inputs)


@pytest.mark.parametrize("spelling", ["pytorch", "onnxruntime"])
def test_a_rotary_embedding_is_one_step(spelling, require_device):
    network, inputs = padded_case(decoder(spelling), tokens(9, 5) | cache(9))
    steps = assert_agrees(network, require_device("cpu"), inputs).plan.steps
    assert not any("Neg" in step.label for step in steps)
    assert sum("Slice+Mul" in step.label for step in steps) == 2


@pytest.mark.parametrize("length", [3, 7, 128])
def test_spare_rows_skip_their_norm_and_activation(length, require_device):
    proto = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 20]>
        graph (float[2, T, 20] x) => (float[2, T, 20] y) {
            first = MatMul(x, w)
            normed = LayerNormalization(first, gain, gain)
            wide = MatMul(normed, w)
            active = Gelu(wide)
            y = MatMul(active, w)
        }
    """)
    random = np.random.default_rng(0)
    for name, shape in ("gain", 20), ("w", (20, 20)):
        values = random.standard_normal(shape, np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    network, inputs = padded_case(proto, {"x": random.standard_normal((2, length, 20), np.float32)})
    steps = assert_agrees(network, require_device("cpu"), inputs).plan.steps
    masked = [step.label for step in steps if step.label.endswith("Where")]
    assert [("Normalize" in label, "Erf" in label) for label in masked][1:3] == [(1, 0), (0, 1)]
    assert masked[0] == "MatMul+Where"


@pytest.mark.parametrize("spelling", ["pytorch", "onnxruntime"])
def test_no_step_stores_a_mask_of_queries_by_keys(spelling, require_device, monkeypatch):
    monkeypatch.setattr(masks, "LEAST_ELEMENTS", 256 * 256)
    sizes = Sizes(layers=2)
    inputs = tokens(0, 130, sizes=sizes) | cache(0, sizes=sizes)
    network, inputs = padded_case(decoder(spelling, sizes=sizes), inputs)
    assert_agrees(network, require_device("cpu"), inputs)
    plan = twinfer.load(network, device="cpu").compiled.plan
    assert all(x.info.shape[-2:] != (256, 256) for x in plan.tensors.values())
    live = twinfer.load(network, "reference").run(inputs)["logits"][:, :130]
    expected = run_onnxruntime(
        decoder(spelling, sizes=sizes), tokens(0, 130) | cache(0, sizes=sizes)
    )
    np.testing.assert_allclose(live, expected["logits"], atol=1e-4)


def one_key_too_few(monkeypatch):
    find = attention._Writer._find_live_keys

    def wrong(self):
        find(self)
        self.live -= 1

    monkeypatch.setattr(attention._Writer, "_find_live_keys", wrong)


def first_blocks_scale(monkeypatch):
    factors = packed.Strips.factors
    monkeypatch.setattr(packed.Strips, "factors", lambda s, at, block: factors(s, at, block * 0))


def tile_left_out_for_its_last_row(monkeypatch):
    wanted = gemm.wanted_rows
    monkeypatch.setattr(gemm, "wanted_rows", lambda kernel, rows: wanted(kernel, rows[-1:]))


def activation_left_out_for_its_last_row(monkeypatch):
    any_row = gemm.any_row
    monkeypatch.setattr(
        gemm, "any_row", lambda kernel, mask, rows: any_row(kernel, mask, rows[-1:])
    )


@pytest.mark.parametrize(
    "plant",
    [
        one_key_too_few,
        first_blocks_scale,
        tile_left_out_for_its_last_row,
        activation_left_out_for_its_last_row,
    ],
)
def test_a_planted_fault_is_found(plant, require_device, monkeypatch):
    network, inputs = padded_case(decoder("onnxruntime", four_bit=True), tokens(0, 11) | cache(0))
    plant(monkeypatch)
    result = check(network, twinfer.backend("opencl", require_device("cpu")), inputs)
    assert result.verdict is Verdict.DISAGREE


def test_the_command_checks_the_padded_plan(twinfer_command, tmp_path):  # noqa: F811
    model, inputs = tmp_path / "decoder.onnx", tmp_path / "inputs.npz"
    onnx.save(decoder("pytorch"), model)
    words = "check", model, "--backend", "reference", "--input", inputs, "--follow-lengths"
    np.savez(inputs, **tokens(5, 1), **cache(5))
    assert twinfer_command(*words).status == 0
    np.savez(inputs, **tokens(0, 1), **cache(0))
    outcome = twinfer_command(*words)
    assert outcome.status == 2
    assert "no length" in outcome.err
