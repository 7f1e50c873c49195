"""One small ONNX node for each operator and attribute: its kind, operands and attributes."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from support.operands import Input, data, floats, noise

X = data(2, 4, 5, 6)
POSITIVE = Input(np.abs(X.array) + np.float32(0.1))
WHOLE = Input(np.arange(-6, 6).reshape(3, 4))
TRUTHS = Input(np.array([[False], [True]])), Input(np.array([False, True]))
EXTREMES = Input(floats(-3e38, -1e4, -100, -20, -1e-3, -1e-20, 0, 1e-20, 1e-3, 20, 100, 1e4, 3e38))
SPECIALS = Input(floats(np.nan, -np.inf, np.inf, 3e38, 0))
STATISTICS = noise(4), noise(5)[:4], noise(6)[:4], np.abs(noise(7)[:4])
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
TIED = Input(np.round(X.array))
SAME = ("SAME_UPPER", "SAME_LOWER")
END = np.iinfo(np.int64).max


def case(kind, *operands, **attributes):
    label = "-".join([kind, *(f"{k}={v}" for k, v in attributes.items() if k != "value")])
    return pytest.param(kind, operands, attributes, id=label.replace(" ", ""))


ELEMENTWISE = [
    *(case(kind, X) for kind in ("Abs", "Ceil", "Exp", "Floor", "Identity", "Neg", "Relu")),
    *(case(kind, X) for kind in ("Celu", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish")),
    *(case(kind, X) for kind in ("Reciprocal", "Selu", "Sigmoid", "Softsign", "Tanh")),
    *(case(kind, X, data(4, 1, 6)) for kind in ("Add", "Sub", "Mul", "Div", "PRelu")),
    *(case(kind, WHOLE, [5, -2, 3, -1]) for kind in ("Add", "Sub", "Mul", "Div", "Max", "Min")),
    *(case(kind, X, data(6), noise(5, 1)) for kind in ("Max", "Min", "Sum")),
    *(case(kind, X, alpha=0.7) for kind in ("Celu", "Elu", "LeakyRelu", "Selu")),
    *(case(kind, *TRUTHS) for kind in ("And", "Or", "Xor")),
    *(case("Pow", POSITIVE, floats(p)) for p in (1, 2, 3, 0.5, -0.75, -2, 1.25)),
    *(case(kind, X) for kind in ("Cos", "Erf", "Gelu", "Sign", "Sin", "Softplus")),
    *(case(kind, x, y) for kind in COMPARISONS for x, y in [(WHOLE, [-2, 3, 0, 5]), (X, data(6))]),
    *(case("Mod", WHOLE, Input(np.array([3, -3, 4, -1])), fmod=fmod) for fmod in (0, 1)),
    case("Mod", X, data(6), fmod=1),
    case("Log", POSITIVE),
    case("Sign", WHOLE),
    case("Where", TRUTHS[0], data(3), noise(2, 1)),
    case("Pow", POSITIVE, data(6)),
    case("Pow", WHOLE, Input(np.int32([0, 1, 4, 7]))),
    case("Pow", Input(np.int32([2, 3, 10, 7])), Input(floats(0.5, 4, 1.5, -1))),
    case("Pow", X, np.full((1,) * 5, 2, np.float32)),
    case("Pow", X, np.int64(3)),
    case("Pow", floats(2, 3), floats(0.3, 7)),
    case("Mean", X, POSITIVE, X),
    case("Sum", X),
    case("Not", TRUTHS[0]),
    case("IsNaN", SPECIALS),
    *(
        case("IsInf", SPECIALS, detect_negative=negative, detect_positive=positive)
        for negative, positive in itertools.product((0, 1), repeat=2)
    ),
    case("Sqrt", POSITIVE),
    case("Round", Input(floats(-2.5, -1.5, -0.4, 0.5, 1.5, 2.5, 2.51, 1e20))),
    case("Gelu", X, approximate="tanh"),
    case("Swish", X, alpha=1.5, opset=24),
    case("HardSigmoid", X, alpha=0.5, beta=0.6),
    case("Selu", X, gamma=2.0),
    case("PRelu", X, noise(4, 1, 1), opset=7),
    case("Clip", X, min=-0.5, max=0.25, opset=9),
    case("Clip", X, max=0.25, opset=9),
    case("Clip", X),
    case("Clip", X, None, np.float32(0.5)),
    case("Clip", X, np.float32(1), np.float32(-1)),
    case("Clip", X, Input(np.array(-0.5, np.float32)), np.float32(0.5)),
    case("Clip", WHOLE, np.int64(-2), np.int64(3)),
    *(case("Cast", X, to=to) for to in (TensorProto.INT32, TensorProto.FLOAT16, TensorProto.BOOL)),
    case("CastLike", WHOLE, X),
    case("Dropout", X, ratio=0.3, opset=7),
    case("Dropout", X, np.float32(0.3), np.False_, outputs=2),
]

WINDOWS = [
    case("Conv", X, noise(3, 4, 3, 2)),
    case("Conv", X, data(3, 4, 3, 2), data(3), strides=[2, 1], pads=[0, 1, 2, 3]),
    case("Conv", X, noise(6, 2, 2, 2), noise(6), group=2, dilations=[2, 3]),
    case("Conv", X, noise(8, 1, 3, 3), group=4, auto_pad="VALID", opset=7),
    *(case("Conv", X, noise(3, 4, 2, 3), strides=[2, 2], auto_pad=mode) for mode in SAME),
    case("Conv", data(2, 3, 9), noise(4, 3, 3), pads=[2, 0], strides=[2]),
    case("Conv", data(1, 2, 4, 5, 6), noise(3, 2, 2, 3, 2), pads=[1, 0, 1, 0, 1, 1]),
    case("ConvTranspose", X, noise(4, 3, 3, 2), noise(3), strides=[2, 3], pads=[0, 1, 2, 0]),
    case("ConvTranspose", X, data(4, 3, 2, 2), group=2, dilations=[2, 1]),
    case("ConvTranspose", X, noise(4, 1, 4, 4), group=4, strides=[2, 2], pads=[1] * 4),
    case("ConvTranspose", X, noise(4, 2, 3, 3), noise(2), strides=[3, 2], output_padding=[2, 1]),
    case("ConvTranspose", X, noise(4, 2, 3, 3), strides=[2, 2], output_shape=[10, 10]),
    case("ConvTranspose", X, noise(4, 2, 3, 3), noise(2), strides=[3, 2], output_shape=[16, 14]),
    *(case("ConvTranspose", X, noise(4, 2, 3, 4), strides=[2, 2], auto_pad=m) for m in SAME),
    case("ConvTranspose", data(2, 3, 5), noise(3, 2, 3), strides=[2]),
    case("ConvTranspose", data(1, 2, 3, 2, 3), noise(2, 2, 2, 3, 2), strides=[1, 2, 2]),
    *(
        case(kind, x, **attributes)
        for kind in ("MaxPool", "AveragePool")
        for x, attributes in [
            (X, {"kernel_shape": [3, 2], "pads": [1, 0, 2, 1], "opset": 7}),
            (X, {"kernel_shape": [2, 2], "dilations": [2, 3]}),
            (X, {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
            (X, {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
            (X, {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": "VALID", "ceil_mode": 1}),
            (data(1, 2, 4, 5, 6), {"kernel_shape": [2, 2, 3], "strides": [1, 2, 2]}),
        ]
    ),
    case("MaxPool", Input(np.int8(X.array * 30)), kernel_shape=[2, 2], pads=[1] * 4),
    *(
        case("MaxPool", TIED, kernel_shape=[3, 2], outputs=2, **attributes)
        for attributes in [
            {"pads": [2, 0, 1, 1]},
            {"strides": [2, 3], "ceil_mode": 1, "storage_order": 1},
            {"dilations": [2, 2], "pads": [1, 1, 1, 1]},
        ]
    ),
    case("AveragePool", X, kernel_shape=[3, 3], auto_pad="SAME_UPPER", count_include_pad=1),
]

PRODUCTS = [
    *(
        case("MatMul", data(*a), data(*b))
        for a, b in [((3, 4), (4, 5)), ((4,), (2, 4, 5)), ((2, 3, 4), (4,)), ((4,), (4,))]
    ),
    case("MatMul", data(2, 1, 3, 4), noise(5, 4, 2)),
    case("MatMul", WHOLE, np.arange(8).reshape(4, 2) << 40),
    case("Gemm", data(3, 4), noise(4, 5)),
    case("Gemm", data(3, 4), noise(5, 4), noise(5), transB=1, opset=7),
    case("Gemm", data(4, 3), data(4, 5), data(3, 1), transA=1, alpha=0.5, beta=-2.0),
    case("Gemm", data(3, 4), noise(4, 5), floats(np.nan), beta=0.0),
    *(
        case("Einsum", *(data(*shape) for shape in shapes), equation=equation)
        for equation, *shapes in [
            ("ij->ji", (2, 3)),
            ("ba", (2, 3)),
            ("ii", (3, 3)),
            ("iji->ij", (3, 2, 3)),
            ("i,j", (3,), (4,)),
            ("bhqd, bhkd -> bhqk", (2, 3, 4, 5), (2, 3, 6, 5)),
            ("...ij,...jk", (2, 1, 3, 4), (1, 5, 4, 2)),
            ("ij,jk,kl->l", (2, 3), (3, 4), (4, 5)),
        ]
    ),
]

REDUCTIONS = [
    *(
        case(f"Reduce{name}", *operands, **attributes)
        for name in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare", "LogSumExp")
        for operands, attributes in [
            ([X], {"axes": [1, -1], "keepdims": 0, "opset": 11}),
            ([X, [-2]], {}),
            ([X], {}),
            ([X], {"noop_with_empty_axes": 1}),
        ]
    ),
    *(case(f"Reduce{name}", WHOLE, [1]) for name in ("L2", "Max", "Mean", "Min", "Prod", "Sum")),
    case("ReduceLogSum", POSITIVE, [1, 2]),
    case("ReduceMax", TRUTHS[1]),
    *(
        case(kind, TIED, axis=axis, keepdims=last, select_last_index=last)
        for kind, axis, last in itertools.product(("ArgMax", "ArgMin"), (1, -1), (0, 1))
    ),
    *(case("TopK", TIED, [3], axis=2, largest=largest, outputs=2) for largest in (0, 1)),
    case("TopK", X, k=2, outputs=2, opset=9),
    *(case("CumSum", X, np.int64(-2), exclusive=e, reverse=r) for e in (0, 1) for r in (0, 1)),
    *(case("LogSoftmax", X, axis=1, opset=v) for v in (11, 13)),
    *(case(kind, data(2, 3, 7)) for kind in ("GlobalAveragePool", "GlobalMaxPool")),
    *(case("Softmax", X, axis=a, opset=v) for a in (0, 2, -1) for v in (11, 13)),
    *(case("Softmax", x, opset=v) for x in (X, data(2, 7, 1, 1)) for v in (7, 13)),
    case("BatchNormalization", X, *STATISTICS, epsilon=0.01),
    case("BatchNormalization", data(3, 4), *map(Input, STATISTICS), opset=9),
    case("BatchNormalization", X, *[np.abs(noise(4, 5, 6))] * 4, spatial=0, opset=7),
    case("InstanceNormalization", X, *STATISTICS[:2], epsilon=0.1),
    case("GroupNormalization", X, *STATISTICS[:2], num_groups=2),
    case("LayerNormalization", X, noise(6)),
    case("LayerNormalization", X, noise(5, 6), data(5, 6), axis=2, outputs=3),
    case("RMSNormalization", X, noise(5, 6), axis=-2, opset=23),
    case("LRN", X, size=3, alpha=0.5, bias=2.0),
    case("LRN", X, size=5, alpha=0.5, beta=0.3),
]

MOVEMENT = [
    case("Reshape", X, [0, -1, 0]),
    case("Reshape", data(1, 1), np.zeros(0, np.int64)),
    case("Reshape", data(0, 3), [3, 0], allowzero=1),
    *(case("Flatten", X, axis=axis) for axis in (0, 1, -1, 4)),
    case("Squeeze", data(1, 3, 1)),
    case("Squeeze", data(1, 3, 1), axes=[-1], opset=11),
    case("Squeeze", data(1, 3, 1), [0]),
    case("Unsqueeze", X, axes=[5, 0], opset=9),
    case("Unsqueeze", X, [-1, 1]),
    case("Expand", data(3, 1), [2, 1, 4]),
    case("Transpose", X),
    case("Transpose", X, perm=[0, 2, 3, 1]),
    case("Concat", X, data(2, 4, 0, 6), noise(2, 4, 1, 6), axis=-2),
    case("Slice", X, starts=[1, -3], ends=[99, -1], axes=[3, 1], opset=9),
    case("Slice", X, [0, 1], [1, END]),
    case("Slice", X, [END, 1], [-END, 5], [-1, 2], [-2, 3]),
    case("Slice", X, [-99], [-END], [1], [-1]),
    case("Slice", X, [3], [1], [1]),
    case("Split", X, axis=1, outputs=2, opset=7),
    case("Split", X, axis=-1, split=[1, 5], outputs=2, opset=11),
    case("Split", X, [2, 0, 3], axis=2, outputs=3),
    case("Split", X, axis=2, num_outputs=3, outputs=3),
    case("Pad", X, pads=[0, 0, 1, 2, 0, 1, 0, 3], value=1.5, opset=7),
    case("Pad", X, [1, 2, 3, 0], np.float32(-2), [-1, 1]),
    case("Pad", X, [1, -2, 3, 0], Input(np.array(7, np.float32)), [-1, 1]),
    case("Pad", WHOLE, [1, 0, 0, 2], np.int64(9)),
    *(
        case("Pad", X, pads, mode=mode)
        for mode in ("constant", "edge", "reflect", "wrap")
        for pads in ([0, 0, 2, 1, 0, 0, 1, 3], [0, 0, -1, 2, 0, 0, 2, -2])
    ),
    case("Tile", X, [2, 1, 3, 1]),
    case("Tile", X, [1, 0, 1, 1]),
    case("Gather", X, np.int64(-1), axis=2),
    case("Gather", X, Input(np.int32([[0, -2], [3, 3]])), axis=1),
    case("GatherElements", data(3, 4), Input(np.array([[0, -1, 2], [3, 1, -4]])), axis=1),
    case("GatherND", X, Input(np.array([[0, -1], [1, 2], [-2, 0]]))),
    case("GatherND", X, [[[3, -1]], [[0, 2]]], batch_dims=1),
    case("Trilu", X),
    case("Trilu", X, Input(np.array(2))),
    case("Trilu", WHOLE, np.int64(-1), upper=0),
    *(case("DepthToSpace", data(2, 12, 2, 3), blocksize=2, mode=m) for m in ("DCR", "CRD")),
    case("SpaceToDepth", data(2, 3, 4, 6), blocksize=2),
]

SCATTERS = [
    *(
        case(kind, x, given(np.array(indices)), updates, reduction=reduction, **attributes)
        for given in (np.asarray, Input)
        for reduction in ("none", "add", "mul", "max", "min")
        for kind, x, indices, updates, attributes in [
            ("ScatterND", data(3, 4, 2), [[[2, -1], [0, 1], [2, 3]]], data(1, 3, 2), {}),
            ("ScatterElements", data(4, 3), [[1, -1], [0, 2], [1, 0]], data(3, 2), {}),
            ("ScatterElements", WHOLE, [[3, 0, -1]], [[-9, 7, 2]], {"axis": -1}),
        ]
    ),
    case("ScatterND", X, np.zeros((0, 1), np.int64), data(0, 4, 5, 6)),
    case("Scatter", data(2, 3), [[2], [0]], data(2, 1), axis=1, opset=10),
    *(case("OneHot", WHOLE, np.int64(4), floats(-1, 3), axis=axis) for axis in (0, -2, -1)),
]

SAMPLING = [
    *(
        case("GridSample", X, data(2, 3, 7, 2), mode=mode, padding_mode=edge, align_corners=align)
        for mode in ("nearest", "linear", "cubic")
        for edge in ("zeros", "border", "reflection")
        for align in (0, 1)
    ),
    case("GridSample", data(1, 2, 1, 3), data(1, 2, 4, 2), mode="bilinear", opset=16),
    case("GridSample", data(1, 2, 3, 4, 5), data(1, 2, 3, 2, 3)),
]


def recurrent(kind, *, lengths=None, full=True, **attributes):
    """Four steps of a batch of 3, from 2 features to 5."""
    rows, states = {"RNN": (5, 1), "GRU": (15, 1), "LSTM": (20, 2)}[kind]
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    operands = [data(4, 3, 2), noise(count, rows, 2), noise(count, rows, 5) / 2]
    if full:
        first = data(count, 3, 5)
        operands += [noise(count, 2 * rows), lengths, first]
        operands += [Input(first.array[..., ::-1]), noise(count, 15)] * (states - 1)
    return case(kind, *operands, hidden_size=5, outputs=1 + states, **attributes)


RECURRENT = [
    *(
        recurrent(kind, **settings)
        for kind in ("RNN", "GRU", "LSTM")
        for settings in [
            {"full": False},
            {"direction": "reverse", "clip": 0.7, "lengths": np.int32([4, 4, 4])},
            {"direction": "bidirectional", "lengths": Input(np.int32([2, 4, 1]))},
        ]
    ),
    recurrent("GRU", linear_before_reset=1, direction="bidirectional"),
    recurrent("LSTM", input_forget=1),
    recurrent("RNN", activations=["Relu"]),
    recurrent(
        "LSTM",
        activations=["HardSigmoid", "Softsign", "LeakyRelu"],
        activation_alpha=[0.25, 0.1],
        activation_beta=[0.4],
    ),
]

BITS = Input(np.uint8([0, 1, 90, 255])), Input(np.uint8([[0], [3], [7]]))
POOLED = Input(np.array([[[[0, 6], [9, 15]]]]))
RARER = [
    *(case(kind, X) for kind in ("Asinh", "Atan", "Cosh", "Sinh", "Tan")),
    *(case(kind, Input(np.tanh(X.array))) for kind in ("Acos", "Asin", "Atanh")),
    case("Acosh", Input(POSITIVE.array + 1)),
    *(case(kind, *BITS) for kind in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")),
    *(case("BitShift", *BITS, direction=direction) for direction in ("LEFT", "RIGHT")),
    case("BitwiseNot", WHOLE),
    case("EyeLike", WHOLE, k=-1, dtype=TensorProto.FLOAT),
    *(case("Hardmax", TIED, axis=1, opset=opset) for opset in (11, 13)),
    *(case("LpNormalization", Input(floats([3, 4], [0, 0])), p=p) for p in (1, 2)),
    case("GlobalLpPool", X, p=3),
    case("LpPool", X, kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 1, 0], ceil_mode=1),
    case("LpPool", X, kernel_shape=[2, 2], dilations=[2, 1], p=1),
    *(case("CumProd", X, np.int64(2), opset=26, exclusive=e, reverse=1 - e) for e in (0, 1)),
    case("ReverseSequence", X, Input(np.array([4, 1])), batch_axis=0, time_axis=1),
    case("TensorScatter", X, data(2, 4, 2, 6), Input(np.array([3, 0])), opset=24),
    case("TensorScatter", X, data(2, 4, 3, 6), Input(np.array([4, 11])), opset=24, mode="circular"),
    case("MaxUnpool", data(1, 1, 2, 2), POOLED, kernel_shape=[2, 2], strides=[2, 2]),
    case("Col2Im", data(2, 12, 10), [4, 5], [2, 3], strides=[2, 1], pads=[0, 1, 1, 1]),
]

SIGNALS = [
    case("DFT", data(2, 7, 3, 2), None, np.int64(1)),
    case("DFT", data(2, 6, 2), np.int64(9), inverse=1),
    case("DFT", data(2, 9, 1), np.int64(6), onesided=1),
    *(case("DFT", data(2, 4, 2), np.int64(n), onesided=1, inverse=1) for n in (6, 7)),
    case("STFT", data(2, 30, 1), np.int64(4), data(8)),
    case("STFT", data(2, 30, 1), np.int64(7), None, np.int64(5), onesided=0),
    case("MelWeightMatrix", *np.array([10, 64, 16000]), *floats(100, 7000)),
]

ROIS = Input(floats([0, 0, 5, 4], [1.5, 0.2, 2.1, 7], [-3, -2, 3, 3], [2, 2, 2, 2]))
REGIONS = [
    *(
        case(
            "RoiAlign",
            X,
            ROIS,
            Input(np.array([1, 0, 1, 0])),
            output_height=2,
            output_width=3,
            **given,
        )
        for given in [
            {},
            {"opset": 10},
            {"sampling_ratio": 2, "spatial_scale": 0.8},
            {"mode": "max", "opset": 10},
        ]
    ),
    case("DeformConv", X, noise(3, 4, 2, 3), data(2, 12, 4, 4)),
    case(
        "DeformConv",
        X,
        noise(6, 2, 2, 2),
        data(2, 16, 3, 4),
        noise(6),
        data(2, 8, 3, 4),
        group=2,
        offset_group=2,
        strides=[2, 1],
        dilations=[1, 2],
        pads=[1, 0, 0, 0],
    ),
]

BOXES = Input(np.abs(noise(2, 40, 4))), data(2, 3, 40)
SELECTIONS = [
    *(case("NonZero", x) for x in (TIED, TRUTHS[0], Input(np.zeros((2, 3), np.float32)))),
    case("Compress", X, Input(np.array([True, False, True])), axis=-1),
    case("Compress", WHOLE, np.array([False, True, True])),
    *(case("Unique", Input(TIED.array[0, 0]), outputs=4, sorted=way) for way in (0, 1)),
    case("Unique", Input(np.sign(X.array[0, :2])), outputs=4, axis=2, sorted=0),
    case("NonMaxSuppression", *BOXES, [30], floats(0.2), Input(floats(-0.5))),
    case("NonMaxSuppression", *BOXES, [4], floats(0.1), center_point_box=1),
    case("NonMaxSuppression", *BOXES, [4], floats(0.1), floats(9)),
    case("NonMaxSuppression", *BOXES),
]

AT_LOAD = [
    case("Constant", value=numpy_helper.from_array(noise(2, 3))),
    case("Constant", value_float=1.5),
    case("Constant", value_ints=[1, 2]),
    case("ConstantOfShape", [2, 3]),
    case("ConstantOfShape", [2], value=numpy_helper.from_array(np.array([7]))),
    case("Range", np.int64(9), np.int64(-2), np.int64(-3)),
    case("Range", np.float32(1), np.float32(3), np.float32(0.3)),
    case("Shape", X),
    case("Shape", X, start=1, end=-1),
    case("Size", X),
]

CASES = ELEMENTWISE + WINDOWS + PRODUCTS + REDUCTIONS + MOVEMENT + AT_LOAD
CASES += SCATTERS + SAMPLING + RECURRENT + RARER + SIGNALS + REGIONS + SELECTIONS
