"""The maximum or minimum of many elements."""

import math
from collections.abc import Callable

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.diffs.values.estimate import Context, Error, Estimate
from twinfer_harness.diffs.values.float32 import TINY, finite_part, largest


def extremum(
    select: Callable[[Array], Array], sign: int, context: Context, x: Estimate
) -> Estimate:
    """`select` takes maxima if `sign` is 1, and minima if it is −1.

    The result strays furthest when every candidate errs towards being selected.
    """
    x = x.as_operand(context)
    value = select(x.value)
    if x.error is None:
        return Estimate(value, nonnegative=x.nonnegative)
    ties = flushed_ties(select(np.where(is_subnormal(x.value, context), sign, 0.0)) == sign, value)

    def shift(by: Array) -> Array:
        return np.where(np.isfinite(value), np.abs(select(x.value + sign * by) - value), 0)

    error = Error(shift(finite_part(x.bound)), np.square(shift(np.sqrt(x.error.variance))))
    result = Estimate(value, error, nonnegative=x.nonnegative).with_error(ties)
    if math.isfinite(largest(x.bound)):
        return result
    unknown = np.broadcast_to(np.where(np.isfinite(x.bound), 0.0, sign), x.value.shape)
    return result.unbounded(select(unknown) == sign)


def is_subnormal(x: Array, context: Context) -> Array:
    return np.asarray((np.abs(x) < context.tiny) & (x != 0))


def flushed_ties(has_subnormal: Array, result: Array) -> Error | None:
    """The error of choosing among values that a flushing device compares as zeros.

    It may choose any of them, and pass it on unflushed.
    """
    tied = has_subnormal & (np.abs(result) < TINY)
    return Error.of(np.where(tied, 2 * TINY, 0)) if tied.any() else None
