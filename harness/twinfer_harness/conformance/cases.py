"""Small cases of every kernel family, at the sizes where tiles and vectors break."""

from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from twinfer import DataLayout, Network, ops
from twinfer.graph.ops import Function, PadMode, Reduction, Sampling, Window
from twinfer_harness.inputs.sketch import Sketch

NHWC, SAME = DataLayout.NHWC, ((1, 1), (1, 1))
CASES: dict[str, Callable[[], Network]] = {}


def case(build: Callable[[Sketch], Iterator[str]]) -> None:
    """Register a family, whose outputs are the tensors that `build` yields."""

    def network() -> Network:
        sketch = Sketch()
        return sketch.done(*build(sketch))

    CASES[build.__name__] = network


@case
def convolution(s: Sketch) -> Iterator[str]:
    yield s.relu(s.conv(s.x(1, 7, 5, 9), 25, (3, 3), pads=SAME))
    yield s.conv(s.x(2, 3, 9, 11), 17, (3, 3), layout="NCHW", strides=(2, 2), pads=((0, 1), (2, 1)))
    yield s.conv(s.x(1, 6, 7, 8), 6, (2, 3), groups=2, dilations=(2, 1), pads=((1, 0), (0, 2)))
    yield s.conv(s.x(1, 1, 1, 33), 1, (1, 1))


@case
def padding_under_the_last_outputs_only(s: Sketch) -> Iterator[str]:
    yield s.conv(s.x(1, 15, 5), 11, (1,), strides=(2,), pads=((0, 2),))
    yield s.conv(
        s.x(2, 3, 16, 9), 5, (3, 2), strides=(3, 1), dilations=(1, 2), pads=((0, 1), (0, 2))
    )
    yield s.conv(s.x(1, 1, 2, 2), 17, (1, 1), pads=((0, -1), (0, 0)), kind=ops.ConvTranspose)


@case
def convolution_of_other_ranks(s: Sketch) -> Iterator[str]:
    yield s.conv(s.x(2, 5, 13), 7, (4,), layout="NCHW", pads=((2, 1),))
    yield s.conv(s.x(1, 3, 4, 3, 8), 5, (2, 3, 1), pads=((1, 0), (1, 1), (0, 0)))
    yield s.add(ops.Conv(Window((2, 2)), 1, NHWC), s.x(1, 4, 5, 3), s.x(11, 3, 2, 2), s.x(11))


@case
def transposed_convolution(s: Sketch) -> Iterator[str]:
    up = ops.ConvTranspose
    yield s.conv(s.x(1, 4, 5, 8), 9, (3, 3), strides=(2, 2), pads=((1, 0), (1, -1)), kind=up)
    yield s.conv(s.x(1, 3, 4, 6), 6, (4, 4), groups=6, strides=(2, 2), pads=SAME, kind=up)
    yield s.conv(s.x(1, 3, 3, 2), 1, (2, 2), strides=(3, 1), dilations=(2, 2), kind=up)


@case
def depthwise(s: Sketch) -> Iterator[str]:
    yield s.relu(s.conv(s.x(2, 5, 11, 19), 19, (3, 3), groups=19, pads=SAME))
    yield s.conv(s.x(1, 9, 8, 3), 3, (5, 5), groups=3, strides=(2, 2), pads=((1, 2), (2, 1)))
    yield s.conv(s.x(1, 7, 7, 16), 16, (3, 2), groups=16, dilations=(2, 3), pads=SAME)
    yield s.conv(s.x(1, 4, 4, 3), 6, (3, 3), groups=3, pads=SAME)


@case
def matrix_product(s: Sketch) -> Iterator[str]:
    yield s.f("add", s.add(ops.MatMul(), s.x(3, 5, 37), s.w(37, 23)), s.w(23))
    yield s.add(ops.MatMul(), s.x(2, 1, 7, 16), s.x(3, 16, 13))
    yield s.add(ops.MatMul(), s.x(2, 3, 5), s.w(2, 5, 8))
    yield s.add(ops.MatMul(), s.x(3, 0), s.x(0, 2))


