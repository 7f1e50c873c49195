"""Sampling at computed coordinates, as a weighted sum of gathers."""

import functools
import itertools
import math

import numpy as np

from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.recipes.indexing import counting
from twinfer.importers.recipes.movement import pad, split
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_MOST_AXES = 3
_CUBIC = -0.75
"""The slope of the cubic kernel at 1."""


def grid_sample(node: OnnxNode, x: Value, grid: Value) -> Value:
    x.require_rank(3)
    batch, channels, *extents = x.shape
    fits = grid.rank == x.rank and (grid.shape[0], grid.shape[-1]) == (batch, len(extents))
    require(fits, f"the grid {list(grid.shape)} does not fit {list(x.shape)}")
    require(min(extents) > 0, "a spatial axis is empty")
    if len(extents) > _MOST_AXES:
        raise UnsupportedError(f"over {len(extents)} axes")
    if x.dtype.kind != "f" and _mode(node) != "nearest":
        raise UnsupportedError(f"on {x.dtype} tensors")
    margin = 1 if _padding(node) == "zeros" else 0
    framed = pad(x, ((0, 0), (0, 0), *[(margin, margin)] * len(extents)))
    pixels = framed.transpose((0, *range(2, x.rank), 1))
    rows = pixels.reshape((math.prod(pixels.shape[:-1]), channels)).widened()
    points = grid.widened().reshape((batch, math.prod(grid.shape[1:-1]), len(extents)))
    coordinates = reversed(split(points, 2, [1] * len(extents)))  # The grid has x first.

    terms = []
    for taps in itertools.product(*map(functools.partial(_taps, node), coordinates, extents)):
        position = counting(x, points.shape, 0)
        for (index, _), extent in zip(taps, framed.shape[2:]):
            position = position * extent + index
        term = rows.apply(ops.Gather(0), position.reshape(points.shape[:2]))
        if weights := [weight for _, weight in taps if weight]:
            term = term * functools.reduce(Value.__mul__, weights).cast(term.dtype)
        terms.append(term)
    y = functools.reduce(Value.__add__, terms).cast(x.dtype)
    return y.swap_axes(1, 2).reshape((batch, channels, *grid.shape[1:-1]))


def _mode(node: OnnxNode) -> str:
    modes = ("linear", "nearest", "cubic", "bilinear", "bicubic")
    return node.choice("mode", *modes).removeprefix("bi")


def _padding(node: OnnxNode) -> str:
    return node.choice("padding_mode", "zeros", "border", "reflection")


def _taps(node: OnnxNode, at: Value, extent: int) -> list[tuple[Value, Value | None]]:
    """The index and the weight of each tap along one axis. `at` spans the axis from −1 to 1."""
    span = extent - 1 if node.get("align_corners") else extent
    at = at * (span / 2) + (extent - 1) / 2
    if _mode(node) != "cubic":
        at = _brought_in(node, at, extent)
    if _mode(node) == "nearest":
        return [(_index(node, at.map(Function.ROUND), extent), None)]
    first = at.map(Function.FLOOR)
    past = at - first
    short = past.constant(1) - past
    if _mode(node) == "linear":
        return [(_index(node, first, extent), short), (_index(node, first + 1, extent), past)]
    weights = (_outer(past, short), _inner(past), _inner(short), _outer(short, past))
    return [
        (_index(node, _brought_in(node, first + offset, extent), extent), weight)
        for offset, weight in enumerate(weights, -1)
    ]


def _inner(distance: Value) -> Value:
    return (distance * (_CUBIC + 2) - (_CUBIC + 3)) * distance * distance + 1


def _outer(beyond_one: Value, short_of_two: Value) -> Value:
    return beyond_one * short_of_two * short_of_two * _CUBIC


def _brought_in(node: OnnxNode, at: Value, extent: int) -> Value:
    """A coordinate that gives the same sample, on the axis or just off it."""
    if _padding(node) == "zeros":
        return at.clamp(-1, extent)
    edge, span = (0.0, extent - 1) if node.get("align_corners") else (0.5, extent)
    if _padding(node) == "reflection" and span:
        phase = abs(at + edge).map(Function.FMOD, 2 * span)
        at = phase.map(Function.MIN, at.constant(2 * span) - phase) + -edge
    return at.clamp(0, extent - 1)


def _index(node: OnnxNode, whole: Value, extent: int) -> Value:
    """A whole coordinate as an index. With zeros for padding, the axis has one at each end."""
    if _padding(node) == "zeros":
        return (whole.cast(np.int64) + 1).clamp(0, extent + 1)
    return whole.cast(np.int64).clamp(0, extent - 1)


LOWERINGS: dict[str, Lowering] = {"GridSample": grid_sample}
