"""How each primitive computes its live results from operands at their capacities.

A dead element may hold anything, so it is masked before it could reach a live one or an error.
A rule takes the room, the operator, the live shapes of the operands and results, and the operands.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from twinfer.graph import ops
from twinfer.graph.lengths import Sum, has_length, is_length, product_of
from twinfer.graph.ops import Function, PadMode, Reduction
from twinfer.graph.types import DType, Shape
from twinfer.importers.lengths.formulas import FOLLOWED, Append, Corner, Count, Formula
from twinfer.importers.lengths.room import Room
from twinfer.importers.recipes.caches import written
from twinfer.importers.recipes.movement import concat, cut, stack
from twinfer.importers.value import Value

_Shapes = Sequence[Shape]


def _unchanged(room: Room, op: ops.Op, shapes: _Shapes, x: Value, *others: Value) -> list[Value]:
    return x.apply_many(op, *others)


def _formula(room: Room, op: Formula, shapes: _Shapes) -> Value:
    if any(map(room.is_counted, op.numbers.flat)):
        listed = stack([room.number(number) for number in op.numbers.flat])
        return listed.reshape(op.numbers.shape).cast(op.dtype)
    slots = np.reshape([room.slot(number) for number in op.numbers.flat], op.numbers.shape)
    return room.lengths.apply(ops.Gather(0), room.lengths.constant(slots)).cast(op.dtype)


def _elementwise(room: Room, op: ops.Elementwise, shapes: _Shapes, x: Value, *rest: Value) -> Value:
    if op.function in (Function.DIV, Function.FMOD) and x.dtype.kind != "f":
        rest = (room.masked(rest[0], shapes[1], range(rest[0].rank), 1),)
    return x.apply(op, *rest)


def _reshape(room: Room, op: ops.Reshape, shapes: _Shapes, x: Value) -> Value:
    before, after = shapes
    if _spacing(before) == _spacing(after):
        return x.reshape(room.capacity(after))
    # The dead elements lie elsewhere in the result, so each live row is fetched.
    width = math.gcd(_spacing(before)[-1][1], _spacing(after)[-1][1])
    source, target = _in_rows(before, width), _in_rows(after, width)
    key = tuple(map(product_of, source)), tuple(map(product_of, target))
    index = room.shared(key, lambda: _same_rows(room, source, target))
    rows = x.reshape((math.prod(room.capacity(source)), width))
    return room.picked(rows, 0, index).reshape(room.capacity(after))


def _same_rows(room: Room, source: Shape, target: Shape) -> Value:
    """For each row of `target`, the one of `source` that has as many live rows before it."""
    position = room.lengths.constant(0)
    for axis, extent in enumerate(target):
        position = position * room.number(extent) + room.positions(target, axis)
    index, stride = room.lengths.constant(0), 1
    for extent, capacity in zip(reversed(source), reversed(room.capacity(source))):
        index = index + position.map(Function.FMOD, room.divisor(extent)) * stride
        position, stride = position / room.divisor(extent), stride * capacity
    return index


def _spacing(shape: Shape) -> list[tuple[tuple[Sum, ...], int]]:
    """Each open axis with the fixed count that follows it. This decides where dead elements lie."""
    runs: list[tuple[tuple[Sum, ...], int]] = [((), 1)]
    for scale, factors in map(product_of, shape):
        if factors:
            runs.append((factors, scale))
        else:
            runs[-1] = runs[-1][0], runs[-1][1] * scale
    return runs


def _in_rows(shape: Shape, width: int) -> Shape:
    """The shape that counts rows of `width`, which divides what follows the last open axis."""
    last = max((axis for axis, extent in enumerate(shape) if is_length(extent)), default=0)
    return (*shape[:last], math.prod(shape[last:]) // width)


def _slice(room: Room, op: ops.Slice, shapes: _Shapes, x: Value) -> Value:
    plain = {}
    for axis, (start, step, size) in enumerate(zip(op.starts, op.steps, op.sizes)):
        if is_length(start) or (step < 0 and is_length(size)):
            x = room.picked(x, axis, room.positions((size,), 0) * step + room.number(start))
        else:
            stop = start + room.capacity([size])[0] * step
            plain[axis] = slice(start, stop if stop >= 0 else None, step)
    return room.fitted(cut(x, plain), op.sizes)


def _split(room: Room, op: ops.Split, shapes: _Shapes, x: Value) -> list[Value]:
    if not has_length(op.sizes):
        return x.apply_many(op)
    parts = []
    for start, shape in zip(itertools.accumulate(op.sizes, initial=0), shapes[1:]):
        starts = tuple(start if axis == op.axis else 0 for axis in range(x.rank))
        parts.append(_slice(room, ops.Slice(starts, (1,) * x.rank, shape), shapes, x))
    return parts


def _concat(room: Room, op: ops.Concat, shapes: _Shapes, *parts: Value) -> Value:
    filled = [at for at, part in enumerate(parts) if part.shape[op.axis]] or [0]
    parts, sizes = tuple(parts[at] for at in filled), [shapes[at][op.axis] for at in filled]
    # Parts lie where they should up to the first open one. Each later part is written after it.
    count = next((at + 1 for at, size in enumerate(sizes) if is_length(size)), len(sizes))
    y = room.fitted(concat(parts[:count], op.axis), shapes[-1])
    for at, part in enumerate(parts[count:], count):
        start = sum(sizes[:at])
        if part.shape[op.axis] > 1:
            own = room.positions((shapes[-1][op.axis],), 0) - room.number(start)
            part = room.picked(part, op.axis, own)
        y = room.is_before(shapes[-1], op.axis, start).where(y, part)
    return y


def _append(room: Room, op: Append, shapes: _Shapes, past: Value, new: Value, at: Value) -> Value:
    ends = at + room.number(shapes[1][op.axis])
    return written(past, new, at, ends, room.capacity(shapes[-1])[op.axis])


def _pad(room: Room, op: ops.Pad, shapes: _Shapes, x: Value) -> Value:
    source, result = shapes
    plain = list(op.pads)
    for axis, (before, after) in enumerate(op.pads):
        if not has_length((source[axis], before, after)) or all(
            product_of(end).scale == 0 for end in (before, after)
        ):
            continue
        plain[axis] = 0, 0
        at, extent = room.positions((result[axis],), 0) - room.number(before), source[axis]
        x = room.picked(x, axis, _padded_from(room, op.mode, at, extent))
        if op.mode is PadMode.CONSTANT:
            is_inside = (-at <= 0).map(Function.MIN, at < room.number(extent))
            x = is_inside.reshape((at.size, *[1] * (x.rank - axis - 1))).where(x, op.value)
    return x.apply(replace(op, pads=tuple(plain))) if any(map(any, plain)) else x


def _padded_from(room: Room, mode: PadMode, at: Value, extent: int) -> Value:
    """The source of each coordinate, which may lie outside the live `extent`."""
    if mode in (PadMode.CONSTANT, PadMode.EDGE):
        return at.map(Function.MIN, room.number(extent) - 1)
    periods = {PadMode.WRAP: extent, PadMode.REFLECT: 2 * extent - 2}
    period = room.divisor(periods.get(mode, 2 * extent))
    phase = (at.map(Function.FMOD, period) + period).map(Function.FMOD, period)
    mirrored = period - phase - int(mode is PadMode.SYMMETRIC)
    return (phase < room.number(extent)).where(phase, mirrored)


def _gather(
    room: Room, op: ops.Gather | ops.GatherElements, shapes: _Shapes, x: Value, indices: Value
) -> Value:
    extent = shapes[0][op.axis]
    if is_length(extent):
        indices, length = indices.cast(np.int64), room.number(extent)
        indices = (indices < 0).where(indices + length, indices)
        is_inside = (indices < length).map(Function.MIN, indices.constant(0) <= indices)
        indices = is_inside.where(indices, x.shape[op.axis])
    return x.apply(op, room.masked(indices, shapes[1], range(indices.rank), 0))


def _matmul(room: Room, op: ops.MatMul, shapes: _Shapes, a: Value, b: Value) -> Value:
    """The dead rows of the result are masked too, which lets a backend leave them out."""
    if (a.producer or [None])[0] != ops.Softmax(a.rank - 1):
        a = room.masked(a, shapes[0], [a.rank - 1], op.zero_point)
    y = a.apply(op, room.masked(b, shapes[1], [b.rank - 2], 0))
    are_scores = is_length(shapes[2][-1])
    return y if are_scores else room.masked(y, shapes[2], [y.rank - 2], 0)


def _filter(room: Room, op: ops.Filter, shapes: _Shapes, x: Value, *weights: Value) -> Value:
    """Past its live length, a signal must read as padding. The result is masked like a product."""
    y = room.masked(x, shapes[0], [2], op.zero_point).apply(op, *weights)
    return room.fitted(room.is_before(y.shape, 2, shapes[-1][2]).where(y, 0), shapes[-1])


def _softmax(room: Room, op: ops.Softmax, shapes: _Shapes, x: Value) -> Value:
    return room.masked(x, shapes[0], [op.axis], -math.inf).apply(op)


def _reduce(room: Room, op: ops.Reduce, shapes: _Shapes, x: Value) -> Value:
    count = math.prod(shapes[0][axis] for axis in op.axes)
    if op.reduction is Reduction.MEAN and is_length(count):
        total = _reduce(room, replace(op, reduction=Reduction.SUM), shapes, x.widened())
        return (total / room.number(count).cast(total.dtype)).cast(x.dtype)
    lowest, highest = _ends(x.dtype)
    identities = {Reduction.PRODUCT: 1, Reduction.MAX: lowest, Reduction.MIN: highest}
    return room.masked(x, shapes[0], op.axes, identities.get(op.reduction, 0)).apply(op)


def _top_indices(room: Room, op: ops.TopIndices, shapes: _Shapes, x: Value) -> Value:
    """Of equal elements the earlier wins, so a dead one loses even to the worst."""
    lowest, highest = _ends(x.dtype)
    worst = lowest if op.largest else math.nan if x.dtype.kind == "f" else highest
    return room.masked(x, shapes[0], [op.axis], worst).apply(op)


def _ends(dtype: DType) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)


RULES: dict[type[ops.Op], Callable[..., Any]] = {
    **dict.fromkeys(FOLLOWED, _unchanged),
    Append: _append,
    Corner: lambda room, op, shapes: Value.of(room.builder, op.make(room.capacity(op.shape))),
    Count: lambda room, op, shapes: room.positions((op.extent,), 0),
    Formula: _formula,
    ops.Broadcast: lambda room, op, shapes, x: x.broadcast(room.capacity(op.shape)),
    ops.Concat: _concat,
    ops.Conv: _filter,
    ops.ConvTranspose: _filter,
    ops.Elementwise: _elementwise,
    ops.Gather: _gather,
    ops.GatherElements: _gather,
    ops.MatMul: _matmul,
    ops.Pad: _pad,
    ops.Reduce: _reduce,
    ops.Reshape: _reshape,
    ops.Slice: _slice,
    ops.Softmax: _softmax,
    ops.Split: _split,
    ops.TopIndices: _top_indices,
}
