"""Functions, discrete results, resampling and data movement."""

import math
from fractions import Fraction

import numpy as np
import pytest

from twinfer.graph import ops
from twinfer.graph.ops import Function, Interpolation, Reduction
from twinfer.graph.ops.elementwise import COMPARISONS

STEPS = {
    Function.CLAMP: (-0.3, 0.7),
    Function.FAKE_QUANTIZE: (0.1, -20, 20),
    Function.ROUND_FLOAT: (12, -6),
}
ON_FLOATS = [f for f in Function if "f" in f.kinds and f is not Function.WHERE]
FLOAT_FUNCTIONS = [f for f in ON_FLOATS if f not in COMPARISONS]
INT32 = ops.Cast(np.dtype("int32"))


def apply(piece, function, rng):
    if function in (Function.SQRT, Function.LOG, Function.LOG1P, Function.POW):
        piece.then(Function.ABS)
    if function in (Function.ASIN, Function.ACOS, Function.ATANH):
        piece.then(Function.CLAMP, -0.9, 0.9)
    if function is Function.ACOSH:
        piece.then(Function.CLAMP, 1.1, math.inf)
    if function.operands == 2:
        return piece.then(function, piece.input(rng.standard_normal(piece.result().shape)))
    return piece.then(function, *STEPS.get(function, ()))


@pytest.mark.parametrize("function", ON_FLOATS)
@pytest.mark.parametrize("after_a_sum", [False, True])
def test_each_function_agrees(chain, rng, device, function, after_a_sum):
    piece = chain(rng.standard_normal((40, 16)))
    if after_a_sum:
        piece.then(ops.MatMul(), rng.standard_normal((16, 16)))
    apply(piece, function, rng)
    assert piece.verdict(piece.result(device)) == "agree"


@pytest.mark.parametrize("function", FLOAT_FUNCTIONS)
def test_faults_in_each_function_are_caught(chain, rng, function):
    piece = apply(chain(3 * rng.standard_normal(20_000)), function, rng)
    assert piece.verdict(piece.result(x=piece.x.astype(np.float16))) == "disagree"
    assert piece.verdict(np.zeros(20_000)) == "disagree"
    for wrong in (np.nan, piece.result().max() * (1 + 2e-6)):
        got = piece.result()
        got[got.argmax()] = wrong
        assert piece.judge(got).failures == 1


def test_a_lone_add_must_be_correctly_rounded(chain, rng):
    piece = chain(rng.uniform(1, 2, 100)).then(Function.ADD, 0.1)
    assert piece.judge(np.nextafter(piece.result(), np.float32(9))).failures == 100


@pytest.mark.parametrize("shape", [(), (3,), (1000,)])
def test_few_distinct_elements_raise_no_alarm(chain, rng, plain_device, shape):
    over_the_usual_limit = 0
    for _ in range(100):
        piece = chain(np.full(shape, rng.uniform(1, 1.1)))
        for _ in range(4):
            piece.then(Function.MUL, piece.input(np.full(shape, rng.uniform(1, 1.1))))
        judgement = piece.judge(piece.result(plain_device))
        assert judgement.verdict.value == "agree"
        over_the_usual_limit += judgement.rms_ratio > 1.26
    assert over_the_usual_limit


def test_one_error_shared_by_a_softmax_row_raises_no_alarm(chain, rng):
    over_the_usual_limit = 0
    for _ in range(100):
        piece = chain([0, *rng.normal(-10, 0.5, 999)]).then(ops.Softmax(0))
        judgement = piece.judge(piece.result())
        assert judgement.verdict.value == "agree"
        over_the_usual_limit += judgement.rms_ratio > 1.26
    assert over_the_usual_limit


def test_errors_that_share_a_cause_raise_no_alarm(chain, rng):
    piece = chain(rng.standard_normal(1000)).then(Function.MUL, 1.1)
    for _ in range(6):
        piece.then(Function.ADD, piece.last)
    assert piece.verdict(piece.result()) == "agree"


