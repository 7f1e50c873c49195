"""The ends of float32's range: subnormals, overflow, infinity and NaN."""

import math

import numpy as np
import pytest

from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction

INF, NAN, MAX = math.inf, math.nan, float(np.finfo(np.float32).max)
SUM = ops.Reduce(Reduction.SUM, (0,))
HOSTILE = [
    0,
    -0.0,
    1e-45,
    -1e-39,
    2e-38,
    1e-20,
    1,
    -3,
    88,
    89,
    -104,
    1e20,
    MAX,
    -MAX,
    INF,
    -INF,
    NAN,
]


@pytest.mark.parametrize(
    "function", [f for f in Function if "f" in f.kinds and f is not Function.WHERE]
)
def test_no_function_raises_an_alarm_on_hostile_values(chain, plain_device, function):
    piece = chain(np.reshape(HOSTILE, (-1, 1)))
    operands = [piece.input(HOSTILE)] * (function.operands - 1)
    piece.then(function, *operands, *(0.5, 1, 6)[3 - function.parameters :])
    got = piece.result(plain_device)
    # A subnormal divisor, or a subnormal times infinity, depends on flushing.
    open_ended = (Function.DIV, Function.MUL, Function.PRELU, Function.SQRT)
    open_ended += (Function.FMOD, Function.POW, Function.LOG)
    assert piece.verdict(got) == ("inconclusive" if function in open_ended else "agree")
    wrong = ~got if got.dtype == bool else np.nan_to_num(got, nan=1, posinf=INF, neginf=-INF)
    assert piece.verdict(wrong) == "disagree"


def test_an_infinite_weight_on_padding_may_be_skipped_or_give_nan(chain):
    conv = ops.Conv(ops.Window((2,), pads=((1, 0),)))
    piece = chain([[[1, 2, 3]]]).then(conv, [[[INF, 5]]])
    assert piece.verdict([[[5, INF, INF]]]) == piece.verdict([[[NAN, INF, INF]]]) == "inconclusive"
    assert piece.verdict([[[5, NAN, INF]]]) == "disagree"


def test_arithmetic_may_flush_or_keep_subnormals(chain):
    piece = chain([1e-39, 1e-8]).then(Function.MUL, [1e30, 1e-31])
    assert piece.verdict(piece.result()) == piece.verdict([0, 0]) == "agree"
    assert piece.verdict([1e-8, 0]) == piece.verdict([0, 1e-37]) == "disagree"


def test_a_normal_number_may_not_be_flushed(chain):
    assert chain([2e-38]).then(Function.ABS).verdict([0]) == "disagree"


def test_subnormal_allowances_alone_are_conclusive(chain, rng, device):
    piece = chain(rng.standard_normal((8, 16)) * 1e-20)
    piece.then(ops.MatMul(), rng.standard_normal((16, 8)) * 1e-19)
    assert piece.verdict(piece.result(device)) == "agree"
    piece = chain([-90, -100, -200, -1000]).then(Function.SIGMOID).then(Function.SQRT)
    assert piece.verdict(piece.result(device)) == "agree"


def test_a_folded_weight_may_be_flushed(chain, rng, device):
    piece = chain(rng.standard_normal((1, 16, 8)) * 1e4)
    piece.then(ops.Conv(ops.Window((1,))), rng.standard_normal((2, 16, 1)) * 1e-20)
    piece.then(ops.BatchNorm(1, 0.0), [1e-19, 1e-39], [0, 0], [0, 0], [1, 1])
    assert piece.verdict(piece.result(device)) == "agree"


def test_one_huge_element_does_not_excuse_the_others(chain):
    piece = chain([[1e38, 1], [1e-3, 1e-3]]).then(ops.MatMul(), [[1], [1]])
    assert piece.verdict([[1e38], [2e-3]]) == "agree"
    assert piece.verdict([[1e38], [0]]) == "disagree"


def test_a_sure_overflow_must_be_infinite(chain):
    piece = chain([100, 1]).then(Function.EXP)
    assert piece.verdict([INF, math.e]) == "agree"
    for wrong in ([MAX, math.e], [-INF, math.e], [NAN, math.e], [INF, INF]):
        assert piece.verdict(wrong) == "disagree"


