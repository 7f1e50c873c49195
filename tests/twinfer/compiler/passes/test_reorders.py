from dataclasses import replace

import numpy as np
import pytest

from twinfer.compiler.passes import PASSES, run_passes
from twinfer.graph import ops
from twinfer.graph.network import Derivation, Node
from twinfer.graph.ops import Elementwise, Function, Permute, Reshape, Transpose
from twinfer.graph.types import DataLayout, Quantization

ADD, MUL, TANH = (Elementwise(Function[name]) for name in ("ADD", "MUL", "TANH"))
ROTATE, BACK = (1, 2, 0), (2, 0, 1)
PER_AXIS = Quantization((1.0, 2.0), (0, 0), axis=0)


@pytest.fixture(params=[Permute, Transpose])
def kind(request):
    return request.param


@pytest.fixture
def word(kind):
    return kind.__name__.lower()


def test_inverse_pairs_cancel(b, rewrite, kind, word):
    x = b.add(kind(BACK), b.add(kind(ROTATE), b.input("x", (2, 3, 4))), name="same")
    result = rewrite(f"optimize_inverse_{word}s", b.add(TANH, x, name="y"), x)
    assert result.nodes == (Node(TANH, ("x",), ("y",), ("y",)),)
    assert result.outputs == {"y": "y", "same": "x"}


def test_the_two_spellings_of_one_perm_cancel(b, rewrite):
    y = b.add(Permute(ROTATE), b.add(Transpose(ROTATE), b.input("x", (2, 3, 4))))
    assert rewrite("optimize_inverse_permutes", y).nodes == ()


def test_the_first_of_a_pair_stays_for_its_other_readers(b, rewrite, kind, word):
    first = b.add(kind(ROTATE), b.input("x", (2, 3, 4)))
    result = rewrite(f"optimize_inverse_{word}s", b.add(kind(BACK), first), first)
    assert [node.op for node in result.nodes] == [kind(ROTATE)]


def test_other_pairs_stay(b, untouched, kind, word):
    y = b.add(kind(ROTATE), b.add(kind(ROTATE), b.input("x", (3, 3, 3))))
    assert untouched(f"optimize_inverse_{word}s", y)


def test_a_pass_keeps_to_its_own_spelling(b, untouched):
    y = b.add(Transpose(BACK), b.add(Transpose(ROTATE), b.input("x", (2, 3, 4))))
    assert untouched("optimize_inverse_permutes", y)


@pytest.mark.parametrize(
    "op",
    [
        TANH,
        Elementwise(Function.CLAMP, (0.0, 6.0)),
        Elementwise(Function.COPY),
        Elementwise(Function.FLOOR),
        Elementwise(Function.FAKE_QUANTIZE, (0.5, -4.0, 3.0)),
    ],
)
def test_a_reorder_moves_up(b, rewrite, kind, word, op):
    y = b.add(kind(ROTATE), b.add(op, b.input("x", (2, 3, 4)), name="f"), name="y")
    result = rewrite(f"move_{word}_up", y)
    moved = result.nodes[0].output
    assert result.nodes == (
        Node(kind(ROTATE), ("x",), (moved,), ("y",)),
        Node(op, (moved,), ("y",), ("f",)),
    )
    assert result.derivations == {moved: Derivation("x", (Transpose(kind(ROTATE).sources),))}


@pytest.mark.parametrize(
    ("shape", "labels"),
    [
        ((2, 3, 4), ["Transpose", "Transpose", "Add"]),
        ((2, 1, 4), ["Transpose", "Transpose", "Add"]),
        ((3, 4), ["Transpose", "Reshape", "Add"]),
        ((4,), ["Transpose", "Reshape", "Add"]),
        ((1, 1, 1), ["Transpose", "Add"]),
    ],
)
def test_it_moves_to_each_input_under_broadcasting(b, rewrite, shape, labels):
    total = b.add(ADD, b.input("x", (2, 3, 4)), b.input("v", shape))
    result = rewrite("move_transpose_up", b.add(Transpose(ROTATE), total))
    assert [node.op.label for node in result.nodes] == labels


def test_constants_and_shared_sources_cost_no_second_reorder(b, rewrite, kind, word):
    x = b.add(ADD, b.input("x", (2, 3, 4)), b.constant(np.ones((3, 4), np.float32).cumsum(1)))
    y = b.add(kind(BACK), b.add(MUL, x, b.add(TANH, x)))
    assert [n.op for n in rewrite(f"move_{word}_up", y).nodes] == [kind(BACK), ADD, TANH, MUL]


