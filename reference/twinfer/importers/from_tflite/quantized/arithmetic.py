"""Functions of two quantised values."""

from collections.abc import Callable
from typing import Any

import tflite

from twinfer.errors import UnsupportedError
from twinfer.graph.ops import Function
from twinfer.importers.from_tflite.logic import COMPARISONS
from twinfer.importers.from_tflite.node import TfliteNode, activation_range
from twinfer.importers.from_tflite.quantized.encoding import (
    centred,
    encoding_of,
    result_encoding,
    tabulated,
)
from twinfer.importers.from_tflite.quantized.fixed_point import (
    normalized,
    reciprocal,
    rescale,
    scaled,
    split_ratio,
)
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_SUM_FRACTION_BITS = {1: 20, 2: 15}
"""By the bytes of an element."""
_SQUARE_FRACTION_BITS = 7
_COMPARISON_FRACTION_BITS = 8


def mul(node: TfliteNode, a: Value, b: Value) -> Value:
    target = result_encoding(node)
    ratio = float(encoding_of(a).scale) * float(encoding_of(b).scale) / float(target.scale)
    y = scaled(centred(a) * centred(b), ratio)
    return target.store(y, *activation_range(node.options(tflite.MulOptions)))


def div(node: TfliteNode, a: Value, b: Value) -> Value:
    """The normalised dividend times the divisor's reciprocal.

    A quotient too small for a 31-bit shift, where LiteRT's result is undefined, gives 0.
    """
    target = result_encoding(node)
    multiplier, shift = split_ratio(encoding_of(a).scale / (encoding_of(b).scale * target.scale))
    inverse = tabulated(b, lambda every: reciprocal(abs(centred(every)))[0])
    divisor_bits = tabulated(b, lambda every: normalized(abs(centred(every)))[1])
    # Dividing by the sign, and not multiplying by it, makes a zero divisor an error.
    dividend = centred(a) / centred(b).clamp(-1, 1)
    column = dividend.reshape((*dividend.shape, 1))
    mantissa, bits = (part.reshape(dividend.shape) for part in normalized(column))
    shifts = divisor_bits - bits + (int(shift) - 30)
    y = (shifts < -31).where(
        shifts.constant(0), rescale(rescale(mantissa, inverse), multiplier, shifts)
    )
    return target.store(y, *activation_range(node.options(tflite.DivOptions)))


def squared_difference(node: TfliteNode, a: Value, b: Value) -> Value:
    target = result_encoding(node)
    a, b, scale = _on_one_scale(a, b, _SQUARE_FRACTION_BITS)
    difference = a - b
    return target.store(scaled(difference * difference, scale**2 / float(target.scale)))


def _sum(function: Function, table: Any) -> Lowering:
    def lower(node: TfliteNode, a: Value, b: Value) -> Value:
        target = result_encoding(node)
        a, b, scale = _on_one_scale(a, b, _SUM_FRACTION_BITS[target.dtype.itemsize])
        y = scaled(a.map(function, b), scale / float(target.scale))
        return target.store(y, *activation_range(node.options(table)))

    return lower


def _comparison(compare: Callable[[Value, Value], Value]) -> Lowering:
    """Both operands become real values in 256ths, so values that are closer may be equal."""

    def converted(x: Value) -> Value:
        if encoding_of(x).scale >= 1:
            raise UnsupportedError("with a scale of 1 or more")
        return scaled(centred(x) * (1 << _COMPARISON_FRACTION_BITS), encoding_of(x).scale)

    return lambda node, a, b: compare(converted(a), converted(b))


def _on_one_scale(a: Value, b: Value, fraction_bits: int) -> tuple[Value, Value, float]:
    """Both operands as int32 steps of one finer scale, and that scale."""
    unit = 2 * float(max(encoding_of(a).scale, encoding_of(b).scale))

    def converted(x: Value) -> Value:
        ratio = float(encoding_of(x).scale) / unit
        if ratio == 0.5:
            return centred(x) * (1 << fraction_bits - 1)
        return scaled(centred(x) * (1 << fraction_bits), ratio)

    return converted(a), converted(b), unit / (1 << fraction_bits)


LOWERINGS: dict[str, Lowering] = {
    **{kind: _comparison(compare) for kind, compare in COMPARISONS.items()},
    "ADD": _sum(Function.ADD, tflite.AddOptions),
    "DIV": div,
    "MUL": mul,
    "SQUARED_DIFFERENCE": squared_difference,
    "SUB": _sum(Function.SUB, tflite.SubOptions),
}
