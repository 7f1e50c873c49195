import numpy as np
import pytest

from twinfer.compiler.passes.half_weights import round_weights_to_half
from twinfer.graph import ops

POINTWISE = ops.Conv(ops.Window((1,)))


def test_weights_are_rounded_for_their_sums_alone(b):
    x, w = b.input("x", (1, 1, 1)), b.constant(np.float32([[[0.1]]]), "w")
    b.output(b.add(POINTWISE, x, w, b.constant(np.float32([0.1]), "bias")))
    b.output(b.add(ops.MatMul(), x, w))
    b.output(b.add(ops.MatMul(), w, x))
    network, (name,) = round_weights_to_half(b.build())
    assert [node.inputs for node in network.nodes] == [("x", name, "bias"), ("x", name), ("w", "x")]
    assert network.constants[name].dtype == np.float32
    assert network.constants[name].item() == 0.0999755859375
    assert network.constants["w"].item() == network.constants["bias"].item() == np.float32(0.1)


@pytest.mark.parametrize(
    "weights", [np.float32([[0.1, 65520]]), np.float64([[0.1, 1]]), np.int8([[1, 2]])]
)
def test_weights_that_overflow_or_have_another_type_stay(b, weights):
    b.output(b.add(ops.MatMul(), b.input("x", (1, 1), weights.dtype), b.constant(weights)))
    network, names = round_weights_to_half(b.build())
    assert (network.nodes, names) == (b.build().nodes, frozenset())


def test_float16_weights_are_not_rounded_again_by_a_fold(b, untouched):
    y = b.add(POINTWISE, b.input("x", (1, 1, 2), "float16"), b.constant(np.float16([[[0.1]]])))
    y = b.add(ops.Elementwise(ops.Function.MUL), y, b.constant(np.float16(3)))
    assert untouched("fuse_affine", y)
