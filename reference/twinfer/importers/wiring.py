"""A model's nodes, and the order in which they can be lowered."""

import graphlib
import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from twinfer.errors import ModelError

_LISTED = 8


@dataclass(frozen=True)
class SourceNode:
    """A node as the model has it. An empty name is an operand or result that is left out."""

    kind: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


_Node = TypeVar("_Node", bound=SourceNode)


def in_order(nodes: Sequence[_Node]) -> Sequence[_Node]:
    """Each node after those that it reads from, and otherwise as the model has them.

    Both formats ask for such an order, but not every tool that edits a graph keeps it.
    """
    makers = {name: at for at, node in reversed([*enumerate(nodes)]) for name in node.outputs}
    needs = {
        at: [makers[name] for name in node.inputs if name and name in makers]
        for at, node in enumerate(nodes)
    }
    if all(maker < at for at, own in needs.items() for maker in own):
        return nodes
    sorter = graphlib.TopologicalSorter(needs)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = describe_cycle([nodes[at].name for at in error.args[1]])
        raise ModelError(f"the graph has a cycle: {cycle}") from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for at in sorter.get_ready():
            heapq.heappush(ready, at)
        ordered.append(heapq.heappop(ready))
        sorter.done(ordered[-1])
    return [nodes[at] for at in ordered]


def describe_cycle(names: Sequence[str]) -> str:
    start = " -> ".join(map(repr, names[:_LISTED]))
    return f"{start} -> ..." if len(names) > _LISTED else start
