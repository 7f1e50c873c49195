"""Gathers. Those by several coordinates become one `Gather` at computed positions."""

import math
from collections.abc import Sequence

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops.base import require
from twinfer.graph.types import Shape
from twinfer.importers.recipes.movement import split, unsqueeze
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
