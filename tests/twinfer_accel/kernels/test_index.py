"""Index expressions mean what Python's integers mean."""

import itertools
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from twinfer_accel.kernels.index import Index, Variable, dot, flatten, unflatten, vector_pieces

A, B = Variable("a", 5), Variable("b", 12)


def value_of(index, a, b):
    """By the C text itself, which is what a kernel runs."""
    text = str(index).replace("(int)", "").replace("(uint)", "").replace("/", "//")
    return eval(text, {"a": a, "b": b})


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.integers(-6, 24),
    st.integers(1, 8),
    st.integers(0, 9),
    st.lists(st.integers(1, 7), max_size=3),
)
def test_division_and_ranges(factor, step, offset, divisors):
    offset += max(-factor, 0) * A.high
    index = Index.of(A) * factor + Index.of(B) * step + offset
    shape = (index.high + 1, *divisors)
    coords = unflatten(index, shape)
    for a, b in itertools.product(range(A.extent), range(B.extent)):
        expected = np.unravel_index(a * factor + b * step + offset, shape)
        for coord, wanted in zip(coords, expected):
            assert coord.low <= value_of(coord, a, b) == wanted <= coord.high
        assert value_of(flatten(coords, shape), a, b) == value_of(index, a, b)


def test_a_reshape_of_a_dense_tensor_needs_no_division():
    coords = unflatten(flatten((Index.of(A), Index.of(B)), (5, 12)), (3, 5, 4))
    address = dot(coords, (20, 4, 1))
    assert (address.step(A), address.step(B)) == (12, 1)
    assert dot(coords, (40, 8, 1)).step(B) is None


def test_only_conditions_that_can_fail_are_written():
    assert Index.of(A).within(0, 5) == []
    assert (Index.of(A) * 2 - 1).within(0, 7) == ["a * 2 - 1 >= 0", "a * 2 - 1 < 7"]


def test_vector_pieces_cover_exactly():
    assert vector_pieces(23, 8) == [(0, 8), (8, 8), (16, 4), (20, 2), (22, 1)]
    for count in range(40):
        widths = [width for _, width in vector_pieces(count, 16)]
        assert sum(widths) == count
        assert all(math.log2(width).is_integer() for width in widths)
