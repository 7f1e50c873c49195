"""Weights that are kept as a few bits each."""

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array


def unpacked(op: ops.Dequantize, codes: Array) -> Array:
    """One code for each element of the result."""
    rows = np.arange(op.depth)
    shifts = (rows % op.codes_per_byte * op.bits).astype(np.uint8)
    return np.asarray(codes[rows // op.codes_per_byte] >> shifts[:, None] & (2**op.bits - 1))


def dequantize(
    op: ops.Dequantize, codes: Array, scales: Array, zeros: Array | None = None
) -> Array:
    blocks = np.arange(op.depth) // op.block
    weights = unpacked(op, codes).astype(np.float64)
    weights -= 2 ** (op.bits - 1) if zeros is None else zeros[blocks]
    weights *= scales[blocks]
    return weights
