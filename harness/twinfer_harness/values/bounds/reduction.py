"""Reductions along some axes."""

import functools
import math

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Reduction
from twinfer.graph.types import Array, Shape
from twinfer.numpy_backend.operators import exact
from twinfer_harness.values.bounds import selection, sums
from twinfer_harness.values.estimate import Context, Estimate, NoBoundError

_SIGNS = {Reduction.MAX: 1, Reduction.MIN: -1}


def reduce(op: ops.Reduce, context: Context, x: Estimate) -> Estimate:
    if not x.value.size:
        return Estimate(exact(op, [x.value])[0])
    if op.reduction in _SIGNS:
        return selection.extremum(lambda a: exact(op, [a])[0], _SIGNS[op.reduction], context, x)
    if op.reduction not in (Reduction.SUM, Reduction.MEAN):
        raise NoBoundError(f"the harness has no bound for {op.label}")
    count = math.prod(x.value.shape[axis] for axis in op.axes)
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


def terms_along(axes: Shape, x: Array, at: tuple[Array, ...]) -> Array:
    """The terms of the sums `at`, as [sums, terms]."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.transpose([*kept, *axes])[tuple(at[axis] for axis in kept)]
    return rows.reshape(len(at[0]), -1)
