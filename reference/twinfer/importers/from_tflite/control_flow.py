"""`IF` becomes the branch that it takes, and `WHILE` is unrolled."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import tflite

from twinfer.graph.ops.base import require
from twinfer.importers.from_tflite.node import TfliteNode
from twinfer.importers.value import Value

Call: TypeAlias = Callable[[int, Sequence[Value]], list[Value]]
"""Lowers the subgraph of an index on these inputs."""


def if_(call: Call, node: TfliteNode, condition: Value, *operands: Value) -> list[Value]:
    options = node.options(tflite.IfOptions)
    taken = options.ThenSubgraphIndex() if condition.is_true() else options.ElseSubgraphIndex()
    condition.builder.count_trips(1)  # Branches may share a subgraph, and so multiply its nodes.
    return _as_many(node, call(taken, operands))


def while_(call: Call, node: TfliteNode, *operands: Value) -> list[Value]:
    options, states = node.options(tflite.WhileOptions), list(operands)
    while True:
        operands[0].builder.count_trips(1)
        conditions = call(options.CondSubgraphIndex(), states)
        require(len(conditions) == 1, f"its condition has {len(conditions)} results")
        if not conditions[0].is_true():
            return _as_many(node, states)
        states = call(options.BodySubgraphIndex(), states)


def _as_many(node: TfliteNode, results: list[Value]) -> list[Value]:
    require(len(results) == len(node.outputs), f"its subgraph has {len(results)} results")
    return results


LOWERINGS: Mapping[str, Callable[..., list[Value]]] = {"IF": if_, "WHILE": while_}
"""Each takes a `Call` before the node."""
