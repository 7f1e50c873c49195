"""Reshaping, cutting, joining and padding."""

import math
from collections.abc import Iterable, Mapping, Sequence

from twinfer.errors import GraphError
from twinfer.graph import ops
from twinfer.graph.lengths import is_same
from twinfer.graph.ops.base import require
from twinfer.graph.ops.window import Pads
from twinfer.graph.types import DataLayout
from twinfer.importers.value import Value, normalize_axis


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """`x` in `shape`, where one extent may be −1. Beside a 0, only the other axes settle it."""
    known = math.prod(extent for extent in shape if extent not in (-1, 0))
    size = math.prod(filter(None, x.shape)) if 0 in shape else x.size
    if -1 in shape and (shape.count(-1) > 1 or known < 0 or (x.size and size % known)):
        raise GraphError(f"cannot reshape {list(x.shape)} to {list(shape)}")
    return x.reshape(size // known if extent == -1 else extent for extent in shape)


def flatten(x: Value, axis: int) -> Value:
    """A matrix whose columns are the axes from `axis` on."""
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeeze(x: Value, axes: Iterable[int] | None) -> Value:
    if axes is None:
        return x.reshape(extent for extent in x.shape if extent != 1)
    dropped = sorted({x.axis(axis) for axis in axes})
    require(all(x.shape[a] == 1 for a in dropped), f"cannot squeeze {dropped} of {list(x.shape)}")
    return x.reshape(extent for axis, extent in enumerate(x.shape) if axis not in dropped)


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    rank = x.rank + len(axes)
    added = {normalize_axis(axis, rank) for axis in axes}
    require(len(added) == len(axes), f"axes {list(axes)} repeat")
    extents = iter(x.shape)
    return x.reshape(1 if axis in added else next(extents) for axis in range(rank))


def cut(x: Value, slices: Mapping[int, slice]) -> Value:
    """Apply a Python slice to each of the given axes."""
    require(all(each.step != 0 for each in slices.values()), "a step is 0")
    runs = [_run(extent, slices.get(axis, slice(None))) for axis, extent in enumerate(x.shape)]
    starts, steps, sizes = (tuple(run[part] for run in runs) for part in range(3))
    if is_same(sizes, x.shape) and all(step == 1 for step in steps):
        return x
    return x.apply(ops.Slice(starts, steps, sizes))


def _run(extent: int, kept: slice) -> tuple[int, int, int]:
    """The start, step and size of `range(extent)[kept]`, which cannot take a length."""
    step = 1 if kept.step is None else kept.step
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def bound(index: int | None, default: int) -> int:
        if index is None:
            return default
        return max(min(index + extent if index < 0 else index, high), low)

    start = bound(kept.start, low if step > 0 else high)
    stop = bound(kept.stop, high if step > 0 else low)
    size = max(-((start - stop) // step), 0)
    return (start if size > 0 else 0), (step if size > 1 else 1), size


def part_of(x: Value, index: int, axis: int = 0) -> Value:
    """`x` at one position of an axis, which is dropped."""
    return squeeze(cut(x, {x.axis(axis): slice(index, index + 1)}), [axis])


def flip(x: Value, axis: int) -> Value:
    return cut(x, {axis: slice(None, None, -1)})


def concat(parts: Sequence[Value], axis: int) -> Value:
    first, *others = parts
    axis = first.axis(axis)
    return first.apply(ops.Concat(axis), *others) if others else first


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    return concat([unsqueeze(part, [axis]) for part in parts], axis)


def split(x: Value, axis: int, sizes: Iterable[int]) -> list[Value]:
    return x.apply_many(ops.Split(x.axis(axis), tuple(sizes)))


def split_evenly(x: Value, axis: int, count: int) -> list[Value]:
    return split(x, axis, [x.shape[x.axis(axis)] // count] * count)


def pad(
    x: Value, pads: Pads, mode: ops.PadMode = ops.PadMode.CONSTANT, fill: Value | None = None
) -> Value:
    """Pad `x`, or crop it where pads are negative. A mode repeats only what the crop leaves."""
    require(len(pads) == x.rank, f"{len(pads)} pairs of pads do not fit {list(x.shape)}")
    require(all(n + sum(p) >= 0 for n, p in zip(x.shape, pads)), "pads crop too much")
    added = tuple((max(before, 0), max(after, 0)) for before, after in pads)
    crops = {axis: slice(max(-a, 0), min(b, 0) or None) for axis, (a, b) in enumerate(pads)}
    if not any(map(any, added)):
        return cut(x, crops)
    if mode is not ops.PadMode.CONSTANT:
        return cut(x, crops).apply(ops.Pad(added, mode))
    if fill is None or fill.is_constant:
        value = 0 if fill is None else fill.cast(x.dtype).scalar("a fill")
        return cut(x.apply(ops.Pad(added, value=value)), crops)
    for axis, ends in enumerate(added):
        before, after = (
            [fill.reshape(()).broadcast((*x.shape[:axis], n, *x.shape[axis + 1 :]))] if n else []
            for n in ends
        )
        x = concat([*before, x, *after], axis)
    return cut(x, crops)


def tile(x: Value, repeats: Sequence[int]) -> Value:
    require(len(repeats) == x.rank, f"repeats {list(repeats)} do not fit {list(x.shape)}")
    require(min(repeats, default=0) >= 0, f"repeats {list(repeats)} are negative")
    shape = tuple(extent * count for extent, count in zip(x.shape, repeats))
    if 0 in shape:
        return x.constant(0).broadcast(shape)
    return pad(x, tuple((0, new - old) for new, old in zip(shape, x.shape)), ops.PadMode.WRAP)


def checked_block(x: Value, block: int) -> int:
    """The side of the cells that move between the channels and the rows and columns of `x`."""
    require(x.rank == 4 and block > 0, f"block {block} does not fit {list(x.shape)}")
    return block


def space_to_depth(x: Value, block: int, layout: DataLayout) -> Value:
    """Move cells into channels, which then read as [block rows, block columns, channels]."""
    batch, channels, (height, width) = layout.unpack(x.shape)
    rows, columns = height // block, width // block
    cells = x.reshape(layout.pack(batch, channels, (rows, block, columns, block)))
    perm = (0, 3, 5, 1, 2, 4) if layout is DataLayout.NCHW else (0, 1, 3, 2, 4, 5)
    return cells.transpose(perm).reshape(layout.pack(batch, channels * block**2, (rows, columns)))
