"""The small networks in which faults are planted. No extent is a whole number of tiles."""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from twinfer.graph import ops
from twinfer.graph.builder import NetworkBuilder
from twinfer.graph.network import Network
from twinfer.graph.ops import Function, Reduction, Window
from twinfer.graph.types import DataLayout

_SAME = ((1, 1), (1, 1))
_POINT, _SQUARE = Window((1, 1)), Window((3, 3), pads=_SAME)


class _Layers(NetworkBuilder):
    """Seeded layers, each with one name for its node and its result."""

    def __init__(self, seed: int, layout: DataLayout = DataLayout.NHWC) -> None:
        super().__init__()
        self.random, self.layout = np.random.default_rng(seed), layout

    def layer(self, name: str, op: ops.Op, *inputs: str) -> str:
        return self.add(op, *inputs, name=name, node=name)

    def apply(self, name: str, function: Function, *inputs: str) -> str:
        return self.layer(name, ops.Elementwise(function), *inputs)

    def clamp(self, x: str, low: float = 0, high: float = math.inf) -> str:
        return self.layer(f"{x}.clamp", ops.Elementwise(Function.CLAMP, (low, high)), x)

    def weights(self, *shape: int, terms: int = 4) -> str:
        return self.constant(self.random.normal(0, math.sqrt(2 / terms), shape).astype("float32"))

    def integers(self, low: int, high: int, *shape: int, dtype: str = "int32") -> str:
        return self.constant(self.random.integers(low, high, shape).astype(dtype))

    def channels(self, x: str) -> int:
        return self.types[x].shape[self.layout.channel_axis(4)]

    def conv(
        self,
        name: str,
        x: str,
        outputs: int,
        window: Window,
        groups: int = 1,
        kind: type[ops.Filter] = ops.Conv,
    ) -> str:
        shape = (self.channels(x) // groups, *window.kernel)
        weights = self.weights(outputs, *shape, terms=math.prod(shape))
        op = kind(window, groups, self.layout)
        return self.layer(name, op, x, weights, self.weights(outputs, terms=16))

    def batch_norm(self, x: str) -> str:
        count = self.channels(x)
        gamma, variance = map(self.constant, self.random.uniform(0.5, 1.5, (2, count)).astype("f"))
        beta, mean = self.weights(count, terms=16), self.weights(count, terms=16)
        op = ops.BatchNorm(self.layout.channel_axis(4), 1e-3)
        return self.layer(f"{x}.norm", op, x, gamma, beta, mean, variance)

    def pad_ends(self, x: str, count: int) -> str:
        pads = self.layout.pack((0, 0), (0, 0), ((0, count), (0, count)))
        return self.layer(f"{x}.pad", ops.Pad(pads), x)

    def dense(self, name: str, x: str, outputs: int) -> str:
        depth = self.types[x].shape[-1]
        product = self.layer(name, ops.MatMul(), x, self.weights(depth, outputs, terms=2 * depth))
        return self.apply(f"{name}.bias", Function.ADD, product, self.weights(outputs, terms=16))

    def quantized_conv(self, name: str, x: str, outputs: int, window: Window, groups: int) -> str:
        shape = (outputs, self.channels(x) // groups, *window.kernel)
        weights = self.integers(-127, 128, *shape, dtype="int8")
        op = ops.Conv(window, groups, self.layout, zero_point=-3)
        total = self.layer(name, op, x, weights, self.integers(-2000, 2000, outputs))
        multipliers = self.integers(2**30, 2**31, outputs)
        shift = self.constant(np.int32(-6 - round(math.log2(math.prod(shape[1:])) / 2)))
        rescale = ops.Rescale(ops.Rounding.DOUBLE)
        scaled = self.layer(f"{name}.rescale", rescale, total, multipliers, shift)
        return self.layer(f"{name}.cast", ops.Cast(np.dtype("int8")), self.clamp(scaled, -128, 127))

    def ending_in(self, output: str) -> Network:
        self.output(output)
        return self.build()


def _branches(seed: int) -> Network:
    n = _Layers(seed, DataLayout.NCHW)
    x = n.clamp(n.batch_norm(n.conv("stem", n.input("image", (1, 3, 9, 9)), 14, _SQUARE)))
    left, right = n.add_many(ops.Split(1, (5, 9)), x, names=["left.in", "right.in"], node="split")
    left = n.conv("left", left, 5, _POINT)
    left = n.apply("left.shift", Function.SUB, left, n.weights(1, 5, 1, 1))
    right = n.conv("right", right, 6, Window((3, 3), dilations=(2, 2), pads=((2, 2), (2, 2))))
    x = n.layer("join", ops.Concat(1), left, n.clamp(n.batch_norm(right), -1, 1))
    x = n.layer("pool", ops.MaxPool(Window((3, 3), strides=(2, 2), pads=_SAME), n.layout), x)
    return n.ending_in(n.layer("classes", ops.Softmax(1), x))


def _mobile(seed: int) -> Network:
    n = _Layers(seed)
    x = n.clamp(n.batch_norm(n.conv("expand", n.input("image", (1, 10, 10, 6)), 18, _POINT)), 0, 2)
    x = n.conv("depthwise", n.pad_ends(x, 1), 18, Window((3, 3), strides=(2, 2)), groups=18)
    x = n.clamp(x, 0, 2)
    squeezed = n.layer("squeeze", ops.Reduce(Reduction.MEAN, (1, 2)), x)
    gate = n.apply("gate", Function.SIGMOID, n.conv("excite", squeezed, 18, _POINT))
    x = n.conv("project", n.apply("gated", Function.MUL, x, gate), 7, _POINT)
    return n.ending_in(n.layer("smooth", ops.AveragePool(_SQUARE, n.layout), x))


def _attention(seed: int) -> Network:
    n = _Layers(seed)
    x = n.layer("embed", ops.Gather(0), n.weights(11, 18), n.input("tokens", (7,), "int32"))
    x = n.apply("place", Function.ADD, x, n.weights(7, 18))
    fused = n.dense("qkv", n.layer("norm", ops.Normalize((1,), 1e-5), x), 38)
    q, k, v = n.add_many(ops.Split(1, (10, 10, 18)), fused, names=["q", "k", "v"], node="heads")
    scores = n.layer("scores", ops.MatMul(), q, n.layer("keys", ops.Transpose((1, 0)), k))
    scores = n.apply("scaled", Function.MUL, scores, n.constant(np.float32(10**-0.5)))
    mixed = n.layer("mix", ops.MatMul(), n.layer("attend", ops.Softmax(1), scores), v)
    x = n.dense("feed", n.apply("residual", Function.ADD, mixed, x), 21)
    return n.ending_in(n.apply("gelu", Function.MUL, x, n.apply("erf", Function.ERF, x)))


def _decoder(seed: int) -> Network:
    n = _Layers(seed, DataLayout.NCHW)
    deep, skip = n.input("deep", (1, 6, 5, 5)), n.input("skip", (1, 6, 5, 5))
    change = n.apply("change.tanh", Function.TANH, n.apply("change", Function.SUB, deep, skip))
    window = Window((4, 4), strides=(2, 2), pads=_SAME)
    up = n.conv("up", change, 6, window, groups=6, kind=ops.ConvTranspose)
    double = ops.Sampling(10, Fraction(1, 2), Fraction(-1, 4))
    resize = ops.Resize((None, None, double, double), ops.Interpolation.LINEAR)
    both = n.apply("both", Function.MUL, change, skip)
    x = n.layer("join", ops.Concat(1), up, n.layer("resize", resize, both))
    x = n.conv("refine", n.pad_ends(x, 2), 5, Window((3, 3)))
    x = n.apply("refine.shift", Function.SUB, x, n.weights(1, 5, 1, 1))
    return n.ending_in(n.apply("mask", Function.SIGMOID, x))


def _integer(seed: int) -> Network:
    n = _Layers(seed)
    x = n.quantized_conv("stem", n.input("image", (1, 8, 8, 5), "int8"), 10, _SQUARE, 1)
    x = n.quantized_conv("depthwise", x, 10, _SQUARE, 10)
    x = n.layer("pool", ops.MaxPool(Window((3, 3), strides=(2, 2), pads=_SAME), n.layout), x)
    x = n.quantized_conv("widen", x, 19, _POINT, 1)
    return n.ending_in(n.quantized_conv("classes", x, 7, Window((4, 4)), 1))


def _residual(seed: int) -> Network:
    """Just large enough for Winograd's method to be chosen, on a CPU and on the emulated GPU."""
    n = _Layers(seed)
    x = n.input("features", (1, 23, 23, 68))
    inner = n.clamp(n.conv("first", x, 68, _SQUARE))
    x = n.apply("residual", Function.ADD, n.conv("second", inner, 68, _SQUARE), x)
    return n.ending_in(n.conv("narrow", x, 5, _POINT))


def _classifier(seed: int) -> Network:
    n = _Layers(seed)
    x = n.clamp(n.conv("stem", n.input("image", (1, 14, 14, 3)), 20, _SQUARE))
    for block in range(4):
        inner = n.clamp(n.batch_norm(n.conv(f"first{block}", x, 10, _POINT)))
        inner = n.batch_norm(n.conv(f"second{block}", inner, 20, _SQUARE))
        x = n.clamp(n.apply(f"residual{block}", Function.ADD, inner, x), 0, 6)
    pooled = n.layer("pool", ops.Reduce(Reduction.MEAN, (1, 2)), x)
    return n.ending_in(n.dense("classes", n.layer("flat", ops.Reshape((1, 20)), pooled), 100))


def _transformer(seed: int) -> Network:
    n = _Layers(seed)
    x, norm = n.input("embeddings", (13, 36)), ops.Normalize((1,), 1e-5)
    for block in range(3):
        normed = n.layer(f"norm{block}", norm, x)
        q, k, v = (n.dense(f"{part}{block}", normed, 36) for part in "qkv")
        keys = n.layer(f"keys{block}", ops.Transpose((1, 0)), k)
        scores = n.layer(f"scores{block}", ops.MatMul(), q, keys)
        scores = n.apply(f"scaled{block}", Function.MUL, scores, n.constant(np.float32(1 / 6)))
        shares = n.layer(f"attend{block}", ops.Softmax(1), scores)
        mixed = n.layer(f"mix{block}", ops.MatMul(), shares, v)
        x = n.apply(f"attended{block}", Function.ADD, mixed, x)
        wide = n.dense(f"up{block}", n.layer(f"renorm{block}", norm, x), 150)
        gate = n.apply(f"gate{block}", Function.SIGMOID, wide)
        wide = n.apply(f"silu{block}", Function.MUL, wide, gate)
        x = n.apply(f"fed{block}", Function.ADD, n.dense(f"down{block}", wide, 36), x)
    return n.ending_in(x)


NETWORKS: dict[str, Callable[[int], Network]] = {
    "branches": _branches,
    "mobile": _mobile,
    "attention": _attention,
    "decoder": _decoder,
    "integer": _integer,
    "residual": _residual,
}
"""Each is made from a seed."""

DEEP_NETWORKS: dict[str, Callable[[int], Network]] = {
    "classifier": _classifier,
    "transformer": _transformer,
}
"""Too deep for a bound on their outputs."""
