"""Conversion to the small types, whose values a network holds in a wider one."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.graph.small_types import holder, is_small
from twinfer.graph.types import DType
from twinfer.importers.value import Value

_POWERS_OF_TWO = "float8_e8m0fnu"


def limits(dtype: DType) -> tuple[int, int]:
    """The lowest and the highest value of a small integer type."""
    info = ml_dtypes.iinfo(dtype)
    return info.min, info.max


def convert(x: Value, dtype: DType, *, saturate: bool = False, rounding: str = "nearest") -> Value:
    """`x` in any type. In a small one, integers wrap and floats round to the nearest, ties to even.

    With `saturate`, a number beyond the range of an 8-bit float becomes its largest. `rounding` may
    be "up" or "down" for the type that has only powers of two.
    """
    if x.element_type == dtype:
        return x
    if not is_small(dtype):
        return x.cast(dtype)
    if holder(dtype).kind != "f":
        low, high = limits(dtype)
        y = (x.cast(np.int32) + -low).map(Function.BIT_AND, high - low) + low
    else:
        x = x.cast(np.float64 if x.dtype == np.float64 else np.float32)
        if dtype.name == _POWERS_OF_TWO:
            y = _power_of_two(abs(x), dtype, saturate, rounding)
        else:
            y = _nearest_float(x, dtype, saturate)
    return replace(y.cast(holder(dtype)), small_type=dtype)


def _nearest_float(x: Value, dtype: DType, saturate: bool) -> Value:
    if dtype.name == "bfloat16":  # It overflows where float32 does.
        return _rounded(x, dtype)
    largest = float(ml_dtypes.finfo(dtype).max)
    infinity, nan, zero = np.array([math.inf, math.nan, -0.0]).astype(dtype).astype(float)
    if saturate or infinity == largest:
        y = _rounded(x.clamp(-largest, largest), dtype)
    else:
        y = _rounded(x, dtype)
        y = (abs(y) <= largest).where(y, y * infinity)
    if not math.isnan(nan):
        y = x.map(Function.EQUAL, x).where(y, nan)
    if not np.signbit(zero):
        y = y.map(Function.EQUAL, 0).where(y.constant(0), y)
    return y


def _power_of_two(x: Value, dtype: DType, saturate: bool, rounding: str) -> Value:
    info = ml_dtypes.finfo(dtype)
    least, largest = float(info.smallest_normal), float(info.max)
    x = x.clamp(least, largest) if saturate else (x < least).where(x.constant(math.nan), x)
    y = _rounded(x, dtype)
    if rounding == "up":
        y = (y < x).where(y * 2, y)
    elif rounding == "down":
        y = (x < y).where(_rounded(x * 0.5, dtype), y)
    return y if saturate else (y <= largest).where(y, math.nan)


def _rounded(x: Value, dtype: DType) -> Value:
    info = ml_dtypes.finfo(dtype)
    least_exponent = math.log2(float(info.smallest_normal))
    return x.apply(ops.Elementwise(Function.ROUND_FLOAT, (info.nmant, least_exponent)))
