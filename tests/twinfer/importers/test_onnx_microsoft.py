"""The operators that ONNX Runtime's quantiser writes in its own domain, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper

import twinfer
from support.onnx_cases import case
from support.onnx_models import run_onnxruntime, single_node
from support.operands import Input, assert_same_outputs, data, floats, outputs_of
from twinfer.importers import read_model
from twinfer.importers.from_onnx import microsoft


def levels(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def encoding(scale, zero, dtype=np.uint8):
    return np.float32(scale), dtype(zero)


A = Input(levels(2, 3, 4, 5)), *encoding(0.031, 120)
B = Input(levels(3, 1, 5)), *encoding(0.017, 90)
SIGNED = Input(levels(2, 7, dtype=np.int8)), *encoding(0.043, -7, np.int8)
ROWS = Input(levels(4, 6)), *encoding(0.031, 120)
# With larger weights, ONNX Runtime saturates pairs of products on some CPUs.
WEIGHTS = levels(3, 6, dtype=np.int8) // 2, floats(0.0011, 0.0023, 0.0037), np.int8([0, 0, 0])
RESULT = encoding(0.0413, 101)

CASES = [
    case("QLinearAdd", *A, *B, *RESULT),
    case("QLinearAdd", *SIGNED, *SIGNED[:2], np.int8(5), *encoding(0.0713, 0, np.int8)),
    case("QLinearMul", *A, *B, *RESULT),
    case("QLinearSigmoid", *A, *encoding(1 / 256, 0)),
    case("QLinearLeakyRelu", *SIGNED, *encoding(0.0313, -100, np.int8), alpha=0.13),
    case("QLinearGlobalAveragePool", *A, *encoding(0.0113, 128), channels_last=0),
    case("QLinearAveragePool", *A, *RESULT, kernel_shape=[3, 2], pads=[1, 0, 1, 1]),
    case("QLinearConcat", *RESULT, *A, Input(levels(2, 1, 4, 5)), *RESULT, axis=1),
    case("QLinearWhere", Input(levels(4, 5) > 99), *A, *B, *RESULT),
    *(case("QLinearSoftmax", *A, *encoding(1 / 256, 0), axis=2, version=v) for v in (11, 13)),
    case("QGemm", *ROWS, *WEIGHTS, np.int32([900, -5000, 0]), *RESULT, transB=1, alpha=0.5),
    case("QGemm", *ROWS, levels(4, 2), *encoding(0.002, 130), transA=1),
    case("QuantizeLinear", data(3, 4), *encoding(0.001, 30000, np.uint16)),
    case("DequantizeLinear", Input(WEIGHTS[0]), *WEIGHTS[1:], axis=0),
]


def own_node(kind, *operands, version=None, **attributes):
    model, inputs = single_node(kind, *operands, **attributes)
    (node,) = model.graph.node
    node.domain = microsoft.DOMAIN
    if version:
        node.attribute.append(helper.make_attribute("opset", version))
    model.opset_import.append(helper.make_opsetid(microsoft.DOMAIN, 1))
    return model, inputs


@pytest.mark.parametrize(("kind", "operands", "attributes"), CASES)
def test_operator_matches_onnxruntime(kind, operands, attributes):
    model, inputs = own_node(kind, *operands, **attributes)
    assert_same_outputs(outputs_of(read_model(model), inputs), run_onnxruntime(model, inputs))


def test_every_operator_has_a_case():
    assert {f"{microsoft.DOMAIN}.{entry.values[0]}" for entry in CASES} == {*microsoft.LOWERINGS}


@pytest.mark.parametrize(
    ("kind", "operands", "attributes", "complaint"),
    [
        ("QLinearAdd", [*A, *B], {}, "operand 6 is missing"),
        ("QLinearSigmoid", [*A, *RESULT, *RESULT], {}, "cannot take 7 operands"),
        ("QLinearConcat", [*RESULT, *A, A[0]], {"axis": 0}, "cannot take 6 operands"),
        ("QLinearConcat", [*RESULT, *A], {}, "'axis' is missing"),
        ("QLinearSigmoid", [A[0], floats(1, 2), None, *RESULT], {}, "cannot be 2 numbers"),
        ("QLinearSigmoid", [data(3), *RESULT, *RESULT], {}, "cannot take a float32 tensor"),
    ],
)
def test_an_invalid_node_is_named(kind, operands, attributes, complaint):
    with pytest.raises(twinfer.ModelError, match=f"{kind} node 'subject'.*{complaint}"):
        read_model(own_node(kind, *operands, **attributes)[0])
