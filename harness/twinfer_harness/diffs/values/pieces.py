"""The part of a network between a tensor and the values already known."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array, DType
from twinfer_harness.batches import slices_of
from twinfer_harness.diffs.values import bounds
from twinfer_harness.diffs.values.addends import Addends
from twinfer_harness.diffs.values.approximation import (
    approximated,
    rewritten,
    without_infinities,
)
from twinfer_harness.diffs.values.bounds import winograd
from twinfer_harness.diffs.values.bounds.movement import only_moves
from twinfer_harness.diffs.values.byte_factors import byte_block, in_bytes
from twinfer_harness.diffs.values.estimate import Context, Estimate, stacked
from twinfer_harness.diffs.values.evidence import blindness
from twinfer_harness.diffs.values.float32 import SMALL
from twinfer_harness.diffs.values.half import before_store, half_result, narrow_store
from twinfer_harness.diffs.values.independence import effective_count
from twinfer_harness.results.arithmetic import FORMATS, HALF, NATIVE, SINGLE, Arithmetic, coarsest
from twinfer_harness.results.judgement import HALF_STORAGE, HALF_WEIGHTS


@dataclass(frozen=True)
class Piece:
    network: Network
    target: str
    nodes: tuple[Node, ...]
    """In a topological order. There are none if the target itself is known."""
    sources: frozenset[str]
    """The known tensors that the piece reads."""
    arithmetic: Arithmetic = NATIVE
    """What the device may do. The fields below say what one of its steps has done."""
    stored_as: DType | None = None
    """The 16-bit type of a target that is float32 in the model."""
    carried: str = ""
    """A source that is known only as it was stored, while the step may have kept all its bits."""
    half_weights: Mapping[str, Estimate] = field(default_factory=dict)
    """By the name of its result, the weights that a sum of products has in place of its own."""
    winograd: Mapping[str, int] = field(default_factory=dict)
    """By the name of its result, the m of a convolution that is Winograd's F(m×m, 3×3)."""
    clamps: bool = False
    """The device stores the largest float in place of an infinity, as LiteRT's kernels may."""

    @classmethod
    def cut(
        cls, network: Network, target: str, known: Container[str], arithmetic: Arithmetic = NATIVE
    ) -> "Piece":
        needed, pending = {target}, [target]
        while pending:
            name = pending.pop()
            if name not in known:
                fresh = set(network.producers[name].inputs) - needed
                needed |= fresh
                pending += fresh
        sources = frozenset(name for name in needed if name in known)
        ordered = sorted(needed - sources, key=lambda name: (network.positions[name], name))
        nodes = tuple(_maker(network, name) for name in ordered)
        return cls(network, target, nodes, sources, arithmetic)

    def shortened(self, known: Iterable[str]) -> "Piece":
        """This piece, with the values of more tensors known."""
        shorter = Piece.cut(self.network, self.target, self.sources.union(known))
        return replace(self, nodes=shorter.nodes, sources=shorter.sources)

    def with_byte_factors(self) -> "Piece | None":
        """This piece with its left factors rounded to bytes, if the model allows that of any."""
        if not any(byte_block(node.op) for node in self.nodes):
            return None
        return replace(self, arithmetic=replace(self.arithmetic, byte_factors=True))

    @property
    def origins(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for node in self.nodes for name in node.origin))

    @property
    def coarsest(self) -> Arithmetic:
        """The arithmetic, with room for what the step has done."""
        allowed = self.arithmetic
        stores = SINGLE if self.stored_as is None else FORMATS[self.stored_as]
        return replace(
            allowed,
            factors=coarsest(allowed.factors, HALF if self.half_weights else SINGLE),
            stores=coarsest(allowed.stores, stores),
            winograd=max([allowed.winograd, *self.winograd.values()]),
        )

    @property
    def declarations(self) -> tuple[str, ...]:
        declared = {
            HALF_STORAGE: self.stored_as is not None,
            HALF_WEIGHTS: any(node.outputs[0] in self.half_weights for node in self.nodes),
            "infinities clamped": self.clamps,
            "factors in bytes": self.arithmetic.byte_factors,
        }
        for node in self.nodes:
            if size := self.winograd.get(node.outputs[0]):
                declared[winograd.name(size)] = True
        return tuple(name for name, holds in declared.items() if holds)

    def evaluate(self, known: Mapping[str, Array], context: Context) -> Estimate:
        """What a device may store for the target, given the values of the sources."""
        return self._in_slices(known, context) or self._as_a_whole(known, context)

    def _in_slices(self, known: Mapping[str, Array], context: Context) -> Estimate | None:
        """The same for a large batch, unless the answer depends on all its entries together.

        That is so for a retest, for another runtime's rewrites, and for the share of NaN.
        """
        if context.retest or self.arithmetic.approximates:
            return None
        slices = slices_of(self.network, self.nodes)
        halved = (node.inputs[1] for node in self.nodes if node.outputs[0] in self.half_weights)
        if slices is None or not slices.batched.isdisjoint(halved):
            return None
        parts = slices.map(
            lambda nodes, values: replace(self, nodes=nodes)._as_a_whole(values, context),
            {name: known[name] for name in self.sources},
        )
        return None if any(part.cases or part.blindness for part in parts) else stacked(parts)

    def _as_a_whole(self, known: Mapping[str, Array], context: Context) -> Estimate:
        live = {
            name: Estimate(known[name], verbatim=True, constant=name in self.network.constants)
            for name in self.sources
        }
        if self.carried in live and self.stored_as is not None:
            live[self.carried] = before_store(known[self.carried], self.stored_as)
        reads = Counter([self.target, *(name for node in self.nodes for name in node.inputs)])
        inside = reads.keys() - self.sources - {self.target}
        draws, addends, blind = math.inf, Addends(), ""
        computing = [node for node in self.nodes if not only_moves(node.op, self._dtype(node))]
        for node in self.nodes:
            operands = [live[name] for name in node.inputs]
            if node.outputs[0] in self.half_weights:
                operands[1] = self.half_weights[node.output]
            if self.arithmetic.byte_factors and (block := byte_block(node.op)):
                operands[0] = in_bytes(operands[0], block, context)
            results = bounds.apply(node.op, operands, self._dtype(node), context)
            values = [x.value for x in operands]
            blind = blind or blindness(self.network, node, values, results[0].value)
            if size := self.winograd.get(node.outputs[0]):
                results = [winograd.reordered(results[0], node.op, size, context, *operands[:2])]
            if self.arithmetic.approximates:
                results = [
                    approximated(node.op, y, context, node in computing[-1:]) for y in results
                ]
                results[0] = rewritten(self.network, node, inside, operands, results[0])
            if self.clamps and self._dtype(node) == np.float32:
                results = [without_infinities(node.op, y, context) for y in results]
            if self._rounds_to_half(node):
                results = [half_result(results[0], context, is_last=node is computing[-1])]
            if context.retest and addends.recur(node.op, operands):
                results = [results[0].without_variance(np.ones((), bool))]
            for name, result in zip(node.outputs, results):
                if reads[name] and name not in self.sources:
                    live[name] = result
                    if context.retest:
                        draws = min(draws, _draws(result))
            for name in node.inputs:
                reads[name] -= 1
                if not reads[name]:
                    del live[name]
        result = replace(live[self.target].as_result(context), draws=draws)
        if self.stored_as is not None:
            result = narrow_store(result, self.stored_as, context)
        return replace(result, blindness=blind)

    def run(
        self,
        known: Mapping[str, Array],
        compute: Callable[[Node, Sequence[Array]], Sequence[Array]],
    ) -> Array:
        """The target, with no bound, if `compute` gives the results of each node."""
        values = {name: known[name] for name in self.sources}
        reads = Counter(name for node in self.nodes for name in node.inputs)
        for node in self.nodes:
            values.update(zip(node.outputs, compute(node, [values[name] for name in node.inputs])))
            for name in node.inputs:
                reads[name] -= 1
                if not reads[name]:
                    del values[name]
        return values[self.target]

    def _dtype(self, node: Node) -> DType:
        return self.network.types[node.inputs[0]].dtype

    def _rounds_to_half(self, node: Node) -> bool:
        dtype, result = self._dtype(node), self.network.types[node.outputs[0]].dtype
        return bool(dtype == result == np.float16) and not only_moves(node.op, dtype)


def _maker(network: Network, name: str) -> Node:
    """A node that makes only `name`. A split, with perhaps thousands of parts, becomes a slice."""
    node = network.producers[name]
    if not isinstance(node.op, ops.Split):
        return node
    shape, start = network.types[name].shape, _starts(node)[name]
    starts = tuple(start if axis == node.op.axis else 0 for axis in range(len(shape)))
    return Node(ops.Slice(starts, (1,) * len(shape), shape), node.inputs, (name,), node.origin)


@functools.lru_cache(16)
def _starts(split: Node) -> dict[str, int]:
    assert isinstance(split.op, ops.Split)
    return dict(zip(split.outputs, itertools.accumulate(split.op.sizes, initial=0)))


def _draws(x: Estimate) -> float:
    """How many independent errors `x` has. Whatever is computed from it has no more."""
    size = x.open_sum.magnitude if x.open_sum else x.bound
    excluded = np.isnan(x.variance)
    inexact = np.broadcast_to((size > SMALL) & ~excluded, x.value.shape)
    return min(x.draws, effective_count(x.value[inexact]))
