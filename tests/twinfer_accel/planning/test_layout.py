from fractions import Fraction

import numpy as np
import pytest

from support.random_graphs import assert_faithful, random_network
from twinfer.compiler.passes import PASSES, ROUNDING_PASSES, run_passes
from twinfer.graph import ops
from twinfer.graph.builder import NetworkBuilder
from twinfer.graph.network import Derivation
from twinfer.graph.ops import Elementwise, Function, Reshape, Transpose, Window
from twinfer.graph.types import DataLayout, Quantization
from twinfer_accel.planning.layout import channels_last

ADD, MUL, TANH = (Elementwise(Function[name]) for name in ("ADD", "MUL", "TANH"))
TO_NHWC, TO_NCHW = Transpose((0, 2, 3, 1)), Transpose((0, 3, 1, 2))
SHAPE = (1, 4, 5, 6)


@pytest.fixture
def b():
    return NetworkBuilder()


def constant(b, *shape):
    return b.constant(np.random.default_rng(0).uniform(0.5, 1, shape).astype(np.float32))


def conv(b, x, name=None, layout=DataLayout.NCHW):
    _, channels, extents = layout.unpack(b.types[x].shape)
    kernel = (1,) * len(extents)
    weights = constant(b, 4, channels, *kernel)
    return b.add(ops.Conv(Window(kernel), layout=layout), x, weights, name=name)


def rewrite(b, *outputs):
    for tensor in outputs:
        b.output(tensor)
    network = b.build()
    result = channels_last(network)
    assert_faithful(network, result)
    return result


def labels(network):
    return " ".join(node.op.label for node in network.nodes)


def test_a_shuffle_stays_channels_last_if_any_part_of_its_split_is_convolved(b):
    x = conv(b, b.input("x", SHAPE))
    for _ in range(3):
        x = b.add(Transpose((0, 2, 1, 3, 4)), b.add(Reshape((1, 2, 2, 5, 6)), x))
        kept, other = b.add_many(ops.Split(1, (2, 2)), b.add(Reshape(SHAPE), x))
        x = b.add(
            ops.Concat(1), kept, b.add(ops.Conv(Window((1, 1))), other, constant(b, 2, 2, 1, 1))
        )
    assert labels(rewrite(b, conv(b, x))).count("Transpose") == 3 + 2


def test_a_convolution_gets_one_transpose_at_each_end(b):
    result = rewrite(b, conv(b, b.input("x", SHAPE), "y"))
    before, middle, after = result.nodes
    assert (before.op, middle.op.layout, after.op) == (TO_NHWC, DataLayout.NHWC, TO_NCHW)
    assert before.origin == middle.origin == after.origin == after.outputs == ("y",)
    assert result.constants[middle.inputs[1]] is b.constants[middle.inputs[1]]
    assert result.derivations == {
        before.output: Derivation("x", (TO_NHWC,)),
        middle.output: Derivation("y", (TO_NHWC,)),
    }


BETWEEN = {
    "Tanh": lambda b, x: b.add(TANH, x),
    "Add": lambda b, x: b.add(ADD, constant(b, 4, 1, 6), x),
    "Cast": lambda b, x: b.add(ops.Cast(np.dtype("float32")), x),
    "BatchNorm": lambda b, x: b.add(ops.BatchNorm(1, 0.1), x, *[constant(b, 4)] * 4),
    "Concat": lambda b, x: b.add(ops.Concat(1), constant(b, 1, 2, 5, 6), x),
    "Split": lambda b, x: b.add_many(ops.Split(2, (2, 3)), x)[1],
    "Pad": lambda b, x: b.add(ops.Pad(((0, 0), (1, 0), (0, 2), (3, 0))), x),
    "Slice": lambda b, x: b.add(ops.Slice((0, 3, 1, 0), (1, -1, 1, 2), (1, 2, 4, 3)), x),
    "Resize": lambda b, x: b.add(
        ops.Resize((None, None, ops.Sampling(10, Fraction(1, 2)), None)), x
    ),
    "ReduceMax": lambda b, x: b.add(ops.Reduce(ops.Reduction.MAX, (2,)), x),
    "Softmax": lambda b, x: b.add(ops.Softmax(1), x),
    "Broadcast": lambda b, x: b.add(ops.Broadcast((2, 4, 5, 6)), x),
    "Gather": lambda b, x: b.add(ops.Gather(1), x, b.constant([3, 0, -2])),
    "MaxPool": lambda b, x: b.add(ops.MaxPool(Window((2, 3))), x),
    "ConvTranspose": lambda b, x: b.add(
        ops.ConvTranspose(Window((2, 2))), x, constant(b, 3, 4, 2, 2)
    ),
    "DepthToSpace": lambda b, x: b.add(ops.DepthToSpace(2, DataLayout.NCHW), x),
    "BatchToSpace": lambda b, x: b.add(ops.BatchToSpace((1, 1), layout=DataLayout.NCHW), x),
    "Reshape": lambda b, x: b.add(Reshape((1, 4, 30)), x),
}


@pytest.mark.parametrize("label", BETWEEN)
def test_the_layout_is_carried_between_convolutions(b, label):
    y = conv(b, BETWEEN[label](b, conv(b, b.input("x", SHAPE))))
    assert labels(rewrite(b, y)) == f"Transpose Conv {label} Conv Transpose"


