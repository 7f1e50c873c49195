"""The tensors that a dump should also hold."""

from collections.abc import Container

from twinfer.graph import ops
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.roundings import rounding_nodes

_SUMS_IN_A_ROW = 2
"""So many convolutions or matrix products leave a bound far below the signal."""


def cuts_of(piece: Piece, named: Container[str], has_fault: bool) -> list[str]:
    """The tensors that would cut a piece into shallow ones, or else all that lie inside it.

    Dumping a tensor can undo a fusion, and a fault with it. So a fault gets only those around sums.
    """
    inside = [
        name
        for node in piece.nodes
        for name in node.outputs
        if name in named and name != piece.target
    ]
    if rounding_nodes(piece):
        return inside
    depths: dict[str, int] = {}
    cuts = set()
    for node in piece.nodes:
        is_sum = isinstance(node.op, ops.Filter | ops.MatMul)
        for name in node.inputs:
            if is_sum and name in named and depths.get(name, 0) >= _SUMS_IN_A_ROW:
                cuts.add(name)
                depths[name] = 0
        depth = int(is_sum) + max(depths.get(name, 0) for name in node.inputs)
        depths.update(dict.fromkeys(node.outputs, depth))
    if has_fault and not cuts:
        sums = (node for node in piece.nodes if isinstance(node.op, ops.Filter | ops.MatMul))
        cuts = {name for node in sums for name in (*node.inputs, *node.outputs)}
    return [name for name in inside if name in cuts or not (cuts or has_fault)]
