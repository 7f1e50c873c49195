import numpy as np
import pytest

from twinfer.compiler.passes import PASSES, run_passes
from twinfer.graph.ops import BatchNorm, Conv, ConvTranspose, Elementwise, Function, Window
from twinfer.graph.types import DataLayout

ADD, SUB, MUL, DIV, MAX = (Elementwise(Function[n]) for n in ("ADD", "SUB", "MUL", "DIV", "MAX"))
POINT = Window((1, 1))
CONV = Conv(POINT)


def constant(b, values):
    return b.constant(np.asarray(values, np.float32))


def conv(b, op=CONV, weights=(2, 4), bias=(1, 3), shape=(1, 2, 2, 2)):
    """A pointwise filter whose two outputs have one weight each, repeated over the inputs."""
    filters = np.repeat(np.reshape(weights, (2, 1, 1, 1)), 2 // op.groups, axis=1)
    parameters = [constant(b, values) for values in (filters, bias) if values is not None]
    return b.add(op, b.input("x", shape), *parameters, name="conv")


def batch_norm(b, x, axis=1, gamma=(3, 1), variance=(3, 15)):
    """With the defaults, s = (3/2, 1/4)."""
    gamma = gamma if isinstance(gamma, str) else constant(b, gamma)
    statistics = [constant(b, values) for values in ((10, 20), (5, 7), variance)]
    return b.add(BatchNorm(axis, 1.0), x, gamma, *statistics, name="norm")


def parameters(network):
    (node,) = network.nodes
    weights, bias = (network.constants[name] for name in node.inputs[1:])
    return weights[:, 0, 0, 0].tolist(), bias.tolist()


@pytest.mark.parametrize("layout", DataLayout)
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("kind", [Conv, ConvTranspose])
def test_batch_norm_folds(b, rewrite, kind, groups, layout):
    op = kind(POINT, groups, layout)
    result = rewrite("fuse_batch_norm", batch_norm(b, conv(b, op), layout.channel_axis(4)))
    assert parameters(result) == ([3, 1], [4, 19])
    (node,) = result.nodes
    assert (node.op, node.output, node.origin) == (op, "norm", ("conv", "norm"))
    assert "conv" not in result.types


def test_batch_norm_gives_a_bias_and_may_silence_a_channel(b, rewrite):
    result = rewrite("fuse_batch_norm", batch_norm(b, conv(b, bias=None), gamma=(3, 0)))
    assert parameters(result) == ([3, 0], [2.5, 20])


@pytest.mark.parametrize(
    "change", [{"axis": 3}, {"variance": (3, -1)}, {"gamma": (3e38, 1)}, {"gamma": "g"}], ids=str
)
def test_other_batch_norms_stay(b, untouched, change):
    b.input("g", (2,))
    assert untouched("fuse_batch_norm", batch_norm(b, conv(b), **change))


def test_a_lone_batch_norm_stays(b, rewrite):
    (node,) = rewrite(PASSES, batch_norm(b, b.input("x", (1, 2, 3)))).nodes
    assert node.op == BatchNorm(1, 1.0)


@pytest.mark.parametrize("name", ["fuse_batch_norm", "fuse_affine"])
@pytest.mark.parametrize("obstacle", ["output", "reader", "weights", "bias"])
def test_a_shared_or_variable_convolution_stays(b, untouched, name, obstacle):
    weights, bias = (
        b.input(role, shape) if role == obstacle else constant(b, np.ones(shape))
        for role, shape in (("weights", (2, 2, 1, 1)), ("bias", (2,)))
    )
    x = b.add(CONV, b.input("x", (1, 2, 2, 2)), weights, bias)
    if obstacle in ("output", "reader"):
        b.output(x if obstacle == "output" else b.add(MAX, x, x))
    y = b.add(MUL, x, constant(b, 2)) if name == "fuse_affine" else batch_norm(b, x)
    assert untouched(name, y)


@pytest.mark.parametrize(
    ("op", "constant_first", "expected"),
    [
        (ADD, False, ([2, 4], [3, 11])),
        (ADD, True, ([2, 4], [3, 11])),
        (SUB, False, ([2, 4], [-1, -5])),
        (SUB, True, ([-2, -4], [1, 5])),
        (MUL, False, ([4, 32], [2, 24])),
        (MUL, True, ([4, 32], [2, 24])),
        (DIV, False, ([1, 0.5], [0.5, 0.375])),
    ],
)
@pytest.mark.parametrize(
    ("filter_", "shape"), [(CONV, (2, 1, 1)), (ConvTranspose(POINT, 1, DataLayout.NHWC), (2,))]
)
def test_a_vector_folds(b, rewrite, op, constant_first, expected, filter_, shape):
    operands = [conv(b, filter_), constant(b, np.reshape([2, 8], shape))]
    y = b.add(op, *(reversed(operands) if constant_first else operands), name="y")
    result = rewrite("fuse_affine", y)
    assert parameters(result) == expected
    assert result.nodes[0].origin == ("conv", "y")


def test_a_chain_of_folds_rounds_once(b):
    y = conv(b, bias=(0.1, 0.3))
    for op, value in ((DIV, 41), (ADD, 4096), (SUB, 4096), (MUL, 41)):
        y = b.add(op, y, constant(b, value))
    b.output(y)
    assert parameters(run_passes(b.build())) == ([2, 4], np.float32([0.1, 0.3]).tolist())


def test_shared_weights_are_not_changed_for_their_other_reader(b, rewrite):
    x, weights = b.input("x", (1, 2, 2, 2)), constant(b, np.ones((2, 2, 1, 1)))
    scaled = b.add(MUL, b.add(CONV, x, weights), constant(b, 3))
    assert len(rewrite("fuse_affine", scaled, b.add(CONV, x, weights)).nodes) == 2


@pytest.mark.parametrize(
    ("op", "value"),
    [
        pytest.param(MAX, 2, id="not affine"),
        pytest.param(MUL, [2, 3], id="along the width"),
        pytest.param(ADD, np.ones((3, 2, 1, 1)), id="widens the batch"),
        pytest.param(ADD, np.ones((1, 1, 1, 1, 1)), id="raises the rank"),
        pytest.param(MUL, [[[2]], [[0]]], id="zero factor"),
        pytest.param(DIV, 0, id="zero divisor"),
        pytest.param(DIV, np.inf, id="infinite divisor"),
        pytest.param(ADD, np.nan, id="NaN"),
        pytest.param(MUL, 1e38, id="overflow"),
        pytest.param(MUL, 1e-39, id="underflow"),
    ],
)
def test_other_constants_stay(b, untouched, op, value):
    assert untouched("fuse_affine", b.add(op, conv(b), constant(b, value)))


@pytest.mark.parametrize(("bias", "factor"), [(1e30, 1e10), (1e-30, 1e-10)])
def test_a_bias_must_stay_in_range(b, untouched, bias, factor):
    assert untouched("fuse_affine", b.add(MUL, conv(b, bias=(1, bias)), constant(b, factor)))


def test_a_constant_divided_by_the_result_stays(b, untouched):
    assert untouched("fuse_affine", b.add(DIV, constant(b, 2), conv(b)))


def test_a_second_tensor_stays(b, untouched):
    assert untouched("fuse_affine", b.add(ADD, conv(b), b.input("v", (2, 1, 1))))
