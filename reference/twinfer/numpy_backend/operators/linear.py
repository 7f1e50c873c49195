"""Convolutions and matrix products."""

import math

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array, Shape
from twinfer.numpy_backend.operators.windows import channels_last, in_layout, reach, taps

_EXACT_TERMS = 2**20
"""So many products of 17-bit and 16-bit integers have a sum that float64 holds exactly."""


def _mix_channels(x: Array, weights: Array, groups: int) -> Array:
    """One tap: [..., inputs] by [outputs, inputs / groups] gives [..., outputs]."""
    outputs, depth = weights.shape
    if depth == 1 and outputs == groups:
        return np.asarray(x * weights[:, 0].copy())
    pixels = x.reshape(math.prod(x.shape[:-1]), groups, depth).transpose(1, 0, 2)
    filters = np.ascontiguousarray(weights).reshape(groups, outputs // groups, depth)
    mixed = pixels @ filters.transpose(0, 2, 1)
    return np.asarray(mixed.transpose(1, 0, 2).reshape(*x.shape[:-1], outputs))


def _at(weights: Array, tap: Shape) -> Array:
    return np.asarray(np.moveaxis(weights, (0, 1), (-2, -1))[tap])


def _factors(x: Array, weights: Array, zero_point: int) -> tuple[Array, Array]:
    """Both factors in the type that sums them. For small integers, float64 is exact and quick."""
    if x.dtype.itemsize > 2:
        return x, weights
    terms = max(math.prod(weights.shape[1:]), x.shape[-1])
    wide = np.float64 if terms < _EXACT_TERMS else np.int64
    return x.astype(wide) - zero_point, weights.astype(wide)


def _finished(sums: Array, x: Array, bias: Array | None = None) -> Array:
    if x.dtype.itemsize <= 2:
        sums = sums.astype(np.int64).astype(np.int32)
    return sums if bias is None else sums + bias


def conv(op: ops.Conv, x: Array, weights: Array, bias: Array | None = None) -> Array:
    pixels, weights = _factors(channels_last(x, op.layout), weights, op.zero_point)
    y = np.zeros((len(x), *op.window.positions(pixels.shape[1:-1]), len(weights)), pixels.dtype)
    for tap, under in taps(op.window, pixels):
        y += _mix_channels(under, _at(weights, tap), op.groups)
    return in_layout(_finished(y, x, bias), op.layout)


def conv_transpose(
    op: ops.ConvTranspose, x: Array, weights: Array, bias: Array | None = None
) -> Array:
    pixels, weights = _factors(channels_last(x, op.layout), weights, op.zero_point)
    window, extents = op.window, pixels.shape[1:-1]
    y = np.zeros((len(x), *window.spread(extents), len(weights)), pixels.dtype)
    for tap in np.ndindex(*window.kernel):
        y[reach(window, tap, extents)] += _mix_channels(pixels, _at(weights, tap), op.groups)
    y = np.pad(y, ((0, 0), *((max(-a, 0), max(-b, 0)) for a, b in window.pads), (0, 0)))
    kept = (slice(max(a, 0), n - max(b, 0)) for (a, b), n in zip(window.pads, y.shape[1:]))
    y = y[:, *kept]
    return in_layout(_finished(y, x, bias), op.layout)


def matmul(op: ops.MatMul, a: Array, b: Array) -> Array:
    return _finished(np.matmul(*_factors(a, b, op.zero_point)), a)
