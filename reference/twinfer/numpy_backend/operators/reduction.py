"""Operators over whole rows."""

import math

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Reduction
from twinfer.graph.types import Array


def reduce(op: ops.Reduce, x: Array) -> Array:
    is_float = x.dtype.kind == "f"
    if op.reduction is Reduction.MAX:
        lowest = -np.inf if is_float else np.iinfo(x.dtype).min
        return np.asarray(x.max(op.axes, keepdims=True, initial=lowest))
    if op.reduction is Reduction.MIN:
        highest = np.inf if is_float else np.iinfo(x.dtype).max
        return np.asarray(x.min(op.axes, keepdims=True, initial=highest))
    if op.reduction is Reduction.PRODUCT:
        return np.asarray(x.prod(op.axes, x.dtype, keepdims=True))
    total = np.asarray(x.sum(op.axes, x.dtype, keepdims=True))
    if op.reduction is Reduction.MEAN:
        return np.asarray(total / math.prod(x.shape[axis] for axis in op.axes))
    return total


def softmax(op: ops.Softmax, x: Array) -> Array:
    powers = np.exp(x - x.max(op.axis, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(op.axis, keepdims=True))


def normalize(op: ops.Normalize, x: Array) -> Array:
    mean = ops.Reduce(Reduction.MEAN, op.axes)
    centred = x - reduce(mean, x)
    return np.asarray(centred / np.sqrt(reduce(mean, centred**2) + op.epsilon))


def cumulative_sum(op: ops.CumSum, x: Array) -> Array:
    return np.asarray(np.cumsum(x, op.axis, x.dtype))


def top_indices(op: ops.TopIndices, x: Array) -> Array:
    if op.largest:
        ascending = np.argsort(np.flip(x, op.axis), op.axis, stable=True)
        order = x.shape[op.axis] - 1 - np.flip(ascending, op.axis)
    else:
        order = np.argsort(x, op.axis, stable=True)
    return np.asarray(order.take(np.arange(op.count), op.axis), np.int64)
