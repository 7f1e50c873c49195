"""Bounds as literal numbers."""

import math
from fractions import Fraction

import numpy as np
import pytest

from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction
from twinfer_harness.diffs.values import bounds
from twinfer_harness.diffs.values.bounds import elementwise, movement
from twinfer_harness.diffs.values.independence import rms_limit

U = 2.0**-24
POINTWISE = ops.Conv(ops.Window((1,)))


def bound(piece):
    """The bound of the first element, in units of u."""
    got = piece.result()
    got.flat[0] = np.nan
    return pytest.approx(piece.judge(got).worst.bound / U, rel=1e-5)


def three_terms(chain):
    """1·4 − 2·5 + 3·6 − 7 = 5, with S = 39."""
    return chain([[[1], [-2], [3]]]).then(POINTWISE, [[[4], [5], [6]]], [-7])


def test_every_primitive_has_a_rule():
    """A loop is judged by the rules of its cell."""
    assert set(ops.PRIMITIVES) - {*bounds.RULES, *movement.MOVES} == {ops.Recur}


def test_every_function_has_a_rule():
    """All functions of integers share one."""
    on_floats = {function for function in Function if "f" in function.kinds}
    assert on_floats - elementwise.FUNCTION_RULES.keys() == {Function.COPY}


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ((Function.ADD, 1.1), 4),
        ((Function.SUB, 0.1), 2),
        ((Function.MUL, 3.1), 8),
        ((Function.ADD, 2), 0),
        ((Function.DIV, 2), 5),
        ((Function.SQRT,), 6),
        ((Function.EXP,), 96),
        ((Function.EXPM1,), 96),
        ((Function.LOG,), 6),
        ((Function.LOG1P,), 4),
        ((Function.SIN,), 1),
        ((Function.COS,), 4),
        ((Function.ERF,), 16),
        ((Function.POW, 2), 256),
        ((Function.FMOD, 0.7), 0),
        ((Function.TANH,), 5),
        ((Function.SIGMOID,), 13 / (1 + math.exp(-3))),
        ((Function.MAX, 2), 0),
        ((Function.PRELU, 0.3), 0),
        ((Function.NEG,), 0),
    ],
)
def test_a_lone_function_of_three(chain, step, expected):
    assert bound(chain([3]).then(*step)) == expected


def test_a_sum_of_products(chain):
    assert bound(three_terms(chain)) == (3 + 1) * 39


def test_the_variance_of_a_sum_of_products(chain):
    error = 2.0**-20
    judgement = three_terms(chain).judge([[[5 + error]]])
    assert judgement.rms_ratio == pytest.approx(error / (math.sqrt(4) * U * 39))
    assert judgement.worst_ratio == pytest.approx(error / (4 * U * 39))


def test_batch_norm_expands_the_sum(chain):
    piece = three_terms(chain).then(ops.BatchNorm(1, 1.0), [-6], [2], [-11], [3])
    assert bound(piece) == (3 + 6) * (3 * (39 + 11) + 2)


def test_a_lone_batch_norm_is_a_sum_of_one_product(chain):
    assert bound(chain([[5]]).then(ops.BatchNorm(1, 1.0), [-6], [2], [-11], [3])) == 7 * 50


def test_constants_expand_the_sum_through_movement(chain):
    piece = three_terms(chain).then(ops.Reshape((1,))).then(Function.MUL, -2).then(Function.SUB, 1)
    assert bound(piece) == (4 + 2) * (2 * 39 + 1)


def test_another_tensor_settles_the_sum(chain):
    piece = three_terms(chain)
    assert bound(piece.then(Function.ADD, piece.input([100]))) == 4 * 39 + 64


def test_a_second_sum_inherits_the_bound(chain):
    piece = three_terms(chain).then(POINTWISE, [[[-2]]])
    assert bound(piece) == 2 * (4 * 39) + (1 + 1) * 10


def test_a_relu_of_a_surely_negative_value_is_exact(chain):
    piece = three_terms(chain).then(Function.NEG).then(Function.CLAMP, 0, math.inf)
    assert bound(piece) == 0
    assert piece.verdict([[[1e-30]]]) == "disagree"


def test_a_maximum_inherits_only_from_those_that_can_win(chain):
    piece = three_terms(chain).then(ops.Pad(((0, 0), (0, 0), (0, 1)), value=9))
    assert bound(piece.then(ops.MaxPool(ops.Window((2,))))) == 0
    piece = three_terms(chain).then(ops.Pad(((0, 0), (0, 0), (0, 1)), value=9))
    assert bound(piece.then(ops.Reduce(Reduction.MIN, (2,)))) == 4 * 39


def test_sums_and_means(chain):
    assert bound(chain([1.5, -2, 5.5]).then(ops.Reduce(Reduction.SUM, (0,)))) == 3 * 9
    assert bound(chain([1, -2, 6]).then(ops.Reduce(Reduction.MEAN, (0,)))) == (3 + 4) * 3
    pool = ops.AveragePool(ops.Window((3,), pads=((1, 1),)))
    assert bound(chain([[[1, -2, 6]]]).then(pool)) == (3 + 4) * 1.5


def test_a_transposed_convolution_counts_the_taps_that_land(chain):
    piece = chain([[[3, 1]]]).then(ops.ConvTranspose(ops.Window((4,), (2,))), [[[2, 1, 1, 1]]])
    assert bound(piece) == (2 + 1) * 6


def test_softmax(chain):
    assert bound(chain([1, 1, 1, 1]).then(ops.Softmax(0))) == (6 + 6 + 4 + 5 + 1) / 4


def test_linear_resize(chain):
    halfway = ops.Sampling(1, Fraction(1), Fraction(1, 2))
    piece = chain([2, 6]).then(ops.Resize((halfway,), ops.Interpolation.LINEAR))
    assert bound(piece) == (2 + 2) * 4 + 4 * 1.5 * (6 - 2)


def test_the_rms_limit_widens_only_for_few_errors():
    assert rms_limit(1) == pytest.approx(4.08, abs=0.005)
    assert rms_limit(21) > rms_limit(22) == rms_limit(math.inf) == 1.26
