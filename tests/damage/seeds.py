"""The sound models that get damaged. Each is a function that gives a file's content."""

from functools import cache, partial

import numpy as np
from onnx import TensorProto, helper, numpy_helper, parser

from support import (
    int16_cases,
    microsoft_cases,
    onnx_cases,
    quantized_cases,
    sparse_cases,
    tflite_cases,
)
from support.control_flow_cases import ONNX_CALLS, onnx_model, tflite_accumulator, tflite_model
from support.onnx_cases import X, case
from support.onnx_models import make_model, single_node
from support.operands import Input, data, floats, noise
from support.tflite_layers import LAYERS
from support.tflite_models import SAME, TfliteWriter, options, single_operator

WEIGHTS_FILE, WEIGHTS = "weights.bin", noise(2, 3).tobytes() * 2
"""This lies beside each damaged file."""

_BYTES = Input(np.arange(48, dtype=np.uint8).reshape(1, 2, 4, 6))
_SCALED = np.float32(0.1), np.uint8(3)
_MORE_NODES = [
    *(
        case("Resize", X, *target, mode=mode, antialias=1, coordinate_transformation_mode=where)
        for mode in ("nearest", "linear", "cubic")
        for where, *target in [
            ("half_pixel", None, floats(1, 1, 2, 0.6)),
            ("align_corners", None, None, [2, 4, 3, 9]),
            ("tf_crop_and_resize", floats(0, 0, 0.2, 0.1, 1, 1, 1.2, 0.7), None, [2, 4, 3, 3]),
        ]
    ),
    case("Upsample", X, floats(1, 1, 2, 2), opset=9),
    case("QuantizeLinear", X, np.abs(noise(4)), np.int8([1, 2, 3, 4])),
    case("DequantizeLinear", _BYTES, noise(1, 2, 4, 3), axis=3, block_size=2),
    case("DynamicQuantizeLinear", X, outputs=3),
    case("ConvInteger", _BYTES, np.ones((3, 2, 2, 2), np.uint8), np.uint8(1), np.uint8(2)),
    case("MatMulInteger", _BYTES, np.ones((6, 2), np.uint8), np.uint8(1), np.uint8([1, 2])),
    case("QLinearConv", _BYTES, *_SCALED, np.ones((3, 2, 2, 2), np.uint8), *_SCALED * 2),
    case("QLinearMatMul", _BYTES, *_SCALED, np.ones((6, 2), np.uint8), *_SCALED * 2),
    case("MeanVarianceNormalization", X, axes=[2, 3]),
    case("Attention", X, data(2, 4, 7, 6), data(2, 4, 7, 3), opset=23),
]
_HEAD = '<ir_version: 10, opset_import: ["": 21, "own": 1]>'
_TEXTS = [
    """block (float[1, 2, 6, 6] x) => (float[1, 4] y, float[1, 2, 3, 3] p)
    <float[2, 2, 1, 1] w = {1, 2, 3, 4}, float[2] b = {1, 2}, int64[1] rest = {-1}> {
        c = Conv(x, w, b)
        n = BatchNormalization(c, b, b, b, b)
        r = Relu(n)
        s = Add(r, x)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(s)
        j = Concat<axis = 1>(p, p)
        g = GlobalAveragePool(j)
        batch = Shape<end = 1>(g)
        shape = Concat<axis = 0>(batch, rest)
        f = Reshape(g, shape)
        y = Softmax(f)
    }""",
    """branches (float[2, 1] x) => (float[2] y) <int64 two = {2}> {
        size = Size(x)
        fits = Equal(size, two)
        y = If(fits) <
            then_branch = a () => (float[2] s) <int64[1] axes = {1}> { s = Squeeze(x, axes) },
            else_branch = b () => (float[2, 1] n) { n = Neg(x) }
        >
    }""",
    """calls (float[2, 3] x) => (float[2, 3] y) { y = own.Outer<slope = 0.5>(x) }
    <domain: "own", opset_import: ["": 21, "own": 1]>
    Outer<slope>(a) => (b) { c = own.Inner<s: float = @slope>(a)  b = own.Inner<s = 2.0>(c) }
    <domain: "own", opset_import: ["": 21, "own": 1]>
    Inner<s>(a) => (b) { c = LeakyRelu<alpha: float = @s>(a)  b = Add(a, c) }""",
]


