"""Operators that only map coordinates: from a result's to its source's."""

from collections.abc import Callable
from typing import Any

from twinfer.graph import ops
from twinfer.graph.types import Shape
from twinfer_accel.kernels.index import Coords, Index, flatten, unflatten


def _reshape(op: ops.Reshape, at: Coords, source: Shape, result: Shape) -> Coords:
    return unflatten(flatten(at, result), source)


def _reorder(op: ops.Reorder, at: Coords, source: Shape, result: Shape) -> Coords:
    return tuple(at[op.sources.index(axis)] for axis in range(len(source)))


def _broadcast(op: ops.Broadcast, at: Coords, source: Shape, result: Shape) -> Coords:
    trailing = at[len(result) - len(source) :]
    return tuple(coord if extent > 1 else Index() for coord, extent in zip(trailing, source))


def _slice(op: ops.Slice, at: Coords, source: Shape, result: Shape) -> Coords:
    return tuple(coord * step + start for coord, start, step in zip(at, op.starts, op.steps))


def _batch_to_space(op: ops.BatchToSpace, at: Coords, source: Shape, result: Shape) -> Coords:
    batch, channel, spatial = op.layout.unpack(at)
    (y, row), (x, column) = (
        divmod(coord + crop[0], block) for coord, crop, block in zip(spatial, op.crops, op.block)
    )
    return op.layout.pack(flatten((row, column, batch), (*op.block, result[0])), channel, (y, x))


def _depth_to_space(op: ops.DepthToSpace, at: Coords, source: Shape, result: Shape) -> Coords:
    batch, channel, spatial = op.layout.unpack(at)
    (y, row), (x, column) = (divmod(coord, op.block) for coord in spatial)
    depth = (op.block, op.block, op.layout.unpack(result)[1])
    return op.layout.pack(batch, flatten((row, column, channel), depth), (y, x))


ADDRESS_MAPS: dict[type[ops.Op], Callable[[Any, Coords, Shape, Shape], Coords]] = {
    ops.BatchToSpace: _batch_to_space,
    ops.Broadcast: _broadcast,
    ops.DepthToSpace: _depth_to_space,
    ops.Permute: _reorder,
    ops.Reshape: _reshape,
    ops.Slice: _slice,
    ops.Transpose: _reorder,
}


def after_view(op: ops.Op, at: Coords, source: Shape) -> Coords:
    """The other direction, for the views that an epilogue may hold."""
    if isinstance(op, ops.Reorder):
        return tuple(at[axis] for axis in op.sources)
    assert isinstance(op, ops.Reshape)
    return unflatten(flatten(at, source), op.shape)
