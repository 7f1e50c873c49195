"""Operators that move elements without changing them."""

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops.base import require
from twinfer.graph.ops.elementwise import broadcast_shapes
from twinfer.graph.types import DataLayout
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.recipes import indexing, movement
from twinfer.importers.recipes.elementwise import floor_mod
from twinfer.importers.recipes.rotation import quarter_turn
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_FAR = 2**62
"""A diagonal beyond any matrix, to which a row's number can still be added."""


def reshape(node: OnnxNode, x: Value, shape: Value) -> Value:
    extents = shape.integers("a shape")
    if node.get("allowzero"):
        require(
            not (0 in extents and -1 in extents),
            f"with allowzero, {list(extents)} cannot hold 0 and -1",
        )
    else:
        fits = 0 not in extents[x.rank :]
        require(fits, f"{list(extents)} copies an axis beyond {list(x.shape)}")
        extents = tuple(extent or x.shape[axis] for axis, extent in enumerate(extents))
    return movement.reshape(x, extents)


def flatten(node: OnnxNode, x: Value) -> Value:
    axis = node.get("axis")
    return movement.flatten(x, axis if axis == x.rank else x.axis(axis))


def squeeze(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    return movement.squeeze(x, node.integers("axes", axes) or None)


def unsqueeze(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    return movement.unsqueeze(x, node.integers("axes", axes) or ())


def expand(node: OnnxNode, x: Value, shape: Value) -> Value:
    return x.broadcast(broadcast_shapes(x.shape, shape.integers("a shape")))


def slice_(
    node: OnnxNode,
    x: Value,
    starts: Value | None = None,
    ends: Value | None = None,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    firsts, lasts = node.integers("starts", starts) or (), node.integers("ends", ends) or ()
    chosen = node.integers("axes", axes) or range(len(firsts))
    strides = node.integers("steps", steps) or (1,) * len(firsts)
    require(
        len(firsts) == len(lasts) == len(chosen) == len(strides),
        "starts, ends, axes and steps differ in length",
    )
    require(len({*map(x.axis, chosen)}) == len(chosen), f"axes {list(chosen)} repeat")
    # A start before the first element moves up to it, even going backwards, unlike in Python.
    slices = {
        axis: slice(max(first, -x.shape[axis]), last, stride)
        for axis, first, last, stride in zip(map(x.axis, chosen), firsts, lasts, strides)
    }
    return movement.cut(x, slices)


def split(node: OnnxNode, x: Value, sizes: Value | None = None) -> list[Value]:
    axis, count = x.axis(node.get("axis")), len(node.outputs)
    extent = x.shape[axis]
    part = -(-extent // count)
    parts = node.integers("split", sizes) or (*[part] * (count - 1), extent - part * (count - 1))
    require(len(parts) == node.get("num_outputs", count) == count, f"it has {count} outputs")
    return movement.split(x, axis, parts)


def pad(
    node: OnnxNode,
    x: Value,
    pads: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
) -> Value:
    ends = node.integers("pads", pads) or ()
    chosen = range(x.rank) if axes is None else axes.integers("axes")
    require(len(ends) == 2 * len(chosen), f"pads needs {2 * len(chosen)} values")
    by_axis = dict(zip(map(x.axis, chosen), zip(ends, ends[len(chosen) :])))
    mode = ops.PadMode(node.choice("mode", "constant", "reflect", "edge", "wrap"))
    if "value" in node.attributes:
        fill = x.constant(node.get("value"))
    return movement.pad(x, tuple(by_axis.get(axis, (0, 0)) for axis in range(x.rank)), mode, fill)


def gather_elements(node: OnnxNode, x: Value, indices: Value) -> Value:
    return indexing.gather_elements(x, indices, node.get("axis"))


def trilu(node: OnnxNode, x: Value, k: Value | None = None) -> Value:
    matrix = x.shape[x.axis(-2) :]
    row, column = (indexing.counting(x, matrix, axis) for axis in (0, 1))
    edge = row if k is None else row + k.reshape(()).clamp(-_FAR, _FAR)
    return (edge <= column if node.get("upper") else column <= edge).where(x, 0)


def reverse_sequence(node: OnnxNode, x: Value, lengths: Value) -> Value:
    time, batch = x.axis(node.get("time_axis")), x.axis(node.get("batch_axis"))
    require({time, batch} == {0, 1}, "the axes of time and batch must be the first two")
    require(lengths.shape == (x.shape[batch],), f"it needs {x.shape[batch]} lengths")
    steps = indexing.counting(x, x.shape, time)
    ends = movement.unsqueeze(lengths, [axis for axis in range(x.rank) if axis != batch])
    sources = (steps < ends).where(ends - steps - 1, steps)
    return indexing.gather_elements(x, sources.broadcast(x.shape), time)


def tensor_scatter(
    node: OnnxNode, cache: Value, update: Value, starts: Value | None = None
) -> Value:
    """Each place of the cache looks up the row of the update that lands on it, if one does."""
    axis = cache.axis(node.get("axis"))
    room, length = cache.shape[axis], update.shape[update.axis(axis)]
    fits = update.shape == (*cache.shape[:axis], length, *cache.shape[axis + 1 :])
    require(fits and axis and length <= room, f"{list(update.shape)} does not fit the cache")
    if not update.size:
        return cache
    starts = starts or cache.constant(0, np.int64).broadcast(cache.shape[:1])
    require(starts.shape == cache.shape[:1], f"it needs {cache.shape[0]} places to write at")
    starts, places = (
        movement.unsqueeze(starts, range(1, cache.rank)),
        indexing.counting(cache, cache.shape, axis),
    )
    if node.choice("mode", "linear", "circular") == "circular":
        rows = floor_mod(places - starts, places.constant(room))
    else:  # The look-up refuses a write that would leave the cache.
        outside = starts.constant(room + 1)
        rows = places - indexing.flat_position(
            [(starts < 0).where(outside, starts)], [room - length + 1]
        )
    inside = rows.clamp(0, length - 1)
    written = indexing.gather_elements(update, inside.broadcast(cache.shape), axis)
    return inside.map(ops.Function.EQUAL, rows).where(written, cache)


def depth_to_space(node: OnnxNode, x: Value) -> Value:
    block = movement.checked_block(x, node.get("blocksize"))
    if node.choice("mode", "DCR", "CRD") == "DCR":
        return x.apply(ops.DepthToSpace(block, DataLayout.NCHW))
    batch, depth, height, width = x.shape
    cells = x.reshape((batch, depth // block**2, block, block, height, width))
    shape = (batch, depth // block**2, height * block, width * block)
    return cells.transpose((0, 1, 4, 2, 5, 3)).reshape(shape)


def space_to_depth(node: OnnxNode, x: Value) -> Value:
    block = movement.checked_block(x, node.get("blocksize"))
    if node.choice("mode", "DCR", "CRD") == "DCR":
        return movement.space_to_depth(x, block, DataLayout.NCHW)
    batch, channels, height, width = x.shape
    cells = x.reshape((batch, channels, height // block, block, width // block, block))
    shape = (batch, channels * block**2, height // block, width // block)
    return cells.transpose((0, 1, 3, 5, 2, 4)).reshape(shape)


def concat(node: OnnxNode, *parts: Value) -> Value:
    return quarter_turn(parts, node.get("axis")) or movement.concat(parts, node.get("axis"))


LOWERINGS: dict[str, Lowering] = {
    "Concat": concat,
    "DepthToSpace": depth_to_space,
    "Expand": expand,
    "Flatten": flatten,
    "Gather": lambda node, x, indices: indexing.gather(x, indices, node.get("axis")),
    "GatherElements": gather_elements,
    "GatherND": lambda node, x, indices: indexing.gather_nd(x, indices, node.get("batch_dims", 0)),
    "Pad": pad,
    "Reshape": reshape,
    "ReverseSequence": reverse_sequence,
    "Slice": slice_,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Squeeze": squeeze,
    "TensorScatter": tensor_scatter,
    "Tile": lambda node, x, repeats: movement.tile(x, repeats.integers("repeats")),
    "Transpose": lambda node, x: x.transpose(node.get("perm") or reversed(range(x.rank))),
    "Trilu": trilu,
    "Unsqueeze": unsqueeze,
}
