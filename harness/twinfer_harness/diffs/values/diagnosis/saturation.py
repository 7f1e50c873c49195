"""AVX2 adds pairs of uint8 × int8 products in 16 bits, and holds a pair that is too large."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from twinfer.compiler.passes.integer_sums import stored_bytes, whole_weights
from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import evaluate
from twinfer.numpy_backend.operators.windows import channels_last, in_layout, taps
from twinfer_harness.diffs.values.diagnosis.failure import Failure
from twinfer_harness.diffs.values.float32 import finite_part

_UNEXPLAINED = 1 / 3
"""The share of the error that may remain, since later roundings tip differently."""


def saturated_pairs(failure: Failure) -> str:
    piece = failure.piece
    losses = {node: loss for node in piece.nodes if (loss := _loss_of(piece.network, node))}
    if not losses:
        return ""

    def saturating(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        results = evaluate(node.op, operands)
        return [results[0] - losses[node](*operands[:2])] if node in losses else results

    before, after = (
        np.linalg.norm(finite_part(np.subtract(failure.got, value, dtype=np.float64)))
        for value in (failure.estimate.value, piece.run(failure.known, saturating))
    )
    if after >= _UNEXPLAINED * before:
        return ""
    return "saturation: pairs of uint8 × int8 products are held at 16 bits; 7-bit weights avoid it"


def _loss_of(network: Network, node: Node) -> Callable[[Array, Array], Array] | None:
    """What saturation takes from the node's result, given its factors, if it can take any."""
    op = node.op
    if not (isinstance(op, ops.MatMul) or (isinstance(op, ops.Conv) and op.groups == 1)):
        return None
    x, w = node.inputs[:2]
    if [network.types[name].dtype for name in (x, w)] == [np.uint8, np.int8]:
        return partial(_lost, op)
    # A runtime multiplies the bytes of a QDQ model, and first makes the left ones unsigned.
    source, weights = stored_bytes(network, x), network.constants.get(w)
    if source is None or weights is None or not (found := whole_weights(op, weights)):
        return None
    (stored, scale, zero_point), (whole, steps) = source, found
    zero_point -= np.iinfo(network.types[stored].dtype).min
    gains = (steps * scale).astype(np.float32)
    op = replace(op, zero_point=zero_point)
    return lambda x, _: _lost(op, np.rint(x / scale) + zero_point, whole).astype(x.dtype) * gains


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
