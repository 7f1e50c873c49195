"""Rounding to half precision: of a stored tensor, and of each result of a float16 operator."""

from dataclasses import replace

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.diffs.values.estimate import Context, Error, Estimate, capped
from twinfer_harness.diffs.values.float32 import finite_part

HALF_U = 2.0**-11
"""The largest relative error of rounding a normal number."""
HALF_FLOOR = 2.0**-25
"""The largest error of rounding a subnormal. Conversion to half never flushes."""
HALF_OVERFLOW = 65520.0
"""The smallest magnitude that rounds to infinity."""


def to_half(x: Array) -> Array:
    return x.astype(np.float16).astype(np.float64)


def half_store(x: Estimate, context: Context) -> Estimate:
    """A float32 result as stored in half. It stays finite, so that an overflow is a mismatch."""
    sure = (x.bound == 0) & (np.abs(x.value) < HALF_OVERFLOW)
    x = replace(x, value=np.where(sure, to_half(x.value), x.value))
    return _rounded(x, HALF_FLOOR if context.tiny else 0) if x.bound.any() else x


def half_result(x: Estimate, context: Context, is_last: bool) -> Estimate:
    """The result of a float16 operator. A step may pass it on rounded or not.

    A value lost to underflow can be magnified later, so only the last result of a piece may
    leave that allowance out.
    """
    x = x.as_result(context)
    size = finite_part(np.abs(x.value, dtype=np.float64))
    surely = size - x.bound >= HALF_OVERFLOW
    maybe = (size + x.bound >= HALF_OVERFLOW) & ~surely
    if surely.any():
        x = x.overflowed(surely)
    return _rounded(x, 0 if is_last and not context.tiny else HALF_FLOOR).unbounded(maybe)


def _rounded(x: Estimate, floor: float) -> Estimate:
    if x.cases and all((to_half(case) == case).all() for case in x.cases):
        return x
    allowance = capped(HALF_U * finite_part(x.reach) + floor, x, np.float16)
    allowance = np.where(np.isfinite(x.value), allowance, 0)
    return x.with_error(Error.of(allowance)) if allowance.any() else x
