"""Bilinear resizing of stored values: in float32 for uint8, in fixed point for int8."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import tflite

from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer.importers.from_tflite.node import TfliteNode
from twinfer.importers.from_tflite.quantized.encoding import encoding_of
from twinfer.importers.from_tflite.quantized.fixed_point import shift_right
from twinfer.importers.from_tflite.resize import steps
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_INT8_FRACTION_BITS = 10
_EXACT_FRACTION_BITS = 8
"""With weights this coarse on both axes, float32 never rounds, and integers give the same."""


@dataclass(frozen=True)
class _Line:
    """The source coordinate of each output along one axis."""

    axis: int
    extent: int
    coordinates: Array

    def taps(self, x: Value, unit: int = 1) -> list[tuple[Value, Value]]:
        """The lower and upper neighbours with their weights, which sum to `unit`."""
        lower, upper = (f(self.coordinates).clip(0, self.extent - 1) for f in (np.floor, np.ceil))
        share = ((self.coordinates - lower) * unit).reshape(-1, *(1,) * (3 - self.axis))
        dtype = np.float32 if unit == 1 else np.int32
        return [
            (x.constant(index, np.int32), x.constant(weight, dtype))
            for index, weight in ((lower, unit - share), (upper, share))
        ]


def resize_bilinear(node: TfliteNode, x: Value, size: Value) -> Value:
    options = node.options(tflite.ResizeBilinearOptions)
    signed = encoding_of(x).dtype == np.int8
    coordinates = _fixed_coordinates if signed else _float_coordinates
    lines = [
        _Line(axis, x.shape[axis], coordinates(count, step, options.HalfPixelCenters()))
        for axis, (count, step) in enumerate(steps(options, x, size), 1)
    ]
    bits = _INT8_FRACTION_BITS if signed else _EXACT_FRACTION_BITS
    if any((line.coordinates * 2**bits % 1).any() for line in lines):
        return _in_float32(x, *lines).cast(x.dtype)
    y = x
    # The last pass has the most elements, and along the outer axis it reads whole rows.
    for line in reversed(lines):
        lower, upper = (
            y.apply(ops.Gather(line.axis), index).cast(np.int32) * weight
            for index, weight in line.taps(x, 2**bits)
        )
        y = lower + upper
    return shift_right(y, 2 * bits).cast(x.dtype)


def _float_coordinates(count: int, step: Fraction, centred: bool) -> Array:
    offset = 0.5 if centred else 0
    return (np.arange(count, dtype=np.float32) + offset) * float(step) - offset


def _fixed_coordinates(count: int, step: Fraction, centred: bool) -> Array:
    unit = 1 << _INT8_FRACTION_BITS
    stride = int(step * unit + Fraction(1, 2))
    return (np.arange(count) * stride + (stride // 2 - unit // 2 if centred else 0)) / unit


def _in_float32(x: Value, rows: _Line, columns: _Line) -> Value:
    """The interpolation in float32. Each product and sum rounds, so their order is LiteRT's."""
    weighted = [x.apply(ops.Gather(1), index).cast(np.float32) * w for index, w in rows.taps(x)]
    first, *others = (
        row.apply(ops.Gather(2), index) * weight
        for index, weight in columns.taps(x)
        for row in weighted
    )
    return sum(others, first) + 0.5


LOWERINGS: dict[str, Lowering] = {"RESIZE_BILINEAR": resize_bilinear}
