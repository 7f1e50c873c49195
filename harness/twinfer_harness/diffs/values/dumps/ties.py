"""Finds which way a runtime has tipped the near ties among a model's constants.

T5 takes its buckets of positions from logarithms that are whole numbers but for rounding. Samples
that tip those at random would be wide enough to hide half precision, or a fault of that size.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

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
"""Each costs a few runs. More are left to the samples."""
_ELEMENTS_FOR_A_TIE = 16
"""In a smaller dump, one tie could pass for another."""


class _Tie(NamedTuple):
    """Elements of a decision's result that have equal operands, and another value for them."""

    tensor: str
    where: Array
    value: Array

    def tipped(self, now: Mapping[str, Array], exact: Mapping[str, Array]) -> dict[str, Array]:
        """The decisions with this one tipped, or back as it is exactly."""
        y = now[self.tensor]
        other = exact[self.tensor] if (y[self.where] == self.value).all() else self.value
        return {**now, self.tensor: np.where(self.where, other, y).astype(y.dtype)}


@np.errstate(all="ignore")
def settled_ties(
    network: Network,
    inputs: Mapping[str, Array],
    dumped: Mapping[str, Array],
    arithmetic: Arithmetic,
) -> dict[str, Array]:
    """The result of each such decision that is not dumped, as it best explains what is."""
    known = {**dumped, **network.constants, **inputs}
    decisions = _decisions_on_constants(network, dumped)
    pieces = {node.output: Piece.cut(network, node.output, known) for node in decisions}
    found = (_ties(piece, known, arithmetic) for piece in filter(can_sample, pieces.values()))
    most = min(_MOST_TIES, sum(x.size for x in dumped.values()) // _ELEMENTS_FOR_A_TIE)
    ties = list(itertools.islice(itertools.chain.from_iterable(found), most + 1))
    if not 0 < len(ties) <= most:
        return {}
    exact = {
        name: exact_target(pieces[name], known).astype(network.types[name].dtype)
        for name in {tie.tensor for tie in ties}
    }
    best, before = exact, None
    least = _distance(network, known | best, dumped)
    # A tie that changes little shows only once those that change more are right.
    while best is not before:
        before = best
        for tie in ties:
            rival = tie.tipped(best, exact)
            if (distance := _distance(network, known | rival, dumped)) < least:
                best, least = rival, distance
    return best


def _decisions_on_constants(network: Network, dumped: Mapping[str, Array]) -> Iterator[Node]:
    """Those that no sum or other decision leads to, so that equal operands are decided alike."""
    fixed = set(network.constants)
    for node in network.nodes:
        is_pointwise = isinstance(node.op, ops.Elementwise | ops.Cast | Rearrangement)
        if is_pointwise and fixed.issuperset(node.inputs) and node.output not in dumped:
            if decides(network, node):
                yield node
            else:
                fixed.add(node.output)


def _ties(piece: Piece, known: Mapping[str, Array], arithmetic: Arithmetic) -> Iterator[_Tie]:
    """Those that any machine tips."""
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
    for row in np.unique(np.concatenate(rows), axis=0):
        yield _Tie(piece.target, (operands == row[:-1]).all(-1), row[-1])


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
