"""Runs a piece with the very roundings of an arithmetic, whose errors a real run then shares."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import exact
from twinfer.numpy_backend.operators.elementwise import with_stored_parameters
from twinfer_harness.diffs.values.float32 import peak
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.sampling.ensemble import scaling_reader, store_format
from twinfer_harness.diffs.values.sampling.machines import nearest
from twinfer_harness.results.arithmetic import FORMATS, HALF, Arithmetic, Format


def replica(
    piece: Piece,
    known: Mapping[str, Array],
    arithmetic: Arithmetic,
    factor: Callable[[Array, Format], Array] = nearest,
    folds: bool = False,
) -> Array:
    """The target, if `factor` rounds the factors. With `folds`, weights are scaled before that."""
    network = piece.network

    def compute(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        read = [
            nearest(x, format_) if (format_ := store_format(network, name, arithmetic)) else x
            for name, x in zip(node.inputs, operands)
        ]
        if isinstance(node.op, ops.Filter | ops.MatMul) and read[0].dtype.kind == "f":
            gain = _folded_gain(network, node) if folds else np.ones(())
            read[0] = factor(read[0], arithmetic.factors)
            read[1] = factor(operands[1] * gain, arithmetic.factors) / gain
        return _exact(network, node, read)

    return piece.run(known, compute)


def half_overflow(piece: Piece, known: Mapping[str, Array], got: Array) -> str:
    """Where exact values first leave the range of half precision, if `got` looks as if they had."""
    if got.dtype.kind != "f" or (np.isfinite(got) & (np.abs(got) != 65504)).all():
        return ""
    found: list[str] = []
    too_large: set[str] = set()

    def compute(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        (y,) = _exact(piece.network, node, operands)
        is_first = too_large.isdisjoint(node.inputs)
        sources = [(name, x) for name, x in zip(node.inputs, operands) if name in piece.sources]
        for name, x in [(node.output, y), *sources]:
            if piece.network.types[name].dtype in FORMATS and peak(x) >= HALF.overflow:
                too_large.add(node.output)
                if is_first:
                    found.append(f"{name!r} reaches {peak(x):.6g} at {node}, beyond 65,504")
                break
        return [y]

    piece.run(known, compute)
    if not found:
        return ""
    more = f", and so do {len(found) - 1} later tensors" if found[1:] else ""
    return f"overflow, if it ran in half precision: {found[0]}{more}"


def _exact(network: Network, node: Node, operands: Sequence[Array]) -> Sequence[Array]:
    return exact(with_stored_parameters(node.op, network.types[node.inputs[0]].dtype), operands)


def _folded_gain(network: Network, node: Node) -> Array:
    """What a batch norm after the node multiplies its weights by."""
    reader = scaling_reader(network, node)
    if reader is None or not isinstance(reader.op, ops.BatchNorm):
        return np.ones(())
    gamma, _, _, variance = (network.constants[x].astype(np.float64) for x in reader.inputs[1:])
    gain, weights = gamma / np.sqrt(variance + reader.op.epsilon), network.types[node.inputs[1]]
    if gain.size != weights.shape[0]:
        return np.ones(())
    return np.where(gain == 0, 1, gain).reshape(-1, *(1,) * (weights.rank - 1))
