"""The pattern that a failing tensor is given, and those that it must not be given."""

import numpy as np
import pytest

from twinfer.graph import ops
from twinfer.graph.builder import NetworkBuilder
from twinfer.graph.network import Derivation
from twinfer.graph.ops import Function, Rounding
from twinfer.graph.types import DataLayout
from twinfer.numpy_backend.operators import evaluate_network
from twinfer_harness.diffs.values import ValueJudge
from twinfer_harness.verdict import Verdict

POISON = np.frombuffer(b"\xff" * 4, np.float32)[0]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


class Case:
    """One operator on an input and constants. `y` starts as the right result."""

    def __init__(self, op, x, *constants, then=()):
        builder = NetworkBuilder()
        operands = builder.input("x", x.shape, x.dtype), *map(builder.constant, constants)
        self.name = builder.add(op, *operands)
        for later in then:
            self.name = builder.add(later, self.name)
        builder.output(self.name)
        self.network, self.x = builder.build(), x
        self.y = np.array(evaluate_network(self.network, {"x": x})[self.name])

    def judged(self, y=None):
        stored = [(Derivation(self.name), self.y if y is None else y)]
        return ValueJudge(self.network, {"x": self.x}).step(stored)[0]


def convolution(layout=DataLayout.NCHW, side=(12, 10)):
    op = ops.Conv(ops.Window((3, 3), pads=((1, 1), (1, 1))), layout=layout)
    return Case(op, noise(*layout.pack(1, 3, side)), noise(19, 3, 3, 3, seed=1))


def product():
    return Case(ops.MatMul(), noise(24, 40), noise(40, 29, seed=1))


def requantization(x, rounding=Rounding.DOUBLE, multiplier=1583594044, shift=-9):
    stored = ops.Elementwise(Function.CLAMP, (-128, 127)), ops.Cast(np.dtype("int8"))
    constants = np.int32(multiplier), np.int32(shift)
    return Case(ops.Rescale(rounding), np.asarray(x, np.int32), *constants, then=stored)


@pytest.mark.parametrize(
    ("where", "pattern"),
    [
        (np.s_[:, 16:], "only the last 3 channels"),
        (np.s_[:, :1], "only the first channel"),
        (np.s_[:, :, 10:], "only the last 2 rows"),
        (np.s_[..., 9], "only the last column"),
        (np.s_[:, 8:16, 4:6], "only one tile: channels 8 to 15, rows 4 to 5"),
        (np.s_[:, 16:, 11, 8:], "only one tile: channels 16 to 18, row 11, columns 8 to 9"),
        (np.s_[0, 18, 11, 9], "only one element"),
        (np.s_[:, :, ::2], ""),
        (np.s_[:, 1:], ""),
        (np.s_[0, [2, 7], [3, 5], [4, 6]], ""),
    ],
)
@pytest.mark.parametrize("layout", DataLayout)
def test_regions(where, pattern, layout):
    case = convolution(layout)
    y = np.moveaxis(case.y, layout.channel_axis(4), 1)
    y[where] += noise(*y.shape, seed=2)[where]
    found = case.judged()
    assert found.verdict is Verdict.DISAGREE
    if layout is DataLayout.NHWC and "tile" in pattern:
        assert set(found.pattern[15:].split(", ")) == set(pattern[15:].split(", "))
    else:
        assert found.pattern == pattern


def test_the_border():
    case = convolution()
    y = noise(*case.y.shape, seed=2)
    y[..., 1:-1, 1:-1] = case.y[..., 1:-1, 1:-1]
    assert case.judged(y).pattern == "only the border, 1 wide"
    y[0, 3, 6, 5] += 1
    assert case.judged(y).pattern == ""


def test_the_border_of_an_image_one_pixel_high():
    case = convolution(side=(1, 30))
    case.y[..., [0, -1]] = noise(1, 19, 1, 2, seed=2)
    assert case.judged().pattern == "only the border, 1 wide"


def test_an_axis_without_a_name():
    case = Case(ops.Elementwise(Function.TANH), noise(4, 9, 5))
    case.y[:, 7:] = noise(4, 2, 5, seed=1)
    assert case.judged().pattern == "only the last 2 positions of axis 1"


