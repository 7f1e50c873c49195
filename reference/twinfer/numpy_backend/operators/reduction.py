"""Reductions and softmax."""

import math

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Reduction
from twinfer.graph.types import Array


def reduce(op: ops.Reduce, x: Array) -> Array:
    if op.reduction is Reduction.MAX:
        return np.asarray(x.max(op.axes, keepdims=True, initial=-np.inf))
    if op.reduction is Reduction.MIN:
        return np.asarray(x.min(op.axes, keepdims=True, initial=np.inf))
    total = np.asarray(x.sum(op.axes, keepdims=True))
    if op.reduction is Reduction.MEAN:
        return np.asarray(total / math.prod(x.shape[axis] for axis in op.axes))
    return total


def softmax(op: ops.Softmax, x: Array) -> Array:
    powers = np.exp(x - x.max(op.axis, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(op.axis, keepdims=True))
