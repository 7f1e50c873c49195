"""Gives each reader of a long causal mask a copy of its formula, so that none need store it.

Such a mask has an element for each query and key, but follows from a number for each of them.
"""

from collections.abc import Callable
from dataclasses import replace

from twinfer.graph import ops
from twinfer.graph.network import Network, Node

LEAST_ELEMENTS = 2**19
"""A smaller mask takes little room, and is computed once for all layers."""
_MOST_NODES = 10
_SPREAD = 8
"""How many times larger than what it follows from a mask is, at least."""
_CHEAP = (ops.Broadcast, ops.Cast, ops.Elementwise, ops.Reshape)


def with_masks_apart(network: Network, fresh_name: Callable[[str], str]) -> Network:
    sizes = _formula_sizes(network)
    nodes, types, used = list[Node](), dict(network.types), set[str]()

    def copied(tensor: str) -> str:
        """Add the nodes of a mask's formula. The first copy keeps the names."""
        if tensor not in sizes:
            return tensor
        node, name = network.producers[tensor], fresh_name(tensor) if tensor in used else tensor
        used.add(tensor)
        types[name] = types[tensor]
        nodes.append(replace(node, inputs=tuple(map(copied, node.inputs)), outputs=(name,)))
        return name

    for node in network.nodes:
        if node.outputs[0] not in sizes:
            nodes.append(replace(node, inputs=tuple(map(copied, node.inputs))))
    return replace(network, nodes=tuple(nodes), types=types)


def _formula_sizes(network: Network) -> dict[str, int]:
    """The number of nodes behind each large tensor that a few cheap ones make from small ones."""
    sizes: dict[str, int] = {}
    for node in network.nodes:
        if not isinstance(node.op, _CHEAP) or node.output in network.output_tensors:
            continue
        elements = network.types[node.output].size
        others = (network.types[name].size for name in node.inputs if name not in sizes)
        count = 1 + sum(sizes.get(name, 0) for name in node.inputs)
        is_spread = elements >= max(LEAST_ELEMENTS, _SPREAD * max(others, default=0))
        if is_spread and count <= _MOST_NODES and network.readers[node.output]:
            sizes[node.output] = count
    return sizes
