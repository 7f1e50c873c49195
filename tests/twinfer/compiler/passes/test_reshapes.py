import numpy as np
import pytest

from twinfer.graph.network import Derivation, Node
from twinfer.graph.ops import Elementwise, Function, Permute, Reshape, Transpose
from twinfer.graph.types import Quantization

ADD, NEG = Elementwise(Function.ADD), Elementwise(Function.NEG)


def test_a_short_operand_gets_leading_unit_axes(b, rewrite):
    y = b.add(ADD, b.input("x", (2, 3, 4)), b.input("v", (4,)), name="y")
    result = rewrite("add_broadcast_reshape", y)
    reshape, add = result.nodes
    assert reshape == Node(Reshape((1, 1, 4)), ("v",), reshape.outputs, ("y",))
    assert add == Node(ADD, ("x", reshape.output), ("y",), ("y",))
    assert result.derivations == {reshape.output: Derivation("v", (Reshape((1, 1, 4)),))}


def test_a_short_constant_needs_no_node(b, rewrite):
    y = b.add(ADD, b.constant(np.float32(2)), b.input("x", (2, 3)))
    result = rewrite("add_broadcast_reshape", y)
    assert len(result.nodes) == 1
    assert [array.shape for array in result.constants.values()] == [(1, 1)]


def test_equal_ranks_need_no_reshape(b, untouched):
    assert untouched(
        "add_broadcast_reshape", b.add(ADD, b.input("x", (2, 1)), b.input("v", (1, 3)))
    )


def test_an_operand_quantized_per_axis_keeps_its_axes(b, untouched):
    v = b.input("v", (2,), "int8", Quantization((1.0, 2.0), (0, 0), axis=0))
    assert untouched("add_broadcast_reshape", b.add(ADD, b.input("x", (3, 2), "int8"), v))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Reshape((6, 4)), Reshape((6, 4))),
        (Permute((1, 2, 0)), Permute((1, 2, 0))),
        (Transpose((1, 2, 0)), Transpose((1, 2, 0))),
        (Transpose((1, 2, 0)), Permute((2, 0, 1))),
    ],
)
def test_equal_siblings_merge(b, rewrite, first, second):
    x = b.input("x", (2, 3, 4))
    p, q = b.add(first, x, name="p"), b.add(second, x, name="q")
    result = rewrite("squash_equal_siblings", b.add(ADD, p, q, name="y"), q)
    assert result.nodes == (
        Node(first, ("x",), ("p",), ("p", "q")),
        Node(ADD, ("p", "p"), ("y",), ("y",)),
    )
    assert result.outputs == {"y": "y", "q": "p"}


@pytest.mark.parametrize(
    ("first", "second", "source"),
    [
        (Reshape((6, 4)), Reshape((4, 6)), "x"),
        (Transpose((1, 2, 0)), Permute((1, 2, 0)), "x"),
        (Reshape((6, 4)), Reshape((6, 4)), "z"),
        (NEG, NEG, "x"),
    ],
)
def test_other_siblings_stay(b, untouched, first, second, source):
    b.input("x", (2, 3, 4)), b.input("z", (2, 3, 4))
    assert untouched("squash_equal_siblings", b.add(first, "x"), b.add(second, source))


def test_consecutive_reshapes_become_one(b, rewrite):
    x = b.input("x", (2, 3, 4))
    for name, shape in {"p": (6, 4), "q": (24,), "r": (4, 6)}.items():
        x = b.add(Reshape(shape), x, name=name)
    result = rewrite("optimize_consecutive_reshapes", x)
    assert result.nodes == (Node(Reshape((4, 6)), ("x",), ("r",), ("p", "q", "r")),)


def test_reshapes_that_restore_the_shape_vanish(b, rewrite):
    x = b.add(Reshape((2, 3)), b.add(Reshape((6,)), b.input("x", (2, 3))))
    result = rewrite("optimize_consecutive_reshapes", b.add(NEG, x, name="y"))
    assert result.nodes == (Node(NEG, ("x",), ("y",), ("y",)),)


@pytest.mark.parametrize("as_output", [False, True])
def test_a_reshape_with_another_reader_stays(b, untouched, as_output):
    flat = b.add(Reshape((6,)), b.input("x", (2, 3)))
    other = flat if as_output else b.add(NEG, flat)
    assert untouched("optimize_consecutive_reshapes", b.add(Reshape((3, 2)), flat), other)


def test_moves_of_a_constant_fold(b, rewrite):
    c = b.add(Reshape((2, 3)), b.constant(np.arange(6, dtype=np.float32)))
    c = b.add(Permute((1, 0)), c)
    result = rewrite([], b.add(ADD, b.input("x", (3, 2)), c))
    assert [node.op for node in result.nodes] == [ADD]
    (folded,) = result.constants.values()
    assert folded.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert not folded.flags.writeable
