"""Operators that move elements without changing them."""

import math
import operator

import numpy as np
import tflite

from twinfer.graph import ops
from twinfer.graph.ops.base import require
from twinfer.graph.ops.window import Pads
from twinfer.graph.types import DataLayout, Shape
from twinfer.importers.from_tflite.flatbuffer import vector
from twinfer.importers.from_tflite.node import TfliteNode, activated
from twinfer.importers.recipes import indexing, movement
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value


def reshape(node: TfliteNode, x: Value, shape: Value | None = None) -> Value:
    """Reshape to the operand's shape. Old files give it as an option, and a scalar's as [0]."""
    if shape is not None and shape.rank == 1:
        return movement.reshape(x, shape.integers("a shape"))
    extents = vector(node.options(tflite.ReshapeOptions).NewShapeAsNumpy)
    return movement.reshape(x, () if extents == (0,) else extents)


def squeeze(node: TfliteNode, x: Value) -> Value:
    axes = vector(node.options(tflite.SqueezeOptions).SqueezeDimsAsNumpy)
    return movement.squeeze(x, axes or None)


def concatenation(node: TfliteNode, *parts: Value) -> Value:
    options = node.options(tflite.ConcatenationOptions)
    return activated(movement.concat(parts, options.Axis()), options)


def pack(node: TfliteNode, *parts: Value) -> Value:
    return movement.stack(parts, node.options(tflite.PackOptions).Axis())


def unpack(node: TfliteNode, x: Value) -> list[Value]:
    axis = node.options(tflite.UnpackOptions).Axis()
    parts = movement.split_evenly(x, axis, len(node.outputs))
    return [movement.squeeze(part, [axis]) for part in parts]


def split(node: TfliteNode, axis: Value, x: Value) -> list[Value]:
    return movement.split_evenly(x, axis.integer("an axis"), len(node.outputs))


def split_v(node: TfliteNode, x: Value, sizes: Value, axis: Value) -> list[Value]:
    along, parts = x.axis(axis.integer("an axis")), sizes.integers("sizes")
    rest = x.shape[along] - sum(part for part in parts if part != -1)
    return movement.split(x, along, (rest if part == -1 else part for part in parts))


def slice_(node: TfliteNode, x: Value, begin: Value, size: Value) -> Value:
    starts, sizes = begin.integers("a start"), size.integers("a size")
    require(len(starts) == len(sizes) == x.rank, f"the slice differs in rank from {list(x.shape)}")
    sizes = tuple(
        n - start if size == -1 else size for n, start, size in zip(x.shape, starts, sizes)
    )
    return x.apply(ops.Slice(starts, (1,) * x.rank, sizes))


