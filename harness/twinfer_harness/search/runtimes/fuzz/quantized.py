"""Pairs of QuantizeLinear and DequantizeLinear, around what a runtime may run on integers."""

from dataclasses import dataclass

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.search.runtimes.fuzz.graph import Graph, Tensor
from twinfer_harness.search.runtimes.fuzz.pointwise import activation

_LARGEST_WEIGHT = 63
"""Larger weights saturate on AVX2, and that one known fault would hide all others."""


@dataclass(frozen=True)
class _Encoding:
    scale: float
    zero_point: int
    dtype: type

    @classmethod
    def drawn(cls, g: Graph, dtype: type) -> "_Encoding":
        """The scales are unrelated to each other, so that few results lie on a tie."""
        lowest = np.iinfo(dtype).min
        return cls(g.rng.uniform(0.01, 0.06), lowest + g.pick(128, 128, 0, 100), dtype)

    def pair(self, g: Graph, x: Tensor) -> Tensor:
        scale, zero_point = g.constant(self.scale), g.constant(self.zero_point, self.dtype)
        codes = g("QuantizeLinear", x, scale, zero_point)
        if g.usually(False, True):
            scale = g.constant(self.scale * 1.37)
        return g("DequantizeLinear", codes, scale, zero_point)


def _weights(g: Graph, shape: tuple[int, ...], axis: int) -> tuple[Tensor, Array]:
    """With their scales, of which there is one or one for each index of an axis."""
    axis = g.usually(axis, 1 - axis)
    codes = g.constant(g.rng.integers(-_LARGEST_WEIGHT, _LARGEST_WEIGHT, shape), np.int8)
    scales = g.rng.uniform(0.002, 0.008, g.pick((), (shape[axis],))).astype(np.float32)
    zero_points = g.constant(np.zeros(scales.shape), np.int8)
    return g("DequantizeLinear", codes, g.constant(scales), zero_points, axis=axis), scales


def _linear(g: Graph, x: Tensor, encoding: _Encoding) -> Tensor:
    if x.rank != 4:
        return g("MatMul", x, _weights(g, (x.shape[-1], g.pick(x.shape[-1], 8)), 1)[0])
    filters, size = g.pick(x.shape[1], 8), g.pick(1, 3)
    weights, scales = _weights(g, (filters, x.shape[1], size, size), 0)
    operands = [x, weights]
    if g.maybe():
        codes = g.constant(g.rng.integers(-3000, 3000, filters), np.int32)
        scale = g.constant(scales * np.float32(encoding.scale * g.usually(1, 2)))
        operands.append(g("DequantizeLinear", codes, scale, axis=0))
    return g("Conv", *operands, pads=[size // 2] * 4)


def quantized(g: Graph, x: Tensor) -> Tensor:
    dtype = g.pick(np.uint8, np.int8)
    before, after = _Encoding.drawn(g, dtype), _Encoding.drawn(g, g.usually(dtype, np.uint8))
    x = before.pair(g, x)
    match g.pick("linear", "linear", "binary", "concat", "pool", "move", "function", "nothing"):
        case "linear":
            x = _linear(g, x, before)
        case "binary":
            other = _Encoding.drawn(g, dtype).pair(g, g.input(g.pick(x.shape, x.shape[-1:])))
            x = g(g.pick("Add", "Mul", "Sub"), x, other)
        case "concat":
            other = _Encoding.drawn(g, dtype).pair(g, g.input(x.shape))
            x = g("Concat", x, other, axis=g.axis(x))
        case "pool":
            kind, pads = g.pick("MaxPool", "AveragePool"), [g.pick(0, 1)] * 4
            x = g(kind, g.with_rank(x, 4), kernel_shape=[3, 3], pads=pads)
        case "move":
            x, after = g("Transpose", x, perm=g.permutation(x)), g.pick(before, after)
        case "function":
            x = g("Softmax", x, axis=g.axis(x)) if g.maybe(0.3) else activation(g, x)
    return after.pair(g, activation(g, x) if g.maybe(0.3) else x)


PATTERNS = (quantized, quantized, quantized)
