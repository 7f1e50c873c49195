"""The things that runtimes of one arithmetic do differently."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.sampling.ensemble import scaling_reader
from twinfer_harness.diffs.values.sampling.machines import nearest, truncated
from twinfer_harness.diffs.values.sampling.replicas import Habit
from twinfer_harness.results.arithmetic import SINGLE, Arithmetic

Trait: TypeAlias = Callable[[Habit], list[Habit]]
"""Gives the habits that differ from one in this trait alone."""

USUAL_DEPTHS = (6, 12)
_DEPTHS = (*USUAL_DEPTHS, 0, math.inf)
"""Tipped roundings part a replica's tensors from the runtime's, sooner or later."""
_WIDE = 32
"""A convolution of so many channels is worth running on tensor cores."""
_EARLY = 4
"""So many of the first products are tried one by one: every later rounding depends on them."""


def traits(piece: Piece, arithmetic: Arithmetic) -> Iterator[Trait]:
    network = piece.network
    products = [node for node in piece.nodes if isinstance(node.op, ops.Filter | ops.MatMul)]
    readers = (scaling_reader(network, node) for node in products)
    if any(reader and isinstance(reader.op, ops.BatchNorm) for reader in readers):
        yield _one_of(folds=[False, True])
    if arithmetic.stores == SINGLE:
        thin = _results(node for node in products if _is_thin(network, node))
        dense = [node for node in products if node.output not in thin]
        narrow = _results(node for node in dense if _is_narrow(network, node))
        first = list(itertools.takewhile(lambda node: node.output in narrow, dense))
        starts = [thin | start for start in _starts(first)]
        filters = _results(node for node in dense if isinstance(node.op, ops.Filter))
        kinds = [narrow, filters, _results(dense) - filters]
        yield _one_of(spared=[frozenset(), *starts, *(thin | kind for kind in kinds)])
        yield _one_of(rounding=[nearest, truncated], spared=[frozenset(), thin])
        yield _one_of(rounding=[nearest, truncated])
        yield from map(_spared_or_not, (node for node in dense[:_EARLY] if node.output in narrow))
    else:
        depthwise = list(filter(_is_depthwise, products))
        fused = [*_starts(depthwise), _results(depthwise)]
        yield _one_of(rounds_inputs=[False, True], spared=fused)
        yield _one_of(rounds_constants=[False, True], stores_all=[False, True])
        yield from map(_spared_or_not, depthwise[:_EARLY])
    yield _one_of(depth=_DEPTHS)


def _one_of(**fields: Iterable[Any]) -> Trait:
    ways = [dict(zip(fields, way)) for way in itertools.product(*fields.values())]
    return lambda habit: [replace(habit, **way) for way in ways]


def _spared_or_not(node: Node) -> Trait:
    return lambda habit: [replace(habit, spared=habit.spared ^ {node.output})]


def _starts(nodes: Sequence[Node]) -> list[frozenset[str]]:
    return [_results(nodes[:count]) for count in range(_EARLY + 1)]


def _results(nodes: Iterable[Node]) -> frozenset[str]:
    return frozenset(node.output for node in nodes)


def _is_depthwise(node: Node) -> bool:
    return isinstance(node.op, ops.Filter) and node.op.groups > 1


def _is_thin(network: Network, node: Node) -> bool:
    """Tensor cores take no depthwise convolution and no single row."""
    if isinstance(node.op, ops.MatMul):
        return math.prod(network.types[node.output].shape[:-1]) == 1
    return _is_depthwise(node)


def _is_narrow(network: Network, node: Node) -> bool:
    return isinstance(node.op, ops.Filter) and network.types[node.inputs[1]].shape[1] < _WIDE
