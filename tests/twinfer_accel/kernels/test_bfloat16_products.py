"""Arm's products of bfloat16: with the instruction on a CPU that has it, and else in plain C."""

import numpy as np
import pytest

import twinfer
from support.checking import Sketch, assert_agrees
from support.other_cpus import imitate
from twinfer import ops
from twinfer_accel.kernels.cpu import arm
from twinfer_accel.kernels.cpu.bfloat16_gemm import _Block
from twinfer_harness.diffs.check import check
from twinfer_harness.verdict import Verdict

BFLOAT16 = twinfer.Options(precision="bfloat16")


@pytest.fixture(autouse=True)
def _with_the_instruction(monkeypatch):
    if arm.BRAIN_FLOATS not in twinfer.backend("opencl", "cpu").device.target.features:
        imitate(monkeypatch, lanes=4, registers=32, features=arm.FEATURES)


def stored(s, *shape):
    """A tensor that one step leaves for the next, so that it has the narrow type."""
    return s.add(ops.Softmax(len(shape) - 1), s.x(*shape))


def dense():
    s = Sketch()
    return s.done(s.add(ops.MatMul(), stored(s, 11, 37), s.w(37, 13)))


def steps_with_the_instruction(network, options):
    backend = twinfer.backend("opencl", "cpu")
    plan = twinfer.api.compiled.CompiledModel(network, [backend], options).plan
    return sum("bfmmla" in backend.write_code(step.group) for step in plan.steps if step.group)


@pytest.mark.parametrize("precision", ["float32", "tf32", "float16", "bfloat16"])
def test_only_that_precision_takes_the_instruction(precision):
    options = twinfer.Options(precision=precision)
    assert steps_with_the_instruction(dense(), options) == (precision == "bfloat16")


def test_an_input_in_float32_is_not_rounded():
    s = Sketch()
    network = s.done(s.add(ops.MatMul(), s.x(11, 37), s.w(37, 13)))
    assert not steps_with_the_instruction(network, BFLOAT16)


@pytest.mark.full
def test_sizes_around_every_tile():
    s = Sketch()
    image, pads = stored(s, 1, 5, 7, 10), ((1, 2), (2, 0))
    network = s.done(
        s.add(ops.MatMul(), stored(s, 1, 1030), s.w(1030, 43)),
        s.add(ops.MatMul(), stored(s, 2, 3, 3), s.w(2, 3, 21)),
        s.relu(s.conv(image, 19, (3, 3), strides=(2, 1), pads=pads)),
        s.conv(image, 18, (1, 2), groups=2, dilations=(1, 2)),
    )
    assert steps_with_the_instruction(network, BFLOAT16) == 4
    assert_agrees(network, "cpu", options=BFLOAT16)


@pytest.mark.full
def test_whole_numbers_are_exact_and_extremes_stay_in_their_row():
    s = Sketch()
    x, w = (np.float32(s.random.integers(-16, 16, shape)) for shape in [(7, 9), (9, 9)])
    same = s.add(ops.MatMul(), s.input("x", (7, 1, 9)), s.input("one", (9, 9)))
    network = s.done(s.add(ops.MatMul(), same, s.constant(w)))
    assert steps_with_the_instruction(network, BFLOAT16) == 1
    x[2, 0], x[5] = np.nan, x[5] * 2.0**-133
    inputs = {"x": x[:, None], "one": np.eye(9, dtype=np.float32)}
    (found,) = twinfer.load(network, device="cpu", precision="bfloat16").run(inputs).values()
    np.testing.assert_array_equal(np.delete(found[:, 0], 5, 0), np.delete(x @ w, 5, 0))
    assert_agrees(network, "cpu", inputs, options=BFLOAT16)


@pytest.mark.full
def test_check_finds_a_lost_term(monkeypatch):
    def fill(block, batch, row, place, whole=_Block.fill):
        whole(block, batch, row, place)
        block.code.line(f"{block._at(place * block.length + 36, 1)} = 0;")

    monkeypatch.setattr(_Block, "fill", fill)
    found = check(dense(), twinfer.backend("opencl", "cpu"), options=BFLOAT16)
    assert found.verdict is Verdict.DISAGREE
