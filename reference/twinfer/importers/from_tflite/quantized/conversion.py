"""Between floats and quantised values, and from one scale to another."""

import numpy as np

from twinfer.errors import UnsupportedError
from twinfer.graph.ops.base import require
from twinfer.importers.from_tflite.node import TfliteNode
from twinfer.importers.from_tflite.quantized.encoding import (
    along_axis,
    centred,
    encoding_of,
    result_encoding,
    round_away,
    settled,
)
from twinfer.importers.from_tflite.quantized.fixed_point import scaled
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_SEARCHED_ULPS = 3


def quantize(node: TfliteNode, x: Value) -> Value:
    """x / scale in float32, rounded half away from zero. NaN gives the lowest value.

    A device's division may be a few ULP off, so x is compared with the first float of each step.
    """
    target = result_encoding(node)
    if x.dtype.kind != "f":
        ratio = float(encoding_of(x).scale) / float(target.scale)
        return target.store(scaled(centred(x), ratio))
    if x.dtype != np.float32:
        raise UnsupportedError(f"on {x.dtype} tensors")
    low, high = target.limits
    scales, zero_points = along_axis(target.quantization, x.rank)
    require(scales.min() > 0, "a scale is 0")
    steps, divisors = np.arange(low + 1, high + 1) - zero_points[..., None], scales[..., None]
    thresholds = ((steps - 0.5) * divisors).astype(np.float32)
    for _ in range(_SEARCHED_ULPS):
        thresholds = np.nextafter(thresholds, -np.inf)
    for _ in range(2 * _SEARCHED_ULPS):
        short = round_away(thresholds / divisors) < steps
        thresholds = np.where(short, np.nextafter(thresholds, np.inf), thresholds)
    below = (x * x.constant(1 / scales) + x.constant(zero_points - low)).cast(np.int32)
    return (settled(x, below, thresholds) + low).cast(target.dtype)


def dequantize(node: TfliteNode, x: Value) -> Value:
    quantization = x.builder.types[x.name].quantization
    if quantization is None:
        raise UnsupportedError(f"on {x.dtype} tensors without a scale")
    scales, zero_points = along_axis(quantization, x.rank)
    reals = x.cast(np.float32)
    return (reals - reals.constant(zero_points)) * reals.constant(scales)


LOWERINGS: dict[str, Lowering] = {"DEQUANTIZE": dequantize, "QUANTIZE": quantize}
