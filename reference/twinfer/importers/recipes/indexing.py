"""Gathers. Those by several coordinates become one `Gather` at computed positions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from twinfer.graph import ops
from twinfer.graph.lengths import as_extent, has_length, is_same
from twinfer.graph.ops.base import require
from twinfer.graph.types import Shape
from twinfer.importers.recipes.movement import concat, part_of, split, unsqueeze
from twinfer.importers.value import Value


def gather(x: Value, indices: Value, axis: int) -> Value:
    return _indexed(x, indices, ops.Gather(x.axis(axis)))


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    return _indexed(x, indices, ops.GatherElements(x.axis(axis)))


def gather_points(x: Value, coordinates: Sequence[Value]) -> Value:
    """Index the leading axes of `x` with one tensor each, as `x[i, j]` does in NumPy."""
    leading = x.shape[: len(coordinates)]
    if len(coordinates) == 1:
        return gather(x, coordinates[0], 0)
    position = flat_position(coordinates, leading)
    return x.reshape((math.prod(leading), *x.shape[len(leading) :])).apply(ops.Gather(0), position)


def flat_position(coordinates: Sequence[Value], extents: Sequence[int]) -> Value:
    """In row-major order. A coordinate may count from the end, and must lie on its axis."""
    position, *others = map(_from_front, coordinates, extents)
    for coordinate, extent in zip(others, extents[1:]):
        position = position * extent + coordinate
    return position


def gather_nd(x: Value, indices: Value, batch_axes: int = 0) -> Value:
    """The last axis of `indices` holds coordinates, for the axes after the batch axes."""
    require(0 <= batch_axes < indices.rank, f"indices {list(indices.shape)} lack an axis")
    *shape, depth = indices.shape
    require(indices.dtype.kind == "i", f"indices must be signed integers, not {indices.dtype}")
    require(batch_axes + depth <= x.rank, f"{depth} coordinates do not fit {list(x.shape)}")
    if not depth:  # With no coordinate, each index takes its whole batch entry.
        spread = unsqueeze(x, range(batch_axes, len(shape)))
        return spread.broadcast((*shape, *x.shape[batch_axes:]))
    batch = [counting(indices, tuple(shape), axis) for axis in range(batch_axes)]
    given = [part.reshape(shape) for part in split(indices, -1, [1] * depth)]
    return gather_points(x, batch + given)


def places_of_truth(x: Value) -> Value:
    """The flat positions at which the boolean `x` holds. The import assumes how many there are."""
    if x.is_constant:
        return x.constant(np.flatnonzero(x.array("a mask")), np.int64)
    totals = x.reshape((x.size,)).cast(np.int32).apply(ops.CumSum(0))
    count = part_of(totals, x.size - 1).integer("a count") if x.size else 0
    require(0 <= count <= x.size, f"{count} of {x.size} elements cannot be true")
    if is_same([count], [0]) or is_same([count], [x.size]):
        return counting(x, (count,), 0)
    # A binary search for how many totals come before each true element.
    ranks, places = counting(x, (count,), 0).cast(np.int32), totals.constant(0).broadcast((count,))
    for bit in reversed(range(int(x.size - 1).bit_length())):
        last = (places + (2**bit - 1)).clamp(0, x.size - 1)
        places = (totals.apply(ops.Gather(0), last) <= ranks).where(places + 2**bit, places)
    return places.clamp(0, x.size - 1).cast(np.int64)


def coordinates_of(places: Value, shape: Shape) -> list[Value]:
    """The inverse of `flat_position`."""
    strides = [math.prod(shape[axis + 1 :]) or 1 for axis in range(len(shape))]
    return [(places / step).map(ops.Function.FMOD, n or 1) for step, n in zip(strides, shape)]


def suppress(
    scores: Value, allowed: Value, corners: Sequence[Value], count: int, threshold: float
) -> Value:
    """`ops.Suppress` among the `allowed` boxes, whose `corners` come in parts."""
    lowest = float(np.finfo(np.float32).min)
    ranked = allowed.where(scores.cast(np.float32).clamp(lowest), -math.inf)
    return ranked.apply(ops.Suppress(count, threshold), concat(corners, -1).cast(np.float32))


def one_hot(indices: Value, classes: int, axis: int, on: Value, off: Value) -> Value:
    """An index that is none of the classes gives a row with no hot element."""
    require(classes >= 0, f"the depth is {classes}")
    column = unsqueeze(indices.cast(np.int64), [axis])
    axis = column.axis(axis)
    shape = (*column.shape[:axis], classes, *column.shape[axis + 1 :])
    is_hot = column.map(ops.Function.EQUAL, counting(column, shape, axis))
    return is_hot.where(on.reshape(()), off.reshape(()))


def counting(beside: Value, shape: Shape, axis: int) -> Value:
    """Each element's own coordinate along `axis`, ready to broadcast to `shape`."""
    line = [extent if other == axis else 1 for other, extent in enumerate(shape)]
    return Value(beside.builder, beside.builder.count(shape[axis])).reshape(line)


def progression(start: Value, limit: Value, delta: Value) -> Value:
    """The numbers from `start` in steps of `delta`, short of `limit`."""
    first, end, step = map(_bound, (start, limit, delta))
    require(start.dtype == limit.dtype == delta.dtype != bool, "the bounds differ in type")
    require(step != 0, "delta is 0")
    are_whole = not any(isinstance(x, float) for x in (first, end, step))
    steps = -((first - end) // step) if are_whole else (end - first) / step
    if has_length((first, steps, step)):
        counted = Value(start.builder, start.builder.count(as_extent(max(steps, 0))))
        moved: Value = counted * step + first
        return moved.cast(start.dtype)
    require(math.isfinite(steps), "the range has no end")
    count = max(math.ceil(steps), 0)
    start.builder.admit([count], np.dtype(np.int64))
    if start.dtype.kind == "f":
        return start.constant(first + np.arange(count) * float(step))
    offsets = np.arange(count, dtype=start.dtype) * delta.array("delta").ravel()
    return start.constant(offsets + first)


def _bound(x: Value) -> Any:
    """A float that is a whole number is read as one, so that it may be a length."""
    if x.dtype.kind in "iu":
        return x.integer("bounds")
    op, operands = x.producer or (None, [])
    if isinstance(op, ops.Cast) and operands[0].dtype.kind == "i":
        number = operands[0].integer("bounds")
        if abs(number) <= 2 ** np.finfo(x.dtype).nmant:
            return number
    number = x.scalar("bounds")
    return int(number) if number % 1 == 0 and abs(number) < 2**24 else number


def _require_within(indices: Value, extent: int) -> None:
    """Indices that are known at load are refused then, and others when the model runs."""
    if indices.is_constant and indices.size and indices.dtype.kind in "iu":
        known = indices.array("indices")
        fits = -extent <= int(known.min()) and int(known.max()) < extent
        require(fits, f"an index leaves {extent} elements")


def _indexed(x: Value, indices: Value, op: ops.Gather | ops.GatherElements) -> Value:
    _require_within(indices, x.shape[op.axis])
    return x.apply(op, indices)


def _from_front(index: Value, extent: int) -> Value:
    """Looking the index up among the axis's coordinates also refuses one that is none of them."""
    return gather(counting(index, (extent,), 0), index.cast(np.int64), 0)
