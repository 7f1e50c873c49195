"""Spells a loop out in the primitives of its cell."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.network import Network, Node

MOST_UNROLLED = 2**18
"""The most primitives that a network's loops may become."""


class Spelling:
    """Gathers the nodes that take the place of one loop of a network."""

    def __init__(self, network: Network, loop: Node) -> None:
        self.types, self.nodes, self._loop = dict(network.types), list[Node](), loop

    def add(self, op: ops.Op, operands: Sequence[str]) -> list[str]:
        results = op.result_types([self.types[name] for name in operands])
        stem = f"{self._loop.output}#{len(self.nodes)}"
        names = [self.unused(f"{stem}.{number}") for number in range(len(results))]
        self.types.update(zip(names, results))
        self.nodes.append(Node(op, tuple(operands), tuple(names), self._loop.origin))
        return names

    def reshaped(self, name: str, shape: tuple[int, ...]) -> str:
        return self.add(ops.Reshape(shape), [name])[0]

    def unused(self, name: str) -> str:
        while name in self.types:
            name += "'"
        return name

    def finish(self, network: Network, rows: str) -> Network:
        """`network` with these nodes for the loop, whose result is `rows` in its own shape."""
        loop, at = self._loop, network.positions[self._loop.output]
        shape = network.types[loop.output].shape
        last = Node(ops.Reshape(shape), (rows,), loop.outputs, loop.origin)
        nodes = (*network.nodes[:at], *self.nodes, last, *network.nodes[at + 1 :])
        return replace(network, nodes=nodes, types=self.types)


def unrolled(network: Network, chosen: Callable[[Node], object] = lambda node: True) -> Network:
    """`network` with a copy of the cell for each trip of each `chosen` loop."""
    count = 0
    for node in network.nodes:
        if isinstance(node.op, ops.Recur) and chosen(node):
            count += network.types[node.output].shape[0] * (len(node.op.cell) + node.op.sequences)
            if count > MOST_UNROLLED:
                raise UnsupportedError(
                    f"{node} has to be unrolled, into more than {MOST_UNROLLED:,} primitives; "
                    "try a shorter sequence"
                )
            network = _unrolled(network, node, node.op)
    return network


def _unrolled(network: Network, loop: Node, op: ops.Recur) -> Network:
    spelling, (times, rows, _) = Spelling(network, loop), network.types[loop.output].shape
    state, *weights = loop.inputs[op.sequences :]
    states = [spelling.add(ops.Split(0, (0, rows)), [state])[0]] if not times else []
    for time in range(times):
        present = []
        for name in loop.inputs[: op.sequences]:
            size = (1, *network.types[name].shape[1:])
            (part,) = spelling.add(ops.Slice((time, 0, 0), (1, 1, 1), size), [name])
            present.append(spelling.reshaped(part, size[1:]))
        state = op.trip([*present, state, *weights], spelling.add)[-1]
        states.append(state)
    return spelling.finish(network, spelling.add(ops.Concat(0), states)[0])