@case
def packed_weights(s: Sketch) -> Iterator[str]:
    def weights(bits: int, block: int, depth: int, columns: int, zeros: str = "") -> str:
        blocks = (-(-depth // block), columns)
        operands = [s.w(-(-depth * bits // 8), columns, dtype="uint8"), s.w(*blocks)]
        if zeros:
            operands.append(s.w(*blocks, dtype=zeros))
        return s.add(ops.Dequantize(bits, block, depth), *operands)

    yield s.add(ops.MatMul(), s.x(1, 32), weights(4, 16, 32, 43))
    yield s.add(ops.MatMul(), s.x(7, 21), weights(2, 16, 21, 11, "uint8"))
    yield weights(8, 2, 3, 9, "float32")


@case
def integer_sums(s: Sketch) -> Iterator[str]:
    for groups, outputs in (1, 9), (8, 8):
        op = ops.Conv(Window((3, 3), pads=SAME), groups, NHWC, zero_point=131)
        weights = s.w(outputs, 8 // groups, 3, 3, dtype="int8")
        total = s.add(op, s.x(1, 4, 5, 8, dtype="uint8"), weights, s.w(outputs, dtype="int32"))
        scale = s.constant(np.int32(1583594044)), s.constant(np.int32(-9))
        rounding = ops.Rounding.DOUBLE if groups == 1 else ops.Rounding.SINGLE
        yield s.cast(s.add(ops.Rescale(rounding), total, *scale), "int8")
    yield s.add(ops.MatMul(-3), s.x(3, 7, dtype="int8"), s.x(7, 5, dtype="int16"))


@case
def pooling(s: Sketch) -> Iterator[str]:
    x = s.x(1, 7, 6, 11)
    window = Window((3, 2), (2, 2), (1, 2), ((1, 2), (0, 1)))
    yield s.add(ops.MaxPool(window, NHWC), x)
    yield s.add(ops.AveragePool(window, NHWC), x)
    yield s.add(ops.AveragePool(window, NHWC, ((1, 1), (0, 1))), x)


@case
def resizing(s: Sketch) -> Iterator[str]:
    x = s.x(1, 4, 5, 9)
    axes = (None, Sampling(7, Fraction(4, 7), Fraction(-3, 14)), Sampling(3, Fraction(5, 3)), None)
    for interpolation in ops.Interpolation:
        yield s.add(ops.Resize(axes, interpolation, ops.Nearest.HALF_DOWN), x)
    last = (None, None, None, Sampling(5, Fraction(5, 2), Fraction(-1), Fraction(2)))
    yield s.add(
        ops.Resize(last, ops.Interpolation.LINEAR, exclude_outside=True, extrapolation=7), x
    )


@case
def reductions(s: Sketch) -> Iterator[str]:
    x = s.x(2, 37, 12)
    yield s.add(ops.Reduce(Reduction.MEAN, (1,)), x)
    yield s.add(ops.Reduce(Reduction.SUM, (1, 2)), s.f("mul", x, x))
    yield s.add(ops.Reduce(Reduction.MAX, (0, 2)), x)
    yield s.add(ops.Reduce(Reduction.PRODUCT, (0,)), x)
    yield s.add(ops.Reduce(Reduction.MIN, (1,)), s.x(3, 41, dtype="int8"))


@case
def rows(s: Sketch) -> Iterator[str]:
    x = s.x(3, 35, 2)
    yield s.add(ops.Softmax(1), x)
    yield s.add(ops.Softmax(2), x)
    yield s.add(ops.Softmax(1), s.x(2, 67))
    yield s.f("mul", s.add(ops.Normalize((1,), 1e-5), s.x(3, 45)), s.w(45))
    yield s.add(ops.CumSum(1), x)
    yield s.add(ops.TopIndices(1, 3), s.x(2, 9, dtype="uint8"))
    yield s.add(ops.TopIndices(0, 1, largest=False), x)


@case
def suppression(s: Sketch) -> Iterator[str]:
    least = s.x(2, 37, 2)
    corners = s.add(ops.Concat(2), least, s.f("add", least, s.f("abs", s.x(2, 37, 2))))
    yield s.add(ops.Suppress(30, 0.125), s.x(2, 3, 37), corners)


@case
def loops(s: Sketch) -> Iterator[str]:
    add, mul, tanh = map(ops.Elementwise, (Function.ADD, Function.MUL, Function.TANH))
    plain = (ops.MatMul(), (1, 2)), (add, (3, 0)), (tanh, (4,))
    yield s.add(ops.Recur(plain), s.x(5, 1, 77), s.x(1, 77), s.w(77, 77))
    yield s.add(ops.Recur(plain), s.x(3, 2, 9), s.w(2, 9), s.x(9, 9))
    gated = (
        *((ops.Split(1, (10, 3)), (2,)), (ops.MatMul(), (5, 3)), (add, (7, 0)), (tanh, (8,))),
        *((ops.Reduce(Reduction.MAX, (1,)), (9,)), (mul, (6, 10)), (add, (11, 4))),
        *((ops.Concat(1), (9, 12)), (ops.Elementwise(Function.WHERE), (1, 13, 2))),
    )
    sequences = s.x(4, 9, 10), s.x(4, 9, 1, dtype="bool")
    yield s.add(ops.Recur(gated, 2), *sequences, s.x(9, 13), s.w(10, 10), s.w(3))


@case
def movement(s: Sketch) -> Iterator[str]:
    x = s.x(2, 3, 4, 12)
    yield s.add(ops.Transpose((3, 0, 2, 1)), x)
    yield s.add(
        ops.Reshape((8, 9)), s.add(ops.Slice((1, 2, 0, 11), (1, -1, 1, -2), (1, 3, 4, 6)), x)
    )
    yield s.add(ops.DepthToSpace(2), x)
    yield s.add(ops.BatchToSpace((1, 2), ((0, 1), (1, 0))), x)
    yield s.add(ops.Broadcast((2, 5, 9)), s.x(5, 1))
    yield s.add(ops.Gather(2), x, s.constant(np.array([[-1, 0], [3, -4]])))
    yield s.add(ops.GatherElements(1), s.x(3, 5), s.x(2, 9, dtype="int32"))


@case
def padding(s: Sketch) -> Iterator[str]:
    x = s.x(2, 3, 11)
    for mode in PadMode:
        yield s.add(ops.Pad(((0, 0), (4, 1), (3, 9)), mode, 2.5), x)
    padded = s.add(ops.Pad(((0, 0), (3, 0))), s.x(2, 40))
    yield s.add(ops.Slice((0, 3), (1, 1), (2, 16)), padded)


@case
def concat_and_split(s: Sketch) -> Iterator[str]:
    x = s.x(2, 5, 9)
    joined = s.add(ops.Concat(2), s.relu(x), s.f("neg", s.x(2, 5, 3)))
    yield s.f("abs", joined)
    yield s.add(ops.Concat(1), x, x, s.w(2, 1, 9))
    yield from s.add_many(ops.Split(2, (2, 0, 7)), x)


def _every_function(s: Sketch, dtype: str, size: int) -> Iterator[str]:
    kind = np.dtype(dtype).kind
    x, y = s.x(size, dtype=dtype), s.x(size, dtype=dtype)
    for function in Function:
        if kind in function.kinds:
            operands = (s.x(size, dtype="bool"), x, y) if function.operands == 3 else (x, y)
            if function in (Function.DIV, Function.FMOD) and kind != "f":
                operands = (x, s.constant(np.resize([-128, -7, -1, 1, 2, 127], size).astype(dtype)))
            choices: dict[int, tuple[float, ...]] = {0: (), 2: (-0.25, 0.5), 3: (0.125, -5, 6)}
            parameters = choices[function.parameters]
            if function is Function.CLAMP and kind != "f":
                parameters = (3, 100)
            if function is Function.ROUND_FLOAT:
                parameters = (3, -2)
            if function in (Function.SHIFT_LEFT, Function.SHIFT_RIGHT):
                operands = (x, s.constant(np.resize(range(-1, 10), size).astype(dtype)))
            if function is Function.ACOSH:
                operands = (s.f("exp", s.f("abs", x)), y)
            yield s.add(ops.Elementwise(function, parameters), *operands[: function.operands])


@case
def float_functions(s: Sketch) -> Iterator[str]:
    yield from _every_function(s, "float32", 12)


@case
def integer_functions(s: Sketch) -> Iterator[str]:
    yield from _every_function(s, "int8", 21)


@case
def casts_and_norms(s: Sketch) -> Iterator[str]:
    x = s.f("mul", s.x(3, 7), s.constant(np.float32(300)))
    for dtype in "uint8", "int64", "bool", "float16":
        yield s.cast(s.cast(x, dtype), "float32")
    statistics = s.w(5), s.w(5), s.w(5), s.constant(np.linspace(0.5, 2, 5, dtype="float32"))
    yield s.add(ops.BatchNorm(1, 1e-3), s.x(2, 5, 3), *statistics)


@case
def half_tensors(s: Sketch) -> Iterator[str]:
    x = s.x(1, 5, 6, 9, dtype="float16")
    y = s.f("sigmoid", s.conv(x, 10, (3, 3), pads=SAME))
    yield s.add(ops.Softmax(3), s.conv(y, 10, (3, 3), groups=10))


@case
def fused_branches(s: Sketch) -> Iterator[str]:
    x = s.x(1, 6, 6, 12)
    pooled = s.add(ops.MaxPool(Window((2, 2), (2, 2)), NHWC), x)
    skip = s.add(ops.Pad(((0, 0), (0, 0), (0, 0), (0, 5))), pooled)
    y = s.conv(x, 17, (2, 2), strides=(2, 2))
    yield y
    yield s.add(ops.Reshape((9, 17)), s.f("prelu", s.f("add", skip, y), s.w(17)))
