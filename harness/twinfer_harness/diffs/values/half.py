"""Rounding to 16 bits: of a stored tensor, and of each result of a float16 operator."""

from dataclasses import replace

import numpy as np

from twinfer.graph.types import Array, DType
from twinfer_harness.diffs.values.estimate import Context, Error, Estimate, capped
from twinfer_harness.diffs.values.float32 import finite_part
from twinfer_harness.results.arithmetic import FORMATS, HALF


def to_half(x: Array) -> Array:
    return x.astype(np.float16).astype(np.float64)


def narrow_store(x: Estimate, dtype: DType, context: Context) -> Estimate:
    """A float32 result as stored in `dtype`. It stays finite, so that an overflow is a mismatch."""
    format_ = FORMATS[dtype]
    sure = (x.bound == 0) & (np.abs(x.value) < format_.overflow)
    x = replace(x, value=np.where(sure, x.value.astype(dtype).astype(np.float64), x.value))
    return _rounded(x, dtype, format_.floor if context.tiny else 0) if x.bound.any() else x


def before_store(stored: Array, dtype: DType) -> Estimate:
    """The float32 values that `dtype` would hold as `stored`."""
    allowance = FORMATS[dtype].unit * finite_part(np.abs(stored, dtype=np.float64))
    return Estimate(stored, Error.of(allowance + FORMATS[dtype].floor))


def half_result(x: Estimate, context: Context, is_last: bool) -> Estimate:
    """The result of a float16 operator. A step may pass it on rounded or not.

    A value lost to underflow can be magnified later, so only the last result of a piece may
    leave that allowance out.
    """
    x = x.as_result(context)
    size = finite_part(np.abs(x.value, dtype=np.float64))
    surely = size - x.bound >= HALF.overflow
    maybe = (size + x.bound >= HALF.overflow) & ~surely
    if surely.any():
        x = x.overflowed(surely)
    floor = 0 if is_last and not context.tiny else HALF.floor
    return _rounded(x, np.dtype(np.float16), floor).unbounded(maybe)


def _rounded(x: Estimate, dtype: DType, floor: float) -> Estimate:
    if x.cases and all((case.astype(dtype) == case).all() for case in x.cases):
        return x
    allowance = capped(FORMATS[dtype].unit * finite_part(x.reach) + floor, x, dtype.type)
    allowance = np.where(np.isfinite(x.value), allowance, 0)
    return x.with_error(Error.of(allowance)) if allowance.any() else x
