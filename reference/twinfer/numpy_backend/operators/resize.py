"""Resampling, one axis at a time."""

import math
from collections.abc import Callable

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Interpolation, Nearest, Sampling
from twinfer.graph.types import Array

_NEAREST: dict[Nearest, Callable[[Array, int], Array]] = {
    Nearest.FLOOR: lambda n, d: n // d,
    Nearest.CEIL: lambda n, d: -(-n // d),
    Nearest.HALF_DOWN: lambda n, d: -((d - 2 * n) // (2 * d)),
    Nearest.HALF_UP: lambda n, d: (2 * n + d) // (2 * d),
}
"""The index for the coordinate n / d."""


def _coordinates(sampling: Sampling) -> tuple[Array, int]:
    """Numerators, as Python's unbounded integers, and their denominator."""
    d = sampling.start.denominator * sampling.step.denominator
    outputs = np.arange(sampling.size, dtype=object)
    return int(sampling.start * d) + outputs * int(sampling.step * d), d


def _cubic(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def filter_taps(op: ops.Resize, sampling: Sampling, extent: int) -> tuple[Array, Array]:
    """Source indices and weights of a linear or cubic filter, each [taps, outputs]."""
    linear = op.interpolation is Interpolation.LINEAR
    radius = math.ceil(sampling.stretch * (1 if linear else 2))
    n, d = _coordinates(sampling)
    offsets = np.arange(1 - radius, radius + 1)[:, None]
    indices = (n // d).clip(-radius - 1, extent + radius).astype(np.int64) + offsets
    distance = np.abs(offsets - (n % d / d).astype(np.float64)) / float(sampling.stretch)
    weights = np.maximum(1 - distance, 0) if linear else _cubic(distance, op.cubic_coefficient)
    if op.exclude_outside:
        weights = np.where((indices >= 0) & (indices < extent), weights, 0)
    total = weights.sum(axis=0)
    return indices.clip(0, extent - 1), weights / np.where(total == 0, 1, total)


def apply_taps(x: Array, axis: int, indices: Array, weights: Array) -> Array:
    along_axis = (*weights.shape, *(1,) * (x.ndim - axis - 1))
    return np.asarray(
        sum(
            np.where(weight == 0, 0, weight * x.take(index, axis))
            for index, weight in zip(indices, weights.reshape(along_axis))
        )
    )


def resize(op: ops.Resize, x: Array) -> Array:
    outside = np.zeros((), bool)
    for axis, sampling in enumerate(op.axes):
        if sampling is None:
            continue
        extent, (n, d) = x.shape[axis], _coordinates(sampling)
        beyond = (n < 0) | (n > (extent - 1) * d)
        outside = outside | beyond.reshape(sampling.size, *(1,) * (x.ndim - axis - 1))
        if op.interpolation is Interpolation.NEAREST:
            x = x.take(_NEAREST[op.nearest](n, d).clip(0, extent - 1).astype(np.int64), axis)
        else:
            x = apply_taps(x, axis, *filter_taps(op, sampling, extent))
    return x if op.extrapolation is None else np.where(outside, x.dtype.type(op.extrapolation), x)