@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        (lambda y: np.full_like(y, POISON), "all bytes 0xFF, as if never written"),
        (lambda y: np.full_like(y, np.nan), ""),
        (np.zeros_like, "all zeros, as if never written"),
        (lambda y: np.maximum(y, 0), ""),
        (lambda y: np.roll(y, 2, 1), "shifted by +2 along channels"),
        (lambda y: np.roll(y, -1, (2, 3)), "shifted by -1 along rows and -1 along columns"),
        (
            lambda y: y.transpose(0, 2, 3, 1).reshape(y.shape),
            "transposed: stored in the order rows, columns, channels",
        ),
        (lambda y: y * np.float32(1.125), "a constant scale of 1.125"),
        (np.negative, "a constant scale of -1"),
        (lambda y: y - np.float32(0.3), "a constant offset of -0.3"),
        (lambda y: 2 * y + 1, ""),
        (lambda y: y + noise(*y.shape, seed=3) / 1000, ""),
        (
            lambda y: y.astype(np.float16).astype(np.float32),
            "half-precision arithmetic: every result is a float16 value",
        ),
        (
            lambda y: np.where(y > 3, np.inf, y),
            "overflow: infinite where the exact result is finite",
        ),
    ],
)
def test_causes(fault, pattern):
    case = convolution()
    found = case.judged(fault(case.y))
    assert (found.verdict, found.pattern) == (Verdict.DISAGREE, pattern)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_region_and_its_cause(dtype):
    case = product()
    y = case.y.astype(dtype)
    y[:, -1] = np.frombuffer(b"\xff" * 4, dtype)[0]
    assert case.judged(y).pattern == "only the last column; all bytes 0xFF, as if never written"


@pytest.mark.parametrize("depth", [40, 2000])
@pytest.mark.parametrize("which", ["inputs", "weights", "inputs and weights"])
def test_operands_rounded_to_half(which, depth):
    """The long sums are within their bounds, and fail the RMS test alone."""
    x, weights = noise(8, depth), noise(depth, 16, seed=1)
    a = x.astype(np.float16) if "inputs" in which else x
    b = weights.astype(np.float16) if "weights" in which else weights
    found = Case(ops.MatMul(), x, weights).judged(a.astype("f") @ b.astype("f"))
    assert found.pattern == f"half-precision arithmetic: the {which} were rounded to half"


def test_the_rounding_rule_is_named():
    double, single = (requantization([7984], rounding) for rounding in Rounding)
    assert (double.y, single.y) == ([12], [11])
    assert double.judged(single.y).pattern == "another rounding rule: single rounding, half up"
    assert single.judged(double.y).pattern.startswith("another rounding rule: double rounding")


def test_rounding_half_to_even_is_told_from_other_steps_of_one():
    x = np.arange(-200, 200)
    case = requantization(x, multiplier=2**30, shift=-1)
    assert "half to even" in case.judged(np.rint(x / 4).astype(np.int8)).pattern
    assert case.judged((x // 4).astype(np.int8)).pattern == "off by one"
    assert case.judged(case.y + 1).pattern == "a constant offset of +1"


def test_integers_that_wrap():
    x = np.arange(-400, 400, 2)
    found = requantization(x, multiplier=2**30, shift=0).judged((x // 2).astype(np.int8))
    assert found.pattern == "overflow: integers wrap where they should saturate"


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "uint8", "bool"])
@pytest.mark.parametrize("shape", [(), (1,), (7,), (1, 1), (2,) * 7])
def test_any_shape_and_type(shape, dtype):
    case = Case(ops.Elementwise(Function.COPY), np.zeros(shape, dtype))
    found = case.judged(np.ones(shape, dtype))
    assert (found.verdict, found.heat.ndim, found.peak) == (Verdict.DISAGREE, 2, 1)


def test_the_heat_map_shows_a_wrong_channel():
    case = convolution(side=(6, 10))
    case.y[:, 2] += 1
    found = case.judged()
    assert found.heat_axes == ("channels", "columns")
    assert np.argwhere(found.heat > 1).tolist() == [[2, column] for column in range(10)]


def test_the_heat_map_keeps_a_lone_error():
    case = convolution(side=(130, 10))
    case.y[0, 5, 129, 3] += 1
    found = case.judged()
    assert (found.heat.shape, found.heat.dtype) == ((64, 10), np.float32)
    assert found.heat_axes == ("rows", "columns")
    assert np.argwhere(found.heat > 1).tolist() == [[63, 3]]
    assert found.heat.max() == pytest.approx(found.worst_ratio)
    assert found == case.judged()


def test_a_tensor_that_agrees_has_only_its_peak():
    found = Case(ops.Elementwise(Function.NEG), np.float32([1, 7e4, np.inf, np.nan])).judged()
    assert (found.verdict, found.pattern, found.heat, found.peak) == (Verdict.AGREE, "", None, 7e4)
