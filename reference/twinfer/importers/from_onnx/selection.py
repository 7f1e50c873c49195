"""Operators whose result is as long as the data makes it. The import assumes that length."""

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction
from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.recipes.elementwise import logical_not
from twinfer.importers.recipes.indexing import coordinates_of, gather, places_of_truth, suppress
from twinfer.importers.recipes.linear import reduce
from twinfer.importers.recipes.movement import cut, flatten, pad, part_of, split, stack
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value


def non_zero(node: OnnxNode, x: Value) -> Value:
    places = places_of_truth(x.cast(bool))
    if not x.rank:
        return places.constant(np.zeros((0, places.size)))
    return stack(coordinates_of(places, x.shape))


def compress(node: OnnxNode, x: Value, condition: Value) -> Value:
    condition.require_rank(1, 1)
    x, axis = _along_axis(node, x)
    return gather(x, places_of_truth(cut(condition, {0: slice(x.shape[axis])})), axis)


def unique(node: OnnxNode, x: Value) -> list[Value]:
    """The distinct slices, the first place of each, which one each slice is, and their counts."""
    x, axis = _along_axis(node, x)
    rows = flatten(x.transpose([axis, *(i for i in range(x.rank) if i != axis)]), 1)
    extent, width = rows.shape
    order = x.constant(np.arange(extent), np.int64)
    x.builder.count_trips(width)
    for column in reversed(range(width)):  # Each sort is stable, so the last one decides most.
        order = gather(order, _ascending(gather(part_of(rows, column, 1), order, 0)), 0)
    rows = gather(rows, order, 0)
    equal = cut(rows, {0: slice(1, None)}).map(Function.EQUAL, cut(rows, {0: slice(-1)}))
    differs = reduce(logical_not(equal), [1], Reduction.MAX).reshape(equal.shape[:1])
    is_new = pad(differs, ((min(extent, 1), 0),), fill=differs.constant(True))
    starts = places_of_truth(is_new)
    ends = cut(pad(starts, ((0, 1),), fill=starts.constant(extent)), {0: slice(1, None)})
    firsts, counts = gather(order, starts, 0), ends - starts
    groups = gather(is_new.cast(np.int64).apply(ops.CumSum(0)) - 1, _ascending(order), 0)
    if not node.get("sorted"):
        seen = _ascending(firsts)
        firsts, counts = gather(firsts, seen, 0), gather(counts, seen, 0)
        groups = gather(_ascending(seen), groups, 0)
    return [gather(x, firsts, axis), firsts, groups, counts]


def non_max_suppression(
    node: OnnxNode, boxes: Value, scores: Value, *limits: Value | None
) -> Value:
    """A row of batch, class and box for each box that is kept."""
    boxes.require_rank(3, 3)
    scores.require_rank(3, 3)
    given = [x if x and x.size else None for x in (*limits, None, None, None)]
    most, overlap, least_score = given[:3]
    count = min(max(most.integer("a number of boxes"), 0), scores.shape[2]) if most else 0
    threshold = overlap.scalar("a threshold") if overlap else 0.0
    require(0 <= threshold <= 1, f"the threshold of overlap is {threshold}")
    first, second = split(boxes, 2, [2, 2])
    if node.get("center_point_box"):
        first, second = first - second * 0.5, first + second * 0.5
    else:
        first, second = first.map(Function.MIN, second), first.map(Function.MAX, second)
    if least_score:
        allowed = least_score.reshape(()) < scores
    else:
        allowed = scores.map(Function.EQUAL, scores)
    kept = suppress(scores, allowed, [first, second], count, threshold)
    places = places_of_truth(kept.constant(0) <= kept)
    batch, kind, _ = coordinates_of(places, kept.shape)
    return stack([batch, kind, gather(kept.reshape((kept.size,)), places, 0)], 1)


def _along_axis(node: OnnxNode, x: Value) -> tuple[Value, int]:
    """The tensor and its axis. A node that names none takes the tensor flat."""
    if node.get("axis") is None:
        return x.reshape((x.size,)), 0
    return x, x.axis(node.get("axis"))


def _ascending(x: Value) -> Value:
    """The order that sorts a vector."""
    return x.apply(ops.TopIndices(0, x.size, largest=False))


LOWERINGS: dict[str, Lowering] = {
    "Compress": compress,
    "NonMaxSuppression": non_max_suppression,
    "NonZero": non_zero,
    "Unique": unique,
}
