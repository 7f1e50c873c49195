"""Packs constant integer weights into as few bits as they need."""

import numpy as np

from twinfer.graph import ops
from twinfer.importers.value import Value


def packed_weights(x: Value, scales: Value, zeros: Value | None, block: int) -> Value:
    """(x − zeros) × scales, for a matrix of up to 8 bits that has `block` rows to a scale."""
    steps = x.array("weights").astype(np.int16)
    offsets = zeros.array("zero points").astype(np.int16) if zeros else np.zeros((), np.int16)
    low, high = min(steps.min(), offsets.min()), max(steps.max(), offsets.max())
    lift = 0 if low >= 0 else 8 if low >= -8 and high < 8 else 128
    op = ops.Dequantize(4 if high + lift < 16 and lift < 128 else 8, block, len(steps))
    codes = np.pad(steps + lift, ((0, -len(steps) % op.codes_per_byte), (0, 0)))
    if op.bits == 4:
        codes = codes[::2] | codes[1::2] << 4
    operands = [scales]
    if (offsets + lift != 2 ** (op.bits - 1)).any():
        operands.append(x.constant(offsets + lift, np.uint8).broadcast(scales.shape))
    return x.constant(codes, np.uint8).apply(op, *operands)
