"""int16 activations with int8 weights. Their sums have 64 bits, and their curves are tables."""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import tflite

from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction
from twinfer.graph.ops.base import require
from twinfer.graph.types import Array
from twinfer.importers.from_tflite import linear as float_linear
from twinfer.importers.from_tflite.node import TfliteNode, activation_range
from twinfer.importers.from_tflite.quantized import (
    activations,
    arithmetic,
    conversion,
    linear,
    movement,
    reduction,
)
from twinfer.importers.from_tflite.quantized.encoding import (
    encoding_of,
    position,
    result_encoding,
    round_away,
)
from twinfer.importers.from_tflite.quantized.fixed_point import headroom, scaled, split_ratio
from twinfer.importers.recipes.linear import matmul, reduce
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_LOWEST, _HIGHEST = -(2**15), 2**15 - 1
_EVERY = np.arange(_LOWEST, _HIGHEST + 1)
_NEAR = 1e-3
"""A scale whose logarithm is this near a whole number counts as a power of two."""
_EXPONENTS = 10
"""A softmax tabulates the powers of e down to minus this."""


def fully_connected(node: TfliteNode, x: Value, weights: Value, bias: Value | None = None) -> Value:
    options, columns = node.options(tflite.FullyConnectedOptions), weights.transpose((1, 0))
    rows = float_linear.dense_rows(options, x, weights)
    sums = _sums(x, rows, weights, bias, lambda part: matmul(part, columns))
    target = result_encoding(node)
    steps = _times(sums, linear.ratios_of(encoding_of(x), weights, target))
    return target.store(steps, *activation_range(options))


def _times(sums: Value, ratios: Array) -> Value:
    """The product with a multiplier of 46 bits in two halves, rounded half away from zero.

    The multiplier is rounded up, so that a tie of LiteRT's float64 product stays one.
    """
    fraction, exponent = np.frexp(ratios)
    upper, lower = np.divmod(np.ceil(fraction * 2**46).astype(np.int64), 2**23)
    bits = 23 - exponent.astype(np.int64)
    require(bits.min() > 0 and bits.max() < 63, "the scales are too far apart")
    size = abs(sums).clamp(0, 2**39 - 1)
    y = size * sums.constant(upper) + (size * sums.constant(lower)).map(Function.SHIFT_RIGHT, 23)
    y = (y + sums.constant(1 << bits - 1)).map(Function.SHIFT_RIGHT, sums.constant(bits))
    y = y.clamp(0, 2**16).cast(np.int32)
    return (sums < 0).where(-y, y)


def _filter(
    node: TfliteNode, options: Any, op: ops.Filter, x: Value, weights: Value, bias: Value | None
) -> Value:
    """The multiplier keeps 16 bits, and the product rounds half up."""
    sums = _sums(x, x, weights, bias, lambda part: part.apply(op, weights))
    target = result_encoding(node)
    multiplier, shift = split_ratio(linear.ratios_of(encoding_of(x), weights, target))
    short, bits = (
        np.minimum((multiplier.astype(int) + 2**15) >> 16, _HIGHEST),
        15 - shift.astype(int),
    )
    require(bits.min() > 0, "the result's scale is too small")
    y = sums * sums.constant(short) + sums.constant(1 << bits - 1)
    steps = y.map(Function.SHIFT_RIGHT, y.constant(bits)).cast(np.int32)
    return target.store(steps, *activation_range(options))


def _sums(
    source: Value, x: Value, weights: Value, bias: Value | None, product: Callable[[Value], Value]
) -> Value:
    """The upper and the lower bytes of `x` have a product each, which 32 bits hold."""
    if source.dtype != np.int16 or weights.dtype != np.int8:
        raise UnsupportedError(f"on {source.dtype} tensors with {weights.dtype} weights")
    if encoding_of(source).zero_point or any(encoding_of(weights).quantization.zero_points):
        raise UnsupportedError("on int16 tensors with a zero point")
    if bias is not None and bias.dtype != np.int64:
        raise UnsupportedError(f"on int16 tensors with a bias of {bias.dtype}")
    upper, lower = x.map(Function.SHIFT_RIGHT, 8).cast(np.int8), x.cast(np.uint8)
    sums = product(upper).cast(np.int64) * 256 + product(lower).cast(np.int64)
    return sums if bias is None else sums + bias


def _sum(table: Any) -> Lowering:
    def lower(node: TfliteNode, a: Value, b: Value) -> Value:
        logs = np.log2([each.scale for each in (*map(encoding_of, (a, b)), result_encoding(node))])
        if node.options(table).PotScaleInt16() and (abs(logs - logs.round()) < _NEAR).all():
            raise UnsupportedError("on int16 tensors whose scales are all powers of two")
        return cast(Value, arithmetic.LOWERINGS[node.kind](node, a, b))

    return lower


