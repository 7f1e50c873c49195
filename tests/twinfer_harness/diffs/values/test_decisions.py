"""Decisions in doubt, and what follows them."""

import numpy as np
import pytest

from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction
from twinfer_harness.diffs.values.bounds.integers import _ends
from twinfer_harness.diffs.values.estimate import Error, Estimate


def near_three(chain):
    """[3 give or take a rounding, 30.5, 7.25, 12.5, 20.5]"""
    piece = chain([[10, 20], [100, 205], [70, 2.5], [100, 25], [200, 5]])
    return piece.then(ops.MatMul(), [[0.1], [0.1]]).then(ops.Reshape((5,)))


def accepted(piece, candidates):
    """Which of the candidates may be the first element."""
    got, found = piece.result(), []
    for candidate in candidates:
        got.flat[0] = candidate
        if piece.verdict(got) == "agree":
            found.append(candidate)
    return found


def test_a_decision_in_doubt_has_only_two_outcomes(chain):
    assert accepted(near_three(chain).then(Function.FLOOR), [1, 2, 2.5, 3, 4]) == [2, 3]
    piece = near_three(chain).then(Function.FLOOR).then(Function.ADD, 125).cast(np.uint8)
    assert accepted(piece.then(Function.MUL, 2), range(256)) == [0, 254]


@pytest.mark.parametrize("function", [Function.EQUAL, Function.LESS, Function.LESS_EQUAL])
def test_a_comparison_may_differ_only_within_the_bound(chain, function):
    assert accepted(near_three(chain).then(function, 3), [False, True]) == [False, True]
    assert len(accepted(near_three(chain).then(function, 3.001), [False, True])) == 1
    assert len(accepted(chain([3]).then(function, 3), [False, True])) == 1


def test_a_condition_that_is_in_doubt_everywhere_is_inconclusive(chain):
    piece = chain([[10, 20]]).then(ops.MatMul(), [[0.1], [0.1]]).then(Function.LESS, 3)
    assert piece.verdict([[False]]) == "inconclusive"


def test_a_where_in_doubt_gives_one_of_its_branches(chain):
    piece = near_three(chain).then(Function.LESS, 3)
    piece.where(piece.input(-np.inf), piece.input(9))
    assert accepted(piece, [-np.inf, 0, 9, 10, np.nan]) == [-np.inf, 9]


def test_a_remainder_jumps_only_at_a_multiple(chain):
    assert accepted(near_three(chain).then(Function.FMOD, 2), [0, 1, 2]) == [1]
    piece = near_three(chain).then(Function.FMOD, 3)
    assert piece.judge([2.9999998, 0.5, 1.25, 0.5, 2.5]).failures == 0
    assert piece.judge([0, 0.5, 1.25, 0.5, 2.6]).failures == 1


@pytest.mark.parametrize("largest", [True, False])
def test_only_near_ties_may_change_rank(chain, largest):
    x = np.tile([1.0, 5, 2, 3, 4], (8, 1))
    x[0, 3] = 5
    piece = chain(x).then(Function.MUL, 0.1 if largest else -0.1).then(Function.TANH)
    piece.then(ops.TopIndices(1, 1, largest)).then(ops.Reshape((8,))).cast(np.int32)
    assert accepted(piece, range(5)) == [1, 3]
    assert accepted(chain(x).then(ops.TopIndices(1)), range(5)) == [1]


def test_top_values_agree_on_ordinary_data(chain, rng, device):
    piece = chain(rng.standard_normal((50, 64))).then(ops.MatMul(), rng.standard_normal((64, 300)))
    scores = piece.last
    piece.then(ops.TopIndices(1, 40))
    assert piece.verdict(piece.result(device)) == "agree"
    assert piece.verdict(np.roll(piece.result(), 1, axis=1)) == "disagree"
    piece.then(ops.GatherElements(1), scores, swap=True)
    assert piece.verdict(piece.result(device)) == "agree"


def test_an_integer_sum_inherits_only_the_doubt_of_its_terms(chain):
    piece = near_three(chain).cast(np.int8).then(ops.Reshape((1, 5)))
    piece.then(ops.MatMul(1), [[20], [1], [1], [1], [1]])
    assert accepted(piece, [60, 85, 105, 130]) == [85, 105]


def test_a_sum_in_doubt_that_may_wrap_has_no_bound(chain):
    piece = near_three(chain).cast(np.int8).then(Function.ADD, 11)
    assert piece.then(ops.Reduce(Reduction.SUM, (0,))).verdict([127]) == "inconclusive"


@pytest.mark.parametrize("rounding", ops.Rounding)
def test_a_quantised_convolution_matches_bit_for_bit(chain, rng, rounding):
    piece = chain(rng.integers(-128, 128, (1, 8, 6, 6)), np.int8)
    piece.then(ops.Conv(ops.Window((3, 3)), zero_point=5), rng.integers(-127, 128, (4, 8, 3, 3)))
    got = piece.then(ops.Rescale(rounding), 1583594044, -9).result()
    assert piece.verdict(got) == "agree"
    got[0, 1, 2, 3] += 1
    assert piece.judge(got).failures == 1


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
def test_the_ends_of_an_integer_in_doubt_stop_at_those_of_its_type(dtype):
    limits = np.iinfo(dtype)
    value = np.array([limits.max - 1, limits.min + 1, 5], dtype)
    low, high = _ends(Estimate(value, Error.of(np.array([4096.0, 4096.0, 1.5]))))
    assert (high[0], low[1], low[2], high[2]) == (limits.max, limits.min, 4, 6)
    assert (low <= value).all()
    assert (value <= high).all()
