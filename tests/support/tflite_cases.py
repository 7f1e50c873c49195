"""One small float TFLite operator for each kind and option: its kind, operands and settings."""

import numpy as np
import pytest

from support.operands import Input, data, floats, noise
from support.tflite_models import SAME, VALID, TfliteWriter, options, tensor_type

X = data(2, 5, 6, 4)
WIDE = Input(X.array * 4)
POSITIVE = Input(np.abs(X.array) + np.float32(0.1))
WHOLE = Input(np.arange(-6, 6, dtype=np.int32).reshape(3, 4))
PADS = [[0, 0], [1, 2], [3, 0], [0, 1]]
ACTIVATIONS = range(4)
STRIDES = [
    {"padding": padding, "strideH": rows, "strideW": columns}
    for padding in (SAME, VALID)
    for rows, columns in [(1, 1), (2, 3)]
]
DILATED = {"strideH": 1, "strideW": 2, "dilationHFactor": 2, "dilationWFactor": 3}


def case(kind, *operands, table=None, outputs=1, dtype="float32", **fields):
    settings = {"table": table and options(table, **fields), "outputs": outputs, "dtype": dtype}
    label = "-".join([kind, *(f"{name}={value}" for name, value in fields.items())])
    return pytest.param(kind, operands, settings, id=label.replace(" ", ""))


def strided(begin, end, strides, **masks):
    return case("STRIDED_SLICE", X, begin, end, strides, table="StridedSlice", **masks)


