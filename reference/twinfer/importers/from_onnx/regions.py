"""Operators that sample an image at computed points: `RoiAlign` and `DeformConv`."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction
from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.from_onnx.windows import padded_window, tap_coordinates
from twinfer.importers.recipes.elementwise import ceil, rounded_once
from twinfer.importers.recipes.indexing import counting, flat_position
from twinfer.importers.recipes.linear import matmul, reduce
from twinfer.importers.recipes.movement import pad, part_of, unsqueeze
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_MOST_AXES = 3


def roi_align(node: OnnxNode, x: Value, rois: Value, images: Value) -> Value:
    """Points lie on the axes [regions, rows, columns, samples down, samples across]."""
    x.require_rank(4, 4)
    count = images.size
    require(rois.shape == (count, 4), f"the regions must be [{count}, 4], not {list(rois.shape)}")
    require(min(x.shape[2:]) > 0, "a spatial axis is empty")
    bins = node.get("output_height"), node.get("output_width")
    require(min(bins) > 0, f"the result cannot be {list(bins)}")
    if not count:
        return x.constant(0).broadcast((0, x.shape[1], *bins))
    (down, taken_down), (across, taken_across) = (
        _sample_points(node, rois, axis, bins[axis]) for axis in (0, 1)
    )
    inside = _is_near(down, x.shape[2]).map(Function.MIN, _is_near(across, x.shape[3]))
    taken = taken_down.map(Function.MIN, taken_across)
    image = flat_position([images.reshape((count, 1, 1, 1, 1))], x.shape[:1])
    points = [down.clamp(0, x.shape[2] - 1), across.clamp(0, x.shape[3] - 1)]
    terms = _weighted_corners(x.transpose((0, 2, 3, 1)), image, points)
    inside, taken = unsqueeze(inside, [-1]), unsqueeze(taken, [-1])
    samples = reduce(taken.cast(x.dtype), (3, 4), Reduction.SUM)
    if node.choice("mode", "avg", "max") == "avg":
        values = inside.map(Function.MIN, taken).where(functools.reduce(Value.__add__, terms), 0)
        y = reduce(values, (3, 4), Reduction.SUM) / samples.clamp(1)
    else:  # The standard takes the largest of the weighted corners, not of their sums.
        values = inside.where(functools.reduce(lambda a, b: a.map(Function.MAX, b), terms), 0)
        y = reduce(taken.where(values, -math.inf), (3, 4), Reduction.MAX)
        y = (samples.constant(0) < samples).where(y, 0)
    return y.reshape((count, *bins, x.shape[1])).transpose((0, 3, 1, 2))


def _sample_points(node: OnnxNode, rois: Value, axis: int, bins: int) -> tuple[Value, Value]:
    """The coordinates down (0) or across (1) each region, and which of them it takes."""
    usual = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    mode = node.choice("coordinate_transformation_mode", usual, "half_pixel", "output_half_pixel")
    scale: float = node.get("spatial_scale")
    start, end = (
        unsqueeze(part_of(rois, at - axis, 1), range(1, 5)) * scale
        + (-0.5 if mode == "half_pixel" else 0)
        for at in (1, 3)
    )
    width = (end - start).clamp(-math.inf if mode == "half_pixel" else 1) / bins
    most = node.get("sampling_ratio")
    if most > 0:
        samples = width.constant(most).broadcast(width.shape)
    else:  # Each region takes as many as its bins are wide, so the widest sets the shape.
        samples = ceil(width)
        most = reduce(samples.cast(np.int32), [0], Reduction.MAX).integer("a number of samples")
    shape = (1, bins, bins, max(most, 1), max(most, 1))
    cell, sample = (counting(rois, shape, at + axis).cast(rois.dtype) for at in (1, 3))
    return start + cell * width + (sample + 0.5) * width / samples.clamp(1), sample < samples


def _is_near(at: Value, extent: int) -> Value:
    return (at.constant(-1) <= at).map(Function.MIN, at <= extent)


def deform_conv(
    node: OnnxNode,
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
) -> Value:
    """Points lie on the axes [batch × offset groups, taps, positions]."""
    x.require_rank(3)
    window = padded_window(node, x, weights.shape[2:])
    groups, parts = node.get("group", 1), node.get("offset_group", 1)
    op = ops.Conv(window, groups)
    (result,) = op.result_types([x.builder.types[each.name] for each in (x, weights)])
    (batch, channels, *extents), (_, outputs, *positions) = x.shape, result.shape
    if len(extents) > _MOST_AXES:
        raise UnsupportedError(f"over {len(extents)} axes")
    require(parts > 0 and channels % parts == 0, f"{parts} groups do not divide the channels")
    taps, area = math.prod(window.kernel), math.prod(positions)
    wanted = (batch, parts * taps * len(extents), *positions)
    require(offsets.shape == wanted, f"the offsets must be {list(wanted)}")
    offsets = offsets.reshape((batch * parts, taps, len(extents), area))
    x.builder.admit([len(extents), area, taps], np.dtype(np.int64))
    usual, _ = tap_coordinates(window, tuple(extents))
    points = []
    for axis, extent in enumerate(extents):
        at = part_of(offsets, axis, 2) + x.constant(usual[axis].T)
        points.append(at.clamp(-1, extent) + 1)
    by_part = x.reshape((batch * parts, channels // parts, *extents))
    framed = pad(by_part, ((0, 0), (0, 0), *[(1, 1)] * len(extents)))
    pixels = framed.transpose((0, *range(2, x.rank), 1))
    terms = _weighted_corners(pixels, counting(x, points[0].shape, 0), points)
    columns = functools.reduce(Value.__add__, terms)
    if mask is not None:
        columns = columns * mask.reshape((batch * parts, taps, area, 1))
    depth = channels // groups * taps
    columns = columns.transpose((0, 3, 1, 2)).reshape((batch, groups, depth, area))
    y = matmul(weights.reshape((groups, outputs // groups, depth)), columns).reshape(result.shape)
    return y if bias is None else y + bias.reshape((outputs, *(1,) * len(extents)))


def _weighted_corners(pixels: Value, image: Value, points: Sequence[Value]) -> list[Value]:
    """The terms of a linear interpolation of [images, ..., channels], at points inside it."""
    *extents, channels = pixels.shape[1:]
    rows = pixels.reshape((math.prod(pixels.shape[:-1]), channels))
    terms = []
    for corner in itertools.product(*map(_neighbours, points, extents)):
        position = image
        for (index, _), extent in zip(corner, extents):
            position = position * extent + index
        weight = functools.reduce(Value.__mul__, (share for _, share in corner))
        terms.append(rows.apply(ops.Gather(0), position) * unsqueeze(weight, [-1]))
    return terms


def _neighbours(at: Value, extent: int) -> list[tuple[Value, Value]]:
    """The index and the weight of the element on either side."""
    first = at.map(Function.FLOOR)
    index, past = first.cast(np.int64), at - first
    weights = past.constant(1) - past, past
    return [((index + step).clamp(0, extent - 1), weights[step]) for step in (0, 1)]


LOWERINGS: dict[str, Lowering] = {
    "DeformConv": rounded_once(deform_conv),
    "RoiAlign": rounded_once(roi_align),
}
