"""One small quantised TFLite model for each operator and variant, with scales drawn from a seed."""

import numpy as np

from support.operands import Input
from support.tflite_models import SAME, VALID, Scaled, options, single_operator, tensor_type

SIGNED, BOTH = ("int8",), ("int8", "uint8")
PADS = [[0, 0], [1, 2], [3, 0], [0, 1]]
CASES = {}
"""For each (operator, variant, type), a function from a `Draw` to a model and its inputs."""


class Draw:
    """Random operands of one 8-bit type. Seed 0 has scales that are powers of two, hence ties."""

    def __init__(self, dtype, seed):
        self.dtype, self.seed = np.dtype(dtype), seed
        self.random = np.random.default_rng(seed)
        self.low = int(np.iinfo(dtype).min)
        self.activation = {"fusedActivationFunction": seed % 4}
        self.padding = {"padding": (SAME, VALID)[seed // 2 % 2]}
        self.strides = {"strideH": 1 + seed % 2, "strideW": 1 + seed % 3, **self.padding}

    def scale(self, typical):
        if self.seed == 0:
            return 2.0 ** np.round(np.log2(typical))
        return typical * 2 ** self.random.uniform(-1.5, 1.5)

    def scaled(self, value, typical=0.05):
        return Scaled(value, self.scale(typical), self.low + int(self.random.integers(64, 192)))

    def values(self, *shape):
        return self.random.integers(self.low, self.low + 256, shape).astype(self.dtype)

    def input(self, *shape, typical=0.05):
        return self.scaled(Input(self.values(*shape)), typical)

    def every(self, *shape):
        """An input that holds each of the 256 values."""
        return self.scaled(Input((np.arange(256) + self.low).astype(self.dtype).reshape(shape)))

    def result(self, typical=0.05):
        return self.scaled(self.dtype, typical)

    def fixed_result(self, scale, above_lowest):
        return Scaled(self.dtype, scale, self.low + above_lowest)

    def weights(self, x, shape, axis=0, *, per_channel=False, given=False):
        """Weights and a bias for `x`."""
        values = self.values(*shape)
        weights = self.scaled(Input(values) if given else values, 0.003)
        scale = weights.scale
        if per_channel:
            scale = np.array([self.scale(0.003) for _ in range(shape[axis])])
        if self.low:
            weights = Scaled(weights.value, scale, 0, axis)
        bias = self.random.integers(-5000, 5000, shape[axis], np.int32)
        return weights, Scaled(bias, np.float32(scale) * np.float32(x.scale))


def case(kinds, dtypes=BOTH, variant="", **settings):
    def register(function):
        for kind in kinds.split():
            for dtype in dtypes:
                CASES[kind, variant, dtype] = lambda d, k=kind: function(k, d, **settings)
        return function

    return register


def like(x):
    return Scaled(x.value.array.dtype, x.scale, x.zero_point)


@case("HARD_SWISH RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1")
@case("ABS ELU EXP NEG", SIGNED)
def unary(kind, d):
    return single_operator(kind, d.every(256), dtype=d.result())


@case("HARD_SWISH", variant="narrow")
def narrow_hard_swish(kind, d):
    x = Scaled(d.every(256).value, d.scale(0.003), d.low + 200)
    return single_operator(kind, x, dtype=d.result(0.002))


@case("LOG RSQRT SQRT", SIGNED)
def of_positives(kind, d):
    return single_operator(
        kind, Scaled(d.every(256).value, d.scale(0.05), d.low), dtype=d.result(0.02)
    )


@case("LOGISTIC", scale=1 / 256, zero=0)
@case("TANH", scale=1 / 128, zero=128)
def squashing(kind, d, scale, zero):
    return single_operator(kind, d.every(256), dtype=d.fixed_result(scale, zero))


@case("GELU", table=options("Gelu"))
@case("GELU", variant="tanh", table=options("Gelu", approximate=True))
@case("LEAKY_RELU", table=options("LeakyRelu", alpha=0.3))
@case("LEAKY_RELU", variant="negative", table=options("LeakyRelu", alpha=-1.7))
def unary_with_options(kind, d, table):
    return single_operator(kind, d.every(256), table=table, dtype=d.result())


@case("PRELU")
def prelu(kind, d):
    slope = d.scaled(d.values(1, 1, 32), 0.01)
    return single_operator(kind, d.input(1, 16, 16, 32), slope, dtype=d.result())


@case("ADD SUB", typical=0.1)
@case("MUL", typical=0.2)
def arithmetic(kind, d, typical):
    table = options(kind.title(), **d.activation)
    operands = d.every(256, 1), d.every(1, 256)
    return single_operator(kind, *operands, table=table, dtype=d.result(typical))


@case("ADD SUB MUL", variant="same shape")
def arithmetic_without_broadcast(kind, d):
    table = options(kind.title(), **d.activation)
    return single_operator(kind, d.input(40, 99), d.input(40, 99), table=table, dtype=d.result(0.1))


@case("DIV", gains=(65, 120), smallest=0)
@case("DIV", variant="coarse", gains=(1, 16), smallest=65)
def div(kind, d, gains, smallest):
    """LiteRT stops at a zero divisor. Large quotients keep its shifts below 32 bits."""
    a, b = d.every(256), d.every(256)
    dividends = a.value.array[abs(a.value.array.astype(int) - a.zero_point) >= smallest]
    a = Scaled(Input(dividends[:, None]), a.scale, a.zero_point)
    divisors = b.value.array[b.value.array != b.zero_point]
    b = Scaled(Input(divisors), b.scale, b.zero_point)
    result = Scaled(d.dtype, a.scale / b.scale / d.random.uniform(*gains), d.low + 100)
    return single_operator(kind, a, b, table=options("Div", **d.activation), dtype=result)


@case("SQUARED_DIFFERENCE", SIGNED)
def squared_difference(kind, d):
    return single_operator(kind, d.every(256, 1), d.every(1, 256), dtype=d.result(0.5))


@case("MAXIMUM MINIMUM")
def extreme(kind, d):
    x = d.every(256, 1)
    return single_operator(kind, x, Scaled(d.values(9), x.scale, x.zero_point), dtype=like(x))


@case("QUANTIZE", variant="to int8", dtype="int8")
@case("QUANTIZE", variant="to uint8", dtype="uint8")
def requantize(kind, d, dtype):
    result = Scaled(dtype, d.scale(0.08), int(np.iinfo(dtype).min) + 120)
    return single_operator(kind, d.every(256), dtype=result)


@case("QUANTIZE", channels=1)
@case("QUANTIZE", variant="per channel", channels=3)
def quantize(kind, d, channels):
    """The floats on and around every tie."""
    scales = np.float32([d.scale(0.05) for _ in range(channels)])
    ties = (np.arange(-300, 300, dtype=np.float32)[:, None] / 2) * scales
    near = (ties.view(np.int32)[..., None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32)
    x = Input(np.where(ties[..., None] == 0, np.float32(0), near))
    result = Scaled(d.dtype, scales, d.result().zero_point, 1)
    return single_operator(kind, x, dtype=result, shape=near.shape)


@case("DEQUANTIZE CAST")
def dequantize(kind, d):
    return single_operator(kind, d.every(256))


@case("DEQUANTIZE", variant="per channel")
def dequantize_channels(kind, d):
    x = d.every(4, 4, 16)
    return single_operator(kind, Scaled(x.value, x.scale * np.arange(1, 5), x.zero_point, 1))


def weighted(kind):
    def register(function):
        case(kind)(function)
        case(kind, variant="weights at run time", given=True)(function)
        return case(kind, SIGNED, "per channel", per_channel=True)(function)

    return register


@weighted("CONV_2D")
def conv(kind, d, **form):
    x = d.input(2, 12, 13, 6)
    table = options("Conv2D", dilationHFactor=1 + d.seed // 3 % 2, **d.strides, **d.activation)
    weights = d.weights(x, (19, 3, 2, 6), **form)
    return single_operator(kind, x, *weights, table=table, dtype=d.result())


@weighted("DEPTHWISE_CONV_2D")
def depthwise_conv(kind, d, **form):
    x, multiplier = d.input(2, 12, 13, 9), 1 + d.seed % 2
    table = options("DepthwiseConv2D", depthMultiplier=multiplier, **d.strides, **d.activation)
    weights = d.weights(x, (1, 3, 3, 9 * multiplier), 3, **form)
    return single_operator(kind, x, *weights, table=table, dtype=d.result())


@weighted("TRANSPOSE_CONV")
def transpose_conv(kind, d, **form):
    x = d.input(2, 5, 6, 4)
    weights, bias = d.weights(x, (7, 3, 4, 4), **form)
    shape = [2, 10, 18, 7] if d.padding["padding"] == SAME else [2, 11, 19, 7]
    table = options("TransposeConv", strideH=2, strideW=3, **d.padding, **d.activation)
    return single_operator(kind, shape, weights, x, bias, table=table, dtype=d.result())


@weighted("FULLY_CONNECTED")
def fully_connected(kind, d, **form):
    x = d.input(3, 50, 20)
    table = options("FullyConnected", keepNumDims=d.seed % 2, **d.activation)
    weights = d.weights(x, (37, 20), **form)
    return single_operator(kind, x, *weights, table=table, dtype=d.result())


@case("BATCH_MATMUL", SIGNED)
def batch_matmul(kind, d):
    table = options("BatchMatMul", adjX=d.seed % 2, adjY=d.seed // 2 % 2)
    operands = d.input(2, 3, 30, 30), d.input(3, 30, 30)
    return single_operator(kind, *operands, table=table, dtype=d.result(1))


@case("AVERAGE_POOL_2D MAX_POOL_2D", kernel=(2, 3))
@case("AVERAGE_POOL_2D", variant="whole image", kernel=(6, 7))
def pool(kind, d, kernel):
    x = d.input(2, 6, 7, 21)
    size = {"filterHeight": kernel[0], "filterWidth": kernel[1]}
    table = options("Pool2D", **size, **d.strides, **d.activation)
    return single_operator(kind, x, table=table, dtype=like(x))


@case("MEAN", typical=0.02)
@case("SUM", typical=0.3)
@case("MEAN SUM", variant="same scale", typical=None)
@case("REDUCE_MAX REDUCE_MIN", typical=None)
def reduction(kind, d, typical):
    x, axes = d.input(8, 3, 5, 70), [[1, 2], [1, 2], [-2], [0, 1]][d.seed % 4]
    table = options("Reducer", keepDims=d.seed % 2)
    result = d.result(typical) if typical else like(x)
    return single_operator(kind, x, axes, table=table, dtype=result)


@case("ARG_MAX", table="ArgMax")
@case("ARG_MIN", table="ArgMin")
def position(kind, d, table):
    table = options(table, outputType=tensor_type("int32"))
    return single_operator(kind, d.input(7, 300, 9), 1 + d.seed % 2, table=table, dtype="int32")


@case("SOFTMAX", scale=1 / 256, zero=0)
@case("LOG_SOFTMAX", scale=1 / 16, zero=255)
@case("L2_NORMALIZATION", scale=1 / 128, zero=128)
def normalization(kind, d, scale, zero):
    x = d.input(400, [10, 1, 3, 300][d.seed % 4], typical=[0.05, 0.2, 0.01][d.seed % 3])
    tables = {"SOFTMAX": options("Softmax", beta=1 + d.seed / 7)}
    table = options("L2Norm") if kind == "L2_NORMALIZATION" else tables.get(kind)
    return single_operator(kind, x, table=table, dtype=d.fixed_result(scale, zero))


@case("RESIZE_BILINEAR", table="ResizeBilinear", size=[31, 12])
@case("RESIZE_BILINEAR", variant="doubled", table="ResizeBilinear", size=[18, 34])
@case("RESIZE_BILINEAR", variant="reduced", table="ResizeBilinear", size=[5, 1])
@case("RESIZE_NEAREST_NEIGHBOR", table="ResizeNearestNeighbor", size=[31, 12])
def resize(kind, d, table, size):
    x = d.input(2, 9, 17, 21)
    table = options(table, alignCorners=d.seed % 3 == 1, halfPixelCenters=d.seed % 3 == 2)
    return single_operator(kind, x, size, table=table, dtype=like(x))


@case("CONCATENATION", ("uint8",), "other scales")
def rescaling_concatenation(kind, d):
    parts = d.every(2, 128), d.every(2, 128), d.input(2, 3)
    table = options("Concatenation", axis=1)
    return single_operator(kind, *parts, table=table, dtype=like(parts[2]))


X = object()
"""Stands for the quantised input among the operands of a movement."""


@case("BATCH_TO_SPACE_ND", operands=[X, [2, 2], [[0, 1], [2, 1]]])
@case("BROADCAST_TO", operands=[X, [2, 4, 4, 6, 4]])
@case("CONCATENATION", operands=[X, X], table=options("Concatenation", axis=2))
@case("DEPTH_TO_SPACE", operands=[X], table=options("DepthToSpace", blockSize=2))
@case("EXPAND_DIMS", operands=[X, 1])
@case("GATHER", operands=[X, [3, 0]], table=options("Gather", axis=2))
@case("GATHER_ND", operands=[X, [[0, 3], [1, 2]]])
@case("MIRROR_PAD", operands=[X, PADS], table=options("MirrorPad"))
@case("PACK", operands=[X, X], table=options("Pack", valuesCount=2, axis=1))
@case("PAD", operands=[X, PADS])
@case("REVERSE_V2", operands=[X, [1]])
@case("RESHAPE", operands=[X, [-1, 8]])
@case("SLICE", operands=[X, [0, 1, 2, 0], [1, -1, 3, 4]])
@case("SPACE_TO_BATCH_ND", operands=[X, [2, 3], [[1, 1], [2, 1]]])
@case("SPACE_TO_DEPTH", operands=[X], table=options("SpaceToDepth", blockSize=2))
@case("SPLIT", operands=[2, X], table=options("Split", numSplits=3), outputs=3)
@case("SPLIT_V", operands=[X, [1, 5], 2], table=options("SplitV", numSplits=2), outputs=2)
@case("SQUEEZE", operands=[X], table=options("Squeeze"))
@case("STRIDED_SLICE", operands=[X, [0, 3], [4, 0], [2, -1]], table=options("StridedSlice"))
@case("TILE", operands=[X, [1, 2, 1, 3]])
@case("TRANSPOSE", operands=[X, [0, 3, 1, 2]])
@case("UNPACK", operands=[X], table=options("Unpack", num=4, axis=1), outputs=4)
def movement(kind, d, operands, **settings):
    x = d.input(4, 4, 6, 4)
    operands = (x if operand is X else operand for operand in operands)
    return single_operator(kind, *operands, dtype=like(x), **settings)


@case("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL")
def comparison(kind, d):
    return single_operator(kind, d.every(256, 1), d.input(64, typical=0.003), dtype="bool")


@case("SELECT SELECT_V2")
def select(kind, d):
    x = d.input(3, 5)
    other = Scaled(d.values(3, 5), x.scale, x.zero_point)
    return single_operator(kind, Input(d.values(3, 5) % 2 == 0), x, other, dtype=like(x))


@case("TOPK_V2")
def top_k(kind, d):
    x = d.input(3, 300)
    return single_operator(kind, x, 9, dtype=[like(x), "int32"])


@case("ONE_HOT")
def one_hot(kind, d):
    x = d.input(1)
    off, table = Scaled(d.values(1), x.scale, x.zero_point), options("OneHot", axis=-1)
    return single_operator(kind, [2, 0, 7], 4, x, off, table=table, dtype=like(x))


@case("PADV2")
def pad_with_value(kind, d):
    x = d.input(2, 3, 4, 5)
    return single_operator(kind, x, PADS, Scaled(d.values(1), x.scale, x.zero_point), dtype=like(x))


@case("FILL", SIGNED)
def fill(kind, d):
    x = d.input()
    return single_operator(kind, [2, 3], x, dtype=like(x))


@case("SHAPE")
def shape(kind, d):
    table = options("Shape", outType=tensor_type("int32"))
    return single_operator(kind, d.input(2, 3), table=table, dtype="int32")
