"""Reductions along some axes."""

import functools
import math
from dataclasses import replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Reduction
from twinfer.graph.types import Array, Shape
from twinfer.numpy_backend.operators import exact
from twinfer_harness.diffs.values.bounds import selection, sums
from twinfer_harness.diffs.values.estimate import Context, Error, Estimate
from twinfer_harness.diffs.values.float32 import OVERFLOW, TINY, U, finite_part
from twinfer_harness.diffs.values.independence import effective_count

_SIGNS = {Reduction.MAX: 1, Reduction.MIN: -1}


def reduce(op: ops.Reduce, context: Context, x: Estimate) -> Estimate:
    if not x.value.size:
        return Estimate(exact(op, [x.value])[0])
    if op.reduction in _SIGNS:
        return selection.extremum(lambda a: exact(op, [a])[0], _SIGNS[op.reduction], context, x)
    count = math.prod(x.value.shape[axis] for axis in op.axes)
    if op.reduction is Reduction.PRODUCT:
        return _product(op, count, context, x.as_operand(context))
    total = sums.plain_sum(
        lambda a: exact(ops.Reduce(Reduction.SUM, op.axes), [a])[0],
        functools.partial(terms_along, op.axes),
        count,
        context,
        x,
    )
    if op.reduction is Reduction.SUM:
        return total
    return sums.mean(total, np.asarray(1 / count), context)


def cumulative_sum(op: ops.CumSum, context: Context, x: Estimate) -> Estimate:
    """Each output is a sum of its own terms, in any order."""
    if not x.value.size:
        return Estimate(x.value)
    extent = x.value.shape[op.axis]

    def terms(array: Array, at: tuple[Array, ...]) -> Array:
        rows = terms_along((op.axis,), array, at) if array.ndim > 1 else array
        return np.where(np.arange(extent) <= at[op.axis][:, None], rows, 0)

    total = sums.plain_sum(lambda a: exact(op, [a])[0], terms, extent, context, x)
    assert total.open_sum
    counts = np.arange(1.0, extent + 1).reshape(-1, *(1,) * (x.value.ndim - op.axis - 1))
    # The outputs of a row share their errors.
    draws = effective_count(total.value.take([-1], op.axis)) if context.retest else math.inf
    open_sum = replace(total.open_sum, roundings=np.maximum(counts, 2))
    return replace(total, open_sum=open_sum, draws=draws)


def _product(op: ops.Reduce, count: int, context: Context, x: Estimate) -> Estimate:
    """K − 1 relative roundings. Some order multiplies all large factors first, or all small."""

    def product(factors: Array) -> Array:
        return exact(op, [factors])[0]

    value, reach = product(x.value), x.reach
    growth = math.expm1((count - 1) * U)
    large = product(np.maximum(finite_part(reach), 1)) * (1 + growth)
    small = product(np.where(reach == 0, 1, np.clip(np.abs(x.value) - x.bound, 0, 1)))
    underflows = small * (1 - growth) < TINY
    highest = product(reach)
    flushing = np.where(underflows & (highest > 0), count * context.tiny * large, 0)
    bound = np.where(np.isfinite(value), highest - np.abs(value) + growth * highest + flushing, 0)
    unknown = ((large >= OVERFLOW) & (product(np.minimum(reach, 1)) < 1)) | (
        np.isinf(value) & underflows
    )
    lost = np.broadcast_to(~np.isfinite(x.bound), reach.shape).any(op.axes, keepdims=True)
    return Estimate(value, Error.of(bound)).unbounded(unknown | lost)


def terms_along(axes: Shape, x: Array, at: tuple[Array, ...]) -> Array:
    """The terms of the sums `at`, as [sums, terms]."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.transpose([*kept, *axes])[tuple(at[axis] for axis in kept)]
    return rows.reshape(len(at[0]), -1)
