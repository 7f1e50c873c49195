"""What the integers of a tensor stand for, and the way into and out of int32."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.ops.base import require
from twinfer.graph.types import Array, DType, Quantization
from twinfer.importers.from_tflite.node import TfliteNode
from twinfer.importers.value import Value


@dataclass(frozen=True)
class Encoding:
    """An 8-bit or 16-bit type with its scales and zero points."""

    dtype: DType
    quantization: Quantization

    @property
    def limits(self) -> tuple[int, int]:
        limits = np.iinfo(self.dtype)
        return limits.min, limits.max

    @property
    def scale(self) -> np.float32:
        self._require_per_tensor()
        (scale,) = self.quantization.scales
        require(scale > 0, "a scale is 0")
        return np.float32(scale)

    @property
    def zero_point(self) -> int:
        self._require_per_tensor()
        return self.quantization.zero_points[0]

    def range_of(self, low: float, high: float) -> tuple[int, int]:
        """The stored values between two real ones."""
        with np.errstate(over="ignore"):
            ends = round_away(np.array([low, high], np.float32) / self.scale) + self.zero_point
        first, last = ends.clip(*self.limits)
        return int(first), int(last)

    def store(self, steps: Value, low: float = -math.inf, high: float = math.inf) -> Value:
        """int32 steps from the zero point as this type, held between two real values."""
        return (steps + self.zero_point).clamp(*self.range_of(low, high)).cast(self.dtype)

    def _require_per_tensor(self) -> None:
        if self.quantization.axis is not None:
            raise UnsupportedError("with a scale for each channel")


def encoding_of(x: Value) -> Encoding:
    return _checked(x.dtype, x.builder.types[x.name].quantization)


def result_encoding(node: TfliteNode) -> Encoding:
    return _checked(np.dtype(node.result_types[0]), node.result_quantizations[0])


def along_axis(quantization: Quantization, rank: int) -> tuple[Array, Array]:
    """Scales and zero points, ready to broadcast against their tensor."""
    shape = () if quantization.axis is None else (-1,) + (1,) * (rank - 1 - quantization.axis)
    return (
        np.array(quantization.scales, np.float32).reshape(shape),
        np.array(quantization.zero_points, np.int32).reshape(shape),
    )


def centred(x: Value) -> Value:
    """The steps from the zero point, as int32."""
    return x.cast(np.int32) + -encoding_of(x).zero_point


def round_away(x: ArrayLike) -> Array:
    """To the nearest whole number, halves away from zero, as float64."""
    fraction, whole = np.modf(np.asarray(x, np.float64))
    return np.asarray(whole + np.trunc(2 * fraction))


def tabulated(x: Value, function: Callable[[Value], Value]) -> Value:
    """Read `function` of each element from a table of its 256 results.

    `function` takes a constant column of every stored value, so that its nodes fold.
    """
    low, high = encoding_of(x).limits
    every = x.constant(np.arange(low, high + 1)[:, None])
    x.builder.set_quantization(every.name, encoding_of(x).quantization)
    return function(every).reshape((every.size,)).apply(ops.Gather(0), position(x))


def position(x: Value) -> Value:
    """Each stored value, counted from the lowest of its type."""
    return x.cast(np.int32) + -np.iinfo(x.dtype).min


def settled(x: Value, below: Value, thresholds: Array) -> Value:
    """How many of the ascending `thresholds` each element of `x` reaches.

    `below` is that count or one less. `thresholds` has its own last axis, after axes that
    broadcast against `x`. This gives the roundings of arithmetic that a device need not have.
    """
    *channels, count = thresholds.shape
    below = below.clamp(0, count - 1)
    rows = np.arange(0, thresholds.size, count).reshape(channels)
    index = below + below.constant(rows) if rows.size > 1 else below
    reached = x.constant(thresholds.ravel()).apply(ops.Gather(0), index) <= x
    return below + reached.cast(np.int32)


def _checked(dtype: DType, quantization: Quantization | None) -> Encoding:
    if dtype.kind == "f":
        raise UnsupportedError("on a mix of float and quantised tensors")
    if quantization is None:
        raise UnsupportedError(f"on {dtype} tensors without a scale")
    if dtype.itemsize != 1 and dtype != np.int16:
        raise UnsupportedError(f"on quantised {dtype} tensors")
    encoding = Encoding(dtype, quantization)
    low, high = encoding.limits
    zero_points, scales = quantization.zero_points, quantization.scales
    require(low <= min(zero_points) <= max(zero_points) <= high, f"a zero point leaves {dtype}")
    require(all(0 <= scale < math.inf for scale in scales), "a scale is negative or not finite")
    return encoding