def test_either_is_accepted_where_the_bound_spans_the_overflow(chain):
    piece = chain([[MAX, 1], [2.0**102, 1], [2.0**102, 1]]).then(SUM)
    assert piece.verdict([[MAX, 3]]) == piece.verdict([[INF, 3]]) == "agree"
    assert piece.verdict([[-INF, 3]]) == "disagree"


def test_an_overflow_inside_a_piece_carries_on(chain):
    piece = chain([100, 1]).then(Function.EXP).then(Function.DIV, 1e30, swap=True)
    assert piece.verdict([0, 1e30 / math.e]) == "agree"
    assert piece.verdict([1e30 / math.exp(100), 1e30 / math.e]) == "disagree"


def test_an_overflow_that_depends_on_the_order_is_inconclusive(chain):
    piece = chain([MAX, MAX, -MAX]).then(SUM)
    assert piece.verdict([MAX]) == piece.verdict([INF]) == "inconclusive"
    piece = chain([MAX, MAX]).then(ops.Reduce(Reduction.MEAN, (0,)))
    assert piece.verdict([MAX]) == piece.verdict([INF]) == "inconclusive"


def test_an_overflow_that_a_fused_multiply_add_avoids_is_inconclusive(chain):
    piece = chain([2e19]).then(Function.MUL, "x").then(Function.SUB, 3e38)
    assert piece.verdict([1e38]) == piece.verdict([INF]) == "inconclusive"


@pytest.mark.parametrize("step", [(Function.DIV, 1), (Function.MUL, INF), (Function.SQRT,)])
def test_a_sign_in_doubt_can_leave_no_bound(chain, step):
    piece = chain([[0.5, 5], [-0.5, 4]]).then(SUM).then(*step, swap=True).then(Function.TANH)
    got = piece.result()
    assert piece.verdict(got) == piece.verdict([[NAN, got[0, 1]]]) == "inconclusive"
    assert piece.verdict([[got[0, 0], 0]]) == "disagree"


def test_a_root_of_a_rectified_value_has_a_bound(chain):
    piece = chain([[1, 5], [-1, 4]]).then(SUM).then(Function.CLAMP, 0, INF).then(Function.SQRT)
    assert piece.verdict([[0, 3]]) == "agree"
    assert piece.verdict([[NAN, 3]]) == "disagree"


@pytest.mark.parametrize(
    "step",
    [
        (ops.Conv(ops.Window((2,))), [[[1, -2]]], [1]),
        (ops.AveragePool(ops.Window((2,))),),
        (ops.MaxPool(ops.Window((2,))),),
        (ops.BatchNorm(1, 1e-3), [2], [1], [3], [4]),
        (ops.Reduce(Reduction.MEAN, (2,)),),
        (ops.Softmax(2),),
    ],
)
@pytest.mark.parametrize("inexact", [False, True])
def test_nan_and_infinity_must_agree(chain, device, step, inexact):
    piece = chain([[[1, NAN, 2]], [[1, INF, 2]], [[1, -INF, 2]], [[INF, -INF, 2]], [[1, 2, 3]]])
    if inexact:
        piece.then(Function.MUL, 1.1).then(Function.NEG)
    got = piece.then(*step).result(device)
    assert piece.verdict(got) == "agree"
    assert piece.judge(np.nan_to_num(got)).failures == np.count_nonzero(~np.isfinite(got))


def test_a_moved_float64_does_not_overflow(chain):
    piece = chain([1e300], np.float64).then(ops.Reshape((1,)))
    assert piece.verdict([1e300]) == "agree"
    assert piece.verdict([INF]) == "disagree"


@pytest.mark.parametrize("reduction", Reduction)
def test_an_element_without_a_bound_taints_only_its_own_results(chain, reduction):
    piece = chain([[[1, 5], [2, 3]], [[-1, 4], [2, 3]]]).then(SUM).then(Function.DIV, 1, swap=True)
    got = piece.then(ops.Reduce(reduction, (2,))).result()
    assert piece.verdict(got) == "inconclusive"
    assert piece.judge(got + 1).failures == 1
