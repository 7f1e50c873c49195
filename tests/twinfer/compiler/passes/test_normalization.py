import numpy as np
import pytest

from twinfer.compiler.passes import run_passes
from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction

PASS = "fuse_normalization"


def spelled_out(b, dtype="float32", axes=(1, 2), epsilon=0.25, swap=False, second=Reduction.MEAN):
    def apply(function, *operands, name):
        return b.add(ops.Elementwise(function), *operands, name=name)

    x = b.input("x", (2, 3, 4), dtype)
    mean = b.add(ops.Reduce(Reduction.MEAN, (2, 1)), x, name="mean")
    d = apply(Function.SUB, x, mean, name="d")
    v = b.add(ops.Reduce(second, axes), apply(Function.MUL, d, d, name="square"), name="v")
    terms = [v, b.constant(np.asarray(epsilon, dtype))]
    shifted = apply(Function.ADD, *(terms[::-1] if swap else terms), name="shifted")
    return apply(Function.DIV, d, apply(Function.SQRT, shifted, name="root"), name="y")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("epsilon", [0.25, [0.25]])
def test_the_pattern_becomes_one_node(b, rewrite, dtype, swap, epsilon):
    (node,) = rewrite(PASS, spelled_out(b, dtype, swap=swap, epsilon=epsilon)).nodes
    assert (node.op, node.inputs, node.output) == (ops.Normalize((1, 2), 0.25), ("x",), "y")
    assert node.origin == ("mean", "d", "square", "v", "shifted", "root", "y")


def test_it_is_found_among_the_other_passes(b):
    b.output(spelled_out(b, epsilon=[0.25]))
    assert [node.op.label for node in run_passes(b.build()).nodes] == ["Normalize"]


@pytest.mark.parametrize("read", ["mean", "d", "square", "v", "shifted", "root"])
def test_an_intermediate_with_another_reader_stays(b, untouched, read):
    assert untouched(PASS, spelled_out(b), read)


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "float16"},
        {"axes": (2,)},
        {"second": Reduction.SUM},
        {"epsilon": [1, 2, 3, 4]},
        {"epsilon": [[[[1]]]]},
    ],
)
def test_a_near_miss_stays(b, untouched, change):
    assert untouched(PASS, spelled_out(b, **change))
