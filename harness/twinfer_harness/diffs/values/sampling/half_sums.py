"""Products whose running sums are rounded to half precision, after each block of terms."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators.windows import channels_last, in_layout, taps
from twinfer_harness.results.arithmetic import HALF, SINGLE

_DROPPED = SINGLE.bits - HALF.bits


class Order(NamedTuple):
    block: int
    """How many terms are added between two roundings."""
    by_tap: bool
    """A convolution takes all channels of one tap in a row, and not all taps of one channel."""


def is_dense(op: ops.Op, operands: Sequence[Array]) -> bool:
    is_ungrouped = isinstance(op, ops.Conv) and op.groups == 1
    return (is_ungrouped or isinstance(op, ops.MatMul)) and all(x.size for x in operands)


def summed_in_half(op: ops.Op, operands: Sequence[Array], order: Order, stretch: float) -> Array:
    """The result of a product that `is_dense`. A `stretch` other than 1 rounds elsewhere."""
    x, weights = (stretch * operands[0]).astype(np.float32), operands[1].astype(np.float32)
    if not isinstance(op, ops.Conv):
        return _total(x, weights, order.block) / stretch
    windows = [under for _, under in taps(op.window, channels_last(x, op.layout))]
    x, weights = np.stack(windows, -1), weights.reshape(*weights.shape[:2], -1)
    if order.by_tap:
        x, weights = x.swapaxes(-1, -2), weights.swapaxes(-1, -2)
    y = _total(x.reshape(*x.shape[:-2], -1), weights.reshape(len(weights), -1).T, order.block)
    return in_layout(y / stretch + sum(operands[2:]), op.layout)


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