def strided_slice(node: TfliteNode, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    """Index as NumPy does. Each entry is one subscript: a slice, an index, None or an ellipsis."""
    options = node.options(tflite.StridedSliceOptions)
    require(begin.size == end.size == strides.size, "begin, end and strides differ in length")
    entries = list(zip(*(v.integers("bounds") for v in (begin, end, strides))))
    ellipsis, new_axes = options.EllipsisMask(), options.NewAxisMask()
    named = sum(not (ellipsis | new_axes) >> entry & 1 for entry in range(len(entries)))
    require(named <= x.rank, f"{named} subscripts do not fit {list(x.shape)}")
    require((ellipsis % 2 ** len(entries)).bit_count() < 2, "there is more than one ellipsis")
    slices: dict[int, slice] = {}
    sources: list[int | None] = []
    axis = 0
    for entry, (start, stop, step) in enumerate(entries):
        bit = 1 << entry
        if ellipsis & bit:
            sources += range(axis, axis + x.rank - named)
            axis += x.rank - named
            continue
        if new_axes & bit:
            sources.append(None)
            continue
        require(step != 0, "a step is 0")
        first = None if options.BeginMask() & bit else start
        if options.ShrinkAxisMask() & bit:
            slices[axis] = slice(first, (first or 0) + 1 or None)
        else:
            if options.Offset():  # The end counts from the start.
                stop += slice(first, None, step).indices(x.shape[axis])[0]
            slices[axis] = slice(first, None if options.EndMask() & bit else stop, step)
            sources.append(axis)
        axis += 1
    y = movement.cut(x, slices)
    return y.reshape(1 if a is None else y.shape[a] for a in [*sources, *range(axis, x.rank)])


def pad(node: TfliteNode, x: Value, pads: Value, fill: Value | None = None) -> Value:
    return movement.pad(x, _pairs(pads, "pads"), fill=fill)


def mirror_pad(node: TfliteNode, x: Value, pads: Value) -> Value:
    reflects = node.options(tflite.MirrorPadOptions).Mode() == tflite.MirrorPadMode.REFLECT
    mode = ops.PadMode.REFLECT if reflects else ops.PadMode.SYMMETRIC
    return movement.pad(x, _pairs(pads, "pads"), mode)


def gather(node: TfliteNode, x: Value, indices: Value) -> Value:
    options = node.options(tflite.GatherOptions)
    axis, batch_axes = x.axis(options.Axis()), options.BatchDims()
    if not batch_axes:
        return indexing.gather(x, indices, axis)
    if batch_axes != indices.rank:  # Every axis of the indices may be a batch axis.
        batch_axes = indices.axis(batch_axes)
    require(batch_axes <= axis, f"{batch_axes} batch axes reach past axis {axis}")
    spread = movement.unsqueeze(indices, range(batch_axes, axis))
    shape = x.shape[:axis] + indices.shape[batch_axes:]
    leading = [indexing.counting(x, shape, other) for other in range(axis)]
    return indexing.gather_points(x, [*leading, spread])


def dynamic_update_slice(node: TfliteNode, x: Value, update: Value, starts: Value) -> Value:
    """`x` with `update` written at `starts`, which move back as far as it takes to fit."""
    fits = update.rank == x.rank == starts.size and all(map(operator.le, update.shape, x.shape))
    require(fits, f"the update {list(update.shape)} does not fit {list(x.shape)}")
    if not update.size:
        return x
    written, starts = x.constant(True, bool), starts.reshape((x.rank,)).cast(np.int64)
    for axis, (room, length) in enumerate(zip(x.shape, update.shape)):
        if length < room:
            start = movement.part_of(starts, axis).clamp(0, room - length)
            places = indexing.counting(x, x.shape, axis) - start
            inside = places.clamp(0, length - 1)
            update = indexing.gather(update, inside.reshape((room,)), axis)
            written = written.map(ops.Function.MIN, inside.map(ops.Function.EQUAL, places))
    return written.where(update, x)


def where(node: TfliteNode, x: Value) -> Value:
    """The coordinates of each element that is not zero."""
    x.require_rank(1)
    return movement.stack(
        indexing.coordinates_of(indexing.places_of_truth(x.cast(bool)), x.shape), 1
    )


def one_hot(node: TfliteNode, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    axis = node.options(tflite.OneHotOptions).Axis()
    return indexing.one_hot(indices, depth.integer("a depth"), axis, on, off)


def reverse(node: TfliteNode, x: Value, axes: Value) -> Value:
    backwards = slice(None, None, -1)
    return movement.cut(x, dict.fromkeys(map(x.axis, axes.integers("axes")), backwards))


def depth_to_space(node: TfliteNode, x: Value) -> Value:
    return x.apply(ops.DepthToSpace(node.options(tflite.DepthToSpaceOptions).BlockSize()))


def space_to_depth(node: TfliteNode, x: Value) -> Value:
    block = movement.checked_block(x, node.options(tflite.SpaceToDepthOptions).BlockSize())
    return movement.space_to_depth(x, block, DataLayout.NHWC)


def batch_to_space_nd(node: TfliteNode, x: Value, block: Value, crops: Value) -> Value:
    cell, ends = block.integers("a block"), _pairs(crops, "crops")
    _require_cell(x, cell, ends)
    if x.rank == 4:
        return x.apply(ops.BatchToSpace((cell[0], cell[1]), ends))
    y = movement.unsqueeze(x, [2]).apply(ops.BatchToSpace((cell[0], 1), (*ends, (0, 0))))
    return movement.squeeze(y, [2])


def space_to_batch_nd(
    node: TfliteNode, x: Value, block: Value, pads: Value, *, fill: Value | None = None
) -> Value:
    cell, ends = block.integers("a block"), _pairs(pads, "pads")
    _require_cell(x, cell, ends)
    padded = movement.pad(x, ((0, 0), *ends, (0, 0)), fill=fill)
    batch, *extents, channels = padded.shape
    grid = [extent // size for extent, size in zip(extents, cell)]
    cells = padded.reshape((batch, *(n for pair in zip(grid, cell) for n in pair), channels))
    last = cells.rank - 1
    moved = cells.transpose((*range(2, last, 2), 0, *range(1, last, 2), last))
    return moved.reshape((batch * math.prod(cell), *grid, channels))


def _require_cell(x: Value, cell: Shape, ends: Pads) -> None:
    x.require_rank(3, 4)
    require(
        len(cell) == len(ends) == x.rank - 2 and min(cell) > 0,
        f"block {list(cell)} with ends {list(ends)} does not fit {list(x.shape)}",
    )


def _pairs(table: Value, role: str) -> Pads:
    ends = table.integers(role)
    require(len(ends) % 2 == 0 and min(ends, default=0) >= 0, f"{role} {list(ends)} are invalid")
    return tuple(zip(ends[::2], ends[1::2]))


LOWERINGS: dict[str, Lowering] = {
    "BATCH_TO_SPACE_ND": batch_to_space_nd,
    "BROADCAST_TO": lambda node, x, shape: x.broadcast(shape.integers("a shape")),
    "CONCATENATION": concatenation,
    "DEPTH_TO_SPACE": depth_to_space,
    "EXPAND_DIMS": lambda node, x, axis: movement.unsqueeze(x, axis.integers("an axis")),
    "FILL": lambda node, shape, fill: fill.broadcast(shape.integers("a shape")),
    "GATHER": gather,
    "GATHER_ND": lambda node, x, indices: indexing.gather_nd(x, indices),
    "MIRROR_PAD": mirror_pad,
    "ONE_HOT": one_hot,
    "PACK": pack,
    "PAD": pad,
    "PADV2": pad,
    "RESHAPE": reshape,
    "REVERSE_V2": reverse,
    "SHAPE": lambda node, x: x.constant(x.shape, node.result_types[0]),
    "SLICE": slice_,
    "SPACE_TO_BATCH_ND": space_to_batch_nd,
    "SPACE_TO_DEPTH": space_to_depth,
    "SPLIT": split,
    "SPLIT_V": split_v,
    "SQUEEZE": squeeze,
    "STRIDED_SLICE": strided_slice,
    "TILE": lambda node, x, repeats: movement.tile(x, repeats.integers("repeats")),
    "TRANSPOSE": lambda node, x, perm: x.transpose(map(x.axis, perm.integers("a permutation"))),
    "UNPACK": unpack,
}
UNSCALED: dict[str, Lowering] = {
    "DYNAMIC_UPDATE_SLICE": dynamic_update_slice,
    "EMBEDDING_LOOKUP": lambda node, indices, table: indexing.gather(table, indices, 0),
    "RANGE": lambda node, *bounds: indexing.progression(*bounds),
    "RANK": lambda node, x: x.constant(x.rank, np.int32),
    "WHERE": where,
    "ZEROS_LIKE": lambda node, x: x.constant(0).broadcast(x.shape),
}
"""These are not for quantised tensors, as the others also are."""
