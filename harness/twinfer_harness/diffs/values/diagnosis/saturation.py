"""AVX2 adds pairs of uint8 × int8 products in 16 bits, and holds a pair that is too large."""

from collections.abc import Sequence

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Node
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import evaluate
from twinfer.numpy_backend.operators.windows import channels_last, in_layout, taps
from twinfer_harness.diffs.values.diagnosis.failure import Failure
from twinfer_harness.diffs.values.float32 import finite_part

_UNEXPLAINED = 1 / 3
"""The share of the error that may remain, since later roundings tip differently."""


def saturated_pairs(failure: Failure) -> str:
    piece, types = failure.piece, failure.piece.network.types
    prone = {
        node
        for node in piece.nodes
        if isinstance(node.op, ops.MatMul)
        or (isinstance(node.op, ops.Conv) and node.op.groups == 1)
        if [types[name].dtype for name in node.inputs[:2]] == [np.uint8, np.int8]
    }
    if not prone:
        return ""

    def saturating(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        results = evaluate(node.op, operands)
        return [results[0] - _lost(node.op, *operands[:2])] if node in prone else results

    before, after = (
        np.linalg.norm(finite_part(np.subtract(failure.got, value, dtype=np.float64)))
        for value in (failure.estimate.value, piece.run(failure.known, saturating))
    )
    if after >= _UNEXPLAINED * before:
        return ""
    return "saturation: pairs of uint8 × int8 products are held at 16 bits; 7-bit weights avoid it"


def _lost(op: ops.Op, x: Array, weights: Array) -> Array:
    if not isinstance(op, ops.Conv):
        return _lost_in_product(x, weights)
    under = [values for _, values in taps(op.window, channels_last(x, op.layout), op.zero_point)]
    columns = np.moveaxis(weights, 1, -1).reshape(len(weights), -1).T
    return in_layout(_lost_in_product(np.concatenate(under, -1), columns), op.layout)


def _lost_in_product(a: Array, b: Array) -> Array:
    """What saturation takes from each sum of the matrix product."""
    a, b, limits = a.astype(np.float32), b.astype(np.float32), np.iinfo(np.int16)
    lost = np.zeros((), np.int32)
    for k in range(0, a.shape[-1], 2):
        pair = a[..., k : k + 2] @ b[..., k : k + 2, :]
        lost = lost + (pair - pair.clip(limits.min, limits.max)).astype(np.int32)
    return lost