@pytest.mark.parametrize("at_run_time", [False, True])
def test_a_lone_batch_norm(chain, rng, device, at_run_time):
    piece = chain(rng.normal(50, 1, (100, 8)))
    vectors = [*rng.standard_normal((2, 8)), rng.normal(50, 1, 8), rng.uniform(0.5, 2, 8)]
    piece.then(ops.BatchNorm(1, 1e-3), *(map(piece.input, vectors) if at_run_time else vectors))
    assert piece.verdict(piece.result(device)) == "agree"
    assert piece.verdict(piece.result(device, piece.x.astype(np.float16))) == "disagree"


@pytest.mark.parametrize("step", [Function.FLOOR, INT32])
def test_a_discrete_result_may_differ_only_at_the_decision(chain, step):
    piece = chain([[10, 20], [100, 205]]).then(ops.MatMul(), [[0.1], [0.1]]).then(step)
    assert piece.verdict([[3], [30]]) == piece.verdict([[2], [30]]) == "agree"
    assert piece.verdict([[1], [30]]) == piece.verdict([[3], [31]]) == "disagree"


def test_fake_quantize_may_differ_only_at_a_tie(chain):
    piece = chain([0.25, 3.01]).then(Function.FAKE_QUANTIZE, 0.1, -99, 99)
    assert piece.verdict([0.2, 3]) == piece.verdict([0.3, 3]) == "agree"
    assert piece.verdict([0.2, 3.1]) == "disagree"


def test_an_integer_in_doubt_passes_on_its_two_cases(chain):
    def doubtful():
        return chain([[10, 20], [1, 1]]).then(ops.MatMul(), [[0.1], [0.1]]).then(INT32)

    piece = doubtful().then(Function.MUL, 7)
    assert piece.judge([[14], [0]]).failures == piece.judge([[21], [0]]).failures == 0
    for wrong in ([[21], [7]], [[15], [0]], [[28], [0]]):
        assert piece.verdict(wrong) == "disagree"
    piece = doubtful()
    piece.then(ops.Gather(0), piece.builder.constant(np.float32([5, 6, 7, 8])), swap=True)
    assert piece.verdict([[7], [5]]) == piece.verdict([[8], [5]]) == "agree"
    assert piece.verdict([[8], [6]]) == piece.verdict([[7.5], [5]]) == "disagree"


def test_integers_match_to_the_last_bit(chain):
    piece = chain([2**62, -7], np.int64).then(Function.ADD, 1)
    assert piece.verdict([2**62 + 1, -6]) == "agree"
    assert piece.verdict([2**62, -6]) == "disagree"


def test_casts_round_correctly(chain):
    piece = chain([2**24 + 1, 3], np.int32).then(ops.Cast(np.dtype("float32")))
    assert piece.verdict([2**24, 3]) == "agree"
    assert piece.verdict([2**24 + 2, 3]) == "disagree"
    piece = chain([0.1, 7e4]).then(ops.Cast(np.dtype("float16")))
    assert piece.verdict([0.1, math.inf]) == "agree"
    assert piece.verdict([0.1, 65504]) == "disagree"
    piece = chain([0, 0.5]).then(ops.Cast(np.dtype("bool")))
    assert piece.verdict([False, True]) == "agree"
    assert piece.verdict([False, False]) == "disagree"


def test_arithmetic_in_float64_is_inconclusive(chain):
    judgement = chain([1], np.float64).then(Function.EXP).judge([math.e])
    assert judgement.verdict.value == "inconclusive"
    assert "no bound for Exp" in judgement.reason


def test_movement_matches_bit_for_bit(chain):
    piece = chain([-0.0, 1e-40, math.nan]).then(ops.Pad(((0, 1),), value=0.1))
    assert piece.verdict([-0.0, 1e-40, -math.nan, 0.1]) == "agree"
    assert piece.verdict([0.0, 1e-40, math.nan, 0.1]) == "disagree"
    assert piece.verdict([-0.0, 0, math.nan, 0.1]) == "disagree"
    assert piece.verdict([-0.0, 1e-40, 0, 0.1]) == "disagree"