def test_it_merges_with_the_reorders_that_it_meets(b, rewrite, kind, word):
    y = b.add(TANH, b.add(kind(ROTATE), b.input("x", (2, 3, 4))))
    y = b.add(kind(ROTATE), b.add(kind(ROTATE), y))
    assert [node.op for node in rewrite(f"move_{word}_up", y).nodes] == [TANH]


@pytest.mark.parametrize("as_output", [False, True])
def test_it_stays_below_a_layer_with_another_reader(b, untouched, kind, word, as_output):
    f = b.add(TANH, b.input("x", (2, 3, 4)))
    assert untouched(f"move_{word}_up", b.add(kind(ROTATE), f), f if as_output else b.add(TANH, f))


@pytest.mark.parametrize("op", [ops.Softmax(1), Elementwise(Function.NEG)])
def test_it_stays_below_other_layers(b, untouched, kind, word, op):
    assert untouched(f"move_{word}_up", b.add(kind(ROTATE), b.add(op, b.input("x", (2, 3, 4)))))


def test_it_stays_below_a_tensor_quantized_per_axis(b, untouched):
    x = b.add(Elementwise(Function.COPY), b.input("x", (2, 3, 4), "int8", PER_AXIS))
    assert untouched("move_transpose_up", b.add(Transpose(ROTATE), x))


def test_it_does_not_part_a_convolution_from_its_scale(b, rewrite):
    weights = b.constant(np.ones((2, 2, 1), np.float32))
    y = b.add(ops.Conv(ops.Window((1,))), b.input("x", (1, 2, 5)), weights)
    y = b.add(Transpose((0, 2, 1)), b.add(MUL, y, b.constant(np.float32(3))))
    assert [node.op.label for node in rewrite(PASSES, y).nodes] == ["Conv", "Transpose"]


def test_moving_only_unit_axes_is_a_reshape(b, rewrite, kind, word):
    y = b.add(kind((0, 3, 2, 1)), b.input("x", (2, 5, 1, 1)), name="y")
    assert rewrite(f"{word}_as_reshape", y).nodes == (
        Node(Reshape((2, 1, 1, 5)), ("x",), ("y",), ("y",)),
    )


def test_swapping_equal_extents_is_no_reshape(b, untouched, kind, word):
    assert untouched(f"{word}_as_reshape", b.add(kind((2, 1, 0)), b.input("x", (3, 1, 3))))


def test_moving_a_quantized_axis_is_no_reshape(b, untouched):
    x = b.input("x", (2, 1), "int8", PER_AXIS)
    assert untouched("transpose_as_reshape", b.add(Transpose((1, 0)), x))


def test_depth_to_space(b, rewrite, kind, word):
    swapped = b.add(kind((3, 1, 2, 0)), b.input("x", (1, 2, 3, 4)), name="p")
    y = b.add(ops.BatchToSpace((2, 2)), swapped, name="y")
    assert rewrite(f"{word}_and_batch_to_space_as_depth_to_space", y).nodes == (
        Node(ops.DepthToSpace(2, DataLayout.NHWC), ("x",), ("y",), ("p", "y")),
    )


@pytest.mark.parametrize(
    ("shape", "perm", "op"),
    [
        ((1, 2, 3, 4), (3, 2, 1, 0), ops.BatchToSpace((2, 2))),
        ((1, 1, 3, 4), (3, 1, 2, 0), ops.BatchToSpace((2, 2), layout=DataLayout.NCHW)),
        ((1, 2, 3, 4), (3, 1, 2, 0), ops.BatchToSpace((1, 4))),
        ((1, 2, 3, 4), (3, 1, 2, 0), ops.BatchToSpace((2, 2), ((0, 0), (0, 1)))),
        ((1, 2, 3, 8), (3, 1, 2, 0), ops.BatchToSpace((2, 2))),
        ((2, 2, 3, 4), (3, 1, 2, 0), ops.BatchToSpace((2, 2))),
    ],
    ids=["perm", "layout", "block", "crops", "batch", "channels"],
)
def test_what_is_not_depth_to_space(b, untouched, kind, word, shape, perm, op):
    y = b.add(op, b.add(kind(perm), b.input("x", shape)))
    assert untouched(f"{word}_and_batch_to_space_as_depth_to_space", y)


def test_a_middle_tensor_quantized_unlike_either_end_stays(b):
    x = b.input("x", (1, 2, 3, 4), "int8", Quantization((1.0,), (0,)))
    b.output(b.add(ops.BatchToSpace((2, 2)), b.add(Permute((3, 1, 2, 0)), x, name="p")))
    network = b.build()
    assert len(run_passes(network).nodes) == 1
    middle = replace(network.types["p"], quantization=Quantization((2.0,), (0,)))
    assert run_passes(replace(network, types={**network.types, "p": middle})).nodes == network.nodes
