"""Bridges the formats' float32 coordinates and the graph's exact ones."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops.base import require
from twinfer.graph.types import Array
from twinfer.importers.limits import enforce
from twinfer.importers.value import Value
from twinfer.numpy_backend.operators import evaluate


def intended_ratio(number: float) -> Fraction:
    """A simple fraction that rounds to the same float32: 3/5 for 0.6."""
    require(abs(number) <= float(np.finfo(np.float32).max), f"{number} is not finite")
    stored = np.float32(number)
    candidates = (Fraction(float(stored)).limit_denominator(2**bits) for bits in itertools.count())
    return next(ratio for ratio in candidates if np.float32(float(ratio)) == stored)


def admit_axis(x: Value, axis: int, size: int) -> None:
    """Hold a resized axis to the limits, before a table is made with an entry per element."""
    require(x.shape[axis] > 0, f"cannot resize an empty axis to {size}")
    what = f"a resized axis of node {x.builder.origin!r}"
    enforce(x.builder.limits, "max_span", max(x.shape[axis], size), what)


def resize(x: Value, op: ops.Resize) -> Value:
    """Apply `op` to the axes that it changes."""
    axes = tuple(
        None if sampling == ops.Sampling(extent, Fraction(1)) else sampling
        for sampling, extent in zip(op.axes, x.shape)
    )
    return x.apply(replace(op, axes=axes)) if any(axes) else x


def resize_nearest(x: Value, op: ops.Resize, indices: Mapping[int, Array]) -> Value:
    """Read exactly `indices` on each resized axis; the extent itself means `op.extrapolation`.

    A format's float32 coordinate can fall on the other side of a boundary than the exact one.
    Such an axis becomes a gather, and the others stay with `op`.
    """
    axes = list(op.axes)
    for axis, wanted in indices.items():
        extent = x.shape[axis]
        outside = None if op.extrapolation is None else extent
        line = replace(op, axes=(axes[axis],), extrapolation=outside)
        if np.array_equal(evaluate(line, [np.arange(extent)])[0], wanted):
            continue
        if op.extrapolation is not None:
            pads = tuple((0, int(other == axis)) for other in range(x.rank))
            x = x.apply(ops.Pad(pads, value=op.extrapolation))
        x = x.apply(ops.Gather(axis), x.constant(wanted, np.int32))
        axes[axis] = None
    return resize(x, replace(op, axes=tuple(axes)))
