"""Maximum and average pooling."""

import functools
from dataclasses import replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators.windows import channels_last, in_layout, taps


def max_pool(op: ops.MaxPool, x: Array) -> Array:
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    under = (values for _, values in taps(op.window, channels_last(x, op.layout), lowest))
    return in_layout(functools.reduce(np.maximum, under), op.layout)


def average_pool(op: ops.AveragePool, x: Array) -> Array:
    x = channels_last(x, op.layout)
    counted = [tuple(map(min, ends, pad)) for ends, pad in zip(op.counted, op.window.pads)]
    ones = np.ones((1, *(n + sum(ends) for n, ends in zip(x.shape[1:-1], counted)), 1))
    uncounted = tuple((a - c, b - d) for (a, b), (c, d) in zip(op.window.pads, counted))
    count = sum(values for _, values in taps(replace(op.window, pads=uncounted), ones))
    total = sum(values for _, values in taps(op.window, x))
    return in_layout(total / np.maximum(count, 1), op.layout)
