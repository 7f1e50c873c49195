"""Quantised sums, means, softmax and normalisation."""

from functools import partial

import numpy as np
import tflite

from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.ops import Reduction, Rounding
from twinfer.graph.ops.base import require
from twinfer.importers.from_tflite.node import TfliteNode
from twinfer.importers.from_tflite.quantized.encoding import centred, encoding_of, result_encoding
from twinfer.importers.from_tflite.quantized.fixed_point import (
    LARGEST,
    exp_of_negative,
    fixed,
    inverse_sqrt,
    log_of_sum,
    reciprocal,
    rescale,
    shift_right,
    split_ratio,
)
from twinfer.importers.from_tflite.reduction import reduced
from twinfer.importers.recipes.linear import reduce
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_SUM_BITS = 12
"""Exponentials are summed in Q12."""
_NEGLIGIBLE = fixed(-20, 5)
"""An exponent, in Q5, that saturates log-softmax and leaves room to subtract the log of a sum."""


def sum_or_mean(node: TfliteNode, x: Value, axes: Value, *, averages: bool) -> Value:
    """The sum, rescaled. A mean divides the multiplier, not the sum."""
    target = result_encoding(node)
    sums = reduced(node, centred(x), axes, Reduction.SUM)
    multiplier, shift = map(int, split_ratio(float(encoding_of(x).scale) / float(target.scale)))
    if averages and x.size:
        count = x.size // sums.size
        bits = min(count.bit_length() - 1, 31 + shift)
        multiplier, shift = (multiplier << bits) // count, shift - bits
    return target.store(rescale(sums, multiplier, shift))


def softmax(node: TfliteNode, x: Value) -> Value:
    """Softmax in 256ths above the lowest value, whatever scale the result declares."""
    target = result_encoding(node)
    distances = _below_maximum(x)
    _, powers = _exponentials(x, node.options(tflite.SoftmaxOptions).Beta())
    inverse, bits = reciprocal(_sum_of(powers, distances))
    shifts = bits - (_SUM_BITS + 22)
    inverse = (shifts < -31).where(inverse.constant(0), inverse)
    y = rescale(powers.apply(ops.Gather(0), distances), inverse, shifts)
    return (y + target.limits[0]).clamp(*target.limits).cast(target.dtype)


def log_softmax(node: TfliteNode, x: Value) -> Value:
    """Log-softmax in 16ths below the highest value."""
    target = result_encoding(node)
    distances = _below_maximum(x)
    exponents, powers = _exponentials(x, 1)
    logs = exponents.apply(ops.Gather(0), distances) - log_of_sum(_sum_of(powers, distances))
    return (shift_right(logs, 22) + target.limits[1]).clamp(*target.limits).cast(target.dtype)


def l2_normalization(node: TfliteNode, x: Value) -> Value:
    """x / ‖x‖ in 128ths. For uint8 that factor joins the value, for int8 the shift."""
    if node.options(tflite.L2NormOptions).FusedActivationFunction():
        raise UnsupportedError("on quantised tensors with a fused activation")
    steps = centred(x)
    multiplier, shift = inverse_sqrt(reduce(steps * steps, [-1], Reduction.SUM))
    if x.dtype == np.uint8:
        return result_encoding(node).store(rescale(steps * 128, multiplier, shift))
    return result_encoding(node).store(rescale(steps, multiplier, shift + 7))


def _below_maximum(x: Value) -> Value:
    return reduce(x, [-1], Reduction.MAX).cast(np.int32) - x.cast(np.int32)


def _exponentials(x: Value, beta: float) -> tuple[Value, Value]:
    """For each of the 256 distances below a maximum, the exponent in Q5 and its power in Q0."""
    ratio = min(beta * float(encoding_of(x).scale) * fixed(1, 5), LARGEST)
    require(ratio > 1, "beta times the input's scale is too small")
    multiplier, shift = map(int, split_ratio(ratio))
    distances = x.constant(np.arange(256), np.int32)
    near = distances <= fixed(31, 5) >> shift
    exponents = rescale(near.where(-distances, 0), multiplier, shift)
    powers = near.where(exp_of_negative(exponents), 0)
    return near.where(exponents.clamp(_NEGLIGIBLE), _NEGLIGIBLE), powers


def _sum_of(powers: Value, distances: Value) -> Value:
    """Each row's sum of powers, in Q12. It saturates on rows so long that LiteRT's overflows."""
    terms = rescale(powers, 2**30, 1 - _SUM_BITS, Rounding.SINGLE).apply(ops.Gather(0), distances)
    if distances.shape[-1] < 2**_SUM_BITS:
        return reduce(terms, [-1], Reduction.SUM)
    return reduce(terms.cast(np.int64), [-1], Reduction.SUM).clamp(0, LARGEST).cast(np.int32)


LOWERINGS: dict[str, Lowering] = {
    "L2_NORMALIZATION": l2_normalization,
    "LOG_SOFTMAX": log_softmax,
    "MEAN": partial(sum_or_mean, averages=True),
    "SOFTMAX": softmax,
    "SUM": partial(sum_or_mean, averages=False),
}
