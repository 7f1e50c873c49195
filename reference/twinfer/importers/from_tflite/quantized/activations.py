"""Functions of one quantised value."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import tflite

from twinfer.graph.types import Array
from twinfer.importers.from_tflite.node import TfliteNode
from twinfer.importers.from_tflite.quantized.encoding import (
    centred,
    encoding_of,
    result_encoding,
    round_away,
    tabulated,
)
from twinfer.importers.from_tflite.quantized.fixed_point import (
    inverse_sqrt,
    rescale,
    scaled,
    shift_left,
    shift_right,
    split_ratio,
)
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_INT16 = (-(2**15), 2**15 - 1)
_RSQRT_FRACTION_BITS = 20


def clamp(node: TfliteNode, x: Value, *, low: float, high: float = math.inf) -> Value:
    target = result_encoding(node)
    ratio = float(encoding_of(x).scale) / float(target.scale)
    return target.store(scaled(centred(x), ratio), low, high)


def abs_(node: TfliteNode, x: Value) -> Value:
    return result_encoding(node).store(scaled(abs(centred(x)), _ratio(node, x)))


def neg(node: TfliteNode, x: Value) -> Value:
    """Negates the stored value and wraps, whatever the scales and zero points, as LiteRT does."""
    return -x


def leaky_relu(node: TfliteNode, x: Value) -> Value:
    slope = np.float32(node.options(tflite.LeakyReluOptions).Alpha())
    steps = centred(x)
    return _two_slopes(node, x, steps, steps, slope)


def prelu(node: TfliteNode, x: Value, slope: Value) -> Value:
    steps = centred(x)
    return _two_slopes(node, x, steps, steps * centred(slope), encoding_of(slope).scale)


def sqrt(node: TfliteNode, x: Value) -> Value:
    """The square root, which LiteRT truncates. Negative values give 0."""
    target = result_encoding(node)

    def entries(every: Value) -> Value:
        reals = centred(every).clamp(0).array("a table").astype(np.float32) * encoding_of(x).scale
        return target.store(every.constant((np.sqrt(reals) / target.scale).clip(0, 256), np.int32))

    return tabulated(x, entries)


def rsqrt(node: TfliteNode, x: Value) -> Value:
    """1 / √x. Zero gives the largest value, and so do negative values, at which LiteRT stops."""
    target = result_encoding(node)
    multiplier, shift = split_ratio(1 / float(np.sqrt(encoding_of(x).scale) * target.scale))

    def entries(every: Value) -> Value:
        steps = centred(every)
        root, root_shift = inverse_sqrt(steps)
        inverse = rescale(steps.constant(1), root, root_shift + _RSQRT_FRACTION_BITS)
        y = target.store(rescale(inverse, multiplier, shift - _RSQRT_FRACTION_BITS))
        return (steps <= 0).where(y.constant(target.limits[1]), y)

    return tabulated(x, entries)


def hard_swish(node: TfliteNode, x: Value) -> Value:
    """Hard swish in 16-bit fixed point, on inputs with seven more bits. The gate spans [−3, 3]."""
    target, fine_scale = result_encoding(node), encoding_of(x).scale / 128
    multiplier, shift = _short_ratio(fine_scale / target.scale)
    gate_multiplier, gate_shift = _short_ratio(fine_scale / np.float32(3 / 2**15))

    def entries(every: Value) -> Value:
        fine = centred(every) * 128
        gate = rescale(shift_left(fine, max(gate_shift - 1, 0)).clamp(*_INT16), gate_multiplier)
        gate = (gate * 2).clamp(*_INT16) if gate_shift > 0 else shift_right(gate, -gate_shift)
        product = (gate + 2**15) / 2 * rescale(fine, multiplier) / 2**15
        return target.store(shift_right(product, -shift))

    return tabulated(x, entries)


def gelu(node: TfliteNode, x: Value) -> Value:
    approximate = node.options(tflite.GeluOptions).Approximate()
    return through_floats(node, x, function=_gelu_by_tanh if approximate else _gelu)


def through_floats(node: TfliteNode, x: Value, *, function: Callable[[Array], Array]) -> Value:
    """Dequantise, apply a float32 function and quantise. NaN gives the lowest value."""
    target = result_encoding(node)

    def entries(every: Value) -> Value:
        reals = centred(every).array("a table").astype(np.float32) * encoding_of(x).scale
        with np.errstate(all="ignore"):
            stored = round_away(function(reals) * (1 / target.scale)) + target.zero_point
        return every.constant(np.nan_to_num(stored, nan=-np.inf).clip(*target.limits), target.dtype)

    return tabulated(x, entries)


def _ratio(node: TfliteNode, x: Value) -> np.float32:
    return encoding_of(x).scale / result_encoding(node).scale


def _two_slopes(
    node: TfliteNode, x: Value, steps: Value, sloped: Value, slope_scale: np.float32
) -> Value:
    target = result_encoding(node)
    scale, result_scale = float(encoding_of(x).scale), float(target.scale)
    negative = scaled(sloped, scale * float(slope_scale) / result_scale)
    return target.store((steps < 0).where(negative, scaled(steps, scale / result_scale)))


def _short_ratio(ratio: np.float32) -> tuple[int, int]:
    """A multiplier rounded to its upper 16 bits, and its shift."""
    multiplier, shift = map(int, split_ratio(ratio))
    return min((multiplier + 2**15) >> 16, _INT16[1]) << 16, shift


def _in_float32(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """`function` rounded correctly to float32, which NumPy's own float32 functions are not."""
    return lambda x: function(x.astype(np.float64)).astype(np.float32)


_erfc = _in_float32(np.vectorize(math.erfc))
_exp, _expm1, _log, _tanh = (_in_float32(f) for f in (np.exp, np.expm1, np.log, np.tanh))


def _gelu(x: Array) -> Array:
    return np.asarray(0.5 * x * _erfc(x * -math.sqrt(0.5)))


def _gelu_by_tanh(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))


LOWERINGS: dict[str, Lowering] = {
    "ABS": abs_,
    "ELU": partial(through_floats, function=lambda x: np.where(x < 0, _expm1(x), x)),
    "EXP": partial(through_floats, function=_exp),
    "GELU": gelu,
    "HARD_SWISH": hard_swish,
    "LEAKY_RELU": leaky_relu,
    "LOG": partial(through_floats, function=_log),
    "LOGISTIC": partial(through_floats, function=lambda x: 1 / (1 + _exp(-x))),
    "NEG": neg,
    "PRELU": prelu,
    "RELU": partial(clamp, low=0),
    "RELU6": partial(clamp, low=0, high=6),
    "RELU_0_TO_1": partial(clamp, low=0, high=1),
    "RELU_N1_TO_1": partial(clamp, low=-1, high=1),
    "RSQRT": rsqrt,
    "SQRT": sqrt,
    "TANH": partial(through_floats, function=_tanh),
}