def test_an_input_is_transposed_once_and_as_late_as_possible(b):
    x = b.add(TANH, b.input("x", SHAPE))
    y = conv(b, b.add(ADD, x, conv(b, x)))
    assert labels(rewrite(b, y)) == "Tanh Transpose Conv Add Conv Transpose"


def test_a_converters_transposes_vanish(b):
    x = b.add(MUL, b.add(TO_NCHW, b.input("x", (1, 5, 6, 4))), constant(b, 4, 1, 1))
    y = b.add(ops.Permute((0, 3, 1, 2)), conv(b, x))
    assert labels(rewrite(b, b.add(Reshape((1, 60, 2)), y), y)) == "Mul Conv Reshape"


def test_a_flattened_head_needs_no_transpose(b):
    y = b.add(Reshape((1, 4, 30)), conv(b, b.input("x", SHAPE)))
    assert labels(rewrite(b, b.add(Transpose((0, 2, 1)), y))) == "Transpose Conv Reshape"


def test_a_channel_shuffle_costs_one_transpose(b):
    x = b.add(Reshape((1, 2, 2, 5, 6)), conv(b, b.input("x", SHAPE)))
    y = conv(b, b.add(Reshape(SHAPE), b.add(Transpose((0, 2, 1, 3, 4)), x)))
    assert labels(rewrite(b, y)) == "Transpose Conv Reshape Transpose Reshape Conv Transpose"


def test_readers_of_the_models_layout_share_a_transpose(b):
    y = conv(b, b.input("x", SHAPE), "y")
    product, flat = b.add(ops.MatMul(), y, constant(b, 6, 2)), b.add(Reshape((120,)), y)
    result = rewrite(b, product, flat, y)
    assert labels(result) == "Transpose Conv Transpose MatMul Reshape"
    assert result.nodes[2].output == "y"


def test_a_pooled_vector_is_only_reshaped(b):
    pooled = b.add(ops.Reduce(ops.Reduction.MEAN, (2, 3)), conv(b, b.input("x", SHAPE)))
    result = rewrite(b, b.add(Reshape((1, 4)), pooled), pooled)
    assert labels(result) == "Transpose Conv ReduceMean Reshape Reshape"
    assert result.nodes[3].inputs == result.nodes[4].inputs == result.nodes[2].outputs


def test_a_gate_from_a_matmul_is_reshaped_once(b):
    gate = b.add(
        Reshape((1, 4, 1, 1)), b.add(ops.MatMul(), b.input("v", (1, 3)), constant(b, 3, 4))
    )
    y = conv(b, b.add(MUL, gate, conv(b, b.input("x", SHAPE))))
    assert labels(rewrite(b, y)) == "MatMul Reshape Transpose Conv Mul Conv Transpose"


@pytest.mark.parametrize("shape", [(), (6,), (4, 1, 1), (5, 6), (4, 5, 6), SHAPE, (2, *SHAPE)])
def test_operands_in_different_layouts(b, shape):
    y = b.add(ADD, b.input("v", shape), conv(b, b.input("x", SHAPE)))
    assert labels(rewrite(b, y)).count("Transpose") <= 3


def test_a_models_transpose_is_not_made_dearer(b):
    y = b.add(ADD, b.add(Transpose((1, 0)), b.input("x", (3, 2)), name="t"), b.input("v", (2, 3)))
    result = rewrite(b, y)
    assert result.nodes == b.build().nodes


@pytest.mark.parametrize(
    ("perm", "expected"), [((1, 0, 2), "Resize Transpose"), ((0, 2, 1), "Transpose Resize")]
)
def test_a_resize_interpolates_its_axes_in_the_models_order(b, perm, expected):
    sampling = ops.Sampling(7, Fraction(3, 7))
    x = b.add(Transpose(perm), b.input("x", (3, 3, 3)))
    y = b.add(ops.Resize((None, sampling, sampling), ops.Interpolation.LINEAR), x)
    assert labels(rewrite(b, y)) == expected


def test_a_channels_last_network_is_left_alone(b):
    y = b.add(TANH, conv(b, b.input("x", SHAPE), layout=DataLayout.NHWC))
    assert rewrite(b, b.add(Reshape((4, 20)), y)).nodes == b.build().nodes


def test_a_quantized_axis_follows_its_tensor(b):
    x = b.input("x", (1, 2, 1, 1), "int8", Quantization((1.0, 2.0), (0, 0), axis=1))
    y = b.add(ops.Concat(0), b.add(ops.MaxPool(Window((1, 1))), x), x)
    assert labels(rewrite(b, y)) == "Transpose MaxPool Transpose Concat"


def test_an_empty_tensor(b):
    y = conv(b, b.add(Reshape((0, 4, 30)), conv(b, b.input("x", (0, 4, 5, 6)))))
    assert rewrite(b, y).types[y].shape == (0, 4, 30)


@pytest.mark.parametrize("seed", range(100, 160))
def test_random_networks_keep_every_bit(seed):
    network = random_network(seed)
    result = channels_last(run_passes(network, PASSES.keys() - ROUNDING_PASSES if seed % 2 else ()))
    assert_faithful(network, result)
    assert all(getattr(node.op, "layout", None) is not DataLayout.NCHW for node in result.nodes)