def logistic(node: TfliteNode, x: Value) -> Value:
    steps = _thirds(x, exact_scales=(2**-12,))
    size = _sigmoid(abs(steps), 9, saturated=_HIGHEST << 10)
    return _looked_up(x, np.where(steps >= 0, size + 2**9, 2**25 - size + 2**9 - 1) >> 10)


def tanh(node: TfliteNode, x: Value) -> Value:
    steps = _thirds(x, exact_scales=(2**-12, 2**-11))
    size = _sigmoid(abs(steps), 8, saturated=(2**16 - 1) << 8) - 2**23
    return _looked_up(x, np.where(steps >= 0, size + 2**7, 2**7 - 1 - size) >> 8)


def _thirds(x: Value, exact_scales: tuple[float, ...]) -> Array:
    """Every stored value, in steps of 1 / (3 × 4096)."""
    scale = float(encoding_of(x).scale)
    if encoding_of(x).zero_point:
        raise UnsupportedError("on int16 tensors with a zero point")
    for exact in exact_scales:
        if abs(math.log2(scale / exact)) < _NEAR:
            return _EVERY * round(3 * 4096 * exact)
    multiplier, bits = min(scale * 3 * 4096, 2**16), 0
    while multiplier <= _HIGHEST / 2 and bits <= 30:
        multiplier, bits = 2 * multiplier, bits + 1
    return (_EVERY * int(multiplier) + (1 << bits >> 1)) >> bits


def _sigmoid(steps: Array, bits: int, saturated: int) -> Array:
    """Interpolates between points that are 2^`bits` steps apart, and moved as in `_curve`."""
    index, past = np.divmod(steps, 2**bits)
    exact = 2**16 / (1 + np.exp(-np.arange(513) / 48))
    ends, middles = exact[::2], exact[1::2]
    table = round_away(ends[:-1] + (middles - (ends[:-1] + ends[1:]) / 2) / 2).astype(int)
    table[-1] = 2**16 - 1
    below, above = (table.take(index + step, mode="clip") for step in (0, 1))
    return np.where(index < len(table) - 1, (below << bits) + past * (above - below), saturated)


def _looked_up(x: Value, entries: Array) -> Value:
    return x.constant(entries.astype(np.int16)).apply(ops.Gather(0), position(x))


def softmax(node: TfliteNode, x: Value) -> Value:
    """Each power and the reciprocal of their sum come from a table."""
    beta = node.options(tflite.SoftmaxOptions).Beta()
    ratio = float(encoding_of(x).scale * np.float32(beta)) / (_EXPONENTS / (2**16 - 1))
    wide = x.cast(np.int32)
    exponents = scaled(wide - reduce(wide, [-1], Reduction.MAX), ratio)
    powers = _curve(np.exp, -_EXPONENTS, 0, exponents + (2**16 - 1))
    total = reduce(powers, [-1], Reduction.SUM)
    bits = headroom(total).cast(np.int64)
    raised = total.cast(np.int64).map(Function.SHIFT_LEFT, bits) + 2**13
    fraction = (raised.map(Function.SHIFT_RIGHT, 14) - 2**16).cast(np.int32)
    product = powers.cast(np.int64) * _curve(lambda v: 1 / (1 + v), 0, 1, fraction).cast(np.int64)
    halves = product.map(Function.SHIFT_RIGHT, bits.constant(29) - bits)
    return (halves + 1).map(Function.SHIFT_RIGHT, 1).clamp(0, _HIGHEST).cast(np.int16)


def _curve(function: Callable[[Array], Array], low: float, high: float, at: Value) -> Value:
    """`function` in 32,768ths, where `at` runs from 0 at `low` to 65,535 at `high`.

    It is drawn through 513 points, each moved by half the error at the middle of its segment.
    """
    exact = function(np.linspace(low, high, 1025)) * 2**15
    points, middles = round_away(exact[::2]), round_away(exact[1::2])
    errors = round_away((exact[2::2] + points[:-1]) / 2) - middles
    points = (points - np.append(round_away(errors / 2), 0)).clip(_LOWEST, _HIGHEST).astype(int)
    index, past = np.divmod(np.arange(2**16), 128)
    entries = points[index] + ((np.diff(points)[index] * past + 64) >> 7)
    return at.constant(entries).apply(ops.Gather(0), at.clamp(0, 2**16 - 1))


LOWERINGS: dict[str, Lowering] = {
    **movement.LOWERINGS,
    **conversion.LOWERINGS,
    **float_linear.filter_lowerings(_filter),
    **{kind: activations.LOWERINGS[kind] for kind in ("LEAKY_RELU", "RELU", "RELU6")},
    **{kind: linear.LOWERINGS[kind] for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D")},
    "ADD": _sum(tflite.AddOptions),
    "FULLY_CONNECTED": fully_connected,
    "LOGISTIC": logistic,
    "MEAN": reduction.LOWERINGS["MEAN"],
    "MUL": arithmetic.mul,
    "SOFTMAX": softmax,
    "SUB": _sum(tflite.SubOptions),
    "TANH": tanh,
}
