"""The part of a network between a tensor and the values already known."""

import math
from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import numpy as np

from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array
from twinfer_harness.values import bounds
from twinfer_harness.values.estimate import Context, Estimate
from twinfer_harness.values.float32 import SMALL
from twinfer_harness.values.independence import effective_count


@dataclass(frozen=True)
class Piece:
    network: Network
    target: str
    nodes: tuple[Node, ...]
    """In a topological order. There are none if the target itself is known."""
    sources: frozenset[str]
    """The known tensors that the piece reads."""

    @classmethod
    def cut(cls, network: Network, target: str, known: Container[str]) -> "Piece":
        needed, pending = {target}, [target]
        while pending:
            name = pending.pop()
            if name not in known:
                fresh = set(network.producers[name].inputs) - needed
                needed |= fresh
                pending += fresh
        sources = frozenset(name for name in needed if name in known)
        computed = needed - sources
        nodes = tuple(node for node in network.nodes if not computed.isdisjoint(node.outputs))
        return cls(network, target, nodes, sources)

    @property
    def origins(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for node in self.nodes for name in node.origin))

    def evaluate(self, known: Mapping[str, Array], context: Context) -> Estimate:
        """What a device may store for the target, given the values of the sources."""
        live = {
            name: Estimate(known[name], verbatim=True, constant=name in self.network.constants)
            for name in self.sources
        }
        reads = Counter([self.target, *(name for node in self.nodes for name in node.inputs)])
        draws = math.inf
        for node in self.nodes:
            dtype = self.network.types[node.inputs[0]].dtype
            results = bounds.apply(node.op, [live[name] for name in node.inputs], dtype, context)
            for name, result in zip(node.outputs, results):
                if reads[name] and name not in self.sources:
                    live[name] = result
                    if context.retest:
                        draws = min(draws, _draws(result))
            for name in node.inputs:
                reads[name] -= 1
                if not reads[name]:
                    del live[name]
        return replace(live[self.target].as_result(context), draws=draws)


def _draws(x: Estimate) -> float:
    """Whatever is computed from `x` may inherit its errors, however many elements it has."""
    size = x.open_sum.magnitude if x.open_sum else x.bound
    excluded = np.isnan(x.error.variance if x.error else 0)
    inexact = np.broadcast_to((size > SMALL) & ~excluded, x.value.shape)
    return min(x.draws, effective_count(x.value[inexact]))