def _with_stored_weights():
    """One constant is external, and one sparse."""
    model = make_model([helper.make_node("Sum", ["x", "e", "s"], ["y"])], {"x": [2, 3]}, ["y"])
    external = model.graph.initializer.add(name="e", dims=[2, 3], data_type=TensorProto.FLOAT)
    external.data_location = TensorProto.EXTERNAL
    for key, value in {"location": WEIGHTS_FILE, "offset": "8", "length": "24"}.items():
        external.external_data.add(key=key, value=value)
    parts = numpy_helper.from_array(floats(1, 2), "s"), numpy_helper.from_array(np.int64([1, 4]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    return model.SerializeToString()


def _tflite_block():
    writer = TfliteWriter()
    x = writer.input("x", [1, 6, 6, 2], shapeSignature=[-1, 6, 6, 2])
    half, bias = writer.constant("h", np.float16(noise(2, 3, 3, 2))), writer.constant("b", noise(2))
    w, c, s, p, y = (writer.tensor(name) for name in "wcspy")
    window = {"padding": SAME, "strideH": 1, "strideW": 1}
    writer.operator("DEQUANTIZE", [half], [w])
    writer.operator("CONV_2D", [x, w, bias], [c], options("Conv2D", **window))
    writer.operator("ADD", [c, x], [s], options("Add", fusedActivationFunction=1))
    writer.operator(
        "MAX_POOL_2D", [s], [p], options("Pool2D", filterHeight=2, filterWidth=2, **window)
    )
    writer.operator("CONCATENATION", [p, c], [y], options("Concatenation", axis=3))
    return writer.finish(y, s)


def _onnx_node(kind, operands, attributes):
    return single_node(kind, *operands, **attributes)[0].SerializeToString()


def _tflite_operator(kind, operands, settings):
    return single_operator(kind, *operands, **settings)[0]


def _microsoft_node(kind, operands, attributes):
    return microsoft_cases.own_node(kind, *operands, **attributes)[0].SerializeToString()


def _quantized(key):
    return quantized_cases.CASES[key](quantized_cases.Draw(key[2], 1))[0]


def _int16(key):
    return int16_cases.CASES[key](int16_cases.Draw16(1))[0]


def _parsed(text):
    return parser.parse_model(_HEAD + text).SerializeToString()


_RESIZES = [
    tflite_cases.case(kind, tflite_cases.X, [7, 3], table=table)
    for kind, table in tflite_cases.RESIZES.items()
]
_ONNX_GRAPHS = [_with_stored_weights, *(partial(_parsed, text) for text in _TEXTS)]
_NESTED = [lambda name=name: onnx_model(name).SerializeToString() for name in ONNX_CALLS]
_TFLITE_GRAPHS = [
    _tflite_block,
    tflite_model,
    tflite_accumulator,
    lambda: tflite_cases.mediapipe_model()[0],
    *(partial(sparse_cases.sparse_model, *form) for form in sparse_cases.FORMS.values()),
]
SEEDS = {
    "onnx": [
        *(cache(partial(_onnx_node, *each.values)) for each in onnx_cases.CASES + _MORE_NODES),
        *(cache(partial(_microsoft_node, *each.values)) for each in microsoft_cases.CASES),
        *[*map(cache, _ONNX_GRAPHS)] * 20,
        *[*map(cache, _NESTED)] * 5,
    ],
    "tflite": [
        *(cache(partial(_tflite_operator, *each.values)) for each in tflite_cases.CASES + _RESIZES),
        *(cache(partial(_quantized, key)) for key in quantized_cases.CASES),
        *(cache(partial(_int16, key)) for key in int16_cases.CASES),
        *(cache(lambda build=build: build()[0]) for build in LAYERS.values()),
        *[*map(cache, _TFLITE_GRAPHS)] * 10,
    ],
}
"""A whole graph has more to damage than one node, so it is listed many times."""
