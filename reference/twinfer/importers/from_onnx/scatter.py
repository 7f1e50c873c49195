"""Scatters, as gathers: each place of the result looks up the updates that are aimed at it."""

import math

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction
from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.from_onnx.windows import padded_window, tap_coordinates
from twinfer.importers.recipes import indexing
from twinfer.importers.recipes.elementwise import floor_mod
from twinfer.importers.recipes.linear import reduce
from twinfer.importers.recipes.movement import concat, pad, split, squeeze, unsqueeze
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_REDUCTIONS = {
    "add": Reduction.SUM,
    "mul": Reduction.PRODUCT,
    "max": Reduction.MAX,
    "min": Reduction.MIN,
    "mean": Reduction.SUM,
}
_NONE = -1
"""Stands for no place, or no update."""


def scatter_nd(node: OnnxNode, x: Value, indices: Value, updates: Value) -> Value:
    indices.require_rank(1)
    *shape, depth = indices.shape
    require(depth <= x.rank, f"{depth} coordinates do not fit {list(x.shape)}")
    leading, trailing = x.shape[:depth], x.shape[depth:]
    require(updates.shape == (*shape, *trailing), f"the updates must be {[*shape, *trailing]}")
    count, width = math.prod(shape), math.prod(trailing)
    if depth:
        coordinates = split(indices.reshape((count, depth)), 1, [1] * depth)
        places = indexing.flat_position(coordinates, leading).reshape((1, count))
    else:  # With no coordinate, each update is aimed at the whole tensor.
        places = x.constant(0, np.int64).broadcast((1, count))
    rows = x.reshape((1, math.prod(leading), width))
    return _scattered(_mode(node), rows, places, updates.reshape((1, count, width))).reshape(
        x.shape
    )


def scatter_elements(node: OnnxNode, x: Value, indices: Value, updates: Value) -> Value:
    axis = x.axis(node.get("axis", 0))
    require(indices.shape == updates.shape, "the indices and the updates differ in shape")
    require(indices.rank == x.rank, f"indices {list(indices.shape)} do not fit {list(x.shape)}")
    places = indexing.flat_position([indices], [x.shape[axis]])
    x, places, updates = (each.swap_axes(axis, -1) for each in (x, places, updates))
    *lines, extent = x.shape
    *given, count = places.shape
    require(all(a <= b for a, b in zip(given, lines)), "the indices are larger than the data")
    missing = (*((0, b - a) for a, b in zip(given, lines)), (0, 0))
    places, batch = pad(places, missing, fill=places.constant(_NONE)), math.prod(lines)
    y = _scattered(
        _mode(node),
        x.reshape((batch, extent, 1)),
        places.reshape((batch, count)),
        pad(updates, missing).reshape((batch, count, 1)),
    )
    return y.reshape(x.shape).swap_axes(axis, -1)


def max_unpool(node: OnnxNode, x: Value, indices: Value, shape: Value | None = None) -> Value:
    require(indices.shape == x.shape, "the indices and the values differ in shape")
    window = padded_window(node, x, node.get("kernel_shape"))
    extents = (n - sum(pads) for n, pads in zip(window.spread(x.shape[2:]), window.pads))
    zeros = x.constant(0).broadcast(
        shape.integers("a shape") if shape else (*x.shape[:2], *extents)
    )
    places = indexing.flat_position([indices.reshape((1, x.size))], [zeros.size])
    rows = zeros.reshape((1, zeros.size, 1))
    return _scattered("none", rows, places, x.reshape((1, x.size, 1))).reshape(zeros.shape)


def col2im(node: OnnxNode, x: Value, image: Value, block: Value) -> Value:
    """Each element of each block is added to the pixel that it lies on."""
    x.require_rank(3, 3)
    extents, kernel = image.integers("an image's shape"), block.integers("a block's shape")
    require(extents and min(extents) > 0, f"an image cannot be {list(extents)}")
    window = padded_window(node, x.constant(0).broadcast((1, 1, *extents)), kernel)
    taps, blocks = math.prod(kernel), math.prod(window.positions(extents))
    batch, channels = x.shape[0], x.shape[1] // taps
    require(x.shape[1:] == (channels * taps, blocks), f"it needs {blocks} blocks of {taps} taps")
    x.builder.admit([len(extents), blocks, taps], np.dtype(np.int64))
    at, inside = tap_coordinates(window, extents)
    places = np.where(inside, np.ravel_multi_index(tuple(at), extents, mode="clip"), _NONE)
    updates = x.reshape((batch * channels, taps * blocks)).swap_axes(0, 1)
    zeros = x.constant(0).broadcast((1, math.prod(extents), batch * channels))
    aims = x.constant(places.T.reshape(1, -1), np.int64)
    y = _scattered("add", zeros, aims, unsqueeze(updates, [0]))
    return y.swap_axes(1, 2).reshape((batch, channels, *extents))


