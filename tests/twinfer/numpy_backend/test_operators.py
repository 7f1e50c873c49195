"""The reference operators against results worked out separately."""

import itertools
import math

import numpy as np
import pytest

from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction, Rounding
from twinfer.numpy_backend.operators import evaluate

INF, NAN = math.inf, math.nan
LOW, HIGH = -(2**31), 2**31 - 1
F32, I8, I32, I64, U8 = np.float32, np.int8, np.int32, np.int64, np.uint8


def check(op, operands, expected):
    op = ops.Elementwise(op) if isinstance(op, Function) else op
    np.testing.assert_array_equal(evaluate(op, operands)[0], expected, strict=True)


def rescaled(rounding, x, multiplier, shift):
    shift = min(max(shift, -31), 30)
    if rounding is Rounding.SINGLE:
        return min(max((x * multiplier + (1 << (30 - shift))) >> (31 - shift), LOW), HIGH)
    product = (((x << max(shift, 0)) - LOW) % 2**32 + LOW) * multiplier
    nudged = product + (2**30 if product >= 0 else 1 - 2**30)
    high = min(abs(nudged) // 2**31 * (1 if nudged >= 0 else -1), HIGH)
    mask = (1 << max(-shift, 0)) - 1
    return (high >> max(-shift, 0)) + ((high & mask) > (mask >> 1) + (high < 0))


@pytest.mark.parametrize("rounding", Rounding)
def test_rescale_against_big_integers(rounding):
    drawn = np.random.default_rng(0).integers(LOW, HIGH, 12).tolist()
    xs = [*range(-6, 7), 7984, LOW, HIGH, *drawn]
    multipliers = [0, 1, -1, 2**30, 1583594044, LOW, HIGH, *drawn[:3]]
    rows = list(itertools.product(xs, multipliers, [-40, -31, -9, -2, -1, 0, 1, 7, 30, 40]))
    check(ops.Rescale(rounding), list(I32(rows).T), I32([rescaled(rounding, *r) for r in rows]))


def test_the_two_roundings_differ():
    operands = [np.array(n, I32) for n in (7984, 1583594044, -9)]
    check(ops.Rescale(Rounding.DOUBLE), operands, I32(12))
    check(ops.Rescale(Rounding.SINGLE), operands, I32(11))


@pytest.mark.parametrize("dtype", [I8, I32, I64])
def test_integer_division_truncates_and_wraps(dtype):
    low = np.iinfo(dtype).min
    operands = [dtype([7, -7, 7, -7, 5, low, low]), dtype([2, 2, -2, -2, 9, -1, 3])]
    check(Function.DIV, operands, dtype([3, -3, -3, 3, 0, low, -(-low // 3)]))
    check(Function.FMOD, operands, dtype([1, -1, 1, -1, 5, 0, -2]))


def test_integer_powers():
    bases, exponents = I32([2, 0, -2, 2, 1, -1, -1, 0, 2]), I32([3, 0, 3, -1, -5, -3, -4, -1, 31])
    check(Function.POW, [bases, exponents], I32([8, 1, -8, 0, 1, -1, 1, 0, LOW]))
    check(Function.POW, [U8([3, 2]), U8([5, 8])], U8([243, 0]))
    check(Function.POW, [I64([3]), I64([39])], I64([3**39]))


@pytest.mark.parametrize(
    ("function", "operands", "expected"),
    [
        (Function.ROUND, [[0.5, 1.5, 2.5, -2.5, 2.6]], [0, 2, 2, -2, 3]),
        (Function.FMOD, [[5.5, -5.5, 1, 1, INF], [2, 2, 0, INF, 2]], [1.5, -1.5, NAN, 1, NAN]),
        (Function.POW, [[-2, -2, 0, NAN, 1], [3, 0.5, -1, 0, NAN]], [-8, NAN, INF, 1, 1]),
        (Function.LOG, [[1, 0, -1, 2]], [0, -INF, NAN, 0.6931471805599453]),
        (Function.LOG1P, [[1e-30, -1]], [1e-30, -INF]),
        (Function.EXPM1, [[1e-30, -INF, 100]], [1e-30, -1, INF]),
        (Function.SIN, [[1, INF]], [0.8414709848078965, NAN]),
        (Function.COS, [[0, 1]], [1, 0.5403023058681398]),
        (Function.ERF, [[1, -INF]], [0.8427007929497149, -1]),
        (Function.SIGMOID, [[-1e30, 0, 1e30]], [0, 0.5, 1]),
        (Function.MAX, [[NAN, 1], [1, NAN]], [NAN, NAN]),
    ],
)
def test_float_functions(function, operands, expected):
    check(function, list(F32(operands)), F32(expected))


@pytest.mark.parametrize("exponent", [F32(0.5), F32([0.5]), F32([0.5, 0.5])])
def test_a_power_of_one_half_is_not_a_root(exponent):
    check(Function.POW, [F32([-INF, 4]), np.asarray(exponent)], F32([INF, 2]))


def test_comparisons_and_where():
    operands = [F32([1, 2, NAN, -0.0]), F32([2, 2, NAN, 0])]
    check(Function.EQUAL, operands, np.bool([0, 1, 0, 1]))
    check(Function.LESS, operands, np.bool([1, 0, 0, 0]))
    check(Function.LESS_EQUAL, operands, np.bool([1, 1, 0, 1]))
    check(Function.WHERE, [np.bool([[1], [0]]), I8([1, 2]), I8([9])], I8([[1, 2], [9, 9]]))


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (F32([1.9, -1.9, 300, -300, NAN, INF]), I8([1, -1, 127, -128, 0, 127])),
        (F32([-0.5, -3, 255.5]), U8([0, 0, 255])),
        (F32([2.0**63, -(2.0**63), 2.0**62]), I64([2**63 - 1, -(2**63), 2**62])),
        (I32([257, -1]), U8([1, 255])),
        (F32([0, -0.0, 0.1, NAN]), np.bool([0, 0, 1, 1])),
        (I64([2**60 + 2**36 + 1]), F32([2.0**60 + 2.0**37])),
        (F32([65519, 65520, 2049]), np.float16([65504, INF, 2048])),
    ],
)
def test_casts(x, expected):
    check(ops.Cast(expected.dtype), [x], expected)


def test_top_indices_prefer_the_earlier_and_rank_nan_highest():
    x = F32([1, NAN, 3, INF, 3, NAN, 0, -0.0])
    check(ops.TopIndices(0, 8), [x], I64([1, 5, 3, 2, 4, 0, 6, 7]))
    check(ops.TopIndices(0, 8, largest=False), [x], I64([6, 7, 0, 2, 4, 3, 1, 5]))
    check(ops.TopIndices(0), [I8([[-128, 5], [-128, 7]])], I64([[0, 1]]))


def test_gathers_count_from_the_end():
    x = I32([[1, 2, 3], [4, 5, 6]])
    check(ops.Gather(1), [x, I64([-1, 2, -3])], I32([[3, 3, 1], [6, 6, 4]]))
    check(ops.GatherElements(0), [x, I32([[-1, 0], [1, -2]])], I32([[4, 2], [4, 2]]))


def test_reductions():
    check(ops.Reduce(Reduction.SUM, (0,)), [I8([100, 100])], I8([-56]))
    check(ops.Reduce(Reduction.PRODUCT, (0,)), [I8([16, -9])], I8([112]))
    check(ops.Reduce(Reduction.PRODUCT, (0,)), [F32([])], F32([1]))
    check(ops.Reduce(Reduction.MAX, (0,)), [I8([])], I8([-128]))
    check(ops.Reduce(Reduction.MEAN, (0,)), [np.float16([6e4, 6e4])], np.float16([6e4]))
    check(ops.CumSum(1), [U8([[200, 100, 1]])], U8([[200, 44, 45]]))
    check(ops.CumSum(0), [F32([2**24, 1, 1])], F32([2**24, 2**24, 2**24 + 2]))
    check(ops.Normalize((1,), 7.0), [F32([[1, 7], [5, 5]])], F32([[-0.75, 0.75], [0, 0]]))


def test_integer_sums_take_the_zero_point_before_padding():
    x, weights, bias = U8([[[130, 125]]]), I8([[[1, 10, 100]]]), I32([1000])
    conv = ops.Conv(ops.Window((3,), pads=((1, 1),)), zero_point=128)
    check(conv, [x, weights, bias], I32([[[720, 972]]]))
    transposed = ops.ConvTranspose(ops.Window((3,), (2,)), zero_point=128)
    check(transposed, [x, weights], I32([[[2, 20, 197, -30, -300]]]))
    check(ops.MatMul(128), [x[0], I8([[-128], [127]])], I32([[-637]]))


def test_integer_sums_wrap():
    factors = np.full((1, 3), -(2**15), np.int16)
    check(ops.MatMul(), [factors, factors.T], I32([[-(2**30)]]))
    check(ops.MatMul(), [I64([[2**53, 1]]), I64([[1], [1]])], I64([[2**53 + 1]]))
