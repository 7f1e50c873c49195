"""Pooling over a sliding window."""

import math

import numpy as np

from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.ops.base import require
from twinfer.graph.types import Array, Shape
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.from_onnx.windows import padded_window, tap_coordinates, with_ceil_mode
from twinfer.importers.recipes.elementwise import lp_norm, rounded_once
from twinfer.importers.recipes.indexing import gather
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value


def max_pool(node: OnnxNode, x: Value) -> list[Value]:
    window = with_ceil_mode(node, x, padded_window(node, x, node.get("kernel_shape")))
    y = x.apply(ops.MaxPool(window))
    if not any(node.outputs[1:]):
        return [y]
    indices = _indices_of_maxima(x, window, column_major=bool(node.get("storage_order")))
    return [y, indices.reshape(y.shape)]


def average_pool(node: OnnxNode, x: Value, *, counts_overhang: bool = False) -> Value:
    """The average. What ceil mode adds beyond the pads counts only with `counts_overhang`.

    The standard defers to PyTorch, which leaves it out but has no dilated average. There ONNX
    Runtime leaves it out while the standard's own test counts it, so no answer is safe.
    """
    declared = padded_window(node, x, node.get("kernel_shape"))
    window = with_ceil_mode(node, x, declared)
    if not node.get("count_include_pad"):
        return x.apply(ops.AveragePool(window))
    if counts_overhang:
        return x.apply(ops.AveragePool(window, counted=window.pads))
    if max(window.dilations) > 1 and any(a > b for a, b in zip(window.pads, declared.pads)):
        raise UnsupportedError("with count_include_pad where a dilated window overhangs the pads")
    return x.apply(ops.AveragePool(window, counted=tuple(map(min, declared.pads, window.pads))))


def lp_pool(node: OnnxNode, x: Value) -> Value:
    window = with_ceil_mode(node, x, padded_window(node, x, node.get("kernel_shape")))
    mean = ops.AveragePool(window, counted=window.pads)
    return lp_norm(x, node.get("p"), lambda y: y.apply(mean) * math.prod(window.kernel))


def _indices_of_maxima(x: Value, window: ops.Window, *, column_major: bool) -> Value:
    """Positions in the flattened `x`, as [planes, windows, 1]."""
    extents = x.shape[2:]
    planes, area = math.prod(x.shape[:2]), math.prod(extents)
    require(area > 0, "a spatial axis is empty")
    table = (len(extents), math.prod(window.positions(extents)), math.prod(window.kernel))
    x.builder.admit(table, np.dtype(np.int64))
    coordinates = _taps_inside(window, extents)
    taps = np.ravel_multi_index(coordinates, extents)
    stored = np.ravel_multi_index(coordinates, extents, order="F" if column_major else "C")
    under = gather(x.reshape((planes, area)), x.constant(taps, np.int64), 1)
    best = under.apply(ops.TopIndices(2))
    first_taps = best.constant(np.arange(len(taps))[:, None] * taps.shape[1])
    within_plane = gather(best.constant(stored.ravel()), best + first_taps, 0)
    return within_plane + best.constant(np.arange(planes)[:, None, None] * area)


def _taps_inside(window: ops.Window, extents: Shape) -> tuple[Array, ...]:
    """Coordinates on each axis, as [windows, taps]. A tap on padding repeats one on the input."""
    at, inside = tap_coordinates(window, extents)
    first_inside = np.take_along_axis(at, inside.argmax(axis=1).reshape(1, -1, 1), axis=2)
    return tuple(np.where(inside, at, first_inside).clip(0, np.reshape(extents, (-1, 1, 1)) - 1))


LOWERINGS: dict[str, Lowering] = {
    "AveragePool": average_pool,
    "LpPool": rounded_once(lp_pool),
    "MaxPool": max_pool,
}