def one_hot(node: OnnxNode, indices: Value, depth: Value, values: Value) -> Value:
    classes = depth.scalar("a depth")
    require(1 <= classes < 2**63, f"the depth is {classes}")
    require(values.size == 2, f"it needs two values, not {values.size}")
    off, on = split(values.reshape((2,)), 0, [1, 1])
    indices = indices.cast(np.int64)
    indices = indices - indices.clamp(-1, 0) * int(classes)
    return indexing.one_hot(indices, int(classes), node.get("axis", -1), on, off)


def _mode(node: OnnxNode) -> str:
    return node.choice("reduction", "none", *_REDUCTIONS)


def _scattered(mode: str, x: Value, places: Value, updates: Value) -> Value:
    """`x` is [batch, places, width], `places` [batch, count], `updates` [batch, count, width]."""
    reduction = _REDUCTIONS.get(mode)
    require(x.dtype == updates.dtype, f"the updates are {updates.dtype}, not {x.dtype}")
    if not (x.size and updates.size):
        return x
    batch, extent, width = x.shape
    rows = updates.reshape((places.size, width))
    find_updates = _known_updates if places.is_constant else _sought_updates
    aimed = find_updates(places, extent)
    if reduction is None:
        aimed = reduce(aimed, [2], Reduction.MAX).reshape((batch, extent))
        own = indexing.counting(x, (batch * extent,), 0).reshape((batch, extent))
        both = concat([x.reshape((own.size, width)), rows], 0)
        return both.apply(ops.Gather(0), (aimed < 0).where(own, aimed + own.size))
    # The last row, which `_NONE` picks, changes no result.
    rows = pad(rows, ((0, 1), (0, 0)), fill=_neutral(x, reduction))
    terms = concat([unsqueeze(x, [2]), rows.apply(ops.Gather(0), aimed)], 2)
    if x.dtype.kind == "b":
        reduction = Reduction.MAX if reduction is Reduction.SUM else reduction
    if mode == "mean":
        return _means(terms, reduce(aimed.clamp(high=0) + 1, [2], Reduction.SUM) + 1)
    return reduce(terms, [2], reduction).reshape(x.shape)


def _means(terms: Value, counts: Value) -> Value:
    """Integers round down."""
    kind = terms.dtype.kind
    require(kind != "b", "booleans have no mean")
    wide = terms.widened() if kind == "f" else terms.cast(f"{kind}8")
    totals, counts = squeeze(reduce(wide, [2], Reduction.SUM), [2]), counts.cast(wide.dtype)
    totals = totals if kind == "f" else totals - floor_mod(totals, counts)
    return (totals / counts).cast(terms.dtype)


def _sought_updates(places: Value, extent: int) -> Value:
    """[batch, places, count]: the number of each update where it is aimed, else `_NONE`."""
    batch, count = places.shape
    shape = (batch, extent, count)
    hits = unsqueeze(places, [1]).map(Function.EQUAL, indexing.counting(places, shape, 1))
    return hits.where(
        indexing.counting(places, (places.size,), 0).reshape((batch, 1, count)), _NONE
    )


def _known_updates(places: Value, extent: int) -> Value:
    """As `_sought_updates`, with the last axis only as long as the busiest place needs."""
    known, batch = places.array("indices"), places.shape[0]
    (numbers,) = np.nonzero(known.ravel() != _NONE)
    targets = (known + np.arange(batch)[:, None] * extent).ravel()[numbers]
    order = np.argsort(targets, stable=True)
    numbers, targets = numbers[order], targets[order]
    turns = np.arange(len(targets)) - np.searchsorted(targets, targets)
    shape = (batch, extent, int(turns.max(initial=0)) + 1)
    places.builder.admit(shape, places.dtype)
    table = np.full((batch * extent, shape[2]), _NONE)
    table[targets, turns] = numbers
    return places.constant(table.reshape(shape))


def _neutral(x: Value, reduction: Reduction) -> Value:
    if reduction in (Reduction.SUM, Reduction.PRODUCT):
        return x.constant(reduction is Reduction.PRODUCT)
    low, high = (-math.inf, math.inf) if x.dtype.kind == "f" else (0, 1)
    if x.dtype.kind in "iu":
        low, high = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return x.constant(low if reduction is Reduction.MAX else high)


LOWERINGS: dict[str, Lowering] = {
    "Col2Im": col2im,
    "MaxUnpool": max_unpool,
    "OneHot": one_hot,
    "Scatter": scatter_elements,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
}
