"""Finds which way a runtime has tipped the near ties among a model's constants.

T5 takes its buckets of positions from logarithms that are whole numbers but for rounding. Samples
that tip those at random would be wide enough to hide half precision, or a fault of that size.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array
from twinfer_harness.diffs.values.bounds.movement import Rearrangement
from twinfer_harness.diffs.values.float32 import TINY, finite_part
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.sampling.decisions import decides
from twinfer_harness.diffs.values.sampling.ensemble import Sampler
from twinfer_harness.diffs.values.sampling.replicas import exact_results, exact_target
from twinfer_harness.diffs.values.sampling.verdict import MOST_BATCHES, can_sample
from twinfer_harness.results.arithmetic import Arithmetic

_MOST_TIES = 16
"""Each costs a run. More are left to the samples."""


@np.errstate(all="ignore")
def settled_ties(
    network: Network,
    inputs: Mapping[str, Array],
    dumped: Mapping[str, Array],
    arithmetic: Arithmetic,
) -> dict[str, Array]:
    """The result of each such decision that is not dumped, as it best explains what is."""
    known, settled = {**dumped, **network.constants, **inputs}, {}
    for node in _decisions_on_constants(network, dumped):
        name, piece = node.output, Piece.cut(network, node.output, known)
        if not (can_sample(piece) and (ties := _ties(piece, known, arithmetic))):
            continue
        best = exact_target(piece, known).astype(network.types[name].dtype)
        least = _distance(network, known | {name: best}, dumped)
        for where, value in ties:
            tipped = np.where(where, value, best).astype(best.dtype)
            if (distance := _distance(network, known | {name: tipped}, dumped)) < least:
                best, least = tipped, distance
        known[name] = settled[name] = best
    return settled


def _decisions_on_constants(network: Network, dumped: Mapping[str, Array]) -> Iterator[Node]:
    """Those that no sum leads to, so that a runtime decides equal elements alike."""
    fixed = set(network.constants)
    for node in network.nodes:
        is_pointwise = isinstance(node.op, ops.Elementwise | ops.Cast | Rearrangement)
        if is_pointwise and fixed.issuperset(node.inputs) and node.output not in dumped:
            fixed.add(node.output)
            if decides(network, node):
                yield node


def _ties(
    piece: Piece, known: Mapping[str, Array], arithmetic: Arithmetic
) -> list[tuple[Array, Array]]:
    """Each set of elements with equal operands that a machine decides otherwise, and its result."""
    network, sampler = piece.network, Sampler(known, arithmetic)
    names = piece.nodes[-1].inputs
    exact = [exact_target(Piece.cut(network, name, known), known) for name in names]
    operands = np.stack(np.broadcast_arrays(*exact), -1)
    rows = []
    for batch in range(MOST_BATCHES):
        drawn = sampler.draw(piece, batch)
        for y in drawn.samples:
            is_tipped = finite_part(np.subtract(y, drawn.exact, dtype=np.float64)) != 0
            rows.append(np.column_stack([operands[is_tipped], y[is_tipped]]))
    ties = np.unique(np.concatenate(rows), axis=0)
    if len(ties) > _MOST_TIES:
        return []
    return [((operands == tie[:-1]).all(-1), tie[-1]) for tie in ties]


def _distance(network: Network, known: Mapping[str, Array], dumped: Mapping[str, Array]) -> float:
    """The sum of the dumped tensors' squared relative errors, each from the nearest known ones."""
    shares = []

    def compute(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        results = dict(zip(node.outputs, exact_results(network, node, operands)))
        for name in dumped.keys() & results.keys():
            got = dumped[name].astype(np.float64)
            error, signal = (finite_part(np.asarray(x)) for x in (got - results[name], got))
            shares.append(np.square(error).sum() / (np.square(signal).sum() + TINY))
        return [known.get(name, y) for name, y in results.items()]

    sources = frozenset([*network.inputs, *network.constants])
    Piece(network, network.nodes[-1].outputs[0], tuple(network.nodes), sources).run(known, compute)
    return math.fsum(shares)
