"""Matrix products, reductions and the padding of windows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Reduction
from twinfer.graph.types import Shape
from twinfer.importers.recipes.movement import flip, pad, squeeze, unsqueeze
from twinfer.importers.value import Value


def matmul(a: Value, b: Value, zero_point: int = 0, byte_block: int = 0) -> Value:
    """As `numpy.matmul`, where either operand may be a vector. `zero_point` is that of `a`."""
    if a.rank == 1:
        return squeeze(
            matmul(unsqueeze(a, [0]), b, zero_point, byte_block), [-1 if b.rank == 1 else -2]
        )
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, [1]), zero_point, byte_block), [-1])
    return a.apply(ops.MatMul(zero_point, byte_block), b)


def reduce(x: Value, axes: Iterable[int], reduction: Reduction) -> Value:
    """Reduce `x` over `axes`, which stay with extent 1."""
    axes = tuple(sorted({x.axis(axis) for axis in axes}))
    if not axes:
        return x
    if x.dtype.kind == "b":
        return x.cast(np.uint8).apply(ops.Reduce(reduction, axes)).cast(bool)
    return x.apply(ops.Reduce(reduction, axes))


def mean(x: Value, axes: Sequence[int]) -> Value:
    """The mean over `axes`, which stay. Integers are summed in 64 bits, and truncate."""
    if x.dtype.kind not in "iu":
        return reduce(x, axes, Reduction.MEAN)
    count = math.prod(x.shape[axis] for axis in set(map(x.axis, axes)))
    return (reduce(x.cast(f"{x.dtype.kind}8"), axes, Reduction.SUM) / max(count, 1)).cast(x.dtype)


def running_sum(x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    along = x.axis(axis.integer("an axis"))
    x = flip(x, along) if reverse else x
    if exclusive and x.size:
        x = pad(x, tuple((1, -1) if other == along else (0, 0) for other in range(x.rank)))
    y = x.apply(ops.CumSum(along))
    return flip(y, along) if reverse else y


def halves(total: int, *, extra_first: bool = False) -> tuple[int, int]:
    """Padding for both ends of an axis. An odd element goes last, unless `extra_first`."""
    half = total // 2
    return (total - half, half) if extra_first else (half, total - half)


def padded_same(window: ops.Window, extents: Shape, *, extra_first: bool = False) -> ops.Window:
    """`window` with the least padding that gives ⌈extent / stride⌉ outputs."""
    totals = (
        max((math.ceil(extent / stride) - 1) * stride + span - extent, 0)
        for extent, stride, span in zip(extents, window.strides, window.spans)
    )
    return replace(window, pads=tuple(halves(n, extra_first=extra_first) for n in totals))
