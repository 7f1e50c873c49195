"""One small node for each operator of ONNX Runtime's own domain that loads."""

import numpy as np
from onnx import helper

from support.onnx_cases import case
from support.onnx_models import single_node
from support.operands import Input, data, floats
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
