"""Linear and cubic resampling. Nearest-neighbour resampling is data movement."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import exact
from twinfer.numpy_backend.operators.resize import apply_taps, filter_taps
from twinfer_harness.diffs.values.estimate import Context, Error, Estimate, OpenSum, independent
from twinfer_harness.diffs.values.float32 import OVERFLOW, U, finite_part

_COORDINATE_ROUNDINGS = 4
"""The step, its product with the index, the start, and their sum."""
_CUBIC_WEIGHT_ERROR = 32 * U
"""The polynomial's terms reach 15 before they cancel, so a weight's error is absolute."""


@dataclass(frozen=True)
class _Filter:
    axis: int
    sampling: ops.Sampling
    indices: Array
    weights: Array


def resize(op: ops.Resize, context: Context, x: Estimate) -> Estimate:
    x = x.as_operand(context)
    shape = x.value.shape
    (value,) = exact(op, [x.value])
    if not value.size:
        return Estimate(value)
    filters = [
        _Filter(axis, sampling, *filter_taps(op, sampling, shape[axis]))
        for axis, sampling in enumerate(op.axes)
        if sampling
    ]
    error = None
    if x.error:
        # Neighbouring outputs and edge taps read the same elements, so errors add coherently.
        bound, deviation = (
            _filtered(np.broadcast_to(part, shape), filters)
            for part in (x.bound, np.sqrt(x.error.variance))
        )
        error = Error(bound, np.square(deviation))
    for along in filters:
        slack = _weight_slack(op, along, x)
        error = independent(
            error, Error.of(_filtered(slack, (f for f in filters if f is not along)))
        )

    magnitude = _filtered(finite_part(x.reach), filters)
    count = math.prod(len(f.weights) for f in filters) + 2 * len(filters)
    if op.extrapolation is not None and error:
        inside = exact(replace(op, extrapolation=math.nan), [np.zeros(shape)])[0] == 0
        error = error.zero_at(~inside)
        magnitude = np.where(inside, magnitude, finite_part(np.abs(value)))
        return Estimate(value, error, OpenSum(magnitude, np.where(inside, count, 0), 2 * count))
    return Estimate(value, error, OpenSum(magnitude, count, 2 * count))


def _filtered(x: Array, filters: Iterable[_Filter]) -> Array:
    for each in filters:
        x = apply_taps(x, each.axis, each.indices, np.abs(each.weights))
    return x


def _weight_slack(op: ops.Resize, along: _Filter, x: Estimate) -> Array:
    """What inexact coordinates and weights cost on one axis, before the other axes are filtered."""
    axis, sampling = along.axis, along.sampling
    value = finite_part(x.value).astype(np.float64, copy=False)
    bound = finite_part(x.bound)
    # A coordinate that is a whole number may be rounded into the cell below.
    indices = np.vstack([np.maximum(along.indices[:1] - 1, 0), along.indices])
    high = (value + bound).take(indices, axis).max(axis)
    low = (value - bound).take(indices, axis).min(axis)
    travel = abs(float(sampling.start)) + abs(float(sampling.step)) * np.arange(sampling.size) + 1
    travel = travel.reshape(-1, *(1,) * (value.ndim - axis - 1))
    slack = _COORDINATE_ROUNDINGS * U * travel * (high - low)
    if op.interpolation is ops.Interpolation.CUBIC:
        slack = 1.5 * slack + _CUBIC_WEIGHT_ERROR * np.maximum(high, -low)
    # The form a + (b − a) × t overflows where the weighted sum does not.
    return np.where(high - low < OVERFLOW, slack, np.inf)
