"""Maximum and average pooling."""

import math
from dataclasses import replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import exact
from twinfer_harness.diffs.values.bounds import selection, sums
from twinfer_harness.diffs.values.bounds.windows import under_window
from twinfer_harness.diffs.values.estimate import Context, Estimate


def max_pool(op: ops.MaxPool, context: Context, x: Estimate) -> Estimate:
    return selection.extremum(lambda array: exact(op, [array])[0], 1, context, x)


def average_pool(op: ops.AveragePool, context: Context, x: Estimate) -> Estimate:
    count = math.prod(op.window.kernel)

    def total(array: Array) -> Array:
        return np.asarray(exact(replace(op, counted=op.window.pads), [array])[0] * count)

    def terms(array: Array, at: tuple[Array, ...]) -> Array:
        channels = op.layout.unpack(at)[1][:, None]
        return under_window(array, op.window, op.layout, at, channels)[:, 0]

    ones = np.ones(op.layout.pack(1, 1, op.layout.unpack(x.value.shape)[2]))
    share = exact(op, [ones])[0] / np.maximum(total(ones), 1)
    return sums.mean(sums.plain_sum(total, terms, count, context, x), share, context)
