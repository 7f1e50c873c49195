"""ONNX's quantised operators, bit for bit against ONNX Runtime or their formulas."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from support.onnx_models import make_model, run_onnxruntime, single_node
from support.operands import Input, assert_same_outputs, data, floats, noise, outputs_of
from twinfer.errors import ModelError
from twinfer.importers import read_model

STORED = (np.int8, np.uint8, np.int16, np.uint16)
GRANULARITIES = [
    ((), {}),
    ((5,), {"axis": 1}),
    ((4,), {"axis": -1}),
    ((3, 3, 4), {"block_size": 2}),
]


def whole(dtype, *shape):
    limits = np.iinfo(dtype)
    random = np.random.default_rng([2, *shape])
    return np.asarray(random.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def scales(*shape):
    return np.asarray(np.abs(noise(*shape)) / 50 + np.float32(0.005))


def run(kind, *operands, **attributes):
    model, inputs = single_node(kind, *operands, **attributes)
    return outputs_of(read_model(model), inputs)


def agree(kind, *operands, **attributes):
    expected = run_onnxruntime(*single_node(kind, *operands, **attributes))
    assert_same_outputs(run(kind, *operands, **attributes), expected, rtol=0, atol=0)


@pytest.fixture(params=[np.asarray, Input], ids=["constant", "run-time"])
def given(request):
    return request.param


@pytest.mark.parametrize("dtype", STORED)
@pytest.mark.parametrize(("shape", "attributes"), GRANULARITIES)
def test_quantize_and_dequantize(given, dtype, shape, attributes):
    parameters = given(scales(*shape)), given(whole(dtype, *shape))
    agree("QuantizeLinear", data(3, 5, 4), *parameters, **attributes)
    agree("DequantizeLinear", Input(whole(dtype, 3, 5, 4)), *parameters, **attributes)


def test_ties_go_to_even_before_the_zero_point_is_added():
    x = Input(floats(-np.inf, -3e38, -1.5, -0.5, 0.5, 1.5, 2.5, 3e38, np.inf))
    y = run("QuantizeLinear", x, np.float32(1), np.int8(1))["y0"]
    assert y.tolist() == [-128, -128, -1, 1, 1, 3, 3, 127, 127]


def test_types_without_a_zero_point():
    agree("QuantizeLinear", data(9), scales())
    agree("QuantizeLinear", data(9), scales(), output_dtype=TensorProto.INT16)
    agree("DequantizeLinear", Input(whole(np.int32, 9)), scales())
    agree("DequantizeLinear", Input(whole(np.int8, 9)), np.float16(0.1))


@pytest.mark.parametrize("x", [noise(4, 9), np.abs(noise(7)), -np.abs(noise(7)), floats(0, 0)])
def test_dynamic_quantization(x):
    agree("DynamicQuantizeLinear", Input(x), outputs=3)


@pytest.mark.parametrize(("left", "right"), [*itertools.product(STORED[:2], repeat=2)])
def test_integer_products_are_exact(given, left, right):
    a, b, a_zero, b_zero = (
        whole(left, 2, 3, 40),
        whole(right, 40, 5),
        whole(left, 3),
        whole(right, 5),
    )
    for rows in (a_zero[0], a_zero):
        y = run("MatMulInteger", Input(a), given(b), given(rows), given(b_zero))["y0"]
        expected = (np.int32(a) - rows.reshape(-1, 1)) @ (np.int32(b) - b_zero)
        np.testing.assert_array_equal(y, expected, strict=True)


def test_a_zero_point_given_at_run_time_leaves_the_left_factor_in_bytes():
    a, b = whole(np.uint8, 2, 3, 40), whole(np.int8, 40, 5)
    operands = Input(a), b, Input(np.uint8(201)), np.int8(-3)
    y = run("MatMulInteger", *operands)["y0"]
    np.testing.assert_array_equal(y, (np.int32(a) - 201) @ (np.int32(b) + 3), strict=True)
    network = read_model(single_node("MatMulInteger", *operands)[0])
    (product,) = (node for node in network.nodes if node.op.label == "MatMul")
    assert network.types[product.inputs[0]].dtype == np.uint8


def test_convolutions_pad_with_the_zero_point(given):
    x, x_zero = Input(whole(np.uint8, 1, 4, 5, 6)), given(np.uint8(131))
    weights, window = given(whole(np.uint8, 6, 2, 3, 2)), {"group": 2, "pads": [1, 0, 2, 1]}
    agree("ConvInteger", x, weights, x_zero, given(np.uint8(77)), **window)
    agree(
        "QLinearConv",
        *(x, given(scales()), x_zero),
        *(weights, given(scales(6)), given(np.full(6, 77, np.uint8))),
        *(given(np.float32(0.3)), given(np.uint8(101)), given(np.int32(whole(np.int16, 6)))),
        **window,
    )


def test_requantized_product(given):
    agree(
        "QLinearMatMul",
        *(Input(whole(np.uint8, 2, 3, 9)), given(scales()), given(np.uint8(120))),
        *(given(whole(np.uint8, 9, 5)), given(scales(5)), given(whole(np.uint8, 5))),
        *(given(np.float32(0.3)), given(np.uint8(101))),
    )


@pytest.mark.parametrize(("zero", "stored"), [(128, np.int8), (3, np.int16)])
def test_constant_zero_points_cost_no_node(zero, stored):
    weights = np.uint8([[0, 255]])
    operands = Input(whole(np.uint8, 3, 1)), weights, np.uint8(9), np.uint8(zero)
    network = read_model(single_node("MatMulInteger", *operands)[0])
    (node,) = network.nodes
    assert node.op.zero_point == 9
    assert network.types[node.inputs[1]].dtype == stored


def test_the_weights_of_a_qdq_model_are_dequantized_at_load():
    nodes = [
        make_node("DequantizeLinear", ["x", "scale", "zero"], ["real"], "in"),
        make_node("DequantizeLinear", ["w", "scales"], ["weights"], "weights"),
        make_node("MatMul", ["real", "weights"], ["product"], "product"),
        make_node("QuantizeLinear", ["product", "scale", "zero"], ["y"], "out"),
    ]
    constants = {
        "w": whole(np.int8, 4, 5),
        "scales": scales(5),
        "scale": scales(),
        "zero": np.int8(3),
    }
    network = read_model(make_model(nodes, {"x": whole(np.int8, 2, 4)}, ["y"], constants))
    assert network.constants["weights"].dtype == np.float32
    assert {node.origin for node in network.nodes} == {("in",), ("product",), ("out",)}


@pytest.mark.parametrize(
    ("shape", "attributes", "cause"),
    [((3,), {}, "needs 5"), ((3, 2), {}, "block_size"), ((3, 2), {"block_size": 2}, "blocks of 2")],
)
def test_scales_that_do_not_fit(shape, attributes, cause):
    with pytest.raises(ModelError, match=cause):
        run("QuantizeLinear", data(3, 5), scales(*shape), **attributes)
