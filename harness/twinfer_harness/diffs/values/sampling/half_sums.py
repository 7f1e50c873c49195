"""Products and reductions whose sums are rounded to half precision, after each block of terms."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Node
from twinfer.graph.ops import Reduction
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators.windows import channels_last, in_layout, taps
from twinfer_harness.results.arithmetic import HALF, SINGLE

_BLOCKS = (1, 2, 4, 8, 16)
_DROPPED = SINGLE.bits - HALF.bits


class Order(NamedTuple):
    block: int
    """How many terms are added between two roundings."""
    by_tap: bool
    """A convolution takes all channels of one tap in a row, and not all taps of one channel."""


def orders(nodes: Iterable[Node]) -> list[Order]:
    has_taps = any(isinstance(x.op, ops.Conv) and max(x.op.window.kernel) > 1 for x in nodes)
    ways = [False, True] if has_taps else [False]
    return [Order(block, by_tap) for block in _BLOCKS for by_tap in ways]


def is_long_sum(op: ops.Op, operands: Sequence[Array]) -> bool:
    if not all(x.size and x.dtype.kind == "f" for x in operands):
        return False
    if isinstance(op, ops.Reduce):
        return op.reduction in (Reduction.SUM, Reduction.MEAN)
    return isinstance(op, ops.MatMul) or (isinstance(op, ops.Conv) and op.groups == 1)


def summed_in_half(op: ops.Op, operands: Sequence[Array], order: Order, stretch: float) -> Array:
    """The result of an operator that `is_long_sum`. A `stretch` other than 1 rounds elsewhere."""
    x = (stretch * operands[0]).astype(np.float32)
    if isinstance(op, ops.Reduce):
        return _reduced(op, x, order.block) / stretch
    weights = operands[1].astype(np.float32)
    if not isinstance(op, ops.Conv):
        return _total(x, weights, order.block) / stretch
    windows = [under for _, under in taps(op.window, channels_last(x, op.layout))]
    x, weights = np.stack(windows, -1), weights.reshape(*weights.shape[:2], -1)
    if order.by_tap:
        x, weights = x.swapaxes(-1, -2), weights.swapaxes(-1, -2)
    y = _total(x.reshape(*x.shape[:-2], -1), weights.reshape(len(weights), -1).T, order.block)
    return in_layout(y / stretch + sum(operands[2:]), op.layout)


def _reduced(op: ops.Reduce, x: Array, block: int) -> Array:
    shape = [1 if axis in op.axes else extent for axis, extent in enumerate(x.shape)]
    rows = np.moveaxis(x, op.axes, range(-len(op.axes), 0)).reshape(math.prod(shape), -1)
    count = rows.shape[1]
    total = _total(rows, np.ones((count, 1), np.float32), block).reshape(shape)
    return total / count if op.reduction is Reduction.MEAN else total


def _total(x: Array, weights: Array, block: int) -> Array:
    """To be quick it rounds in place, and to half's precision but not its range."""
    total = x[..., :0] @ weights[..., :0, :]
    bits = total.view(np.uint32)
    for start in range(0, x.shape[-1], block):
        left, right = x[..., start : start + block], weights[..., start : start + block, :]
        total += left * right if block == 1 else left @ right
        bits += 2 ** (_DROPPED - 1)
        bits &= 2**32 - 2**_DROPPED
    return np.asarray(total, np.float64)