ELEMENTWISE = [
    *(case(kind, WIDE) for kind in ("ABS", "CEIL", "ELU", "EXP", "FLOOR", "HARD_SWISH", "NEG")),
    *(case(kind, WIDE) for kind in ("LOGISTIC", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1")),
    *(case(kind, WIDE) for kind in ("COS", "ROUND", "SIN", "SQUARE", "TANH")),
    *(case(kind, POSITIVE) for kind in ("LOG", "RSQRT", "SQRT")),
    *(case(k, X, data(6, 1)) for k in ("ADD", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE")),
    *(
        case(kind, WIDE, noise(4), table=kind.title(), fusedActivationFunction=activation)
        for kind in ("ADD", "SUB", "MUL", "DIV")
        for activation in ACTIVATIONS
    ),
    case("MUL", WHOLE, [3], table="Mul", fusedActivationFunction=3, dtype="int32"),
    case("DIV", WHOLE, [-4], table="Div", dtype="int32"),
    case("ADD_N", X, WIDE, POSITIVE),
    case("CAST", WIDE, dtype="int32"),
    case("CAST", WHOLE),
    case("DEQUANTIZE", np.float16(noise(3, 4))),
    *(case("GELU", WIDE, table="Gelu", approximate=form) for form in (False, True)),
    case("LEAKY_RELU", X, table="LeakyRelu", alpha=0.3),
    case("POW", X, floats(2)),
    case("POW", POSITIVE, data(6, 1)),
    case("POW", WHOLE, [5], dtype="int32"),
    case("PRELU", X, noise(1, 1, 4)),
]

LINEAR = [
    *(case("CONV_2D", X, noise(3, 2, 3, 4), noise(3), table="Conv2D", **s) for s in STRIDES),
    case("CONV_2D", X, data(6, 2, 2, 2), data(6), table="Conv2D", **DILATED),
    case(
        "CONV_2D",
        X,
        noise(3, 3, 3, 4),
        noise(3),
        table="Conv2D",
        fusedActivationFunction=3,
        **STRIDES[0],
    ),
    *(
        case(
            "DEPTHWISE_CONV_2D",
            X,
            noise(1, 3, 2, 8),
            noise(8),
            table="DepthwiseConv2D",
            depthMultiplier=2,
            **s,
        )
        for s in [*STRIDES, DILATED]
    ),
    *(
        case(kind, X, table="Pool2D", filterHeight=2, filterWidth=3, fusedActivationFunction=2, **s)
        for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D")
        for s in STRIDES
    ),
    *(
        case(
            "TRANSPOSE_CONV",
            [2, *size, 3],
            noise(3, *kernel, 4),
            X,
            *bias,
            table="TransposeConv",
            strideH=2,
            strideW=3,
            **fields,
        )
        for size, kernel, bias, fields in [
            ((10, 18), (3, 4), [], {"padding": SAME}),
            ((9, 16), (4, 5), [noise(3)], {"padding": SAME, "fusedActivationFunction": 1}),
            ((10, 18), (1, 2), [noise(3)], {"padding": SAME}),
            ((11, 19), (3, 4), [], {"padding": VALID}),
            ((12, 21), (3, 4), [noise(3)], {"padding": VALID}),
        ]
    ),
    case("FULLY_CONNECTED", X, noise(3, 24), noise(3), table="FullyConnected"),
    case("FULLY_CONNECTED", X, data(3, 4), None, table="FullyConnected", keepNumDims=True),
    case(
        "FULLY_CONNECTED",
        X,
        noise(3, 4),
        noise(3),
        table="FullyConnected",
        fusedActivationFunction=1,
    ),
    case("BATCH_MATMUL", X, noise(5, 4, 3), table="BatchMatMul"),
    case("BATCH_MATMUL", X, data(3, 6), table="BatchMatMul", adjX=True, adjY=True),
]

REDUCTIONS = [
    *(
        case(kind, X, axes, table="Reducer", keepDims=keep)
        for kind in ("MEAN", "REDUCE_MAX", "REDUCE_MIN", "SUM")
        for axes, keep in [([1, 2], True), ([1, 2], False), ([-1, 3, 0], False), (1, False)]
    ),
    case("REDUCE_PROD", [2, 3, 4], [0], table="Reducer", dtype="int32"),
    *(case("SOFTMAX", X, table="Softmax", beta=beta) for beta in (1.0, 0.3)),
    case("REDUCE_PROD", X, [-1], table="Reducer"),
    case("SUM", WHOLE, [0], table="Reducer", dtype="int32"),
    case("LOG_SOFTMAX", Input(X.array * 50)),
    case("ARG_MAX", X, -1, table="ArgMax", outputType=tensor_type("int64"), dtype="int64"),
    case("ARG_MIN", X, 1, table="ArgMin", outputType=tensor_type("int32"), dtype="int32"),
    case("L2_NORMALIZATION", Input(floats([3, 4], [0, 0], [1e-8, 0])), table="L2Norm"),
]

MOVEMENT = [
    case("RESHAPE", X, [-1, 8]),
    case("RESHAPE", X, table="Reshape", newShape=[10, -1]),
    case("SQUEEZE", data(1, 3, 1), table="Squeeze"),
    case("SQUEEZE", data(1, 3, 1), table="Squeeze", squeezeDims=[-1]),
    case("EXPAND_DIMS", X, -1),
    case("SHAPE", X, table="Shape", outType=2, dtype="int32"),
    case("BROADCAST_TO", data(3, 1), [2, 3, 4]),
    case("FILL", [2, 3], data()),
    case("TILE", X, [1, 2, 1, 3]),
    case("TRANSPOSE", X, [0, -1, 1, 2]),
    case("CONCATENATION", X, noise(2, 5, 1, 4), table="Concatenation", axis=-2),
    *(case("PACK", X, WIDE, table="Pack", valuesCount=2, axis=axis) for axis in (1, -1)),
    case("UNPACK", X, table="Unpack", num=4, axis=-1, outputs=4),
    case("SPLIT", 2, X, table="Split", numSplits=3, outputs=3),
    case("SPLIT_V", X, [1, -1, 2], -2, table="SplitV", numSplits=3, outputs=3),
    case("SLICE", X, [0, 1, 2, 0], [1, -1, 3, 4]),
    strided([0, 1, -1, 0], [2, 99, 0, 4], [1, 2, -2, 1]),
    strided([1, 1, 1, 1], [2, 2, 2, 2], [1, -1, 1, 1], beginMask=0b0110, endMask=0b1010),
    strided([1, -1], [2, 0], [1, 1], shrinkAxisMask=0b11),
    strided([0, 0, 1], [1, 0, 3], [1, 1, 1], ellipsisMask=0b010),
    strided([0, 0, 1], [0, 1, 3], [1, 1, 1], newAxisMask=0b001),
    strided([0, 0, 2], [0, 0, 3], [1, 1, 1], ellipsisMask=1, newAxisMask=2, shrinkAxisMask=4),
    strided([0, 1, 2, 1], [1, 3, 2, 2], [1, 1, 1, 1], offset=True),
    case("PAD", X, PADS),
    case("PADV2", X, PADS, floats(1.5)),
    case("PADV2", X, PADS, data(1)),
    *(case("MIRROR_PAD", X, PADS, table="MirrorPad", mode=mode) for mode in (0, 1)),
    case("GATHER", X, [[0, 3], [2, 2]], table="Gather", axis=-2),
    *(
        case(
            "GATHER",
            X,
            Input(np.int32([[0, 4, 1], [2, 2, 3]])),
            table="Gather",
            axis=a,
            batchDims=b,
        )
        for a, b in [(1, 1), (2, 1), (2, -1)]
    ),
    case("GATHER_ND", X, [[0, 4], [1, 2]]),
    case("DEPTH_TO_SPACE", data(2, 2, 3, 12), table="DepthToSpace", blockSize=2),
    case("SPACE_TO_DEPTH", data(2, 4, 6, 3), table="SpaceToDepth", blockSize=2),
    case("BATCH_TO_SPACE_ND", data(12, 2, 3, 2), [2, 3], [[0, 1], [2, 1]]),
    case("BATCH_TO_SPACE_ND", data(4, 3, 2), [2], [[1, 0]]),
    case("SPACE_TO_BATCH_ND", X, [2, 3], [[0, 1], [2, 1]]),
    case("SPACE_TO_BATCH_ND", data(2, 5, 3), [2], [[1, 0]]),
]

COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL"
TRUTHS, TIED = Input(X.array > 0.5), Input(np.round(X.array))
DISCRETE = [
    *(
        case(kind, *operands, dtype="bool")
        for kind in COMPARISONS.split()
        for operands in [(WHOLE, [-2, 3, 0, 5]), (TIED, floats(np.nan, -1, 0, 1))]
    ),
    *(case(k, TRUTHS, noise(6, 1) > 0, dtype="bool") for k in ("LOGICAL_AND", "LOGICAL_OR")),
    case("LOGICAL_NOT", TRUTHS, dtype="bool"),
    case("REDUCE_ANY", TRUTHS, [-1], table="Reducer", dtype="bool"),
    case("REDUCE_ALL", TRUTHS, [0], table="Reducer", keepDims=True, dtype="bool"),
    case("SELECT", TRUTHS, X, WIDE),
    case("SELECT", np.array([True, False]), data(2, 2), noise(2, 2) + 1),
    case("SELECT_V2", TRUTHS, data(6, 1), floats(-1e9)),
    *(case(kind, WIDE, floats(0.7, -0.7, 3, -2)) for kind in ("FLOOR_DIV", "FLOOR_MOD")),
    *(case(kind, WHOLE, [4, -5, 2, -2], dtype="int32") for kind in ("FLOOR_DIV", "FLOOR_MOD")),
    case("SIGN", Input(floats(-3, 0, 1e-9, np.nan))),
    case("TOPK_V2", TIED, 3, outputs=2, dtype=["float32", "int32"]),
    *(case("ONE_HOT", WHOLE, 4, floats(3), floats(-1), table="OneHot", axis=a) for a in (-1, 1)),
    *(case("CUMSUM", X, -2, table="Cumsum", exclusive=e, reverse=r) for e, r in [(0, 1), (1, 0)]),
    case("REVERSE_V2", X, [-2]),
    case("RANGE", 2, Input(np.array(9, np.int32)), 3, dtype="int32"),
    case("RANK", X, dtype="int32"),
    case("ZEROS_LIKE", X),
    case("WHERE", TRUTHS, dtype="int64"),
    case("EMBEDDING_LOOKUP", Input(np.int32([2, 0, 2])), noise(3, 4)),
    case("DYNAMIC_UPDATE_SLICE", data(4, 5, 3), data(2, 2, 3), Input(np.int32([1, 9, -1]))),
]

CASES = ELEMENTWISE + LINEAR + REDUCTIONS + MOVEMENT + DISCRETE
RESIZES = {"RESIZE_BILINEAR": "ResizeBilinear", "RESIZE_NEAREST_NEIGHBOR": "ResizeNearestNeighbor"}


def mediapipe_model(padding=1, kernel=(2, 3), size=(8, 18)):
    """Convolution2DTransposeBias with strides of 2 and 3, and its input."""
    writer, x = TfliteWriter(), noise(1, 4, 6, 3)
    operands = [
        writer.input("x", x.shape),
        writer.constant("w", noise(5, *kernel, 3)),
        writer.constant("b", noise(5)),
    ]
    y = writer.tensor("y", [1, *size, 5])
    writer.operator("Convolution2DTransposeBias", operands, [y])
    writer.graph.operators[0].customOptions = np.int32([padding, 3, 2]).view(np.uint8)
    return writer.finish(y), x