def test_the_moved_part_of_a_concat_stays_exact(chain):
    piece = chain([-0.0, 1e-40, 1]).then(ops.Reduce(Reduction.SUM, (0,))).then(ops.Concat(0), "x")
    above = 1 + 2.0**-23
    assert piece.verdict([above, -0.0, 1e-40, 1]) == "agree"
    for wrong in ([1, 0.0, 1e-40, 1], [1, -0.0, 0, 1], [1, -0.0, 1e-40, above]):
        assert piece.verdict(wrong) == "disagree"


@pytest.mark.parametrize(
    "step",
    [
        (Function.CLAMP, 0, 6),
        (Function.MAX, 0),
        (Function.MIN, 0),
        (ops.MaxPool(ops.Window((1,))),),
    ],
)
def test_a_selection_may_give_either_zero(chain, step):
    piece = chain([[[-0.0]]]).then(*step)
    assert piece.verdict([[[0.0]]]) == piece.verdict([[[-0.0]]]) == "agree"


def test_max_pooling_of_stored_values_is_exact(chain, rng):
    piece = chain(rng.standard_normal((1, 2, 6, 6))).then(ops.MaxPool(ops.Window((2, 2))))
    assert piece.verdict(piece.result()) == "agree"
    assert piece.judge(np.nextafter(piece.result(), np.float32(9))).failures == 50


def resized(chain, x, interpolation, size, shift=0, **attributes):
    steps = [Fraction(extent, size) for extent in x.shape]
    axes = tuple(ops.Sampling(size, step, (step - 1) / 2 + shift) for step in steps)
    return chain(x).then(ops.Resize(axes, interpolation, **attributes))


@pytest.mark.parametrize("interpolation", Interpolation)
@pytest.mark.parametrize("size", [7, 111, 300])
def test_resize_agrees(chain, rng, device, interpolation, size):
    spiky = rng.standard_normal((37, 100)) * 10.0 ** rng.integers(-3, 4, (37, 100))
    for x in (spiky, np.full((37, 100), 0.1)):
        piece = resized(chain, x, interpolation, size)
        assert piece.verdict(piece.result(device)) == "agree"


@pytest.mark.parametrize("interpolation", Interpolation)
def test_faults_in_resize_are_caught(chain, rng, interpolation):
    x = rng.standard_normal((37, 100))
    piece = resized(chain, x, interpolation, 111)
    assert piece.verdict(piece.result(x=x.astype(np.float16))) == "disagree"
    shifted = resized(chain, x, interpolation, 111, Fraction(1, 100))
    assert piece.verdict(shifted.result()) == "disagree"


def test_an_extrapolated_value_is_exact(chain, rng):
    piece = resized(chain, rng.random((4, 4)), Interpolation.LINEAR, 8, extrapolation=0.1)
    got = piece.result()
    assert piece.verdict(got) == "agree"
    got[0, 0] = np.nextafter(got[0, 0], np.float32(9))
    assert piece.verdict(got) == "disagree"


@pytest.mark.parametrize(
    ("shape", "step"),
    [
        ((0, 3), (Function.EXP,)),
        ((0, 3), (Function.ADD, 1)),
        ((2, 0), (ops.Softmax(1),)),
        ((2, 0), (ops.Reduce(Reduction.MEAN, (1,)),)),
        ((2, 0), (ops.MatMul(), np.ones((0, 3)))),
    ],
)
def test_empty_tensors(chain, shape, step):
    piece = chain(np.ones(shape)).then(*step)
    got = np.full(piece.builder.types[piece.last].shape, np.nan)
    assert piece.verdict(0 * np.ones_like(got) if len(step) == 2 else got) == "agree"
